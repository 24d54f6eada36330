//! Keeps the tc programs on the links as those come and go, and `shunt_links` true.
//! It has a thread of its own, because the kernel takes tens of milliseconds to attach a program.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use shunt_maps::{Dependency, Link};

use super::facts::{LinkFacts, LinkReader};
use super::xdp::XdpLinks;
use crate::dataplane::Drift;
use crate::dataplane::ebpf::maps::{self, Controls, Hash};
use crate::dataplane::ebpf::metrics::{self, Layer};
use crate::dataplane::ebpf::object::{LINKS, Object, PROGRAMS};
use crate::dataplane::ebpf::{sys, warn_once};

/// How often the tcx programs are listed, and the links with XDP are read.
const POLL_PERIOD: Duration = Duration::from_secs(1);
/// How often every link is read and its map entry written again, in case someone changed that.
const RESYNC_PERIOD: Duration = Duration::from_secs(30);
/// A link that can have no lease is read only after this time. While a CNI plugin sets it up or
/// removes it, each of many reads would spin on the kernel's rtnl lock.
const SETTLE_TIME: Duration = Duration::from_millis(50);
/// A clsact qdisc would fail the CNI bandwidth plugin, which adds an ingress qdisc to a new link.
const CLSACT_DELAY: Duration = Duration::from_secs(2);

/// The links that need to be read again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Changed {
    Link(u32),
    /// A link that is down or gone.
    IdleLink(u32),
    AllLinks,
}

pub(super) struct Attacher {
    reader: LinkReader,
    map: Hash<u32, Link>,
    xdp: XdpLinks,
    controls: Arc<Controls>,
    /// With their ids, in the order of [`PROGRAMS`].
    programs: Vec<(OwnedFd, u32)>,
    repairs: Arc<Mutex<Drift>>,
    links: BTreeMap<u32, KnownLink>,
    to_read: BTreeSet<u32>,
    to_read_later: BTreeMap<u32, Instant>,
    /// Links whose programs are not as they should be, with the time from which that may change.
    to_attach: BTreeMap<u32, Instant>,
    next_poll: Instant,
    /// `None` before the first resync.
    next_resync: Option<Instant>,
}

struct KnownLink {
    facts: LinkFacts,
    permissions: Option<Link>,
    usable_from: Instant,
}

impl Attacher {
    pub(super) fn new(
        object: &mut Object,
        xdp: XdpLinks,
        controls: Arc<Controls>,
        repairs: Arc<Mutex<Drift>>,
    ) -> Result<Attacher> {
        let programs = PROGRAMS.iter().map(|(name, _)| object.program(name));
        let programs = programs.collect::<Result<_>>()?;
        let mut map = object.map(LINKS)?.try_into()?;
        // The links may have changed while no shunt was watching.
        maps::clear(&mut map)?;
        Ok(Attacher {
            reader: LinkReader::open()?,
            map,
            xdp,
            controls,
            programs,
            repairs,
            links: BTreeMap::new(),
            to_read: BTreeSet::new(),
            to_read_later: BTreeMap::new(),
            to_attach: BTreeMap::new(),
            next_poll: Instant::now(),
            next_resync: None,
        })
    }

    /// Returns when the sender is dropped.
    pub(super) fn run(mut self, changes: &Receiver<Changed>) {
        let mut wake_at = Instant::now();
        loop {
            let first =
                match changes.recv_timeout(wake_at.saturating_duration_since(Instant::now())) {
                    Err(RecvTimeoutError::Disconnected) => return,
                    first => first.ok(),
                };
            for change in first.into_iter().chain(changes.try_iter()) {
                match change {
                    Changed::Link(index) if self.links.contains_key(&index) => {
                        self.to_read.insert(index);
                    }
                    Changed::Link(index) | Changed::IdleLink(index) => {
                        self.to_read_later.entry(index).or_insert(Instant::now() + SETTLE_TIME);
                    }
                    Changed::AllLinks => {
                        self.next_resync = self.next_resync.map(|_| Instant::now())
                    }
                }
            }
            wake_at = self.round().unwrap_or_else(|error| {
                warn_once("new links stay on the slow path", format_args!("{error:#}"));
                self.next_resync = Some(Instant::now());
                Instant::now() + POLL_PERIOD
            });
        }
    }

    /// Reads all that changed, but attaches to one link only, so that the next change to what a
    /// link allows does not wait long. Returns when the next round is due.
    fn round(&mut self) -> Result<Instant> {
        let now = Instant::now();
        let is_first = self.next_resync.is_none();
        let is_poll_due = self.next_poll <= now;
        if self.next_resync.is_none_or(|due| due <= now) {
            self.resync()?;
            self.next_resync = Some(now + RESYNC_PERIOD);
        } else if is_poll_due {
            self.poll_tcx();
            self.next_poll = now + POLL_PERIOD;
        }
        self.to_read.extend(
            self.to_read_later.extract_if(.., |_, due| *due <= now).map(|(index, _)| index),
        );
        let is_delayed = !self.reader.tc.has_tcx && !is_first;
        let read = self.read_changed(if is_delayed { now + CLSACT_DELAY } else { now })?;
        let mut read = read.iter().filter_map(|index| self.links.get(index));
        if is_poll_due || read.any(|link| self.xdp.is_named(&link.facts)) {
            self.follow_xdp()?;
        }

        let due = self.to_attach.iter().find(|(_, from)| **from <= now).map(|(index, _)| *index);
        if let Some(index) = due {
            self.attach(index);
            return Ok(now);
        }
        let is_active = self.links.values().any(|link| self.has_programs(&link.facts));
        metrics::set_active(Layer::Flow, is_active);
        metrics::set_active(Layer::Pick, is_active);
        Ok(self
            .to_attach
            .values()
            .chain(self.to_read_later.values())
            .copied()
            .fold(self.next_poll, Instant::min))
    }

    fn resync(&mut self) -> Result<()> {
        self.to_read.extend(self.reader.indexes()?.into_iter().chain(self.links.keys().copied()));
        // What the map really holds is what the next permissions are compared with.
        self.links.values_mut().for_each(|link| link.permissions = None);
        maps::try_each(&mut self.map, |map, index, written| match self.links.get_mut(index) {
            Some(link) => {
                link.permissions = Some(*written);
                Ok(())
            }
            None => maps::remove(map, index),
        })
    }

    fn poll_tcx(&mut self) {
        for (index, KnownLink { facts, .. }) in self.links.iter().filter(|_| self.reader.tc.has_tcx)
        {
            let is_unchanged =
                PROGRAMS.iter().zip(&facts.attached).all(|((_, direction), known)| {
                    sys::tcx_ids(*index, *direction).is_ok_and(|ids| ids == known.tcx)
                });
            self.to_read.extend((!is_unchanged).then_some(*index));
        }
    }

    fn follow_xdp(&mut self) -> Result<()> {
        let named = self.links.values().filter(|link| self.xdp.is_named(&link.facts));
        let named = Vec::from_iter(named.map(|link| (link.facts.clone(), link.permissions)));
        let changed = self.xdp.follow(&named, &mut self.reader)?;
        self.controls.revoke(changed.into_iter().map(Dependency::Link))
    }

    /// `usable_from` is for the links that are new. Returns the links that may have changed.
    fn read_changed(&mut self, usable_from: Instant) -> Result<BTreeSet<u32>> {
        let (mut affected, mut revoked) = (BTreeSet::new(), BTreeSet::new());
        for index in std::mem::take(&mut self.to_read) {
            let facts = self.reader.read(index).unwrap_or_else(|error| {
                warn_once("a link stays on the slow path", format_args!("link {index}: {error:#}"));
                None
            });
            let old = self.links.remove(&index);
            if old.as_ref().map(|old| &old.facts) != facts.as_ref() {
                let ports = self.links.iter().filter(|(_, link)| link.facts.master == Some(index));
                revoked.extend(ports.map(|(port, _)| *port));
            }
            if let (Some(old), Some(facts)) = (&old, &facts) {
                self.note_detached(old, facts);
            }
            let (permissions, usable_from) =
                old.map_or((None, usable_from), |old| (old.permissions, old.usable_from));
            self.links
                .extend(facts.map(|facts| (index, KnownLink { facts, permissions, usable_from })));
            affected.insert(index);
        }
        affected.extend(&revoked);
        for &index in &affected {
            revoked.extend(self.update(index)?.then_some(index));
        }
        self.controls.revoke(revoked.into_iter().map(Dependency::Link))?;
        Ok(affected)
    }

    fn note_detached(&self, old: &KnownLink, new: &LinkFacts) {
        let is_detached_by_us = old.permissions.is_none();
        if is_detached_by_us || !self.has_programs(&old.facts) {
            return;
        }
        for ((name, _), now) in PROGRAMS.iter().zip(&new.attached) {
            if now.ours.is_none() {
                let repairs = &mut self.repairs.lock().unwrap_or_else(PoisonError::into_inner);
                repairs
                    .note(format_args!("the eBPF program {name} was detached from {:?}", new.name));
            }
        }
    }

    /// Writes a link's permissions, and queues it if its programs must change. True when the
    /// permissions changed.
    fn update(&mut self, index: u32) -> Result<bool> {
        self.to_attach.remove(&index);
        let Some(link) = self.links.get(&index) else {
            return maps::remove(&mut self.map, &index).map(|()| false);
        };
        let master = link.facts.master.and_then(|master| self.links.get(&master));
        let permissions = link.facts.permissions(master.map(|master| &master.facts));
        let is_right = match permissions {
            Some(_) => self.has_programs(&link.facts),
            None => link.facts.attached.iter().all(|attached| attached.ours.is_none()),
        };
        self.to_attach.extend((!is_right).then_some((index, link.usable_from)));
        if permissions == link.permissions {
            return Ok(false);
        }
        match permissions {
            // A link that the map has no room for allows nothing.
            Some(permissions) => drop(maps::insert(&mut self.map, &index, &permissions)?),
            None => maps::remove(&mut self.map, &index)?,
        }
        self.links.entry(index).and_modify(|link| link.permissions = permissions);
        Ok(true)
    }

    fn has_programs(&self, facts: &LinkFacts) -> bool {
        facts
            .attached
            .iter()
            .zip(&self.programs)
            .all(|(attached, (_, id))| attached.ours == Some(*id))
    }

    /// A link that refuses stays on the slow path until it changes, or the next resync.
    fn attach(&mut self, index: u32) {
        self.to_attach.remove(&index);
        let Some(KnownLink { facts, permissions, .. }) = self.links.get(&index) else { return };
        let hooks = itertools::izip!(PROGRAMS, &facts.attached, &self.programs);
        // Egress first, so that no witness leaves unseen.
        let done =
            hooks.rev().try_for_each(|((name, direction), attached, (program, id))| {
                match (attached.ours, permissions) {
                    (Some(_), None) => self.reader.tc.detach(facts.hook(direction)),
                    (ours, Some(_)) if ours != Some(*id) => {
                        self.reader.tc.attach(facts.hook(direction), name, program.as_fd())
                    }
                    _ => Ok(()),
                }
            });
        match done {
            Ok(()) => drop(self.to_read.insert(index)),
            // A link that has gone or changed meanwhile is no fault, and its event is on the way.
            Err(_)
                if self
                    .reader
                    .read(index)
                    .is_ok_and(|now| now.is_none_or(|it| it.name != facts.name)) => {}
            Err(error) => {
                warn_once(
                    "a link stays on the slow path",
                    format_args!("{:?}: {error:#}", facts.name),
                );
            }
        }
    }
}
