//! The counts of each Service port and of its backends.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{BackendTraffic, Counts, Figures, ServiceTraffic, Snapshot, lock};
use crate::config::TrafficSettings;
use crate::plan::{Backend, ServicePortName};
use crate::state::ObjectKey;

/// The recent window is made of `STEPS - 1` whole steps, and the one under way.
const STEP: Duration = Duration::from_secs(5);
const STEPS: usize = 3;
/// A backend that is idle for five minutes is forgotten.
const IDLE_STEPS: u8 = 60;
/// Further backends count only toward their Service.
const MOST_BACKENDS: usize = 5000;

#[derive(Default)]
pub(super) struct Tally {
    pub open: u64,
    pub total: Counts,
    /// The totals at the starts of the last steps, oldest first.
    earlier: [Counts; STEPS],
    idle_steps: u8,
}

type SharedTally = Arc<Mutex<Tally>>;

/// Where a connection is counted. It may outlive its Service's place in the ledger.
#[derive(Clone)]
pub(super) struct Account {
    service: SharedTally,
    backend: Option<SharedTally>,
}

impl Account {
    pub(super) fn update(&self, change: impl Fn(&mut Tally)) {
        change(&mut lock(&self.service));
        self.backend.iter().for_each(|backend| change(&mut lock(backend)));
    }
}

#[derive(Default)]
struct Row {
    tally: SharedTally,
    /// It has series of its own. This never changes, so that no counter jumps.
    is_exported: bool,
}

#[derive(Default)]
struct ServiceRows {
    own: Row,
    backends: FxHashMap<Backend, Row>,
}

/// The figures that make one set of series.
pub(super) struct Series {
    /// `None` for the sum of all Service ports beyond the limit.
    pub service: Option<Arc<ServicePortName>>,
    pub backend: Option<Backend>,
    pub figures: Figures,
}

pub(super) struct Ledger {
    settings: TrafficSettings,
    services: FxHashMap<Arc<ServicePortName>, ServiceRows>,
    backends: usize,
    exported_services: usize,
    exported_backends: usize,
    /// The totals of deleted Services that were beyond the limit, so that their sum never falls.
    deleted_others: Option<Counts>,
    step_starts: VecDeque<Instant>,
    /// When a figure was last estimated from a sample.
    pub sampled: Option<Instant>,
    pub sampling_one_in: u32,
}

impl Ledger {
    pub(super) fn new(settings: TrafficSettings) -> Ledger {
        Ledger {
            settings,
            services: FxHashMap::default(),
            backends: 0,
            exported_services: 0,
            exported_backends: 0,
            deleted_others: None,
            step_starts: [Instant::now(); STEPS].into(),
            sampled: None,
            sampling_one_in: 1,
        }
    }

    pub(super) fn account(
        &mut self,
        service: &Arc<ServicePortName>,
        backend: Option<Backend>,
    ) -> Account {
        let TrafficSettings { series_limit, has_backend_series, .. } = self.settings;
        let new_row = |exported: &mut usize, is_wanted: bool| {
            let is_exported = is_wanted && *exported < series_limit;
            *exported += usize::from(is_exported);
            Row { is_exported, ..Row::default() }
        };
        let rows = self.services.entry(Arc::clone(service)).or_insert_with(|| ServiceRows {
            own: new_row(&mut self.exported_services, true),
            ..ServiceRows::default()
        });
        let backend =
            backend.filter(|it| self.backends < MOST_BACKENDS || rows.backends.contains_key(it));
        let backend = backend.map(|backend| {
            let row = rows.backends.entry(backend).or_insert_with(|| {
                self.backends += 1;
                new_row(&mut self.exported_backends, has_backend_series)
            });
            Arc::clone(&row.tally)
        });
        Account { service: Arc::clone(&rows.own.tally), backend }
    }

    /// Moves the recent window on, and forgets idle backends and deleted Services.
    pub(super) fn tend(&mut self, now: Instant, exists: impl Fn(&ServicePortName) -> bool) {
        for (_, gone) in self.services.extract_if(|name, _| !exists(name)) {
            if !gone.own.is_exported {
                let others = self.deleted_others.get_or_insert_default();
                *others = others.zip(lock(&gone.own.tally).total, u64::saturating_add);
            }
        }
        if now >= self.step_starts[STEPS - 1] + STEP {
            self.step_starts.pop_front();
            self.step_starts.push_back(now);
            for rows in self.services.values_mut() {
                lock(&rows.own.tally).step();
                rows.backends.retain(|_, row| {
                    let is_in_use = Arc::strong_count(&row.tally) > 1;
                    lock(&row.tally).step() < IDLE_STEPS || is_in_use
                });
            }
        }
        let backends = || self.services.values().flat_map(|rows| rows.backends.values());
        self.backends = backends().count();
        self.exported_backends = backends().filter(|row| row.is_exported).count();
        self.exported_services = self.services.values().filter(|it| it.own.is_exported).count();
    }

    /// Whether any figure of the recent window is an estimate.
    pub(super) fn is_sampling(&self) -> bool {
        self.sampled.is_some_and(|time| time >= self.step_starts[0])
    }

    pub(super) fn snapshot(&self, only: Option<&ObjectKey>) -> Snapshot {
        let only = only.map(|key| ServicePortName::new(&key.namespace, &key.name, &"".into()));
        let services = self.services.iter().filter(|(port, rows)| match &only {
            Some(only) => (&port.namespace, &port.name) == (&only.namespace, &only.name),
            None => rows.own.figures().is_active(),
        });
        let services = services.sorted_unstable_by_key(|(name, _)| *name);
        let services = services.map(|(name, rows)| ServiceTraffic {
            service: ServicePortName::clone(name),
            figures: rows.own.figures(),
            backends: (rows.backends.iter().filter(|_| only.is_some()))
                .map(|(backend, row)| BackendTraffic { backend: *backend, figures: row.figures() })
                .sorted_unstable_by_key(|it| it.backend)
                .collect(),
        });
        Snapshot {
            window_seconds: self.step_starts[0].elapsed().as_secs_f64(),
            is_sampling: self.is_sampling(),
            sampling_one_in: self.sampling_one_in,
            services: services.collect(),
        }
    }

    pub(super) fn series(&self) -> Vec<Series> {
        let mut all = Vec::new();
        let mut others = self.deleted_others.map(|total| Figures { total, ..Figures::default() });
        for (name, rows) in self.services.iter().sorted_unstable_by_key(|(name, _)| *name) {
            let backends = rows.backends.iter().map(|(backend, row)| (Some(*backend), row));
            let own = backends.chain([(None, &rows.own)]).filter(|(_, row)| row.is_exported);
            all.extend(own.map(|(backend, row)| Series {
                service: Some(Arc::clone(name)),
                backend,
                figures: row.figures(),
            }));
            if !rows.own.is_exported {
                let (sum, more) = (others.get_or_insert_default(), rows.own.figures());
                sum.open += more.open;
                sum.total = sum.total.zip(more.total, u64::saturating_add);
            }
        }
        all.extend(others.map(|figures| Series { service: None, backend: None, figures }));
        all
    }
}

impl Row {
    fn figures(&self) -> Figures {
        let Tally { open, total, earlier: [oldest, ..], .. } = *lock(&self.tally);
        Figures { open, total, recent: total.zip(oldest, u64::saturating_sub) }
    }
}

impl Tally {
    /// Returns for how many steps nothing has been counted.
    fn step(&mut self) -> u8 {
        let is_idle = self.earlier[STEPS - 1] == self.total;
        self.idle_steps = if is_idle { self.idle_steps.saturating_add(1) } else { 0 };
        self.earlier.rotate_left(1);
        self.earlier[STEPS - 1] = self.total;
        self.idle_steps
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(name: &str) -> Arc<ServicePortName> {
        Arc::new(ServicePortName::new(&"default".into(), &name.into(), &"".into()))
    }

    fn count(ledger: &mut Ledger, service: &str) -> Account {
        let backend = Backend { ip: [10, 0, 0, 1].into(), port: 80 };
        let account = ledger.account(&name(service), Some(backend));
        account.update(|tally| tally.total.connections += 1);
        account
    }

    #[test]
    fn the_window_moves_on_and_a_backend_goes_once_it_is_idle_and_unused() {
        let (mut ledger, mut now) = (Ledger::new(TrafficSettings::default()), Instant::now());
        count(&mut ledger, "idle");
        let _open = count(&mut ledger, "used");
        let mut after = |steps| {
            for _ in 0..steps {
                now += STEP;
                ledger.tend(now, |_| true);
            }
            let key = |name: &str| ObjectKey { namespace: "default".into(), name: name.into() };
            let services = ["idle", "used"].into_iter();
            let services = services.flat_map(|name| ledger.snapshot(Some(&key(name))).services);
            services.map(|it| (it.figures.recent.connections, it.backends.len())).collect_vec()
        };
        assert_eq!(after(2), [(1, 1), (1, 1)]);
        assert_eq!(after(1), [(0, 1), (0, 1)]);
        assert_eq!(after(IDLE_STEPS), [(0, 0), (0, 1)]);
    }

    #[test]
    fn the_sum_beyond_the_limit_never_falls_and_a_freed_place_is_given_again() {
        let mut ledger = Ledger::new(TrafficSettings { series_limit: 1, ..Default::default() });
        for service in ["a", "b", "c"] {
            count(&mut ledger, service);
        }
        ledger.tend(Instant::now(), |it| it.name == "c");
        count(&mut ledger, "d");
        let series = ledger.series().into_iter();
        let series = series.map(|it| (it.service, it.figures.total.connections)).collect_vec();
        assert_eq!(series, [(Some(name("d")), 1), (None, 2)]);
    }
}
