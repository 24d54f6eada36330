//! The node's links, and what the fast path may do on each.

use std::collections::BTreeMap;
use std::io;

use netlink_packet_core::NLM_F_DUMP;
use shunt_maps::Link;

use super::sys::{Hook, text};
use super::tc::{Occupants, Tc, word};
use crate::kernel::netlink::{Batch, Socket, attribute, attributes};
use crate::plan::PodMatch;

const LINK_HEADER: usize = 16;

#[derive(Clone, Debug, Default)]
pub(super) struct Facts {
    pub name: String,
    kind: String,
    is_ethernet: bool,
    has_queue: bool,
    leaves_namespace: bool,
    master: Option<u32>,
    pub ingress: Occupants,
    pub egress: Occupants,
}

impl Facts {
    fn parse(payload: &[u8]) -> Option<(u32, Facts)> {
        let (header, rest) = payload.split_at_checked(LINK_HEADER)?;
        let is_ethernet = header[2..4] == libc::ARPHRD_ETHER.to_ne_bytes();
        let mut facts = Facts { is_ethernet, ..Facts::default() };
        for (kind, value) in attributes(rest) {
            match kind {
                libc::IFLA_IFNAME => facts.name = text(value),
                libc::IFLA_MASTER => facts.master = word(value),
                libc::IFLA_QDISC => facts.has_queue = value != b"noqueue\0",
                libc::IFLA_LINK_NETNSID => facts.leaves_namespace = true,
                libc::IFLA_LINKINFO => {
                    facts.kind = text(attribute(value, libc::IFLA_INFO_KIND).unwrap_or_default());
                }
                _ => {}
            }
        }
        Some((word(&header[4..8])?, facts))
    }

    pub(super) fn occupants(&self, hook: Hook) -> Occupants {
        if hook == Hook::Ingress { self.ingress } else { self.egress }
    }

    fn has_others(&self) -> bool {
        self.ingress.others || self.egress.others
    }
}

/// By link index.
pub(super) struct Survey(pub BTreeMap<u32, Facts>);

impl Survey {
    pub(super) fn take(tc: &mut Tc) -> io::Result<Survey> {
        let mut request = Batch::default();
        request.push(libc::RTM_GETLINK, NLM_F_DUMP, &[0; LINK_HEADER], |_| {});
        let mut links = BTreeMap::new();
        let mut socket = Socket::open(netlink_sys::protocols::NETLINK_ROUTE)?;
        socket.query(&request, |_, payload| links.extend(Facts::parse(payload)))?;
        tc.read_qdiscs()?;
        for (index, facts) in &mut links {
            facts.ingress = tc.occupants(*index, Hook::Ingress)?;
            facts.egress = tc.occupants(*index, Hook::Egress)?;
        }
        Ok(Survey(links))
    }

    /// `None` for a link that gets no programs. A bridge gets none because its ports do: by the
    /// time that a packet reaches the bridge itself, `br_netfilter` has half translated it.
    pub(super) fn permits(&self, link: &Facts, pods: &[PodMatch]) -> Option<Link> {
        let master = link.master.map(|master| self.0.get(&master)).unwrap_or(Some(link))?;
        let is_port = link.master.is_some();
        if !link.is_ethernet
            || matches!(&*link.kind, "bridge" | "ifb")
            || (is_port && master.kind != "bridge")
        {
            return None;
        }
        // From port to port, a shortcut passes the bridge by.
        let bridge_matters =
            is_port && (master.has_queue || master.has_others() || master.master.is_some());
        let is_bare_veth =
            link.kind == "veth" && link.leaves_namespace && !link.has_queue && !link.egress.others;
        let has_pods = pods.iter().any(|pods| match pods {
            PodMatch::Link(name) => master.name == **name,
            PodMatch::LinkPrefix(prefix) => master.name.starts_with(&**prefix),
            PodMatch::Source(_) => false,
        });
        let permits = [
            (Link::FROM, !bridge_matters && !link.ingress.others_after_ours),
            (Link::TO, !bridge_matters),
            (Link::PEER, is_bare_veth),
            (Link::UNWATCHED, !link.has_others() && !master.has_others()),
            (Link::PODS, has_pods),
        ];
        Some(Link(permits.iter().filter(|(_, holds)| *holds).map(|(bit, _)| bit).sum()))
    }
}

/// Takes shunt's programs off every link, going on past errors.
pub(super) fn detach_all() -> io::Result<()> {
    let mut tc = Tc::open()?;
    let mut outcome = Ok(());
    for ((index, facts), hook) in
        itertools::iproduct!(&Survey::take(&mut tc)?.0, [Hook::Ingress, Hook::Egress])
    {
        if let Some(program) = facts.occupants(hook).ours {
            outcome = outcome.and(tc.detach(*index, hook, program));
        }
    }
    outcome
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn a_link_is_read_whenever_its_header_is_whole(bytes in prop::collection::vec(0..20u8, 0..96)) {
            prop_assert_eq!(Facts::parse(&bytes).is_some(), bytes.len() >= LINK_HEADER);
        }
    }
}
