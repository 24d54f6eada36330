//! Runs one case on every contender, in short rounds that take turns.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use itertools::izip;
use shunt_lab::patience;

use super::Size;
use super::case::{Case, Contender, Load};
use super::generator::{Driver, Round};
use super::tcp::{Bulk, Connections, Connects, Exchanges};
use super::testbed::Testbed;
use super::udp::Datagrams;

const WARM_UP_ROUND: Duration = Duration::from_millis(30);
/// The share that the fast path carries once it has settled.
const SETTLED: f64 = 0.9;

pub struct Samples {
    /// Rounds at the same position ran next to each other.
    pub rounds: BTreeMap<Contender, Vec<Round>>,
    /// The seconds of CPU that each contender's proxies used meanwhile, for each unit delivered.
    pub proxy_cpu: BTreeMap<Contender, f64>,
    /// In ebpf mode, the share of packets that took the shortcut. For a load that connects, the
    /// share of connections whose backend eBPF picked.
    pub fast_share: f64,
}

struct Runner<'a> {
    testbed: &'a Testbed,
    load: Load,
    driver: Driver,
    operations: u64,
}

pub(super) fn measure(testbeds: &[Testbed], case: &Case, size: &Size) -> Result<Samples> {
    let mut runners = Vec::new();
    for testbed in case.contenders.iter().filter_map(|&it| Testbed::of(it, testbeds)) {
        let runner =
            Runner::start(testbed, case, size).map_err(|error| testbed.lab.with_logs(error));
        runners.push(runner.with_context(|| testbed.contender.to_string())?);
    }
    let mut rounds = BTreeMap::<_, Vec<Round>>::new();
    let ebpf = runners.iter().position(|it| it.testbed.contender == Contender::Ebpf);
    let (ebpf, count) = (ebpf.context("ebpf mode has no lab")?, runners.len());
    if case.load == Load::Flows {
        // Leases have run out while the others' flows were opened.
        let mut fast = runners.iter_mut().filter(|it| it.testbed.contender.has_fast_path());
        fast.try_for_each(|runner| runner.settle(size.flows))?;
    }
    let before = runners[ebpf].carried()?;
    let cpu_so_far = |runners: &[Runner<'_>]| {
        runners.iter().map(|it| it.testbed.proxy_cpu()).collect::<Result<Vec<_>>>()
    };
    let cpu_before = cpu_so_far(&runners)?;
    for first in 0..size.rounds {
        for turn in (first..first + count).map(|turn| turn % count) {
            let runner = &mut runners[turn];
            let length = size.round() * case.round_factor(runner.testbed.contender);
            rounds.entry(runner.testbed.contender).or_default().push(runner.round(length)?);
        }
    }
    // A proxy does its work for a round later, so it is shared out over all of them.
    let used = izip!(&runners, cpu_before, cpu_so_far(&runners)?).map(|(runner, before, after)| {
        let contender = runner.testbed.contender;
        let delivered: u64 = rounds[&contender].iter().map(|round| round.delivered).sum();
        (contender, (after - before) / delivered as f64)
    });
    let proxy_cpu = used.collect();
    let fast_share = runners[ebpf].share_since(before)?;
    ensure!(fast_share > 0.5, "the fast path carried {fast_share:.2} of it");
    for Runner { testbed, driver, .. } in runners {
        driver.stop();
        testbed.check_tracking()?;
        testbed.forget_flows()?;
    }
    Ok(Samples { rounds, proxy_cpu, fast_share })
}

impl<'a> Runner<'a> {
    fn start(testbed: &'a Testbed, case: &Case, size: &Size) -> Result<Runner<'a>> {
        let (path, flows) = (testbed.path(case), size.flows);
        let driver = match case.load {
            Load::Udp => Driver::start(path, Datagrams::one_flow),
            Load::Flows | Load::Churn => {
                Driver::start(path, move |path| Datagrams::many_flows(path, flows))
            }
            Load::Exchange => Driver::start(path, Exchanges::new),
            Load::Bulk => Driver::start(path, Bulk::new),
            Load::Connection => Driver::start(path, Connections::new),
            Load::Connect | Load::Tracking => Driver::start(path, Connects::new),
        }?;
        let mut runner = Runner { testbed, load: case.load, driver, operations: 0 };
        runner.round(WARM_UP_ROUND)?;
        // Builds differ in how they count connections, so the baseline waits only for packets.
        let is_counted = matches!(testbed.contender, Contender::Ebpf | Contender::EbpfUntracked)
            || testbed.contender == Contender::Baseline && !case.load.connects();
        if is_counted {
            runner.settle(if case.load == Load::Flows { flows } else { 0 })?;
        }
        Ok(runner)
    }

    /// Sends until the fast path knows nearly all of `flows`, and carries the load.
    fn settle(&mut self, flows: usize) -> Result<()> {
        let start = Instant::now();
        loop {
            let before = self.carried()?;
            self.round(WARM_UP_ROUND + Duration::from_micros(2 * flows as u64))?;
            let (share, admitted) = (self.share_since(before)?, self.testbed.admitted_flows()?);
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
        ensure!(round.delivered > 0, "{} delivered nothing", self.testbed.contender);
        // The driver takes one step before it starts the clock.
        self.operations += round.delivered + 1;
        Ok(round)
    }

    fn carried(&self) -> Result<(u64, u64)> {
        self.testbed.carried(self.load, self.operations)
    }

    fn share_since(&self, (fast, all): (u64, u64)) -> Result<f64> {
        let now = self.carried()?;
        Ok((now.0 - fast) as f64 / (now.1 - all) as f64)
    }
}
