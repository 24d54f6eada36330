//! Plans for the dataplanes' tests.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU32;
use std::sync::Arc;

use ipnet::IpNet;
use proptest::prelude::*;

use super::*;
use crate::net::{Family, Protocol};

/// `10.block.x.y` or `fd00:block::host`.
pub(crate) fn address(family: Family, block: u8, host: u16) -> IpAddr {
    let [high, low] = host.to_be_bytes();
    match family {
        Family::V4 => Ipv4Addr::new(10, block, high, low).into(),
        Family::V6 => Ipv6Addr::new(0xfd00, block.into(), 0, 0, 0, 0, 0, host).into(),
    }
}

/// The range of `host_bits` around [`address`].
pub(crate) fn range(family: Family, block: u8, host: u16, host_bits: u8) -> IpNet {
    let host = IpNet::from(address(family, block, host));
    IpNet::new(host.addr(), host.max_prefix_len() - host_bits).unwrap().trunc()
}

const SERVICES: u8 = 96;
const PODS: u8 = 244;
const NODES: u8 = 1;
const EXTERNAL: u8 = 200;
const CLIENTS: u8 = 7;

/// Forwards to these pods. Those with an odd number are on this node.
pub(crate) fn forward(family: Family, pods: impl IntoIterator<Item = u16>) -> Action {
    forward_to(pods.into_iter().map(|pod| backend(family, pod)))
}

/// Forwards evenly to these backends, which are sorted.
pub(crate) fn forward_to(backends: impl IntoIterator<Item = Backend>) -> Action {
    forward_to_members(backends.into_iter().map(Member::serving).collect())
}

/// Forwards to pods 1, 2 and so on, with these weights.
pub(crate) fn forward_weighted(family: Family, weights: impl IntoIterator<Item = u32>) -> Action {
    let member = |(weight, pod)| Member { weight, ..Member::serving(backend(family, pod)) };
    forward_to_members(weights.into_iter().zip(1..).map(member).collect())
}

/// The same backends, under another scheduler.
pub(crate) fn with_scheduler(scheduler: Scheduler, action: &Action) -> Action {
    let pool = action.pool().unwrap();
    let members = pool.weights().into_iter();
    let members = members.map(|(backend, weight)| Member { weight, ..Member::serving(backend) });
    let balancing = Balancing { scheduler, ..pool.balancing };
    Action::Forward(Pool::new(pool.id.clone(), balancing, members.collect()).unwrap().into())
}

fn forward_to_members(members: Vec<Member>) -> Action {
    let id = pool_id(members.first().map_or(Family::V4, |it| Family::of(it.backend.ip)));
    Pool::new(id, Balancing::default(), members)
        .map_or(Action::Reject, |it| Action::Forward(it.into()))
}

pub(crate) fn backend(family: Family, pod: u16) -> Backend {
    Backend { ip: address(family, PODS, pod), port: 8080 }
}

pub(super) fn pool_id(family: Family) -> PoolId {
    PoolId { service: service_port("any"), protocol: Protocol::Tcp, family, is_local: false }
}

fn service_port(name: &str) -> Arc<ServicePortName> {
    Arc::new(ServicePortName {
        namespace: "default".into(),
        name: name.into(),
        port: "http".into(),
    })
}

/// A ClusterIP route with nothing special, to be varied with struct update syntax.
pub(crate) fn route(name: &str, action: Action) -> Route {
    Route {
        service: service_port(name),
        kind: FrontendKind::ClusterIp,
        allowed_sources: None,
        action,
        outside: None,
        masquerade: Masquerade::UnlessPod,
        affinity: None,
        direct: None,
    }
}

/// A dual-stack node with these routes.
pub(crate) fn plan_of(routes: impl IntoIterator<Item = (Frontend, Route)>) -> Plan {
    let routes: BTreeMap<Frontend, Route> = routes.into_iter().collect();
    let is_local = |ip: &IpAddr| match ip {
        IpAddr::V4(ip) => ip.to_bits() % 2 == 1,
        IpAddr::V6(ip) => ip.to_bits() % 2 == 1,
    };
    let backends = routes.values().flat_map(Route::backends).map(|backend| backend.ip);
    let family_plan = |family| FamilyPlan {
        pods: Some(PodMatch::Source(range(family, PODS, 0, 16))),
        node_port_addresses: [address(family, NODES, 1)].into(),
        localhost_node_ports: None,
    };
    Plan {
        families: Family::ALL.map(|family| (family, family_plan(family))).into(),
        local_backends: backends.filter(is_local).collect(),
        health_ports: Default::default(),
        routes,
    }
}

/// One route of each kind, in both families.
pub(crate) fn every_kind() -> Plan {
    use FrontendKind::{ExternalIp, LoadBalancer, NodePort};
    let mut plan = plan_of(Family::ALL.into_iter().flat_map(|family| {
        let at = |block, host, protocol| Frontend {
            ip: address(family, block, host),
            port: 80,
            protocol,
        };
        let cluster_ip = |host| at(SERVICES, host, Protocol::Tcp);
        let node_port = |port| Frontend::node_port(family, port, Protocol::Tcp);
        let all = || forward(family, 1..=3);
        let outer =
            |name, kind| Route { kind, masquerade: Masquerade::Always, ..route(name, all()) };
        let local = |name, kind, outside| Route {
            outside: Some(outside),
            masquerade: Masquerade::NodeOnly,
            ..outer(name, kind)
        };
        let sticky = |route| Route { affinity: NonZeroU32::new(600), ..route };
        let guarded = |route| Route {
            allowed_sources: Some(
                [range(family, CLIENTS, 0, 8), range(family, CLIENTS, 999, 0)].into(),
            ),
            ..route
        };
        [
            (cluster_ip(1), route("web", all())),
            (node_port(30001), outer("web", NodePort)),
            (at(EXTERNAL, 1, Protocol::Tcp), outer("web", ExternalIp)),
            (at(SERVICES, 2, Protocol::Udp), route("dns", forward(family, [4]))),
            (at(SERVICES, 3, Protocol::Sctp), route("signal", forward(family, [4, 5]))),
            (cluster_ip(4), route("empty", Action::Reject)),
            (node_port(30004), Route { action: Action::Reject, ..outer("empty", NodePort) }),
            (cluster_ip(5), route("elsewhere", Action::Drop)),
            (node_port(30005), local("elsewhere", NodePort, Action::Drop)),
            (cluster_ip(6), sticky(route("sticky", all()))),
            (node_port(30006), sticky(local("sticky", NodePort, forward(family, [1, 3])))),
            (
                at(EXTERNAL, 7, Protocol::Tcp),
                guarded(local("guarded", LoadBalancer, forward(family, [1, 3]))),
            ),
        ]
    }));
    plan.health_ports = Family::ALL.map(|family| (family, 32007)).into();
    plan
}

/// Small plans over few addresses, so that two of them overlap and differ in every way.
/// All have the same `families`.
pub(crate) fn any_plan() -> impl Strategy<Value = Plan> {
    let family = || prop::sample::select(Family::ALL.to_vec());
    let services = prop::collection::btree_map((family(), 0..12u16), any_service(), 0..10);
    let health_ports = prop::collection::btree_set((family(), 32000..32003u16), 0..3);
    (services, health_ports).prop_map(|(services, health_ports)| {
        let routes =
            services.into_iter().flat_map(|((family, id), service)| service.routes(family, id));
        Plan { health_ports, ..plan_of(routes) }
    })
}

/// [`any_plan`], with schedulers.
pub(crate) fn any_scheduled_plan() -> impl Strategy<Value = Plan> {
    (any_plan(), any::<usize>()).prop_map(|(plan, first)| scheduled(plan, first))
}

/// Gives the Services of a sample plan the schedulers in turn, from number `first`.
pub(crate) fn scheduled(mut plan: Plan, first: usize) -> Plan {
    use Scheduler::{FlowHash, LeastConnections, Random, RoundRobin, SourceHash};
    let names = BTreeSet::from_iter(plan.routes.values().map(|route| Arc::clone(&route.service)));
    let all = [RoundRobin, SourceHash, LeastConnections, FlowHash, Random];
    let schedulers = BTreeMap::from_iter(names.iter().zip(all.iter().cycle().skip(first % 5)));
    for (frontend, route) in &mut plan.routes {
        for action in [&mut route.action].into_iter().chain(&mut route.outside) {
            let Some(pool) = action.pool() else { continue };
            let id = PoolId {
                service: Arc::clone(&route.service),
                protocol: frontend.protocol,
                family: frontend.family(),
                is_local: pool.slots().iter().all(|it| plan.local_backends.contains(&it.ip)),
            };
            let balancing = Balancing { scheduler: *schedulers[&route.service], ..pool.balancing };
            let members = pool.sorted_backends().iter().copied().map(Member::serving).collect();
            *action = Action::Forward(Pool::new(id, balancing, members).unwrap().into());
        }
    }
    plan
}

#[derive(Clone, Debug)]
struct SampleService {
    pods: Vec<u16>,
    protocol: Protocol,
    affinity: Option<NonZeroU32>,
    masquerade: Masquerade,
    internal_local: bool,
    external_local: bool,
    node_port: bool,
    load_balancer: bool,
    ranges: Option<Vec<u16>>,
}

fn any_service() -> impl Strategy<Value = SampleService> {
    use prop::sample::{select, subsequence};
    (
        subsequence(Vec::from_iter(1..=6u16), 0..=5),
        select(Protocol::ALL.to_vec()),
        select(vec![0, 0, 0, 60, 10_800]).prop_map(NonZeroU32::new),
        select(vec![Masquerade::Never, Masquerade::Always, Masquerade::UnlessPod]),
        any::<[bool; 4]>(),
        prop::option::of(subsequence(vec![0, 512, 1024u16], 0..=3)),
    )
        .prop_map(|(pods, protocol, affinity, masquerade, flags, ranges)| {
            let [internal_local, external_local, node_port, load_balancer] = flags;
            SampleService {
                pods,
                protocol,
                affinity,
                masquerade,
                internal_local,
                external_local,
                node_port,
                load_balancer,
                ranges,
            }
        })
}

impl SampleService {
    fn routes(&self, family: Family, id: u16) -> Vec<(Frontend, Route)> {
        let local: Vec<u16> = self.pods.iter().copied().filter(|pod| pod % 2 == 1).collect();
        let action = |pods: &[u16]| match (self.pods.is_empty(), pods.is_empty()) {
            (true, _) => Action::Reject,
            (false, true) => Action::Drop,
            (false, false) => forward(family, pods.iter().copied()),
        };
        let inner = Route {
            affinity: self.affinity,
            masquerade: self.masquerade,
            ..route(
                &format!("s{id}"),
                action(if self.internal_local { &local } else { &self.pods }),
            )
        };
        let outer = |kind| Route {
            kind,
            action: action(&self.pods),
            outside: (self.external_local && local != self.pods).then(|| action(&local)),
            masquerade: if self.external_local { Masquerade::NodeOnly } else { Masquerade::Always },
            ..inner.clone()
        };
        // Pairs of Services share an address, and the addresses lie both near and far apart.
        let host = (id / 2).pow(5) + 1;
        let at = |block| Frontend {
            ip: address(family, block, host),
            port: 80 + id % 2,
            protocol: self.protocol,
        };
        let mut routes = vec![(at(SERVICES), inner.clone())];
        if self.node_port {
            let frontend = Frontend::node_port(family, 30000 + id, self.protocol);
            routes.push((frontend, outer(FrontendKind::NodePort)));
        }
        if self.load_balancer {
            let ranges = |hosts: &Vec<u16>| {
                hosts.iter().map(|host| range(family, CLIENTS, *host, 8)).collect()
            };
            let allowed_sources = self.ranges.as_ref().map(ranges);
            routes.push((
                at(EXTERNAL),
                Route { allowed_sources, ..outer(FrontendKind::LoadBalancer) },
            ));
        }
        routes
    }
}
