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
use shunt_maps::{Endpoint, Link, Mac, Tuple};

use crate::packet::{Packet, Skb};

const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;

// The first two are the fast path's, found by their pins.
#[btf_map]
static shunt_stages: ProgramArray<2> = ProgramArray::new();
#[btf_map]
static shunt_links: HashMap<u32, Link, 16384, ON_DEMAND> = HashMap::new();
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
/// The address of each link on which `shunt_xdp` runs.
#[btf_map]
static direct_xdp: HashMap<u32, Mac, 256, ON_DEMAND> = HashMap::new();

#[inline(always)]
fn value<T>(found: Option<*mut T>) -> Option<&'static mut T> {
    // SAFETY: the kernel gave this pointer for a map value, which outlives the program's run.
    unsafe { found?.as_mut() }
}

#[inline(always)]
pub fn now() -> Seconds {
    // SAFETY: the helper takes no arguments.
    seconds(unsafe { bpf_ktime_get_coarse_ns() })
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
pub fn xdp_link(link: u32) -> Option<&'static Mac> {
    value(direct_xdp.get_ptr_mut(link)).map(|it| &*it)
}
