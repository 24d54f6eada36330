//! A Service's backends, and their names.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::Explainer;
use crate::plan::Backend;
use crate::state::{BackendName, ObjectKey, backend_names};

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct ServiceBackends {
    /// Those that take new connections, by the name of the Service's port.
    pub chosen: BTreeMap<SmolStr, BTreeSet<SocketAddr>>,
    /// Every endpoint, chosen or not.
    pub names: FxHashMap<SocketAddr, BackendName>,
}

impl Explainer<'_> {
    /// `None` for a Service that has no frontend here.
    pub(crate) fn backends(&self, key: &ObjectKey) -> Option<ServiceBackends> {
        let mut chosen = BTreeMap::<_, BTreeSet<_>>::new();
        for route in self.planner.services.get(key)?.plan.requests.iter().map(|it| &it.route) {
            let backends = route.backends().map(Backend::address);
            chosen.entry(route.service.port.clone()).or_default().extend(backends);
        }
        let names = backend_names(&self.cluster.backing_slices(key));
        (!chosen.is_empty()).then_some(ServiceBackends { chosen, names })
    }
}
