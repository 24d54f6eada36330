//! Open connections, while the router, the backends, the proxies and the annotation change.

use anyhow::{Result, ensure};
use itertools::Itertools;
use shunt_lab::{Lab, Mode, Scenario, eventually, scenario};

use super::Held;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(connections_outlive_their_receiving_node),
        scenario!(connections_outlive_changes_of_backends_and_restarts),
        scenario!(affinity_holds_across_nodes_and_new_backends),
        scenario!(turning_it_on_and_off_keeps_connections),
        scenario!(a_backend_on_a_node_that_is_not_ready_is_reached_by_nat),
    ]
}

fn connections_outlive_their_receiving_node(lab: &Lab) -> Result<()> {
    let edge = lab.edge(&lab.node_b)?;
    let web = lab.direct_service("web").endpoints([&lab.a1, &lab.b1]);
    let far = lab.direct_service("far").endpoints([&lab.a1, &lab.a2]);
    lab.apply(&[&web, &far])?;
    lab.proxy.await_direct(2)?;
    lab.proxy_b.await_direct(6)?;
    let mut held = Held::open(&edge.probes(web.load_balancer()), 10)?;
    let mut survivors = Held::open(&edge.probes(far.load_balancer()), 10)?;
    for node in [&lab.node_a, &lab.node_b] {
        edge.route_to(node)?;
        held.go_on()?;
    }
    lab.proxy_b.kill()?;
    lab.node_b.configure("link set eth0 down")?;
    edge.route_to(&lab.node_a)?;
    survivors.go_on()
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
    ensure!(lab.proxy.direct_packets("second_chance")? > 0, "no packet was passed on");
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

    // A UDP flow leaves a backend that has gone.
    let mut flow = probes[1].open()?;
    flow.ask()?;
    lab.apply(&web.endpoints([&lab.b1]))?;
    flow.moves_to(&lab.b1).map(drop)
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

fn turning_it_on_and_off_keeps_connections(lab: &Lab) -> Result<()> {
    let edge = lab.edge(&lab.node_a)?;
    let on = lab.direct_service("web").endpoints([&lab.a1, &lab.b1, &lab.b2]);
    let off = on.annotation("shunt/forwarding", "nat");
    let probes = edge.probes(on.load_balancer());
    lab.apply(&off)?;
    let mut from_nat = Held::open(&probes, 10)?;

    lab.apply(&on)?;
    lab.proxy.await_direct(4)?;
    from_nat.go_on()?;
    probes[0].reaches(&[&lab.a1, &lab.b1, &lab.b2])?.source_kept()?;
    let mut direct = Held::open(&probes[..1], 10)?;

    lab.apply(&off)?;
    from_nat.go_on()?;
    direct.go_on()?;
    for probe in &probes {
        probe.reaches(&[&lab.a1, &lab.b1, &lab.b2])?.masqueraded_by(&lab.node_a)?;
    }

    lab.delete(&off)?;
    let pins = lab.node_a.inspect("ls -R /sys/fs/bpf/shunt")?;
    ensure!(!pins.contains("direct_"), "with no direct Service, the node keeps {pins}");
    Ok(())
}

fn a_backend_on_a_node_that_is_not_ready_is_reached_by_nat(lab: &Lab) -> Result<()> {
    let edge = lab.edge(&lab.node_a)?;
    let web = lab.direct_service("web").endpoints([&lab.b1]);
    let probes = edge.probes(web.load_balancer());
    let start_b = |mode| {
        lab.proxy_b.stop()?;
        lab.proxy_b.start(&lab.launch().mode(mode))?;
        lab.sync()
    };
    start_b(Mode::Nftables)?;
    lab.apply(&web)?;
    lab.proxy.await_direct(0)?;
    for probe in &probes {
        probe.reaches(&[&lab.b1])?.masqueraded_by(&lab.node_a)?;
    }
    ensure!(lab.proxy.direct_packets("not_ready")? >= 16, "the reason is not counted");
    let mut held = Held::open(&probes, 2)?;

    start_b(Mode::Ebpf)?;
    lab.proxy.await_direct(2)?;
    held.go_on()?;
    probes.iter().try_for_each(|it| it.reaches(&[&lab.b1])?.source_kept().map(drop))?;

    // Another mode on the receiving node removes its programs.
    lab.restart(&lab.launch().mode(Mode::Nftables))?;
    eventually(|| probes[0].reaches(&[&lab.b1])?.masqueraded_by(&lab.node_a).map(drop))?;
    held.go_on()
}
