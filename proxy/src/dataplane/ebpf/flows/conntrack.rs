//! What the flow layer reads from conntrack, and changes there.

use std::io;

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP};
use shunt_maps::{Decline, Tuple};

use crate::config::Marks;
use crate::dataplane::ebpf::maps::{address, socket_address};
use crate::kernel::conntrack::{
    ConntrackEntry, ConntrackTuple, IPS_SEEN_REPLY, MSG_GET, MSG_UPDATE, PROTOINFO, PROTOINFO_TCP,
    PROTOINFO_TCP_STATE, TUPLE_ORIG, header, number,
};
use crate::kernel::netlink::{Attributes, Batch, Socket, attribute};
use crate::net::{Family, Protocol};

const CTA_HELP: u16 = 5;
const CTA_TIMEOUT: u16 = 7;
const CTA_MARK: u16 = 8;
const CTA_MARK_MASK: u16 = 21;
/// For the original direction, then the reply.
const CTA_PROTOINFO_TCP_FLAGS: [u16; 2] = [4, 5];

const IPS_SEQ_ADJUST: u32 = 1 << 6;

/// Conntrack's TCP states.
pub(crate) mod state {
    pub const ESTABLISHED: u8 = 3;
    pub const CLOSE_WAIT: u8 = 5;
    pub const CLOSE: u8 = 8;
}

/// The flags that conntrack keeps for each direction of a TCP connection.
pub(super) mod flag {
    /// Packets outside the window are accepted.
    pub const BE_LIBERAL: u8 = 0x08;
    pub const DATA_UNACKNOWLEDGED: u8 = 0x10;
    /// A RST is checked against the highest acknowledgement seen.
    pub const MAXACK_SET: u8 = 0x20;
}

#[derive(Debug)]
pub(crate) struct Connection {
    pub original: Tuple,
    pub reply: Tuple,
    pub mark: u32,
    pub seconds_left: u32,
    pub is_answered: bool,
    /// `None` for UDP.
    pub tcp_state: Option<u8>,
    /// The flags that both directions have.
    pub tcp_flags: u8,
    /// A helper reads its packets, or their sequence numbers are shifted.
    pub needs_every_packet: bool,
}

/// A change to a connection. The default changes nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Update {
    pub set_flags: u8,
    pub clear_flags: u8,
    pub tcp_state: Option<u8>,
    pub seconds_left: Option<u32>,
}

pub(crate) struct Conntrack(Socket);

impl Conntrack {
    pub(crate) fn open() -> io::Result<Conntrack> {
        Socket::open(netlink_sys::protocols::NETLINK_NETFILTER).map(Conntrack)
    }

    /// Finds a connection by either of its directions.
    pub(super) fn find(&mut self, tuple: &Tuple) -> io::Result<Option<Connection>> {
        let mut found = None;
        let request = request(MSG_GET, tuple, |_| {});
        let asked = self.0.query(&request, |_, payload| found = Connection::read(payload));
        unless_gone(asked).map(|()| found)
    }

    /// Visits the connections of both families that have `mark`.
    pub(crate) fn each_marked(
        &mut self,
        mark: u32,
        mut visit: impl FnMut(Connection),
    ) -> io::Result<()> {
        let mut request = Batch::default();
        request.push(MSG_GET, NLM_F_DUMP, &[0; 4], |filter| {
            [CTA_MARK, CTA_MARK_MASK]
                .iter()
                .for_each(|kind| filter.put(*kind, &mark.to_be_bytes()));
        });
        self.0.query(&request, |_, payload| {
            Connection::read(payload).into_iter().for_each(&mut visit)
        })
    }

    pub(super) fn update(&mut self, tuple: &Tuple, update: Update) -> io::Result<()> {
        let Update { set_flags, clear_flags, tcp_state, seconds_left } = update;
        let write_tcp = |tcp: &mut Attributes<'_>| {
            tcp_state.inspect(|state| tcp.put(PROTOINFO_TCP_STATE, &[*state]));
            for kind in CTA_PROTOINFO_TCP_FLAGS {
                tcp.put(kind, &[set_flags, set_flags | clear_flags]);
            }
        };
        let request = request(MSG_UPDATE, tuple, |message| {
            if tuple.is_tcp() {
                message.nest(PROTOINFO, |info| info.nest(PROTOINFO_TCP, write_tcp));
            }
            seconds_left.inspect(|seconds| message.put(CTA_TIMEOUT, &seconds.to_be_bytes()));
        });
        unless_gone(self.0.query(&request, |_, _| {}))
    }
}

impl Connection {
    /// The conditions for admission that can be judged at any time, and not only after a packet.
    pub(super) fn check_kind(&self, marks: Marks) -> Result<(), Decline> {
        if self.mark & marks.connection == 0 {
            Err(Decline::NotService)
        } else if self.needs_every_packet {
            Err(Decline::ConntrackHelper)
        } else if self.original.is_tcp() && self.tcp_state != Some(state::ESTABLISHED) {
            Err(Decline::NotEstablished)
        } else {
            Ok(())
        }
    }

    fn read(payload: &[u8]) -> Option<Connection> {
        let entry @ ConntrackEntry { original, reply, mark, attributes } =
            ConntrackEntry::read(payload)?;
        let [original_flags, reply_flags] =
            CTA_PROTOINFO_TCP_FLAGS.map(|it| entry.tcp(it).unwrap_or(0));
        let status = entry.status()?;
        Some(Connection {
            original: tuple(original),
            reply: tuple(reply),
            mark,
            seconds_left: number(attributes, CTA_TIMEOUT)?,
            is_answered: status & IPS_SEEN_REPLY != 0,
            tcp_state: entry.tcp(PROTOINFO_TCP_STATE),
            tcp_flags: original_flags & reply_flags,
            needs_every_packet: status & IPS_SEQ_ADJUST != 0
                || attribute(attributes, CTA_HELP).is_some(),
        })
    }
}

fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    result
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn request(kind: u16, tuple: &Tuple, more: impl FnOnce(&mut Attributes<'_>)) -> Batch {
    let is_v4 = tuple.version == 4;
    let direction = ConntrackTuple {
        protocol: if tuple.is_tcp() { Protocol::Tcp } else { Protocol::Udp },
        ends: [
            socket_address(tuple.source, tuple.source_port, is_v4),
            socket_address(tuple.destination, tuple.destination_port, is_v4),
        ],
    };
    let mut batch = Batch::default();
    batch.push(kind, NLM_F_ACK, &header(if is_v4 { Family::V4 } else { Family::V6 }), |message| {
        direction.write(TUPLE_ORIG, message);
        more(message);
    });
    batch
}

pub(super) fn tuple(
    ConntrackTuple { protocol, ends: [source, destination] }: ConntrackTuple,
) -> Tuple {
    Tuple {
        source: address(source.ip()),
        destination: address(destination.ip()),
        source_port: source.port().to_be(),
        destination_port: destination.port().to_be(),
        protocol: protocol.number().into(),
        version: if source.is_ipv4() { 4 } else { 6 },
    }
}
