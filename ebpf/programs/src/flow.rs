//! The flow layer. A busy flow is proposed to the proxy, which copies its translation from
//! conntrack. One packet then takes the slow path as a witness; if it leaves so translated, the
//! flow gets a lease on the same way out.

use aya_ebpf::bindings::TC_ACT_SHOT;
use shunt_maps::{Control, Cpu, Departure, Flow, Link, SPARE_PACKETS, Tuple, Witness, ticks};

use crate::frame::{Frame, Ip};
use crate::kernel::{self, Packet, TCP};
use crate::{maps, same, socket};

/// The packets from a client after which a flow is likely to repay the cost of admitting it.
const BUSY_TCP: u8 = 16;
const BUSY_UDP: u8 = 8;
/// Counts start afresh every 2^35 ns, about half a minute.
const HEAT_PERIOD_BITS: u32 = 35;
/// After this many witnesses in a row went unseen, only every such packet is one.
const PATIENCE: u16 = 8;

/// At ingress. `None` leaves the packet to the slow path.
#[inline(always)]
pub fn arrive<I: Ip>(packet: Packet) -> Option<i32> {
    let cpu = maps::cpu()?;
    cpu.witness.length = 0;
    let mut frame = Frame::<I>::empty();
    frame.load(packet)?;
    let tuple = frame.tuple();
    let flow = maps::flow(&tuple);

    if frame.changes_state() {
        // Both directions go, so that conntrack sees the whole of a close or a new start.
        if let Some(flow) = flow {
            maps::forget_flow(&flow.translated.reversed());
            maps::forget_flow(&tuple);
        }
        let socket = packet.socket().filter(|socket| socket.is_connecting());
        if let Some(socket) = socket {
            socket::see_pod_syn(packet, socket, &tuple);
        }
        heat(&tuple)?.packets = 0;
        return None;
    }
    let Some(flow) = flow else {
        count(packet, &tuple);
        return None;
    };
    if frame.ip.ttl() <= 1 {
        return None;
    }
    if frame.is_tcp() {
        follow_sequence(flow, &tuple, frame.sequence_quarter());
    }
    let arrival = frame.arrival(packet);
    let covered = frame.size(packet) <= flow.largest.into() && same(&arrival, &flow.arrival);
    if covered && use_lease(flow, maps::control()?) {
        return carry(packet, &mut frame, flow, cpu);
    }
    if wants_witness(flow, &tuple) && !packet.has_hidden_state() {
        let (length, ttl) = (frame.ip.length(), frame.ip.ttl().into());
        cpu.witness = Witness { tuple, arrival, length, ttl };
    }
    None
}

#[inline(always)]
fn use_lease(flow: &mut Flow, control: &Control) -> bool {
    match control.age(flow.granted, ticks(kernel::now())) {
        Some(age) if age < control.lease => true,
        Some(age) if age < control.longest_lease && flow.spare_packets > 0 => {
            flow.spare_packets -= 1;
            true
        }
        _ => false,
    }
}

#[inline(always)]
fn carry<I: Ip>(packet: Packet, frame: &mut Frame<I>, flow: &Flow, cpu: &mut Cpu) -> Option<i32> {
    if !frame.translate(packet, flow)? {
        return Some(TC_ACT_SHOT);
    }
    cpu.packets += 1;
    packet.set_mark(flow.departure.mark);
    packet.set_priority(flow.departure.priority);
    let link = flow.departure.link;
    Some(if flow.into_peer != 0 { packet.send_into_peer(link) } else { packet.send(link) })
}

/// Conntrack holds a RST against the last acknowledgement that it saw, and calls it invalid from
/// 2 GiB on. A proposal has the proxy make it forget that number.
#[inline(always)]
fn follow_sequence(flow: &mut Flow, tuple: &Tuple, quarter: u8) {
    if flow.quarter != quarter && (flow.quarter == 0 || maps::propose(tuple)) {
        flow.quarter = quarter;
    }
}

/// Backs off from a flow whose witnesses are not seen leaving, and has the proxy check, ever more
/// rarely, whether conntrack now translates it otherwise.
#[inline(always)]
fn wants_witness(flow: &mut Flow, tuple: &Tuple) -> bool {
    let unanswered = flow.unanswered.wrapping_add(1);
    flow.unanswered = unanswered;
    if unanswered >= PATIENCE && unanswered & (unanswered - 1) == 0 {
        maps::propose(tuple);
    }
    unanswered < PATIENCE || unanswered.is_multiple_of(PATIENCE)
}

#[inline(always)]
fn heat(tuple: &Tuple) -> Option<&'static mut maps::Heat> {
    let words: &[u64; 5] = bytemuck::cast_ref(tuple);
    let mix =
        |hash: u64, word: &u64| (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let hash = words.iter().fold(0, mix);
    maps::heat((hash >> (64 - maps::HEAT_CELLS.ilog2())) as u32)
}

/// Counts a packet of an unknown flow, with no state of its own: short flows allocate nothing.
#[inline(always)]
fn count(packet: Packet, tuple: &Tuple) -> Option<()> {
    let (heat, attended_until) = (heat(tuple)?, maps::control()?.attended_until);
    // That time moves on every second, and is cheaper to read than the clock.
    let period = (attended_until >> HEAT_PERIOD_BITS) as u8;
    let packets = if heat.period == period { heat.packets.saturating_add(1) } else { 1 };
    *heat = maps::Heat { period, packets };
    if packets < if tuple.protocol == TCP { BUSY_TCP } else { BUSY_UDP } {
        return None;
    }
    let wanted = kernel::now() < attended_until
        && (maps::may_be_frontend(tuple.target()) || socket::was_translated(packet));
    if !wanted || maps::propose(tuple) {
        heat.packets = 0;
    }
    None
}

/// At egress, for the first forwarded packet on this CPU after a witness came in.
#[inline(always)]
pub fn depart<I: Ip>(packet: Packet, witness: &Witness) -> Option<()> {
    let mut frame = Frame::<I>::empty();
    frame.load(packet)?;
    let flow = maps::flow(&witness.tuple)?;
    let hops = witness.ttl.wrapping_sub(frame.ip.ttl().into());
    let only_translated = same(&frame.tuple(), &flow.translated)
        && frame.ip.length() == witness.length
        && u16::from(frame.ip.dscp()) == witness.arrival.dscp
        && hops <= 1
        && !packet.has_hidden_state();
    let (from, to) = (maps::link(witness.arrival.link)?, maps::link(packet.link())?);
    let now = kernel::now();
    let attended = now < maps::control()?.attended_until;
    if !(only_translated && attended && from.allows(Link::FROM) && to.allows(Link::TO)) {
        return None;
    }
    let into_peer = to.allows(Link::PEER);
    // A veth would have cleared these two.
    let (mark, priority) = if into_peer { (0, 0) } else { (packet.mark(), packet.priority()) };
    flow.arrival = witness.arrival;
    flow.departure = Departure { link: packet.link(), mark, priority, macs: frame.macs };
    flow.into_peer = into_peer.into();
    flow.hops = hops as u8;
    flow.largest = frame.size(packet).min(u16::MAX.into()) as u16;
    flow.unanswered = 0;
    flow.spare_packets = SPARE_PACKETS;
    flow.granted = ticks(now);
    Some(())
}
