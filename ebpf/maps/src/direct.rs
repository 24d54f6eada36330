//! Direct forwarding: its format on the wire, and its maps. `docs/direct-forwarding.md` explains it.
//!
//! Nodes of different releases work together. So [`PORT`], [`Wrapper`], [`SLOTS`] and [`slot_of`]
//! may change only with [`VERSION`].

use bytemuck::{Pod, Zeroable};

use crate::packet::{Address, Endpoint, Tuple};

/// The UDP port, at the backend's address, of wrapped packets and probes.
pub const PORT: u16 = 7368;
pub const VERSION: u8 = 1;
/// The length of every Maglev table. A prime.
pub const SLOTS: u32 = 16_381;
/// So many slots, with the kernel's own header, fill one page.
pub const CHUNK_SLOTS: u32 = 248;
pub const CHUNKS: u32 = SLOTS.div_ceil(CHUNK_SLOTS);
pub const MAX_FRONTENDS: u32 = 1024;

/// The places in `shunt_stages`. The fast path's ingress program first calls the one that
/// forwards directly, if it is there, and gets back each packet that stays on the node.
pub const STAGE_DIRECT: u32 = 0;
pub const STAGE_INGRESS: u32 = 1;
/// In the last word of a packet's control block, when it is handed back.
pub const HANDED_BACK: u32 = 0x7368_6e74;

/// A backend's id is also the priority by which nftables learns the pick. Zero is no backend.
pub type BackendId = u32;
/// Known only to those who may read the Service. It is good for one backend.
pub type Token = [u32; 2];
/// The backend that a slot has now, and those that it had before, latest first.
pub type Owners = [BackendId; 4];

/// Follows the outer UDP header. Its numbers are little-endian.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Wrapper {
    pub version: u8,
    pub kind: u8,
    /// The place in `owners` of the backend that is addressed, or [`Wrapper::LAST_STEP`].
    pub step: u8,
    /// Zero on the wire. Set once the backend's node has moved the packet to another link.
    pub is_moved: u8,
    pub token: Token,
    pub owners: Owners,
}

impl Wrapper {
    /// The client's IP packet follows.
    pub const PACKET: u8 = 0;
    /// A frontend's [`Endpoint`] follows, then padding. A node that would unwrap sends it back.
    pub const PROBE: u8 = 1;
    /// No owner knew the connection, so the first takes it as new.
    pub const LAST_STEP: u8 = 4;

    #[inline(always)]
    pub fn addressee(&self) -> BackendId {
        self.owners[usize::from(self.step % Wrapper::LAST_STEP)]
    }
}

/// The same on every node. `by_source` looks at the client's address alone.
#[inline(always)]
pub fn flow_hash(tuple: &Tuple, by_source: bool) -> u32 {
    const MIX: u64 = 0x9e37_79b9_7f4a_7c15;
    let add = |hash: u64, low: u32, high: u32| {
        let mixed = (hash ^ (u64::from(high) << 32 | u64::from(low))).wrapping_mul(MIX);
        mixed ^ mixed >> 32
    };
    let [a, b, c, d] = tuple.source.0;
    let port = if by_source { 0 } else { tuple.source_port };
    add(add(add(add(0, a, b), c, d), port.into(), 0), 0, 0) as u32
}

#[inline(always)]
pub fn slot_of(hash: u32) -> u32 {
    ((u64::from(hash) * u64::from(SLOTS)) >> 32) as u32
}

/// The coarse monotonic clock in units of 1.07 seconds.
pub type Seconds = u32;

#[inline(always)]
pub const fn seconds(nanoseconds: u64) -> Seconds {
    (nanoseconds >> 30) as Seconds
}

/// The one entry of `direct_node`. All zeros turns the programs off.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Node {
    /// Past this time the proxy is taken for dead, and only open TCP connections are carried.
    pub opens_until: Seconds,
    /// Past this time nothing is.
    pub carries_until: Seconds,
}

/// The value of `direct_frontends`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Frontend {
    /// The node's address, which is the source of what it wraps.
    pub node: Address,
    pub pods: Address,
    pub pods_mask: Address,
    /// For how long an idle client keeps its backend, or zero.
    pub affinity: Seconds,
    pub hashes_source: u16,
    /// It is direct no longer, and carries only the TCP connections from when it was.
    pub is_retired: u16,
}

impl Frontend {
    #[inline(always)]
    pub fn is_pod(&self, address: &Address) -> bool {
        let differs = |word: usize| (address.0[word] ^ self.pods.0[word]) & self.pods_mask.0[word];
        differs(0) | differs(1) | differs(2) | differs(3) == 0
    }
}

/// The key of `direct_slots`, with a chunk's number, and of `direct_backends`, with a backend's id.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Part {
    pub frontend: Endpoint,
    pub number: u32,
}

/// The value of `direct_slots`.
pub type Chunk = [Slot; CHUNK_SLOTS as usize];

/// A struct, because aya takes an array of arrays for smaller than it is.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Slot(pub Owners);

/// The value of `direct_backends`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Backend {
    pub address: Address,
    pub token: Token,
    pub state: u16,
    pub takes_new_connections: u16,
}

impl Backend {
    /// Its node has not answered a probe yet.
    pub const UNHEARD: u16 = 0;
    pub const READY: u16 = 1;
    /// Its node has stopped answering, but may still have connections.
    pub const SILENT: u16 = 2;
    /// It is on this node.
    pub const LOCAL: u16 = 3;
    /// It was on this node. Nodes that have not heard of that yet still send it packets.
    pub const LEFT: u16 = 4;
}

/// The value of `direct_flows`: a connection that this node's conntrack has. With a source port of
/// zero, a client's affinity.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Known {
    pub last_seen: Seconds,
    /// Zero on the NAT path.
    pub pick: BackendId,
    /// The client has sent a FIN or a RST.
    pub is_closed: u32,
}

impl Known {
    /// A UDP flow or a closed connection is over after this silence.
    const LINGER: Seconds = 120;

    #[inline(always)]
    pub fn is_idle(&self, now: Seconds) -> bool {
        now.saturating_sub(self.last_seen) > Known::LINGER
    }

    #[inline(always)]
    pub fn is_over(&self, tuple: &Tuple, now: Seconds) -> bool {
        (self.is_closed != 0 || !tuple.is_tcp()) && self.is_idle(now)
    }
}

/// What became of a packet. `docs/direct-forwarding.md` explains each.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Wrapped,
    WrappedInXdp,
    PassedOn,
    Delivered,
    TooBig,
    Refused,
    Dropped,
    OnNat,
    NotReady,
    NoRoute,
    Fragment,
    NoPathMtuDiscovery,
    Retired,
}

impl Outcome {
    /// In order, with the `outcome` and `reason` labels of each one's counter.
    pub const LABELS: [(&str, &str); Outcome::Retired as usize + 1] = [
        ("wrapped", "tc"),
        ("wrapped", "xdp"),
        ("wrapped", "second_chance"),
        ("delivered", "local_backend"),
        ("dropped", "too_big"),
        ("refused", "bad_wrapper"),
        ("dropped", "undeliverable"),
        ("nat", "began_on_nat"),
        ("nat", "not_ready"),
        ("nat", "no_route"),
        ("nat", "fragment"),
        ("nat", "may_not_fit"),
        ("nat", "turned_off"),
    ];
}

/// The one entry of `direct_counters`, by [`Outcome`]. It has room for more.
pub type Counters = [u64; 32];
