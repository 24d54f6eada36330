//! Runs one work on every contender, in short rounds that take turns.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use shunt_lab::patience;

use super::Size;
use super::generator::{Driver, Round};
use super::site::Site;
use super::tcp::{Bulk, Connections, Connects, Exchanges};
use super::udp::Datagrams;
use super::work::{Contender, Entry, Load, Work};

const WARM_UP_ROUND: Duration = Duration::from_millis(30);
/// The share that the fast path carries once it has settled.
const SETTLED: f64 = 0.9;

pub struct Samples {
    /// Rounds at the same position ran next to each other.
    pub rounds: BTreeMap<Contender, Vec<Round>>,
    /// In ebpf mode: of the packets, or for the loads that connect, of the connections.
    pub fast_share: f64,
}

struct Runner<'a> {
    site: &'a Site,
    load: Load,
    driver: Driver,
    operations: u64,
}

pub(super) fn measure(sites: &[Site], work: &Work, size: &Size) -> Result<Samples> {
    let mut runners = Vec::new();
    for site in work.contenders().iter().filter_map(|&it| Site::of(it, sites)) {
        let runner = Runner::start(site, work, size).map_err(|error| site.lab.with_logs(error));
        runners.push(runner.with_context(|| site.contender.to_string())?);
    }
    let mut rounds = BTreeMap::<_, Vec<_>>::new();
    let ebpf = runners.iter().position(|it| it.site.contender == Contender::Ebpf);
    let (ebpf, count) = (ebpf.context("ebpf mode has no lab")?, runners.len());
    if work.load == Load::Flows {
        // Leases have run out while the others' flows were opened.
        runners[ebpf].settle(size.flows)?;
    }
    let before = runners[ebpf].carried()?;
    for first in 0..size.rounds {
        for turn in (first..first + count).map(|turn| turn % count) {
            let runner = &mut runners[turn];
            let length = size.round() * work.stretch(runner.site.contender);
            rounds.entry(runner.site.contender).or_default().push(runner.round(length)?);
        }
    }
    let fast_share = runners[ebpf].share_since(before)?;
    ensure!(
        fast_share > 0.5 || !has_fast_path(work),
        "the fast path carried {fast_share:.2} of it"
    );
    for Runner { site, driver, .. } in runners {
        driver.stop();
        site.check_tracking()?;
        site.forget_flows()?;
    }
    Ok(Samples { rounds, fast_share })
}

/// Short connections from outside are left to the slow path.
fn has_fast_path(work: &Work) -> bool {
    (work.load, work.entry) != (Load::Connection, Entry::NodePort)
}

impl<'a> Runner<'a> {
    fn start(site: &'a Site, work: &Work, size: &Size) -> Result<Runner<'a>> {
        let (ends, flows) = (site.ends(work), size.flows);
        let driver = match work.load {
            Load::Udp => Driver::start(ends, Datagrams::one_flow),
            Load::Flows => Driver::start(ends, move |ends| Datagrams::many_flows(ends, flows)),
            Load::Exchange => Driver::start(ends, Exchanges::new),
            Load::Bulk => Driver::start(ends, Bulk::new),
            Load::Connection => Driver::start(ends, Connections::new),
            Load::Connect => Driver::start(ends, Connects::new),
        }?;
        let mut runner = Runner { site, load: work.load, driver, operations: 0 };
        runner.round(WARM_UP_ROUND)?;
        if site.contender == Contender::Ebpf && has_fast_path(work) {
            runner.settle(if work.load == Load::Flows { flows } else { 0 })?;
        }
        Ok(runner)
    }

    /// Sends until the fast path knows nearly all of `flows`, and carries the load.
    fn settle(&mut self, flows: usize) -> Result<()> {
        let start = Instant::now();
        loop {
            let before = self.carried()?;
            self.round(WARM_UP_ROUND + Duration::from_micros(2 * flows as u64))?;
            let (share, admitted) = (self.share_since(before)?, self.site.admitted_flows()?);
            if share >= SETTLED && admitted >= flows - flows / 100 {
                return Ok(());
            }
            ensure!(
                start.elapsed() < 6 * patience(),
                "the fast path knows {admitted} flows, and carries {share:.2} of the load"
            );
        }
    }

    fn round(&mut self, length: Duration) -> Result<Round> {
        let round = self.driver.round(length)?;
        ensure!(round.delivered > 0, "{} delivered nothing", self.site.contender);
        // The driver takes one step before it starts the clock.
        self.operations += round.delivered + 1;
        Ok(round)
    }

    fn carried(&self) -> Result<(u64, u64)> {
        self.site.carried(self.load, self.operations)
    }

    fn share_since(&self, (fast, all): (u64, u64)) -> Result<f64> {
        let now = self.carried()?;
        Ok((now.0 - fast) as f64 / (now.1 - all) as f64)
    }
}
