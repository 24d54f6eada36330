//! Runs on the tracker's thread. It times each handshake, feeds the judges, and redirects the
//! connections that go unanswered.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

use super::handshake::{Handshake, Handshakes, Progress};
use super::judge::{Judge, REDIRECT_AGE};
use super::report::REDIRECTED;
use super::{DirectFrontends, PortKey, Ruling};
use crate::net::Protocol;
use crate::plan::{Backend, Backends, Ejection, Failure};
use crate::traffic::{Outcome, OutcomeKind};

const ROUND: Duration = Duration::from_millis(20);
/// A connection that could not be redirected is looked at again before each retransmission.
const RETRANSMISSION_GAP: Duration = Duration::from_secs(1);
/// After this long a connection is left to itself.
const WATCHED_FOR: Duration = Duration::from_secs(8);
/// For one port, so that a flood on one Service does not blind the others.
const MAX_WAITING: usize = 1024;

pub(super) struct Watcher {
    /// A port's new members. There are none once it is no longer watched.
    members: UnboundedReceiver<(PortKey, Backends, DirectFrontends)>,
    rulings: UnboundedSender<Ruling>,
    handshakes: Handshakes,
    ports: FxHashMap<PortKey, Port>,
    /// The ports that the next round must look at.
    busy: FxHashSet<PortKey>,
    next_round: Instant,
}

#[derive(Default)]
struct Port {
    judge: Judge,
    direct: DirectFrontends,
    published: Vec<Ejection>,
    waiting: FxHashMap<u64, Waiting>,
    /// By client: from which backend, and when.
    redirected: FxHashMap<SocketAddr, (Backend, Instant)>,
}

struct Waiting {
    handshake: Handshake,
    opened: Instant,
    next_look: Instant,
    /// It was redirected, and got the same backend again. That may be one that is only slow, and
    /// the client's by a hash or a pin, so it now has time to answer.
    has_come_back: bool,
    /// Its next SYN would get the same backend, so it is never redirected.
    is_direct: bool,
}

impl Watcher {
    pub(super) fn new(
        members: UnboundedReceiver<(PortKey, Backends, DirectFrontends)>,
        rulings: UnboundedSender<Ruling>,
    ) -> io::Result<Watcher> {
        let (handshakes, next_round) = (Handshakes::open()?, Instant::now());
        let (ports, busy) = Default::default();
        Ok(Watcher { members, rulings, handshakes, ports, busy, next_round })
    }

    pub(super) fn observe(&mut self, outcomes: &[Outcome]) {
        let now = Instant::now();
        while let Ok((key, members, direct)) = self.members.try_recv() {
            let port = self.ports.entry(key.clone()).or_default();
            port.judge.set_members(members);
            port.direct = direct;
            self.busy.insert(key);
        }
        for outcome in outcomes.iter().filter(|it| it.frontend.protocol == Protocol::Tcp) {
            let key = (Arc::clone(&outcome.service), outcome.frontend.family());
            if let Some(port) = self.ports.get_mut(&key) {
                port.observe(outcome, now);
                self.busy.insert(key);
            }
        }
        if now >= self.next_round {
            self.next_round = now + ROUND;
            std::mem::take(&mut self.busy).into_iter().for_each(|key| self.attend(key, now));
        }
    }

    fn attend(&mut self, key: PortKey, now: Instant) {
        let Some(port) = self.ports.get_mut(&key) else { return };
        if let Err(error) = port.look_at_waiting(&mut self.handshakes, now) {
            tracing::warn!("cannot follow the unanswered connections of {}: {error}", key.0);
        }
        let verdicts = port.judge.decide(now);
        let ejections = port.judge.ejections();
        if !verdicts.is_empty() || ejections != port.published {
            port.published.clone_from(&ejections);
            let _ = self.rulings.send(Ruling { port: key.clone(), ejections, verdicts });
        }
        port.redirected.retain(|_, (_, time)| now - *time < 3 * RETRANSMISSION_GAP);
        if !port.judge.has_members() {
            self.ports.remove(&key);
        } else if port.judge.has_open_cases() || port.waiting.len() + port.redirected.len() > 0 {
            self.busy.insert(key);
        }
    }
}

impl Port {
    fn observe(&mut self, outcome: &Outcome, now: Instant) {
        let &Outcome { kind, connection, client, frontend, zone, backend, .. } = outcome;
        let mut take_opening_time = || self.waiting.remove(&connection).map(|it| it.opened);
        match kind {
            OutcomeKind::Answered => {
                let handshake = take_opening_time().map(|opened| now - opened);
                self.judge.answered(client.ip(), backend, handshake, now);
            }
            OutcomeKind::Established => self.judge.connected(client.ip(), now),
            OutcomeKind::Refused => {
                let opened = take_opening_time().unwrap_or(now);
                self.judge.failed(client.ip(), backend, Failure::Refused, opened);
            }
            OutcomeKind::Closed => drop(take_opening_time()),
            OutcomeKind::Opened | OutcomeKind::Found if self.waiting.len() < MAX_WAITING => {
                let is_new = kind == OutcomeKind::Opened;
                if is_new {
                    self.judge.opened(backend, now);
                }
                let redirected_from = self.redirected.remove(&client).map(|(from, _)| from);
                let waiting = Waiting {
                    handshake: Handshake { client, dialled: frontend.address(), zone, backend },
                    opened: now,
                    // A found one is mostly long answered, which a first look at once shows.
                    next_look: if is_new { now + self.judge.patience(backend) } else { now },
                    has_come_back: redirected_from == Some(backend),
                    is_direct: (self.direct.get(&frontend))
                        .is_some_and(|direct| direct.has_picked(client.ip(), backend)),
                };
                self.waiting.insert(connection, waiting);
            }
            _ => {}
        }
    }

    /// Conntrack has the last word, so an answer that the tracker reports late does no harm.
    fn look_at_waiting(&mut self, handshakes: &mut Handshakes, now: Instant) -> io::Result<()> {
        let due = Vec::from_iter(self.waiting.extract_if(|_, it| it.next_look <= now));
        for (connection, mut waiting) in due {
            let Waiting { handshake, opened, has_come_back, .. } = waiting;
            let (Handshake { client, backend, .. }, age) = (handshake, now - opened);
            let id = match handshakes.progress(&handshake)? {
                Progress::Unanswered(id) => id,
                Progress::Answered => {
                    self.judge.answered(client.ip(), backend, Some(age), now);
                    continue;
                }
                Progress::Gone => continue,
            };
            let patience = self.judge.patience(backend);
            if age >= patience {
                self.judge.failed(client.ip(), backend, Failure::Unanswered, opened);
            }
            let should_move = age >= REDIRECT_AGE
                && !waiting.is_direct
                && (self.judge.is_out(backend)
                    || !has_come_back
                        && !self.judge.is_queued(backend, opened, now)
                        && self.judge.has_alternative_to(backend, now));
            if should_move && handshakes.forget(&handshake, id)? {
                REDIRECTED.inc();
                self.redirected.insert(client, (backend, now));
            } else if age < WATCHED_FOR {
                waiting.next_look = [patience, REDIRECT_AGE]
                    .into_iter()
                    .find(|mark| age < *mark)
                    .map_or(waiting.next_look + RETRANSMISSION_GAP, |mark| opened + mark);
                self.waiting.insert(connection, waiting);
            }
        }
        Ok(())
    }
}
