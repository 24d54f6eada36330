//! What the flow layer asks of conntrack, one connection at a time.

use std::io;

use netlink_packet_core::NLM_F_ACK;
use shunt_maps::Tuple;

use super::slots::{address, ip};
use crate::kernel::netlink::{Attributes, Batch, Socket, attribute};
use crate::net::Protocol;

const UPDATE: u16 = 1 << 8;
const GET: u16 = 1 << 8 | 1;
const MESSAGE_HEADER: usize = 4;

const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_STATUS: u16 = 3;
const CTA_PROTOINFO: u16 = 4;
const CTA_HELP: u16 = 5;
const CTA_TIMEOUT: u16 = 7;
const CTA_MARK: u16 = 8;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
/// Source, then destination.
const CTA_IP_V4: [u16; 2] = [1, 2];
const CTA_IP_V6: [u16; 2] = [3, 4];
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_PORTS: [u16; 2] = [2, 3];
const CTA_PROTOINFO_TCP: u16 = 1;
const CTA_PROTOINFO_TCP_STATE: u16 = 1;
const CTA_PROTOINFO_TCP_FLAGS: [u16; 2] = [4, 5];

const IPS_SEQ_ADJUST: u32 = 1 << 6;
const BE_LIBERAL: u8 = 0x08;
const DATA_UNACKNOWLEDGED: u8 = 0x10;
const MAXACK_SET: u8 = 0x20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Open,
    /// Opening, or closed in one direction.
    Between,
    Closed,
}

#[derive(Debug)]
pub(super) struct Connection {
    pub original: Tuple,
    pub reply: Tuple,
    pub mark: u32,
    pub stage: Stage,
    /// A helper reads its packets, or their sequence numbers are shifted.
    pub needs_every_packet: bool,
}

pub(super) struct Conntrack(Socket);

impl Conntrack {
    pub(super) fn open() -> io::Result<Conntrack> {
        Socket::open(netlink_sys::protocols::NETLINK_NETFILTER).map(Conntrack)
    }

    /// Finds a connection by either of its directions.
    pub(super) fn find(&mut self, tuple: &Tuple) -> io::Result<Option<Connection>> {
        let mut found = None;
        let asked = self.0.query(&request(GET, tuple, |_| {}), |_, payload| {
            found = payload.get(MESSAGE_HEADER..).and_then(|rest| parse(rest, tuple));
        });
        unless_gone(asked).map(|()| found)
    }

    /// Has conntrack accept a TCP connection's packets whatever it has missed, and forget what it
    /// concluded from the last ones that it saw. `timeout`, in seconds, restarts its timer.
    pub(super) fn loosen(&mut self, tuple: &Tuple, timeout: Option<u32>) -> io::Result<()> {
        let flags_and_mask = [BE_LIBERAL, BE_LIBERAL | DATA_UNACKNOWLEDGED | MAXACK_SET];
        let update = request(UPDATE, tuple, |message| {
            message.nest(CTA_PROTOINFO, |info| {
                info.nest(CTA_PROTOINFO_TCP, |tcp| {
                    CTA_PROTOINFO_TCP_FLAGS.iter().for_each(|kind| tcp.put(*kind, &flags_and_mask));
                });
            });
            if let Some(timeout) = timeout {
                message.put(CTA_TIMEOUT, &timeout.to_be_bytes());
            }
        });
        unless_gone(self.0.query(&update, |_, _| {}))
    }
}

fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    result
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

pub(super) fn is_tcp(tuple: &Tuple) -> bool {
    tuple.protocol == u16::from(Protocol::Tcp.number())
}

fn request(kind: u16, tuple: &Tuple, more: impl FnOnce(&mut Attributes<'_>)) -> Batch {
    let (family, kinds) =
        if tuple.version == 4 { (libc::AF_INET, CTA_IP_V4) } else { (libc::AF_INET6, CTA_IP_V6) };
    let mut batch = Batch::default();
    batch.push(kind, NLM_F_ACK, &[family as u8, 0, 0, 0], |message| {
        message.nest(CTA_TUPLE_ORIG, |nest| {
            nest.nest(CTA_TUPLE_IP, |addresses| {
                for (kind, address) in kinds.into_iter().zip([tuple.source, tuple.destination]) {
                    match tuple.version {
                        4 => addresses.ip(kind, ip(address)),
                        _ => addresses.put(kind, bytemuck::bytes_of(&address)),
                    }
                }
            });
            nest.nest(CTA_TUPLE_PROTO, |ports| {
                ports.put(CTA_PROTO_NUM, &[tuple.protocol as u8]);
                ports.put(CTA_PROTO_PORTS[0], &tuple.source_port.to_ne_bytes());
                ports.put(CTA_PROTO_PORTS[1], &tuple.destination_port.to_ne_bytes());
            });
        });
        more(message);
    });
    batch
}

fn parse(message: &[u8], asked: &Tuple) -> Option<Connection> {
    let number = |kind| Some(u32::from_be_bytes(attribute(message, kind)?.try_into().ok()?));
    let tcp_state = [CTA_PROTOINFO, CTA_PROTOINFO_TCP, CTA_PROTOINFO_TCP_STATE];
    let stage = match tcp_state.into_iter().try_fold(message, attribute) {
        // ESTABLISHED; then LAST_ACK, TIME_WAIT and CLOSE.
        None | Some([3]) => Stage::Open,
        Some([6..=8]) => Stage::Closed,
        Some(_) => Stage::Between,
    };
    Some(Connection {
        original: parse_tuple(attribute(message, CTA_TUPLE_ORIG)?, asked)?,
        reply: parse_tuple(attribute(message, CTA_TUPLE_REPLY)?, asked)?,
        mark: number(CTA_MARK).unwrap_or(0),
        stage,
        needs_every_packet: number(CTA_STATUS)? & IPS_SEQ_ADJUST != 0
            || attribute(message, CTA_HELP).is_some(),
    })
}

fn parse_tuple(nest: &[u8], like: &Tuple) -> Option<Tuple> {
    let (addresses, ports) = (attribute(nest, CTA_TUPLE_IP)?, attribute(nest, CTA_TUPLE_PROTO)?);
    let [source, destination] = [0, 1].map(|end| match like.version {
        4 => Some(address(<[u8; 4]>::try_from(attribute(addresses, CTA_IP_V4[end])?).ok()?.into())),
        _ => bytemuck::try_pod_read_unaligned(attribute(addresses, CTA_IP_V6[end])?).ok(),
    });
    let [source_port, destination_port] =
        CTA_PROTO_PORTS.map(|kind| bytemuck::try_pod_read_unaligned(attribute(ports, kind)?).ok());
    Some(Tuple {
        source: source?,
        destination: destination?,
        source_port: source_port?,
        destination_port: destination_port?,
        ..*like
    })
}
