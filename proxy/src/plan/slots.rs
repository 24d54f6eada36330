//! Turns weighted backends into a slot table. A dataplane picks a slot, and so a backend.
//!
//! - **Dense:** the slots are numbered from 0, with no gap.
//! - **Weighted:** a backend has as many slots as its weight.
//! - **Stable:** one backend more or less changes a few slots, however large the table is.
//! - **Without history:** the table depends only on the backends. Every node has the same one, and
//!   after a restart the kernel already holds it. A change to the placement below would make each
//!   upgraded node rewrite its large tables once.

use std::hint::select_unpredictable;
use std::iter::repeat_n;
use std::sync::Arc;

use super::{Backend, Backends};

/// A table of up to this many slots is in address order. Shifting so few slots costs little.
const MAX_SORTED_SLOTS: usize = 16;

/// `backends` are sorted and distinct.
pub(super) fn build(backends: impl Iterator<Item = (Backend, u32)> + Clone) -> Backends {
    let size = backends.clone().map(|(_, weight)| weight as usize).sum();
    match backends.clone().next() {
        Some((any, _)) if size > MAX_SORTED_SLOTS => {
            let mut slots = Backends::from_iter(repeat_n(any, size));
            scatter(backends, Arc::make_mut(&mut slots));
            slots
        }
        _ => backends.flat_map(|(backend, weight)| repeat_n(backend, weight as usize)).collect(),
    }
}

/// Fills a hash table that has exactly one slot for each entry: in address order, each entry takes
/// the first free slot of its own probe sequence. When one comes or goes, it displaces a chain of
/// others whose length grows with the logarithm of the table's size.
///
/// It uses linear hashing, because a remainder would move every probe when the size changes by one:
/// a probe draws a place below a power of two, and one past the table stands for the slot that lies
/// half that range lower.
fn scatter(backends: impl Iterator<Item = (Backend, u32)>, slots: &mut [Backend]) {
    let (size, range) = (slots.len(), slots.len().next_power_of_two());
    let mut is_free = vec![true; range];
    for (backend, weight) in backends {
        for copy in 0..weight {
            let place = Probes::of(&backend, copy.into()).first_free(&is_free);
            let slot = select_unpredictable(place < size, place, place.wrapping_sub(range / 2));
            let twin = slot + range / 2;
            is_free[slot] = false;
            is_free[select_unpredictable((size..range).contains(&twin), twin, slot)] = false;
            slots[slot] = backend;
        }
    }
}

/// A linear congruential generator. It is written out because a crate's sequence may change
/// between versions, and this one must not.
pub(super) struct Probes(u64);

impl Probes {
    const MULTIPLIER: u64 = 6_364_136_223_846_793_005;

    #[inline]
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

    /// `is_free` has a power of two of places, and at least one that is free. Four probes at a time
    /// and no branch among them take half the time of one by one.
    #[inline]
    fn first_free(mut self, is_free: &[bool]) -> usize {
        loop {
            let places = self.steps::<4>().map(|bits| bits as usize & (is_free.len() - 1));
            let earlier =
                |later, &place: &usize| select_unpredictable(is_free[place], place, later);
            match places.iter().rev().fold(usize::MAX, earlier) {
                usize::MAX => {}
                place => return place,
            }
        }
    }

    /// As `N` calls of `step`, but none waits for the one before.
    #[inline]
    fn steps<const N: usize>(&mut self) -> [u64; N] {
        let (start, mut factor, mut sum) = (self.0, 1u64, Probes(0));
        std::array::from_fn(|_| {
            factor = factor.wrapping_mul(Probes::MULTIPLIER);
            sum.step();
            self.0 = start.wrapping_mul(factor).wrapping_add(sum.0);
            self.0 >> 32
        })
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
        fn a_large_table_is_as_if_filled_probe_by_probe(
            weights in prop::collection::btree_map(0..400u16, 1..4u32, 17..200),
        ) {
            let size = weights.values().sum::<u32>() as usize;
            let (mut wanted, range) = (vec![None; size], size.next_power_of_two());
            for (pod, weight) in &weights {
                for (backend, copy) in repeat_n(backend(Family::V4, *pod), *weight as usize).zip(0..) {
                    let mut probes = Probes::of(&backend, copy);
                    let places = std::iter::repeat_with(|| probes.step() as usize % range);
                    let mut slots = places.map(|at| if at < size { at } else { at - range / 2 });
                    let slot = slots.find(|slot| wanted[*slot].is_none()).unwrap();
                    wanted[slot] = Some(backend);
                }
            }
            let wanted = wanted.into_iter().flatten().collect_vec();
            prop_assert_eq!(&*table(Family::V4, &weights), wanted);
        }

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
