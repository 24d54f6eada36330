//! A packet in tc or in XDP, behind one interface.

use aya_ebpf::bindings::bpf_adj_room_mode::BPF_ADJ_ROOM_MAC;
use aya_ebpf::bindings::{
    __sk_buff, BPF_F_INGRESS, BPF_F_RECOMPUTE_CSUM, BPF_FIB_LKUP_RET_FRAG_NEEDED,
    BPF_FIB_LKUP_RET_NO_NEIGH, bpf_fib_lookup,
};
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::programs::TcContext;
use bytemuck::Pod;
use core::ffi::c_void;
use core::ptr;
use shunt_maps::direct::{HANDED_BACK, Wrapper};
use shunt_maps::{Address, Mac};

use crate::headers::{ETHERNET, Ip, Outer};
use crate::xdp_frame::XdpFrame;

const PACKET_HOST: u32 = 0;
/// The flags of `bpf_skb_adjust_room`.
const FIXED_GSO: u64 = 1;
const ENCAP_IPV4: u64 = 1 << 1;
const ENCAP_IPV6: u64 = 1 << 2;
const ENCAP_UDP: u64 = 1 << 4;
const ENCAP_L2_SHIFT: u32 = 56;

pub trait Packet: Copy {
    fn context(self) -> *mut c_void;
    fn link(self) -> u32;
    fn length(self) -> u32;
    /// The payload of each segment of a GSO packet, or zero.
    fn segment_payload(self) -> u32;
    fn load<T: Pod>(self, offset: u32, into: &mut T) -> bool;
    fn store<T: Pod>(self, offset: u32, from: &T) -> bool;
    /// Makes room for an [`Outer`] before the IP header. The Ethernet header must be written anew.
    fn make_room<I: Ip>(self) -> bool;

    /// Looks up the route and the neighbour for a packet of `size` bytes.
    #[inline(always)]
    fn route<I: Ip>(self, source: &Address, destination: &Address, size: u32) -> Route {
        const AF_INET: u8 = 2;
        const AF_INET6: u8 = 10;
        // SAFETY: every field is plain data, for which zeros are valid.
        let mut lookup: bpf_fib_lookup = unsafe { core::mem::zeroed() };
        lookup.ifindex = self.link();
        lookup.__bindgen_anon_1.tot_len = size.min(u16::MAX.into()) as u16;
        if I::VERSION == 4 {
            lookup.family = AF_INET;
            lookup.__bindgen_anon_3.ipv4_src = source.0[3];
            lookup.__bindgen_anon_4.ipv4_dst = destination.0[3];
        } else {
            lookup.family = AF_INET6;
            lookup.__bindgen_anon_3.ipv6_src = source.0;
            lookup.__bindgen_anon_4.ipv6_dst = destination.0;
        }
        let length = size_of_val(&lookup) as i32;
        // SAFETY: the helper touches no more than the length that it is given, and the union's
        // fields are plain numbers.
        let (status, mtu) = unsafe {
            let status = helpers::bpf_fib_lookup(self.context(), &raw mut lookup, length, 0);
            (status as u32, lookup.__bindgen_anon_1.mtu_result)
        };
        let macs = bytemuck::cast([lookup.dmac, lookup.smac]);
        Route { status, link: lookup.ifindex, mtu, macs }
    }
}

pub struct Route {
    status: u32,
    pub link: u32,
    /// Only if the packet is too big.
    pub mtu: u16,
    /// Only with a neighbour.
    pub macs: [Mac; 2],
}

impl Route {
    #[inline(always)]
    pub fn has_neighbour(&self) -> bool {
        self.status == 0
    }

    #[inline(always)]
    pub fn exists(&self) -> bool {
        self.has_neighbour() || self.status == BPF_FIB_LKUP_RET_NO_NEIGH
    }

    #[inline(always)]
    pub fn is_too_narrow(&self) -> bool {
        self.status == BPF_FIB_LKUP_RET_FRAG_NEEDED
    }
}

/// The verifier wants each field of a context read at its own width.
macro_rules! field {
    ($packet:expr, $name:ident) => {{
        let context = $packet.0;
        // SAFETY: the kernel keeps a context valid while the program runs.
        unsafe { ptr::read_volatile(&raw const (*context).$name) }
    }};
}

#[derive(Clone, Copy)]
pub struct Skb(*mut __sk_buff);

impl Packet for Skb {
    #[inline(always)]
    fn context(self) -> *mut c_void {
        self.0.cast()
    }

    #[inline(always)]
    fn link(self) -> u32 {
        field!(self, ifindex)
    }

    #[inline(always)]
    fn length(self) -> u32 {
        field!(self, len)
    }

    #[inline(always)]
    fn segment_payload(self) -> u32 {
        field!(self, gso_size)
    }

    #[inline(always)]
    fn load<T: Pod>(self, offset: u32, into: &mut T) -> bool {
        let (into, length) = (ptr::from_mut(into).cast(), size_of::<T>() as u32);
        // SAFETY: the helper writes no more than the value's size, and any bytes are a valid `T`.
        unsafe { helpers::bpf_skb_load_bytes(self.context(), offset, into, length) == 0 }
    }

    #[inline(always)]
    fn store<T: Pod>(self, offset: u32, from: &T) -> bool {
        let (from, length) = (ptr::from_ref(from).cast(), size_of::<T>() as u32);
        // A card's sum of the whole packet leaves the Ethernet header out.
        let flags = if offset < ETHERNET { 0 } else { BPF_F_RECOMPUTE_CSUM.into() };
        // SAFETY: the helper reads no more than the value's size.
        unsafe { helpers::bpf_skb_store_bytes(self.0, offset, from, length, flags) == 0 }
    }

    /// The flags let the kernel or the card split a GSO packet, and wrap each segment.
    #[inline(always)]
    fn make_room<I: Ip>(self) -> bool {
        let family = if I::VERSION == 4 { ENCAP_IPV4 } else { ENCAP_IPV6 };
        let wrapper = (size_of::<Wrapper>() as u64) << ENCAP_L2_SHIFT;
        self.adjust(Outer::<I>::LENGTH as i32, family | ENCAP_UDP | wrapper)
    }
}

impl Skb {
    #[inline(always)]
    pub fn new(context: &TcContext) -> Skb {
        Skb(context.skb.skb)
    }

    #[inline(always)]
    pub fn ethertype(self) -> u16 {
        // A tagged frame comes again, by its VLAN's own link.
        if field!(self, vlan_present) == 0 { field!(self, protocol) as u16 } else { 0 }
    }

    #[inline(always)]
    pub fn is_for_this_host(self) -> bool {
        field!(self, pkt_type) == PACKET_HOST
    }

    #[inline(always)]
    pub fn take_for_this_host(self) {
        // SAFETY: the helper takes only the context and a number.
        unsafe { helpers::bpf_skb_change_type(self.0, PACKET_HOST) };
    }

    #[inline(always)]
    pub fn set_priority(self, priority: u32) {
        // SAFETY: the kernel keeps a context valid while the program runs.
        unsafe { ptr::write_volatile(&raw mut (*self.0).priority, priority) }
    }

    #[inline(always)]
    pub fn mark_handed_back(self) {
        // SAFETY: the kernel keeps a context valid while the program runs.
        unsafe { ptr::write_volatile(&raw mut (*self.0).cb[4], HANDED_BACK) }
    }

    /// Adds or removes bytes just after the Ethernet header.
    #[inline(always)]
    pub fn adjust(self, bytes: i32, flags: u64) -> bool {
        // SAFETY: the helper takes only the context and numbers.
        unsafe {
            helpers::bpf_skb_adjust_room(self.0, bytes, BPF_ADJ_ROOM_MAC, FIXED_GSO | flags) == 0
        }
    }

    /// Cuts or pads the frame.
    #[inline(always)]
    pub fn resize(self, length: u32) -> bool {
        // SAFETY: the helper takes only the context and numbers.
        unsafe { helpers::bpf_skb_change_tail(self.0, length, 0) == 0 }
    }

    /// The verdict that sends the packet out by `link`.
    #[inline(always)]
    pub fn send(self, link: u32) -> i32 {
        // SAFETY: the helper takes only numbers.
        unsafe { helpers::bpf_redirect(link, 0) as i32 }
    }

    /// The same, where the kernel must first find the next hop's link address.
    #[inline(always)]
    pub fn resolve_and_send(self, link: u32) -> i32 {
        // SAFETY: the helper takes a null pointer for "look the next hop up".
        unsafe { helpers::bpf_redirect_neigh(link, ptr::null_mut(), 0, 0) as i32 }
    }

    /// The verdict that has the packet arrive again, by `link`.
    #[inline(always)]
    pub fn arrive_by(self, link: u32) -> i32 {
        // SAFETY: the helper takes only numbers.
        unsafe { helpers::bpf_redirect(link, BPF_F_INGRESS.into()) as i32 }
    }
}

impl Packet for XdpFrame {
    #[inline(always)]
    fn context(self) -> *mut c_void {
        self.0.cast()
    }

    #[inline(always)]
    fn link(self) -> u32 {
        XdpFrame::link(self)
    }

    #[inline(always)]
    fn length(self) -> u32 {
        XdpFrame::length(self)
    }

    #[inline(always)]
    fn segment_payload(self) -> u32 {
        0
    }

    #[inline(always)]
    fn load<T: Pod>(self, offset: u32, into: &mut T) -> bool {
        self.get(offset).map(|value| *into = value).is_some()
    }

    #[inline(always)]
    fn store<T: Pod>(self, offset: u32, from: &T) -> bool {
        self.set(offset, *from).is_some()
    }

    #[inline(always)]
    fn make_room<I: Ip>(self) -> bool {
        // SAFETY: the helper takes only the context and a number.
        unsafe { helpers::bpf_xdp_adjust_head(self.0, -(Outer::<I>::LENGTH as i32)) == 0 }
    }
}
