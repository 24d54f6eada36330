//! Encodings that IPVS, ipset and rtnetlink share.

use std::ffi::CStr;
use std::net::IpAddr;

use super::attribute;
use crate::net::Family;

pub(crate) fn address_family(family: Family) -> u8 {
    match family {
        Family::V4 => libc::AF_INET as u8,
        Family::V6 => libc::AF_INET6 as u8,
    }
}

pub(crate) fn family_of(number: u8) -> Option<Family> {
    Family::ALL.into_iter().find(|family| address_family(*family) == number)
}

/// The leading bytes of the attribute of this kind.
pub(crate) fn fixed<const N: usize>(attributes: &[u8], kind: u16) -> Option<[u8; N]> {
    attribute(attributes, kind)?.first_chunk().copied()
}

/// IPVS pads an IPv4 address to the size of an IPv6 one, so the length does not tell the family.
pub(crate) fn ip_of(value: &[u8], family: Family) -> Option<IpAddr> {
    match family {
        Family::V4 => value.first_chunk::<4>().map(|octets| IpAddr::from(*octets)),
        Family::V6 => value.first_chunk::<16>().map(|octets| IpAddr::from(*octets)),
    }
}

pub(crate) fn text_of(value: &[u8]) -> Option<&str> {
    CStr::from_bytes_until_nul(value).ok()?.to_str().ok()
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use crate::kernel::netlink::{Attributes, Batch};

    /// A message as a parser gets it: without the netlink header.
    pub fn payload(header: &[u8], write: impl FnOnce(&mut Attributes<'_>)) -> Vec<u8> {
        let mut batch = Batch::default();
        batch.push(0, 0, header, write);
        batch.bytes()[16..].to_vec()
    }

    /// Well-framed attributes of the kinds in use, nested and with any values, cut off anywhere.
    /// Plain random bytes would never get past the framing.
    pub fn any_reply(header: usize) -> impl Strategy<Value = Vec<u8>> {
        let byte = || prop_oneof![prop::sample::select(vec![0, 2, 6, 10]), any::<u8>()];
        let tree = vec(byte(), 0..20).prop_recursive(4, 200, 22, |inner| {
            vec(inner, 0..22).prop_map(|values| {
                payload(&[], |nest| (1..).zip(&values).for_each(|(kind, it)| nest.put(kind, it)))
            })
        });
        (vec(byte(), header), tree, 0..4096usize).prop_map(|(header, tree, length)| {
            header.into_iter().chain(tree).take(length).collect()
        })
    }
}
