//! A client on the far side of the gateway, for direct forwarding.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::network::{EXTERNAL_IPS, LOAD_BALANCER_IPS, Role, wide_range};
use crate::{Addresses, Host, Lab, Probe, Protocol, Proxy, Service, Source, eventually};

/// The gateway routes load balancer and external addresses to one node, as a BGP router does.
pub struct Edge<'a> {
    lab: &'a Lab,
    /// Beyond the gateway's link `to-client`.
    pub client: Host,
}

/// The proxy of `node-c`, which has no pods. [`Lab::sync`] does not wait for it.
pub struct ThirdNode(pub Proxy);

impl Drop for ThirdNode {
    fn drop(&mut self) {
        self.0.discard();
    }
}

impl Lab {
    pub fn add_third_node(&self) -> Result<ThirdNode> {
        let node = Host::new("node-c", Addresses::twins([192, 168, 3, 10]), Role::Node)?;
        node.set_sysctl("net/ipv4/ip_forward", "1")?;
        node.set_sysctl("net/ipv6/conf/all/forwarding", "1")?;
        self.attach(&node, &self.gateway, "to-node-c")?;
        self.put(&self.node_object(&node))?;
        let third = ThirdNode(self.proxy.for_node(&node)?);
        third.0.start(self.launch())?;
        Ok(third)
    }

    pub fn edge(&self, receiving_node: &Host) -> Result<Edge<'_>> {
        let client = self.add_host("client", [198, 51, 100, 10], None)?;
        self.attach(&client, &self.gateway, "to-client")?;
        let edge = Edge { lab: self, client };
        edge.for_each_range(|range| format!("route del local {range} dev lo\n"))?;
        edge.route_to(receiving_node)?;
        Ok(edge)
    }

    /// A load balancer that asks for direct forwarding.
    pub fn direct_service(&self, name: &str) -> Service {
        let service = self.service(name).type_load_balancer();
        let service = service.annotation("shunt/forwarding", "direct");
        match self.setup().source {
            // A real API server gives it a UID of its own.
            Source::Manifests | Source::Mock => service.with(json!({"metadata": {"uid": name}})),
            _ => service,
        }
    }
}

impl Edge<'_> {
    pub fn route_to(&self, node: &Host) -> Result<()> {
        let via = node.ip(self.lab.family);
        self.for_each_range(|range| format!("route replace {range} via {via}\n"))
    }

    /// TCP, then UDP.
    pub fn probes(&self, target: SocketAddr) -> [Probe; 2] {
        Protocol::TCP_AND_UDP.map(|protocol| self.client.to(protocol, target))
    }

    fn for_each_range(&self, command: impl Fn(ipnet::IpNet) -> String) -> Result<()> {
        let ranges = [LOAD_BALANCER_IPS, EXTERNAL_IPS].map(|it| wide_range(it, self.lab.family));
        self.lab.gateway.configure(&ranges.map(command).concat())
    }
}

impl Proxy {
    /// Waits until it has this many pairs of a direct frontend and a ready backend on another node.
    pub fn await_direct(&self, pairs: usize) -> Result<()> {
        self.await_fast_path()?;
        eventually(|| {
            let ready = self.metric(r#"shunt_direct_backends{state="ready"}"#)? as usize;
            ensure!(ready == pairs, "{} has {ready} ready, not {pairs}", self.node().name());
            Ok(())
        })
    }

    /// The packets for direct frontends that it has counted under `reason`.
    pub fn direct_packets(&self, reason: &str) -> Result<u64> {
        Ok(self.metric(&format!(r#"shunt_direct_packets_total{{reason="{reason}"}}"#))? as u64)
    }
}
