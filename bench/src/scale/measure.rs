//! The contenders, and the measures taken of each.

use std::fmt;

use clap::ValueEnum;
use itertools::iproduct;
use serde::{Deserialize, Serialize};
use shunt_lab::Mode;

use super::workload::Workload;
use crate::report::{BASELINE, Figure, Key, Unit};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub enum Program {
    Shunt,
    KubeProxy,
    /// The build of shunt that --baseline names
    Baseline,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contender {
    pub program: Program,
    pub mode: Mode,
}

impl Contender {
    /// For each mode: kube-proxy if it has that mode, shunt, and the baseline.
    pub fn all() -> impl Iterator<Item = Contender> {
        let programs = [Program::KubeProxy, Program::Shunt, Program::Baseline];
        let all = iproduct!(Mode::ALL, programs).map(|(mode, program)| Contender { program, mode });
        all.filter(|one| !one.is_peer() || one.mode != Mode::Ebpf)
    }

    pub fn shunt(mode: Mode) -> Contender {
        Contender { program: Program::Shunt, mode }
    }

    pub fn peer(mode: Mode) -> Contender {
        Contender { program: Program::KubeProxy, mode }
    }

    pub fn is_peer(self) -> bool {
        self.program == Program::KubeProxy
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let program = match self.program {
            Program::Shunt => "shunt",
            Program::KubeProxy => "kube-proxy",
            Program::Baseline => BASELINE,
        };
        match self.mode {
            Mode::Iptables => write!(f, "{program} iptables-nft"),
            Mode::Ipvs => write!(f, "{program} ipvs (guest)"),
            mode => write!(f, "{program} {mode}"),
        }
    }
}

/// What a trial does. Each yields several measures. They run in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ValueEnum)]
pub enum Work {
    /// Start to traffic, CPU and memory; every other work begins with it
    Start,
    /// One endpoint change at a time
    Change,
    /// Connects to Services from the first to the last
    Connect,
    /// 100 endpoint changes a second
    Rolling,
    /// 50 changes a second to the Service of the big workload, and the wait of the others
    Churn,
    /// A restart over the rules that are there
    Restart,
    /// A rolling update with a minimum sync period of one second, which is kube-proxy's default
    Paced,
    /// Changes with and without a program that commits to nftables every 200 ms
    Neighbour,
    /// --cleanup, and how long the kernel stalls meanwhile
    CleanUp,
    /// shunt's steps that do no I/O
    Compile,
    /// CPU while nothing changes, with and without the program that commits
    Idle,
    /// The load on the API server when many proxies start, and when they all list again
    Fleet,
}

impl Work {
    /// Whether it needs other nodes than the one that a contender's works share.
    pub fn runs_apart(self) -> bool {
        matches!(self, Work::Idle | Work::Fleet)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Server {
    Real,
    /// Takes no time over a change, and seconds to load any workload.
    Mock,
}

/// A workload at one size, on one kind of API server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Step {
    pub workload: Workload,
    pub size: usize,
    pub server: Server,
}

impl Step {
    pub const fn real(workload: Workload, size: usize) -> Step {
        Step { workload, size, server: Server::Real }
    }

    pub const fn mock(workload: Workload, size: usize) -> Step {
        Step { workload, size, server: Server::Mock }
    }

    fn case(self) -> String {
        let server = if self.server == Server::Mock { ", mock API server" } else { "" };
        format!("{}{server}", self.workload.title())
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.case(), self.size)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Measure(&'static str, Unit);

impl Measure {
    pub fn names(self, key: &Key) -> bool {
        key.measure == self.0
    }

    pub fn key(self, step: Step, contender: Contender) -> Key {
        let (case, measure) = (step.case(), self.0.into());
        Key { case, size: step.size, contender: contender.to_string(), measure }
    }

    pub fn figure(self, step: Step, contender: Contender, value: f64) -> Figure {
        let key = self.key(step, contender);
        Figure { key, unit: self.1, rounds: vec![value], unfinished: false }
    }
}

pub const START: Measure = Measure("Start to traffic", Unit::Seconds);
pub const START_CPU: Measure = Measure("CPU of a start, children included", Unit::Seconds);
pub const START_CHILD_CPU: Measure = Measure("CPU of a start, children alone", Unit::Seconds);
pub const START_STALL: Measure = Measure("Longest stall of the kernel in a start", Unit::Seconds);
pub const RULES: Measure = Measure("Rules in nftables", Unit::Count);
pub const COMPILE: Measure = Measure("Compiling a full batch", Unit::Seconds);
pub const MEMORY: Measure = Measure("Peak memory of the process", Unit::Bytes);
pub const CHILD_MEMORY: Measure = Measure("Peak memory of its children", Unit::Bytes);
pub const KERNEL_MEMORY: Measure = Measure("Memory of its kernel objects", Unit::Bytes);
pub const ALL_MEMORY: Measure = Measure("Memory, with children and kernel objects", Unit::Bytes);
pub const CHANGE: Measure = Measure("One endpoint change to traffic, median", Unit::Seconds);
pub const CHANGE_P99: Measure = Measure("One endpoint change to traffic, p99", Unit::Seconds);
pub const CHANGE_CPU: Measure = Measure("CPU of a change, children included", Unit::Seconds);
pub const PLAN_CHANGE: Measure = Measure("Planning and compiling one change", Unit::Seconds);
pub const CONNECT_FIRST: Measure = Measure("Connect to the first Service", Unit::Seconds);
pub const CONNECT_MIDDLE: Measure = Measure("Connect to the middle Service", Unit::Seconds);
pub const CONNECT_LAST: Measure = Measure("Connect to the last Service", Unit::Seconds);
pub const CONNECT_SLOWEST: Measure = Measure("Connect to the slowest Service", Unit::Seconds);
pub const CONNECT_DIRECT: Measure = Measure("Direct connect in the same trial", Unit::Seconds);
pub const ROLLING_RATE: Measure = Measure("Rolling update, changes written", Unit::PerSecond);
pub const ROLLING_LAG: Measure = Measure("Rolling update, lag towards its end", Unit::Seconds);
pub const ROLLING_WORST: Measure = Measure("Rolling update, worst lag", Unit::Seconds);
pub const ROLLING_CPU: Measure = Measure("Rolling update, CPU, children included", Unit::Cores);
pub const PACED_LAG: Measure = Measure("Rolling update, lag at one sync a second", Unit::Seconds);
pub const CHURN_RATE: Measure = Measure("Churn, changes written", Unit::PerSecond);
pub const CHURN_CPU: Measure = Measure("Churn, CPU, children included", Unit::Cores);
pub const BYSTANDER_CALM: Measure =
    Measure("Change of another Service, no churn, p90", Unit::Seconds);
pub const BYSTANDER: Measure = Measure("Change of another Service in churn, p90", Unit::Seconds);
pub const BYSTANDER_WORST: Measure =
    Measure("Change of another Service in churn, worst", Unit::Seconds);
pub const QUIET_WORST: Measure = Measure("Worst change on a quiet node", Unit::Seconds);
pub const NEIGHBOUR_WORST: Measure = Measure("Worst change beside a neighbour", Unit::Seconds);
pub const NEIGHBOUR_RATE: Measure = Measure("Commits of the neighbour", Unit::PerSecond);
pub const NEIGHBOUR_CPU: Measure = Measure("Idle CPU beside a neighbour", Unit::Cores);
pub const CLEAN_UP: Measure = Measure("Clean-up", Unit::Seconds);
pub const CLEAN_UP_STALL: Measure =
    Measure("Longest stall of the kernel in a clean-up", Unit::Seconds);
pub const RESTART: Measure = Measure("Restart to traffic", Unit::Seconds);
pub const IDLE_CPU: Measure = Measure("Idle CPU, children included", Unit::Cores);

pub const FLEET: Measure = Measure("Proxies in the fleet", Unit::Count);
pub const FLEET_START: [Measure; 3] = [
    Measure("Fleet's start, requests", Unit::Count),
    Measure("Fleet's start, bytes from the API server", Unit::Bytes),
    Measure("Fleet's start, CPU of the API server and etcd", Unit::Seconds),
];
pub const FLEET_RELIST: [Measure; 3] = [
    Measure("Fleet's relist, requests", Unit::Count),
    Measure("Fleet's relist, bytes from the API server", Unit::Bytes),
    Measure("Fleet's relist, CPU of the API server and etcd", Unit::Seconds),
];

/// Those that a run prints as it goes.
pub const HEADLINES: [Measure; 3] = [START, CHANGE, ALL_MEMORY];
