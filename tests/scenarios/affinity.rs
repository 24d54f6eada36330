//! ClientIP session affinity.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use itertools::Itertools;
use shunt_lab::{Lab, Mode, Network, Protocol, Scenario, scenario};

const LONG: u32 = 3600;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(every_client_sticks_on_every_frontend),
        scenario!(one_pin_holds_for_all_frontends).modes(&Mode::WITHOUT_IPVS),
        scenario!(clients_are_pinned_one_by_one),
        scenario!(pins_survive_other_changes),
        scenario!(a_pin_goes_with_its_endpoint),
        scenario!(a_returning_endpoint_does_not_take_its_pins_back).modes(&Mode::WITHOUT_IPVS),
        scenario!(a_pin_tells_two_ports_of_one_pod_apart),
        scenario!(pinned_packets_have_right_checksums),
        scenario!(turning_affinity_on_and_off_takes_effect),
        scenario!(a_pin_lasts_while_it_is_used_and_then_times_out).modes(&Mode::WITHOUT_IPVS),
        scenario!(esipp_with_affinity_sticks_to_one_local_backend),
        scenario!(esipp_with_affinity_ignores_an_earlier_pin_to_a_remote_backend),
    ]
}

/// Who answers each of the outside client's addresses.
fn pins(lab: &Lab, target: SocketAddr) -> Result<Vec<String>> {
    let sources = lab.outside_sources(lab.family).into_iter();
    sources.map(|source| Ok(lab.outside.tcp(target).from(source).answer()?.server)).collect()
}

pub fn every_client_sticks_on_every_frontend(lab: &Lab) -> Result<()> {
    let pods = [&lab.a1, &lab.a2, &lab.b1];
    let web = lab.service("web").every_frontend().affinity(LONG).endpoints(pods);
    lab.apply(&web)?;
    for probe in lab.probes(&lab.clients(), &web.frontends(&lab.node_a)) {
        probe.sticks_to_one_of(&pods)?;
    }
    Ok(())
}

/// IPVS keeps a pin for each frontend.
fn one_pin_holds_for_all_frontends(lab: &Lab) -> Result<()> {
    let pods = [&lab.a1, &lab.a2, &lab.b1];
    let web = lab.service("web").every_frontend().affinity(LONG).endpoints(pods);
    lab.apply(&web)?;
    let first = pins(lab, web.cluster_ip())?;
    let pods_pin = lab.pod.tcp(web.cluster_ip()).sticks_to_one_of(&pods)?;
    for target in web.outer_frontends(&lab.node_a) {
        let again = pins(lab, target)?;
        ensure!(again == first, "{target} gave {again:?} after {first:?}");
        lab.pod.tcp(target).reaches(&[pods_pin])?;
    }
    Ok(())
}

pub fn clients_are_pinned_one_by_one(lab: &Lab) -> Result<()> {
    let web = lab.service("web").affinity(LONG).endpoints([&lab.a1, &lab.a2, &lab.b1, &lab.b2]);
    lab.apply(&web)?;
    let pins = pins(lab, web.cluster_ip())?;
    ensure!(!pins.iter().all_equal(), "neighbouring addresses share one pin: {pins:?}");
    Ok(())
}

pub fn pins_survive_other_changes(lab: &Lab) -> Result<()> {
    let web = lab.service("web").affinity(LONG).endpoints([&lab.a2, &lab.b1]);
    lab.apply(&web)?;
    let before = pins(lab, web.cluster_ip())?;
    let other = lab.service("other").affinity(LONG).endpoints([&lab.a2]);
    lab.apply(&[other, web.endpoints([&lab.a1, &lab.a2, &lab.b1, &lab.b2])])?;
    let after = pins(lab, web.cluster_ip())?;
    ensure!(after == before, "new endpoints moved {before:?} to {after:?}");
    Ok(())
}

pub fn a_pin_goes_with_its_endpoint(lab: &Lab) -> Result<()> {
    let web = lab.service("web").affinity(LONG);
    let probes = lab.probes(&[&lab.pod, &lab.outside], &[web.cluster_ip()]);
    lab.apply(&web.endpoints([&lab.a1]))?;
    probes.iter().try_for_each(|probe| probe.answer().map(drop))?;

    lab.apply(&web.endpoints([
        lab.a1.endpoint().terminating(),
        lab.a2.endpoint(),
        lab.b1.endpoint(),
    ]))?;
    probes.iter().try_for_each(|probe| probe.sticks_to_one_of(&[&lab.a2, &lab.b1]).map(drop))?;

    lab.apply(&web.endpoints([&lab.b2]))?;
    probes.iter().try_for_each(|probe| probe.reaches(&[&lab.b2]).map(drop))
}

pub fn a_returning_endpoint_does_not_take_its_pins_back(lab: &Lab) -> Result<()> {
    let web = lab.service("web").affinity(LONG);
    let probe = lab.outside.tcp(web.cluster_ip());
    for only in [&lab.a1, &lab.b1] {
        lab.apply(&web.endpoints([only]))?;
        probe.reaches(&[only])?;
    }
    lab.apply(&web.endpoints([&lab.a1, &lab.b1]))?;
    probe.reaches(&[&lab.b1]).map(drop)
}

fn a_pin_tells_two_ports_of_one_pod_apart(lab: &Lab) -> Result<()> {
    let web = lab.service("web").affinity(LONG).endpoints([&lab.a1]);
    let to = |port| web.ports(&[(Protocol::Tcp, 80, port)]);
    let (one, other) = (to(Network::SERVER_PORT), to(Network::SERVER_PORT + 1));
    lab.apply(&[one.slice("one"), other.slice("other"), one.object()])?;
    for source in lab.outside_sources(lab.family) {
        let probe = lab.outside.tcp(web.cluster_ip()).from(source);
        probe.sample(3)?.on_port(probe.answer()?.port)?;
    }
    Ok(())
}

/// With offload, nobody on a veth computes or verifies a checksum.
fn pinned_packets_have_right_checksums(lab: &Lab) -> Result<()> {
    for host in [&lab.outside, &lab.a1, &lab.a2] {
        host.run("ethtool --offload eth0 rx off tx off")?;
    }
    lab.node_a.run("ethtool --offload pod-a1 tx off")?;
    lab.node_a.run("ethtool --offload pod-a2 tx off")?;
    let web = lab.service("web").type_node_port().affinity(LONG).endpoints([&lab.a1, &lab.a2]);
    lab.apply(&web)?;
    for probe in lab.probes(&lab.clients(), &web.frontends(&lab.node_a)) {
        probe.sticks_to_one_of(&[&lab.a1, &lab.a2])?;
    }
    Ok(())
}

fn turning_affinity_on_and_off_takes_effect(lab: &Lab) -> Result<()> {
    let pods = [&lab.a1, &lab.a2, &lab.b1];
    let web = lab.service("web").endpoints(pods);
    let probe = lab.pod.tcp(web.cluster_ip());
    lab.apply(&web)?;
    probe.reaches(&pods)?;
    lab.apply(&web.affinity(LONG))?;
    probe.sticks_to_one_of(&pods)?;
    lab.apply(&web)?;
    probe.reaches(&pods).map(drop)
}

/// IPVS holds a pin for as long as it remembers any of its connections, which is minutes.
pub fn a_pin_lasts_while_it_is_used_and_then_times_out(lab: &Lab) -> Result<()> {
    let timeout = Duration::from_secs(1);
    let web = lab.service("web").endpoints([&lab.a1, &lab.a2, &lab.b1, &lab.b2]);
    lab.apply(&web.affinity(LONG))?;
    lab.apply(&web.affinity(1))?;

    let start = Instant::now();
    let (mut asked, mut held) = (start, pins(lab, web.cluster_ip())?);
    while start.elapsed() < timeout.mul_f32(1.3) {
        sleep(timeout / 4);
        let (now, again) = (Instant::now(), pins(lab, web.cluster_ip())?);
        // On a machine so busy that a round took the whole timeout, the pins were right to go.
        let was_in_time = asked.elapsed() < timeout.mul_f32(0.9);
        ensure!(again == held || !was_in_time, "pins in use moved from {held:?} to {again:?}");
        (asked, held) = (now, again);
    }
    sleep(timeout.mul_f32(1.2));
    ensure!(pins(lab, web.cluster_ip())? != held, "no pin timed out: {held:?}");
    Ok(())
}

/// kubernetes/kubernetes#55429
fn esipp_with_affinity_sticks_to_one_local_backend(lab: &Lab) -> Result<()> {
    let web = lab.service("web").every_frontend().external_local().affinity(LONG);
    lab.apply(&web.endpoints([&lab.a1, &lab.a2, &lab.b1, &lab.b2]))?;
    for probe in lab.probes(&[&lab.outside], &web.outer_frontends(&lab.node_a)) {
        let pinned = probe.sticks_to_one_of(&[&lab.a1, &lab.a2])?;
        probe.reaches(&[pinned])?.source_kept()?;
    }
    Ok(())
}

pub fn esipp_with_affinity_ignores_an_earlier_pin_to_a_remote_backend(lab: &Lab) -> Result<()> {
    let web = lab.service("web").type_load_balancer().affinity(LONG);
    let probes = lab.probes(&[&lab.outside], &web.outer_frontends(&lab.node_a));
    lab.apply(&web.endpoints([&lab.b1]))?;
    probes.iter().try_for_each(|probe| probe.answer().map(drop))?;

    lab.apply(&web.external_local().endpoints([&lab.a1, &lab.a2, &lab.b1]))?;
    probes.iter().try_for_each(|probe| probe.sticks_to_one_of(&[&lab.a1, &lab.a2]).map(drop))
}
