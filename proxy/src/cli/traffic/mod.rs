//! The running shunt's figures on traffic, with names and findings, for `top` and `explain`.

mod findings;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use anyhow::{Context, Result, bail};
use serde::Serialize;

pub(super) use self::findings::{attempts, main_failure, percent};
use crate::inspect::{Query, Reply, control};
use crate::plan::ServicePortName;
use crate::plan::explain::{EjectedBackend, ServiceBackends};
use crate::state::{BackendName, ObjectKey};
use crate::traffic::{Figures, ServiceTraffic, Snapshot};

pub(super) const TRACKING_IS_OFF: &str =
    "shunt runs with --track-traffic=false, and counts nothing";

type EjectedByPort = BTreeMap<ServicePortName, Vec<EjectedBackend>>;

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
    pub ejected: Vec<EjectedBackend>,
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
    /// The Service ports that have traffic or an ejected backend now. `None` while tracking is off.
    pub(super) async fn of_all() -> Result<Option<TrafficReport>> {
        let Some(snapshot) = snapshot(None).await? else { return Ok(None) };
        // A shunt that still waits for its first lists has no answer, and has ejected nothing.
        let ejected = ejected().await.unwrap_or_default();
        Ok(Some(TrafficReport::new(snapshot, &ServiceBackends::default(), ejected)))
    }

    /// Every port of one Service, with its backends. It has no ports if there is no such Service.
    pub(super) async fn of(key: &ObjectKey) -> Result<Option<TrafficReport>> {
        let Some(snapshot) = snapshot(Some(key.clone())).await? else { return Ok(None) };
        let backends = backends(vec![key.clone()]).await?.pop().flatten().unwrap_or_default();
        let ports = backends.chosen.keys();
        let ports = ports.map(|port| ServicePortName::new(&key.namespace, &key.name, port));
        let mut all = ejected().await?;
        let own = ports.map(|port| all.remove_entry(&port).unwrap_or((port, Vec::new()))).collect();
        Ok(Some(TrafficReport::new(snapshot, &backends, own)))
    }

    /// Each port of `ejected` is reported, with or without traffic.
    fn new(
        snapshot: Snapshot,
        backends: &ServiceBackends,
        mut ejected: EjectedByPort,
    ) -> TrafficReport {
        let Snapshot { window_seconds, is_sampling, services, .. } = snapshot;
        let busy = services.into_iter().map(|it| (ejected.remove(&it.service), it));
        let mut ports = Vec::from_iter(busy.map(|(out, it)| (it, out.unwrap_or_default())));
        ports.extend(ejected.into_iter().map(|(service, out)| {
            let (figures, backends) = Default::default();
            (ServiceTraffic { service, figures, backends }, out)
        }));
        let ports = ports.into_iter().map(|(it, out)| PortReport::new(it, backends, out)).collect();
        TrafficReport { window_seconds, is_sampling, ports }
    }

    pub(super) fn sampling_note(&self) -> Option<&'static str> {
        self.is_sampling.then_some("The figures are estimates: under this load shunt samples.")
    }
}

impl PortReport {
    fn new(
        traffic: ServiceTraffic,
        known: &ServiceBackends,
        ejected: Vec<EjectedBackend>,
    ) -> PortReport {
        let ServiceTraffic { service, figures, backends } = traffic;
        let chosen = known.chosen.get(&service.port);
        let mut all = BTreeMap::new();
        all.extend(chosen.into_iter().flatten().map(|address| (*address, Figures::default())));
        all.extend(ejected.iter().map(|it| (it.address, Figures::default())));
        let busy = backends.iter().filter(|it| it.figures.is_active());
        all.extend(busy.map(|it| (it.backend.address(), it.figures)));
        let backends = all.into_iter().map(|(address, figures)| BackendReport {
            address,
            name: known.names.get(&address).cloned().unwrap_or_default(),
            is_chosen: chosen.is_some_and(|it| it.contains(&address)),
            figures,
        });
        let backends = backends.collect();
        let mut port = PortReport { service, figures, backends, ejected, findings: Vec::new() };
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

async fn ejected() -> Result<EjectedByPort> {
    match ask(&Query::Ejected).await? {
        Reply::Ejected(ports) => Ok(ports.into_iter().collect()),
        _ => bail!("the running shunt answered another question"),
    }
}

pub(super) async fn backends(services: Vec<ObjectKey>) -> Result<Vec<Option<ServiceBackends>>> {
    match ask(&Query::Backends(services)).await? {
        Reply::Backends(backends) => Ok(backends),
        _ => bail!("the running shunt answered another question"),
    }
}
