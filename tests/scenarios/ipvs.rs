//! What only ipvs mode has: persistence, schedulers, draining, its settings, and other owners' servers.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use shunt_lab::{Family, Host, Lab, Mode, Network, Protocol, Scenario, eventually, scenario};

pub fn all() -> Vec<Scenario> {
    let scenarios = [
        scenario!(persistent_affinity_in_ipvs),
        scenario!(an_endpoint_change_starts_no_process).shunt_only(),
        scenario!(ftps_data_port_does_not_expose_the_nodes_own_ports).shunt_only(),
        scenario!(the_node_connects_to_another_host_from_a_node_port).shunt_only(),
        scenario!(the_node_itself_reports_a_small_mtu_and_passes_a_drop_policy_on_input)
            .shunt_only(),
        scenario!(a_removed_endpoint_drains_at_weight_zero_and_then_goes)
            .flags(&["--ipvs-sync-period=2s"])
            .shunt_only(),
        scenario!(every_scheduler_carries_traffic_around_a_draining_endpoint)
            .family(Family::V6)
            .costly()
            .shunt_only(),
        scenario!(init_only_sets_sysctls_strict_arp_and_timeouts).family(Family::V4).unstarted(),
        scenario!(servers_of_other_owners_are_never_touched).unstarted().shunt_only(),
    ];
    scenarios.map(|scenario| scenario.modes(&[Mode::Ipvs])).into()
}

/// The lines of `ipvsadm --save`.
pub fn saved(lab: &Lab) -> Result<Vec<String>> {
    Ok(lab.node_a.inspect("ipvsadm --save -n")?.lines().map_into().collect())
}

/// `None` when `pod` is no destination of the TCP server.
fn weight(lab: &Lab, server: SocketAddr, pod: &Host) -> Result<Option<String>> {
    let backend = SocketAddr::new(pod.ip(lab.family), Network::SERVER_PORT);
    let start = format!("-a -t {server} -r {backend} -m -w ");
    Ok(saved(lab)?.iter().find_map(|line| line.strip_prefix(&start)).map(String::from))
}

fn has_weight(lab: &Lab, server: SocketAddr, pod: &Host, wanted: Option<&str>) -> Result<()> {
    let found = weight(lab, server, pod)?;
    ensure!(found.as_deref() == wanted, "{} has weight {found:?}, not {wanted:?}", pod.name());
    Ok(())
}

fn persistent_affinity_in_ipvs(lab: &Lab) -> Result<()> {
    let pods = [&lab.a1, &lab.b1];
    let web = lab.service("web").every_frontend().endpoints(pods);
    let frontends = web.frontends(&lab.node_a);
    for seconds in [Some(600), Some(90), None] {
        lab.apply(&seconds.map_or(web.clone(), |seconds| web.affinity(seconds)))?;
        let persistence = seconds.map(|seconds| format!(" -p {seconds}")).unwrap_or_default();
        let saved = saved(lab)?;
        for (frontend, protocol) in frontends.iter().cartesian_product(["-t", "-u"]) {
            let wanted = format!("-A {protocol} {frontend} -s rr{persistence}");
            ensure!(saved.contains(&wanted), "no line {wanted:?} in {saved:#?}");
        }
        let probe = lab.outside.tcp(web.load_balancer());
        match seconds {
            Some(_) => drop(probe.sticks_to_one_of(&pods)?),
            None => drop(probe.reaches(&pods)?),
        }
    }
    Ok(())
}

fn an_endpoint_change_starts_no_process(lab: &Lab) -> Result<()> {
    let web = lab.service("web").every_frontend().affinity(60);
    lab.apply(&web.endpoints([&lab.a1]))?;
    let before = lab.proxy.children_mark()?;
    ensure!(before > 0, "the start ran iptables, and that should show");
    lab.apply(&[web.endpoints([&lab.a2]), lab.service("new").every_frontend()])?;
    lab.outside.tcp(web.load_balancer()).reaches(&[&lab.a2])?;
    ensure!(lab.proxy.children_mark()? == before, "a process was started");
    Ok(())
}

/// IPVS passes over packets from port 20, which then reach whatever listens on the node.
fn ftps_data_port_does_not_expose_the_nodes_own_ports(lab: &Lab) -> Result<()> {
    let ports = Protocol::TCP_AND_UDP.map(|it| (it, Network::SERVER_PORT, Network::SERVER_PORT));
    let web = lab.service("web").with_external_ip().ports(&ports).endpoints([&lab.a1]);
    lab.apply(&web)?;
    let probes = lab.probes(&[&lab.pod], &[web.cluster_ip(), web.external_ip()]);
    probes.iter().try_for_each(|probe| probe.source_port(20).is_refused())
}

/// The replies are addressed to a virtual server, and IPVS would schedule them.
fn the_node_connects_to_another_host_from_a_node_port(lab: &Lab) -> Result<()> {
    let web = lab.service("web").type_node_port().endpoints([&lab.a1]);
    lab.apply(&web)?;
    let node_port = web.node_port(&lab.node_a);
    let server = SocketAddr::new(lab.node_b.ip(lab.family), Network::SERVER_PORT);
    for protocol in Protocol::TCP_AND_UDP {
        let mut flow = lab.node_a.to(protocol, server).source_port(node_port.port()).open()?;
        let answer = flow.ask()?;
        ensure!(answer.is_from(&lab.node_b) && answer.source == node_port, "{answer:?}");
        lab.node_b.to(protocol, node_port).reaches(&[&lab.a1])?;
        flow.ask()?;
    }
    Ok(())
}

/// The ICMP error must come from the load balancer's address, which is not local.
fn the_node_itself_reports_a_small_mtu_and_passes_a_drop_policy_on_input(lab: &Lab) -> Result<()> {
    let range = Network::pod_cidr(&lab.node_b, lab.family);
    let gateway = Network::router_of(&lab.node_a).of(lab.family);
    lab.node_a.configure(&format!("route add {range} via {gateway} mtu lock 1300"))?;
    let web = lab.service("web").every_frontend().endpoints([&lab.b1]);
    lab.apply(&web)?;
    lab.iptables(&format!("-A INPUT -p {} -j ACCEPT", lab.family.pick("icmp", "icmpv6")))?;
    lab.iptables("-P INPUT DROP")?;
    for target in web.frontends(&lab.node_a) {
        lab.outside.tcp(target).open()?.transfer(20_000, 0)?;
    }
    // The policy still holds for the node's own ports.
    lab.outside.tcp((lab.node_a.ip(lab.family), Network::SERVER_PORT).into()).is_dropped()
}

fn a_removed_endpoint_drains_at_weight_zero_and_then_goes(lab: &Lab) -> Result<()> {
    let web = lab.service("web");
    let (server, probe) = (web.cluster_ip(), lab.pod.tcp(web.cluster_ip()));
    lab.apply(&web.endpoints([&lab.a1]))?;
    let mut held = probe.open()?;
    lab.apply(&web.endpoints([&lab.a2]))?;
    has_weight(lab, server, &lab.a1, Some("0"))?;

    // It may come back. One that no connection ever used goes at once.
    lab.apply(&web.endpoints([&lab.a1]))?;
    has_weight(lab, server, &lab.a1, Some("1"))?;
    has_weight(lab, server, &lab.a2, None)?;

    lab.apply(&web.endpoints([&lab.b1]))?;
    lab.restart(lab.launch())?;
    probe.reaches(&[&lab.b1])?;
    ensure!(held.ask()?.is_from(&lab.a1));

    // IPVS forgets a connection ten seconds after a reset, and two minutes after a FIN.
    held.socket().set_linger(Some(Duration::ZERO))?;
    drop(held);
    eventually(|| {
        std::thread::sleep(Duration::from_secs(1));
        has_weight(lab, server, &lab.a1, None)
    })
}

fn every_scheduler_carries_traffic_around_a_draining_endpoint(lab: &Lab) -> Result<()> {
    let web = lab.service("web");
    let probe = lab.outside.tcp(web.cluster_ip());
    lab.apply(&web.endpoints([&lab.a1]))?;
    let mut held = probe.open()?;
    lab.apply(&web.endpoints([&lab.b1]))?;
    // `dh` cannot pass over a draining destination, so it ends the held connection.
    for scheduler in "wrr lc wlc lblc lblcr sh mh sed nq fo ovf dh".split(' ') {
        ensure!(held.ask()?.is_from(&lab.a1));
        lab.restart(&lab.launch().flags([format!("--ipvs-scheduler={scheduler}")]))?;
        let start = format!("-A -t {} -s {scheduler}", web.cluster_ip());
        ensure!(saved(lab)?.iter().any(|line| line.starts_with(&start)), "{scheduler} is not set");
        for &source in &lab.outside_sources(lab.family)[..6] {
            let answer = probe.from(source).answer().with_context(|| scheduler.to_owned())?;
            ensure!(answer.is_from(&lab.b1), "{scheduler} chose {}", answer.server);
        }
    }
    Ok(())
}

fn init_only_sets_sysctls_strict_arp_and_timeouts(lab: &Lab) -> Result<()> {
    let flags =
        ["--init-only", "--ipvs-strict-arp", "--ipvs-tcp-timeout=10m", "--ipvs-udp-timeout=7s"];
    let output = lab.node_a.output(lab.proxy.command(&lab.launch().flags(flags))?)?;
    ensure!(output.status.success(), "{output:?}");
    for (name, value) in [
        ("vs/conntrack", "1"),
        ("vs/expire_nodest_conn", "1"),
        ("vs/expire_quiescent_template", "1"),
        ("vs/conn_reuse_mode", "1"),
        ("conf/all/arp_ignore", "1"),
        ("conf/all/arp_announce", "2"),
    ] {
        ensure!(lab.node_a.sysctl(&format!("net/ipv4/{name}"))? == value, "{name} is not {value}");
    }
    let timeouts = lab.node_a.run("ipvsadm --list --timeout")?;
    ensure!(timeouts.trim_end().ends_with(": 600 120 7"), "{timeouts}");
    ensure!(saved(lab)?.is_empty(), "it programmed servers");
    Ok(())
}

/// Not even on an address that a Service has too, and with no `excludeCIDRs` to ask for it.
fn servers_of_other_owners_are_never_touched(lab: &Lab) -> Result<()> {
    let web = lab.service("web").every_frontend().external_local().endpoints([&lab.a1, &lab.b1]);
    let on_node = SocketAddr::new(lab.node_a.ip(lab.family), 7000);
    let beside_service = SocketAddr::new(web.load_balancer().ip(), 7000);
    let backend = SocketAddr::new(lab.a2.ip(lab.family), Network::SERVER_PORT);
    let foreign = [on_node, beside_service]
        .map(|server| format!("-A -t {server} -s wrr\n-a -t {server} -r {backend} -m -w 5\n"));
    lab.node_a.run_with_input("ipvsadm --restore", &(foreign.concat() + "-A -f 7 -s rr\n"))?;
    lab.node_a.run("ipset create KUBE-SRC-POLICY hash:ip")?;
    let before = node_state(lab)?;

    let gone = lab.service("gone").every_frontend().endpoints([&lab.a1]);
    lab.put(&[&web, &gone])?;
    lab.restart(lab.launch())?;
    lab.proxy.stop()?;
    lab.remove(&gone)?;
    lab.restart(lab.launch())?;
    let stale = gone.frontends(&lab.node_a).iter().map(|it| format!(" {it} ")).collect_vec();
    let left = saved(lab)?.into_iter().find(|line| stale.iter().any(|it| line.contains(it)));
    ensure!(left.is_none(), "a Service that went while shunt was down left {left:?}");
    lab.outside.tcp(on_node).reaches(&[&lab.a2])?;

    lab.proxy.stop()?;
    clean_up(lab, &[])?;
    let after = node_state(lab)?;
    ensure!(after == before, "--cleanup turned {before:#?} into {after:#?}");
    Ok(())
}

pub fn clean_up(lab: &Lab, flags: &[&str]) -> Result<()> {
    let mut command = lab.proxy.bare_command(lab.launch())?;
    command.arg("--cleanup").args(flags);
    let output = lab.node_a.output(command)?;
    ensure!(output.status.success(), "{output:?}");
    Ok(())
}

/// The servers, sets, dummy links, routing rules and steering routes of the node.
pub fn node_state(lab: &Lab) -> Result<Vec<String>> {
    let routing = "link show type dummy\nrule show\nroute show table all type local dev lo";
    let of_family = |version| lab.node_a.run_with_input(&format!("ip {version} -batch -"), routing);
    let routing = of_family("-4")? + &of_family("-6")?;
    let sets = lab.node_a.run("ipset list -name")?;
    Ok(routing.lines().chain(sets.lines()).map_into().chain(saved(lab)?).sorted().collect())
}
