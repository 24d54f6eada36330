//! One contender on one node, from its start to its end. Every time is taken from packets.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use shunt_lab::{Family, Launch, guest};

use super::cluster::{Cluster, Pending};
use super::measure::{self, Contender, Measure, Program, Step};
use super::node::TestNode;
use super::workload::Service;
use crate::report::{Figure, quantile};
use crate::usage::{self, Cpu};

/// A proxy may program its Services in any order, so this many, evenly spread, stand for all.
const SAMPLED_SERVICES: usize = 33;
const FEWEST_CHANGES: usize = 3;
const ROLLING_PERIOD: Duration = Duration::from_millis(10);
/// Following every change of a rolling update would take the CPU that the proxy needs.
const ROLLING_FOLLOW_EVERY: usize = 10;
/// Enough connections in a row to hit one endpoint of ten, so that probing adds no lag of its own.
const ROLLING_PROBES: usize = 30;

/// How long each work may take.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Budget {
    /// A contender that takes longer over anything is stopped, and reported as such.
    pub limit: Duration,
    pub changes: usize,
    /// Fewer changes are made once they have taken this long.
    pub changes_time: Duration,
    pub connects: usize,
    pub rolling_time: Duration,
    pub idle_time: Duration,
}

/// The contender ran into the time limit, which is a result and not a failure.
#[derive(Debug)]
pub struct OutOfTime;

impl std::fmt::Display for OutOfTime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("stopped at the time limit")
    }
}

pub struct Trial<'a> {
    pub figures: Vec<Figure>,
    node: TestNode<'a>,
    conditions: &'a Conditions<'a>,
    contender: Contender,
    children_memory: u64,
    children_seen: Instant,
}

/// What the trials of one step share.
pub struct Conditions<'a> {
    pub cluster: &'a Cluster,
    pub step: Step,
    pub budget: Budget,
    /// For a lab that has no API server of its own.
    pub kubeconfig: Option<PathBuf>,
    /// The binary of [`Program::Baseline`].
    pub baseline: Option<PathBuf>,
}

/// A replaced endpoint on its way to the node.
struct Awaited {
    service: Service,
    endpoint: IpAddr,
    since: Instant,
}

impl<'a> Trial<'a> {
    pub fn new(
        node: TestNode<'a>,
        conditions: &'a Conditions<'a>,
        contender: Contender,
    ) -> Trial<'a> {
        let (figures, children_seen) = (Vec::new(), Instant::now());
        Trial { figures, node, conditions, contender, children_memory: 0, children_seen }
    }

    pub fn start(&mut self) -> Result<()> {
        // Loading the program from disk is no part of the comparison.
        self.node.proxy.bare_command(&self.how_to_launch()?)?.arg("--version").output()?;
        let mut waiting = self.sampled();
        let kernel_before = usage::kernel_memory()?;
        let started = self.launch()?;
        let took = self.until(measure::START, started, |trial| {
            while let Some(service) = waiting.last() {
                if trial.node.pod.connect(service.frontend(), &trial.node.backend)?.is_none() {
                    return Ok(false);
                }
                waiting.pop();
            }
            Ok(true)
        })?;
        self.record(measure::START, took);

        let cpu = self.settle()?;
        self.record(measure::START_CPU, cpu.total());
        self.record(measure::START_CHILD_CPU, cpu.children);
        let kernel = usage::kernel_memory()?.saturating_sub(kernel_before);
        self.record(measure::KERNEL_MEMORY, kernel as f64);
        Ok(())
    }

    pub fn memory(&mut self) -> Result<()> {
        self.record(measure::MEMORY, usage::peak_memory(self.pid()?)? as f64);
        self.record(measure::CHILD_MEMORY, self.children_memory as f64);
        Ok(())
    }

    pub fn changes(&mut self) -> Result<()> {
        let Budget { changes, changes_time, .. } = self.conditions.budget;
        let (began, cpu_before, mut times) = (Instant::now(), self.cpu()?, Vec::new());
        while times.len() < FEWEST_CHANGES
            || times.len() < changes && began.elapsed() < changes_time
        {
            let (service, since) = (self.changeable(times.len()), Instant::now());
            let (endpoint, write) = self.conditions.cluster.replace_endpoint(&service);
            write.wait()?;
            let awaited = Awaited { service, endpoint, since };
            let probes = service.probes_in_a_row();
            times.push(
                self.until(measure::CHANGE, since, |it| it.arrives_within(probes, &awaited))?,
            );
            // What is left of this sync must not count towards the next change.
            self.settle_for(Duration::from_millis(5))?;
        }
        let (cpu, count) = (self.cpu()?.since(cpu_before), times.len() as f64);
        self.record(measure::CHANGE, quantile(&times, 0.5));
        self.record(measure::CHANGE_P99, quantile(&times, 0.99));
        self.record(measure::CHANGE_CPU, cpu.total() / count);
        Ok(())
    }

    /// Takes turns between the Services and a direct connect on `plain`, a node with no proxy.
    pub fn connects(&mut self, plain: &mut TestNode<'_>) -> Result<()> {
        let services = self.sampled();
        let (mut times, mut direct) = (vec![Vec::new(); services.len()], Vec::new());
        let time = |node: &mut TestNode<'_>, target| {
            let arrival = node.pod.connect(target, &node.backend)?;
            anyhow::Ok(arrival.map(|arrival| arrival.took.as_secs_f64()))
        };
        for turn in 0..self.conditions.budget.connects {
            for (service, times) in services.iter().zip(&mut times) {
                times.extend(time(&mut self.node, service.frontend())?);
                direct.extend(time(plain, service.pod(turn))?);
            }
        }
        ensure!(times.iter().chain([&direct]).all(|times| !times.is_empty()), "connects failed");
        let medians = times.iter().map(|times| quantile(times, 0.5)).collect_vec();
        self.record(measure::CONNECT_FIRST, medians[0]);
        self.record(measure::CONNECT_MIDDLE, medians[medians.len() / 2]);
        self.record(measure::CONNECT_LAST, medians[medians.len() - 1]);
        self.record(measure::CONNECT_SLOWEST, quantile(&medians, 1.0));
        self.record(measure::CONNECT_DIRECT, quantile(&direct, 0.5));
        Ok(())
    }

    pub fn rolling_update(&mut self) -> Result<()> {
        let total = self.conditions.budget.rolling_time.div_duration_f64(ROLLING_PERIOD) as usize;
        let (began, cpu_before) = (Instant::now(), self.cpu()?);
        let (mut written, mut writes, mut lags) =
            (0, HashMap::<Service, Pending>::new(), Vec::new());
        let (mut followed, mut last_written) = (Vec::<Awaited>::new(), began);
        while written < total || !followed.is_empty() {
            while written < total && began.elapsed() >= ROLLING_PERIOD * written as u32 {
                let service = self.changeable(written);
                // Two writes to one slice could overtake each other.
                writes.remove(&service).map(Pending::wait).transpose()?;
                let (endpoint, write) = self.conditions.cluster.replace_endpoint(&service);
                last_written = Instant::now();
                // In a small cluster a Service changes again while its last change is on the way.
                match followed.iter_mut().find(|awaited| awaited.service == service) {
                    Some(awaited) => awaited.endpoint = endpoint,
                    None if written.is_multiple_of(ROLLING_FOLLOW_EVERY) => {
                        followed.push(Awaited { service, endpoint, since: last_written });
                    }
                    None => {}
                }
                writes.insert(service, write);
                written += 1;
            }
            // Changes arrive in order, so only the oldest needs probing.
            match followed.first() {
                Some(oldest) if self.arrives_within(ROLLING_PROBES, oldest)? => {
                    lags.push(followed.remove(0).since.elapsed().as_secs_f64());
                }
                oldest => {
                    let waited = oldest.map_or(Duration::ZERO, |oldest| oldest.since.elapsed());
                    self.keep_watch(measure::ROLLING_LAG, waited)?;
                    sleep(ROLLING_PERIOD / 5);
                }
            }
        }
        let cpu = self.cpu()?.since(cpu_before).total() / began.elapsed().as_secs_f64();
        writes.into_values().try_for_each(Pending::wait)?;
        let writing = last_written - began + ROLLING_PERIOD;
        self.record(measure::ROLLING_RATE, total as f64 / writing.as_secs_f64());
        self.record(measure::ROLLING_LAG, quantile(&lags[lags.len() * 3 / 4..], 0.5));
        self.record(measure::ROLLING_WORST, quantile(&lags, 1.0));
        self.record(measure::ROLLING_CPU, cpu);
        self.settle().map(drop)
    }

    /// The old rules carry traffic throughout, so this times a change made while the proxy is down.
    pub fn restart(&mut self) -> Result<()> {
        self.node.proxy.stop()?;
        let service = self.changeable(1);
        let (endpoint, write) = self.conditions.cluster.replace_endpoint(&service);
        write.wait()?;
        let awaited = Awaited { service, endpoint, since: self.launch()? };
        let took =
            self.until(measure::RESTART, awaited.since, |trial| trial.has_arrived(&awaited))?;
        self.record(measure::RESTART, took);
        Ok(())
    }

    /// Makes shunt check its rules now, which `shunt explain` does.
    pub fn ask_for_a_check(&self) -> Result<()> {
        let Some(service) = self.sampled().pop().filter(|_| !self.contender.is_peer()) else {
            return Ok(());
        };
        let mut command = self.node.proxy.bare_command(&self.how_to_launch()?)?;
        command.args(["explain", &service.frontend().to_string()]);
        let output = self.node.proxy.node().output(command)?;
        ensure!(output.status.success(), "{output:?}");
        Ok(())
    }

    pub fn cpu(&self) -> Result<Cpu> {
        Cpu::of(self.pid()?)
    }

    pub fn record(&mut self, measure: Measure, value: f64) {
        self.figures.push(measure.figure(self.conditions.step, self.contender, value));
    }

    fn how_to_launch(&self) -> Result<Launch> {
        let program = match self.contender.program {
            Program::Shunt => shunt_lab::Program::Shunt,
            Program::KubeProxy => shunt_lab::Program::KubeProxy,
            Program::Baseline => shunt_lab::Program::At(
                self.conditions.baseline.clone().context("--baseline is not given")?,
            ),
        };
        Ok(Launch::new(program, self.contender.mode))
    }

    fn launch(&self) -> Result<Instant> {
        let launch = self.how_to_launch()?;
        let mut command: Command = self.node.proxy.command(&launch)?;
        if let Some(kubeconfig) = &self.conditions.kubeconfig {
            let usual = std::mem::replace(&mut command, self.node.proxy.bare_command(&launch)?);
            let kept =
                usual.get_args().filter(|flag| !flag.to_string_lossy().starts_with("--manifests"));
            command.args(kept).arg("--kubeconfig").arg(kubeconfig);
        }
        let now = Instant::now();
        self.node.proxy.start_command(command, launch.mode)?;
        Ok(now)
    }

    fn pid(&self) -> Result<Pid> {
        self.node.proxy.pid()
    }

    fn sampled(&self) -> Vec<Service> {
        let all = self.conditions.cluster.services();
        let spread = (0..SAMPLED_SERVICES).map(|n| n * (all.len() - 1) / (SAMPLED_SERVICES - 1));
        spread.dedup().map(|index| all[index]).collect()
    }

    /// Consecutive turns fall on Services that lie far apart.
    fn changeable(&self, turn: usize) -> Service {
        const PRIME: usize = 7919;
        let all = self.conditions.cluster.services();
        if all[0].takes_every_change() {
            return all[0];
        }
        let from_here = all[turn * PRIME % all.len()..].iter();
        from_here.copied().find(Service::shows_changes).unwrap_or(all[0])
    }

    fn has_arrived(&mut self, awaited: &Awaited) -> Result<bool> {
        let TestNode { proxy, pod, outside, backend } = &mut self.node;
        let arrival = match awaited.service.change_port() {
            Some(port) => {
                outside.connect(SocketAddr::new(proxy.node().ip(Family::V4), port), backend)
            }
            None => pod.connect(awaited.service.frontend(), backend),
        };
        Ok(arrival?.is_some_and(|arrival| arrival.endpoint == awaited.endpoint))
    }

    fn arrives_within(&mut self, probes: usize, awaited: &Awaited) -> Result<bool> {
        (0..probes)
            .map(|_| self.has_arrived(awaited))
            .process_results(|mut all| all.contains(&true))
    }

    /// Seconds from `since` until `done`.
    fn until(
        &mut self,
        measure: Measure,
        since: Instant,
        mut done: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<f64> {
        while !done(self)? {
            self.keep_watch(measure, since.elapsed())?;
            // The pause grows with the wait: short times stay exact, and long ones cost little CPU.
            sleep(slowed(Duration::from_micros(50)).max(since.elapsed() / 500));
        }
        Ok(since.elapsed().as_secs_f64())
    }

    /// Between probes: applies the time limit, and looks at the proxy and its children.
    fn keep_watch(&mut self, measure: Measure, waited: Duration) -> Result<()> {
        let limit = self.conditions.budget.limit;
        if waited > limit {
            self.record(measure, limit.as_secs_f64());
            self.figures.last_mut().context("no figure was recorded")?.unfinished = true;
            return Err(anyhow::Error::msg(OutOfTime));
        }
        if self.children_seen.elapsed() > slowed(Duration::from_millis(20)) {
            self.node.proxy.check_alive()?;
            self.has_children()?;
        }
        Ok(())
    }

    fn has_children(&mut self) -> Result<bool> {
        let memory = usage::children_memory(self.pid()?)?;
        self.children_memory = self.children_memory.max(memory.unwrap_or(0));
        self.children_seen = Instant::now();
        Ok(memory.is_some())
    }

    fn settle(&mut self) -> Result<Cpu> {
        self.settle_for(Duration::from_millis(50))
    }

    /// Waits until the proxy has had no children and used next to no CPU for so long.
    fn settle_for(&mut self, quiet: Duration) -> Result<Cpu> {
        let (began, quiet) = (Instant::now(), slowed(quiet));
        loop {
            let before = self.cpu()?;
            sleep(quiet);
            let now = self.cpu()?;
            let is_busy =
                self.has_children()? || now.since(before).total() > quiet.as_secs_f64() / 20.0;
            if !is_busy || began.elapsed() > self.conditions.budget.limit {
                return Ok(now);
            }
        }
    }
}

fn slowed(time: Duration) -> Duration {
    if guest::running_inside() { 20 * time } else { time }
}
