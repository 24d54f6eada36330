//! Entering and leaving ipvs mode under traffic.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::{Itertools, iproduct};
use shunt_lab::Mode::{Ebpf, Iptables, Ipvs, Nftables};
use shunt_lab::{
    Answer, Family, Flow, Lab, Launch, Mode, Network, Probe, Program, Protocol, Scenario, Service,
    Source, eventually, scenario,
};

use crate::ipvs::{clean_up, node_state, saved};

/// Each check removes what has drained.
const QUICK_CHECKS: &str = "--iptables-sync-period=4s";
const DRAINING: &str = "shunt_ipvs_draining_servers";

pub fn all() -> Vec<Scenario> {
    // Each sends traffic in both families at once. Its own family picks the guest.
    let once = |scenario: Scenario, modes: &[Mode], family| {
        scenario.modes(modes).family(family).in_guest().unstarted().costly().shunt_only()
    };
    let with_peer = |scenario, modes, family| once(scenario, modes, family).source(Source::Mock);
    vec![
        once(scenario!(into_ipvs_mode_and_out_again), &Mode::WITHOUT_IPVS, Family::V6),
        with_peer(scenario!(from_kube_proxys_ipvs_mode_and_back), &[Ipvs], Family::V4),
        with_peer(scenario!(out_of_kube_proxys_ipvs_mode), &[Iptables, Nftables, Ebpf], Family::V6),
        with_peer(scenario!(into_ipvs_mode_from_kube_proxy), &[Iptables, Nftables], Family::V4),
    ]
}

fn kube_proxy(mode: Mode) -> Launch {
    Launch::new(Program::KubeProxy, mode).flags(["--kube-api-content-type=application/json"])
}

/// Its target port is its own: IPVS confuses connections that share one and a source port.
fn published(lab: &Lab) -> Result<Service> {
    let web = lab.service("web").dual_stack().type_load_balancer();
    let web = web.ports(&[(Protocol::Tcp, 80, Network::SERVER_PORT + 1)]);
    let web = web.endpoints([&lab.a1, &lab.b1]);
    lab.put(&web)?;
    Ok(web)
}

/// kube-proxy writes its sets and its servers at different times, so a stop between the two
/// leaves a server that no set lists. Returns that server.
fn stop_in_mid_sync(lab: &Lab, web: &Service) -> Result<SocketAddr> {
    lab.proxy.stop()?;
    let server = SocketAddr::new(web.cluster_ip().ip(), 81);
    lab.node_a.run(&format!("ipvsadm -A -t {server} -s rr"))?;
    Ok(server)
}

/// Restarts the proxy as `next`. No new connection may fail, and no established one break.
fn switch(lab: &Lab, web: &Service, next: &Launch) -> Result<()> {
    let [one, other] = [lab.family, lab.family.other()].map(|family| web.families(&[family]));
    let probes = [lab.pod.tcp(one.cluster_ip()), lab.outside.tcp(other.load_balancer())];
    let traffic = probes.map(|probe| probe.keep_reaching(&[&lab.a1, &lab.b1]));
    let traffic: Vec<_> = traffic.into_iter().try_collect()?;
    lab.restart(next)?;
    let flawless = traffic.into_iter().try_for_each(|it| it.finish()?.flawless().map(drop));
    flawless.with_context(|| format!("on the way to {} mode", next.mode))
}

/// Waits until `is_left` accepts no part of the node's state.
fn is_rid_of(lab: &Lab, is_left: impl Fn(&str) -> bool) -> Result<()> {
    eventually(|| {
        let left = node_state(lab)?.into_iter().find(|line| is_left(line));
        ensure!(left.is_none(), "left behind: {left:?}");
        Ok(())
    })
}

/// No old rule or server outranks the running proxy's.
fn follows_a_change(lab: &Lab, web: &Service) -> Result<()> {
    lab.apply(&web.endpoints([&lab.a2]))?;
    for (family, client) in iproduct!(Family::BOTH, lab.clients()) {
        let answer = client.tcp(web.families(&[family]).cluster_ip()).answer()?;
        ensure!(answer.is_from(&lab.a2), "{} reached {}", client.name(), answer.server);
    }
    lab.apply(web)
}

/// Connections, each with its first answer.
struct Held(Vec<(Flow, Answer)>);

impl Held {
    fn open(probes: impl IntoIterator<Item = Probe>) -> Result<Held> {
        let open = |probe: Probe| {
            let mut flow = probe.open()?;
            flow.ask().map(|answer| (flow, answer))
        };
        Ok(Held(probes.into_iter().map(open).try_collect()?))
    }

    /// Each backend must still see the same client.
    fn go_on(&mut self) -> Result<()> {
        for (flow, first) in &mut self.0 {
            let answer = flow.ask()?;
            ensure!(answer == *first, "{flow}: {first:?} became {answer:?}");
        }
        // Enough packets for ebpf mode's shortcut.
        self.0[0].0.warm_up().map(drop)
    }
}

/// The Services whose connections are to drain.
struct Draining {
    shop: Service,
    /// Its backend is the node itself, as the API server's is on a control plane node.
    on_node: Service,
}

impl Draining {
    fn publish(lab: &Lab) -> Result<Draining> {
        // The guest may take longer between two uses of a flow than conntrack waits.
        for timeout in ["udp_timeout", "udp_timeout_stream"] {
            lab.node_a.set_sysctl(&format!("net/netfilter/nf_conntrack_{timeout}"), "600")?;
        }
        let shop = lab.service("shop").dual_stack().type_load_balancer();
        let shop = shop.endpoints([&lab.a1, &lab.b1]);
        let on_node = lab.service("on-node").dual_stack().endpoints([&lab.node_a]);
        lab.put(&[&shop, &on_node])?;
        Ok(Draining { shop, on_node })
    }

    /// From every kind of client to every kind of frontend.
    fn hold(&self, lab: &Lab) -> Result<Held> {
        Held::open(Family::BOTH.into_iter().flat_map(|family| {
            let [shop, on_node] = [&self.shop, &self.on_node].map(|it| it.families(&[family]));
            let clients = iproduct!(lab.clients(), shop.frontends(&lab.node_a));
            clients.map(|(client, target)| client.tcp(target)).chain([
                lab.node_a.tcp(on_node.cluster_ip()),
                lab.pod.udp(shop.cluster_ip()),
                lab.outside.udp(shop.load_balancer()),
            ])
        }))
    }

    /// Gives `shop` another backend, which new connections and old UDP flows must then reach.
    /// Returns such connections.
    fn new_ones_take_the_new_mode(&self, lab: &Lab, old: &mut Held) -> Result<Held> {
        lab.apply(&self.shop.endpoints([&lab.b2]))?;
        let is_udp = |(flow, _): &mut (Flow, Answer)| {
            flow.socket().r#type().is_ok_and(|it| it == socket2::Type::DGRAM)
        };
        for (mut flow, _) in old.0.extract_if(.., is_udp) {
            flow.moves_to(&lab.b2)?;
        }
        let shops = Family::BOTH.map(|family| self.shop.families(&[family]));
        let targets = shops.iter().flat_map(|shop| [shop.cluster_ip(), shop.load_balancer()]);
        let targets = targets.collect_vec();
        let new = Held::open(iproduct!(lab.clients(), &targets).map(|(it, to)| it.tcp(*to)))?;
        for (flow, answer) in &new.0 {
            ensure!(answer.is_from(&lab.b2), "{flow} reached {}", answer.server);
        }
        for target in targets {
            lab.pod.tcp((target.ip(), Network::SERVER_PORT).into()).misses(&lab.node_a)?;
        }
        Ok(new)
    }

    /// Ends the `old` connections. Nothing of IPVS may stay, and `new` must not have needed it.
    fn ends(lab: &Lab, mut old: Held, mut new: Held, is_left: impl Fn(&str) -> bool) -> Result<()> {
        ensure!(lab.proxy.metric(DRAINING)? > 0.0, "no server drains");
        old.go_on()?;
        drop(old);
        eventually(|| {
            sleep(Duration::from_millis(500));
            ensure!(lab.proxy.metric(DRAINING)? == 0.0, "servers still drain: {:#?}", saved(lab)?);
            Ok(())
        })?;
        is_rid_of(lab, is_left)?;
        for family in Family::BOTH {
            let rules = lab.node_a.inspect(&format!("{}-save", lab.mode().iptables(family)))?;
            ensure!(!rules.contains("DRAIN") && !rules.contains("IPVS"), "left behind: {rules}");
        }
        new.go_on()
    }
}

fn into_ipvs_mode_and_out_again(lab: &Lab) -> Result<()> {
    let bare = node_state(lab)?;
    let (web, draining) = (published(lab)?, Draining::publish(lab)?);
    let other_mode = lab.launch().flags([QUICK_CHECKS]);
    lab.restart(&other_mode)?;
    switch(lab, &web, &lab.launch().mode(Ipvs))?;

    let mut old = draining.hold(lab)?;
    switch(lab, &web, &other_mode)?;
    old.go_on()?;
    lab.restart(&other_mode)?;
    old.go_on().context("after a restart")?;
    let new = draining.new_ones_take_the_new_mode(lab, &mut old)?;
    Draining::ends(lab, old, new, |line| !bare.iter().any(|it| it == line))
}

/// With a way back in the middle of the drain, and a server that is not kube-proxy's to remove.
fn out_of_kube_proxys_ipvs_mode(lab: &Lab) -> Result<()> {
    let bare = node_state(lab)?;
    let (web, draining) = (published(lab)?, Draining::publish(lab)?);
    let spared = lab.service("spared").endpoints([&lab.a1]);
    lab.put(&spared)?;
    lab.restart(&kube_proxy(Ipvs))?;
    let mut old = draining.hold(lab)?;
    stop_in_mid_sync(lab, &web)?;

    let exclusion =
        format!("--ipvs-exclude-cidrs={}", ipnet::IpNet::from(spared.cluster_ip().ip()));
    let shunt = lab.launch().flags([QUICK_CHECKS, &exclusion]);
    switch(lab, &web, &shunt)?;
    old.go_on()?;

    lab.restart(&kube_proxy(Ipvs))?;
    old.go_on().context("back under kube-proxy")?;
    let ports = [80, 81].map(|port| (Protocol::Tcp, port, Network::SERVER_PORT));
    lab.apply(&draining.on_node.ports(&ports))?;
    let added = SocketAddr::new(draining.on_node.cluster_ip().ip(), 81);
    lab.pod.tcp(added).answer().context("a port that kube-proxy added")?;

    lab.restart(&shunt)?;
    let new = draining.new_ones_take_the_new_mode(lab, &mut old)?;
    let server = format!(" {} ", spared.cluster_ip());
    let is_left = |line: &str| !bare.iter().any(|it| it == line) && !line.contains(&server);
    Draining::ends(lab, old, new, is_left)?;

    lab.proxy.stop()?;
    clean_up(lab, &[&exclusion])?;
    ensure!(saved(lab)?.iter().any(|line| line.contains(&server)), "an excluded server has gone");
    Ok(())
}

fn from_kube_proxys_ipvs_mode_and_back(lab: &Lab) -> Result<()> {
    let web = published(lab)?;
    let gone = lab.service("gone").dual_stack().type_node_port().endpoints([&lab.a1]);
    lab.put(&gone)?;
    lab.restart(&kube_proxy(Ipvs))?;
    let unlisted = stop_in_mid_sync(lab, &web)?;
    lab.remove(&gone)?;

    let mut stale =
        Family::BOTH.map(|family| gone.families(&[family]).frontends(&lab.node_a)).concat();
    stale.push(unlisted);
    switch(lab, &web, lab.launch())?;
    is_rid_of(lab, |line| {
        line.starts_with("KUBE-")
            || stale.iter().any(|server| line.contains(&format!(" {server} ")))
    })?;
    follows_a_change(lab, &web)?;

    // What shunt refused must not stay refused.
    let local = lab.service("local").type_load_balancer().external_local();
    lab.apply(&local.endpoints([&lab.b1]))?;
    switch(lab, &web, &kube_proxy(Ipvs))?;
    let ports = [80, 81].map(|port| (Protocol::Tcp, port, Network::SERVER_PORT));
    lab.apply(&local.ports(&ports).endpoints([&lab.a1]))?;
    lab.outside.tcp(local.load_balancer()).answer()?;
    lab.pod.tcp((local.cluster_ip().ip(), 81).into()).answer()?;
    follows_a_change(lab, &web)
}

fn into_ipvs_mode_from_kube_proxy(lab: &Lab) -> Result<()> {
    let web = published(lab)?;
    lab.restart(&kube_proxy(lab.mode()))?;
    switch(lab, &web, &lab.launch().mode(Ipvs))?;
    follows_a_change(lab, &web)
}
