//! Round robin. A counter in nftables belongs to a rule, so each pool has a chain of its own, which
//! all its frontends share.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use itertools::Itertools;
use sha2::{Digest, Sha256};
use smol_str::{SmolStr, format_smolstr};

use super::excerpt::Excerpt;
use super::sets::{Choice, SHARD_MASK, SetId, Tags};
use super::values::{chosen, entry};
use crate::dataplane::nftables::model::{Chain, Element, Expr, PackedFields};
use crate::plan::{Action, Pool, Route, Scheduler};

/// A hash of a pool's id. It is wide enough that no Service's name can be made to match another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RotationId {
    words: [u32; 2],
    /// The number of slot 0. nft lists no key of more than four fields, so this is part of the hash.
    first_turn: u32,
    choice: Choice,
}

impl RotationId {
    /// Least connections too has a rotation, for the connections that eBPF makes no pick for.
    pub(super) fn of(pool: &Pool, choice: Choice) -> Option<RotationId> {
        let (id, scheduler) = (&pool.id, pool.balancing.scheduler);
        matches!(scheduler, Scheduler::RoundRobin | Scheduler::LeastConnections).then(|| {
            let name = format!("{}/{}/{}/{choice}", id.service, id.protocol, id.is_local);
            let digest = Sha256::digest(name);
            let word = |at: usize| u32::from_be_bytes(std::array::from_fn(|it| digest[at + it]));
            RotationId { words: [word(0), word(4)], first_turn: word(8) >> 1, choice }
        })
    }

    pub(super) fn chain_name(self) -> SmolStr {
        let RotationId { words: [high, low], first_turn, .. } = self;
        format_smolstr!("rotation-{high:08x}{low:08x}{first_turn:08x}")
    }

    pub(super) fn turns(self) -> SetId {
        SetId::Turns(self.choice, self.words[0] as u8 & SHARD_MASK)
    }

    /// The second rule serves a packet that was in the chain while the pool shrank.
    fn chain(self, pool: &Pool) -> Chain {
        let (offset, [high, low]) = (self.first_turn, self.words.map(Expr::Constant));
        // nft takes a port from a map only if the key has a protocol.
        let key = high.and(low).and(Expr::Protocol);
        let next = Expr::Counter { modulus: pool.slots().len() as u32, offset };
        let take = |turn| self.choice.take(key.and(turn).lookup(self.turns().name()));
        let rules = [next, Expr::Constant(offset)].map(take).into();
        Chain { name: self.chain_name(), hook: None, rules }
    }

    fn elements(self, pool: &Pool, slots: &Excerpt) -> Vec<Element> {
        let [high, low] = self.words;
        let key = PackedFields::EMPTY.number(high).number(low).protocol(pool.id.protocol);
        let value = chosen(slots, self.choice);
        let turn = |(slot, to): (u32, _)| entry(key.number(self.first_turn + slot), value(&to));
        slots.slots().map(turn).collect()
    }
}

/// The pools that have a rotation, each with the number of actions that forward to it.
#[derive(Debug, Default)]
pub(crate) struct Rotations(BTreeMap<RotationId, (Arc<Pool>, usize)>);

impl Rotations {
    pub(crate) fn add(&mut self, route: &Route, tags: Tags) {
        for (id, pool) in of_route(route, tags) {
            let users = self.0.get(&id).map_or(0, |(_, users)| *users);
            self.0.insert(id, (Arc::clone(pool), users + 1));
        }
    }

    pub(crate) fn remove(&mut self, route: &Route, tags: Tags) {
        for (id, _) in of_route(route, tags) {
            if let Entry::Occupied(mut known) = self.0.entry(id) {
                known.get_mut().1 -= 1;
                if known.get().1 == 0 {
                    known.remove();
                }
            }
        }
    }

    /// What is now known of the pools that `routes` name.
    pub(crate) fn named_by<'a>(
        &self,
        routes: impl Iterator<Item = &'a Route>,
        tags: Tags,
    ) -> Rotations {
        let ids = routes.flat_map(|route| of_route(route, tags));
        Rotations(ids.filter_map(|(id, _)| Some((id, self.0.get(&id)?.clone()))).collect())
    }

    pub(crate) fn chains(&self) -> impl Iterator<Item = Chain> {
        self.0.iter().map(|(id, (pool, _))| id.chain(pool))
    }

    pub(crate) fn chain_names(&self) -> impl Iterator<Item = SmolStr> {
        self.0.keys().map(|id| id.chain_name())
    }

    pub(crate) fn elements(&self, set: SetId) -> Vec<Element> {
        let in_set = self.0.iter().filter(|(id, _)| id.turns() == set);
        in_set
            .flat_map(|(id, (pool, _))| id.elements(pool, &Excerpt::whole(pool.slots())))
            .collect()
    }

    /// Each rotation's set, with its elements here and in `new`. Some that both have are left out.
    pub(crate) fn beside(&self, new: &Rotations) -> Vec<(SetId, [Vec<Element>; 2])> {
        let turns = |id: &RotationId| {
            let pools = [self, new].map(|of| of.0.get(id).map(|(pool, _)| pool));
            let excerpts = match pools {
                [Some(old), Some(new)] => Excerpt::differing(old, new),
                _ => pools.map(|it| it.map(|it| Excerpt::whole(it.slots())).unwrap_or_default()),
            };
            let pool = pools[0].or(pools[1])?;
            Some((id.turns(), excerpts.map(|slots| id.elements(pool, &slots))))
        };
        self.0.keys().merge(new.0.keys()).dedup().filter_map(turns).collect()
    }
}

fn of_route(route: &Route, tags: Tags) -> impl Iterator<Item = (RotationId, &Arc<Pool>)> {
    [&route.action].into_iter().chain(&route.outside).filter_map(move |action| {
        let Action::Forward(pool) = action else { return None };
        Some((RotationId::of(pool, Choice::of(route, tags))?, pool))
    })
}
