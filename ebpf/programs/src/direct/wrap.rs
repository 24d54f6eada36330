//! Writes and checks the wrapping.

use bytemuck::Zeroable;
use shunt_maps::direct::{Backend, Frontend, PORT, Wrapper};
use shunt_maps::{Address, Endpoint, Mac, UDP};

use crate::headers::{ETHERNET, Ethernet, Ip, Outer, Role, Summary, same, wire_length};
use crate::maps;
use crate::packet::{Packet, Route, Skb};

/// The route that the packet would take once wrapped.
#[inline(always)]
pub fn route<I: Ip>(
    packet: impl Packet,
    inner: &Summary,
    frontend: &Frontend,
    backend: &Backend,
) -> Route {
    packet.route::<I>(&frontend.node, &backend.address, size::<I>(inner))
}

/// What must fit that route's MTU.
#[inline(always)]
pub fn size<I: Ip>(inner: &Summary) -> u32 {
    // A connection goes direct only if its later packets fit, or can be made to.
    let later = match inner.role {
        Role::Syn if I::VERSION == 6 => 1280,
        Role::Syn if inner.may_be_fragmented => 1500,
        _ => 0,
    };
    inner.size.max(later) + Outer::<I>::LENGTH
}

/// Writes the outer headers, for which there must be room.
#[inline(always)]
pub fn write<I: Ip>(
    packet: impl Packet,
    inner: &Summary,
    (frontend, backend): (&Frontend, &Backend),
    wrapper: &Wrapper,
    macs: [Mac; 2],
) -> bool {
    // Routers and receive queues spread flows by the source port.
    let hash = shunt_maps::direct::flow_hash(&inner.tuple, false);
    let (source_port, length) = (0xc000 | hash as u16, inner.length + Outer::<I>::LENGTH);
    let outer = Outer {
        ip: I::new(&frontend.node, &backend.address, UDP, length, inner.dscp),
        // The client's own checksum covers its data. Without one, GRO leaves these packets apart.
        udp: [source_port.to_be(), PORT.to_be(), wire_length(length - I::LENGTH), 0],
        wrapper: Wrapper { token: backend.token, is_moved: 0, ..*wrapper },
    };
    packet.store(0, &Ethernet { macs, ethertype: I::ETHERTYPE }) && packet.store(ETHERNET, &outer)
}

/// Whether the wrapper is for a backend of `frontend` on this node, and has that backend's token.
#[inline(always)]
pub fn is_genuine(wrapper: &Wrapper, frontend: Endpoint, destination: &Address) -> bool {
    maps::backend(frontend, wrapper.addressee()).is_some_and(|backend| {
        let wrong = (backend.token[0] ^ wrapper.token[0]) | (backend.token[1] ^ wrapper.token[1]);
        let is_here = matches!(backend.state, Backend::LOCAL | Backend::LEFT);
        wrong == 0 && is_here && same(&backend.address, destination)
    })
}

/// Whether a pod on this node may have forged `source`. A CNI's own check for that is in netfilter,
/// which never sees the wrapping. Other links are not checked: a tunnel is not the way back.
#[inline(always)]
pub fn may_be_forged<I: Ip>(packet: Skb, source: &Address, destination: &Address) -> bool {
    maps::may_lead_to_pod(packet.link()) && {
        let back = packet.route::<I>(destination, source, 1);
        !back.exists() || back.link != packet.link()
    }
}

/// Turns a probe round, which changes no checksum.
#[inline(always)]
pub fn reflect<I: Ip>(packet: Skb) -> bool {
    let mut outer = Outer::<I>::zeroed();
    if !packet.load(ETHERNET, &mut outer) {
        return false;
    }
    outer.ip.swap_addresses();
    (outer.udp[0], outer.udp[1]) = (outer.udp[1], outer.udp[0]);
    packet.store(ETHERNET, &outer) && swap_macs(packet)
}

#[inline(always)]
pub fn swap_macs(packet: Skb) -> bool {
    let mut ethernet = Ethernet::EMPTY;
    packet.load(0, &mut ethernet) && packet.store(0, &[ethernet.macs[1], ethernet.macs[0]])
}
