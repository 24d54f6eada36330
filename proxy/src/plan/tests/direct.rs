use super::*;

const DIRECT: Capabilities = Capabilities { direct_delivery: true, ..Capabilities::RANDOM_SLOT };
const LOAD_BALANCER: &str = "10.200.0.2:80";

pub(super) fn able_to(capabilities: Capabilities) -> Fixture {
    let policy = Policy { detect_local: DetectLocal::NodeCidr, ..Policy::default() };
    Fixture { planner: Planner::new(policy, capabilities), ..Fixture::new() }
}

pub(super) fn with_uid(service: &str) -> String {
    service.replace("name: web", "name: web, uid: u-1")
}

fn web(more: &str) -> String {
    with_uid(&annotated("shunt/forwarding: Direct", more))
}

#[test]
fn only_outer_addresses_under_policy_cluster_are_direct() {
    for (more, expected) in
        [("", &["10.200.0.1", "10.200.0.2"][..]), ("externalTrafficPolicy: Local", &[])]
    {
        let mut fixture = able_to(DIRECT);
        assert!(fixture.hold(&[&web(more), &slice("web-1", &["1"])]).warnings.is_empty());
        let direct = fixture.planner.plan().routes.iter().filter(|it| it.1.direct.is_some());
        assert_eq!(direct.map(|it| it.0.ip.to_string()).collect_vec(), expected);
    }
}

#[test]
fn an_endpoint_that_takes_no_new_connections_is_a_member_without_slots() {
    let mut fixture = able_to(DIRECT);
    fixture.hold(&[&web(""), &slice("web-1", &["1 here", "2 terminating", "3 failing"])]);
    let route = fixture.route(LOAD_BALANCER);
    let direct = route.direct.as_ref().unwrap();
    let local = direct.members.iter().filter(|it| it.is_local).exactly_one().unwrap();
    assert_eq!(direct.members.len(), 3);
    assert_eq!(direct.table(7), [local.id; 7]);
    // Nodes on different releases must agree on these.
    assert_eq!((local.id, u64::from_be_bytes(local.token)), (0x75bf_83de, 0xdaea_fe87_2ddf_db38));
}

#[test]
fn what_is_missing_is_named() {
    let without_pods = Planner::new(Policy::default(), DIRECT);
    for (mut fixture, service, missing) in [
        (able_to(DIRECT), annotated("shunt/forwarding: direct", ""), "metadata.uid"),
        (able_to(DIRECT), web("").replace("port: 80,", "port: 80, protocol: SCTP,"), "TCP or UDP"),
        (Fixture { planner: without_pods, ..Fixture::new() }, web(""), "--cluster-cidr"),
    ] {
        let warnings = fixture.hold(&[&service, &slice("web-1", &["1"])]).warnings;
        assert!(matches!(&*warnings, [only] if only.contains(missing)), "{warnings:?}");
        assert_eq!(fixture.route(LOAD_BALANCER).direct, None);
    }
}
