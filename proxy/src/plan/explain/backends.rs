//! A Service's backends, and their names.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::Explainer;
use crate::plan::{Backend, Ejection, Failure, ServicePortName};
use crate::state::{BackendName, ObjectKey, backend_names};

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct ServiceBackends {
    /// Those that take new connections, by the name of the Service's port.
    pub chosen: BTreeMap<SmolStr, BTreeSet<SocketAddr>>,
    /// Every endpoint, chosen or not.
    pub names: FxHashMap<SocketAddr, BackendName>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct EjectedBackend {
    pub address: SocketAddr,
    #[serde(flatten)]
    pub name: BackendName,
    pub reason: Failure,
}

impl Explainer<'_> {
    /// The ports that have ejected backends, with those in address order.
    pub(crate) fn ejected(&self) -> Vec<(ServicePortName, Vec<EjectedBackend>)> {
        let describe = |(port, ejections): (&ServicePortName, Vec<&Ejection>)| {
            let key = ObjectKey { namespace: port.namespace.clone(), name: port.name.clone() };
            let names = backend_names(&self.cluster.backing_slices(&key));
            let backends = ejections.into_iter().sorted_by_key(|it| it.backend).map(|it| {
                let address = it.backend.address();
                let name = names.get(&address).cloned().unwrap_or_default();
                EjectedBackend { address, name, reason: it.failure }
            });
            (port.clone(), backends.collect())
        };
        self.planner.ejections().all().into_group_map().into_iter().map(describe).collect()
    }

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
