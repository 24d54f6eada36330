//! Who gets a connection, and by which path.

use anyhow::{Result, ensure};
use shunt_lab::{
    Family, Lab, Mode, Network, Outcome, Protocol, Scenario, Source, eventually, scenario,
};

use crate::commands::shunt;
use crate::packets::{ip_packet, send_raw};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(only_outside_clients_of_outer_addresses_go_direct),
        scenario!(source_ranges_splits_metrics_and_network_policy_hold),
        scenario!(what_cannot_go_direct_takes_the_nat_path_for_a_named_reason),
        scenario!(frontends_over_the_limit_take_the_nat_path).source(Source::Manifests).costly(),
        scenario!(ejection_moves_no_direct_connection).costly(),
        scenario!(the_flag_is_the_default_and_the_annotation_overrides_it)
            .flags(&["--forwarding=direct"])
            .costly(),
    ]
}

pub fn in_other_modes() -> Scenario {
    scenario!(other_modes_warn_and_use_nat).modes(&[Mode::Nftables, Mode::Iptables, Mode::Ipvs])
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

    let on_node = lab.direct_service("host-network").endpoints([&lab.node_b]);
    let hashed = lab.direct_service("hashed").annotation("shunt/scheduler", "source-hash");
    lab.apply(&[&on_node, &hashed.endpoints([&lab.b1, &lab.b2])])?;
    lab.proxy.await_direct(10)?;
    for probe in edge.probes(on_node.load_balancer()) {
        probe.reaches(&[&lab.node_b])?.source_kept()?;
    }
    for probe in edge.probes(hashed.load_balancer()) {
        probe.sticks_to_one_of(&[&lab.b1, &lab.b2])?;
    }
    Ok(())
}

fn source_ranges_splits_metrics_and_network_policy_hold(lab: &Lab) -> Result<()> {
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
    eventually(|| {
        let count = |name| lab.proxy_b.metric(&format!(r#"shunt_service_{name}{{service="web"}}"#));
        let counts = [count("connections_total")?, count("packets_total")?];
        ensure!(counts == [400.0, 800.0], "the backends' node counts {counts:?}");
        Ok(())
    })?;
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

fn what_cannot_go_direct_takes_the_nat_path_for_a_named_reason(lab: &Lab) -> Result<()> {
    let (edge, node, backend) = (lab.edge(&lab.node_a)?, &lab.node_a, lab.b1.ip(lab.family));
    let web = lab.direct_service("web").endpoints([&lab.b1]);
    let [tcp, udp] = edge.probes(web.load_balancer());
    let counted = |reason| {
        ensure!(lab.proxy.direct_packets(reason)? > 0, "no packet is counted under {reason}");
        Ok(())
    };
    lab.gateway.filter("forward", "udp dport 7368 drop")?;
    lab.apply(&web)?;
    for probe in [&tcp, &udp] {
        probe.reaches(&[&lab.b1])?.masqueraded_by(node)?;
    }
    counted("not_ready").and(counted("began_on_nat"))?;
    lab.gateway.add_rules("delete table inet lab")?;
    lab.proxy.await_direct(2)?;

    // An ICMP error about a reply that no backend sent.
    let (client, frontend) = (edge.client.ip(lab.family), web.load_balancer());
    let (mut reply, mut error) = (Vec::new(), Vec::new());
    ip_packet(frontend.ip(), client).udp(frontend.port(), 4000).write(&mut reply, b"")?;
    match (lab.family, ip_packet(client, frontend.ip())) {
        (Family::V4, ip) => ip.icmpv4_raw(3, 3, [0; 4]).write(&mut error, &reply)?,
        (Family::V6, ip) => ip.icmpv6_raw(1, 4, [0; 4]).write(&mut error, &reply)?,
    }
    send_raw(&edge.client, &error, frontend.ip())?;
    eventually(|| {
        ensure!(lab.proxy_b.direct_packets("undeliverable")? == 1, "the error was not dropped");
        Ok(())
    })?;

    let via = Network::router_of(node).of(lab.family);
    match lab.family {
        Family::V4 => edge.client.set_sysctl("net/ipv4/ip_no_pmtu_disc", "1")?,
        Family::V6 => node.configure(&format!("route add {backend} via {via} mtu lock 1300"))?,
    }
    tcp.reaches(&[&lab.b1])?.masqueraded_by(node)?;
    counted("may_not_fit")?;

    node.configure(&format!("route replace blackhole {backend}"))?;
    udp.is_dropped()?;
    counted("no_route")?;

    node.configure(&format!("route del blackhole {backend}"))?;
    edge.client.set_sysctl("net/ipv4/ip_no_pmtu_disc", "0")?;
    lab.proxy.stop()?;
    lab.wipe_fast_path()?;
    lab.restart(&lab.launch().flags(["--ebpf-pin-root=/run"]))?;
    lab.proxy.logged(&["direct frontends take the NAT path", "bpffs"])?;
    tcp.reaches(&[&lab.b1])?.masqueraded_by(node).map(drop)
}

fn frontends_over_the_limit_take_the_nat_path(lab: &Lab) -> Result<()> {
    let edge = lab.edge(&lab.node_a)?;
    lab.proxy_b.stop()?;
    // Each has two frontends. The late one has the lowest address.
    let [late, early] = ["late", "early"].map(|it| lab.direct_service(it).endpoints([&lab.a1]));
    let others = (1..512).map(|number| lab.direct_service(&format!("other-{number}")));
    lab.put(&Vec::from_iter(others))?;
    lab.apply(&early)?;
    lab.apply(&late)?;
    lab.proxy.logged(&["room for 1024"])?;
    let only_early_is_direct = || {
        edge.client.tcp(early.load_balancer()).reaches(&[&lab.a1])?.source_kept()?;
        let answers = edge.client.tcp(late.load_balancer()).reaches(&[&lab.a1])?;
        answers.masqueraded_by(&lab.node_a).map(drop)
    };
    only_early_is_direct()?;
    lab.restart(lab.launch())?;
    only_early_is_direct()
}

/// Each node ejects by itself, so a table that followed ejections would differ from node to node.
fn ejection_moves_no_direct_connection(lab: &Lab) -> Result<()> {
    const PORT: u16 = 9100;
    let edge = lab.edge(&lab.node_a)?;
    let web = lab.direct_service("web").ports(&[(Protocol::Tcp, 80, PORT)]);
    let web = web.annotation("shunt/eject", "true").endpoints([&lab.a1, &lab.a2]);
    let servers = [lab.a1.listen(Protocol::Tcp, PORT)?, lab.a2.listen(Protocol::Tcp, PORT)?];
    lab.apply(&web)?;
    let probe = edge.client.tcp(web.load_balancer());
    probe.reaches(&[&lab.a1, &lab.a2])?;

    servers[0].silence()?;
    eventually(|| {
        let outcome = probe.attempt(std::time::Duration::from_millis(900))?;
        ensure!(outcome == Outcome::Dropped && lab.proxy.log().contains("ejected"), "none is out");
        Ok(())
    })?;
    let redirected = lab.proxy.metric("shunt_redirected_connections_total")?;
    ensure!(redirected == 0.0, "{redirected} connections were redirected in vain");
    servers[0].resume()?;
    probe.reaches(&[&lab.a1, &lab.a2])?.source_kept()?;
    let explained = shunt(lab, &format!("explain {} -o json", web.load_balancer()))?.json()?;
    ensure!(explained["backends"].as_array().map(Vec::len) == Some(2), "{explained}");
    Ok(())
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
