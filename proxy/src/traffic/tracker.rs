//! The thread that reads conntrack. It wakes on a timer, so that no packet has to wake it.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::connections::{Books, Connections};
use super::follow::Followers;
use super::ledger::{Account, Ledger};
use super::observation::Ends;
use super::socket::{self, Drained, EventSocket, Interest};
use super::{DIRECTORY, LEDGER, lock, metrics, refused, sampling, sysctls};
use crate::config::{Settings, TrafficSettings};
use crate::plan::ServicePortName;

const ROUND: Duration = Duration::from_millis(100);
const ROUND_WITH_FOLLOWERS: Duration = Duration::from_millis(5);
const REVIEW_PERIOD: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_secs(10);
const LOOKUPS_A_SEND: usize = 128;
const SENDS_A_ROUND: usize = 64;
/// Keeps dumps of conntrack to about 1% of a core.
const DUMP_PAUSE_PER_ENTRY: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, PartialEq)]
struct Setup {
    traffic: TrafficSettings,
    mark: u32,
}

impl Setup {
    fn of(settings: &Settings) -> Setup {
        Setup { traffic: settings.traffic, mark: settings.dataplane.connection_mark }
    }

    /// Before the thread hears of it, so that the caller's next query sees the change.
    fn open_ledger(self) {
        *lock(&LEDGER) = self.traffic.is_on.then(|| Ledger::new(self.traffic));
        if self.traffic.is_on {
            refused::start_counting();
        }
    }
}

/// Tracks until it is dropped.
pub(crate) struct Tracker {
    setup: Setup,
    setups: Sender<Setup>,
}

impl Tracker {
    pub(crate) fn start(settings: &Settings) -> Result<Tracker> {
        let (setup, (setups, new_setups)) = (Setup::of(settings), mpsc::channel());
        metrics::register();
        setup.open_ledger();
        let thread = std::thread::Builder::new().name("traffic".into());
        thread.spawn(move || run(setup, &new_setups)).context("cannot start the traffic thread")?;
        Ok(Tracker { setup, setups })
    }

    /// Counts start from zero if the settings of tracking have changed.
    pub(crate) fn configure(&mut self, settings: &Settings) {
        let setup = Setup::of(settings);
        if setup != std::mem::replace(&mut self.setup, setup) {
            setup.open_ledger();
            let _ = self.setups.send(setup);
        }
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        sysctls::restore();
    }
}

fn run(mut setup: Setup, setups: &Receiver<Setup>) {
    let mut followers = Followers::default();
    loop {
        followers.take_requests(|_, _| Vec::new());
        followers.deliver();
        let mut next = Ok(None);
        if setup.traffic.is_on || followers.follow_any() {
            sysctls::prepare_node();
            let mut connections = Connections::new(SharedBooks, setup.mark, followers);
            next = Session::open(setup, &mut connections).and_then(|it| it.run(setups));
            followers = connections.close();
        } else {
            sysctls::restore();
        }
        let pause = next.as_ref().map_or(RETRY_DELAY, |_| ROUND);
        let next = next.inspect_err(|error| tracing::warn!("cannot track traffic: {error:#}"));
        match next.ok().flatten().map_or_else(|| setups.recv_timeout(pause), Ok) {
            Ok(next) => setup = next,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

struct SharedBooks;

impl Books for SharedBooks {
    fn service(&self, ends: &Ends) -> Option<Arc<ServicePortName>> {
        super::service_at(ends.frontend)
    }

    fn account(&self, service: &Arc<ServicePortName>, ends: &Ends) -> Option<Account> {
        Some(lock(&LEDGER).as_mut()?.account(service, Some(ends.backend)))
    }
}

/// Tracking under one setup.
struct Session<'a> {
    setup: Setup,
    socket: EventSocket,
    connections: &'a mut Connections<SharedBooks>,
    reviewed: Instant,
    has_lost_events: bool,
    /// Some open connections are only known by a sample.
    is_sampled: bool,
    needs_dump: bool,
    earliest_dump: Instant,
}

impl<'a> Session<'a> {
    fn open(setup: Setup, connections: &'a mut Connections<SharedBooks>) -> Result<Session<'a>> {
        let now = Instant::now();
        Ok(Session {
            setup,
            socket: EventSocket::open(setup.mark).context("cannot listen to conntrack")?,
            connections,
            reviewed: now,
            has_lost_events: false,
            is_sampled: false,
            needs_dump: true,
            earliest_dump: now,
        })
    }

    /// Returns the next setup, or `None` when nothing is left to track.
    fn run(mut self, setups: &Receiver<Setup>) -> Result<Option<Setup>> {
        loop {
            self.round()?;
            let pause = match self.connections.followers.follow_any() {
                true => ROUND_WITH_FOLLOWERS,
                false if self.setup.traffic.is_on => ROUND,
                false => return Ok(None),
            };
            match setups.recv_timeout(pause) {
                Err(RecvTimeoutError::Timeout) => {}
                next => return Ok(next.ok()),
            }
        }
    }

    fn round(&mut self) -> Result<()> {
        let follows_more = self.connections.take_requests();
        self.needs_dump |= follows_more && (self.is_sampled || !self.setup.traffic.is_on);
        self.choose_events()?;
        self.drain()?;
        self.connections.followers.deliver();
        self.look_up()?;
        let now = Instant::now();
        if now >= self.reviewed + REVIEW_PERIOD {
            self.review(now);
            self.choose_events()?;
        }
        if self.needs_dump && now >= self.earliest_dump && lock(&DIRECTORY).is_complete {
            self.dump(now)?;
        }
        Ok(())
    }

    fn choose_events(&mut self) -> Result<()> {
        let has_updates = self.connections.followers.follow_any();
        // The filter cannot tell which connections are followed.
        let one_in = if has_updates { 1 } else { self.connections.one_in };
        let interest = Interest { mark: self.setup.mark, one_in, has_updates };
        self.socket.want(interest).context("cannot choose conntrack's events")
    }

    /// Finds the open connections that no event has told of.
    fn dump(&mut self, now: Instant) -> Result<()> {
        self.connections.resample(true);
        self.earliest_dump = now + REVIEW_PERIOD;
        (self.needs_dump, self.is_sampled) = (false, self.connections.one_in > 1);
        let dumped = socket::dump(|seen| {
            self.connections.adopt(seen, now);
            self.earliest_dump += DUMP_PAUSE_PER_ENTRY;
        });
        dumped.context("cannot list conntrack entries")
    }

    fn drain(&mut self) -> Result<Drained> {
        let now = Instant::now();
        let drained = self.socket.drain(|seen| self.connections.observe(seen, now));
        let drained = drained.context("cannot read conntrack's events")?;
        if drained == Drained::WithLosses {
            metrics::OVERRUNS.inc();
            (self.has_lost_events, self.needs_dump) = (true, true);
        }
        Ok(drained)
    }

    fn look_up(&mut self) -> Result<()> {
        let now = Instant::now();
        for _ in 0..SENDS_A_ROUND {
            let due = self.connections.take_due(now, LOOKUPS_A_SEND);
            if due.is_empty() {
                break;
            }
            let asked = self.socket.look_up(due.iter().map(|(_, ends)| ends));
            asked.context("cannot look connections up")?;
            let has_all_replies = self.drain()? == Drained::All;
            due.iter().for_each(|(key, _)| self.connections.settle(*key, has_all_replies, now));
        }
        Ok(())
    }

    /// Fits the sample to the load.
    fn review(&mut self, now: Instant) {
        let connections = &mut *self.connections;
        let has_lost_events = std::mem::take(&mut self.has_lost_events);
        let (is_crowded, before) = (connections.is_crowded(), connections.one_in);
        let one_in = sampling::next_one_in(
            before,
            std::mem::take(&mut connections.opened),
            now - std::mem::replace(&mut self.reviewed, now),
            self.setup.traffic.sample_above,
            has_lost_events || is_crowded,
        );
        connections.one_in = one_in;
        if is_crowded {
            connections.resample(false);
        }
        connections.shrink();
        if one_in > 1 && !self.is_sampled {
            tracing::info!(one_in, "too many connections to track each, so figures are estimates");
        }
        self.is_sampled |= one_in > 1;
        self.needs_dump |= self.is_sampled && one_in == 1 && connections.has_room_for_all();
        if let Some(ledger) = &mut *lock(&LEDGER) {
            ledger.sampling_one_in = one_in;
            if self.is_sampled {
                ledger.sampled = Some(now);
            }
            ledger.tend(now, |service| lock(&DIRECTORY).has(service));
        }
    }
}
