//! What becomes of one client's connection to one frontend.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::num::NonZeroU32;

use ipnet::IpNet;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::shares::SplitShare;
use super::{Explainer, Origin};
use crate::net::{Family, Protocol};
use crate::plan::select::Exclusion;
use crate::plan::service::ServiceView;
use crate::plan::split::PortEndpoints;
use crate::plan::{Action, Backend, Client, Frontend, FrontendKind, PodMatch, Route, Scheduler};
use crate::state::{BackendName, ServicePort, backend_names};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Verdict {
    Forward,
    Reject,
    Drop,
    /// No Service has the address, so the packet is left alone.
    Untouched,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Answer {
    #[serde(rename = "frontend")]
    pub planned: Frontend,
    /// For a NodePort, one of the addresses at which it answers, if there is any.
    pub reachable_at: Option<SocketAddr>,
    pub kind: FrontendKind,
    pub service: String,
    /// The Service that was asked about lost this frontend to `service`, which is older.
    pub is_taken: bool,
    pub client: Client,
    pub verdict: Verdict,
    /// Why, unless the verdict is to forward.
    pub reason: Option<String>,
    pub backends: Vec<SocketAddr>,
    pub excluded: Vec<Excluded>,
    /// The pod and node of each endpoint that offers the port, chosen or not.
    pub names: BTreeMap<SocketAddr, BackendName>,
    /// `None` for the mode's own.
    #[serde(default)]
    pub scheduler: Option<Scheduler>,
    /// Empty without a split.
    #[serde(default)]
    pub split: Vec<SplitShare>,
    /// The connection is forwarded directly, where its backend is ready for that.
    #[serde(default)]
    pub direct: bool,
    pub masquerade: bool,
    /// The client is one of the backends, and is masqueraded whenever it reaches itself.
    pub hairpin: bool,
    pub affinity_seconds: Option<NonZeroU32>,
    pub allowed_sources: Option<Vec<IpNet>>,
    /// The younger Services that asked for the frontend too.
    pub also_claimed_by: Vec<String>,
}

impl Answer {
    /// A backend's address, with its pod and node.
    pub(crate) fn named(&self, backend: SocketAddr) -> String {
        self.names
            .get(&backend)
            .unwrap_or(&BackendName::default())
            .with_address(backend)
            .to_string()
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Excluded {
    pub endpoint: String,
    pub reason: Exclusion,
}

impl Explainer<'_> {
    pub(super) fn answer(&self, frontend: Frontend, from: Option<Origin>) -> Option<Answer> {
        let route = self.planner.plan().routes.get(&frontend)?;
        let mut claimants = self.planner.frontend_claims.claimants(&frontend);
        let view = self.planner.view(self.cluster, claimants.next()?)?;
        let port = view.port_at(frontend)?;
        let client = self.client(from, frontend.family(), route.kind);
        let source = from.and_then(|from| from.address(frontend.family()));

        let endpoints = view.endpoints(frontend.family(), port);
        let is_local = view.is_local(route, client);
        let direct = route.direct.as_ref().filter(|_| route.is_direct_for(client));
        let mut excluded = view.excluded(frontend, &endpoints, is_local);
        let blocked = source.filter(|ip| !route.admits(*ip));
        let (verdict, reason) = match (blocked, route.action_for(client)) {
            (Some(ip), _) => {
                (Verdict::Drop, Some(format!("{ip} is outside loadBalancerSourceRanges")))
            }
            _ if route.allowed_sources.as_ref().is_some_and(|ranges| ranges.is_empty()) => {
                (Verdict::Drop, Some("no entry of loadBalancerSourceRanges can be read".into()))
            }
            (None, Action::Forward(_)) => (Verdict::Forward, None),
            (None, Action::Reject) => {
                (Verdict::Reject, Some(view.why_none(frontend, port, &excluded)))
            }
            (None, Action::Drop) => {
                let policy =
                    if route.kind == FrontendKind::ClusterIp { "internal" } else { "external" };
                let why = format!(
                    "{policy}TrafficPolicy is Local, and no usable endpoint is on this node"
                );
                (Verdict::Drop, Some(why))
            }
        };
        let forwards = verdict == Verdict::Forward;
        let backends = match direct {
            _ if !forwards => [].into(),
            None => route.action_for(client).sorted_backends(),
            Some(direct) => direct.serving().map(|it| it.backend).collect(),
        };
        if direct.is_some() {
            // It picks ejected backends too.
            let chosen = BTreeSet::from_iter(backends.iter().map(Backend::to_string));
            excluded.retain(|it| !chosen.contains(&it.endpoint));
        }
        let is_served = |it: &Scheduler| direct.is_none() || *it == Scheduler::SourceHash;
        Some(Answer {
            planned: frontend,
            reachable_at: self.reachable_at(frontend),
            kind: route.kind,
            service: route.service.to_string(),
            is_taken: false,
            client,
            verdict,
            reason,
            backends: backends.iter().map(Backend::address).collect(),
            excluded,
            names: view.names(frontend, &endpoints),
            scheduler: (route.action_for(client).pool())
                .map(|pool| pool.balancing.scheduler)
                .filter(|scheduler| *scheduler != Scheduler::Default && is_served(scheduler)),
            split: view.shares(&endpoints, is_local),
            direct: forwards && direct.is_some(),
            masquerade: forwards && route.masquerade.applies_to(client) && direct.is_none(),
            hairpin: backends.iter().any(|backend| Some(backend.ip) == source),
            affinity_seconds: route.affinity,
            allowed_sources: route.allowed_sources.as_deref().map(Vec::from),
            also_claimed_by: claimants.map(ToString::to_string).collect(),
        })
    }

    fn reachable_at(&self, frontend: Frontend) -> Option<SocketAddr> {
        if !frontend.is_node_port() {
            return Some(frontend.address());
        }
        let addresses = &self.planner.plan().families.get(&frontend.family())?.node_port_addresses;
        let primary = self.cluster.node().primary_ips.iter().find(|ip| addresses.contains(ip));
        Some(SocketAddr::new(*primary.or(addresses.first())?, frontend.port))
    }

    /// Why a client that is a pod, or may be one, counts as an outside client.
    pub(super) fn why_not_a_pod(&self, from: Origin, family: Family) -> Option<String> {
        let is_in_pod_cidr = |ip| self.cluster.node().pod_cidrs.iter().any(|it| it.contains(&ip));
        let is_pod = |ip: &_| matches!(from, Origin::Pod(_)) || is_in_pod_cidr(*ip);
        match (from, &self.planner.plan().families.get(&family)?.pods) {
            (Origin::Kind(Client::Node | Client::Outside), _) => None,
            (_, None) => Some(format!(
                "a pod counts as an outside client, because the proxy's config has no {family} range of pods; see --cluster-cidr and --detect-local-mode"
            )),
            (_, Some(PodMatch::Source(range))) => from.address(family).filter(is_pod).map(|ip| {
                format!(
                    "the pod {ip} counts as an outside client, because the proxy's range of pods is {range}"
                )
            }),
            _ => None,
        }
    }

    /// The kind of client that the rules see in `from`.
    fn client(&self, from: Option<Origin>, family: Family, kind: FrontendKind) -> Client {
        let plan = self.planner.plan();
        let pods = plan.families.get(&family).and_then(|node| node.pods.as_ref());
        let usual = if kind == FrontendKind::ClusterIp { Client::Pod } else { Client::Outside };
        let ip = match from.unwrap_or(Origin::Kind(usual)) {
            Origin::Kind(Client::Pod) if pods.is_none() && from.is_some() => {
                return Client::Outside;
            }
            Origin::Kind(client) => return client,
            Origin::Pod(_) if matches!(pods, Some(PodMatch::Link(_) | PodMatch::LinkPrefix(_))) => {
                return Client::Pod;
            }
            from => from.address(family).unwrap_or(family.unspecified()),
        };
        let is_node = ip.is_loopback() || self.host.addresses.contains(&ip);
        let is_pod = pods.is_some_and(|pods| match pods {
            PodMatch::Source(range) => range.contains(&ip),
            // We know only an address, not its link, so use the node's pod ranges instead.
            PodMatch::Link(_) | PodMatch::LinkPrefix(_) => {
                !is_node && self.cluster.node().pod_cidrs.iter().any(|range| range.contains(&ip))
            }
        });
        match (is_pod, is_node) {
            (true, _) => Client::Pod,
            (false, true) => Client::Node,
            (false, false) => Client::Outside,
        }
    }
}

impl ServiceView<'_> {
    pub(super) fn port_at(&self, frontend: Frontend) -> Option<&ServicePort> {
        self.service.ports.iter().find(|port| {
            let number = if frontend.is_node_port() {
                port.node_port.map(u16::from)
            } else {
                Some(port.port)
            };
            port.protocol == frontend.protocol && number == Some(frontend.port)
        })
    }

    fn names(
        &self,
        frontend: Frontend,
        endpoints: &PortEndpoints<'_>,
    ) -> BTreeMap<SocketAddr, BackendName> {
        let mut names = backend_names(&self.slices(frontend.family()).cloned().collect_vec());
        endpoints
            .candidates()
            .filter_map(|it| names.remove_entry(&it.backend().address()))
            .collect()
    }

    fn is_local(&self, route: &Route, client: Client) -> bool {
        match route.kind {
            FrontendKind::ClusterIp => self.service.internal_local,
            _ => self.external_access().external_local && client == Client::Outside,
        }
    }

    fn excluded(
        &self,
        frontend: Frontend,
        endpoints: &PortEndpoints<'_>,
        is_local: bool,
    ) -> Vec<Excluded> {
        let filtered = endpoints.filters(is_local).into_iter().flat_map(|(part, filter)| {
            part.candidates.iter().filter_map(move |it| {
                Some(Excluded {
                    endpoint: it.backend().to_string(),
                    reason: filter.excludes(it.endpoint)?,
                })
            })
        });
        let offering: BTreeSet<_> = endpoints.candidates().map(|it| it.endpoint.ip).collect();
        let slices = self.slices(frontend.family());
        let all: BTreeSet<_> = slices.flat_map(|slice| &slice.endpoints).map(|it| it.ip).collect();
        let portless = all.difference(&offering);
        let portless = portless
            .map(|ip| Excluded { endpoint: ip.to_string(), reason: Exclusion::NoSuchPortName });
        let ejected = endpoints.ejected(is_local).into_iter();
        let ejected = ejected
            .map(|it| Excluded { endpoint: it.backend.to_string(), reason: it.failure.into() });
        ejected.chain(filtered).chain(portless).collect()
    }

    fn why_none(&self, frontend: Frontend, port: &ServicePort, excluded: &[Excluded]) -> String {
        let family = frontend.family();
        let slices = || self.slices(family);
        let named = |name: &str, protocol: Protocol| format!("{name:?} ({protocol})");
        if slices().next().is_none() && !self.service.split().is_empty() {
            format!("no Service with a share of the split has an {family} EndpointSlice")
        } else if slices().next().is_none() {
            format!("the Service has no {family} EndpointSlice")
        } else if excluded.is_empty() {
            "its EndpointSlices hold no endpoint; does the selector match any pod?".into()
        } else if excluded.iter().all(|it| it.reason == Exclusion::NoSuchPortName) {
            let offered =
                slices().flat_map(|slice| &slice.ports).map(|it| named(&it.name, it.protocol));
            let offered = match offered.sorted().dedup().join(", ") {
                none if none.is_empty() => "none: does targetPort name a port of the pods?".into(),
                some => some,
            };
            format!(
                "no endpoint has a port named {}; they have {offered}",
                named(&port.name, port.protocol)
            )
        } else {
            "no endpoint is ready".into()
        }
    }
}
