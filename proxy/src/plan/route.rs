//! What the plan says of one frontend. This is all that a dataplane sees of a Service.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::sync::Arc;

use ipnet::IpNet;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use smol_str::{SmolStr, format_smolstr};

use crate::net::{Family, Protocol};

/// Where clients connect. Sorts by family, then address, so a prefix is a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Frontend {
    /// Unspecified for a NodePort, which answers on each of the node's NodePort addresses.
    /// A frontend with an address of its own takes precedence over a NodePort.
    pub ip: IpAddr,
    pub port: u16,
    pub protocol: Protocol,
}

impl Frontend {
    pub(crate) fn node_port(family: Family, port: u16, protocol: Protocol) -> Frontend {
        Frontend { ip: family.unspecified(), port, protocol }
    }

    pub(crate) fn is_node_port(&self) -> bool {
        self.ip.is_unspecified()
    }

    pub(crate) fn family(&self) -> Family {
        Family::of(self.ip)
    }

    pub(crate) fn address(&self) -> SocketAddr {
        SocketAddr::new(self.ip, self.port)
    }
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address(), self.protocol)
    }
}

/// Where a connection may be sent. Always of its frontend's family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Backend {
    pub ip: IpAddr,
    pub port: u16,
}

impl Backend {
    pub(crate) fn address(&self) -> SocketAddr {
        SocketAddr::new(self.ip, self.port)
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address().fmt(f)
    }
}

/// Sorted, without duplicates and never empty. The frontends of a Service port share one.
pub(crate) type Backends = Arc<[Backend]>;

/// Names one port of a Service. The parts hold only ASCII letters, digits, `-`, `.` and `_`
/// and are at most 63 bytes each, so they are safe in a rule's comment.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct ServicePortName {
    pub namespace: SmolStr,
    pub name: SmolStr,
    /// Empty for an unnamed port.
    pub port: SmolStr,
}

impl ServicePortName {
    pub(crate) fn new(namespace: &SmolStr, name: &SmolStr, port: &SmolStr) -> ServicePortName {
        ServicePortName { namespace: tamed(namespace), name: tamed(name), port: tamed(port) }
    }
}

/// The API server admits no other names, but a file may hold anything. The digest keeps apart
/// names that differ only in what was replaced.
fn tamed(name: &SmolStr) -> SmolStr {
    let is_safe = |it: char| it.is_ascii_alphanumeric() || matches!(it, '-' | '.' | '_');
    if name.len() <= 63 && name.chars().all(is_safe) {
        return name.clone();
    }
    let start: String =
        name.chars().take(46).map(|it| if is_safe(it) { it } else { '_' }).collect();
    let digest = Sha256::digest(name.as_bytes());
    format_smolstr!("{start}_{:02x}", digest.iter().take(8).format(""))
}

impl fmt::Display for ServicePortName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)?;
        if !self.port.is_empty() {
            write!(f, ":{}", self.port)?;
        }
        Ok(())
    }
}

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
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Action {
    /// Translate the destination to one of these, chosen evenly.
    Forward(Backends),
    /// Answer with ICMP port unreachable.
    Reject,
    Drop,
}

impl Action {
    pub(crate) fn backends(&self) -> &[Backend] {
        match self {
            Action::Forward(backends) => backends,
            Action::Reject | Action::Drop => &[],
        }
    }
}

/// Which clients of a frontend are masqueraded. A hairpin (the chosen backend's address is the
/// client's own) is masqueraded whatever this says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Masquerade {
    Never,
    Always,
    /// Planned only for a family that has a pod match.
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
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Route {
    pub service: Arc<ServicePortName>,
    pub kind: FrontendKind,
    /// When set, any other source is dropped, before `action` is looked at. The ranges are
    /// sorted, of the frontend's family and do not overlap. An empty list admits nobody.
    pub allowed_sources: Option<Arc<[IpNet]>>,
    /// For every client that `outside` does not cover.
    pub action: Action,
    /// For outside clients, where external policy Local treats them differently. It is never
    /// `Reject`, and is set only beside a `Forward` action.
    pub outside: Option<Action>,
    pub masquerade: Masquerade,
    /// ClientIP affinity: the seconds for which an idle client keeps its backend. A pin is shared
    /// by the frontends of one Service port, each new connection renews it, and it holds only
    /// while its backend is among those that the client's action offers.
    pub affinity: Option<NonZeroU32>,
}

impl Route {
    pub(crate) fn action_for(&self, client: Client) -> &Action {
        match (&self.outside, client) {
            (Some(action), Client::Outside) => action,
            _ => &self.action,
        }
    }

    pub(crate) fn admits(&self, source: IpAddr) -> bool {
        let allowed = self.allowed_sources.as_ref();
        allowed.is_none_or(|ranges| ranges.iter().any(|range| range.contains(&source)))
    }

    /// The backends of both actions. One that both offer comes twice.
    pub(crate) fn backends(&self) -> impl Iterator<Item = &Backend> {
        let outside = self.outside.iter().flat_map(Action::backends);
        self.action.backends().iter().chain(outside)
    }
}
