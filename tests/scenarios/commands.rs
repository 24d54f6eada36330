//! `explain`, `services` and `render`, used as an operator would use them.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use shunt_lab::Protocol::{Tcp, Udp};
use shunt_lab::{Family, Lab, Mode, Network, Program, Scenario, Source, eventually, scenario};

/// The user id of `nobody`.
const NOBODY: u32 = 65_534;

pub fn all() -> Vec<Scenario> {
    let in_any_mode = [
        scenario!(explain_finds_a_wrong_port_name),
        scenario!(explain_finds_a_local_policy_with_no_local_pod).source(Source::Api),
        scenario!(explain_finds_a_blocked_source_range),
        scenario!(explain_names_the_near_miss).source(Source::Api),
        scenario!(services_lists_filters_and_fails_on_a_problem),
        scenario!(a_cluster_and_the_running_shunt_give_one_answer).source(Source::Api),
        scenario!(only_root_may_ask_and_anyone_may_render).source(Source::Manifests),
    ];
    let in_each_mode = [
        scenario!(explain_finds_a_rule_deleted_by_hand).family(Family::V4),
        scenario!(explain_says_whether_the_fast_path_carries_it)
            .modes(&[Mode::Nftables, Mode::Ebpf]),
    ];
    let in_any_mode = in_any_mode.map(|scenario| scenario.modes(&[Mode::Nftables]));
    in_any_mode.into_iter().chain(in_each_mode).map(Scenario::shunt_only).collect()
}

pub struct Printed {
    pub is_well: bool,
    pub out: String,
    pub error: String,
}

impl Printed {
    /// Compares words, whatever the width of the columns.
    pub fn says(&self, phrases: &[&str]) -> Result<&Self> {
        let all = format!("{}{}", self.out, self.error);
        let words = Vec::from_iter(all.split_whitespace()).join(" ");
        for phrase in phrases {
            ensure!(words.contains(phrase), "should say {phrase:?}, but printed:\n{all}");
        }
        Ok(self)
    }

    pub fn succeeds(&self) -> Result<&Self> {
        ensure!(self.is_well, "should exit 0, but printed:\n{}{}", self.out, self.error);
        Ok(self)
    }

    pub fn fails(&self) -> Result<&Self> {
        ensure!(!self.is_well, "should exit 1, but printed:\n{}{}", self.out, self.error);
        Ok(self)
    }

    pub fn json(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.out)?)
    }
}

/// Runs shunt on `node_a` with these arguments.
pub fn shunt(lab: &Lab, arguments: &str) -> Result<Printed> {
    run(lab, lab.proxy.bare_command(lab.launch())?, arguments)
}

fn run(lab: &Lab, mut command: Command, arguments: &str) -> Result<Printed> {
    command.args(arguments.split_whitespace()).stdin(Stdio::null());
    let output = lab.node_a.output(command)?;
    let (out, error) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
    ensure!(matches!(output.status.code(), Some(0 | 1)), "{}: {error}", output.status);
    Ok(Printed { is_well: output.status.success(), out, error })
}

fn explain_finds_a_wrong_port_name(lab: &Lab) -> Result<()> {
    let web = lab.service("web").ports(&[(Tcp, 80, 8080)]).endpoints([&lab.a1]);
    let mut slice = web.slice("1");
    slice["ports"][0]["name"] = json!("htpp");
    lab.apply(&[web.object(), slice])?;
    lab.pod.tcp(web.cluster_ip()).is_refused()?;
    shunt(lab, "explain default/web")?.fails()?.says(&[
        &format!("{}/tcp is the ClusterIP of default/web:tcp-80", web.cluster_ip()),
        r#"reject: no endpoint has a port named "tcp-80" (tcp); they have "htpp" (tcp)"#,
        &format!("{}: no such port name", lab.a1.ip(lab.family)),
    ])?;
    Ok(())
}

fn explain_finds_a_local_policy_with_no_local_pod(lab: &Lab) -> Result<()> {
    let endpoints =
        [lab.b1.endpoint(), lab.a1.endpoint().not_ready(), lab.b2.endpoint().terminating()];
    let web =
        lab.service("web").type_node_port().external_local().affinity(90).endpoints(endpoints);
    lab.apply(&web)?;
    let node_port = web.node_port(&lab.node_a);
    lab.outside.tcp(node_port).is_dropped()?;
    let [a1, b1, b2] = [&lab.a1, &lab.b1, &lab.b2]
        .map(|pod| std::net::SocketAddr::new(pod.ip(lab.family), Network::SERVER_PORT));
    for target in ["default/web".into(), node_port.to_string()] {
        shunt(lab, &format!("explain {target}"))?.fails()?.says(&[
            "drop: externalTrafficPolicy is Local, and no usable endpoint is on this node",
            &format!("{a1} (pod a1 on node-a): not ready {b1} (pod b1 on node-b): other node"),
        ])?;
    }
    shunt(lab, &format!("explain {node_port} --from {}", lab.node_a.ip(lab.family)))?
        .succeeds()?
        .says(&[
        "client the node",
        &format!("verdict forward backends {b1} (pod b1 on node-b) not chosen {a1}"),
        &format!("{b2} (pod b2 on node-b): terminating"),
        "masquerade yes affinity ClientIP, 90 s",
        "The kernel agrees",
    ])?;
    Ok(())
}

fn explain_finds_a_blocked_source_range(lab: &Lab) -> Result<()> {
    let sources = lab.outside_sources(lab.family);
    let (allowed, blocked) = (sources[0], sources[1]);
    let range = ipnet::IpNet::from(allowed);
    let web = lab.service("web").type_load_balancer().source_ranges([range]).endpoints([&lab.a1]);
    lab.apply(&web)?;
    lab.outside.tcp(web.load_balancer()).from(blocked).is_dropped()?;
    let explain = |more: String| shunt(lab, &format!("explain {} {more}", web.load_balancer()));
    explain(format!("--from {blocked}"))?.fails()?.says(&[&format!(
        "drop: {blocked} is outside loadBalancerSourceRanges only from {range}"
    )])?;
    let answer = explain(format!("--from {allowed} -o json"))?.succeeds()?.json()?;
    let wanted = json!(["forward", "outside", "LoadBalancer", true, true]);
    let fields = ["/verdict", "/client", "/kind", "/masquerade", "/kernel/agrees"];
    ensure!(json!(fields.map(|field| answer.pointer(field))) == wanted, "{answer:#}");
    Ok(())
}

fn explain_names_the_near_miss(lab: &Lab) -> Result<()> {
    let dns = lab.service("dns").type_node_port().ports(&[(Udp, 53, 8080)]).endpoints([&lab.a1]);
    let label =
        json!({ "metadata": { "labels": { "service.kubernetes.io/service-proxy-name": "mesh" } } });
    let meshed = lab.service("meshed").with(label);
    let foreign = Network::router_of(&lab.outside).of(lab.family.other());
    let mixed = lab.service("mixed").spec(json!({ "externalIPs": [foreign] }));
    lab.apply(&[&dns, &meshed, &mixed])?;
    let at = |ip, port| std::net::SocketAddr::new(ip, port).to_string();
    let pod_link = Network::router_of(&lab.pod).of(lab.family);
    for (target, near_miss) in [
        (dns.cluster_ip().to_string(), "another protocol"),
        (at(dns.cluster_ip().ip(), 54), "another port"),
        (at(pod_link, dns.node_port_of(53)), "see --nodeport-addresses"),
        (
            meshed.cluster_ip().to_string(),
            r#"another proxy: its label service.kubernetes.io/service-proxy-name is "mesh""#,
        ),
        ("default/meshed".into(), "belongs to another proxy"),
        (at(foreign, 80), "Service default/mixed: skipped externalIP"),
        ("kube-system/dns".into(), "there is a Service default/dns"),
    ] {
        shunt(lab, &format!("explain {target}"))?.fails()?.says(&[near_miss])?;
    }
    Ok(())
}

fn services_lists_filters_and_fails_on_a_problem(lab: &Lab) -> Result<()> {
    let (web, idle) = (lab.service("web").endpoints([&lab.a1]), lab.service("idle"));
    lab.apply(&[&web, &idle])?;
    let backend = std::net::SocketAddr::new(lab.a1.ip(lab.family), Network::SERVER_PORT);
    shunt(lab, "services")?.fails()?.says(&[
        &format!("default/web udp-80 ClusterIP {}/udp ok {backend}", web.cluster_ip()),
        &format!("default/idle tcp-80 ClusterIP {}/tcp no endpoints", idle.cluster_ip()),
    ])?;
    let (family, other) = (lab.family, lab.family.other());
    for (filter, rows) in [
        ("web".into(), 2),
        ("web --protocol UDP".into(), 1),
        ("web --problems".into(), 0),
        ("web -n kube-system".into(), 0),
        (format!("web --family {family}"), 2),
        (format!("web --family {other}"), 0),
    ] {
        let listed = shunt(lab, &format!("services {filter} -o json"))?.succeeds()?.json()?;
        ensure!(listed.as_array().map(Vec::len) == Some(rows), "{filter}: {listed:#}");
    }
    Ok(())
}

fn a_cluster_and_the_running_shunt_give_one_answer(lab: &Lab) -> Result<()> {
    lab.apply(&lab.service("web").every_frontend().endpoints([&lab.a1, &lab.b1]))?;
    let [v4, v6] = Family::BOTH.map(Network::cluster_cidr);
    let cluster = format!(
        "--kubeconfig {} --hostname-override node-a --cluster-cidr {v4},{v6} --proxy-mode nftables",
        lab.kubeconfig().display()
    );
    for command in ["services web -o json", "render"] {
        let running = shunt(lab, command)?.succeeds()?.out.clone();
        ensure!(running.contains(&lab.b1.ip(lab.family).to_string()), "{running}");
        for line in [format!("{command} {cluster}"), format!("{cluster} {command}")] {
            ensure!(
                shunt(lab, &line)?.succeeds()?.out == running,
                "`{line}` differs from:\n{running}"
            );
        }
    }
    Ok(())
}

fn only_root_may_ask_and_anyone_may_render(lab: &Lab) -> Result<()> {
    let web = lab.service("web").endpoints([&lab.a1]);
    lab.apply(&web)?;
    // The build folder and the lab's may be closed to other users; the node's /run is not.
    let (program, manifests) = (Program::Shunt.path()?, lab.manifests());
    lab.node_a.run(&format!("install {} /run/shunt-copy", program.display()))?;
    lab.node_a.run(&format!("cp -r {} /run", manifests.display()))?;
    let as_nobody = |arguments| {
        let mut command = Command::new("/run/shunt-copy");
        command.uid(NOBODY).gid(NOBODY);
        run(lab, command, arguments)
    };
    as_nobody("services")?.fails()?.says(&["only root may ask the running shunt"])?;
    as_nobody(
        "render --manifests /run/manifests --hostname-override node-a --proxy-mode nftables",
    )?
    .succeeds()?
    .says(&[&web.cluster_ip().ip().to_string()])?;
    lab.proxy.stop()?;
    shunt(lab, "services")?
        .fails()?
        .says(&["no shunt is running here; give --kubeconfig or --manifests"])?;
    Ok(())
}

/// Takes away one piece of a Service's rules, with the mode's own tool.
pub fn delete_a_rule(lab: &Lab, frontend: std::net::SocketAddr) -> Result<()> {
    match lab.mode() {
        Mode::Iptables | Mode::IptablesLegacy => lab.iptables("-t nat -D KUBE-SERVICES 1"),
        Mode::Nftables | Mode::Ebpf => lab.node_a.run("nft flush chain ip shunt prerouting"),
        Mode::Ipvs => lab.node_a.run(&format!("ipvsadm -D -t {frontend}")),
    }
    .map(drop)
}

fn explain_finds_a_rule_deleted_by_hand(lab: &Lab) -> Result<()> {
    // No repair may come between the deletion and the question.
    lab.restart(&lab.launch().flags(["--iptables-sync-period=1h", "--ipvs-sync-period=1h"]))?;
    let web = lab.service("web").endpoints([&lab.a1]);
    lab.apply(&web)?;
    shunt(lab, "explain default/web")?.succeeds()?.says(&["The kernel agrees"])?;
    delete_a_rule(lab, web.cluster_ip())?;
    for _ in 0..2 {
        shunt(lab, "explain default/web")?.fails()?.says(&["The kernel DIFFERS from the plan"])?;
    }
    Ok(())
}

fn explain_says_whether_the_fast_path_carries_it(lab: &Lab) -> Result<()> {
    let web = lab.service("web").endpoints([&lab.a1]);
    lab.apply(&web)?;
    let is_ebpf = lab.mode() == Mode::Ebpf;
    for (protocol, layers) in [("tcp", json!(["pick", "flow"])), ("udp", json!(["pick", "flow"]))] {
        eventually(|| {
            let line = format!("explain {} --protocol {protocol} -o json", web.cluster_ip());
            let answer = shunt(lab, &line)?.succeeds()?.json()?;
            ensure!(
                answer["fast_path"] == if is_ebpf { layers.clone() } else { json!([]) },
                "{answer:#}"
            );
            Ok(())
        })?;
    }
    Ok(())
}
