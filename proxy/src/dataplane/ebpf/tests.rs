//! The maps against the real kernel, in a namespace with no links, no cgroup and no pins.

use std::process::Command;
use std::time::Duration;

use proptest::test_runner::TestRunner;
use shunt_maps::{Flow, Slot, SlotKey, Tuple};

use super::flows::Flows;
use super::growing::Growing;
use super::object::{EMBEDDED, FLOWS, Object, SERVICES};
use super::services::Services;
use super::slots::address;
use super::*;
use crate::config::EbpfSettings;
use crate::net::Protocol;
use crate::plan::{Frontend, samples};
use crate::testing::{in_new_network, seeded};

fn services() -> (Object, Services) {
    let object = Object::open(EMBEDDED, None).unwrap();
    let services = Services::new(object.table(SERVICES).unwrap()).unwrap();
    (object, services)
}

fn drift(services: &Services, plan: &Plan) -> Vec<String> {
    let mut drift = Drift::default();
    services.drift(plan, &mut drift).unwrap();
    drift.examples
}

fn with_backends(count: u16) -> Plan {
    let ip = samples::address(Family::V4, 96, 1);
    let route = samples::route("web", samples::forward(Family::V4, 0..count));
    samples::plan_of([(Frontend { ip, port: 80, protocol: Protocol::Tcp }, route)])
}

fn move_to(services: &mut Services, old: &Plan, new: &Plan) {
    let change = Change::between(old, new);
    services.withdraw(&change).unwrap();
    services.offer(&change, new).unwrap();
}

#[test]
fn the_kernel_accepts_every_program() {
    check_programs().unwrap_or_else(|error| panic!("{error:#}"));
}

#[test]
fn changes_one_by_one_leave_what_a_rebuild_would() {
    let (_object, mut services) = services();
    let empty = Plan::default();
    services.rebuild(&empty).unwrap();
    let services = std::cell::RefCell::new(services);
    let plans = proptest::collection::vec(samples::any_plan(), 1..4);
    let outcome = TestRunner::new(seeded(64)).run(&plans, |plans| {
        let (mut services, mut old) = (services.borrow_mut(), &empty);
        for new in plans.iter().chain([&empty]) {
            move_to(&mut services, old, new);
            assert_eq!(drift(&services, new), [""; 0]);
            old = new;
        }
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn the_services_map_grows_and_notices_meddling() {
    let (object, mut services) = services();
    let (small, large) = (with_backends(2), with_backends(5000));
    services.rebuild(&small).unwrap();
    move_to(&mut services, &small, &large);
    assert_eq!(drift(&services, &large), [""; 0]);

    let map = Growing::<SlotKey, Slot>::adopt(SERVICES, object.table(SERVICES).unwrap()).unwrap();
    let slots = slots::slots(&large).next().unwrap();
    map.table.remove(&slots.key(7)).unwrap();
    map.table.set(&slots.key(8), &slots.get(9).unwrap()).unwrap();
    let found =
        ["shunt_services has a wrong slot 8 for 10.96.0.1:80", "shunt_services lacks 1 entries"];
    assert_eq!(drift(&services, &large), found);
    services.rebuild(&large).unwrap();
    assert_eq!(drift(&services, &large), [""; 0]);
}

/// Makes a translated UDP connection, and returns its two directions.
fn track(port: u16, mark: u32) -> [Tuple; 2] {
    let line = format!(
        "-I -p udp -s 10.7.0.1 -d 10.96.0.1 --sport {port} --dport 53 -r 10.244.0.1 -q 10.7.0.1 \
         --reply-port-src 5353 --reply-port-dst {port} -t 600 -m {mark}"
    );
    let output = Command::new("conntrack").args(line.split_whitespace()).output();
    assert!(output.expect("this test needs the conntrack tool").status.success());
    let to = |ip: [u8; 4], destination_port: u16| Tuple {
        source: address([10, 7, 0, 1].into()),
        destination: address(ip.into()),
        source_port: port.to_be(),
        destination_port: destination_port.to_be(),
        protocol: 17,
        version: 4,
    };
    [to([10, 96, 0, 1], 53), to([10, 244, 0, 1], 5353).reversed()]
}

#[test]
fn the_flows_map_grows_to_its_limit_and_then_turns_flows_away() {
    in_new_network(|| {
        let object = Object::open(EMBEDDED, None).unwrap();
        let holder = || object.table(FLOWS).unwrap();
        let translation = |tuple: &Tuple| {
            let flows = Growing::<Tuple, Flow>::adopt(FLOWS, holder()).unwrap();
            flows.table.get(tuple).unwrap().map(|flow| flow.translated)
        };
        Flows::new(holder(), 1, 2).unwrap().prepare().unwrap();
        let mut flows = Flows::new(holder(), 1, 5).unwrap();
        let (first, second, foreign, late) = (track(1, 1), track(2, 1), track(3, 2), track(4, 1));
        [first, second, foreign, late].iter().for_each(|[there, _]| flows.admit(there).unwrap());

        for [there, back] in [first, second] {
            assert_eq!(translation(&there), Some(back.reversed()));
            assert_eq!(translation(&back), Some(there.reversed()));
        }
        assert_eq!(translation(&foreign[0]), Some(bytemuck::Zeroable::zeroed()));
        assert_eq!(translation(&late[0]), None);

        flows.sweep(Duration::from_secs(3600)).unwrap();
        assert!(translation(&first[0]).is_some());
        flows.sweep(Duration::ZERO).unwrap();
        flows.admit(&late[0]).unwrap();
        assert_eq!(
            (translation(&first[0]), translation(&late[0])),
            (None, Some(late[1].reversed()))
        );
    });
}

#[test]
fn a_refusal_by_the_verifier_carries_its_log_and_fails_no_sync() {
    // Makes each call that loads a header into one of a helper that does not exist.
    const CALL_LOAD_BYTES: [u8; 8] = [0x85, 0, 0, 0, 26, 0, 0, 0];
    let mut damaged: Vec<u64> = vec![0; EMBEDDED.len().div_ceil(8)];
    bytemuck::cast_slice_mut(&mut damaged)[..EMBEDDED.len()].copy_from_slice(EMBEDDED);
    let calls = damaged.iter_mut().filter(|word| word.to_ne_bytes() == CALL_LOAD_BYTES);
    calls.for_each(|call| *call |= 0x7000 << 32);
    let damaged = &bytemuck::cast_slice(damaged.leak())[..EMBEDDED.len()];

    let refusal = Object::open(damaged, None).unwrap().program("shunt_ingress").unwrap_err();
    assert!(format!("{refusal:#}").contains("invalid func"), "{refusal:#}");

    in_new_network(|| {
        let nowhere = tempfile::tempdir().unwrap();
        let ebpf =
            EbpfSettings { cgroup_root: nowhere.path().into(), pin_root: nowhere.path().into() };
        let settings = DataplaneSettings { ebpf, ..DataplaneSettings::default() };
        let slow = crate::dataplane::nftables::open(&settings).unwrap();
        let mut dataplane = Ebpf { object: damaged, ..Ebpf::over(slow, &settings) };
        let (old, new) = (with_backends(1), with_backends(2));
        dataplane.reconcile(&old).unwrap();
        dataplane.apply(&Change::between(&old, &new), &new).unwrap();
        assert!(dataplane.fast.is_none());
        assert_eq!(dataplane.drift(&new).unwrap(), Drift::default());
    });
}
