use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::process::Command;

use itertools::{Itertools, iproduct};
use proptest::prelude::*;

use super::super::Iptables;
use super::super::tests::{cluster_ip, kernel};
use super::*;
use crate::config::DataplaneSettings;
use crate::dataplane::xtables::syntax::pin_list;
use crate::dataplane::xtables::testing::tamper;
use crate::dataplane::xtables::{IptablesTools, Variant, nft_generation};
use crate::dataplane::{Dataplane, Drift, leftovers};
use crate::net::Protocol;
use crate::plan::samples::{any_plan, backend, forward, plan_of, route};
use crate::plan::{Change, Frontend, Route};
use crate::testing::in_new_network;

fn started(variant: Variant, max_lists: usize, plan: &Plan) -> Iptables {
    let mut dataplane =
        Iptables::new(&IptablesTools::default(), variant, &DataplaneSettings::default());
    dataplane.families.iter_mut().for_each(|it| it.pin_store.max_lists = max_lists);
    dataplane.reconcile(plan).unwrap();
    dataplane
}

fn sticky(family: Family, id: u16, pods: impl IntoIterator<Item = u16>) -> (Frontend, Route) {
    let route = route(&format!("sticky-{id}"), forward(family, pods));
    (cluster_ip(family, id), Route { affinity: NonZeroU32::new(600), ..route })
}

/// Each pin of the client, as its set's number and the address that it dialled.
fn pins_of(client: &str) -> Vec<String> {
    let saved = String::from_utf8(Command::new("ipset").arg("save").output().unwrap().stdout);
    let pin = |line: &str| {
        let (number, member) = line.split_once(' ')?.1.split_once(&format!(" {client},"))?;
        Some(format!("{} {}", number.rsplit('-').next()?, member.split([',', ' ']).nth(1)?))
    };
    saved.unwrap().lines().filter_map(pin).sorted().collect()
}

#[test]
fn lists_go_to_ports_with_several_frontends_and_then_to_small_ones() {
    let (shared, route) = sticky(Family::V4, 1, 0..6);
    let node_port = Frontend::node_port(Family::V4, 30_000, Protocol::Tcp);
    let (large, small) = (sticky(Family::V4, 2, 0..4), sticky(Family::V4, 3, 0..3));
    let plan = plan_of([(shared, route.clone()), (node_port, route), large.clone(), small.clone()]);
    let in_sets = |max_lists| {
        let assignment = Assignment::default().next(&plan, Family::V4, max_lists);
        assignment.iter().map(|(frontend, _)| *frontend).collect_vec()
    };
    assert_eq!(in_sets(13), []);
    assert_eq!(in_sets(12), [large.0]);
    assert_eq!(in_sets(6), [large.0, small.0]);
    assert_eq!(in_sets(5), [node_port, shared, large.0]);
}

#[test]
fn pins_move_to_the_sets_and_stay_until_their_number_passes_on() {
    for (variant, family) in iproduct!(Variant::ALL, Family::ALL) {
        let client = if family == Family::V4 { "10.7.0.1" } else { "fd00:7::1" };
        let plan = |pods: &[u16]| {
            plan_of([sticky(family, 1, pods.iter().copied()), sticky(family, 2, [1, 2, 3])])
        };
        let pin = |number, id| format!("{number} {}", cluster_ip(family, id).ip);
        in_new_network(|| {
            let first = plan(&[2, 3]);
            started(variant, usize::MAX, &first);
            for (route, pod) in first.routes.values().zip([3, 2]) {
                let list = pin_list(&route.service, Protocol::Tcp, &backend(family, pod));
                std::fs::write(format!("{}/{list}", lists::FOLDER), format!("+{client}")).unwrap();
            }

            // One port moves at a start, and the other when it grows.
            let mut dataplane = started(variant, 2, &first);
            assert_eq!(pins_of(client), [pin(1, 2)]);
            let grown = plan(&[2, 3, 4]);
            dataplane.apply(&Change::between(&first, &grown), &grown).unwrap();
            assert_eq!(pins_of(client), [pin(1, 1), pin(1, 2)]);

            // After this, the numbers are not in the backends' order.
            let shifted = plan(&[1, 2, 3, 4]);
            dataplane.apply(&Change::between(&grown, &shifted), &shifted).unwrap();
            let rules = kernel(variant);
            let mut dataplane = started(variant, usize::MAX, &shifted);
            assert_eq!(kernel(variant), rules, "a restart changed the numbers");
            tamper(variant, family, "nat", "-F\n-X");
            dataplane.reconcile(&shifted).unwrap();
            assert_eq!(kernel(variant), rules, "a repair changed the numbers");
            assert_eq!(pins_of(client), [pin(1, 1), pin(1, 2)]);

            let replaced = plan(&[1, 2, 4, 5]);
            dataplane.apply(&Change::between(&shifted, &replaced), &replaced).unwrap();
            assert_eq!(pins_of(client), [pin(1, 2)]);
        });
    }
}

#[test]
fn too_many_lists_are_freed_a_few_hundred_at_a_time() {
    let plan = plan_of((0..150).map(|id| sticky(Family::V4, id, 0..10)));
    in_new_network(|| {
        started(Variant::Nft, usize::MAX, &plan);
        assert_eq!(lists::names().unwrap().len(), 1500);
        let before = nft_generation().unwrap();
        let mut dataplane = started(Variant::Nft, 100, &plan);
        // Two matches for each of 1,400 lists.
        assert_eq!(nft_generation().unwrap() - before, 6);
        assert_eq!(sets::existing(Family::V4).unwrap().len(), 16);
        // The kernel frees rules in the background, but before it loads the next.
        tamper(Variant::Nft, Family::V4, "nat", "-A INPUT -m comment --comment x");
        assert_eq!(lists::names().unwrap().len(), 100);
        assert_eq!(dataplane.drift(&plan).unwrap(), Drift::default());
    });
}

#[test]
fn sets_go_with_their_last_backend_and_in_a_clean_up() {
    let (mut settings, no_pins) = (DataplaneSettings::default(), tempfile::tempdir().unwrap());
    settings.ebpf.pin_root = no_pins.path().into();
    let [large, small] = [0..20, 0..3].map(|pods| plan_of([sticky(Family::V6, 1, pods)]));
    let count = || sets::existing(Family::V6).unwrap().len();
    in_new_network(|| {
        let mut dataplane = started(Variant::Nft, 0, &large);
        dataplane.maintain(&large).unwrap();
        assert_eq!(count(), 24);
        dataplane.apply(&Change::between(&large, &small), &small).unwrap();
        dataplane.maintain(&small).unwrap();
        assert_eq!(count(), 8);
        leftovers::remove_all(&settings).unwrap();
        assert_eq!(count(), 0);
    });
}

#[test]
fn a_kernel_without_sets_gets_lists() {
    let mut store = PinStore { max_lists: 0, ..PinStore::new(Family::V4) };
    let plan = plan_of([sticky(Family::V4, 1, 0..3)]);
    for has_sets in [true, false] {
        store.has_sets = Some(has_sets);
        assert_eq!(store.assign(&plan, &Assignment::default()).is_empty(), !has_sets);
    }
}

fn any_sticky_plans() -> impl Strategy<Value = Vec<Plan>> {
    let with_affinity = |mut plan: Plan| {
        for route in plan.routes.values_mut() {
            route.affinity = route.affinity.or(NonZeroU32::new(77));
        }
        plan
    };
    prop::collection::vec(any_plan().prop_map(with_affinity), 2..5)
}

proptest! {
    #![proptest_config(crate::testing::seeded(64))]

    #[test]
    fn lists_stay_bounded_and_numbers_distinct_and_stable(
        plans in any_sticky_plans(),
        max_lists in 0..12usize,
    ) {
        let mut old = Assignment::default();
        for plan in &plans {
            let new = old.next(plan, Family::V4, max_lists);
            prop_assert_eq!(&new.next(plan, Family::V4, max_lists), &new);
            let mut lists = BTreeSet::new();
            for (frontend, route) in plan.routes_of(Family::V4) {
                let Some(numbers) = new.get(frontend) else {
                    lists.extend(route.backends().map(|it| (&route.service, frontend.protocol, it)));
                    continue;
                };
                prop_assert!(numbers.iter().map(|(_, number)| number).all_unique());
                for backend in route.backends() {
                    let (before, now) = (old.get(frontend).and_then(|it| it.of(backend)), numbers.of(backend));
                    prop_assert!(now.is_some() && (before.is_none() || before == now));
                }
            }
            prop_assert!(lists.len() <= max_lists);
            old = new;
        }
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded(3))]

    #[test]
    fn a_restart_after_any_changes_rewrites_nothing(plans in any_sticky_plans()) {
        for variant in Variant::ALL {
            in_new_network(|| {
                let mut dataplane = started(variant, 4, &plans[0]);
                for (old, new) in plans.iter().tuple_windows() {
                    dataplane.apply(&Change::between(old, new), new).unwrap();
                }
                let (rules, last) = (kernel(variant), &plans[plans.len() - 1]);
                let mut restarted = started(variant, 4, last);
                assert_eq!(kernel(variant), rules);
                assert_eq!(restarted.drift(last).unwrap(), Drift::default());
            });
        }
    }
}
