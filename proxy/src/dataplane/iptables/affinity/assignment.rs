//! Which Service ports keep their pins in sets, and the number of each of their backends. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::sync::Arc;

use itertools::Itertools;

use crate::net::Family;
use crate::plan::{Backend, Frontend, Plan, Route};

/// For each family. Loading the rules of this many lists takes about a quarter of a second.
pub(in super::super) const MAX_LISTS: usize = 1000;

/// The backends of one frontend, in order, each with a number of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in super::super) struct Numbers {
    pub(super) seconds: NonZeroU32,
    by_backend: Arc<[(Backend, u32)]>,
}

impl Numbers {
    /// A backend keeps its `earlier` number, and a new one gets the lowest that is free.
    fn new(route: &Route, seconds: NonZeroU32, earlier: Option<&Numbers>) -> Numbers {
        let backends = route.backends().copied().sorted_unstable().dedup().collect_vec();
        let kept = backends.iter().map(|backend| earlier?.of(backend)).collect_vec();
        let taken: BTreeSet<u32> = kept.iter().flatten().copied().collect();
        let mut free = (0..).filter(|number| !taken.contains(number));
        let numbers = kept.into_iter().filter_map(|kept| kept.or_else(|| free.next()));
        Numbers { seconds, by_backend: backends.into_iter().zip(numbers).collect() }
    }

    pub(super) fn of(&self, backend: &Backend) -> Option<u32> {
        let at = self.by_backend.binary_search_by_key(backend, |(backend, _)| *backend).ok()?;
        Some(self.by_backend[at].1)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Backend, u32)> {
        self.by_backend.iter().copied()
    }
}

/// The frontends whose pins are in sets. Any other with affinity has lists.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(in super::super) struct Assignment(BTreeMap<Frontend, Numbers>);

impl Assignment {
    /// Anyone may have edited the rules, so only the first claim to a backend or a number counts.
    pub(super) fn found(
        mut in_rules: BTreeMap<Frontend, Vec<(Backend, u32)>>,
        remembered: &Assignment,
    ) -> Assignment {
        for (frontend, numbers) in &remembered.0 {
            in_rules.entry(*frontend).or_default().extend(numbers.iter());
        }
        let numbers = |claims: Vec<(Backend, u32)>| {
            let distinct = claims.into_iter().unique_by(|it| it.0).unique_by(|it| it.1);
            Numbers { seconds: NonZeroU32::MIN, by_backend: distinct.sorted_unstable().collect() }
        };
        Assignment(in_rules.into_iter().map(|(at, claims)| (at, numbers(claims))).collect())
    }

    /// The lists go first to ports with several frontends, for which they make a difference, and
    /// then to small ones. A port never returns from the sets, so its pins move at most once.
    pub(in super::super) fn next(&self, plan: &Plan, family: Family, max_lists: usize) -> Self {
        let with_affinity = plan.routes_of(family).filter_map(|(frontend, route)| {
            let seconds = route.affinity.filter(|_| route.backends().next().is_some())?;
            Some(((&route.service, frontend.protocol), (frontend, route, seconds)))
        });
        let ports = with_affinity.into_group_map().into_iter().map(|(name, frontends)| {
            let stays_in_sets = frontends.iter().any(|(at, ..)| self.0.contains_key(at));
            let backends = frontends.iter().flat_map(|(_, route, _)| route.backends());
            let lists = (!stays_in_sets).then(|| backends.sorted_unstable().dedup().count());
            ((frontends.len() == 1, lists, name), frontends)
        });
        let (mut lists_left, mut in_sets) = (max_lists, BTreeMap::new());
        for ((_, lists, _), frontends) in ports.sorted_unstable_by_key(|(rank, _)| *rank) {
            match lists.and_then(|lists| lists_left.checked_sub(lists)) {
                Some(left) => lists_left = left,
                None => in_sets.extend(frontends.into_iter().map(|(at, route, seconds)| {
                    (*at, Numbers::new(route, seconds, self.0.get(at)))
                })),
            }
        }
        Assignment(in_sets)
    }

    pub(in super::super) fn get(&self, frontend: &Frontend) -> Option<&Numbers> {
        self.0.get(frontend)
    }

    pub(in super::super) fn iter(&self) -> impl Iterator<Item = (&Frontend, &Numbers)> {
        self.0.iter()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each timeout and number that some backend has.
    pub(super) fn in_use(&self) -> impl Iterator<Item = (NonZeroU32, u32)> {
        self.0.values().flat_map(|numbers| numbers.iter().map(|it| (numbers.seconds, it.1)))
    }

    /// The rules refer to the sets from 0 to below this.
    pub(super) fn set_count(&self) -> u32 {
        self.in_use().map(|(_, number)| super::block_of(number).end).max().unwrap_or(0)
    }

    /// For each number, the frontends at which it has passed to a backend since `earlier`.
    pub(super) fn fresh_numbers(&self, earlier: &Assignment) -> BTreeMap<u32, BTreeSet<Frontend>> {
        let mut fresh = BTreeMap::<u32, BTreeSet<Frontend>>::new();
        for (frontend, numbers) in &self.0 {
            let before = earlier.get(frontend);
            for (backend, number) in numbers.iter() {
                if before.and_then(|it| it.of(&backend)) != Some(number) {
                    fresh.entry(number).or_default().insert(*frontend);
                }
            }
        }
        fresh
    }
}
