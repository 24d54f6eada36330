//! The steps that turn one table into another.

use std::fmt;
use std::time::Duration;

use rustc_hash::FxHashSet;

use super::model::{Chain, Element, Object, ObjectId, ObjectKind, Set, TableSchema, TableSummary};
use crate::dataplane::Drift;
use crate::net::Family;

#[derive(Clone, Copy, Debug)]
pub(super) enum Edit<'a> {
    AddTable,
    DeleteTable,
    AddChain(&'a Chain),
    FlushChain(&'a str),
    AddRules(&'a Chain),
    DeleteChain(&'a str),
    AddSet(&'a Set),
    FlushSet(&'a str),
    DeleteSet(&'a str),
    AddObject(&'a Object),
    DeleteObject(&'a ObjectId),
    AddElements(&'a Set, &'a [Element]),
    AddExpiring(&'a Set, &'a [(Element, Duration)]),
    DeleteElements(&'a Set, &'a [Element]),
}

/// Where edits go: into a transaction, or into a report.
pub(super) trait Edits {
    fn push(&mut self, family: Family, edit: Edit<'_>);
}

/// The elements to take out of one set, and those to put in.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct ElementChange {
    pub removed: Vec<Element>,
    pub added: Vec<Element>,
}

impl ElementChange {
    /// Adds the difference between `old` and `new`. `old` may hold an element twice.
    pub(super) fn include(&mut self, old: Vec<Element>, new: Vec<Element>) {
        if old.is_empty() && self.added.is_empty() {
            self.added = new;
            return;
        }
        let mut old: FxHashSet<Element> = old.into_iter().collect();
        self.added.extend(new.into_iter().filter(|element| old.is_empty() || !old.remove(element)));
        self.removed.extend(old);
    }

    pub(super) fn push_to(&self, edits: &mut dyn Edits, family: Family, set: &Set) {
        edits.push(family, Edit::DeleteElements(set, &self.removed));
        edits.push(family, Edit::AddElements(set, &self.added));
    }
}

/// The edits to chains and sets that turn the table summarised by `old` into `table`, summarised by
/// `new`. Edit elements between `before_elements` and `after_elements`, when all sets exist.
pub(super) struct SchemaChange<'a> {
    pub old: &'a TableSummary,
    pub new: &'a TableSummary,
    pub table: &'a TableSchema,
}

impl SchemaChange<'_> {
    /// The table to change: the one that was found if it can become `table`, or else a new one.
    pub(super) fn starting_point(
        found: Option<TableSummary>,
        new: &TableSummary,
        table: &TableSchema,
        edits: &mut dyn Edits,
    ) -> TableSummary {
        match found {
            Some(old) if (SchemaChange { old: &old, new, table }).is_possible() => {
                without_retyped_sets(old, new, &mut |edit| edits.push(table.family, edit))
            }
            unusable => {
                unusable.inspect(|_| edits.push(table.family, Edit::DeleteTable));
                edits.push(table.family, Edit::AddTable);
                TableSummary::default()
            }
        }
    }

    /// False when a chain gains or loses a hook, so that the table must be replaced.
    fn is_possible(&self) -> bool {
        let SchemaChange { old, new, .. } = self;
        let mut chains =
            old.chains.iter().filter_map(|(name, old)| Some((old, new.chains.get(name)?)));
        !old.foreign && chains.all(|(old, new)| old.hook.is_some() == new.hook.is_some())
    }

    pub(super) fn before_elements(&self, edits: &mut dyn Edits) {
        let mut push = |edit| edits.push(self.table.family, edit);
        for (name, chain) in &self.old.chains {
            if !chain.rules.is_empty() && self.new.chains.get(name) != Some(chain) {
                push(Edit::FlushChain(name));
            }
        }
        for chain in &self.table.chains {
            match self.old.chains.get(&chain.name) {
                Some(old) if old.hook == chain.hook => continue,
                // The kernel cannot move a base chain.
                Some(_) => push(Edit::DeleteChain(&chain.name)),
                None => {}
            }
            push(Edit::AddChain(chain));
        }
        let sets = self.table.sets.iter();
        sets.filter(|set| !self.old.sets.contains_key(&set.name))
            .for_each(|set| push(Edit::AddSet(set)));
        let objects =
            self.table.objects().filter(|object| !self.old.objects.contains(&object.id()));
        objects.for_each(|object| push(Edit::AddObject(object)));
    }

    pub(super) fn after_elements(&self, edits: &mut dyn Edits) {
        let mut push = |edit| edits.push(self.table.family, edit);
        for chain in &self.table.chains {
            if self.old.chains.get(&chain.name) != self.new.chains.get(&chain.name) {
                push(Edit::AddRules(chain));
            }
        }
        let sets = self.old.sets.keys().filter(|name| !self.new.sets.contains_key(*name));
        sets.for_each(|name| push(Edit::DeleteSet(name)));
        let chains = self.old.chains.keys().filter(|name| !self.new.chains.contains_key(*name));
        chains.for_each(|name| push(Edit::DeleteChain(name)));
        // Open connections go on using a timeout policy that no rule names any more.
        let unused = self.old.objects.difference(&self.new.objects);
        let unused = unused.filter(|id| id.kind == ObjectKind::COUNTER);
        unused.for_each(|id| push(Edit::DeleteObject(id)));
    }
}

/// Deletes the sets whose types must change, and first all rules, since some use those sets.
fn without_retyped_sets(
    mut old: TableSummary,
    new: &TableSummary,
    push: &mut dyn FnMut(Edit<'_>),
) -> TableSummary {
    let is_retyped = |name: &_, old: &mut _| new.sets.get(name).is_some_and(|new| new != old);
    let retyped: Vec<_> = old.sets.extract_if(.., is_retyped).collect();
    if !retyped.is_empty() {
        for (name, chain) in &mut old.chains {
            chain.rules.clear();
            push(Edit::FlushChain(name));
        }
        retyped.iter().for_each(|(name, _)| push(Edit::DeleteSet(name)));
    }
    old
}

impl Edits for Drift {
    fn push(&mut self, family: Family, edit: Edit<'_>) {
        let mut note =
            |what: fmt::Arguments<'_>| self.note(format_args!("{family} nftables {what}"));
        match edit {
            Edit::AddTable => note(format_args!("table is missing")),
            Edit::DeleteTable => note(format_args!("table is not as planned")),
            Edit::AddChain(chain) => note(format_args!("chain {} is missing", chain.name)),
            // The `AddRules` or `DeleteChain` that follows is reported instead.
            Edit::FlushChain(_) => {}
            // Packets fill such a set, so its elements are not planned.
            Edit::AddExpiring(..) => {}
            Edit::AddRules(chain) => note(format_args!("chain {} has other rules", chain.name)),
            Edit::DeleteChain(name) => note(format_args!("chain {name:?} is not planned")),
            Edit::AddSet(set) => note(format_args!("set {} is missing", set.name)),
            Edit::FlushSet(name) => note(format_args!("set {name} has a stray catch-all")),
            Edit::DeleteSet(name) => note(format_args!("set {name:?} is not planned")),
            Edit::AddObject(object) => note(format_args!("object {} is missing", object.id().name)),
            Edit::DeleteObject(id) => note(format_args!("object {:?} is not planned", id.name)),
            Edit::AddElements(set, elements) | Edit::DeleteElements(set, elements) => {
                let verb = if let Edit::AddElements(..) = edit { "lacks" } else { "has a stray" };
                for element in elements {
                    let element = set.element_text(element, family);
                    note(format_args!("set {} {verb} {element}", set.name));
                }
            }
        }
    }
}
