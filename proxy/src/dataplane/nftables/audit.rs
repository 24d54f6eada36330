//! Reads rules back on a thread of its own, while changes go on.
//!
//! nftables' notifications would tell whose table a commit touched. But while anyone listens, the
//! kernel holds a page for each rule and element of every program's commit until that ends.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::JoinHandle;

use anyhow::{Context, Result};

use super::checksums::{Checksums, ItemHash, Part, hash, schema_items};
use super::compile::CompiledTable;
use super::layout::TABLE;
use super::wire::NftSocket;
use crate::net::Family;

/// A listing skips elements if its set changes or is resized meanwhile.
const LISTINGS: usize = 4;

/// Locked from the compiling of a change to the end of its commit, so that an audit finds here
/// only what the kernel has too.
pub(super) type WrittenTables = Mutex<BTreeMap<Family, CompiledTable>>;

pub(super) fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) struct Audit(JoinHandle<bool>);

impl Audit {
    pub(super) fn start(passes: impl FnOnce() -> bool + Send + 'static) -> Result<Audit> {
        let thread = std::thread::Builder::new().name("audit".into()).spawn(passes);
        Ok(Audit(thread.context("cannot start the audit thread")?))
    }

    /// It stops early if `tables` are dropped.
    pub(super) fn of_tables(tables: &Arc<WrittenTables>) -> Result<Audit> {
        let mut auditor = Auditor { socket: NftSocket::open()?, tables: Arc::downgrade(tables) };
        Audit::start(move || {
            let passes = Family::ALL.into_iter().all(|family| {
                let outcome = auditor.table_matches(family);
                outcome.inspect_err(|error| tracing::debug!("{error:#}")).unwrap_or(false)
            });
            tracing::debug!(passes, "read the nftables tables back");
            passes
        })
    }

    pub(super) fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    /// Waits for the end. False if the kernel's rules differ, or could not be read.
    pub(super) fn passes(self) -> bool {
        self.0.join().unwrap_or(false)
    }
}

struct Auditor {
    socket: NftSocket,
    tables: Weak<WrittenTables>,
}

impl Auditor {
    fn table_matches(&mut self, family: Family) -> Result<bool> {
        let Some(parts) = self.checksums(family, |sums| sums.parts()) else {
            return Ok(!self.socket.has_table(family, TABLE)?);
        };
        for part in parts {
            self.checksums(family, |sums| sums.watch(Some(part)));
            let matches = self.part_matches(family, part);
            self.checksums(family, |sums| sums.watch(None));
            if !matches? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn part_matches(&mut self, family: Family, part: Part) -> Result<bool> {
        let mut listed = Vec::new();
        for _ in 0..LISTINGS {
            // What one listing of a set has skipped, another has. Chains are listed whole.
            if part == Part::Schema {
                listed.clear();
            }
            self.list(family, part, &mut listed)?;
            listed.sort_unstable();
            listed.dedup();
            if self.checksums(family, |sums| sums.matches(&listed)).unwrap_or(false) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn list(&mut self, family: Family, part: Part, items: &mut Vec<ItemHash>) -> Result<()> {
        let Part::Elements(set) = part else {
            items.extend(self.socket.summary(family, TABLE)?.iter().flat_map(schema_items));
            return Ok(());
        };
        self.socket.each_element(family, TABLE, &set.name(), |element| {
            items.push(element.map_or_else(|| hash("unknown"), hash));
        })
    }

    fn checksums<T>(&self, family: Family, read: impl FnOnce(&mut Checksums) -> T) -> Option<T> {
        let tables = self.tables.upgrade()?;
        lock(&tables).get_mut(&family).map(|table| read(&mut table.checksums))
    }
}
