//! Answers the commands' questions, from a running shunt or from a source read once.

pub(crate) mod control;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::config::{Mode, Settings};
use crate::conntrack::{PortShortage, recent_port_shortages};
use crate::dataplane::ebpf::{FlowPath, flow_paths};
use crate::dataplane::{self, Dataplane, Drift};
use crate::neighbours::Choices;
use crate::net::Family;
use crate::plan::explain::{
    Answer, EjectedBackend, Explainer, Explanation, Question, Row, ServiceBackends, Verdict,
};
use crate::plan::{Frontend, NodeNetwork, Plan, Planner, Scheduler, ServicePortName};
use crate::source::{Access, Source};
use crate::state::{Cluster, ObjectKey};
use crate::traffic::{self, Snapshot};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Query {
    Explain(Question),
    Services,
    /// Without a mode, the one of the settings.
    Render {
        mode: Option<Mode>,
        family: Option<Family>,
    },
    Status,
    /// Of one Service and its backends, or of all that have traffic now.
    Traffic(Option<ObjectKey>),
    Backends(Vec<ObjectKey>),
    Ejected,
    Frontends,
    /// Each connection's client, and what it dialled.
    FlowPaths(Vec<(SocketAddr, Frontend)>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Explained(Explanation, Option<Live>),
    Services(Vec<Row>),
    Rendered(Mode, String),
    Status(Status),
    /// `None` while tracking is off.
    Traffic(Option<Snapshot>),
    Backends(Vec<Option<ServiceBackends>>),
    Ejected(Vec<(ServicePortName, Vec<EjectedBackend>)>),
    Frontends(Frontends),
    /// `None` while no fast path runs.
    FlowPaths(Option<Vec<FlowPath>>),
}

/// What it takes to tell the Services' connections from the others in conntrack.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Frontends {
    pub mode: Mode,
    pub connection_mark: u32,
    /// The node's own.
    pub addresses: BTreeSet<IpAddr>,
    /// In order.
    pub services: Vec<(Frontend, Arc<ServicePortName>)>,
}

/// What only the running shunt can add to an explanation.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Live {
    pub drift: Drift,
    /// For each answer, the layers of the fast path that carry it.
    pub fast_path: Vec<Vec<String>>,
    /// For each answer that is direct, the backends that are not ready for that.
    #[serde(default)]
    pub not_ready_for_direct: Vec<Vec<SocketAddr>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Status {
    pub mode: Mode,
    /// `None` until the first lists are in.
    pub drift: Option<Drift>,
    /// `None` without an API server.
    pub access: Option<Access>,
    /// `None` until the first lists are in, and from an older shunt.
    pub choices: Option<Choices>,
    /// Where masquerade ran out of ports lately.
    #[serde(default)]
    pub port_shortages: Vec<PortShortage>,
}

/// The running shunt's dataplane, if it can be asked about the kernel.
pub(crate) enum LiveDataplane<'a> {
    InSync(&'a mut dyn Dataplane),
    /// The last sync failed.
    OutOfSync,
}

impl LiveDataplane<'_> {
    fn drift(self, plan: &Plan) -> Result<Drift> {
        match self {
            LiveDataplane::InSync(dataplane) => dataplane.drift(plan),
            LiveDataplane::OutOfSync => {
                let mut drift = Drift::default();
                drift.note("the last sync failed, and shunt's log says why");
                Ok(drift)
            }
        }
    }

    fn not_ready_for_direct(&self, answer: &Answer, plan: &Plan) -> Vec<SocketAddr> {
        let direct = plan.routes.get(&answer.planned).and_then(|route| route.direct.as_ref());
        let (LiveDataplane::InSync(dataplane), Some(direct), true) = (self, direct, answer.direct)
        else {
            return Vec::new();
        };
        let on_nat = direct.serving().filter(|it| !dataplane.reaches_directly(&answer.planned, it));
        on_nat.map(|it| it.backend.address()).collect()
    }

    fn fast_layers(&self, answer: &Answer, plan: &Plan) -> Vec<String> {
        match (self, plan.routes.get(&answer.planned)) {
            (LiveDataplane::InSync(dataplane), Some(route))
                if answer.verdict == Verdict::Forward =>
            {
                let layers = dataplane.fast_layers(&answer.planned, route, answer.client);
                layers.into_iter().map(String::from).collect()
            }
            _ => Vec::new(),
        }
    }
}

pub(crate) fn answer(
    query: &Query,
    explainer: &Explainer<'_>,
    settings: &Settings,
    live: Option<LiveDataplane<'_>>,
) -> Result<Reply> {
    let plan = explainer.planner.plan();
    Ok(match query {
        Query::Explain(question) => {
            let mut explanation = explainer.explain(question);
            let live = live.map(|dataplane| {
                let answers = || explanation.answers.iter();
                anyhow::Ok(Live {
                    fast_path: answers().map(|it| dataplane.fast_layers(it, plan)).collect(),
                    not_ready_for_direct: answers()
                        .map(|it| dataplane.not_ready_for_direct(it, plan))
                        .collect(),
                    drift: dataplane.drift(plan)?,
                })
            });
            let live = live.transpose()?;
            if let Some(live) = live.as_ref().filter(|_| settings.mode == Mode::Ebpf) {
                let answers = explanation.answers.iter().zip(&live.fast_path);
                let notes = answers.filter_map(|(it, layers)| scheduler_note(it, layers));
                explanation.notes.extend(notes);
            }
            Reply::Explained(explanation, live)
        }
        Query::Services => Reply::Services(explainer.overview()),
        Query::Traffic(service) => Reply::Traffic(traffic::snapshot(service.as_ref())),
        Query::Backends(keys) => {
            Reply::Backends(keys.iter().map(|key| explainer.backends(key)).collect())
        }
        Query::Ejected => Reply::Ejected(explainer.ejected()),
        Query::Frontends => Reply::Frontends(Frontends {
            mode: settings.mode,
            connection_mark: settings.dataplane.connection_mark,
            addresses: explainer.host.addresses.clone(),
            services: plan.routes.iter().map(|(at, route)| (*at, route.service.clone())).collect(),
        }),
        Query::FlowPaths(flows) => Reply::FlowPaths(flow_paths(flows)?),
        Query::Render { mode, family } => {
            let mode = mode.unwrap_or(settings.mode);
            Reply::Rendered(mode, dataplane::render(mode, plan, &settings.dataplane, *family))
        }
        Query::Status => {
            let drift = live.map(|dataplane| dataplane.drift(plan)).transpose()?;
            let choices = Some(Choices::of(settings));
            let port_shortages = recent_port_shortages();
            Reply::Status(Status {
                mode: settings.mode,
                drift,
                access: None,
                choices,
                port_shortages,
            })
        }
    })
}

/// In ebpf mode only the pick layer serves least connections.
fn scheduler_note(answer: &Answer, layers: &[String]) -> Option<String> {
    let asks = answer.scheduler == Some(Scheduler::LeastConnections);
    let is_scheduled =
        answer.verdict == Verdict::Forward && !layers.iter().any(|it| it == "direct");
    (asks && is_scheduled && !layers.iter().any(|it| it == "pick")).then(|| {
        format!("eBPF makes no pick for this client at {}, so it gets round-robin", answer.planned)
    })
}

/// Answers without a running shunt: reads the source once and plans for its Node object. Nothing
/// is read from this machine, so the reply is the same anywhere. Also returns the warnings.
pub(crate) async fn from_source(
    query: &Query,
    settings: &Settings,
) -> Result<(Reply, Vec<String>)> {
    let updates = Source::open(&settings.source, &settings.node_name).await?.snapshot().await?;
    let mut warnings = Vec::new();
    if updates.node.as_ref().is_none_or(Option::is_none) {
        warnings.push(format!(
            "there is no Node {:?}, so its addresses and zone are unknown; see --hostname-override",
            settings.node_name
        ));
    }
    let mut cluster = Cluster::default();
    let mut touched = cluster.update(updates);
    let addresses = cluster.node().primary_ips.iter().chain(&settings.policy.node_ip);
    let host =
        NodeNetwork { families: Family::ALL.into(), addresses: addresses.copied().collect() };
    let mut planner = Planner::new(settings.policy.clone(), dataplane::capabilities(settings.mode));
    touched.warnings.sort();
    warnings.extend(touched.warnings);
    warnings.extend(planner.update(&cluster, &host, touched.services).warnings);
    let explainer = Explainer { cluster: &cluster, planner: &planner, host: &host };
    Ok((answer(query, &explainer, settings, None)?, warnings))
}
