//! What a link is, and what the fast path may therefore do on it.

use std::io;

use anyhow::Result;
use aya::programs::TcAttachType;
use netlink_packet_core::{NLM_F_DUMP, Parseable};
use netlink_packet_route::RouteNetlinkMessage::GetLink;
use netlink_packet_route::link::{
    InfoKind, LinkAttribute, LinkExtentMask, LinkFlags, LinkHeader, LinkInfo, LinkLayerType,
    LinkMessage, LinkXdp,
};
use shunt_maps::Link;

use super::rtnetlink::Rtnetlink;
use super::tc::{Attached, Hook, TrafficControl};
use crate::dataplane::ebpf::object::PROGRAMS;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct LinkFacts {
    pub index: u32,
    pub name: String,
    kind: Option<InfoKind>,
    is_ethernet: bool,
    has_queue: bool,
    leaves_namespace: bool,
    pub master: Option<u32>,
    /// When a bridge's state, MTU or address changes, its ports' leases end.
    state: (bool, u32, Vec<u8>),
    /// In the order of [`PROGRAMS`]: ingress, then egress.
    pub attached: [Attached; 2],
    /// Its id.
    pub xdp_program: Option<u32>,
}

impl LinkFacts {
    fn from_message(message: LinkMessage) -> LinkFacts {
        let LinkHeader { index, link_layer_type, flags, .. } = message.header;
        let is_ethernet = link_layer_type == LinkLayerType::Ether;
        let mut facts = LinkFacts { index, is_ethernet, ..LinkFacts::default() };
        facts.state.0 = flags.contains(LinkFlags::Up);
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => facts.name = name,
                LinkAttribute::Controller(master) => facts.master = Some(master),
                LinkAttribute::Qdisc(kind) => facts.has_queue = kind != "noqueue",
                LinkAttribute::LinkNetNsId(_) => facts.leaves_namespace = true,
                LinkAttribute::Mtu(mtu) => facts.state.1 = mtu,
                LinkAttribute::Address(address) => facts.state.2 = address,
                LinkAttribute::Xdp(details) => {
                    facts.xdp_program = details.into_iter().find_map(|detail| match detail {
                        LinkXdp::ProgId(id) => Some(id),
                        _ => None,
                    });
                }
                LinkAttribute::LinkInfo(infos) => {
                    facts.kind = infos.into_iter().find_map(|info| match info {
                        LinkInfo::Kind(kind) => Some(kind),
                        _ => None,
                    });
                }
                _ => {}
            }
        }
        facts
    }

    pub(super) fn mac(&self) -> &[u8] {
        &self.state.2
    }

    pub(super) fn is_veth(&self) -> bool {
        self.kind == Some(InfoKind::Veth)
    }

    pub(super) fn hook(&self, direction: TcAttachType) -> Hook<'_> {
        Hook { index: self.index, link_name: &self.name, direction }
    }

    /// `None` for a link that gets no programs. A bridge gets none because its ports do: by the
    /// time that a packet reaches the bridge itself, `br_netfilter` has half translated it.
    pub(super) fn permissions(&self, master: Option<&LinkFacts>) -> Option<Link> {
        let bridge = master.filter(|master| master.kind == Some(InfoKind::Bridge));
        if !self.is_ethernet
            || matches!(self.kind, Some(InfoKind::Bridge | InfoKind::Ifb))
            || self.master.is_some() != bridge.is_some()
        {
            return None;
        }
        // From port to port, a shortcut passes the bridge by.
        let bridge_matters = bridge.is_some_and(|bridge| {
            bridge.has_queue
                || bridge.master.is_some()
                || bridge.attached.iter().any(|it| it.others)
        });
        let [ingress, egress] = &self.attached;
        let is_veth = self.is_veth();
        let may_lead_to_pod =
            is_veth || matches!(self.kind, Some(InfoKind::Netkit | InfoKind::Tun));
        let flags = [
            (Link::MAY_LEAD_TO_POD, may_lead_to_pod),
            (Link::FROM, !bridge_matters && !ingress.others_after_ours),
            (Link::TO, !bridge_matters),
            (Link::PEER, is_veth && self.leaves_namespace && !self.has_queue && !egress.others),
            (Link::BRIDGE_PORT, bridge.is_some()),
        ];
        Some(Link(flags.iter().filter(|(_, holds)| *holds).map(|(flag, _)| flag).sum()))
    }
}

pub(super) struct LinkReader {
    socket: Rtnetlink,
    pub tc: TrafficControl,
}

impl LinkReader {
    pub(super) fn open() -> io::Result<LinkReader> {
        Ok(LinkReader { socket: Rtnetlink::open()?, tc: TrafficControl::open()? })
    }

    pub(super) fn indexes(&mut self) -> io::Result<Vec<u32>> {
        let mut indexes = Vec::new();
        let listed = self.socket.query(&GetLink(request(0)), NLM_F_DUMP, |payload| {
            indexes.extend(LinkHeader::parse(payload).map(|header| header.index));
        });
        match listed {
            // Links came or went meanwhile, and each of those is announced by itself.
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(indexes),
            listed => listed.map(|()| indexes),
        }
    }

    /// `None` for a link that is gone, or was renamed or removed while it was being read.
    pub(super) fn read(&mut self, index: u32) -> Result<Option<LinkFacts>> {
        let Some(mut facts) = self.read_bare(index)? else { return Ok(None) };
        let [ingress, egress] =
            PROGRAMS.map(|(_, direction)| self.tc.attached(facts.hook(direction)));
        // A link that is being removed would seem to have lost its programs.
        let has_programs =
            matches!((&ingress, &egress), (Ok(a), Ok(b)) if a.ours.and(b.ours).is_some());
        if !has_programs && self.read_bare(index)?.is_none_or(|again| again.name != facts.name) {
            return Ok(None);
        }
        facts.attached = [ingress?, egress?];
        Ok(Some(facts))
    }

    fn read_bare(&mut self, index: u32) -> Result<Option<LinkFacts>> {
        let mut found = None;
        let read = |payload: &[u8]| found = Some(LinkMessage::parse(payload));
        match self.socket.query(&GetLink(request(index)), 0, read) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
            asked => Ok(asked.map(|()| found)?.transpose()?.map(LinkFacts::from_message)),
        }
    }
}

fn request(index: u32) -> LinkMessage {
    let mut request = LinkMessage::default();
    request.header.index = index;
    request.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
    request
}
