//! The mode's kernel objects as plain values. The compiler makes them, and the kernel is read
//! back into them, so one comparison serves a start, a change and a drift check.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use smol_str::SmolStr;

use crate::net::Family;
use crate::plan::{Backend, Backends, Frontend};

/// The dummy link that holds Service addresses. CNIs look for this name to detect IPVS.
pub(crate) const LINK: &str = "kube-ipvs0";

/// The whole packet mark of a reply to the node's own connection from a virtual server's address
/// and port. IPVS schedules replies too, but it looks for a server by mark first.
pub(super) const REPLY_MARK: u32 = 0x3053;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct State {
    pub base_objects: BTreeSet<BaseObject>,
    pub entries: BTreeSet<Entry>,
    /// Each key has a real address: a NodePort is one server on each NodePort address.
    pub servers: BTreeMap<Frontend, Server>,
    pub addresses: BTreeMap<IpAddr, AddressState>,
}

/// A kernel object that exists whatever the Services are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum BaseObject {
    Link,
    Set(SetName),
    /// The routing rule that sends packets with this mark to the table of steered addresses.
    Steering(Family, u32),
    /// The virtual server for [`REPLY_MARK`].
    ReplyServer(Family),
    /// Its one destination, which is the node itself and leaves packets unchanged.
    ReplyDestination(Family),
}

impl BaseObject {
    pub(super) fn for_replies(family: Family) -> [BaseObject; 2] {
        [BaseObject::ReplyServer(family), BaseObject::ReplyDestination(family)]
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Server {
    pub options: ServerOptions,
    /// The destinations that take new connections, sorted. It may be empty.
    pub serving: Backends,
    /// The weights of those whose weight is not 1.
    pub weights: BTreeMap<Backend, u32>,
    /// Those of weight 0, sorted.
    pub draining: Vec<Backend>,
    /// Those whose forwarding method someone else has set, sorted.
    pub altered: Vec<Backend>,
}

impl Server {
    pub(super) fn without_destinations(options: ServerOptions) -> Server {
        let (serving, weights, draining, altered) = Default::default();
        Server { options, serving, weights, draining, altered }
    }

    /// Each destination that takes new connections, with its weight.
    pub(super) fn weighted(&self) -> impl Iterator<Item = (Backend, u32)> {
        self.serving.iter().map(|backend| (*backend, self.weight_of(backend)))
    }

    pub(super) fn weight_of(&self, serving: &Backend) -> u32 {
        self.weights.get(serving).copied().unwrap_or(1)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct ServerOptions {
    pub scheduler: SmolStr,
    /// Never holds a flag that the kernel adds itself.
    pub flags: u32,
    /// The seconds for which a persistent server remembers a client.
    pub timeout: u32,
    /// Clients in the same subnet share a pin. A mask for IPv4, and a prefix length for IPv6.
    pub netmask: u32,
}

impl ServerOptions {
    pub(super) const PERSISTENT: u32 = 0x01;
    pub(super) const HASHED: u32 = 0x02;
    /// `sh` and `mh` pick another destination when the hashed one is draining.
    pub(super) const FALL_BACK: u32 = 0x08;
    pub(super) const HASH_PORT: u32 = 0x10;

    pub(super) fn one_client(family: Family) -> u32 {
        match family {
            Family::V4 => u32::MAX,
            Family::V6 => 128,
        }
    }
}

/// How packets for a Service address come to IPVS, which sees only what is delivered locally.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct AddressState {
    /// It is an address of [`LINK`].
    pub bound: bool,
    /// Every packet for it is delivered locally. Binding an address creates this route.
    pub local: bool,
    /// Packets with the steering mark are delivered locally.
    pub steered: bool,
    /// A route of ours makes it local without [`LINK`], while its connections drain.
    pub routed: bool,
}

impl AddressState {
    /// For a cluster IP, which no real host has.
    pub(super) const ALL_PORTS: AddressState =
        AddressState { bound: true, local: true, steered: false, routed: false };

    /// For an address that may be a real host's too, so that only the Service's ports are taken.
    /// IPv4 sends ICMP errors only from a bound address, so there it is bound without its route.
    pub(super) fn ports_only(family: Family) -> AddressState {
        AddressState { bound: family == Family::V4, local: false, steered: true, routed: false }
    }
}

/// The ipsets. Entries are added in this order and removed in reverse, so that a frontend's source
/// ranges are in place before it is restricted to them, and it is restricted before it is served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Set {
    Sources,
    Guarded,
    Drop,
    DropOutside,
    /// The servers without endpoints. IPVS rejects by itself, and a rule only logs.
    Reject,
    MasqueradeAll,
    MasqueradeUnlessPod,
    MasqueradeNode,
    Hairpins,
    Split,
    ClusterIps,
    /// Every virtual server of ours. This is how they are told from other owners' after a restart.
    Servers,
    Steered,
}

impl Set {
    pub(super) const ALL: [Set; 13] = [
        Set::Sources,
        Set::Guarded,
        Set::Drop,
        Set::DropOutside,
        Set::Reject,
        Set::MasqueradeAll,
        Set::MasqueradeUnlessPod,
        Set::MasqueradeNode,
        Set::Hairpins,
        Set::Split,
        Set::ClusterIps,
        Set::Servers,
        Set::Steered,
    ];

    pub(super) fn of(self, family: Family) -> SetName {
        SetName { set: self, family }
    }

    pub(super) fn set_type(self) -> SetType {
        match self {
            Set::Sources => SetType::Source,
            Set::Hairpins => SetType::Hairpin,
            Set::ClusterIps => SetType::Address,
            _ => SetType::Server,
        }
    }
}

/// The kernel cannot change a set's type, so a release that needs another type needs another name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SetName {
    pub set: Set,
    pub family: Family,
}

impl SetName {
    pub(super) const PREFIX: &str = "SHUNT-";
}

impl fmt::Display for SetName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let version = match self.family {
            Family::V4 => 4,
            Family::V6 => 6,
        };
        let name = match self.set {
            Set::Sources => "SOURCES",
            Set::Guarded => "GUARDED",
            Set::Drop => "DROP",
            Set::DropOutside => "DROP-OUTSIDE",
            Set::Reject => "REJECT",
            Set::MasqueradeAll => "MASQ-ALL",
            Set::MasqueradeUnlessPod => "MASQ-UNLESS-POD",
            Set::MasqueradeNode => "MASQ-NODE",
            Set::Hairpins => "HAIRPINS",
            Set::Split => "SPLIT",
            Set::ClusterIps => "CLUSTER-IPS",
            Set::Servers => "SERVERS",
            Set::Steered => "STEERED",
        };
        write!(f, "{}{version}-{name}", SetName::PREFIX)
    }
}

/// Which kind of [`SetMember`] a set holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SetType {
    Address,
    Server,
    Source,
    Hairpin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SetMember {
    Address(IpAddr),
    Server(Frontend),
    /// A range that the server admits.
    Source(Frontend, IpNet),
    /// This address as both source and destination.
    Hairpin(IpAddr),
}

/// As `ipset` writes it.
impl fmt::Display for SetMember {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            SetMember::Address(ip) => ip.fmt(f),
            SetMember::Server(Frontend { ip, port, protocol }) => {
                write!(f, "{ip},{protocol}:{port}")
            }
            SetMember::Source(server, range) => write!(f, "{},{range}", SetMember::Server(*server)),
            SetMember::Hairpin(ip) => write!(f, "{ip},{ip}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Entry {
    pub set: SetName,
    pub member: SetMember,
}

impl Entry {
    pub(super) fn of_server(set: Set, server: Frontend) -> Entry {
        Entry { set: set.of(server.family()), member: SetMember::Server(server) }
    }
}
