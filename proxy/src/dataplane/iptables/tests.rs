use std::collections::BTreeSet;
use std::net::Ipv6Addr;
use std::num::NonZeroU32;

use itertools::{Itertools, iproduct};
use proptest::prelude::*;

use super::*;
use crate::dataplane::xtables::syntax;
use crate::dataplane::xtables::testing::{listing, restore, tamper};
use crate::net::Protocol;
use crate::plan::samples::{
    address, any_plan, backend, every_kind, forward, forward_to, forward_weighted, plan_of, range,
    route, with_scheduler,
};
use crate::plan::{Action, Backend, Frontend, PodMatch, Route, ServicePortName};
use crate::testing::in_new_network;

fn started(variant: Variant, plan: &Plan) -> Iptables {
    let mut dataplane =
        Iptables::new(&IptablesTools::default(), variant, &DataplaneSettings::default());
    dataplane.reconcile(plan).unwrap();
    dataplane
}

pub(super) fn kernel(variant: Variant) -> Vec<Vec<String>> {
    let tables = iproduct!(Family::ALL, ["nat", "filter"]);
    tables.map(|(family, table)| listing(variant, family, table)).collect()
}

/// What a shunt that has just started finds wrong: it knows nothing but the kernel and the plan.
fn fresh_drift(variant: Variant, written_by: Iptables, plan: &Plan) -> Drift {
    let mut fresh = Iptables::new(&IptablesTools::default(), variant, &written_by.settings);
    for (fresh, written) in fresh.families.iter_mut().zip(written_by.families) {
        fresh.layout = written.layout;
    }
    fresh.drift(plan).unwrap()
}

fn with_localhost(mut plan: Plan) -> Plan {
    let v4 = plan.families.get_mut(&Family::V4).unwrap();
    v4.localhost_node_ports = "127.0.0.0/8".parse().ok();
    plan
}

pub(super) fn cluster_ip(family: Family, host: u16) -> Frontend {
    Frontend { ip: address(family, 96, host), port: 80, protocol: Protocol::Tcp }
}

/// Enough frontends, ports and backends for every tree to branch.
fn crowded() -> Plan {
    plan_of(iproduct!(Family::ALL, 0..60u16).flat_map(|(family, id)| {
        let action = if id % 2 == 0 { forward(family, 0..id) } else { Action::Reject };
        let action = if id == 0 { forward(family, 0..600) } else { action };
        let protocol = Protocol::ALL[usize::from(id % 3)];
        let frontends = [
            cluster_ip(family, 1000 + id * 7),
            Frontend { port: 1 + id * 300, protocol, ..cluster_ip(family, 1) },
            Frontend::node_port(family, 30_000 + id * 5, protocol),
        ];
        frontends.map(|frontend| (frontend, route("many", action.clone())))
    }))
}

#[test]
fn every_kind_of_route_renders() {
    let plan = with_localhost(every_kind());
    for family in Family::ALL {
        let batch = render(&plan, &DataplaneSettings::default(), Some(family));
        insta::assert_snapshot!(family.name(), batch);
        for variant in Variant::ALL {
            in_new_network(|| restore(variant, family, &["--test"], &batch));
        }
    }
}

#[test]
fn pins_are_kept_under_kube_proxys_names() {
    let service =
        ServicePortName { namespace: "shop".into(), name: "cart".into(), port: "http".into() };
    let backend = Backend { ip: [10, 244, 0, 7].into(), port: 8080 };
    assert_eq!(syntax::pin_list(&service, Protocol::Tcp, &backend), "KUBE-SEP-VX2REXRDAUK3HYOL");
}

#[test]
fn one_backend_of_thousands_changes_tens_of_rules() {
    let plan =
        |pods| plan_of([(cluster_ip(Family::V4, 1), route("big", forward(Family::V4, pods)))]);
    let (old, new) = (plan(1..5000), plan(2..5000));
    let options = Options::usual(&DataplaneSettings::default());
    let mut layout = Layout::of(&old, Family::V4, options).unwrap();
    let [nat, _] = layout.edits(&Change::between(&old, &new), &new, None);
    let rules = nat.write.iter().join("").lines().count();
    assert!((1..80).contains(&rules), "{rules} rules");
}

/// Follows the rendered rules, and gives the chance of each DNAT rule.
fn chances(action: Action) -> Vec<f64> {
    let plan = plan_of([(cluster_ip(Family::V4, 1), route("big", action))]);
    let batch = render(&plan, &DataplaneSettings::default(), None);
    let mut pending =
        vec![(route::entry_name((&cluster_ip(Family::V4, 1)).into()).to_string(), 1.0)];
    let mut chances = Vec::new();
    while let Some((chain, mut left)) = pending.pop() {
        let start = format!("-A {chain} ");
        for rule in batch.lines().filter(|rule| rule.starts_with(&start) && !rule.contains("MASQ"))
        {
            let after = |option| rule.split(' ').skip_while(|word| *word != option).nth(1);
            let number = |option| after(option).map_or(1.0, |text| text.parse::<f64>().unwrap());
            let chance = left * number("--probability") / number("--every");
            left -= chance;
            match after("-g") {
                Some(below) => pending.push((below.to_owned(), chance)),
                None => chances.push(chance),
            }
        }
    }
    chances
}

#[test]
fn split_backends_keep_even_chances() {
    let chances = chances(forward(Family::V4, (0..700).chain([5000]).chain(9000..9040)));
    assert_eq!(chances.len(), 741);
    assert!(chances.iter().all(|chance| (chance * 741.0 - 1.0).abs() < 1e-5));
}

#[test]
fn round_robin_gives_each_slot_an_equal_turn() {
    for count in [1, 4, 32, 33, 307] {
        let turns = chances(with_scheduler(Scheduler::RoundRobin, &forward(Family::V4, 0..count)));
        assert_eq!(turns.len(), usize::from(count));
        assert!(turns.iter().all(|turn| (turn * f64::from(count) - 1.0).abs() < 1e-9));
    }
}

#[test]
fn a_backend_has_one_rule_whose_chance_follows_its_weight() {
    for weights in [vec![5, 95], Vec::from_iter(1..=40)] {
        let total = f64::from(weights.iter().sum::<u32>());
        let chances = chances(forward_weighted(Family::V4, weights.clone()));
        let found = chances.iter().map(|chance| (chance * total).round() as u32).sorted();
        assert_eq!(found.collect_vec(), weights);
    }
}

#[test]
fn the_kernel_prints_every_rule_as_it_was_written() {
    let mut awkward = with_localhost(every_kind());
    let compatible = Ipv6Addr::from_bits(0x0102_0304).into();
    let route = Route {
        allowed_sources: Some(["::/0".parse().unwrap()].into()),
        ..route("odd", forward_to([Backend { ip: compatible, port: 1 }]))
    };
    awkward
        .routes
        .insert(Frontend { ip: compatible, port: 65_535, protocol: Protocol::Udp }, route);
    // One chance in 4,096 is a tie at the eleventh decimal.
    let tie = super::tests::route("tie", forward(Family::V4, (0..1).chain(4096..8191)));
    awkward.routes.insert(cluster_ip(Family::V4, 99), tie);
    for family in Family::ALL {
        let action = with_scheduler(Scheduler::RoundRobin, &forward_weighted(family, [30, 7]));
        let route = Route { affinity: NonZeroU32::new(9), ..super::tests::route("turns", action) };
        awkward.routes.insert(cluster_ip(family, 98), route);
    }
    let mut plans = vec![awkward, crowded()];
    let links = [
        Some(PodMatch::Link("br0".into())),
        Some(PodMatch::LinkPrefix("veth".into())),
        Some(PodMatch::LinkPrefix("fifteen-letters".into())),
        None,
    ];
    plans.extend(links.map(|pods| {
        let mut plan = every_kind();
        plan.families.values_mut().for_each(|family| family.pods = pods.clone());
        plan
    }));
    for variant in Variant::ALL {
        in_new_network(|| {
            for plan in &plans {
                assert_eq!(fresh_drift(variant, started(variant, plan), plan), Drift::default());
            }
        });
    }
}

#[test]
fn the_deepest_layout_fits_the_kernels_jump_stack() {
    let stairs = || (0..16).flat_map(|step| (1..4u128).map(move |digit| digit << (4 * step)));
    let ips = || stairs().map(|bits| Ipv6Addr::from_bits(0xfd << 120 | bits).into()).sorted();
    let backends = forward_to(ips().map(|ip| Backend { ip, port: 80 }));
    let route = Route {
        allowed_sources: Some([range(Family::V6, 7, 0, 8)].into()),
        outside: Some(Action::Drop),
        ..route("deep", backends)
    };
    let frontend = |ip| Frontend { ip, port: 80, protocol: Protocol::Tcp };
    // With affinity, the port has too many backends for lists.
    let more = (0..1000).map(|pod| backend(Family::V6, pod));
    let action = forward_to(route.action.backends().iter().copied().chain(more).sorted());
    let sticky = Route { affinity: NonZeroU32::new(9), action, ..route.clone() };
    let mut plan = plan_of(ips().map(|ip| (frontend(ip), route.clone())));
    in_new_network(|| drop(started(Variant::Nft, &plan)));
    plan.routes.extend(ips().take(1).map(|ip| (frontend(ip), sticky.clone())));
    in_new_network(|| drop(started(Variant::Nft, &plan)));
}

#[test]
fn a_restart_writes_nothing_and_a_change_keeps_pins() {
    let sticky =
        |pods| Route { affinity: NonZeroU32::new(600), ..route("s", forward(Family::V4, pods)) };
    let frontend = cluster_ip(Family::V4, 1);
    let (old, new) = (plan_of([(frontend, sticky(1..3))]), plan_of([(frontend, sticky(1..4))]));
    let kept = &old.routes[&frontend];
    let list = syntax::pin_list(&kept.service, Protocol::Tcp, &kept.action.backends()[0]);
    let list = format!("/proc/thread-self/net/xt_recent/{list}");
    for variant in Variant::ALL {
        in_new_network(|| {
            started(variant, &old);
            std::fs::write(&list, "+10.7.0.1").unwrap();
            // A rule that is written again loses its packet count.
            let counted =
                format!("-R {} 1 -c 7 7 {}", "KUBE-MARK-MASQ", xtables::names::mark_packet(0x4000));
            tamper(variant, Family::V4, "nat", &counted);
            let mut dataplane = started(variant, &old);
            let counts = restore(
                variant,
                Family::V4,
                &["--noflush"],
                "*nat\n-v -S KUBE-MARK-MASQ\nCOMMIT\n",
            );
            assert!(counts.contains("-c 7 7"), "{counts}");

            dataplane.apply(&Change::between(&old, &new), &new).unwrap();
            assert!(std::fs::read_to_string(&list).unwrap().contains("10.7.0.1"));
        });
    }
}

#[test]
fn any_deleted_rule_or_chain_is_found_and_repaired() {
    let mut plan = with_localhost(plan_of([
        (cluster_ip(Family::V4, 1), route("web", forward(Family::V4, 1..3))),
        (cluster_ip(Family::V4, 2), route("empty", Action::Reject)),
    ]));
    plan.families.remove(&Family::V6);
    in_parallel(iproduct!(Variant::ALL, ["nat", "filter"]), |(variant, table)| {
        in_new_network(|| {
            let mut dataplane = started(variant, &plan);
            let chains = |rules: Vec<String>| BTreeSet::from_iter(rules);
            let right = listing(variant, Family::V4, table);
            let rules = right.iter().filter_map(|line| line.strip_prefix("-A "));
            let damages = rules.map(|rule| format!("-D {rule}")).chain(["-F\n-X".to_owned()]);
            for damage in damages {
                assert_eq!(dataplane.drift(&plan).unwrap(), Drift::default());
                tamper(variant, Family::V4, table, &damage);
                assert!(!dataplane.drift(&plan).unwrap().is_empty(), "{variant} missed {damage}");
                dataplane.reconcile(&plan).unwrap();
            }
            assert_eq!(chains(listing(variant, Family::V4, table)), chains(right));
        });
    });
}

#[test]
fn a_rule_swapped_for_one_of_equal_size_is_found() {
    let plan = plan_of([]);
    for (variant, checks) in [(Variant::Nft, 1), (Variant::Legacy, 20)] {
        in_new_network(|| {
            let mut dataplane = started(variant, &plan);
            assert_eq!(dataplane.drift(&plan).unwrap(), Drift::default());
            tamper(variant, Family::V4, "nat", "-R KUBE-MARK-MASQ 1 -j MARK --set-xmark 0x1/0x1");
            assert!((0..checks).any(|_| !dataplane.drift(&plan).unwrap().is_empty()));
            assert!(!dataplane.drift(&plan).unwrap().is_empty(), "it was found only once");
        });
    }
}

#[test]
fn a_check_beside_changes_finds_only_what_others_did_to_a_large_table() {
    let plan = |hosts: std::ops::Range<u16>, pods| {
        let action = forward(Family::V4, 0..pods);
        plan_of(hosts.map(|host| (cluster_ip(Family::V4, host), route("many", action.clone()))))
    };
    let (old, new) = (plan(0..600, 3), plan(20..620, 3));
    let victim = route::entry_name((&cluster_ip(Family::V4, 300)).into());
    let finish = |dataplane: &mut Iptables| {
        while dataplane.families.iter().any(|it| it.writer.is_reading()) {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        dataplane.finish_check(&new).unwrap()
    };
    in_new_network(|| {
        let mut dataplane = started(Variant::Nft, &old);
        tamper(Variant::Nft, Family::V4, "nat", "-N OTHER");
        assert_eq!(dataplane.start_check(&old).unwrap(), Drift::default());
        dataplane.apply(&Change::between(&old, &new), &new).unwrap();
        assert_eq!(finish(&mut dataplane), Drift::default());

        for damage in [format!("-R {victim} 1 -j ACCEPT"), "-F OUTPUT".into()] {
            tamper(Variant::Nft, Family::V4, "nat", &damage);
            dataplane.start_check(&new).unwrap();
            assert_eq!(finish(&mut dataplane).count, 1, "{damage}");
            dataplane.reconcile(&new).unwrap();
            assert_eq!(dataplane.drift(&new).unwrap(), Drift::default());
        }
    });
}

/// Takes the kernel from an empty plan through `plans` and back, a change at a time.
fn changes_equal_full_syncs(plans: &[Plan]) {
    let empty = plan_of([]);
    in_parallel(Variant::ALL, |variant| {
        in_new_network(|| {
            let mut dataplane = started(variant, &empty);
            let base = kernel(variant);
            let mut current = &empty;
            for plan in plans {
                dataplane.apply(&Change::between(current, plan), plan).unwrap();
                current = plan;
            }
            let full_sync = in_new_network(|| {
                started(variant, current);
                kernel(variant)
            });
            assert_eq!(kernel(variant), full_sync);
            dataplane.apply(&Change::between(current, &empty), &empty).unwrap();
            assert_eq!(kernel(variant), base);
        });
    });
}

#[test]
fn changes_that_reshape_the_trees_equal_a_full_sync() {
    let thinned = |step| plan_of(crowded().routes.into_iter().step_by(step));
    changes_equal_full_syncs(&[thinned(9), crowded(), thinned(2), thinned(3)]);
}

#[test]
fn batches_of_thousands_of_chains_equal_a_full_sync() {
    let service = |host| (cluster_ip(Family::V4, host), route("many", Action::Reject));
    changes_equal_full_syncs(&[plan_of((0..1600).map(service))]);
}

proptest! {
    #![proptest_config(crate::testing::seeded(4))]

    #[test]
    fn any_changes_equal_a_full_sync(plans in prop::collection::vec(any_plan(), 2..5)) {
        changes_equal_full_syncs(&plans);
    }
}
