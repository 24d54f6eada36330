//! Reports each sync in the logs, the metrics and the health probes.

use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;
use tokio::sync::{mpsc, watch};

use crate::dataplane::Drift;
use crate::metrics::SYNC;
use crate::net::Family;
use crate::plan::{Outcome, Planner};
use crate::serve::{Health, HealthChecks};
use crate::state::{Cluster, Notice};

pub(super) struct SyncReporter {
    pub health: Health,
    health_checks: watch::Sender<HealthChecks>,
    notices: mpsc::Sender<Notice>,
    /// Changes from before this are left out of the latency metric, which would count downtime.
    started: Timestamp,
    /// The trigger times of the slices that are not programmed yet.
    triggers: Vec<(Family, Timestamp)>,
    health_changed: bool,
}

pub(super) struct SyncSummary<'a> {
    pub cluster: &'a Cluster,
    pub planner: &'a Planner,
    pub is_full: bool,
    pub took: Duration,
}

impl SyncReporter {
    pub(super) fn new(
        health: Health,
        health_checks: watch::Sender<HealthChecks>,
        notices: mpsc::Sender<Notice>,
    ) -> SyncReporter {
        let started = Timestamp::now();
        SyncReporter {
            health,
            health_checks,
            notices,
            started,
            triggers: Vec::new(),
            health_changed: false,
        }
    }

    /// The sync thread took the updates from the inbox.
    pub(super) fn taken(&mut self, triggers: Vec<(Family, Timestamp)>) {
        self.health.sync_began();
        self.triggers.extend(triggers.into_iter().filter(|(_, time)| *time > self.started));
    }

    /// Each is in the log too, so a full queue may drop it.
    pub(super) fn notify(&self, notices: impl IntoIterator<Item = Notice>) {
        notices.into_iter().for_each(|notice| drop(self.notices.try_send(notice)));
    }

    pub(super) fn planned(&mut self, outcome: &Outcome) {
        self.health_changed |= outcome.health_changed;
        for change in &outcome.change.routes {
            match &change.new {
                Some(route) => tracing::debug!(
                    "{} of {} goes to [{}]",
                    change.frontend,
                    route.service,
                    route.action.backends().iter().format(", ")
                ),
                None => tracing::debug!("{} is gone", change.frontend),
            }
        }
    }

    /// The kernel now holds the plan.
    pub(super) fn synced(&mut self, synced: &SyncSummary<'_>) {
        let planner = synced.planner;
        self.measure(synced);
        self.health.synced(planner.plan().families.keys().copied());
        // A full sync may come from a new planner, which has no change to tell.
        if std::mem::take(&mut self.health_changed) || synced.is_full {
            self.health_checks.send_replace(HealthChecks {
                checks: planner.health_checks().cloned().collect(),
                addresses: planner.health_addresses().to_vec(),
            });
        }
        let (frontends, took) = (planner.plan().routes.len(), synced.took);
        if synced.is_full {
            tracing::info!(frontends, ?took, "synced all rules");
        } else {
            tracing::debug!(frontends, ?took, "synced");
        }
    }

    fn measure(&mut self, synced: &SyncSummary<'_>) {
        let (counts, now) = (synced.planner.counts(), Timestamp::now());
        for &family in synced.planner.plan().families.keys() {
            let counts = counts.of(family);
            SYNC.record_sync(family, synced.is_full, synced.took);
            SYNC.frontends.of(family).set(counts.frontends);
            SYNC.backends.of(family).set(counts.backends);
            SYNC.set_no_local_endpoints(family, counts.no_local_internal, counts.no_local_external);
        }
        let with_problems = synced.cluster.objects_with_problems() as i64;
        SYNC.skipped_objects.set(with_problems + counts.refused_services);
        for (family, triggered) in std::mem::take(&mut self.triggers) {
            // The control plane's clock may be ahead of ours.
            let seconds = now.duration_since(triggered).as_secs_f64().max(0.0);
            SYNC.network_programming.of(family).observe(seconds);
        }
    }

    pub(super) fn failed(&mut self, error: &anyhow::Error) {
        SYNC.failures.inc();
        self.health.note_failure();
        tracing::error!("a sync failed, and will be tried again: {error:#}");
    }

    pub(super) fn drifted(&mut self, drift: &Drift) {
        SYNC.repairs.inc();
        tracing::warn!(
            differences = drift.count,
            "repairing rules that someone else changed: {}",
            drift.examples.iter().map(|example| example.escape_debug()).format("; ")
        );
    }
}
