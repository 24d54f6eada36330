//! Connections that the rules reject or drop are counted, each once, with the reason.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use ipnet::IpNet;
use shunt_lab::{Lab, Mode, Outcome, Scenario, Service, scenario};

use crate::metrics::becomes;

pub fn all() -> Vec<Scenario> {
    [
        scenario!(each_is_counted_once_with_its_reason).always_in(&[Mode::Ipvs]),
        // The guest is too slow to flood. ipvs mode has the chains of iptables mode.
        scenario!(a_flood_is_estimated_from_a_sample)
            .modes(&[Mode::Iptables, Mode::IptablesLegacy, Mode::Nftables, Mode::Ebpf])
            .fresh(),
        scenario!(none_is_logged_while_tracking_is_off).flags(&["--track-traffic=false"]),
    ]
    .map(Scenario::shunt_only)
    .into()
}

fn failures(service: &Service, reason: &str) -> String {
    let name = service.name();
    format!(r#"shunt_service_failed_connections_total{{service="{name}",reason="{reason}"}}"#)
}

/// Its load balancer admits only the first of the outside host's addresses.
pub fn guarded(lab: &Lab, name: &str) -> Service {
    let admitted = IpNet::from(lab.outside_sources(lab.family)[0]);
    lab.service(name).type_load_balancer().source_ranges([admitted])
}

/// Tries each of `targets` over TCP and UDP, from the pod, the node and outside.
fn all_meet(lab: &Lab, targets: &[SocketAddr], outcome: Outcome) -> Result<f64> {
    let probes = lab.probes(&lab.clients(), targets);
    for probe in &probes {
        if outcome == Outcome::Refused { probe.is_refused() } else { probe.is_dropped() }?;
    }
    Ok(probes.len() as f64)
}

fn each_is_counted_once_with_its_reason(lab: &Lab) -> Result<()> {
    // The proxy may have run this in the other family, and counts by name.
    let name = |kind| format!("counted-{kind}-{}", lab.family.pick(4, 6));
    let empty = lab.service(&name("empty")).every_frontend();
    let inner = lab.service(&name("inner")).internal_local().endpoints([&lab.b1]);
    let outer = guarded(lab, &name("outer")).external_local().endpoints([&lab.b1]);
    let served = guarded(lab, &name("served")).endpoints([&lab.a1]);
    lab.apply(&[&empty, &inner, &outer, &served])?;
    let [admitted, stranger, ..] = lab.outside_sources(lab.family)[..] else { unreachable!() };

    // Long enough for a second SYN.
    let retried = lab.outside.tcp(served.load_balancer()).from(stranger);
    ensure!(retried.attempt(Duration::from_millis(1200))? == Outcome::Dropped);
    lab.node_a.tcp(served.load_balancer()).is_dropped()?;
    let repeated = lab.pod.udp(served.load_balancer()).source_port(4000);
    (0..3).try_for_each(|_| repeated.is_dropped())?;
    retried.from(admitted).answer()?;

    lab.outside.tcp(outer.load_balancer()).from(stranger).is_dropped()?;
    lab.outside.tcp(outer.load_balancer()).from(admitted).is_dropped()?;
    lab.outside.tcp(outer.node_port(&lab.node_a)).is_dropped()?;
    lab.pod.tcp(outer.node_port(&lab.node_a)).answer()?;

    let dropped = all_meet(lab, &[inner.cluster_ip()], Outcome::Dropped)?;
    let rejected = all_meet(lab, &empty.frontends(&lab.node_a), Outcome::Refused)?;

    for (service, no_endpoints, policy) in
        [(&empty, rejected, 0.0), (&inner, 0.0, dropped), (&outer, 0.0, 3.0), (&served, 0.0, 3.0)]
    {
        becomes(lab, &failures(service, "no_endpoints"), |count| count == no_endpoints)?;
        becomes(lab, &failures(service, "policy"), |count| count == policy)?;
    }
    Ok(())
}

fn a_flood_is_estimated_from_a_sample(lab: &Lab) -> Result<()> {
    const FLOWS: u16 = 20_000;
    let web = guarded(lab, "web").endpoints([&lab.a1]);
    lab.apply(&web)?;
    let (client, target) = (lab.pod.clone(), web.load_balancer());
    client.udp(target).is_dropped()?;
    becomes(lab, "shunt_traffic_sampling", |value| value == 0.0)?;
    let any = lab.family.unspecified();
    client.enter(move || {
        for port in 30_000..30_000 + FLOWS {
            std::net::UdpSocket::bind((any, port))?.send_to(b".", target)?;
        }
        Ok(())
    })?;
    // At most 150 samples or so: half of the flows is over six standard deviations.
    let flows = f64::from(FLOWS);
    becomes(lab, &failures(&web, "policy"), |count| (0.5..1.5).contains(&(count / flows)))?;
    becomes(lab, "shunt_traffic_sampling", |value| value == 1.0)
}

fn none_is_logged_while_tracking_is_off(lab: &Lab) -> Result<()> {
    let (empty, web) = (lab.service("empty"), guarded(lab, "web").endpoints([&lab.a1]));
    lab.apply(&[&empty, &web])?;
    lab.pod.tcp(empty.cluster_ip()).is_refused()?;
    lab.pod.tcp(web.load_balancer()).is_dropped()?;
    lab.node_a.tcp(web.load_balancer()).is_dropped()?;
    let logs = |line: &String| line.contains("NFLOG") || line.contains(r#""log":"#);
    ensure!(!lab.kernel_state()?.iter().any(logs), "a rule still logs");
    let listeners = lab.node_a.read("/proc/thread-self/net/netfilter/nfnetlink_log");
    ensure!(listeners.unwrap_or_default().is_empty(), "shunt still listens");
    Ok(())
}
