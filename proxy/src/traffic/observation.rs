//! What one of conntrack's messages says of a connection.

use std::net::SocketAddr;

use netlink_packet_core::NLM_F_CREATE;

use super::Volume;
use crate::kernel::conntrack::{
    ConntrackTuple, ID, IPS_SEEN_REPLY, MARK, MSG_DELETE, PROTOINFO, PROTOINFO_TCP,
    PROTOINFO_TCP_STATE, STATUS, TUPLE_ORIG, TUPLE_REPLY, ZONE,
};
use crate::kernel::netlink::{attribute, attributes};
use crate::plan::{Backend, Frontend};

const COUNTERS_ORIG: u16 = 9;
const COUNTERS_REPLY: u16 = 10;
const COUNTERS_PACKETS: u16 = 1;
const COUNTERS_BYTES: u16 = 2;
const TIMESTAMP: u16 = 20;
const TIMESTAMP_START: u16 = 1;
const IPS_ASSURED: u32 = 1 << 2;

/// Conntrack's TCP states.
pub(super) mod state {
    pub const SYN_SENT: u8 = 1;
    pub const ESTABLISHED: u8 = 3;
    pub const CLOSE_WAIT: u8 = 5;
    pub const LAST_ACK: u8 = 6;
    pub const CLOSE: u8 = 8;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Occasion {
    Created,
    /// It was looked up, or has changed.
    Seen,
    Deleted,
}

/// A connection's ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Ends {
    pub client: SocketAddr,
    pub frontend: Frontend,
    pub backend: Backend,
    pub zone: u16,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Observation {
    pub occasion: Occasion,
    /// A keyed hash, so no client can choose it.
    pub id: u32,
    pub ends: Ends,
    pub mark: u32,
    pub is_answered: bool,
    pub is_assured: bool,
    /// An event has it only if it changed.
    pub tcp_state: Option<u8>,
    /// Sent by the client, then received. Events lack them, but for a deletion.
    pub volumes: Option<[Volume; 2]>,
    /// In nanoseconds since the epoch. Events lack it likewise.
    pub started: Option<u64>,
}

impl Observation {
    /// Takes a message's type, flags and payload. One pass, since it runs for every connection.
    pub(super) fn read(kind: u16, flags: u16, payload: &[u8]) -> Option<Observation> {
        let (mut original, mut reply, mut id, mut tcp_state, mut sent, mut received) =
            (None, None, None, None, None, None);
        let (mut status, mut mark, mut zone, mut started) = (0, 0, 0, None);
        for (kind, value) in attributes(payload.get(4..)?) {
            let number = || value.try_into().ok().map(u32::from_be_bytes);
            match kind {
                TUPLE_ORIG => original = ConntrackTuple::read(value),
                TUPLE_REPLY => reply = ConntrackTuple::read(value),
                ID => id = number(),
                STATUS => status = number()?,
                MARK => mark = number()?,
                ZONE => zone = u16::from_be_bytes(value.try_into().ok()?),
                COUNTERS_ORIG => sent = volume(value),
                COUNTERS_REPLY => received = volume(value),
                TIMESTAMP => started = long_number(value, TIMESTAMP_START),
                PROTOINFO => {
                    let tcp = attribute(value, PROTOINFO_TCP);
                    tcp_state = tcp.and_then(|tcp| attribute(tcp, PROTOINFO_TCP_STATE)?.first());
                }
                _ => {}
            }
        }
        let ConntrackTuple { protocol, ends: [client, dialled] } = original?;
        let [backend, _] = reply?.ends;
        Some(Observation {
            occasion: match kind {
                MSG_DELETE => Occasion::Deleted,
                _ if flags & NLM_F_CREATE != 0 => Occasion::Created,
                _ => Occasion::Seen,
            },
            id: id?,
            ends: Ends {
                client,
                frontend: Frontend { ip: dialled.ip(), port: dialled.port(), protocol },
                backend: Backend { ip: backend.ip(), port: backend.port() },
                zone,
            },
            mark,
            is_answered: status & IPS_SEEN_REPLY != 0,
            is_assured: status & IPS_ASSURED != 0,
            tcp_state: tcp_state.copied(),
            volumes: sent.zip(received).map(Into::into),
            started,
        })
    }

    /// The id alone is too short to tell many connections apart.
    pub(super) fn key(&self) -> u64 {
        let Ends { client, frontend, .. } = self.ends;
        u64::from(client.port()) << 48 | u64::from(frontend.port) << 32 | u64::from(self.id)
    }

    /// Both sides have closed, or one has reset.
    pub(super) fn has_ended(&self) -> bool {
        let is_closed = |it| (state::LAST_ACK..=state::CLOSE).contains(&it);
        self.occasion == Occasion::Deleted || self.tcp_state.is_some_and(is_closed)
    }

    /// Conntrack deletes a connection at once when a RST comes before any other reply. The counters
    /// tell the backend's RST from the client's.
    pub(super) fn is_refusal(&self) -> bool {
        let was_reset = match self.volumes {
            Some([_, received]) => received.packets > 0,
            None => self.tcp_state == Some(state::CLOSE),
        };
        self.occasion == Occasion::Deleted && !self.is_answered && was_reset
    }
}

fn long_number(attributes: &[u8], kind: u16) -> Option<u64> {
    Some(u64::from_be_bytes(attribute(attributes, kind)?.try_into().ok()?))
}

fn volume(counters: &[u8]) -> Option<Volume> {
    let read = |kind| long_number(counters, kind);
    Some(Volume { packets: read(COUNTERS_PACKETS)?, bytes: read(COUNTERS_BYTES)? })
}
