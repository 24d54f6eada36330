//! Where affinity's pins are kept.
//!
//! A `recent` list for each backend gives a pin to all frontends of a Service port. But the kernel
//! finds a list by comparing its name with every other, for each rule that it loads, frees or
//! evaluates. So only a bounded number of backends get one.
//!
//! The other ports share numbered ipsets. Each backend of a frontend has a number, and the set of
//! that number holds its clients, each with the address and port that it dialled.

mod assignment;
mod chains;
mod lists;
mod sets;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;

pub(super) use self::assignment::{Assignment, MAX_LISTS, Numbers};
pub(super) use self::chains::{pool_chains, shared_chains};
use self::lists::Migration;
use self::sets::PinSets;
pub(crate) use self::sets::remove_all as remove_pin_sets;
use crate::dataplane::xtables::{ChainWriter, IptablesTable};
use crate::net::Family;
use crate::plan::Plan;

/// The numbers whose pins one shared chain renews.
fn block_of(number: u32) -> Range<u32> {
    const LENGTH: u32 = 8;
    let first = number - number % LENGTH;
    first..first + LENGTH
}

/// How often lists are copied while the rules that replace them load.
const COPY_INTERVAL: Duration = Duration::from_millis(20);

/// The kernel's side of one family's [`Assignment`].
pub(super) struct PinStore {
    family: Family,
    max_lists: usize,
    /// Asked only once a set is needed.
    has_sets: Option<bool>,
    /// Sets may exist that no rule uses any more.
    may_have_spare_sets: bool,
}

impl PinStore {
    pub(super) fn new(family: Family) -> PinStore {
        PinStore { family, max_lists: MAX_LISTS, has_sets: None, may_have_spare_sets: true }
    }

    /// The numbers that the kernel's rules give. `remembered` fills in for rules that were deleted.
    pub(super) fn read(
        &self,
        writer: &ChainWriter,
        plan: &Plan,
        remembered: &Assignment,
    ) -> Result<Assignment> {
        if sets::existing(self.family)?.is_empty() {
            return Ok(Assignment::default());
        }
        let mut reader = chains::NumberReader::new(plan, self.family);
        writer.list(IptablesTable::Nat, chains::is_follow_chain, |line| reader.read_line(line))?;
        Ok(Assignment::found(reader.found, remembered))
    }

    pub(super) fn assign(&mut self, plan: &Plan, earlier: &Assignment) -> Assignment {
        let family = self.family;
        let assignment = earlier.next(plan, family, self.max_lists);
        if assignment.is_empty() {
            return assignment;
        }
        let has_sets = *self.has_sets.get_or_insert_with(|| {
            let is_supported = sets::are_supported(family);
            match is_supported {
                true => tracing::info!(%family, "affinity has more than {MAX_LISTS} backends, so \
                    some Service ports keep their pins in ipsets, for each frontend by itself"),
                false => tracing::warn!(%family, "affinity has more than {MAX_LISTS} backends, \
                    which makes syncs and connections slow; load ip_set_hash_ipportip and xt_set, \
                    and restart shunt"),
            }
            is_supported
        });
        if has_sets { assignment } else { Assignment::default() }
    }

    /// Readies the sets for the rules of `new`, and has `write` load those.
    pub(super) fn switch(
        &mut self,
        plan: &Plan,
        [old, new]: [&Assignment; 2],
        write: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.may_have_spare_sets |= new.set_count() < old.set_count();
        let fresh = new.fresh_numbers(old);
        if fresh.is_empty() {
            return write();
        }
        let mut sets = PinSets::open(self.family)?;
        sets.prepare(plan, &fresh)?;
        let mut migration = Migration::of(plan, self.family, old, new)?;
        if migration.is_empty() {
            return write();
        }
        sets.add(&migration.new_pins())?;
        // The old rules go on making pins until the new ones replace them, and free the lists.
        let (written, when_written) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                while when_written.recv_timeout(COPY_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    if let Err(error) = sets.add(&migration.new_pins()) {
                        return tracing::warn!("cannot keep the newest affinity pins: {error:#}");
                    }
                }
            });
            let outcome = write();
            drop(written);
            outcome
        })
    }

    pub(super) fn remove_spare_sets(&mut self, assignment: &Assignment) {
        if std::mem::take(&mut self.may_have_spare_sets)
            && let Err(error) = sets::remove_from(self.family, assignment.set_count())
        {
            tracing::warn!("{error:#}");
        }
    }
}
