//! The packets of an admitted flow: carried under a lease, or else left to the slow path.

use aya_ebpf::bindings::TC_ACT_SHOT;
use aya_ebpf::bindings::xdp_action::XDP_DROP;
use shunt_maps::{
    Arrival, Control, Decline, Dependency, Exit, Flow, FlowState, Lease, ReportKind, Shortcut,
    Ticks, Tuple, ticks,
};

use crate::frame::{ETHERNET, Frame, Ip};
use crate::kernel::{self, Packet, Verdict};
use crate::maps::{self, Context};
use crate::witness::Witness;
use crate::xdp_frame::XdpFrame;

#[inline(always)]
pub fn forward<I: Ip>(
    packet: Packet,
    frame: &mut Frame<I>,
    tuple: &Tuple,
    flow: &mut Flow,
    context: &mut Context,
    witness: &mut Witness,
) -> Result<Verdict, Decline> {
    if frame.ip.ttl() <= 1 {
        flow.declined = Decline::TtlExpiring as u8;
        return Err(Decline::TtlExpiring);
    }
    if tuple.is_tcp() {
        follow_sequence(frame.sequence_end(), tuple, flow, context);
    }
    let (shortcut, arrival) = (maps::snapshot(&flow.shortcut), frame.arrival(packet));
    let now = ticks(kernel::now());
    let leased = covers(&shortcut, packet.link(), frame.size(packet), tuple, &arrival)
        .and_then(|()| check_revocations(&shortcut, tuple, context.control, now))
        .and_then(|()| check_age(&shortcut.lease, flow, context.control, now));
    if let Err(reason) = leased {
        if let Err(reason) = witness.start(packet, frame, tuple, flow, context, now) {
            flow.declined = reason as u8;
            context.count(reason);
        }
        return Err(reason);
    }

    if !frame.translate(packet, &shortcut)? {
        return Ok(TC_ACT_SHOT as Verdict);
    }
    record_use(flow, packet.length(), now);
    context.counters.carried += 1;
    let Lease { departure, exit, .. } = shortcut.lease;
    packet.set_mark(departure.mark);
    packet.set_priority(departure.priority);
    Ok(if exit == Exit::PEER {
        packet.send_into_peer(departure.link)
    } else {
        packet.send(departure.link)
    })
}

/// Carries what tc would, if the lease allows XDP. `None` leaves the packet to tc, untouched and
/// uncounted. So every witness, and every end of a connection, is tc's.
#[inline(always)]
pub fn forward_in_xdp<I: Ip>(packet: XdpFrame) -> Option<u32> {
    let mut frame = Frame::<I>::empty();
    frame.load_in_xdp(packet)?;
    if frame.changes_state() || frame.ip.ttl() <= 1 || frame.has_unfinished_checksum() {
        return None;
    }
    let (tuple, context) = (&frame.tuple(), &mut Context::get()?);
    let flow = context.flow(tuple)?;
    let (shortcut, now) = (maps::snapshot(&flow.shortcut), ticks(kernel::now()));
    if shortcut.lease.exit != Exit::XDP {
        return None;
    }
    covers(&shortcut, packet.link(), frame.ip.length(), tuple, &frame.unmarked_arrival()).ok()?;
    check_revocations(&shortcut, tuple, context.control, now).ok()?;
    // Last, since it may use a spare packet up.
    check_age(&shortcut.lease, flow, context.control, now).ok()?;

    if tuple.is_tcp() {
        follow_sequence(frame.sequence_end(), tuple, flow, context);
    }
    if frame.translate_in_xdp(packet, &shortcut).is_none() {
        return Some(XDP_DROP);
    }
    record_use(flow, packet.length(), now);
    context.counters.carried_in_xdp += 1;
    Some(packet.send(shortcut.lease.departure.link))
}

#[inline(always)]
fn record_use(flow: &mut Flow, frame_length: u32, now: Ticks) {
    flow.last_used = now;
    if flow.meter.id != 0 {
        flow.meter.packets += 1;
        flow.meter.bytes += u64::from(frame_length.wrapping_sub(ETHERNET as u32));
    }
}

/// For a SYN, FIN or RST. Ends the shortcut both ways, so that conntrack sees all that follows.
#[inline(always)]
pub fn close<I: Ip>(frame: &Frame<I>, tuple: &Tuple, flow: &mut Flow, context: &mut Context) {
    let opposite = flow.shortcut.translation.apply(tuple).reversed();
    // The receiver ignores a RST with any other sequence number. Conntrack may cut its timeout all
    // the same, until it sees the next packet. So that packet must not have a lease.
    if frame.is_reset() && frame.sequence() != flow.next_sequence {
        flow.shortcut.lease.largest = 0;
        if let Some(other) = context.flow(&opposite) {
            other.shortcut.lease.largest = 0;
        }
        return;
    }
    maps::report_meter(&flow.meter);
    if let Some(other) = context.flow(&opposite) {
        maps::report_meter(&other.meter);
    }
    context.forget_flow(&opposite);
    if frame.is_reset() {
        // Conntrack has missed packets, so it cannot tell this RST from a stray one.
        (flow.state, flow.shortcut.lease.largest) = (FlowState::RESET, 0);
        context.report(tuple, ReportKind::RESET);
    } else {
        context.forget_flow(tuple);
    }
}

/// Whether the lease is whole, and was granted to packets like this one.
#[inline(always)]
fn covers(
    shortcut: &Shortcut,
    link: u32,
    size: u32,
    tuple: &Tuple,
    arrival: &Arrival,
) -> Result<(), Decline> {
    let lease = &shortcut.lease;
    if lease.largest == 0 {
        Err(Decline::NoLease)
    } else if size > lease.largest.into() {
        Err(Decline::TooLarge)
    } else if lease.arrival_link != link || shortcut.seal != shortcut.seal_for(tuple, arrival) {
        Err(Decline::ArrivalChanged)
    } else {
        Ok(())
    }
}

#[inline(always)]
fn check_revocations(
    Shortcut { translation, lease, .. }: &Shortcut,
    tuple: &Tuple,
    control: &Control,
    now: Ticks,
) -> Result<(), Decline> {
    // Ages are compared, since the clock wraps.
    let predates = |revoked: Ticks| now.wrapping_sub(lease.granted) >= now.wrapping_sub(revoked);
    let has_changed = |dependency| maps::revoked(dependency).is_none_or(predates);
    let is_revoked = predates(control.all_revoked)
        || (predates(control.last_revoked)
            && (has_changed(Dependency::Link(lease.arrival_link))
                || has_changed(Dependency::Link(lease.departure.link))
                || has_changed(Dependency::Mac(lease.departure.macs[0]))
                || has_changed(Dependency::Address(tuple.source))
                || has_changed(Dependency::Address(translation.destination))));
    if is_revoked { Err(Decline::LeaseRevoked) } else { Ok(()) }
}

#[inline(always)]
fn check_age(lease: &Lease, flow: &mut Flow, control: &Control, now: Ticks) -> Result<(), Decline> {
    let age = now.wrapping_sub(lease.granted);
    if age >= control.lease {
        let spare = flow.spare_packets.checked_sub(1).filter(|_| age < control.longest_lease);
        flow.spare_packets = spare.ok_or(Decline::LeaseExpired)?;
    }
    Ok(())
}

/// Conntrack holds a RST against the last acknowledgement that it saw, and calls it invalid from
/// 2 GiB on. So after each gibibyte, the proxy is asked to make it forget that number.
#[inline(always)]
fn follow_sequence(end: u32, tuple: &Tuple, flow: &mut Flow, context: &mut Context) {
    let (is_first, last) = (flow.next_sequence == 0, flow.next_sequence);
    let is_further = end.wrapping_sub(last).cast_signed() > 0;
    let is_same_quarter = (end ^ last) >> 30 == 0;
    if is_first
        || (is_further && (is_same_quarter || context.report(tuple, ReportKind::SEQUENCE_MOVED)))
    {
        flow.next_sequence = end;
    }
}
