//! How a backend is written in an element: as itself, or as the tag that affinity keeps.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use sha2::{Digest, Sha256};

use super::excerpt::Excerpt;
use super::sets::Choice;
use crate::dataplane::nftables::model::{Data, Element, PackedFields};
use crate::net::Family;
use crate::plan::Backend;

/// The first byte of a priority that is a tag.
pub(super) const PRIORITY_TAG_PREFIX: u8 = 0x74;

/// Gives the value that a pick of one of these slots' backends yields.
pub(super) fn chosen(slots: &Excerpt, choice: Choice) -> impl Fn(&Backend) -> PackedFields {
    let sorted = (choice == Choice::Tag).then(|| slots.backends());
    move |backend| match &sorted {
        Some(sorted) => words(tag(backend, sorted)),
        None if choice == Choice::Backend => target(backend),
        None => PackedFields::EMPTY.number(priority_tag(backend)),
    }
}

pub(super) fn target(backend: &Backend) -> PackedFields {
    words(backend.ip).port(backend.port)
}

/// What stands for `backend` in an address field. That is its own address, unless the pool's
/// `sorted` backends have a lower port there: then it is a hash, in a range that is never routed.
/// Pins hold tags, so a tag must not depend on the backend's slot.
pub(super) fn tag(backend: &Backend, sorted: &[Backend]) -> IpAddr {
    let first_at_address = sorted.get(sorted.partition_point(|other| other.ip < backend.ip));
    if first_at_address == Some(backend) {
        return backend.ip;
    }
    unroutable(hashed(&backend.to_string(), Family::of(backend.ip)))
}

/// What stands for `backend` in a packet's priority.
pub(super) fn priority_tag(backend: &Backend) -> u32 {
    let digest = Sha256::digest(backend.to_string());
    u32::from_be_bytes([PRIORITY_TAG_PREFIX, digest[0], digest[1], digest[2]])
}

pub(super) fn hashed(text: &str, family: Family) -> IpAddr {
    let digest = Sha256::digest(text);
    match family {
        Family::V4 => Ipv4Addr::from_octets(std::array::from_fn(|index| digest[index])).into(),
        Family::V6 => Ipv6Addr::from_octets(std::array::from_fn(|index| digest[index])).into(),
    }
}

/// Moves an address into 240.0.0.0/8 or 100::/64.
fn unroutable(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(ip) => Ipv4Addr::from_bits(240 << 24 | ip.to_bits() >> 8).into(),
        IpAddr::V6(ip) => Ipv6Addr::from_bits(0x100 << 112 | ip.to_bits() >> 64).into(),
    }
}

pub(super) fn words(address: IpAddr) -> PackedFields {
    PackedFields::EMPTY.address(address)
}

pub(super) fn member(key: PackedFields) -> Element {
    Element { key, data: Data::None }
}

pub(super) fn entry(key: PackedFields, value: PackedFields) -> Element {
    Element { key, data: Data::Value(value) }
}
