//! `shunt preflight` beside a real kube-proxy, checked against packets before and after a take-over.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use itertools::{Itertools, iproduct};
use serde_json::Value;
use shunt_lab::{
    Family, Lab, Launch, Mode, Network, Outcome, Probe, Program, Scenario, Service, Source,
    scenario,
};

use crate::commands::shunt;

/// The lab's mode is kube-proxy's here.
const KUBE_PROXY_MODES: [Mode; 3] = [Mode::Iptables, Mode::IptablesLegacy, Mode::Nftables];

pub fn all() -> Vec<Scenario> {
    let beside_kube_proxy = |scenario: Scenario| scenario.modes(&KUBE_PROXY_MODES);
    let in_ipvs_mode = |scenario: Scenario| scenario.modes(&[Mode::Ipvs]);
    [
        beside_kube_proxy(scenario!(lists_what_default_settings_would_change)),
        beside_kube_proxy(scenario!(lists_what_the_same_settings_would_change)),
        beside_kube_proxy(scenario!(lists_what_dropping_unusual_settings_would_change)),
        in_ipvs_mode(scenario!(lists_what_leaving_ipvs_would_change)).costly(),
        scenario!(reads_the_config_file_in_the_proxys_container_and_changes_nothing)
            .modes(&[Mode::Iptables])
            .family(Family::V4),
        scenario!(beside_shunt_it_lists_what_another_mode_would_change)
            .modes(&[Mode::Iptables])
            .family(Family::V4),
        scenario!(names_a_neighbour_that_needs_a_setting)
            .modes(&[Mode::Nftables])
            .family(Family::V4),
    ]
    .map(|scenario| scenario.source(Source::Mock).unstarted().shunt_only())
    .into()
}

fn kube_proxy(lab: &Lab, flags: &[&str]) -> Launch {
    let for_the_mock = ["--kube-api-content-type=application/json"];
    lab.launch().program(Program::KubeProxy).flags(for_the_mock.iter().chain(flags))
}

fn lists_what_default_settings_would_change(lab: &Lab) -> Result<()> {
    let next = lab.launch().mode(Mode::Nftables).flags(["--cluster-cidr="]);
    let causes = take_over(lab, &kube_proxy(lab, &[]), &next)?;
    ensure!(causes.contains("pod-detection"), "{causes:?}");
    let had_every_address = lab.mode() != Mode::Nftables;
    ensure!(causes.contains("node-port-addresses") == had_every_address, "{causes:?}");
    Ok(())
}

fn lists_what_the_same_settings_would_change(lab: &Lab) -> Result<()> {
    let causes = take_over(lab, &kube_proxy(lab, &[]), lab.launch())?;
    let expected = (lab.mode() != Mode::Nftables).then_some("no-endpoints");
    ensure!(causes.iter().eq(expected), "{causes:?}");
    Ok(())
}

fn lists_what_dropping_unusual_settings_would_change(lab: &Lab) -> Result<()> {
    let unusual = [
        "--masquerade-all",
        "--detect-local-mode=InterfaceNamePrefix",
        "--pod-interface-name-prefix=pod-",
        "--nodeport-addresses=203.0.113.0/24,fd00:203:0:113::/64",
    ];
    let causes = take_over(lab, &kube_proxy(lab, &unusual), lab.launch())?;
    let expected = ["masquerade-all", "node-port-addresses"];
    ensure!(expected.iter().all(|cause| causes.contains(*cause)), "{causes:?}");
    Ok(())
}

fn lists_what_leaving_ipvs_would_change(lab: &Lab) -> Result<()> {
    let causes = take_over(lab, &kube_proxy(lab, &[]), &lab.launch().mode(Mode::Nftables))?;
    ensure!(
        causes.iter().eq(["local-policy-in-ipvs-mode", "no-endpoints", "node-port-addresses"]),
        "{causes:?}"
    );
    Ok(())
}

fn reads_the_config_file_in_the_proxys_container_and_changes_nothing(lab: &Lab) -> Result<()> {
    let web = lab.service("web").type_node_port().endpoints([&lab.a1]);
    lab.put(&web)?;
    shunt(lab, "preflight")?.fails()?.says(&["found neither", "hostPID"])?;

    let config = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n\
        mode: iptables\nclusterCIDR: 10.244.0.0/16\nconntrack: {maxPerCore: 0}\n\
        clientConnection: {contentType: application/json}\n";
    let (volume, mount_point) = (lab.folder().join("volume"), lab.folder().join("mounted"));
    [&volume, &mount_point].into_iter().try_for_each(fs::create_dir)?;
    fs::write(volume.join("conf"), config)?;
    let flag = format!("--config={}/conf", mount_point.display());
    let plain = lab.proxy.command(&kube_proxy(lab, &[&flag]))?;
    let mut contained = std::process::Command::new("unshare");
    contained.args(["--mount", "sh", "-c", r#"mount --bind "$0" "$1" && shift && exec "$@""#]);
    contained.args([&volume, &mount_point]).arg(plain.get_program()).args(plain.get_args());
    contained.envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
    lab.proxy.start_command(contained, lab.mode())?;
    lab.sync()?;

    let before = lab.kernel_state()?;
    let process = format!("kube-proxy in iptables mode (process {})", lab.proxy.pid()?);
    shunt(lab, "preflight")?.succeeds()?.says(&[&process, "No verdict would change."])?;
    shunt(lab, "preflight --proxy-mode=nftables")?.fails()?.says(&[
        "Set nodePortAddresses to [all].",
        &format!("web:tcp-80 {}/tcp", on_secondary_address(lab, &web)),
        "it matches 10.244.0.0/16.",
    ])?;
    let as_advised = "--nodeport-addresses=all --cluster-cidr=10.244.0.0/16";
    let left = shunt(lab, &format!("preflight -o json --proxy-mode=nftables {as_advised}"))?;
    ensure!(causes(&changes(&left.json()?)?).iter().eq(["localhost-node-ports"]), "{}", left.out);
    ensure!(lab.kernel_state()? == before, "preflight changed a rule");
    ensure!(!lab.node_a.inspect("nft list tables")?.contains("shunt"), "preflight made a table");
    Ok(())
}

fn beside_shunt_it_lists_what_another_mode_would_change(lab: &Lab) -> Result<()> {
    let web = lab.service("web").type_node_port().endpoints([&lab.a1]);
    lab.put(&[web.clone(), lab.service("empty").every_frontend()])?;
    let launch = lab.launch().flags(["--kube-api-content-type=application/json"]);
    lab.restart(&launch)?;
    shunt(lab, "preflight")?.succeeds()?.says(&["Now: shunt in iptables mode"])?;
    let closed = on_secondary_address(lab, &web).to_string();
    shunt(lab, "preflight --proxy-mode=ebpf")?.fails()?.says(&[&closed, "not proxied"])?;
    lab.restart(&launch)?;
    ensure!(!lab.proxy.log().contains("took over"), "a restart is no take-over");
    Ok(())
}

fn names_a_neighbour_that_needs_a_setting(lab: &Lab) -> Result<()> {
    lab.restart(&kube_proxy(lab, &[]))?;
    shunt(lab, "preflight")?.succeeds()?;
    lab.node_a.run("nft add table ip calico")?;
    let advice = ["Calico needs a setting", "nftablesMode: Enabled"];
    shunt(lab, "preflight")?.fails()?.says(&advice)?.says(&["No verdict would change."])?;
    lab.restart(lab.launch())?;
    lab.proxy.logged(&advice).map(drop)
}

/// Checks that preflight lists exactly the verdicts that packets then show to change, and that
/// both a preflight without the process and the start itself give that list. Returns the causes.
fn take_over(lab: &Lab, old: &Launch, next: &Launch) -> Result<BTreeSet<String>> {
    let services = services(lab);
    lab.put(&services)?;
    lab.restart(old)?;
    let probes = probes(lab, &services);
    let observe = || -> Result<Vec<Seen>> { probes.values().map(|it| seen(lab, it)).collect() };
    let before = observe()?;

    let predict = || -> Result<Vec<Value>> {
        let mut command = lab.proxy.command(next)?;
        command.args(["preflight", "-o", "json"]);
        let output = lab.node_a.output(command)?;
        let report =
            serde_json::from_slice(&output.stdout).with_context(|| format!("{output:?}"))?;
        let changes = changes(&report)?;
        ensure!(output.status.success() == changes.is_empty(), "{output:?}");
        Ok(changes)
    };
    let predicted = predict()?;
    lab.proxy.stop()?;
    let from_rules = predict()?;
    let odd = predicted
        .iter()
        .zip_longest(&from_rules)
        .find(|it| it.as_ref().left() != it.as_ref().right());
    ensure!(odd.is_none(), "its config and its rules give other lists: {odd:?}");

    lab.proxy.start(next)?;
    lab.proxy.logged(&["took over from kube-proxy"])?;
    let log = lab.proxy.log();
    let logged = log.lines().filter(|line| line.contains("verdict changed: ")).collect_vec();
    ensure!(logged.len() == predicted.len(), "predicted {predicted:#?}\nlogged {logged:#?}");
    let mut listed = BTreeMap::new();
    for (change, line) in predicted.iter().zip(logged) {
        let frontend: SocketAddr = frontend(change)?;
        ensure!(line.contains(&frontend.to_string()), "predicted {change}, but logged {line}");
        for client in change["clients"].as_array().into_iter().flatten() {
            listed.insert((frontend, client.as_str().context("no client")?), change);
        }
    }

    lab.sync()?;
    let mut wrong = Vec::new();
    for (key, (before, after)) in probes.keys().zip(before.iter().zip(observe()?)) {
        let is_right = match listed.get(key) {
            Some(change) => before.is(&change["before"], lab) && after.is(&change["after"], lab),
            None => *before == after,
        };
        let listed = listed.get(key).map(ToString::to_string);
        wrong.extend((!is_right).then(|| format!("{key:?}: {before:?} -> {after:?}; {listed:?}")));
    }
    ensure!(wrong.is_empty(), "packets belie the list:\n{}", wrong.join("\n"));
    Ok(causes(&predicted))
}

fn services(lab: &Lab) -> Vec<Service> {
    let outer = |name| lab.service(name).type_load_balancer();
    let admitted = [lab.outside.ip(lab.family).into(), Network::cluster_cidr(lab.family)];
    vec![
        outer("plain").endpoints([&lab.b1]),
        outer("local-here").external_local().endpoints([&lab.a1, &lab.b1]),
        outer("local-elsewhere").external_local().internal_local().endpoints([&lab.b1]),
        lab.service("internal-elsewhere").internal_local().endpoints([&lab.b1]),
        outer("empty").source_ranges(admitted),
    ]
}

/// By frontend, and by preflight's name for the client.
fn probes(lab: &Lab, services: &[Service]) -> BTreeMap<(SocketAddr, &'static str), Probe> {
    let clients = ["pod", "node", "outside"].into_iter().zip(lab.clients()).collect_vec();
    let mut probes = BTreeMap::new();
    for service in services {
        let mut frontends = service.frontends(&lab.node_a);
        if frontends.contains(&service.load_balancer()) {
            frontends.push(on_secondary_address(lab, service));
            if lab.family == Family::V4 {
                let loopback = SocketAddr::new(lab.family.loopback(), service.node_port_of(80));
                probes.insert((loopback, "node"), lab.node_a.tcp(loopback));
            }
        }
        for (frontend, (name, client)) in iproduct!(frontends, &clients) {
            probes.insert((frontend, *name), client.tcp(frontend));
        }
    }
    let guarded = services.last().map(Service::load_balancer).into_iter();
    let blocked = lab.outside_sources(lab.family)[3];
    probes.extend(guarded.map(|it| ((it, "blocked-source"), lab.outside.tcp(it).from(blocked))));
    probes
}

fn on_secondary_address(lab: &Lab, service: &Service) -> SocketAddr {
    (Network::router_of(&lab.outside).of(lab.family), service.node_port_of(80)).into()
}

#[derive(Debug, PartialEq)]
enum Seen {
    /// The servers, and whether they saw the pod's or the outside client's own address.
    Answered(BTreeSet<String>, bool),
    Refused,
    Dropped,
}

impl Seen {
    fn is(&self, verdict: &Value, lab: &Lab) -> bool {
        match (self, verdict["verdict"].as_str().unwrap_or_default()) {
            (Seen::Answered(servers, _), "not-proxied") => servers.contains(lab.gateway.name()),
            (Seen::Answered(servers, is_source_kept), "forward") => {
                verdict["backends"].as_array().is_some_and(|it| it.len() == servers.len())
                    && !servers.contains(lab.gateway.name())
                    && !(*is_source_kept && verdict["masquerade"] == true)
            }
            (Seen::Refused, "reject" | "not-proxied") | (Seen::Dropped, "drop") => true,
            _ => false,
        }
    }
}

fn seen(lab: &Lab, probe: &Probe) -> Result<Seen> {
    /// Misses one of two backends once in a billion runs. IPVS takes turns, and the guest is slow.
    const RANDOM_PICKS: usize = 31;
    match probe.outcome()? {
        Outcome::Answered(_) => {}
        Outcome::Refused => return Ok(Seen::Refused),
        Outcome::Dropped => return Ok(Seen::Dropped),
        Outcome::Failed(error) => anyhow::bail!("{probe}: {error}"),
    }
    let is_ipvs = lab.proxy.mode() == Some(Mode::Ipvs);
    let answers = probe.sample(if is_ipvs { 2 } else { RANDOM_PICKS })?;
    let own: [IpAddr; 2] = [&lab.pod, &lab.outside].map(|client| client.ip(lab.family));
    let is_source_kept = answers.all.iter().all(|answer| own.contains(&answer.source.ip()));
    Ok(Seen::Answered(answers.counts().into_keys().map_into().collect(), is_source_kept))
}

fn changes(report: &Value) -> Result<Vec<Value>> {
    report["changes"].as_array().cloned().context("the report has no list of changes")
}

fn causes(changes: &[Value]) -> BTreeSet<String> {
    changes.iter().filter_map(|change| change["cause"].as_str()).map_into().collect()
}

fn frontend(change: &Value) -> Result<SocketAddr> {
    let part = |name: &str| change["frontend"][name].clone();
    Ok(SocketAddr::new(serde_json::from_value(part("ip"))?, serde_json::from_value(part("port"))?))
}
