use super::*;
use crate::config::NodePortAddress::{self, All, Localhost, Primary};

fn range(text: &str) -> NodePortAddress {
    NodePortAddress::Range(text.parse().unwrap())
}

#[test]
fn node_ports_answer_within_the_listed_addresses() {
    let everywhere = "10.1.0.1 192.168.0.1 fd00:1::1";
    for (listed, addresses, localhost, health) in [
        (vec![], everywhere, Some("127.0.0.0/8"), "0.0.0.0 ::"),
        (vec![All, Primary], everywhere, Some("127.0.0.0/8"), "0.0.0.0 ::"),
        (vec![Primary], "10.1.0.1 fd00:1::1", None, "10.1.0.1 ::"),
        (vec![Localhost], "", Some("127.0.0.0/8"), "127.0.0.1 ::1"),
        (vec![range("192.168.0.0/16"), range("fd00:2::/64")], "192.168.0.1", None, "192.168.0.1"),
        (vec![range("127.0.0.1/32")], "fd00:1::1", Some("127.0.0.1/32"), "127.0.0.1 ::"),
    ] {
        let policy = Policy {
            node_port_addresses: listed.clone(),
            localhost_node_ports: true,
            ..Policy::default()
        };
        let mut fixture = Fixture::with(policy);
        fixture.hold(&[]);
        let families = &fixture.planner.plan().families;
        assert_eq!(
            families.values().flat_map(|it| &it.node_port_addresses).join(" "),
            addresses,
            "{listed:?}"
        );
        assert_eq!(
            families[&Family::V4].localhost_node_ports,
            localhost.map(|it| it.parse().unwrap())
        );
        assert_eq!(families[&Family::V6].localhost_node_ports, None);
        assert_eq!(fixture.planner.health_addresses().iter().join(" "), health, "{listed:?}");
    }
}

#[test]
fn a_new_zone_or_pod_range_takes_effect_and_a_deleted_node_changes_nothing() {
    let mut fixture =
        Fixture::with(Policy { detect_local: DetectLocal::NodeCidr, ..Policy::default() });
    let objects = [service(""), slice("web-1", &["1 zone=east", "2 zone=west"])].join("\n---\n");
    fixture.hold(&[&objects]);
    assert_eq!(fixture.verdicts("10.96.0.1")[0], "1");

    let moved = NODE.replace("east", "west").replace("10.244.1.0", "10.244.2.0");
    assert!(fixture.hold(&[&objects, &moved]).families_changed);
    assert_eq!(fixture.verdicts("10.96.0.1")[0], "2");
    let pods = Vec::from_iter(fixture.planner.plan().families.values().map(|it| it.pods.clone()));
    assert_eq!(pods, [Some(PodMatch::Source("10.244.2.0/24".parse().unwrap())), None]);

    let outcome = fixture.update(crate::source::from_yaml(&objects));
    assert!(outcome.change.is_empty() && !outcome.families_changed);
}
