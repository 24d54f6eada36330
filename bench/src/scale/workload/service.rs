//! One Service, as the objects that a real cluster would hold.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use itertools::Itertools;
use serde_json::{Value, json};
use shunt_lab::Family;

use super::{ENDPOINTS, NAMESPACES, namespace};

/// The lab's gateway answers on port 80 of every Service address, and refuses this one.
const SERVICE_PORT: u16 = 443;
pub const POD_PORT: u16 = 9000;
/// As the EndpointSlice controller fills them.
const ENDPOINTS_PER_SLICE: usize = 100;
const NODES: usize = 100;
const FIRST_POD: [u8; 4] = [10, 129, 0, 1];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Plain,
    NodePort {
        local: bool,
    },
    /// A local one has source ranges too.
    LoadBalancer {
        local: bool,
    },
    TcpAndUdp,
    InternalLocal,
    DualStack,
    /// With each of our annotations by turns.
    Annotated,
    Maglev,
    Split,
    /// A NodePort with external policy Local, so that an outside client finds its one local
    /// endpoint at once.
    Big,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Service {
    pub(super) number: usize,
    pub(super) kind: Kind,
    pub endpoints: usize,
    pub(super) first_pod: usize,
    pub(super) ports: u16,
    pub has_affinity: bool,
}

impl Service {
    pub(super) fn new(number: usize, kind: Kind, endpoints: usize) -> Service {
        Service { number, kind, endpoints, first_pod: 0, ports: 1, has_affinity: false }
    }

    /// Its cluster IP; of a dual-stack Service, the IPv6 one.
    pub fn frontend(&self) -> SocketAddr {
        let family = if self.kind == Kind::DualStack { Family::V6 } else { Family::V4 };
        SocketAddr::new(self.cluster_ip(family), SERVICE_PORT)
    }

    /// The frontend's endpoints by turns, for a connection that uses no Service.
    pub fn pod(&self, turn: usize) -> SocketAddr {
        let family = Family::of(self.frontend().ip());
        SocketAddr::new(pod_ip(family, self.first_pod + turn % self.endpoints), POD_PORT)
    }

    /// Whether a few probes find a replaced endpoint, which affinity for one would prevent.
    pub fn shows_changes(&self) -> bool {
        self.kind == Kind::Plain && !self.has_affinity && (2..=ENDPOINTS).contains(&self.endpoints)
    }

    /// Whether its workload is about its changes.
    pub fn takes_every_change(&self) -> bool {
        matches!(self.kind, Kind::Maglev | Kind::Split | Kind::Big)
    }

    /// The connections to make in a row, so that looking for a replaced endpoint adds little time.
    pub fn probes_in_a_row(&self) -> usize {
        if self.kind == Kind::Big { 1 } else { self.endpoints }
    }

    /// The node port at which to look for a replaced endpoint, if the cluster IP will not do.
    pub fn change_port(&self) -> Option<u16> {
        (self.kind == Kind::Big).then(|| self.node_port())
    }

    pub(super) fn object(&self) -> Value {
        let (name, families) = (self.name(), self.families());
        let mut spec = json!({
            "selector": { "app.kubernetes.io/name": name },
            "clusterIP": self.cluster_ip(Family::V4),
            "clusterIPs": families.iter().map(|family| self.cluster_ip(*family)).collect_vec(),
            "ipFamilies": families.iter().map(|family| family.api_name()).collect_vec(),
            "ipFamilyPolicy": if families.len() > 1 { "RequireDualStack" } else { "SingleStack" },
            "ports": self.ports(|n| json!({ "port": SERVICE_PORT + n, "targetPort": POD_PORT + n })),
        });
        let mut status = None;
        let mut expose = |kind, local| {
            spec["type"] = json!(kind);
            spec["ports"][0]["nodePort"] = json!(self.node_port());
            spec["externalTrafficPolicy"] = json!(if local { "Local" } else { "Cluster" });
        };
        match self.kind {
            Kind::NodePort { local } => expose("NodePort", local),
            Kind::Big => expose("NodePort", true),
            Kind::LoadBalancer { local } => {
                expose("LoadBalancer", local);
                // Ports that the server chose could collide with those of later Services.
                spec["allocateLoadBalancerNodePorts"] = json!(false);
                if local {
                    spec["healthCheckNodePort"] = json!(self.node_port() + 1);
                    spec["loadBalancerSourceRanges"] = json!(["203.0.113.0/24", "172.16.0.0/12"]);
                }
                let ingress = json!({ "ip": nth([198, 18, 1, 0], self.number), "ipMode": "VIP" });
                status = Some(json!({ "loadBalancer": { "ingress": [ingress] } }));
            }
            Kind::InternalLocal => spec["internalTrafficPolicy"] = json!("Local"),
            Kind::Plain
            | Kind::TcpAndUdp
            | Kind::DualStack
            | Kind::Annotated
            | Kind::Maglev
            | Kind::Split => {}
        }
        if self.has_affinity {
            spec["sessionAffinity"] = json!("ClientIP");
            spec["sessionAffinityConfig"] = json!({ "clientIP": { "timeoutSeconds": 10_800 } });
        }
        let labels =
            json!({ "app.kubernetes.io/name": name, "app.kubernetes.io/version": "1.4.2" });
        let metadata = json!({ "name": name, "namespace": self.namespace(), "labels": labels });
        let mut object =
            json!({ "apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec });
        let applied =
            json!({ "kubectl.kubernetes.io/last-applied-configuration": object.to_string() });
        object["metadata"]["annotations"] = applied;
        if let Some((key, value)) = self.annotation() {
            object["metadata"]["annotations"][key] = json!(value);
        }
        if let Some(status) = status {
            object["status"] = status;
        }
        object
    }

    fn annotation(&self) -> Option<(&'static str, String)> {
        let scheduler = |name: &str| ("shunt/scheduler", name.into());
        Some(match (self.kind, self.number / 10 % 6) {
            (Kind::Maglev, _) | (Kind::Annotated, 0) => scheduler("flow-hash"),
            (Kind::Annotated, 1) => scheduler("source-hash"),
            (Kind::Annotated, 2) => scheduler("round-robin"),
            (Kind::Annotated, 3) => scheduler("least-connections"),
            (Kind::Split, _) | (Kind::Annotated, 4) => {
                let canary = Service { number: self.number.abs_diff(NAMESPACES), ..*self };
                ("shunt/split", format!("{}=90,{}=10", self.name(), canary.name()))
            }
            (Kind::Annotated, _) => ("shunt/eject", "true".into()),
            _ => return None,
        })
    }

    /// The Service, and then its slices.
    pub fn objects(&self) -> Vec<Value> {
        let slices = self.families().iter().cartesian_product(0..self.slice_count());
        let slices = slices.map(|(family, index)| self.slice(*family, index));
        [self.object()].into_iter().chain(slices).collect()
    }

    /// One of its slices by turns, with the first endpoint at another address.
    pub fn slice_with(&self, turn: usize, replacement: IpAddr) -> Value {
        let mut slice = self.slice(Family::V4, turn % self.slice_count());
        slice["endpoints"][0]["addresses"] = json!([replacement]);
        slice
    }

    fn slice(&self, family: Family, index: usize) -> Value {
        let (name, first) = (self.name(), index * ENDPOINTS_PER_SLICE);
        let endpoints = (first..self.endpoints).take(ENDPOINTS_PER_SLICE);
        json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "name": format!("{name}-{family}-{index}"),
                "namespace": self.namespace(),
                "labels": {
                    "app.kubernetes.io/name": name,
                    "kubernetes.io/service-name": name,
                    "endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io",
                },
                "annotations": {
                    "endpoints.kubernetes.io/last-change-trigger-time": "2025-01-01T00:00:00Z",
                },
                "ownerReferences": [{
                    "apiVersion": "v1", "kind": "Service", "name": name, "uid": uid(self.number),
                    "controller": true, "blockOwnerDeletion": true,
                }],
            },
            "addressType": family.api_name(),
            "ports": self.ports(|n| json!({ "port": POD_PORT + n })),
            "endpoints": endpoints.map(|index| self.endpoint(family, index)).collect_vec(),
        })
    }

    fn endpoint(&self, family: Family, index: usize) -> Value {
        let pod = self.first_pod + index;
        let is_local = match self.kind {
            Kind::Big | Kind::InternalLocal | Kind::NodePort { .. } | Kind::LoadBalancer { .. } => {
                index == 0
            }
            _ => pod.is_multiple_of(NODES),
        };
        json!({
            "addresses": [pod_ip(family, pod)],
            "conditions": { "ready": true, "serving": true, "terminating": false },
            "nodeName": if is_local { "node-a".into() } else { format!("worker-{}", pod % NODES) },
            "zone": format!("zone-{}", ["a", "b", "c"][pod % 3]),
            "targetRef": {
                "kind": "Pod",
                "namespace": self.namespace(),
                "name": format!("{}-7c9f8d6b54-{pod:05x}", self.name()),
                "uid": uid(pod),
            },
        })
    }

    fn ports(&self, numbers: fn(u16) -> Value) -> Vec<Value> {
        let protocols = if self.kind == Kind::TcpAndUdp { &["TCP", "UDP"][..] } else { &["TCP"] };
        let port = |(index, protocol): (u16, &&str)| {
            let mut port = numbers(index);
            port["name"] = json!(format!("{}-{index}", protocol.to_lowercase()));
            port["protocol"] = json!(protocol);
            port
        };
        (0..self.ports).cartesian_product(protocols).map(port).collect()
    }

    fn slice_count(&self) -> usize {
        self.endpoints.div_ceil(ENDPOINTS_PER_SLICE)
    }

    fn families(&self) -> &'static [Family] {
        if self.kind == Kind::DualStack { &Family::BOTH } else { &[Family::V4] }
    }

    fn name(&self) -> String {
        format!("service-{:05}", self.number)
    }

    fn namespace(&self) -> String {
        namespace(self.number % NAMESPACES)
    }

    fn cluster_ip(&self, family: Family) -> IpAddr {
        let v6 = Ipv6Addr::new(0xfd00, 0x10, 0x96, 0, 0, 0, 0, 0x100 + self.number as u16);
        family.pick(nth([10, 96, 1, 0], self.number), v6.into())
    }

    /// Each twenty Services of the mix take five ports, so 11,000 fit the default range.
    fn node_port(&self) -> u16 {
        (30_000 + self.number / 20 * 5 + self.number % 20) as u16
    }
}

fn pod_ip(family: Family, pod: usize) -> IpAddr {
    let v6 = Ipv6Addr::from_bits(0xfd00_000e << 96 | (pod as u128 + 1));
    family.pick(nth(FIRST_POD, pod), v6.into())
}

fn nth(first: [u8; 4], offset: usize) -> IpAddr {
    Ipv4Addr::from_bits(u32::from_be_bytes(first) + offset as u32).into()
}

fn uid(number: usize) -> String {
    format!("{number:08x}-5d1c-4b7e-9a3f-6e2b8c0d4f71")
}
