//! One contender on one node, from its start to its end. Every time is taken from packets.

mod changes;
mod connects;
mod life_cycle;
mod rolling;

use std::path::PathBuf;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use itertools::Itertools;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use shunt_lab::{Launch, guest};

use super::cluster::Cluster;
use super::measure::{Contender, Measure, Program, Step};
use super::node::TestNode;
use super::workload::Service;
use crate::report::Figure;
use crate::usage::{self, Cpu};

/// A proxy may program its Services in any order, so this many, evenly spread, stand for all.
const SAMPLED_SERVICES: usize = 33;
/// How often the proxy's children are looked at while a trial waits.
const WATCH_PERIOD: Duration = Duration::from_millis(20);

/// How long each work may take.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Budget {
    /// A contender that takes longer over anything is stopped, and reported as such.
    pub limit: Duration,
    /// The same for kube-proxy.
    pub peer_limit: Duration,
    pub changes: usize,
    /// Fewer changes are made once they have taken this long.
    pub changes_time: Duration,
    pub connects: usize,
    pub rolling_time: Duration,
    pub idle_time: Duration,
    /// Each phase of churn, and of changes with or without a neighbour.
    pub phase: Duration,
    /// The longest wait for the machine to fall quiet.
    pub rest: Duration,
    /// The proxies that start together.
    pub fleet: u8,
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
    pub contender: Contender,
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

impl Conditions<'_> {
    pub fn how_to_launch(&self, contender: Contender) -> Result<Launch> {
        let program = match contender.program {
            Program::Shunt => shunt_lab::Program::Shunt,
            Program::KubeProxy => shunt_lab::Program::KubeProxy,
            Program::Baseline => {
                shunt_lab::Program::At(self.baseline.clone().context("--baseline is not given")?)
            }
        };
        Ok(Launch::new(program, contender.mode))
    }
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

    pub fn cpu(&self) -> Result<Cpu> {
        Cpu::of(self.pid()?)
    }

    pub fn record(&mut self, measure: Measure, value: f64) {
        self.figures.push(measure.figure(self.conditions.step, self.contender, value));
    }

    /// Records a value that the true one exceeds.
    fn record_unfinished(&mut self, measure: Measure, value: f64) {
        let figure = measure.figure(self.conditions.step, self.contender, value);
        self.figures.push(Figure { unfinished: true, ..figure });
    }

    fn limit(&self) -> Duration {
        let Budget { limit, peer_limit, .. } = self.conditions.budget;
        if self.contender.is_peer() { peer_limit } else { limit }
    }

    fn how_to_launch(&self) -> Result<Launch> {
        self.conditions.how_to_launch(self.contender)
    }

    fn launch(&self, flag: Option<&str>) -> Result<Instant> {
        let launch = self.how_to_launch()?.flags(flag);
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
        spread(self.conditions.cluster.services(), SAMPLED_SERVICES)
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
        if waited > self.limit() {
            self.record_unfinished(measure, self.limit().as_secs_f64());
            return Err(anyhow::Error::msg(OutOfTime));
        }
        // Looking takes long enough to show in a short wait.
        if waited.min(self.children_seen.elapsed()) > slowed(WATCH_PERIOD) {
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

    pub fn settle(&mut self) -> Result<Cpu> {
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
            if !is_busy || began.elapsed() > self.limit() {
                return Ok(now);
            }
        }
    }
}

impl Drop for Trial<'_> {
    /// A tool that outlived its proxy could take a core from the next trials for minutes.
    fn drop(&mut self) {
        let proxy = self.node.proxy;
        let Ok(pid) = proxy.signal(Signal::SIGSTOP).and_then(|()| proxy.pid()) else { return };
        let children = usage::children(pid).unwrap_or_default();
        let children = children.iter().map(|child| Pid::from_raw(child.pid)).collect_vec();
        let _ = proxy.kill();
        // This process is the first of its namespace, so they are now its own.
        for child in children {
            let _ = kill(child, Signal::SIGKILL).and_then(|()| waitpid(child, None));
        }
    }
}

/// At most `count` of `all`, evenly spread from the first to the last.
fn spread(all: &[Service], count: usize) -> Vec<Service> {
    (0..count).map(|n| n * (all.len() - 1) / (count - 1)).dedup().map(|index| all[index]).collect()
}

fn slowed(time: Duration) -> Duration {
    if guest::running_inside() { 20 * time } else { time }
}
