//! Random Services. Each value shrinks toward the plainest one.

use std::fmt;

use itertools::Itertools;
use proptest::collection::btree_map;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use serde_json::json;
use shunt_lab::{Endpoint, Host, Lab, Network, Service};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    OtherFamily,
    NodePort,
    LoadBalancer,
    /// The load balancer's `ipMode`.
    Proxying,
    ExternalIp,
    ExternalLocal,
    InternalLocal,
    Affinity,
    AdmitsOutside,
    AdmitsPods,
    ZoneHints,
    NodeHints,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Condition {
    Ready,
    /// Ready, and lacks the hints that the others have.
    Unhinted,
    NotReady,
    Terminating,
    Terminated,
}

#[derive(Clone)]
pub struct Shape {
    features: Vec<Feature>,
    /// By their hosts' names.
    endpoints: Vec<(&'static str, Condition)>,
}

/// On one line, even where the case around it is spread out.
impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{:?} with {:?}", self.features, self.endpoints))
    }
}

/// A pod of each node, the client pod itself, both nodes' own networks, and a host on no node.
pub fn servers(lab: &Lab) -> [&Host; 8] {
    [&lab.a1, &lab.a2, &lab.b1, &lab.b2, &lab.pod, &lab.node_a, &lab.node_b, &lab.gateway]
}

pub fn any_shape() -> impl Strategy<Value = Shape> {
    use Condition::*;
    use Feature::*;
    let features = vec![
        OtherFamily,
        NodePort,
        LoadBalancer,
        Proxying,
        ExternalIp,
        ExternalLocal,
        InternalLocal,
        Affinity,
        AdmitsOutside,
        AdmitsPods,
        ZoneHints,
        NodeHints,
    ];
    let host = select(&["a1", "b1", "a2", "b2", "pod", "node-a", "node-b", "gateway"][..]);
    let condition = prop_oneof![
        5 => Just(Ready),
        2 => Just(Terminating),
        2 => select(&[Unhinted, NotReady, Terminated][..]),
    ];
    (subsequence(features, 0..=8), btree_map(host, condition, 0..=4)).prop_map(
        |(features, endpoints)| Shape { features, endpoints: endpoints.into_iter().collect() },
    )
}

impl Shape {
    pub fn has(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }

    /// `plain` in this shape, without the features that its type does not allow.
    pub fn of(&self, plain: &Service, lab: &Lab) -> Service {
        use Feature::*;
        let family = plain.family();
        let is_balanced = self.has(LoadBalancer);
        let is_outer = is_balanced || self.has(NodePort) || self.has(ExternalIp);
        let ranges = [
            self.has(AdmitsOutside).then(|| lab.outside.ip(family).into()),
            self.has(AdmitsPods).then(|| Network::cluster_cidr(family)),
        ];
        let ingress = json!([{ "ip": plain.load_balancer().ip(), "ipMode": "Proxy" }]);
        let status = json!({ "status": { "loadBalancer": { "ingress": ingress } } });
        type Step<'a> = &'a dyn Fn(&Service) -> Service;
        let steps: [(bool, Step<'_>); 8] = [
            (self.has(NodePort), &Service::type_node_port),
            (is_balanced, &Service::type_load_balancer),
            (is_balanced, &|it| it.source_ranges(ranges.iter().flatten())),
            (is_balanced && self.has(Proxying), &|it| it.with(status.clone())),
            (self.has(ExternalIp), &Service::with_external_ip),
            (is_outer && self.has(ExternalLocal), &Service::external_local),
            (self.has(InternalLocal), &Service::internal_local),
            (self.has(Affinity), &|it| it.affinity(600)),
        ];
        let endpoints = self.endpoints.iter().map(|&(name, it)| self.endpoint(lab, name, it));
        let wanted = steps.iter().filter(|(is_wanted, _)| *is_wanted);
        wanted.fold(plain.endpoints(endpoints.collect_vec()), |service, (_, step)| step(&service))
    }

    fn endpoint(&self, lab: &Lab, name: &str, condition: Condition) -> Endpoint {
        let host = servers(lab).into_iter().find(|host| host.name() == name).expect("a server");
        let mut endpoint = host.endpoint();
        let node = if host.node_name() == Some("node-a") { &lab.node_a } else { &lab.node_b };
        if condition != Condition::Unhinted && self.has(Feature::ZoneHints) {
            endpoint = endpoint.for_zone(if name.ends_with('1') { "zone-a" } else { "zone-b" });
        }
        if condition != Condition::Unhinted && self.has(Feature::NodeHints) {
            endpoint = endpoint.for_node(node);
        }
        match condition {
            Condition::Ready | Condition::Unhinted => endpoint,
            Condition::NotReady => endpoint.not_ready(),
            Condition::Terminating => endpoint.terminating(),
            Condition::Terminated => endpoint.conditions(false, false, true),
        }
    }
}
