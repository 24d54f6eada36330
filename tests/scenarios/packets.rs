//! Packets that are hard to translate: fragments, ICMP errors and stray TCP segments.

use std::io::Read;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use etherparse::{
    IpFragOffset, IpHeaders, IpNumber, Ipv4Header, Ipv6Extensions, Ipv6FragmentHeader,
    PacketBuilder, PacketBuilderStep, SlicedPacket, TcpSlice, TransportSlice,
};
use shunt_lab::{Addresses, Family, Flow, Host, Lab, Mode, Network, Scenario, patience, scenario};
use socket2::{Domain, Socket, Type};

const HOP_LIMIT: u8 = 64;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(fragmented_udp_passes_both_ways),
        scenario!(fragments_out_of_order_reach_one_backend),
        scenario!(path_mtu_discovery_works_toward_the_backend),
        scenario!(path_mtu_discovery_works_toward_the_client),
        scenario!(a_reply_outside_the_window_does_not_reset_the_connection).kube_proxy_fails(
            &[Mode::Nftables],
            &["TCP from pod", "Connection reset by peer"],
            "conntrack is made liberal, so a stray segment is translated like any other",
        ),
        scenario!(strict_window_tracking_drops_the_stray_reply_in_iptables_mode)
            .flags(&["--conntrack-tcp-strict"])
            .modes(&Mode::IPTABLES)
            .shunt_only(),
        scenario!(asymmetric_routes_keep_working).kube_proxy_fails(
            &Mode::IPTABLES,
            &["a transfer over the asymmetric route: dropped"],
            "conntrack is made liberal, so invalid packets need not be dropped",
        ),
    ]
}

pub fn raw_socket(host: &Host, family: Family, protocol: i32) -> Result<Socket> {
    let domain = family.pick(Domain::IPV4, Domain::IPV6);
    host.any_socket(domain, Type::RAW, protocol.into())
}

pub fn send_raw(host: &Host, packet: &[u8], destination: IpAddr) -> Result<()> {
    let socket = raw_socket(host, Family::of(destination), libc::IPPROTO_RAW)?;
    socket.send_to(packet, &SocketAddr::new(destination, 0).into())?;
    Ok(())
}

pub fn ip_packet(source: IpAddr, destination: IpAddr) -> PacketBuilderStep<IpHeaders> {
    match (source, destination) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            PacketBuilder::ipv4(from.octets(), to.octets(), HOP_LIMIT)
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            PacketBuilder::ipv6(from.octets(), to.octets(), HOP_LIMIT)
        }
        _ => panic!("{source} and {destination} differ in family"),
    }
}

/// Splits a whole IP packet into fragments with `size` bytes of payload each.
fn fragments(packet: &[u8], size: usize, identification: u16) -> Result<Vec<Vec<u8>>> {
    let (headers, payload) = IpHeaders::from_slice(packet)?;
    let count = payload.payload.len().div_ceil(size);
    let fragment = |(number, piece): (usize, &[u8])| {
        let offset = IpFragOffset::try_new((number * size / 8).try_into()?)?;
        let has_more = number + 1 < count;
        let headers = match headers.clone() {
            IpHeaders::Ipv4(header, extensions) => IpHeaders::Ipv4(
                Ipv4Header {
                    identification,
                    fragment_offset: offset,
                    more_fragments: has_more,
                    dont_fragment: false,
                    ..header
                },
                extensions,
            ),
            IpHeaders::Ipv6(header, _) => {
                let fragment =
                    Ipv6FragmentHeader::new(IpNumber::UDP, offset, has_more, identification.into());
                IpHeaders::Ipv6(
                    header,
                    Ipv6Extensions { fragment: Some(fragment), ..Default::default() },
                )
            }
        };
        let mut bytes = Vec::new();
        PacketBuilder::ip(headers).write(&mut bytes, IpNumber::UDP, piece)?;
        Ok(bytes)
    };
    payload.payload.chunks(size).enumerate().map(fragment).collect()
}

fn local_address(flow: &Flow) -> Result<SocketAddr> {
    flow.socket().local_addr()?.as_socket().context("not an IP socket")
}

fn fragmented_udp_passes_both_ways(lab: &Lab) -> Result<()> {
    let web = lab.service("web").type_node_port().endpoints([&lab.a1, &lab.b1]);
    lab.apply(&web)?;
    for client in lab.clients() {
        // IPVS meets the node's own datagram before it is fragmented, and refuses it as too long.
        let sends_fragments = lab.mode() != Mode::Ipvs || client.name() != lab.node_a.name();
        let [small, large] = if sends_fragments { [5000, 9000] } else { [0, 0] };
        for target in web.frontends(&lab.node_a) {
            let mut flow = client.udp(target).open()?;
            let first = flow.transfer(small, 9000)?;
            flow.warm_up()?;
            let later = flow.transfer(large, 5000)?;
            ensure!(later == first, "a flow changed from {first:?} to {later:?}");
        }
    }
    Ok(())
}

/// cilium/cilium#25709
fn fragments_out_of_order_reach_one_backend(lab: &Lab) -> Result<()> {
    let web = lab.service("web").type_node_port().endpoints([&lab.a1, &lab.a2, &lab.b1]);
    lab.apply(&web)?;
    for target in web.frontends(&lab.node_a) {
        let probe = lab.outside.udp(target);
        for flow in [probe.open()?, probe.open_warm()?.0] {
            is_answered_in_fragments(&lab.outside, &flow, target, &[2, 0, 1])?;
        }
    }
    Ok(())
}

/// Sends one request over the UDP `flow` in three fragments, in this `order`.
pub fn is_answered_in_fragments(
    client: &Host,
    flow: &Flow,
    target: SocketAddr,
    order: &[usize],
) -> Result<()> {
    let request = format!("7 {}\n", ".".repeat(3000));
    let source = local_address(flow)?;
    let mut whole = Vec::new();
    ip_packet(source.ip(), target.ip())
        .udp(source.port(), target.port())
        .write(&mut whole, request.as_bytes())?;
    let pieces = fragments(&whole, 1200, source.port())?;
    for &number in order {
        send_raw(client, &pieces[number], target.ip())?;
    }
    let mut reply = [0; 200];
    flow.socket().set_read_timeout(Some(patience() / 4))?;
    let length = flow.socket().read(&mut reply).with_context(|| format!("{flow}: no reply"))?;
    ensure!(reply[..length].ends_with(b" .......\n"), "{flow}: a wrong reply");
    Ok(())
}

/// cilium/cilium#47755
fn path_mtu_discovery_works_toward_the_backend(lab: &Lab) -> Result<()> {
    let (range, node) = (Network::pod_cidr(&lab.node_b, lab.family), lab.node_b.ip(lab.family));
    lab.gateway.configure(&format!("route change {range} via {node} mtu lock 1300"))?;
    let web = lab.service("web").type_node_port().endpoints([&lab.b1]);
    lab.apply(&web)?;
    // The pod first: once the node has learnt the MTU, it answers in the gateway's place.
    for client in [&lab.pod, &lab.outside] {
        for target in web.frontends(&lab.node_a) {
            client.tcp(target).open_warm()?.0.transfer(200_000, 0)?;
        }
    }
    lab.node_a.tcp(web.cluster_ip()).open_warm()?.0.transfer(200_000, 0).map(drop)
}

fn path_mtu_discovery_works_toward_the_client(lab: &Lab) -> Result<()> {
    let client = lab.outside.ip(lab.family);
    lab.node_a.configure(&format!("route add {client} dev wan0 mtu lock 1300"))?;
    let masqueraded = lab.service("masqueraded").type_node_port().endpoints([&lab.b1]);
    let local = lab.service("local").type_node_port().external_local().endpoints([&lab.a1]);
    lab.apply(&[&masqueraded, &local])?;
    for service in [masqueraded, local] {
        lab.outside.tcp(service.node_port(&lab.node_a)).open_warm()?.0.transfer(0, 200_000)?;
    }
    Ok(())
}

/// kubernetes/kubernetes#74839. Were the segment to reach the client with the backend's own
/// address, the client would answer with a reset that the backend takes for its connection's.
fn a_reply_outside_the_window_does_not_reset_the_connection(lab: &Lab) -> Result<()> {
    let web = lab.service("web").type_node_port().external_local().endpoints([&lab.a1]);
    lab.apply(&web)?;
    for probe in [lab.pod.tcp(web.cluster_ip()), lab.outside.tcp(web.node_port(&lab.node_a))] {
        let mut flow = probe.open()?;
        let client = flow.ask()?.source;
        let capture = raw_socket(&lab.a1, lab.family, libc::IPPROTO_TCP)?;
        flow.ask()?;
        let (client_next, server_next) = sequence_numbers(&capture, lab.family, client.port())?;

        let mut stray = Vec::new();
        ip_packet(lab.a1.ip(lab.family), client.ip())
            .tcp(Network::SERVER_PORT, client.port(), server_next.wrapping_add(1 << 30), 500)
            .ack(client_next)
            .write(&mut stray, b"late")?;
        send_raw(&lab.a1, &stray, client.ip())?;
        flow.warm_up()?;
    }
    Ok(())
}

fn strict_window_tracking_drops_the_stray_reply_in_iptables_mode(lab: &Lab) -> Result<()> {
    ensure!(lab.node_a.sysctl("net/netfilter/nf_conntrack_tcp_be_liberal")? == "0");
    a_reply_outside_the_window_does_not_reset_the_connection(lab)
}

/// What the client will send next, and what it has acknowledged, from its next request.
fn sequence_numbers(mut capture: &Socket, family: Family, client_port: u16) -> Result<(u32, u32)> {
    capture.set_read_timeout(Some(patience()))?;
    let mut buffer = [0; 2000];
    loop {
        let length = capture.read(&mut buffer)?;
        // A raw socket hands over the IPv4 header, but not the IPv6 one.
        let segment = match family {
            Family::V6 => TcpSlice::from_slice(&buffer[..length])?,
            Family::V4 => match SlicedPacket::from_ip(&buffer[..length])?.transport {
                Some(TransportSlice::Tcp(segment)) => segment,
                _ => continue,
            },
        };
        if segment.source_port() == client_port && !segment.payload().is_empty() {
            let next = segment.sequence_number().wrapping_add(segment.payload().len().try_into()?);
            return Ok((next, segment.acknowledgment_number()));
        }
    }
}

/// kubernetes/kubernetes#94861. The node sees one direction of a connection that is no Service's.
fn asymmetric_routes_keep_working(lab: &Lab) -> Result<()> {
    lab.apply(&lab.service("web").endpoints([&lab.b1]))?;
    lab.link((&lab.gateway, "back0"), (&lab.outside, "back0"))?;
    let client = lab.outside.ip(lab.family);
    let [near, far] = [1, 2].map(|host| Addresses::twins([172, 21, 0, host]).of(lab.family));
    let prefix = lab.family.pick(24, 64);
    lab.outside.configure(&format!("address add {far}/{prefix} dev back0"))?;
    lab.gateway.configure(&format!(
        "address add {near}/{prefix} dev back0\nroute add {client} via {far}"
    ))?;

    let direct = (lab.b1.ip(lab.family), Network::SERVER_PORT).into();
    let mut flow = lab.outside.tcp(direct).from(client).open()?;
    let answer = flow.exchange(50_000, 50_000, patience() / 4).answer();
    ensure!(answer.context("a transfer over the asymmetric route")?.is_from(&lab.b1));
    Ok(())
}
