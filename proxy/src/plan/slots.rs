//! Turns weighted backends into a slot table. A dataplane picks a slot, and so a backend.
//!
//! - **Dense:** the slots are numbered from 0, with no gap.
//! - **Weighted:** a backend has as many slots as its weight.
//! - **Stable:** one backend more or less changes a few slots, however large the table is.
//! - **Without history:** the table depends only on the backends. Every node has the same one, and
//!   after a restart the kernel already holds it. A change to the placement below would make each
//!   upgraded node rewrite its large tables once.

use std::iter::repeat_n;

use super::{Backend, Backends};

/// A table of up to this many slots is in address order. Shifting so few slots costs little.
const MAX_SORTED_SLOTS: usize = 16;

/// `backends` are sorted and distinct.
pub(super) fn build(backends: impl Iterator<Item = (Backend, u32)>) -> Backends {
    let mut sorted = Vec::with_capacity(backends.size_hint().1.unwrap_or(0));
    backends.for_each(|(backend, weight)| sorted.extend(repeat_n(backend, weight as usize)));
    if sorted.len() <= MAX_SORTED_SLOTS { sorted.into() } else { scatter(&sorted) }
}

/// Fills a hash table that has exactly one slot for each entry: in address order, each entry takes
/// the first free slot of its own probe sequence. When one comes or goes, it displaces a chain of
/// others whose length grows with the logarithm of the table's size.
fn scatter(sorted: &[Backend]) -> Backends {
    const FREE: usize = usize::MAX;
    let mut owners = vec![FREE; sorted.len()];
    let mut copy = 0;
    for (index, backend) in sorted.iter().enumerate() {
        copy = if index > 0 && sorted[index - 1] == *backend { copy + 1 } else { 0 };
        let mut probes = Probes::of(backend, copy);
        let mut slot = probes.next_below(owners.len());
        while owners[slot] != FREE {
            slot = probes.next_below(owners.len());
        }
        owners[slot] = index;
    }
    owners.into_iter().map(|index| sorted[index]).collect()
}

/// A linear congruential generator. It is written out because a crate's sequence may change
/// between versions, and this one must not.
pub(super) struct Probes(u64);

impl Probes {
    const MULTIPLIER: u64 = 6_364_136_223_846_793_005;

    pub(super) fn of(backend: &Backend, copy: u64) -> Probes {
        let address = backend.address_bits();
        let mut probes = Probes(0);
        for word in [(address >> 64) as u64, address as u64, backend.port.into(), copy] {
            probes.0 ^= word;
            probes.0 ^= probes.step();
        }
        probes
    }

    /// The next 32 bits.
    fn step(&mut self) -> u64 {
        self.0 = self.0.wrapping_mul(Probes::MULTIPLIER).wrapping_add(1);
        self.0 >> 32
    }

    /// The next place in a table whose `length` never changes.
    pub(super) fn next_place(&mut self, length: usize) -> usize {
        ((self.step() * length as u64) >> 32) as usize
    }

    /// Uses linear hashing, because a remainder would move every probe when `size` changes by one.
    fn next_below(&mut self, size: usize) -> usize {
        let range = size.next_power_of_two();
        let slot = self.step() as usize & (range - 1);
        std::hint::select_unpredictable(slot < size, slot, slot.wrapping_sub(range / 2))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use itertools::Itertools;
    use proptest::prelude::*;

    use super::*;
    use crate::net::Family;
    use crate::plan::samples::backend;

    fn table(family: Family, weights: &BTreeMap<u16, u32>) -> Backends {
        build(weights.iter().map(|(pod, weight)| (backend(family, *pod), *weight)))
    }

    fn even(family: Family, pods: impl Iterator<Item = u16>) -> Backends {
        table(family, &pods.map(|pod| (pod, 1)).collect())
    }

    fn slots_that_differ(old: &[Backend], new: &[Backend]) -> usize {
        (0..old.len().max(new.len())).filter(|slot| old.get(*slot) != new.get(*slot)).count()
    }

    #[test]
    fn a_small_table_is_in_address_order() {
        let expected = Vec::from_iter((1..=16).map(|pod| backend(Family::V4, pod)));
        assert_eq!(*even(Family::V4, 1..=16), expected);
    }

    #[test]
    fn the_placement_is_the_same_in_every_release() {
        let slots = even(Family::V4, 1..=17);
        let pod = |it: &Backend| (1..=17).find(|pod| backend(Family::V4, *pod) == *it).unwrap();
        assert_eq!(slots.iter().map(pod).join(" "), "17 2 13 15 4 7 5 6 11 14 3 1 16 12 8 10 9");
    }

    /// Some of the sizes lie just past a power of two, where the probes gain a bit.
    #[test]
    fn one_backend_of_thousands_changes_a_few_slots() {
        for (family, size) in itertools::iproduct!(Family::ALL, [17, 100, 1025, 4097, 5000]) {
            let all = even(family, 0..size);
            let changes = Vec::from_iter((0..16).map(|step| {
                let without = even(family, (0..size).filter(|pod| *pod != size / 16 * step));
                slots_that_differ(&all, &without)
            }));
            let mean = changes.iter().sum::<usize>() / changes.len();
            assert!(mean <= 20 && changes.iter().all(|it| *it <= 40), "{size}: {changes:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(64))]

        #[test]
        fn each_backend_has_as_many_slots_as_its_weight(
            weights in prop::collection::btree_map(0..400u16, 1..8u32, 1..120),
        ) {
            let slots = table(Family::V6, &weights);
            let copies = slots.iter().counts();
            prop_assert_eq!(copies.len(), weights.len());
            for (pod, weight) in weights {
                prop_assert_eq!(copies[&backend(Family::V6, pod)], weight as usize);
            }
        }

        #[test]
        fn any_one_change_to_any_table_changes_a_few_slots(
            mut pods in prop::collection::btree_set(0..2000u16, 0..600),
            toggled in 0..2000u16,
        ) {
            let old = even(Family::V4, pods.iter().copied());
            if !pods.remove(&toggled) {
                pods.insert(toggled);
            }
            let changed = slots_that_differ(&old, &even(Family::V4, pods.into_iter()));
            prop_assert!((1..=30).contains(&changed), "{changed} of {}", old.len());
        }
    }
}
