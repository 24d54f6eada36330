//! The mode's ipsets, and their members.

use ipnet::IpNet;

use crate::dataplane::ipvs::state::{Entry, SetMember, SetName, SetType};
use crate::kernel::ipset::{self, Command, data, parse_ip, parse_port, parse_protocol, put_ip};
use crate::kernel::netlink::wire::fixed;
use crate::kernel::netlink::{Attributes, Batch};
use crate::net::Family;
use crate::plan::Frontend;

pub(super) fn module(set_type: SetType) -> &'static str {
    match set_type {
        SetType::Address => "ip_set_hash_ip",
        SetType::Server => "ip_set_hash_ipport",
        SetType::Source => "ip_set_hash_ipportnet",
        SetType::Hairpin => "ip_set_hash_netnet",
    }
}

pub(super) fn push_create(batch: &mut Batch, name: SetName) {
    // The oldest revision of each type that the `ipset` program can list.
    let kind = match name.set.set_type() {
        SetType::Address => ("hash:ip", 0),
        SetType::Server => ("hash:ip,port", 1),
        SetType::Source => ("hash:ip,port,net", 1),
        SetType::Hairpin => ("hash:net,net", 0),
    };
    ipset::push_create(batch, &name.to_string(), kind, name.family, &[]);
}

pub(super) fn push_entry(batch: &mut Batch, command: Command, entry: &Entry) {
    let set = entry.set.to_string();
    ipset::push_member(batch, command, &set, |nest| put_member(nest, &entry.member));
}

fn put_member(nest: &mut Attributes<'_>, member: &SetMember) {
    match *member {
        SetMember::Address(ip) => put_ip(nest, data::IP, ip),
        SetMember::Server(server) => {
            put_ip(nest, data::IP, server.ip);
            ipset::put_port(nest, server.port, server.protocol);
        }
        SetMember::Source(server, range) => {
            put_member(nest, &SetMember::Server(server));
            put_ip(nest, data::SECOND_IP, range.network());
            nest.put(data::SECOND_PREFIX, &[range.prefix_len()]);
        }
        SetMember::Hairpin(ip) => {
            put_ip(nest, data::IP, ip);
            put_ip(nest, data::SECOND_IP, ip);
        }
    }
}

/// `None` for a member of another shape or family.
pub(super) fn parse_member(nest: &[u8], set_type: SetType, family: Family) -> Option<SetMember> {
    let ip = |kind| parse_ip(nest, kind, family);
    let byte = |kind| fixed(nest, kind).map(u8::from_be_bytes);
    let server = || {
        let protocol = parse_protocol(nest)?;
        Some(Frontend { ip: ip(data::IP)?, port: parse_port(nest)?, protocol })
    };
    Some(match set_type {
        SetType::Address => SetMember::Address(ip(data::IP)?),
        SetType::Server => SetMember::Server(server()?),
        SetType::Source => {
            let range = IpNet::new(ip(data::SECOND_IP)?, byte(data::SECOND_PREFIX)?).ok()?;
            SetMember::Source(server()?, range)
        }
        SetType::Hairpin => {
            SetMember::Hairpin(ip(data::IP).filter(|it| ip(data::SECOND_IP) == Some(*it))?)
        }
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::kernel::ipset::{NETFILTER_HEADER, listed, parse_name};
    use crate::kernel::netlink::wire::tests::{any_reply, payload};

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn what_any_reply_yields_can_be_written_back(reply in any_reply(NETFILTER_HEADER)) {
            prop_assert!(parse_name(&reply).is_none_or(|name| name.len() < reply.len()));
            let set_types = [SetType::Address, SetType::Server, SetType::Source, SetType::Hairpin];
            for (set_type, family) in itertools::iproduct!(set_types, Family::ALL) {
                for member in listed(&reply).filter_map(|it| parse_member(it, set_type, family)) {
                    let written = payload(&[], |nest| put_member(nest, &member));
                    prop_assert!(parse_member(&written, set_type, family).is_some());
                }
            }
        }
    }
}
