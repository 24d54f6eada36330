//! How far each connection's packets got on this node, by the kernel's trace.

use std::fmt;
use std::io;
use std::net::SocketAddr;

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::dataplane::nftables::trace::{Checkpoint, NftChain, Step, TraceEvent, Tracer};
use crate::kernel::conntrack::ConntrackTuple;
use crate::net::Protocol;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Direction {
    Request,
    Reply,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum End {
    #[default]
    Unseen,
    /// It left by the link with this index, or else went to a socket of the node.
    Passed(Option<u32>),
    /// By the nftables rule with this handle, or else by the chain's policy.
    Stopped(Direction, NftChain, Option<u64>),
    /// After this checkpoint, through something that nftables does not trace.
    Vanished(Direction, Checkpoint),
}

impl End {
    pub(super) fn is_on_this_node(&self) -> bool {
        matches!(self, End::Stopped(..) | End::Vanished(..))
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            End::Unseen => f.write_str("it never passed this node's netfilter"),
            End::Passed(None) => f.write_str("it reached this node's own sockets"),
            End::Passed(Some(index)) => {
                let name = nix::net::if_::if_indextoname(*index).unwrap_or_default();
                write!(
                    f,
                    "it passed this node's rules and left by {}",
                    name.to_bytes().escape_ascii()
                )
            }
            End::Stopped(..) | End::Vanished(..) => f.write_str("it ended on this node"),
        }
    }
}

#[derive(Clone, Default)]
struct Journey {
    /// Of the latest packet in each direction.
    request: End,
    reply: End,
    last_destination: Option<SocketAddr>,
}

/// A connection's index, and one of its directions.
type Leg = (usize, Direction);

#[derive(Default)]
pub(super) struct Journeys {
    journeys: Vec<Journey>,
    /// Every form that NAT has given a connection's addresses.
    by_tuple: FxHashMap<(Protocol, [SocketAddr; 2]), Leg>,
    by_packet: FxHashMap<u32, Leg>,
    /// Events were lost, so a packet may have got further than it seems.
    pub has_gaps: bool,
}

impl Journeys {
    pub(super) fn new(connections: &[Option<ConntrackTuple>]) -> Journeys {
        let journeys = vec![Journey::default(); connections.len()];
        let mut all = Journeys { journeys, ..Journeys::default() };
        for (index, tuple) in connections.iter().enumerate() {
            tuple.inspect(|tuple| all.learn(*tuple, index));
        }
        all
    }

    pub(super) fn follow(&mut self, tracer: Option<&mut Tracer>) -> io::Result<()> {
        if let Some(tracer) = tracer {
            self.has_gaps |= !tracer.read(|event| self.note(event))?;
        }
        Ok(())
    }

    /// The reply counts only if the request got through.
    pub(super) fn end(&self, connection: usize) -> End {
        let Journey { request, reply, .. } = &self.journeys[connection];
        if !request.is_on_this_node() && reply.is_on_this_node() { reply } else { request }.clone()
    }

    pub(super) fn last_destination(&self, connection: usize) -> Option<SocketAddr> {
        self.journeys[connection].last_destination
    }

    fn learn(&mut self, request: ConntrackTuple, connection: usize) {
        let ConntrackTuple { protocol, ends: [source, destination] } = request;
        self.by_tuple.insert((protocol, [source, destination]), (connection, Direction::Request));
        self.by_tuple.insert((protocol, [destination, source]), (connection, Direction::Reply));
    }

    /// A packet's addresses change at a NAT, and its id may at a link, but not both at once.
    fn note(&mut self, TraceEvent { packet, tuple, step }: TraceEvent) {
        let known = tuple.and_then(|it| self.by_tuple.get(&(it.protocol, it.ends)));
        let Some(&(connection, direction)) = known.or(self.by_packet.get(&packet)) else { return };
        self.by_packet.insert(packet, (connection, direction));
        if let (Some(tuple), Direction::Request) = (tuple, direction) {
            self.learn(tuple, connection);
            self.journeys[connection].last_destination = Some(tuple.ends[1]);
        }
        let journey = &mut self.journeys[connection];
        let end = match direction {
            Direction::Request => &mut journey.request,
            Direction::Reply => &mut journey.reply,
        };
        *end = match step {
            Step::Passed(Checkpoint::DELIVERED, _) => End::Passed(None),
            Step::Passed(Checkpoint::SENT, link) => End::Passed(link),
            Step::Passed(checkpoint, _) => End::Vanished(direction, checkpoint),
            Step::Stopped(chain, rule) => End::Stopped(direction, chain, rule),
            Step::WentOn => return,
        };
    }
}
