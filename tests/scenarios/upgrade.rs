//! Starting over the last release, under traffic. `cargo xtask setup` builds it.

use std::fs;

use anyhow::{Context, Result, ensure};
use itertools::{Itertools, iproduct};
use shunt_lab::{
    Family, Flow, Lab, Listener, Mode, Pair, Probe, Program, Scenario, Service, Source, eventually,
    scenario, tools,
};

use crate::idle_connections::stay_established;
use crate::schedulers::scheduled;

pub fn all() -> Vec<Scenario> {
    [
        scenario!(an_upgrade_loses_nothing).always_in(&Mode::ALL),
        scenario!(an_upgrade_loses_nothing_beside_a_forward_policy_of_drop)
            .modes(&Mode::WITHOUT_IPVS)
            .always_in(&[Mode::Ebpf]),
        scenario!(an_upgrade_into_another_mode_removes_the_old_fast_path).modes(&[Mode::Nftables]),
        scenario!(the_cgroup_root_setting_is_still_accepted).modes(&[Mode::Ebpf]),
    ]
    // Each upgrade has traffic in both families at once.
    .map(|it| it.family(Family::V4).source(Source::Manifests).unstarted().shunt_only())
    .into()
}

fn an_upgrade_loses_nothing(lab: &Lab) -> Result<()> {
    upgrade_from(lab, lab.mode())
}

fn an_upgrade_loses_nothing_beside_a_forward_policy_of_drop(lab: &Lab) -> Result<()> {
    for family in Family::BOTH {
        lab.node_a.run(&format!("{} -w -P FORWARD DROP", lab.mode().iptables(family)))?;
    }
    upgrade_from(lab, lab.mode())
}

fn an_upgrade_into_another_mode_removes_the_old_fast_path(lab: &Lab) -> Result<()> {
    upgrade_from(lab, Mode::Ebpf)
}

/// Runs the last release in `old_mode`, and then this build in the lab's mode.
fn upgrade_from(lab: &Lab, old_mode: Mode) -> Result<()> {
    let released = tools::released_shunt()?;
    ensure!(released.exists(), "the last release is not built; `cargo xtask setup` builds it");
    let (pods, all_pods) = ([&lab.a1, &lab.b1], [&lab.a1, &lab.a2, &lab.b1, &lab.b2]);
    let web = lab.service("web").dual_stack().type_node_port().endpoints(pods);
    let sticky = lab.service("sticky").dual_stack().affinity(600).endpoints(all_pods);
    let quiet = lab.service("quiet").dual_stack().type_node_port().endpoints([&lab.a2]);
    let quiet = quiet.ports(&Listener::SERVICE_PORTS);
    // The release ignores the annotation, so the upgrade changes the way of picking.
    let level = scheduled(lab, "level", "least-connections").dual_stack().endpoints(pods);
    lab.put(&[&web, &sticky, &quiet, &level])?;
    lab.restart(&lab.launch().program(Program::At(released)).mode(old_mode))?;
    lab.proxy.await_fast_path()?;

    let idle: Vec<_> = in_each_family(&quiet).iter().map(|it| go_idle(lab, it)).try_collect()?;
    let mut held = Vec::new();
    if old_mode == Mode::Ebpf {
        for web in in_each_family(&web) {
            held.push(translated_at_connect(lab, &lab.pod.tcp(web.cluster_ip()))?);
        }
        ensure!(!lab.node_a.cgroup_programs()?.is_empty(), "the release has no cgroup program");
    }
    let pinned = lab.probes(&lab.clients(), &in_each_family(&sticky).map(|it| it.cluster_ip()));
    let pins = || pinned.iter().map(|it| Ok(it.answer()?.server)).collect::<Result<Vec<_>>>();
    let pins_before = pins()?;
    let probes = in_each_family(&web).into_iter().flat_map(|web| {
        let (inside, outside) = (web.cluster_ip(), web.node_port(&lab.node_a));
        [lab.pod.tcp(inside), lab.pod.udp(inside), lab.node_a.tcp(inside), lab.outside.tcp(outside)]
    });
    let probes = probes.chain([lab.pod.tcp(level.cluster_ip())]);
    let traffic: Vec<_> = probes.map(|probe| probe.keep_reaching(&pods)).try_collect()?;
    traffic.iter().try_for_each(|it| it.let_run(2))?;

    lab.restart(lab.launch())?;
    lab.proxy.await_fast_path()?;
    old_fast_path_is_gone(lab)?;
    traffic.into_iter().try_for_each(|it| it.finish()?.flawless().map(drop))?;
    held.iter_mut().try_for_each(|flow| flow.warm_up().map(drop))?;
    let pins_after = pins()?;
    ensure!(pins_after == pins_before, "pinned to {pins_before:?}, but sent to {pins_after:?}");
    idle.iter().try_for_each(|pairs| stay_established(lab, pairs))?;

    // No rule of the release outranks the new ones.
    lab.apply(&web.endpoints([&lab.a2]))?;
    iproduct!(in_each_family(&web), lab.clients())
        .try_for_each(|(web, client)| client.tcp(web.cluster_ip()).reaches(&[&lab.a2]).map(drop))
}

fn in_each_family(service: &Service) -> [Service; 2] {
    Family::BOTH.map(|family| service.families(&[family]))
}

/// Connections that were busy. In ebpf mode, the pod's second one is translated at `connect`.
fn go_idle(lab: &Lab, service: &Service) -> Result<Vec<Pair>> {
    let listener = Listener::on(&[&lab.a2], service.family())?;
    let from_pod = lab.pod.tcp(service.cluster_ip());
    let probes = [&from_pod, &from_pod, &lab.outside.tcp(service.node_port(&lab.node_a))];
    let pairs: Vec<_> = probes.into_iter().map(|probe| listener.connect(probe)).try_collect()?;
    pairs.iter().try_for_each(|pair| lab.proxy.speeds_up(pair))?;
    Ok(pairs)
}

/// A connection that the release's cgroup program sent straight to a backend.
fn translated_at_connect(lab: &Lab, probe: &Probe) -> Result<Flow> {
    let count = || lab.proxy.metric("shunt_fast_path_connects_total");
    eventually(|| {
        let before = count()?;
        let mut flow = probe.open()?;
        ensure!(count()? > before, "the release left {probe} to netfilter");
        flow.ask()?;
        Ok(flow)
    })
}

fn old_fast_path_is_gone(lab: &Lab) -> Result<()> {
    eventually(|| {
        let programs = lab.node_a.cgroup_programs()?;
        ensure!(programs.is_empty(), "the cgroup programs {programs:?} are still attached");
        let pins = lab.node_a.inspect("find /sys/fs/bpf -path */shunt/v[12]*")?;
        ensure!(pins.is_empty(), "still pinned: {pins}");
        let programs = lab.node_a.tcx_programs("wan0")?;
        let expected = usize::from(lab.proxy.has_fast_path());
        ensure!(programs.len() <= expected, "wan0 has the tcx programs {programs:?}");
        Ok(())
    })
}

fn the_cgroup_root_setting_is_still_accepted(lab: &Lab) -> Result<()> {
    let config = lab.folder().join("config");
    fs::write(
        &config,
        "apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: ebpf
conntrack: {maxPerCore: 0}
shunt: {ebpfCgroupRoot: /sys/fs/cgroup}
",
    )?;
    for flag in
        ["--ebpf-cgroup-root=/sys/fs/cgroup".into(), format!("--config={}", config.display())]
    {
        lab.restart(&lab.launch().flags([&flag])).with_context(|| flag.clone())?;
        lab.proxy.await_fast_path()?;
        let connects = lab.proxy.metric("shunt_fast_path_connects_total")?;
        ensure!(connects == 0.0, "{connects} connects were translated");
        ensure!(lab.node_a.cgroup_programs()?.is_empty(), "{flag} attached a program");
    }
    let log = lab.proxy.log().to_lowercase();
    ensure!(!log.contains("unknown"), "the setting is not known");
    Ok(())
}
