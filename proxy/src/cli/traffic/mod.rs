//! The running shunt's figures on traffic, with names and findings, for `top` and `explain`.

mod findings;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use anyhow::{Context, Result, bail};
use serde::Serialize;

pub(super) use self::findings::{attempts, main_failure, percent};
use crate::inspect::{Query, Reply, control};
use crate::plan::ServicePortName;
use crate::plan::explain::ServiceBackends;
use crate::state::{BackendName, ObjectKey};
use crate::traffic::{Figures, ServiceTraffic, Snapshot};

pub(super) const TRACKING_IS_OFF: &str =
    "shunt runs with --track-traffic=false, and counts nothing";

#[derive(Debug, Default, Serialize)]
pub(super) struct TrafficReport {
    /// The time that each `recent` covers.
    pub window_seconds: f64,
    pub is_sampling: bool,
    pub ports: Vec<PortReport>,
}

#[derive(Debug, Serialize)]
pub(super) struct PortReport {
    #[serde(flatten)]
    pub service: ServicePortName,
    #[serde(flatten)]
    pub figures: Figures,
    /// Empty in a report on all Services.
    pub backends: Vec<BackendReport>,
    /// What its failures were, and where.
    pub findings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub(super) struct BackendReport {
    pub address: SocketAddr,
    #[serde(flatten)]
    pub name: BackendName,
    /// It takes new connections.
    pub is_chosen: bool,
    #[serde(flatten)]
    pub figures: Figures,
}

impl TrafficReport {
    /// The Service ports that have traffic now. `None` while tracking is off.
    pub(super) async fn of_all() -> Result<Option<TrafficReport>> {
        Ok(snapshot(None).await?.map(|snapshot| TrafficReport::new(snapshot, &Default::default())))
    }

    /// Every port of one Service, with its backends. It has no ports if there is no such Service.
    pub(super) async fn of(key: &ObjectKey) -> Result<Option<TrafficReport>> {
        let Some(mut snapshot) = snapshot(Some(key.clone())).await? else { return Ok(None) };
        let backends = backends(vec![key.clone()]).await?.pop().flatten().unwrap_or_default();
        for port in backends.chosen.keys() {
            if snapshot.services.iter().all(|it| it.service.port != *port) {
                let service = ServicePortName::new(&key.namespace, &key.name, port);
                let (figures, backends) = Default::default();
                snapshot.services.push(ServiceTraffic { service, figures, backends });
            }
        }
        Ok(Some(TrafficReport::new(snapshot, &backends)))
    }

    fn new(snapshot: Snapshot, backends: &ServiceBackends) -> TrafficReport {
        let Snapshot { window_seconds, is_sampling, services, .. } = snapshot;
        let ports = services.into_iter().map(|it| PortReport::new(it, backends)).collect();
        TrafficReport { window_seconds, is_sampling, ports }
    }

    pub(super) fn sampling_note(&self) -> Option<&'static str> {
        self.is_sampling.then_some("The figures are estimates: under this load shunt samples.")
    }
}

impl PortReport {
    fn new(traffic: ServiceTraffic, known: &ServiceBackends) -> PortReport {
        let ServiceTraffic { service, figures, backends } = traffic;
        let chosen = known.chosen.get(&service.port);
        let mut all = BTreeMap::new();
        all.extend(chosen.into_iter().flatten().map(|address| (*address, Figures::default())));
        let busy = backends.iter().filter(|it| it.figures.is_active());
        all.extend(busy.map(|it| (it.backend.address(), it.figures)));
        let backends = all.into_iter().map(|(address, figures)| BackendReport {
            address,
            name: known.names.get(&address).cloned().unwrap_or_default(),
            is_chosen: chosen.is_some_and(|it| it.contains(&address)),
            figures,
        });
        let backends = backends.collect();
        let mut port = PortReport { service, figures, backends, findings: Vec::new() };
        port.findings = port.find();
        port
    }
}

/// Only a running shunt has seen any traffic, so no other source will do.
pub(super) async fn ask(query: &Query) -> Result<Reply> {
    control::ask(query).await?.context("no shunt is running here; run this command in shunt's pod")
}

async fn snapshot(service: Option<ObjectKey>) -> Result<Option<Snapshot>> {
    match ask(&Query::Traffic(service)).await? {
        Reply::Traffic(snapshot) => Ok(snapshot),
        _ => bail!("the running shunt answered another question"),
    }
}

pub(super) async fn backends(services: Vec<ObjectKey>) -> Result<Vec<Option<ServiceBackends>>> {
    match ask(&Query::Backends(services)).await? {
        Reply::Backends(backends) => Ok(backends),
        _ => bail!("the running shunt answered another question"),
    }
}
