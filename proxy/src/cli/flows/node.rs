//! What the running shunt adds to conntrack's view of a flow.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::reasons::{NO_FAST_PATH, NOT_FORWARDED, NOT_RUNNING};
use super::row::Row;
use crate::cli::block_on;
use crate::cli::traffic::{ask, backends};
use crate::config::Mode;
use crate::dataplane::ebpf::FlowPath;
use crate::inspect::{Frontends, Query, Reply};
use crate::plan::explain::ServiceBackends;
use crate::plan::{Frontend, ServicePortName};
use crate::state::ObjectKey;
use crate::traffic::Flow;

/// So few keep the proxy for a few milliseconds.
pub(super) const FLOWS_A_QUERY: usize = 200;
const SERVICES_A_QUERY: usize = 50;
const FRESH_FOR: Duration = Duration::from_millis(500);
/// Another pod may have a backend's address by then.
const STALE_AFTER: Duration = Duration::from_secs(10);

pub(super) struct Node {
    frontends: Frontends,
    backends: FxHashMap<ObjectKey, ServiceBackends>,
    asked: Instant,
}

impl Node {
    pub(super) fn ask() -> Result<Node> {
        let Reply::Frontends(frontends) = block_on(ask(&Query::Frontends))? else {
            bail!("the running shunt answered another question");
        };
        Ok(Node { frontends, backends: FxHashMap::default(), asked: Instant::now() })
    }

    pub(super) fn mode(&self) -> Mode {
        self.frontends.mode
    }

    pub(super) fn mark(&self) -> u32 {
        self.frontends.connection_mark
    }

    pub(super) fn services(&self) -> impl Iterator<Item = &ServicePortName> {
        self.frontends.services.iter().map(|(_, service)| &**service)
    }

    /// `None` for a flow of no Service.
    pub(super) fn row(&self, flow: Flow) -> Option<Row> {
        let Frontends { services, addresses, .. } = &self.frontends;
        let find = |frontend| services.binary_search_by_key(&frontend, |it| it.0).ok();
        let dialled @ Frontend { ip, port, protocol } = flow.frontend;
        let node_port = Frontend::node_port(dialled.family(), port, protocol);
        let is_at_node = || ip.is_loopback() || addresses.contains(&ip);
        let index = find(dialled).or_else(|| find(node_port).filter(|_| is_at_node()))?;
        let service = Arc::clone(&services[index].1);
        Some(Row { flow, service, name: Default::default(), path: None })
    }

    /// Asks again if the cluster seems to have changed. A failure leaves what is known.
    pub(super) fn refresh_for(&mut self, flows: &[Flow]) {
        let is_known = |flow: &Flow| {
            self.row(*flow).is_some_and(|row| {
                let known = self.backends.get(&row.key());
                known.is_none_or(|it| it.names.contains_key(&flow.backend.address()))
            })
        };
        let age = self.asked.elapsed();
        if flows.iter().any(|it| age >= STALE_AFTER || !is_known(it)) {
            // The flows of a deleted Service stay unknown, and must not keep the proxy busy.
            std::thread::sleep(FRESH_FOR.saturating_sub(age));
            self.asked = Instant::now();
            Node::ask().into_iter().for_each(|fresh| *self = fresh);
        }
    }

    pub(super) fn name(&mut self, rows: &mut [Row]) -> Result<()> {
        let unknown = rows.iter().map(Row::key).filter(|it| !self.backends.contains_key(it));
        for services in unknown.unique().collect_vec().chunks(SERVICES_A_QUERY) {
            let found = block_on(backends(services.into()))?.into_iter();
            self.backends
                .extend(services.iter().cloned().zip(found.map(Option::unwrap_or_default)));
        }
        for row in rows {
            let known = self.backends.get(&row.key());
            let name = known.and_then(|it| it.names.get(&row.flow.backend.address()));
            row.name = name.cloned().unwrap_or_default();
        }
        Ok(())
    }

    /// Adds names and paths.
    pub(super) fn describe(&mut self, rows: &mut [Row]) -> Result<()> {
        self.name(rows)?;
        let slow = |reason: &str| FlowPath { reason: Some(reason.into()), ..FlowPath::default() };
        let mut to_ask = Vec::new();
        for row in rows.iter_mut().filter(|row| !row.flow.has_ended()) {
            let client = row.flow.client.ip();
            if self.mode() != Mode::Ebpf {
                row.path = Some(slow(NO_FAST_PATH));
            } else if client.is_loopback() || self.frontends.addresses.contains(&client) {
                row.path = Some(slow(NOT_FORWARDED));
            } else {
                to_ask.push(row);
            }
        }
        for rows in to_ask.chunks_mut(FLOWS_A_QUERY) {
            let flows = rows.iter().map(|row| (row.flow.client, row.flow.frontend)).collect();
            let Reply::FlowPaths(paths) = block_on(ask(&Query::FlowPaths(flows)))? else {
                bail!("the running shunt answered another question");
            };
            let paths = paths.unwrap_or_else(|| vec![slow(NOT_RUNNING); rows.len()]);
            rows.iter_mut().zip(paths).for_each(|(row, path)| row.path = Some(path));
        }
        Ok(())
    }
}
