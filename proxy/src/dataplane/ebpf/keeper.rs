//! The thread that tends the flow layer: proposals, links, leases and idle flows.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustc_hash::FxHashSet;
use shunt_maps::Tuple;

use super::control::Controls;
use super::events::{Events, News};
use super::flows::{self, Flows};
use super::links::Links;
use super::metrics::{self, Layer};
use super::object::{FLOWS, Object, PROPOSALS};
use super::warn_once;
use crate::dataplane::Drift;
use crate::plan::PodMatch;

const TICK: Duration = Duration::from_secs(1);
/// The pause after each round, in which the work of the next one gathers.
const REST: Duration = Duration::from_millis(4);
/// Mends a map entry that someone changed, of which nothing gives notice.
const SURVEY_PERIOD: Duration = Duration::from_secs(10);
const PROPOSALS_A_ROUND: usize = 8192;

/// Dropping it ends the thread, and leaves the kernel as it is.
pub(super) struct Keeper {
    running: Option<(PipeWriter, JoinHandle<()>)>,
    repairs: Arc<Mutex<Drift>>,
}

struct Work {
    controls: Arc<Controls>,
    links: Links,
    flows: Flows,
    events: Events,
    proposals: RingBuf<MapData>,
    repairs: Arc<Mutex<Drift>>,
    needs_survey: bool,
    next_tick: Instant,
    last_sweep: Instant,
    last_survey: Instant,
}

impl Keeper {
    pub(super) fn start(
        object: &mut Object,
        controls: Arc<Controls>,
        mark: u32,
        pods: Vec<PodMatch>,
    ) -> Result<Keeper> {
        let repairs = Arc::<Mutex<Drift>>::default();
        let work = Work {
            controls,
            links: Links::new(object, pods)?,
            flows: Flows::new(object.table(FLOWS)?, mark, flows::LARGEST)?,
            events: Events::subscribe()?,
            proposals: object.map(PROPOSALS)?,
            repairs: repairs.clone(),
            needs_survey: true,
            next_tick: Instant::now(),
            last_sweep: Instant::now(),
            last_survey: Instant::now(),
        };
        let (stopped, stop) = io::pipe()?;
        let thread = thread::Builder::new().name("fast-path".into()).spawn(|| work.run(stopped))?;
        Ok(Keeper { running: Some((stop, thread)), repairs })
    }

    /// What the thread found amiss, and has already mended, since the last call.
    pub(super) fn take_repairs(&self) -> Drift {
        std::mem::take(&mut self.repairs.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

impl Work {
    fn run(mut self, stopped: PipeReader) {
        loop {
            match self.round() {
                Ok(()) => {}
                // The links changed under the survey.
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => {
                    warn_once("the flow layer is held up", error);
                    thread::sleep(TICK / 10);
                }
            }
            thread::sleep(REST);
            let is_busy = self.needs_survey || self.links.has_work();
            let wait = self.next_tick.saturating_duration_since(Instant::now());
            let wait = PollTimeout::try_from(if is_busy { Duration::ZERO } else { wait });
            let mut sources = [stopped.as_fd(), self.events.fd(), self.proposals.as_fd()]
                .map(|source| PollFd::new(source, PollFlags::POLLIN));
            let _ = poll(&mut sources, wait.unwrap_or(PollTimeout::ZERO));
            if sources[0].any() == Some(true) {
                return;
            }
        }
    }

    fn round(&mut self) -> io::Result<()> {
        let news = self.events.read();
        if news >= News::Paths {
            self.controls.end_leases()?;
        }
        let is_tick = Instant::now() >= self.next_tick;
        self.needs_survey |= news == News::Links || (is_tick && self.links.need_survey());
        if self.needs_survey || self.last_survey.elapsed() >= SURVEY_PERIOD {
            self.survey()?;
        }
        if is_tick {
            self.tick()?;
        }
        self.needs_survey = self.links.work();
        if !self.needs_survey && !self.links.has_work() {
            metrics::set_active(Layer::Flow, self.links.any_attached());
        }
        self.admit()
    }

    fn survey(&mut self) -> io::Result<()> {
        let mut repairs = Drift::default();
        if self.links.survey(&mut repairs)? {
            self.controls.end_leases()?;
        }
        (self.needs_survey, self.last_survey) = (false, Instant::now());
        self.repairs.lock().unwrap_or_else(PoisonError::into_inner).absorb(repairs);
        Ok(())
    }

    fn tick(&mut self) -> io::Result<()> {
        let lease = flows::longest_lease();
        self.next_tick = Instant::now() + lease.clamp(TICK / 10, TICK);
        self.controls.attend(lease)?;
        self.flows.prepare()?;
        if self.last_sweep.elapsed() >= lease {
            self.last_sweep = Instant::now();
            // A lease has run out by then, with half as long again for a packet to renew it.
            self.flows.sweep(lease * 3 / 2)?;
        }
        self.flows.report();
        Ok(())
    }

    fn admit(&mut self) -> io::Result<()> {
        // A busy flow is proposed many times before its entry is there.
        let mut proposed = FxHashSet::<Tuple>::default();
        for _ in 0..PROPOSALS_A_ROUND {
            let Some(proposal) = self.proposals.next() else { break };
            proposed.extend(bytemuck::try_pod_read_unaligned::<Tuple>(&proposal));
        }
        proposed.iter().try_for_each(|tuple| self.flows.admit(tuple))
    }
}
