//! The planner, from manifests in to routes out.

mod changes;
mod direct;
mod ejections;
mod node;
mod pools;
mod splits;
mod verdicts;

use itertools::Itertools;

use super::*;
use crate::config::{DetectLocal, Policy};
use crate::net::Family;
use crate::state::{Cluster, Updates};

const NODE: &str =
    "{kind: Node, metadata: {name: node-a, labels: {topology.kubernetes.io/zone: east}},
  spec: {podCIDRs: [10.244.1.0/24]}, status: {addresses: [{type: InternalIP, address: 10.1.0.1}]}}";

/// A node and what it has been told.
struct Fixture {
    cluster: Cluster,
    planner: Planner,
    host: NodeNetwork,
}

impl Fixture {
    fn with(policy: Policy) -> Fixture {
        let addresses = ["10.1.0.1", "192.168.0.1", "fd00:1::1"].map(|ip| ip.parse().unwrap());
        let host = NodeNetwork { families: Family::ALL.into(), addresses: addresses.into() };
        Fixture {
            cluster: Cluster::default(),
            planner: Planner::new(policy, Capabilities::RANDOM_SLOT),
            host,
        }
    }

    fn new() -> Fixture {
        let detect_local = DetectLocal::ClusterCidr(vec!["10.244.0.0/16".parse().unwrap()]);
        Fixture::with(Policy { detect_local, ..Policy::default() })
    }

    fn update(&mut self, updates: Updates) -> Outcome {
        let touched = self.cluster.update(updates);
        self.planner.update(&self.cluster, &self.host, touched.services)
    }

    /// Makes these and the Node the whole cluster.
    fn hold(&mut self, objects: &[&str]) -> Outcome {
        self.update(crate::source::from_yaml(&[&[NODE], objects].concat().join("\n---\n")))
    }

    fn route(&self, address: &str) -> &Route {
        let mut routes = self.planner.plan().routes.iter();
        let found = routes.find(|(frontend, _)| frontend.to_string().starts_with(address));
        found.unwrap_or_else(|| panic!("nothing is planned at {address}")).1
    }

    /// What a pod, the node and an outside client get: the last parts of the backends' addresses,
    /// with a star if masqueraded.
    fn verdicts(&self, address: &str) -> [String; 3] {
        let route = self.route(address);
        [Client::Pod, Client::Node, Client::Outside].map(|client| match route.action_for(client) {
            Action::Forward(pool) => {
                let ends = pool
                    .slots()
                    .iter()
                    .map(|it| it.ip.to_string().rsplit(['.', ':']).next().unwrap().to_owned());
                ends.format(",").to_string()
                    + if route.masquerade.applies_to(client) { "*" } else { "" }
            }
            Action::Reject => "reject".into(),
            Action::Drop => "drop".into(),
        })
    }

    fn frontends(&self) -> Vec<String> {
        self.planner.plan().routes.keys().map(Frontend::to_string).collect()
    }
}

/// A load balancer with every kind of frontend, and `more` in its spec.
fn service(more: &str) -> String {
    format!(
        "{{kind: Service, metadata: {{name: web}}, spec: {{type: LoadBalancer, clusterIP: 10.96.0.1,
        externalIPs: [10.200.0.1], ports: [{{port: 80, nodePort: 30080}}], {more}}},
        status: {{loadBalancer: {{ingress: [{{ip: 10.200.0.2}}, {{ip: 10.200.0.3, ipMode: Proxy}}, {{hostname: lb}}]}}}}}}"
    )
}

fn annotated(annotations: &str, more: &str) -> String {
    service(more).replace("name: web", &format!("name: web, annotations: {{{annotations}}}"))
}

/// Each endpoint is a pod's number and some words, as in `"1 here terminating"`.
fn slice(name: &str, endpoints: &[&str]) -> String {
    let endpoints = endpoints.iter().map(|endpoint| {
        let words: Vec<&str> = endpoint.split(' ').collect();
        let has = |word| words.contains(&word);
        let hint = |prefix| words.iter().filter_map(move |it| it.strip_prefix(prefix)).map(|it| format!("{{name: {it}}}")).join(",");
        format!(
            "{{addresses: [10.244.0.{}], nodeName: {}, conditions: {{ready: {}, serving: {}, terminating: {}}},
              hints: {{forZones: [{}], forNodes: [{}]}}}}",
            words[0],
            if has("here") { "node-a" } else { "node-b" },
            !has("terminating") && !has("failing"),
            !has("failing"),
            has("terminating"),
            hint("zone="),
            hint("node="),
        )
    });
    format!(
        "{{kind: EndpointSlice, metadata: {{name: {name}, labels: {{kubernetes.io/service-name: web}}}},
          addressType: IPv4, ports: [{{port: 8080}}], endpoints: [{}]}}",
        endpoints.format(",")
    )
}

fn planned(more: &str, endpoints: &[&str]) -> Fixture {
    let mut fixture = Fixture::new();
    fixture.hold(&[&service(more), &slice("web-1", endpoints)]);
    fixture
}
