//! Builders for Kubernetes objects. Each method returns a changed copy.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use itertools::Itertools;
use serde_json::{Value, json};

use crate::network::{CLUSTER_IPS, EXTERNAL_IPS, LOAD_BALANCER_IPS};
use crate::{Addresses, Family, Host, Network, Protocol};

/// Anything that can be turned into API objects.
pub trait Objects {
    fn objects(&self) -> Vec<Value>;
}

impl Objects for Value {
    fn objects(&self) -> Vec<Value> {
        vec![self.clone()]
    }
}

impl<T: Objects> Objects for &T {
    fn objects(&self) -> Vec<Value> {
        (*self).objects()
    }
}

impl<T: Objects> Objects for Vec<T> {
    fn objects(&self) -> Vec<Value> {
        self.iter().flat_map(T::objects).collect()
    }
}

impl<T: Objects, const N: usize> Objects for [T; N] {
    fn objects(&self) -> Vec<Value> {
        self.iter().flat_map(T::objects).collect()
    }
}

/// One entry of an EndpointSlice.
#[derive(Clone, Debug)]
pub struct Endpoint {
    addresses: Addresses,
    fields: Value,
}

impl Host {
    /// This host as a ready endpoint.
    pub fn endpoint(&self) -> Endpoint {
        let pod = json!({ "kind": "Pod", "name": self.name() });
        Endpoint::at(self.addresses())
            .with(json!({ "nodeName": self.node_name(), "targetRef": pod }))
    }
}

impl From<&Host> for Endpoint {
    fn from(host: &Host) -> Endpoint {
        host.endpoint()
    }
}

impl Endpoint {
    /// A ready endpoint on no node.
    pub fn at(addresses: Addresses) -> Endpoint {
        Endpoint { addresses, fields: json!({}) }.conditions(true, true, false)
    }

    pub fn not_ready(&self) -> Endpoint {
        self.conditions(false, false, false)
    }

    /// Shutting down, and still able to answer.
    pub fn terminating(&self) -> Endpoint {
        self.conditions(false, true, true)
    }

    pub fn conditions(&self, ready: bool, serving: bool, terminating: bool) -> Endpoint {
        self.with(json!({ "conditions": { "ready": ready, "serving": serving, "terminating": terminating } }))
    }

    pub fn for_zone(&self, zone: &str) -> Endpoint {
        self.with(json!({ "hints": { "forZones": [{ "name": zone }] } }))
    }

    pub fn for_node(&self, node: &Host) -> Endpoint {
        self.with(json!({ "hints": { "forNodes": [{ "name": node.name() }] } }))
    }

    /// Merges `fields` in. A null removes a field.
    pub fn with(&self, fields: Value) -> Endpoint {
        Endpoint { addresses: self.addresses, fields: merged(self.fields.clone(), &fields) }
    }

    fn object(&self, family: Family) -> Value {
        merged(json!({ "addresses": [self.addresses.of(family)] }), &self.fields)
    }
}

#[derive(Clone, Debug)]
struct Port {
    name: String,
    protocol: Protocol,
    number: u16,
    target: u16,
}

/// A Service and its EndpointSlices. Its addresses and node ports follow from its number.
#[derive(Clone, Debug)]
pub struct Service {
    name: String,
    number: u16,
    families: Vec<Family>,
    ports: Vec<Port>,
    endpoints: Vec<Endpoint>,
    kind: &'static str,
    has_external_ip: bool,
    overrides: Value,
}

impl Service {
    /// A ClusterIP Service that sends TCP and UDP port 80 to the port on which pods answer.
    pub fn new(name: &str, number: u16, family: Family) -> Service {
        let ports = Protocol::TCP_AND_UDP.map(|protocol| (protocol, 80, Network::SERVER_PORT));
        Service {
            name: name.into(),
            number,
            families: vec![family],
            ports: Vec::new(),
            endpoints: Vec::new(),
            kind: "ClusterIP",
            has_external_ip: false,
            overrides: json!({}),
        }
        .ports(&ports)
    }

    /// Replaces the ports with `(protocol, port, target port)`s, named as in `tcp-80`.
    pub fn ports(&self, ports: &[(Protocol, u16, u16)]) -> Service {
        let ports = ports.iter().map(|&(protocol, number, target)| Port {
            name: format!("{protocol}-{number}").to_lowercase(),
            protocol,
            number,
            target,
        });
        Service { ports: ports.collect(), ..self.clone() }
    }

    /// Replaces the endpoints, with hosts or [`Endpoint`]s.
    pub fn endpoints(&self, endpoints: impl IntoIterator<Item: Into<Endpoint>>) -> Service {
        Service { endpoints: endpoints.into_iter().map_into().collect(), ..self.clone() }
    }

    pub fn no_endpoints(&self) -> Service {
        Service { endpoints: Vec::new(), ..self.clone() }
    }

    /// Methods such as `cluster_ip` return addresses of the first family.
    pub fn families(&self, families: &[Family]) -> Service {
        Service { families: families.to_vec(), ..self.clone() }
    }

    pub fn dual_stack(&self) -> Service {
        self.families(&[self.family(), self.family().other()])
    }

    pub fn type_cluster_ip(&self) -> Service {
        Service { kind: "ClusterIP", ..self.clone() }
    }

    pub fn type_node_port(&self) -> Service {
        Service { kind: "NodePort", ..self.clone() }
    }

    pub fn type_load_balancer(&self) -> Service {
        Service { kind: "LoadBalancer", ..self.clone() }
    }

    pub fn with_external_ip(&self) -> Service {
        Service { has_external_ip: true, ..self.clone() }
    }

    /// A cluster IP, a node port, an external IP and a load balancer.
    pub fn every_frontend(&self) -> Service {
        self.type_load_balancer().with_external_ip()
    }

    pub fn external_local(&self) -> Service {
        self.spec(json!({ "externalTrafficPolicy": "Local" }))
    }

    pub fn internal_local(&self) -> Service {
        self.spec(json!({ "internalTrafficPolicy": "Local" }))
    }

    pub fn affinity(&self, seconds: u32) -> Service {
        let config = json!({ "clientIP": { "timeoutSeconds": seconds } });
        self.spec(json!({ "sessionAffinity": "ClientIP", "sessionAffinityConfig": config }))
    }

    pub fn source_ranges(&self, ranges: impl IntoIterator<Item: ToString>) -> Service {
        let ranges = ranges.into_iter().map(|range| range.to_string()).collect_vec();
        self.spec(json!({ "loadBalancerSourceRanges": ranges }))
    }

    pub fn annotation(&self, key: &str, value: &str) -> Service {
        self.with(json!({ "metadata": { "annotations": { key: value } } }))
    }

    /// Merges `fields` into the Service's `spec`.
    pub fn spec(&self, fields: Value) -> Service {
        self.with(json!({ "spec": fields }))
    }

    /// Merges `fields` into the Service object. An array is replaced whole.
    pub fn with(&self, fields: Value) -> Service {
        Service { overrides: merged(self.overrides.clone(), &fields), ..self.clone() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn family(&self) -> Family {
        self.families[0]
    }

    /// The cluster IP with the first port. The other frontends below have the first port too.
    pub fn cluster_ip(&self) -> SocketAddr {
        self.frontend(CLUSTER_IPS)
    }

    pub fn load_balancer(&self) -> SocketAddr {
        self.frontend(LOAD_BALANCER_IPS)
    }

    pub fn external_ip(&self) -> SocketAddr {
        self.frontend(EXTERNAL_IPS)
    }

    pub fn node_port(&self, node: &Host) -> SocketAddr {
        SocketAddr::new(node.ip(self.family()), self.node_port_of(self.ports[0].number))
    }

    /// TCP and UDP ports of the same number share a node port. At most four numbers a Service.
    pub fn node_port_of(&self, port: u16) -> u16 {
        let position = self.ports.iter().map(|port| port.number).unique().position(|n| n == port);
        30_000 + self.number % 500 * 4 + position.expect("a port of the Service") as u16
    }

    pub fn health_check(&self, node: &Host) -> SocketAddr {
        SocketAddr::new(node.ip(self.family()), self.health_check_port())
    }

    /// The node port, external IP and load balancer, where the Service has them.
    pub fn outer_frontends(&self, node: &Host) -> Vec<SocketAddr> {
        let node_port = (self.kind != "ClusterIP").then(|| self.node_port(node));
        let external_ip = self.has_external_ip.then(|| self.external_ip());
        let load_balancer = (self.kind == "LoadBalancer").then(|| self.load_balancer());
        [node_port, external_ip, load_balancer].into_iter().flatten().collect()
    }

    pub fn frontends(&self, node: &Host) -> Vec<SocketAddr> {
        [vec![self.cluster_ip()], self.outer_frontends(node)].concat()
    }

    /// The Service without its slices.
    pub fn object(&self) -> Value {
        let addresses =
            |range| self.families.iter().map(move |&family| self.address(range, family));
        let ports = self.ports.iter().map(|port| {
            json!({
                "name": port.name,
                "protocol": port.protocol.to_string(),
                "port": port.number,
                "targetPort": port.target,
                "nodePort": (self.kind != "ClusterIP").then(|| self.node_port_of(port.number)),
            })
        });
        let is_balanced = self.kind == "LoadBalancer";
        let is_local = self.overrides["spec"]["externalTrafficPolicy"] == "Local";
        let ingress = addresses(LOAD_BALANCER_IPS).map(|ip| json!({ "ip": ip, "ipMode": "VIP" }));
        let object = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": { "namespace": "default", "name": self.name },
            "spec": {
                "type": self.kind,
                "clusterIP": self.cluster_ip().ip(),
                "clusterIPs": addresses(CLUSTER_IPS).collect_vec(),
                "ipFamilies": self.families.iter().map(|family| family.api_name()).collect_vec(),
                "ipFamilyPolicy": if self.families.len() > 1 { "RequireDualStack" } else { "SingleStack" },
                "ports": ports.map(|port| merged(json!({}), &port)).collect_vec(),
                "externalIPs": self.has_external_ip.then(|| addresses(EXTERNAL_IPS).collect_vec()),
                "healthCheckNodePort": (is_balanced && is_local).then(|| self.health_check_port()),
            },
            "status": is_balanced.then(|| json!({ "loadBalancer": { "ingress": ingress.collect_vec() } })),
        });
        merged(merged(json!({}), &object), &self.overrides)
    }

    /// The endpoints as a slice of the first family, named `SERVICE-suffix`.
    pub fn slice(&self, suffix: &str) -> Value {
        let ports = self.ports.iter().map(|port| {
            json!({ "name": port.name, "protocol": port.protocol.to_string(), "port": port.target })
        });
        json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "namespace": self.overrides["metadata"]["namespace"].as_str().unwrap_or("default"),
                "name": format!("{}-{suffix}", self.name),
                "labels": { "kubernetes.io/service-name": self.name },
            },
            "addressType": self.family().api_name(),
            "ports": ports.collect_vec(),
            "endpoints": self.endpoints.iter().map(|one| one.object(self.family())).collect_vec(),
        })
    }

    /// One slice a family.
    pub fn slices(&self) -> Vec<Value> {
        self.families
            .iter()
            .map(|&family| self.families(&[family]).slice(&family.to_string()))
            .collect()
    }

    fn health_check_port(&self) -> u16 {
        32_000 + self.number % 500
    }

    fn frontend(&self, range: [u8; 2]) -> SocketAddr {
        SocketAddr::new(self.address(range, self.family()), self.ports[0].number)
    }

    fn address(&self, [a, b]: [u8; 2], family: Family) -> IpAddr {
        let Addresses { v4, v6 } = Addresses::twins([a, b, 0, 0]);
        let v4 = Ipv4Addr::from_bits(v4.to_bits() + u32::from(self.number));
        Addresses { v4, v6: Ipv6Addr::from_bits(v6.to_bits() + u128::from(self.number)) }.of(family)
    }
}

impl Objects for Service {
    fn objects(&self) -> Vec<Value> {
        [self.slices(), vec![self.object()]].concat()
    }
}

/// The Node object of `node-a` or `node-b`, in `zone-a` or `zone-b`.
pub(crate) fn node(node: &Host, families: &[Family]) -> Value {
    let pod_cidrs = families.iter().map(|&family| Network::pod_cidr(node, family)).collect_vec();
    let addresses =
        families.iter().map(|&family| json!({ "type": "InternalIP", "address": node.ip(family) }));
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": node.name(),
            "labels": { "topology.kubernetes.io/zone": node.name().replace("node", "zone") },
        },
        "spec": { "podCIDR": pod_cidrs[0], "podCIDRs": pod_cidrs },
        "status": { "addresses": addresses.collect_vec() },
    })
}

/// A JSON merge patch (RFC 7386).
fn merged(mut object: Value, patch: &Value) -> Value {
    json_patch::merge(&mut object, patch);
    object
}
