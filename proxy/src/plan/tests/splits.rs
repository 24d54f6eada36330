use super::*;
use crate::plan::explain::{Explainer, Question, Target};

const CLUSTER_IP: &str = "10.96.0.1:80";
const NODE_PORT: &str = "0.0.0.0:30080";

/// A Service and its slice.
fn part(name: &str, endpoints: &[&str]) -> String {
    let ip = 10 + name.len();
    let slice = slice(name, endpoints).replace("-name: web", &format!("-name: {name}"));
    format!(
        "{{kind: Service, metadata: {{name: {name}}}, spec: {{clusterIP: 10.96.1.{ip}, ports: [{{port: 81}}]}}}}\n---\n{slice}"
    )
}

/// `web` has pod 9 of its own.
pub(super) fn objects(split: &str, more: &str, old: &[&str], next: &[&str]) -> [String; 4] {
    let web = annotated(&format!("shunt/split: '{split}'"), more);
    [web, slice("web-1", &["9"]), part("old", old), part("next", next)]
}

pub(super) fn hold(fixture: &mut Fixture, objects: &[String]) -> Outcome {
    fixture.hold(&objects.iter().map(String::as_str).collect_vec())
}

fn split(split: &str, more: &str, old: &[&str], next: &[&str]) -> Fixture {
    let mut fixture = Fixture::new();
    hold(&mut fixture, &objects(split, more, old, next));
    fixture
}

#[test]
fn slots_follow_the_shares_of_the_services_that_can_serve() {
    let cases: [(&str, &[&str], &[&str], &str); 10] = [
        ("old=50,next=50", &["1", "2"], &["3"], "1,2,3,3"),
        ("old=3,next=1", &["1"], &["3"], "1,1,1,3"),
        ("old=100,next=0", &["1", "2"], &["3"], "1,2"),
        ("old=1,next=99", &["1"], &["3 failing"], "1"),
        ("old=1,gone=99", &["1"], &["3"], "1"),
        ("old=1,next=0", &[], &["3"], "reject"),
        ("web=2,next=1", &["1"], &["3"], "3,9,9"),
        ("old=1,next=1", &["1", "2"], &["2", "3"], "1,2,2,3"),
        ("old=1,next=1", &["1 terminating"], &["3"], "3"),
        ("old=1,next=1", &["1 terminating"], &["3 terminating"], "1,3"),
    ];
    for (annotation, old, next, slots) in cases {
        assert_eq!(split(annotation, "", old, next).verdicts(CLUSTER_IP)[0], slots, "{annotation}");
    }
}

#[test]
fn each_service_follows_its_own_hints() {
    let fixture = split("old=1,next=1", "", &["1 zone=east", "2 zone=west"], &["3"]);
    assert_eq!(fixture.verdicts(CLUSTER_IP)[0], "1,3");
}

#[test]
fn a_local_policy_splits_among_the_services_on_this_node() {
    let local = "externalTrafficPolicy: Local, healthCheckNodePort: 31000";
    let cases: [(&str, &[&str], &str, usize); 4] = [
        ("old=1,next=2", &["3 here", "4"], "1,3,3", 2),
        ("old=1,next=2", &["3", "4 here terminating"], "1", 1),
        ("old=0,next=2", &["3 here"], "3", 1),
        ("old=0,next=2", &["3"], "drop", 0),
    ];
    for (annotation, next, outside, healthy) in cases {
        let fixture = split(annotation, local, &["1 here", "2"], next);
        assert_eq!(fixture.verdicts(NODE_PORT)[2], outside);
        assert_eq!(fixture.planner.health_checks().next().unwrap().local_endpoints, healthy);
    }
}

#[test]
fn the_split_of_a_named_service_is_not_followed() {
    let mut objects = objects("old=1", "", &["1"], &["3"]);
    objects[2] =
        objects[2].replacen("name: old", "name: old, annotations: {shunt/split: web=1}", 1);
    let mut fixture = Fixture::new();
    hold(&mut fixture, &objects);
    assert_eq!(fixture.verdicts(CLUSTER_IP)[0], "1");
    assert_eq!(fixture.verdicts("10.96.1.13")[0], "9");
}

#[test]
fn a_change_plans_only_the_splits_that_name_its_service() {
    let mut fixture = split("old=1", "", &["1"], &["3"]);
    for (old, next, planned) in [("1", "4", &["next"][..]), ("2", "4", &["old", "web"])] {
        let objects = objects("old=1", "", &[old], &[next]).join("\n---\n");
        let touched = fixture.cluster.update(crate::source::from_yaml(&objects)).services;
        assert_eq!(touched.iter().map(|key| key.name.as_str()).collect_vec(), planned);
    }
}

#[test]
fn udp_flows_stay_only_with_services_that_have_a_share() {
    for (annotation, kept) in [("next=1,old=1", &[1, 2, 3][..]), ("old=0,next=1", &[2, 3])] {
        let objects = objects(annotation, "", &["1", "2"], &["2", "3"]);
        let objects = objects.map(|it| it.replace("{port:", "{protocol: UDP, port:"));
        let udp = hold(&mut Fixture::new(), &objects).udp;
        let (_, serving) = udp.iter().find(|(it, _)| it.port == 80).unwrap();
        let kept = kept.iter().map(|pod| samples::backend(Family::V4, *pod)).collect_vec();
        assert_eq!(serving.as_deref(), Some(&kept[..]));
    }
}

#[test]
fn the_limit_on_entries_counts_slots() {
    let mut objects = objects("old=1,next=1", "", &["1"], &["3"]);
    let ports = (1..=400).map(|port| format!("{{port: {port}}}")).join(",");
    objects[0] = objects[0].replace("{port: 80, nodePort: 30080}", &ports);
    let warnings = hold(&mut Fixture::new(), &objects).warnings;
    assert!(warnings[0].contains("over the limit of 1000000"), "{warnings:?}");
}

#[test]
fn explain_gives_the_shares_in_force() {
    let Fixture { cluster, planner, host } =
        &split("old=60,next=20,gone=20,web=0", "", &["1", "2"], &["3"]);
    let target = Target::Address(CLUSTER_IP.parse().unwrap());
    let explained = Explainer { cluster, planner, host }.explain(&Question {
        target,
        from: None,
        protocol: None,
    });
    let shares = explained.answers[0].split.iter();
    let shares = shares.map(|it| format!("{} {} {}", it.service, it.percent, it.backends));
    assert_eq!(shares.collect_vec(), ["old 75 2", "next 25 1", "gone 0 0", "web 0 0"]);
    assert!(explained.notes.iter().any(|note| note.contains("its split names gone")));
}
