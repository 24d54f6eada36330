//! The entries of the flow layer.

use bytemuck::{Pod, Zeroable};

use crate::control::Ticks;
use crate::decline::Decline;
use crate::packet::{Address, Mac, Tuple};

/// Lets a slow flow go longer between renewals, which would otherwise take most of its packets.
pub const SPARE_PACKETS: u8 = 32;

/// The value of `shunt_flows`. With its key it fills the kernel's 256-byte allocation exactly.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Flow {
    pub shortcut: Shortcut,
    /// When a packet last took the shortcut. Zero for never.
    pub last_used: Ticks,
    /// TCP: the end of the furthest segment so far. Zero before the first.
    pub next_sequence: u32,
    pub admitted: Ticks,
    /// Packets sent the slow way since the last lease was granted.
    pub slow_packets: u16,
    pub spare_packets: u8,
    pub state: FlowState,
    pub meter: Meter,
    /// The [`Decline`] that last kept it from a lease. Zero, a reason of picks, for none.
    pub declined: u8,
    pub padding: [u8; 7],
}

impl Flow {
    pub fn declined(&self) -> Option<Decline> {
        Decline::ALL.get(usize::from(self.declined)).copied().filter(|_| self.declined != 0)
    }
}

/// What one direction has sent by the shortcut since it was admitted. A program that removes a
/// flow sends this to `shunt_reports`, where its size tells it from a [`Report`].
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Meter {
    pub bytes: u64,
    pub packets: u64,
    /// A serial number above the flags. With zero, nothing is counted.
    pub id: u32,
    pub frontend: Address,
    pub backend: Address,
    pub frontend_port: u16,
    pub backend_port: u16,
}

impl Meter {
    pub const ON: u32 = 1;
    pub const TCP: u32 = 2;
    pub const REPLY: u32 = 4;
    pub const FLAG_BITS: u32 = 3;
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct FlowState(u8);

impl FlowState {
    pub const UNPROVEN: FlowState = FlowState(0);
    /// Witnesses in this direction succeed.
    pub const WITNESSED: FlowState = FlowState(1);
    /// This side has reset the connection. The entry stays until the proxy has closed it in
    /// conntrack, or a new connection starts.
    pub const RESET: FlowState = FlowState(2);
}

/// All that decides where a packet goes. Any CPU may be rewriting it, and the kernel reuses a
/// deleted entry's memory at once. So a program copies it, then checks the copy's seal.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Shortcut {
    pub translation: Translation,
    pub lease: Lease,
    pub seal: u32,
}

impl Shortcut {
    /// A hash of the shortcut and of the packets that it is for.
    #[inline(always)]
    pub fn seal_for(&self, tuple: &Tuple, arrival: &Arrival) -> u32 {
        // Products of pairs, which unlike a chained hash can be computed side by side.
        #[inline(always)]
        fn sum<T: Pod>(value: &T, first_key: u32) -> u64 {
            let words = bytemuck::cast_slice::<T, u32>(core::slice::from_ref(value));
            let keyed = |index: usize| {
                let key = (first_key + index as u32).wrapping_mul(0x9e37_79b1) >> 1;
                u64::from(words.get(index).copied().unwrap_or(0)) + u64::from(key)
            };
            let product = |pair: usize| keyed(2 * pair).wrapping_mul(keyed(2 * pair + 1));
            (0..words.len().div_ceil(2)).map(product).fold(0, u64::wrapping_add)
        }
        let packet = sum(tuple, 1).wrapping_add(sum(arrival, 16));
        let all =
            packet.wrapping_add(sum(&self.translation, 32)).wrapping_add(sum(&self.lease, 48));
        (all ^ all >> 32) as u32
    }
}

/// What conntrack makes of a packet's addresses and ports. The proxy writes it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Translation {
    pub source: Address,
    pub destination: Address,
    pub source_port: u16,
    pub destination_port: u16,
    /// What the new addresses, and the new ports, add to a checksum. Zero for no change.
    pub address_sum: u16,
    pub port_sum: u16,
}

impl Translation {
    #[inline(always)]
    pub fn apply(&self, tuple: &Tuple) -> Tuple {
        let Translation { source, destination, source_port, destination_port, .. } = *self;
        Tuple { source, destination, source_port, destination_port, ..*tuple }
    }
}

/// Permission to repeat, for a short time, what the slow path did to one packet: the witness.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Lease {
    /// When the witness arrived.
    pub granted: Ticks,
    pub arrival_link: u32,
    pub departure: Departure,
    /// The witness's length, or that of its segments. Zero for no lease.
    pub largest: u16,
    /// What the slow path took off the TTL: 1 when routing, 0 when bridging.
    pub hops: u8,
    pub exit: Exit,
}

/// How a packet that has a lease may be sent on.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Exit(u8);

impl Exit {
    /// By tc, through the link's programs and queue.
    pub const QUEUE: Exit = Exit(0);
    /// By tc, straight into the namespace of the veth's other end.
    pub const PEER: Exit = Exit(1);
    /// By XDP, and else as [`Exit::QUEUE`].
    pub const XDP: Exit = Exit(2);
}

/// What routing and firewalls may have looked at in a packet, beside its tuple and link.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Arrival {
    pub mark: u32,
    pub priority: u32,
    /// Destination, then source.
    pub macs: [Mac; 2],
    pub dscp: u16,
    pub ttl: u16,
}

/// How the slow path sent a packet on.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Departure {
    pub link: u32,
    pub mark: u32,
    pub priority: u32,
    /// Destination, then source.
    pub macs: [Mac; 2],
}

/// The key of `shunt_bridged`: a link address that a bridge has learned on one of its ports.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct BridgeEntry {
    pub port: u32,
    pub mac: Mac,
    pub padding: u16,
}

/// A message in `shunt_reports`, from a program to the proxy.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Report {
    pub tuple: Tuple,
    pub kind: ReportKind,
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct ReportKind(u64);

impl ReportKind {
    /// A flow to a frontend has sent enough packets to be worth admitting.
    pub const BUSY: ReportKind = ReportKind(0);
    /// It has sent so many that it is worth admitting even if it is never answered.
    pub const VERY_BUSY: ReportKind = ReportKind(1);
    /// An admitted flow keeps failing to get a lease. Its translation may have changed.
    pub const STUCK: ReportKind = ReportKind(2);
    /// An admitted TCP flow has entered another quarter of the sequence space.
    pub const SEQUENCE_MOVED: ReportKind = ReportKind(3);
    /// An admitted TCP flow has ended with a RST that has just the expected sequence number.
    pub const RESET: ReportKind = ReportKind(4);
}

/// The one entry of `shunt_counters`, on each CPU.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Counters {
    pub carried: u64,
    pub carried_in_xdp: u64,
    /// Indexed by [`Decline`].
    pub declined: [u64; 48],
}

const _: () = assert!(Decline::ALL.len() <= 48 && size_of::<Flow>() == 160);
const _: () = assert!(size_of::<Meter>() != size_of::<Report>());
