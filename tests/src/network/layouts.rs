//! Other ways to wire the lab's hosts, as CNIs and operators do.

use anyhow::{Context, Result};
use itertools::Itertools;

use super::{Host, Network, no_dad, subnet};
use crate::{Addresses, Family};

impl Network {
    /// Moves `node_a`'s three pods to the bridge `cni0`, as the `bridge` plugin lays it out.
    pub fn bridge_pods(&self, family: Family) -> Result<()> {
        let (node, pods) = (&self.node_a, [&self.a1, &self.a2, &self.pod]);
        let router = subnet(Network::router_of(&self.pod).v4.octets(), family);
        let ports = pods.iter().map(|pod| {
            let (link, address) = (format!("pod-{}", pod.name()), pod.ip(family));
            format!(
                "route del {address} dev {link}\n\
                 address flush dev {link} scope global\n\
                 link set {link} master cni0\n\
                 link set {link} type bridge_slave hairpin on\n"
            )
        });
        node.configure(&format!(
            "link add cni0 address 02:00:00:00:01:01 up type bridge mcast_snooping 0\n\
             {}address add {router} dev cni0 {}",
            ports.format(""),
            no_dad(family)
        ))?;
        if crate::guest::running_inside() {
            node.run("modprobe br_netfilter")?;
        }
        let tables = family.pick("iptables", "ip6tables");
        node.set_sysctl(&format!("net/bridge/bridge-nf-call-{tables}"), "1")?;
        let on_link = format!("route add {} dev eth0\nneighbour flush dev eth0", router.trunc());
        pods.iter().try_for_each(|pod| pod.configure(&on_link))
    }

    /// Routes between the nodes' pods through the VXLAN link `vxlan0`. Full-sized packets fit.
    pub fn tunnel_between_nodes(&self, family: Family) -> Result<()> {
        self.gateway.configure("link set to-node-a mtu 1600\nlink set to-node-b mtu 1600")?;
        for (near, far) in [(&self.node_a, &self.node_b), (&self.node_b, &self.node_a)] {
            let [own, other] = [near, far].map(|node| node.addresses().v4.octets()[2]);
            let via = Addresses::twins([172, 16, 0, other]).of(family);
            near.configure(&format!(
                "link set eth0 mtu 1600\n\
                 link add vxlan0 mtu 1500 up type vxlan id 1 dstport 4789 remote {}\n\
                 address add {} dev vxlan0 {}\n\
                 route add {} via {via}",
                far.ip(family),
                subnet([172, 16, 0, own], family),
                no_dad(family),
                Network::pod_cidr(far, family),
            ))?;
        }
        Ok(())
    }

    /// A host beyond `node_a`'s link `mirror0`.
    pub fn add_monitor(&self, family: Family) -> Result<Monitor> {
        let host = self.add_host("monitor", [192, 0, 2, 10], None)?;
        self.attach(&host, &self.node_a, "mirror0")?;
        host.add_rules(
            "table netdev copies { chain in { type filter hook ingress device eth0 priority 0; \
             meta l4proto udp counter; }; }",
        )?;
        // A burst of copies would overflow the queue that waits for the neighbour's address.
        self.node_a.configure(&format!(
            "neighbour replace {} dev mirror0 lladdr 02:00:00:00:02:0a",
            host.ip(family)
        ))?;
        Ok(Monitor { host })
    }
}

/// Where mirror rules send their copies.
pub struct Monitor {
    pub host: Host,
}

impl Monitor {
    /// The UDP packets that have come in, whatever their addresses.
    pub fn datagrams(&self) -> Result<u64> {
        let rules = self.host.inspect("nft list table netdev copies")?;
        let (_, count) = rules.split_once("packets ").context("the monitor has no counter")?;
        Ok(count.split(' ').next().unwrap_or_default().parse()?)
    }
}
