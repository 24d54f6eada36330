//! Chain names, and the parts of rules exactly as `iptables -S` prints them back.
//!
//! Each match ends with a space, or is empty where it would match everything.

use std::fmt::{self, Display, from_fn};
use std::net::IpAddr;

use ipnet::IpNet;
use sha2::{Digest, Sha256};
use smol_str::SmolStr;

use crate::net::{Family, Protocol};
use crate::plan::{Backend, PodMatch, ServicePortName};

pub(crate) const FROM_NODE: &str = "-m addrtype --src-type LOCAL ";

/// `prefix` and 70 bits of hash, enough that a tenant cannot collide with another Service's chain.
pub(crate) fn chain_name(prefix: &str, identity: &[u8]) -> SmolStr {
    prefix.chars().chain(hash_letters(identity).take(14)).collect()
}

/// The `recent` list of the clients that are pinned to a backend. It has kube-proxy's name, so
/// that pins outlive a switch in either direction.
pub(crate) fn pin_list(service: &ServicePortName, protocol: Protocol, backend: &Backend) -> String {
    let identity = format!("{service}{protocol}{backend}");
    "KUBE-SEP-".chars().chain(hash_letters(identity.as_bytes())).collect()
}

/// The first 16 letters of SHA-256 in base 32.
fn hash_letters(identity: &[u8]) -> impl Iterator<Item = char> + use<> {
    let mut letters = [0; 16];
    data_encoding::BASE32.encode_mut(&Sha256::digest(identity)[..10], &mut letters);
    letters.into_iter().map(char::from)
}

/// The C library prints the addresses of `::/96` with an IPv4 tail.
fn address(ip: IpAddr) -> impl Display {
    from_fn(move |f| match ip {
        IpAddr::V6(ip) if matches!(ip.segments(), [0, 0, 0, 0, 0, 0, 1..=0xffff, _]) => {
            write!(f, "::{}", std::net::Ipv4Addr::from_bits(ip.to_bits() as u32))
        }
        _ => ip.fmt(f),
    })
}

pub(crate) fn from(range: impl Into<IpNet>) -> impl Display {
    range_match("-s", range.into())
}

pub(crate) fn to(range: impl Into<IpNet>) -> impl Display {
    range_match("-d", range.into())
}

fn range_match(option: &'static str, range: IpNet) -> impl Display {
    from_fn(move |f| match range.prefix_len() {
        0 => Ok(()),
        length => write!(f, "{option} {}/{length} ", address(range.network())),
    })
}

pub(crate) fn from_pod(pods: &PodMatch) -> impl Display {
    from_fn(move |f| match pods {
        PodMatch::Source(range) => from(*range).fmt(f),
        PodMatch::LinkPrefix(start) if start.len() < libc::IFNAMSIZ - 1 => {
            write!(f, "-i {start}+ ")
        }
        PodMatch::Link(name) | PodMatch::LinkPrefix(name) => write!(f, "-i {name} "),
    })
}

pub(crate) fn comment(service: &ServicePortName) -> impl Display {
    from_fn(move |f| write!(f, "-m comment --comment \"{service}\" "))
}

/// Matches `share` packets in `total`. The text must equal what iptables prints: the kernel's
/// 31-bit probability, to 11 decimals, rounded half to even. Integers are used for speed.
pub(super) fn probability(share: usize, total: usize) -> impl Display {
    from_fn(move |f| {
        if share == total {
            return Ok(());
        }
        let stored = (((share as u64) << 31) + total as u64 / 2) / total as u64;
        let scaled = u128::from(stored) * 10u128.pow(11);
        let decimals = ((scaled + (1 << 30) - 1 + (scaled >> 31 & 1)) >> 31) as u64;
        write!(f, "-m statistic --mode random --probability 0.{decimals:011} ")
    })
}

/// Matches the first of every `count` packets that reach it.
pub(super) fn every(count: usize) -> impl Display {
    from_fn(move |f| match count {
        1 => Ok(()),
        _ => write!(f, "-m statistic --mode nth --every {count} --packet 0 "),
    })
}

pub(super) fn recent(action: impl Display, list: &str, family: Family) -> impl Display {
    let mask = match family {
        Family::V4 => "255.255.255.255",
        Family::V6 => "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff",
    };
    from_fn(move |f| write!(f, "-m recent {action} --name {list} --mask {mask} --rsource "))
}

pub(crate) fn count_in(counter: &'static str) -> impl Display {
    from_fn(move |f| write!(f, "-m nfacct --nfacct-name  {counter} "))
}

pub(crate) fn translate_to(backend: &Backend) -> impl Display {
    from_fn(move |f: &mut fmt::Formatter<'_>| {
        let (ip, port) = (address(backend.ip), backend.port);
        match backend.ip {
            IpAddr::V4(_) => write!(f, "-j DNAT --to-destination {ip}:{port}"),
            IpAddr::V6(_) => write!(f, "-j DNAT --to-destination [{ip}]:{port}"),
        }
    })
}

pub(crate) fn reject(family: Family) -> &'static str {
    match family {
        Family::V4 => "-j REJECT --reject-with icmp-port-unreachable",
        Family::V6 => "-j REJECT --reject-with icmp6-port-unreachable",
    }
}
