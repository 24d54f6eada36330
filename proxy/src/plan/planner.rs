//! Keeps the plan up to date with the cluster. It plans only the Services that changed.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;

use itertools::{EitherOrBoth, Itertools};
use rustc_hash::FxHashMap;
use smol_str::SmolStr;

use super::capabilities::Fallback;
use super::claims::{Claimant, Claims};
use super::node::{NodeContext, NodeNetwork, NodeView};
use super::service::{ServicePlan, ServiceView};
use super::{
    Backends, Balancing, Capabilities, Change, Ejection, Ejections, Frontend, Plan, PlanCounts,
    RouteChange, ServicePortName, SetChange,
};
use crate::config::Policy;
use crate::net::{Family, Protocol};
use crate::state::{Cluster, Notice, ObjectKey, Subject};

/// What a healthCheckNodePort server reports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct HealthCheck {
    pub namespace: SmolStr,
    pub name: SmolStr,
    pub family: Family,
    pub port: u16,
    pub local_endpoints: usize,
}

/// The result of one round of planning.
#[derive(Debug, Default)]
pub(crate) struct Outcome {
    pub change: Change,
    /// `Plan::families` changed too, which `change` does not cover.
    pub families_changed: bool,
    /// The health checks or their addresses changed.
    pub health_changed: bool,
    /// The UDP frontends that were planned again, with the endpoints that may keep their flows.
    /// `None` for a frontend that is gone.
    pub udp: Vec<(Frontend, Option<Backends>)>,
    pub warnings: Vec<String>,
    /// The new fallbacks.
    pub notices: Vec<Notice>,
}

impl Outcome {
    fn fell_back(&mut self, about: Subject, fallback: &Fallback) {
        self.warnings.push(match &about {
            Subject::ThisNode => fallback.to_string(),
            Subject::Service { key, .. } => format!("Service {key}: {fallback}"),
        });
        self.notices.push(Notice { about, reason: "Fallback", note: fallback.to_string() });
    }
}

#[derive(Debug, Default)]
pub(crate) struct Planner {
    policy: Policy,
    capabilities: Capabilities,
    /// What a Service gets that asks for nothing.
    pub(super) balancing: Balancing,
    ejections: Ejections,
    has_planned: bool,
    /// To plan as kube-proxy does.
    pub(crate) ignores_splits: bool,
    pub(super) node_context: NodeContext,
    plan: Plan,
    counts: PlanCounts,
    health_checks: BTreeMap<(Family, u16), HealthCheck>,
    health_addresses: Vec<IpAddr>,
    pub(super) services: FxHashMap<ObjectKey, PlannedService>,
    pub(super) frontend_claims: Claims<Frontend>,
    health_claims: Claims<(Family, u16)>,
    /// How many Services have a backend at each of `Plan::local_backends`.
    local_backend_users: FxHashMap<IpAddr, u32>,
}

#[derive(Debug)]
pub(super) struct PlannedService {
    claimant: Arc<Claimant>,
    pub plan: ServicePlan,
}

/// What must be resolved again, once every Service of this round has made its claims.
#[derive(Default)]
struct Unresolved {
    frontends: Vec<Frontend>,
    health_ports: BTreeSet<(Family, u16)>,
    local_backends: BTreeSet<IpAddr>,
    /// Claims that were not made before: the only ones that can start a conflict.
    new_frontends: BTreeSet<Frontend>,
    new_health_ports: BTreeSet<(Family, u16)>,
}

impl Planner {
    pub(crate) fn new(policy: Policy, capabilities: Capabilities) -> Planner {
        let balancing = Balancing {
            scheduler: policy.scheduler,
            ejects: policy.ejects,
            delivery: policy.delivery,
        };
        Planner { policy, capabilities, balancing, ..Planner::default() }
    }

    pub(crate) fn plan(&self) -> &Plan {
        &self.plan
    }

    pub(crate) fn counts(&self) -> &PlanCounts {
        &self.counts
    }

    pub(crate) fn health_checks(&self) -> impl Iterator<Item = &HealthCheck> {
        self.health_checks.values()
    }

    pub(crate) fn health_addresses(&self) -> &[IpAddr] {
        &self.health_addresses
    }

    /// The Service whose route the plan has at `frontend`.
    pub(crate) fn owner_of(&self, frontend: &Frontend) -> Option<&ObjectKey> {
        self.frontend_claims.claimants(frontend).next()
    }

    pub(crate) fn ejections(&self) -> &Ejections {
        &self.ejections
    }

    /// `out` is latest first. It takes effect when the port's Service is next planned.
    pub(crate) fn set_ejections(
        &mut self,
        port: &ServicePortName,
        family: Family,
        out: Vec<Ejection>,
    ) {
        self.ejections.set(port, family, out);
    }

    /// Plans `touched` again, or every Service if a change to the node affects them all.
    pub(crate) fn update(
        &mut self,
        cluster: &Cluster,
        host: &NodeNetwork,
        mut touched: BTreeSet<ObjectKey>,
    ) -> Outcome {
        let node = NodeView { policy: &self.policy, node: cluster.node(), host };
        let mut outcome = Outcome {
            families_changed: set(&mut self.plan.families, node.families()),
            health_changed: set(&mut self.health_addresses, node.health_addresses()),
            ..Outcome::default()
        };
        if set(&mut self.node_context, node.node_context()) {
            touched.extend(cluster.services().map(|(key, _)| key.clone()));
        }
        if set(&mut self.has_planned, true)
            && let Some(fallback) = self.capabilities.fallback_from(self.balancing.scheduler)
        {
            outcome.fell_back(Subject::ThisNode, &fallback);
        }

        let mut unresolved = Unresolved::default();
        for key in touched {
            self.replan(cluster, key, &mut unresolved, &mut outcome);
        }
        for frontend in &unresolved.new_frontends {
            outcome.warnings.extend(conflict(frontend, self.frontend_claims.claimants(frontend)));
        }
        for claim @ (family, port) in &unresolved.new_health_ports {
            let what = format_args!("{family} healthCheckNodePort {port}");
            outcome.warnings.extend(conflict(what, self.health_claims.claimants(claim)));
        }
        unresolved.frontends.sort_unstable();
        unresolved.frontends.dedup();
        for frontend in unresolved.frontends {
            self.resolve_frontend(frontend, &mut outcome);
        }
        for port in unresolved.health_ports {
            self.resolve_health_port(port, &mut outcome);
        }
        for ip in unresolved.local_backends {
            let is_used = self.local_backend_users.contains_key(&ip);
            update_set(
                &mut self.plan.local_backends,
                ip,
                is_used,
                &mut outcome.change.local_backends,
            );
        }
        outcome
    }

    pub(super) fn view<'a>(
        &'a self,
        cluster: &'a Cluster,
        key: &'a ObjectKey,
    ) -> Option<ServiceView<'a>> {
        Some(ServiceView {
            key,
            service: cluster.service(key)?,
            backings: match self.ignores_splits {
                true => vec![cluster.own_backing(key)],
                false => cluster.backings(key),
            },
            without_share: cluster.slices_without_share(key),
            node_context: &self.node_context,
            default_balancing: self.balancing,
            ejections: &self.ejections,
            capabilities: &self.capabilities,
        })
    }

    fn replan(
        &mut self,
        cluster: &Cluster,
        key: ObjectKey,
        unresolved: &mut Unresolved,
        outcome: &mut Outcome,
    ) {
        let new = self.view(cluster, &key).map(|view| PlannedService {
            claimant: Arc::new(Claimant { created: view.service.created, key: key.clone() }),
            plan: view.plan(),
        });
        let old = self.services.remove(&key);
        if let Some(old) = &old {
            self.withdraw(old, unresolved);
        }
        let old = old.map(|old| old.plan).unwrap_or_default();
        let local_backends = new.as_ref().map_or(&[][..], |new| &new.plan.local_backends);
        self.count_local_backends(&old.local_backends, local_backends, unresolved);
        let Some(new) = new else { return };
        if let (Some(refusal), None) = (&new.plan.refusal, &old.refusal) {
            outcome.warnings.push(format!("Service {key}: skipped, because {refusal}"));
        }
        let asked = cluster.service(&key).and_then(|service| service.annotations.as_deref());
        for fallback in new.plan.fallbacks.iter().filter(|it| !old.fallbacks.contains(it)) {
            // The node's own scheduler is reported once, not for each Service.
            let is_the_nodes = matches!(fallback, Fallback::Scheduler { .. })
                && asked.is_none_or(|asked| asked.scheduler.is_none());
            if !is_the_nodes {
                let uid = asked.map(|asked| asked.uid.clone()).unwrap_or_default();
                outcome.fell_back(Subject::Service { key: key.clone(), uid }, fallback);
            }
        }
        self.claim(&new, &old, unresolved);
        self.services.insert(key, new);
    }

    fn claim(
        &mut self,
        PlannedService { claimant, plan }: &PlannedService,
        old: &ServicePlan,
        unresolved: &mut Unresolved,
    ) {
        self.counts.count(plan, 1);
        for frontend in plan.requests.iter().map(|request| request.frontend) {
            self.frontend_claims.claim(frontend, claimant);
            unresolved.frontends.push(frontend);
            let is_contested = self.frontend_claims.claimants(&frontend).nth(1).is_some();
            if is_contested && old.request(&frontend).is_none() {
                unresolved.new_frontends.insert(frontend);
            }
        }
        for port in plan.health.iter().map(|health| (health.family, health.port)) {
            self.health_claims.claim(port, claimant);
            unresolved.health_ports.insert(port);
            if old.health.iter().all(|health| (health.family, health.port) != port) {
                unresolved.new_health_ports.insert(port);
            }
        }
    }

    fn withdraw(
        &mut self,
        PlannedService { claimant, plan }: &PlannedService,
        unresolved: &mut Unresolved,
    ) {
        self.counts.count(plan, -1);
        for request in &plan.requests {
            self.frontend_claims.withdraw(&request.frontend, claimant);
            unresolved.frontends.push(request.frontend);
        }
        for port in plan.health.iter().map(|health| (health.family, health.port)) {
            self.health_claims.withdraw(&port, claimant);
            unresolved.health_ports.insert(port);
        }
    }

    /// A Service's local backends were `old` and are `new`. Both are sorted.
    fn count_local_backends(
        &mut self,
        old: &[IpAddr],
        new: &[IpAddr],
        unresolved: &mut Unresolved,
    ) {
        for side in old.iter().merge_join_by(new, Ord::cmp) {
            match side {
                EitherOrBoth::Both(..) => continue,
                EitherOrBoth::Right(ip) => *self.local_backend_users.entry(*ip).or_default() += 1,
                EitherOrBoth::Left(ip) => match self.local_backend_users.get_mut(ip) {
                    Some(users @ 2..) => *users -= 1,
                    _ => drop(self.local_backend_users.remove(ip)),
                },
            }
            unresolved.local_backends.insert(*side.into_left());
        }
    }

    fn resolve_frontend(&mut self, frontend: Frontend, outcome: &mut Outcome) {
        let winner = self.owner_of(&frontend);
        let request = winner.and_then(|key| self.services.get(key)?.plan.request(&frontend));
        if frontend.protocol == Protocol::Udp {
            outcome.udp.push((frontend, request.and_then(|request| request.serving.clone())));
        }
        let new = request.map(|request| request.route.clone());
        // Replace an equal route too, so that the plan and the request share one pool.
        let old = match &new {
            Some(route) => self.plan.routes.insert(frontend, route.clone()),
            None => self.plan.routes.remove(&frontend),
        };
        if old != new {
            let change = RouteChange { frontend, old, new };
            self.counts.count_change(&change);
            outcome.change.routes.push(change);
        }
    }

    fn resolve_health_port(&mut self, claim: (Family, u16), outcome: &mut Outcome) {
        let (family, port) = claim;
        let new = self.health_claims.claimants(&claim).next().and_then(|key| {
            let request =
                self.services.get(key)?.plan.health.iter().find(|it| it.family == family)?;
            let ObjectKey { namespace, name } = key.clone();
            Some(HealthCheck {
                namespace,
                name,
                family,
                port,
                local_endpoints: request.local_endpoints,
            })
        });
        outcome.health_changed |= self.health_checks.get(&claim) != new.as_ref();
        update_set(
            &mut self.plan.health_ports,
            claim,
            new.is_some(),
            &mut outcome.change.health_ports,
        );
        match new {
            Some(check) => self.health_checks.insert(claim, check),
            None => self.health_checks.remove(&claim),
        };
    }
}

/// Stores `value`, and says whether it differs from the old one.
fn set<T: PartialEq>(slot: &mut T, value: T) -> bool {
    std::mem::replace(slot, value) != *slot
}

fn update_set<T: Ord + Copy>(
    set: &mut BTreeSet<T>,
    member: T,
    wanted: bool,
    change: &mut SetChange<T>,
) {
    if wanted && set.insert(member) {
        change.added.push(member);
    } else if !wanted && set.remove(&member) {
        change.removed.push(member);
    }
}

fn conflict<'a>(
    what: impl Display,
    mut claimants: impl Iterator<Item = &'a ObjectKey>,
) -> Option<String> {
    const MAX_NAMED: usize = 8;
    let winner = claimants.next()?;
    let losers: Vec<String> = claimants.take(MAX_NAMED).map(ObjectKey::to_string).collect();
    (!losers.is_empty()).then(|| {
        format!(
            "{what} goes to Service {winner}, which is older; skipped for {}",
            losers.join(", ")
        )
    })
}
