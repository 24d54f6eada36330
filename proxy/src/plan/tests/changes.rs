use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroU32};
use std::sync::Arc;

use proptest::prelude::*;
use proptest::{collection, option, sample};

use super::*;
use crate::net::Protocol;
use crate::state::{
    Annotations, Endpoint, ExternalAccess, Locality, ObjectKey, ObjectUpdates, Service,
    ServicePort, Share, Slice, SlicePort,
};

#[test]
fn the_older_service_wins_a_contested_frontend_until_it_goes() {
    let claimant = |name: &str, year: u16, ip: u8| {
        format!(
            "{{kind: Service, metadata: {{name: {name}, creationTimestamp: '{year}-01-01T00:00:00Z'}},
              spec: {{clusterIP: 10.96.0.{ip}, externalIPs: [10.200.0.1], ports: [{{port: 80}}]}}}}"
        )
    };
    let (old, young) = (claimant("old", 2020, 1), claimant("a-young", 2025, 2));
    let warning = "10.200.0.1:80/tcp goes to Service default/old, which is older; skipped for default/a-young";
    for first in [&old, &young] {
        let mut fixture = Fixture::new();
        assert!(fixture.hold(&[first]).warnings.is_empty());
        assert_eq!(fixture.hold(&[&old, &young]).warnings, [warning]);
        assert_eq!(fixture.route("10.200.0.1").service.name, "old");
        assert_eq!(fixture.route("10.96.0.2").service.name, "a-young");
        fixture.hold(&[&young]);
        assert_eq!(fixture.route("10.200.0.1").service.name, "a-young");
    }
}

#[test]
fn only_what_changed_is_planned_again() {
    let dns = "{kind: Service, metadata: {name: dns}, spec: {clusterIP: 10.96.0.9, ports: [{port: 53, protocol: UDP}]}}";
    let mut fixture = Fixture::new();
    assert_eq!(fixture.hold(&[dns, &service(""), &slice("web-1", &["1"])]).udp.len(), 1);
    let outcome = fixture.hold(&[dns, &service(""), &slice("web-1", &["2"])]);
    assert_eq!((outcome.change.routes.len(), outcome.udp.len()), (4, 0));
    assert!(
        fixture.hold(&[dns, &service(""), &slice("web-1", &["2", "3 failing"])]).change.is_empty()
    );
}

#[test]
fn nothing_is_complete_before_every_kind_is_listed() {
    let Updates { services, slices, node } = crate::source::from_yaml("");
    let mut cluster = Cluster::default();
    for updates in [
        Updates { services, ..Updates::default() },
        Updates { node, ..Updates::default() },
        Updates { slices: ObjectUpdates::one(key(0), None), ..Updates::default() },
    ] {
        cluster.update(updates);
        assert!(!cluster.is_complete());
    }
    cluster.update(Updates { slices, ..Updates::default() });
    assert!(cluster.is_complete());
}

fn key(number: u8) -> ObjectKey {
    ObjectKey { namespace: "default".into(), name: number.to_string().into() }
}

#[derive(Clone, Debug)]
enum Edit {
    Service(u8, Option<Service>),
    Slice(u8, Option<Slice>),
}

/// Few addresses, ports and ages, so that Services often collide.
fn any_service() -> impl Strategy<Value = Service> {
    let protocol = sample::select(vec![Protocol::Tcp, Protocol::Udp]);
    let split = option::of(collection::btree_map(0..4u8, 0..3u16, 1..4));
    (0..2i64, 1..4u16, protocol, 0..3u16, 0..3u16, split, any::<[bool; 4]>()).prop_map(
        |(
            created,
            host,
            protocol,
            node_port,
            health_port,
            split,
            [dual, internal_local, external_local, sticky],
        )| {
            let families = &Family::ALL[..1 + usize::from(dual)];
            Service {
                created,
                cluster_ips: families
                    .iter()
                    .map(|family| samples::address(*family, 96, host))
                    .collect(),
                ports: [ServicePort {
                    name: "".into(),
                    protocol,
                    port: 80,
                    node_port: NonZeroU16::new(node_port),
                }]
                .into(),
                internal_local,
                affinity: NonZeroU32::new(sticky.into()),
                external_access: Some(Box::new(ExternalAccess {
                    external_local,
                    external_ips: vec![samples::address(Family::V4, 96, 4 - host)],
                    health_port: NonZeroU16::new(health_port),
                    ..ExternalAccess::default()
                })),
                annotations: split.map(|split| {
                    let share = |(id, share)| Share { service: key(id).name, share };
                    let split = split.into_iter().map(share).collect();
                    Box::new(Annotations { split, ..Annotations::default() })
                }),
                ..Service::default()
            }
        },
    )
}

fn any_slice() -> impl Strategy<Value = Slice> {
    let locality = sample::select(vec![Locality::ThisNode, Locality::OtherNode, Locality::Unnamed]);
    let endpoints = collection::vec((1..5u16, locality, any::<[bool; 3]>()), 0..4);
    (0..4u8, sample::select(Family::ALL.to_vec()), endpoints).prop_map(
        |(service, family, endpoints)| Slice {
            service: key(service).name,
            family,
            ports: [Protocol::Tcp, Protocol::Udp]
                .map(|protocol| SlicePort { name: "".into(), protocol, port: 8080 })
                .into(),
            endpoints: Box::from_iter(endpoints.into_iter().map(
                |(pod, locality, [ready, serving, terminating])| Endpoint {
                    ip: samples::address(family, 244, pod),
                    ready,
                    serving,
                    terminating,
                    locality,
                    hints: None,
                },
            )),
            names: Default::default(),
            triggered: None,
            problems: [].into(),
        },
    )
}

fn any_edit() -> impl Strategy<Value = Edit> {
    prop_oneof![
        (0..4u8, option::weighted(0.8, any_service())).prop_map(|(id, it)| Edit::Service(id, it)),
        (0..6u8, option::weighted(0.8, any_slice())).prop_map(|(id, it)| Edit::Slice(id, it)),
    ]
}

fn merged(edits: &[Edit]) -> Updates {
    let mut updates = Updates::default();
    for edit in edits.iter().cloned() {
        updates.merge(match edit {
            Edit::Service(id, it) => {
                Updates { services: ObjectUpdates::one(key(id), it), ..Updates::default() }
            }
            Edit::Slice(id, it) => {
                Updates { slices: ObjectUpdates::one(key(id), it), ..Updates::default() }
            }
        });
    }
    updates
}

/// The end state of `edits`, as complete lists.
fn listed(edits: &[Edit]) -> Updates {
    fn list<T>(pending: ObjectUpdates<T>) -> ObjectUpdates<T> {
        let sorted = BTreeMap::from_iter(pending.objects);
        ObjectUpdates::list(
            sorted.into_iter().filter_map(|(key, it): (_, Option<Arc<T>>)| Some((key, it?))),
        )
    }
    let Updates { services, slices, .. } = merged(edits);
    Updates { services: list(services), slices: list(slices), node: None }
}

fn everything(fixture: &Fixture) -> (Plan, PlanCounts, Vec<HealthCheck>) {
    let planner = &fixture.planner;
    (planner.plan().clone(), planner.counts().clone(), planner.health_checks().cloned().collect())
}

proptest! {
    #![proptest_config(crate::testing::seeded(200))]

    #[test]
    fn changes_one_by_one_give_the_plan_of_one_full_sync(edits in collection::vec(any_edit(), 0..24), burst in 1..4usize) {
        let mut stepwise = Fixture::new();
        for edits in edits.chunks(burst) {
            let before = stepwise.planner.plan().clone();
            let outcome = stepwise.update(merged(edits));
            prop_assert_eq!(outcome.change, Change::between(&before, stepwise.planner.plan()));
        }
        stepwise.update(Updates::default());
        let mut at_once = Fixture::new();
        at_once.update(listed(&edits));
        prop_assert_eq!(everything(&stepwise), everything(&at_once));
        prop_assert!(stepwise.update(listed(&edits)).change.is_empty());

        let mut empty = Fixture::new();
        empty.update(listed(&[]));
        stepwise.update(listed(&[]));
        prop_assert_eq!(everything(&stepwise), everything(&empty));
    }

    #[test]
    fn the_order_of_arrival_never_matters(
        (edits, shuffled) in collection::vec(any_edit(), 0..16).prop_flat_map(|edits| {
            let is_same = |a: &Edit, b: &Edit| matches!((a, b), (Edit::Service(a, _), Edit::Service(b, _)) | (Edit::Slice(a, _), Edit::Slice(b, _)) if a == b);
            let firsts = edits.iter().enumerate().filter(|(at, edit)| !edits[..*at].iter().any(|it| is_same(it, edit)));
            let distinct = Vec::from_iter(firsts.map(|(_, edit)| edit.clone()));
            (Just(distinct.clone()), Just(distinct).prop_shuffle())
        })
    ) {
        let [first, second] = [edits, shuffled].map(|edits| {
            let mut fixture = Fixture::new();
            edits.chunks(1).for_each(|edit| drop(fixture.update(merged(edit))));
            everything(&fixture)
        });
        prop_assert_eq!(first, second);
    }
}
