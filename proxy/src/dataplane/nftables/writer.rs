//! Keeps the kernel's tables equal to the plan.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::audit::{Audit, WrittenTables, lock};
use super::compile::CompiledTable;
use super::edit::{Edit, Edits};
use super::layout::{
    HEARTBEAT_SECONDS, RuleOptions, SetId, TABLE, TableContents, Tags, address, refusal_chain,
};
use super::model::{Element, Set, SetShape, TableSummary};
use super::staging::Staging;
use super::wire::{NftSocket, Transaction};
use crate::dataplane::Drift;
use crate::net::Family;
use crate::plan::{Change, FamilyPlan, Plan};
use crate::refusals::{self, Reason};

/// Up to this many chains, sets and elements are compared in about a millisecond.
const MAX_ITEMS_CHECKED_AT_ONCE: usize = 1000;

pub(super) struct TableWriter {
    socket: NftSocket,
    wanted: RuleOptions,
    /// Those of the written tables.
    options: RuleOptions,
    written: Arc<WrittenTables>,
    /// A generation of the ruleset at which the kernel equalled the plan, if the audit passes.
    verified: Option<u32>,
    audit: Option<Audit>,
}

/// How much of a table that is already there may be kept.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Keep {
    WhatIsRight,
    Nothing,
}

impl TableWriter {
    pub(super) fn open(options: RuleOptions) -> Result<TableWriter> {
        let socket = NftSocket::open().context(
            "cannot use nftables, which needs the nf_tables kernel module and CAP_NET_ADMIN",
        )?;
        Ok(TableWriter {
            socket,
            wanted: options,
            options,
            written: Arc::default(),
            verified: None,
            audit: None,
        })
    }

    /// Takes effect with the next reconcile.
    pub(super) fn set_gated(&mut self, is_gated: bool) {
        self.wanted.is_gated = is_gated;
    }

    /// Takes effect at once, on tables that hold `plan`. Unlike a reconcile it reads no set back.
    pub(super) fn write_gated(&mut self, is_gated: bool, plan: &Plan) -> Result<()> {
        self.set_gated(is_gated);
        if std::mem::replace(&mut self.options.is_gated, is_gated) == is_gated {
            return Ok(());
        }
        self.edit_tables(plan, |table, shared, edits| table.set_gated(is_gated, shared, edits))
            .or_else(|_| self.reconcile(plan))
    }

    pub(super) fn reconcile(&mut self, plan: &Plan) -> Result<()> {
        self.options = self.wanted;
        match self.write_or_replace(plan) {
            // The rules that take a pick need more of the kernel, and traffic does not need them.
            Err(error) if self.options.takes_picks => {
                self.options.takes_picks = false;
                self.write_or_replace(plan)?;
                tracing::warn!(cause = format!("{error:#}"), "nftables ignores eBPF's picks");
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn write_or_replace(&mut self, plan: &Plan) -> Result<()> {
        match self.write(plan, Keep::WhatIsRight) {
            Err(error) if self.options.logs_refusals && cannot_log() => {
                (self.options.logs_refusals, self.wanted.logs_refusals) = (false, false);
                refusals::warn_of_no_logging(&error);
                self.write_or_replace(plan)
            }
            // Someone added what cannot be deleted piece by piece, such as a chain that is bound
            // to a rule. A new table loses the affinity pins, so it is the last resort.
            Err(error) if needs_new_table(&error) => self.write(plan, Keep::Nothing),
            Err(error) if self.may_need_priority_tags(&error) => {
                self.options.tags = Tags::InPriority;
                self.write_or_replace(plan)?;
                self.wanted.tags = Tags::InPriority;
                tracing::info!("in a user namespace, each frontend has affinity pins of its own");
                Ok(())
            }
            outcome => outcome,
        }
    }

    pub(super) fn apply(&mut self, change: &Change, plan: &Plan) -> Result<()> {
        match self.edit_tables(plan, |table, shared, edits| table.change(change, shared, edits)) {
            Err(error) if self.may_need_priority_tags(&error) => self.reconcile(plan),
            outcome => outcome,
        }
    }

    fn edit_tables(
        &mut self,
        plan: &Plan,
        edit: impl Fn(&mut CompiledTable, &FamilyPlan, &mut Transaction),
    ) -> Result<()> {
        let (mut transaction, written) = (Transaction::on(TABLE), Arc::clone(&self.written));
        let mut written = lock(&written);
        for (family, shared) in &plan.families {
            let table = written.get_mut(family).context("no table has been written yet")?;
            edit(table, shared, &mut transaction);
        }
        self.commit(transaction)
    }

    fn may_need_priority_tags(&self, error: &anyhow::Error) -> bool {
        self.options.tags == Tags::InAddresses && error_code(error) == Some(libc::EPERM)
    }

    /// Whether they can be compared with the plan in no time.
    pub(super) fn are_small(&self) -> bool {
        let items: usize = lock(&self.written).values().map(|it| it.checksums.items()).sum();
        items <= MAX_ITEMS_CHECKED_AT_ONCE
    }

    /// Does nothing if one is running, or no other program has committed since the last.
    pub(super) fn start_audit(&mut self) -> Result<()> {
        let generation = Some(self.socket.generation()?);
        if self.audit.is_none() && self.verified != generation {
            (self.audit, self.verified) = (Some(Audit::of_tables(&self.written)?), generation);
        }
        Ok(())
    }

    /// An audit only raises a suspicion. The plan decides, and names the differences.
    pub(super) fn finish_check(&mut self, plan: &Plan) -> Result<Drift> {
        let is_finished = self.audit.as_ref().is_some_and(Audit::is_finished);
        if is_finished && !self.await_audit() { self.drift(plan) } else { Ok(Drift::default()) }
    }

    /// False if there was one, and it failed.
    fn await_audit(&mut self) -> bool {
        let passes = self.audit.take().is_none_or(Audit::passes);
        self.verified = self.verified.filter(|_| passes);
        passes
    }

    #[cfg(test)]
    pub(super) fn is_auditing(&self) -> bool {
        self.audit.is_some()
    }

    /// Whether an audit of the tables as they are now passes.
    #[cfg(test)]
    pub(super) fn passes_audit(&self) -> bool {
        Audit::of_tables(&self.written).unwrap().passes()
    }

    pub(super) fn drift(&mut self, plan: &Plan) -> Result<Drift> {
        self.await_audit();
        let generation = self.socket.generation()?;
        // The kernel resizes a set in the background, and a dump taken meanwhile may skip
        // elements. So a difference counts only when it is seen twice.
        let mut drift = Drift::default();
        for _ in 0..2 {
            if self.verified != Some(generation) {
                drift = Drift::default();
                self.compare(plan, Keep::WhatIsRight, &mut drift)?;
                self.verified = drift.is_empty().then_some(generation);
            }
        }
        Ok(drift)
    }

    fn write(&mut self, plan: &Plan, keep: Keep) -> Result<()> {
        let mut staging = Staging::open(plan)?;
        self.write_through(&mut staging, plan, keep).inspect_err(|_| staging.abandon())
    }

    fn write_through(&mut self, staging: &mut Staging, plan: &Plan, keep: Keep) -> Result<()> {
        (self.verified, self.audit) = (None, None);
        let generation = self.socket.generation()?;
        self.written = Arc::new(self.compare(plan, keep, staging)?.into());
        let (commits, mut transaction) = staging.finish()?;
        if !transaction.is_empty() {
            // The first beat comes with the rules: there may be no gate yet.
            for &family in plan.families.keys() {
                let beat =
                    (address(family.unspecified()), Duration::from_secs(HEARTBEAT_SECONDS.into()));
                transaction
                    .push(family, Edit::AddExpiring(&SetId::Heartbeat.definition(family), &[beat]));
            }
        }
        self.verified = Some(generation.wrapping_add(commits));
        self.commit(transaction)
    }

    fn commit(&mut self, transaction: Transaction) -> Result<()> {
        if transaction.is_empty() {
            return Ok(());
        }
        let expected = self.verified.take().map(|generation| generation.wrapping_add(1));
        self.socket.commit(transaction)?;
        let generation = self.socket.generation()?;
        self.verified = expected.filter(|expected| *expected == generation);
        Ok(())
    }

    /// Pushes the edits that turn the kernel's tables into the plan's.
    fn compare(
        &mut self,
        plan: &Plan,
        keep: Keep,
        edits: &mut dyn Edits,
    ) -> Result<BTreeMap<Family, CompiledTable>> {
        let mut written = BTreeMap::new();
        for family in Family::ALL {
            if let Some(contents) = TableContents::of(plan, family, self.options.tags) {
                let found = self.socket.summary(family, TABLE)?;
                let found = found.map(|old| TableSummary {
                    foreign: old.foreign || keep == Keep::Nothing,
                    ..old
                });
                let pins = SetId::Pins.definition(family);
                let kept_pins = self.pins_to_copy(family, &pins, found.as_ref())?;
                let read = |set: &str| self.socket.elements(family, TABLE, set);
                written.insert(
                    family,
                    CompiledTable::full_sync(contents, self.options, found, read, edits)?,
                );
                edits.push(family, Edit::AddExpiring(&pins, &kept_pins));
            } else if self.socket.has_table(family, TABLE)? {
                edits.push(family, Edit::DeleteTable);
            }
        }
        Ok(written)
    }

    /// The pins of a map that must be made anew only because its types have other names.
    fn pins_to_copy(
        &mut self,
        family: Family,
        pins: &Set,
        found: Option<&TableSummary>,
    ) -> Result<Vec<(Element, Duration)>> {
        let new = pins.shape(family);
        match found.and_then(|table| table.sets.get(&pins.name)) {
            Some(old) if *old != new && new == (SetShape { key_type: new.key_type, ..*old }) => {
                self.socket.expiring(family, TABLE, &pins.name)
            }
            _ => Ok(Vec::new()),
        }
    }
}

/// Tries the rules that log a refusal, in a transaction that leaves nothing behind.
pub(crate) fn cannot_log() -> bool {
    let (mut trial, chain) = (Transaction::on("shunt-trial"), refusal_chain(Reason::LocalPolicy));
    for edit in [Edit::AddTable, Edit::AddChain(&chain), Edit::AddRules(&chain), Edit::DeleteTable]
    {
        trial.push(Family::V4, edit);
    }
    let error = NftSocket::open().ok().and_then(|mut socket| socket.commit(trial).err());
    matches!(error.as_ref().and_then(error_code), Some(libc::ENOENT | libc::EOPNOTSUPP))
}

fn needs_new_table(error: &anyhow::Error) -> bool {
    matches!(error_code(error), Some(libc::EBUSY | libc::EOPNOTSUPP))
}

fn error_code(error: &anyhow::Error) -> Option<i32> {
    error.downcast_ref().and_then(std::io::Error::raw_os_error)
}
