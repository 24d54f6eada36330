//! Who gets a connection, on each kind of pod network.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use itertools::Itertools;
use shunt_lab::guest::GuestKernel;
use shunt_lab::{Edge, Lab, Mode, Network, Protocol, Scenario, Service, eventually, scenario};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(works_on_a_routed_network),
        scenario!(works_on_a_bridged_network),
        scenario!(works_on_a_vxlan_network),
        scenario!(works_on_older_kernels).on_kernels(&GuestKernel::ALL).costly(),
        scenario!(only_outside_clients_of_outer_addresses_go_direct),
        scenario!(source_ranges_splits_and_network_policy_hold),
        scenario!(a_flood_of_new_flows_leaves_the_receiving_node_no_state),
        scenario!(the_flag_is_the_default_and_the_annotation_overrides_it)
            .flags(&["--forwarding=direct"]),
    ]
}

pub fn in_other_modes() -> Scenario {
    scenario!(other_modes_warn_and_use_nat).modes(&[Mode::Nftables, Mode::Iptables, Mode::Ipvs])
}

fn works_on_a_routed_network(lab: &Lab) -> Result<()> {
    works(lab)
}

fn works_on_a_bridged_network(lab: &Lab) -> Result<()> {
    lab.bridge_pods(lab.family)?;
    works(lab)
}

fn works_on_a_vxlan_network(lab: &Lab) -> Result<()> {
    lab.tunnel_between_nodes(lab.family)?;
    works(lab)
}

fn works_on_older_kernels(lab: &Lab) -> Result<()> {
    lab.restart(&lab.launch().flags(["--ebpf-xdp-links=wan0"]))?;
    works(lab)?;
    ensure!(lab.proxy.metric("shunt_direct_xdp_links")? == 1.0, "XDP is not attached");
    Ok(())
}

/// `node_b` receives. Both nodes filter strictly by the reverse path.
fn works(lab: &Lab) -> Result<()> {
    let edge = lab.edge(&lab.node_b)?;
    for node in [&lab.node_a, &lab.node_b] {
        node.set_sysctl("net/ipv4/conf/all/rp_filter", "1")?;
        node.filter("prerouting", "meta l4proto { tcp, udp } fib saddr . iif oif missing drop")?;
    }
    let remote = lab.direct_service("remote").endpoints([&lab.a1]);
    let mixed = lab.direct_service("mixed").endpoints([&lab.a1, &lab.a2, &lab.b1]);
    lab.apply(&[&remote, &mixed])?;
    lab.proxy_b.await_direct(6)?;
    for probe in edge.probes(mixed.load_balancer()) {
        let answers = probe.reaches(&[&lab.a1, &lab.a2, &lab.b1])?;
        answers.source_kept()?.on_port(Network::SERVER_PORT)?;
    }

    // With offload a veth neither finishes a checksum nor checks it. Without, it must split and
    // finish what the programs wrote, and the receiver checks that.
    carries_every_size(lab, &edge, &remote)?;
    let on_the_way = [(&lab.node_b, "eth0"), (&lab.node_a, "pod-a1"), (&lab.gateway, "to-client")];
    for links in [&on_the_way[..], &[(&edge.client, "eth0"), (&lab.a1, "eth0")]] {
        for (host, link) in links {
            host.run(&format!("ethtool --offload {link} tx off"))?;
        }
        carries_every_size(lab, &edge, &remote)?;
    }
    for (host, counter) in itertools::iproduct!(
        [&edge.client, &lab.a1],
        ["Tcp", "Udp", "Udp6", "Icmp", "Icmp6"].map(|it| format!("{it}InCsumErrors"))
    ) {
        ensure!(host.counter(&counter)? == 0, "{} counts {counter}", host.name());
    }
    tracks_nothing_for(lab, remote.load_balancer())
}

/// The client starts out with an MTU of 1,500, for which the wrapping has no room.
fn carries_every_size(lab: &Lab, edge: &Edge, service: &Service) -> Result<()> {
    edge.client.run(&format!("ip -{} route flush cache", lab.family.pick(4, 6)))?;
    let (told, [tcp, udp]) =
        (lab.proxy_b.direct_packets("too_big")?, edge.probes(service.load_balancer()));
    tcp.open()?.transfer(300_000, 300_000)?;
    ensure!(lab.proxy_b.direct_packets("too_big")? > told, "the client was told no MTU");
    let mut flow = udp.open()?;
    [0, 1, 1001].into_iter().try_for_each(|size| flow.transfer(size, 5 * size).map(drop))
}

fn tracks_nothing_for(lab: &Lab, frontend: SocketAddr) -> Result<()> {
    for protocol in Protocol::TCP_AND_UDP {
        let tracked = lab.node_b.tracked(lab.family, protocol)?;
        let tracked = tracked.iter().filter(|it| it.target == frontend).collect_vec();
        ensure!(tracked.is_empty(), "the receiving node tracks {tracked:?}");
    }
    Ok(())
}

fn only_outside_clients_of_outer_addresses_go_direct(lab: &Lab) -> Result<()> {
    let edge = lab.edge(&lab.node_a)?;
    let web = lab.direct_service("web").with_external_ip().endpoints([&lab.b1]);
    let local = lab.direct_service("local").external_local().endpoints([&lab.a1, &lab.b1]);
    lab.apply(&[&web, &local])?;
    lab.proxy.await_direct(4)?;
    let by_nat = lab.probes(&[&lab.pod, &lab.node_a], &[web.load_balancer()]);
    for probe in by_nat.iter().chain(&edge.probes(web.node_port(&lab.node_a))) {
        probe.reaches(&[&lab.b1])?.masqueraded_by(&lab.node_a)?;
    }
    for probe in edge.probes(local.load_balancer()) {
        probe.reaches(&[&lab.a1])?.source_kept()?;
    }
    ensure!(lab.proxy.direct_packets("tc")? == 0, "one of those was wrapped");
    for probe in edge.probes(web.external_ip()) {
        probe.reaches(&[&lab.b1])?.source_kept()?;
    }
    Ok(())
}

fn source_ranges_splits_and_network_policy_hold(lab: &Lab) -> Result<()> {
    let edge = lab.edge(&lab.node_a)?;
    let client = ipnet::IpNet::from(edge.client.ip(lab.family));
    let [stable, canary] = [("stable", &lab.b1), ("canary", &lab.b2)]
        .map(|(name, pod)| lab.service(name).endpoints([pod]));
    let web = lab.direct_service("web").annotation("shunt/split", "stable=4,canary=1");
    lab.apply(&[&stable, &canary, &web.source_ranges([client])])?;
    lab.proxy.await_direct(4)?;
    // 80 expected, with a deviation of 8. An even split would give 200.
    let answers = edge.client.udp(web.load_balancer()).sample(400)?;
    let to_canary = answers.source_kept()?.by(&lab.b2).all.len();
    ensure!((30..=130).contains(&to_canary), "the canary got {to_canary} of 400");
    for probe in lab.probes(&[&lab.outside], &[web.load_balancer()]) {
        probe.is_dropped()?;
    }

    let mut held = super::Held::open(&[edge.client.tcp(web.load_balancer())], 10)?;
    lab.apply(&web.source_ranges([client]).annotation("shunt/split", "stable=0,canary=1"))?;
    held.go_on()?;
    edge.client.tcp(web.load_balancer()).reaches(&[&lab.b2])?;

    lab.node_b.filter("forward", &format!("{} saddr {client} drop", lab.family.nft_name()))?;
    edge.probes(web.load_balancer()).iter().try_for_each(|probe| probe.is_dropped())
}

fn a_flood_of_new_flows_leaves_the_receiving_node_no_state(lab: &Lab) -> Result<()> {
    const FLOWS: u16 = 5000;
    let edge = lab.edge(&lab.node_b)?;
    let (web, other) = (lab.direct_service("web"), lab.service("other").type_load_balancer());
    lab.apply(&[&web.endpoints([&lab.a1]), &other.endpoints([&lab.a1])])?;
    lab.proxy_b.await_direct(2)?;
    // The backend's node shares the machine's conntrack limit, so it keeps nothing either.
    lab.node_a.filter("forward", "udp dport 8080 ct state new limit rate over 10/second drop")?;
    let entries = || {
        Ok::<u32, anyhow::Error>(lab.node_b.sysctl("net/netfilter/nf_conntrack_count")?.parse()?)
    };
    let (before, probe) = (entries()?, edge.client.udp(web.load_balancer()));
    for port in 40_000..40_000 + FLOWS {
        probe.source_port(port).open()?.socket().send(b"0\n")?;
    }
    eventually(|| {
        let wrapped = lab.proxy_b.direct_packets("tc")?;
        ensure!(wrapped >= FLOWS.into(), "only {wrapped} packets were wrapped");
        Ok(())
    })?;
    let after = entries()?;
    ensure!(after < before + 100, "conntrack grew from {before} to {after}");
    edge.client.tcp(other.load_balancer()).reaches(&[&lab.a1]).map(drop)
}

fn the_flag_is_the_default_and_the_annotation_overrides_it(lab: &Lab) -> Result<()> {
    let edge = lab.edge(&lab.node_a)?;
    let no_annotation = serde_json::json!({"metadata": {"annotations": null}});
    let plain = lab.direct_service("plain").with(no_annotation).endpoints([&lab.b1]);
    let nat = lab.direct_service("nat").annotation("shunt/forwarding", " NAT").endpoints([&lab.b1]);
    lab.apply(&[&plain, &nat])?;
    lab.proxy.await_direct(2)?;
    edge.client.tcp(plain.load_balancer()).reaches(&[&lab.b1])?.source_kept()?;
    edge.client.tcp(nat.load_balancer()).reaches(&[&lab.b1])?.masqueraded_by(&lab.node_a).map(drop)
}

fn other_modes_warn_and_use_nat(lab: &Lab) -> Result<()> {
    let web = lab.direct_service("web").endpoints([&lab.b1]);
    lab.apply(&web)?;
    lab.proxy.logged(&["default/web", "cannot forward directly"])?;
    lab.outside.tcp(web.load_balancer()).reaches(&[&lab.b1])?.masqueraded_by(&lab.node_a).map(drop)
}
