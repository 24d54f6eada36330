use super::splits::{hold, objects};
use super::*;
use crate::plan::samples::backend;

const CLUSTER_IP: &str = "10.96.0.1:80";
const NODE_PORT: &str = "0.0.0.0:30080";

/// Ejects `pods` from `web`, latest first, before the Service is planned.
fn ejecting(pods: &[u16], policy: Policy) -> Fixture {
    let mut fixture = Fixture::with(policy);
    let out =
        |pod: &u16| Ejection { backend: backend(Family::V4, *pod), failure: Failure::Refused };
    let port = ServicePortName::new(&"default".into(), &"web".into(), &"".into());
    fixture.planner.set_ejections(&port, Family::V4, pods.iter().map(out).collect());
    fixture
}

fn everywhere() -> Policy {
    Policy { ejects: true, ..Policy::default() }
}

#[test]
fn each_pool_loses_its_latest_ejections_up_to_half() {
    let web = service("externalTrafficPolicy: Local");
    let cases: [(&[u16], &[&str], &str, &str); 5] = [
        (&[1], &["1 here", "2 here", "3", "4"], "2,3,4", "2"),
        (&[2, 1], &["1 here", "2 here", "3", "4"], "3,4", "1"),
        (&[1], &["1 here", "3", "4"], "3,4", "1"),
        (&[9, 4, 3], &["1 here", "3", "4"], "1,3", "1"),
        (&[1], &["1 here"], "1", "1"),
    ];
    for (out, endpoints, cluster, local) in cases {
        let mut fixture = ejecting(out, everywhere());
        fixture.hold(&[&web, &slice("web-1", endpoints)]);
        let [inside, _, outside] = fixture.verdicts(NODE_PORT);
        assert_eq!([inside, outside], [cluster, local], "{out:?} of {endpoints:?}");
        let pool = fixture.route(CLUSTER_IP).action.pool().unwrap();
        assert_eq!(pool.all_backends().len(), endpoints.len());
    }
}

#[test]
fn the_annotation_overrides_the_flag() {
    for (policy, annotation, slots) in [
        (Policy::default(), "", "1,2"),
        (Policy::default(), "shunt/eject: 'true'", "2"),
        (everywhere(), "shunt/eject: 'False'", "1,2"),
        (everywhere(), "shunt/eject: 'never'", "2"),
    ] {
        let mut fixture = ejecting(&[1], policy);
        fixture.hold(&[&annotated(annotation, ""), &slice("web-1", &["1", "2"])]);
        assert_eq!(fixture.verdicts(CLUSTER_IP)[0], slots, "{annotation}");
    }
}

#[test]
fn a_share_of_a_split_stays_with_its_service_while_that_can_serve() {
    for (out, slots) in [(1, "2,3"), (3, "1,2")] {
        let mut fixture = ejecting(&[out], everywhere());
        hold(&mut fixture, &objects("old=1,next=1", "", &["1", "2"], &["3"]));
        assert_eq!(fixture.verdicts(CLUSTER_IP)[0], slots);
    }
}
