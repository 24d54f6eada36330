//! A pool: the backends of one Service port, and how connections are spread over them.

use std::sync::Arc;

use itertools::Itertools;

use super::{Backend, Backends, Delivery, Scheduler, ServicePortName, slots};
use crate::net::{Family, Protocol};

/// Identifies a pool. It stays the same as members come and go, and across restarts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PoolId {
    pub service: Arc<ServicePortName>,
    pub protocol: Protocol,
    pub family: Family,
    /// The pool serves traffic policy Local, so it has only this node's endpoints.
    pub is_local: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Member {
    pub backend: Backend,
    /// Its count of slots, and so its share of new connections. With 0 it gets none.
    pub weight: u32,
    pub state: MemberState,
}

impl Member {
    pub(crate) fn serving(backend: Backend) -> Member {
        Member { backend, weight: 1, state: MemberState::Serving }
    }

    pub(super) fn takes_new_connections(&self) -> bool {
        self.state == MemberState::Serving && self.weight > 0
    }
}

/// Only a serving member gets new connections. Open ones go on in either state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum MemberState {
    Serving,
    /// Its connections fail, so this node avoids it for a while.
    Ejected,
}

/// A pool's settings, apart from its members.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Balancing {
    pub scheduler: Scheduler,
    pub delivery: Delivery,
    /// Members that fail their connections are ejected. Only for TCP.
    pub ejects: bool,
}

/// The frontends of a Service port share one. At least one member takes new connections.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pool {
    pub id: PoolId,
    pub balancing: Balancing,
    slots: Backends,
    /// Set only if no two slots have the same address.
    pub has_distinct_addresses: bool,
    /// Sorted. To save memory it is `None` in the usual case, where every member serves with
    /// weight 1 and so the slots list them all.
    members: Option<Box<[Member]>>,
}

impl Pool {
    /// `members` are sorted by backend, and distinct. `None` if none takes new connections.
    pub(crate) fn new(id: PoolId, balancing: Balancing, members: Vec<Member>) -> Option<Pool> {
        let active = members.iter().filter(|member| member.takes_new_connections());
        let slots = slots::build(active.map(|member| (member.backend, member.weight)));
        let is_usual = members.iter().all(|member| *member == Member::serving(member.backend));
        let has_distinct_addresses =
            is_usual && members.array_windows().all(|[a, b]| a.backend.ip != b.backend.ip);
        (!slots.is_empty()).then(|| Pool {
            id,
            balancing,
            slots,
            has_distinct_addresses,
            members: (!is_usual).then(|| members.into()),
        })
    }

    /// The slot table: a backend for each slot, from slot 0. A heavier backend has more slots.
    pub(crate) fn slots(&self) -> &[Backend] {
        &self.slots
    }

    /// The members that take new connections, in address order and once each.
    pub(crate) fn sorted_backends(&self) -> Backends {
        if self.slots.is_sorted_by(|a, b| a < b) {
            return Arc::clone(&self.slots);
        }
        self.slots.iter().copied().sorted_unstable().dedup().collect()
    }

    /// Every member, ejected ones too, in no order.
    pub(crate) fn all_backends(&self) -> Vec<Backend> {
        let listed = self.members.as_ref().map(|all| all.iter().map(|it| it.backend).collect());
        listed.unwrap_or_else(|| self.slots.to_vec())
    }

    /// The number of members that take new connections.
    pub(super) fn backend_count(&self) -> usize {
        let Some(members) = &self.members else { return self.slots.len() };
        members.iter().filter(|member| member.takes_new_connections()).count()
    }

    /// The members that take new connections, in address order, with their weights.
    pub(crate) fn weights(&self) -> Vec<(Backend, u32)> {
        let sorted = self.slots.iter().copied().sorted_unstable();
        sorted.dedup_with_count().map(|(slots, backend)| (backend, slots as u32)).collect()
    }
}
