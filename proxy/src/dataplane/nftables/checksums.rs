//! Checksums of a table's parts, against which it can be checked without the plan.
//!
//! A checksum is the sum of its items' hashes, so a change updates it at the cost of its own size.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::num::Wrapping;

use rustc_hash::FxHashMap;

use super::layout::SetId;
use super::model::{ObjectKind, TableSummary};

/// What the kernel lists in one go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    /// The chains with their rules, the sets' definitions and the counters.
    Schema,
    Elements(SetId),
}

pub(super) type ItemHash = Wrapping<u64>;

#[derive(Debug, Default)]
pub(super) struct Checksums {
    sums: BTreeMap<Part, ItemHash>,
    items: usize,
    /// The part that is being listed. Its items that have come or gone meanwhile may or may not be
    /// in the listing. Each is noted with whether it is there now.
    watched: Option<(Part, FxHashMap<ItemHash, bool>)>,
}

impl Checksums {
    pub(super) fn update(
        &mut self,
        part: Part,
        removed: impl IntoIterator<Item = ItemHash>,
        added: impl IntoIterator<Item = ItemHash>,
    ) {
        let sum = self.sums.entry(part).or_default();
        let mut changed = self.watched.as_mut().filter(|(it, _)| *it == part).map(|(_, it)| it);
        let removed = removed.into_iter().map(|item| (item, false));
        for (item, is_there) in removed.chain(added.into_iter().map(|item| (item, true))) {
            *sum += if is_there { item } else { -item };
            self.items = self.items.saturating_add_signed(if is_there { 1 } else { -1 });
            changed.as_mut().map(|changed| changed.insert(item, is_there));
        }
    }

    /// The number of chains, sets and elements.
    pub(super) fn items(&self) -> usize {
        self.items
    }

    pub(super) fn parts(&self) -> Vec<Part> {
        self.sums.keys().copied().collect()
    }

    /// Call with a part before listing it, and with `None` after the last.
    pub(super) fn watch(&mut self, part: Option<Part>) {
        self.watched = part.map(|part| (part, FxHashMap::default()));
    }

    /// Whether `listed`, which are distinct, are the items of the watched part.
    pub(super) fn matches(&self, listed: &[ItemHash]) -> bool {
        let Some((part, changed)) = &self.watched else { return false };
        let unchanged = listed.iter().filter(|item| !changed.contains_key(item));
        let added = changed.iter().filter(|(_, is_there)| **is_there).map(|(item, _)| item);
        self.sums.get(part) == Some(&unchanged.chain(added).sum())
    }
}

pub(super) fn hash(item: impl Hash) -> ItemHash {
    Wrapping(BuildHasherDefault::<DefaultHasher>::new().hash_one(item))
}

/// The items of [`Part::Schema`].
pub(super) fn schema_items(summary: &TableSummary) -> impl Iterator<Item = ItemHash> {
    let counters = summary.objects.iter().filter(|id| id.kind == ObjectKind::COUNTER);
    let named = summary.chains.iter().map(hash).chain(summary.sets.iter().map(hash));
    named.chain(counters.map(hash)).chain(summary.foreign.then(|| hash("foreign")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_items_that_change_during_a_listing_may_be_in_it_or_not() {
        let (mut sums, part) = (Checksums::default(), Part::Elements(SetId::Hairpins));
        let items = |text: &str| Vec::from_iter(text.chars().map(hash));
        sums.update(part, [], items("abc"));
        sums.watch(Some(part));
        sums.update(part, items("c"), items("de"));
        sums.update(part, items("e"), []);
        sums.update(Part::Schema, [], items("x"));
        let matches = |text| sums.matches(&items(text));
        assert_eq!(["abc", "abd", "ab", "abcde"].map(matches), [true; 4]);
        assert_eq!(["ad", "abdx", ""].map(matches), [false; 3]);
        assert_eq!(sums.items(), 4);
    }
}
