//! Safe wrappers around a packet's context and the kernel's helpers.

use aya_ebpf::bindings::{
    __sk_buff, BPF_FIB_LKUP_RET_NO_NEIGH, bpf_fib_lookup, bpf_tunnel_key, bpf_xfrm_state,
};
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::programs::TcContext;
use core::mem::MaybeUninit;
use core::ptr;
use shunt_maps::Tuple;

/// A `TC_ACT_*`. It is as wide as a `Decline`, so that a `Result` of the two has no undefined part
/// for the verifier to refuse.
pub type Verdict = i8;

const EINVAL: i64 = 22;
const PACKET_HOST: u32 = 0;

/// Reads a field of a context. The verifier wants each access at the field's own width, so the
/// compiler must not merge them.
macro_rules! get {
    ($context:expr, $($field:tt)+) => {{
        let context = $context;
        // SAFETY: the kernel keeps a context valid while the program runs.
        unsafe { ptr::read_volatile(&raw const (*context).$($field)+) }
    }};
}

macro_rules! set {
    ($context:expr, $value:expr, $($field:tt)+) => {{
        let (context, value) = ($context, $value);
        // SAFETY: as for `get`. The verifier refuses a write to a read-only field.
        unsafe { ptr::write_volatile(&raw mut (*context).$($field)+, value) }
    }};
}

/// The coarse monotonic clock, in nanoseconds.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { helpers::bpf_ktime_get_coarse_ns() }
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper takes no arguments.
    unsafe { helpers::bpf_get_prandom_u32() }
}

/// Packet data is only ever copied in and out. A program that writes it in place makes the kernel
/// unshare every cloned packet that passes, ours or not.
#[derive(Clone, Copy)]
pub struct Packet(*mut __sk_buff);

impl Packet {
    #[inline(always)]
    pub fn new(context: &TcContext) -> Packet {
        Packet(context.skb.skb)
    }

    #[inline(always)]
    pub fn context(self) -> *mut core::ffi::c_void {
        self.0.cast()
    }

    /// Whether direct forwarding has seen the packet, and left it to the rest of the fast path.
    #[inline(always)]
    pub fn take_handed_back(self) -> bool {
        let is_marked = get!(self.0, cb[4]) == shunt_maps::direct::HANDED_BACK;
        if is_marked {
            set!(self.0, 0, cb[4]);
        }
        is_marked
    }

    /// Tells the packet from its copies, for as long as it exists.
    #[inline(always)]
    pub fn identity(self) -> usize {
        self.0.addr()
    }

    #[inline(always)]
    pub fn ethertype(self) -> u16 {
        get!(self.0, protocol) as u16
    }

    #[inline(always)]
    pub fn length(self) -> u32 {
        get!(self.0, len)
    }

    /// The payload of each segment of a GSO packet, or zero.
    #[inline(always)]
    pub fn segment_payload(self) -> u32 {
        get!(self.0, gso_size)
    }

    #[inline(always)]
    pub fn link(self) -> u32 {
        get!(self.0, ifindex)
    }

    #[inline(always)]
    pub fn is_from_this_node(self) -> bool {
        self.arrival_link() == 0
    }

    #[inline(always)]
    fn arrival_link(self) -> u32 {
        get!(self.0, ingress_ifindex)
    }

    #[inline(always)]
    pub fn has_vlan_tag(self) -> bool {
        get!(self.0, vlan_present) != 0
    }

    #[inline(always)]
    pub fn mark(self) -> u32 {
        get!(self.0, mark)
    }

    #[inline(always)]
    pub fn set_mark(self, mark: u32) {
        set!(self.0, mark, mark);
    }

    #[inline(always)]
    pub fn priority(self) -> u32 {
        get!(self.0, priority)
    }

    #[inline(always)]
    pub fn set_priority(self, priority: u32) {
        set!(self.0, priority, priority);
    }

    /// Fills `bytes` from the start of the frame.
    #[inline(always)]
    pub fn load(self, bytes: &mut [u8]) -> Option<()> {
        let (to, length) = (bytes.as_mut_ptr().cast(), bytes.len() as u32);
        // SAFETY: the helper writes no more than the slice holds.
        (unsafe { helpers::bpf_skb_load_bytes(self.0.cast(), 0, to, length) } == 0).then_some(())
    }

    /// Overwrites the start of the frame. On failure the packet is unchanged.
    #[inline(always)]
    pub fn store(self, bytes: &[u8]) -> Option<()> {
        let (from, length) = (bytes.as_ptr().cast(), bytes.len() as u32);
        // SAFETY: the helper reads no more than the slice holds.
        (unsafe { helpers::bpf_skb_store_bytes(self.0, 0, from, length, 0) } == 0).then_some(())
    }

    /// Adds `sum` to the transport checksum at `offset`, minding whether it is offloaded.
    #[inline(always)]
    pub fn adjust_checksum(self, offset: u32, sum: u16, flags: u32) -> bool {
        // SAFETY: the helper checks the offset.
        unsafe { helpers::bpf_l4_csum_replace(self.0, offset, 0, sum.into(), flags.into()) == 0 }
    }

    /// Adds `sum` to the sum of the whole packet, if the receiving card supplied one.
    #[inline(always)]
    pub fn adjust_received_sum(self, sum: u32) {
        // SAFETY: the helper takes only the context and a number.
        unsafe { helpers::bpf_csum_update(self.0, sum) };
    }

    /// Whether IPsec or a tunnel has attached state to the packet, which a shortcut would lose.
    #[inline(always)]
    pub fn has_hidden_state(self) -> bool {
        let mut ipsec = MaybeUninit::<bpf_xfrm_state>::uninit();
        let mut tunnel = MaybeUninit::<bpf_tunnel_key>::uninit();
        // Every kernel takes the key up to its first extension.
        let tunnel_size = core::mem::offset_of!(bpf_tunnel_key, tunnel_label) as u32;
        let ipsec_size = size_of::<bpf_xfrm_state>() as u32;
        // SAFETY: each helper writes no more than the size that it is given.
        unsafe {
            helpers::bpf_skb_get_xfrm_state(self.0, 0, ipsec.as_mut_ptr(), ipsec_size, 0) == 0
                || helpers::bpf_skb_get_tunnel_key(self.0, tunnel.as_mut_ptr(), tunnel_size, 0)
                    != -EINVAL
        }
    }

    /// At egress: whether the routing table sends a forwarded packet with this tuple to this link.
    #[inline(always)]
    pub fn is_on_its_route(self, tuple: &Tuple) -> bool {
        const AF_INET: u8 = 2;
        const AF_INET6: u8 = 10;
        // SAFETY: every field is plain data, for which zeros are valid.
        let mut route: bpf_fib_lookup = unsafe { core::mem::zeroed() };
        route.ifindex = self.arrival_link();
        if tuple.version == 4 {
            route.family = AF_INET;
            route.__bindgen_anon_3.ipv4_src = tuple.source.0[3];
            route.__bindgen_anon_4.ipv4_dst = tuple.destination.0[3];
        } else {
            route.family = AF_INET6;
            route.__bindgen_anon_3.ipv6_src = tuple.source.0;
            route.__bindgen_anon_4.ipv6_dst = tuple.destination.0;
        }
        let size = size_of_val(&route) as i32;
        // SAFETY: the helper touches no more than the size that it is given.
        let result = unsafe { helpers::bpf_fib_lookup(self.0.cast(), &raw mut route, size, 0) };
        (result == 0 || result == BPF_FIB_LKUP_RET_NO_NEIGH.into()) && route.ifindex == self.link()
    }

    /// The verdict that sends the packet out by `link`.
    #[inline(always)]
    pub fn send(self, link: u32) -> Verdict {
        // SAFETY: the helper takes only numbers.
        unsafe { helpers::bpf_redirect(link, 0) as Verdict }
    }

    /// The verdict that has the other end of the veth `link` receive the packet.
    #[inline(always)]
    pub fn send_into_peer(self, link: u32) -> Verdict {
        // A bridge's port takes a frame for the bridge as one for another host.
        if get!(self.0, pkt_type) != PACKET_HOST {
            // SAFETY: the helper takes only the context and a number.
            unsafe { helpers::bpf_skb_change_type(self.0, PACKET_HOST) };
        }
        // SAFETY: the helper takes only numbers.
        unsafe { helpers::bpf_redirect_peer(link, 0) as Verdict }
    }
}
