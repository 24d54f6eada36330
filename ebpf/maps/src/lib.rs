//! The keys and values that the eBPF programs and the proxy exchange.
//!
//! Addresses, ports and checksums hold their bytes in the order of the wire.

#![no_std]

mod control;
mod decline;
pub mod direct;
mod flow;
mod packet;
mod pick;
pub mod xdp;

pub use control::{Control, Dependency, Link, REVOCATION_CELLS, Ticks, ticks};
pub use decline::Decline;
pub use flow::{
    Arrival, BridgeEntry, Counters, Departure, Exit, Flow, FlowState, Lease, Meter, Report,
    ReportKind, SPARE_PACKETS, Shortcut, Translation,
};
pub use packet::{Address, Endpoint, Mac, TCP, Tuple, UDP, fold};
pub use pick::{PICK_CLASS, PICK_SEED, PICK_SLOTS, Pick, PickQueue, is_pick};

/// Names the folder of pins. Raise it with any change to a type here or to a map's definition:
/// a release adopts the pinned maps of its own layout without looking inside.
pub const LAYOUT: u32 = 3;

// A reminder of that, for the commonest change.
const _: () = assert!(matches!((LAYOUT, size_of::<Flow>(), size_of::<Pick>()), (3, 160, 16)));

#[cfg(feature = "aya")]
macro_rules! storable {
    ($($name:ty),*) => {$(
        // SAFETY: the type derives `bytemuck::Pod`, which promises the same.
        unsafe impl aya::Pod for $name {}
    )*};
}

#[cfg(feature = "aya")]
storable!(BridgeEntry, Control, Counters, Endpoint, Flow, Link, Pick, PickQueue, Tuple);
#[cfg(feature = "aya")]
storable!(
    direct::Backend,
    direct::Frontend,
    direct::Known,
    direct::Node,
    direct::Part,
    direct::Slot,
    xdp::XdpLink
);
