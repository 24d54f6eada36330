//! Clears UDP flows that lead to an endpoint that is gone. UDP has no close, so a client that
//! keeps sending would otherwise keep its dead translation for ever. TCP and SCTP are left alone.
//!
//! It also tells when conntrack has no room for new connections.

mod flow;
mod masquerade;
mod monitor;
mod stale;
mod usage;

use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

pub(crate) use self::masquerade::{PortShortage, port_shortages};
pub(crate) use self::monitor::{recent_port_shortages, start_monitor};
use self::stale::{SweepScope, UdpEndpoints};
pub(crate) use self::usage::{TableUsage, failed_inserts};
use crate::metrics::SYNC;
use crate::net::Family;
use crate::plan::{Outcome, Plan};

const RETRY_DELAY: Duration = Duration::from_secs(2);

/// Works on a thread of its own, because a dump of a large table takes longer than a sync.
pub(crate) struct Cleaner {
    shared: Arc<Mutex<SweepState>>,
    wake: SyncSender<()>,
    /// Held back until the sync succeeds, or the old rules would recreate each stale flow.
    awaiting_rules: SweepScope,
}

#[derive(Default)]
struct SweepState {
    serving: UdpEndpoints,
    scope: SweepScope,
}

impl Cleaner {
    /// `mark` is the connection mark of the flows that shunt translates. `on_deleted` runs after
    /// each sweep that deleted a flow.
    pub(crate) fn start(mark: u32, on_deleted: impl Fn() + Send + 'static) -> Result<Cleaner> {
        let shared = Arc::new(Mutex::new(SweepState::default()));
        let (wake, woken) = mpsc::sync_channel(1);
        let theirs = Arc::clone(&shared);
        let work = move || {
            while woken.recv().is_ok() {
                while let Err(error) = sweep(&theirs, mark, &on_deleted) {
                    tracing::warn!("cannot clear stale UDP flows: {error:#}");
                    std::thread::sleep(RETRY_DELAY);
                }
            }
        };
        let thread = std::thread::Builder::new().name("conntrack".into());
        thread.spawn(work).context("cannot start the conntrack thread")?;
        Ok(Cleaner { shared, wake, awaiting_rules: SweepScope::default() })
    }

    /// Call before the rules change, so that a running sweep spares flows to new endpoints.
    pub(crate) fn planned(&mut self, outcome: &Outcome, plan: &Plan) {
        let serving = &mut lock(&self.shared).serving;
        if outcome.families_changed {
            serving.follow_node(plan);
        }
        for (frontend, endpoints) in &outcome.udp {
            if serving.set(*frontend, endpoints.clone()) {
                self.awaiting_rules.frontends.insert(*frontend);
            }
        }
    }

    /// Call after a sync succeeded. After a full sync every flow is checked, since the rules may
    /// have been wrong or missing before it.
    pub(crate) fn rules_in_place(&mut self, was_full: bool) {
        self.awaiting_rules.everything |= was_full;
        if !self.awaiting_rules.is_empty() {
            lock(&self.shared).scope.merge(std::mem::take(&mut self.awaiting_rules));
            // If the channel is full, a wake-up is already pending.
            let _ = self.wake.try_send(());
        }
    }
}

fn lock(shared: &Mutex<SweepState>) -> MutexGuard<'_, SweepState> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

fn sweep(shared: &Mutex<SweepState>, mark: u32, on_deleted: &impl Fn()) -> Result<()> {
    let scope = std::mem::take(&mut lock(shared).scope);
    let families = lock(shared).serving.families();
    let sweep_family = |family: Family| {
        let started = Instant::now();
        let is_stale = |flow: &flow::UdpFlow| lock(shared).serving.is_stale(flow, &scope, mark);
        let deleted = flow::delete_udp(family, scope.only_port(), is_stale)?;
        SYNC.conntrack_duration.of(family).observe(started.elapsed().as_secs_f64());
        SYNC.conntrack_deleted.of(family).inc_by(deleted as u64);
        if deleted > 0 {
            on_deleted();
            tracing::debug!(%family, deleted, took = ?started.elapsed(), "cleared stale UDP flows");
        }
        Ok(())
    };
    let swept =
        families.into_iter().filter(|family| scope.includes(*family)).try_for_each(sweep_family);
    if swept.is_err() {
        lock(shared).scope.merge(scope);
    }
    swept
}
