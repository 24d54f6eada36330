//! Checks for `networks.rs`: sizes, checksums, fragments and narrow links.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::{Itertools, iproduct};
use shunt_lab::{Edge, Family, Flow, Host, Lab, Network, Service, eventually};

use super::networks::Pods;
use crate::packets::is_answered_in_fragments;

/// With offload a veth neither finishes a checksum nor checks it. Without, it must split and
/// finish what the programs wrote, and the receiver checks that.
pub fn every_size_is_carried(lab: &Lab, edge: &Edge, service: &Service) -> Result<()> {
    let on_the_way = [(&lab.node_b, "eth0"), (&lab.node_a, "pod-a1"), (&lab.gateway, "to-client")];
    let at_the_ends = [(&edge.client, "eth0"), (&lab.a1, "eth0")];
    let [tcp, udp] = edge.probes(service.load_balancer());
    // 1,500 bytes, less the wrapping, the client's headers and the frame of a request.
    let largest = 1500 - lab.family.pick(56 + 28, 76 + 48) - "5000 \n".len();
    for links in [&[][..], &on_the_way, &at_the_ends] {
        for (host, link) in links {
            host.run(&format!("ethtool --offload {link} tx off"))?;
        }
        // The client starts out with an MTU of 1,500, for which the wrapping has no room.
        forget_path_mtus(lab, &edge.client)?;
        is_told_too_big(lab, || tcp.open()?.transfer(300_000, 300_000).map(drop))?;
        let mut flow = udp.open()?;
        for (up, down) in [(0, 0), (1, 1), (1001, 1001), (largest, 5000)] {
            is_direct(lab, edge, flow.transfer(up, down)?.source.ip())?;
        }
    }
    let counters = ["Tcp", "Udp", "Udp6", "Icmp", "Icmp6"].map(|it| format!("{it}InCsumErrors"));
    for (host, counter) in iproduct!([&edge.client, &lab.a1], counters) {
        ensure!(host.counter(&counter)? == 0, "{} counts {counter}", host.name());
    }
    Ok(())
}

pub fn fragments_in_any_order_take_the_nat_path(
    lab: &Lab,
    edge: &Edge,
    service: &Service,
) -> Result<()> {
    let target = service.load_balancer();
    for (order, was_direct) in iproduct!((0..3).permutations(3), [false, true]) {
        let mut flow = edge.client.udp(target).open()?;
        if was_direct {
            is_direct(lab, edge, flow.ask()?.source.ip())?;
        }
        is_answered_in_fragments(&edge.client, &flow, target, &order)?;
        let [whole, fragmented] = [flow.ask()?, flow.transfer(5000, 5000)?];
        ensure!(whole == fragmented, "{flow} gets both {whole:?} and {fragmented:?}");
    }
    ensure!(lab.proxy_b.direct_packets("fragment")? >= 6, "the reason is not counted");
    Ok(())
}

/// One between the nodes, and one toward the client, whose ICMP errors go to the frontend.
pub fn narrow_links_are_discovered(lab: &Lab, edge: &Edge, pods: Pods) -> Result<()> {
    let (range, node) = (Network::pod_cidr(&lab.node_a, lab.family), lab.node_a.ip(lab.family));
    match pods {
        Pods::Vxlan => lab.node_b.configure("link set vxlan0 mtu 1400")?,
        _ => lab.gateway.configure(&format!("route change {range} via {node} mtu lock 1400"))?,
    }
    let client = edge.client.ip(lab.family);
    lab.gateway.configure(&format!("route add {client} dev to-client mtu lock 1300"))?;
    // A new frontend is probed at once, and so the receiving node learns the first MTU.
    let narrow = lab.direct_service("narrow").endpoints([&lab.a2]);
    super::add(lab, &narrow, 2)?;
    let [tcp, udp] = edge.probes(narrow.load_balancer());

    forget_path_mtus(lab, &edge.client)?;
    is_direct(lab, edge, tcp.open()?.transfer(0, 200_000)?.source.ip())?;
    forget_path_mtus(lab, &lab.a2)?;
    is_told_too_big(lab, || tcp.open()?.transfer(200_000, 0).map(drop))?;

    // The datagram that meets the narrow link is lost, as on any path.
    let retried = |flow: &mut Flow, up, down| {
        eventually(|| flow.exchange(up, down, Duration::from_millis(50)).answer())
            .with_context(|| format!("{flow}, with {up} bytes up and {down} down"))
    };
    forget_path_mtus(lab, &edge.client)?;
    if (pods, lab.family) == (Pods::Bridged, Family::V6) {
        // With or without a Service, br_netfilter joins the pod's fragments and forgets their size.
        udp.open()?.exchange(0, 1350, Duration::from_millis(50));
    } else {
        is_direct(lab, edge, retried(&mut udp.open()?, 0, 1350)?.source.ip())?;
    }
    eventually(|| {
        let route = lab.a2.inspect(&format!("ip route get {client}"))?;
        ensure!(route.contains("mtu 1300"), "the backend was told no MTU for UDP: {route}");
        Ok(())
    })?;
    is_told_too_big(lab, || retried(&mut udp.open()?, 1350, 0).map(drop))
}

fn forget_path_mtus(lab: &Lab, host: &Host) -> Result<()> {
    host.run(&format!("ip -{} route flush cache", lab.family.pick(4, 6))).map(drop)
}

fn is_told_too_big(lab: &Lab, transfer: impl FnOnce() -> Result<()>) -> Result<()> {
    let before = lab.proxy_b.direct_packets("too_big")?;
    transfer()?;
    ensure!(lab.proxy_b.direct_packets("too_big")? > before, "the client was told no MTU");
    Ok(())
}

fn is_direct(lab: &Lab, edge: &Edge, seen: std::net::IpAddr) -> Result<()> {
    ensure!(seen == edge.client.ip(lab.family), "it took the NAT path: the backend saw {seen}");
    Ok(())
}
