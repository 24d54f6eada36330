//! The headers of a plain TCP or UDP packet in an Ethernet frame, for both families.

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};
use bytemuck::{Pod, Zeroable};
use shunt_maps::xdp::is_unfinished;
use shunt_maps::{Address, Arrival, Decline, Mac, Shortcut, TCP, Translation, Tuple, UDP, fold};

use crate::kernel::Packet;
use crate::xdp_frame::XdpFrame;

pub const ETHERNET: usize = 14;
/// Its place in a frame.
pub const ETHERTYPE: u32 = 12;
const SHORTEST_FRAME: u32 = 60;
const TCP_HEADER: usize = 20;
const UDP_HEADER: usize = 8;
const PORTS: usize = 4;
const TCP_CHECKSUM: u32 = 16;
const UDP_CHECKSUM: u32 = 6;

const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;

pub trait Ip: Pod {
    const VERSION: u16;

    /// False for options, fragments and other versions.
    fn is_plain(&self) -> bool;
    /// With this header.
    fn length(&self) -> u32;
    fn protocol(&self) -> u16;
    fn ttl(&self) -> u8;
    fn dscp(&self) -> u8;
    fn addresses(&self) -> (Address, Address);
    /// Writes the addresses and counts the hops. Returns what that adds to the sum of this header.
    fn translate(&mut self, to: &Translation, hops: u8) -> u32;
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
    source: u32,
    destination: u32,
}

impl Ipv4 {
    pub const ETHERTYPE: u16 = 0x0800_u16.to_be();
    const DONT_FRAGMENT: u16 = 0x4000_u16.to_be();
}

impl Ip for Ipv4 {
    const VERSION: u16 = 4;

    fn is_plain(&self) -> bool {
        self.version_and_words == 0x45 && self.fragment & !Ipv4::DONT_FRAGMENT == 0
    }

    fn length(&self) -> u32 {
        u16::from_be(self.length).into()
    }

    fn protocol(&self) -> u16 {
        self.protocol.into()
    }

    fn ttl(&self) -> u8 {
        self.ttl
    }

    fn dscp(&self) -> u8 {
        self.class >> 2
    }

    fn addresses(&self) -> (Address, Address) {
        (Address::v4(self.source), Address::v4(self.destination))
    }

    fn translate(&mut self, to: &Translation, hops: u8) -> u32 {
        self.source = to.source.0[3];
        self.destination = to.destination.0[3];
        self.ttl -= hops;
        let added = u32::from(to.address_sum) + u32::from(!u16::from_ne_bytes([hops, 0]));
        self.checksum = !fold(u32::from(!self.checksum) + added);
        0
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ipv6 {
    version_class_and_label: u32,
    payload_length: u16,
    next_header: u8,
    hop_limit: u8,
    source: Address,
    destination: Address,
}

impl Ipv6 {
    pub const ETHERTYPE: u16 = 0x86dd_u16.to_be();
}

impl Ip for Ipv6 {
    const VERSION: u16 = 6;

    fn is_plain(&self) -> bool {
        // Hop-by-hop options, a routing header, a fragment header, destination options.
        let has_extension = matches!(self.next_header, 0 | 43 | 44 | 60);
        u32::from_be(self.version_class_and_label) >> 28 == 6 && !has_extension
    }

    fn length(&self) -> u32 {
        u32::from(u16::from_be(self.payload_length)) + size_of::<Ipv6>() as u32
    }

    fn protocol(&self) -> u16 {
        self.next_header.into()
    }

    fn ttl(&self) -> u8 {
        self.hop_limit
    }

    fn dscp(&self) -> u8 {
        (u32::from_be(self.version_class_and_label) >> 22) as u8 & 0x3f
    }

    fn addresses(&self) -> (Address, Address) {
        (self.source, self.destination)
    }

    fn translate(&mut self, to: &Translation, hops: u8) -> u32 {
        self.source = to.source;
        self.destination = to.destination;
        self.hop_limit -= hops;
        u32::from(to.address_sum) + u32::from(!u16::from_ne_bytes([0, hops]))
    }
}

#[repr(C, align(8))]
pub struct Frame<I> {
    /// Not on the wire. It aligns the IP header.
    lead: u16,
    pub macs: [Mac; 2],
    ethertype: u16,
    pub ip: I,
    source_port: u16,
    destination_port: u16,
    /// From here on the fields are TCP's.
    sequence: u32,
    acknowledgement: u32,
    data_offset: u8,
    flags: u8,
    window: u16,
    /// In XDP, UDP's too.
    checksum: u16,
    urgent_pointer: u16,
}

impl<I: Ip> Frame<I> {
    const TRANSPORT: usize = ETHERNET + size_of::<I>();

    #[inline(always)]
    pub fn empty() -> Self {
        // SAFETY: every field is plain data, for which zeros are valid.
        unsafe { core::mem::zeroed() }
    }

    /// The frame up to `transport` bytes into the transport header.
    #[inline(always)]
    fn wire(&mut self, transport: usize) -> &mut [u8] {
        let length = Self::TRANSPORT + transport.min(TCP_HEADER);
        // SAFETY: the fields after `lead` are plain data without padding, and at least this long.
        unsafe { core::slice::from_raw_parts_mut((&raw mut *self).cast::<u8>().add(2), length) }
    }

    /// Fails for any packet that needs more than a change of addresses, ports and TTL.
    #[inline(always)]
    pub fn load(&mut self, packet: Packet) -> Result<(), Decline> {
        let frame_length = packet.length();
        let loaded = if frame_length as usize >= Self::TRANSPORT + TCP_HEADER {
            packet.load(self.wire(TCP_HEADER))
        } else {
            packet.load(self.wire(UDP_HEADER))
        };
        loaded.ok_or(Decline::Malformed)?;
        if packet.has_vlan_tag() {
            return Err(Decline::VlanTag);
        }
        self.check(frame_length)
    }

    #[inline(always)]
    pub fn load_in_xdp(&mut self, packet: XdpFrame) -> Option<()> {
        let transport = Self::TRANSPORT as u32;
        (self.macs, self.ip) = (packet.get(0)?, packet.get(ETHERNET as u32)?);
        [self.source_port, self.destination_port, _, self.checksum] = packet.get(transport)?;
        if self.is_tcp() {
            self.sequence = packet.get(transport + 4)?;
            [self.data_offset, self.flags] = packet.get(transport + 12)?;
            self.checksum = packet.get(transport + TCP_CHECKSUM)?;
        }
        self.check(packet.length()).ok()
    }

    #[inline(always)]
    fn check(&self, frame_length: u32) -> Result<(), Decline> {
        if !self.ip.is_plain() {
            return Err(Decline::FragmentOrOptions);
        }
        let header = match self.ip.protocol() {
            TCP => TCP_HEADER,
            UDP => UDP_HEADER,
            _ => return Err(Decline::OtherProtocol),
        };
        let claimed = self.ip.length() + ETHERNET as u32;
        let whole =
            claimed == frame_length || (claimed < frame_length && frame_length == SHORTEST_FRAME);
        let has_header = claimed as usize >= Self::TRANSPORT + header;
        if whole && has_header { Ok(()) } else { Err(Decline::Malformed) }
    }

    #[inline(always)]
    pub fn tuple(&self) -> Tuple {
        let (source, destination) = self.ip.addresses();
        Tuple {
            source,
            destination,
            source_port: self.source_port,
            destination_port: self.destination_port,
            protocol: self.ip.protocol(),
            version: I::VERSION,
        }
    }

    #[inline(always)]
    pub fn arrival(&self, packet: Packet) -> Arrival {
        Arrival { mark: packet.mark(), priority: packet.priority(), ..self.unmarked_arrival() }
    }

    #[inline(always)]
    pub fn unmarked_arrival(&self) -> Arrival {
        Arrival {
            mark: 0,
            priority: 0,
            macs: self.macs,
            dscp: self.ip.dscp().into(),
            ttl: self.ip.ttl().into(),
        }
    }

    #[inline(always)]
    fn is_tcp(&self) -> bool {
        self.ip.protocol() == TCP
    }

    /// Whether conntrack must see the packet: TCP with SYN, FIN or RST, or without ACK.
    #[inline(always)]
    pub fn changes_state(&self) -> bool {
        self.is_tcp() && self.flags & (ACK | FIN | SYN | RST) != ACK
    }

    #[inline(always)]
    pub fn opens_connection(&self) -> bool {
        self.is_tcp() && self.flags & (ACK | FIN | SYN | RST) == SYN
    }

    #[inline(always)]
    pub fn is_reset(&self) -> bool {
        self.is_tcp() && self.flags & RST != 0
    }

    #[inline(always)]
    pub fn closes_window(&self) -> bool {
        self.is_tcp() && self.window == 0
    }

    #[inline(always)]
    pub fn has_unfinished_checksum(&self) -> bool {
        let length = self.ip.length().wrapping_sub(size_of::<I>() as u32);
        is_unfinished(self.checksum, &self.tuple(), length as u16)
    }

    /// Zero for UDP.
    #[inline(always)]
    pub fn sequence(&self) -> u32 {
        if self.is_tcp() { u32::from_be(self.sequence) } else { 0 }
    }

    /// The sequence number that follows this TCP segment.
    #[inline(always)]
    pub fn sequence_end(&self) -> u32 {
        self.sequence().wrapping_add(self.ip.length().saturating_sub(self.header_length()))
    }

    #[inline(always)]
    fn header_length(&self) -> u32 {
        let transport =
            if self.is_tcp() { u32::from(self.data_offset >> 4) * 4 } else { UDP_HEADER as u32 };
        size_of::<I>() as u32 + transport
    }

    /// The length that must fit the MTU: the packet's, or that of each of its segments.
    #[inline(always)]
    pub fn size(&self, packet: Packet) -> u32 {
        match packet.segment_payload() {
            0 => self.ip.length(),
            payload => self.header_length() + payload,
        }
    }

    /// Rewrites the packet as the slow path would. An error leaves it as it was; `Ok(false)`
    /// means that memory ran out half way.
    #[inline(always)]
    pub fn translate(&mut self, packet: Packet, shortcut: &Shortcut) -> Result<bool, Decline> {
        let Shortcut { translation, lease, .. } = shortcut;
        let Translation { address_sum, port_sum, .. } = *translation;
        self.macs = lease.departure.macs;
        self.source_port = translation.source_port;
        self.destination_port = translation.destination_port;
        let header_sum = self.ip.translate(translation, lease.hops);
        packet.store(self.wire(PORTS)).ok_or(Decline::NoMemory)?;
        if header_sum != 0 {
            packet.adjust_received_sum(header_sum);
        }
        // A UDP checksum of zero means none, and stays so.
        let (field, flags) =
            if self.is_tcp() { (TCP_CHECKSUM, 0) } else { (UDP_CHECKSUM, BPF_F_MARK_MANGLED_0) };
        let adjust = |sum, flags| {
            sum == 0 || packet.adjust_checksum(Self::TRANSPORT as u32 + field, sum, flags)
        };
        Ok(adjust(address_sum, flags | BPF_F_PSEUDO_HDR) && adjust(port_sum, flags))
    }

    /// The same for the frame that was loaded, whose checksum must be finished.
    #[inline(always)]
    pub fn translate_in_xdp(&mut self, packet: XdpFrame, shortcut: &Shortcut) -> Option<()> {
        let (Shortcut { translation: to, lease, .. }, transport) =
            (shortcut, Self::TRANSPORT as u32);
        self.ip.translate(to, lease.hops);
        packet.set(0, lease.departure.macs)?;
        packet.set(ETHERNET as u32, self.ip)?;
        packet.set(transport, [to.source_port, to.destination_port])?;
        let sum = u32::from(!self.checksum) + u32::from(to.address_sum) + u32::from(to.port_sum);
        match !fold(sum) {
            checksum if self.is_tcp() => packet.set(transport + TCP_CHECKSUM, checksum),
            _ if self.checksum == 0 => Some(()),
            0 => packet.set(transport + UDP_CHECKSUM, u16::MAX),
            checksum => packet.set(transport + UDP_CHECKSUM, checksum),
        }
    }
}
