//! From one Service and its slices to the routes that it asks for. `docs/behaviour.md` has the
//! table of verdicts that this implements.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use itertools::Itertools;

use super::capabilities::Fallback;
use super::node::NodeContext;
use super::select::{self, Candidate};
use super::split::{self, PortEndpoints};
use super::{
    Action, Backends, Balancing, Capabilities, Delivery, Direct, Ejections, Frontend, FrontendKind,
    Masquerade, PoolId, Route, Scheduler, ServicePortName,
};
use crate::input::limits;
use crate::net::{Family, Protocol};
use crate::state::{Backing, ExternalAccess, Locality, ObjectKey, Service, ServicePort, Slice};

/// The most that a dataplane writes for a slot of a pool whose scheduler hashes.
const HASH_ENTRIES_PER_SLOT: usize = 13;

/// What one Service asks for, before conflicts with other Services are resolved.
#[derive(Debug, Default, PartialEq)]
pub(super) struct ServicePlan {
    /// Sorted by frontend, each once.
    pub requests: Box<[RouteRequest]>,
    /// Sorted, each once.
    pub local_backends: Box<[IpAddr]>,
    pub health: Box<[HealthCheckRequest]>,
    /// Set if the Service is over a limit, and says which. It then asks for nothing.
    pub refusal: Option<Box<str>>,
    /// How its pools differ from what it asked for.
    pub fallbacks: Box<[Fallback]>,
}

#[derive(Debug, PartialEq)]
pub(super) struct RouteRequest {
    pub frontend: Frontend,
    pub route: Route,
    /// For UDP, the endpoints that may keep the flows they have. It may be empty.
    pub serving: Option<Backends>,
}

#[derive(Debug, PartialEq)]
pub(super) struct HealthCheckRequest {
    pub family: Family,
    pub port: u16,
    pub local_endpoints: usize,
}

impl ServicePlan {
    pub(super) fn request(&self, frontend: &Frontend) -> Option<&RouteRequest> {
        let index =
            self.requests.binary_search_by_key(frontend, |request| request.frontend).ok()?;
        self.requests.get(index)
    }
}

pub(super) struct ServiceView<'a> {
    pub key: &'a ObjectKey,
    pub service: &'a Service,
    pub backings: Vec<Backing<'a>>,
    /// Their endpoints get no new connections, but may still have some.
    pub without_share: Vec<&'a [Arc<Slice>]>,
    pub node_context: &'a NodeContext,
    /// What the node gives a Service that asks for nothing.
    pub default_balancing: Balancing,
    pub ejections: &'a Ejections,
    pub capabilities: &'a Capabilities,
}

/// What the ports of a Service have added up to so far.
#[derive(Default)]
struct PlannedPorts {
    balancing: Balancing,
    requests: Vec<RouteRequest>,
    local_backends: Vec<IpAddr>,
    fallbacks: BTreeSet<Fallback>,
}

static NO_EXPOSURE: ExternalAccess = ExternalAccess {
    external_local: false,
    external_ips: Vec::new(),
    load_balancer_ips: Vec::new(),
    proxy_mode_ips: Vec::new(),
    source_ranges: Vec::new(),
    unreadable_ranges: Vec::new(),
    health_port: None,
    uid: smol_str::SmolStr::new_static(""),
};

impl ServiceView<'_> {
    pub(super) fn plan(&self) -> ServicePlan {
        if self.service.unproxied.is_some() {
            return ServicePlan::default();
        }
        if let Some(refusal) = self.exceeded_limit(false) {
            return ServicePlan { refusal: Some(refusal.into()), ..ServicePlan::default() };
        }
        let (mut ports, mut health) = (PlannedPorts::default(), Vec::new());
        ports.balancing = self.balancing();
        let scheduler = ports.balancing.scheduler;
        let hashes = scheduler.hashes() && self.capabilities.serves(scheduler);
        if hashes && self.exceeded_limit(true).is_some() {
            ports.balancing.scheduler = Scheduler::Default;
            ports.fallbacks.insert(Fallback::TooLargeToHash);
        }
        let named = self.service.split().iter().filter(|it| it.share > 0).map(|it| &it.service);
        let missing = named.filter(|name| self.backings.iter().all(|it| it.service != *name));
        ports.fallbacks.extend(missing.cloned().map(Fallback::NoSuchService));
        for &cluster_ip in &self.service.cluster_ips {
            let family = Family::of(cluster_ip);
            if !self.node_context.has_pod_match.contains_key(&family) {
                continue;
            }
            let allowed_sources = self.allowed_sources(family);
            for port in &self.service.ports {
                self.plan_port(cluster_ip, port, &allowed_sources, &mut ports);
            }
            health.extend(self.health(family));
        }
        let PlannedPorts { mut requests, local_backends, fallbacks, .. } = ports;
        // The sort is stable, so an address that is both a load balancer's and an externalIP
        // keeps its source ranges.
        requests.sort_by_key(|request| request.frontend);
        requests.dedup_by_key(|request| request.frontend);
        ServicePlan {
            requests: requests.into(),
            local_backends: local_backends.into_iter().sorted().dedup().collect(),
            health: health.into(),
            refusal: None,
            fallbacks: fallbacks.into_iter().collect(),
        }
    }

    pub(super) fn external_access(&self) -> &ExternalAccess {
        self.service.external_access.as_deref().unwrap_or(&NO_EXPOSURE)
    }

    /// What the Service asks for, with the node's defaults for the rest.
    fn balancing(&self) -> Balancing {
        let mut balancing = self.default_balancing;
        if let Some(asked) = &self.service.annotations {
            balancing.scheduler = asked.scheduler.unwrap_or(balancing.scheduler);
            balancing.ejects = asked.eject.unwrap_or(balancing.ejects);
            balancing.delivery = asked.forwarding.unwrap_or(balancing.delivery);
        }
        // Under policy Local an outside client's packets never leave their node.
        let external_access = self.external_access();
        if external_access.external_local || !external_access.has_addresses() {
            balancing.delivery = Delivery::Nat;
        }
        balancing
    }

    /// The slices whose endpoints serve it: under a split, those of other Services.
    pub(super) fn slices(&self, family: Family) -> impl Iterator<Item = &Arc<Slice>> {
        self.backings.iter().flat_map(|it| it.slices).filter(move |it| it.family == family)
    }

    pub(super) fn endpoints(&self, family: Family, port: &ServicePort) -> PortEndpoints<'_> {
        let ejections = match self.ejects(port) {
            true => self.ejections.of(&self.name_of(port), family),
            false => &[],
        };
        let zone = self.node_context.zone.as_deref();
        PortEndpoints::new(&self.backings, family, port, zone, ejections)
    }

    fn ejects(&self, port: &ServicePort) -> bool {
        port.protocol == Protocol::Tcp && self.balancing().ejects
    }

    fn name_of(&self, port: &ServicePort) -> ServicePortName {
        ServicePortName::new(&self.key.namespace, &self.key.name, &port.name)
    }

    fn plan_port(
        &self,
        cluster_ip: IpAddr,
        port: &ServicePort,
        allowed_sources: &Option<Arc<[IpNet]>>,
        PlannedPorts { balancing, requests, local_backends, fallbacks }: &mut PlannedPorts,
    ) {
        let (family, external_access) = (Family::of(cluster_ip), self.external_access());
        let endpoints = self.endpoints(family, port);
        let service = Arc::new(self.name_of(port));
        let balancing = Balancing { ejects: self.ejects(port), ..*balancing };
        let mut forward = |is_local| {
            let id =
                PoolId { service: Arc::clone(&service), protocol: port.protocol, family, is_local };
            let members = endpoints.members(is_local, fallbacks);
            let pool = self.capabilities.nearest_pool(id, balancing, members, fallbacks)?;
            Some(Action::Forward(Arc::new(pool)))
        };
        let cluster = forward(false).unwrap_or(Action::Reject);
        // Drop if only other nodes have backends, so that the client retries. Reject if none has.
        let local = match cluster {
            Action::Forward(_) if self.service.internal_local || external_access.external_local => {
                forward(true).unwrap_or(Action::Drop)
            }
            _ => Action::Reject,
        };
        endpoints.nearby().for_each(|ip| local_backends.push(ip));
        let serving: Option<Backends> = (port.protocol == Protocol::Udp).then(|| {
            let usable = endpoints.candidates().filter(|it| it.endpoint.is_usable());
            usable.map(Candidate::backend).dedup().collect()
        });

        let inner = Route {
            service,
            kind: FrontendKind::ClusterIp,
            allowed_sources: None,
            action: if self.service.internal_local { local.clone() } else { cluster.clone() },
            outside: None,
            masquerade: self.cluster_ip_masquerade(family),
            affinity: self.service.affinity,
            direct: None,
        };
        let outer = |kind| Route {
            kind,
            outside: (external_access.external_local && local.backends() != cluster.backends())
                .then(|| local.clone()),
            action: cluster.clone(),
            masquerade: if external_access.external_local {
                Masquerade::NodeOnly
            } else {
                Masquerade::Always
            },
            ..inner.clone()
        };
        let is_direct = balancing.delivery == Delivery::Direct && self.capabilities.direct_delivery;
        let direct = is_direct.then(|| self.direct(family, port, &endpoints));
        let direct = direct.and_then(|it| it.map_err(|why| fallbacks.insert(why)).ok());
        let at_address = |kind| Route { direct: direct.clone(), ..outer(kind) };
        let mut request = |ip, number, route| {
            let frontend = Frontend { ip, port: number, protocol: port.protocol };
            requests.push(RouteRequest { frontend, route, serving: serving.clone() });
        };

        request(cluster_ip, port.port, inner.clone());
        if let Some(node_port) = port.node_port {
            request(family.unspecified(), node_port.get(), outer(FrontendKind::NodePort));
        }
        for &ip in external_access.load_balancer_ips.iter().filter(|ip| family.holds(**ip)) {
            let allowed_sources = allowed_sources.clone();
            request(
                ip,
                port.port,
                Route { allowed_sources, ..at_address(FrontendKind::LoadBalancer) },
            );
        }
        if !self.node_context.ignore_external_ips {
            for &ip in external_access.external_ips.iter().filter(|ip| family.holds(**ip)) {
                request(ip, port.port, at_address(FrontendKind::ExternalIp));
            }
        }
    }

    fn direct(
        &self,
        family: Family,
        port @ &ServicePort { protocol, .. }: &ServicePort,
        endpoints: &PortEndpoints<'_>,
    ) -> Result<Arc<Direct>, Fallback> {
        let NodeContext { primary_ips, pod_ranges, .. } = self.node_context;
        let uid = &self.external_access().uid;
        let node = primary_ips.iter().find(|ip| family.holds(**ip));
        let pods = pod_ranges.iter().find(|range| family.holds(range.addr()));
        let missing = match (node, pods) {
            _ if protocol == Protocol::Sctp => "TCP or UDP",
            _ if uid.is_empty() => "the Service's metadata.uid",
            (None, _) => "an address of the Node in each family",
            (_, None) => "a range of pods in each family (--cluster-cidr, or NodeCIDR)",
            (Some(node), Some(pods)) => {
                // A UDP flow leaves an endpoint that has no share, as on the NAT path.
                let resting = self.without_share.iter().filter(|_| protocol == Protocol::Tcp);
                let resting = resting.flat_map(|slices| select::candidates(slices, family, port));
                let candidates = endpoints.candidates().copied().chain(resting);
                let weighted = endpoints.members_before_ejection();
                let direct = Direct::new((*node, *pods), uid, protocol, candidates, &weighted);
                return Ok(Arc::new(direct));
            }
        };
        Err(Fallback::NatWithout(missing))
    }

    fn cluster_ip_masquerade(&self, family: Family) -> Masquerade {
        if self.node_context.masquerade_all {
            Masquerade::Always
        } else if self.node_context.has_pod_match.get(&family) == Some(&true) {
            Masquerade::UnlessPod
        } else {
            Masquerade::Never
        }
    }

    fn allowed_sources(&self, family: Family) -> Option<Arc<[IpNet]>> {
        let external_access = self.external_access();
        let of_family =
            external_access.source_ranges.iter().filter(|range| family.holds(range.addr()));
        let mut ranges: Vec<IpNet> = of_family.copied().collect();
        if ranges.is_empty() && !external_access.unreadable_ranges.contains(&family) {
            return None;
        }
        // If the node is allowed, allow the load balancer's address too: a node that holds that
        // address uses it as the source of its own connections.
        let primary_ips = &self.node_context.primary_ips;
        if ranges.iter().any(|range| primary_ips.iter().any(|ip| range.contains(ip))) {
            let own = external_access.load_balancer_ips.iter().filter(|ip| family.holds(**ip));
            ranges.extend(own.copied().map(IpNet::from));
        }
        let ranges = IpNet::aggregate(&ranges);
        ranges.iter().all(|range| range.prefix_len() > 0).then(|| ranges.into())
    }

    /// Terminating endpoints do not count, so that the load balancer stops using this node while
    /// they still serve.
    fn health(&self, family: Family) -> Option<HealthCheckRequest> {
        let port = self.external_access().health_port?.get();
        let slices = self.slices(family).filter(|it| !it.ports.is_empty());
        let ready_here: BTreeSet<IpAddr> = slices
            .flat_map(|slice| &slice.endpoints)
            .filter(|endpoint| endpoint.ready && endpoint.locality == Locality::ThisNode)
            .map(|endpoint| endpoint.ip)
            .collect();
        Some(HealthCheckRequest { family, port, local_endpoints: ready_here.len() })
    }

    /// With `hashes`, each frontend counts with its hash tables.
    fn exceeded_limit(&self, hashes: bool) -> Option<String> {
        let external_access = self.external_access();
        let per_family = |family: Family| -> usize {
            self.slices(family).map(|slice| slice.endpoints.len()).sum()
        };
        let endpoints = per_family(Family::V4).max(per_family(Family::V6));
        let slots = if self.backings.len() > 1 { split::slot_budget(endpoints) } else { endpoints };
        let slots = if hashes { slots.saturating_mul(HASH_ENTRIES_PER_SLOT) } else { slots };
        let node_ports = self.service.ports.iter().filter(|port| port.node_port.is_some()).count();
        let families = self.service.cluster_ips.len();
        let addresses =
            families + external_access.external_ips.len() + external_access.load_balancer_ips.len();
        let frontends = addresses.saturating_mul(self.service.ports.len()) + families * node_ports;
        let ranges = external_access.source_ranges.len();
        [
            (endpoints, limits::ENDPOINTS_PER_SERVICE, "endpoints"),
            (ranges, limits::SOURCE_RANGES, "source ranges"),
            (frontends, limits::FRONTENDS_PER_SERVICE, "frontends"),
            (
                frontends.saturating_mul(slots + ranges),
                limits::ENTRIES_PER_SERVICE,
                "pairs of frontend and endpoint or source range",
            ),
        ]
        .into_iter()
        .find(|(count, limit, _)| count > limit)
        .map(|(count, limit, what)| format!("its {count} {what} are over the limit of {limit}"))
    }
}
