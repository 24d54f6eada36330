//! The switches that the programs read, written from any thread.

use std::io;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use bytemuck::Zeroable;
use nix::time::{ClockId, clock_gettime};
use shunt_maps::{Control, Ticks, ticks};

use super::sys::{self, Table};

/// How long the programs go on granting leases when shunt falls silent.
const GRACE: Duration = Duration::from_secs(3);
const LEASE: Duration = Duration::from_millis(500);
pub(super) const LONGEST_LEASE: Duration = Duration::from_secs(8);

pub(super) struct Controls {
    map: Table<u32, Control>,
    current: Mutex<Control>,
}

impl Controls {
    /// Starts with both layers declining.
    pub(super) fn new(map: Table<u32, Control>) -> io::Result<Controls> {
        let current = Control { node_network: sys::network_cookie()?, ..Control::zeroed() };
        let controls = Controls { map, current: Mutex::new(current) };
        controls.end_leases()?;
        Ok(controls)
    }

    pub(super) fn change(&self, change: impl FnOnce(&mut Control)) -> io::Result<()> {
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut current);
        self.map.set(&0, &current)
    }

    /// Sends the next packet of every flow, and the next connect of every client, the slow way.
    pub(super) fn end_leases(&self) -> io::Result<()> {
        self.change(|control| control.revoked = now())
    }

    /// Says that shunt is still watching the node.
    pub(super) fn attend(&self, longest_lease: Duration) -> io::Result<()> {
        self.change(|control| {
            control.attended_until = (clock() + GRACE).as_nanos() as u64;
            control.lease = in_ticks(LEASE.min(longest_lease));
            control.longest_lease = in_ticks(longest_lease);
        })
    }
}

/// The programs' clock.
fn clock() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).map_or(Duration::ZERO, Duration::from)
}

pub(super) fn now() -> Ticks {
    in_ticks(clock())
}

pub(super) fn in_ticks(duration: Duration) -> Ticks {
    ticks(duration.as_nanos() as u64)
}
