//! Decides which backends of one Service port are out. Pure: the caller gives the time.
//! `docs/balancing.md` states these rules for users.

mod clients;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use itertools::Itertools;

use self::clients::{Clients, Standing};
use crate::plan::{Backend, Backends, Ejection, Failure};

/// A SYN counts as unanswered after this long, or twice the backend's last handshake if more.
const LEAST_PATIENCE: Duration = Duration::from_millis(250);
/// An unanswered connection is redirected at this age. The client sends its SYN again at 1 s.
pub(super) const REDIRECT_AGE: Duration = Duration::from_millis(700);
/// A sibling that has kept a SYN waiting for this long may be failing too.
const STALL: Duration = Duration::from_millis(100);
/// A queue that lets no answer through for this long has stopped.
const QUEUE_STEP: Duration = Duration::from_millis(500);

/// Longer than the gap between a client's first SYNs, so that the next one misses the backend.
const FIRST_PAUSE: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// How long a failure counts against a backend, and an answer for it.
const RECENT: Duration = Duration::from_secs(10);
/// How long an answer outweighs the failures of strangers.
const RECENT_FOR_STRANGERS: Duration = Duration::from_secs(60);
/// A backend that is up misses this many clients of its share by a chance of one in nine million.
const MISSED_NEWCOMERS: u64 = 16;
const MAX_COMPLAINTS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Ejected { backend: Backend, failure: Failure, pause: Duration },
    Returned(Backend),
}

#[derive(Default)]
pub(super) struct Judge {
    /// Sorted.
    members: Backends,
    /// Only of the members that had a connection.
    records: BTreeMap<Backend, Record>,
    clients: Clients,
}

#[derive(Default)]
struct Record {
    /// The last two clients that it answered, latest first.
    served: [Option<(IpAddr, Instant)>; 2],
    /// How long its last answer took.
    handshake: Option<Duration>,
    /// When the youngest connection that it has answered was opened.
    answered_up_to: Option<Instant>,
    /// `Clients::newcomers` at its last answer.
    newcomers: u64,
    /// When the first connection since its last answer was opened.
    waiting_since: Option<Instant>,
    /// The latest failure of each client since its last answer, oldest first.
    complaints: Vec<Complaint>,
    last_failure: Option<Instant>,
    /// Its last ejection.
    pause: Option<Pause>,
}

#[derive(Clone, Copy)]
struct Complaint {
    client: IpAddr,
    opened: Instant,
    failure: Failure,
}

#[derive(Clone, Copy)]
struct Pause {
    began: Instant,
    length: Duration,
    failure: Failure,
    is_over: bool,
}

impl Record {
    fn current_pause(&self) -> Option<Pause> {
        self.pause.filter(|pause| !pause.is_over)
    }

    fn last_answer(&self) -> Option<Instant> {
        self.served[0].map(|(_, time)| time)
    }

    fn succeeds(&self, now: Instant) -> bool {
        let stall = self.handshake.filter(|it| *it < REDIRECT_AGE).map(|it| STALL.max(it));
        let is_prompt = |stall| self.waiting_since.is_none_or(|since| now - since < stall);
        self.current_pause().is_none() && self.complaints.is_empty() && stall.is_some_and(is_prompt)
    }

    /// Twice the last one, unless the backend has since worked for a good while.
    fn next_pause(&self) -> Duration {
        let worked = |it: &Pause| self.last_answer() > Some(it.began + it.length + LONGEST_PAUSE);
        let last = self.pause.filter(|pause| !worked(pause));
        last.map_or(FIRST_PAUSE, |last| LONGEST_PAUSE.min(2 * last.length))
    }
}

impl Judge {
    /// `members` are sorted. A backend that leaves is forgotten, with its ejection.
    pub(super) fn set_members(&mut self, members: Backends) {
        self.records.retain(|backend, _| members.binary_search(backend).is_ok());
        self.members = members;
    }

    pub(super) fn has_members(&self) -> bool {
        !self.members.is_empty()
    }

    pub(super) fn opened(&mut self, backend: Backend, now: Instant) {
        if let Some(record) = self.record(backend) {
            record.waiting_since.get_or_insert(now);
        }
    }

    /// `handshake` is how long the answer took, if that is known.
    pub(super) fn answered(
        &mut self,
        client: IpAddr,
        backend: Backend,
        handshake: Option<Duration>,
        now: Instant,
    ) {
        let newcomers = self.clients.newcomers;
        let Some(record) = self.record(backend) else { return };
        let other = record.served.into_iter().flatten().find(|(served, _)| *served != client);
        record.served = [Some((client, now)), other];
        record.handshake = handshake.or(record.handshake).or(Some(Duration::ZERO));
        let opened = handshake.and_then(|took| now.checked_sub(took));
        record.answered_up_to = record.answered_up_to.max(opened);
        (record.newcomers, record.waiting_since) = (newcomers, None);
        record.complaints.clear();
    }

    /// The client has finished its handshake.
    pub(super) fn connected(&mut self, client: IpAddr, now: Instant) {
        self.clients.connected(client, now);
    }

    pub(super) fn failed(
        &mut self,
        client: IpAddr,
        backend: Backend,
        failure: Failure,
        opened: Instant,
    ) {
        self.clients.failed(client, backend, opened);
        let Some(record) = self.record(backend) else { return };
        record.last_failure = record.last_failure.max(Some(opened));
        if record.current_pause().is_some() || record.last_answer() > Some(opened) {
            return;
        }
        record.complaints.retain(|complaint| complaint.client != client);
        if record.complaints.len() == MAX_COMPLAINTS {
            record.complaints.remove(0);
        }
        record.complaints.push(Complaint { client, opened, failure });
    }

    /// How long a SYN to `backend` may wait before it counts as unanswered.
    pub(super) fn patience(&self, backend: Backend) -> Duration {
        let handshake = self.records.get(&backend).and_then(|record| record.handshake);
        (2 * handshake.unwrap_or_default()).clamp(LEAST_PATIENCE, REDIRECT_AGE)
    }

    /// Whether a client that waits for `backend` would fare better with a new pick. If all are
    /// slow, it would not: it would lose each answer just before that came.
    pub(super) fn has_alternative_to(&self, backend: Backend, now: Instant) -> bool {
        let are_others_untried = self.members.len() > 1 && self.siblings(backend).next().is_none();
        are_others_untried || self.siblings(backend).any(|it| it.succeeds(now))
    }

    /// Whether a SYN sent at `opened` seems to stand in a queue: the backend goes on answering, but
    /// only older ones. A redirection would turn its answer into a stray, and the RST that a stray
    /// draws can hit the client's next connection to that backend.
    pub(super) fn is_queued(&self, backend: Backend, opened: Instant, now: Instant) -> bool {
        self.records.get(&backend).is_some_and(|record| {
            let goes_on = record.last_answer().is_some_and(|at| now - at < QUEUE_STEP);
            goes_on && record.answered_up_to < Some(opened + STALL)
        })
    }

    pub(super) fn is_out(&self, backend: Backend) -> bool {
        self.records.get(&backend).is_some_and(|record| record.current_pause().is_some())
    }

    /// Whether [`Judge::decide`] may have something to say without further news.
    pub(super) fn has_open_cases(&self) -> bool {
        self.records.values().any(|it| !it.complaints.is_empty() || it.current_pause().is_some())
    }

    /// Latest first.
    pub(super) fn ejections(&self) -> Vec<Ejection> {
        let pauses = self.pauses().sorted_by_key(|(_, pause)| Reverse(pause.began));
        pauses.map(|(backend, pause)| Ejection { backend, failure: pause.failure }).collect()
    }

    pub(super) fn decide(&mut self, now: Instant) -> Vec<Verdict> {
        let mut verdicts = Vec::new();
        let most_out = self.members.len() / 2;
        let pauses = self.pauses().sorted_by_key(|(_, pause)| Reverse(pause.began));
        let (over, running): (Vec<_>, Vec<_>) =
            pauses.partition(|(_, pause)| now - pause.began >= pause.length);
        for (backend, _) in over.iter().chain(running.iter().skip(most_out)) {
            verdicts.extend(self.bring_back(*backend));
        }

        for record in self.records.values_mut() {
            record.complaints.retain(|complaint| now - complaint.opened < RECENT);
        }
        let failing = self
            .records
            .iter()
            .filter_map(|(backend, record)| Some((*backend, self.proof_against(record, now)?)));
        for (backend, complaint) in failing.collect_vec() {
            if self.pauses().count() < most_out && self.is_outdone(backend, complaint, now) {
                verdicts.extend(self.eject(backend, complaint.failure, now));
            } else if now - complaint.opened >= LEAST_PATIENCE {
                // A failing backend stays in, while one that is out may have recovered.
                let rested = self.pauses().filter(|(_, pause)| now - pause.began >= FIRST_PAUSE);
                let longest_out = rested.min_by_key(|(_, pause)| pause.began);
                verdicts.extend(longest_out.and_then(|(backend, _)| self.bring_back(backend)));
            }
        }
        verdicts
    }

    /// The backend's latest complaint, if the complaints show that the fault is the backend's.
    fn proof_against(&self, record: &Record, now: Instant) -> Option<Complaint> {
        let of = |standing| {
            let all = record.complaints.iter().copied();
            all.filter(move |complaint| self.clients.standing(complaint.client) == standing)
        };
        let serves_others = |complaint: &Complaint, within| {
            let mut served = record.served.into_iter().flatten();
            served.any(|(client, at)| client != complaint.client && complaint.opened - at < within)
        };
        if let Some(latest) = of(Standing::Known).next_back()
            && (of(Standing::Known).count() > 1 || !serves_others(&latest, RECENT))
        {
            return Some(latest);
        }

        let latest = of(Standing::Stranger).next_back()?;
        let failed_lately = |it: &&Record| it.last_failure.is_some_and(|at| now - at < RECENT);
        let is_flood = self.records.values().filter(failed_lately).count() > self.members.len() / 2;
        let misses_newcomers = of(Standing::Stranger).count() >= MAX_COMPLAINTS / 2
            && self.clients.newcomers - record.newcomers
                >= MISSED_NEWCOMERS * self.members.len() as u64;
        let is_silent = misses_newcomers || !serves_others(&latest, RECENT_FOR_STRANGERS);
        (is_silent && !is_flood).then_some(latest)
    }

    /// Whether a sibling succeeds. A refusal comes at once, so it waits for the siblings' turn.
    fn is_outdone(&self, backend: Backend, complaint: Complaint, now: Instant) -> bool {
        let since = self.records.get(&backend).and_then(|record| record.waiting_since);
        let since = since.unwrap_or(complaint.opened);
        let mut succeeding = self.siblings(backend).filter(|sibling| sibling.succeeds(now));
        succeeding.any(|it| it.last_answer() > Some(since) || now - since >= LEAST_PATIENCE)
    }

    fn eject(&mut self, backend: Backend, failure: Failure, now: Instant) -> Option<Verdict> {
        let record = self.records.get_mut(&backend)?;
        let length = record.next_pause();
        record.pause = Some(Pause { began: now, length, failure, is_over: false });
        record.complaints.clear();
        Some(Verdict::Ejected { backend, failure, pause: length })
    }

    /// Answers from before the pause no longer speak for it, so one failure can end its trial.
    fn bring_back(&mut self, backend: Backend) -> Option<Verdict> {
        let record = self.records.get_mut(&backend)?;
        let pause = record.pause.map(|pause| Pause { is_over: true, ..pause });
        let Record { handshake, waiting_since, .. } = *record;
        *record = Record { pause, handshake, waiting_since, ..Record::default() };
        Some(Verdict::Returned(backend))
    }

    fn pauses(&self) -> impl Iterator<Item = (Backend, Pause)> {
        self.records.iter().filter_map(|(backend, it)| Some((*backend, it.current_pause()?)))
    }

    fn siblings(&self, of: Backend) -> impl Iterator<Item = &Record> {
        self.records.iter().filter(move |(backend, _)| **backend != of).map(|(_, record)| record)
    }

    fn record(&mut self, backend: Backend) -> Option<&mut Record> {
        let is_member = self.members.binary_search(&backend).is_ok();
        is_member.then(|| self.records.entry(backend).or_default())
    }
}
