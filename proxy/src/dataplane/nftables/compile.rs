//! From a plan or a change to edits. Nothing here touches the kernel.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::edit::{Edit, Edits, ElementChange, Reshape};
use super::layout::{Census, Contents, SetId, hairpin, parts};
use super::model::{Element, Outline};
use crate::net::Family;
use crate::plan::{Change, FamilyPlan, Frontend, Route};

/// What is remembered of one family's table. Its size does not follow the cluster's.
pub(super) struct Compiled {
    family: Family,
    mark: u32,
    census: Census,
    outline: Outline,
}

impl Compiled {
    /// Gives `edits` the way to `contents` from the table that was `found`. `read` lists one of
    /// that table's sets, or gives `None` if it holds an element that cannot be named.
    pub(super) fn whole<E>(
        contents: Contents<'_>,
        mark: u32,
        found: Option<Outline>,
        mut read: impl FnMut(&str) -> Result<Option<Vec<Element>>, E>,
        edits: &mut dyn Edits,
    ) -> Result<Compiled, E> {
        let table = &contents.table(mark);
        let (family, outline) = (table.family, table.outline());
        let old = match found {
            Some(old) if (Reshape { old: &old, new: &outline, table }).is_possible() => old,
            unusable => {
                unusable.inspect(|_| edits.push(family, Edit::DeleteTable));
                edits.push(family, Edit::AddTable);
                Outline::default()
            }
        };

        let reshape = Reshape { old: &old, new: &outline, table };
        reshape.before_elements(edits);
        for id in contents.census.all_sets().filter(|id| *id != SetId::Pins) {
            let set = id.definition(family);
            let exists = old.sets.contains_key(&set.name);
            let present = if exists { read(&set.name)? } else { Some(Vec::new()) };
            if present.is_none() {
                edits.push(family, Edit::FlushSet(&set.name));
            }
            let mut change = ElementChange::default();
            change.include(present.unwrap_or_default(), contents.elements(id));
            change.push_to(edits, family, &set);
        }
        reshape.after_elements(edits);
        Ok(Compiled { family, mark, census: contents.census, outline })
    }

    /// Gives `edits` this family's part of `change`.
    pub(super) fn change(&mut self, change: &Change, shared: &FamilyPlan, edits: &mut dyn Edits) {
        let family = self.family;
        let mut elements = element_changes(change, family);
        let old_shards = self.census.shards(family);
        if !self.recount(change) {
            return push_elements(edits, family, &elements);
        }
        elements.entry(SetId::Shards).or_default().include(old_shards, self.census.shards(family));
        let table = &self.census.table(family, shared, self.mark);
        let outline = table.outline();
        let reshape = Reshape { old: &self.outline, new: &outline, table };
        reshape.before_elements(edits);
        push_elements(edits, family, &elements);
        reshape.after_elements(edits);
        self.outline = outline;
    }

    /// Brings the census up to date. True when the rules must follow.
    fn recount(&mut self, change: &Change) -> bool {
        let (census, mut reshaped) = (&mut self.census, false);
        for change in change.routes.iter().filter(|change| change.frontend.family() == self.family)
        {
            // In this order, a need that both routes have is never counted down to zero.
            reshaped |= change.new.as_ref().is_some_and(|new| census.enter(&change.frontend, new));
            reshaped |= change.old.as_ref().is_some_and(|old| census.leave(&change.frontend, old));
        }
        reshaped
    }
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
    let hairpins = |backends: &[IpAddr]| {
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
