//! Connections, while the router, the backends and the proxies change.

use std::time::Duration;

use anyhow::{Result, ensure};
use itertools::Itertools;
use shunt_lab::{Lab, Load, Scenario, patience, scenario, within};

use super::Held;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(connections_outlive_a_receiving_node_that_joined_late),
        scenario!(connections_outlive_changes_of_backends_and_restarts),
        scenario!(affinity_holds_across_nodes_and_new_backends),
        scenario!(no_new_connection_fails_during_a_rolling_update).costly(),
        scenario!(without_shunt_new_connections_return_to_nat).costly(),
    ]
}

/// The third node has never seen the slots' earlier owner, so the new owners' node must know it.
fn connections_outlive_a_receiving_node_that_joined_late(lab: &Lab) -> Result<()> {
    let edge = lab.edge(&lab.node_a)?;
    let web = lab.direct_service("web");
    let probes = edge.probes(web.load_balancer());
    lab.apply(&web.endpoints([&lab.b1]))?;
    lab.proxy.await_direct(2)?;
    let mut held = Held::open(&probes, 30)?;
    lab.apply(&web.endpoints([&lab.a1, &lab.a2, &lab.b1]))?;
    lab.proxy_b.await_direct(4)?;

    let third = lab.add_third_node()?;
    third.0.await_direct(6)?;
    edge.route_to(third.0.node())?;
    held.go_on()?;
    ensure!(lab.proxy.direct_packets("second_chance")? > 0, "no packet was passed on");
    held.0.append(&mut Held::open(&probes, 30)?.0);

    third.0.kill()?;
    third.0.node().configure("link set eth0 down")?;
    [&lab.node_b, &lab.node_a].into_iter().try_for_each(|node| {
        edge.route_to(node)?;
        held.go_on()
    })
}

/// Each step moves half of the slots or more to the other node. With 30 connections of each
/// protocol, the chance that none is among them is 1e-9.
fn connections_outlive_changes_of_backends_and_restarts(lab: &Lab) -> Result<()> {
    let edge = lab.edge(&lab.node_a)?;
    let web = lab.direct_service("web");
    let probes = edge.probes(web.load_balancer());
    let on_each_node = |held: &mut Held| {
        [&lab.node_b, &lab.node_a].into_iter().try_for_each(|node| {
            edge.route_to(node)?;
            held.go_on()
        })
    };
    lab.apply(&web.endpoints([&lab.b1]))?;
    lab.proxy.await_direct(2)?;
    let mut held = Held::open(&probes, 30)?;

    lab.apply(&web.endpoints([&lab.a1, &lab.a2, &lab.b1]))?;
    lab.proxy_b.await_direct(4)?;
    on_each_node(&mut held)?;
    held.0.append(&mut Held::open(&probes, 30)?.0);

    let draining = [&lab.a1, &lab.a2, &lab.b1].map(|pod| pod.endpoint().terminating());
    lab.apply(&web.endpoints(draining.into_iter().chain([lab.b2.endpoint()])))?;
    lab.proxy.await_direct(4)?;
    on_each_node(&mut held)?;
    for probe in &probes {
        probe.reaches(&[&lab.b2])?.source_kept()?;
    }

    for proxy in [&lab.proxy, &lab.proxy_b] {
        proxy.kill()?;
    }
    on_each_node(&mut held)?;
    for proxy in [&lab.proxy, &lab.proxy_b] {
        proxy.start(lab.launch())?;
    }
    held.go_on()?;
    lab.sync()?;
    lab.proxy.await_direct(4)?;
    on_each_node(&mut held)?;

    // b2 leaves the slice and runs on. As with NAT, it keeps TCP connections and loses UDP flows.
    let (mut held, mut flow) = (Held::open(&probes[..1], 10)?, probes[1].open()?);
    flow.ask()?;
    lab.apply(&web.endpoints([&lab.a1]))?;
    lab.proxy_b.await_direct(2)?;
    on_each_node(&mut held)?;
    flow.moves_to(&lab.a1)?;
    lab.restart(lab.launch())?;
    on_each_node(&mut held)?;
    probes[0].reaches(&[&lab.a1])?.source_kept().map(drop)
}

fn affinity_holds_across_nodes_and_new_backends(lab: &Lab) -> Result<()> {
    let edge = lab.edge(&lab.node_a)?;
    let web = lab.direct_service("web").affinity(600);
    let sources = (20..50).map(|it| shunt_lab::Addresses::twins([198, 51, 100, it]).of(lab.family));
    let sources = sources.collect_vec();
    let add = |ip| format!("address add {ip} dev eth0 {}\n", shunt_lab::no_dad(lab.family));
    edge.client.configure(&sources.iter().map(add).join(""))?;
    let probes = itertools::iproduct!(&sources, edge.probes(web.load_balancer()));
    let probes = probes.map(|(source, probe)| probe.from(*source)).collect_vec();
    let servers = || probes.iter().map(|it| Ok(it.answer()?.server)).collect::<Result<Vec<_>>>();

    lab.apply(&web.endpoints([&lab.b1, &lab.b2]))?;
    lab.proxy.await_direct(4)?;
    let first = servers()?;
    ensure!(!first.iter().all_equal(), "every client has the same backend");
    lab.apply(&web.endpoints([&lab.a1, &lab.a2, &lab.b1, &lab.b2]))?;
    lab.proxy_b.await_direct(4)?;
    for node in [&lab.node_a, &lab.node_b] {
        edge.route_to(node)?;
        let later = servers()?;
        ensure!(later == first, "through {}, {first:?} became {later:?}", node.name());
    }
    lab.apply(&web.endpoints([lab.a1.endpoint(), lab.b1.endpoint().terminating()]))?;
    ensure!(servers()?.iter().all(|it| it == lab.a1.name()), "a client stayed on b1");
    Ok(())
}

fn no_new_connection_fails_during_a_rolling_update(lab: &Lab) -> Result<()> {
    let edge = lab.edge(&lab.node_a)?;
    let (web, pods) = (lab.direct_service("web"), [&lab.b1, &lab.a1, &lab.b2, &lab.a2, &lab.b1]);
    lab.apply(&web.endpoints([pods[0]]))?;
    let servers = pods.iter().map(|pod| pod.name().to_owned()).collect();
    let load = Load { servers, held: 0, pause: Duration::from_millis(3) };
    let probes = edge.probes(web.load_balancer());
    let traffic: Vec<_> = probes.iter().map(|it| it.keep_up(load.clone())).try_collect()?;
    for ((old, new), proxy) in
        pods.into_iter().tuple_windows().zip([&lab.proxy, &lab.proxy_b].into_iter().cycle())
    {
        lab.apply(&web.endpoints([old, new]))?;
        lab.apply(&web.endpoints([old.endpoint().terminating(), new.endpoint()]))?;
        proxy.stop()?;
        proxy.start(lab.launch())?;
        lab.apply(&web.endpoints([new]))?;
        traffic.iter().try_for_each(|it| it.let_run(5))?;
    }
    ensure!(lab.proxy.direct_packets("tc")? > 0, "nothing was wrapped");
    traffic.into_iter().try_for_each(|it| it.finish()?.flawless().map(drop))
}

/// First the backend's node stops answering probes, and then the receiving node stands aside.
fn without_shunt_new_connections_return_to_nat(lab: &Lab) -> Result<()> {
    let edge = lab.edge(&lab.node_a)?;
    let web = lab.direct_service("web").endpoints([&lab.b1]);
    let [tcp, udp] = edge.probes(web.load_balancer());
    lab.apply(&web)?;
    lab.proxy.await_direct(2)?;
    let mut held = Held::open(std::slice::from_ref(&tcp), 4)?;

    lab.proxy_b.kill()?;
    within(2 * patience(), || lab.proxy.await_direct(0))?;
    for probe in [&tcp, &udp] {
        probe.reaches(&[&lab.b1])?.masqueraded_by(&lab.node_a)?;
    }
    held.go_on()?;

    lab.proxy_b.start(lab.launch())?;
    lab.proxy.await_direct(2)?;
    lab.proxy.kill()?;
    tcp.reaches(&[&lab.b1])?.source_kept()?;
    within(2 * patience(), || tcp.reaches(&[&lab.b1])?.masqueraded_by(&lab.node_a).map(drop))?;
    held.go_on()
}
