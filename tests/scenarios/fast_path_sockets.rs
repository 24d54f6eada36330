//! The socket layer: whose connects it translates, and whose it leaves alone.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use shunt_lab::Protocol::Tcp;
use shunt_lab::{
    Family, Flow, Host, Lab, Mode, Network, Probe, Scenario, Service, eventually, scenario,
};

pub fn all() -> Vec<Scenario> {
    let scenarios = [
        scenario!(a_pod_connects_without_nat_and_still_sees_the_service_address),
        scenario!(an_ipv4_mapped_socket_is_translated_too).family(Family::V4),
        scenario!(the_node_is_translated_where_it_is_not_masqueraded).flags(&["--cluster-cidr="]),
        scenario!(what_needs_more_than_a_pick_is_left_to_the_slow_path),
        scenario!(losing_the_last_endpoint_gives_an_ordinary_refusal),
        scenario!(a_translated_connection_passes_a_forward_policy_of_drop),
        scenario!(a_meshed_pod_is_left_alone),
        scenario!(a_nested_network_and_another_node_are_left_alone),
        scenario!(no_connect_fails_while_the_endpoints_change),
    ];
    scenarios.map(|scenario| scenario.modes(&[Mode::Ebpf]).shunt_only()).into()
}

/// A connection that the socket layer translated. The first ones never are.
pub fn translated(lab: &Lab, probe: &Probe) -> Result<Flow> {
    eventually(|| {
        let before = lab.proxy.fast_connects()?;
        let flow = probe.open()?;
        ensure!(lab.proxy.fast_connects()? > before, "{probe} is left to the slow path");
        Ok(flow)
    })
}

/// A Service whose address the socket layer is already translating for the client pod.
pub fn warm_service(lab: &Lab, backends: &[&Host]) -> Result<Service> {
    let web = lab.service("warm").endpoints(backends.iter().copied());
    lab.apply(&web)?;
    translated(lab, &lab.pod.tcp(web.cluster_ip()))?;
    Ok(web)
}

fn never_translated(lab: &Lab, probe: &Probe, servers: &[&Host]) -> Result<()> {
    let before = lab.proxy.fast_connects()?;
    probe.sample(5)?;
    probe.reaches(servers)?;
    ensure!(lab.proxy.fast_connects()? == before, "the socket layer translated {probe}");
    Ok(())
}

fn a_pod_connects_without_nat_and_still_sees_the_service_address(lab: &Lab) -> Result<()> {
    let pods = [&lab.a1, &lab.b1];
    let web = warm_service(lab, &pods)?;
    let probe = lab.pod.tcp(web.cluster_ip());
    probe.reaches(&pods)?.source_kept()?.on_port(Network::SERVER_PORT)?;

    let mut flow = translated(lab, &probe)?;
    let peer = flow.socket().peer_addr()?.as_socket();
    ensure!(peer == Some(web.cluster_ip()), "getpeername gives {peer:?}");
    let source = flow.ask()?.source;
    let query = format!("conntrack -L -p tcp -s {} --sport {}", source.ip(), source.port());
    let entry = lab.node_a.inspect(&query)?;
    let has_no_nat = entry.contains("dport=8080") && !entry.contains("dport=80 ");
    ensure!(has_no_nat, "netfilter saw the Service's address: {entry}");
    Ok(())
}

fn an_ipv4_mapped_socket_is_translated_too(lab: &Lab) -> Result<()> {
    let web = warm_service(lab, &[&lab.b1])?;
    let SocketAddr::V4(target) = web.cluster_ip() else { anyhow::bail!("not IPv4") };
    let mapped = SocketAddr::new(IpAddr::V6(target.ip().to_ipv6_mapped()), target.port());
    let mut flow = translated(lab, &lab.pod.tcp(mapped))?;
    let peer = flow.socket().peer_addr()?.as_socket();
    ensure!(peer == Some(mapped), "getpeername gives {peer:?}");
    ensure!(flow.ask()?.is_from(&lab.b1), "the wrong pod answered");
    Ok(())
}

fn the_node_is_translated_where_it_is_not_masqueraded(lab: &Lab) -> Result<()> {
    let web = lab.service("web").endpoints([&lab.a1]);
    lab.apply(&web)?;
    let probe = lab.node_a.tcp(web.cluster_ip());
    let slow = probe.answer()?.source.ip();
    let fast = translated(lab, &probe)?.ask()?.source.ip();
    ensure!(fast == slow, "the pod sees {fast}, and {slow} on the slow path");
    Ok(())
}

fn what_needs_more_than_a_pick_is_left_to_the_slow_path(lab: &Lab) -> Result<()> {
    let plain = warm_service(lab, &[&lab.a1])?;
    let sticky = lab.service("sticky").affinity(60).endpoints([&lab.a1]);
    let outer = lab.service("outer").every_frontend().endpoints([&lab.a1]);
    let guarded = lab.service("guarded").type_load_balancer().external_local().endpoints([&lab.a1]);
    let guarded = guarded.source_ranges([Network::cluster_cidr(lab.family)]);
    lab.apply(&[&sticky, &outer, &guarded])?;
    let targets = [sticky.cluster_ip(), guarded.load_balancer()];
    let probes = targets.into_iter().chain(outer.outer_frontends(&lab.node_a));
    let mut probes: Vec<_> = probes.map(|target| lab.pod.tcp(target)).collect();
    probes.push(lab.node_a.tcp(plain.cluster_ip()));
    probes.push(lab.pod.udp(plain.cluster_ip()));
    probes.push(lab.pod.tcp(plain.cluster_ip()).from(lab.pod.ip(lab.family)));
    probes.push(lab.a1.tcp(plain.cluster_ip()));
    probes.iter().try_for_each(|probe| never_translated(lab, probe, &[&lab.a1]))
}

fn losing_the_last_endpoint_gives_an_ordinary_refusal(lab: &Lab) -> Result<()> {
    let web = warm_service(lab, &[&lab.a1])?;
    lab.apply(&web.no_endpoints())?;
    lab.pod.tcp(web.cluster_ip()).is_refused()
}

fn a_translated_connection_passes_a_forward_policy_of_drop(lab: &Lab) -> Result<()> {
    let web = warm_service(lab, &[&lab.a1])?;
    lab.iptables("-P FORWARD DROP")?;
    lab.restart(lab.launch())?;
    translated(lab, &lab.pod.tcp(web.cluster_ip()))?.ask()?;
    lab.pod.tcp((lab.a1.ip(lab.family), Network::SERVER_PORT).into()).is_dropped()
}

fn a_meshed_pod_is_left_alone(lab: &Lab) -> Result<()> {
    let web = warm_service(lab, &[&lab.b1])?;
    for (pod, capture_port) in [(&lab.a1, 15001), (&lab.a2, 4140)] {
        pod.serve(Tcp, capture_port)?;
        never_translated(lab, &pod.tcp(web.cluster_ip()), &[&lab.b1])?;
    }
    Ok(())
}

/// Both are in this node's cgroup, as they are inside a pod or a kind cluster.
fn a_nested_network_and_another_node_are_left_alone(lab: &Lab) -> Result<()> {
    let web = warm_service(lab, &[&lab.a1])?;
    let nested = lab.add_host("nested", [172, 17, 0, 2], Some(&lab.node_a))?;
    lab.attach(&nested, &lab.pod, "inner0")?;
    lab.pod.set_sysctl("net/ipv4/ip_forward", "1")?;
    lab.pod.set_sysctl("net/ipv6/conf/all/forwarding", "1")?;
    let masquerade =
        "chain out { type nat hook postrouting priority srcnat; iifname inner0 masquerade; }";
    lab.pod.run_with_input("nft -f -", &format!("table inet nested {{ {masquerade}; }}"))?;
    never_translated(lab, &nested.tcp(web.cluster_ip()), &[&lab.a1])?;

    let neighbour = lab.add_host("node-c", [192, 168, 3, 10], Some(&lab.node_a))?;
    lab.attach(&neighbour, &lab.gateway, "to-node-c")?;
    never_translated(lab, &neighbour.tcp(web.cluster_ip()), &[&lab.gateway])
}

fn no_connect_fails_while_the_endpoints_change(lab: &Lab) -> Result<()> {
    let pods = [&lab.a1, &lab.a2, &lab.b1, &lab.b2];
    let web = warm_service(lab, &pods)?;
    let before = lab.proxy.fast_connects()?;
    let traffic = lab.pod.tcp(web.cluster_ip()).keep_reaching(&pods)?;
    for subset in 1..1 << pods.len() {
        let chosen = pods.iter().enumerate().filter(|(bit, _)| subset >> bit & 1 == 1);
        lab.apply(&web.endpoints(chosen.map(|(_, pod)| *pod)))?;
        traffic.let_run(3)?;
    }
    let connections = traffic.finish()?.flawless()?.connections() as u64;
    let fast = lab.proxy.fast_connects()? - before;
    ensure!(fast > connections / 2, "the socket layer took only {fast} of {connections}");
    Ok(())
}
