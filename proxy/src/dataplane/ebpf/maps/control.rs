//! The switches and revocations that the programs read. Any thread may write them.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use aya::maps::{Array, MapData};
use bytemuck::Zeroable;
use nix::time::{ClockId, clock_gettime};
use shunt_maps::{Control, Dependency, Ticks, ticks};

/// How long the programs go on picking and granting leases after the last heartbeat.
const GRACE: Duration = Duration::from_secs(3);
const LEASE: Duration = Duration::from_millis(500);
pub(crate) const LONGEST_LEASE: Duration = Duration::from_secs(8);

pub(crate) struct Controls(Mutex<Maps>);

struct Maps {
    control: Array<MapData, Control>,
    revoked: Array<MapData, Ticks>,
    written: Control,
}

impl Controls {
    /// Starts with the programs declining everything.
    pub(crate) fn new(
        control: Array<MapData, Control>,
        revoked: Array<MapData, Ticks>,
    ) -> Result<Controls> {
        let controls = Controls(Mutex::new(Maps { control, revoked, written: Control::zeroed() }));
        controls.revoke_all()?;
        Ok(controls)
    }

    pub(crate) fn change(&self, change: impl FnOnce(&mut Control)) -> Result<()> {
        let maps = &mut *self.lock();
        change(&mut maps.written);
        Ok(maps.control.set(0, maps.written, 0)?)
    }

    /// Sends the next packet of every flow through the slow path.
    pub(crate) fn revoke_all(&self) -> Result<()> {
        self.change(|control| control.all_revoked = now())
    }

    /// Does so for the flows that rely on any of `changed`.
    pub(crate) fn revoke(&self, changed: impl IntoIterator<Item = Dependency>) -> Result<()> {
        let mut any = false;
        for dependency in changed {
            self.lock().revoked.set(dependency.cell(), now(), 0)?;
            any = true;
        }
        if any { self.change(|control| control.last_revoked = now()) } else { Ok(()) }
    }

    /// Says that shunt is still watching the node, and how long a lease may last.
    pub(crate) fn heartbeat(&self, longest_lease: Duration) -> Result<()> {
        self.change(|control| {
            control.heartbeat_deadline = (clock() + GRACE).as_nanos() as u64;
            control.lease = in_ticks(LEASE.min(longest_lease));
            control.longest_lease = in_ticks(longest_lease);
        })
    }

    fn lock(&self) -> MutexGuard<'_, Maps> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The programs' clock.
pub(crate) fn clock() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).map_or(Duration::ZERO, Duration::from)
}

pub(crate) fn now() -> Ticks {
    in_ticks(clock())
}

pub(crate) fn in_ticks(duration: Duration) -> Ticks {
    ticks(duration.as_nanos() as u64)
}
