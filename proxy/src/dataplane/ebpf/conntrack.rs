//! What the flow layer asks of conntrack, one connection at a time.

use std::io;
use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::NLM_F_ACK;
use shunt_maps::{Address, Tuple};

use super::slots::{address, ip};
use crate::kernel::conntrack::{Direction, Entry, MSG_GET, MSG_UPDATE, TUPLE_ORIG, header, number};
use crate::kernel::netlink::{Attributes, Batch, Socket, attribute};
use crate::net::{Family, Protocol};

const CTA_STATUS: u16 = 3;
const CTA_PROTOINFO: u16 = 4;
const CTA_HELP: u16 = 5;
const CTA_TIMEOUT: u16 = 7;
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
        let asked = self.0.query(&request(MSG_GET, tuple, |_| {}), |_, payload| {
            found = Entry::read(payload).and_then(|entry| connection(&entry));
        });
        unless_gone(asked).map(|()| found)
    }

    /// Has conntrack accept a TCP connection's packets whatever it has missed, and forget what it
    /// concluded from the last ones that it saw. `timeout`, in seconds, restarts its timer.
    pub(super) fn loosen(&mut self, tuple: &Tuple, timeout: Option<u32>) -> io::Result<()> {
        let flags_and_mask = [BE_LIBERAL, BE_LIBERAL | DATA_UNACKNOWLEDGED | MAXACK_SET];
        let update = request(MSG_UPDATE, tuple, |message| {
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
    let family = if tuple.version == 4 { Family::V4 } else { Family::V6 };
    let end = |address: Address, port: u16| {
        // An IPv6 packet may carry a mapped address, which must stay one.
        let as_v6 = IpAddr::from(bytemuck::cast::<_, [u8; 16]>(address));
        SocketAddr::new(if family == Family::V4 { ip(address) } else { as_v6 }, u16::from_be(port))
    };
    let direction = Direction {
        protocol: if is_tcp(tuple) { Protocol::Tcp } else { Protocol::Udp },
        ends: [
            end(tuple.source, tuple.source_port),
            end(tuple.destination, tuple.destination_port),
        ],
    };
    let mut batch = Batch::default();
    batch.push(kind, NLM_F_ACK, &header(family), |message| {
        direction.write(TUPLE_ORIG, message);
        more(message);
    });
    batch
}

fn connection(entry: &Entry<'_>) -> Option<Connection> {
    let tcp_state = [CTA_PROTOINFO, CTA_PROTOINFO_TCP, CTA_PROTOINFO_TCP_STATE];
    let stage = match tcp_state.into_iter().try_fold(entry.attributes, attribute) {
        // ESTABLISHED; then LAST_ACK, TIME_WAIT and CLOSE.
        None | Some([3]) => Stage::Open,
        Some([6..=8]) => Stage::Closed,
        Some(_) => Stage::Between,
    };
    Some(Connection {
        original: tuple(entry.original),
        reply: tuple(entry.reply),
        mark: entry.mark,
        stage,
        needs_every_packet: number(entry.attributes, CTA_STATUS)? & IPS_SEQ_ADJUST != 0
            || attribute(entry.attributes, CTA_HELP).is_some(),
    })
}

fn tuple(Direction { protocol, ends: [source, destination] }: Direction) -> Tuple {
    Tuple {
        source: address(source.ip()),
        destination: address(destination.ip()),
        source_port: source.port().to_be(),
        destination_port: destination.port().to_be(),
        protocol: protocol.number().into(),
        version: if source.is_ipv4() { 4 } else { 6 },
    }
}
