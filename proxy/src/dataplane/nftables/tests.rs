//! Writes to the real kernel and reads back with `nft`. The lab's scenarios test packets.

mod growth;
mod pieces;

use std::collections::BTreeMap;
use std::io::Write;
use std::num::NonZeroU32;
use std::process::Command;

use itertools::Itertools;
use proptest::prelude::*;

use super::*;
use crate::net::Protocol;
use crate::plan::samples::{
    address, any_scheduled_plan, every_kind, forward, forward_to, forward_weighted, plan_of, range,
    route, scheduled, with_scheduler,
};
use crate::plan::{Action, Backend, Balancing, Frontend, Member, PodMatch, Pool, Route};
use crate::testing::{in_new_network, seeded};

/// Runs a script, and returns what it printed.
fn nft(options: &[&str], script: &str) -> String {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(script.as_bytes()).unwrap();
    let output = Command::new("nft").args(options).arg("-f").arg(file.path()).output().unwrap();
    assert!(
        output.status.success(),
        "{}: {}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// Each set and chain as nft prints it, whatever the order of their making.
fn listing() -> Vec<String> {
    let listing = nft(&[], "list ruleset");
    let objects = listing.split("table ").skip(1).flat_map(|table| {
        let (name, body) = table.split_once(" {\n").unwrap();
        let objects = body.trim_end().trim_end_matches('}').split("\n\n");
        objects.map(move |object| format!("{name}: {}", object.trim()))
    });
    // Its element comes and goes.
    objects.filter(|object| !object.contains("set heartbeat")).sorted().collect()
}

fn tables() -> TableWriter {
    TableWriter::open(RuleOptions::plain(&DataplaneSettings::default())).unwrap()
}

fn written(plan: &Plan) -> TableWriter {
    let mut tables = tables();
    tables.reconcile(plan).unwrap();
    tables
}

fn listing_of(plan: &Plan) -> Vec<String> {
    in_new_network(|| {
        written(plan);
        listing()
    })
}

fn generation() -> u32 {
    NftSocket::open().unwrap().generation().unwrap()
}

fn text(plan: &Plan, family: Option<Family>) -> String {
    render(plan, &DataplaneSettings::default(), family)
}

fn cluster_ip(family: Family, host: u16) -> Frontend {
    Frontend { ip: address(family, 96, host), port: 80, protocol: Protocol::Tcp }
}

#[test]
fn every_kind_of_route_renders() {
    insta::assert_snapshot!("ipv4", text(&every_kind(), Some(Family::V4)));
    insta::assert_snapshot!("ipv6", text(&every_kind(), Some(Family::V6)));
}

#[test]
fn nft_loads_from_the_text_what_netlink_loads() {
    let pod_matches: [fn(Family) -> Option<PodMatch>; 5] = [
        |family| Some(PodMatch::Source(range(family, 244, 0, 13))),
        |family| Some(PodMatch::Source(range(family, 244, 1, 0))),
        |_| Some(PodMatch::Link("cbr0".into())),
        |_| Some(PodMatch::LinkPrefix("veth".into())),
        |_| None,
    ];
    for (first, pods) in pod_matches.into_iter().enumerate() {
        let mut plan = every_kind();
        for (family, seconds) in itertools::iproduct!(Family::ALL, [0, 600]) {
            let large = route(&format!("large-{seconds}"), forward(family, 0..17));
            let large = Route { affinity: NonZeroU32::new(seconds.into()), ..large };
            plan.routes.insert(cluster_ip(family, 1000 + seconds), large);
        }
        let mut plan = scheduled(plan, first);
        plan.families.iter_mut().for_each(|(family, shared)| shared.pods = pods(*family));
        let v4 = plan.families.get_mut(&Family::V4).unwrap();
        v4.localhost_node_ports = v4.pods.as_ref().and("127.0.0.0/8".parse().ok());
        let from_text = in_new_network(|| {
            nft(&["--check"], &text(&plan, None));
            nft(&[], &text(&plan, None));
            listing()
        });
        assert_eq!(listing_of(&plan).join("\n"), from_text.join("\n"));
    }
}

#[test]
fn tables_that_come_to_rely_on_a_gate_equal_those_that_always_did() {
    let plan = scheduled(every_kind(), 0);
    let wanted = listing_of(&plan);
    for is_tampered_with in [false, true] {
        in_new_network(|| {
            let mut writer = tables();
            writer.set_gated(false);
            writer.reconcile(&plan).unwrap();
            assert_ne!(listing(), wanted);
            if is_tampered_with {
                nft(&[], "delete table ip6 shunt");
            }
            writer.write_gated(true, &plan).unwrap();
            assert_eq!(listing(), wanted);
            assert!(writer.passes_audit());
        });
    }
}

#[test]
fn a_restart_writes_nothing_and_a_repair_keeps_the_pins() {
    in_new_network(|| {
        let plan = every_kind();
        written(&plan);
        nft(&[], "add element ip shunt pins { 10.7.0.1 . 1.2.3.4 timeout 1h : 10.244.0.1 }");
        let before = generation();
        assert_eq!(written(&plan).drift(&plan).unwrap(), Drift::default());
        assert_eq!(generation(), before);

        nft(&[], "flush table ip shunt");
        written(&plan);
        assert!(nft(&[], "list map ip shunt pins").contains("10.7.0.1 . 1.2.3.4"));
    });
}

#[test]
fn any_one_thing_that_is_changed_is_noticed_and_repaired() {
    in_new_network(|| {
        let mut plan = every_kind();
        plan.families.remove(&Family::V6);
        plan.routes.retain(|frontend, _| frontend.family() == Family::V4);
        let mut tables = written(&plan);
        let right = listing();
        let mut tamper = |script: &str| {
            nft(&[], script);
            assert!(!tables.passes_audit(), "{script} passed the audit");
            assert!(!tables.drift(&plan).unwrap().is_empty(), "{script} went unnoticed");
            tables.reconcile(&plan).unwrap();
            assert!(tables.passes_audit(), "after {script}");
            assert_eq!(listing(), right, "after {script}");
            assert_eq!(tables.drift(&plan).unwrap(), Drift::default(), "after {script}");
        };

        let contents =
            layout::TableContents::of(&plan, Family::V4, layout::Tags::InAddresses).unwrap();
        for id in contents.use_counts.all_sets() {
            let set = id.definition(Family::V4);
            if let Some(element) = contents.elements(id).last() {
                let element = set.element_text(element, Family::V4);
                tamper(&format!("delete element ip shunt {} {{ {element} }}", set.name));
            }
        }
        for chain in contents.table(RuleOptions::plain(&DataplaneSettings::default())).chains {
            let rules = nft(&["--handle"], &format!("list chain ip shunt {}", chain.name));
            let (_, handle) = rules.rsplit_once("# handle ").unwrap();
            let handle = handle.lines().next().unwrap();
            tamper(&format!("delete rule ip shunt {} handle {handle}", chain.name));
        }
        for script in [
            "flush ruleset",
            "flush chain ip shunt output; delete chain ip shunt output",
            "add table ip shunt { flags dormant; }",
            "add table ip6 shunt",
            "add chain ip shunt prerouting { policy drop; }",
            "add chain ip shunt theirs { type filter hook input priority 0; }",
            "add chain ip shunt theirs; add rule ip shunt theirs goto service",
            "add set ip shunt theirs { type ipv4_addr; }",
            "insert rule ip shunt service tcp dport { 1, 2 } drop",
            "insert rule ip shunt service jump { drop; }",
            "add element ip shunt nodeport-addresses { 10.9.9.9 }",
            "add element ip shunt service-shards { 0.0.0.30 : drop }",
            "add element ip shunt nodeport-addresses { * }",
            "delete element ip shunt nodeport-backends { tcp . 30001 . 0 }
             add element ip shunt nodeport-backends { tcp . 30001 . 0 : 10.9.9.9 . 1 }",
        ] {
            tamper(script);
        }
    });
}

#[test]
fn another_table_is_neither_drift_nor_removed() {
    in_new_network(|| {
        let (plan, settings) = (every_kind(), DataplaneSettings::default());
        let mut tables = written(&plan);
        nft(&[], "add table ip theirs; add chain ip theirs service; add table ip6 kube-proxy");
        assert_eq!(tables.drift(&plan).unwrap(), Drift::default());
        for _ in 0..2 {
            remove_kube_proxy(&settings).unwrap();
            remove_ours(&settings).unwrap();
        }
        assert_eq!(nft(&[], "list tables"), "table ip theirs\n");
    });
}

#[test]
fn tampering_just_before_a_change_is_still_noticed() {
    in_new_network(|| {
        let (old, mut new) = (every_kind(), every_kind());
        new.routes.insert(cluster_ip(Family::V4, 99), route("new", forward(Family::V4, [1])));
        let mut tables = written(&old);
        nft(&[], "flush set ip6 shunt hairpins");
        tables.apply(&Change::between(&old, &new), &new).unwrap();
        let drift = tables.drift(&new).unwrap();
        let first = "IPv6 nftables set hairpins lacks fd00:f4::1 . fd00:f4::1";
        assert_eq!(drift.examples.first().map(String::as_str), Some(first));
    });
}

#[test]
fn a_large_table_is_checked_while_changes_go_on() {
    in_new_network(|| {
        let plan = |first| {
            let pods = forward(Family::V4, first..first + 2000);
            plan_of([(cluster_ip(Family::V4, 1), route("big", pods))])
        };
        let plans = [plan(0), plan(1)];
        let mut steps = plans.iter().cycle().tuple_windows();
        let mut tables = written(&plans[0]);
        let mut check_after = |script: &str| {
            nft(&[], script);
            let mut drift = Drift::default();
            for (step, (old, new)) in steps.by_ref().enumerate() {
                tables.apply(&Change::between(old, new), new).unwrap();
                if step == 0 {
                    tables.start_audit().unwrap();
                    assert!(tables.is_auditing() && !tables.are_small());
                }
                drift = tables.finish_check(new).unwrap();
                if !tables.is_auditing() {
                    break;
                }
            }
            drift.examples
        };
        assert_eq!(check_after("add table ip theirs"), [""; 0]);
        let stray = "10.96.0.33 . tcp . 80 . 0 : 10.9.9.9 . 1";
        assert_eq!(
            check_after(&format!("add element ip shunt service-backends-1 {{ {stray} }}")),
            [format!("IPv4 nftables set service-backends-1 has a stray {stray}")]
        );
    });
}

#[test]
fn a_missing_turn_or_a_changed_rotation_is_noticed_and_repaired() {
    in_new_network(|| {
        let web = (cluster_ip(Family::V4, 1), route("web", forward(Family::V4, 1..=3)));
        let plan = scheduled(plan_of([web]), 0);
        let (mut tables, right) = (written(&plan), listing());
        let text = text(&plan, Some(Family::V4));
        let name = |prefix| text.split_whitespace().rfind(|it| it.starts_with(prefix)).unwrap();
        for (kind, name) in [("map", name("turns-")), ("chain", name("rotation-"))] {
            nft(&[], &format!("flush {kind} ip shunt {name}"));
            assert!(!tables.drift(&plan).unwrap().is_empty(), "{name} went unnoticed");
            tables.reconcile(&plan).unwrap();
            assert_eq!(listing(), right);
        }
    });
}

#[test]
fn a_service_larger_than_one_message_is_written_changed_and_read_back() {
    in_new_network(|| {
        let plan =
            |pods| plan_of([(cluster_ip(Family::V6, 1), route("big", forward(Family::V6, pods)))]);
        let (old, new) = (plan(0..3000), plan(1..3002));
        written(&old).apply(&Change::between(&old, &new), &new).unwrap();
        let map = nft(&[], "list map ip6 shunt service-backends-1");
        assert_eq!(map.matches(" . 8080").count(), 3001);
        assert_eq!(tables().drift(&new).unwrap(), Drift::default());
    });
}

#[test]
fn affinity_tells_two_ports_of_one_address_apart() {
    // Enough backends for the slots to leave address order.
    let ips = (1..=20).map(|pod| address(Family::V4, 244, pod));
    let action = forward_to(ips.clone().flat_map(|ip| [1, 2].map(|port| Backend { ip, port })));
    let sticky = Route { affinity: NonZeroU32::new(1), ..route("twins", action) };
    let text = text(&plan_of([(cluster_ip(Family::V4, 1), sticky)]), Some(Family::V4));
    for ip in ips {
        let entry = |port| text.lines().find(|line| line.ends_with(&format!(" : {ip} . {port},")));
        assert!(entry(1).unwrap().contains(&format!("80 . {ip} : ")));
        let (tag, _) =
            entry(2).unwrap().split_once("80 . 240.").unwrap().1.split_once(' ').unwrap();
        for tag in [ip.to_string(), format!("240.{tag}")] {
            assert_eq!(text.matches(&format!(" : {tag},")).count(), 1, "slots that hold {tag}");
        }
    }
}

#[test]
fn a_backend_fills_as_many_slots_as_its_weight() {
    let action = forward_weighted(Family::V4, [3, 0, 1]);
    let text = text(&plan_of([(cluster_ip(Family::V4, 1), route("split", action))]), None);
    assert_eq!(
        [1, 2, 3].map(|pod| text.matches(&format!("10.244.0.{pod} . 8080")).count()),
        [3, 0, 1]
    );
    assert!(text.contains("numgen random mod 4 "));
}

#[test]
fn a_start_over_slots_in_address_order_reorders_them_and_keeps_the_pins() {
    in_new_network(|| {
        let sticky =
            Route { affinity: NonZeroU32::new(600), ..route("s", forward(Family::V4, 0..40)) };
        let plan = plan_of([(cluster_ip(Family::V4, 1), sticky)]);
        written(&plan);
        nft(&[], "add element ip shunt pins { 10.7.0.1 . 1.2.3.4 timeout 1h : 10.244.0.1 }");
        let slots = || nft(&[], "list map ip shunt service-candidates");
        let right = slots();
        let in_order =
            (0..40).map(|slot| format!("10.96.0.1 . tcp . 80 . {slot} : 10.244.0.{slot}"));
        let in_order = in_order.format(", ");
        nft(&[], "flush map ip shunt service-candidates");
        nft(&[], &format!("add element ip shunt service-candidates {{ {in_order} }}"));
        assert_ne!(slots(), right);

        written(&plan);
        assert_eq!(slots(), right);
        assert!(nft(&[], "list map ip shunt pins").contains("10.7.0.1 . 1.2.3.4"));
    });
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn changes_one_by_one_end_as_one_full_sync(plans in prop::collection::vec(any_scheduled_plan(), 1..6)) {
        let empty = plan_of([]);
        let last = &plans[plans.len() - 1];
        let (stepwise, emptied) = in_new_network(|| {
            let mut tables = written(&empty);
            for (old, new) in [&empty].into_iter().chain(&plans).tuple_windows() {
                tables.apply(&Change::between(old, new), new).unwrap();
                assert_eq!(self::tables().drift(new).unwrap(), Drift::default());
                assert!(tables.passes_audit());
            }
            let stepwise = listing();
            tables.apply(&Change::between(last, &empty), &empty).unwrap();
            (stepwise, listing())
        });
        prop_assert_eq!(stepwise, listing_of(last));
        prop_assert_eq!(emptied, listing_of(&empty));
    }

    /// Only a part of such a pool's slots is looked at. Some have weights, or share an address.
    #[test]
    fn so_do_changes_to_a_large_pool(
        toggled in prop::collection::vec((0..80u16, prop_oneof![9 => Just(1u16), 1 => Just(2)], 1..3u32), 1..8),
        first_scheduler in 0..5usize,
    ) {
        let backend = |pod, port| Backend { ip: address(Family::V4, 244, pod), port };
        let mut weights = BTreeMap::from_iter((0..63).map(|pod| (backend(pod, 1), 1)));
        let plan = |weights: &BTreeMap<Backend, u32>| {
            let members = weights.iter().map(|(to, weight)| Member { weight: *weight, ..Member::serving(*to) });
            let routes = [0, 600].map(|seconds| {
                let name = format!("s{seconds}");
                let id = route(&name, forward(Family::V4, [1])).action.pool().unwrap().id.clone();
                let pool = Pool::new(id, Balancing::default(), members.clone().collect()).unwrap();
                let route = route(&name, Action::Forward(pool.into()));
                (cluster_ip(Family::V4, seconds), Route { affinity: NonZeroU32::new(seconds.into()), ..route })
            });
            if first_scheduler < 4 { scheduled(plan_of(routes), first_scheduler) } else { plan_of(routes) }
        };
        in_new_network(|| {
            let mut old = plan(&weights);
            let mut tables = written(&old);
            for &(pod, port, weight) in &toggled {
                if weights.remove(&backend(pod, port)).is_none() {
                    weights.insert(backend(pod, port), weight);
                }
                let new = plan(&weights);
                tables.apply(&Change::between(&old, &new), &new).unwrap();
                old = new;
            }
            assert_eq!(self::tables().drift(&old).unwrap(), Drift::default());
        });
    }

    #[test]
    fn a_start_over_any_rules_ends_as_a_start_over_none(
        old in any_scheduled_plan(),
        new in any_scheduled_plan(),
    ) {
        let adopted = in_new_network(|| {
            written(&old);
            written(&new);
            listing()
        });
        prop_assert_eq!(adopted, listing_of(&new));
    }
}
