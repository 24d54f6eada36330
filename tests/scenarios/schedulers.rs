//! The annotation `shunt/scheduler`.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use anyhow::{Result, ensure};
use itertools::{Itertools, iproduct};
use shunt_lab::Mode::{Ebpf, Iptables, IptablesLegacy, Ipvs, Nftables};
use shunt_lab::guest::GuestKernel;
use shunt_lab::{Flow, Host, Lab, Mode, Probe, Protocol, Scenario, Service, eventually, scenario};

use crate::commands::shunt;

const HASHES: [&str; 2] = ["source-hash", "flow-hash"];
const SCHEDULERS: [&str; 4] = ["round-robin", "least-connections", "source-hash", "flow-hash"];
/// The modes that serve any of them, those that hash, and those that count connections.
const SCHEDULING: &[Mode] = &[Iptables, Nftables, Ebpf, Ipvs];
const HASHING: &[Mode] = &[Nftables, Ebpf, Ipvs];
const COUNTING: &[Mode] = &[Ebpf, Ipvs];

pub fn all() -> Vec<Scenario> {
    let in_every_run = [
        scenario!(round_robin_gives_each_backend_its_turn).modes(SCHEDULING),
        scenario!(least_connections_falls_back_to_round_robin).modes(&[Iptables, Nftables]),
        scenario!(a_scheduler_makes_the_first_pick_under_affinity).modes(SCHEDULING),
    ];
    // These make many connections, or many changes.
    let in_some_modes: [(Scenario, &[Mode]); _] = [
        (scenario!(round_robin_takes_turns_across_frontends).modes(&[Nftables, Ebpf]), &[Nftables]),
        (scenario!(least_connections_fills_a_new_backend).modes(COUNTING), &[Ebpf]),
        (scenario!(least_connections_levels_a_burst).modes(COUNTING), &[Ebpf]),
        (
            scenario!(least_connections_follows_closes_and_survives_a_restart).modes(COUNTING),
            &[Ebpf],
        ),
        (
            scenario!(a_hash_is_the_same_on_every_node_and_across_restarts)
                .modes(HASHING)
                .on_both_nodes(),
            &[Nftables],
        ),
        (scenario!(a_hash_gives_even_shares).modes(HASHING), &[Nftables]),
        // IPVS's own table is not held to this bound: it has moved 6%.
        (
            scenario!(a_hash_keeps_the_clients_of_the_backends_that_stay).modes(&[Nftables, Ebpf]),
            &[Ebpf],
        ),
        (
            scenario!(schedulers_keep_to_policies_hints_and_conditions).modes(SCHEDULING),
            &[Iptables, Ebpf],
        ),
        (scenario!(schedulers_keep_to_a_split).modes(SCHEDULING), &[Iptables, Ebpf]),
        (
            scenario!(no_connection_fails_while_the_scheduler_and_the_endpoints_change),
            &[Iptables, Ebpf],
        ),
        (scenario!(they_work_on_older_kernels).modes(&[Ebpf]).on_kernels(&GuestKernel::ALL), &[]),
    ];
    let in_some_modes = in_some_modes.map(|(scenario, modes)| scenario.costly().always_in(modes));
    in_every_run.into_iter().chain(in_some_modes).map(Scenario::shunt_only).collect()
}

/// The schedulers that the lab's mode does not leave to chance.
pub fn served(lab: &Lab) -> &'static [&'static str] {
    match lab.mode() {
        IptablesLegacy => &[],
        Iptables => &["round-robin"],
        Nftables | Ebpf | Ipvs => &SCHEDULERS,
    }
}

pub fn scheduled(lab: &Lab, name: &str, scheduler: &str) -> Service {
    lab.service(name).annotation("shunt/scheduler", scheduler)
}

fn four(lab: &Lab) -> [&Host; 4] {
    [&lab.a1, &lab.a2, &lab.b1, &lab.b2]
}

/// A connection that stays open, and the name of its backend.
type Held = (Flow, String);

fn hold(probe: &Probe) -> Result<Held> {
    let mut flow = probe.open()?;
    let server = flow.ask()?.server;
    Ok((flow, server))
}

fn hold_many(probe: &Probe, count: usize) -> Result<Vec<Held>> {
    (0..count).map(|_| hold(probe)).collect()
}

fn servers(held: &[Held]) -> impl Iterator<Item = &String> {
    held.iter().map(|(_, server)| server)
}

fn tally<'a>(servers: impl IntoIterator<Item = &'a String>) -> BTreeMap<&'a String, usize> {
    servers.into_iter().counts().into_iter().collect()
}

/// Each of so many `backends` has its even share of `servers`, give or take `percent` of it.
fn is_even<'a>(
    servers: impl IntoIterator<Item = &'a String>,
    backends: usize,
    percent: usize,
) -> Result<()> {
    let counts = tally(servers);
    let total: usize = counts.values().sum();
    let is_near = |count: &usize| 100 * (count * backends).abs_diff(total) <= percent * total;
    ensure!(
        counts.len() == backends && counts.values().all(is_near),
        "should be within {percent}% of even over {backends} backends, but is {counts:?}"
    );
    Ok(())
}

fn round_robin_gives_each_backend_its_turn(lab: &Lab) -> Result<()> {
    let web = scheduled(lab, "web", "round-robin").endpoints(four(lab));
    let other = scheduled(lab, "other", "round-robin").endpoints(four(lab));
    lab.apply(&[&web, &other])?;
    for protocol in Protocol::TCP_AND_UDP {
        let mut held = Vec::new();
        for (turn, client) in lab.clients().into_iter().cycle().take(12).enumerate() {
            let (mut flow, server) = hold(&client.to(protocol, web.cluster_ip()))?;
            // Neither a flow's later packets nor another Service may take a turn.
            (0..turn % 4).try_for_each(|_| flow.ask().map(drop))?;
            client.to(protocol, other.cluster_ip()).sample(turn % 3)?;
            if turn % 5 == 1 {
                lab.apply(&other.endpoints(four(lab).into_iter().take(1 + turn % 4)))?;
            }
            held.push((flow, server));
        }
        is_even(servers(&held), 4, 0)?;
        let turns = servers(&held).collect_vec();
        ensure!(turns[..8] == turns[4..], "{protocol} went to {turns:?}");
    }
    Ok(())
}

fn round_robin_takes_turns_across_frontends(lab: &Lab) -> Result<()> {
    let web = scheduled(lab, "web", "round-robin").every_frontend().endpoints(four(lab));
    lab.apply(&web)?;
    let probes = web.frontends(&lab.node_a).into_iter().map(|frontend| lab.outside.tcp(frontend));
    let held: Vec<_> = probes.cycle().take(4).map(|probe| hold(&probe)).try_collect()?;
    is_even(servers(&held), 4, 0)
}

/// A Service of three backends. An earlier one of its `name` would leave it open flows.
fn least_connections(lab: &Lab, name: &str) -> Result<Service> {
    let web = scheduled(lab, name, "least-connections").type_node_port();
    lab.apply(&web.endpoints(four(lab).into_iter().take(3)))?;
    await_counts(lab).map(|()| web)
}

/// Waits until least connections knows of all connections so far, which it learns of in the
/// background. A Service of its own shows that: its only idle backend gets all new ones.
fn await_counts(lab: &Lab) -> Result<()> {
    if lab.mode() != Ebpf {
        return Ok(());
    }
    let marker = scheduled(lab, "counted", "least-connections");
    let probe = lab.pod.tcp(marker.cluster_ip());
    lab.apply(&marker.endpoints([&lab.a1]))?;
    let _held = hold_many(&probe, 8)?;
    lab.apply(&marker.endpoints([&lab.a1, &lab.a2]))?;
    eventually(|| probe.sticks_to_one_of(&[&lab.a2]).map(drop))?;
    lab.delete(&marker)
}

fn mostly_go_to(held: &[Held], backend: &Host) -> Result<()> {
    let count = servers(held).filter(|server| *server == backend.name()).count();
    let counts = tally(servers(held));
    ensure!(10 * count >= 9 * held.len(), "{} should get 90%: {counts:?}", backend.name());
    Ok(())
}

fn least_connections_fills_a_new_backend(lab: &Lab) -> Result<()> {
    let web = least_connections(lab, "filled")?;
    let probes = [lab.pod.tcp(web.cluster_ip()), lab.outside.udp(web.node_port(&lab.node_a))];
    let held: Vec<_> = probes.iter().map(|probe| hold_many(probe, 90)).try_collect()?;
    await_counts(lab)?;
    lab.apply(&web.endpoints(four(lab)))?;
    for (probe, held) in probes.iter().zip(&held) {
        is_even(servers(held), 3, 10)?;
        mostly_go_to(&hold_many(probe, 30)?, &lab.b2)?;
    }
    for (client, is_picked_for) in [("pod", true), ("node", lab.mode() != Ebpf)] {
        let explained = shunt(lab, &format!("explain filled --from {client}"))?.out;
        ensure!(explained.contains("gets round-robin") != is_picked_for, "{explained}");
    }
    Ok(())
}

/// Round robin would leave the fourth backend 15% short.
fn least_connections_levels_a_burst(lab: &Lab) -> Result<()> {
    let web = least_connections(lab, "burst")?;
    let probe = lab.pod.tcp(web.cluster_ip());
    let mut held = hold_many(&probe, 180)?;
    await_counts(lab)?;
    lab.apply(&web.endpoints(four(lab)))?;
    let burst: Vec<_> = (0..1000).map(|_| probe.open()).try_collect()?;
    for mut flow in burst {
        let server = flow.ask()?.server;
        held.push((flow, server));
    }
    is_even(servers(&held), 4, 10)
}

fn least_connections_follows_closes_and_survives_a_restart(lab: &Lab) -> Result<()> {
    let web = least_connections(lab, "closing")?;
    let probe = lab.pod.tcp(web.cluster_ip());
    // The node's own connections count too.
    let mut held = hold_many(&lab.node_a.tcp(web.cluster_ip()), 90)?;
    held.retain(|(_, server)| server != lab.a2.name());
    await_counts(lab)?;
    held.extend(hold_many(&probe, 30)?);
    mostly_go_to(&held[held.len() - 30..], &lab.a2)?;

    lab.proxy.stop()?;
    held.retain(|(_, server)| server != lab.b1.name());
    probe.answer()?;
    lab.restart(lab.launch())?;
    await_counts(lab)?;
    mostly_go_to(&hold_many(&probe, 25)?, &lab.b1)
}

fn least_connections_falls_back_to_round_robin(lab: &Lab) -> Result<()> {
    let web = least_connections(lab, "web")?;
    let probe = lab.pod.tcp(web.cluster_ip());
    let _held = hold_many(&probe, 12)?;
    lab.apply(&web.endpoints(four(lab)))?;
    is_even(servers(&hold_many(&probe, 12)?), 4, 0)?;
    let said = "this mode has no scheduler least-connections, so it uses round-robin";
    shunt(lab, "explain default/web")?.says(&[said]).map(drop)
}

/// Up to 20,000 clients on `outside`, which differ in what a hash looks at. They are the same in
/// every run, as are the backends, so nothing here is left to chance.
struct Clients<'a> {
    lab: &'a Lab,
}

impl Clients<'_> {
    fn add(lab: &Lab) -> Result<Clients<'_>> {
        let range = lab.family.pick("100.64.0.0/16", "fd00:100:64::/48");
        lab.outside.set_sysctl("net/ipv6/ip_nonlocal_bind", "1")?;
        lab.outside.configure(&format!("route add local {range} dev lo"))?;
        for (router, next) in [(&lab.node_a, &lab.outside), (&lab.gateway, &lab.node_a)] {
            router.configure(&format!("route add {range} via {}", next.ip(lab.family)))?;
        }
        Ok(Clients { lab })
    }

    /// They differ in the last word only, since IPVS folds an IPv6 address before it hashes.
    fn address(&self, number: u16) -> IpAddr {
        let [high, low] = (number + 1).to_be_bytes();
        let v6 = [0xfd00, 0x100, 0x64, 0, 0, 0, 0, number + 1];
        self.lab.family.pick([100, 64, high, low].into(), v6.into())
    }

    /// The backend of each of these clients.
    fn ask(&self, scheduler: &str, probe: &Probe, numbers: Range<u16>) -> Result<Vec<String>> {
        // IPVS hashes the sum of address and port, so the two addresses lie far apart.
        let client = |number| match scheduler {
            "flow-hash" => {
                probe.from(self.address(number % 2 * 5000)).source_port(2000 + number / 2)
            }
            _ => probe.from(self.address(number)),
        };
        numbers.map(|number| Ok(client(number).answer()?.server)).collect()
    }

    /// Conntrack remembers a flow's backend, so each call needs another `frontend`.
    fn ask_by_udp(&self, scheduler: &str, frontend: SocketAddr, count: u16) -> Result<Vec<String>> {
        self.ask(scheduler, &self.lab.outside.udp(frontend), 0..count)
    }
}

fn a_hash_is_the_same_on_every_node_and_across_restarts(lab: &Lab) -> Result<()> {
    let clients = Clients::add(lab)?;
    let services = HASHES.map(|it| scheduled(lab, it, it).every_frontend().endpoints(four(lab)));
    lab.apply(&services)?;
    let ask = |protocol, frontend: &dyn Fn(&Service) -> SocketAddr| -> Result<Vec<_>> {
        let probes = services.iter().map(|service| lab.outside.to(protocol, frontend(service)));
        HASHES.iter().zip(probes).map(|(hash, probe)| clients.ask(hash, &probe, 0..40)).collect()
    };
    let first = ask(Protocol::Udp, &Service::cluster_ip)?;
    ensure!(first.iter().all(|servers| tally(servers).len() == 4), "not spread: {first:?}");
    let is_same = |when, protocol, frontend: &dyn Fn(&Service) -> SocketAddr| {
        let now = ask(protocol, frontend)?;
        ensure!(now == first, "{when}, {now:?} instead of {first:?}");
        Ok(())
    };
    is_same("over TCP", Protocol::Tcp, &Service::cluster_ip)?;
    is_same("at a node port", Protocol::Udp, &|it| it.node_port(&lab.node_a))?;
    is_same("on the other node", Protocol::Udp, &|it| it.node_port(&lab.node_b))?;
    for probe in lab.probes(&[&lab.pod, &lab.node_a], &[services[0].cluster_ip()]) {
        probe.sticks_to_one_of(&four(lab))?;
    }

    lab.proxy.stop()?;
    is_same("with no proxy running", Protocol::Udp, &Service::external_ip)?;
    // nftables mode and ebpf mode agree with each other too.
    let mode = match lab.mode() {
        Nftables => Ebpf,
        Ebpf => Nftables,
        mode => mode,
    };
    lab.restart(&lab.launch().mode(mode))?;
    is_same("after a restart", Protocol::Udp, &Service::load_balancer)
}

fn a_hash_gives_even_shares(lab: &Lab) -> Result<()> {
    let clients = Clients::add(lab)?;
    for hash in HASHES {
        let web = scheduled(lab, hash, hash).type_node_port().endpoints(four(lab));
        lab.apply(&web)?;
        is_even(&clients.ask_by_udp(hash, web.node_port(&lab.node_a), 8000)?, 4, 5)?;
    }
    Ok(())
}

fn a_hash_keeps_the_clients_of_the_backends_that_stay(lab: &Lab) -> Result<()> {
    let clients = Clients::add(lab)?;
    let add = |number| lab.add_pod(&format!("more{number}"), &lab.node_a);
    let more: Vec<_> = (0..6).map(add).try_collect()?;
    let ten = four(lab).into_iter().chain(&more).collect_vec();
    for hash in HASHES {
        let web = scheduled(lab, hash, hash).type_load_balancer();
        lab.apply(&web.endpoints(ten.iter().copied()))?;
        let before = clients.ask_by_udp(hash, web.cluster_ip(), 1000)?;
        ensure!(tally(&before).len() == 10, "{hash} reaches only {:?}", tally(&before));
        // On average: in about one pool of 100, a single removal moves a little more.
        let (mut moved, mut all) = (0, 0);
        // Another frontend each time, so that every flow is new.
        for (gone, at) in [(ten[0], web.node_port(&lab.node_a)), (ten[6], web.load_balancer())] {
            lab.apply(&web.endpoints(ten.iter().copied().filter(|it| it.name() != gone.name())))?;
            let after = clients.ask_by_udp(hash, at, 1000)?;
            ensure!(!after.iter().any(|it| it == gone.name()), "{hash} still uses {}", gone.name());
            let others = before.iter().zip(&after).filter(|(old, _)| *old != gone.name());
            moved += others.clone().filter(|(old, new)| old != new).count();
            all += others.count();
        }
        ensure!(50 * moved <= all, "{hash} moved {moved} of the others' {all} clients");
    }
    Ok(())
}

fn schedulers_keep_to_policies_hints_and_conditions(lab: &Lab) -> Result<()> {
    let clients = Clients::add(lab)?;
    let [a1, a2, b1, b2] = four(lab);
    for &scheduler in served(lab) {
        let service = |kind| scheduled(lab, &format!("{scheduler}-{kind}"), scheduler);
        let local = service("local").every_frontend().external_local().endpoints(four(lab));
        let inner = service("inner").internal_local().endpoints(four(lab));
        let zones = [(a1, "zone-a"), (a2, "zone-b"), (b1, "zone-a")];
        let hinted =
            service("hinted").endpoints(zones.map(|(it, zone)| it.endpoint().for_zone(zone)));
        let last =
            [a1.endpoint().not_ready(), a2.endpoint().terminating(), b2.endpoint().terminating()];
        let leaving = service("leaving").endpoints(last);
        let elsewhere = service("elsewhere").type_node_port().external_local().endpoints([b1]);
        lab.apply(&[&local, &inner, &hinted, &leaving, &elsewhere])?;

        let cases: [(SocketAddr, &[&Host]); 6] = [
            (local.cluster_ip(), &four(lab)),
            (local.node_port(&lab.node_a), &[a1, a2]),
            (local.load_balancer(), &[a1, a2]),
            (inner.cluster_ip(), &[a1, a2]),
            (hinted.cluster_ip(), &[a1, b1]),
            (leaving.cluster_ip(), &[a2, b2]),
        ];
        // Each case has its own clients, or a backend would see one client's port twice.
        let firsts = (0u16..).step_by(32);
        for (((frontend, backends), protocol), first) in
            iproduct!(cases, Protocol::TCP_AND_UDP).zip(firsts)
        {
            let probe = lab.outside.to(protocol, frontend);
            let servers = clients.ask(scheduler, &probe, first..first + 32)?;
            let reached = tally(&servers);
            let names = backends.iter().map(|it| it.name());
            ensure!(reached.keys().copied().eq(names), "{scheduler}, {probe}: {reached:?}");
        }
        lab.outside.tcp(elsewhere.node_port(&lab.node_a)).is_dropped()?;
        lab.pod.tcp(elsewhere.node_port(&lab.node_a)).reaches(&[b1])?;
    }
    Ok(())
}

fn a_scheduler_makes_the_first_pick_under_affinity(lab: &Lab) -> Result<()> {
    let sources = &lab.outside_sources(lab.family)[..8];
    let sticky = |it: &&str| scheduled(lab, it, it).type_node_port().affinity(600);
    let services = served(lab).iter().map(|it| sticky(it).endpoints(four(lab))).collect_vec();
    let plain = scheduled(lab, "plain", "source-hash").endpoints(four(lab));
    lab.apply(&services.iter().chain([&plain]).collect_vec())?;
    for (service, protocol) in iproduct!(&services, Protocol::TCP_AND_UDP) {
        let ask = |frontend| -> Result<Vec<String>> {
            let probe = lab.outside.to(protocol, frontend);
            sources.iter().map(|source| Ok(probe.from(*source).answer()?.server)).collect()
        };
        let (name, picks) = (service.name(), ask(service.cluster_ip())?);
        match name {
            "round-robin" => is_even(&picks, 4, 0)?,
            "source-hash" => {
                ensure!(picks == ask(plain.cluster_ip())?, "not by the hash: {picks:?}")
            }
            _ => {}
        }
        let probe = lab.outside.to(protocol, service.cluster_ip());
        probe.from(sources[0]).sticks_to_one_of(&four(lab))?;
        // IPVS keeps a pin for each frontend.
        let other = (lab.mode() != Ipvs).then(|| service.node_port(&lab.node_a));
        for frontend in other.into_iter().chain([service.cluster_ip()]) {
            let again = ask(frontend)?;
            ensure!(again == picks, "{name}, {protocol} at {frontend}: {picks:?}, then {again:?}");
        }
    }

    lab.apply(&services.iter().map(|service| service.endpoints([&lab.b2])).collect_vec())?;
    for (service, source) in iproduct!(&services, &sources[..4]) {
        ensure!(lab.outside.tcp(service.cluster_ip()).from(*source).answer()?.is_from(&lab.b2));
    }
    Ok(())
}

fn schedulers_keep_to_a_split(lab: &Lab) -> Result<()> {
    let clients = Clients::add(lab)?;
    let stable = lab.service("stable").endpoints([&lab.a1]);
    let canary = lab.service("canary").endpoints([&lab.a2, &lab.b1]);
    let split = |it: &&str| scheduled(lab, it, it).annotation("shunt/split", "stable=80,canary=20");
    let services = served(lab).iter().map(split).collect_vec();
    lab.apply(&services.iter().chain([&stable, &canary]).collect_vec())?;
    for service in &services {
        let (count, margin) = match service.name() {
            "round-robin" => (50, 0),
            "least-connections" => (300, 15),
            // Five points are four standard deviations of a hash's share.
            _ => (1000, 50),
        };
        let servers = clients.ask_by_udp(service.name(), service.cluster_ip(), count)?;
        let stable = servers.iter().filter(|it| *it == lab.a1.name()).count();
        let is_near = stable.abs_diff(servers.len() * 4 / 5) <= margin;
        ensure!(is_near, "{} gives {:?}", service.name(), tally(&servers));
    }
    Ok(())
}

fn they_work_on_older_kernels(lab: &Lab) -> Result<()> {
    least_connections_fills_a_new_backend(lab)?;
    a_scheduler_makes_the_first_pick_under_affinity(lab)
}

fn no_connection_fails_while_the_scheduler_and_the_endpoints_change(lab: &Lab) -> Result<()> {
    let web = lab.service("web").endpoints(four(lab));
    lab.apply(&web)?;
    let traffic = lab.pod.tcp(web.cluster_ip()).keep_reaching(&four(lab))?;
    for (scheduler, count) in iproduct!(SCHEDULERS.into_iter().chain(["random"]), [1, 4, 2]) {
        let endpoints = four(lab).into_iter().take(count);
        lab.apply(&web.annotation("shunt/scheduler", scheduler).endpoints(endpoints))?;
        traffic.let_run(3)?;
    }
    let mut tally = traffic.finish()?;
    // The kernel leaves a virtual server without a scheduler for a moment, as the manual says.
    tally.failed.retain(|failure| !(lab.mode() == Ipvs && failure.ends_with("refused")));
    ensure!(tally.answered.len() == 4, "reached only {:?}", tally.answered);
    tally.flawless().map(drop)
}
