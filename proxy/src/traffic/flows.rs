//! Single connections, for `shunt flows`. The command reads conntrack in its own process, so a
//! table of any size costs the proxy nothing.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant, SystemTime};

use netlink_sys::protocols::NETLINK_NETFILTER;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::Volume;
use super::connections::PATIENCE;
use super::observation::{Ends, Observation, Occasion, state};
use super::socket::{self, Drained, EventSocket, Interest};
use crate::kernel::netlink::Socket;
use crate::net::Protocol;
use crate::plan::{Backend, Frontend};

/// A watch that knows more connections forgets them, and may then tell of a state twice.
const MOST_REMEMBERED: usize = 200_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum FlowState {
    Opening,
    Open,
    Closing,
    Closed,
    Refused,
    Unanswered,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Flow {
    pub client: SocketAddr,
    /// As the client dialled it.
    pub frontend: Frontend,
    pub backend: Backend,
    pub state: FlowState,
    /// `None` if it began while tracking was off, and so are the volumes.
    pub age: Option<Duration>,
    /// Sent by the client, then received, as far as conntrack saw them.
    pub volumes: Option<[Volume; 2]>,
}

impl Flow {
    /// `None` for a connection whose destination was not translated.
    fn of(seen: &Observation, now: SystemTime) -> Option<Flow> {
        let Ends { client, frontend, backend, .. } = seen.ends;
        let started = seen.started.map(|it| SystemTime::UNIX_EPOCH + Duration::from_nanos(it));
        let age = started.map(|it| now.duration_since(it).unwrap_or_default());
        let state = match seen.tcp_state {
            _ if seen.is_refusal() => FlowState::Refused,
            _ if !seen.is_answered && (seen.has_ended() || age >= Some(PATIENCE)) => {
                FlowState::Unanswered
            }
            _ if !seen.is_answered => FlowState::Opening,
            _ if seen.has_ended() => FlowState::Closed,
            None | Some(state::ESTABLISHED) => FlowState::Open,
            Some(it) if it > state::ESTABLISHED && it <= state::CLOSE_WAIT => FlowState::Closing,
            Some(_) => FlowState::Opening,
        };
        let flow = Flow { client, frontend, backend, state, age, volumes: seen.volumes };
        (backend.address() != frontend.address()).then_some(flow)
    }

    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.state, FlowState::Closed | FlowState::Refused)
    }
}

/// Visits the translated connections in conntrack, and keeps none.
pub(crate) fn each_flow(mut visit: impl FnMut(Flow)) -> io::Result<()> {
    // One moment for all, so that their ages give their order.
    let now = SystemTime::now();
    socket::dump(|seen| Flow::of(seen, now).into_iter().for_each(&mut visit))
}

/// Tells of each connection as it starts, is established, fails or ends.
pub(crate) struct FlowWatch {
    events: EventSocket,
    lookups: Socket,
    told: FxHashMap<u64, FlowState>,
    /// No event says that a reply has failed to come, so these are looked at again.
    started: VecDeque<(Instant, u64, Ends)>,
}

impl FlowWatch {
    /// `mark` is the one that the rules give a Service's connections.
    pub(crate) fn open(mark: u32) -> io::Result<FlowWatch> {
        let mut events = EventSocket::open(mark)?;
        events.want(Interest { mark, one_in: 1, has_updates: true })?;
        let (lookups, (told, started)) = (Socket::open(NETLINK_NETFILTER)?, Default::default());
        Ok(FlowWatch { events, lookups, told, started })
    }

    /// What has happened since the last call, and whether the kernel had to drop any of it.
    pub(crate) fn changes(&mut self) -> io::Result<(Vec<Flow>, bool)> {
        if self.told.len() > MOST_REMEMBERED {
            self.told.clear();
        }
        let (now, mut all) = (Instant::now(), Vec::new());
        let drained = self.events.drain(|seen| all.push(*seen))?;
        let mut changes = Vec::new();
        for seen in &all {
            let flow = Flow::of(seen, SystemTime::now());
            let Some(mut flow) = flow.filter(|flow| self.is_news(seen, flow)) else {
                continue;
            };
            if seen.occasion == Occasion::Created {
                self.started.push_back((now, seen.key(), seen.ends));
            } else if flow.has_ended() && seen.occasion == Occasion::Seen {
                // Such an event has neither counters nor a start.
                if let Some(found) = self.find(seen.key(), &seen.ends)? {
                    (flow.age, flow.volumes) = (found.age, found.volumes);
                }
            }
            changes.push(flow);
        }
        while let Some((_, key, ends)) = self.started.pop_front_if(|it| now - it.0 >= PATIENCE) {
            if self.told.get(&key) == Some(&FlowState::Opening)
                && let Some(flow) = self.find(key, &ends)?
                && matches!(flow.state, FlowState::Opening | FlowState::Unanswered)
            {
                self.told.insert(key, FlowState::Unanswered);
                changes.push(Flow { state: FlowState::Unanswered, ..flow });
            }
        }
        Ok((changes, drained == Drained::WithLosses))
    }

    fn is_news(&mut self, seen: &Observation, flow: &Flow) -> bool {
        let is_tcp = flow.frontend.protocol == Protocol::Tcp;
        match (seen.occasion, flow.state) {
            (Occasion::Deleted, state) => match self.told.remove(&seen.key()) {
                Some(told) => told != state,
                // Conntrack keeps a closed connection for minutes, so this one is long over.
                None => state != FlowState::Closed || seen.tcp_state <= Some(state::CLOSE_WAIT),
            },
            (Occasion::Seen, FlowState::Opening | FlowState::Closing) => false,
            (Occasion::Seen, _) if is_tcp && seen.tcp_state.is_none() => false,
            (_, state) => self.told.insert(seen.key(), state) != Some(state),
        }
    }

    fn find(&mut self, key: u64, ends: &Ends) -> io::Result<Option<Flow>> {
        let found = socket::find(&mut self.lookups, ends)?;
        Ok(found.filter(|it| it.key() == key).and_then(|it| Flow::of(&it, SystemTime::now())))
    }
}
