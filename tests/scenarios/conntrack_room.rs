//! Conntrack without room for new connections: its table, or masquerade's ports.

use std::net::{SocketAddr, UdpSocket};
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use itertools::iproduct;
use shunt_lab::Protocol::Udp;
use shunt_lab::{Family, Lab, Mode, Network, Scenario, Service, scenario};

use crate::commands::shunt;
use crate::metrics::becomes;

/// Masquerade keeps such a source port below 512, so few flows use them all. IPVS rejects port 20.
pub const LOW_PORTS: Range<u16> = 21..420;

pub fn all() -> Vec<Scenario> {
    [
        scenario!(masquerade_out_of_ports_is_named_with_its_backend),
        scenario!(masquerade_out_of_all_high_ports_is_named).modes(&[Mode::Nftables]).costly(),
        scenario!(a_nearly_full_table_is_named)
            .family(Family::V4)
            .costly()
            .always_in(&[Mode::Nftables]),
    ]
    .map(|scenario| scenario.fresh().shunt_only())
    .into()
}

/// A NodePort with one backend, `a1`, that has seen a flow from each of `ports` of three clients.
pub fn crowded_node_port(lab: &Lab, ports: Range<u16>) -> Result<Service> {
    lab.node_a.set_conntrack_timeout("udp_timeout", 600)?;
    let service = lab.service("crowded").type_node_port().ports(&[(Udp, 80, Network::SERVER_PORT)]);
    let service = service.endpoints([&lab.a1]);
    lab.apply(&service)?;
    let target = service.node_port(&lab.node_a);
    lab.outside.udp(target).answer()?;
    let sources = lab.outside_sources(lab.family).into_iter().take(3);
    lab.outside.enter(move || {
        for source in iproduct!(sources, ports).map(SocketAddr::from) {
            UdpSocket::bind(source)?.send_to(b".", target)?;
        }
        Ok(())
    })?;
    Ok(service)
}

/// Shows `node_a`'s programs the number in this file as the table's limit, since the real one is
/// the whole machine's.
pub fn pretend_table_limit(lab: &Lab, limit: u32) -> Result<PathBuf> {
    let file = lab.folder().join("nf_conntrack_max");
    std::fs::write(&file, limit.to_string())?;
    let sysctl = "/proc/sys/net/netfilter/nf_conntrack_max";
    lab.node_a.run(&format!("mount --bind {} {sysctl}", file.display()))?;
    Ok(file)
}

fn backend(lab: &Lab) -> SocketAddr {
    SocketAddr::new(lab.a1.ip(lab.family), Network::SERVER_PORT)
}

fn masquerade_out_of_ports_is_named_with_its_backend(lab: &Lab) -> Result<()> {
    let service = crowded_node_port(lab, LOW_PORTS)?;
    let client = lab.outside.udp(service.node_port(&lab.node_a));
    client.source_port(LOW_PORTS.end).is_dropped()?;

    let backend = backend(lab);
    let words = format!("masquerade has run out of ports toward {backend}/udp");
    shunt(lab, "doctor")?.fails()?.says(&[&format!("PROBLEM {words} (511 of 511 ports of")])?;
    ensure!(lab.proxy.logged(&["WARN", &words])?.len() == 1);
    let exhausted = format!(r#"shunt_masquerade_exhausted{{backend="{backend}",protocol="udp"}}"#);
    becomes(lab, &exhausted, |value| value == 1.0)?;
    let failed = f64::from(3 * LOW_PORTS.len() as u32 + 1 - 511);
    becomes(lab, "shunt_conntrack_failed_inserts_total", |count| count == failed)?;

    lab.node_a.run("conntrack --flush")?;
    let words = format!("masquerade ran out of ports in the last five minutes toward {backend}");
    shunt(lab, "doctor")?.fails()?.says(&[&words])?;
    Ok(())
}

fn masquerade_out_of_all_high_ports_is_named(lab: &Lab) -> Result<()> {
    crowded_node_port(lab, 32_000..55_000)?;
    let words = format!("PROBLEM masquerade has run out of ports toward {}/udp", backend(lab));
    shunt(lab, "doctor")?.fails()?.says(&[&words, "of 64512 ports"])?;
    Ok(())
}

fn a_nearly_full_table_is_named(lab: &Lab) -> Result<()> {
    let limit = pretend_table_limit(lab, 600)?;
    crowded_node_port(lab, 2000..2200)?;
    shunt(lab, "doctor")?.fails()?.says(&[
        "PROBLEM conntrack nearly full:",
        "of 600 entries in use",
        "--conntrack-max-per-core",
        "ok masquerade",
    ])?;
    lab.proxy.logged(&["WARN", "conntrack is nearly full", "limit=600"])?;
    becomes(lab, "shunt_conntrack_entries", |count| (600.0..1000.0).contains(&count))?;
    becomes(lab, "shunt_conntrack_entries_limit", |count| count == 600.0)?;

    std::fs::write(limit, "6000")?;
    lab.proxy.logged(&["conntrack has room again"])?;
    Ok(())
}
