//! Entering and leaving ipvs mode under traffic.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use itertools::iproduct;
use shunt_lab::Mode::{Ebpf, Iptables, Ipvs, Nftables};
use shunt_lab::{
    Family, Lab, Launch, Program, Scenario, Service, Source, Tally, eventually, scenario,
};

use crate::ipvs::{clean_up, node_state, saved};

pub fn all() -> Vec<Scenario> {
    // Each sends traffic in both families at once. Its own family picks the guest.
    let once = |scenario: Scenario, family| {
        scenario.modes(&[Ipvs]).family(family).unstarted().shunt_only()
    };
    vec![
        once(scenario!(between_ipvs_and_each_other_mode), Family::V6),
        once(scenario!(from_kube_proxys_ipvs_mode_and_back), Family::V4).source(Source::Mock),
        once(scenario!(from_kube_proxys_ipvs_mode_to_nftables_within_exclude_cidrs), Family::V6)
            .source(Source::Mock),
    ]
}

fn kube_proxy() -> Launch {
    Launch::new(Program::KubeProxy, Ipvs).flags(["--kube-api-content-type=application/json"])
}

fn published(lab: &Lab) -> Result<Service> {
    let web = lab.service("web").dual_stack().type_load_balancer().endpoints([&lab.a1, &lab.b1]);
    lab.put(&web)?;
    Ok(web)
}

/// kube-proxy writes its sets and its servers at different times, so a stop between the two
/// leaves a server that no set lists. Returns that server.
fn stop_in_mid_sync(lab: &Lab, web: &Service) -> Result<SocketAddr> {
    lab.proxy.stop()?;
    let server = SocketAddr::new(web.cluster_ip().ip(), 81);
    lab.node_a.run(&format!("ipvsadm -A -t {server} -s rr"))?;
    Ok(server)
}

/// Restarts the proxy as `next` under traffic, and waits until `is_left` accepts no part of the
/// node's state. No new connection may fail. Returns the tallies, for the established ones.
fn switch(
    lab: &Lab,
    web: &Service,
    next: &Launch,
    is_left: impl Fn(&str) -> bool,
) -> Result<Vec<Tally>> {
    let mut traffic = Vec::new();
    let [one, other] = [lab.family, lab.family.other()].map(|family| web.families(&[family]));
    for probe in [lab.pod.tcp(one.cluster_ip()), lab.outside.tcp(other.load_balancer())] {
        traffic.push(probe.keep_reaching(&[&lab.a1, &lab.b1])?);
    }
    lab.restart(next)?;
    eventually(|| {
        let left = node_state(lab)?.into_iter().find(|line| is_left(line));
        ensure!(left.is_none(), "left behind: {left:?}");
        Ok(())
    })?;
    let tallies: Vec<Tally> = traffic.into_iter().map(|it| it.finish()).collect::<Result<_>>()?;
    for Tally { failed, .. } in &tallies {
        ensure!(failed.is_empty(), "on the way to {} mode: {failed:?}", next.mode);
    }
    Ok(tallies)
}

fn none_broke(tallies: &[Tally]) -> Result<()> {
    tallies.iter().try_for_each(|tally| tally.flawless().map(drop))
}

/// No old rule or server outranks the running proxy's.
fn follows_a_change(lab: &Lab, web: &Service) -> Result<()> {
    lab.apply(&web.endpoints([&lab.a2]))?;
    for (family, client) in iproduct!(Family::BOTH, lab.clients()) {
        let answer = client.tcp(web.families(&[family]).cluster_ip()).answer()?;
        ensure!(answer.is_from(&lab.a2), "{} reached {}", client.name(), answer.server);
    }
    lab.apply(web)
}

/// IPVS's connections end with its servers, so only those that enter the mode must survive.
fn between_ipvs_and_each_other_mode(lab: &Lab) -> Result<()> {
    let bare = node_state(lab)?;
    let web = published(lab)?;
    lab.restart(lab.launch())?;
    for mode in [Iptables, Nftables, Ebpf] {
        switch(lab, &web, &lab.launch().mode(mode), |line| !bare.iter().any(|it| it == line))?;
        none_broke(&switch(lab, &web, lab.launch(), |_| false)?)?;
        follows_a_change(lab, &web)?;
    }
    Ok(())
}

fn from_kube_proxys_ipvs_mode_and_back(lab: &Lab) -> Result<()> {
    let web = published(lab)?;
    let gone = lab.service("gone").dual_stack().type_node_port().endpoints([&lab.a1]);
    lab.put(&gone)?;
    lab.restart(&kube_proxy())?;
    let unlisted = stop_in_mid_sync(lab, &web)?;
    lab.remove(&gone)?;

    let mut stale =
        Family::BOTH.map(|family| gone.families(&[family]).frontends(&lab.node_a)).concat();
    stale.push(unlisted);
    let is_left = |line: &str| {
        line.starts_with("KUBE-")
            || stale.iter().any(|server| line.contains(&format!(" {server} ")))
    };
    none_broke(&switch(lab, &web, lab.launch(), is_left)?)?;
    follows_a_change(lab, &web)?;

    none_broke(&switch(lab, &web, &kube_proxy(), |_| false)?)?;
    follows_a_change(lab, &web)
}

fn from_kube_proxys_ipvs_mode_to_nftables_within_exclude_cidrs(lab: &Lab) -> Result<()> {
    let bare = node_state(lab)?;
    let web = published(lab)?;
    let spared = lab.service("spared").endpoints([&lab.a1]);
    lab.put(&spared)?;
    lab.restart(&kube_proxy())?;
    stop_in_mid_sync(lab, &web)?;

    let server = format!(" {} ", spared.cluster_ip());
    let exclusion =
        format!("--ipvs-exclude-cidrs={}", ipnet::IpNet::from(spared.cluster_ip().ip()));
    let is_left = |line: &str| !bare.iter().any(|it| it == line) && !line.contains(&server);
    switch(lab, &web, &lab.launch().mode(Nftables).flags([&exclusion]), is_left)?;
    follows_a_change(lab, &web)?;

    lab.proxy.stop()?;
    clean_up(lab, &[&exclusion])?;
    ensure!(saved(lab)?.iter().any(|line| line.contains(&server)), "an excluded server has gone");
    Ok(())
}
