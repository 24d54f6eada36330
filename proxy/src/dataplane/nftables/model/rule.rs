//! Rules, and their text.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;
use sha2::{Digest, Sha256};
use smol_str::SmolStr;

use super::{Object, keyword};
use crate::net::Family;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rule(pub Vec<Statement>);

/// A test or a lookup that fails ends its rule, and the next rule is tried.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Statement {
    In(Expr, SmolStr),
    SourceNotIn(IpNet),
    DestinationIn(IpNet),
    LinkIsNot(SmolStr),
    LinkLacksPrefix(SmolStr),
    /// Tests whether the source address is, or is not, one of the node's.
    FromNode(bool),
    /// Tests the upper half of the packet's priority, in the bits of `mask`.
    HasPriorityClass {
        class: u16,
        mask: u16,
    },
    /// Passes this many packets a second, and as many in a burst.
    WithinRate(u32),
    /// Passes one packet in this many, at random.
    OneIn(u32),
    /// Sends the packet to whoever listens to this log group.
    Log(u16),
    Use(Object),
    /// Has every later chain report what it does with the packet.
    Trace,
    ClearPriority,
    SetPriority(Expr),
    HasBit(Mark, u32),
    SetBit(Mark, u32),
    ClearBit(Mark, u32),
    /// Overwrites an address in the packet, and updates the checksums.
    Rewrite(Address, Expr),
    /// Adds a member to a set, or renews the one that is there.
    UpdateMember {
        set: SmolStr,
        key: Expr,
        seconds: u32,
    },
    /// Adds an entry to a map, or renews the one that is there and keeps its value.
    UpdateEntry {
        map: SmolStr,
        key: Expr,
        value: Expr,
        seconds: u32,
    },
    /// The kernel wants a value even though it ignores it.
    DeleteEntry {
        map: SmolStr,
        key: Expr,
        value: Expr,
    },
    /// Translates the destination to an address and port.
    Dnat(Expr),
    /// The same, and counts each connection that it translates.
    CountedDnat(Expr, Object),
    Masquerade,
    Reject,
    /// Takes the verdict from a map.
    VerdictMap(Expr, SmolStr),
    Verdict(Verdict),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Jump(SmolStr),
    Goto(SmolStr),
    Return,
    Drop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mark {
    Packet,
    Connection,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Address {
    Source,
    Destination,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Expr {
    /// As the packet has it now.
    Header(Address),
    /// As the packet had it on arrival.
    Original(Address),
    SourcePort,
    OriginalSourcePort,
    Masked(Address, IpAddr),
    Protocol,
    /// The destination port.
    Port,
    /// Counts through `modulus` numbers from `offset`, one for each packet that gets this far.
    Counter {
        modulus: u32,
        offset: u32,
    },
    /// From zero to just below this.
    Random(u32),
    /// nft takes no literal inside a key, so this is a random number with one choice.
    Constant(u32),
    Priority,
    /// The lower half of the packet's priority.
    PriorityMinor,
    Hash {
        of: Box<Expr>,
        modulus: u32,
        seed: u32,
    },
    Concat(Vec<Expr>),
    Lookup(Box<Expr>, SmolStr),
}

impl Expr {
    /// This key with one more field.
    pub(crate) fn and(&self, next: Expr) -> Expr {
        match self {
            Expr::Concat(fields) => Expr::Concat([fields.as_slice(), &[next]].concat()),
            first => Expr::Concat(vec![first.clone(), next]),
        }
    }

    pub(crate) fn lookup(self, map: SmolStr) -> Expr {
        Expr::Lookup(Box::new(self), map)
    }

    fn text(&self, family: Family) -> impl fmt::Display {
        let ip = keyword(family);
        fmt::from_fn(move |f| match self {
            Expr::Header(address) => write!(f, "{ip} {address}"),
            Expr::Original(address) => write!(f, "ct original {ip} {address}"),
            Expr::SourcePort => f.write_str("th sport"),
            Expr::OriginalSourcePort => f.write_str("ct original proto-src"),
            Expr::Masked(address, mask) => write!(f, "{ip} {address} & {mask}"),
            Expr::Protocol => f.write_str("meta l4proto"),
            Expr::Port => f.write_str("th dport"),
            Expr::Counter { modulus, offset } => {
                write!(f, "numgen inc mod {modulus} offset {offset}")
            }
            Expr::Random(modulus) => write!(f, "numgen random mod {modulus}"),
            Expr::Constant(value) => write!(f, "numgen random mod 1 offset {value}"),
            Expr::Priority => f.write_str("meta priority"),
            Expr::PriorityMinor => f.write_str("meta priority & 0:ffff"),
            Expr::Hash { of, modulus, seed } => {
                write!(f, "jhash {} mod {modulus} seed {seed:#x}", of.text(family))
            }
            Expr::Concat(fields) => {
                write!(f, "{}", fields.iter().map(|field| field.text(family)).format(" . "))
            }
            Expr::Lookup(key, map) => write!(f, "{} map @{map}", key.text(family)),
        })
    }
}

impl Statement {
    pub(crate) fn object(&self) -> Option<&Object> {
        match self {
            Statement::Use(object) | Statement::CountedDnat(_, object) => Some(object),
            _ => None,
        }
    }

    fn text(&self, family: Family) -> impl fmt::Display {
        let ip = keyword(family);
        fmt::from_fn(move |f| match self {
            Statement::In(key, set) => write!(f, "{} @{set}", key.text(family)),
            Statement::SourceNotIn(range) => write!(f, "{ip} saddr != {}", range.trunc()),
            Statement::DestinationIn(range) => write!(f, "{ip} daddr {}", range.trunc()),
            Statement::LinkIsNot(name) => write!(f, "iifname != \"{name}\""),
            Statement::LinkLacksPrefix(prefix) => write!(f, "iifname != \"{prefix}*\""),
            Statement::FromNode(true) => f.write_str("fib saddr type local"),
            Statement::FromNode(false) => f.write_str("fib saddr type != local"),
            Statement::HasPriorityClass { class, mask } => {
                write!(f, "meta priority & {mask:x}:0 == {class:x}:0")
            }
            Statement::WithinRate(rate) => {
                write!(f, "limit rate {rate}/second burst {rate} packets")
            }
            Statement::OneIn(interval) => write!(f, "numgen random mod {interval} == 0"),
            Statement::Log(group) => write!(f, "log group {group}"),
            Statement::Use(object) => write!(f, "{object}"),
            Statement::Trace => f.write_str("meta nftrace set 1"),
            Statement::ClearPriority => f.write_str("meta priority set none"),
            Statement::SetPriority(value) => write!(f, "meta priority set {}", value.text(family)),
            Statement::HasBit(mark, bit) => write!(f, "{mark} & {bit:#x} != 0"),
            Statement::SetBit(mark, bit) => write!(f, "{mark} set {mark} | {bit:#x}"),
            Statement::ClearBit(mark, bit) => write!(f, "{mark} set {mark} & {:#x}", !bit),
            Statement::Rewrite(address, value) => {
                write!(f, "{ip} {address} set {}", value.text(family))
            }
            Statement::UpdateMember { set, key, seconds } => {
                write!(f, "update @{set} {{ {} timeout {seconds}s }}", key.text(family))
            }
            Statement::UpdateEntry { map, key, value, seconds } => {
                let (key, value) = (key.text(family), value.text(family));
                write!(f, "update @{map} {{ {key} timeout {seconds}s : {value} }}")
            }
            Statement::DeleteEntry { map, key, value } => {
                write!(f, "delete @{map} {{ {} : {} }}", key.text(family), value.text(family))
            }
            Statement::Dnat(backend) => write!(f, "dnat {ip} to {}", backend.text(family)),
            Statement::CountedDnat(backend, counter) => {
                write!(f, "{counter} dnat {ip} to {}", backend.text(family))
            }
            Statement::Masquerade => f.write_str("masquerade fully-random"),
            Statement::Reject => f.write_str("reject"),
            Statement::VerdictMap(key, map) => write!(f, "{} vmap @{map}", key.text(family)),
            Statement::Verdict(verdict) => write!(f, "{verdict}"),
        })
    }
}

/// A hash of a rule's text, stored in the rule's user data. Rules are compared by it, because
/// kernel versions differ in how they report a rule's expressions.
pub(crate) type Fingerprint = [u8; 8];

impl Rule {
    pub(crate) fn text(&self, family: Family) -> String {
        self.0.iter().map(|statement| statement.text(family)).join(" ")
    }

    pub(crate) fn fingerprint(&self, family: Family) -> Fingerprint {
        let digest = Sha256::digest(self.text(family));
        std::array::from_fn(|index| digest[index])
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Verdict::Jump(chain) => write!(f, "jump {chain}"),
            Verdict::Goto(chain) => write!(f, "goto {chain}"),
            Verdict::Return => f.write_str("return"),
            Verdict::Drop => f.write_str("drop"),
        }
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Mark::Packet => "meta mark",
            Mark::Connection => "ct mark",
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Address::Source => "saddr",
            Address::Destination => "daddr",
        })
    }
}
