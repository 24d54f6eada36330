//! ICMP errors, narrow links and fragments.

use anyhow::{Result, ensure};
use shunt_lab::{Lab, Network, Outcome, Scenario, eventually, patience, scenario};

use super::Held;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(path_mtu_discovery_and_icmp_errors_work_both_ways),
        scenario!(a_flow_with_fragments_takes_the_nat_path),
        scenario!(routes_and_neighbours_are_followed),
    ]
}

fn path_mtu_discovery_and_icmp_errors_work_both_ways(lab: &Lab) -> Result<()> {
    let edge = lab.edge(&lab.node_a)?;
    let (pods, node) = (Network::pod_cidr(&lab.node_b, lab.family), lab.node_b.ip(lab.family));
    // The gateway reports the first to the receiving node, and the second to the frontend.
    lab.gateway.configure(&format!(
        "route change {pods} via {node} mtu lock 1400\nroute add {} dev to-client mtu lock 1300",
        edge.client.ip(lab.family)
    ))?;
    let web = lab.direct_service("web").endpoints([&lab.b1]);
    lab.apply(&web)?;
    lab.proxy.await_direct(2)?;
    let [tcp, udp] = edge.probes(web.load_balancer());
    let mut flow = tcp.open()?;
    // Down first, while the client still announces a segment size that is too large.
    flow.transfer(0, 200_000)?;
    let answer = flow.transfer(200_000, 0)?;
    ensure!(answer.source.ip() == edge.client.ip(lab.family), "it took the NAT path");

    let mut flow = udp.open()?;
    flow.ask()?;
    lab.b1.stop_serving();
    let outcome = flow.exchange(0, 0, patience());
    ensure!(outcome == Outcome::Refused, "with no server: {outcome}");
    Ok(())
}

fn a_flow_with_fragments_takes_the_nat_path(lab: &Lab) -> Result<()> {
    let edge = lab.edge(&lab.node_a)?;
    let web = lab.direct_service("web").endpoints([&lab.b1, &lab.b2]);
    lab.apply(&web)?;
    lab.proxy.await_direct(4)?;
    let probe = edge.client.udp(web.load_balancer());
    let mut flow = probe.open()?;
    let whole = flow.transfer(0, 5000)?;
    ensure!(whole.source.ip() == edge.client.ip(lab.family), "it began on the NAT path");
    let fragmented = flow.transfer(5000, 5000)?;
    ensure!(fragmented.source.ip() == lab.node_a.ip(lab.family), "{fragmented:?}");
    ensure!(flow.ask()? == fragmented, "the flow left the NAT path again");
    ensure!(lab.proxy.direct_packets("fragment")? == 1, "the reason is not counted");
    crate::packets::is_answered_out_of_order(&edge.client, &probe.open()?, web.load_balancer())
}

fn routes_and_neighbours_are_followed(lab: &Lab) -> Result<()> {
    let (edge, family) = (lab.edge(&lab.node_a)?, lab.family);
    let web = lab.direct_service("web").endpoints([&lab.b1]);
    lab.apply(&web)?;
    lab.proxy.await_direct(2)?;
    let mut held = Held::open(&edge.probes(web.load_balancer()), 1)?;
    lab.gateway.configure("link set to-node-a address 02:00:00:00:0a:01")?;
    lab.node_a.configure("neighbour flush dev eth0")?;
    held.go_on()?;

    lab.link((&lab.node_a, "side0"), (&lab.node_b, "side0"))?;
    for (node, number) in [(&lab.node_a, 1), (&lab.node_b, 2)] {
        let (address, no_dad) =
            (shunt_lab::subnet([172, 20, 0, number], family), shunt_lab::no_dad(family));
        node.configure(&format!("address add {address} dev side0 {no_dad}"))?;
    }
    let via = shunt_lab::subnet([172, 20, 0, 2], family).addr();
    lab.node_a.configure(&format!("route add {} via {via}", lab.b1.ip(family)))?;
    lab.gateway.configure(&format!("route add blackhole {}", lab.b1.ip(family)))?;
    // The new link gets its programs a moment after it appears.
    eventually(|| edge.client.udp(web.load_balancer()).outcome()?.answer())?;
    held.go_on()
}
