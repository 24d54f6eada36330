//! The planner and the dataplane of one set of settings, and how far the kernel is with them.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use super::report::SyncReporter;
use crate::config::{Mode, Settings};
use crate::conntrack::Cleaner;
use crate::dataplane::{self, Dataplane, Drift, ipvs, leftovers};
use crate::ejection::Ejector;
use crate::plan::{Change, NodeNetwork, Outcome, Planner};
use crate::state::{Cluster, ObjectKey};
use crate::traffic;

pub(super) struct Programmer {
    pub settings: Settings,
    pub planner: Planner,
    pub dataplane: Box<dyn Dataplane>,
    pub ejector: Ejector,
    /// The last sync succeeded, so the next one needs to write only what changed.
    pub is_in_sync: bool,
    has_taken_over: bool,
    /// Whether an earlier ipvs mode's servers are left. `None` until the first write has looked.
    is_draining: Option<bool>,
    cleaner: Cleaner,
}

impl Programmer {
    /// Writes nothing yet.
    pub(super) fn open(settings: &Settings) -> Result<Programmer> {
        let dataplane = dataplane::open(settings.mode, &settings.dataplane)?;
        let cleaner =
            Cleaner::start(settings.dataplane.connection_mark, dataplane.on_flows_deleted())?;
        let capabilities = dataplane.capabilities(dataplane::capabilities(settings.mode));
        Ok(Programmer {
            settings: settings.clone(),
            planner: Planner::new(settings.policy.clone(), capabilities),
            dataplane,
            ejector: Ejector::start()?,
            is_in_sync: false,
            has_taken_over: false,
            is_draining: None,
            cleaner,
        })
    }

    /// Whether `settings` ask for the very rules and sysctls that this writes.
    pub(super) fn serves(&self, settings: &Settings) -> bool {
        let Settings { mode, policy, dataplane, conntrack, .. } = &self.settings;
        (mode, policy, dataplane, conntrack)
            == (&settings.mode, &settings.policy, &settings.dataplane, &settings.conntrack)
    }

    /// Leaves the kernel to another programmer. The next sync takes it back.
    pub(super) fn suspend(&mut self) {
        self.dataplane.suspend();
        (self.is_in_sync, self.has_taken_over, self.is_draining) = (false, false, None);
    }

    pub(super) fn plan(
        &mut self,
        cluster: &Cluster,
        host: &NodeNetwork,
        touched: BTreeSet<ObjectKey>,
    ) -> Outcome {
        let outcome = self.planner.update(cluster, host, touched);
        self.cleaner.planned(&outcome, self.planner.plan());
        self.ejector.planned(&outcome.change, &mut self.planner);
        self.is_in_sync &= !outcome.families_changed;
        outcome
    }

    pub(super) fn write(&mut self, change: Change) -> Result<()> {
        let plan = self.planner.plan();
        if self.is_in_sync {
            traffic::planned(plan, Some(&change));
            if !change.is_empty() {
                self.dataplane.apply(&change, plan)?;
            }
        } else {
            // A first change is as large as the plan, and would add to the peak of memory.
            drop(change);
            traffic::planned(plan, None);
            let Settings { mode, dataplane: settings, .. } = &self.settings;
            self.is_draining.get_or_insert_with(|| {
                *mode != Mode::Ipvs && goes_on(ipvs::prepare_drain(settings))
            });
            self.dataplane.reconcile(plan)?;
        }
        self.cleaner.rules_in_place(!self.is_in_sync);
        self.is_in_sync = true;
        Ok(())
    }

    /// Removes other proxies' and modes' rules, unless that is done. A failure does not fail the
    /// sync: shunt's own rules already work.
    pub(super) fn take_over(&mut self) {
        if self.has_taken_over {
            return;
        }
        let Settings { mode, dataplane: settings, .. } = &self.settings;
        match leftovers::take_over(*mode, &*self.dataplane, self.planner.plan(), settings) {
            Ok(()) => self.has_taken_over = true,
            Err(error) => tracing::warn!("cannot remove an earlier proxy's rules yet: {error:#}"),
        }
        // The old proxy's rules may have translated UDP flows until now, so check them all.
        self.cleaner.rules_in_place(self.has_taken_over);
    }

    /// The work of each sync period: upkeep, and the repair of what someone else changed.
    pub(super) fn check(&mut self, report: &mut SyncReporter) -> Result<()> {
        let plan = self.planner.plan();
        if self.is_draining == Some(true) && self.has_taken_over {
            self.is_draining = Some(goes_on(ipvs::drain(&self.settings.dataplane)));
        }
        self.dataplane.maintain(plan)?;
        let drift = self.dataplane.start_check(plan);
        self.repair(drift, report)
    }

    /// Repairs what a check has found in the background.
    pub(super) fn finish_check(&mut self, report: &mut SyncReporter) -> Result<()> {
        let drift = self.dataplane.finish_check(self.planner.plan());
        self.repair(drift, report)
    }

    fn repair(&mut self, drift: Result<Drift>, report: &mut SyncReporter) -> Result<()> {
        let drift = drift.context("cannot check the kernel's rules")?;
        if !drift.is_empty() {
            report.drifted(&drift);
            self.is_in_sync = false;
            self.write(Change::default())?;
        }
        Ok(())
    }
}

/// A failed step of the drain fails no sync, since new connections do not depend on it.
fn goes_on(drain: Result<bool>) -> bool {
    drain.inspect_err(|error| tracing::warn!("cannot drain IPVS yet: {error:#}")).unwrap_or(true)
}
