//! The sets of the table: their names, which later releases must keep, and their types.

use std::fmt;

use smol_str::{SmolStr, ToSmolStr};

use crate::dataplane::nftables::model::{DataType, Field, Set};
use crate::net::Family;
use crate::plan::{Frontend, HashTable, Masquerade, Route};

/// The limit on affinity pins in one family. Beyond it, new clients are served without a pin.
const MAX_PINS: u32 = 1 << 20;

/// The bits of an address that choose its shard. The kernel lists a set in time that grows with
/// the square of its size, so one map of all backends could not be read back on a large cluster.
pub(super) const SHARD_MASK: u8 = 31;

/// How a frontend is looked up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum KeyKind {
    /// By address, protocol and port.
    Service,
    /// By protocol and port.
    NodePort,
}

impl KeyKind {
    pub(super) const ALL: [KeyKind; 2] = [KeyKind::Service, KeyKind::NodePort];

    pub(super) fn of(frontend: &Frontend) -> KeyKind {
        if frontend.is_node_port() { KeyKind::NodePort } else { KeyKind::Service }
    }

    fn key(self, more: &[Field]) -> Vec<Field> {
        match self {
            KeyKind::Service => [&[Field::Address, Field::Protocol, Field::Port], more].concat(),
            KeyKind::NodePort => [&[Field::Protocol, Field::Port], more].concat(),
        }
    }
}

/// The traffic that one of a route's two actions serves: from outside clients, or all the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Traffic {
    pub kind: KeyKind,
    pub outside: bool,
}

impl Traffic {
    /// Traffic to Service addresses. It has most of a cluster's backends, so its map is sharded.
    pub(super) const MAIN: Traffic = Traffic { kind: KeyKind::Service, outside: false };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SetId {
    NodePortAddresses,
    /// Each local backend's address, as both source and destination.
    Hairpins,
    /// The last bits of an address, to the chain that picks from that shard of the backends.
    Shards,
    /// A client and a Service port's tag, to a backend's tag. Packets fill it.
    Pins,
    /// Has its one element, the unspecified address, while shunt is running.
    Heartbeat,
    Frontends(KeyKind),
    /// The frontends that have source ranges.
    Restricted(KeyKind),
    Rejected(KeyKind),
    Masqueraded(KeyKind, Masquerade),
    /// The frontends that treat outside clients differently.
    Local(KeyKind),
    /// A frontend and a range of this prefix length that it admits.
    Sources(KeyKind, u8),
    /// A frontend and a slot, to a backend. [`Traffic::MAIN`] has a map per shard.
    Backends(Traffic, Option<u8>),
    /// A frontend that draws from more than 16 slots, and its size class.
    Sizes(Traffic),
    /// A frontend with affinity, to its Service port's tag.
    Affinity(Traffic),
    /// A frontend and the timeout of its pins.
    Timeouts(Traffic),
    /// A frontend and a slot, to a backend's tag.
    Candidates(Traffic),
    /// A frontend and a backend's tag, to that backend.
    Tagged(Traffic),
    /// These three replace `Pins`, `Candidates` and `Tagged` under [`Tags::InPriority`]. A pin is
    /// then for a client and a frontend.
    FrontendPins,
    PriorityCandidates(Traffic),
    PriorityTagged(Traffic),
    /// A direct frontend and the id of one of its backends on this node, to that backend.
    Direct,
    /// For pools with a scheduler, these replace `Backends` and the candidates.
    Scheduled(Traffic, Choice, Role),
    /// A rotation and a turn of it, to a choice. There is a map per shard.
    Turns(Choice, u8),
}

/// What a pick yields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Choice {
    Backend,
    /// With affinity, under [`Tags::InAddresses`].
    Tag,
    PriorityTag,
}

impl Choice {
    pub(super) fn of(route: &Route, tags: Tags) -> Choice {
        match (route.affinity, tags) {
            (None, _) => Choice::Backend,
            (Some(_), Tags::InAddresses) => Choice::Tag,
            (Some(_), Tags::InPriority) => Choice::PriorityTag,
        }
    }

    fn data(self) -> DataType {
        DataType::Fields(match self {
            Choice::Backend => &[Field::Address, Field::Port],
            Choice::Tag => &[Field::Address],
            Choice::PriorityTag => &[Field::Priority],
        })
    }
}

/// What a scheduler uses a set for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    /// A frontend, to the chain of its pool's rotation.
    Rotations,
    /// A frontend with least connections and a slot that eBPF may pick, to a choice.
    Offers,
    /// The frontends that hash this.
    Hashed(HashKey),
    /// A hashed frontend and an entry of this table, to a choice.
    Table(HashTable),
    /// A hashed frontend and a slot, to a choice.
    Slots,
    /// A hashed frontend and its size class.
    SlotCounts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum HashKey {
    Source,
    /// The source and its port.
    Flow,
}

/// Where the affinity chains keep a lookup's result for the next one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tags {
    InAddresses,
    /// In a user namespace, where the kernel lets no rule write to a packet's headers.
    InPriority,
}

pub(super) const MASQUERADES: [Masquerade; 3] =
    [Masquerade::Always, Masquerade::UnlessPod, Masquerade::NodeOnly];

impl SetId {
    /// The sets that exist even while they are empty.
    pub(super) fn permanent() -> impl Iterator<Item = SetId> {
        let of_kind = |kind| {
            let plain = [SetId::Frontends, SetId::Restricted, SetId::Rejected, SetId::Local];
            let masqueraded = MASQUERADES.map(|clients| SetId::Masqueraded(kind, clients));
            plain.map(|set| set(kind)).into_iter().chain(masqueraded)
        };
        let shared = [
            SetId::NodePortAddresses,
            SetId::Hairpins,
            SetId::Shards,
            SetId::Pins,
            SetId::Heartbeat,
        ];
        shared.into_iter().chain(KeyKind::ALL.into_iter().flat_map(of_kind))
    }

    pub(crate) fn name(self) -> SmolStr {
        self.to_smolstr()
    }

    pub(crate) fn definition(self, family: Family) -> Set {
        use Field::{Address, Number, Port, Priority, Protocol};
        let (tag, backend) = (DataType::Fields(&[Address]), DataType::Fields(&[Address, Port]));
        let (key, data) = match self {
            SetId::NodePortAddresses | SetId::Heartbeat => (vec![Address], DataType::None),
            SetId::Hairpins => (vec![Address; 2], DataType::None),
            SetId::Shards => (vec![Address], DataType::Verdict),
            SetId::Pins if family == Family::V4 => (vec![Address; 2], tag),
            SetId::Pins => (vec![Number; 2], tag),
            SetId::Frontends(kind)
            | SetId::Restricted(kind)
            | SetId::Rejected(kind)
            | SetId::Masqueraded(kind, _)
            | SetId::Local(kind) => (kind.key(&[]), DataType::None),
            SetId::Sources(kind, _) => (kind.key(&[Address]), DataType::None),
            SetId::Backends(traffic, _) => (traffic.kind.key(&[Number]), backend),
            SetId::Affinity(traffic) => (traffic.kind.key(&[]), tag),
            SetId::Timeouts(traffic) | SetId::Sizes(traffic) => {
                (traffic.kind.key(&[Number]), DataType::None)
            }
            SetId::Candidates(traffic) => (traffic.kind.key(&[Number]), tag),
            SetId::Tagged(traffic) => (traffic.kind.key(&[Address]), backend),
            SetId::FrontendPins => (vec![Number; 2], DataType::Fields(&[Priority])),
            SetId::PriorityCandidates(traffic) => {
                (traffic.kind.key(&[Number]), DataType::Fields(&[Priority]))
            }
            SetId::Direct => (KeyKind::Service.key(&[Priority]), backend),
            SetId::PriorityTagged(traffic) => (traffic.kind.key(&[Priority]), backend),
            SetId::Scheduled(Traffic { kind, .. }, choice, role) => match role {
                Role::Rotations => (kind.key(&[]), DataType::Verdict),
                Role::Hashed(_) => (kind.key(&[]), DataType::None),
                Role::SlotCounts => (kind.key(&[Number]), DataType::None),
                Role::Offers | Role::Table(_) | Role::Slots => (kind.key(&[Number]), choice.data()),
            },
            SetId::Turns(choice, _) => (vec![Number, Number, Protocol, Number], choice.data()),
        };
        Set { name: self.name(), key, data, dynamic_size: self.dynamic_size() }
    }

    /// The size of a set that packets fill.
    pub(crate) fn dynamic_size(self) -> Option<u32> {
        match self {
            SetId::Pins | SetId::FrontendPins => Some(MAX_PINS),
            // An element that has expired takes up room until the kernel collects it.
            SetId::Heartbeat => Some(64),
            _ => None,
        }
    }
}

impl fmt::Display for KeyKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            KeyKind::Service => "service",
            KeyKind::NodePort => "nodeport",
        })
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.kind, if self.outside { "-outside" } else { "" })
    }
}

/// The part of a name.
impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Choice::Backend => "",
            Choice::Tag => "-affinity",
            Choice::PriorityTag => "-priority",
        })
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Role::Rotations => f.write_str("rotations"),
            Role::Offers => f.write_str("offers"),
            Role::Hashed(HashKey::Source) => f.write_str("source-hash"),
            Role::Hashed(HashKey::Flow) => f.write_str("flow-hash"),
            Role::Table(table) => write!(f, "hash-{}", table.number),
            Role::Slots => f.write_str("hash-slots"),
            Role::SlotCounts => f.write_str("hash-counts"),
        }
    }
}

impl fmt::Display for SetId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            SetId::NodePortAddresses => f.write_str("nodeport-addresses"),
            SetId::Hairpins => f.write_str("hairpins"),
            SetId::Shards => f.write_str("service-shards"),
            SetId::Pins => f.write_str("pins"),
            SetId::Heartbeat => f.write_str("heartbeat"),
            SetId::Frontends(kind) => write!(f, "{kind}-frontends"),
            SetId::Restricted(kind) => write!(f, "{kind}-restricted"),
            SetId::Rejected(kind) => write!(f, "{kind}-rejected"),
            SetId::Masqueraded(kind, clients) => {
                let clients = match clients {
                    Masquerade::Never => "none",
                    Masquerade::Always => "all",
                    Masquerade::UnlessPod => "unless-pod",
                    Masquerade::NodeOnly => "node",
                };
                write!(f, "{kind}-masquerade-{clients}")
            }
            SetId::Local(kind) => write!(f, "{kind}-local"),
            SetId::Sources(kind, length) => write!(f, "{kind}-sources-{length}"),
            SetId::Backends(traffic, None) => write!(f, "{traffic}-backends"),
            SetId::Backends(traffic, Some(shard)) => write!(f, "{traffic}-backends-{shard}"),
            SetId::Sizes(traffic) => write!(f, "{traffic}-sizes"),
            SetId::Affinity(traffic) => write!(f, "{traffic}-affinity"),
            SetId::Timeouts(traffic) => write!(f, "{traffic}-timeouts"),
            SetId::Candidates(traffic) => write!(f, "{traffic}-candidates"),
            SetId::Tagged(traffic) => write!(f, "{traffic}-tagged"),
            SetId::Direct => f.write_str("service-direct"),
            SetId::FrontendPins => f.write_str("frontend-pins"),
            SetId::PriorityCandidates(traffic) => write!(f, "{traffic}-priority-candidates"),
            SetId::PriorityTagged(traffic) => write!(f, "{traffic}-priority-tagged"),
            SetId::Scheduled(traffic, choice, role) => write!(f, "{traffic}{choice}-{role}"),
            SetId::Turns(choice, shard) => write!(f, "turns{choice}-{shard}"),
        }
    }
}
