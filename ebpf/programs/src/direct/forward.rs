//! Decides where a packet for a direct frontend goes, whether it came from a client or wrapped.
//!
//! A node that has the connection keeps the packet. Otherwise it goes to each owner of its slot in
//! turn, and at last to the first owner again, which takes it as new.

use aya_ebpf::bindings::TC_ACT_SHOT;
use bytemuck::Zeroable;
use shunt_maps::direct::{
    Backend, BackendId, Frontend, Outcome, PORT, Seconds, VERSION, Wrapper, flow_hash,
};
use shunt_maps::{Endpoint, UDP};

use crate::headers::{ETHERNET, Ip, Outer, Role, Summary};
use crate::packet::{Packet, Skb};
use crate::{flows, maps, too_big, wrap};

/// The verdict for a packet that goes on to this node's netfilter.
pub const STAYS: i32 = crate::NEXT;

#[inline(always)]
pub fn in_tc<I: Ip>(packet: Skb) -> i32 {
    let (mut inner, mut wrapper) = (Summary::empty(), Wrapper::zeroed());
    if !inner.read::<I>(packet, ETHERNET) {
        return STAYS;
    }
    let found = maps::frontend(&inner.tuple.target());
    let is_wrapped = found.is_none();
    let is_ours = match found {
        Some(_) => packet.is_for_this_host(),
        None => {
            (inner.tuple.destination_port, inner.tuple.protocol) == (PORT.to_be(), UDP)
                && inner.role == Role::Data
                && packet.load(Outer::<I>::WRAPPER, &mut wrapper)
                && wrapper.version == VERSION
        }
    };
    let Some(node) = maps::node().filter(|_| is_ours) else { return STAYS };
    let now = maps::now();
    if now >= node.carries_until {
        return STAYS;
    }
    let is_alive = now < node.opens_until;

    let frontend = match found {
        Some(frontend) if frontend.is_pod(&inner.tuple.source) => return STAYS,
        Some(frontend) => frontend,
        None if wrapper.kind == Wrapper::PROBE && is_alive => {
            return answer_probe::<I>(packet, &inner, &wrapper);
        }
        None => {
            let Some(frontend) = look_inside::<I>(packet, &mut inner, &wrapper) else {
                // It stays what it seems: a datagram for the pod, which the firewall judges.
                maps::count(Outcome::Refused);
                return STAYS;
            };
            let link = link_of_client::<I>(packet, &inner, &wrapper);
            if link != packet.link() {
                wrapper.is_moved = 1;
                let is_marked = packet.store(Outer::<I>::WRAPPER, &wrapper);
                return if is_marked { packet.arrive_by(link) } else { give_up() };
            }
            frontend
        }
    };
    let takes_new = is_alive && frontend.is_retired == 0;
    Journey { packet, inner: &inner, frontend, is_wrapped, takes_new, now }.go::<I>(&mut wrapper)
}

#[inline(always)]
fn answer_probe<I: Ip>(packet: Skb, outer: &Summary, wrapper: &Wrapper) -> i32 {
    let mut frontend = Endpoint::zeroed();
    let is_ready = packet.load(ETHERNET + Outer::<I>::LENGTH, &mut frontend)
        && maps::frontend(&frontend).is_some_and(|it| it.is_retired == 0)
        && wrap::is_genuine(wrapper, frontend, &outer.tuple.destination)
        && !wrap::may_be_forged::<I>(packet, &outer.tuple.source, &outer.tuple.destination);
    match is_ready {
        true if wrap::reflect::<I>(packet) => packet.send(packet.link()),
        true => TC_ACT_SHOT,
        false => STAYS,
    }
}

/// Replaces the summary of the outer packet with that of the inner, and returns its frontend if a
/// node has sent it to one of that frontend's backends here.
#[inline(always)]
fn look_inside<I: Ip>(
    packet: Skb,
    summary: &mut Summary,
    wrapper: &Wrapper,
) -> Option<&'static Frontend> {
    let (sender, destination) = (summary.tuple.source, summary.tuple.destination);
    if wrapper.kind != Wrapper::PACKET || !summary.read::<I>(packet, ETHERNET + Outer::<I>::LENGTH)
    {
        return None;
    }
    let frontend = maps::frontend(&summary.tuple.target())?;
    // A packet that this node has moved arrives by its client's link.
    let (source, target) = match wrapper.is_moved {
        0 => (sender, destination),
        _ => (summary.tuple.source, summary.tuple.destination),
    };
    let is_sound = summary.role != Role::FirstFragment
        && !frontend.is_pod(&sender)
        && !frontend.is_pod(&summary.tuple.source)
        && wrap::is_genuine(wrapper, summary.tuple.target(), &destination)
        && !wrap::may_be_forged::<I>(packet, &source, &target);
    is_sound.then_some(frontend)
}

/// The link by which netfilter should see the packet arrive: the one that leads to the client.
/// Strict reverse-path filtering would drop it on a tunnel's link.
#[inline(always)]
fn link_of_client<I: Ip>(packet: Skb, inner: &Summary, wrapper: &Wrapper) -> u32 {
    if wrapper.is_moved != 0 {
        packet.take_for_this_host();
        return packet.link();
    }
    let back = packet.route::<I>(&inner.tuple.destination, &inner.tuple.source, 1);
    let can_move = back.exists() && back.link != packet.link() && maps::has_programs(back.link);
    if can_move { back.link } else { packet.link() }
}

/// A connection that is surely new has no earlier owner to ask, unless one may hold an affinity.
#[inline(always)]
fn asks_earlier_owners(inner: &Summary, frontend: &Frontend) -> bool {
    inner.role != Role::Syn || frontend.affinity != 0
}

#[inline(always)]
fn slot(inner: &Summary, frontend: &Frontend) -> [BackendId; 4] {
    let hash = flow_hash(&inner.tuple, frontend.hashes_source != 0);
    maps::owners(&inner.tuple, hash).map_or([0; 4], |owners| *owners)
}

#[inline(always)]
pub fn name_owners(wrapper: &mut Wrapper, inner: &Summary, frontend: &Frontend) {
    let owners = slot(inner, frontend);
    wrapper.version = VERSION;
    wrapper.owners =
        if asks_earlier_owners(inner, frontend) { owners } else { [owners[0], 0, 0, 0] };
}

#[inline(always)]
fn give_up() -> i32 {
    maps::count(Outcome::Dropped);
    TC_ACT_SHOT
}

#[derive(Clone, Copy)]
struct Journey<'a> {
    packet: Skb,
    inner: &'a Summary,
    frontend: &'a Frontend,
    is_wrapped: bool,
    /// False if only the TCP connections that are open may still go direct.
    takes_new: bool,
    now: Seconds,
}

impl Journey<'_> {
    #[inline(always)]
    fn go<I: Ip>(self, wrapper: &mut Wrapper) -> i32 {
        let Journey { inner, frontend, now, .. } = self;
        if let Some(known) = flows::recognise(inner, now) {
            return self.deliver::<I>(known.pick, Outcome::OnNat);
        }
        let mut pick = flows::affinity(inner, frontend, now);
        let reason = if !self.takes_new && inner.may_open() {
            Outcome::Retired
        } else if pick != 0 || inner.role == Role::FirstFragment {
            Outcome::Fragment
        } else if let Some(backend) = self.next_owner(wrapper) {
            let route = wrap::route::<I>(self.packet, inner, frontend, backend);
            if route.exists() {
                return self.send::<I>(backend, wrapper, &route);
            } else if !route.is_too_narrow() {
                Outcome::NoRoute
            } else if inner.role == Role::Syn || (inner.may_open() && inner.may_be_fragmented) {
                Outcome::NoPathMtuDiscovery
            } else {
                return self.report_mtu::<I>(route.mtu);
            }
        } else {
            let first = maps::backend(inner.tuple.target(), wrapper.owners[0]);
            if first.is_some_and(|it| it.state == Backend::LOCAL) {
                pick = wrapper.owners[0];
            }
            Outcome::NotReady
        };
        // The rest of a UDP flow follows its fragments, but a TCP connection cannot move.
        let is_stray = inner.role == Role::Error || (pick == 0 && !inner.may_open());
        if !is_stray {
            flows::remember(inner, frontend, pick, now);
        } else if self.is_wrapped && inner.role == Role::Error {
            // Conntrack would not translate it, and the router would send it round again.
            return give_up();
        }
        self.deliver::<I>(pick, reason)
    }

    /// The next owner on another node that can be asked. Sets the wrapper's step to it.
    #[inline(always)]
    fn next_owner(self, wrapper: &mut Wrapper) -> Option<&'static Backend> {
        let Journey { inner, frontend, .. } = self;
        let next_step = if self.is_wrapped { u32::from(wrapper.step) + 1 } else { 0 };
        if !self.is_wrapped {
            name_owners(wrapper, inner, frontend);
        } else if wrapper.step == 0
            && wrapper.owners[1] == 0
            && asks_earlier_owners(inner, frontend)
        {
            // The sender may have started after the slot changed, or not have heard of it yet.
            let ([a, b, c, d], first) = (slot(inner, frontend), wrapper.owners[0]);
            wrapper.owners = if a == first { [a, b, c, d] } else { [first, a, b, c] };
        }
        let can_ask = |it: &&Backend| {
            it.state == Backend::READY || (it.state == Backend::SILENT && !inner.may_open())
        };
        let last_step = u32::from(Wrapper::LAST_STEP);
        for step in 0..=last_step {
            let id = wrapper.owners[step as usize % 4];
            if step >= next_step
                && id != 0
                && let Some(backend) = maps::backend(inner.tuple.target(), id).filter(can_ask)
            {
                wrapper.step = step as u8;
                return Some(backend);
            }
        }
        None
    }

    #[inline(always)]
    fn send<I: Ip>(
        self,
        backend: &Backend,
        wrapper: &Wrapper,
        route: &crate::packet::Route,
    ) -> i32 {
        let Journey { packet, inner, frontend, is_wrapped, .. } = self;
        if !((is_wrapped || packet.make_room::<I>())
            && wrap::write::<I>(packet, inner, (frontend, backend), wrapper, route.macs))
        {
            return give_up();
        }
        maps::count(if is_wrapped { Outcome::PassedOn } else { Outcome::Wrapped });
        if route.has_neighbour() {
            packet.send(route.link)
        } else {
            packet.resolve_and_send(route.link)
        }
    }

    #[inline(always)]
    fn report_mtu<I: Ip>(self, mtu: u16) -> i32 {
        let mtu = mtu.saturating_sub(Outer::<I>::LENGTH as u16);
        if self.inner.role == Role::Error
            || !(self.unwrap::<I>() && too_big::answer::<I>(self.packet, self.inner, mtu))
        {
            return give_up();
        }
        maps::count(Outcome::TooBig);
        self.packet.send(self.packet.link())
    }

    /// Leaves the packet to netfilter. Without a pick it takes the NAT path, for `reason`.
    #[inline(always)]
    fn deliver<I: Ip>(self, pick: BackendId, reason: Outcome) -> i32 {
        if !self.unwrap::<I>() {
            return give_up();
        }
        // nftables reads and clears the pick only while the frontend is direct.
        if pick != 0 && self.frontend.is_retired == 0 {
            self.packet.set_priority(pick);
        }
        maps::count(if pick == 0 { reason } else { Outcome::Delivered });
        STAYS
    }

    #[inline(always)]
    fn unwrap<I: Ip>(self) -> bool {
        !self.is_wrapped || self.packet.adjust(-(Outer::<I>::LENGTH as i32), 0)
    }
}
