//! The unwrapping is no way in.

use std::io::Read;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use shunt_lab::{Addresses, Host, Lab, Listener, Protocol, Scenario, patience, scenario};
use socket2::Socket;

use crate::packets::ip_packet;

const PORT: u16 = 7368;
const WRAPPER: usize = 28;
const KIND: usize = 1;
const TOKEN: usize = 4;

pub fn all() -> Vec<Scenario> {
    vec![scenario!(only_a_nodes_packet_for_the_frontends_own_backend_is_unwrapped)]
}

fn bound(lab: &Lab, host: &Host, port: u16) -> Result<Socket> {
    let socket = host.socket(lab.family, Protocol::Udp)?;
    socket.bind(&SocketAddr::new(host.ip(lab.family), port).into())?;
    socket.set_read_timeout(Some(patience()))?;
    Ok(socket)
}

/// The worst case: the sender has the backend's token, from a probe that reached the pod itself.
fn only_a_nodes_packet_for_the_frontends_own_backend_is_unwrapped(lab: &Lab) -> Result<()> {
    let at = |host: &Host, port| SocketAddr::new(host.ip(lab.family), port);
    let allowed = [lab.outside.ip(lab.family), lab.pod.ip(lab.family)].map(ipnet::IpNet::from);
    let ports = [(Protocol::Udp, 80, Listener::PORT)];
    let web = lab.direct_service("web").ports(&ports).source_ranges(allowed).endpoints([&lab.b1]);
    let other = lab.service("other").type_load_balancer().ports(&ports).endpoints([&lab.b1]);

    let mut wrapper = [0; WRAPPER];
    lab.proxy_b.stop()?;
    let overheard = bound(lab, &lab.b1, PORT)?;
    lab.apply(&[&web, &other])?;
    ensure!((&overheard).read(&mut wrapper)? == WRAPPER, "a short probe");
    wrapper[KIND] = 0;
    lab.proxy_b.start(lab.launch())?;
    lab.sync()?;
    lab.proxy.await_direct(1)?;

    let servers = [bound(lab, &lab.b1, Listener::PORT)?, bound(lab, &lab.b2, Listener::PORT)?];
    let mut guessed = wrapper;
    guessed[TOKEN] ^= 1;
    let (node, b1, client, frontend) =
        (&lab.node_a, &lab.b1, lab.outside.ip(lab.family), web.load_balancer());
    let stranger = Addresses::twins([203, 0, 113, 11]).of(lab.family);
    let cases = [
        ("from a pod here", &lab.b2, b1, wrapper, client, frontend),
        ("from a pod elsewhere", &lab.pod, b1, wrapper, client, frontend),
        ("a wrong token", node, b1, guessed, client, frontend),
        ("to another pod", node, &lab.b2, wrapper, client, frontend),
        ("in a pod's name", node, b1, wrapper, lab.pod.ip(lab.family), frontend),
        ("for a pod", node, b1, wrapper, client, at(b1, Listener::PORT)),
        ("for the cluster IP", node, b1, wrapper, client, web.cluster_ip()),
        ("for another Service", node, b1, wrapper, client, other.load_balancer()),
        ("outside the source ranges", node, b1, wrapper, stranger, frontend),
        ("genuine", node, b1, wrapper, client, frontend),
    ];
    for ((name, sender, pod, wrapper, source, target), port) in cases.into_iter().zip(5000..) {
        let mut datagram = wrapper.to_vec();
        let inner = ip_packet(source, target.ip()).udp(port, target.port());
        inner.write(&mut datagram, name.as_bytes())?;
        bound(lab, sender, 0)?.send_to(&datagram, &at(pod, PORT).into())?;
    }
    let mut text = [0; 100];
    let length = (&servers[0]).read(&mut text)?;
    let first = String::from_utf8_lossy(&text[..length]).into_owned();
    ensure!(first == "genuine", "the backend got the packet that is {first}");
    for mut server in &servers {
        server.set_nonblocking(true)?;
        ensure!(server.read(&mut text).is_err(), "a pod got {}", String::from_utf8_lossy(&text));
    }
    let refused = lab.proxy_b.direct_packets("bad_wrapper")?;
    ensure!(refused == 8, "{refused} packets were refused");
    Ok(())
}
