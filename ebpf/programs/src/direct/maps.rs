//! The maps, and safe access to them.

#![allow(non_upper_case_globals, reason = "a static's name is the map's name in the kernel")]

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::btf_maps::{Array, HashMap, LruHashMap, PerCpuArray, ProgramArray};
use aya_ebpf::helpers::generated::{bpf_ktime_get_coarse_ns, bpf_tail_call};
use aya_ebpf::macros::btf_map;
use core::ptr;
use shunt_maps::direct::{
    Backend, BackendId, CHUNK_SLOTS, CHUNKS, Chunk, Counters, Frontend, Known, MAX_FRONTENDS, Node,
    Outcome, Owners, Part, STAGE_INGRESS, Seconds, seconds, slot_of,
};
use shunt_maps::xdp::{LINK_CELLS, STAGE_FLOWS, XdpLink};
use shunt_maps::{Endpoint, Link, Mac, Tuple};

use crate::packet::{Packet, Skb};
use crate::xdp_frame::XdpFrame;

const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;

// The first four are the fast path's, found by their pins.
#[btf_map]
static shunt_stages: ProgramArray<2> = ProgramArray::new();
#[btf_map]
static shunt_links: HashMap<u32, Link, 16384, ON_DEMAND> = HashMap::new();
#[btf_map]
static shunt_xdp_stages: ProgramArray<2> = ProgramArray::new();
#[btf_map]
static shunt_xdp_links: Array<XdpLink, { LINK_CELLS as usize }> = Array::new();
#[btf_map]
static direct_node: Array<Node, 1> = Array::new();
#[btf_map]
static direct_counters: PerCpuArray<Counters, 1> = PerCpuArray::new();
#[btf_map]
static direct_frontends: HashMap<Endpoint, Frontend, { MAX_FRONTENDS as usize }, ON_DEMAND> =
    HashMap::new();
#[btf_map]
static direct_slots: HashMap<Part, Chunk, { (MAX_FRONTENDS * CHUNKS) as usize }, ON_DEMAND> =
    HashMap::new();
#[btf_map]
static direct_backends: HashMap<Part, Backend, { 1 << 17 }, ON_DEMAND> = HashMap::new();
#[btf_map]
static direct_flows: LruHashMap<Tuple, Known, { 1 << 18 }> = LruHashMap::new();
#[btf_map]
static direct_ways: PerCpuArray<Way, WAYS> = PerCpuArray::new();

const WAYS: usize = 256;

/// How XDP last reached a backend.
#[repr(C)]
pub struct Way {
    /// The [`clock`] then.
    pub found: u64,
    pub frontend: Endpoint,
    pub id: BackendId,
    /// The link of arrival, which a routing rule may name.
    pub from: u32,
    /// Packets of this size fit the route.
    pub largest: u32,
    pub backend: Backend,
    pub to: u32,
    pub macs: [Mac; 2],
}

#[inline(always)]
fn value<T>(found: Option<*mut T>) -> Option<&'static mut T> {
    // SAFETY: the kernel gave this pointer for a map value, which outlives the program's run.
    unsafe { found?.as_mut() }
}

/// In nanoseconds. It moves on every 1 to 10 ms.
#[inline(always)]
pub fn clock() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_coarse_ns() }
}

#[inline(always)]
pub fn now() -> Seconds {
    seconds(clock())
}

/// Goes on in `shunt_xdp_flows`, and returns only if that is missing.
#[inline(always)]
pub fn try_flow_layer(packet: XdpFrame) {
    // SAFETY: the helper takes the program's own context and a map of programs.
    unsafe { bpf_tail_call(packet.context(), ptr::from_ref(&shunt_xdp_stages) as _, STAGE_FLOWS) };
}

/// Goes on in `shunt_ingress`, and returns only if that is missing.
#[inline(always)]
pub fn hand_back(packet: Skb) {
    packet.mark_handed_back();
    // SAFETY: the helper takes the program's own context and a map of programs.
    unsafe { bpf_tail_call(packet.context(), ptr::from_ref(&shunt_stages) as _, STAGE_INGRESS) };
}

#[inline(always)]
pub fn count(outcome: Outcome) {
    let counters = value(direct_counters.get_ptr_mut(0));
    if let Some(counter) = counters.and_then(|all| all.get_mut(outcome as usize)) {
        *counter += 1;
    }
}

#[inline(always)]
pub fn node() -> Option<&'static Node> {
    direct_node.get(0)
}

#[inline(always)]
pub fn frontend(at: &Endpoint) -> Option<&'static Frontend> {
    value(direct_frontends.get_ptr_mut(at)).map(|it| &*it)
}

#[inline(always)]
pub fn owners(tuple: &Tuple, hash: u32) -> Option<&'static Owners> {
    let slot = slot_of(hash);
    let key = Part { frontend: tuple.target(), number: slot / CHUNK_SLOTS };
    // The verifier learns no bound from a remainder, so the compiler must keep the check.
    let place = core::hint::black_box(slot as usize % CHUNK_SLOTS as usize);
    value(direct_slots.get_ptr_mut(key))?.get(place).map(|slot| &slot.0)
}

#[inline(always)]
pub fn backend(frontend: Endpoint, id: BackendId) -> Option<&'static Backend> {
    value(direct_backends.get_ptr_mut(Part { frontend, number: id })).map(|it| &*it)
}

#[inline(always)]
pub fn known(tuple: &Tuple) -> Option<&'static mut Known> {
    value(direct_flows.get_ptr_mut(tuple))
}

#[inline(always)]
pub fn remember(tuple: &Tuple, known: &Known) {
    let _ = direct_flows.insert(tuple, known, 0);
}

#[inline(always)]
pub fn forget(tuple: &Tuple) {
    let _ = direct_flows.remove(tuple);
}

#[inline(always)]
pub fn may_lead_to_pod(link: u32) -> bool {
    value(shunt_links.get_ptr_mut(link)).is_none_or(|it| it.has(Link::MAY_LEAD_TO_POD))
}

#[inline(always)]
pub fn has_programs(link: u32) -> bool {
    shunt_links.get_ptr_mut(link).is_some()
}

#[inline(always)]
pub fn xdp_link(index: u32) -> Option<&'static XdpLink> {
    shunt_xdp_links.get(XdpLink::cell(index)).filter(|link| link.index == index)
}

/// The cell for this backend, which may hold the way to another.
#[inline(always)]
pub fn way(frontend: &Endpoint, id: BackendId) -> Option<&'static mut Way> {
    let key = id ^ frontend.address.0[3] ^ u32::from(frontend.port ^ frontend.protocol);
    value(direct_ways.get_ptr_mut(key.wrapping_mul(0x9e37_79b1) >> (32 - WAYS.ilog2())))
}
