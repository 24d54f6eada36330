//! Sends real connections, and finds out where each one ends.

mod connection;
mod culprit;
mod journey;
mod legacy;
mod pod;
mod report;
mod sender;

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use itertools::Itertools;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;

use self::connection::{Connection, Reply};
use self::culprit::{Culprit, Culprits};
use self::journey::{Direction, End, Journeys};
use self::legacy::LegacyTables;
pub(crate) use self::report::{Probed, Report};
pub(crate) use self::sender::Sender;
use crate::dataplane::nftables::trace::Tracer;
use crate::net::Protocol;

/// Long enough for TCP to try again.
const PATIENCE: Duration = Duration::from_secs(3);
/// A packet that has not moved for this long has ended where it is.
const SETTLED: Duration = Duration::from_millis(200);
/// After this, no more rules are looked up.
const LONGEST_RUN: Duration = Duration::from_secs(7);

#[derive(Clone, Copy, Debug)]
struct Destination {
    address: SocketAddr,
    protocol: Protocol,
    /// A UDP server answers only what it understands, and a name server is known by its port.
    is_dns: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "result", rename_all = "snake_case")]
pub(crate) enum Outcome {
    Answered,
    Refused,
    Unreachable {
        error: String,
    },
    NoAnswer {
        last_seen: Option<String>,
    },
    /// On this node.
    Dropped {
        packet: Direction,
        by: Culprit,
    },
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Outcome::Answered => f.write_str("answered"),
            Outcome::Refused => f.write_str("refused"),
            Outcome::Unreachable { error } => write!(f, "unreachable: {error}"),
            Outcome::NoAnswer { .. } => f.write_str("no answer"),
            Outcome::Dropped { packet, by } => {
                let subject = if *packet == Direction::Reply { "the answer was " } else { "" };
                let verb = if by.rejects { "rejected" } else { "dropped" };
                write!(f, "{subject}{verb} on this node")
            }
        }
    }
}

struct Findings {
    /// For each destination, the outcome and the address that its packet last had.
    outcomes: Vec<(Outcome, Option<SocketAddr>)>,
    /// Why packets could not be followed, if so.
    untraced: Option<String>,
}

/// Connects to all destinations at once.
fn probe(sender: &Sender, destinations: &[Destination]) -> Result<Findings> {
    let deadline = Instant::now() + LONGEST_RUN;
    let mut connections = Connection::open_all(sender, destinations)?;
    let tuples = connections.iter().map(Connection::tuple).collect_vec();
    let legacy = LegacyTables::find()?;
    let mut journeys = Journeys::new(&tuples);
    let traced = tuples.iter().flatten().copied().collect_vec();
    let mut tracer = Tracer::start(&traced, &legacy.checkpoints());
    exchange(&mut connections, tracer.as_mut().ok(), &mut journeys)?;
    let untraced = match tracer {
        Err(error) => Some(format!("{error:#}")),
        Ok(_) => journeys.has_gaps.then(|| "the kernel's trace overflowed".into()),
    };

    // Closed now, so that no retransmission counts in the rules' counters.
    let replies = connections.into_iter().map(Connection::close).collect_vec();
    let mut culprits = Culprits::new(sender, legacy, deadline);
    let outcomes = replies.into_iter().zip(destinations).enumerate().map(|(index, (reply, to))| {
        let end = journeys.end(index);
        let blamed = match (&reply, &end) {
            (Some(Reply::Answered), _) | (_, End::Unseen | End::Passed(_)) => None,
            (_, End::Stopped(packet, chain, rule)) => Some((*packet, culprits.nft(chain, *rule))),
            (_, End::Vanished(..)) if untraced.is_some() => None,
            (_, End::Vanished(packet, checkpoint)) => {
                let unexplained = || reply.is_none().then(|| Culprit::kernel(checkpoint.hook));
                culprits.legacy(*checkpoint, *to).or_else(unexplained).map(|by| (*packet, by))
            }
        };
        let outcome = match (blamed, reply) {
            (Some((packet, by)), _) => Outcome::Dropped { packet, by },
            (None, Some(Reply::Answered)) => Outcome::Answered,
            (None, Some(Reply::Refused)) => Outcome::Refused,
            (None, Some(Reply::Failed(error))) => Outcome::Unreachable { error: error.to_string() },
            (None, None) => {
                Outcome::NoAnswer { last_seen: untraced.is_none().then(|| end.to_string()) }
            }
        };
        (outcome, journeys.last_destination(index))
    });
    Ok(Findings { outcomes: outcomes.collect(), untraced })
}

/// Starts the connections, and waits until each has a reply or has ended on this node.
fn exchange(
    connections: &mut [Connection],
    mut tracer: Option<&mut Tracer>,
    journeys: &mut Journeys,
) -> Result<()> {
    let give_up = Instant::now() + PATIENCE;
    for connection in connections.iter_mut() {
        connection.start();
        // After each one, or the events of hundreds would overflow the queue.
        journeys.follow(tracer.as_deref_mut())?;
    }
    let mut was_quiet = false;
    loop {
        connections.iter_mut().for_each(Connection::look_for_reply);
        journeys.follow(tracer.as_deref_mut())?;
        let waiting = connections.iter().enumerate().filter_map(|(n, it)| Some((n, it.awaited()?)));
        let (waiting, mut awaited): (Vec<_>, Vec<_>) = waiting.unzip();
        let has_ended = |index| was_quiet && journeys.end(index).is_on_this_node();
        if waiting.into_iter().all(has_ended) || Instant::now() >= give_up {
            return Ok(());
        }
        awaited.extend(tracer.as_ref().map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN)));
        was_quiet = match poll(&mut awaited, PollTimeout::try_from(SETTLED)?) {
            Err(nix::errno::Errno::EINTR) => false,
            ready => ready.context("cannot wait for the answers")? == 0,
        };
    }
}
