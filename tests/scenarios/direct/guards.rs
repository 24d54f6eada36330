//! A check for `networks.rs`: what a node refuses to unwrap.

use std::io::Read;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use shunt_lab::{Addresses, Edge, Host, Lab, Listener, Protocol, patience};
use socket2::Socket;

use crate::packets::{ip_packet, raw_socket, send_raw};

const PORT: u16 = 7368;
/// The wrapper's length, and the places of its fields.
const WRAPPER: usize = 28;
const KIND: usize = 1;
const IS_MOVED: usize = 3;
const TOKEN: usize = 4;
const FIRST_SOURCE_PORT: u16 = 5000;

/// The worst case: the sender has the backend's token, from the answer to a probe.
pub fn the_unwrapping_is_no_way_in(lab: &Lab, edge: &Edge) -> Result<()> {
    let ip = |host: &Host| host.ip(lab.family);
    let (node, a1, a2, client) = (&lab.node_b, &lab.a1, &lab.a2, ip(&edge.client));
    let guarded = lab.direct_service("guarded").ports(&Listener::SERVICE_PORTS).endpoints([a1]);
    let guarded = guarded.source_ranges([client, ip(&lab.pod)].map(ipnet::IpNet::from));
    let other = lab.service("other").type_load_balancer().ports(&Listener::SERVICE_PORTS);
    lab.put(&other.endpoints([a1]))?;
    let answers = Capture::on(lab, node, Protocol::Udp)?;
    super::add(lab, &guarded, 2)?;
    let (_, answer) = answers.next(|[source, _]| source == PORT).context("no probe's answer")?;
    let mut token = answer[8..8 + WRAPPER].to_vec();
    token[KIND] = 0;
    let [guessed, moved] = [TOKEN, IS_MOVED].map(|place| {
        let mut wrapper = token.clone();
        wrapper[place] ^= 1;
        wrapper
    });

    let (frontend, stranger) =
        (guarded.load_balancer(), Addresses::twins([198, 51, 100, 11]).of(lab.family));
    // The sender, whose address it gives, the pod, the wrapper, and the ends of the inner packet.
    let cases = [
        ("from a pod here", a2, a2, a1, &token, client, frontend),
        ("from a pod elsewhere", &lab.b1, &lab.b1, a1, &token, client, frontend),
        ("from a pod, in a node's name", a2, node, a1, &token, client, frontend),
        ("from a pod, as if moved", a2, node, a1, &moved, client, frontend),
        ("with a wrong token", node, node, a1, &guessed, client, frontend),
        ("to another pod", node, node, a2, &token, client, frontend),
        ("in a pod's name", node, node, a1, &token, ip(&lab.pod), frontend),
        ("for a pod", node, node, a1, &token, client, SocketAddr::new(ip(a1), Listener::PORT)),
        ("for the cluster IP", node, node, a1, &token, client, guarded.cluster_ip()),
        ("for another Service", node, node, a1, &token, client, other.load_balancer()),
        ("outside the source ranges", node, node, a1, &token, stranger, frontend),
        ("genuine", node, node, a1, &token, client, frontend),
    ];
    for protocol in Protocol::TCP_AND_UDP {
        let pods = [Capture::on(lab, a1, protocol)?, Capture::on(lab, a2, protocol)?];
        let refused = lab.proxy.direct_packets("bad_wrapper")?;
        for ((_, sender, name, pod, wrapper, source, target), port) in
            cases.into_iter().zip(FIRST_SOURCE_PORT..)
        {
            let (mut payload, mut packet) = (wrapper.clone(), Vec::new());
            let inner = ip_packet(source, target.ip());
            match protocol {
                Protocol::Udp => inner.udp(port, target.port()).write(&mut payload, b"0\n")?,
                _ => inner.tcp(port, target.port(), 1, 1000).syn().write(&mut payload, b"")?,
            }
            ip_packet(ip(name), ip(pod)).udp(port, PORT).write(&mut packet, &payload)?;
            send_raw(sender, &packet, ip(pod))?;
        }
        let arrival = |pod: &Capture| {
            let ([port, _], _) = pod.next(|[_, destination]| destination == Listener::PORT)?;
            Some(cases[usize::from(port - FIRST_SOURCE_PORT)].0)
        };
        let first = arrival(&pods[0]);
        ensure!(first == Some("genuine"), "the backend got the {protocol} packet {first:?}");
        for pod in &pods {
            pod.socket.set_nonblocking(true)?;
            let later = arrival(pod);
            ensure!(later.is_none(), "a pod got the {protocol} packet {later:?}");
        }
        let refused = lab.proxy.direct_packets("bad_wrapper")? - refused;
        ensure!(refused >= 9, "only {refused} packets were refused");
    }
    // Nothing listens on that port, and the pod's own error reaches the client.
    edge.probes(frontend).iter().try_for_each(|probe| probe.is_refused())
}

/// What a host receives in one protocol.
struct Capture {
    socket: Socket,
    /// A raw socket hands over the IPv4 header, but not the IPv6 one.
    skipped: usize,
}

impl Capture {
    fn on(lab: &Lab, host: &Host, protocol: Protocol) -> Result<Capture> {
        let number = if protocol == Protocol::Udp { libc::IPPROTO_UDP } else { libc::IPPROTO_TCP };
        let socket = raw_socket(host, lab.family, number)?;
        socket.set_read_timeout(Some(patience()))?;
        Ok(Capture { socket, skipped: lab.family.pick(20, 0) })
    }

    /// The next packet whose ports are wanted, from its transport header on.
    fn next(&self, is_wanted: impl Fn([u16; 2]) -> bool) -> Option<([u16; 2], Vec<u8>)> {
        let mut buffer = [0; 2000];
        loop {
            let length = (&self.socket).read(&mut buffer).ok()?;
            let packet = &buffer[self.skipped..length];
            let ports = [0, 2].map(|at| u16::from_be_bytes([packet[at], packet[at + 1]]));
            if is_wanted(ports) {
                return Some((ports, packet.to_vec()));
            }
        }
    }
}
