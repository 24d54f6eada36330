//! Tells the outside how syncs go: logs, metrics and health.

use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;

use crate::dataplane::Drift;
use crate::plan::{Outcome, Planner};
use crate::state::Cluster;

#[derive(Default)]
pub(super) struct Report {
    /// The trigger times of the slices that are not programmed yet.
    triggers: Vec<Timestamp>,
    health_changed: bool,
}

pub(super) struct Synced<'a> {
    pub cluster: &'a Cluster,
    pub planner: &'a Planner,
    pub is_full: bool,
    pub took: Duration,
}

impl Report {
    /// The sync thread took the news from the inbox.
    pub(super) fn taken(&mut self, triggers: Vec<Timestamp>) {
        self.triggers.extend(triggers);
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
    pub(super) fn synced(&mut self, synced: &Synced<'_>) {
        let (frontends, took) = (synced.planner.plan().routes.len(), synced.took);
        if synced.is_full {
            tracing::info!(frontends, ?took, "synced all rules");
        } else {
            tracing::debug!(frontends, ?took, "synced");
        }
        self.triggers = Vec::new();
    }

    pub(super) fn failed(&mut self, error: &anyhow::Error) {
        tracing::error!("a sync failed, and will be tried again: {error:#}");
    }

    pub(super) fn drifted(&mut self, drift: &Drift) {
        tracing::warn!(
            differences = drift.count,
            "repairing rules that someone else changed: {}",
            drift.examples.iter().map(|example| example.escape_debug()).format("; ")
        );
    }
}
