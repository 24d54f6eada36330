//! The Maglev table of direct forwarding. Each backend has its own sequence of slots, and they take
//! turns to claim the next of theirs. Unlike in the paper, one whose slot is taken loses its turn,
//! so that a change of backends moves fewer slots.
//!
//! It depends only on the backends and their weights. Nodes on different releases must agree on it.

use super::Backend;
use super::slots::Probes;

/// Returns indices into `backends`, which are sorted, distinct, at least one and of some weight.
pub(super) fn build(backends: &[(Backend, u32)], size: usize) -> Vec<u32> {
    const FREE: u32 = u32::MAX;
    let total: u64 = backends.iter().map(|(_, weight)| u64::from(*weight)).sum();
    let mut probes = Vec::from_iter(backends.iter().map(|(it, _)| Probes::of(it, u64::MAX)));
    let (mut table, mut free) = (vec![FREE; size], size);
    // First each claims its share, rounded down. What is left goes to those who are quickest.
    let shares = backends.iter().map(|(_, weight)| u64::from(*weight) * size as u64 / total);
    for mut due in [Vec::from_iter(shares), vec![1; backends.len()]] {
        let mut claimants = Vec::from_iter((0..backends.len()).filter(|index| due[*index] > 0));
        while free > 0 && !claimants.is_empty() {
            claimants.retain(|&index| {
                let slot = &mut table[probes[index].next_place(size)];
                if *slot == FREE {
                    (*slot, free, due[index]) = (index as u32, free - 1, due[index] - 1);
                }
                due[index] > 0
            });
        }
    }
    table
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;
    use proptest::prelude::*;

    use super::*;
    use crate::net::Family;
    use crate::plan::samples::backend;

    const SIZE: usize = shunt_maps::direct::SLOTS as usize;

    /// The pod of each slot.
    fn table(pods: &[(u16, u32)], size: usize) -> Vec<u16> {
        let backends = pods.iter().map(|(pod, weight)| (backend(Family::V4, *pod), *weight));
        build(&backends.collect_vec(), size).iter().map(|index| pods[*index as usize].0).collect()
    }

    #[test]
    fn the_table_is_the_same_in_every_release() {
        insta::assert_snapshot!(table(&[(1, 1), (2, 1), (7, 3)], 31).iter().join(""));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(16))]

        #[test]
        fn each_share_is_exact_to_one_slot(
            weights in prop::collection::btree_map(0..400u16, 1..200u32, 1..40),
            size in 1..2000usize,
        ) {
            let (total, pods) = (weights.values().sum::<u32>(), Vec::from_iter(weights));
            let held = table(&pods, size).into_iter().counts();
            for (pod, weight) in pods {
                let least = size * weight as usize / total as usize;
                prop_assert!((least..=least + 1).contains(held.get(&pod).unwrap_or(&0)));
            }
        }

        #[test]
        fn removing_one_of_ten_moves_under_two_percent_of_the_others_slots(
            pods in prop::collection::btree_set(any::<u16>(), 10),
            place in 0..10usize,
        ) {
            let mut pods = pods.into_iter().map(|pod| (pod, 1)).collect_vec();
            let before = table(&pods, SIZE);
            let (removed, _) = pods.remove(place);
            let pairs = before.into_iter().zip(table(&pods, SIZE));
            let moved = pairs.filter(|(old, new)| *old != removed && old != new).count();
            prop_assert!(moved * 50 < SIZE * 9 / 10, "{moved}");
        }
    }
}
