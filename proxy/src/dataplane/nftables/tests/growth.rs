//! Rules and changes do not grow with the cluster. These need no kernel.

use super::*;

#[test]
fn the_rules_do_not_grow_with_the_services() {
    let table = |services| {
        let plan = plan_of((0..services).map(|host: u16| {
            let affinity = NonZeroU32::new(if host.is_multiple_of(3) { 600 } else { 0 });
            let route = route(&format!("s{host}"), forward(Family::V4, host..host + 10));
            (cluster_ip(Family::V4, host), Route { affinity, ..route })
        }));
        layout::TableContents::of(&plan, Family::V4, layout::Tags::InAddresses)
            .unwrap()
            .table(RuleOptions::plain(&DataplaneSettings::default()))
    };
    assert_eq!(table(100), table(2000));
}

#[test]
fn the_rules_do_not_grow_with_the_distinct_counts() {
    // In one shard: counts up to 17, and then every `step`th up to 400.
    let chains = |step, affinity, scheduler| {
        let counts = (1..=17).chain((18..400).step_by(step)).chain([400]);
        let plan = plan_of(counts.map(|count: u16| {
            let route = route(&format!("s{count}"), forward(Family::V4, 0..count));
            let action = with_scheduler(scheduler, &route.action);
            (cluster_ip(Family::V4, count * 32), Route { affinity, action, ..route })
        }));
        let contents = layout::TableContents::of(&plan, Family::V4, layout::Tags::InAddresses);
        contents.unwrap().table(RuleOptions::plain(&DataplaneSettings::default())).chains
    };
    for (affinity, scheduler) in itertools::iproduct!(
        [None, NonZeroU32::new(600)],
        [Scheduler::Default, Scheduler::FlowHash]
    ) {
        assert_eq!(chains(2, affinity, scheduler), chains(100, affinity, scheduler));
    }
    let picks =
        chains(2, None, Scheduler::Default).into_iter().find(|it| it.name == "service-pick-0");
    assert_eq!(picks.unwrap().rules.len(), 3 + 16);
}

#[test]
fn a_change_is_as_large_in_a_big_cluster_as_in_a_small_one() {
    let size = |services| {
        let routes = (0..services).map(|host: u16| {
            (cluster_ip(Family::V4, host), route("any", forward(Family::V4, 2..12)))
        });
        let (old, mut new) = (plan_of(routes.clone()), plan_of(routes));
        new.routes.insert(cluster_ip(Family::V4, 0), route("any", forward(Family::V4, 2..11)));
        dry_run(&old, &DataplaneSettings::default())(&Change::between(&old, &new), &new)
    };
    assert_eq!(size(100), size(2000));
}

#[test]
fn other_services_pass_the_same_rules_beside_schedulers() {
    let plain = (cluster_ip(Family::V4, 31), route("plain", forward(Family::V4, 1..=7)));
    let mut beside = scheduled(every_kind(), 0);
    beside.routes.extend([plain.clone()]);
    // The rules of `service` up to the one that leads to its shard, and that shard's.
    let path = |plan: &Plan| {
        let text = text(plan, Some(Family::V4));
        let chain = |name| text.split(&format!("chain {name} {{")).nth(1)?.split("\n\t}").next();
        let to_shard = chain("service")?.split("@service-shards").next()?.lines();
        let rules = to_shard.filter(|rule| !rule.contains("affinity"));
        Some(rules.chain(chain("service-pick-31")?.lines()).join("\n"))
    };
    assert_eq!(path(&beside).unwrap(), path(&plan_of([plain])).unwrap());
}

#[test]
fn a_change_to_a_scheduled_service_is_small_in_any_cluster() {
    for first in 0..4 {
        let size = |services: u16| {
            let plan = |pods| {
                let routes = (0..services).map(|host| {
                    let pods = forward(Family::V4, if host == 0 { 0..pods } else { 0..10 });
                    (cluster_ip(Family::V4, host), route(&format!("s{host}"), pods))
                });
                scheduled(plan_of(routes), first)
            };
            let (old, new) = (plan(100), plan(101));
            dry_run(&old, &DataplaneSettings::default())(&Change::between(&old, &new), &new)
        };
        let sizes = [size(10), size(200)];
        assert!(sizes[0] == sizes[1] && sizes[0] < 12_000, "{first}: {sizes:?}");
    }
}

/// In address order, losing the first backend would rewrite all 5,000 slots.
#[test]
fn one_backend_of_thousands_is_a_small_transaction() {
    for affinity in [None, NonZeroU32::new(600)] {
        let plan = |pods| {
            let route = Route { affinity, ..route("big", forward(Family::V4, pods)) };
            plan_of([(cluster_ip(Family::V4, 1), route)])
        };
        for (old, new) in [(1..5001, 2..5001), (2..5001, 1..5001), (1..5001, 2..5002)] {
            let (old, new) = (plan(old), plan(new));
            let change = Change::between(&old, &new);
            let bytes = dry_run(&old, &DataplaneSettings::default())(&change, &new);
            assert!((1..6000).contains(&bytes), "{bytes} bytes");
        }
    }
}
