//! From a plan or a change to edits. Nothing here touches the kernel.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::checksums::{Checksums, Part, hash, schema_items};
use super::edit::{Edit, Edits, ElementChange, SchemaChange};
use super::layout::{
    ChangedSlots, Rotations, RouteElements, RuleOptions, SetId, TableContents, Tags, UseCounts,
    hairpin, route_elements,
};
use super::model::{Element, TableSchema, TableSummary};
use crate::net::Family;
use crate::plan::{Change, FamilyPlan, RouteChange};

/// What is remembered of one family's table. Only its rotations grow with the cluster.
pub(super) struct CompiledTable {
    family: Family,
    options: RuleOptions,
    use_counts: UseCounts,
    /// The elements that `use_counts` gives for [`SetId::Shards`].
    shards: Vec<Element>,
    rotations: Rotations,
    /// Without the rotations' chains.
    summary: TableSummary,
    pub checksums: Checksums,
}

impl CompiledTable {
    /// Pushes the edits that turn the table that was `found` into `contents`. `read` lists one of
    /// that table's sets, or returns `None` if it holds an element that cannot be represented.
    pub(super) fn full_sync<E>(
        contents: TableContents<'_>,
        options: RuleOptions,
        found: Option<TableSummary>,
        mut read: impl FnMut(&str) -> Result<Option<Vec<Element>>, E>,
        edits: &mut dyn Edits,
    ) -> Result<CompiledTable, E> {
        let table = &contents.table(options);
        let (family, mut summary) = (table.family, table.summary());
        let old = SchemaChange::starting_point(found, &summary, table, edits);

        let schema_change = SchemaChange { old: &old, new: &summary, table };
        schema_change.before_elements(edits);
        let mut checksums = Checksums::default();
        checksums.update(Part::Schema, [], schema_items(&summary));
        for id in contents.use_counts.all_sets().filter(|id| id.dynamic_size().is_none()) {
            let set = id.definition(family);
            let exists = old.sets.contains_key(&set.name);
            let present = if exists { read(&set.name)? } else { Some(Vec::new()) };
            if present.is_none() {
                edits.push(family, Edit::FlushSet(&set.name));
            }
            let (mut change, wanted) = (ElementChange::default(), contents.elements(id));
            checksums.update(Part::Elements(id), [], wanted.iter().map(hash));
            change.include(present.unwrap_or_default(), wanted);
            change.push_to(edits, family, &set);
        }
        schema_change.after_elements(edits);
        let TableContents { use_counts, rotations, .. } = contents;
        rotations.chain_names().for_each(|name| drop(summary.chains.remove(&name)));
        let shards = use_counts.shards(family);
        Ok(CompiledTable { family, options, use_counts, shards, rotations, summary, checksums })
    }

    /// Pushes the edits for this family's part of `change`.
    pub(super) fn change(&mut self, change: &Change, shared: &FamilyPlan, edits: &mut dyn Edits) {
        let family = self.family;
        let mut elements = element_changes(change, family, self.options.tags);
        let (old, rotations) = self.update_rotations(change, &mut elements);
        let new = &rotations.summary();
        let mut schema_changes = vec![SchemaChange { old: &old, new, table: &rotations }];

        let rebuilt = self.update_use_counts(change).then(|| {
            let old_shards = std::mem::replace(&mut self.shards, self.use_counts.shards(family));
            elements.entry(SetId::Shards).or_default().include(old_shards, self.shards.clone());
            let table = self.use_counts.table(family, shared, self.options);
            (std::mem::replace(&mut self.summary, table.summary()), table)
        });
        let new = &self.summary;
        schema_changes.extend(rebuilt.iter().map(|(old, table)| SchemaChange { old, new, table }));

        elements.retain(|_, change| *change != ElementChange::default());
        schema_changes.iter().for_each(|change| change.before_elements(edits));
        push_elements(edits, family, &elements);
        schema_changes.iter().for_each(|change| change.after_elements(edits));

        for SchemaChange { old, new, .. } in schema_changes {
            self.checksums.update(Part::Schema, schema_items(old), schema_items(new));
        }
        for (set, ElementChange { removed, added }) in elements {
            let (removed, added) = (removed.iter().map(hash), added.iter().map(hash));
            self.checksums.update(Part::Elements(set), removed, added);
        }
    }

    /// Pushes the edits that make the table rely on a gate, or no longer. No element differs.
    pub(super) fn set_gated(&mut self, is_gated: bool, shared: &FamilyPlan, edits: &mut dyn Edits) {
        self.options.is_gated = is_gated;
        let table = &self.use_counts.table(self.family, shared, self.options);
        let old = &std::mem::replace(&mut self.summary, table.summary());
        let change = SchemaChange { old, new: &self.summary, table };
        change.before_elements(edits);
        change.after_elements(edits);
        self.checksums.update(Part::Schema, schema_items(old), schema_items(&self.summary));
    }

    /// Adds the change of their turns to `elements`, and returns the chains of just those rotations
    /// that `change` touches, before and after.
    fn update_rotations(
        &mut self,
        change: &Change,
        elements: &mut BTreeMap<SetId, ElementChange>,
    ) -> (TableSummary, TableSchema) {
        let (family, tags) = (self.family, self.options.tags);
        let changes = || change.routes.iter().filter(|change| change.frontend.family() == family);
        let (olds, news) =
            (|| changes().flat_map(|it| &it.old), || changes().flat_map(|it| &it.new));
        let old = self.rotations.named_by(olds().chain(news()), tags);
        olds().for_each(|route| self.rotations.remove(route, tags));
        news().for_each(|route| self.rotations.add(route, tags));
        let new = self.rotations.named_by(olds().chain(news()), tags);

        for (set, [old, new]) in old.beside(&new) {
            elements.entry(set).or_default().include(old, new);
        }
        let table =
            |of: Rotations| TableSchema { family, sets: Vec::new(), chains: of.chains().collect() };
        (table(old).summary(), table(new))
    }

    /// True when an optional rule has gained its first user or lost its last.
    fn update_use_counts(&mut self, change: &Change) -> bool {
        let tags = self.options.tags;
        let (use_counts, mut rules_differ) = (&mut self.use_counts, false);
        for change in change.routes.iter().filter(|change| change.frontend.family() == self.family)
        {
            // Add first, so that the count of a rule that both routes use never drops to zero.
            rules_differ |=
                change.new.as_ref().is_some_and(|new| use_counts.add(&change.frontend, new, tags));
            rules_differ |= change
                .old
                .as_ref()
                .is_some_and(|old| use_counts.remove(&change.frontend, old, tags));
        }
        rules_differ
    }
}

fn element_changes(change: &Change, family: Family, tags: Tags) -> BTreeMap<SetId, ElementChange> {
    let mut changes = BTreeMap::<SetId, ElementChange>::new();
    let mut slots = ChangedSlots::default();
    let routes = change.routes.iter().filter(|change| change.frontend.family() == family);
    for RouteChange { frontend, old, new } in routes {
        let [old, mut new]: [Vec<RouteElements<'_>>; 2] = [old, new].map(|route| {
            route.as_ref().map(|route| route_elements(frontend, route, tags)).unwrap_or_default()
        });
        for old in old {
            let change = changes.entry(old.set).or_default();
            match new.iter().position(|new| new.set == old.set) {
                Some(index) => {
                    let [old, new] = old.beside(&new.swap_remove(index), &mut slots);
                    change.include(old, new);
                }
                None => old.append_to(&mut change.removed),
            }
        }
        new.iter().for_each(|new| new.append_to(&mut changes.entry(new.set).or_default().added));
    }
    let hairpins = |backends: &[IpAddr]| {
        backends.iter().copied().filter(|ip| family.holds(*ip)).map(hairpin).collect()
    };
    let local = &change.local_backends;
    let (removed, added) = (hairpins(&local.removed), hairpins(&local.added));
    changes.insert(SetId::Hairpins, ElementChange { removed, added });
    changes
}

fn push_elements(edits: &mut dyn Edits, family: Family, changes: &BTreeMap<SetId, ElementChange>) {
    for (set, change) in changes {
        change.push_to(edits, family, &set.definition(family));
    }
}
