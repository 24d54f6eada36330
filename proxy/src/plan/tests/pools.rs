use std::collections::BTreeSet;
use std::sync::Arc;

use super::*;
use crate::plan::capabilities::Fallback;
use crate::plan::explain::{Explainer, Question, Target};
use crate::plan::pool::MemberState::{self, Ejected, Serving};
use crate::plan::samples::{backend, pool_id};
use crate::state::Subject;

const CLUSTER_IP: &str = "10.96.0.1:80";
const NODE_PORT: &str = "0.0.0.0:30080";

/// The pods in the slots, and the fallbacks, for members that are pods 0, 1 and so on.
fn nearest(mode: Capabilities, members: &[(u32, MemberState)]) -> (Vec<usize>, Vec<Fallback>) {
    let members = Vec::from_iter(members.iter().zip(0..).map(|(&(weight, state), pod)| Member {
        backend: backend(Family::V4, pod),
        weight,
        state,
    }));
    let (id, mut fallbacks) = (pool_id(Family::V4), BTreeSet::new());
    let pool = mode.nearest_pool(id, Balancing::default(), members.clone(), &mut fallbacks);
    let pod = |backend: &Backend| members.iter().position(|it| it.backend == *backend).unwrap();
    (pool.iter().flat_map(Pool::slots).map(pod).collect(), fallbacks.into_iter().collect())
}

fn pool_at(fixture: &Fixture, frontend: &str, client: Client) -> Arc<Pool> {
    let Action::Forward(pool) = fixture.route(frontend).action_for(client) else {
        panic!("{frontend} does not forward");
    };
    Arc::clone(pool)
}

fn explain(fixture: &Fixture) -> explain::Explanation {
    let Fixture { cluster, planner, host } = fixture;
    let target = Target::Address(CLUSTER_IP.parse().unwrap());
    Explainer { cluster, planner, host }.explain(&Question { target, from: None, protocol: None })
}

#[test]
fn only_serving_members_with_a_weight_get_slots() {
    let members = [(2, Serving), (1, Ejected), (7, Ejected), (0, Serving), (1, Serving)];
    assert_eq!(nearest(Capabilities::RANDOM_SLOT, &members), (vec![0, 0, 4], vec![]));
    assert_eq!(nearest(Capabilities::RANDOM_SLOT, &members[1..4]), (vec![], vec![]));
}

#[test]
fn weights_that_cannot_be_served_exactly_are_reported() {
    let no_weights = Capabilities::default();
    let uneven = [(3, Serving), (0, Serving), (1, Serving)];
    assert_eq!(nearest(no_weights, &uneven), (vec![0, 2], vec![Fallback::EqualWeights]));
    let even = [(1, Serving), (3, Ejected), (1, Serving)];
    assert_eq!(nearest(no_weights, &even), (vec![0, 2], vec![]));
}

#[test]
fn a_pool_falls_back_to_what_the_mode_serves_with_one_warning_and_a_note() {
    let asked = Balancing {
        scheduler: Scheduler::FlowHash,
        delivery: Delivery::Direct,
        ..Balancing::default()
    };
    let able = Capabilities {
        schedulers: &[Scheduler::FlowHash],
        direct_delivery: true,
        ..Capabilities::RANDOM_SLOT
    };
    let both = [
        "Service default/web: this mode has no scheduler flow-hash, so it uses its default",
        "Service default/web: this mode cannot forward directly, so it uses NAT",
    ];
    for (capabilities, served, messages) in
        [(able, asked, &[][..]), (Capabilities::RANDOM_SLOT, Balancing::default(), &both)]
    {
        let mut fixture = direct::able_to(capabilities);
        fixture.planner.balancing.delivery = asked.delivery;
        let web = direct::with_uid(&annotated("shunt/scheduler: flow-hash", ""));
        let outcome = fixture.hold(&[&web, &slice("web-1", &["1"])]);
        assert_eq!(outcome.warnings, messages);
        assert_eq!(outcome.notices.len(), messages.len());
        assert!(fixture.hold(&[&web, &slice("web-1", &["1", "2"])]).warnings.is_empty());
        assert_eq!(pool_at(&fixture, CLUSTER_IP, Client::Pod).balancing, served);
        let notes = explain(&fixture).notes.into_iter().filter(|note| !note.contains("ipMode"));
        assert_eq!(notes.collect_vec(), messages);
    }
}

#[test]
fn a_default_scheduler_that_the_mode_lacks_is_reported_once_for_the_node() {
    let mut fixture = Fixture::with(Policy { scheduler: Scheduler::FlowHash, ..Policy::default() });
    let outcome = fixture.hold(&[&service(""), &slice("web-1", &["1"])]);
    assert_eq!(outcome.notices.iter().map(|it| &it.about).collect_vec(), [&Subject::ThisNode]);
    assert!(fixture.hold(&[&service(""), &slice("web-1", &["2"])]).notices.is_empty());
    assert!(explain(&fixture).notes.iter().any(|note| note.contains("no scheduler flow-hash")));
}

#[test]
fn a_service_too_large_to_hash_is_still_served() {
    let ports = (1..=500).map(|port| format!("{{port: {port}}}")).join(",");
    let web = annotated("shunt/scheduler: source-hash", "")
        .replace("{port: 80, nodePort: 30080}", &ports);
    let able = Capabilities { schedulers: &[Scheduler::SourceHash], ..Capabilities::RANDOM_SLOT };
    let mut fixture = Fixture { planner: Planner::new(Policy::default(), able), ..Fixture::new() };
    let pods = Vec::from_iter((1..=60).map(|pod: u8| pod.to_string()));
    let outcome =
        fixture.hold(&[&web, &slice("web-1", &pods.iter().map(String::as_str).collect_vec())]);
    assert!(
        outcome.warnings[0].contains("its hash tables would be over"),
        "{:?}",
        outcome.warnings
    );
    assert_eq!(pool_at(&fixture, CLUSTER_IP, Client::Pod).balancing, Balancing::default());
}

#[test]
fn a_pool_hashes_only_while_it_is_within_the_modes_limit() {
    let (schedulers, hash_limit) = (&[Scheduler::SourceHash], Some(2));
    let mode = Capabilities { schedulers, hash_limit, ..Capabilities::RANDOM_SLOT };
    let mut fixture = Fixture { planner: Planner::new(Policy::default(), mode), ..Fixture::new() };
    let web = annotated("shunt/scheduler: source-hash", "");
    let over = "Service default/web: this mode hashes over at most 2 backends, so it uses its default scheduler";
    for (pods, scheduler, warnings) in [
        (&["1", "2", "3"][..], Scheduler::Default, &[over][..]),
        (&["1", "2"], Scheduler::SourceHash, &[]),
    ] {
        assert_eq!(fixture.hold(&[&web, &slice("web-1", pods)]).warnings, warnings);
        assert_eq!(pool_at(&fixture, CLUSTER_IP, Client::Pod).balancing.scheduler, scheduler);
    }
}

#[test]
fn frontends_share_a_pool_whose_id_outlasts_its_members() {
    let pools = |endpoints| {
        let fixture = planned("externalTrafficPolicy: Local", endpoints);
        [(CLUSTER_IP, Client::Pod), (NODE_PORT, Client::Pod), (NODE_PORT, Client::Outside)]
            .map(|(frontend, client)| pool_at(&fixture, frontend, client))
    };
    let [inner, outer, local] = pools(&["1 here", "2"]);
    assert!(Arc::ptr_eq(&inner, &outer));
    assert_ne!(inner.id, local.id);
    let [later, _, later_local] = pools(&["3 here", "4", "5"]);
    assert_eq!([&later.id, &later_local.id], [&inner.id, &local.id]);
}

#[test]
fn outside_clients_need_no_pool_of_their_own_when_every_endpoint_is_local() {
    let fixture = planned("externalTrafficPolicy: Local", &["1 here", "2 here"]);
    assert_eq!(fixture.route(NODE_PORT).outside, None);
}

#[test]
fn explain_lists_a_large_pool_in_address_order() {
    let pods = Vec::from_iter((1..=40).map(|pod: u8| pod.to_string()));
    let fixture = planned("", &Vec::from_iter(pods.iter().map(String::as_str)));
    assert!(!pool_at(&fixture, CLUSTER_IP, Client::Pod).slots().is_sorted());
    let listed = &explain(&fixture).answers[0].backends;
    assert!(listed.is_sorted() && listed.len() == 40, "{listed:?}");
}
