//! The flow layer beside other owners' tc programs and queues.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use shunt_lab::AttachPoint::{Filter, FirstInTcx, LastInTcx};
use shunt_lab::Direction::{Egress, Ingress};
use shunt_lab::guest::GuestKernel;
use shunt_lab::{
    AttachPoint, Direction, Family, Flow, Lab, Mode, Outcome, Scenario, SizeFilter, eventually,
    scenario,
};

pub fn all() -> Vec<Scenario> {
    let on_any_family = [
        scenario!(a_program_before_ours_still_runs),
        scenario!(a_program_after_ours_still_runs),
        scenario!(a_program_on_the_way_out_still_runs),
        scenario!(filters_still_run_without_tcx).on_kernels(&[GuestKernel::V6_1]),
    ];
    let limits = [scenario!(a_limit_toward_a_pod_holds), scenario!(a_limit_from_a_pod_holds)];
    let all = on_any_family.map(|scenario| scenario.family(Family::V4)).into_iter().chain(limits);
    all.map(|scenario| scenario.modes(&[Mode::Ebpf]).shunt_only()).collect()
}

/// Longer than what a [`SizeFilter`] drops, so that the flow's lease covers that too.
pub const ALLOWED: usize = 600;
const TRANSFER: usize = 200_000;
const LIMIT: &str = "root tbf rate 16mbit burst 8k limit 1m";

fn a_program_before_ours_still_runs(lab: &Lab) -> Result<()> {
    each_runs(lab, &[("wan0", Ingress, FirstInTcx, 2)])
}

/// A shortcut would skip it, so the requests take none while it is there.
fn a_program_after_ours_still_runs(lab: &Lab) -> Result<()> {
    each_runs(lab, &[("wan0", Ingress, Filter(1), 1), ("wan0", Ingress, LastInTcx, 1)])
}

fn a_program_on_the_way_out_still_runs(lab: &Lab) -> Result<()> {
    each_runs(lab, &[Filter(1), FirstInTcx, LastInTcx].map(|point| ("pod-a1", Egress, point, 2)))
}

fn filters_still_run_without_tcx(lab: &Lab) -> Result<()> {
    let (first, last) = (Filter(1), Filter(u16::MAX));
    each_runs(
        lab,
        &[("wan0", Ingress, first, 2), ("wan0", Ingress, last, 1), ("pod-a1", Egress, last, 2)],
    )
}

/// Attaches each program in turn under a flow that takes the shortcut. The number says how many
/// of the flow's directions go on doing so.
fn each_runs(lab: &Lab, programs: &[(&str, Direction, AttachPoint, u64)]) -> Result<()> {
    let web = lab.service("web").type_node_port().endpoints([&lab.a1]);
    lab.apply(&web)?;
    let mut flow = lab.outside.udp(web.node_port(&lab.node_a)).open()?;
    for &(link, direction, point, ways) in programs {
        lab.proxy.shortcuts_ways(&mut flow, 2, ALLOWED)?;
        let _program = SizeFilter::attach(&lab.node_a, link, direction, point)?;
        // The kernel announces no change to tcx, so shunt finds it only on its next look.
        eventually(|| {
            lab.proxy.shortcuts_ways(&mut flow, ways, ALLOWED)?;
            is_filtered(&mut flow)
        })
        .with_context(|| format!("with a program at {link}'s {direction}, {point:?}"))?;
    }
    lab.proxy.shortcuts_ways(&mut flow, 2, ALLOWED).map(drop)
}

/// Sends several, since any one may take the slow path to renew the lease.
pub fn is_filtered(flow: &mut Flow) -> Result<()> {
    let forbidden = || flow.exchange(SizeFilter::FORBIDDEN, 0, Duration::from_millis(50));
    let outcomes: Vec<_> = std::iter::repeat_with(forbidden).take(3).collect();
    ensure!(outcomes.iter().all(|it| *it == Outcome::Dropped), "it let through {outcomes:?}");
    Ok(())
}

/// As the CNI bandwidth plugin limits what a pod receives.
fn a_limit_toward_a_pod_holds(lab: &Lab) -> Result<()> {
    let mut flow = fast_connection(lab)?;
    lab.node_a.run(&format!("tc qdisc add dev pod-a1 {LIMIT}"))?;
    eventually(|| {
        lab.proxy.shortcuts_ways(&mut flow, 2, ALLOWED)?;
        let before = (queued_bytes(lab, "pod-a1")?, lab.node_a.forwarded(lab.family)?);
        let fast = lab.proxy.carried(|| flow.transfer(TRANSFER, 0).map(drop))?;
        let queued = queued_bytes(lab, "pod-a1")? - before.0;
        let slow = lab.node_a.forwarded(lab.family)? - before.1;
        ensure!(queued >= TRANSFER, "the queue saw {queued} of {TRANSFER} bytes");
        ensure!(slow < 4 && fast > slow, "{fast} packets took the shortcut, and {slow} did not");
        Ok(())
    })
}

/// As that plugin limits what a pod sends: by way of a queue on another link.
fn a_limit_from_a_pod_holds(lab: &Lab) -> Result<()> {
    let mut flow = fast_connection(lab)?;
    lab.node_a.configure("link add limiter up type ifb")?;
    let script = format!(
        "qdisc add dev limiter {LIMIT}\n\
         qdisc add dev pod-a1 ingress\n\
         filter add dev pod-a1 ingress u32 match u32 0 0 action mirred egress redirect dev limiter\n"
    );
    lab.node_a.run_with_input("tc -batch -", &script)?;
    // TCP takes the shortcut both ways or not at all.
    lab.proxy.shortcuts_ways(&mut flow, 0, 0)?;
    let before = queued_bytes(lab, "limiter")?;
    flow.transfer(0, TRANSFER)?;
    let queued = queued_bytes(lab, "limiter")? - before;
    ensure!(queued >= TRANSFER, "the queue saw {queued} of {TRANSFER} bytes");
    Ok(())
}

fn fast_connection(lab: &Lab) -> Result<Flow> {
    let web = lab.service("web").type_node_port().endpoints([&lab.a1]);
    lab.apply(&web)?;
    let mut flow = lab.outside.tcp(web.node_port(&lab.node_a)).open()?;
    lab.proxy.shortcuts(&mut flow)?;
    Ok(flow)
}

/// What the link's token bucket has let through.
fn queued_bytes(lab: &Lab, link: &str) -> Result<usize> {
    let shown = lab.node_a.run(&format!("tc -json -stats qdisc show dev {link} root"))?;
    let qdiscs: serde_json::Value = serde_json::from_str(&shown)?;
    Ok(qdiscs[0]["bytes"].as_u64().with_context(|| format!("no bytes in {shown}"))? as usize)
}
