//! The compiler against a strict model of the kernel. [`in_guest`] has the real one.

mod in_guest;

use std::num::NonZeroU32;

use proptest::prelude::*;

use super::edits::{Edit, Edits};
use super::state::{AddressState, Server, State};
use super::*;
use crate::dataplane::xtables;
use crate::net::Protocol;
use crate::plan::samples::{
    address, any_plan, every_kind, forward, forward_weighted, plan_of, route, with_scheduler,
};
use crate::plan::{FrontendKind, Route};

fn full_state(plan: &Plan) -> State {
    compile::full_state(plan, &DataplaneSettings::default())
}

fn edits_between(old: &Plan, new: &Plan) -> Edits {
    let change = Change::between(old, new);
    let (before, after) = compile::touched(&change, new, &DataplaneSettings::default());
    Edits::between(&before, &after)
}

fn steps(edits: &Edits) -> Vec<String> {
    edits.iter().map(Edit::to_string).collect()
}

fn at(block: u8, port: u16, protocol: Protocol) -> Frontend {
    Frontend { ip: address(Family::V4, block, 1), port, protocol }
}

/// Panics where the kernel would refuse. Destinations drain at once.
fn carry_out(state: &mut State, edit: &Edit) {
    fn change_serving(state: &mut State, server: &Frontend, backend: &Backend, add: bool) -> bool {
        let server = state.servers.get_mut(server).expect("no such server");
        let mut serving = BTreeSet::from_iter(server.serving.iter().copied());
        let changed = if add { serving.insert(*backend) } else { serving.remove(backend) };
        server.serving = serving.into_iter().collect();
        changed
    }
    let mut change_address = |ip, change: fn(AddressState) -> AddressState| {
        let old = state.addresses.remove(ip).unwrap_or_default();
        let new = change(old);
        state.addresses.extend((new != AddressState::default()).then_some((*ip, new)));
        old != new
    };
    let had_effect = match edit {
        Edit::Bind(ip) => {
            change_address(ip, |it| AddressState { bound: true, local: !it.bound, ..it })
        }
        Edit::Unbind(ip) => {
            change_address(ip, |it| AddressState { bound: false, local: false, ..it })
        }
        Edit::RemoveLocalRoute(ip) => change_address(ip, |it| AddressState { local: false, ..it }),
        Edit::Steer(ip) => change_address(ip, |it| AddressState { steered: true, ..it }),
        Edit::Unsteer(ip) => change_address(ip, |it| AddressState { steered: false, ..it }),
        Edit::Route(ip) => change_address(ip, |it| AddressState { routed: true, ..it }),
        Edit::Unroute(ip) => change_address(ip, |it| AddressState { routed: false, ..it }),
        Edit::Create(object) => state.base_objects.insert(*object),
        Edit::Destroy(object) => state.base_objects.remove(object),
        Edit::AddEntry(entry) => state.entries.insert(*entry),
        Edit::RemoveEntry(entry) => state.entries.remove(entry),
        Edit::AddServer(frontend, options) => {
            let server = Server::without_destinations(*options.clone());
            state.servers.insert(*frontend, server).is_none()
        }
        Edit::ChangeServer(frontend, options) => {
            let server = state.servers.get_mut(frontend).expect("no such server");
            std::mem::replace(&mut server.options, *options.clone()) != **options
        }
        Edit::RemoveServer(server) => state.servers.remove(server).is_some(),
        Edit::AddDestination(server, to, _) => change_serving(state, server, to, true),
        Edit::Drain(server, to) | Edit::RemoveDestination(server, to) => {
            change_serving(state, server, to, false)
        }
        Edit::SetWeight(..) => false,
    };
    assert!(had_effect, "needless or refused: {edit}");
}

/// Plans in which frontends of different kinds share an address, a node's own included.
fn any_crowded_plan() -> impl Strategy<Value = Plan> {
    let kind = prop::sample::select(vec![FrontendKind::ClusterIp, FrontendKind::ExternalIp]);
    let place = (prop::sample::select(vec![1, 96]), 30000..30004u16);
    (any_plan(), prop::collection::btree_map(place, kind, 0..4)).prop_map(|(plan, extras)| {
        let extras = extras.into_iter().map(|((block, port), kind)| {
            let route = Route { kind, ..route("extra", forward(Family::V4, [7])) };
            (at(block, port, Protocol::Tcp), route)
        });
        plan_of(plan.routes.into_iter().chain(extras))
    })
}

proptest! {
    #![proptest_config(crate::testing::seeded(128))]

    #[test]
    fn changes_one_by_one_equal_one_full_sync(plans in prop::collection::vec(any_crowded_plan(), 2..5)) {
        let mut state = full_state(&plans[0]);
        for pair in plans.windows(2) {
            edits_between(&pair[0], &pair[1]).iter().for_each(|edit| carry_out(&mut state, edit));
            prop_assert_eq!(&state, &full_state(&pair[1]));
        }
    }
}

#[test]
fn every_kind_of_route() {
    let (plan, settings) = (every_kind(), DataplaneSettings::default());
    insta::assert_snapshot!("servers", render(&plan, &settings, None));
    let around = State { servers: BTreeMap::new(), ..full_state(&plan) };
    let steps = steps(&Edits::between(&State::default(), &around));
    insta::assert_snapshot!("sets_and_addresses", steps.join("\n"));
    let rules = Family::ALL.map(|it| xtables::render(&rules::tables(&plan, &settings, it)));
    insta::assert_snapshot!("rules", rules.join("\n"));
}

#[test]
fn a_new_endpoint_serves_before_the_old_one_drains_and_no_rule_changes() {
    let plan = |pods: [u16; 2]| {
        let protocols = [Protocol::Tcp, Protocol::Udp];
        plan_of(protocols.map(|it| (at(96, 53, it), route("dns", forward(Family::V4, pods)))))
    };
    let (old, new) = (plan([2, 4]), plan([4, 6]));
    assert_eq!(
        steps(&edits_between(&old, &new)),
        [
            "add destination 10.244.0.6:8080 to 10.96.0.1:53/tcp",
            "add destination 10.244.0.6:8080 to 10.96.0.1:53/udp",
            "drain destination 10.244.0.2:8080 of 10.96.0.1:53/tcp",
            "remove destination 10.244.0.2:8080 of 10.96.0.1:53/udp",
        ]
    );
    let (settings, change) = (DataplaneSettings::default(), Change::between(&old, &new));
    assert_eq!(dry_run(&old, &settings)(&change, &new), 4, "more than those steps");
}

#[test]
fn one_endpoint_of_a_large_pool_is_one_edit() {
    let plan =
        |pods| plan_of([(at(96, 80, Protocol::Tcp), route("big", forward(Family::V4, pods)))]);
    let steps = steps(&edits_between(&plan(2..200), &plan(3..200)));
    assert_eq!(steps, ["drain destination 10.244.0.2:8080 of 10.96.0.1:80/tcp"]);
}

#[test]
fn a_change_of_weight_or_scheduler_is_made_in_place() {
    let plan = |scheduler, weights: [u32; 2]| {
        let action = with_scheduler(scheduler, &forward_weighted(Family::V4, weights));
        plan_of([(at(96, 80, Protocol::Tcp), route("web", action))])
    };
    let options = "set the options of virtual server 10.96.0.1:80/tcp";
    let weight = "restore destination 10.244.0.1:8080 of 10.96.0.1:80/tcp to weight 9";
    let even = plan(Scheduler::Default, [1, 1]);
    for (new, expected, rendered) in [
        (plan(Scheduler::Default, [9, 1]), &[options, weight][..], "-s wrr\n"),
        (plan(Scheduler::LeastConnections, [9, 1]), &[options, weight], "-s wlc\n"),
        (plan(Scheduler::SourceHash, [1, 1]), &[options], "-s mh -b flag-1\n"),
        (plan(Scheduler::FlowHash, [1, 1]), &[options], "-s mh -b flag-1,flag-2\n"),
    ] {
        assert_eq!(steps(&edits_between(&even, &new)), expected);
        assert!(render(&new, &DataplaneSettings::default(), None).contains(rendered));
    }
}

#[test]
fn a_change_of_affinity_sets_the_server_in_place() {
    let plan = |seconds| {
        let affinity = NonZeroU32::new(seconds);
        let route = Route { affinity, ..route("web", forward(Family::V4, [2])) };
        plan_of([(at(96, 80, Protocol::Tcp), route)])
    };
    for (old, new) in [(0, 60), (60, 90), (90, 0)] {
        let steps = steps(&edits_between(&plan(old), &plan(new)));
        assert_eq!(steps, ["set the options of virtual server 10.96.0.1:80/tcp"]);
    }
}

#[test]
fn an_external_address_of_kube_proxy_stays_local_until_the_rules_steer_it() {
    let frontend = at(200, 80, Protocol::Tcp);
    let route =
        Route { kind: FrontendKind::LoadBalancer, ..route("web", forward(Family::V4, [2])) };
    let want = full_state(&plan_of([(frontend, route)]));
    let have = State { addresses: [(frontend.ip, AddressState::ALL_PORTS)].into(), ..want.clone() };
    let edits = Edits::between(&have, &want);
    assert_eq!(edits.before_rules, [Edit::Steer(frontend.ip)]);
    assert_eq!(edits.after_rules, [Edit::RemoveLocalRoute(frontend.ip)]);
}

#[test]
fn a_kernel_without_ipvs_gets_an_error_that_names_the_module() {
    match crate::testing::in_new_network(|| open(&DataplaneSettings::default())) {
        Ok(_) => {
            assert!(netlink::has_ipvs());
            eprintln!("skipped: this kernel has IPVS");
        }
        Err(error) => assert!(format!("{error:#}").contains("module ip_vs"), "{error:#}"),
    }
}
