//! What the settings, the Node and the host's addresses mean for all Services at once.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net};
use smol_str::SmolStr;

use super::{FamilyPlan, PodMatch};
use crate::config::{DetectLocal, NodePortAddress, Policy};
use crate::net::Family;
use crate::state::Node;

const LOOPBACK_V4: IpNet = IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8));

/// The node's IP families and addresses, as its kernel reports them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct NodeNetwork {
    pub families: BTreeSet<Family>,
    /// The addresses at which others can reach it: no loopback, link-local IPv6 or Service address.
    pub addresses: BTreeSet<IpAddr>,
}

/// All that a Service's plan depends on besides the Service and its slices. When it changes,
/// every Service is planned again.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct NodeContext {
    /// The proxied families, and whether each can tell pods from other clients.
    pub has_pod_match: BTreeMap<Family, bool>,
    pub zone: Option<SmolStr>,
    pub primary_ips: Vec<IpAddr>,
    /// For the families in which pods are known by their source address.
    pub pod_ranges: Vec<IpNet>,
    pub masquerade_all: bool,
    pub ignore_external_ips: bool,
}

pub(super) struct NodeView<'a> {
    pub policy: &'a Policy,
    pub node: &'a Node,
    pub host: &'a NodeNetwork,
}

impl NodeView<'_> {
    pub(super) fn node_context(&self) -> NodeContext {
        let families = self.host.families.iter().copied();
        NodeContext {
            has_pod_match: families.clone().map(|it| (it, self.pods(it).is_some())).collect(),
            zone: self.node.zone.clone(),
            pod_ranges: Vec::from_iter(families.clone().filter_map(|it| match self.pods(it)? {
                PodMatch::Source(range) => Some(range),
                PodMatch::Link(_) | PodMatch::LinkPrefix(_) => None,
            })),
            primary_ips: families.filter_map(|family| self.primary_ip(family)).collect(),
            masquerade_all: self.policy.masquerade_all,
            ignore_external_ips: self.policy.ignore_external_ips,
        }
    }

    pub(super) fn families(&self) -> BTreeMap<Family, FamilyPlan> {
        self.host.families.iter().map(|&family| (family, self.family_plan(family))).collect()
    }

    /// Where healthCheckNodePorts listen: the wildcard, unless NodePorts are restricted.
    pub(super) fn health_addresses(&self) -> Vec<IpAddr> {
        let of_family = |&family: &Family| {
            let ranges = self.node_port_ranges(family);
            if ranges.iter().any(|range| range.prefix_len() == 0) {
                return vec![family.unspecified()];
            }
            let loopback = Family::ALL.map(Family::loopback);
            let all = self.host.addresses.iter().copied().chain(loopback);
            all.filter(|ip| ranges.iter().any(|range| range.contains(ip))).collect()
        };
        self.host.families.iter().flat_map(of_family).collect()
    }

    fn family_plan(&self, family: Family) -> FamilyPlan {
        let ranges = self.node_port_ranges(family);
        let addresses = self.host.addresses.iter().copied();
        let localhost = IpAddr::from(Ipv4Addr::LOCALHOST);
        let widest_on_loopback = ranges
            .iter()
            .filter(|range| self.policy.localhost_node_ports && range.contains(&localhost))
            .min_by_key(|range| range.prefix_len());
        FamilyPlan {
            pods: self.pods(family),
            node_port_addresses: addresses
                .filter(|ip| ranges.iter().any(|it| it.contains(ip)))
                .collect(),
            localhost_node_ports: widest_on_loopback.map(|range| {
                if range.contains(&LOOPBACK_V4) { LOOPBACK_V4 } else { range.trunc() }
            }),
        }
    }

    /// Never empty: a family that the list does not mention is unrestricted.
    fn node_port_ranges(&self, family: Family) -> Vec<IpNet> {
        let everything = IpNet::new_assert(family.unspecified(), 0);
        let range_of = |entry: &NodePortAddress| match (entry, family) {
            (NodePortAddress::Range(range), _) => family.holds(range.addr()).then_some(*range),
            (NodePortAddress::Primary, _) => self.primary_ip(family).map(IpNet::from),
            (NodePortAddress::Localhost, Family::V4) => Some(LOOPBACK_V4),
            (NodePortAddress::Localhost, Family::V6) => {
                Some(IpAddr::from(Ipv6Addr::LOCALHOST).into())
            }
            (NodePortAddress::All, _) => Some(everything),
        };
        let ranges: Vec<_> = self.policy.node_port_addresses.iter().filter_map(range_of).collect();
        if ranges.is_empty() { vec![everything] } else { ranges }
    }

    fn primary_ip(&self, family: Family) -> Option<IpAddr> {
        self.policy
            .node_ip
            .iter()
            .chain(&self.node.primary_ips)
            .copied()
            .find(|ip| family.holds(*ip))
    }

    fn pods(&self, family: Family) -> Option<PodMatch> {
        let first_of = |ranges: &[IpNet]| {
            let range = ranges.iter().find(|range| family.holds(range.addr()))?;
            Some(PodMatch::Source(range.trunc()))
        };
        match &self.policy.detect_local {
            DetectLocal::ClusterCidr(ranges) => first_of(ranges),
            DetectLocal::NodeCidr => first_of(&self.node.pod_cidrs),
            DetectLocal::BridgeInterface(name) => Some(PodMatch::Link(name.clone())),
            DetectLocal::InterfaceNamePrefix(prefix) => Some(PodMatch::LinkPrefix(prefix.clone())),
        }
    }
}
