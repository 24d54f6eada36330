//! Which Service port each frontend belongs to.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::plan::{Change, Frontend, Plan, ServicePortName};

#[derive(Default)]
pub(super) struct Directory {
    services: FxHashMap<Frontend, Arc<ServicePortName>>,
    frontend_counts: FxHashMap<Arc<ServicePortName>, u32>,
    /// False until the first plan.
    pub is_complete: bool,
}

impl Directory {
    pub(super) fn of(plan: &Plan) -> Directory {
        let mut directory = Directory { is_complete: true, ..Directory::default() };
        directory.services.reserve(plan.routes.len());
        for (frontend, route) in &plan.routes {
            directory.set(*frontend, Some(&route.service));
        }
        directory
    }

    pub(super) fn apply(&mut self, change: &Change) {
        for it in &change.routes {
            self.set(it.frontend, it.new.as_ref().map(|route| &route.service));
        }
    }

    pub(super) fn set(&mut self, frontend: Frontend, service: Option<&Arc<ServicePortName>>) {
        let old = match service {
            Some(service) => {
                *self.frontend_counts.entry(Arc::clone(service)).or_default() += 1;
                self.services.insert(frontend, Arc::clone(service))
            }
            None => self.services.remove(&frontend),
        };
        if let Some(Entry::Occupied(mut count)) = old.map(|it| self.frontend_counts.entry(it)) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    pub(super) fn service_at(&self, frontend: Frontend) -> Option<&Arc<ServicePortName>> {
        let node_port = Frontend::node_port(frontend.family(), frontend.port, frontend.protocol);
        self.services.get(&frontend).or_else(|| self.services.get(&node_port))
    }

    pub(super) fn has(&self, service: &ServicePortName) -> bool {
        self.frontend_counts.contains_key(service)
    }
}
