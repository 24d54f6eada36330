//! The link, addresses, routes and routing rules that bring packets to IPVS, over rtnetlink.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL};
use netlink_sys::protocols::NETLINK_ROUTE;

use super::wire::{address_family, family_of, fixed, ip_of};
use crate::dataplane::ipvs::state::{Holding, LINK};
use crate::kernel::netlink::{Batch, Socket, attribute};
use crate::net::Family;

/// Holds a local route for each steered address.
const STEERING_TABLE: u32 = 21_320;
/// Ahead of the rules that CNIs add.
const STEERING_PRIORITY: u32 = 5;
const LOOPBACK: u32 = 1;

const LINK_HEADER: usize = 16;
const ADDRESS_HEADER: usize = 8;
/// A rule's header has a route's layout.
const ROUTE_HEADER: usize = 12;

/// From `linux/fib_rules.h`.
mod rule {
    pub const PRIORITY: u16 = 6;
    pub const MARK: u16 = 10;
    pub const TABLE: u16 = 15;
    pub const MASK: u16 = 16;
    pub const LOOK_UP_TABLE: u8 = 1;
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verb {
    Add,
    Delete,
}

impl Verb {
    /// rtnetlink numbers each deletion right after its addition.
    fn request(self, addition: u16) -> (u16, u16) {
        match self {
            Verb::Add => (addition, NLM_F_CREATE | NLM_F_EXCL),
            Verb::Delete => (addition + 1, 0),
        }
    }
}

pub(super) struct Routing {
    pub socket: Socket,
    /// The index of [`LINK`] when it was last looked for.
    link: Option<u32>,
}

impl Routing {
    pub(super) fn open() -> io::Result<Routing> {
        Ok(Routing { socket: Socket::open(NETLINK_ROUTE)?, link: None })
    }

    /// Says whether the link exists.
    pub(super) fn find_link(&mut self) -> io::Result<bool> {
        let mut request = Batch::default();
        request.push(libc::RTM_GETLINK, 0, &[0; LINK_HEADER], |message| {
            message.text(libc::IFLA_IFNAME, LINK);
        });
        self.link = None;
        match self.socket.query(&request, |_, reply| self.link = link_index(reply)) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(false),
            outcome => outcome.map(|()| self.link.is_some()),
        }
    }

    pub(super) fn holdings(&mut self) -> io::Result<BTreeMap<IpAddr, Holding>> {
        let mut holdings = BTreeMap::<IpAddr, Holding>::new();
        let link = self.link;
        self.dump(libc::RTM_GETADDR, ADDRESS_HEADER, |reply| {
            if let Some(ip) = parse_address(reply).filter(|_| link_index(reply) == link) {
                // An IPv6 address gets its route a moment later, and never loses it to us.
                holdings.insert(ip, Holding { bound: true, local: ip.is_ipv6(), steered: false });
            }
        })?;
        self.dump(libc::RTM_GETROUTE, ROUTE_HEADER, |reply| match parse_local_route(reply) {
            Some((ip, STEERING_TABLE, _)) => holdings.entry(ip).or_default().steered = true,
            Some((ip, _, by)) if Some(by) == link => {
                holdings.entry(ip).and_modify(|holding| holding.local = true);
            }
            _ => {}
        })?;
        Ok(holdings)
    }

    /// The family and mark of each rule that leads to the steering table.
    pub(super) fn steering_rules(&mut self) -> io::Result<Vec<(Family, u32)>> {
        let mut rules = Vec::new();
        self.dump(libc::RTM_GETRULE, ROUTE_HEADER, |reply| rules.extend(parse_rule(reply)))?;
        Ok(rules)
    }

    /// The link stays down: its addresses are local all the same, and it sends nothing.
    pub(super) fn push_link(&self, batch: &mut Batch, verb: Verb) {
        let (kind, flags) = verb.request(libc::RTM_NEWLINK);
        batch.push(kind, flags, &[0; LINK_HEADER], |message| {
            message.text(libc::IFLA_IFNAME, LINK);
            message.nest(libc::IFLA_LINKINFO, |info| info.text(libc::IFLA_INFO_KIND, "dummy"));
        });
    }

    /// The kernel must not pick a Service address as the source for other destinations. Host scope
    /// prevents that for IPv4, and a preferred lifetime of zero for IPv6.
    pub(super) fn push_address(&self, batch: &mut Batch, verb: Verb, ip: IpAddr) {
        let (kind, flags) = verb.request(libc::RTM_NEWADDR);
        let (family, length) = (address_family(Family::of(ip)), IpNet::from(ip).prefix_len());
        let header = [[family, length, 0, libc::RT_SCOPE_HOST], self.index().to_ne_bytes()];
        batch.push(kind, flags, header.as_flattened(), |message| {
            message.ip(libc::IFA_LOCAL, ip);
            if ip.is_ipv6() && verb == Verb::Add {
                let flags = libc::IFA_F_NODAD | libc::IFA_F_NOPREFIXROUTE;
                message.put(libc::IFA_FLAGS, &flags.to_ne_bytes());
                let lifetimes = [0, u32::MAX, 0, 0].map(u32::to_ne_bytes);
                message.put(libc::IFA_CACHEINFO, lifetimes.as_flattened());
            }
        });
    }

    pub(super) fn push_disown(&self, batch: &mut Batch, ip: IpAddr) {
        push_local_route(batch, Verb::Delete, ip, libc::RT_TABLE_LOCAL.into(), self.index());
    }

    pub(super) fn push_steering_route(&self, batch: &mut Batch, verb: Verb, ip: IpAddr) {
        push_local_route(batch, verb, ip, STEERING_TABLE, LOOPBACK);
    }

    pub(super) fn push_rule(&self, batch: &mut Batch, verb: Verb, family: Family, mark: u32) {
        let (kind, flags) = verb.request(libc::RTM_NEWRULE);
        let header = [address_family(family), 0, 0, 0, 0, 0, 0, rule::LOOK_UP_TABLE, 0, 0, 0, 0];
        batch.push(kind, flags, &header, |message| {
            message.put(rule::PRIORITY, &STEERING_PRIORITY.to_ne_bytes());
            message.put(rule::MARK, &mark.to_ne_bytes());
            message.put(rule::MASK, &mark.to_ne_bytes());
            message.put(rule::TABLE, &STEERING_TABLE.to_ne_bytes());
        });
    }

    /// Without the link, an index that none has. Zero would match any link in a deletion.
    fn index(&self) -> u32 {
        self.link.unwrap_or(i32::MAX as u32)
    }

    fn dump(&mut self, kind: u16, header: usize, mut visit: impl FnMut(&[u8])) -> io::Result<()> {
        let mut request = Batch::default();
        request.push(kind, NLM_F_DUMP, &[0; ROUTE_HEADER][..header], |_| {});
        self.socket.query(&request, |_, reply| visit(reply))
    }
}

fn push_local_route(batch: &mut Batch, verb: Verb, ip: IpAddr, table: u32, link: u32) {
    let (kind, flags) = verb.request(libc::RTM_NEWROUTE);
    let (family, length) = (address_family(Family::of(ip)), IpNet::from(ip).prefix_len());
    let header = [[family, length, 0, 0], [0, 0, libc::RT_SCOPE_HOST, libc::RTN_LOCAL], [0; 4]];
    batch.push(kind, flags, header.as_flattened(), |message| {
        message.ip(libc::RTA_DST, ip);
        message.put(libc::RTA_OIF, &link.to_ne_bytes());
        message.put(libc::RTA_TABLE, &table.to_ne_bytes());
    });
}

/// The headers of links and of addresses have it in the same place.
fn link_index(reply: &[u8]) -> Option<u32> {
    reply.get(4..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

fn parse_address(reply: &[u8]) -> Option<IpAddr> {
    let (&[family, length, ..], attributes) = reply.split_first_chunk::<ADDRESS_HEADER>()?;
    let ip = ip_of(attribute(attributes, libc::IFA_ADDRESS)?, family_of(family)?)?;
    (length == IpNet::from(ip).prefix_len()).then_some(ip)
}

/// The address, table and link of a route that delivers one address locally.
fn parse_local_route(reply: &[u8]) -> Option<(IpAddr, u32, u32)> {
    let (header, attributes) = reply.split_first_chunk::<ROUTE_HEADER>()?;
    let &[family, length, _, _, _, _, _, libc::RTN_LOCAL, ..] = header else { return None };
    let ip = ip_of(attribute(attributes, libc::RTA_DST)?, family_of(family)?)?;
    let number = |kind| fixed(attributes, kind).map(u32::from_ne_bytes);
    let route = (ip, number(libc::RTA_TABLE)?, number(libc::RTA_OIF)?);
    (length == IpNet::from(ip).prefix_len()).then_some(route)
}

fn parse_rule(reply: &[u8]) -> Option<(Family, u32)> {
    let (&[family, ..], attributes) = reply.split_first_chunk::<ROUTE_HEADER>()?;
    let number = |kind| fixed(attributes, kind).map(u32::from_ne_bytes);
    let found = (family_of(family)?, number(rule::MARK)?);
    (number(rule::TABLE)? == STEERING_TABLE).then_some(found)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::wire::tests::any_reply;
    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn any_reply_yields_only_its_own_family(
            address in any_reply(ADDRESS_HEADER),
            route in any_reply(ROUTE_HEADER),
        ) {
            let of = |reply: &[u8]| family_of(reply[0]);
            prop_assert!(parse_address(&address).is_none_or(|ip| Some(Family::of(ip)) == of(&address)));
            prop_assert!(parse_local_route(&route).is_none_or(|it| Some(Family::of(it.0)) == of(&route)));
            prop_assert!(parse_rule(&route).is_none_or(|(family, _)| Some(family) == of(&route)));
        }
    }
}
