//! `shunt/split`: one Service's connections, shared among the endpoints of others.

use anyhow::{Result, ensure};
use shunt_lab::Protocol::{Tcp, Udp};
use shunt_lab::{Lab, Mode, Scenario, Service, eventually, guest, runner, scenario};

use crate::commands::shunt;

pub fn all() -> Vec<Scenario> {
    let scenarios = [
        scenario!(shares_hold_whatever_the_pod_counts)
            .costly()
            .always_in(&[Mode::Ebpf, Mode::Iptables]),
        scenario!(a_share_of_zero_drains_and_an_empty_service_gives_way).always_in(&[Mode::Ipvs]),
        scenario!(ports_match_by_name),
        scenario!(a_local_policy_and_its_health_check_follow_the_split),
        scenario!(a_pinned_client_stays_until_its_service_is_drained),
    ];
    scenarios.map(Scenario::shunt_only).into()
}

fn split(web: &Service, shares: &str) -> Service {
    web.annotation("shunt/split", shares)
}

/// By chance a share is off by 2 points in one run of 10^10. IPVS takes turns, so in the slow
/// guest ten rounds of its 30 turns do.
fn shares_hold_whatever_the_pod_counts(lab: &Lab) -> Result<()> {
    let stable = lab.service("stable").endpoints([&lab.a1]);
    let canary = lab.service("canary").endpoints([&lab.a2, &lab.b1, &lab.b2]);
    let web = split(&lab.service("web"), "stable=90,canary=10");
    lab.apply(&[&stable, &canary, &web])?;
    let count = runner::extent().size.unwrap_or(if guest::running_inside() { 300 } else { 10_000 });
    let answers = lab.pod.tcp(web.cluster_ip()).sample(count)?;
    let percent = answers.by(&lab.a1).all.len() as f64 * 100.0 / count as f64;
    let counts = answers.counts();
    ensure!((percent - 90.0).abs() <= 2.0 && counts.len() == 4, "a1 should have 90%: {counts:?}");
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
