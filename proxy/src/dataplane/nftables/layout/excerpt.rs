//! Parts of slot tables, so that a change to a large pool makes only the elements that it affects.

use std::net::IpAddr;

use itertools::Itertools;
use rustc_hash::FxHashSet;

use crate::plan::{Backend, Pool};

/// Some slots of a table, by number. With each backend it has all slots at that address, since a
/// backend's tag depends on those.
#[derive(Debug, Default)]
pub(crate) struct Excerpt(Vec<(u32, Backend)>);

impl Excerpt {
    pub(super) fn whole(slots: &[Backend]) -> Excerpt {
        Excerpt((0..).zip(slots.iter().copied()).collect())
    }

    /// Of each table, the slots at the addresses that have gained or lost one.
    pub(super) fn differing(old: &Pool, new: &Pool) -> [Excerpt; 2] {
        let are_distinct = old.has_distinct_addresses && new.has_distinct_addresses;
        let (old, new) = (old.slots(), new.slots());
        let changed = old.iter().zip(new).positions(|(old, new)| old != new);
        let changed = changed.chain(old.len().min(new.len())..old.len().max(new.len()));
        let changed = changed.collect_vec();
        let moved = [old, new].map(|slots| {
            Excerpt(changed.iter().filter_map(|at| Some((*at as u32, *slots.get(*at)?))).collect())
        });
        if are_distinct {
            return moved;
        }
        let addresses: FxHashSet<IpAddr> =
            moved.iter().flat_map(Excerpt::slots).map(|(_, backend)| backend.ip).collect();
        let excerpts = [old, new].map(|slots| {
            let slots = (0..).zip(slots).filter(|(_, backend)| addresses.contains(&backend.ip));
            Excerpt(slots.map(|(slot, backend)| (slot, *backend)).collect())
        });
        // The tag of a second port at one address is a hash, which any other tag may equal.
        match excerpts.iter().any(Excerpt::has_two_ports_at_one_address) {
            true => [old, new].map(Excerpt::whole),
            false => excerpts,
        }
    }

    pub(super) fn slots(&self) -> impl Iterator<Item = (u32, Backend)> {
        self.0.iter().copied()
    }

    /// In address order, once each.
    pub(super) fn backends(&self) -> Vec<Backend> {
        self.slots().map(|(_, backend)| backend).sorted_unstable().dedup().collect()
    }

    fn has_two_ports_at_one_address(&self) -> bool {
        self.backends().iter().tuple_windows().any(|(one, next)| one.ip == next.ip)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::Family;
    use crate::plan::samples::forward;

    #[test]
    fn one_backend_of_thousands_makes_short_excerpts() {
        let [old, new] = [1..5001, 2..5001].map(|pods| forward(Family::V4, pods));
        let excerpts = Excerpt::differing(old.pool().unwrap(), new.pool().unwrap());
        let lengths = excerpts.map(|it| it.0.len());
        assert!(lengths[0] <= 40 && lengths[0] == lengths[1] + 1, "{lengths:?}");
    }
}
