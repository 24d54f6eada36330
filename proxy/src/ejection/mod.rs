//! Ejection: from the outcomes of connections to the backends that the plan should avoid.
//!
//! This is the sync thread's side. It tells the watcher which pools to judge, and takes its rulings.

mod handshake;
mod judge;
mod report;
mod watcher;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use self::judge::Verdict;
use self::report::Reporter;
use self::watcher::Watcher;
use crate::net::Family;
use crate::plan::{
    Action, Backends, Change, Direct, Ejection, Frontend, Planner, Pool, Route, RouteChange,
    ServicePortName,
};
use crate::state::{Cluster, Notice, ObjectKey};
use crate::traffic::Follower;

/// One judge serves all pools of a Service port in a family.
type PortKey = (Arc<ServicePortName>, Family);

/// The frontends of a port whose outside clients are forwarded directly.
type DirectFrontends = BTreeMap<Frontend, Arc<Direct>>;

/// A change to the backends of a port that are out.
pub(crate) struct Ruling {
    port: PortKey,
    /// All of them, latest first.
    ejections: Vec<Ejection>,
    verdicts: Vec<Verdict>,
}

/// Serves one planner. Its ejections end with it.
pub(crate) struct Ejector {
    ports: FxHashMap<PortKey, WatchedPort>,
    members: UnboundedSender<(PortKey, Backends, DirectFrontends)>,
    rulings: UnboundedReceiver<Ruling>,
    follower: Follower,
    reporter: Reporter,
}

struct WatchedPort {
    service: ObjectKey,
    routes: BTreeMap<Frontend, Route>,
}

impl Ejector {
    pub(crate) fn start() -> Result<Ejector> {
        let (members, new_members) = mpsc::unbounded_channel();
        let (new_rulings, rulings) = mpsc::unbounded_channel();
        let mut watcher =
            Watcher::new(new_members, new_rulings).context("cannot open ctnetlink")?;
        let follower = Follower::new(move |outcomes| watcher.observe(outcomes));
        let (ports, reporter) = (FxHashMap::default(), Reporter::new());
        Ok(Ejector { ports, members, rulings, follower, reporter })
    }

    /// Call with every change that `planner` makes.
    pub(crate) fn planned(&mut self, change: &Change, planner: &mut Planner) {
        let (mut touched, mut ports_changed) = (FxHashSet::default(), false);
        for RouteChange { frontend, old, new } in &change.routes {
            let key = |route: &Route| (Arc::clone(&route.service), frontend.family());
            let is_watched = |route: &&Route| watched_pools(route).next().is_some();
            if let Some(key) = old.as_ref().filter(is_watched).map(key) {
                self.ports.entry(key.clone()).and_modify(|port| drop(port.routes.remove(frontend)));
                touched.insert(key);
            }
            if let Some(route) = new.as_ref().filter(is_watched)
                && let Some(service) = planner.owner_of(frontend)
            {
                let port = self.ports.entry(key(route)).or_insert_with(|| {
                    ports_changed = true;
                    WatchedPort { service: service.clone(), routes: BTreeMap::new() }
                });
                port.routes.insert(*frontend, route.clone());
                touched.insert(key(route));
            }
        }
        for key in touched {
            let members = self.ports.get(&key).map(WatchedPort::members).unwrap_or_default();
            if members.is_empty() {
                ports_changed = true;
                self.ports.remove(&key);
                planner.set_ejections(&key.0, key.1, Vec::new());
                report::forget(&key.0, planner);
            }
            let direct = self.ports.get(&key).map(WatchedPort::direct).unwrap_or_default();
            let _ = self.members.send((key, members, direct));
        }
        if ports_changed {
            self.follower.follow(self.ports.keys().map(|(port, _)| Arc::clone(port)));
        }
    }

    /// Waits for the next rulings. Cancel-safe.
    pub(crate) async fn rulings(&mut self) -> Vec<Ruling> {
        let mut rulings = Vec::new();
        if self.rulings.recv_many(&mut rulings, usize::MAX).await == 0 {
            std::future::pending().await
        }
        rulings
    }

    /// Hands `rulings` to the planner, and returns the Services that it must plan again.
    pub(crate) fn enact(&self, rulings: &[Ruling], planner: &mut Planner) -> Vec<ObjectKey> {
        let enact = |Ruling { port, ejections, .. }: &Ruling| {
            let service = self.ports.get(port)?.service.clone();
            planner.set_ejections(&port.0, port.1, ejections.clone());
            Some(service)
        };
        rulings.iter().filter_map(enact).collect()
    }

    /// Logs and counts `rulings`, and returns the Events to send.
    pub(crate) fn report(
        &mut self,
        rulings: &[Ruling],
        cluster: &Cluster,
        planner: &Planner,
    ) -> Vec<Notice> {
        let report = |ruling: &Ruling| {
            let service = &self.ports.get(&ruling.port)?.service;
            Some(self.reporter.report(ruling, service, cluster, planner))
        };
        rulings.iter().filter_map(report).flatten().collect()
    }
}

impl WatchedPort {
    fn direct(&self) -> DirectFrontends {
        self.routes.iter().filter_map(|(at, route)| Some((*at, route.direct.clone()?))).collect()
    }

    fn members(&self) -> Backends {
        let pools = self.routes.values().flat_map(watched_pools).unique_by(|pool| pool.id.is_local);
        pools.flat_map(Pool::all_backends).sorted_unstable().dedup().collect()
    }
}

fn watched_pools(route: &Route) -> impl Iterator<Item = &Pool> {
    let pools = route.outside.iter().chain([&route.action]).filter_map(Action::pool);
    pools.filter(|pool| pool.balancing.ejects)
}
