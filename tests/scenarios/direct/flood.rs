//! A flood of new flows, half TCP and half UDP. `--size` sets their number.

use std::fs;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use shunt_lab::{Addresses, Lab, Proxy, Scenario, eventually, runner, scenario};

use super::{Held, add};
use crate::packets::{ip_packet, raw_socket};

const PORTS_A_SOURCE: usize = 50_000;
const FIRST_PORT: u16 = 1024;

pub fn all() -> Vec<Scenario> {
    vec![scenario!(leaves_the_receiving_node_no_state)]
}

fn leaves_the_receiving_node_no_state(lab: &Lab) -> Result<()> {
    let flows = runner::extent().size.unwrap_or(20_000);
    let edge = lab.edge(&lab.node_b)?;
    let web = lab.direct_service("web").endpoints([&lab.a1]);
    let other = lab.service("other").type_load_balancer().endpoints([&lab.a2]);
    lab.put(&other)?;
    add(lab, &web, 2)?;
    let source = |flow: usize| {
        let host = u8::try_from(flow / PORTS_A_SOURCE)?;
        anyhow::Ok(Addresses::twins([198, 51, 101, host]).of(lab.family))
    };
    // The backend's node shares the machine's conntrack limit, so it must keep none of them.
    let sources = shunt_lab::subnet([198, 51, 101, 0], lab.family);
    lab.node_a.filter("forward", &format!("{} saddr {sources} drop", lab.family.nft_name()))?;

    let mut held = Held::open(&edge.probes(web.load_balancer()), 2)?;
    let mut bystanders = Held::open(&edge.probes(other.load_balancer()), 1)?;
    let before = Footprint::of(&lab.proxy_b)?;
    let (socket, target) =
        (raw_socket(&edge.client, lab.family, libc::IPPROTO_RAW)?, web.load_balancer());
    let mut packet = Vec::new();
    for flow in 0..flows {
        let (ip, port) =
            (ip_packet(source(flow)?, target.ip()), FIRST_PORT + (flow % PORTS_A_SOURCE) as u16);
        packet.clear();
        match flow % 2 {
            0 => ip.udp(port, target.port()).write(&mut packet, b"0\n")?,
            _ => ip.tcp(port, target.port(), 1, 1000).syn().write(&mut packet, b"")?,
        }
        socket.send_to(&packet, &SocketAddr::new(target.ip(), 0).into())?;
        if flow % flows.div_ceil(10) == 0 {
            bystanders.go_on()?;
            Held::open(&edge.probes(other.load_balancer()), 1)?;
        }
    }
    eventually(|| {
        let wrapped = lab.proxy_b.direct_packets("tc")?;
        ensure!(wrapped >= flows as u64, "only {wrapped} packets were wrapped");
        Ok(())
    })?;
    let after = Footprint::of(&lab.proxy_b)?;
    println!("{flows} flows took the receiving node from {before:?} to {after:?}");
    ensure!(
        after.tracked < before.tracked + 100
            && after.resident_kib < before.resident_kib + 2048
            && after.maps_kib < before.maps_kib + 64,
        "the receiving node grew from {before:?} to {after:?}"
    );
    // A large flood has evicted them from the map on the backend's node.
    held.go_on()
}

#[derive(Debug)]
struct Footprint {
    tracked: u64,
    resident_kib: u64,
    maps_kib: u64,
}

impl Footprint {
    fn of(proxy: &Proxy) -> Result<Footprint> {
        let mut maps = std::collections::BTreeMap::new();
        for entry in fs::read_dir(format!("/proc/{}/fdinfo", proxy.pid()?))? {
            // A descriptor may have been closed meanwhile.
            let info = fs::read_to_string(entry?.path()).unwrap_or_default();
            let field = |name: &str| {
                info.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok())
            };
            maps.extend(field("map_id:").zip(field("memlock:")));
        }
        ensure!(!maps.is_empty(), "the proxy holds no eBPF map");
        Ok(Footprint {
            tracked: proxy.node().sysctl("net/netfilter/nf_conntrack_count")?.parse()?,
            resident_kib: proxy.usage()?.resident_kib,
            maps_kib: maps.values().sum::<u64>() / 1024,
        })
    }
}
