//! What the flow layer does with single packets in XDP.

use aya::maps::Array;
use aya::programs::{TestRun, TestRunOptions, Xdp};
use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use shunt_maps::xdp::XdpLink;
use shunt_maps::{Dependency, Meter, fold};

use super::harness::*;
use crate::dataplane::ebpf::maps;
use crate::dataplane::ebpf::object::{XDP_FLOWS, XDP_LINKS};
use crate::net::Protocol;
use crate::testing::seeded;

const XDP_PASS: u32 = 2;
const XDP_TX: u32 = 3;

fn allow(programs: &Programs, flags: u16) {
    let link = XdpLink { index: LOOPBACK, mac: [0; 3], flags };
    typed::<Array<_, XdpLink>>(&programs.object, XDP_LINKS).set(LOOPBACK, link, 0).unwrap();
}

fn lease(programs: &Programs, packet: &Packet) {
    allow(programs, XdpLink::FROM | XdpLink::BACK);
    programs.lease(packet);
    // Any packet in tc concludes the witness.
    programs.carried(&[0; 60]);
}

/// The frame as XDP sends it on. One that it leaves to tc must be untouched.
fn carried(programs: &Programs, frame: &[u8]) -> Option<Vec<u8>> {
    let mut output = vec![0; frame.len()];
    let options = TestRunOptions {
        data_in: Some(frame),
        data_out: Some(&mut output),
        ..TestRunOptions::new()
    };
    let verdict = programs.object.loaded::<Xdp>(XDP_FLOWS).test_run(options).unwrap().return_value;
    assert!(verdict == XDP_TX || (verdict, &*output) == (XDP_PASS, frame), "verdict {verdict}");
    (verdict == XDP_TX).then_some(output)
}

fn checksum_field(packet: &Packet) -> usize {
    let from_the_end = if packet.protocol == Protocol::Tcp { 4 } else { 2 };
    packet.bytes().len() - packet.payload.len() - from_the_end
}

#[test]
fn whatever_xdp_carries_tc_would_send_the_same() {
    with_programs(|programs, packet| {
        lease(programs, &packet);
        assert_eq!(carried(programs, &packet.bytes()), Some(packet.forwarded().bytes()));
        let payloads = prop::collection::vec(any::<u8>(), 0..packet.payload.len() + 8);
        let damage = (0..ETHERNET + 60, prop_oneof![Just(0), any::<u8>()]);
        let outcome =
            TestRunner::new(seeded(400)).run(&(payloads, damage), |(payload, (at, bits))| {
                let mut frame = Packet { payload, ..packet.clone() }.bytes();
                frame.get_mut(at).into_iter().for_each(|byte| *byte ^= bits);
                if let Some(sent) = carried(programs, &frame) {
                    prop_assert_eq!(Some(sent), programs.carried(&frame));
                }
                Ok(())
            });
        outcome.unwrap();
    });
}

#[test]
fn an_unfinished_checksum_is_left_to_tc_and_a_missing_one_stays_missing() {
    with_programs(|programs, packet| {
        lease(programs, &packet);
        let field = checksum_field(&packet);
        let with_sum = |packet: &Packet, sum: u16| {
            let mut frame = packet.bytes();
            frame[field..field + 2].copy_from_slice(&sum.to_be_bytes());
            frame
        };
        let (addresses, transport) = if packet.to.is_ipv4() { (26, 34) } else { (22, 54) };
        let frame = packet.bytes();
        let words = frame[addresses..transport].chunks(2).map(|it| [0, 0, it[0], it[1]]);
        let rest = (frame.len() - transport) as u32 + u32::from(packet.protocol.number());
        let pseudo_header = fold(words.map(u32::from_be_bytes).sum::<u32>() + rest);
        assert_eq!(carried(programs, &with_sum(&packet, pseudo_header)), None);
        if packet.protocol == Protocol::Udp {
            let unchecked = with_sum(&packet.forwarded(), 0);
            assert_eq!(carried(programs, &with_sum(&packet, 0)), Some(unchecked));
            let with = |payload: &[u8]| Packet { payload: payload.into(), ..packet.clone() };
            let sums_to_zero = with(&with(&[0, 0]).forwarded().bytes()[field..field + 2]);
            assert_eq!(carried(programs, &sums_to_zero.bytes()).unwrap()[field..][..2], [0xff; 2]);
        }
    });
}

#[test]
fn xdp_counts_bytes_and_spare_packets_and_ends_with_the_lease() {
    with_programs(|programs, packet| {
        let frame = packet.bytes();
        lease(programs, &packet);
        programs.change_flow(packet.tuple(), |flow| flow.meter.id = Meter::ON);
        programs.controls.change(|control| control.lease = 0).unwrap();
        let count = (0..100).take_while(|_| carried(programs, &frame).is_some()).count();
        assert_eq!(count, usize::from(shunt_maps::SPARE_PACKETS));
        let flow = maps::get(&programs.flows().map, &packet.tuple()).unwrap().unwrap();
        assert_eq!(flow.meter.bytes as usize, count * (frame.len() - ETHERNET));
        assert_eq!(flow.next_sequence != 0, packet.protocol == Protocol::Tcp);

        lease(programs, &packet);
        programs.controls.revoke([Dependency::Link(LOOPBACK)]).unwrap();
        assert_eq!(carried(programs, &frame), None);

        for flags in [XdpLink::FROM, XdpLink::BACK] {
            allow(programs, flags);
            programs.lease(&packet);
            assert!(programs.carried(&frame).is_some() && carried(programs, &frame).is_none());
        }
    });
}
