//! How a program tells nftables which backend it picked for a new connection.
//!
//! The pick travels in the packet's priority. The upper half is a class that marks it as a pick.
//! The lower half stands for a slot of the frontend's slot table, by way of a hash: `nft` accepts
//! only an integer in a slot's place, and `jhash` is its one way to make an integer of a priority.
//! With the plain slot number, a saved ruleset could not be loaded again.

use bytemuck::{Pod, Zeroable};

/// The class of a pick from the frontend's main table. One more is the class of a pick from its
/// table for outside clients.
pub const PICK_CLASS: u16 = 0x7368;
/// The modulus of the hash. nftables picks by itself from a larger table.
pub const PICK_SLOTS: u32 = 8192;
/// With this seed, every slot is the hash of some 16-bit number.
pub const PICK_SEED: u32 = 4;

#[inline(always)]
pub fn is_pick(priority: u32) -> bool {
    (priority >> 16) as u16 & !1 == PICK_CLASS
}

/// The value of `shunt_services`, which has an entry for each frontend with a backend.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Pick {
    /// The length of the table to pick from. Zero leaves the pick to nftables.
    pub slots: u16,
    pub class: u16,
    pub padding: u32,
    /// For least connections, the key of the pool's [`PickQueue`]. With zero the pick is random.
    pub queue: u64,
}

/// The value of `shunt_queues`: the slots for a pool's next connections.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct PickQueue {
    /// The program counts this up.
    pub taken: u32,
    pub length: u32,
    pub slots: [u16; PickQueue::CAPACITY],
}

impl PickQueue {
    pub const CAPACITY: usize = 512;
}
