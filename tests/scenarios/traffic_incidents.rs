//! Incidents that the plan does not show, each named by one command.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use shunt_lab::Protocol::Tcp;
use shunt_lab::{Flow, Host, Lab, Network, Scenario, Service, eventually, guest, scenario, within};

use crate::commands::{Printed, shunt};
use crate::refusals::guarded;

pub fn all() -> Vec<Scenario> {
    [
        scenario!(a_wrong_target_port),
        scenario!(a_ready_backend_that_answers_nothing),
        scenario!(uneven_load),
        scenario!(a_source_range_and_a_local_policy_drop_clients),
    ]
    .map(Scenario::shunt_only)
    .into()
}

/// Repeats a command until it says `phrases`, for ten seconds at most unless the CPU is emulated.
pub fn soon(lab: &Lab, arguments: &str, phrases: &[&str]) -> Result<Printed> {
    let attempt = || shunt(lab, arguments).and_then(|it| it.says(phrases).map(drop).map(|()| it));
    if guest::running_inside() {
        eventually(attempt)
    } else {
        within(Duration::from_secs(10), attempt)
    }
}

pub fn backend(lab: &Lab, pod: &Host) -> SocketAddr {
    SocketAddr::new(pod.ip(lab.family), Network::SERVER_PORT)
}

pub fn tcp_service(lab: &Lab, name: &str, target_port: u16) -> Service {
    lab.service(name).ports(&[(Tcp, 80, target_port)])
}

/// Starts a connection, and does not wait for what comes of it.
pub fn dial(lab: &Lab, service: &Service) -> Result<socket2::Socket> {
    let socket = lab.pod.socket(lab.family, Tcp)?;
    socket.set_nonblocking(true)?;
    match socket.connect(&service.cluster_ip().into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error.into()),
        _ => Ok(socket),
    }
}

fn a_wrong_target_port(lab: &Lab) -> Result<()> {
    let web = tcp_service(lab, "mistyped", 8088).endpoints([&lab.a1, &lab.b1]);
    lab.apply(&web)?;
    shunt(lab, "explain mistyped")?.succeeds()?.says(&["this node saw no new connection to it"])?;
    // All go to one backend in one run of 2^29.
    (0..30).try_for_each(|_| lab.pod.tcp(web.cluster_ip()).is_refused())?;
    let every = "Every backend refuses port 8088";
    soon(lab, "explain mistyped", &["30 of 30 connections to default/mistyped:tcp-80 failed"])?
        .fails()?
        .says(&["verdict forward", "(100%): 30 refused", every, "The kernel agrees"])?;
    shunt(lab, "top mistyped")?.fails()?.says(&[every])?;
    let report = shunt(lab, &format!("explain {} -o json", web.cluster_ip()))?.fails()?.json()?;
    ensure!(report["traffic"]["ports"][0]["recent"]["failed"]["refused"] == 30, "{report:#}");
    Ok(())
}

fn a_ready_backend_that_answers_nothing(lab: &Lab) -> Result<()> {
    // With 60, one run in seventy million gives the silent backend fewer than three.
    const CONNECTIONS: u64 = 60;
    let web =
        tcp_service(lab, "patchy", Network::SERVER_PORT).endpoints([&lab.a1, &lab.b1, &lab.b2]);
    lab.apply(&web)?;
    lab.b2.filter("input", "tcp dport 8080 drop")?;
    let sockets = Result::<Vec<_>>::from_iter((0..CONNECTIONS).map(|_| dial(lab, &web)))?;
    let silent = format!("{} (pod b2 on node-b)", backend(lab, &lab.b2));
    soon(lab, "explain patchy", &[&format!("{silent} does not answer")])?;
    let lost = sockets.iter().filter(|socket| socket.peer_addr().is_err()).count();
    let share =
        format!("{silent} does not answer: {lost} of its {lost} failed, 100% of all failures");
    let summary = format!("{lost} of {CONNECTIONS} connections to default/patchy:tcp-80 failed");
    soon(lab, "explain patchy", &[&summary, &format!("{lost} unanswered"), &share])?.fails()?;
    Ok(())
}

fn uneven_load(lab: &Lab) -> Result<()> {
    let web = tcp_service(lab, "uneven", Network::SERVER_PORT);
    let pods = [(&lab.b1, 7), (&lab.a1, 3), (&lab.a2, 1), (&lab.b2, 1)];
    let web = web.endpoints(pods.map(|(pod, _)| pod));
    lab.apply(&web)?;
    let mut held = Vec::<(String, Flow)>::new();
    // The surplus is closed, so the open connections differ from the new ones.
    for _ in 0..400 {
        let mut flow = lab.pod.tcp(web.cluster_ip()).open()?;
        let server = flow.ask()?.server;
        let (_, wanted) =
            pods.iter().find(|(pod, _)| pod.name() == server).context("a stranger")?;
        if held.iter().filter(|(other, _)| *other == server).count() < *wanted {
            held.push((server, flow));
        }
        if held.len() == 12 {
            break;
        }
    }
    let wanted = json!([["a1", 3], ["a2", 1], ["b1", 7], ["b2", 1]]);
    let text = eventually(|| {
        let report = shunt(lab, "top uneven -o json")?.succeeds()?.json()?;
        let backends = report["ports"][0]["backends"].as_array().into_iter().flatten();
        let open = Vec::from_iter(backends.map(|it| json!([it["pod"], it["open"]])));
        ensure!(json!(open) == wanted, "{report:#}");
        Ok(shunt(lab, "top uneven --sort open")?.succeeds()?.out.clone())
    })?;
    let cell = |line: &str, index| line.split_whitespace().nth(index).unwrap_or("").to_owned();
    let rows = text.lines().skip(1).map(|line| [1, 2, 5].map(|index| cell(line, index)).join(" "));
    let rows = Vec::from_iter(rows);
    ensure!(
        rows.len() == 5 && rows[..3] == ["POD NODE OPEN", "b1 node-b 7", "a1 node-a 3"],
        "{text}"
    );
    Ok(())
}

fn a_source_range_and_a_local_policy_drop_clients(lab: &Lab) -> Result<()> {
    let picky = guarded(lab, "picky").external_local().endpoints([&lab.b1]);
    lab.apply(&picky)?;
    let [admitted, stranger, ..] = lab.outside_sources(lab.family)[..] else { unreachable!() };
    for source in [admitted, admitted, stranger, stranger, stranger] {
        lab.outside.tcp(picky.load_balancer()).from(source).is_dropped()?;
    }
    let why = [
        "5 of 5 connections to default/picky:tcp-80 failed",
        "3 dropped: the client is outside loadBalancerSourceRanges",
        "2 dropped: the traffic policy is Local, and no usable endpoint is on this node",
    ];
    soon(lab, "explain picky", &why)?.fails()?;
    shunt(lab, "top picky")?.fails()?.says(&why[1..])?;
    Ok(())
}
