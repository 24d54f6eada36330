//! Turns a plan into a table, without I/O. `docs/modes/nftables.md` describes the result.
//!
//! A frontend is only set elements, never a rule. None of those elements names a chain, because
//! the kernel rechecks every such element whenever one is added.
//! The rules depend only on the [`UseCounts`]. The [`Rotations`] are the exception to both.

mod chains;
mod elements;
mod excerpt;
mod refusal;
mod rotations;
mod schedulers;
mod sets;
mod size;
mod use_counts;
mod values;

use std::collections::BTreeMap;

use super::model::{Element, TableSchema};
use crate::net::Family;
use crate::plan::{FamilyPlan, Plan};

pub(super) use chains::{
    HEARTBEAT_CLASS, HEARTBEAT_SECONDS, PICK_COUNTER, RuleOptions, clear_pick,
};
pub(super) use elements::{ChangedSlots, RouteElements, address, hairpin, route_elements};
pub(super) use refusal::chain as refusal_chain;
pub(super) use rotations::Rotations;
pub(super) use sets::{SetId, Tags};
pub(super) use use_counts::UseCounts;

pub(crate) const TABLE: &str = "shunt";

impl UseCounts {
    /// The elements of [`SetId::Shards`].
    pub(super) fn shards(&self, family: Family) -> Vec<Element> {
        self.sets().filter_map(|set| elements::shard_entry(set, family)).collect()
    }

    /// Every set of the table, in its order.
    pub(super) fn all_sets(&self) -> impl Iterator<Item = SetId> {
        SetId::permanent().chain(self.sets())
    }

    pub(super) fn table(
        &self,
        family: Family,
        shared: &FamilyPlan,
        options: RuleOptions,
    ) -> TableSchema {
        let sets = self.all_sets().map(|set| set.definition(family)).collect();
        TableSchema { family, sets, chains: chains::build(family, self, shared, options) }
    }
}

/// One family of a whole plan, indexed so that its elements can be made one set at a time.
pub(super) struct TableContents<'a> {
    pub use_counts: UseCounts,
    pub rotations: Rotations,
    plan: &'a Plan,
    shared: &'a FamilyPlan,
    family: Family,
    route_elements: BTreeMap<SetId, Vec<RouteElements<'a>>>,
}

impl<'a> TableContents<'a> {
    pub(super) fn of(plan: &'a Plan, family: Family, tags: Tags) -> Option<TableContents<'a>> {
        let shared = plan.families.get(&family)?;
        let mut contents = TableContents {
            use_counts: UseCounts::default(),
            rotations: Rotations::default(),
            plan,
            shared,
            family,
            route_elements: BTreeMap::new(),
        };
        for (frontend, route) in plan.routes_of(family) {
            contents.use_counts.add(frontend, route, tags);
            contents.rotations.add(route, tags);
            for part in route_elements(frontend, route, tags) {
                contents.route_elements.entry(part.set).or_default().push(part);
            }
        }
        Some(contents)
    }

    pub(super) fn table(&self, options: RuleOptions) -> TableSchema {
        let mut table = self.use_counts.table(self.family, self.shared, options);
        table.chains.extend(self.rotations.chains());
        table
    }

    pub(super) fn elements(&self, set: SetId) -> Vec<Element> {
        match set {
            SetId::Shards => self.use_counts.shards(self.family),
            SetId::Turns(..) => self.rotations.elements(set),
            SetId::NodePortAddresses => {
                self.shared.node_port_addresses.iter().copied().map(elements::address).collect()
            }
            SetId::Hairpins => {
                let local = self.plan.local_backends.iter().copied();
                local.filter(|address| self.family.holds(*address)).map(hairpin).collect()
            }
            _ => {
                let mut elements = Vec::new();
                for part in self.route_elements.get(&set).into_iter().flatten() {
                    part.append_to(&mut elements);
                }
                elements
            }
        }
    }
}
