//! The pods and nodes behind backends, for the labels of their series.

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock, Mutex};

use rustc_hash::FxHashMap;

use super::lock;
use crate::config::TrafficSettings;
use crate::plan::ServicePortName;
use crate::state::{BackendName, Cluster, ObjectKey, Slice, backend_names};

/// Empty unless backends have series. Only a scrape decodes the names.
static SLICES: LazyLock<Mutex<FxHashMap<ObjectKey, Vec<Arc<Slice>>>>> =
    LazyLock::new(Mutex::default);

/// Call with the Services that have changed, and with all of them when `settings` have.
pub(crate) fn name_backends<'a>(
    settings: TrafficSettings,
    cluster: &Cluster,
    services: impl IntoIterator<Item = &'a ObjectKey>,
) {
    let mut known = lock(&SLICES);
    if !(settings.is_on && settings.has_backend_series) {
        *known = FxHashMap::default();
        return;
    }
    for key in services {
        match cluster.backing_slices(key) {
            slices if slices.is_empty() => known.remove(key),
            slices => known.insert(key.clone(), slices),
        };
    }
}

pub(super) fn of(service: &ServicePortName) -> FxHashMap<SocketAddr, BackendName> {
    let key = ObjectKey { namespace: service.namespace.clone(), name: service.name.clone() };
    let slices = lock(&SLICES).get(&key).cloned();
    backend_names(&slices.unwrap_or_default())
}
