//! Ejection: new connections avoid a backend that fails them, and only such a backend.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU16, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde_json::json;
use shunt_lab::Mode::{Ebpf, Iptables, Nftables};
use shunt_lab::Protocol::Tcp;
use shunt_lab::{
    Addresses, Family, Host, Lab, Mode, Outcome, Probe, Scenario, Server, Service, Source,
    eventually, guest, scenario,
};

use crate::commands::shunt;
use crate::schedulers::served;
use crate::servers::event;

pub fn all() -> Vec<Scenario> {
    let in_each_dataplane = [
        scenario!(a_client_of_a_silent_backend_reaches_another).always_in(&[Mode::Ipvs]),
        scenario!(only_its_clients_move_under_pins_schedulers_splits_and_local_policies)
            .costly()
            .always_in(&[Iptables, Ebpf]),
    ];
    // These wait for timers, and the mode plays little part in them.
    let in_one = [
        // A proxy that has sent its ten Events sends no more.
        (scenario!(a_refusing_backend_is_ejected_and_reported).source(Source::Api).fresh(), Ebpf),
        (scenario!(it_is_tried_again_after_a_growing_pause), Nftables),
        (scenario!(at_most_half_are_out_and_never_the_last), Nftables),
        (scenario!(it_ends_with_the_annotation_or_the_backend), Nftables),
        (scenario!(the_flag_needs_no_sync_or_tracking_and_a_restart_ends_it).unstarted(), Iptables),
        (scenario!(a_forged_source_ejects_nobody), Iptables),
        (scenario!(a_late_answer_resets_no_client).source(Source::Manifests), Nftables),
        (scenario!(a_syn_flood_ejects_nobody), Ebpf),
        (scenario!(a_policy_against_one_client_ejects_nobody), Nftables),
    ];
    let in_one = in_one.map(|(scenario, mode)| scenario.costly().always_in(&[mode]));
    in_each_dataplane.into_iter().chain(in_one).map(Scenario::shunt_only).collect()
}

/// A Service that asks for ejection, with servers that no other Service has.
struct Pool<'a> {
    lab: &'a Lab,
    service: Service,
    pods: Vec<&'a Host>,
    port: u16,
    servers: BTreeMap<&'a str, Server>,
}

impl<'a> Pool<'a> {
    fn new(lab: &'a Lab, name: &str, pods: &[&'a Host]) -> Result<Pool<'a>> {
        static NEXT_PORT: AtomicU16 = AtomicU16::new(9100);
        let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed);
        let service = lab.service(name).type_node_port().ports(&[(Tcp, 80, port)]);
        let service = service.endpoints(pods.iter().copied()).annotation("shunt/eject", " True");
        let servers = pods.iter().map(|pod| anyhow::Ok((pod.name(), pod.listen(Tcp, port)?)));
        Ok(Pool { lab, service, pods: pods.to_vec(), port, servers: servers.try_collect()? })
    }

    fn with(self, change: impl FnOnce(&Service) -> Service) -> Pool<'a> {
        Pool { service: change(&self.service), ..self }
    }

    fn server(&self, pod: &Host) -> &Server {
        &self.servers[pod.name()]
    }

    fn backend(&self, pod: &Host) -> SocketAddr {
        SocketAddr::new(pod.ip(self.lab.family), self.port)
    }

    fn inside(&self) -> Probe {
        self.lab.pod.tcp(self.service.cluster_ip())
    }

    fn outside(&self) -> Probe {
        self.lab.outside.tcp(self.service.node_port(&self.lab.node_a))
    }

    /// The log's lines about its ejections.
    fn ejections(&self) -> Vec<String> {
        let words = format!("default/{}:tcp-80: ejected ", self.service.name());
        self.lab.proxy.log().lines().filter(|line| line.contains(&words)).map_into().collect()
    }

    /// Runs `traffic` until there have been `count` ejections, which must all be of `pod`.
    fn until_ejected(
        &self,
        pod: &Host,
        count: usize,
        traffic: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let name = self.service.name();
        eventually(|| {
            let outcome = traffic();
            ensure!(outcome.is_err() || self.ejections().len() >= count, "{name} ejects nobody");
            Ok(outcome)
        })??;
        let backend = format!("ejected {} ", self.backend(pod));
        let lines = self.ejections();
        ensure!(lines.iter().all(|line| line.contains(&backend)), "not all {backend}: {lines:?}");
        Ok(())
    }

    /// `check` holds while a refusing backend is out. It is retried, since a pause may end.
    fn while_out(&self, probe: &Probe, check: impl Fn() -> Result<()>) -> Result<()> {
        eventually(|| (0..8).try_for_each(|_| probe.outcome().map(drop)).and_then(|()| check()))
    }

    fn metric(&self, name: &str, more: &str) -> Result<f64> {
        self.lab.proxy.metric(&format!(r#"{name}{{service="{}"{more}}}"#, self.service.name()))
    }
}

/// Has the proxy eject one backend of a new Service.
pub fn eject_one(lab: &Lab) -> Result<()> {
    let mut pool = Pool::new(lab, "ejecting", &[&lab.a1, &lab.a2])?;
    lab.apply(&pool.service)?;
    pool.servers.remove("a2");
    pool.until_ejected(&lab.a2, 1, || pool.inside().outcome().map(drop))
}

fn at_once<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    thread::scope(|scope| {
        let threads = items.into_iter().map(|item| scope.spawn(|| work(item))).collect_vec();
        threads.into_iter().map(|thread| thread.join().expect("a client panicked")).collect()
    })
}

/// The name of the server that answers, however many SYNs that takes.
fn server_of(probe: &Probe) -> Result<String> {
    Ok(probe.open()?.ask()?.server)
}

fn is_answered(probe: &Probe) -> Result<()> {
    server_of(probe).map(drop)
}

fn a_client_of_a_silent_backend_reaches_another(lab: &Lab) -> Result<()> {
    let pools = ["pod", "node", "outside", "balanced"];
    let pools = pools.map(|name| Pool::new(lab, name, &[&lab.a1, &lab.b1]));
    let pools: Vec<_> = pools.into_iter().try_collect()?;
    let balanced = pools[3].service.type_load_balancer();
    lab.apply(&[&pools[0].service, &pools[1].service, &pools[2].service, &balanced])?;
    let cases = [
        (pools[0].inside(), &lab.b1, &lab.a1),
        (lab.node_a.tcp(pools[1].service.cluster_ip()), &lab.b1, &lab.a1),
        (pools[2].outside(), &lab.b1, &lab.a1),
        (lab.outside.tcp(balanced.load_balancer()), &lab.a1, &lab.b1),
    ];
    at_once(pools.iter().zip(cases), |(pool, (probe, silent, sibling))| {
        probe.reaches(&pool.pods)?;
        let mut held = eventually(|| {
            let mut flow = probe.open()?;
            ensure!(flow.ask()?.is_from(silent), "no connection reaches {}", silent.name());
            Ok(flow)
        })?;
        pool.server(silent).silence()?;
        pool.until_ejected(silent, 1, || is_answered(&probe))?;
        ensure!(server_of(&probe)? == sibling.name() && held.ask()?.is_from(silent));
        Ok(())
    })?;
    // IPVS may move a second SYN by itself, once the backend has weight 0.
    let redirected = lab.proxy.metric("shunt_redirected_connections_total")?;
    ensure!(redirected >= 4.0 || lab.mode() == Mode::Ipvs, "only {redirected} were redirected");
    Ok(())
}

fn only_its_clients_move_under_pins_schedulers_splits_and_local_policies(lab: &Lab) -> Result<()> {
    let pool = |name| Pool::new(lab, name, &[&lab.a1, &lab.a2, &lab.b1]);
    let pinned = pool("pinned")?.with(|it| it.affinity(600));
    let scheduled =
        |name| anyhow::Ok(pool(name)?.with(|it| it.annotation("shunt/scheduler", name)));
    let scheduled: Vec<_> = served(lab).iter().copied().map(scheduled).try_collect()?;
    let local = pool("local")?.with(Service::external_local);
    let split = pool("split")?;
    let part = |name, pods: &[&Host]| {
        lab.service(name).ports(&[(Tcp, 80, split.port)]).endpoints(pods.iter().copied())
    };
    let parts = [part("stable", &[&lab.a1, &lab.a2]), part("canary", &[&lab.b1])];
    let split = split.with(|it| it.no_endpoints().annotation("shunt/split", "stable=2,canary=1"));
    let pools = [&pinned, &local, &split].into_iter().chain(&scheduled);
    let services = pools.clone().map(|pool| &pool.service);
    lab.apply(&parts.iter().chain(services).collect_vec())?;

    at_once(pools, |pool| {
        let sources = lab.outside_sources(lab.family).into_iter().take(8);
        let probes = sources.map(|source| pool.outside().from(source)).collect_vec();
        let before: Vec<_> = probes.iter().map(server_of).try_collect().context("at first")?;
        let silent = pool.pods.iter().find(|pod| pod.name() == before[0]).context("no such pod")?;
        pool.server(silent).silence()?;
        // No client waits for another: it may take two that fail to eject the backend.
        at_once(&probes, |probe| pool.until_ejected(silent, 1, || is_answered(probe)))?;

        let after = at_once(&probes, server_of)?;
        let moved = before.iter().zip(&after).filter(|(old, new)| **old != before[0] && old != new);
        let name = pool.service.name();
        let is_sticky = matches!(name, "pinned" | "source-hash");
        ensure!(!is_sticky || moved.count() <= 1, "{name}: {before:?} became {after:?}");
        ensure!(name != "local" || !after.contains(&"b1".into()), "{name}: {after:?}");
        Ok(())
    })
    .map(drop)
}

/// A queue holds the SYNs for up to 1.5 s, so some answers come just after the time to redirect.
fn a_late_answer_resets_no_client(lab: &Lab) -> Result<()> {
    let pool = Pool::new(lab, "web", &[&lab.a1, &lab.b1, &lab.b2])?;
    lab.apply(&pool.service)?;
    let probes = [pool.inside(), pool.outside()];
    probes.iter().try_for_each(|probe| probe.reaches(&pool.pods).map(drop))?;
    let queue = |rate| format!("tc qdisc replace dev eth0 root tbf rate {rate} burst 200 limit 1m");
    lab.node_a.run(&queue("16kbit"))?;
    let (start, outage) = (Instant::now(), Duration::from_millis(1800));
    let time = |probe| is_answered(probe).map(|()| start.elapsed());
    thread::scope(|scope| {
        let clients = scope.spawn(|| at_once(probes.iter().cycle().take(60), time));
        thread::sleep(outage);
        lab.node_a.run(&queue("1mbit"))?;
        let times = clients.join().expect("a client panicked")?;
        ensure!(times.iter().any(|time| *time > outage), "the queue held nobody back");
        Ok(())
    })
}

fn a_refusing_backend_is_ejected_and_reported(lab: &Lab) -> Result<()> {
    let since = jiff::Timestamp::now();
    let pool = Pool::new(lab, "web", &[&lab.a1, &lab.a2, &lab.b1])?;
    let mut pool = pool.with(|it| it.type_load_balancer().external_local());
    lab.apply(&pool.service)?;
    pool.servers.remove("a2");
    let (probe, backend) = (pool.inside(), pool.backend(&lab.a2));
    pool.while_out(&probe, || {
        probe.reaches(&[&lab.a1, &lab.b1])?;
        pool.outside().reaches(&[&lab.a1])?;
        let check = lab.outside.http_get(pool.service.health_check(&lab.node_a), "/")?;
        ensure!(check.json()?["localEndpoints"] == 2, "{check:?}");
        ensure!(pool.metric("shunt_ejected_backends", "")? == 1.0);
        Ok(())
    })?;
    let why = "ejected, since it refuses connections";
    let in_explain = format!("{backend} (pod a2 on node-a): {why}");
    let in_top = format!("default/web:tcp-80: {backend} (pod a2 on node-a) is {why}");
    let in_json = format!(r#""ejected": [ {{ "address": "{backend}", "pod": "a2""#);
    for (command, words) in [
        ("explain web", &[in_explain.as_str()][..]),
        ("top", &[&in_top]),
        ("top web", &[&in_top]),
        ("top -o json", &[&in_json, r#""reason": "refused""#]),
    ] {
        pool.while_out(&probe, || shunt(lab, command)?.says(words).map(drop))?;
    }
    pool.while_out(&probe, || {
        let table = shunt(lab, "top web")?.out;
        let mut marked = table.lines().filter(|row| row.trim_end().ends_with(" ejected"));
        let is_marked = marked.next().is_some_and(|row| row.starts_with(&backend.to_string()));
        ensure!(is_marked && marked.next().is_none(), "{table}");
        Ok(())
    })?;
    ensure!(pool.metric("shunt_ejections_total", r#",reason="refused""#)? >= 1.0);
    let words = format!("ejected {backend} (pod a2 on node-a)");
    lab.proxy.logged(&[&words, "for 3s, since it refuses connections"])?;
    let event = event(lab, "BackendEjected", since)?;
    ensure!(event["message"].as_str().is_some_and(|it| it.contains(&words)), "{event:#}");
    ensure!(event["involvedObject"]["name"] == "web", "{event:#}");
    Ok(())
}

fn it_is_tried_again_after_a_growing_pause(lab: &Lab) -> Result<()> {
    // With two backends, a new pick that could be the same one would often be.
    let dead = Pool::new(lab, "dead", &[&lab.a1, &lab.b1])?;
    let mended = Pool::new(lab, "mended", &[&lab.a1, &lab.b1])?;
    lab.apply(&[&dead.service, &mended.service])?;
    at_once([(&dead, false), (&mended, true)], |(pool, recovers)| {
        let probe = pool.inside();
        probe.reaches(&pool.pods)?;
        pool.server(&lab.b1).silence()?;
        pool.until_ejected(&lab.b1, 1, || is_answered(&probe))?;
        if recovers {
            pool.server(&lab.b1).resume()?;
            return eventually(|| probe.sample(8)?.by(&lab.b1).source_kept().map(drop));
        }
        pool.until_ejected(&lab.b1, 2, || (0..8).try_for_each(|_| is_answered(&probe)))?;
        let lines = pool.ejections();
        ensure!(lines[0].contains("for 3s") && lines[1].contains("for 6s"), "{lines:?}");
        Ok(())
    })
    .map(drop)
}

fn at_most_half_are_out_and_never_the_last(lab: &Lab) -> Result<()> {
    let mut pool = Pool::new(lab, "web", &[&lab.a1, &lab.a2, &lab.b1, &lab.b2])?;
    pool.servers.retain(|pod, _| *pod == "a1");
    let probe = pool.inside();
    for (pods, most) in [(&pool.pods[..], 2.0), (&pool.pods[..3], 1.0)] {
        lab.apply(&pool.service.endpoints(pods.iter().copied()))?;
        pool.while_out(&probe, || {
            ensure!(pool.metric("shunt_ejected_backends", "")? == most);
            Ok(())
        })?;
        let outcomes: Vec<_> = (0..60).map(|_| probe.outcome()).try_collect()?;
        ensure!(outcomes.contains(&Outcome::Refused), "every refusing backend is out");
        ensure!(pool.metric("shunt_ejected_backends", "")? <= most);
    }
    let _mended = [lab.a2.listen(Tcp, pool.port)?, lab.b1.listen(Tcp, pool.port)?];
    // Each is the last of a pool, and one of them was out a moment ago.
    lab.apply(&pool.service.endpoints([&lab.a2, &lab.b1]).external_local())?;
    pool.outside().reaches(&[&lab.a2])?;
    lab.apply(&pool.service.endpoints([&lab.b1]))?;
    probe.reaches(&[&lab.b1]).map(drop)
}

/// Has `b1` ejected for refusing, and then lets it serve until the result is dropped.
fn eject_and_mend(pool: &Pool<'_>) -> Result<Server> {
    let (probe, earlier) = (pool.inside(), pool.ejections().len());
    pool.until_ejected(&pool.lab.b1, earlier + 1, || probe.outcome().map(drop))?;
    pool.lab.b1.listen(Tcp, pool.port)
}

fn it_ends_with_the_annotation_or_the_backend(lab: &Lab) -> Result<()> {
    let mut pool = Pool::new(lab, "web", &[&lab.a1, &lab.b1])?;
    pool.servers.remove("b1");
    let web = &pool.service;
    lab.apply(web)?;
    for interlude in [web.endpoints([&lab.a1]), web.annotation("shunt/eject", "false")] {
        let _server = eject_and_mend(&pool)?;
        lab.apply(&interlude)?;
        lab.apply(web)?;
        pool.inside().reaches(&pool.pods)?;
    }

    let earlier = pool.ejections().len();
    lab.apply(&web.annotation("shunt/eject", "perhaps"))?;
    lab.proxy.logged(&["shunt/eject", "neither true nor false"])?;
    (0..40).try_for_each(|_| pool.inside().outcome().map(drop))?;
    await_judgement(lab, "control")?;
    ensure!(pool.ejections().len() == earlier, "{:?}", pool.ejections());
    Ok(())
}

fn the_flag_needs_no_sync_or_tracking_and_a_restart_ends_it(lab: &Lab) -> Result<()> {
    let pool = Pool::new(lab, "web", &[&lab.a1, &lab.b1])?;
    let mut pool = pool.with(|it| it.with(json!({ "metadata": { "annotations": null } })));
    pool.servers.remove("b1");
    lab.put(&pool.service)?;
    let kind = if lab.mode() == Mode::Ipvs { "ipvs" } else { "iptables" };
    let periods = ["sync", "min-sync"].map(|period| format!("--{kind}-{period}-period=1h"));
    let flags = ["--eject", "--track-traffic=false", &periods[0], &periods[1]];
    lab.proxy.start(&lab.launch().flags(flags))?;
    lab.proxy.logged(&["synced all rules"])?;
    pool.while_out(&pool.inside(), || pool.inside().sample(30).map(drop))?;

    lab.proxy.kill()?;
    let _mended = lab.b1.listen(Tcp, pool.port)?;
    lab.restart(&lab.launch().flags(["--eject"]))?;
    pool.inside().reaches(&pool.pods).map(drop)
}

/// Returns once the proxy has judged the connections made so far: it has then ejected a silent
/// backend of another Service, whose connections came later.
fn await_judgement(lab: &Lab, name: &str) -> Result<()> {
    let control = Pool::new(lab, name, &[&lab.a1, &lab.b1])?;
    lab.apply(&control.service)?;
    let probe = control.inside();
    control.server(&lab.b1).silence()?;
    control.until_ejected(&lab.b1, 1, || probe.outcome().map(drop))
}

/// `nuisance` comes right after a client that every backend has served.
fn ejects_nobody(pool: &Pool<'_>, nuisance: impl FnOnce() -> Result<()>) -> Result<()> {
    let probe = pool.inside();
    await_judgement(pool.lab, "before")?;
    probe.reaches(&pool.pods)?;
    nuisance()?;
    await_judgement(pool.lab, "after")?;
    probe.reaches(&pool.pods)?;
    ensure!(pool.ejections().is_empty(), "{:?}", pool.ejections());
    Ok(())
}

/// Sends `count` SYNs from `client`, by turns in the names of `sources` pods that node-b lacks.
fn forge(lab: &Lab, client: &Host, target: SocketAddr, sources: u8, count: usize) -> Result<()> {
    let sources = (200..200 + sources).map(|last| Addresses::twins([10, 244, 2, last]));
    let sources = sources.map(|addresses| addresses.of(lab.family)).collect_vec();
    let routes = |form: fn(&IpAddr) -> String| sources.iter().map(form).join("\n");
    client.configure(&routes(|ip| format!("route replace local {ip} dev lo")))?;
    client.set_sysctl("net/ipv6/ip_nonlocal_bind", "1")?;
    lab.node_b.configure(&routes(|ip| format!("route replace blackhole {ip}")))?;
    sources.iter().cycle().take(count).try_for_each(|source| syn(client, *source, target))
}

/// The socket is closed before it could send a second one.
fn syn(client: &Host, source: IpAddr, target: SocketAddr) -> Result<()> {
    let socket = client.socket(Family::of(source), Tcp)?;
    socket.bind(&SocketAddr::new(source, 0).into())?;
    socket.set_nonblocking(true)?;
    match socket.connect(&target.into()) {
        Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => Ok(()),
        other => Ok(other?),
    }
}

/// Conntrack holds at least `count` connections to `target` in `state`, or they were redirected.
fn left_in(lab: &Lab, state: &str, target: SocketAddr, count: usize) -> Result<()> {
    eventually(|| {
        let table = lab.node_a.tracked(lab.family, Tcp)?;
        let found = table.iter().filter(|it| it.target == target && it.state == state).count();
        let redirected = lab.proxy.metric("shunt_redirected_connections_total")? as usize;
        ensure!(found + redirected >= count, "{found} connections are in {state}");
        Ok(())
    })
}

/// Through a node port the source is masqueraded, so this node sees the backend's answer. From a
/// pod it is not, and the answer of a backend on node-b never comes here.
fn forgeries_eject_nobody(lab: &Lab, sources: u8, count: usize) -> Result<()> {
    let pool = Pool::new(lab, "web", &[&lab.a1, &lab.b1, &lab.b2])?;
    lab.apply(&pool.service)?;
    let (node_port, cluster_ip) = (pool.service.node_port(&lab.node_a), pool.service.cluster_ip());
    ejects_nobody(&pool, || {
        forge(lab, &lab.outside, node_port, sources, count)?;
        left_in(lab, "SYN_RECV", node_port, count / 2)?;
        forge(lab, &lab.a2, cluster_ip, sources, count)?;
        left_in(lab, "SYN_SENT", cluster_ip, count / 6)
    })
}

fn a_forged_source_ejects_nobody(lab: &Lab) -> Result<()> {
    forgeries_eject_nobody(lab, 1, 60)
}

fn a_syn_flood_ejects_nobody(lab: &Lab) -> Result<()> {
    forgeries_eject_nobody(lab, 50, if guest::running_inside() { 100 } else { 1500 })
}

fn a_policy_against_one_client_ejects_nobody(lab: &Lab) -> Result<()> {
    let pool = Pool::new(lab, "web", &[&lab.a1, &lab.b1, &lab.b2])?;
    lab.apply(&pool.service)?;
    let (client, target) = (lab.a2.ip(lab.family), pool.service.cluster_ip());
    let blocked = lab.a2.tcp(target);
    blocked.reaches(&pool.pods)?;
    let from = format!("{} saddr {client} tcp dport {}", lab.family.pick("ip", "ip6"), pool.port);
    lab.b1.filter("input", &format!("{from} drop"))?;
    lab.b2.filter("input", &format!("{from} reject with tcp reset"))?;
    ejects_nobody(&pool, || {
        (0..100).try_for_each(|_| syn(&lab.a2, client, target))?;
        left_in(lab, "SYN_SENT", target, 5)
    })
}
