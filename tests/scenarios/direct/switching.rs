//! Into direct forwarding and out of it: by the annotation, by the mode, and by an upgrade.

use anyhow::{Result, ensure};
use itertools::Itertools;
use shunt_lab::{Lab, Mode, Network, Program, Scenario, Source, patience, scenario, tools};

use super::Held;
use crate::commands::shunt;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(turning_it_on_and_off_keeps_connections),
        scenario!(explain_and_preflight_say_what_a_nodes_mode_does).source(Source::Api),
    ]
}

pub fn from_the_last_release() -> Vec<Scenario> {
    vec![scenario!(an_upgrade_node_by_node_loses_nothing).source(Source::Manifests)]
}

fn turning_it_on_and_off_keeps_connections(lab: &Lab) -> Result<()> {
    let (edge, pods) = (lab.edge(&lab.node_a)?, [&lab.a1, &lab.b1, &lab.b2]);
    let on = lab.direct_service("web").endpoints(pods);
    let off = on.annotation("shunt/forwarding", "nat");
    let probes = edge.probes(on.load_balancer());
    lab.apply(&off)?;
    let traffic: Vec<_> = probes.iter().map(|it| it.keep_reaching(&pods)).try_collect()?;

    lab.apply(&on)?;
    lab.proxy.await_direct(4)?;
    probes[0].reaches(&pods)?.source_kept()?;
    let mut direct = Held::open(&probes[..1], 10)?;

    lab.apply(&off)?;
    direct.go_on()?;
    for probe in &probes {
        probe.reaches(&pods)?.masqueraded_by(&lab.node_a)?;
    }
    ensure!(lab.proxy.direct_packets("turned_off")? > 0, "the reason is not counted");
    traffic.into_iter().try_for_each(|it| it.finish()?.flawless().map(drop))?;

    lab.delete(&off)?;
    keeps_no_pins(lab)
}

fn keeps_no_pins(lab: &Lab) -> Result<()> {
    let pins = lab.node_a.inspect("ls -R /sys/fs/bpf")?;
    ensure!(!pins.contains("direct_"), "the node keeps {pins}");
    Ok(())
}

fn explain_and_preflight_say_what_a_nodes_mode_does(lab: &Lab) -> Result<()> {
    let edge = lab.edge(&lab.node_a)?;
    let web = lab.direct_service("web").endpoints([&lab.b1]);
    let near = lab.direct_service("near").endpoints([&lab.a1]);
    let (frontend, probes) = (web.load_balancer(), edge.probes(web.load_balancer()));
    let start_b = |mode| {
        lab.proxy_b.stop()?;
        lab.proxy_b.start(&lab.launch().mode(mode))?;
        lab.sync()
    };
    let explain = |more| shunt(lab, &format!("explain {frontend} {more}"));
    let preflight = |mode| {
        let pods = Network::cluster_cidr(lab.family);
        shunt(lab, &format!("preflight --proxy-mode={mode} --cluster-cidr={pods}"))
    };

    start_b(Mode::Nftables)?;
    lab.apply(&[&web, &near])?;
    for probe in &probes {
        probe.reaches(&[&lab.b1])?.masqueraded_by(&lab.node_a)?;
    }
    explain("")?.says(&["forwarding direct", "by NAT", "not ready for direct forwarding"])?;
    let mut kept = Held::open(&probes, 2)?;

    start_b(Mode::Ebpf)?;
    lab.proxy.await_direct(2)?;
    kept.go_on()?;
    probes.iter().try_for_each(|it| it.reaches(&[&lab.b1])?.source_kept().map(drop))?;
    let answer = explain("-o json")?.json()?;
    let is_ready = answer["not_ready_for_direct"].as_array().is_some_and(Vec::is_empty);
    ensure!(is_ready && answer["direct"] == true && answer["masquerade"] == false, "{answer}");

    kept.0.append(&mut Held::open(&edge.probes(near.load_balancer()), 2)?.0);
    let mut lost = probes[0].open()?;
    lost.ask()?;
    preflight("nftables")?.fails()?.says(&["Direct forwarding ends", &frontend.to_string()])?;
    lab.restart(&lab.launch().mode(Mode::Nftables))?;
    probes[0].reaches(&[&lab.b1])?.masqueraded_by(&lab.node_a)?;
    kept.go_on()?;
    ensure!(lost.exchange(0, 0, patience() / 20).answer().is_err(), "preflight was wrong");
    keeps_no_pins(lab)?;
    preflight("ebpf")?.fails()?.says(&["Direct forwarding begins", &frontend.to_string()])?;
    Ok(())
}

/// The release ignores the annotation, and uses NAT.
fn an_upgrade_node_by_node_loses_nothing(lab: &Lab) -> Result<()> {
    let (edge, pods) = (lab.edge(&lab.node_a)?, [&lab.a1, &lab.b1, &lab.b2]);
    let web = lab.direct_service("web").endpoints(pods);
    let probes = edge.probes(web.load_balancer());
    let released = lab.launch().program(Program::At(tools::released_shunt()?));
    let proxies = [&lab.proxy, &lab.proxy_b];
    proxies.iter().try_for_each(|proxy| proxy.start(&released))?;
    lab.apply(&web)?;
    let mut held = Held::open(&probes, 10)?;
    let traffic: Vec<_> = probes.iter().map(|it| it.keep_reaching(&pods)).try_collect()?;

    for proxy in proxies {
        proxy.stop()?;
        proxy.start(lab.launch())?;
        lab.sync()?;
        held.go_on()?;
    }
    lab.proxy.await_direct(4)?;
    held.go_on()?;
    probes.iter().try_for_each(|it| it.reaches(&pods)?.source_kept().map(drop))?;
    traffic.into_iter().try_for_each(|it| it.finish()?.flawless().map(drop))?;

    lab.proxy.stop()?;
    let cleanup = lab.node_a.output(lab.proxy.command(&lab.launch().flags(["--cleanup"]))?)?;
    ensure!(cleanup.status.success(), "{cleanup:?}");
    keeps_no_pins(lab)
}
