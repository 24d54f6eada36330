//! Checksums, segmentation, MTU, TTL and ICMP on a flow that takes the shortcut. What also runs in
//! nftables mode shows that the slow path does the same.

use std::io::Read;
use std::os::fd::AsRawFd;

use anyhow::{Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};
use shunt_lab::Protocol::{Tcp, Udp};
use shunt_lab::{
    Family, Flow, Host, Lab, Mode, Network, Outcome, Protocol, Scenario, eventually, patience,
    scenario,
};

pub fn all() -> Vec<Scenario> {
    let fast = [
        scenario!(checksums_are_right_with_and_without_offload),
        scenario!(a_udp_packet_without_a_checksum_gets_none).family(Family::V4),
        scenario!(large_segments_take_the_shortcut_whole),
    ];
    let alike = [
        scenario!(a_smaller_mtu_is_reported_to_the_client),
        scenario!(the_ttl_counts_the_node_and_expires),
        scenario!(fragments_pass_and_a_closed_port_is_reported),
    ];
    let fast = fast.map(|scenario| scenario.modes(&[Mode::Ebpf]));
    let alike = alike.map(|scenario| scenario.modes(&[Mode::Nftables, Mode::Ebpf]));
    fast.into_iter().chain(alike).map(Scenario::shunt_only).collect()
}

/// Fits an MTU of 1500, but not one of 1400.
const LARGE: usize = 1390;

/// A veth leaves an offloaded checksum unfinished and unchecked. With offload off, a link finishes
/// it from the partial sum that the shortcut wrote, and the receiver checks the result.
fn checksums_are_right_with_and_without_offload(lab: &Lab) -> Result<()> {
    let mut flows = [open(lab, Udp, &lab.b1)?, open(lab, Tcp, &lab.b1)?];
    let after_the_node = [(&lab.gateway, "to-node-b"), (&lab.node_a, "wan0")];
    let at_the_ends = [(&lab.outside, "eth0"), (&lab.b1, "eth0")];
    // A queue keeps replies from going straight into the client's namespace.
    lab.node_a.run("tc qdisc add dev wan0 root pfifo")?;
    for links in [after_the_node, at_the_ends] {
        for (host, link) in links {
            host.run(&format!("ethtool --offload {link} tx off"))?;
        }
        for (flow, size) in itertools::iproduct!(0..flows.len(), [0, 1, 1001]) {
            lab.proxy.shortcuts_ways(&mut flows[flow], 2, size)?;
        }
    }
    for host in [&lab.outside, &lab.b1] {
        for counter in ["TcpInCsumErrors", "UdpInCsumErrors", "Udp6InCsumErrors"] {
            ensure!(host.counter(counter)? == 0, "{} counts {counter}", host.name());
        }
    }
    Ok(())
}

fn a_udp_packet_without_a_checksum_gets_none(lab: &Lab) -> Result<()> {
    let mut flow = open(lab, Udp, &lab.a1)?;
    let (socket, on) = (flow.socket().as_raw_fd(), 1);
    let size = size_of_val(&on) as libc::socklen_t;
    // SAFETY: the kernel reads no more of the value than its size.
    let status = unsafe {
        libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_NO_CHECK, (&raw const on).cast(), size)
    };
    nix::errno::Errno::result(status)?;
    lab.a1.filter("input", "udp checksum != 0 drop")?;
    lab.proxy.shortcuts(&mut flow).map(drop)
}

fn large_segments_take_the_shortcut_whole(lab: &Lab) -> Result<()> {
    const BYTES: usize = 2_000_000;
    const SEGMENTS: usize = 10;
    let mut flow = open(lab, Tcp, &lab.b1)?;
    eventually(|| {
        let before = lab.node_a.forwarded(lab.family)?;
        let fast = lab.proxy.carried(|| flow.transfer(BYTES, BYTES).map(drop))? as usize;
        let slow = lab.node_a.forwarded(lab.family)? - before;
        ensure!(
            slow < 4 && fast < BYTES / 1500,
            "{fast} packets took the shortcut, {slow} did not"
        );
        Ok(())
    })?;

    let mut flow = open(lab, Udp, &lab.b1)?;
    let request = format!("0 {}\n", ".".repeat(100));
    eventually(|| {
        lab.proxy.shortcuts_ways(&mut flow, 2, request.len())?;
        let mut socket = flow.socket();
        setsockopt(socket, sockopt::UdpGsoSegment, &(request.len() as i32))?;
        let carried = lab.proxy.carried(|| {
            socket.send(request.repeat(SEGMENTS).as_bytes())?;
            (0..SEGMENTS).try_for_each(|_| Ok(socket.read(&mut [0; 100]).map(drop)?))
        });
        setsockopt(socket, sockopt::UdpGsoSegment, &0)?;
        let carried = carried? as usize;
        // A veth splits the request unless both its ends agree not to.
        ensure!(carried > SEGMENTS, "{carried} packets took the shortcut");
        Ok(())
    })
}

/// First beyond the node, whose slow path must translate the error. Then on the node's own link.
fn a_smaller_mtu_is_reported_to_the_client(lab: &Lab) -> Result<()> {
    let ways = if lab.mode() == Mode::Ebpf { 2 } else { 0 };
    let mut stream = open(lab, Tcp, &lab.b1)?;
    let mut flow = open(lab, Udp, &lab.b1)?;
    let stages =
        [(&lab.gateway, "to-node-b", 1400, LARGE), (&lab.node_a, "eth0", 1300, LARGE - 100)];
    for (host, link, mtu, too_large) in stages {
        lab.proxy.shortcuts_ways(&mut flow, ways, too_large)?;
        host.configure(&format!("link set {link} mtu {mtu}"))?;
        // shunt hears of a change a moment after it is made.
        eventually(|| {
            let outcome = flow.exchange(too_large, 0, patience() / 100);
            ensure!(outcome == failure(libc::EMSGSIZE), "at an MTU of {mtu}: {outcome}");
            Ok(())
        })?;
        // The client now fragments.
        flow.transfer(too_large, 0)?;
        stream.transfer(200_000, 0)?;
        lab.proxy.shortcuts(&mut stream)?;
    }
    Ok(())
}

fn the_ttl_counts_the_node_and_expires(lab: &Lab) -> Result<()> {
    /// `node_a`, the gateway and `node_b`.
    const ROUTERS: u32 = 3;
    let mut flow = open(lab, Udp, &lab.b1)?;
    let set_ttl = |flow: &Flow, ttl| match lab.family {
        Family::V4 => flow.socket().set_ttl_v4(ttl),
        Family::V6 => flow.socket().set_unicast_hops_v6(ttl),
    };
    match lab.family {
        Family::V4 => setsockopt(flow.socket(), sockopt::Ipv4RecvErr, &true)?,
        Family::V6 => setsockopt(flow.socket(), sockopt::Ipv6RecvErr, &true)?,
    }
    for ttl in 1..=ROUTERS {
        set_ttl(&flow, ROUTERS + 1)?;
        lab.proxy.shortcuts(&mut flow)?;
        set_ttl(&flow, ttl)?;
        let outcome = flow.exchange(0, 0, patience());
        ensure!(outcome == failure(libc::EHOSTUNREACH), "with a TTL of {ttl}: {outcome}");
    }
    let expired = lab.outside.counter(lab.family.pick("IcmpInTimeExcds", "Icmp6InTimeExcds"))?;
    ensure!(expired == u64::from(ROUTERS), "the client heard of {expired} expiries");
    Ok(())
}

fn fragments_pass_and_a_closed_port_is_reported(lab: &Lab) -> Result<()> {
    let mut flow = open(lab, Udp, &lab.a1)?;
    let carried = lab.proxy.carried(|| flow.transfer(5000, 5000).map(drop))?;
    ensure!(carried == 0, "{carried} fragments took the shortcut");
    lab.proxy.shortcuts(&mut flow)?;
    lab.a1.stop_serving();
    let outcome = flow.exchange(0, 0, patience());
    ensure!(outcome == Outcome::Refused, "with no server: {outcome}");
    lab.a1.serve(Udp, Network::SERVER_PORT)?;
    lab.proxy.shortcuts(&mut flow).map(drop)
}

/// From outside through a node port, so that both addresses and both ports are translated.
fn open(lab: &Lab, protocol: Protocol, server: &Host) -> Result<Flow> {
    let web =
        lab.service(&protocol.to_string().to_lowercase()).type_node_port().endpoints([server]);
    lab.apply(&web)?;
    let mut flow = lab.outside.to(protocol, web.node_port(&lab.node_a)).open()?;
    lab.proxy.shortcuts(&mut flow)?;
    Ok(flow)
}

fn failure(errno: i32) -> Outcome {
    std::io::Error::from_raw_os_error(errno).into()
}
