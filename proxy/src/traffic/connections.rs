//! The connections that are under way: what each observation means, and when to look again.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::follow::{Followers, Services};
use super::ledger::{Account, Tally};
use super::observation::{Ends, Observation, Occasion, state};
use super::sampling::is_in_sample;
use super::{Outcome, OutcomeKind, Volume};
use crate::net::Protocol;
use crate::plan::ServicePortName;

/// Most connections have ended by then, and need no second look.
const FIRST_LOOK: Duration = Duration::from_millis(50);
const USUAL_PAUSE: Duration = Duration::from_secs(1);
/// With more connections than this, the old ones are looked at less often.
const LOOKS_A_SECOND: u32 = 2000;
/// A SYN and its first retransmission have then gone unanswered.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);
/// More connections than this are thinned to a sample, unless they are followed.
const CROWD: usize = 50_000;
/// No more are kept, followed or not.
const MOST: usize = 200_000;

/// Finds the Service port of a connection, and where to count it.
pub(super) trait Books {
    fn service(&self, ends: &Ends) -> Option<Arc<ServicePortName>>;
    /// `None` while only followed Services are tracked.
    fn account(&self, service: &Arc<ServicePortName>, ends: &Ends) -> Option<Account>;
}

struct Connection {
    key: u64,
    service: Arc<ServicePortName>,
    account: Option<Account>,
    ends: Ends,
    /// How many connections it stands for.
    weight: u32,
    /// Conntrack's counters, as far as they are in the account.
    volumes: [Volume; 2],
    since: Instant,
    /// `None` from a lookup until it is settled.
    due: Option<Instant>,
    was_seen: bool,
    /// It may yet count as failed.
    is_waiting: bool,
    is_answered: bool,
    is_established: bool,
    is_open: bool,
    has_ended: bool,
}

pub(super) struct Connections<B> {
    books: B,
    mark: u32,
    table: FxHashMap<u64, Connection>,
    schedule: BinaryHeap<Reverse<(Instant, u64)>>,
    pub followers: Followers,
    /// The density of the sample. Followed Services are not sampled.
    pub one_in: u32,
    /// An estimate of the new connections since this was last reset.
    pub opened: u64,
}

impl<B: Books> Connections<B> {
    pub(super) fn new(books: B, mark: u32, followers: Followers) -> Connections<B> {
        let (table, schedule) = Default::default();
        Connections { books, mark, table, schedule, followers, one_in: 1, opened: 0 }
    }

    /// Takes an event, or the reply to a lookup.
    pub(super) fn observe(&mut self, seen: &Observation, now: Instant) {
        let key = seen.key();
        if seen.occasion == Occasion::Created && seen.mark & self.mark != 0 {
            self.forget(key);
            // Conntrack also picks connections up in mid-stream, as after a stray packet.
            let is_new = seen.tcp_state.is_none_or(|it| it == state::SYN_SENT);
            self.start(seen, if is_new { OutcomeKind::Opened } else { OutcomeKind::Found }, now);
        } else if let Some(connection) = self.table.get_mut(&key) {
            connection.observe(seen, now, &mut self.followers);
            if connection.has_ended
                && (seen.volumes.is_some() || seen.occasion == Occasion::Deleted)
            {
                self.table.remove(&key);
            }
        }
    }

    /// Takes an entry of a dump. It needs no mark, since an earlier proxy may have translated it.
    pub(super) fn adopt(&mut self, seen: &Observation, now: Instant) {
        if !seen.has_ended() && !self.table.contains_key(&seen.key()) {
            self.start(seen, OutcomeKind::Found, now);
        }
    }

    fn start(&mut self, seen: &Observation, kind: OutcomeKind, now: Instant) {
        let Observation { ends, .. } = *seen;
        let (key, is_new) = (seen.key(), kind == OutcomeKind::Opened);
        let is_translated = ends.backend.address() != ends.frontend.address();
        let Some(service) = self.books.service(&ends).filter(|_| is_translated) else { return };
        let is_followed = self.followers.follow(&service);
        let Some(weight) = weight(key, is_followed, self.one_in) else { return };
        let account = self.books.account(&service, &ends);
        if account.is_none() && !is_followed {
            return;
        }
        let mut connection = Connection {
            key,
            service,
            account,
            ends,
            weight,
            volumes: seen.volumes.filter(|_| !is_new).unwrap_or_default(),
            since: now,
            due: Some(now + FIRST_LOOK),
            was_seen: false,
            is_waiting: is_new,
            is_answered: seen.is_answered,
            is_established: seen.is_assured,
            is_open: false,
            has_ended: false,
        };
        if is_new {
            self.opened += u64::from(weight);
            connection.count(|tally, weight| tally.total.connections += weight);
        }
        if self.table.len() < MOST {
            connection.tell(kind, &mut self.followers);
            connection.observe(seen, now, &mut self.followers);
            self.schedule.push(Reverse((now + FIRST_LOOK, key)));
            self.table.insert(key, connection);
        }
    }

    fn forget(&mut self, key: u64) {
        if let Some(mut connection) = self.table.remove(&key) {
            connection.end(&mut self.followers);
        }
    }

    /// Up to `most` connections to look up now. Pass their keys to `settle` afterwards.
    pub(super) fn take_due(&mut self, now: Instant, most: usize) -> Vec<(u64, Ends)> {
        let mut due = Vec::new();
        while let Some(&Reverse((time, key))) = self.schedule.peek()
            && time <= now
            && due.len() < most
        {
            self.schedule.pop();
            if let Some(connection) = self.table.get_mut(&key).filter(|it| it.due == Some(time)) {
                (connection.due, connection.was_seen) = (None, false);
                due.push((key, connection.ends));
            }
        }
        due
    }

    /// If `has_all_replies`, a connection that got none is gone.
    pub(super) fn settle(&mut self, key: u64, has_all_replies: bool, now: Instant) {
        let longest = USUAL_PAUSE.max(USUAL_PAUSE * self.table.len() as u32 / LOOKS_A_SECOND);
        let Some(connection) = self.table.get_mut(&key).filter(|it| it.due.is_none()) else {
            return;
        };
        if has_all_replies && (!connection.was_seen || connection.has_ended) {
            return self.forget(key);
        }
        let pause = match connection.ends.frontend.protocol {
            _ if connection.is_waiting => USUAL_PAUSE,
            // So none counts as open for more than twice its life.
            Protocol::Tcp => (now - connection.since).clamp(USUAL_PAUSE, longest),
            Protocol::Udp | Protocol::Sctp => longest,
        };
        connection.due = Some(now + pause);
        self.schedule.push(Reverse((now + pause, key)));
    }

    pub(super) fn is_crowded(&self) -> bool {
        let unfollowed = self.table.values().filter(|it| !self.followers.follow(&it.service));
        self.table.len() > CROWD && unfollowed.count() > CROWD
    }

    /// Whether all connections could be kept, and not only a sample.
    pub(super) fn has_room_for_all(&self) -> bool {
        self.table.values().map(|it| it.weight as usize).sum::<usize>() < CROWD
    }

    /// Keeps only the present sample. Unless a dump is to fill it up, sparser weights stay.
    pub(super) fn resample(&mut self, before_dump: bool) {
        let Connections { table, followers, one_in, .. } = self;
        table.retain(|key, connection| {
            let one_in = if before_dump { *one_in } else { connection.weight.max(*one_in) };
            let is_followed = followers.follow(&connection.service);
            let Some(weight) = weight(*key, is_followed, one_in) else {
                connection.end(followers);
                return false;
            };
            let was_open = connection.is_open;
            connection.set_open(false);
            connection.weight = weight;
            connection.set_open(was_open);
            true
        });
    }

    /// Gives back the memory that a burst took.
    pub(super) fn shrink(&mut self) {
        let ample = 4 * self.table.len() + 1024;
        if self.table.capacity() > 2 * ample {
            self.table.shrink_to(ample);
            self.schedule.shrink_to(ample);
        }
    }

    pub(super) fn take_requests(&mut self) -> bool {
        let known = |services: &Services, kind| {
            let wanted = |it: &&Connection| !it.has_ended && services.contains(&it.service);
            self.table.values().filter(wanted).map(|it| it.outcome(kind)).collect()
        };
        self.followers.take_requests(known)
    }

    /// Ends every connection, and hands the followers back.
    pub(super) fn close(mut self) -> Followers {
        self.table.values_mut().for_each(|connection| connection.end(&mut self.followers));
        self.followers
    }
}

/// `None` for a connection that the sample leaves out.
fn weight(key: u64, is_followed: bool, one_in: u32) -> Option<u32> {
    if is_followed { Some(1) } else { is_in_sample(key, one_in).then_some(one_in) }
}

impl Connection {
    fn observe(&mut self, seen: &Observation, now: Instant, followers: &mut Followers) {
        self.was_seen = true;
        if let Some(volumes) = seen.volumes.filter(|it| *it != self.volumes) {
            let [sent, received] = [0, 1].map(|way| volumes[way] - self.volumes[way]);
            self.volumes = volumes;
            self.count(|tally, weight| {
                tally.total.sent += sent * weight;
                tally.total.received += received * weight;
            });
        }
        if self.has_ended {
            return;
        }
        let protocol = self.ends.frontend.protocol;
        if seen.is_answered && !self.is_answered {
            (self.is_answered, self.is_waiting) = (true, false);
            self.tell(OutcomeKind::Answered, followers);
        }
        if seen.is_assured && !self.is_established && protocol == Protocol::Tcp {
            self.is_established = true;
            self.tell(OutcomeKind::Established, followers);
        }
        if self.is_waiting && (seen.has_ended() || now - self.since >= PATIENCE) {
            self.fail(seen, followers);
        }
        if seen.has_ended() {
            return self.end(followers);
        }
        self.set_open(match (protocol, seen.tcp_state) {
            (Protocol::Udp, _) => true,
            (Protocol::Sctp, _) => self.is_answered,
            (Protocol::Tcp, None) => self.is_open,
            (Protocol::Tcp, Some(it)) => {
                self.is_answered && (state::ESTABLISHED..=state::CLOSE_WAIT).contains(&it)
            }
        });
    }

    fn fail(&mut self, seen: &Observation, followers: &mut Followers) {
        self.is_waiting = false;
        if self.ends.frontend.protocol == Protocol::Udp {
            self.count(|tally, weight| tally.total.one_way += weight);
        } else if seen.is_refusal() {
            self.count(|tally, weight| tally.total.failed.refused += weight);
            self.tell(OutcomeKind::Refused, followers);
        } else {
            self.count(|tally, weight| tally.total.failed.unanswered += weight);
            self.tell(OutcomeKind::Unanswered, followers);
        }
    }

    fn end(&mut self, followers: &mut Followers) {
        if !std::mem::replace(&mut self.has_ended, true) {
            self.set_open(false);
            self.tell(OutcomeKind::Closed, followers);
        }
    }

    fn set_open(&mut self, is_open: bool) {
        match (std::mem::replace(&mut self.is_open, is_open), is_open) {
            (false, true) => self.count(|tally, weight| tally.open += weight),
            (true, false) => self.count(|tally, weight| tally.open -= weight),
            _ => {}
        }
    }

    fn count(&self, change: impl Fn(&mut Tally, u64)) {
        if let Some(account) = &self.account {
            account.update(|tally| change(tally, self.weight.into()));
        }
    }

    fn tell(&self, kind: OutcomeKind, followers: &mut Followers) {
        followers.tell(&self.service, || self.outcome(kind));
    }

    fn outcome(&self, kind: OutcomeKind) -> Outcome {
        let (Ends { client, frontend, backend, zone }, connection) = (self.ends, self.key);
        let service = Arc::clone(&self.service);
        Outcome { kind, connection, service, client, frontend, zone, backend }
    }
}
