//! The Maglev tables, in which each slot also remembers its earlier owners. The kernel's map is
//! the only copy of that history, so it outlives the process.

use anyhow::Result;
use aya::maps::MapError;
use rustc_hash::FxHashSet;
use shunt_maps::Endpoint;
use shunt_maps::direct::{BackendId, CHUNK_SLOTS, CHUNKS, Chunk, Owners, Part, SLOTS, Slot};

use crate::dataplane::ebpf::maps::Hash;
use crate::plan::Direct;

pub(super) struct Slots(pub Hash<Part, Chunk>);

impl Slots {
    /// Returns those of the `lingering` backends that some slot still remembers.
    pub(super) fn write(
        &mut self,
        frontend: Endpoint,
        direct: &Direct,
        lingering: &FxHashSet<BackendId>,
    ) -> Result<FxHashSet<BackendId>> {
        let (table, mut remembered) = (direct.table(SLOTS as usize), FxHashSet::default());
        for (owners, number) in table.chunks(CHUNK_SLOTS as usize).zip(0..) {
            let key = Part { frontend, number };
            let old = match self.0.get(&key, 0) {
                Err(MapError::KeyNotFound) => None,
                found => Some(found?),
            };
            let mut new = old.unwrap_or([Slot([0; 4]); _]);
            for (Slot(slot), owner) in new.iter_mut().zip(owners) {
                *slot = hand_over(*slot, *owner, |id| direct.has(id), lingering);
                remembered.extend(slot.iter().copied().filter(|id| lingering.contains(id)));
            }
            if old != Some(new) {
                self.0.insert(key, new, 0)?;
            }
        }
        Ok(remembered)
    }

    pub(super) fn remove(&mut self, frontend: Endpoint) {
        // A chunk that is missing is as good as removed.
        (0..CHUNKS).for_each(|number| drop(self.0.remove(&Part { frontend, number })));
    }
}

/// Puts `owner` first, and keeps the latest of the earlier owners. Those that only linger come
/// last: their node may be gone, and would then pass no packet on.
fn hand_over(
    old: Owners,
    owner: BackendId,
    is_member: impl Fn(BackendId) -> bool,
    lingering: &FxHashSet<BackendId>,
) -> Owners {
    let mut new = [owner, 0, 0, 0];
    let members = old.into_iter().filter(|id| *id != 0 && *id != owner && is_member(*id));
    let earlier = members.chain(old.into_iter().filter(|id| lingering.contains(id)));
    new[1..].iter_mut().zip(earlier).for_each(|(place, id)| *place = id);
    new
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use itertools::Itertools;
    use shunt_maps::Tuple;
    use shunt_maps::direct::{flow_hash, slot_of};

    use super::*;
    use crate::dataplane::ebpf::maps::address;

    #[test]
    fn a_slot_remembers_its_last_three_owners_that_still_exist() {
        let lingering = FxHashSet::from_iter([8]);
        let after = |old, owner| hand_over(old, owner, |id| id < 8, &lingering);
        assert_eq!(after([8, 2, 0, 0], 1), [1, 2, 8, 0]);
        assert_eq!(after([2, 3, 4, 8], 1), [1, 2, 3, 4]);
        assert_eq!(after([0; 4], 1), [1, 0, 0, 0]);
        assert_eq!(after([1, 2, 0, 0], 1), [1, 2, 0, 0]);
        assert_eq!(after([1, 2, 3, 4], 5), [5, 1, 2, 3]);
        assert_eq!(after([1, 2, 3, 4], 3), [3, 1, 2, 4]);
        assert_eq!(after([9, 2, 3, 4], 5), [5, 2, 3, 4]);
        assert_eq!(after([1, 2, 0, 0], 0), [0, 1, 2, 0]);
        assert_eq!(after([0, 1, 2, 0], 2), [2, 1, 0, 0]);
    }

    fn slot(client: &str, port: u16) -> u32 {
        let source = address(client.parse().unwrap());
        slot_of(flow_hash(&Tuple { source, source_port: port.to_be(), ..Tuple::zeroed() }, false))
    }

    #[test]
    fn a_client_has_the_same_slot_in_every_release() {
        assert_eq!([slot("203.0.113.10", 40_000), slot("2001:db8::10", 40_000)], [3763, 5907]);
    }

    #[test]
    fn the_ports_of_one_client_spread_evenly() {
        let counts = (32_768..61_000).counts_by(|port| slot("203.0.113.10", port) % 10);
        assert!(counts.values().all(|count| (2600..3050).contains(count)), "{counts:?}");
    }
}
