//! The headers that direct forwarding reads and writes, for both families.

use bytemuck::{Pod, Zeroable};
use shunt_maps::direct::Wrapper;
use shunt_maps::{Address, Mac, TCP, Tuple, UDP, fold};

use crate::packet::Packet;

pub const ETHERNET: u32 = 14;
const HOP_LIMIT: u8 = 64;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ethernet {
    /// Destination, then source.
    pub macs: [Mac; 2],
    pub ethertype: u16,
}

impl Ethernet {
    pub const EMPTY: Ethernet = Ethernet { macs: [[0; 3]; 2], ethertype: 0 };
}

/// What follows an IP header.
pub struct Payload {
    /// Zero if there are no ports to be read.
    protocol: u16,
    offset: u32,
    is_fragment: bool,
}

pub trait Ip: Pod {
    const VERSION: u16;
    const ETHERTYPE: u16;
    const ICMP: u16;
    const LENGTH: u32 = size_of::<Self>() as u32;

    /// `length` includes this header.
    fn new(source: &Address, destination: &Address, protocol: u16, length: u32, dscp: u8) -> Self;
    fn addresses(&self) -> (Address, Address);
    fn swap_addresses(&mut self);
    /// With this header.
    fn length(&self) -> u32;
    fn dscp(&self) -> u8;
    /// Whether routers may fragment the packet, so that its sender may not heed a "too big".
    fn may_be_fragmented(&self) -> bool;
    /// `end` is where this header ends in `packet`.
    fn payload(&self, packet: impl Packet, end: u32) -> Payload;
    fn is_error(icmp_type: u8) -> bool;
}

/// The ones' complement sum of a value of an even size, not folded.
#[inline(always)]
pub fn sum<T: Pod>(value: &T) -> u32 {
    let words: &[u16] = bytemuck::cast_slice(core::slice::from_ref(value));
    words.iter().map(|word| u32::from(*word)).sum()
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ipv4 {
    version_and_words: u8,
    class: u8,
    length: u16,
    id: u16,
    fragment: u16,
    ttl: u8,
    protocol: u8,
    checksum: u16,
    addresses: [u32; 2],
}

const DONT_FRAGMENT: u16 = 0x4000_u16.to_be();

impl Ip for Ipv4 {
    const VERSION: u16 = 4;
    const ETHERTYPE: u16 = 0x0800_u16.to_be();
    const ICMP: u16 = 1;

    #[inline(always)]
    fn new(source: &Address, destination: &Address, protocol: u16, length: u32, dscp: u8) -> Ipv4 {
        let header = Ipv4 {
            version_and_words: 0x45,
            class: dscp << 2,
            length: wire_length(length),
            id: 0,
            fragment: DONT_FRAGMENT,
            ttl: HOP_LIMIT,
            protocol: protocol as u8,
            checksum: 0,
            addresses: [source.0[3], destination.0[3]],
        };
        Ipv4 { checksum: !fold(sum(&header)), ..header }
    }

    #[inline(always)]
    fn addresses(&self) -> (Address, Address) {
        (Address::v4(self.addresses[0]), Address::v4(self.addresses[1]))
    }

    #[inline(always)]
    fn swap_addresses(&mut self) {
        self.addresses = [self.addresses[1], self.addresses[0]];
    }

    #[inline(always)]
    fn length(&self) -> u32 {
        u16::from_be(self.length).into()
    }

    #[inline(always)]
    fn dscp(&self) -> u8 {
        self.class >> 2
    }

    #[inline(always)]
    fn may_be_fragmented(&self) -> bool {
        self.fragment & DONT_FRAGMENT == 0
    }

    #[inline(always)]
    fn payload(&self, _: impl Packet, end: u32) -> Payload {
        const OFFSET: u16 = 0x1fff_u16.to_be();
        let has_ports = self.version_and_words == 0x45 && self.fragment & OFFSET == 0;
        Payload {
            protocol: if has_ports { self.protocol.into() } else { 0 },
            offset: end,
            is_fragment: self.fragment & !DONT_FRAGMENT != 0,
        }
    }

    /// Unreachable, time exceeded, parameter problem.
    #[inline(always)]
    fn is_error(icmp_type: u8) -> bool {
        matches!(icmp_type, 3 | 11 | 12)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ipv6 {
    version_class_and_label: u32,
    payload_length: u16,
    next_header: u8,
    hop_limit: u8,
    addresses: [Address; 2],
}

impl Ip for Ipv6 {
    const VERSION: u16 = 6;
    const ETHERTYPE: u16 = 0x86dd_u16.to_be();
    const ICMP: u16 = 58;

    #[inline(always)]
    fn new(source: &Address, destination: &Address, protocol: u16, length: u32, dscp: u8) -> Ipv6 {
        Ipv6 {
            version_class_and_label: (6 << 28 | u32::from(dscp) << 22).to_be(),
            payload_length: wire_length(length - Ipv6::LENGTH),
            next_header: protocol as u8,
            hop_limit: HOP_LIMIT,
            addresses: [*source, *destination],
        }
    }

    #[inline(always)]
    fn addresses(&self) -> (Address, Address) {
        (self.addresses[0], self.addresses[1])
    }

    #[inline(always)]
    fn swap_addresses(&mut self) {
        self.addresses = [self.addresses[1], self.addresses[0]];
    }

    #[inline(always)]
    fn length(&self) -> u32 {
        u32::from(u16::from_be(self.payload_length)) + Ipv6::LENGTH
    }

    #[inline(always)]
    fn dscp(&self) -> u8 {
        (u32::from_be(self.version_class_and_label) >> 22) as u8 & 0x3f
    }

    #[inline(always)]
    fn may_be_fragmented(&self) -> bool {
        false
    }

    #[inline(always)]
    fn payload(&self, packet: impl Packet, end: u32) -> Payload {
        const FRAGMENT: u8 = 44;
        if self.next_header != FRAGMENT {
            return Payload { protocol: self.next_header.into(), offset: end, is_fragment: false };
        }
        let mut header = [0_u8; 4];
        let is_first = packet.load(end, &mut header) && header[2] | header[3] >> 3 == 0;
        let protocol = if is_first { header[0].into() } else { 0 };
        Payload { protocol, offset: end + 8, is_fragment: true }
    }

    /// Unreachable, too big, time exceeded, parameter problem.
    #[inline(always)]
    fn is_error(icmp_type: u8) -> bool {
        matches!(icmp_type, 1..=4)
    }
}

/// Only a GSO packet can be too long for the field, and each segment gets a length of its own.
#[inline(always)]
pub fn wire_length(length: u32) -> u16 {
    (length.min(u16::MAX.into()) as u16).to_be()
}

/// All that wrapping puts before the client's packet.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Outer<I> {
    pub ip: I,
    /// The ports, the length and the checksum.
    pub udp: [u16; 4],
    pub wrapper: Wrapper,
}

impl<I: Ip> Outer<I> {
    pub const LENGTH: u32 = size_of::<Self>() as u32;
    /// Where the wrapper is in a frame.
    pub const WRAPPER: u32 = ETHERNET + I::LENGTH + 8;
}

// SAFETY: every field is plain data.
unsafe impl<I: Ip> Zeroable for Outer<I> {}
// SAFETY: and each has a size that is a multiple of four, so there is no padding.
unsafe impl<I: Ip> Pod for Outer<I> {}

/// What a packet is to its connection.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Role {
    /// Any UDP datagram, or a TCP segment that is none of the below.
    Data,
    Syn,
    FinOrRst,
    FirstFragment,
    /// An ICMP error about a reply.
    Error,
}

/// What is read of a client's packet.
pub struct Summary {
    /// From the client to the frontend, for an ICMP error too.
    pub tuple: Tuple,
    pub role: Role,
    /// Of the IP packet.
    pub length: u32,
    /// What must fit the MTU: the length, or that of each segment.
    pub size: u32,
    pub dscp: u8,
    pub may_be_fragmented: bool,
}

impl Summary {
    #[inline(always)]
    pub fn empty() -> Summary {
        let (tuple, role) = (Tuple::zeroed(), Role::Data);
        Summary { tuple, role, length: 0, size: 0, dscp: 0, may_be_fragmented: false }
    }

    /// Reads the IP packet at `offset`. False if it is malformed or belongs to no connection.
    #[inline(always)]
    pub fn read<I: Ip>(&mut self, packet: impl Packet, offset: u32) -> bool {
        const FIN: u8 = 0x01;
        const SYN: u8 = 0x02;
        const RST: u8 = 0x04;
        const ACK: u8 = 0x10;

        let mut ip = I::zeroed();
        if !packet.load(offset, &mut ip) || offset + ip.length() > packet.length() {
            return false;
        }
        let payload = ip.payload(packet, offset + I::LENGTH);
        (self.tuple.source, self.tuple.destination) = ip.addresses();
        (self.tuple.protocol, self.tuple.version) = (payload.protocol, I::VERSION);
        (self.length, self.size, self.role) = (ip.length(), ip.length(), Role::Data);
        (self.dscp, self.may_be_fragmented) = (ip.dscp(), ip.may_be_fragmented());

        let mut words = [0_u16; 7];
        let header = if payload.protocol == TCP && packet.load(payload.offset, &mut words) {
            let [data_offset, flags] = words[6].to_ne_bytes();
            if flags & (ACK | FIN | SYN | RST) == SYN {
                self.role = Role::Syn;
            } else if flags & (FIN | RST) != 0 {
                self.role = Role::FinOrRst;
            }
            u32::from(data_offset >> 4) * 4
        } else if payload.protocol == UDP
            && words.first_chunk_mut::<4>().is_some_and(|it| packet.load(payload.offset, it))
        {
            8
        } else {
            let is_icmp = payload.protocol == I::ICMP && !payload.is_fragment;
            return is_icmp && self.read_error::<I>(packet, payload.offset);
        };
        (self.tuple.source_port, self.tuple.destination_port) = (words[0], words[1]);
        if payload.is_fragment {
            self.role = Role::FirstFragment;
        }
        if packet.segment_payload() != 0 {
            self.size = I::LENGTH + header + packet.segment_payload();
        }
        true
    }

    #[inline(always)]
    fn read_error<I: Ip>(&mut self, packet: impl Packet, offset: u32) -> bool {
        let (mut icmp_type, mut quoted, mut ports) = (0_u8, I::zeroed(), [0_u16; 2]);
        if !(packet.load(offset, &mut icmp_type)
            && I::is_error(icmp_type)
            && packet.load(offset + 8, &mut quoted))
        {
            return false;
        }
        let (payload, (frontend, client)) =
            (quoted.payload(packet, offset + 8 + I::LENGTH), quoted.addresses());
        if !(same(&frontend, &self.tuple.destination) && packet.load(payload.offset, &mut ports)) {
            return false;
        }
        (self.tuple.source, self.tuple.protocol) = (client, payload.protocol);
        [self.tuple.destination_port, self.tuple.source_port] = ports;
        self.role = Role::Error;
        true
    }

    /// Whether the packet may be its connection's first.
    #[inline(always)]
    pub fn may_open(&self) -> bool {
        self.role == Role::Syn || (self.role != Role::Error && !self.tuple.is_tcp())
    }
}

/// `==` would call `memcmp`.
#[inline(always)]
pub fn same(Address(a): &Address, Address(b): &Address) -> bool {
    (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) == 0
}
