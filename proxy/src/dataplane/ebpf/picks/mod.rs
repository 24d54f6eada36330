//! The pick layer's side in the proxy: keeps `shunt_services` equal to the plan.
//!
//! The map follows nftables. While it lags, a pick can only be a slot that nftables lacks, and
//! nftables then picks by itself.

mod codes;
mod entries;
mod least_connections;

use anyhow::Result;
use rustc_hash::FxHashMap;
use shunt_maps::{Endpoint, Pick};

pub(super) use self::codes::{SlotCodes, slot_codes};
use self::entries::EntryChange;
pub(super) use self::entries::{changes, entries, is_picked_for, render};
use self::least_connections::LeastConnections;
use super::maps::{self, Resizable};
use super::metrics;
use super::object::{Object, QUEUES, SERVICES};
use crate::dataplane::Drift;
use crate::plan::{Change, Plan};

const SMALLEST: usize = 1024;

pub(super) struct ServiceMap {
    services: Resizable<Endpoint, Pick>,
    entries: usize,
    least_connections: LeastConnections,
}

impl ServiceMap {
    pub(super) fn adopt(object: &Object) -> Result<ServiceMap> {
        let services = Resizable::adopt(SERVICES, object.map(SERVICES)?)?;
        let least_connections = LeastConnections::new(object.map(QUEUES)?.try_into()?);
        Ok(ServiceMap { services, entries: 0, least_connections })
    }

    pub(super) fn rebuild(&mut self, plan: &Plan) -> Result<()> {
        self.entries = entries(plan).count();
        let capacity = (self.entries + self.entries / 4).max(SMALLEST).next_power_of_two();
        self.services.replace(capacity.try_into()?, entries(plan))?;
        self.report();
        self.least_connections.rebuild(plan)
    }

    /// `plan` includes `change`.
    pub(super) fn apply(&mut self, change: &Change, plan: &Plan) -> Result<()> {
        self.least_connections.apply(change)?;
        for EntryChange { key, old, new } in changes(change) {
            self.entries = self.entries + usize::from(new.is_some()) - usize::from(old.is_some());
            match new {
                None => maps::remove(&mut self.services.map, &key)?,
                Some(pick) if maps::insert(&mut self.services.map, &key, &pick)? => {}
                Some(_) => return self.rebuild(plan),
            }
        }
        Ok(())
    }

    pub(super) fn drift(&mut self, plan: &Plan, drift: &mut Drift) -> Result<()> {
        if !self.services.is_in_place()? {
            drift.note(format_args!("the eBPF map {SERVICES} was replaced"));
        }
        let mut missing: FxHashMap<_, _> = entries(plan).collect();
        maps::try_each(&mut self.services.map, |_, key, pick| {
            if missing.remove(key) != Some(*pick) {
                let frontend = maps::socket_address(key.address, key.port, true);
                drift.note(format_args!("{SERVICES} has a wrong entry for {frontend}"));
            }
            Ok(())
        })?;
        if !missing.is_empty() {
            drift.note(format_args!("{SERVICES} lacks {} entries", missing.len()));
        }
        Ok(())
    }

    pub(super) fn report(&self) {
        metrics::map_use(SERVICES, &self.services, self.entries);
    }
}
