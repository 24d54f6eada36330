//! The keys and values that the eBPF programs and the proxy exchange.
//!
//! Addresses, ports and checksums hold their bytes in the order of the wire.

#![no_std]

use bytemuck::{Pod, Zeroable};

/// Names the folder of pins. Raise it with any change to a type here or to a map's definition:
/// a release adopts the pinned maps of its own layout without looking inside.
pub const LAYOUT: u32 = 1;

/// The packet priority by which the SYN of a connection that the socket layer translated asks
/// the slow path for the connection mark.
pub const TRANSLATED_PRIORITY: u32 = 0x7368_0001;

/// An IPv6 address, or an IPv4 address mapped into one.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Address(pub [u32; 4]);

impl Address {
    const MAPPED: u32 = 0xffff_u32.to_be();

    #[inline(always)]
    pub fn v4(address: u32) -> Address {
        Address([0, 0, Address::MAPPED, address])
    }

    #[inline(always)]
    pub fn is_v4(&self) -> bool {
        self.0[0] | self.0[1] | (self.0[2] ^ Address::MAPPED) == 0
    }

    /// The address that stands for every NodePort address of this one's family.
    #[inline(always)]
    pub fn unspecified(&self) -> Address {
        if self.is_v4() { Address::v4(0) } else { Address([0; 4]) }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Endpoint {
    pub address: Address,
    pub port: u16,
    pub protocol: u16,
}

/// The coarse monotonic clock in units of about a millisecond. It wraps.
pub type Ticks = u32;

#[inline(always)]
pub const fn ticks(nanoseconds: u64) -> Ticks {
    (nanoseconds >> 20) as Ticks
}

/// The one entry of `shunt_control`, which only the proxy writes.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Control {
    /// In nanoseconds. Past it, nobody is watching the node, and no lease is granted.
    pub attended_until: u64,
    /// The cookie of the node's own network namespace.
    pub node_network: u64,
    /// Leases granted up to then have ended.
    pub revoked: Ticks,
    /// A flow's lease holds this long, then for [`SPARE_PACKETS`] more, up to `longest_lease`.
    pub lease: Ticks,
    pub longest_lease: Ticks,
    /// Zero while `shunt_services` may differ from the slow path.
    pub services_current: u32,
    /// Who counts as a pod: IPv4, then IPv6.
    pub pods: [Pods; 2],
}

impl Control {
    /// The age of a lease that has not been revoked.
    #[inline(always)]
    pub fn age(&self, granted: Ticks, now: Ticks) -> Option<Ticks> {
        let age = now.wrapping_sub(granted);
        (age < now.wrapping_sub(self.revoked)).then_some(age)
    }
}

/// Lets a slow flow go longer between renewals, which would otherwise take most of its packets.
pub const SPARE_PACKETS: u8 = 32;

/// A source is a pod if `source & mask == network`, or if its link has [`Link::PODS`].
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Pods {
    pub network: Address,
    pub mask: Address,
}

impl Pods {
    pub const NO_SOURCE: Pods = Pods { network: Address([1; 4]), mask: Address([0; 4]) };
}

/// The value of `shunt_links`, by link index: what may be done on a link.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Link(pub u32);

impl Link {
    /// A shortcut may start here: it skips nobody's program.
    pub const FROM: u32 = 1;
    /// A shortcut may end here.
    pub const TO: u32 = 1 << 1;
    /// It may go straight into the peer's namespace: no queue or program stands in between.
    pub const PEER: u32 = 1 << 2;
    /// Nobody else's program could tell a Service address from a backend's here.
    pub const UNWATCHED: u32 = 1 << 3;
    /// Whatever comes in here is from a pod.
    pub const PODS: u32 = 1 << 4;

    #[inline(always)]
    pub fn allows(self, what: u32) -> bool {
        self.0 & what != 0
    }
}

/// The key of `shunt_services`. Every frontend has slot 0, and one more for each further backend.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct SlotKey {
    pub frontend: Endpoint,
    pub slot: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Slot {
    pub backend: Address,
    pub port: u16,
    /// In slot 0: the kinds of client that the socket layer may serve.
    pub clients: u16,
    /// In slot 0: the number of backends.
    pub count: u32,
}

impl Slot {
    pub const POD: u16 = 1;
    pub const NODE: u16 = 1 << 1;
    pub const OUTSIDE: u16 = 1 << 2;
}

/// One direction of a connection, and the key of `shunt_flows`.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Tuple {
    pub source: Address,
    pub destination: Address,
    pub source_port: u16,
    pub destination_port: u16,
    pub protocol: u16,
    /// 4 or 6, so that an IPv6 packet with mapped addresses cannot pass for an IPv4 one.
    pub version: u16,
}

impl Tuple {
    #[inline(always)]
    pub fn reversed(&self) -> Tuple {
        Tuple {
            source: self.destination,
            destination: self.source,
            source_port: self.destination_port,
            destination_port: self.source_port,
            ..*self
        }
    }

    #[inline(always)]
    pub fn target(&self) -> Endpoint {
        Endpoint { address: self.destination, port: self.destination_port, protocol: self.protocol }
    }
}

/// What routing and policy may have looked at in a packet, beside its tuple.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Arrival {
    pub link: u32,
    pub mark: u32,
    pub destination_mac: [u16; 3],
    pub dscp: u16,
}

/// How the slow path sent a packet on.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Departure {
    pub link: u32,
    pub mark: u32,
    pub priority: u32,
    /// Destination, then source.
    pub macs: [u16; 6],
}

/// The value of `shunt_flows`. The proxy writes the translation, and the programs the lease.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Flow {
    /// All zero for a flow that the proxy has turned down.
    pub translated: Tuple,
    /// What the new addresses, and the new ports, add to a checksum. Zero for no change.
    pub address_sum: u16,
    pub port_sum: u16,
    pub granted: Ticks,
    pub arrival: Arrival,
    pub departure: Departure,
    /// The longest packet or segment that went through whole in this lease. Zero for no lease.
    pub largest: u16,
    /// Packets sent the slow way since the last grant.
    pub unanswered: u16,
    /// What the slow path took off the TTL: 1 when routing, 0 when bridging.
    pub hops: u8,
    pub into_peer: u8,
    pub spare_packets: u8,
    /// The quarter of TCP's sequence space that the flow is in, from 1. Zero until known.
    pub quarter: u8,
}

/// The packet that this CPU is taking through the slow path, to see how it leaves.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Witness {
    pub tuple: Tuple,
    pub arrival: Arrival,
    /// The IP packet's length. Zero when there is no witness.
    pub length: u32,
    pub ttl: u32,
}

/// The one entry of `shunt_cpus`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Cpu {
    pub packets: u64,
    pub connects: u64,
    pub witness: Witness,
}

/// Folds a sum of 16-bit words into a ones' complement sum.
#[inline(always)]
pub fn fold(sum: u32) -> u16 {
    let sum = (sum & 0xffff) + (sum >> 16);
    (sum + (sum >> 16)) as u16
}
