//! Which pod and node stand behind each of a Service's backends.

use std::cmp::Reverse;
use std::net::SocketAddr;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{BackendName, Slice};

/// Names the backends in these slices of one Service. Of two endpoints with one address, the
/// readier gives the name, as it gets the traffic.
pub(crate) fn backend_names(slices: &[Arc<Slice>]) -> FxHashMap<SocketAddr, BackendName> {
    let mut named = Vec::new();
    for slice in slices {
        for (endpoint, name) in slice.endpoints.iter().zip(slice.names.iter()) {
            let readiness = (endpoint.ready, Reverse(endpoint.terminating), endpoint.serving);
            let addresses = slice.ports.iter().map(|it| SocketAddr::new(endpoint.ip, it.port));
            named.extend(addresses.map(|address| (readiness, address, name.clone())));
        }
    }
    named.sort_by_key(|(readiness, ..)| *readiness);
    named.into_iter().map(|(_, address, name)| (address, name)).collect()
}
