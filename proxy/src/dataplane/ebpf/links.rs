//! Keeps the tc programs on the links as those come and go, and `shunt_links` true.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::Result;
use shunt_maps::Link;

use super::object::{LINKS, Object};
use super::survey::Survey;
use super::sys::{self, Hook, Table};
use super::tc::{PROGRAMS, Tc};
use super::warn_once;
use crate::dataplane::Drift;
use crate::plan::PodMatch;

/// A clsact qdisc would fail the CNI bandwidth plugin, which adds an ingress qdisc to a new link.
const CLSACT_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Links {
    tc: Tc,
    map: Table<u32, Link>,
    /// With their ids, in the order of [`PROGRAMS`].
    programs: Vec<(OwnedFd, u32)>,
    pods: Vec<PodMatch>,
    /// `None` before the first survey.
    known: Option<BTreeMap<u32, Known>>,
    pending: Vec<Task>,
    has_changed: bool,
}

struct Known {
    usable_from: Instant,
    was_attached: bool,
    tcx: [Vec<u32>; 2],
}

/// One hook to bring in line. Each can take the kernel tens of milliseconds.
struct Task {
    link: u32,
    name: String,
    program: usize,
    present: Option<u32>,
    wanted: bool,
}

impl Links {
    pub(super) fn new(object: &mut Object, pods: Vec<PodMatch>) -> Result<Links> {
        let mut programs = Vec::new();
        for (name, _) in PROGRAMS {
            let program = object.program(name)?;
            let id = sys::id(program.as_fd())?;
            programs.push((program, id));
        }
        let (tc, map) = (Tc::open()?, object.table(LINKS)?);
        Ok(Links { tc, map, programs, pods, known: None, pending: Vec::new(), has_changed: false })
    }

    /// Whether something has changed that no event tells of. Cheap enough for every second.
    pub(super) fn need_survey(&self) -> bool {
        let mut known = self.known.iter().flatten();
        known.any(|(index, known)| {
            let is_waiting = !known.was_attached && known.usable_from.elapsed() < CLSACT_PATIENCE;
            is_waiting || known.tcx != self.tcx_programs(*index)
        })
    }

    fn tcx_programs(&self, link: u32) -> [Vec<u32>; 2] {
        [Hook::Ingress, Hook::Egress].map(|hook| self.tc.tcx_programs(link, hook))
    }

    /// Lists the hooks to work on, and notes programs that someone took off. Rewrites the map, and
    /// says whether it changed.
    pub(super) fn survey(&mut self, repairs: &mut Drift) -> io::Result<bool> {
        // Read first, so that a program which comes during the survey calls for another.
        let indexes = self.known.iter().flat_map(BTreeMap::keys);
        let mut tcx: BTreeMap<_, _> =
            indexes.map(|index| (*index, self.tcx_programs(*index))).collect();
        let survey = Survey::take(&mut self.tc)?;
        let patient = !self.tc.has_tcx && self.known.is_some();
        let usable_from = Instant::now() + if patient { CLSACT_PATIENCE } else { Duration::ZERO };
        let before = self.known.take().unwrap_or_default();
        let (mut known, mut permits) = (BTreeMap::new(), BTreeMap::new());
        self.pending.clear();

        for (&link, facts) in &survey.0 {
            let permit = survey.permits(facts, &self.pods);
            permits.extend(permit.map(|permit| (link, permit)));
            let before = before.get(&link);
            let usable_from = before.map_or(usable_from, |before| before.usable_from);
            let mut was_attached = true;
            for (program, (name, hook)) in PROGRAMS.into_iter().enumerate() {
                let present = facts.occupants(hook).ours;
                let wanted = permit.map(|_| self.programs[program].1);
                was_attached &= present.is_some() && present == wanted;
                if present.is_none() && wanted.is_some() && before.is_some_and(|it| it.was_attached)
                {
                    repairs.note(format_args!(
                        "the eBPF program {name} was detached from {:?}",
                        facts.name
                    ));
                }
                if present != wanted && usable_from <= Instant::now() {
                    let (name, wanted) = (facts.name.clone(), wanted.is_some());
                    self.pending.push(Task { link, name, program, present, wanted });
                }
            }
            let tcx = tcx.remove(&link).unwrap_or_default();
            known.insert(link, Known { usable_from, was_attached, tcx });
        }
        self.known = Some(known);

        self.write(permits)
    }

    fn write(&self, permits: BTreeMap<u32, Link>) -> io::Result<bool> {
        let mut written = BTreeMap::new();
        self.map.for_each(|link, permit| written.extend([(*link, *permit)]))?;
        if written == permits {
            return Ok(false);
        }
        let mut gone = written.keys().filter(|link| !permits.contains_key(link));
        gone.try_for_each(|link| self.map.remove(link))?;
        self.map.extend(permits.into_iter()).map(|()| true)
    }

    pub(super) fn has_work(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Does one pending task, and says whether that completes work which a survey should confirm.
    /// A link that refuses stays on the slow path.
    pub(super) fn work(&mut self) -> bool {
        let Some(Task { link, name, program, present, wanted }) = self.pending.pop() else {
            return false;
        };
        let done = match present {
            Some(present) if !wanted => self.tc.detach(link, PROGRAMS[program].1, present),
            _ => self.tc.attach(link, PROGRAMS[program], self.programs[program].0.as_fd(), present),
        };
        match done {
            Err(error) if error.raw_os_error() != Some(libc::ENODEV) => {
                warn_once("a link stays on the slow path", format_args!("{name:?}: {error}"));
            }
            done => self.has_changed |= done.is_ok(),
        }
        self.pending.is_empty() && std::mem::take(&mut self.has_changed)
    }

    pub(super) fn any_attached(&self) -> bool {
        self.known.iter().flatten().any(|(_, known)| known.was_attached)
    }
}
