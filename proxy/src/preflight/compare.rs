//! Compares the verdicts of the current proxy with shunt's, for each frontend and sender.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::mem::discriminant;
use std::net::{IpAddr, Ipv4Addr};

use itertools::{Itertools, iproduct};
use serde::Serialize;

use super::cause::Cause;
use super::verdict::{Connection, KubeProxy, Sender, Verdict};
use super::{CurrentProxy, Program};
use crate::config::Mode;
use crate::net::Family;
use crate::plan::explain::{Explainer, Health};
use crate::plan::{Action, Frontend, FrontendKind, Plan, Route, ServicePortName};
use crate::state::Locality;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct VerdictChange {
    pub service: ServicePortName,
    pub kind: FrontendKind,
    /// A NodePort has one of the node's addresses here.
    pub frontend: Frontend,
    pub clients: Vec<Sender>,
    pub before: Verdict,
    pub after: Verdict,
    pub cause: Cause,
    pub advice: String,
}

impl fmt::Display for VerdictChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let VerdictChange { service, frontend, clients, before, after, .. } = self;
        let clients = clients.iter().format(", ");
        write!(f, "{service} at {frontend}, for {clients}: {before} -> {after}")
    }
}

/// `before` is what shunt would plan with the settings of `current`.
pub(super) fn changes(
    current: &CurrentProxy,
    before: &Plan,
    next: &Explainer<'_>,
) -> Vec<VerdictChange> {
    let comparison = Comparison::new(current, before, next);
    let routes: BTreeMap<_, _> = before.routes.iter().chain(&comparison.after.routes).collect();
    let mut changes = Vec::new();
    for (planned, route) in routes {
        for destination in comparison.destinations(planned) {
            let connections = comparison.connections(*planned, route, destination);
            let differences = connections.filter_map(|it| Some((comparison.of(&it)?, it.sender)));
            let grouped = differences.into_group_map().into_iter().sorted_by_key(|it| it.1[0]);
            changes.extend(grouped.map(|((cause, old, new), clients)| VerdictChange {
                service: (*route.service).clone(),
                kind: route.kind,
                frontend: Frontend { ip: destination, ..*planned },
                clients,
                before: old,
                after: new,
                cause,
                advice: cause.advice(before, next.host, planned.family()),
            }));
        }
    }
    changes.sort_by(|one, other| (one.cause, &one.service).cmp(&(other.cause, &other.service)));
    changes
}

struct Comparison<'a> {
    mode: Mode,
    before: &'a Plan,
    after: &'a Plan,
    kube_proxy: Option<KubeProxy<'a>>,
    /// The frontends that several Services claim.
    shared: BTreeSet<Frontend>,
    node_addresses: &'a BTreeSet<IpAddr>,
    sources: BTreeMap<(Sender, Family), IpAddr>,
}

impl<'a> Comparison<'a> {
    fn new(current: &CurrentProxy, before: &'a Plan, next: &Explainer<'a>) -> Comparison<'a> {
        let is_kube_proxy = current.program == Program::KubeProxy;
        let taken = next.overview().into_iter().filter(|row| row.health == Health::Taken);
        let sources = iproduct!(Sender::ALL, Family::ALL).filter_map(|(sender, family)| {
            Some(((sender, family), typical_source(sender, family, next)?))
        });
        Comparison {
            mode: current.mode,
            before,
            after: next.planner.plan(),
            kube_proxy: is_kube_proxy.then(|| KubeProxy::new(current.mode, before, next.host)),
            shared: taken.filter_map(|row| row.frontend.filter(|_| is_kube_proxy)).collect(),
            node_addresses: &next.host.addresses,
            sources: sources.collect(),
        }
    }

    fn destinations(&self, planned: &Frontend) -> Vec<IpAddr> {
        if !planned.is_node_port() {
            return vec![planned.ip];
        }
        let all = self.node_addresses.iter().copied().chain([Ipv4Addr::LOCALHOST.into()]);
        // A frontend with an address of its own comes before a NodePort.
        let is_free = |ip| !self.after.routes.contains_key(&Frontend { ip, ..*planned });
        all.filter(|&ip| planned.family().holds(ip) && is_free(ip)).collect()
    }

    fn connections(
        &self,
        planned: Frontend,
        route: &Route,
        destination: IpAddr,
    ) -> impl Iterator<Item = Connection> {
        let exists = move |sender: &Sender| match sender {
            Sender::Node => true,
            Sender::BlockedSource => route.allowed_sources.is_some(),
            Sender::Pod | Sender::Outside => !destination.is_loopback(),
        };
        Sender::ALL.into_iter().filter(exists).map(move |sender| {
            let source = self.sources.get(&(sender, planned.family())).copied();
            Connection { sender, source, planned, destination }
        })
    }

    /// The cause and the two verdicts, if they differ.
    fn of(&self, connection: &Connection) -> Option<(Cause, Verdict, Verdict)> {
        let (planned, new) = (connection.verdict(self.before), connection.verdict(self.after));
        if self.shared.contains(&connection.planned) && planned != Verdict::NotProxied {
            return Some((Cause::SharedFrontend, Verdict::Unknown, new));
        }
        let cause = self.cause(connection, &planned, &new);
        let departure = self.kube_proxy.as_ref().and_then(|it| it.departure(connection));
        let old = departure.unwrap_or(planned);
        (old != new).then_some((cause, old, new))
    }

    /// `planned` is the verdict that shunt would give with the current settings.
    fn cause(&self, connection: &Connection, planned: &Verdict, new: &Verdict) -> Cause {
        let family = connection.planned.family();
        let has_pod_match =
            |plan: &Plan| plan.families.get(&family).is_some_and(|it| it.pods.is_some());
        let backends = |plan: &Plan| {
            let route = plan.routes.get(&connection.planned)?;
            Some(route.action_for(connection.client(plan)).sorted_backends())
        };
        if planned == new {
            let route = self.before.routes.get(&connection.planned);
            match (self.mode, route.map(|route| &route.action)) {
                (Mode::Ipvs, Some(Action::Forward(_) | Action::Drop)) => {
                    Cause::LocalPolicyInIpvsMode
                }
                _ => Cause::NoEndpoints,
            }
        } else if [planned, new].contains(&&Verdict::NotProxied) {
            match connection.planned.is_node_port() {
                true if connection.destination.is_loopback() => Cause::LocalhostNodePorts,
                true => Cause::NodePortAddresses,
                false => Cause::ExternalIps,
            }
        } else if connection.client(self.before) != connection.client(self.after)
            || has_pod_match(self.before) != has_pod_match(self.after)
        {
            Cause::PodDetection
        } else if backends(self.before) != backends(self.after)
            || discriminant(planned) != discriminant(new)
        {
            Cause::Split
        } else {
            match [self.before, self.after].map(|plan| connection.is_direct(plan)) {
                [false, true] => Cause::DirectForwardingBegins,
                [true, false] => Cause::DirectForwardingEnds,
                _ => Cause::MasqueradeAll,
            }
        }
    }
}

/// For a pod, the address of a real one: many CNIs ignore the Node's `podCIDRs`.
fn typical_source(sender: Sender, family: Family, next: &Explainer<'_>) -> Option<IpAddr> {
    let node = next.cluster.node();
    match sender {
        Sender::Pod => {
            let slices = next.cluster.services().flat_map(|(key, _)| next.cluster.slices_of(key));
            let here = slices
                .flat_map(|slice| &slice.endpoints)
                .filter(|it| it.locality == Locality::ThisNode && family.holds(it.ip))
                .map(|endpoint| endpoint.ip)
                .filter(|ip| !next.host.addresses.contains(ip));
            here.min()
        }
        Sender::Node => node.primary_ips.iter().copied().find(|ip| family.holds(*ip)),
        Sender::Outside | Sender::BlockedSource => None,
    }
}
