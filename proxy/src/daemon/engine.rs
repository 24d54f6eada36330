//! One sync: from the queued updates, through state and plan, to the kernel.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::inbox::QueuedUpdates;
use super::pacer::SyncReason;
use super::programmer::Programmer;
use super::report::{SyncReporter, SyncSummary};
use super::take_over_log::TakeOverLog;
use crate::config::Settings;
use crate::ejection::Ruling;
use crate::inspect::{self, LiveDataplane, Query, Reply, Status};
use crate::kernel::tuning::tune_conntrack;
use crate::plan::NodeNetwork;
use crate::plan::explain::Explainer;
use crate::state::{Cluster, Notice, ObjectKey};
use crate::traffic;

#[derive(Debug, thiserror::Error)]
#[error("the first sync with the new ones failed")]
pub(super) struct FirstSyncFailed;

pub(super) struct SyncEngine {
    cluster: Cluster,
    host: Option<NodeNetwork>,
    unplanned: BTreeSet<ObjectKey>,
    programmer: Programmer,
    report: SyncReporter,
    take_over_log: Option<TakeOverLog>,
}

impl SyncEngine {
    pub(super) fn new(programmer: Programmer, report: SyncReporter) -> SyncEngine {
        let (cluster, unplanned) = Default::default();
        let take_over_log = TakeOverLog::begin(&programmer.settings);
        SyncEngine { cluster, host: None, unplanned, programmer, report, take_over_log }
    }

    /// Writes nothing and returns `None` until the first lists are complete. The rules of an
    /// earlier run carry traffic meanwhile.
    pub(super) fn sync(&mut self, queued: QueuedUpdates, reason: SyncReason) -> Option<Result<()>> {
        let started = Instant::now();
        let touched = self.cluster.update(queued.updates);
        touched.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        self.report.notify(touched.notices);
        self.report.taken(touched.triggers);
        self.unplanned.extend(touched.services);
        self.host = queued.host.or(self.host.take());
        Some(self.program(started, reason)?.inspect_err(|error| self.report.failed(error)))
    }

    /// Programs the objects at hand with `settings`, so it needs no API server. If that fails,
    /// the old settings stay, and their rules are written again.
    pub(super) fn reconfigure(&mut self, settings: &Settings) -> Result<()> {
        if self.programmer.serves(settings) {
            self.programmer.settings = settings.clone();
        } else {
            let next = Programmer::open(settings)?;
            self.report.health.pause();
            let switched = self.switch_to(next);
            self.report.health.resume();
            switched?;
        }
        let services = self.cluster.services().map(|(key, _)| key);
        traffic::name_backends(settings.traffic, &self.cluster, services);
        self.report.health.set_sync_period(settings.pacing.sync_period);
        Ok(())
    }

    /// A firewall that removed the accepts may have flushed other tables too, as firewalld does, so
    /// all rules are then checked. False if that leaves the kernel out of sync.
    pub(super) fn follow_firewall(&mut self) -> bool {
        let SyncEngine { programmer, report, .. } = self;
        let Programmer { dataplane, planner, is_in_sync: true, .. } = programmer else {
            return true;
        };
        match dataplane.follow_firewall(planner.plan()) {
            Ok(drift) if drift.is_empty() => {}
            Ok(drift) => {
                report.drifted(&drift);
                let checked = programmer.check(report).inspect_err(|error| report.failed(error));
                programmer.is_in_sync &= checked.is_ok();
            }
            // The periodic check meets it too, and reports it.
            Err(error) => tracing::debug!("cannot follow the firewall: {error:#}"),
        }
        programmer.is_in_sync
    }

    /// False if that leaves the kernel out of sync.
    pub(super) fn finish_check(&mut self) -> bool {
        let SyncEngine { programmer, report, .. } = self;
        if !programmer.is_in_sync {
            return true;
        }
        let checked = programmer.finish_check(report).inspect_err(|error| report.failed(error));
        programmer.is_in_sync &= checked.is_ok();
        programmer.is_in_sync
    }

    /// Waits until backends are to be ejected or brought back. Cancel-safe.
    pub(super) async fn rulings(&mut self) -> Vec<Ruling> {
        self.programmer.ejector.rulings().await
    }

    /// Programs `rulings` at once, and leaves the inbox to the next sync. While syncs fail they
    /// wait for the retry. False if the kernel is out of sync.
    pub(super) fn eject(&mut self, rulings: &[Ruling]) -> bool {
        let Programmer { ejector, planner, .. } = &mut self.programmer;
        self.unplanned.extend(ejector.enact(rulings, planner));
        if self.programmer.is_in_sync
            && let Some(Err(error)) = self.program(Instant::now(), SyncReason::Update)
        {
            self.report.failed(&error);
        }
        let Programmer { ejector, planner, is_in_sync, .. } = &mut self.programmer;
        self.report.notify(ejector.report(rulings, &self.cluster, planner));
        *is_in_sync
    }

    pub(super) fn answer(&mut self, query: &Query) -> Result<Reply> {
        let Programmer { settings, planner, dataplane, is_in_sync, .. } = &mut self.programmer;
        let Some(host) = self.host.as_ref().filter(|_| self.cluster.is_complete()) else {
            ensure!(
                matches!(query, Query::Status),
                "it still waits for its first lists; see its log"
            );
            return Ok(Reply::Status(Status {
                mode: settings.mode,
                drift: None,
                access: None,
                choices: None,
                port_shortages: Vec::new(),
            }));
        };
        let explainer = Explainer { cluster: &self.cluster, planner, host };
        let kernel = match is_in_sync {
            true => LiveDataplane::InSync(&mut **dataplane),
            false => LiveDataplane::OutOfSync,
        };
        inspect::answer(query, &explainer, settings, Some(kernel))
    }

    fn switch_to(&mut self, next: Programmer) -> Result<()> {
        let conntrack = self.programmer.settings.conntrack.clone();
        let switched = tune_conntrack(&next.settings.conntrack).and_then(|()| self.try_out(next));
        if switched.is_err()
            && let Err(error) = tune_conntrack(&conntrack)
        {
            tracing::warn!("{error:#}");
        }
        switched
    }

    fn try_out(&mut self, next: Programmer) -> Result<()> {
        self.programmer.suspend();
        let previous = std::mem::replace(&mut self.programmer, next);
        self.unplanned.extend(self.cluster.services().map(|(key, _)| key.clone()));
        let tried = self.program(Instant::now(), SyncReason::Update).unwrap_or(Ok(()));
        if tried.is_err() {
            self.programmer.suspend();
            self.programmer = previous;
            if let Some(Err(error)) = self.program(Instant::now(), SyncReason::Update) {
                self.report.failed(&error);
            }
        }
        tried.context(FirstSyncFailed)
    }

    fn program(&mut self, started: Instant, reason: SyncReason) -> Option<Result<()>> {
        let SyncEngine { cluster, programmer, report, take_over_log, .. } = self;
        let host = self.host.as_ref().filter(|_| cluster.is_complete())?;
        traffic::name_backends(programmer.settings.traffic, cluster, &self.unplanned);
        let mut outcome = programmer.plan(cluster, host, std::mem::take(&mut self.unplanned));
        outcome.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        report.planned(&outcome);
        report.notify(outcome.notices.drain(..).map(|notice| Notice {
            note: format!("shunt in {} mode: {}", programmer.settings.mode, notice.note),
            ..notice
        }));
        let change = std::mem::take(&mut outcome.change);
        drop(outcome);

        let (is_full, is_periodic) = (!programmer.is_in_sync, reason == SyncReason::Periodic);
        let result = programmer.write(change).and_then(|()| {
            let planner = &programmer.planner;
            report.synced(&SyncSummary { cluster, planner, is_full, took: started.elapsed() });
            if is_full || is_periodic {
                programmer.take_over();
            }
            if let Some(log) = take_over_log.take() {
                log.write(&Explainer { cluster, planner: &programmer.planner, host });
            }
            if is_periodic { programmer.check(report) } else { Ok(()) }
        });
        programmer.is_in_sync &= result.is_ok();
        Some(result)
    }
}
