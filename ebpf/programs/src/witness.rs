//! Earns a lease. One packet, the witness, is watched on its way through the slow path. If it
//! leaves exactly once, with nothing changed but its translation, others may go the same way.

#![allow(non_upper_case_globals, reason = "a static's name is the map's name in the kernel")]

use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::macros::btf_map;
use shunt_maps::{
    Arrival, BridgeEntry, Decline, Departure, Exit, Flow, FlowState, Lease, Link, ReportKind,
    SPARE_PACKETS, Shortcut, Ticks, Tuple, ticks,
};

use crate::admission;
use crate::frame::{Frame, Ip};
use crate::kernel::Packet;
use crate::maps::{self, Context};

/// After this many slow packets in a row, only every such packet is a witness.
const PATIENCE: u16 = 8;
/// Conntrack gives a UDP flow its long timeout at the first packet that it sees after this time.
const UDP_STREAM_AGE: Ticks = ticks(2_000_000_000);

#[btf_map]
static shunt_witnesses: PerCpuArray<Witness, 1> = PerCpuArray::new();

/// The kernel takes a packet from ingress to egress on one CPU, so each CPU watches one packet.
#[repr(C)]
pub struct Witness {
    tuple: Tuple,
    /// The lease that the witness is earning.
    shortcut: Shortcut,
    arrival: Arrival,
    identity: usize,
    /// The IP packet's length. Zero when there is no witness.
    length: u32,
    sequence: u32,
    departures: u32,
    is_altered: u8,
    has_hidden_state: u8,
    /// Last, where the tests clear it: each of their runs makes a new packet.
    is_copy: u16,
}

#[inline(always)]
pub fn pending() -> Option<&'static mut Witness> {
    maps::value(shunt_witnesses.get_ptr_mut(0))
}

impl Witness {
    #[inline(always)]
    pub fn is_under_way(&self) -> bool {
        self.length != 0
    }

    /// At ingress, for a packet of an admitted flow that takes the slow path.
    #[inline(always)]
    pub fn start<I: Ip>(
        &mut self,
        packet: Packet,
        frame: &Frame<I>,
        tuple: &Tuple,
        flow: &mut Flow,
        context: &mut Context,
        now: Ticks,
    ) -> Result<(), Decline> {
        // Conntrack shortens its timeout from now until it sees the window open again.
        if frame.closes_window() {
            flow.shortcut.lease.largest = 0;
            return Err(Decline::ZeroWindow);
        }
        let slow_packets = flow.slow_packets.wrapping_add(1);
        flow.slow_packets = slow_packets;
        if slow_packets >= PATIENCE {
            if slow_packets & (slow_packets - 1) == 0 {
                context.report(tuple, ReportKind::STUCK);
            }
            if !slow_packets.is_multiple_of(PATIENCE) {
                return Ok(());
            }
        }
        (self.tuple, self.identity) = (*tuple, packet.identity());
        self.shortcut.translation = flow.shortcut.translation;
        self.shortcut.lease.granted = now;
        self.shortcut.lease.arrival_link = packet.link();
        self.arrival = frame.arrival(packet);
        (self.length, self.sequence) = (frame.ip.length(), frame.sequence());
        (self.departures, self.has_hidden_state) = (0, packet.has_hidden_state().into());
        Ok(())
    }

    /// At egress, for each forwarded packet until the witness is concluded.
    #[inline(always)]
    pub fn see_departure<I: Ip>(&mut self, packet: Packet) {
        let mut frame = Frame::<I>::empty();
        if frame.load(packet).is_err() {
            return;
        }
        let (seen, translated) = (frame.tuple(), self.shortcut.translation.apply(&self.tuple));
        // A mirror's copy may have been made before either address was translated.
        let is_from =
            |it: &Tuple| same(&seen.source, &it.source) & (seen.source_port == it.source_port);
        if !(is_from(&self.tuple) | is_from(&translated)) {
            return;
        }
        let hops = u32::from(self.arrival.ttl).wrapping_sub(frame.ip.ttl().into());
        let is_only_translated = same(&seen, &translated)
            & (frame.ip.length() == self.length)
            & (frame.sequence() == self.sequence)
            & (u16::from(frame.ip.dscp()) == self.arrival.dscp)
            & (hops <= 1);
        self.departures += 1;
        // The kernel also replaces a packet with a copy when a tunnel's header needs more room.
        self.is_copy =
            (packet.identity() != self.identity && !packet.is_on_its_route(&seen)).into();
        self.is_altered = (!is_only_translated).into();
        self.has_hidden_state |= u8::from(packet.has_hidden_state());
        let lease = &mut self.shortcut.lease;
        let (link, mark, priority) = (packet.link(), packet.mark(), packet.priority());
        lease.departure = Departure { link, mark, priority, macs: frame.macs };
        lease.largest = frame.size(packet).min(u16::MAX.into()) as u16;
        lease.hops = hops as u8;
    }

    /// Grants the lease, if it was earned. No more copies of the witness can leave by now.
    #[inline(always)]
    pub fn conclude(&mut self, context: &mut Context) {
        if !self.is_under_way() {
            return;
        }
        self.length = 0;
        let flow = context.flow(&self.tuple).filter(|flow| flow.state != FlowState::RESET);
        let Some(flow) = flow else { return };
        let judged = self.judge(context);
        // A flow that shares the cell then need not wait for the count to double.
        if judged.is_ok() && flow.state == FlowState::UNPROVEN {
            admission::restart_count(&self.tuple);
        }
        if judged.is_ok() || flow.slow_packets >= PATIENCE {
            flow.state = if judged.is_ok() { FlowState::WITNESSED } else { FlowState::UNPROVEN };
        }
        match judged.and_then(|()| self.check_other_direction(context)) {
            Ok(()) => self.grant(flow),
            Err(reason) => {
                flow.declined = reason as u8;
                context.count(reason);
            }
        }
    }

    #[inline(always)]
    fn judge(&mut self, context: &Context) -> Result<(), Decline> {
        let Lease { granted, arrival_link, departure, exit, .. } = &mut self.shortcut.lease;
        match self.departures {
            0 => return Err(Decline::NeverLeft),
            // The witness itself went where no program sees it.
            1 if self.is_copy != 0 => return Err(Decline::LeftTwice),
            1 if self.has_hidden_state != 0 => return Err(Decline::TunnelOrIpsec),
            1 if self.is_altered != 0 => return Err(Decline::Altered),
            1 => {}
            _ => return Err(Decline::LeftTwice),
        }
        let deadline = context.control.heartbeat_deadline;
        if deadline == 0 || ticks(deadline).wrapping_sub(*granted).cast_signed() <= 0 {
            return Err(Decline::NoHeartbeat);
        }
        let (from, to) = (maps::link(arrival_link), maps::link(&departure.link));
        if !from.has(Link::FROM) || !to.has(Link::TO) {
            return Err(Decline::LinkExcluded);
        }
        // The other copies of a flooded frame may have left by ports that have no program.
        let learned = BridgeEntry { port: departure.link, mac: departure.macs[0], padding: 0 };
        if to.has(Link::BRIDGE_PORT) && !maps::is_bridged(&learned) {
            return Err(Decline::Flooded);
        }
        // XDP can set neither.
        let is_unmarked = departure.mark | departure.priority == 0;
        *exit = if is_unmarked && maps::xdp_leads(*arrival_link, departure.link) {
            Exit::XDP
        } else if to.has(Link::PEER) {
            // A veth would have cleared these two.
            (departure.mark, departure.priority) = (0, 0);
            Exit::PEER
        } else {
            Exit::QUEUE
        };
        Ok(())
    }

    /// TCP takes the shortcut both ways or not at all. If conntrack saw only the acknowledgements,
    /// a few duplicates could leave it with its short retransmission timeout for good.
    #[inline(always)]
    fn check_other_direction(&self, context: &Context) -> Result<(), Decline> {
        if !self.tuple.is_tcp() {
            return Ok(());
        }
        match context.flow(&self.shortcut.translation.apply(&self.tuple).reversed()) {
            Some(other) if other.state == FlowState::WITNESSED => Ok(()),
            _ => Err(Decline::OneDirection),
        }
    }

    #[inline(always)]
    fn grant(&self, flow: &mut Flow) {
        let lease = &self.shortcut.lease;
        let is_young_udp =
            !self.tuple.is_tcp() && lease.granted.wrapping_sub(flow.admitted) < UDP_STREAM_AGE;
        flow.spare_packets = if is_young_udp { 0 } else { SPARE_PACKETS };
        (flow.slow_packets, flow.declined) = (0, 0);
        flow.shortcut.lease = *lease;
        flow.shortcut.seal = self.shortcut.seal_for(&self.tuple, &self.arrival);
    }
}

/// Compares word by word. `==` on a struct becomes a loop over its bytes.
#[inline(always)]
fn same<T: bytemuck::Pod>(left: &T, right: &T) -> bool {
    let words = |value| bytemuck::cast_slice::<T, u32>(core::slice::from_ref(value)).iter();
    words(left).zip(words(right)).fold(0, |differing, (a, b)| differing | (a ^ b)) == 0
}
