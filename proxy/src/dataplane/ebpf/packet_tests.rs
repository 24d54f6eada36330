//! The real tc programs, given crafted packets through the kernel's test-run.

use std::net::{IpAddr, SocketAddr};

use aya::maps::{MapData, RingBuf};
use aya::programs::{SchedClassifier, TestRun, TestRunOptions};
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use shunt_maps::{Flow, Link, Slot, SlotKey, Tuple, fold};

use super::control::{Controls, LONGEST_LEASE};
use super::flows::unleased;
use super::growing::Growing;
use super::object::{CONTROL, EMBEDDED, FLOWS, LINKS, Object, PROPOSALS, SERVICES};
use super::slots::address;
use crate::net::{Family, Protocol};
use crate::plan::samples;
use crate::testing::{in_new_network, seeded};

const NEXT: i32 = -1;
const REDIRECT: i32 = 7;
const LOOPBACK: u32 = 1;
const ETHERNET: usize = 14;
const ACK: u8 = 0x10;

#[derive(Clone, Debug)]
struct Packet {
    macs: [u8; 12],
    from: SocketAddr,
    to: SocketAddr,
    protocol: Protocol,
    ttl: u8,
    flags: u8,
    sequence: u32,
    payload: Vec<u8>,
}

impl Packet {
    /// From outside to a Service.
    fn request(family: Family, protocol: Protocol) -> Packet {
        let (from, to) = (end(family, 7, 40_000), end(family, 96, 80));
        let payload = vec![0xa5; 64];
        Packet { macs: [2; 12], from, to, protocol, ttl: 64, flags: ACK, sequence: 1, payload }
    }

    /// As the slow path would send it on: masqueraded, translated and routed.
    fn forwarded(&self) -> Packet {
        let family = Family::of(self.to.ip());
        let (from, to) = (end(family, 1, 61_234), end(family, 244, 8080));
        Packet { macs: [4; 12], from, to, ttl: self.ttl - 1, ..self.clone() }
    }

    fn reply(&self) -> Packet {
        Packet { from: self.to, to: self.from, ..self.clone() }
    }

    fn tuple(&self) -> Tuple {
        Tuple {
            source: address(self.from.ip()),
            destination: address(self.to.ip()),
            source_port: self.from.port().to_be(),
            destination_port: self.to.port().to_be(),
            protocol: self.protocol.number().into(),
            version: if self.to.is_ipv4() { 4 } else { 6 },
        }
    }

    /// With every checksum worked out from scratch.
    fn bytes(&self) -> Vec<u8> {
        let octets = |end: SocketAddr| match end.ip() {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let addresses = [octets(self.from), octets(self.to)].concat();
        let ports = [self.from.port().to_be_bytes(), self.to.port().to_be_bytes()].concat();
        let (rest, field) = match self.protocol {
            Protocol::Tcp => {
                let middle = [0, 0, 0, 9, 0x50, self.flags, 1, 0, 0, 0, 0, 0];
                ([&self.sequence.to_be_bytes()[..], &middle].concat(), 16)
            }
            _ => ([(self.payload.len() as u16 + 8).to_be_bytes(), [0, 0]].concat(), 6),
        };
        let mut transport = [ports, rest, self.payload.clone()].concat();
        let (length, number) = (transport.len() as u16, self.protocol.number());
        let summed = [&addresses, &[0, number][..], &length.to_be_bytes(), &transport].concat();
        let sum = match checksum(&summed) {
            0 if self.protocol == Protocol::Udp => u16::MAX,
            sum => sum,
        };
        transport[field..field + 2].copy_from_slice(&sum.to_be_bytes());

        let (ethertype, header) = if self.to.is_ipv4() {
            let [high, low] = (length + 20).to_be_bytes();
            let start = [0x45, 0, high, low, 0, 1, 0x40, 0, self.ttl, number];
            let sum = checksum(&[&start[..], &addresses].concat());
            ([0x08, 0x00], [&start[..], &sum.to_be_bytes()].concat())
        } else {
            let [high, low] = length.to_be_bytes();
            ([0x86, 0xdd], vec![0x60, 0, 0, 0, high, low, number, self.ttl])
        };
        [&self.macs[..], &ethertype, &header, &addresses, &transport].concat()
    }
}

fn end(family: Family, block: u8, port: u16) -> SocketAddr {
    SocketAddr::new(samples::address(family, block, 9), port)
}

fn checksum(bytes: &[u8]) -> u16 {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    !fold(bytes.chunks(2).map(word).sum())
}

struct Programs {
    object: Object,
    controls: Controls,
    flows: Growing<Tuple, Flow>,
    proposals: RingBuf<MapData>,
}

/// Loads the programs once, and runs `test` for each family and protocol.
fn with_programs(test: impl Fn(&mut Programs, Packet) + Send + Sync) {
    in_new_network(|| {
        // A witness is kept by the CPU.
        let mut cpus = CpuSet::new();
        cpus.set(sched_getcpu().unwrap()).unwrap();
        sched_setaffinity(Pid::from_raw(0), &cpus).unwrap();

        let mut object = Object::open(EMBEDDED, None).unwrap();
        super::tc::PROGRAMS.iter().for_each(|(name, _)| drop(object.program(name).unwrap()));
        let mut flows = Growing::adopt(FLOWS, object.table(FLOWS).unwrap()).unwrap();
        flows.replace(64, std::iter::empty()).unwrap();
        let links = object.table::<u32, Link>(LINKS).unwrap();
        links.set(&LOOPBACK, &Link(Link::FROM | Link::TO)).unwrap();
        let controls = Controls::new(object.table(CONTROL).unwrap()).unwrap();
        let proposals = object.map(PROPOSALS).unwrap();
        let mut programs = Programs { object, controls, flows, proposals };
        for (family, protocol) in itertools::iproduct!(Family::ALL, [Protocol::Tcp, Protocol::Udp])
        {
            test(&mut programs, Packet::request(family, protocol));
        }
    });
}

impl Programs {
    /// `None` if the kernel will not make a packet of these bytes.
    fn try_run(&self, name: &str, frame: &[u8]) -> Option<(i32, Vec<u8>)> {
        const INGRESS_IFINDEX: usize = 9;
        let mut context = [0_u32; INGRESS_IFINDEX + 1];
        context[INGRESS_IFINDEX] = LOOPBACK;
        let mut output = vec![0; frame.len()];
        let program: &SchedClassifier = self.object.loaded(name).try_into().unwrap();
        let options = TestRunOptions {
            data_in: Some(frame),
            data_out: Some(&mut output),
            ctx_in: Some(bytemuck::cast_slice(&context)),
            ..TestRunOptions::new()
        };
        let verdict = program.test_run(options).ok()?.return_value.cast_signed();
        Some((verdict, output))
    }

    /// The frame as the fast path sends it on. One that it declines must be untouched.
    fn carried(&self, frame: &[u8]) -> Option<Vec<u8>> {
        let (verdict, output) = self.try_run("shunt_ingress", frame).unwrap();
        assert!(verdict == REDIRECT || (verdict, &*output) == (NEXT, frame), "verdict {verdict}");
        (verdict == REDIRECT).then_some(output)
    }

    /// Admits the flow afresh, and shows the programs `packet` coming in and `left` going out.
    fn witness(&self, packet: &Packet, left: &Packet) {
        // A lease from the very tick of a revocation would count as revoked.
        self.controls
            .change(|control| control.revoked = super::control::now().wrapping_sub(1 << 20))
            .unwrap();
        self.controls.attend(LONGEST_LEASE).unwrap();
        self.controls
            .change(|control| (control.lease, control.attended_until) = (1 << 19, u64::MAX))
            .unwrap();
        let (there, back) = (packet.tuple(), packet.forwarded().reply().tuple());
        self.flows.table.set(&there, &unleased(&there, back.reversed())).unwrap();
        self.flows.table.set(&back, &unleased(&back, there.reversed())).unwrap();
        assert_eq!(self.carried(&packet.bytes()), None);
        assert_eq!(self.try_run("shunt_egress", &left.bytes()), Some((NEXT, left.bytes())));
    }

    fn lease(&self, packet: &Packet) {
        self.witness(packet, &packet.forwarded());
    }

    fn proposed(&mut self) -> Vec<Tuple> {
        std::iter::from_fn(|| Some(bytemuck::pod_read_unaligned(&self.proposals.next()?))).collect()
    }
}

#[test]
fn a_leased_packet_leaves_exactly_as_the_slow_path_would_send_it() {
    with_programs(|programs, packet| {
        programs.lease(&packet);
        let payloads = prop::collection::vec(any::<u8>(), 0..=packet.payload.len());
        let outcome =
            TestRunner::new(seeded(300)).run(&(payloads, 2..=255_u8), |(payload, ttl)| {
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
            ("an expiring TTL", Packet { ttl: 1, ..packet.clone() }.bytes()),
            ("a longer packet", Packet { payload: vec![0; 65], ..packet.clone() }.bytes()),
            ("another host's frame", altered(0, 6)),
            ("another DSCP", altered(ETHERNET + 1, 0x80)),
            ("a cut packet", packet.bytes()[..packet.bytes().len() - 1].to_vec()),
        ];
        frames.extend(if packet.to.is_ipv4() {
            vec![
                ("options", altered(ETHERNET, 0x46)),
                ("a first fragment", altered(ETHERNET + 6, 0x20)),
                ("a later fragment", altered(ETHERNET + 7, 1)),
            ]
        } else {
            vec![("a fragment header", altered(ETHERNET + 6, 44))]
        });
        programs.lease(&packet);
        for (what, frame) in frames {
            assert_eq!(programs.carried(&frame), None, "{what}");
            assert!(programs.carried(&packet.bytes()).is_some(), "after {what}");
        }
    });
}

#[test]
fn syn_fin_and_rst_remove_both_directions() {
    with_programs(|programs, packet| {
        for flags in [0x02, ACK | 0x02, ACK | 0x01, ACK | 0x04]
            .into_iter()
            .filter(|_| packet.protocol == Protocol::Tcp)
        {
            programs.lease(&packet);
            assert_eq!(programs.carried(&Packet { flags, ..packet.clone() }.bytes()), None);
            for tuple in [packet.tuple(), packet.forwarded().reply().tuple()] {
                assert_eq!(programs.flows.table.get(&tuple).unwrap(), None);
            }
        }
    });
}

#[test]
fn a_witness_that_leaves_otherwise_earns_no_lease() {
    with_programs(|programs, packet| {
        let sent = packet.forwarded();
        for left in [
            Packet { to: SocketAddr::new(sent.to.ip(), 9), ..sent.clone() },
            Packet { ttl: sent.ttl - 1, ..sent.clone() },
            Packet { payload: Vec::new(), ..sent.clone() },
        ] {
            programs.witness(&packet, &left);
            assert_eq!(programs.carried(&packet.bytes()), None, "{left:?}");
        }
    });
}

#[test]
fn a_lease_ends_by_revocation_by_its_spare_packets_and_by_its_longest_time() {
    with_programs(|programs, packet| {
        let carried = |change: fn(&mut shunt_maps::Control)| {
            programs.lease(&packet);
            programs.controls.change(change).unwrap();
            (0..100).take_while(|_| programs.carried(&packet.bytes()).is_some()).count()
        };
        assert_eq!(carried(|_| {}), 100);
        assert_eq!(carried(|control| control.revoked = super::control::now()), 0);
        assert_eq!(carried(|control| control.lease = 0), usize::from(shunt_maps::SPARE_PACKETS));
        assert_eq!(carried(|control| (control.lease, control.longest_lease) = (0, 0)), 0);
    });
}

#[test]
fn only_a_busy_flow_to_a_frontend_is_proposed() {
    with_programs(|programs, packet| {
        let frontend =
            (SlotKey { frontend: packet.tuple().target(), slot: 0 }, bytemuck::Zeroable::zeroed());
        let holder = programs.object.table(SERVICES).unwrap();
        Growing::<SlotKey, Slot>::adopt(SERVICES, holder)
            .unwrap()
            .replace(1, [frontend].into_iter())
            .unwrap();
        programs.controls.change(|control| control.attended_until = u64::MAX).unwrap();
        let mut proposed_after = |packet: &Packet, count| {
            (0..count).for_each(|_| assert_eq!(programs.carried(&packet.bytes()), None));
            programs.proposed()
        };
        assert_eq!(proposed_after(&packet.reply(), 100), []);
        assert_eq!(proposed_after(&packet, 7), []);
        assert_eq!(proposed_after(&packet, 32).first(), Some(&packet.tuple()));
    });
}

#[test]
fn each_gibibyte_of_a_tcp_flow_is_proposed_again() {
    with_programs(|programs, packet| {
        programs.lease(&packet);
        for (sequence, is_new) in [(1 << 29, false), (1 << 30, true), (3 << 29, false)] {
            assert!(programs.carried(&Packet { sequence, ..packet.clone() }.bytes()).is_some());
            let expected = is_new && packet.protocol == Protocol::Tcp;
            assert_eq!(programs.proposed().len(), usize::from(expected));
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
