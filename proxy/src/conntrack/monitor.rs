//! Watches for the two ways in which conntrack drops new connections, and says so in the log and
//! the metrics.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use itertools::Itertools;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family as Labelled;
use prometheus_client::metrics::gauge::Gauge;

use super::{PortShortage, TableUsage, failed_inserts, port_shortages};
use crate::metrics::register;

const PERIOD: Duration = Duration::from_secs(1);
/// A search of the table is followed by a pause this many times as long.
const PAUSE_FACTOR: u32 = 100;
/// A burst may be over before a scrape or an operator comes.
const SHORTAGE_MEMORY: Duration = Duration::from_secs(300);

struct ConntrackMetrics {
    entries: Gauge,
    limit: Gauge,
    failed_inserts: Counter,
    exhausted: Labelled<[(&'static str, String); 2], Gauge>,
}

static METRICS: LazyLock<ConntrackMetrics> = LazyLock::new(|| ConntrackMetrics {
    entries: register("shunt_conntrack_entries", "Entries in conntrack's table", Gauge::default()),
    limit: register("shunt_conntrack_entries_limit", "The most that it holds", Gauge::default()),
    failed_inserts: register(
        "shunt_conntrack_failed_inserts",
        "First packets dropped because another connection had their addresses and ports",
        Counter::default(),
    ),
    exhausted: register(
        "shunt_masquerade_exhausted",
        "1 for a backend toward which masquerade ran out of ports in the last five minutes",
        Labelled::default(),
    ),
});

/// Each with the last time that inserts failed during it.
static RECENT_SHORTAGES: Mutex<Vec<(PortShortage, Instant)>> = Mutex::new(Vec::new());

fn recent() -> MutexGuard<'static, Vec<(PortShortage, Instant)>> {
    RECENT_SHORTAGES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Where this process saw masquerade run out of ports in the last five minutes.
pub(crate) fn recent_port_shortages() -> Vec<PortShortage> {
    recent().iter().map(|(shortage, _)| *shortage).collect()
}

/// The thread lasts as long as the process.
pub(crate) fn start_monitor() -> Result<()> {
    LazyLock::force(&METRICS);
    let work = || {
        let mut monitor =
            Monitor { is_nearly_full: false, failed: None, next_search: Instant::now() };
        loop {
            // Until the first rules load conntrack, there may be nothing to read.
            for error in [monitor.check_table(), monitor.check_ports()]
                .iter()
                .flat_map(|it| it.as_ref().err())
            {
                tracing::debug!("{error:#}");
            }
            std::thread::sleep(PERIOD);
        }
    };
    let thread = std::thread::Builder::new().name("ct-monitor".into());
    thread.spawn(work).map(drop).context("cannot start the thread that watches conntrack")
}

struct Monitor {
    is_nearly_full: bool,
    /// The failed inserts at the last search, or at the start.
    failed: Option<u64>,
    next_search: Instant,
}

impl Monitor {
    fn check_table(&mut self) -> Result<()> {
        let usage @ TableUsage { entries, limit } = TableUsage::read()?;
        METRICS.entries.set(entries as i64);
        METRICS.limit.set(limit as i64);
        if !self.is_nearly_full && usage.percent() >= TableUsage::NEARLY_FULL_PERCENT {
            self.is_nearly_full = true;
            tracing::warn!(entries, limit, "conntrack is nearly full; {}", TableUsage::REMEDY);
        } else if self.is_nearly_full && usage.percent() < TableUsage::FILLING_PERCENT {
            self.is_nearly_full = false;
            tracing::info!(entries, limit, "conntrack has room again");
        }
        Ok(())
    }

    fn check_ports(&mut self) -> Result<()> {
        forget_old_shortages();
        let failed = failed_inserts()?;
        METRICS.failed_inserts.inc_by(failed.saturating_sub(METRICS.failed_inserts.get()));
        let (before, began) = (*self.failed.get_or_insert(failed), Instant::now());
        if failed == before || began < self.next_search {
            return Ok(());
        }
        let found = port_shortages();
        self.next_search = began + began.elapsed() * PAUSE_FACTOR;
        self.failed = Some(failed);
        let new = found?.into_iter().filter(|shortage| remember(*shortage)).join(", ");
        if !new.is_empty() {
            tracing::warn!(
                failed_inserts = failed.saturating_sub(before),
                "masquerade has run out of ports toward {new}; {}",
                PortShortage::REMEDY
            );
        }
        Ok(())
    }
}

/// True if it is news.
fn remember(shortage: PortShortage) -> bool {
    METRICS.exhausted.get_or_create(&labels(&shortage)).set(1);
    let mut recent = recent();
    let is_known = recent.extract_if(.., |(known, _)| known.pool == shortage.pool).count() > 0;
    recent.push((shortage, Instant::now()));
    !is_known
}

fn forget_old_shortages() {
    let mut recent = recent();
    let old = recent.extract_if(.., |(_, seen)| seen.elapsed() > SHORTAGE_MEMORY).collect_vec();
    for gone in old.iter().map(|(shortage, _)| labels(shortage)) {
        if recent.iter().all(|(kept, _)| labels(kept) != gone) {
            METRICS.exhausted.remove(&gone);
        }
    }
}

fn labels(PortShortage { pool, .. }: &PortShortage) -> [(&'static str, String); 2] {
    [("backend", pool.backend.to_string()), ("protocol", pool.protocol.to_string())]
}
