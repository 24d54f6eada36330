//! What one client gets from one frontend: under shunt, and where kube-proxy departs from that.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde::Serialize;

use crate::config::Mode;
use crate::net::{Family, Protocol};
use crate::plan::{
    Action, Backend, Client, Frontend, FrontendKind, Masquerade, NodeNetwork, Plan, PodMatch,
    Route, ServicePortName,
};

/// Who really sends. The plan takes a pod for an outside client unless its pod match holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Sender {
    Pod,
    Node,
    Outside,
    /// Outside, and in none of the load balancer's source ranges.
    BlockedSource,
}

impl Sender {
    pub(super) const ALL: [Sender; 4] =
        [Sender::Pod, Sender::Node, Sender::Outside, Sender::BlockedSource];
}

impl fmt::Display for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(tag = "verdict", rename_all = "kebab-case")]
pub(crate) enum Verdict {
    Forward {
        backends: Vec<SocketAddr>,
        masquerade: bool,
    },
    Reject,
    Drop,
    NotProxied,
    /// Several Services claim the frontend, and kube-proxy has no rule for which one gets it.
    Unknown,
}

impl Verdict {
    fn of(action: &Action, masquerade: bool) -> Verdict {
        match action {
            Action::Forward(_) => {
                let backends = action.sorted_backends().iter().map(Backend::address).collect();
                Verdict::Forward { backends, masquerade }
            }
            Action::Reject => Verdict::Reject,
            Action::Drop => Verdict::Drop,
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Verdict::Forward { backends, masquerade } => {
                match backends.as_slice() {
                    [only] => write!(f, "forwarded to {only}")?,
                    all => write!(f, "forwarded to {} backends", all.len())?,
                }
                f.write_str(if *masquerade { ", masqueraded" } else { "" })
            }
            Verdict::Reject => f.write_str("rejected"),
            Verdict::Drop => f.write_str("dropped"),
            Verdict::NotProxied => f.write_str("not proxied"),
            Verdict::Unknown => f.write_str("unknown"),
        }
    }
}

/// A new connection.
#[derive(Clone, Copy)]
pub(super) struct Connection {
    pub sender: Sender,
    /// A typical address of the sender, where one is known.
    pub source: Option<IpAddr>,
    /// As the plan has it, so without an address for a NodePort.
    pub planned: Frontend,
    pub destination: IpAddr,
}

impl Connection {
    /// The kind of client that `plan` takes the sender for.
    pub(super) fn client(&self, plan: &Plan) -> Client {
        let pods = plan.families.get(&self.planned.family()).and_then(|it| it.pods.as_ref());
        let is_matched = |pods: &PodMatch| match (pods, self.source) {
            (PodMatch::Source(range), Some(source)) => range.contains(&source),
            _ => true,
        };
        match self.sender {
            Sender::Pod if pods.is_some_and(is_matched) => Client::Pod,
            Sender::Node => Client::Node,
            Sender::Pod | Sender::Outside | Sender::BlockedSource => Client::Outside,
        }
    }

    pub(super) fn verdict(&self, plan: &Plan) -> Verdict {
        match self.route(plan) {
            None => Verdict::NotProxied,
            Some(route) if self.is_blocked(route) => Verdict::Drop,
            Some(route) => self.through(route, route.action_for(self.client(plan)), plan),
        }
    }

    pub(super) fn is_direct(&self, plan: &Plan) -> bool {
        self.route(plan).is_some_and(|route| route.is_direct_for(self.client(plan)))
    }

    fn route<'a>(&self, plan: &'a Plan) -> Option<&'a Route> {
        let family = plan.families.get(&self.planned.family())?;
        let is_served = !self.planned.is_node_port() || family.has_node_ports_at(self.destination);
        plan.routes.get(&self.planned).filter(|_| is_served)
    }

    fn is_blocked(&self, route: &Route) -> bool {
        match self.sender {
            Sender::BlockedSource => route.allowed_sources.is_some(),
            _ => self.source.is_some_and(|source| !route.admits(source)),
        }
    }

    fn through(&self, route: &Route, action: &Action, plan: &Plan) -> Verdict {
        // A backend sees an address of the node either way, so that is no difference.
        let is_hidden = self.sender != Sender::Node && !self.is_direct(plan);
        Verdict::of(action, is_hidden && route.masquerade.applies_to(self.client(plan)))
    }
}

/// The cases in which kube-proxy gives another verdict than shunt, for the same settings.
pub(super) struct KubeProxy<'a> {
    mode: Mode,
    plan: &'a Plan,
    host: &'a NodeNetwork,
    /// The action of policy Cluster, for each Service port that has an outer frontend.
    cluster_wide: BTreeMap<(&'a ServicePortName, Protocol, Family), &'a Action>,
}

impl<'a> KubeProxy<'a> {
    pub(super) fn new(mode: Mode, plan: &'a Plan, host: &'a NodeNetwork) -> KubeProxy<'a> {
        let outer = plan.routes.iter().filter(|(_, route)| route.kind != FrontendKind::ClusterIp);
        let keyed = outer.map(|(at, route)| ((&*route.service, at.protocol, at.family()), route));
        let cluster_wide = keyed.map(|(port, route)| (port, &route.action)).collect();
        KubeProxy { mode, plan, host, cluster_wide }
    }

    /// `None` where it does what shunt would.
    pub(super) fn departure(&self, connection: &Connection) -> Option<Verdict> {
        match (self.mode, connection.route(self.plan)) {
            (Mode::Iptables, Some(route)) => self.in_iptables_mode(connection, route),
            (Mode::Iptables, None) => self.at_an_excluded_address(connection),
            (Mode::Ipvs, Some(route)) => self.in_ipvs_mode(connection, route),
            _ => None,
        }
    }

    /// Its reject for an outer address stands in INPUT and FORWARD only, before the source ranges.
    fn in_iptables_mode(&self, connection: &Connection, route: &Route) -> Option<Verdict> {
        if route.action != Action::Reject {
            return None;
        }
        let leaves_the_node = self.is_from_node_to_outer_address(connection, route);
        Some(if leaves_the_node { Verdict::NotProxied } else { Verdict::Reject })
    }

    /// iptables mode refuses a NodePort on every local address, whatever `nodePortAddresses` says.
    fn at_an_excluded_address(&self, connection: &Connection) -> Option<Verdict> {
        let action = self.plan.routes.get(&connection.planned)?.action_for(Client::Outside);
        action.pool().is_none().then(|| Verdict::of(action, false))
    }

    /// A virtual server has one list of backends for all clients: the local ones under a Local
    /// policy, or all of them while none is local.
    fn in_ipvs_mode(&self, connection: &Connection, route: &Route) -> Option<Verdict> {
        let is_from_node = self.is_from_node_to_outer_address(connection, route);
        let action = match (&route.action, &route.outside) {
            // It checks the node against the source ranges only after IPVS has picked a backend.
            (Action::Reject, _) if is_from_node => &Action::Reject,
            _ if connection.is_blocked(route) => return None,
            // The node sends from the Service's own address, which no other node can answer.
            (_, Some(Action::Drop)) if is_from_node => &Action::Drop,
            (Action::Drop, _) => {
                let Frontend { protocol, .. } = connection.planned;
                let port = (&*route.service, protocol, connection.planned.family());
                self.cluster_wide.get(&port).copied().unwrap_or(&Action::Reject)
            }
            (_, Some(local @ Action::Forward(_))) => local,
            (all, _) if route.masquerade == Masquerade::NodeOnly => all,
            _ => return None,
        };
        Some(connection.through(route, action, self.plan))
    }

    fn is_from_node_to_outer_address(&self, connection: &Connection, route: &Route) -> bool {
        connection.sender == Sender::Node
            && [FrontendKind::ExternalIp, FrontendKind::LoadBalancer].contains(&route.kind)
            && !self.host.addresses.contains(&connection.destination)
    }
}
