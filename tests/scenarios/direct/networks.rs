//! The same checks on each kind of pod network, in tc and in XDP. `node_b` receives, the backends
//! are on `node_a`, and both filter strictly by the reverse path.

use std::io::Read;

use anyhow::{Result, ensure};
use itertools::Itertools;
use shunt_lab::guest::GuestKernel;
use shunt_lab::{Edge, Lab, Network, Protocol, Scenario, Service, no_dad, subnet};
use shunt_lab::{eventually, scenario};
use socket2::{Domain, Type};

use super::{Held, add, guards, packets};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(routed_in_tc).costly(),
        scenario!(routed_in_xdp),
        scenario!(bridged_in_tc),
        scenario!(bridged_in_xdp).costly(),
        scenario!(vxlan_in_tc),
        scenario!(vxlan_in_xdp).costly(),
        scenario!(works_on_older_kernels).on_kernels(&GuestKernel::ALL).costly(),
    ]
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pods {
    Routed,
    Bridged,
    Vxlan,
}

#[derive(Clone, Copy, PartialEq)]
enum Hook {
    Tc,
    Xdp,
}

fn routed_in_tc(lab: &Lab) -> Result<()> {
    nothing_goes_wrong(lab, Pods::Routed, Hook::Tc)
}

fn routed_in_xdp(lab: &Lab) -> Result<()> {
    nothing_goes_wrong(lab, Pods::Routed, Hook::Xdp)
}

fn bridged_in_tc(lab: &Lab) -> Result<()> {
    nothing_goes_wrong(lab, Pods::Bridged, Hook::Tc)
}

fn bridged_in_xdp(lab: &Lab) -> Result<()> {
    nothing_goes_wrong(lab, Pods::Bridged, Hook::Xdp)
}

fn vxlan_in_tc(lab: &Lab) -> Result<()> {
    nothing_goes_wrong(lab, Pods::Vxlan, Hook::Tc)
}

fn vxlan_in_xdp(lab: &Lab) -> Result<()> {
    nothing_goes_wrong(lab, Pods::Vxlan, Hook::Xdp)
}

fn works_on_older_kernels(lab: &Lab) -> Result<()> {
    let edge = start(lab, Pods::Routed, Hook::Xdp)?;
    // Linux 6.1 does not say whether a veth takes frames from XDP.
    let sends = !lab.node_b.read("/proc/sys/kernel/osrelease")?.starts_with("6.1.");
    lab.proxy_b.await_xdp([1, 1, sends.into()])?;
    let web = passes_the_receiving_node_by(lab, &edge, if sends { Hook::Xdp } else { Hook::Tc })?;
    ensure!(!lab.proxy_b.log().contains("runs in tc"), "the kernel refuses the XDP program");
    packets::every_size_is_carried(lab, &edge, &web)
}

fn nothing_goes_wrong(lab: &Lab, pods: Pods, hook: Hook) -> Result<()> {
    let edge = start(lab, pods, hook)?;
    guards::the_unwrapping_is_no_way_in(lab, &edge)?;
    // XDP cannot send into a tunnel.
    let wraps_in = if pods == Pods::Vxlan { Hook::Tc } else { hook };
    let web = passes_the_receiving_node_by(lab, &edge, wraps_in)?;
    let mut held = Held::open(&edge.probes(web.load_balancer()), 2)?;

    let mixed = lab.direct_service("mixed").endpoints([&lab.a1, &lab.a2, &lab.b1]);
    add(lab, &mixed, 4)?;
    for probe in edge.probes(mixed.load_balancer()) {
        let answers = probe.reaches(&[&lab.a1, &lab.a2, &lab.b1])?;
        answers.source_kept()?.on_port(Network::SERVER_PORT)?;
    }
    packets::every_size_is_carried(lab, &edge, &web)?;
    packets::fragments_in_any_order_take_the_nat_path(lab, &edge, &mixed)?;
    packets::narrow_links_are_discovered(lab, &edge, pods)?;
    follows_neighbours_and_routes(lab, pods, &edge, &web, &mut held)?;

    lab.proxy_b.kill()?;
    lab.node_b.configure("link set eth0 down\nlink set side0 down")?;
    edge.route_to(&lab.node_a)?;
    held.go_on()
}

fn start(lab: &Lab, pods: Pods, hook: Hook) -> Result<Edge<'_>> {
    match pods {
        Pods::Routed => {}
        Pods::Bridged => lab.bridge_pods(lab.family)?,
        Pods::Vxlan => lab.tunnel_between_nodes(lab.family)?,
    }
    let flags = (hook == Hook::Xdp).then_some("--ebpf-xdp-links=eth0");
    for proxy in [&lab.proxy, &lab.proxy_b] {
        let node = proxy.node();
        if hook == Hook::Xdp {
            // As between real cards: checksums are finished, and the far end takes frames from XDP.
            lab.gateway.run(&format!("ethtool --offload to-{} tx off gro on", node.name()))?;
            node.run("ethtool --offload eth0 rxvlan off rx-vlan-stag-hw-parse off")?;
        }
        node.set_sysctl("net/ipv4/conf/all/rp_filter", "1")?;
        node.filter("prerouting", "meta l4proto { tcp, udp } fib saddr . iif oif missing drop")?;
        // The filter would drop an ARP request in a tunnel that names the node's primary address.
        node.set_sysctl("net/ipv4/conf/all/arp_announce", "2")?;
        proxy.start(&lab.launch().flags(flags))?;
    }
    lab.sync()?;
    lab.edge(&lab.node_b)
}

/// Its firewall and conntrack see nothing, and a capture sees only what tc wraps.
fn passes_the_receiving_node_by(lab: &Lab, edge: &Edge, wraps_in: Hook) -> Result<Service> {
    const TELLTALE: usize = 777;
    let web = lab.direct_service("web").endpoints([&lab.a1]);
    let (frontend, family) = (web.load_balancer(), lab.family.nft_name());
    add(lab, &web, 2)?;
    lab.node_b.filter("prerouting", &format!("{family} daddr {} drop", frontend.ip()))?;
    for probe in edge.probes(frontend) {
        probe.reaches(&[&lab.a1])?.source_kept()?;
    }
    for protocol in Protocol::TCP_AND_UDP {
        let tracked = lab.node_b.tracked(lab.family, protocol)?;
        let tracked = tracked.iter().filter(|it| it.target == frontend).collect_vec();
        ensure!(tracked.is_empty(), "the receiving node tracks {tracked:?}");
    }

    let all_frames = i32::from((libc::ETH_P_ALL as u16).to_be());
    eventually(|| {
        let mut capture = lab.node_b.any_socket(Domain::PACKET, Type::DGRAM, all_frames.into())?;
        capture.set_nonblocking(true)?;
        let before = lab.proxy_b.direct_packets("xdp")?;
        for probe in edge.probes(frontend) {
            probe.open()?.transfer(TELLTALE, 0)?;
        }
        let mut frame = [0; 1000];
        let is_seen = std::iter::from_fn(|| {
            let length = capture.read(&mut frame).ok()?;
            Some(frame[..length].ends_with(&[&[b'.'; TELLTALE][..], b"\n"].concat()))
        })
        .any(|is_telltale| is_telltale);
        let is_counted = lab.proxy_b.direct_packets("xdp")? > before;
        let expected = (wraps_in == Hook::Tc, wraps_in == Hook::Xdp);
        ensure!((is_seen, is_counted) == expected, "captured: {is_seen}, in XDP: {is_counted}");
        Ok(())
    })?;
    Ok(web)
}

fn follows_neighbours_and_routes(
    lab: &Lab,
    pods: Pods,
    edge: &Edge,
    web: &Service,
    held: &mut Held,
) -> Result<()> {
    let (next_hop, far_link, own_link) = match pods {
        Pods::Vxlan => (&lab.node_a, "vxlan0", "vxlan0"),
        Pods::Routed | Pods::Bridged => (&lab.gateway, "to-node-b", "eth0"),
    };
    next_hop.configure(&format!("link set {far_link} address 02:00:00:00:0a:01"))?;
    lab.node_b.configure(&format!("neighbour flush dev {own_link}"))?;
    held.go_on()?;

    let (family, backend) = (lab.family, lab.a1.ip(lab.family));
    lab.link((&lab.node_a, "side0"), (&lab.node_b, "side0"))?;
    let [a, b] = [1, 2].map(|number| subnet([172, 20, 0, number], family));
    for (node, own, via, beyond) in
        [(&lab.node_a, a, b, lab.node_b.ip(family)), (&lab.node_b, b, a, backend)]
    {
        let (no_dad, via) = (no_dad(family), via.addr());
        node.configure(&format!(
            "address add {own} dev side0 {no_dad}\nroute add {beyond} via {via}"
        ))?;
    }
    match pods {
        Pods::Vxlan => lab.node_b.configure("link del vxlan0")?,
        _ => lab.gateway.configure(&format!("route add blackhole {backend}"))?,
    }
    // The new link gets its programs a moment after it appears.
    eventually(|| edge.client.udp(web.load_balancer()).outcome()?.answer())?;
    held.go_on()
}
