//! The flow layer in XDP: what it carries, and what it leaves to tc.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use shunt_lab::AttachPoint::{Filter, FirstInTcx};
use shunt_lab::Direction::{Egress, Ingress};
use shunt_lab::Protocol::{Tcp, Udp};
use shunt_lab::{
    Flow, Lab, Mode, Outcome, Program, Scenario, SizeFilter, Source, eventually, scenario, tools,
};

use crate::fast_path_flows::{becomes_slow, busy_flow};
use crate::fast_path_tc::{ALLOWED, is_filtered};

pub fn all() -> Vec<Scenario> {
    let scenarios = [
        scenario!(checksums_are_right_with_and_without_offload),
        scenario!(a_smaller_mtu_and_a_new_policy_take_effect),
        scenario!(queues_programs_and_marks_are_left_to_tc),
        scenario!(a_restart_swaps_the_program_in_place),
        scenario!(links_that_hide_tags_or_refuse_frames_are_left_to_tc).costly(),
        scenario!(it_follows_the_last_release_and_needs_no_bpffs).costly(),
        scenario!(it_stands_aside_when_shunt_is_dead).costly(),
    ];
    scenarios.map(|it| it.modes(&[Mode::Ebpf]).source(Source::Manifests).shunt_only()).into()
}

/// TCP, then UDP.
fn flows_in_xdp(lab: &Lab) -> Result<[Flow; 2]> {
    lab.make_links_like_cards()?;
    lab.restart_with_xdp()?;
    let mut flows = [busy_flow(lab, Tcp, &lab.b1)?, busy_flow(lab, Udp, &lab.b1)?];
    run_in_xdp(lab, &mut flows, 2)?;
    Ok(flows)
}

fn run_in_xdp(lab: &Lab, flows: &mut [Flow], ways: u64) -> Result<()> {
    flows.iter_mut().try_for_each(|flow| lab.proxy.shortcuts_in_xdp(flow, ways, ALLOWED))
}

/// A frame that XDP has sent counts as unchecked, so its receiver checks it.
fn checksums_are_right_with_and_without_offload(lab: &Lab) -> Result<()> {
    let mut flows = flows_in_xdp(lab)?;
    for (flow, size) in itertools::iproduct!(0..flows.len(), [0, 1, 1001]) {
        lab.proxy.shortcuts_in_xdp(&mut flows[flow], 2, size)?;
    }
    flows[0].transfer(500_000, 500_000)?;
    let offloading = [(&lab.outside, "eth0", 1), (&lab.gateway, "to-node-a", 0)];
    for (host, link, ways) in offloading {
        host.run(&format!("ethtool --offload {link} tx on"))?;
        run_in_xdp(lab, &mut flows, ways)?;
    }
    for host in [&lab.outside, &lab.b1] {
        for counter in ["TcpInCsumErrors", "UdpInCsumErrors", "Udp6InCsumErrors"] {
            ensure!(host.counter(counter)? == 0, "{} counts {counter}", host.name());
        }
    }
    Ok(())
}

fn a_smaller_mtu_and_a_new_policy_take_effect(lab: &Lab) -> Result<()> {
    const LARGE: usize = 1390;
    let mut flows = flows_in_xdp(lab)?;
    lab.proxy.shortcuts_in_xdp(&mut flows[1], 2, LARGE)?;
    lab.node_a.configure("link set eth0 mtu 1400")?;
    let ends = |flow: &mut Flow, size, wanted: Outcome| {
        eventually(|| {
            let outcome = flow.exchange(size, 0, Duration::from_millis(200));
            ensure!(outcome == wanted, "{flow}: {outcome}");
            Ok(())
        })
    };
    let too_big = std::io::Error::from_raw_os_error(libc::EMSGSIZE);
    ends(&mut flows[1], LARGE, too_big.into())?;
    flows[0].transfer(100_000, 0)?;
    run_in_xdp(lab, &mut flows, 2)?;

    lab.node_a.filter("forward", "meta l4proto { tcp, udp } drop")?;
    flows.iter_mut().try_for_each(|flow| ends(flow, 0, Outcome::Dropped))
}

fn queues_programs_and_marks_are_left_to_tc(lab: &Lab) -> Result<()> {
    let (mut flows, node) = (flows_in_xdp(lab)?, &lab.node_a);
    node.run("tc qdisc replace dev eth0 root tbf rate 100mbit burst 8k limit 1m")?;
    run_in_xdp(lab, &mut flows, 1).context("with a bandwidth limit")?;
    lab.proxy.logged(&["eth0", "must see what leaves"])?;
    node.run("tc qdisc replace dev eth0 root pfifo")?;

    for (link, direction, point) in [("eth0", Egress, Filter(1)), ("wan0", Ingress, FirstInTcx)] {
        run_in_xdp(lab, &mut flows, 2)?;
        let _program = SizeFilter::attach(node, link, direction, point)?;
        run_in_xdp(lab, &mut flows, 1).with_context(|| format!("with a program on {link}"))?;
        is_filtered(&mut flows[1])?;
    }
    lab.proxy.await_xdp([2, 2, 2])?;
    node.filter("postrouting", "oif eth0 meta mark set 1; oif wan0 meta priority set 65538")?;
    run_in_xdp(lab, &mut flows, 0).context("with a mark and a priority")
}

fn links_that_hide_tags_or_refuse_frames_are_left_to_tc(lab: &Lab) -> Result<()> {
    let mut flows = flows_in_xdp(lab)?;
    lab.node_a.run("ethtool --offload wan0 rxvlan on")?;
    run_in_xdp(lab, &mut flows, 1)?;
    lab.proxy.logged(&["wan0", "hides VLAN tags"])?;
    lab.outside.run("ethtool --offload eth0 gro off")?;
    lab.proxy.await_xdp([2, 1, 1])?;
    run_in_xdp(lab, &mut flows, 0)
}

fn a_restart_swaps_the_program_in_place(lab: &Lab) -> Result<()> {
    let mut flows = flows_in_xdp(lab)?;
    let (node, pin) = (&lab.node_a, "find /sys/fs/bpf -name xdp_link_* -printf %i,");
    let (program, pins) = (node.xdp_program("wan0")?, node.inspect(pin)?);
    lab.proxy.kill()?;
    flows.iter_mut().try_for_each(|flow| flow.warm_up().map(drop))?;
    lab.restart_with_xdp()?;
    lab.proxy.await_xdp([2, 2, 2])?;
    run_in_xdp(lab, &mut flows, 2)?;
    ensure!(node.xdp_program("wan0")? != program, "the old program still runs");
    ensure!(!pins.is_empty() && node.inspect(pin)? == pins, "it was detached in between");

    lab.restart(lab.launch())?;
    run_in_xdp(lab, &mut flows, 0)?;
    is_detached(lab)
}

fn it_follows_the_last_release_and_needs_no_bpffs(lab: &Lab) -> Result<()> {
    lab.make_links_like_cards()?;
    lab.restart(&lab.launch().program(Program::At(tools::released_shunt()?)))?;
    let web = lab.service("web").type_node_port().endpoints([&lab.b1]);
    lab.apply(&web)?;
    let open = |protocol| lab.outside.to(protocol, web.node_port(&lab.node_a)).open();
    let mut flows = [open(Tcp)?, open(Udp)?];
    flows.iter_mut().try_for_each(|flow| flow.warm_up().map(drop))?;
    lab.restart_with_xdp()?;
    let goes_on = |flows: &mut [Flow]| {
        flows.iter_mut().try_for_each(|flow| flow.warm_up().map(drop))?;
        run_in_xdp(lab, &mut [open(Tcp)?, open(Udp)?], 2)
    };
    goes_on(&mut flows)?;

    lab.restart(&lab.launch().mode(Mode::Nftables))?;
    is_detached(lab)?;
    lab.restart(&lab.launch().flags(["--ebpf-xdp-links=wan0,eth0", "--ebpf-pin-root=/run"]))?;
    goes_on(&mut flows)?;
    lab.proxy.kill()?;
    is_detached(lab)
}

fn it_stands_aside_when_shunt_is_dead(lab: &Lab) -> Result<()> {
    let mut flows = flows_in_xdp(lab)?;
    lab.proxy.kill()?;
    flows.iter_mut().try_for_each(|flow| becomes_slow(lab, flow))
}

fn is_detached(lab: &Lab) -> Result<()> {
    eventually(|| {
        let left = lab.node_a.xdp_program("wan0")?.or(lab.node_a.xdp_program("eth0")?);
        ensure!(left.is_none(), "the program stays attached");
        Ok(())
    })
}
