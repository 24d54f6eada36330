//! A rolling update: a steady stream of changes, all over the cluster.

use std::collections::HashMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use shunt_lab::Mode;

use super::Trial;
use crate::report::quantile;
use crate::scale::cluster::{Pending, Replacement};
use crate::scale::measure::{self, Measure};
use crate::scale::workload::Service;

const ROLLING_PERIOD: Duration = Duration::from_millis(10);
/// Following every change of a rolling update would take the CPU that the proxy needs.
const ROLLING_FOLLOW_EVERY: usize = 10;
/// Enough connections in a row to hit one endpoint of ten, so that probing adds no lag of its own.
const ROLLING_PROBES: usize = 30;

struct Rolled {
    rate: f64,
    worst_lag: f64,
    cpu: f64,
}

impl Trial<'_> {
    pub fn rolling_update(&mut self) -> Result<()> {
        let Rolled { rate, worst_lag, cpu } = self.roll(measure::ROLLING_LAG)?;
        self.record(measure::ROLLING_RATE, rate);
        self.record(measure::ROLLING_WORST, worst_lag);
        self.record(measure::ROLLING_CPU, cpu);
        Ok(())
    }

    /// With kube-proxy's default pause between syncs, to tell that setting's share from the proxy's.
    pub fn paced_rolling_update(&mut self) -> Result<()> {
        let section = if self.contender.mode == Mode::Ipvs { "ipvs" } else { "iptables" };
        self.restart_with(Some(&format!("--{section}-min-sync-period=1s")))?;
        self.roll(measure::PACED_LAG).map(drop)
    }

    /// Records the lag towards the end as `lag`.
    fn roll(&mut self, lag: Measure) -> Result<Rolled> {
        let total = self.conditions.budget.rolling_time.div_duration_f64(ROLLING_PERIOD) as usize;
        let (began, cpu_before) = (Instant::now(), self.cpu()?);
        let (mut written, mut writes, mut lags) =
            (0, HashMap::<Service, Pending>::new(), Vec::new());
        let (mut followed, mut last_written) = (Vec::<Replacement>::new(), began);
        while written < total || !followed.is_empty() {
            while written < total && began.elapsed() >= ROLLING_PERIOD * written as u32 {
                let service = self.changeable(written);
                // Two writes to one slice could overtake each other.
                writes.remove(&service).map(Pending::wait).transpose()?;
                let (change, write) = self.replace_endpoint(service)?;
                last_written = change.sent;
                // In a small cluster a Service changes again while its last change is on the way.
                match followed.iter_mut().find(|awaited| awaited.service == service) {
                    Some(awaited) => awaited.endpoint = change.endpoint,
                    None if written.is_multiple_of(ROLLING_FOLLOW_EVERY) => {
                        followed.push(change);
                    }
                    None => {}
                }
                writes.insert(service, write);
                written += 1;
            }
            // Changes arrive in order, so only the oldest needs probing.
            match followed.first() {
                Some(oldest) if self.arrives_within(ROLLING_PROBES, oldest)? => {
                    lags.push(followed.remove(0).sent.elapsed().as_secs_f64());
                }
                oldest => {
                    let waited = oldest.map_or(Duration::ZERO, |oldest| oldest.sent.elapsed());
                    self.keep_watch(lag, waited)?;
                    sleep(ROLLING_PERIOD / 5);
                }
            }
        }
        let cpu = self.cpu()?.since(cpu_before).total() / began.elapsed().as_secs_f64();
        writes.into_values().try_for_each(Pending::wait)?;
        let writing = last_written - began + ROLLING_PERIOD;
        self.record(lag, quantile(&lags[lags.len() * 3 / 4..], 0.5));
        self.settle()?;
        Ok(Rolled {
            rate: total as f64 / writing.as_secs_f64(),
            worst_lag: quantile(&lags, 1.0),
            cpu,
        })
    }
}
