//! The ways to choose a backend for a new connection, and their names.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Scheduler {
    /// The dataplane's own: random, or the configured scheduler of IPVS.
    #[default]
    Default,
    Random,
    RoundRobin,
    LeastConnections,
    SourceHash,
    FlowHash,
}

impl Scheduler {
    /// Those that a user can ask for.
    pub(crate) const NAMED: [Scheduler; 5] = [
        Scheduler::Random,
        Scheduler::RoundRobin,
        Scheduler::LeastConnections,
        Scheduler::SourceHash,
        Scheduler::FlowHash,
    ];

    /// Takes any letter case.
    pub(crate) fn named(name: &str) -> Option<Scheduler> {
        Scheduler::NAMED.into_iter().find(|it| it.to_string().eq_ignore_ascii_case(name))
    }

    pub(super) fn nearest_to_ipvs(name: &str) -> Scheduler {
        match name {
            "rr" | "wrr" => Scheduler::RoundRobin,
            "lc" | "wlc" | "sed" | "nq" | "twos" | "lblc" | "lblcr" => Scheduler::LeastConnections,
            "sh" => Scheduler::SourceHash,
            // kube-proxy has `mh` hash the port too.
            "mh" => Scheduler::FlowHash,
            // `dh`, `fo` and `ovf` send all of a Service's connections to one backend.
            _ => Scheduler::Default,
        }
    }

    pub(crate) fn hashes(self) -> bool {
        matches!(self, Scheduler::SourceHash | Scheduler::FlowHash)
    }
}

impl fmt::Display for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
