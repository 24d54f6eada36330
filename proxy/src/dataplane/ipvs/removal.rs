//! Removes what shunt's or kube-proxy's ipvs mode left, once their iptables rules have gone.
//!
//! A virtual server has no name or comment. Each proxy's own sets tell which ones it made.

use std::collections::BTreeSet;

use anyhow::Result;
use itertools::{Itertools, iproduct};

use super::edits::{Edit, Edits};
use super::kernel::{self, Kernel};
use super::state::{Entry, Fixture, Member, Set, SetName, Shape, State};
use crate::config::DataplaneSettings;
use crate::dataplane::xtables::all_of;
use crate::net::{Family, Protocol};
use crate::plan::Frontend;

/// kube-proxy's sets of virtual servers, by their names without the family's prefix.
const SERVER_SETS: [&str; 5] =
    ["CLUSTER-IP", "EXTERNAL-IP", "EXTERNAL-IP-LOCAL", "LOAD-BALANCER", "NODE-PORT-SCTP-HASH"];
const NODE_PORT_SETS: [(&str, Protocol); 2] =
    [("NODE-PORT-TCP", Protocol::Tcp), ("NODE-PORT-UDP", Protocol::Udp)];
/// How the names of all its sets begin. `KUBE-` alone is no sign: kube-router uses that too.
const SET_STEMS: [&str; 7] = [
    "CLUSTER-IP",
    "EXTERNAL-IP",
    "HEALTH-CHECK-NODE-PORT",
    "IPVS-IPS",
    "LOAD-BALANCER",
    "LOOP-BACK",
    "NODE-PORT-",
];

pub(crate) fn remove_ours(_settings: &DataplaneSettings) -> Result<()> {
    if !kernel::has_ipvs() {
        return Ok(());
    }
    let mut kernel = Kernel::open()?;
    let sets = kernel.set_names()?.into_iter().filter(|name| name.starts_with(SetName::PREFIX));
    let sets = sets.collect_vec();
    let mut state = kernel.read(|_| false)?;
    let is_steering = |fixture: &Fixture| matches!(fixture, Fixture::Steering(..));
    if sets.is_empty() && !state.fixtures.iter().any(is_steering) {
        return Ok(());
    }
    // The link takes its addresses with it, and a set its entries.
    state.entries.clear();
    let mut edits = Edits::between(&state, &State::default()).closing;
    edits.retain(|edit| !matches!(edit, Edit::Unbind(_)));
    edits.push(Edit::Destroy(Fixture::Link));
    let removed = kernel.write(&edits);
    all_of([removed].into_iter().chain(sets.iter().map(|name| kernel.destroy_set(name))))
}

/// Leaves the link and the servers that a running ipvs mode of ours has adopted.
pub(crate) fn remove_kube_proxy(settings: &DataplaneSettings) -> Result<()> {
    if !kernel::has_ipvs() {
        return Ok(());
    }
    let mut kernel = Kernel::open()?;
    let names = kernel.set_names()?;
    let theirs = |name: &&String| {
        let mut stems = iproduct!(Family::ALL, SET_STEMS);
        stems.any(|(family, stem)| name.starts_with(&kube_proxy_set(family, stem)))
    };
    let sets = names.iter().filter(theirs).collect_vec();
    let mut edits = Vec::new();
    if !sets.is_empty() {
        let ours = kernel.read_sets()?.entries;
        let excluded = &settings.ipvs.exclude_cidrs;
        let servers = kube_proxy_servers(&mut kernel, &names)?
            .filter(|server| !ours.contains(&Entry::of_server(Set::Servers, *server)))
            .filter(|server| !excluded.iter().any(|range| range.contains(&server.ip)));
        edits.extend(servers.map(Edit::RemoveServer));
    }
    if !names.iter().any(|name| name.starts_with(SetName::PREFIX)) {
        edits.push(Edit::Destroy(Fixture::Link));
    }
    let removed = kernel.write(&edits);
    all_of([removed].into_iter().chain(sets.iter().map(|name| kernel.destroy_set(name))))
}

/// Those in its sets, and those at its addresses: stopped in mid-sync, it leaves some unlisted.
fn kube_proxy_servers(
    kernel: &mut Kernel,
    existing: &BTreeSet<String>,
) -> Result<impl Iterator<Item = Frontend> + use<>> {
    let mut listed = BTreeSet::new();
    for family in Family::ALL {
        let name = |stem| existing.get(&kube_proxy_set(family, stem));
        for name in SERVER_SETS.into_iter().filter_map(name) {
            listed.extend(kernel.set_members(name, Shape::Server, family)?);
        }
        for (stem, protocol) in NODE_PORT_SETS {
            let Some(name) = name(stem) else { continue };
            let node_port = |port| Member::Server(Frontend::node_port(family, port, protocol));
            listed.extend(kernel.set_ports(name)?.into_iter().map(node_port));
        }
    }
    let addresses = kernel.read_addresses()?;
    let servers = kernel.list_servers()?.into_iter().map(|(server, _)| server);
    Ok(servers.filter(move |server| {
        let node_port = Frontend::node_port(server.family(), server.port, server.protocol);
        [*server, node_port].into_iter().any(|it| listed.contains(&Member::Server(it)))
            || addresses.get(&server.ip).is_some_and(|holding| holding.bound && holding.local)
    }))
}

fn kube_proxy_set(family: Family, stem: &str) -> String {
    match family {
        Family::V4 => format!("KUBE-{stem}"),
        Family::V6 => format!("KUBE-6-{stem}"),
    }
}
