//! From plan to table, purely. `docs/modes/nftables.md` describes the result.
//!
//! A frontend lives in set elements alone, and none of them names a chain: the kernel would walk
//! every such element each time that one is added. The rules depend only on the [`Census`].

mod chains;
mod elements;
mod sets;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use itertools::Itertools;

use super::model::{Element, Table};
use crate::net::Family;
use crate::plan::{FamilyPlan, Frontend, Plan, Route};

pub(super) use elements::{Part, hairpin, parts};
pub(super) use sets::SetId;

/// Counts the routes that need each optional rule. A rule is known by the set that it consults
/// and a number: a count of backends or a timeout.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Census(BTreeMap<(SetId, u32), usize>);

impl Census {
    /// True when the route is the first to need some rule.
    pub(super) fn enter(&mut self, frontend: &Frontend, route: &Route) -> bool {
        let mut first = false;
        for need in parts(frontend, route).iter().filter_map(Part::need) {
            let routes = self.0.entry(need).or_default();
            *routes += 1;
            first |= *routes == 1;
        }
        first
    }

    /// True when the route was the last to need some rule.
    pub(super) fn leave(&mut self, frontend: &Frontend, route: &Route) -> bool {
        let mut last = false;
        for need in parts(frontend, route).iter().filter_map(Part::need) {
            if let Entry::Occupied(mut routes) = self.0.entry(need) {
                *routes.get_mut() -= 1;
                if *routes.get() == 0 {
                    routes.remove();
                    last = true;
                }
            }
        }
        last
    }

    /// The optional sets in use, in order.
    fn sets(&self) -> impl Iterator<Item = SetId> {
        self.0.keys().map(|(set, _)| *set).dedup()
    }

    /// The numbers in use with `set`, rising.
    fn numbers(&self, set: SetId) -> impl DoubleEndedIterator<Item = u32> {
        self.0.range((set, 0)..=(set, u32::MAX)).map(|((_, number), _)| *number)
    }

    fn uses(&self, set: SetId) -> bool {
        self.numbers(set).next().is_some()
    }

    /// The elements of [`SetId::Shards`].
    pub(super) fn shards(&self, family: Family) -> Vec<Element> {
        self.sets().filter_map(|set| elements::shard_entry(set, family)).collect()
    }

    /// Every set of the table, in its order.
    pub(super) fn all_sets(&self) -> impl Iterator<Item = SetId> {
        SetId::permanent().chain(self.sets())
    }

    pub(super) fn table(&self, family: Family, shared: &FamilyPlan, mark: u32) -> Table {
        let sets = self.all_sets().map(|set| set.definition(family)).collect();
        Table { family, sets, chains: chains::build(family, self, shared.pods.as_ref(), mark) }
    }
}

/// One family of a whole plan, indexed so that its elements can be made one set at a time.
pub(super) struct Contents<'a> {
    pub census: Census,
    plan: &'a Plan,
    shared: &'a FamilyPlan,
    family: Family,
    parts: BTreeMap<SetId, Vec<Part<'a>>>,
}

impl<'a> Contents<'a> {
    pub(super) fn of(plan: &'a Plan, family: Family) -> Option<Contents<'a>> {
        let shared = plan.families.get(&family)?;
        let mut contents =
            Contents { census: Census::default(), plan, shared, family, parts: BTreeMap::new() };
        for (frontend, route) in plan.routes_of(family) {
            contents.census.enter(frontend, route);
            for part in parts(frontend, route) {
                contents.parts.entry(part.set).or_default().push(part);
            }
        }
        Some(contents)
    }

    pub(super) fn table(&self, mark: u32) -> Table {
        self.census.table(self.family, self.shared, mark)
    }

    pub(super) fn elements(&self, set: SetId) -> Vec<Element> {
        match set {
            SetId::Shards => self.census.shards(self.family),
            SetId::NodePortAddresses => {
                self.shared.node_port_addresses.iter().copied().map(elements::address).collect()
            }
            SetId::Hairpins => {
                let local = self.plan.local_backends.iter().copied();
                local.filter(|address| self.family.holds(*address)).map(hairpin).collect()
            }
            _ => {
                let mut elements = Vec::new();
                for part in self.parts.get(&set).into_iter().flatten() {
                    part.append_to(&mut elements);
                }
                elements
            }
        }
    }
}
