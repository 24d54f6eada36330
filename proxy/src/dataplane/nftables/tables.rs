//! Keeps the kernel's tables equal to the plan.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::TABLE;
use super::edit::{Edit, Edits, ElementChange, Reshape};
use super::layout::{Census, Contents, SetId, hairpin, parts};
use super::model::{Element, Outline};
use super::wire::{Kernel, Transaction};
use crate::dataplane::Drift;
use crate::net::Family;
use crate::plan::{Change, Frontend, Plan, Route};

pub(super) struct Tables {
    kernel: Kernel,
    mark: u32,
    written: BTreeMap<Family, Written>,
    /// A generation of the ruleset at which the kernel was known to equal the plan.
    verified: Option<u32>,
}

/// What is remembered of one family's table. Its size does not follow the cluster's.
struct Written {
    census: Census,
    outline: Outline,
}

/// How much of a table that is already there may be kept.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Keep {
    WhatIsRight,
    Nothing,
}

impl Tables {
    pub(super) fn open(mark: u32) -> Result<Tables> {
        let kernel = Kernel::open().context(
            "cannot use nftables, which needs the nf_tables kernel module and CAP_NET_ADMIN",
        )?;
        Ok(Tables { kernel, mark, written: BTreeMap::new(), verified: None })
    }

    pub(super) fn reconcile(&mut self, plan: &Plan) -> Result<()> {
        match self.write(plan, Keep::WhatIsRight) {
            // Someone added what cannot be deleted piece by piece, such as a chain that is bound
            // to a rule. A new table loses the affinity pins, so it is the last resort.
            Err(error) if is_entangled(&error) => self.write(plan, Keep::Nothing),
            outcome => outcome,
        }
    }

    pub(super) fn apply(&mut self, change: &Change, plan: &Plan) -> Result<()> {
        let mut transaction = Transaction::on(TABLE);
        for (family, shared) in &plan.families {
            let written = self.written.get_mut(family).context("no table has been written yet")?;
            let mut elements = element_changes(change, *family);
            let old_shards = written.census.shards(*family);
            let table = recount(&mut written.census, change, *family)
                .then(|| written.census.table(*family, shared, self.mark));
            let Some(table) = table else {
                push_elements(&mut transaction, *family, &elements);
                continue;
            };
            let shards = elements.entry(SetId::Shards).or_default();
            shards.include(old_shards, written.census.shards(*family));
            let outline = table.outline();
            let reshape = Reshape { old: &written.outline, new: &outline, table: &table };
            reshape.before_elements(&mut transaction);
            push_elements(&mut transaction, *family, &elements);
            reshape.after_elements(&mut transaction);
            written.outline = outline;
        }
        self.commit(transaction)
    }

    pub(super) fn drift(&mut self, plan: &Plan) -> Result<Drift> {
        let generation = self.kernel.generation()?;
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
        self.verified = None;
        let generation = self.kernel.generation()?;
        let mut transaction = Transaction::on(TABLE);
        self.written = self.compare(plan, keep, &mut transaction)?;
        self.verified = Some(generation);
        self.commit(transaction)
    }

    fn commit(&mut self, transaction: Transaction) -> Result<()> {
        if transaction.is_empty() {
            return Ok(());
        }
        let expected = self.verified.take().map(|generation| generation.wrapping_add(1));
        self.kernel.commit(transaction)?;
        let generation = self.kernel.generation()?;
        self.verified = expected.filter(|expected| *expected == generation);
        Ok(())
    }

    /// Gives `edits` the way from the kernel's tables to the plan's.
    fn compare(
        &mut self,
        plan: &Plan,
        keep: Keep,
        edits: &mut dyn Edits,
    ) -> Result<BTreeMap<Family, Written>> {
        let mut written = BTreeMap::new();
        for family in Family::ALL {
            if let Some(contents) = Contents::of(plan, family) {
                let outline = self.compare_table(family, &contents, keep, edits)?;
                written.insert(family, Written { census: contents.census, outline });
            } else if self.kernel.has_table(family, TABLE)? {
                edits.push(family, Edit::DeleteTable);
            }
        }
        Ok(written)
    }

    fn compare_table(
        &mut self,
        family: Family,
        contents: &Contents<'_>,
        keep: Keep,
        edits: &mut dyn Edits,
    ) -> Result<Outline> {
        let table = &contents.table(self.mark);
        let new = table.outline();
        let found = self.kernel.outline(family, TABLE)?;
        let exists = found.is_some();
        let usable = |old: &Outline| Reshape { old, new: &new, table }.is_possible();
        let old =
            found.filter(|old| keep == Keep::WhatIsRight && usable(old)).unwrap_or_else(|| {
                if exists {
                    edits.push(family, Edit::DeleteTable);
                }
                edits.push(family, Edit::AddTable);
                Outline::default()
            });

        let reshape = Reshape { old: &old, new: &new, table };
        reshape.before_elements(edits);
        for id in contents.census.all_sets().filter(|id| *id != SetId::Pins) {
            let set = id.definition(family);
            let present = match old.sets.contains_key(&set.name) {
                true => self.kernel.elements(family, TABLE, &set.name)?,
                false => Some(Vec::new()),
            };
            if present.is_none() {
                edits.push(family, Edit::FlushSet(&set.name));
            }
            let mut change = ElementChange::default();
            change.include(present.unwrap_or_default(), contents.elements(id));
            change.push_to(edits, family, &set);
        }
        reshape.after_elements(edits);
        Ok(new)
    }
}

fn is_entangled(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref().and_then(std::io::Error::raw_os_error);
    matches!(code, Some(libc::EBUSY | libc::EOPNOTSUPP))
}

/// Brings `census` up to date. True when the rules must follow.
fn recount(census: &mut Census, change: &Change, family: Family) -> bool {
    let mut reshaped = false;
    for change in change.routes.iter().filter(|change| change.frontend.family() == family) {
        // In this order, a need that both routes have is never counted down to zero.
        reshaped |= change.new.as_ref().is_some_and(|new| census.enter(&change.frontend, new));
        reshaped |= change.old.as_ref().is_some_and(|old| census.leave(&change.frontend, old));
    }
    reshaped
}

fn element_changes(change: &Change, family: Family) -> BTreeMap<SetId, ElementChange> {
    let mut changes = BTreeMap::<SetId, ElementChange>::new();
    for change in change.routes.iter().filter(|change| change.frontend.family() == family) {
        let mut new = elements_by_set(&change.frontend, change.new.as_ref());
        for (set, old) in elements_by_set(&change.frontend, change.old.as_ref()) {
            changes.entry(set).or_default().include(old, new.remove(&set).unwrap_or_default());
        }
        for (set, new) in new {
            changes.entry(set).or_default().added.extend(new);
        }
    }
    let hairpins = |backends: &[std::net::IpAddr]| {
        backends.iter().copied().filter(|ip| family.holds(*ip)).map(hairpin).collect()
    };
    let local = &change.local_backends;
    let (removed, added) = (hairpins(&local.removed), hairpins(&local.added));
    changes.insert(SetId::Hairpins, ElementChange { removed, added });
    changes
}

fn elements_by_set(frontend: &Frontend, route: Option<&Route>) -> BTreeMap<SetId, Vec<Element>> {
    let mut sets = BTreeMap::new();
    for part in route.into_iter().flat_map(|route| parts(frontend, route)) {
        part.append_to(sets.entry(part.set).or_default());
    }
    sets
}

fn push_elements(edits: &mut dyn Edits, family: Family, changes: &BTreeMap<SetId, ElementChange>) {
    for (set, change) in changes {
        change.push_to(edits, family, &set.definition(family));
    }
}
