//! Consistent hashing in a dozen entries a backend, for dataplanes that pay for each entry.
//!
//! As in Maglev, each backend takes the first free entries of its own list of preferences. But a
//! Maglev table is full, and needs thousands of entries to be both even and stable. These tables
//! stay nearly empty, and a lookup that finds nothing tries again with another hash.
//!
//! - **Even:** a table holds each of a pool's slots once, or none of them.
//! - **Stable:** a client stops at the first entry that it finds, so only a backend that gains or
//!   loses an entry gains or loses clients. Another's entry moves only if the two had collided.
//! - **Without history:** the entries depend only on the backends.
//!
//! Any change here, or to the seeds, moves the clients of an upgraded node.

use std::iter::repeat_n;

use itertools::Itertools;

use super::slots::Probes;
use super::{Backend, Pool};

/// The lengths of the tables, how many have each, and the lookups in each. The long ones catch the
/// clients of large pools, and the short one those of small pools.
const TIERS: [(u32, usize, usize); 4] = [(8192, 1, 12), (1024, 1, 12), (512, 9, 16), (32, 1, 24)];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct HashTable {
    pub number: u8,
    pub length: u32,
}

impl HashTable {
    fn all() -> impl Iterator<Item = HashTable> {
        let lengths = TIERS.into_iter().flat_map(|(length, tables, _)| repeat_n(length, tables));
        lengths.zip(0..).map(|(length, number)| HashTable { number, length })
    }

    /// The tables in which the pool has entries.
    pub(crate) fn of(pool: &Pool) -> impl Iterator<Item = HashTable> {
        HashTable::all().filter(|table| pool.slots().len() <= table.length as usize)
    }

    /// Each lookup in turn, with the seed of its hash. Tables of one length take turns, so that
    /// none decides for many clients. After the last, seed 0 is for a hash over the slot table.
    pub(crate) fn lookups() -> impl Iterator<Item = (HashTable, u32)> {
        let turns = TIERS.into_iter().flat_map(|(length, _, lookups)| repeat_n(length, lookups));
        turns.flat_map(|length| HashTable::all().filter(move |it| it.length == length)).zip(1..)
    }

    /// The entries that are not empty. The table is one [`of`](HashTable::of) the pool.
    pub(crate) fn entries(self, pool: &Pool) -> impl Iterator<Item = (u32, Backend)> {
        let mut is_taken = vec![false; self.length as usize];
        let sorted = pool.slots().iter().copied().sorted_unstable().dedup_with_count();
        let copies = sorted.flat_map(|(count, backend)| repeat_n(backend, count).zip(0..));
        copies.take(is_taken.len()).map(move |(backend, copy): (Backend, u64)| {
            let mut probes = Probes::of(&backend, copy << 8 | u64::from(self.number));
            loop {
                let entry = probes.next_place(is_taken.len());
                if !std::mem::replace(&mut is_taken[entry], true) {
                    return (entry as u32, backend);
                }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::net::Family;
    use crate::plan::Action;
    use crate::plan::samples::{backend, forward, forward_weighted};

    /// The backend of each of 3,000 clients.
    fn picks(action: &Action) -> Vec<Backend> {
        let pool = action.pool().unwrap();
        let mut tables = vec![Vec::new(); HashTable::all().count()];
        for table in HashTable::of(pool) {
            let entries = &mut tables[usize::from(table.number)];
            entries.resize(table.length as usize, None);
            table.entries(pool).for_each(|(at, backend)| entries[at as usize] = Some(backend));
        }
        let lookups = HashTable::lookups().collect_vec();
        let pick = |client| {
            let mut hashes = Probes::of(&backend(Family::V4, client), u64::MAX);
            let mut below = |length| hashes.next_place(length);
            let last = pool.slots()[below(pool.slots().len())];
            let found = lookups.iter().find_map(|(table, _)| {
                *tables[usize::from(table.number)].get(below(table.length as usize))?
            });
            found.unwrap_or(last)
        };
        (0..3000).map(pick).collect()
    }

    /// Of the clients of the other backends, the share that moves when the first one goes.
    fn moved(family: Family, pods: std::ops::Range<u16>) -> f64 {
        let gone = backend(family, pods.start);
        let [old, new] = [0, 1].map(|skip| picks(&forward(family, pods.clone().skip(skip))));
        let others = old.iter().zip(&new).filter(|(old, _)| **old != gone).collect_vec();
        others.iter().filter(|(old, new)| old != new).count() as f64 / others.len() as f64
    }

    #[test]
    fn a_table_holds_each_slot_once() {
        let actions = [1, 10, 32, 33, 1025].map(|count| forward(Family::V6, 0..count));
        for action in actions.into_iter().chain([forward_weighted(Family::V4, [19, 19, 2])]) {
            let pool = action.pool().unwrap();
            for table in HashTable::of(pool) {
                let entries = BTreeMap::from_iter(table.entries(pool));
                assert!(entries.keys().all(|entry| *entry < table.length));
                assert!(entries.values().sorted().eq(pool.slots().iter().sorted()));
            }
        }
    }

    #[test]
    fn one_backend_of_ten_takes_few_of_the_others_clients_along() {
        let pools = itertools::iproduct!(Family::ALL, 0..50);
        let shares = pools.map(|(family, at)| moved(family, at * 61..at * 61 + 10)).collect_vec();
        let mean = shares.iter().sum::<f64>() / shares.len() as f64;
        let over = shares.iter().filter(|share| **share > 0.02).count();
        assert!(mean < 0.005 && over <= 1, "{shares:?}");
    }

    /// Some of the sizes lie just past a table's length.
    #[test]
    fn so_does_one_backend_of_a_small_or_a_large_pool() {
        for size in [3, 5, 33, 100, 513, 1000] {
            let shares = (0..8).map(|at| moved(Family::V4, at * 61..at * 61 + size));
            let mean = shares.sum::<f64>() / 8.0;
            assert!(mean < 0.04, "{size}: {mean}");
        }
    }

    #[test]
    fn the_placement_is_the_same_in_every_release() {
        let action = forward(Family::V4, [1]);
        let pool = action.pool().unwrap();
        let entries = HashTable::of(pool).flat_map(|table| table.entries(pool));
        assert_eq!(
            entries.map(|(entry, _)| entry).join(" "),
            "5974 944 95 404 98 365 177 111 403 475 289 23"
        );
        assert_eq!(HashTable::lookups().count(), 192);
    }
}
