//! The link, addresses, routes and routing rules that bring packets to IPVS, over rtnetlink.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use ipnet::IpNet;
use netlink_packet_core::{Emitable, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, Parseable};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::{
    AddressAttribute, AddressFlags, AddressMessage, AddressScope, CacheInfo,
};
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkHeader, LinkInfo, LinkMessage};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteScope, RouteType,
};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use netlink_sys::protocols::NETLINK_ROUTE;

use crate::dataplane::ipvs::state::{AddressState, LINK};
use crate::kernel::netlink::wire::{address_family, family_of};
use crate::kernel::netlink::{Batch, Socket};
use crate::net::Family;

/// Holds a local route for each steered address.
const STEERING_TABLE: u32 = 21_320;
/// Ahead of the rules that CNIs add.
const STEERING_PRIORITY: u32 = 5;
/// Tells a draining address's route from the kernel's own in the local table.
const DRAINING_METRIC: u32 = 21_320;
const LOOPBACK: u32 = 1;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verb {
    Add,
    Delete,
}

impl Verb {
    /// `new` is the `RTM_NEW…` type. Each `RTM_DEL…` type is the number after it.
    fn push(self, batch: &mut Batch, new: u16, message: &impl Emitable) {
        match self {
            Verb::Add => push(batch, new, NLM_F_CREATE | NLM_F_EXCL, message),
            Verb::Delete => push(batch, new + 1, 0, message),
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
        push(&mut request, libc::RTM_GETLINK, 0, &link_by_name());
        self.link = None;
        let index = |reply: &[u8]| LinkHeader::parse(reply).ok().map(|header| header.index);
        match self.socket.query(&request, |_, reply| self.link = index(reply)) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(false),
            outcome => outcome.map(|()| self.link.is_some()),
        }
    }

    pub(super) fn address_states(&mut self) -> io::Result<BTreeMap<IpAddr, AddressState>> {
        let mut address_states = BTreeMap::<IpAddr, AddressState>::new();
        let link = self.link;
        self.dump(libc::RTM_GETADDR, &AddressMessage::default(), |reply| {
            if let Some((ip, _)) = parse_address(reply).filter(|(_, on)| Some(*on) == link) {
                // The kernel adds an IPv6 address's local route late, and we never delete it.
                let (bound, local) = (true, ip.is_ipv6());
                address_states.insert(ip, AddressState { bound, local, ..Default::default() });
            }
        })?;
        self.dump(libc::RTM_GETROUTE, &RouteMessage::default(), |reply| {
            match parse_local_route(reply) {
                Some(LocalRoute { ip, table: STEERING_TABLE, .. }) => {
                    address_states.entry(ip).or_default().steered = true
                }
                Some(LocalRoute { ip, link: LOOPBACK, metric: DRAINING_METRIC, .. }) => {
                    address_states.entry(ip).or_default().routed = true
                }
                Some(LocalRoute { ip, link: by, .. }) if Some(by) == link => {
                    address_states.entry(ip).and_modify(|address_state| address_state.local = true);
                }
                _ => {}
            }
        })?;
        Ok(address_states)
    }

    /// The family and mark of each rule that leads to the steering table.
    pub(super) fn steering_rules(&mut self) -> io::Result<Vec<(Family, u32)>> {
        let mut rules = Vec::new();
        self.dump(libc::RTM_GETRULE, &RuleMessage::default(), |reply| {
            rules.extend(parse_rule(reply))
        })?;
        Ok(rules)
    }

    /// The link is left down, so it sends nothing. Its addresses still count as local.
    pub(super) fn push_link(&self, batch: &mut Batch, verb: Verb) {
        let mut message = link_by_name();
        message.attributes.push(LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Dummy)]));
        verb.push(batch, libc::RTM_NEWLINK, &message);
    }

    /// The kernel must not pick a Service address as the source for other destinations. Host scope
    /// prevents that for IPv4, and a preferred lifetime of zero for IPv6.
    pub(super) fn push_address(&self, batch: &mut Batch, verb: Verb, ip: IpAddr) {
        let mut message = AddressMessage::default();
        message.header.family = netlink_family(Family::of(ip));
        message.header.prefix_len = IpNet::from(ip).prefix_len();
        message.header.scope = AddressScope::Host;
        message.header.index = self.index();
        message.attributes.push(AddressAttribute::Local(ip));
        if ip.is_ipv6() && verb == Verb::Add {
            let mut lifetimes = CacheInfo::default();
            (lifetimes.ifa_preferred, lifetimes.ifa_valid) = (0, u32::MAX);
            message.attributes.extend([
                AddressAttribute::Flags(AddressFlags::Nodad | AddressFlags::Noprefixroute),
                AddressAttribute::CacheInfo(lifetimes),
            ]);
        }
        verb.push(batch, libc::RTM_NEWADDR, &message);
    }

    pub(super) fn push_remove_local_route(&self, batch: &mut Batch, ip: IpAddr) {
        let route = local_route(ip, libc::RT_TABLE_LOCAL.into(), self.index());
        Verb::Delete.push(batch, libc::RTM_NEWROUTE, &route);
    }

    pub(super) fn push_steering_route(&self, batch: &mut Batch, verb: Verb, ip: IpAddr) {
        verb.push(batch, libc::RTM_NEWROUTE, &local_route(ip, STEERING_TABLE, LOOPBACK));
    }

    /// The node's new connections get the source that they will have once the route is gone.
    pub(super) fn push_draining_route(&self, batch: &mut Batch, verb: Verb, ip: IpAddr) {
        let mut route = local_route(ip, libc::RT_TABLE_LOCAL.into(), LOOPBACK);
        route.attributes.push(RouteAttribute::Priority(DRAINING_METRIC));
        if verb == Verb::Add {
            let source = default_source(Family::of(ip));
            route.attributes.extend(source.map(|it| RouteAttribute::PrefSource(it.into())));
        }
        verb.push(batch, libc::RTM_NEWROUTE, &route);
    }

    pub(super) fn push_rule(&self, batch: &mut Batch, verb: Verb, family: Family, mark: u32) {
        let mut message = RuleMessage::default();
        message.header.family = netlink_family(family);
        message.header.action = RuleAction::ToTable;
        message.attributes = vec![
            RuleAttribute::Priority(STEERING_PRIORITY),
            RuleAttribute::FwMark(mark),
            RuleAttribute::FwMask(mark),
            RuleAttribute::Table(STEERING_TABLE),
        ];
        verb.push(batch, libc::RTM_NEWRULE, &message);
    }

    /// If the link is missing, an index that no link has. In a deletion, zero would match any link.
    fn index(&self) -> u32 {
        self.link.unwrap_or(i32::MAX as u32)
    }

    fn dump(
        &mut self,
        kind: u16,
        empty: &impl Emitable,
        mut visit: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let mut request = Batch::default();
        push(&mut request, kind, NLM_F_DUMP, empty);
        self.socket.query(&request, |_, reply| visit(reply))
    }
}

pub(super) fn addresses_of_other_links() -> io::Result<BTreeSet<IpAddr>> {
    let mut request = Batch::default();
    push(&mut request, libc::RTM_GETADDR, NLM_F_DUMP, &AddressMessage::default());
    let (link, mut found) = (nix::net::if_::if_nametoindex(LINK).ok(), BTreeSet::new());
    Socket::open(NETLINK_ROUTE)?.query(&request, |_, reply| {
        let message = AddressMessage::parse(reply).ok().filter(|it| Some(it.header.index) != link);
        for attribute in message.into_iter().flat_map(|it| it.attributes) {
            if let AddressAttribute::Address(ip) | AddressAttribute::Local(ip) = attribute {
                found.insert(ip);
            }
        }
    })?;
    Ok(found)
}

/// The source address of the default route. Connecting a UDP socket sends nothing, and only that
/// route covers the addresses that are reserved for documentation.
fn default_source(family: Family) -> Option<IpAddr> {
    let elsewhere: IpAddr = match family {
        Family::V4 => Ipv4Addr::new(192, 0, 2, 1).into(),
        Family::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1).into(),
    };
    let socket = UdpSocket::bind((family.unspecified(), 0)).ok()?;
    socket.connect((elsewhere, 9)).ok()?;
    let source = socket.local_addr().ok()?.ip();
    (!matches!(source, IpAddr::V6(ip) if ip.is_unicast_link_local())).then_some(source)
}

fn push(batch: &mut Batch, kind: u16, flags: u16, message: &impl Emitable) {
    let mut bytes = vec![0; message.buffer_len()];
    message.emit(&mut bytes);
    batch.push(kind, flags, &bytes, |_| {});
}

fn netlink_family(family: Family) -> AddressFamily {
    address_family(family).into()
}

fn link_by_name() -> LinkMessage {
    let mut message = LinkMessage::default();
    message.attributes.push(LinkAttribute::IfName(LINK.into()));
    message
}

fn local_route(ip: IpAddr, table: u32, link: u32) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = netlink_family(Family::of(ip));
    message.header.destination_prefix_length = IpNet::from(ip).prefix_len();
    message.header.scope = RouteScope::Host;
    message.header.kind = RouteType::Local;
    message.attributes = vec![
        RouteAttribute::Destination(ip.into()),
        RouteAttribute::Oif(link),
        RouteAttribute::Table(table),
    ];
    message
}

/// A /32 or /128 address, and its link.
fn parse_address(reply: &[u8]) -> Option<(IpAddr, u32)> {
    let AddressMessage { header, attributes, .. } = AddressMessage::parse(reply).ok()?;
    let ip = attributes.into_iter().find_map(|attribute| match attribute {
        AddressAttribute::Address(ip) => Some(ip),
        _ => None,
    })?;
    is_one_host(ip, header.family, header.prefix_len).then_some((ip, header.index))
}

/// A route that delivers one address locally.
struct LocalRoute {
    ip: IpAddr,
    table: u32,
    link: u32,
    metric: u32,
}

fn parse_local_route(reply: &[u8]) -> Option<LocalRoute> {
    // A node may have very many other routes, so those are not parsed in full.
    let header = RouteHeader::parse(reply).ok().filter(|header| header.kind == RouteType::Local)?;
    let (mut ip, mut table, mut link, mut metric) = (None, None, None, 0);
    for attribute in RouteMessage::parse(reply).ok()?.attributes {
        match attribute {
            RouteAttribute::Destination(RouteAddress::Inet(to)) => ip = Some(to.into()),
            RouteAttribute::Destination(RouteAddress::Inet6(to)) => ip = Some(to.into()),
            RouteAttribute::Table(number) => table = Some(number),
            RouteAttribute::Oif(index) => link = Some(index),
            RouteAttribute::Priority(number) => metric = number,
            _ => {}
        }
    }
    is_one_host(ip?, header.address_family, header.destination_prefix_length)
        .then_some(LocalRoute { ip: ip?, table: table?, link: link?, metric })
}

fn parse_rule(reply: &[u8]) -> Option<(Family, u32)> {
    let RuleMessage { header, attributes, .. } = RuleMessage::parse(reply).ok()?;
    let mark = attributes.iter().find_map(|attribute| match attribute {
        RuleAttribute::FwMark(mark) => Some(*mark),
        _ => None,
    })?;
    let family = family_of(header.family.into())?;
    attributes.contains(&RuleAttribute::Table(STEERING_TABLE)).then_some((family, mark))
}

fn is_one_host(ip: IpAddr, family: AddressFamily, prefix_length: u8) -> bool {
    family == netlink_family(Family::of(ip)) && prefix_length == IpNet::from(ip).prefix_len()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::kernel::netlink::wire::tests::any_reply;

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn any_reply_yields_only_its_own_family(
            address in any_reply(AddressMessage::default().buffer_len()),
            route in any_reply(RouteMessage::default().buffer_len()),
        ) {
            let of = |reply: &[u8]| family_of(reply[0]);
            prop_assert!(parse_address(&address).is_none_or(|(ip, _)| Some(Family::of(ip)) == of(&address)));
            prop_assert!(parse_local_route(&route).is_none_or(|it| Some(Family::of(it.ip)) == of(&route)));
            prop_assert!(parse_rule(&route).is_none_or(|(family, _)| Some(family) == of(&route)));
        }
    }
}
