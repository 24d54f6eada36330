//! What the proxy tells the programs about the node.

use bytemuck::{Pod, Zeroable};

use crate::packet::{Address, Mac};

/// The coarse monotonic clock in units of about a millisecond. It wraps.
pub type Ticks = u32;

#[inline(always)]
pub const fn ticks(nanoseconds: u64) -> Ticks {
    (nanoseconds >> 20) as Ticks
}

/// The one entry of `shunt_control`. All zeros, in any layout, turns the programs off.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Control {
    /// In nanoseconds. Past it, the proxy is taken for dead: no pick is made, no lease granted.
    pub heartbeat_deadline: u64,
    /// Every lease granted up to then has ended.
    pub all_revoked: Ticks,
    /// The latest time in `shunt_revoked`. A younger lease need not look there.
    pub last_revoked: Ticks,
    /// A lease holds this long, then for its spare packets, up to `longest_lease`.
    pub lease: Ticks,
    pub longest_lease: Ticks,
    /// Zero while `shunt_services` may differ from the nftables table.
    pub picks_enabled: u32,
    pub padding: u32,
}

/// The length of `shunt_revoked`, which holds the time at which each [`Dependency`] last changed.
pub const REVOCATION_CELLS: u32 = 1 << 14;

/// Something that a lease relies on. A change to it ends only the leases that do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dependency {
    /// The link by which packets arrive or leave.
    Link(u32),
    /// The route to the packets' source or translated destination.
    Address(Address),
    /// The next hop's link address.
    Mac(Mac),
}

impl Dependency {
    /// Its place in `shunt_revoked`. Sharing a cell only ends a lease early.
    #[inline(always)]
    pub fn cell(self) -> u32 {
        const MIX: u32 = 0x9e37_79b1;
        let add = |hash: u32, word: u32| (hash.rotate_left(13) ^ word).wrapping_mul(MIX);
        let hash = match self {
            Dependency::Link(index) => add(1, index),
            Dependency::Address(Address([a, b, c, d])) => add(add(add(add(2, a), b), c), d),
            Dependency::Mac([a, b, c]) => add(add(add(3, a.into()), b.into()), c.into()),
        };
        hash >> (32 - REVOCATION_CELLS.ilog2())
    }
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
    /// The link is a bridge's port, and so also sees frames that are only being flooded.
    pub const BRIDGE_PORT: u32 = 1 << 3;
    /// It is of a kind by which pods are attached.
    pub const MAY_LEAD_TO_POD: u32 = 1 << 8;

    #[inline(always)]
    pub fn has(self, flag: u32) -> bool {
        self.0 & flag != 0
    }
}
