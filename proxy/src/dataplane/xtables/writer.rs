//! Makes the tables of one variant and family hold the wanted rules, and notices when they do not.

use std::collections::BTreeMap;
use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow};
use rustc_hash::FxHashSet;
use smol_str::SmolStr;

use super::listing::{Repair, TableListing};
use super::mirror::{self, Mirror};
use super::restore::Restore;
use super::tools::{TableVersion, Tool};
use super::{Edit, IptablesTable, IptablesTools, Rules, Variant, all_of, metrics, names, probe};
use crate::dataplane::Drift;
use crate::net::Family;

/// A legacy table's version does not change when a rule is swapped for one of equal size. So the
/// table is read in full after this many checks.
const CHECKS_BETWEEN_LEGACY_READS: u32 = 20;

pub(crate) struct ChainWriter {
    tool: Tool,
    /// The version at which each table was last correct, and the number of checks since.
    verified_at: BTreeMap<IptablesTable, (TableVersion, u32)>,
    rules_held: BTreeMap<IptablesTable, i64>,
    /// Only in the nft variant.
    mirrors: BTreeMap<IptablesTable, Mirror>,
    check: Option<Check>,
}

/// A reading of the tables that runs beside the writes.
struct Check {
    reader: JoinHandle<Result<BTreeMap<IptablesTable, (TableVersion, Mirror)>>>,
    /// The chains written since it began, which it may have seen in either state.
    written: FxHashSet<SmolStr>,
}

impl ChainWriter {
    pub(crate) fn new(tools: &IptablesTools, variant: Variant, family: Family) -> ChainWriter {
        metrics::export(family);
        let tool = Tool::new(tools, variant, family);
        ChainWriter {
            tool,
            verified_at: BTreeMap::new(),
            rules_held: BTreeMap::new(),
            mirrors: BTreeMap::new(),
            check: None,
        }
    }

    pub(crate) fn family(&self) -> Family {
        self.tool.family
    }

    pub(crate) fn variant(&self) -> Variant {
        self.tool.variant
    }

    pub(crate) fn has_table(&self, table: IptablesTable) -> Result<bool> {
        probe::exists(self.tool.variant, self.tool.family, table)
    }

    /// Visits the lines of `iptables -S`, for at least the chains that `wanted` accepts.
    pub(crate) fn list(
        &self,
        table: IptablesTable,
        wanted: impl Fn(&str) -> bool,
        visit: impl FnMut(&str),
    ) -> Result<()> {
        match self.tool.variant {
            Variant::Nft => mirror::list_some(&self.tool, table, wanted, visit),
            Variant::Legacy => self.tool.list(table, visit),
        }
    }

    /// Reads the tables and writes what differs: one batch, in order.
    pub(crate) fn reconcile(&mut self, tables: &[Rules<'_>]) -> Result<()> {
        self.verified_at.clear();
        self.check = None;
        let read: Vec<_> = tables.iter().map(|rules| self.read(rules)).collect::<Result<_>>()?;
        let mut verified_at = BTreeMap::new();
        let mut counts = Vec::new();
        let mut restore = Restore::new(&self.tool);
        for (rules, (version, listed)) in tables.iter().zip(read) {
            let recent_matches = listed.recent_matches();
            let mut written = false;
            let count = listed.repairs(|repair| {
                restore.push(rules.table, &repair);
                if let Some(count) = repair.empties().and_then(|it| recent_matches.get(it)) {
                    restore.note_freed_matches(*count);
                }
                written = true;
            });
            counts.push((rules.table, count));
            if !written || self.versions_ignore_own_writes() {
                verified_at.insert(rules.table, (version, 0));
            }
        }
        restore.finish()?;
        self.verified_at = verified_at;
        counts.into_iter().for_each(|(table, count)| self.count_rules(table, |_| count as i64));
        Ok(())
    }

    /// Writes a change without reading anything: one batch, in order.
    pub(crate) fn edit<const N: usize>(&mut self, edits: [Edit; N]) -> Result<()> {
        edits.iter().for_each(|edit| self.count_rules(edit.table, |held| held + edit.growth));
        let mut restore = Restore::new(&self.tool);
        for Edit { table, write, delete, .. } in edits.into_iter().filter(|edit| !edit.is_empty()) {
            if !self.versions_ignore_own_writes() {
                self.verified_at.remove(&table);
            }
            if let Some(Check { written, .. }) = &mut self.check {
                written.extend(write.iter().map(|chain| &chain.name).chain(&delete).cloned());
            }
            write.into_iter().for_each(|chain| restore.push(table, &Repair::Rewrite(chain)));
            delete.iter().for_each(|name| restore.push(table, &Repair::Flush(name)));
            delete.iter().for_each(|name| restore.push(table, &Repair::DeleteChain(name)));
        }
        restore.finish().inspect_err(|_| metrics::partial_restore_failed(self.tool.family))
    }

    /// Reads only the tables that someone may have touched since they were last right.
    pub(crate) fn drift(&mut self, tables: &[Rules<'_>]) -> Result<Drift> {
        let mut drift = Drift::default();
        for rules in tables {
            if self.is_untouched(rules.table)? {
                continue;
            }
            self.verified_at.remove(&rules.table);
            let (version, listed) = self.read(rules)?;
            drift.absorb(self.compare(rules.table, version, listed, &FxHashSet::default()));
        }
        Ok(drift)
    }

    /// As [`ChainWriter::drift`], but the nft variant leaves the reading to a thread, and what that
    /// finds to [`ChainWriter::finish_check`]. The legacy tools would hold the lock against writes.
    pub(crate) fn start_check(&mut self, tables: &[Rules<'_>]) -> Result<Drift> {
        if self.tool.variant == Variant::Legacy {
            return self.drift(tables);
        }
        let mut touched = Vec::new();
        for &Rules { table, owns, .. } in tables {
            if self.check.is_none() && !self.is_untouched(table)? {
                let mirror = self.mirrors.get(&table).cloned().unwrap_or_default();
                touched.push((table, owns, self.tool.version(table)?, mirror));
            }
        }
        if !touched.is_empty() {
            let tool = self.tool.clone();
            let read = move || {
                let mirrors = touched.into_iter().map(|(table, owns, version, mut mirror)| {
                    mirror.refresh(&tool, table, owns).map(|()| (table, (version, mirror)))
                });
                mirrors.collect()
            };
            let reader = std::thread::Builder::new().name("check".into()).spawn(read);
            let reader = reader.context("cannot start a thread to check the rules")?;
            self.check = Some(Check { reader, written: FxHashSet::default() });
        }
        Ok(Drift::default())
    }

    /// Finds nothing until the thread has ended.
    pub(crate) fn finish_check(&mut self, tables: &[Rules<'_>]) -> Result<Drift> {
        let mut drift = Drift::default();
        let Some(check) = self.check.take_if(|it| it.reader.is_finished()) else {
            return Ok(drift);
        };
        let mut read = check.reader.join().map_err(|_| anyhow!("the check crashed"))??;
        for rules in tables {
            if let Some((version, mirror)) = read.remove(&rules.table) {
                let listed = mirror.listing(rules);
                drift.absorb(self.compare(rules.table, version, listed, &check.written));
                self.mirrors.insert(rules.table, mirror);
            }
        }
        Ok(drift)
    }

    #[cfg(test)]
    pub(crate) fn is_reading(&self) -> bool {
        self.check.as_ref().is_some_and(|check| !check.reader.is_finished())
    }

    fn compare(
        &mut self,
        table: IptablesTable,
        version: TableVersion,
        listed: TableListing<'_>,
        ignored: &FxHashSet<SmolStr>,
    ) -> Drift {
        let (mut drift, Tool { variant, family, .. }) = (Drift::default(), &self.tool);
        listed.repairs(|repair| {
            if repair.chain().is_none_or(|chain| !ignored.contains(chain)) {
                drift.note(format_args!("iptables-{variant} {family} {table}: {repair}"));
            }
        });
        match drift.is_empty() {
            true => self.verified_at.insert(table, (version, 0)),
            false => self.verified_at.remove(&table),
        };
        drift
    }

    /// Removes the chains of kube-proxy's and shunt's iptables and ipvs modes, and goes on past
    /// errors. [`FilterAccepts`](super::FilterAccepts)'s chains and the kubelet's stay.
    pub(crate) fn remove_proxy_chains(&mut self, tables: &[IptablesTable]) -> Result<()> {
        all_of(tables.iter().map(|table| self.remove(*table, names::is_proxy_chain(*table))))
    }

    pub(crate) fn remove(&mut self, table: IptablesTable, owns: fn(&str) -> bool) -> Result<()> {
        // Ask the kernel first: a node that never ran such a proxy may lack the tools.
        if !probe::may_hold(self.tool.variant, self.tool.family, table, owns)? {
            return Ok(());
        }
        self.reconcile(&[Rules::none(table, owns)])
    }

    /// Several writers add to the same gauge, so each one reports only its own difference.
    fn count_rules(&mut self, table: IptablesTable, rules: impl FnOnce(i64) -> i64) {
        let held = self.rules_held.entry(table).or_default();
        let before = std::mem::replace(held, rules(*held));
        metrics::rules_gained(self.tool.family, table, *held - before);
    }

    fn is_untouched(&mut self, table: IptablesTable) -> Result<bool> {
        let Some((version, checks)) = self.verified_at.get_mut(&table) else { return Ok(false) };
        if self.tool.variant == Variant::Legacy {
            *checks += 1;
        }
        Ok(*checks < CHECKS_BETWEEN_LEGACY_READS && *version == self.tool.version(table)?)
    }

    /// Only the nft variant counts transactions, and so can tell our writes from others'.
    fn versions_ignore_own_writes(&self) -> bool {
        self.tool.variant == Variant::Nft
    }

    fn read<'a>(&mut self, rules: &'a Rules<'a>) -> Result<(TableVersion, TableListing<'a>)> {
        let version = self.tool.version(rules.table)?;
        if self.tool.variant == Variant::Nft {
            let mirror = self.mirrors.entry(rules.table).or_default();
            mirror.refresh(&self.tool, rules.table, rules.owns)?;
            return Ok((version, mirror.listing(rules)));
        }
        let mut listed = TableListing::empty(rules);
        self.tool.list(rules.table, |line| listed.read_line(line))?;
        Ok((version, listed))
    }
}

/// After a change of settings, the next writer counts these rules again.
impl Drop for ChainWriter {
    fn drop(&mut self) {
        for (table, held) in &self.rules_held {
            metrics::rules_gained(self.tool.family, *table, -held);
        }
    }
}
