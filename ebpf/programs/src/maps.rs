//! The maps, and safe access to them.
//!
//! A value stays readable and writable until the program ends. Other CPUs may write it meanwhile,
//! which every user tolerates: a torn lease or count only sends a packet the other way.

#![allow(non_upper_case_globals, reason = "a static's name is the map's name in the kernel")]

use aya_ebpf::bindings::bpf_map_type::BPF_MAP_TYPE_HASH;
use aya_ebpf::bindings::{BPF_F_NO_PREALLOC, BPF_SK_STORAGE_GET_F_CREATE};
use aya_ebpf::btf_maps::{
    Array, ArrayOfMaps, HashMap, LruHashMap, PerCpuArray, RingBuf, SkStorage,
};
use aya_ebpf::helpers::generated::{
    bpf_map_delete_elem, bpf_map_lookup_elem, bpf_ringbuf_output, bpf_sk_storage_get,
};
use aya_ebpf::macros::btf_map;
use core::ptr;
use shunt_maps::{Control, Cpu, Endpoint, Flow, Link, Slot, SlotKey, Tuple};

use crate::kernel::Socket;
use crate::socket::{Client, ClientKey, Connection};

const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;
pub const HEAT_CELLS: usize = 1 << 18;

/// Holds a table that the proxy replaces with a larger one as it fills.
type Growing<const KEY: usize, const VALUE: usize> = ArrayOfMaps<Table<KEY, VALUE>, 1>;

/// A hash table declared by sizes, as the proxy creates them. Had it types, Linux 6.1 would
/// accept only tables with types in its place.
#[repr(C)]
struct Table<const KEY: usize, const VALUE: usize> {
    r#type: *const [i32; BPF_MAP_TYPE_HASH as usize],
    key_size: *const [i32; KEY],
    value_size: *const [i32; VALUE],
    max_entries: *const [i32; 1],
    map_flags: *const [i32; ON_DEMAND],
}

impl<const KEY: usize, const VALUE: usize> Table<KEY, VALUE> {
    #[inline(always)]
    fn get<K, V>(&self, key: &K) -> Option<&'static mut V> {
        const { assert!(size_of::<K>() == KEY && size_of::<V>() == VALUE) };
        // SAFETY: the key has the table's size.
        let found =
            unsafe { bpf_map_lookup_elem(ptr::from_ref(self) as _, ptr::from_ref(key).cast()) };
        value(Some(found.cast()))
    }

    #[inline(always)]
    fn remove<K>(&self, key: &K) {
        const { assert!(size_of::<K>() == KEY) };
        // SAFETY: the key has the table's size.
        unsafe { bpf_map_delete_elem(ptr::from_ref(self) as _, ptr::from_ref(key).cast()) };
    }
}

#[btf_map]
static shunt_control: Array<Control, 1> = Array::new();
#[btf_map]
static shunt_cpus: PerCpuArray<Cpu, 1> = PerCpuArray::new();
#[btf_map]
static shunt_links: HashMap<u32, Link, 16384, ON_DEMAND> = HashMap::new();
#[btf_map]
static shunt_services: Growing<{ size_of::<SlotKey>() }, { size_of::<Slot>() }> =
    ArrayOfMaps::new();
#[btf_map]
static shunt_flows: Growing<{ size_of::<Tuple>() }, { size_of::<Flow>() }> = ArrayOfMaps::new();
#[btf_map]
static shunt_heat: Array<[Heat; 4], { HEAT_CELLS / 4 }> = Array::new();
#[btf_map]
static shunt_proposals: RingBuf<Tuple, { 1 << 19 }> = RingBuf::new();
#[btf_map]
static shunt_clients: LruHashMap<ClientKey, Client, 8192> = LruHashMap::new();
#[btf_map]
static shunt_sockets: SkStorage<Connection> = SkStorage::new();

/// Counts the recent packets of all flows that hash to one cell.
#[repr(C)]
pub struct Heat {
    pub period: u8,
    pub packets: u8,
}

#[inline(always)]
fn value<T>(found: Option<*mut T>) -> Option<&'static mut T> {
    // SAFETY: the kernel gave this pointer for a map value, which outlives the program's run.
    unsafe { found?.as_mut() }
}

#[inline(always)]
pub fn control() -> Option<&'static Control> {
    shunt_control.get(0)
}

#[inline(always)]
pub fn cpu() -> Option<&'static mut Cpu> {
    value(shunt_cpus.get_ptr_mut(0))
}

#[inline(always)]
pub fn link(index: u32) -> Option<Link> {
    value(shunt_links.get_ptr_mut(index)).copied()
}

#[inline(always)]
pub fn slot(frontend: Endpoint, slot: u32) -> Option<&'static Slot> {
    shunt_services.get(0)?.get(&SlotKey { frontend, slot }).map(|slot| &*slot)
}

/// Errs toward yes: any address with a NodePort's number passes.
#[inline(always)]
pub fn may_be_frontend(target: Endpoint) -> bool {
    let node_port = Endpoint { address: target.address.unspecified(), ..target };
    slot(target, 0).is_some() || slot(node_port, 0).is_some()
}

#[inline(always)]
pub fn flow(tuple: &Tuple) -> Option<&'static mut Flow> {
    shunt_flows.get(0)?.get(tuple)
}

#[inline(always)]
pub fn forget_flow(tuple: &Tuple) {
    if let Some(flows) = shunt_flows.get(0) {
        flows.remove(tuple);
    }
}

#[inline(always)]
pub fn heat(cell: u32) -> Option<&'static mut Heat> {
    value(shunt_heat.get_ptr_mut(cell / 4))?.get_mut(cell as usize % 4)
}

/// Asks the proxy to look a flow up in conntrack. False when its queue is full.
#[inline(always)]
pub fn propose(tuple: &Tuple) -> bool {
    let (ring, tuple) = (ptr::from_ref(&shunt_proposals), ptr::from_ref(tuple));
    // SAFETY: the helper only reads the tuple, and is given its size.
    unsafe { bpf_ringbuf_output(ring as _, tuple as _, size_of::<Tuple>() as u64, 0) == 0 }
}

#[inline(always)]
pub fn client(key: &ClientKey) -> Option<&'static mut Client> {
    value(shunt_clients.get_ptr_mut(key))
}

#[inline(always)]
pub fn remember_client(key: &ClientKey, client: &Client) {
    // A client that is not remembered stays on the slow path.
    let _ = shunt_clients.insert(key, client, 0);
}

#[inline(always)]
pub fn connection(socket: Socket) -> Option<&'static mut Connection> {
    storage(socket, 0)
}

#[inline(always)]
pub fn new_connection(socket: Socket) -> Option<&'static mut Connection> {
    storage(socket, BPF_SK_STORAGE_GET_F_CREATE.into())
}

#[inline(always)]
fn storage(socket: Socket, flags: u64) -> Option<&'static mut Connection> {
    let map = ptr::from_ref(&shunt_sockets);
    // SAFETY: the socket is the kernel's own, and a null initial value means zeros.
    let found =
        unsafe { bpf_sk_storage_get(map as _, socket.raw().cast(), ptr::null_mut(), flags) };
    value(Some(found.cast()))
}
