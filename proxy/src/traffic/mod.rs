//! What became of the connections to Services, in every mode. The metrics, the commands and the
//! schedulers all read it here. Like the metrics' registry, there is one for the process.
//!
//! Conntrack announces each new connection and each deleted one. In between, the tracker's thread
//! looks a connection up, which costs its packets nothing. `docs/tracking.md` has the timing.

mod connections;
mod counts;
mod directory;
mod flows;
mod follow;
mod ledger;
mod metrics;
mod names;
mod observation;
mod refused;
mod sampling;
mod socket;
mod sysctls;
#[cfg(test)]
mod tests;
mod tracker;

use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

pub(crate) use self::counts::{
    BackendTraffic, Counts, Failure, Figures, ServiceTraffic, Snapshot, Volume,
};
use self::directory::Directory;
pub(crate) use self::flows::{Flow, FlowState, FlowWatch, each_flow};
pub(crate) use self::follow::{Follower, Outcome, OutcomeKind};
use self::ledger::Ledger;
pub(crate) use self::names::name_backends;
pub(crate) use self::sysctls::prepare_node;
pub(crate) use self::tracker::Tracker;
use crate::plan::{Backend, Change, Frontend, Plan, ServicePortName};
use crate::state::ObjectKey;

/// Apart from the ledger, so that a sync never waits for a scrape. Lock the ledger first.
static DIRECTORY: LazyLock<Mutex<Directory>> = LazyLock::new(Mutex::default);
/// `None` while tracking is off.
static LEDGER: Mutex<Option<Ledger>> = Mutex::new(None);

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn is_on() -> bool {
    lock(&LEDGER).is_some()
}

/// Of `only` one Service with its backends, or else of all that are active, without theirs. `None`
/// while tracking is off.
pub(crate) fn snapshot(only: Option<&ObjectKey>) -> Option<Snapshot> {
    lock(&LEDGER).as_ref().map(|ledger| ledger.snapshot(only))
}

/// Call before the rules change. Without a `change`, all of `plan` is read.
pub(crate) fn planned(plan: &Plan, change: Option<&Change>) {
    match change {
        Some(change) => lock(&DIRECTORY).apply(change),
        None => *lock(&DIRECTORY) = Directory::of(plan),
    }
}

/// The Service port that has this frontend, or else a NodePort of its number.
pub(crate) fn service_at(frontend: Frontend) -> Option<Arc<ServicePortName>> {
    lock(&DIRECTORY).service_at(frontend).cloned()
}

/// Adds attempts that the rules turned away. Each counts as a connection too. `frontend` is as the
/// client dialled it.
pub(crate) fn add_failures(frontend: Frontend, failure: Failure, count: u64, is_estimate: bool) {
    let Some(service) = service_at(frontend) else { return };
    let Some(ledger) = &mut *lock(&LEDGER) else { return };
    if is_estimate {
        ledger.sampled = Some(Instant::now());
    }
    ledger.account(&service, None).update(|tally| {
        tally.total.connections += count;
        *tally.total.failed.of(failure) += count;
    });
}

/// Adds packets that conntrack did not see.
pub(crate) fn add_volume(frontend: Frontend, backend: Backend, sent: Volume, received: Volume) {
    let Some(service) = service_at(frontend) else { return };
    let Some(ledger) = &mut *lock(&LEDGER) else { return };
    ledger.account(&service, Some(backend)).update(|tally| {
        tally.total.sent += sent;
        tally.total.received += received;
    });
}
