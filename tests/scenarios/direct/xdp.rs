//! The same in XDP.

use anyhow::{Result, ensure};
use shunt_lab::{Lab, Mode, Protocol, Scenario, eventually, scenario};

use super::Held;
use crate::fast_path_flows::busy_flow;

pub fn all() -> Vec<Scenario> {
    vec![scenario!(xdp_wraps_on_its_links_and_tc_on_the_others)]
}

fn xdp_wraps_on_its_links_and_tc_on_the_others(lab: &Lab) -> Result<()> {
    let (edge, node) = (lab.edge(&lab.node_a)?, &lab.node_a);
    lab.make_links_like_cards()?;
    lab.link((node, "taken0"), (&lab.gateway, "taken0"))?;
    let _attached = node.attach_passing_xdp("taken0")?;
    // A bridge has no XDP of its own.
    node.configure("link add refuses0 up type bridge")?;
    let theirs = node.xdp_program("taken0")?;
    ensure!(theirs.is_some(), "the other owner's program is not attached");

    let with_xdp = |links: &str, attached| {
        lab.restart(&lab.launch().flags([format!("--ebpf-xdp-links={links}")]))?;
        lab.proxy.await_direct(2)?;
        lab.proxy.await_xdp([attached; 3])
    };
    let web = lab.direct_service("web").endpoints([&lab.a1, &lab.b1]);
    lab.apply(&web)?;
    lab.proxy.await_direct(2)?;
    let mut held = Held::open(&edge.probes(web.load_balancer()), 15)?;
    let mut across = Held::open(&[lab.outside.udp(web.load_balancer())], 30)?;
    let wrapped_in = |held: &mut Held| {
        let count =
            || anyhow::Ok([lab.proxy.direct_packets("xdp")?, lab.proxy.direct_packets("tc")?]);
        let before = count()?;
        held.go_on()?;
        let after = count()?;
        anyhow::Ok(match [after[0] > before[0], after[1] > before[1] + 2] {
            [true, false] => "xdp",
            [false, _] => "tc",
            [true, true] => "both",
        })
    };

    with_xdp("eth0,taken0,refuses0,absent0", 1)?;
    for link in ["taken0", "refuses0"] {
        lab.proxy.logged(&[link, "leaves packets to tc"])?;
    }
    lab.proxy.logged(&["absent0", "lacks"])?;
    ensure!(node.xdp_program("taken0")? == theirs, "the other owner's program was displaced");
    ensure!(wrapped_in(&mut held)? == "xdp", "XDP did not send back by its own link");
    ensure!(wrapped_in(&mut across)? == "tc", "a link without XDP was not left to tc");
    for probe in edge.probes(web.load_balancer()) {
        probe.reaches(&[&lab.a1, &lab.b1])?.source_kept()?;
    }
    held.0.iter_mut().take(15).try_for_each(|(flow, _)| flow.transfer(50_000, 0).map(drop))?;

    with_xdp("eth0,wan0", 2)?;
    ensure!(wrapped_in(&mut across)? == "xdp", "XDP did not send by another link");
    lab.outside.run("ethtool --offload eth0 tx on")?;
    ensure!(wrapped_in(&mut across)? == "tc", "an unfinished checksum was not left to tc");
    lab.outside.run("ethtool --offload eth0 tx off")?;
    for protocol in Protocol::TCP_AND_UDP {
        lab.proxy.shortcuts_in_xdp(&mut busy_flow(lab, protocol, &lab.b1)?, 2, 0)?;
    }
    held.go_on()?;
    lab.restart(&lab.launch().mode(Mode::Nftables))?;
    eventually(|| {
        ensure!(
            node.xdp_program("eth0")?.or(node.xdp_program("wan0")?).is_none(),
            "the program stays attached"
        );
        Ok(())
    })
}
