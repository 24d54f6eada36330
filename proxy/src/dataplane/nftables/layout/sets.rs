//! The sets of the table: their names, which later releases must keep, and their types.

use std::fmt;

use smol_str::{SmolStr, ToSmolStr};

use crate::dataplane::nftables::model::{DataType, Field, Set};
use crate::net::Family;
use crate::plan::{Frontend, Masquerade};

/// The most affinity pins of one family. Beyond it, new clients are served without a pin.
const MOST_PINS: u32 = 1 << 20;

/// How a frontend is looked up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scope {
    /// By address, protocol and port.
    Service,
    /// By protocol and port.
    NodePort,
}

impl Scope {
    pub(super) const ALL: [Scope; 2] = [Scope::Service, Scope::NodePort];

    pub(super) fn of(frontend: &Frontend) -> Scope {
        if frontend.is_node_port() { Scope::NodePort } else { Scope::Service }
    }

    fn key(self, more: &[Field]) -> Vec<Field> {
        match self {
            Scope::Service => [&[Field::Address, Field::Protocol, Field::Port], more].concat(),
            Scope::NodePort => [&[Field::Protocol, Field::Port], more].concat(),
        }
    }
}

/// One of a route's two actions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Lane {
    pub scope: Scope,
    pub outside: bool,
}

impl Lane {
    /// The lane that holds most of a cluster's backends, and is split into shards.
    pub(super) const MAIN: Lane = Lane { scope: Scope::Service, outside: false };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SetId {
    NodePortAddresses,
    /// Each local backend's address, twice over.
    Hairpins,
    /// The last bits of an address, to the chain that picks from that shard of the backends.
    Shards,
    /// A client and a Service port's tag, to a backend's tag. Packets fill it.
    Pins,
    Frontends(Scope),
    /// The frontends that have source ranges.
    Restricted(Scope),
    Rejected(Scope),
    Masqueraded(Scope, Masquerade),
    /// The frontends that treat outside clients differently.
    Local(Scope),
    /// A frontend and a range of this prefix length that it admits.
    Sources(Scope, u8),
    /// A frontend and a slot, to a backend. The main lane has a map per shard.
    Backends(Lane, Option<u8>),
    /// A frontend with affinity, to its Service port's tag.
    Affinity(Lane),
    /// A frontend and the timeout of its pins.
    Timeouts(Lane),
    /// A frontend and a slot, to a backend's tag.
    Candidates(Lane),
    /// A frontend and a backend's tag, to that backend.
    Tagged(Lane),
}

pub(super) const MASQUERADES: [Masquerade; 3] =
    [Masquerade::Always, Masquerade::UnlessPod, Masquerade::NodeOnly];

impl SetId {
    /// The sets that exist even while they are empty.
    pub(super) fn permanent() -> impl Iterator<Item = SetId> {
        let of_scope = |scope| {
            let plain = [SetId::Frontends, SetId::Restricted, SetId::Rejected, SetId::Local];
            let masqueraded = MASQUERADES.map(|kind| SetId::Masqueraded(scope, kind));
            plain.map(|set| set(scope)).into_iter().chain(masqueraded)
        };
        let shared = [SetId::NodePortAddresses, SetId::Hairpins, SetId::Shards, SetId::Pins];
        shared.into_iter().chain(Scope::ALL.into_iter().flat_map(of_scope))
    }

    pub(super) fn name(self) -> SmolStr {
        self.to_smolstr()
    }

    pub(crate) fn definition(self, family: Family) -> Set {
        use Field::{Address, Number, Port};
        let (tag, backend) = (DataType::Fields(&[Address]), DataType::Fields(&[Address, Port]));
        let (key, data) = match self {
            SetId::NodePortAddresses => (vec![Address], DataType::None),
            SetId::Hairpins => (vec![Address; 2], DataType::None),
            SetId::Shards => (vec![Address], DataType::Verdict),
            SetId::Pins if family == Family::V4 => (vec![Address; 2], tag),
            SetId::Pins => (vec![Number; 2], tag),
            SetId::Frontends(scope)
            | SetId::Restricted(scope)
            | SetId::Rejected(scope)
            | SetId::Masqueraded(scope, _)
            | SetId::Local(scope) => (scope.key(&[]), DataType::None),
            SetId::Sources(scope, _) => (scope.key(&[Address]), DataType::None),
            SetId::Backends(lane, _) => (lane.scope.key(&[Number]), backend),
            SetId::Affinity(lane) => (lane.scope.key(&[]), tag),
            SetId::Timeouts(lane) => (lane.scope.key(&[Number]), DataType::None),
            SetId::Candidates(lane) => (lane.scope.key(&[Number]), tag),
            SetId::Tagged(lane) => (lane.scope.key(&[Address]), backend),
        };
        let dynamic_size = (self == SetId::Pins).then_some(MOST_PINS);
        Set { name: self.name(), key, data, dynamic_size }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Scope::Service => "service",
            Scope::NodePort => "nodeport",
        })
    }
}

impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.scope, if self.outside { "-outside" } else { "" })
    }
}

impl fmt::Display for SetId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            SetId::NodePortAddresses => f.write_str("nodeport-addresses"),
            SetId::Hairpins => f.write_str("hairpins"),
            SetId::Shards => f.write_str("service-shards"),
            SetId::Pins => f.write_str("pins"),
            SetId::Frontends(scope) => write!(f, "{scope}-frontends"),
            SetId::Restricted(scope) => write!(f, "{scope}-restricted"),
            SetId::Rejected(scope) => write!(f, "{scope}-rejected"),
            SetId::Masqueraded(scope, kind) => {
                let clients = match kind {
                    Masquerade::Never => "none",
                    Masquerade::Always => "all",
                    Masquerade::UnlessPod => "unless-pod",
                    Masquerade::NodeOnly => "node",
                };
                write!(f, "{scope}-masquerade-{clients}")
            }
            SetId::Local(scope) => write!(f, "{scope}-local"),
            SetId::Sources(scope, length) => write!(f, "{scope}-sources-{length}"),
            SetId::Backends(lane, None) => write!(f, "{lane}-backends"),
            SetId::Backends(lane, Some(shard)) => write!(f, "{lane}-backends-{shard}"),
            SetId::Affinity(lane) => write!(f, "{lane}-affinity"),
            SetId::Timeouts(lane) => write!(f, "{lane}-timeouts"),
            SetId::Candidates(lane) => write!(f, "{lane}-candidates"),
            SetId::Tagged(lane) => write!(f, "{lane}-tagged"),
        }
    }
}
