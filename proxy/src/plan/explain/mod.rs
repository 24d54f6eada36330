//! Says what the plan does with a connection, and why. The verdict comes from the same routes
//! that the dataplanes compile.

mod answer;
mod backends;
mod near_miss;
mod overview;
mod question;
mod shares;

use std::net::IpAddr;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

pub(crate) use self::answer::{Answer, Verdict};
pub(crate) use self::backends::{EjectedBackend, ServiceBackends};
pub(crate) use self::near_miss::why_unproxied;
pub(crate) use self::overview::{Health, Row};
pub(crate) use self::question::{Explainer, Origin, Question, Target};
use super::{Client, Frontend};
use crate::net::{Family, Protocol};
use crate::state::ObjectKey;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Explanation {
    /// One for each frontend. Empty if nothing serves the target.
    pub answers: Vec<Answer>,
    /// Other facts about the target: skipped values, fallbacks or near misses.
    pub notes: Vec<String>,
}

impl Explainer<'_> {
    pub(crate) fn explain(&self, question: &Question) -> Explanation {
        let mut explanation = self.explain_target(question);
        if let Some(ip) = question.target.ip() {
            for answer in &mut explanation.answers {
                answer.reachable_at = Some((ip, answer.planned.port).into());
            }
        }
        let families = explanation.answers.iter().filter(|it| it.client == Client::Outside);
        let families = families.map(|answer| answer.planned.family()).unique();
        let notes = families.filter_map(|family| self.why_not_a_pod(question.from?, family));
        explanation.notes.extend(notes.collect_vec());
        explanation
    }

    fn explain_target(&self, question: &Question) -> Explanation {
        match &question.target {
            Target::Address(address) => {
                let protocol = question.protocol.unwrap_or(Protocol::Tcp);
                let asked =
                    Frontend { ip: address.ip().to_canonical(), port: address.port(), protocol };
                match self.serving(asked).and_then(|it| self.answer(it, question.from)) {
                    Some(answer) => {
                        let owner = self.planner.frontend_claims.claimants(&answer.planned).next();
                        Explanation {
                            notes: owner.map(|key| self.problems(key)).unwrap_or_default(),
                            answers: vec![answer],
                        }
                    }
                    None => Explanation { answers: Vec::new(), notes: self.near_misses(asked) },
                }
            }
            Target::Ip(ip) => self.explain_ip(*ip, question),
            Target::Service(key) => self.explain_service(key, None, question),
            Target::ServicePort(key, port) => self.explain_service(key, Some(port), question),
        }
    }

    fn explain_ip(&self, ip: IpAddr, question: &Question) -> Explanation {
        let plan = self.planner.plan();
        let any = Family::of(ip).unspecified();
        let routes = plan.routes_within(ip.into()).chain(plan.routes_within(any.into()));
        let asked = routes.map(|(frontend, _)| Frontend { ip, ..*frontend });
        let serving = asked.filter(|it| question.covers(it)).filter_map(|it| self.serving(it));
        let answers = serving.unique().filter_map(|it| self.answer(it, question.from));
        let answers = answers.collect_vec();
        let owners = answers
            .iter()
            .filter_map(|answer| self.planner.frontend_claims.claimants(&answer.planned).next());
        let notes = match answers.is_empty() {
            true => self.other_uses(ip),
            false => owners.unique().flat_map(|key| self.problems(key)).collect(),
        };
        Explanation { answers, notes }
    }

    fn explain_service(
        &self,
        key: &ObjectKey,
        port: Option<&str>,
        question: &Question,
    ) -> Explanation {
        // Names are asked for in lower case, and a manifest may have another.
        let key = match self.planner.services.contains_key(key) {
            true => key,
            false => {
                self.planner.services.keys().filter(|it| is_same(it, key)).min().unwrap_or(key)
            }
        };
        let (Some(planned), Some(view)) =
            (self.planner.services.get(key), self.planner.view(self.cluster, key))
        else {
            return Explanation { answers: Vec::new(), notes: self.similar_names(key) };
        };
        let is_asked = |frontend: &Frontend| {
            let has_port = |asked: &str| {
                view.port_at(*frontend).is_some_and(|it| {
                    it.name.eq_ignore_ascii_case(asked) || asked.parse() == Ok(it.port)
                })
            };
            question.covers(frontend) && port.is_none_or(has_port)
        };
        let mut explanation = Explanation { answers: Vec::new(), notes: self.problems(key) };
        for frontend in
            planned.plan.requests.iter().map(|request| request.frontend).filter(is_asked)
        {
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
                .push(format!("Service {key} has no frontend of that port, protocol and family"));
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
}

fn is_same(one: &ObjectKey, other: &ObjectKey) -> bool {
    one.name.eq_ignore_ascii_case(&other.name)
        && one.namespace.eq_ignore_ascii_case(&other.namespace)
}
