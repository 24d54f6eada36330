//! Wraps the packets whose way is plain, in XDP. All others are left to tc.

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use bytemuck::Zeroable;
use shunt_maps::direct::{Backend, BackendId, Frontend, Outcome, Wrapper, seconds};
use shunt_maps::xdp::{XdpLink, is_unfinished};

use crate::headers::{ETHERNET, Ethernet, Ip, Role, Summary, same};
use crate::maps::{self, Way};
use crate::packet::Packet;
use crate::xdp_frame::XdpFrame;
use crate::{flows, forward, wrap};

#[inline(always)]
pub fn forward<I: Ip>(packet: XdpFrame, ethernet: &Ethernet) -> u32 {
    let (mut inner, mut wrapper) = (Summary::empty(), Wrapper::zeroed());
    if !inner.read::<I>(packet, ETHERNET) || matches!(inner.role, Role::FirstFragment | Role::Error)
    {
        return XDP_PASS;
    }
    let tuple = &inner.tuple;
    let Some(frontend) = maps::frontend(&tuple.target()) else {
        maps::try_flow_layer(packet);
        return XDP_PASS;
    };
    let (Some(node), Some(from)) = (maps::node(), maps::xdp_link(packet.link())) else {
        return XDP_PASS;
    };
    let ([a, b, c], now) = (ethernet.macs[0], maps::clock());
    // Before the lookup of the flow, so that the CPU waits for both cache misses at once.
    forward::name_owners(&mut wrapper, &inner, frontend);
    let is_plain = (from.mac[0] ^ a) | (from.mac[1] ^ b) | (from.mac[2] ^ c) == 0
        && seconds(now) < node.opens_until
        && frontend.is_retired == 0
        && !frontend.is_pod(&tuple.source)
        && has_its_checksum::<I>(packet, &inner)
        && maps::known(tuple).is_none()
        && (frontend.affinity == 0 || maps::known(&flows::affinity_key(tuple)).is_none());
    if !is_plain {
        return XDP_PASS;
    }
    let way = find_way::<I>(packet, &inner, (frontend, wrapper.owners[0]), from, now);
    let Some(way) = way.filter(|_| packet.make_room::<I>()) else { return XDP_PASS };
    if !wrap::write::<I>(packet, &inner, (frontend, &way.backend), &wrapper, way.macs) {
        return XDP_DROP;
    }
    maps::count(Outcome::WrappedInXdp);
    packet.send(way.to)
}

#[inline(always)]
fn has_its_checksum<I: Ip>(packet: XdpFrame, inner: &Summary) -> bool {
    let transport = ETHERNET + I::LENGTH;
    let checksum =
        if inner.tuple.is_tcp() { packet.get(transport + 16) } else { packet.get(transport + 6) };
    let length = inner.length.wrapping_sub(I::LENGTH) as u16;
    checksum.is_some_and(|it| !is_unfinished(it, &inner.tuple, length))
}

/// Looks the backend, its route and its neighbour up once in each tick of the kernel's clock.
#[inline(always)]
fn find_way<I: Ip>(
    packet: XdpFrame,
    inner: &Summary,
    (frontend, id): (&Frontend, BackendId),
    from: &XdpLink,
    now: u64,
) -> Option<&'static Way> {
    let (target, size) = (inner.tuple.target(), wrap::size::<I>(inner));
    let way = maps::way(&target, id)?;
    let is_fresh = way.found == now
        && (way.id, way.from) == (id, from.index)
        && (way.frontend.port, way.frontend.protocol) == (target.port, target.protocol)
        && same(&way.frontend.address, &target.address)
        && size <= way.largest;
    if !is_fresh {
        let backend = maps::backend(target, id).filter(|it| it.state == Backend::READY)?;
        let route = packet.route::<I>(&frontend.node, &backend.address, size);
        if !(route.has_neighbour() && from.leads_to(maps::xdp_link(route.link)?)) {
            return None;
        }
        (way.found, way.frontend, way.id, way.from) = (now, target, id, from.index);
        (way.largest, way.backend, way.to, way.macs) = (size, *backend, route.link, route.macs);
    }
    Some(way)
}
