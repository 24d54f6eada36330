//! Why a verdict changes, and what the operator can do about it.

use itertools::Itertools;
use serde::Serialize;

use crate::net::Family;
use crate::plan::{NodeNetwork, Plan, PodMatch};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Cause {
    NodePortAddresses,
    LocalhostNodePorts,
    PodDetection,
    MasqueradeAll,
    ExternalIps,
    LocalPolicyInIpvsMode,
    NoEndpoints,
    SharedFrontend,
    Split,
    DirectForwardingBegins,
    DirectForwardingEnds,
}

impl Cause {
    /// `current` is the plan in force.
    pub(super) fn advice(self, current: &Plan, host: &NodeNetwork, family: Family) -> String {
        match self {
            Cause::NodePortAddresses => {
                let served = current.families.get(&family).map(|it| it.node_port_addresses.len());
                let all = host.addresses.iter().filter(|ip| family.holds(**ip)).count();
                let setting = match served == Some(all) {
                    true => "to [all]",
                    false => "as the current proxy has it",
                };
                format!("NodePorts answer on other addresses. Set nodePortAddresses {setting}")
            }
            Cause::LocalhostNodePorts => {
                "NodePorts on 127.0.0.1 depend on the mode, on nodePortAddresses and on \
                 iptables.localhostNodePorts"
                    .into()
            }
            Cause::PodDetection => {
                format!("Pods are told from outside clients differently. {}", pod_settings(current))
            }
            Cause::MasqueradeAll => {
                "masqueradeAll differs. Each mode reads it from its own section of the config file"
                    .into()
            }
            Cause::ExternalIps => "The feature gate AllowServiceExternalIPs differs".into(),
            Cause::LocalPolicyInIpvsMode => {
                "kube-proxy's ipvs mode applies Local traffic policies in its own way. shunt \
                 applies them as kube-proxy's other modes do"
                    .into()
            }
            Cause::NoEndpoints => {
                "Without endpoints to use, shunt refuses what kube-proxy's nftables mode refuses"
                    .into()
            }
            Cause::SharedFrontend => {
                "Several Services claim one address and port. shunt gives it to the oldest".into()
            }
            Cause::Split => {
                "kube-proxy ignores the annotation shunt/split, and shunt follows it".into()
            }
            Cause::DirectForwardingBegins => {
                "Direct forwarding begins, and open connections go on by NAT. The network must \
                 let every node send from these addresses, and pass UDP port 7368 between nodes"
                    .into()
            }
            Cause::DirectForwardingEnds => {
                "Direct forwarding ends. UDP flows may change backend. Direct TCP connections \
                 between this node and another go on for an hour if it stays in ebpf mode, and are \
                 lost at once if it does not"
                    .into()
            }
        }
    }
}

fn pod_settings(current: &Plan) -> String {
    let matches = current.families.values().filter_map(|family| family.pods.as_ref());
    let ranges = matches.clone().filter_map(|pods| match pods {
        PodMatch::Source(range) => Some(range),
        PodMatch::Link(_) | PodMatch::LinkPrefix(_) => None,
    });
    match matches.clone().next() {
        None => "The current proxy has no clusterCIDR, and counts pods as outside".into(),
        Some(PodMatch::Source(_)) => format!(
            "Set clusterCIDR or detectLocalMode as the current proxy has it: it matches {}",
            ranges.format(",")
        ),
        Some(PodMatch::Link(name)) => format!(
            "Set detectLocalMode to BridgeInterface, and detectLocal.bridgeInterface to {name:?}"
        ),
        Some(PodMatch::LinkPrefix(prefix)) => format!(
            "Set detectLocalMode to InterfaceNamePrefix, and detectLocal.interfaceNamePrefix to \
             {prefix:?}"
        ),
    }
}
