//! Affinity in iptables mode, on a node with more backends than it gives `recent` lists.

use anyhow::{Result, ensure};
use itertools::{Itertools, iproduct};
use shunt_lab::tools::released_shunt;
use shunt_lab::{
    Lab, Mode, Network, Program, Protocol, Scenario, Service, Source, eventually, scenario,
};

use crate::affinity;

const MAX_LISTS: u16 = 1000;

pub fn all() -> Vec<Scenario> {
    let from_manifests = |scenario: Scenario| scenario.source(Source::Manifests);
    [
        from_manifests(scenario!(pins_behave_as_those_in_lists)).always_in(&[Mode::Iptables]),
        from_manifests(scenario!(pins_of_the_last_release_hold))
            .unstarted()
            .always_in(&[Mode::IptablesLegacy]),
        scenario!(pins_of_kube_proxy_hold_and_it_can_return).source(Source::Api).unstarted(),
    ]
    .map(|it| it.modes(&Mode::IPTABLES).costly().shunt_only())
    .into()
}

/// Takes all the lists of a family. Its ports are as small as can be and have two frontends, so
/// they come before any of a later name.
fn list_hog(lab: &Lab) -> Service {
    let ports = (1..=MAX_LISTS).map(|port| (Protocol::Tcp, port, Network::SERVER_PORT));
    let hog = lab.service("a-hog").with_external_ip().ports(&ports.collect_vec());
    hog.affinity(600).endpoints([&lab.b2])
}

fn has_only_the_hogs_lists(lab: &Lab) -> Result<()> {
    eventually(|| {
        let lists = lab.node_a.inspect("ls /proc/net/xt_recent")?.lines().count();
        ensure!(lists == usize::from(MAX_LISTS), "the node has {lists} lists");
        Ok(())
    })
}

fn pins_behave_as_those_in_lists(lab: &Lab) -> Result<()> {
    lab.put(&list_hog(lab))?;
    for scenario in [
        affinity::every_client_sticks_on_every_frontend,
        affinity::clients_are_pinned_one_by_one,
        affinity::a_pin_goes_with_its_endpoint,
        affinity::a_returning_endpoint_does_not_take_its_pins_back,
        affinity::a_pin_lasts_while_it_is_used_and_then_times_out,
        affinity::esipp_with_affinity_ignores_an_earlier_pin_to_a_remote_backend,
        affinity::pins_survive_other_changes,
    ] {
        lab.delete(&lab.service("web"))?;
        scenario(lab)?;
        has_only_the_hogs_lists(lab)?;
    }
    Ok(())
}

fn pins_of_the_last_release_hold(lab: &Lab) -> Result<()> {
    pins_hold_after(lab, Program::At(released_shunt()?))
}

fn pins_of_kube_proxy_hold_and_it_can_return(lab: &Lab) -> Result<()> {
    pins_hold_after(lab, Program::KubeProxy)?;
    let uses_sets = || anyhow::Ok(lab.iptables("-t nat -S")?.contains("shunt-pins"));
    ensure!(uses_sets()?, "no rule uses a set");
    lab.restart(&lab.launch().program(Program::KubeProxy))?;
    eventually(|| {
        ensure!(!uses_sets()?, "kube-proxy has left rules that use the sets");
        Ok(())
    })
}

/// `old` gives every backend a list.
fn pins_hold_after(lab: &Lab, old: Program) -> Result<()> {
    let pods = [&lab.a1, &lab.a2, &lab.b1, &lab.b2];
    let web = lab.service("web").type_node_port().affinity(600).endpoints(pods);
    lab.put(&[&web, &list_hog(lab)])?;
    lab.restart(&lab.launch().program(old))?;
    let frontends = web.frontends(&lab.node_a);
    let mut probes = lab.probes(&[&lab.pod, &lab.node_a], &frontends);
    for (source, target) in iproduct!(lab.outside_sources(lab.family), frontends) {
        probes.push(lab.outside.tcp(target).from(source));
    }
    let pins = || probes.iter().map(|it| Ok(it.answer()?.server)).collect::<Result<Vec<_>>>();
    let before = pins()?;
    let traffic = probes[0].keep_reaching(&[probes[0].sticks_to_one_of(&pods)?])?;
    // The second start finds the sets.
    for _ in 0..2 {
        lab.restart(lab.launch())?;
        has_only_the_hogs_lists(lab)?;
        let after = pins()?;
        ensure!(after == before, "pinned to {before:?}, but sent to {after:?}");
    }
    traffic.finish()?.flawless().map(drop)
}
