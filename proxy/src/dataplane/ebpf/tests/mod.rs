//! The maps against the real kernel, in a namespace with no links and no pins.

mod harness;
mod packets;
mod xdp;

use std::process::Command;
use std::time::Duration;

use proptest::test_runner::TestRunner;
use shunt_maps::{Decline, Endpoint, Flow, Pick, Report, ReportKind, Tuple};

use super::maps::{Resizable, address};
use super::object::{EMBEDDED, FLOWS, Object, SERVICES};
use super::picks::ServiceMap;
use super::*;
use crate::config::{EbpfSettings, Marks};
use crate::plan::samples;
use crate::testing::{in_new_network, seeded};

fn services() -> (Object, ServiceMap) {
    let object = Object::open(EMBEDDED, None).unwrap();
    let services = ServiceMap::adopt(&object).unwrap();
    (object, services)
}

fn drift(services: &mut ServiceMap, plan: &Plan) -> Vec<String> {
    let mut drift = Drift::default();
    services.drift(plan, &mut drift).unwrap();
    drift.examples
}

fn with_services(count: u16) -> Plan {
    samples::plan_of((1..=count).map(|host| {
        let ip = samples::address(Family::V4, 96, host);
        let route = samples::route("web", samples::forward(Family::V4, 0..2));
        (Frontend { ip, port: 80, protocol: Protocol::Tcp }, route)
    }))
}

#[test]
fn the_manual_explains_every_reason_to_decline() {
    let manual = include_str!("../../../../../docs/fast-path.md");
    for (_, reason) in Decline::ALL.iter().map(|decline| decline.labels()) {
        assert!(manual.contains(&format!("`{reason}`")), "{reason}");
    }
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
    let plans = proptest::collection::vec(samples::any_scheduled_plan(), 1..4);
    let outcome = TestRunner::new(seeded(64)).run(&plans, |plans| {
        let (mut services, mut old) = (services.borrow_mut(), &empty);
        for new in plans.iter().chain([&empty]) {
            services.apply(&Change::between(old, new), new).unwrap();
            assert_eq!(drift(&mut services, new), [""; 0]);
            old = new;
        }
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn the_services_map_grows_and_notices_meddling() {
    let (object, mut services) = services();
    let (small, large) = (with_services(2), with_services(5000));
    services.rebuild(&small).unwrap();
    services.apply(&Change::between(&small, &large), &large).unwrap();
    assert_eq!(drift(&mut services, &large), [""; 0]);

    let outer = object.map(SERVICES).unwrap();
    let mut map = Resizable::<Endpoint, Pick>::adopt(SERVICES, outer).unwrap().map;
    let entries = Vec::from_iter(picks::entries(&large));
    map.insert(entries[0].0, Pick { slots: 9, ..entries[0].1 }, 0).unwrap();
    map.remove(&entries[1].0).unwrap();
    let found =
        ["shunt_services has a wrong entry for 10.96.0.1:80", "shunt_services lacks 1 entries"];
    assert_eq!(drift(&mut services, &large), found);
    services.rebuild(&large).unwrap();
    assert_eq!(drift(&mut services, &large), [""; 0]);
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

fn flow_map(object: &Object) -> Resizable<Tuple, Flow> {
    Resizable::adopt(FLOWS, object.map(FLOWS).unwrap()).unwrap()
}

fn flow_table(object: &Object, largest: u32) -> FlowTable {
    let mut table = FlowTable::adopt(
        object.map(FLOWS).unwrap(),
        Marks { masquerade: 1 << 14, connection: 1 },
        largest,
    )
    .unwrap();
    table.refresh().unwrap();
    table
}

#[test]
fn the_flows_map_grows_to_its_limit_and_then_turns_flows_away() {
    in_new_network(|| {
        let (first, second, foreign, late) = (track(1, 1), track(2, 1), track(3, 2), track(4, 1));
        let object = Object::open(EMBEDDED, None).unwrap();
        let translation = |tuple: &Tuple| {
            let flow = maps::get(&flow_map(&object).map, tuple).unwrap();
            flow.map(|flow| flow.shortcut.translation.apply(tuple))
        };
        flow_table(&object, 2);
        let mut table = flow_table(&object, 4);
        let admit = |table: &mut FlowTable, [tuple, _]: [Tuple; 2]| {
            table.handle(&Report { tuple, kind: ReportKind::VERY_BUSY }).unwrap()
        };
        let admitted = [first, foreign, second, late].map(|flow| admit(&mut table, flow));
        assert_eq!(admitted, [true, false, true, false]);
        for [there, back] in [first, second] {
            assert_eq!(translation(&there), Some(back.reversed()));
            assert_eq!(translation(&back), Some(there.reversed()));
        }
        assert_eq!((translation(&foreign[0]), translation(&late[0])), (None, None));

        table.sweep(Duration::from_secs(3600)).unwrap();
        assert!(translation(&first[0]).is_some());
        table.sweep(Duration::ZERO).unwrap();
        assert!(admit(&mut table, late));
        assert_eq!(
            (translation(&first[0]), translation(&late[0])),
            (None, Some(late[1].reversed()))
        );
    });
}

#[test]
fn a_flows_map_that_has_emptied_shrinks_and_keeps_its_last_flows() {
    in_new_network(|| {
        let [there, back] = track(1, 1);
        let object = Object::open(EMBEDDED, None).unwrap();
        flow_map(&object)
            .replace(1 << 19, [(there, flows::unleased(&there, &back.reversed()))])
            .unwrap();
        let mut table = flow_table(&object, flows::LARGEST);
        table.sweep(Duration::from_secs(3600)).unwrap();
        table.shrink().unwrap();
        assert_eq!(flow_map(&object).capacity(), 8192);
        assert!(maps::get(&flow_map(&object).map, &there).unwrap().is_some());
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
        let ebpf = EbpfSettings { pin_root: nowhere.path().into(), ..EbpfSettings::default() };
        let settings = DataplaneSettings { ebpf, ..DataplaneSettings::default() };
        let mut dataplane = Ebpf::open(&settings, damaged).unwrap();
        let (old, new) = (with_services(1), with_services(2));
        dataplane.reconcile(&old).unwrap();
        dataplane.apply(&Change::between(&old, &new), &new).unwrap();
        assert!(dataplane.fast.is_none());
        assert_eq!(dataplane.drift(&new).unwrap(), Drift::default());
    });
}
