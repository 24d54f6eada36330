//! What would change on this node if shunt took the place of its proxy. Nothing here writes.

mod cause;
mod compare;
mod process;
#[cfg(test)]
mod tests;
mod verdict;

use std::fmt;

use anyhow::Result;
use serde::Serialize;

pub(crate) use self::compare::VerdictChange;
pub(crate) use self::process::RunningProxy;
use crate::config::{Mode, Policy, Settings};
use crate::dataplane::{self, kube_proxy};
use crate::plan::explain::Explainer;
use crate::plan::{NodeNetwork, Planner};
use crate::state::Cluster;

/// The proxy whose rules are in force.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct CurrentProxy {
    pub program: Program,
    pub mode: Mode,
    #[serde(skip)]
    pub policy: Policy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Program {
    KubeProxy,
    Shunt,
}

impl CurrentProxy {
    /// A kube-proxy whose config is out of reach, known by its rules. What those do not show is
    /// taken from `next`.
    pub(crate) fn from_rules(next: &Policy) -> Result<Option<CurrentProxy>> {
        let found = kube_proxy::read_settings(next)?;
        Ok(found.map(|(mode, policy)| CurrentProxy { program: Program::KubeProxy, mode, policy }))
    }

    /// Every frontend that `next` would treat differently, sorted by cause.
    pub(crate) fn changes(&self, next: &Explainer<'_>) -> Vec<VerdictChange> {
        let mut planner = Planner::new(self.policy.clone(), dataplane::capabilities(self.mode));
        planner.ignores_splits = self.program == Program::KubeProxy;
        plan_all(&mut planner, next.cluster, next.host);
        compare::changes(self, planner.plan(), next)
    }
}

impl fmt::Display for CurrentProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.program {
            Program::KubeProxy => write!(f, "kube-proxy in {} mode", self.mode),
            Program::Shunt => write!(f, "shunt in {} mode", self.mode),
        }
    }
}

/// [`CurrentProxy::changes`], for settings that are not in force.
pub(crate) fn changes(
    current: &CurrentProxy,
    next: &Settings,
    cluster: &Cluster,
    host: &NodeNetwork,
) -> Vec<VerdictChange> {
    let mut planner = Planner::new(next.policy.clone(), dataplane::capabilities(next.mode));
    plan_all(&mut planner, cluster, host);
    current.changes(&Explainer { cluster, planner: &planner, host })
}

fn plan_all(planner: &mut Planner, cluster: &Cluster, host: &NodeNetwork) {
    planner.update(cluster, host, cluster.services().map(|(key, _)| key.clone()).collect());
}
