//! The comparison, from manifests in. `tests/scenarios/preflight.rs` checks it with packets.

use itertools::Itertools;

use super::cause::Cause;
use super::*;
use crate::config::DetectLocal;
use crate::net::Family;

const WEB: &str = "
kind: Service
metadata: {name: web}
spec: {clusterIP: 10.96.0.1, externalIPs: [10.200.0.1], ports: [{port: 80}]}
---
kind: EndpointSlice
metadata: {name: web, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{port: 8080}]
endpoints: [{addresses: [10.244.1.5], nodeName: node-a}]
";

fn pods_in(range: &str) -> Policy {
    let detect_local = DetectLocal::ClusterCidr(vec![range.parse().unwrap()]);
    Policy { detect_local, ..Policy::default() }
}

fn listed(program: Program, old: Policy, new: Policy, objects: &str) -> Vec<(Cause, String)> {
    let mut cluster = Cluster::default();
    cluster.update(crate::source::from_yaml(objects));
    let host = NodeNetwork { families: Family::ALL.into(), ..NodeNetwork::default() };
    let current = CurrentProxy { program, mode: Mode::Nftables, policy: old };
    let next = Settings { policy: new, ..Settings::default() };
    changes(&current, &next, &cluster, &host).iter().map(|it| (it.cause, it.to_string())).collect()
}

#[test]
fn a_cluster_cidr_counts_only_if_it_holds_the_nodes_pods() {
    let with = |range| listed(Program::KubeProxy, pods_in("10.244.0.0/16"), pods_in(range), WEB);
    assert_eq!(with("10.0.0.0/8"), []);
    let masqueraded = "default/web at 10.96.0.1:80/tcp, for pod: forwarded to 10.244.1.5:8080 -> \
                       forwarded to 10.244.1.5:8080, masqueraded";
    assert_eq!(with("10.32.0.0/12"), [(Cause::PodDetection, masqueraded.into())]);
}

#[test]
fn a_gate_that_turns_external_ips_off_is_named() {
    let off = Policy { ignore_external_ips: true, ..Policy::default() };
    let changes = listed(Program::Shunt, Policy::default(), off, WEB);
    assert_eq!(changes.iter().map(|it| it.0).dedup().collect_vec(), [Cause::ExternalIps]);
    assert!(changes.iter().all(|(_, text)| text.ends_with("-> not proxied")), "{changes:?}");
}

#[test]
fn a_shared_frontend_is_listed_only_when_leaving_kube_proxy() {
    let rival = "{kind: Service, metadata: {name: www},
        spec: {clusterIP: 10.96.0.2, externalIPs: [10.200.0.1], ports: [{port: 80}]}}";
    let objects = format!("{WEB}---\n{rival}");
    let from = |program| listed(program, Policy::default(), Policy::default(), &objects);
    assert_eq!(from(Program::Shunt), []);
    let changes = from(Program::KubeProxy);
    assert_eq!(changes.iter().map(|it| it.0).dedup().collect_vec(), [Cause::SharedFrontend]);
    assert!(changes.iter().all(|(_, text)| text.contains("10.200.0.1:80")), "{changes:?}");
}

#[test]
fn a_split_is_listed_only_when_leaving_kube_proxy() {
    let split = "{kind: Service, metadata: {name: www, annotations: {shunt/split: web=1}},
        spec: {clusterIP: 10.96.0.2, ports: [{port: 80}]}}";
    let objects = format!("{WEB}---\n{split}");
    let from = |program| listed(program, Policy::default(), Policy::default(), &objects);
    assert_eq!(from(Program::Shunt), []);
    let change = "default/www at 10.96.0.2:80/tcp, for pod, node, outside: rejected -> \
                  forwarded to 10.244.1.5:8080";
    assert_eq!(from(Program::KubeProxy), [(Cause::Split, change.into())]);
}
