//! What the plan does with one frontend. This is all that a dataplane sees of a Service.

use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Backend, Backends, Direct, Pool, ServicePortName};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum FrontendKind {
    #[serde(rename = "ClusterIP")]
    ClusterIp,
    NodePort,
    #[serde(rename = "ExternalIP")]
    ExternalIp,
    LoadBalancer,
}

impl fmt::Display for FrontendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The kinds of client, in the order in which a packet is tested for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Client {
    /// Matched by the family's [`PodMatch`](super::PodMatch).
    Pod,
    /// The source address is one of the node's own.
    Node,
    Outside,
}

/// What becomes of a new connection.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Action {
    /// Send it to a member of the pool.
    Forward(Arc<Pool>),
    /// Answer with ICMP port unreachable.
    Reject,
    Drop,
}

impl Action {
    pub(crate) fn pool(&self) -> Option<&Pool> {
        match self {
            Action::Forward(pool) => Some(pool),
            Action::Reject | Action::Drop => None,
        }
    }

    /// The backend of each slot, in slot order. Empty unless the action forwards.
    pub(crate) fn backends(&self) -> &[Backend] {
        self.pool().map_or(&[], Pool::slots)
    }

    /// The same backends in address order, once each.
    pub(crate) fn sorted_backends(&self) -> Backends {
        self.pool().map(Pool::sorted_backends).unwrap_or_default()
    }
}

/// Which clients of a frontend are masqueraded. A hairpin (the chosen backend's address is the
/// client's own) is masqueraded whatever this says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Masquerade {
    Never,
    Always,
    /// PlannedService only for a family that has a pod match.
    UnlessPod,
    NodeOnly,
}

impl Masquerade {
    pub(crate) fn applies_to(self, client: Client) -> bool {
        match self {
            Masquerade::Never => false,
            Masquerade::Always => true,
            Masquerade::UnlessPod => client != Client::Pod,
            Masquerade::NodeOnly => client == Client::Node,
        }
    }
}

/// Everything that decides a new connection to one frontend.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub service: Arc<ServicePortName>,
    pub kind: FrontendKind,
    /// When set, any other source is dropped, before `action` is looked at. The ranges are
    /// sorted, of the frontend's family and do not overlap. An empty list admits nobody.
    pub allowed_sources: Option<Arc<[IpNet]>>,
    /// For every client that `outside` does not cover.
    pub action: Action,
    /// For outside clients, where external policy Local treats them differently. It is never
    /// `Reject`, and is set only when `action` is `Forward`.
    pub outside: Option<Action>,
    pub masquerade: Masquerade,
    /// ClientIP affinity: the seconds for which an idle client keeps its backend. A pin is shared
    /// by the frontends of one Service port, each new connection renews it, and it holds only
    /// while its backend is among those that the client's action offers.
    pub affinity: Option<NonZeroU32>,
    /// Set where outside clients are forwarded directly, and so not masqueraded. The other fields
    /// still describe the NAT path, which takes whatever cannot go that way.
    pub direct: Option<Arc<Direct>>,
}

impl Route {
    pub(crate) fn action_for(&self, client: Client) -> &Action {
        match (&self.outside, client) {
            (Some(action), Client::Outside) => action,
            _ => &self.action,
        }
    }

    pub(crate) fn is_direct_for(&self, client: Client) -> bool {
        self.direct.is_some() && client == Client::Outside
    }

    pub(crate) fn admits(&self, source: IpAddr) -> bool {
        let allowed = self.allowed_sources.as_ref();
        allowed.is_none_or(|ranges| ranges.iter().any(|range| range.contains(&source)))
    }

    /// The backends in the slots of both actions, so one may come several times.
    pub(crate) fn backends(&self) -> impl Iterator<Item = &Backend> {
        let outside = self.outside.iter().flat_map(Action::backends);
        self.action.backends().iter().chain(outside)
    }
}
