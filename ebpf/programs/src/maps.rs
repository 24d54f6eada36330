//! The maps, and safe access to them.
//!
//! A value stays readable and writable until the program ends, but other CPUs may write it
//! meanwhile. A wrong count only sends a packet the other way. A [`Shortcut`] has its seal.

#![allow(non_upper_case_globals, reason = "a static's name is the map's name in the kernel")]

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::bindings::bpf_map_type::BPF_MAP_TYPE_HASH;
use aya_ebpf::btf_maps::{Array, ArrayOfMaps, HashMap, PerCpuArray, ProgramArray, RingBuf};
use aya_ebpf::helpers::generated::{
    bpf_map_delete_elem, bpf_map_lookup_elem, bpf_ringbuf_output, bpf_tail_call,
};
use aya_ebpf::macros::btf_map;
use core::ptr;
use shunt_maps::direct::STAGE_DIRECT;
use shunt_maps::xdp::{LINK_CELLS, XdpLink};
use shunt_maps::{
    BridgeEntry, Control, Counters, Decline, Dependency, Endpoint, Flow, Link, Meter, PICK_SLOTS,
    Pick, PickQueue, REVOCATION_CELLS, Report, ReportKind, Shortcut, Ticks, Tuple,
};

use crate::kernel::Packet;
use crate::xdp_frame::XdpFrame;

const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;
pub const COUNT_CELLS: usize = 1 << 18;
pub const OPENING_CELLS: usize = 1 << 14;

/// Holds a hash map that the proxy swaps for a larger or a smaller one.
type Resizable<const KEY: usize, const VALUE: usize> = ArrayOfMaps<InnerMap<KEY, VALUE>, 1>;
type FlowMap = InnerMap<{ size_of::<Tuple>() }, { size_of::<Flow>() }>;

/// A hash map declared by sizes, as the proxy creates them. Had it types, Linux 6.1 would accept
/// only maps with types in its place.
#[repr(C)]
struct InnerMap<const KEY: usize, const VALUE: usize> {
    r#type: *const [i32; BPF_MAP_TYPE_HASH as usize],
    key_size: *const [i32; KEY],
    value_size: *const [i32; VALUE],
    max_entries: *const [i32; 1],
    map_flags: *const [i32; ON_DEMAND],
}

impl<const KEY: usize, const VALUE: usize> InnerMap<KEY, VALUE> {
    #[inline(always)]
    fn get<K, V>(&self, key: &K) -> Option<&'static mut V> {
        const { assert!(size_of::<K>() == KEY && size_of::<V>() == VALUE) };
        // SAFETY: the key has the map's size.
        let found =
            unsafe { bpf_map_lookup_elem(ptr::from_ref(self) as _, ptr::from_ref(key).cast()) };
        value(Some(found.cast()))
    }

    #[inline(always)]
    fn remove<K>(&self, key: &K) {
        const { assert!(size_of::<K>() == KEY) };
        // SAFETY: the key has the map's size.
        unsafe { bpf_map_delete_elem(ptr::from_ref(self) as _, ptr::from_ref(key).cast()) };
    }
}

#[btf_map]
static shunt_control: Array<Control, 1> = Array::new();
#[btf_map]
static shunt_stages: ProgramArray<2> = ProgramArray::new();
#[btf_map]
static shunt_xdp_stages: ProgramArray<2> = ProgramArray::new();
#[btf_map]
static shunt_xdp_links: Array<XdpLink, { LINK_CELLS as usize }> = Array::new();
#[btf_map]
static shunt_counters: PerCpuArray<Counters, 1> = PerCpuArray::new();
#[btf_map]
static shunt_revoked: Array<Ticks, { REVOCATION_CELLS as usize }> = Array::new();
#[btf_map]
static shunt_links: HashMap<u32, Link, 16384, ON_DEMAND> = HashMap::new();
#[btf_map]
static shunt_bridged: HashMap<BridgeEntry, u8, 16384, ON_DEMAND> = HashMap::new();
#[btf_map]
static shunt_services: Resizable<{ size_of::<Endpoint>() }, { size_of::<Pick>() }> =
    ArrayOfMaps::new();
#[btf_map]
static shunt_codes: Array<[u16; PICK_SLOTS as usize], 1> = Array::new();
#[btf_map]
static shunt_queues: HashMap<u64, PickQueue, 4096, ON_DEMAND> = HashMap::new();
#[btf_map]
static shunt_openings: Array<Opening, OPENING_CELLS> = Array::new();
#[btf_map]
static shunt_flows: ArrayOfMaps<FlowMap, 1> = ArrayOfMaps::new();
#[btf_map]
static shunt_packets: Array<[PacketCount; 4], { COUNT_CELLS / 4 }> = Array::new();
#[btf_map]
static shunt_reports: RingBuf<Report, { 1 << 19 }> = RingBuf::new();

/// Counts the recent packets of all flows that hash to one cell.
#[repr(C)]
pub struct PacketCount {
    pub period: u8,
    pub packets: u8,
}

/// The last packet that might have opened a connection, of all flows that hash to one cell.
#[repr(C)]
pub struct Opening {
    pub flow: u32,
    pub seen: Ticks,
}

/// The maps that nearly every packet needs, looked up once.
pub struct Context {
    pub control: &'static Control,
    pub counters: &'static mut Counters,
    flows: &'static FlowMap,
}

impl Context {
    /// `None` only before the proxy has put a flow map in place.
    #[inline(always)]
    pub fn get() -> Option<Context> {
        let counters = value(shunt_counters.get_ptr_mut(0))?;
        Some(Context { control: shunt_control.get(0)?, counters, flows: shunt_flows.get(0)? })
    }

    #[inline(always)]
    pub fn count(&mut self, reason: Decline) {
        if let Some(counter) = self.counters.declined.get_mut(reason as usize) {
            *counter += 1;
        }
    }

    #[inline(always)]
    pub fn flow(&self, tuple: &Tuple) -> Option<&'static mut Flow> {
        self.flows.get(tuple)
    }

    #[inline(always)]
    pub fn forget_flow(&self, tuple: &Tuple) {
        self.flows.remove(tuple);
    }

    /// Tells the proxy about a flow. False when its queue is full.
    #[inline(always)]
    pub fn report(&mut self, tuple: &Tuple, kind: ReportKind) -> bool {
        let (ring, report) = (ptr::from_ref(&shunt_reports), &Report { tuple: *tuple, kind });
        let (report, size) = (ptr::from_ref(report), size_of::<Report>() as u64);
        // SAFETY: the helper only reads the report, and is given its size.
        let is_sent = unsafe { bpf_ringbuf_output(ring as _, report as _, size, 0) == 0 };
        if !is_sent {
            self.count(Decline::QueueFull);
        }
        is_sent
    }
}

/// Sends the proxy the last reading of a flow that is ending.
#[inline(always)]
pub fn report_meter(meter: &Meter) {
    if meter.packets != 0 {
        let (ring, size) = (ptr::from_ref(&shunt_reports), size_of::<Meter>() as u64);
        // SAFETY: the helper only reads the meter, and is given its size.
        unsafe { bpf_ringbuf_output(ring as _, ptr::from_ref(meter) as _, size, 0) };
    }
}

#[inline(always)]
pub fn value<T>(found: Option<*mut T>) -> Option<&'static mut T> {
    // SAFETY: the kernel gave this pointer for a map value, which outlives the program's run.
    unsafe { found?.as_mut() }
}

/// Goes on in the program for direct forwarding. Returns on a node that has none.
#[inline(always)]
pub fn try_direct_forwarding(packet: Packet) {
    // SAFETY: the helper takes the program's own context and a map of programs.
    unsafe { bpf_tail_call(packet.context(), ptr::from_ref(&shunt_stages) as _, STAGE_DIRECT) };
}

/// Goes on in that XDP program. Returns if it is not there.
#[inline(always)]
pub fn try_xdp_stage(frame: XdpFrame, stage: u32) {
    // SAFETY: the helper takes the program's own context and a map of programs.
    unsafe { bpf_tail_call(frame.0.cast(), ptr::from_ref(&shunt_xdp_stages) as _, stage) };
}

#[inline(always)]
pub fn xdp_leads(from: u32, to: u32) -> bool {
    let link = |index| shunt_xdp_links.get(XdpLink::cell(index)).filter(|it| it.index == index);
    link(from).is_some_and(|from| link(to).is_some_and(|to| from.leads_to(to)))
}

/// A private copy. The compiler may not go back to the map for any part of it.
#[inline(always)]
pub fn snapshot(shortcut: &Shortcut) -> Shortcut {
    let words: &[u64; size_of::<Shortcut>() / 8] = bytemuck::cast_ref(shortcut);
    // SAFETY: each pointer comes from a reference.
    bytemuck::cast(words.each_ref().map(|word| unsafe { ptr::read_volatile(word) }))
}

/// A link that the proxy does not know allows nothing.
#[inline(always)]
pub fn link(index: &u32) -> Link {
    value(shunt_links.get_ptr_mut(index)).map_or(Link(0), |link| *link)
}

#[inline(always)]
pub fn is_bridged(entry: &BridgeEntry) -> bool {
    shunt_bridged.get_ptr_mut(entry).is_some()
}

#[inline(always)]
pub fn revoked(dependency: Dependency) -> Option<Ticks> {
    shunt_revoked.get(dependency.cell()).copied()
}

/// Errs toward yes: any address with a NodePort's number passes for that NodePort.
#[inline(always)]
pub fn frontend(tuple: &Tuple) -> Option<Pick> {
    let services = shunt_services.get(0)?;
    services.get(&tuple.target()).or_else(|| services.get(&tuple.node_port())).map(|pick| *pick)
}

/// The number that nftables hashes to `slot`.
#[inline(always)]
pub fn slot_code(slot: u32) -> Option<u16> {
    shunt_codes.get(0)?.get(slot as usize).copied()
}

#[inline(always)]
pub fn queue(key: &u64) -> Option<&'static mut PickQueue> {
    value(shunt_queues.get_ptr_mut(key))
}

#[inline(always)]
pub fn opening(cell: u32) -> Option<&'static mut Opening> {
    value(shunt_openings.get_ptr_mut(cell))
}

#[inline(always)]
pub fn packet_count(cell: u32) -> Option<&'static mut PacketCount> {
    value(shunt_packets.get_ptr_mut(cell / 4))?.get_mut(cell as usize % 4)
}
