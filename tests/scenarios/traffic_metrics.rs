//! The metrics by Service: connections, failures and bytes, and what limits their cost.

use std::net::{SocketAddr, UdpSocket};
use std::ops::{Range, RangeBounds};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use itertools::Itertools;
use nix::sys::signal::Signal;
use shunt_lab::{
    End, Family, Lab, Listener, Mode, Protocol, Scenario, Service, eventually, scenario,
};

const CONNECTIONS: &str = "shunt_service_connections_total";
const OPEN: &str = "shunt_service_open_connections";
const FAILED: &str = "shunt_service_failed_connections_total";
const SAMPLING: &str = "shunt_traffic_sampling";

pub fn all() -> Vec<Scenario> {
    [
        scenario!(connections_and_failures_are_counted).always_in(&[Mode::Ipvs]),
        scenario!(bytes_are_counted_once_and_a_restart_finds_open_connections)
            .always_in(&[Mode::Ebpf]),
        scenario!(series_are_limited_and_backends_can_have_their_own)
            .flags(&["--traffic-series-limit=3", "--traffic-backend-series"])
            .fresh(),
        scenario!(one_flag_turns_it_off).unstarted(),
        scenario!(a_heavy_load_is_sampled)
            .flags(&["--traffic-sample-above=50"])
            .fresh()
            .costly()
            .always_in(&[Mode::Nftables]),
        scenario!(lost_events_are_reported_and_made_up_for)
            .modes(&[Mode::Nftables])
            .family(Family::V4),
    ]
    .map(Scenario::shunt_only)
    .into()
}

/// Waits until the series of `service` that have `labels` add up to a value in `range`.
fn becomes(
    lab: &Lab,
    name: &str,
    service: &str,
    labels: &[(&str, &str)],
    range: impl RangeBounds<u64> + std::fmt::Debug,
) -> Result<u64> {
    let labels = [("service", service)].into_iter().chain(labels.iter().copied());
    let labels = labels.map(|(name, value)| format!("{name}=\"{value}\"")).join(",");
    eventually(|| {
        let value = lab.proxy.metric(&format!("{name}{{{labels}}}"))? as u64;
        ensure!(range.contains(&value), "{name}{{{labels}}} is {value}, not {range:?}");
        Ok(value)
    })
}

fn has_no_series(lab: &Lab, word: &str) -> Result<()> {
    let page = lab.proxy.inquire("/metrics")?.body;
    let found = page.lines().filter(|line| line.contains(word)).join("\n");
    ensure!(found.is_empty(), "there should be no series with {word}:\n{found}");
    Ok(())
}

fn held_by_the_scenario(lab: &Lab) -> Result<(Service, Listener)> {
    let held = lab.service("held").type_node_port().ports(&Listener::SERVICE_PORTS);
    let held = held.endpoints([&lab.a1, &lab.b1]);
    lab.apply(&held)?;
    Ok((held, Listener::on(&[&lab.a1, &lab.b1], lab.family)?))
}

fn connections_and_failures_are_counted(lab: &Lab) -> Result<()> {
    const TCP: &[(&str, &str)] = &[("namespace", "default"), ("port", "tcp-80")];
    let to_port = |name, port| {
        let ports = Protocol::TCP_AND_UDP.map(|protocol| (protocol, 80, port));
        lab.service(name).ports(&ports).endpoints([&lab.b2])
    };
    let (shut, silent, unused) = (to_port("shut", 7), to_port("silent", 9), to_port("unused", 7));
    lab.apply(&vec![&shut, &silent, &unused])?;
    lab.b2.filter("input", "th dport 9 drop")?;
    let (held, listener) = held_by_the_scenario(lab)?;

    for probe in [lab.pod.tcp(silent.cluster_ip()), lab.pod.udp(silent.cluster_ip())] {
        probe.is_dropped()?;
    }
    for client in lab.clients() {
        client.tcp(shut.cluster_ip()).is_refused()?;
    }
    let closed = listener.connect(&lab.pod.tcp(held.cluster_ip()))?;
    let reset = listener.connect(&lab.outside.tcp(held.node_port(&lab.node_a)))?;
    let _kept = listener.connect(&lab.node_a.tcp(held.cluster_ip()))?;
    listener.connect(&lab.pod.udp(held.cluster_ip()))?.talk(1)?;
    becomes(lab, OPEN, "held", TCP, 3..=3)?;
    becomes(lab, OPEN, "held", &[("port", "udp-80")], 1..=1)?;
    End::BOTH.into_iter().try_for_each(|end| closed.half_close(end))?;
    reset.reset(End::Server)?;
    becomes(lab, OPEN, "held", TCP, 1..=1)?;
    becomes(lab, CONNECTIONS, "held", TCP, 3..=3)?;

    becomes(lab, FAILED, "shut", &[("reason", "refused")], 3..=3)?;
    let attempts = becomes(lab, CONNECTIONS, "silent", TCP, 1..)?;
    becomes(lab, FAILED, "silent", &[("reason", "unanswered")], attempts..=attempts)?;
    // A UDP flow without a reply is no failure.
    for (service, failures) in [("held", 0), ("shut", 3), ("silent", attempts)] {
        becomes(lab, FAILED, service, &[], failures..=failures)?;
    }
    becomes(lab, OPEN, "shut", &[], 0..=0)?;
    becomes(lab, OPEN, "silent", TCP, 0..=0)?;

    has_no_series(lab, "\"unused\"")?;
    has_no_series(lab, "shunt_backend_")?;
    lab.delete(&held)?;
    eventually(|| has_no_series(lab, "\"held\""))
}

fn bytes_are_counted_once_and_a_restart_finds_open_connections(lab: &Lab) -> Result<()> {
    const SIZE: u64 = 1000;
    let (held, listener) = held_by_the_scenario(lab)?;
    lab.proxy.await_fast_path()?;
    let figure = |name, port, direction, range: Range<u64>| {
        let name = format!("shunt_service_{name}_total");
        becomes(lab, &name, "held", &[("port", port), ("direction", direction)], range)
    };
    let tcp = listener.connect(&lab.pod.tcp(held.cluster_ip()))?;
    let udp = listener.connect(&lab.pod.udp(held.cluster_ip()))?;
    lab.proxy.speeds_up(&udp)?;
    lab.proxy.speeds_up(&tcp)?;
    becomes(lab, OPEN, "held", &[], 2..=2)?;

    lab.restart(lab.launch())?;
    becomes(lab, OPEN, "held", &[], 2..=2)?;
    lab.proxy.await_fast_path()?;
    let carried = lab.proxy.carried(|| {
        (0..200).try_for_each(|_| udp.send(End::Client, SIZE as usize))?;
        (0..50).try_for_each(|_| udp.send(End::Server, SIZE as usize))
    })?;
    ensure!(carried > 0 || !lab.proxy.has_fast_path(), "no datagram took the shortcut");
    let datagram = SIZE + lab.family.pick(28, 48);
    for (direction, count) in [("to_backend", 200), ("to_client", 50)] {
        figure("packets", "udp-80", direction, count..count + 1)?;
        figure("bytes", "udp-80", direction, count * datagram..count * datagram + 1)?;
    }

    // The connection's last bytes leave the fast path's map with it.
    lab.proxy.speeds_up(&tcp)?;
    tcp.send(End::Server, 4_000_000)?;
    End::BOTH.into_iter().try_for_each(|end| tcp.half_close(end))?;
    figure("bytes", "tcp-80", "to_client", 4_000_000..6_000_000)?;
    becomes(lab, OPEN, "held", &[], 1..=1)?;
    becomes(lab, CONNECTIONS, "held", &[], 0..=0).map(drop)
}

fn series_are_limited_and_backends_can_have_their_own(lab: &Lab) -> Result<()> {
    let services = ["first", "second", "third", "fourth"].map(|name| lab.service(name));
    let services = services.map(|it| it.endpoints([&lab.b1]));
    lab.apply(&services.iter().collect_vec())?;
    // From here on, the lab's markers get no traffic.
    lab.proxy.stop()?;
    lab.proxy.start(lab.launch())?;
    lab.proxy.health_becomes(200)?;
    for service in &services {
        lab.pod.tcp(service.cluster_ip()).answer()?;
    }
    becomes(lab, CONNECTIONS, "(other)", &[], 1..)?;
    becomes(lab, CONNECTIONS, "first", &[], 1..=1)?;
    has_no_series(lab, "\"fourth\"")?;
    ensure!(lab.proxy.metric(CONNECTIONS)? == 4.0, "the sum is not that of all Services");
    let backend = SocketAddr::new(lab.b1.ip(lab.family), 8080).to_string();
    let labels = [("backend", backend.as_str()), ("backend_pod", "b1"), ("backend_node", "node-b")];
    becomes(lab, "shunt_backend_connections_total", "first", &labels, 1..=1).map(drop)
}

/// The sysctls that tracking sets, and the sockets that get conntrack's events.
fn cost_in_the_kernel(lab: &Lab) -> Result<(Vec<String>, usize)> {
    let sysctls = ["events", "acct", "timestamp"].iter();
    let sysctls = sysctls.map(|it| lab.node_a.sysctl(&format!("net/netfilter/nf_conntrack_{it}")));
    let sockets = lab.node_a.read("/proc/thread-self/net/netlink")?;
    let listens = |line: &&str| match line.split_whitespace().collect_vec()[..] {
        [_, "12", _, groups, ..] => u32::from_str_radix(groups, 16).is_ok_and(|it| it & 0b111 != 0),
        _ => false,
    };
    Ok((sysctls.try_collect()?, sockets.lines().filter(listens).count()))
}

fn one_flag_turns_it_off(lab: &Lab) -> Result<()> {
    let untouched = cost_in_the_kernel(lab)?;
    let web = lab.service("web").endpoints([&lab.a1]);
    lab.restart(lab.launch())?;
    lab.apply(&web)?;
    ensure!(cost_in_the_kernel(lab)? == (vec!["1".into(); 3], 1));

    lab.restart(&lab.launch().flags(["--track-traffic=false"]))?;
    lab.pod.tcp(web.cluster_ip()).reaches(&[&lab.a1])?;
    let left = cost_in_the_kernel(lab)?;
    ensure!(left == untouched, "{left:?} is left, and was {untouched:?}");
    has_no_series(lab, "shunt_service_")
}

/// One datagram from each of `ports`.
fn open_flows(lab: &Lab, service: &Service, ports: Range<u16>) -> Result<()> {
    let (own, target) = (lab.family.unspecified(), service.cluster_ip());
    let send = move |port| UdpSocket::bind((own, port))?.send_to(b".", target).map(drop);
    lab.pod.enter(move || Ok(ports.into_iter().try_for_each(send)?))
}

/// A Service whose backend takes datagrams, and neither answers nor refuses.
fn sink(lab: &Lab) -> Result<(Service, Listener)> {
    lab.node_a.set_conntrack_timeout("udp_timeout", 600)?;
    held_by_the_scenario(lab)
}

fn a_heavy_load_is_sampled(lab: &Lab) -> Result<()> {
    const FIRST_PORT: u16 = 2000;
    let ((held, _listener), mut port) = (sink(lab)?, FIRST_PORT);
    // At most 400 flows a second, so at least one in eight is tracked.
    let mut open_twenty = || {
        port += 20;
        sleep(Duration::from_millis(50));
        open_flows(lab, &held, port - 20..port)
    };
    eventually(|| {
        (0..4).try_for_each(|_| open_twenty())?;
        ensure!(lab.proxy.metric(SAMPLING)? == 1.0, "it does not sample");
        Ok(())
    })?;
    lab.proxy.logged(&["figures are estimates"])?;
    let before = becomes(lab, CONNECTIONS, "held", &[], 1..)?;
    (0..40).try_for_each(|_| open_twenty())?;
    // Half of the 800 is more than five standard deviations.
    becomes(lab, CONNECTIONS, "held", &[], before + 400..before + 1300)?;

    let flows = u64::from(port - FIRST_PORT);
    becomes(lab, OPEN, "held", &[], flows..=flows).map(drop)
}

fn lost_events_are_reported_and_made_up_for(lab: &Lab) -> Result<()> {
    let (held, _listener) = sink(lab)?;
    lab.proxy.signal(Signal::SIGSTOP)?;
    let opened = open_flows(lab, &held, 10_000..40_000);
    lab.proxy.signal(Signal::SIGCONT)?;
    opened?;
    // It may be an estimate, with a standard deviation of 500 at most.
    becomes(lab, OPEN, "held", &[], 27_000..33_000)?;
    ensure!(lab.proxy.metric("shunt_traffic_overruns_total")? >= 1.0, "no overrun is reported");
    Ok(())
}
