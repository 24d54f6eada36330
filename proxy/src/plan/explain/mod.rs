//! Says what the plan does with a connection, and why. The verdict is read off the very routes
//! that the dataplanes compile.

mod answer;
mod near_miss;
mod overview;

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

pub(crate) use self::answer::{Answer, Verdict};
pub(crate) use self::near_miss::not_ours;
pub(crate) use self::overview::{Health, Row};
use super::{Client, Frontend, FrontendKind, Host, Planner, PodMatch};
use crate::net::{Family, Protocol};
use crate::state::{Cluster, ObjectKey};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Target {
    Address(SocketAddr),
    Service(ObjectKey),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Origin {
    Address(IpAddr),
    Kind(Client),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Question {
    pub target: Target,
    /// Without one: a pod for a cluster IP, and an outside client for the other frontends.
    pub from: Option<Origin>,
    /// Without one: TCP for an address, and all for a Service.
    pub protocol: Option<Protocol>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Explanation {
    /// One for each frontend. None if nothing serves the target.
    pub answers: Vec<Answer>,
    /// What else bears on the target: skipped values, or near misses.
    pub notes: Vec<String>,
}

/// A plan, and what it was made from.
pub(crate) struct Explainer<'a> {
    pub cluster: &'a Cluster,
    pub planner: &'a Planner,
    pub host: &'a Host,
}

impl Explainer<'_> {
    pub(crate) fn explain(&self, question: &Question) -> Explanation {
        match &question.target {
            Target::Address(address) => {
                let protocol = question.protocol.unwrap_or(Protocol::Tcp);
                let asked =
                    Frontend { ip: address.ip().to_canonical(), port: address.port(), protocol };
                match self.serving(asked).and_then(|it| self.answer(it, question.from)) {
                    Some(answer) => {
                        let owner = self.planner.frontend_claims.claimants(&answer.planned).next();
                        Explanation {
                            notes: owner.map(|key| self.flaws(key)).unwrap_or_default(),
                            answers: vec![answer],
                        }
                    }
                    None => Explanation { answers: Vec::new(), notes: self.near_misses(asked) },
                }
            }
            Target::Service(key) => self.explain_service(key, question),
        }
    }

    fn explain_service(&self, key: &ObjectKey, question: &Question) -> Explanation {
        let Some(planned) = self.planner.services.get(key) else {
            return Explanation { answers: Vec::new(), notes: self.similar_names(key) };
        };
        let is_asked = |frontend: &Frontend| {
            question.protocol.is_none_or(|protocol| protocol == frontend.protocol)
                && !matches!(question.from, Some(Origin::Address(ip)) if !frontend.family().holds(ip))
        };
        let mut explanation = Explanation { answers: Vec::new(), notes: self.flaws(key) };
        for frontend in planned.plan.offers.iter().map(|offer| offer.frontend).filter(is_asked) {
            explanation.answers.extend(self.answer(frontend, question.from).map(|mut answer| {
                answer.is_taken =
                    self.planner.frontend_claims.claimants(&frontend).next() != Some(key);
                answer
            }));
        }
        explanation.answers.sort_by_key(|answer| (answer.kind, answer.planned));
        if explanation.answers.is_empty() && explanation.notes.is_empty() {
            explanation
                .notes
                .push(format!("Service {key} has no frontend of that protocol and family"));
        }
        explanation
    }

    /// The frontend of the plan that takes a connection to this address.
    fn serving(&self, asked: Frontend) -> Option<Frontend> {
        let plan = self.planner.plan();
        let node = plan.families.get(&asked.family())?;
        let node_port = Frontend::node_port(asked.family(), asked.port, asked.protocol);
        let mut frontends =
            std::iter::once(asked).chain(node.has_node_ports_at(asked.ip).then_some(node_port));
        frontends.find(|frontend| plan.routes.contains_key(frontend))
    }

    /// The kind of client that the rules will take `from` for.
    fn client(&self, from: Option<Origin>, family: Family, kind: FrontendKind) -> Client {
        let plan = self.planner.plan();
        let pods = plan.families.get(&family).and_then(|node| node.pods.as_ref());
        let usual = if kind == FrontendKind::ClusterIp { Client::Pod } else { Client::Outside };
        let ip = match from.unwrap_or(Origin::Kind(usual)) {
            Origin::Kind(Client::Pod) if pods.is_none() && from.is_some() => {
                return Client::Outside;
            }
            Origin::Kind(client) => return client,
            Origin::Address(ip) => ip,
        };
        let is_node = ip.is_loopback() || self.host.addresses.contains(&ip);
        let is_pod = pods.is_some_and(|pods| match pods {
            PodMatch::Source(range) => range.contains(&ip),
            // An address does not show the link, so the node's own pod ranges must stand for it.
            PodMatch::Link(_) | PodMatch::LinkPrefix(_) => {
                !is_node && self.cluster.node().pod_cidrs.iter().any(|range| range.contains(&ip))
            }
        });
        match (is_pod, is_node) {
            (true, _) => Client::Pod,
            (false, true) => Client::Node,
            (false, false) => Client::Outside,
        }
    }
}
