//! What the tc programs do with single packets.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use aya::maps::Array;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use shunt_maps::{
    BridgeEntry, Control, Decline, Dependency, FlowState, Link, PICK_CLASS, PickQueue, Report,
    ReportKind, Shortcut,
};

use super::harness::*;
use crate::dataplane::ebpf::maps::{self, Hash};
use crate::dataplane::ebpf::object::{BRIDGED, QUEUES, REVOKED};
use crate::dataplane::ebpf::picks::slot_codes;
use crate::net::Protocol;
use crate::testing::seeded;

#[test]
fn a_leased_packet_leaves_exactly_as_the_slow_path_would_send_it() {
    with_programs(|programs, packet| {
        let payloads = prop::collection::vec(any::<u8>(), 0..=packet.payload.len());
        let outcome =
            TestRunner::new(seeded(300)).run(&(payloads, 2..=255_u8), |(payload, ttl)| {
                programs.lease(&Packet { ttl, ..packet.clone() });
                let packet = Packet { payload, ttl, ..packet.clone() };
                prop_assert_eq!(
                    programs.carried(&packet.bytes()),
                    Some(packet.forwarded().bytes())
                );
                Ok(())
            });
        outcome.unwrap();
    });
}

#[test]
fn a_udp_checksum_of_zero_stays_zero_and_no_other_becomes_it() {
    with_programs(|programs, packet| {
        if packet.protocol != Protocol::Udp {
            return;
        }
        programs.lease(&packet);
        let with = |payload: &[u8]| Packet { payload: payload.into(), ..packet.clone() };
        let field = packet.bytes().len() - packet.payload.len() - 2;
        let without_sum = |mut frame: Vec<u8>| {
            frame[field..field + 2].fill(0);
            frame
        };
        let expected = without_sum(packet.forwarded().bytes());
        assert_eq!(programs.carried(&without_sum(packet.bytes())), Some(expected));

        // A payload that equals the checksum without it brings the sum to zero.
        let sums_to_zero = with(&with(&[0, 0]).forwarded().bytes()[field..field + 2]);
        assert_eq!(programs.carried(&sums_to_zero.bytes()).unwrap()[field..field + 2], [0xff; 2]);
    });
}

#[test]
fn what_needs_more_than_a_rewrite_goes_the_slow_way() {
    with_programs(|programs, packet| {
        let altered = |place: usize, byte| {
            let mut frame = packet.bytes();
            frame[place] = byte;
            frame
        };
        let mut frames = vec![
            (Decline::TtlExpiring, Packet { ttl: 1, ..packet.clone() }.bytes()),
            (Decline::TooLarge, Packet { payload: vec![0; 65], ..packet.clone() }.bytes()),
            // Another TTL, destination MAC, source MAC and DSCP.
            (Decline::ArrivalChanged, Packet { ttl: 9, ..packet.clone() }.bytes()),
            (Decline::ArrivalChanged, altered(0, 6)),
            (Decline::ArrivalChanged, altered(6, 6)),
            (Decline::ArrivalChanged, altered(ETHERNET + 1, 0x80)),
            (Decline::Malformed, packet.bytes()[..packet.bytes().len() - 1].to_vec()),
        ];
        // Options and two kinds of fragment; for IPv6, a fragment header.
        let (protocol, not_plain) = match packet.to.is_ipv4() {
            true => (9, vec![(0, 0x46), (6, 0x20), (7, 1)]),
            false => (6, vec![(6, 44)]),
        };
        frames.push((Decline::OtherProtocol, altered(ETHERNET + protocol, 132)));
        for (place, byte) in not_plain {
            frames.push((Decline::FragmentOrOptions, altered(ETHERNET + place, byte)));
        }
        programs.lease(&packet);
        for (reason, frame) in frames {
            programs.declines(&frame, reason);
            assert!(programs.carried(&packet.bytes()).is_some(), "after {reason:?}");
        }
    });
}

#[test]
fn syn_and_fin_remove_both_directions() {
    with_programs(|programs, packet| {
        for flags in
            [SYN, ACK | SYN, ACK | 0x01].into_iter().filter(|_| packet.protocol == Protocol::Tcp)
        {
            programs.lease(&packet);
            programs.declines(&Packet { flags, ..packet.clone() }.bytes(), Decline::SynFinRst);
            for tuple in [packet.tuple(), packet.forwarded().reply().tuple()] {
                assert_eq!(maps::get(&programs.flows().map, &tuple).unwrap(), None);
            }
        }
    });
}

#[test]
fn a_witness_earns_no_lease_unless_it_leaves_once_and_only_translated() {
    with_programs(|programs, packet| {
        let sent = packet.forwarded();
        for (reason, copies) in [
            (Decline::NeverLeft, vec![]),
            (Decline::NeverLeft, vec![sent.reply()]),
            (Decline::LeftTwice, vec![sent.clone(), sent.clone()]),
            (Decline::LeftTwice, vec![packet.clone(), sent.clone()]),
            (
                Decline::Altered,
                vec![Packet { to: SocketAddr::new(sent.to.ip(), 9), ..sent.clone() }],
            ),
            (Decline::Altered, vec![Packet { ttl: sent.ttl - 1, ..sent.clone() }]),
            (Decline::Altered, vec![Packet { payload: Vec::new(), ..sent.clone() }]),
        ] {
            programs.admit(&packet);
            programs.witness(&packet, &copies);
            programs.declines(&packet.bytes(), reason);
        }
    });
}

#[test]
fn a_lease_needs_links_that_allow_it_and_a_port_that_the_bridge_has_learned() {
    with_programs(|programs, packet| {
        let port = Link::FROM | Link::TO | Link::BRIDGE_PORT;
        for (flags, reason) in [
            (Link::FROM, Decline::LinkExcluded),
            (Link::TO, Decline::LinkExcluded),
            (port, Decline::Flooded),
        ] {
            programs.allow(flags);
            programs.lease(&packet);
            programs.declines(&packet.bytes(), reason);
        }
        let mut bridged: Hash<BridgeEntry, u8> = typed(&programs.object, BRIDGED);
        bridged.insert(BridgeEntry { port: LOOPBACK, mac: [0x0404; 3], padding: 0 }, 1, 0).unwrap();
        programs.lease(&packet);
        assert!(programs.carried(&packet.bytes()).is_some());
        maps::clear(&mut bridged).unwrap();
    });
}

#[test]
fn tcp_gets_no_lease_while_conntrack_could_be_left_with_a_short_timeout() {
    with_programs(|programs, packet| {
        if packet.protocol != Protocol::Tcp {
            return;
        }
        programs.admit(&packet);
        programs.change_flow(packet.forwarded().reply().tuple(), |back| {
            back.state = FlowState::UNPROVEN
        });
        programs.witness(&packet, &[packet.forwarded()]);
        programs.declines(&packet.bytes(), Decline::OneDirection);

        programs.lease(&packet);
        let too_large = Packet { window: 0, payload: vec![0; 65], ..packet.clone() };
        programs.declines(&too_large.bytes(), Decline::ZeroWindow);
        programs.declines(&packet.bytes(), Decline::NoLease);
    });
}

/// Each changed byte stands for a write that another CPU has only half done.
#[test]
fn a_shortcut_that_differs_in_any_byte_from_the_sealed_one_is_not_used() {
    with_programs(|programs, packet| {
        for place in 0..size_of::<Shortcut>() {
            programs.lease(&packet);
            assert!(programs.carried(&packet.bytes()).is_some());
            programs.change_flow(packet.tuple(), |flow| {
                bytemuck::bytes_of_mut(&mut flow.shortcut)[place] ^= 1
            });
            assert_eq!(programs.carried(&packet.bytes()), None, "byte {place}");
        }
    });
}

#[test]
fn a_lease_ends_by_revocation_by_its_spare_packets_and_by_its_longest_time() {
    with_programs(|programs, packet| {
        let in_a_row =
            || (0..100).take_while(|_| programs.carried(&packet.bytes()).is_some()).count();
        let carried = |change: fn(&mut Control)| {
            programs.lease(&packet);
            programs.controls.change(change).unwrap();
            in_a_row()
        };
        assert_eq!(carried(|_| {}), 100);
        assert_eq!(carried(|control| control.all_revoked = maps::now()), 0);
        assert_eq!(carried(|control| control.heartbeat_deadline = 0), 0);
        assert_eq!(carried(|control| control.lease = 0), usize::from(shunt_maps::SPARE_PACKETS));
        assert_eq!(carried(|control| (control.lease, control.longest_lease) = (0, 0)), 0);

        if packet.protocol == Protocol::Udp {
            programs.lease(&packet);
            programs.change_flow(packet.tuple(), |young| young.admitted = maps::now());
            programs.controls.change(|control| control.lease = 0).unwrap();
            programs.declines(&packet.bytes(), Decline::LeaseExpired);
        }
    });
}

#[test]
fn a_change_ends_only_the_leases_that_rely_on_it() {
    with_programs(|programs, packet| {
        let (arriving, leaving) = (packet.tuple(), packet.forwarded().tuple());
        for (changed, ends_it) in [
            (Dependency::Link(LOOPBACK), true),
            (Dependency::Mac([0x0404; 3]), true),
            (Dependency::Address(arriving.source), true),
            (Dependency::Address(leaving.destination), true),
            (Dependency::Link(LOOPBACK + 1), false),
            (Dependency::Mac([0x0505; 3]), false),
            (Dependency::Address(arriving.destination), false),
        ] {
            programs.lease(&packet);
            programs.controls.revoke([changed]).unwrap();
            assert_eq!(programs.carried(&packet.bytes()).is_none(), ends_it, "{changed:?}");
            let mut revoked: Array<_, u32> = typed(&programs.object, REVOKED);
            revoked.set(changed.cell(), maps::now().wrapping_sub(LONG), 0).unwrap();
        }
    });
}

#[test]
fn only_a_busy_flow_to_a_frontend_is_reported_and_ever_more_rarely() {
    with_programs(|programs, packet| {
        programs.serve(&packet, 1);
        let mut reported_after = |packet: &Packet, count| {
            (0..count).for_each(|_| programs.declines(&packet.bytes(), Decline::NotAdmitted));
            Vec::from_iter(programs.reported().iter().map(|it| (it.tuple, it.kind)))
        };
        let doublings = if packet.protocol == Protocol::Tcp { 4 } else { 5 };
        assert_eq!(reported_after(&packet.reply(), 100), []);
        assert_eq!(reported_after(&packet, 7), []);
        assert_eq!(
            reported_after(&packet, 247),
            vec![(packet.tuple(), ReportKind::BUSY); doublings]
        );
        assert_eq!(reported_after(&packet, 254), [(packet.tuple(), ReportKind::VERY_BUSY); 2]);
    });
}

#[test]
fn each_new_connection_takes_the_next_slot_of_its_pools_queue() {
    with_programs(|programs, packet| {
        let mut queue = PickQueue { length: 3, ..bytemuck::Zeroable::zeroed() };
        queue.slots[..3].copy_from_slice(&[2, 2, 1]);
        typed::<Hash<u64, PickQueue>>(&programs.object, QUEUES).insert(9, queue, 0).unwrap();
        programs.serve_with(&packet, 3, 9);
        let codes = slot_codes();
        let slot_from = |port| {
            let from = std::net::SocketAddr::new(packet.from.ip(), port);
            let first = Packet { flags: SYN, from, ..packet.clone() }.bytes();
            let priority = programs.run_with("shunt_ingress", &first, 0).unwrap().2;
            (priority != 0).then(|| codes.iter().position(|code| *code == priority as u16).unwrap())
        };
        // A packet that is repeated takes none.
        let slots = [1, 1, 2, 1, 3, 4].map(slot_from);
        assert_eq!(slots, [Some(2), None, Some(2), None, Some(1), None]);
    });
}

#[test]
fn a_first_packet_gets_one_of_its_frontends_slots_as_its_priority() {
    with_programs(|programs, packet| {
        let first = Packet { flags: SYN, ..packet.clone() };
        let after = |name, packet: &Packet, before| {
            programs.run_with(name, &packet.bytes(), before).unwrap().2
        };
        programs.serve(&packet, 3);
        let picks = BTreeSet::from_iter((0..100).map(|_| after("shunt_ingress", &first, 0)));
        let slots = slot_codes().map(|code| u32::from(PICK_CLASS) << 16 | u32::from(code));
        assert_eq!(picks, BTreeSet::from_iter(slots[..3].iter().copied()));
        assert_eq!(after("shunt_ingress", &first.reply(), 0), 0);
        assert_eq!(after("shunt_ingress", &first, 7), 7);
        assert_eq!([slots[0], 7].map(|before| after("shunt_egress", &first, before)), [0, 7]);

        programs.serve(&packet, 0);
        programs.declines(&first.bytes(), Decline::NoSlots);
        programs.controls.change(|control| control.heartbeat_deadline = 0).unwrap();
        programs.declines(&first.bytes(), Decline::PicksSuspended);
    });
}

#[test]
fn each_gibibyte_of_a_tcp_flow_is_reported_and_so_is_an_exact_reset() {
    with_programs(|programs, packet| {
        if packet.protocol != Protocol::Tcp {
            return;
        }
        programs.lease(&packet);
        for (sequence, is_new) in [(1 << 29, false), (1 << 30, true), (3 << 29, false)] {
            assert!(programs.carried(&Packet { sequence, ..packet.clone() }.bytes()).is_some());
            assert_eq!(programs.reported().len(), usize::from(is_new));
        }
        for (sequence, is_exact) in [(65, true), (64, false), (66, false)] {
            programs.lease(&packet);
            programs.carried(&Packet { sequence, flags: RST, ..packet.clone() }.bytes());
            let expected =
                is_exact.then_some(Report { tuple: packet.tuple(), kind: ReportKind::RESET });
            assert_eq!(programs.reported(), expected.as_slice());
            // Conntrack must see the next packet, since any RST may have cut its timeout.
            assert_eq!(programs.carried(&packet.bytes()), None);
            // After an exact one, not even a new witness brings the shortcut back.
            programs.try_run("shunt_egress", &packet.forwarded().bytes());
            programs.pass_for_the_original();
            assert_eq!(programs.carried(&packet.bytes()).is_none(), is_exact);
        }
    });
}

#[test]
fn a_damaged_packet_is_untouched_or_only_translated() {
    with_programs(|programs, packet| {
        let (whole, sent) = (packet.bytes(), packet.forwarded().bytes());
        let headers = whole.len() - packet.payload.len();
        let addresses_and_ports = if packet.to.is_ipv4() { 26..38 } else { 22..58 };
        let damage = prop::collection::vec((0..headers, any::<u8>()), 1..4);
        let length = prop_oneof![3 => Just(whole.len()), 1 => ETHERNET..whole.len()];
        let outcome = TestRunner::new(seeded(1000)).run(&(damage, length), |(damage, length)| {
            let mut frame = whole.clone();
            damage.into_iter().for_each(|(place, byte)| frame[place] = byte);
            frame.truncate(length);
            programs.lease(&packet);
            match programs.try_run("shunt_ingress", &frame) {
                Some((REDIRECT, output)) => {
                    let named = addresses_and_ports.clone();
                    prop_assert_eq!(&frame[named.clone()], &whole[named.clone()]);
                    prop_assert_eq!(&output[named.clone()], &sent[named]);
                    prop_assert_eq!(output.get(headers..), frame.get(headers..));
                }
                Some(declined) => prop_assert_eq!(declined, (NEXT, frame.clone())),
                None => prop_assert!(length < ETHERNET + 40),
            }
            let at_egress = programs.try_run("shunt_egress", &frame);
            prop_assert!(at_egress.is_none_or(|result| result == (NEXT, frame)));
            Ok(())
        });
        outcome.unwrap();
    });
}
