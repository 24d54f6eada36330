//! `shunt/split`: one Service's connections, shared among the endpoints of others.

use std::net::{SocketAddr, TcpListener, TcpStream};

use anyhow::{Context, Result, ensure};
use shunt_lab::Protocol::{Tcp, Udp};
use shunt_lab::{
    Host, Lab, Mode, Scenario, Service, eventually, guest, patience, runner, scenario,
};

use crate::commands::shunt;

/// No server of the lab listens on it.
const QUIET_PORT: u16 = 9002;

pub fn all() -> Vec<Scenario> {
    let scenarios = [
        scenario!(shares_hold_whatever_the_pod_counts).costly().always_in(&[Mode::Ebpf]),
        scenario!(a_share_of_zero_drains_and_an_empty_service_gives_way),
        scenario!(ports_match_by_name),
        scenario!(a_local_policy_and_its_health_check_follow_the_split),
        scenario!(a_pinned_client_stays_until_its_service_is_drained),
    ];
    scenarios.map(Scenario::shunt_only).into()
}

fn split(web: &Service, shares: &str) -> Service {
    web.annotation("shunt/split", shares)
}

/// How many of `count` connections each of `pods` accepts. Both ends are in one thread, which is
/// many times as fast as asking the lab's servers.
fn accepted(lab: &Lab, target: SocketAddr, pods: &[&Host], count: usize) -> Result<Vec<usize>> {
    let listen = |pod: &&Host| {
        let address = SocketAddr::new(pod.ip(lab.family), QUIET_PORT);
        let listener = pod.enter(move || Ok(TcpListener::bind(address)?))?;
        listener.set_nonblocking(true)?;
        Ok(listener)
    };
    let listeners: Vec<TcpListener> = pods.iter().map(listen).collect::<Result<_>>()?;
    lab.pod.enter(move || {
        let mut counts = vec![0; listeners.len()];
        for _ in 0..count {
            let _client = TcpStream::connect_timeout(&target, patience())?;
            let accept = || listeners.iter().position(|listener| listener.accept().is_ok());
            counts[eventually(|| accept().context("no pod has the connection"))?] += 1;
        }
        Ok(counts)
    })
}

/// By chance the share is off by 2 points in one run of 10^10. IPVS takes turns, so in the slow
/// guest a few rounds of its 30 turns do.
fn shares_hold_whatever_the_pod_counts(lab: &Lab) -> Result<()> {
    let service = |name| lab.service(name).ports(&[(Tcp, 80, QUIET_PORT)]);
    let pods = [&lab.a1, &lab.a2, &lab.b1, &lab.b2];
    let stable = service("stable").endpoints([pods[0]]);
    let canary = service("canary").endpoints(pods[1..].to_vec());
    let web = split(&service("web"), "stable=90,canary=10");
    lab.apply(&[&stable, &canary, &web])?;
    let count = runner::extent().size.unwrap_or(if guest::running_inside() { 300 } else { 10_000 });
    let counts = accepted(lab, web.cluster_ip(), &pods, count)?;
    let percent = counts[0] as f64 * 100.0 / count as f64;
    ensure!((percent - 90.0).abs() <= 2.0 && !counts.contains(&0), "not 90 to 10: {counts:?}");
    shunt(lab, &format!("explain {}", web.cluster_ip()))?
        .succeeds()?
        .says(&["split stable: 90% to 1 backend canary: 10% to 3 backends"])
        .map(drop)
}

fn a_share_of_zero_drains_and_an_empty_service_gives_way(lab: &Lab) -> Result<()> {
    let (stable, canary) = (lab.service("stable"), lab.service("canary").endpoints([&lab.b1]));
    let web = lab.service("web");
    let (tcp, udp) = (lab.pod.tcp(web.cluster_ip()), lab.pod.udp(web.cluster_ip()));
    lab.apply(&[&stable, &canary, &split(&web, " Stable = 2, canary=1 ")])?;
    tcp.reaches(&[&lab.b1])?;
    let ((mut held, _), (mut flow, _)) = (tcp.open_warm()?, udp.open_warm()?);

    lab.apply(&stable.endpoints([&lab.a1]))?;
    tcp.reaches(&[&lab.a1, &lab.b1])?;
    ensure!(flow.ask()?.is_from(&lab.b1), "a UDP flow left a Service that has a share");

    lab.apply(&split(&web, "stable=2,canary=0"))?;
    tcp.reaches(&[&lab.a1])?;
    flow.moves_to(&lab.a1)?;
    ensure!(held.ask()?.is_from(&lab.b1));

    lab.delete(&stable)?;
    tcp.is_refused()
}

fn ports_match_by_name(lab: &Lab) -> Result<()> {
    let stable = lab.service("stable").endpoints([&lab.a1]);
    let canary = lab.service("canary").ports(&[(Tcp, 80, 8081), (Udp, 81, 8080)]);
    let web = split(&lab.service("web"), "stable=1,canary=1");
    lab.apply(&[&stable, &canary.endpoints([&lab.b1]), &web])?;
    let answers = lab.pod.tcp(web.cluster_ip()).reaches(&[&lab.a1, &lab.b1])?;
    answers.by(&lab.a1).on_port(8080)?;
    answers.by(&lab.b1).on_port(8081)?;
    lab.pod.udp(web.cluster_ip()).reaches(&[&lab.a1]).map(drop)
}

fn a_local_policy_and_its_health_check_follow_the_split(lab: &Lab) -> Result<()> {
    let stable = lab.service("stable").endpoints([&lab.a1, &lab.b1]);
    let canary = lab.service("canary").endpoints([&lab.b2]);
    let web = lab.service("web").type_load_balancer().external_local();
    let health_is = |status| {
        eventually(|| {
            let response = lab.outside.http_get(web.health_check(&lab.node_a), "/")?;
            ensure!(response.status == status, "should be {status}: {response:?}");
            Ok(())
        })
    };
    lab.apply(&[&stable, &canary, &split(&web, "stable=1,canary=1")])?;
    lab.outside.tcp(web.load_balancer()).reaches(&[&lab.a1])?.source_kept()?;
    lab.pod.tcp(web.load_balancer()).reaches(&[&lab.a1, &lab.b1, &lab.b2])?;
    health_is(200)?;

    lab.apply(&split(&web, "stable=0,canary=1"))?;
    lab.outside.tcp(web.load_balancer()).is_dropped()?;
    health_is(503)
}

fn a_pinned_client_stays_until_its_service_is_drained(lab: &Lab) -> Result<()> {
    let canary = lab.service("canary").endpoints([&lab.b1]);
    let web = lab.service("web").affinity(600).endpoints([&lab.a1]);
    let probe = lab.pod.tcp(web.cluster_ip());
    lab.apply(&[&canary, &split(&web, "web=0,canary=1")])?;
    probe.reaches(&[&lab.b1])?;
    lab.apply(&split(&web, "web=9,canary=1"))?;
    probe.reaches(&[&lab.b1])?;
    lab.apply(&split(&web, "web=9,canary=0"))?;
    probe.reaches(&[&lab.a1]).map(drop)
}
