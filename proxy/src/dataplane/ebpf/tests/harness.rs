//! Crafted packets, and the real tc programs to run them through with the kernel's test-run.

use std::net::{IpAddr, SocketAddr};

use aya::maps::{Array, MapData, PerCpuArray, RingBuf};
use aya::programs::{SchedClassifier, TestRun, TestRunOptions};
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use shunt_maps::{
    Control, Counters, Decline, Endpoint, Flow, FlowState, Link, PICK_CLASS, Pick, Report, Tuple,
    fold,
};

use crate::dataplane::ebpf::flows::unleased;
use crate::dataplane::ebpf::maps::{self, Controls, Hash, Resizable, address};
use crate::dataplane::ebpf::object::{
    CODES, CONTROL, COUNTERS, EMBEDDED, LINKS, Object, PROGRAMS, REPORTS, REVOKED, SERVICES,
    XDP_FLOWS,
};
use crate::dataplane::ebpf::picks::{SlotCodes, slot_codes};
use crate::net::{Family, Protocol};
use crate::plan::samples;
use crate::testing::in_new_network;

pub const NEXT: i32 = -1;
pub const REDIRECT: i32 = 7;
pub const LOOPBACK: u32 = 1;
pub const ETHERNET: usize = 14;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;
/// In ticks: longer than any test.
pub const LONG: u32 = 1 << 19;

#[derive(Clone, Debug)]
pub struct Packet {
    pub macs: [u8; 12],
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub protocol: Protocol,
    pub ttl: u8,
    pub flags: u8,
    pub sequence: u32,
    pub window: u8,
    pub payload: Vec<u8>,
}

impl Packet {
    /// From outside to a Service.
    fn request(family: Family, protocol: Protocol) -> Packet {
        let (from, to) = (end(family, 7, 40_000), end(family, 96, 80));
        let payload = vec![0xa5; 64];
        Packet {
            macs: [2; 12],
            from,
            to,
            protocol,
            ttl: 64,
            flags: ACK,
            sequence: 1,
            window: 1,
            payload,
        }
    }

    /// As the slow path would send it on: masqueraded, translated and routed.
    pub fn forwarded(&self) -> Packet {
        let family = Family::of(self.to.ip());
        let (from, to) = (end(family, 1, 61_234), end(family, 244, 8080));
        Packet { macs: [4; 12], from, to, ttl: self.ttl - 1, ..self.clone() }
    }

    pub fn reply(&self) -> Packet {
        Packet { from: self.to, to: self.from, ..self.clone() }
    }

    pub fn tuple(&self) -> Tuple {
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
    pub fn bytes(&self) -> Vec<u8> {
        let octets = |end: SocketAddr| match end.ip() {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let addresses = [octets(self.from), octets(self.to)].concat();
        let ports = [self.from.port().to_be_bytes(), self.to.port().to_be_bytes()].concat();
        let (rest, field) = match self.protocol {
            Protocol::Tcp => {
                let middle = [0, 0, 0, 9, 0x50, self.flags, self.window, 0, 0, 0, 0, 0];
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

pub struct Programs {
    pub object: Object,
    pub controls: Controls,
    reports: RingBuf<MapData>,
}

/// Loads the programs, and runs `test`, for each family and protocol.
pub fn with_programs(test: impl Fn(&mut Programs, Packet) + Send + Sync) {
    in_new_network(|| {
        // A witness is kept by the CPU.
        let mut cpus = CpuSet::new();
        cpus.set(sched_getcpu().unwrap()).unwrap();
        sched_setaffinity(Pid::from_raw(0), &cpus).unwrap();

        let mut object = Object::open(EMBEDDED, None).unwrap();
        PROGRAMS.iter().for_each(|(name, _)| drop(object.program(name).unwrap()));
        object.xdp_program(XDP_FLOWS).unwrap();
        let controls = Controls::new(typed(&object, CONTROL), typed(&object, REVOKED)).unwrap();
        typed::<Array<_, SlotCodes>>(&object, CODES).set(0, slot_codes(), 0).unwrap();
        let mut programs = Programs { reports: typed(&object, REPORTS), object, controls };
        for (family, protocol) in itertools::iproduct!(Family::ALL, [Protocol::Tcp, Protocol::Udp])
        {
            programs.flows().replace(64, []).unwrap();
            programs.allow(Link::FROM | Link::TO);
            programs.reset_control();
            programs.reported();
            test(&mut programs, Packet::request(family, protocol));
        }
    });
}

pub fn typed<T: TryFrom<aya::maps::Map, Error = aya::maps::MapError>>(
    object: &Object,
    name: &str,
) -> T {
    object.map(name).unwrap().try_into().unwrap()
}

impl Programs {
    /// The verdict, the frame and its priority. `None` if the kernel will not make a packet of
    /// these bytes.
    pub fn run_with(&self, name: &str, frame: &[u8], priority: u32) -> Option<(i32, Vec<u8>, u32)> {
        const PRIORITY: usize = 8;
        const INGRESS_IFINDEX: usize = 9;
        let (mut context, mut context_out) = ([0_u32; INGRESS_IFINDEX + 1], [0_u32; 64]);
        (context[PRIORITY], context[INGRESS_IFINDEX]) = (priority, LOOPBACK);
        let mut output = vec![0; frame.len()];
        let options = TestRunOptions {
            data_in: Some(frame),
            data_out: Some(&mut output),
            ctx_in: Some(bytemuck::cast_slice(&context)),
            ctx_out: Some(bytemuck::cast_slice_mut(&mut context_out)),
            ..TestRunOptions::new()
        };
        let verdict = self
            .object
            .loaded::<SchedClassifier>(name)
            .test_run(options)
            .ok()?
            .return_value
            .cast_signed();
        Some((verdict, output, context_out[PRIORITY]))
    }

    pub fn try_run(&self, name: &str, frame: &[u8]) -> Option<(i32, Vec<u8>)> {
        self.run_with(name, frame, 0).map(|(verdict, output, _)| (verdict, output))
    }

    /// The frame as the fast path sends it on. One that it declines must be untouched.
    pub fn carried(&self, frame: &[u8]) -> Option<Vec<u8>> {
        let (verdict, output) = self.try_run("shunt_ingress", frame).unwrap();
        assert!(verdict == REDIRECT || (verdict, &*output) == (NEXT, frame), "verdict {verdict}");
        (verdict == REDIRECT).then_some(output)
    }

    /// Fails unless the frame is declined, and `reason` is counted.
    #[track_caller]
    pub fn declines(&self, frame: &[u8], reason: Decline) {
        let counters: PerCpuArray<_, Counters> = typed(&self.object, COUNTERS);
        let count = || -> u64 {
            counters.get(&0, 0).unwrap().iter().map(|it| it.declined[reason as usize]).sum()
        };
        let before = count();
        assert_eq!((self.carried(frame), count() - before), (None, 1), "{reason:?}");
    }

    pub fn flows(&self) -> Resizable<Tuple, Flow> {
        super::flow_map(&self.object)
    }

    pub fn allow(&self, flags: u32) {
        typed::<Hash<u32, Link>>(&self.object, LINKS).insert(LOOPBACK, Link(flags), 0).unwrap();
    }

    fn reset_control(&self) {
        // A lease from the very tick of a revocation would count as revoked.
        let long_ago = maps::now().wrapping_sub(LONG);
        let control = Control {
            heartbeat_deadline: u64::from(maps::now() + LONG) << 20,
            all_revoked: long_ago,
            last_revoked: long_ago,
            lease: LONG,
            longest_lease: LONG,
            picks_enabled: 1,
            padding: 0,
        };
        self.controls.change(|written| *written = control).unwrap();
    }

    /// Admits the flow afresh, as one that is old and whose replies have had a witness.
    pub fn admit(&self, packet: &Packet) {
        // Any packet concludes the witness that an earlier case may have left.
        self.carried(&[0; 60]);
        self.reset_control();
        let (there, back) = (packet.tuple(), packet.forwarded().reply().tuple());
        let (mut map, admitted) = (self.flows().map, maps::now().wrapping_sub(LONG));
        map.insert(there, Flow { admitted, ..unleased(&there, &back.reversed()) }, 0).unwrap();
        map.insert(
            back,
            Flow { state: FlowState::WITNESSED, ..unleased(&back, &there.reversed()) },
            0,
        )
        .unwrap();
    }

    pub fn change_flow(&self, tuple: Tuple, change: impl FnOnce(&mut Flow)) {
        let mut map = self.flows().map;
        let mut flow = map.get(&tuple, 0).unwrap();
        change(&mut flow);
        map.insert(tuple, flow, 0).unwrap();
    }

    /// Shows the programs `packet` coming in, and each of `copies` going out.
    pub fn witness(&self, packet: &Packet, copies: &[Packet]) {
        assert_eq!(self.carried(&packet.bytes()), None);
        for left in copies {
            assert_eq!(self.try_run("shunt_egress", &left.bytes()), Some((NEXT, left.bytes())));
        }
        self.pass_for_the_original();
    }

    /// Each test run makes a new packet, which the egress program would take for a copy.
    pub fn pass_for_the_original(&self) {
        let mut map: PerCpuArray<_, [u16; 84]> = typed(&self.object, "shunt_witnesses");
        let mut witnesses = map.get(&0, 0).unwrap().to_vec();
        witnesses.iter_mut().for_each(|[.., is_copy]| *is_copy = 0);
        map.set(0, witnesses.try_into().unwrap(), 0).unwrap();
    }

    pub fn lease(&self, packet: &Packet) {
        self.admit(packet);
        self.witness(packet, &[packet.forwarded()]);
    }

    pub fn reported(&mut self) -> Vec<Report> {
        std::iter::from_fn(|| Some(bytemuck::pod_read_unaligned(&self.reports.next()?))).collect()
    }

    pub fn serve(&self, packet: &Packet, slots: u16) {
        self.serve_with(packet, slots, 0);
    }

    pub fn serve_with(&self, packet: &Packet, slots: u16, queue: u64) {
        let outer = self.object.map(SERVICES).unwrap();
        let entry = (packet.tuple().target(), Pick { slots, class: PICK_CLASS, padding: 0, queue });
        Resizable::<Endpoint, Pick>::adopt(SERVICES, outer).unwrap().replace(1, [entry]).unwrap();
    }
}
