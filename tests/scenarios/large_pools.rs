//! Services with more than 16 backends, for which nftables draws by size class.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use itertools::{Itertools, iproduct};
use shunt_lab::{
    Addresses, Endpoint, Lab, Mode, Program, Protocol, Scenario, Service, Source, Tracked,
    eventually, scenario, tools,
};

use crate::nftables_nodes::lists_with_both_nfts;
use crate::schedulers::scheduled;

pub fn all() -> Vec<Scenario> {
    [
        scenario!(every_backend_has_its_share),
        scenario!(no_connection_misses_while_a_pool_changes_class),
        scenario!(an_upgrade_keeps_connections_and_pins).unstarted(),
    ]
    .map(|it| it.modes(&[Mode::Nftables]).source(Source::Manifests).shunt_only())
    .into()
}

fn answer_for_all_pods(lab: &Lab) -> Result<()> {
    let range = lab.family.pick("10.128.0.0/16", "fd00:10:128::/48");
    lab.gateway.configure(&format!("route add local {range} dev lo"))
}

fn with_pods(service: &Service, count: u8) -> Service {
    service.endpoints((1..=count).map(|pod| Endpoint::at(Addresses::twins([10, 128, 0, pod]))))
}

fn connections_to(lab: &Lab, service: &Service, protocol: Protocol) -> Result<Vec<Tracked>> {
    let tracked = lab.node_a.tracked(lab.family, protocol)?.into_iter();
    Ok(tracked.filter(|it| it.target == service.cluster_ip()).collect())
}

fn every_backend_has_its_share(lab: &Lab) -> Result<()> {
    const FLOWS_EACH: usize = 50;
    answer_for_all_pods(lab)?;
    for count in [17, 33] {
        let service = with_pods(&lab.service(&format!("of-{count}")), count);
        lab.apply(&service)?;
        let flows = FLOWS_EACH * usize::from(count);
        for port in (10_000..).take(flows) {
            let socket = lab.node_a.socket(lab.family, Protocol::Udp)?;
            socket.bind(&SocketAddr::new(lab.node_a.ip(lab.family), port).into())?;
            socket.send_to(b"?", &service.cluster_ip().into())?;
        }
        let shares = connections_to(lab, &service, Protocol::Udp)?.iter().counts_by(|it| it.server);
        // By chance, a backend is outside these bounds once in a hundred million times.
        let is_even = shares.values().all(|flows| (14..=96).contains(flows));
        let (reached, translated) = (shares.len(), shares.values().sum::<usize>());
        ensure!(is_even && (reached, translated) == (count.into(), flows), "{count}: {shares:?}");
    }
    Ok(())
}

fn no_connection_misses_while_a_pool_changes_class(lab: &Lab) -> Result<()> {
    answer_for_all_pods(lab)?;
    let hashed = scheduled(lab, "hashed", "flow-hash");
    let services = [lab.service("plain"), lab.service("sticky").affinity(600), hashed];
    let services = services.map(|it| it.type_node_port());
    let resize = |count| lab.apply(&services.each_ref().map(|it| with_pods(it, count)));
    resize(17)?;
    let probes = services.iter().flat_map(|it| {
        [lab.node_a.tcp(it.cluster_ip()), lab.outside.tcp(it.node_port(&lab.node_a))]
    });
    let traffic: Vec<_> = probes.map(|it| it.keep_reaching(&[&lab.gateway])).try_collect()?;
    for count in [16, 17, 65, 64, 2, 65] {
        resize(count)?;
        traffic.iter().try_for_each(|it| it.let_run(2))?;
    }
    traffic.into_iter().try_for_each(|it| it.finish()?.flawless().map(drop))?;
    lists_with_both_nfts(&lab.node_a, "pins")
}

/// The release has a rule for each count.
fn an_upgrade_keeps_connections_and_pins(lab: &Lab) -> Result<()> {
    answer_for_all_pods(lab)?;
    let services = [lab.service("plain"), lab.service("sticky").affinity(600)];
    let services @ [_, sticky] = &services.map(|it| with_pods(&it, 70));
    lab.put(services)?;
    lab.restart(&lab.launch().program(Program::At(tools::released_shunt()?)))?;
    let probes =
        iproduct!([&lab.pod, &lab.node_a], services).map(|(on, it)| on.tcp(it.cluster_ip()));
    let traffic: Vec<_> = probes.map(|it| it.keep_reaching(&[&lab.gateway])).try_collect()?;
    traffic.iter().try_for_each(|it| it.let_run(2))?;

    lab.restart(lab.launch())?;
    let sizes = format!("nft list set {} shunt service-sizes", lab.family.pick("ip", "ip6"));
    eventually(|| lab.node_a.inspect(&sizes)).context("the release's rules are still there")?;
    traffic.iter().try_for_each(|it| it.let_run(2))?;
    traffic.into_iter().try_for_each(|it| it.finish()?.flawless().map(drop))?;
    let pins = connections_to(lab, sticky, Protocol::Tcp)?.into_iter();
    let pins = pins.map(|it| (it.client.ip(), it.server)).unique().collect_vec();
    ensure!(pins.len() == 2, "two clients went to {pins:?}");
    Ok(())
}
