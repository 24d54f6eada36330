//! Keeps `shunt_services` equal to the plan.
//!
//! A frontend is withdrawn before the slow path changes and offered again afterwards. So no
//! connect meets a list half written, and no crash leaves the map older than the rules.

use std::io;

use rustc_hash::FxHashMap;
use shunt_maps::{Slot, SlotKey};

use super::growing::{Growing, Holder};
use super::object::SERVICES;
use super::slots::{self, Slots};
use crate::dataplane::Drift;
use crate::plan::{Change, Plan, RouteChange};

const SMALLEST: usize = 1024;

pub(super) struct Services {
    map: Growing<SlotKey, Slot>,
    entries: usize,
}

impl Services {
    pub(super) fn new(holder: Holder) -> io::Result<Services> {
        Ok(Services { map: Growing::adopt(SERVICES, holder)?, entries: 0 })
    }

    pub(super) fn rebuild(&mut self, plan: &Plan) -> io::Result<()> {
        self.entries = slots::slots(plan).map(|slots| slots.len() as usize).sum();
        let capacity = (self.entries + self.entries / 4).max(SMALLEST).next_power_of_two();
        let capacity = capacity.try_into().map_err(io::Error::other)?;
        self.map.replace(capacity, slots::slots(plan).flat_map(Slots::entries))?;
        self.report();
        Ok(())
    }

    pub(super) fn withdraw(&self, change: &Change) -> io::Result<()> {
        let mut old = change.routes.iter().filter_map(|change| sides(change).0);
        old.try_for_each(|old| self.map.table.remove(&old.key(0)))
    }

    /// Completes a change that was withdrawn. `plan` includes it.
    pub(super) fn offer(&mut self, change: &Change, plan: &Plan) -> io::Result<()> {
        for (old, new) in change.routes.iter().map(sides) {
            let kept = new.as_ref().map_or(0, Slots::len);
            self.entries += kept as usize;
            if let Some(old) = old {
                (kept..old.len()).try_for_each(|slot| self.map.table.remove(&old.key(slot)))?;
                self.entries -= old.len() as usize;
            }
        }
        if self.entries > self.map.table.capacity() as usize {
            return self.rebuild(plan);
        }
        self.map.table.extend(additions(change))
    }

    pub(super) fn drift(&self, plan: &Plan, drift: &mut Drift) -> io::Result<()> {
        if !self.map.is_in_place()? {
            drift.note(format_args!("the eBPF map {SERVICES} was replaced"));
        }
        // Compiled once for each frontend: a Service may have tens of thousands of slots.
        let wanted: FxHashMap<_, _> =
            slots::slots(plan).map(|slots| (slots.key(0).frontend, slots)).collect();
        let mut missing: u32 = wanted.values().map(Slots::len).sum();
        self.map.table.for_each(|key, slot| {
            let wanted = wanted.get(&key.frontend).and_then(|slots| slots.get(key.slot));
            missing = missing.saturating_sub(wanted.is_some().into());
            if wanted != Some(*slot) {
                let frontend = slots::socket_address(key.frontend.address, key.frontend.port);
                drift.note(format_args!("{SERVICES} has a wrong slot {} for {frontend}", key.slot));
            }
        })?;
        if missing > 0 {
            drift.note(format_args!("{SERVICES} lacks {missing} entries"));
        }
        Ok(())
    }

    pub(super) fn report(&self) {
        self.map.report(self.entries);
    }
}

pub(super) fn additions(change: &Change) -> impl Iterator<Item = (SlotKey, Slot)> {
    change.routes.iter().filter_map(|change| sides(change).1).flat_map(Slots::entries)
}

fn sides(change: &RouteChange) -> (Option<Slots<'_>>, Option<Slots<'_>>) {
    let slots = |route| Slots::of(&change.frontend, route);
    (change.old.as_ref().map(slots), change.new.as_ref().map(slots))
}
