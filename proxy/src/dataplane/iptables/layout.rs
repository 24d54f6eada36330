//! Compiles one family of the plan, whole or change by change, with no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::affinity::{self, Assignment, MAX_LISTS};
use super::dispatch::Dispatch;
use super::options::Options;
use super::tree::Tree;
use super::{fixed, route};
use crate::dataplane::xtables::key::Key;
use crate::dataplane::xtables::{Chain, Edit, IptablesTable, Rules, names};
use crate::net::{Family, Protocol};
use crate::plan::{Change, FamilyPlan, Frontend, Plan, Route, RouteChange};

/// nat is written first, so a frontend that gains backends has its DNAT before its reject goes.
const TABLES: [IptablesTable; 2] = [IptablesTable::Nat, IptablesTable::Filter];

pub(super) struct Layout {
    family: Family,
    node: FamilyPlan,
    options: Options,
    trees: [(Dispatch, Tree); 5],
    pub pins: Assignment,
}

impl Layout {
    /// As on a node that has no rules yet.
    pub(super) fn of(plan: &Plan, family: Family, options: Options) -> Option<Layout> {
        Layout::with_pins(
            plan,
            family,
            options,
            Assignment::default().next(plan, family, MAX_LISTS),
        )
    }

    pub(super) fn with_pins(
        plan: &Plan,
        family: Family,
        options: Options,
        pins: Assignment,
    ) -> Option<Layout> {
        let node = plan.families.get(&family)?.clone();
        let tree = |dispatch: Dispatch| match dispatch {
            Dispatch::Hairpins => hairpin_keys(family, &plan.local_backends).collect(),
            _ => (plan.routes_of(family))
                .filter(|(frontend, route)| dispatch.holds(frontend, route))
                .map(|(frontend, _)| frontend.into())
                .collect(),
        };
        let trees = Dispatch::ALL.map(|dispatch| (dispatch, tree(dispatch)));
        Some(Layout { family, node, options, trees, pins })
    }

    /// `plan` must be the one that this layout was built from, plus every change given to `edits`.
    pub(super) fn rules<'a>(&'a self, plan: &'a Plan) -> [Rules<'a>; 2] {
        TABLES.map(|table| Rules {
            table,
            owns: names::is_proxy_chain(table),
            jumps: match table {
                IptablesTable::Nat => names::nat_jumps(),
                _ => fixed::filter_jumps(&self.node),
            },
            chains: Box::new(move |visit| self.all_chains(plan, table, visit)),
        })
    }

    fn all_chains(&self, plan: &Plan, table: IptablesTable, visit: &mut dyn FnMut(Chain)) {
        if table == IptablesTable::Nat {
            fixed::marking_chains(&self.node, self.options).into_iter().for_each(&mut *visit);
            if self.options.logs_refusals {
                route::REFUSAL_LOG.chains().for_each(&mut *visit);
            }
            affinity::shared_chains(&self.pins, self.family).into_iter().for_each(&mut *visit);
        }
        for (frontend, route) in plan.routes_of(self.family) {
            self.route_chains(table, frontend, route, &self.pins, visit);
        }
        for (dispatch, tree) in self.trees.iter().filter(|(of, _)| of.table() == table) {
            tree.walk(&mut |node, branches| visit(dispatch.chain(self.family, node, branches)));
        }
        match table {
            IptablesTable::Nat => {
                fixed::top_nat_chains(&self.node, self.options).into_iter().for_each(visit)
            }
            _ => fixed::top_filter_chains(&self.node, self.options).into_iter().for_each(visit),
        }
    }

    fn route_chains(
        &self,
        table: IptablesTable,
        frontend: &Frontend,
        route: &Route,
        pins: &Assignment,
        visit: &mut dyn FnMut(Chain),
    ) {
        match table {
            IptablesTable::Nat => {
                let (numbers, pods) = (pins.get(frontend), self.node.pods.as_ref());
                route::nat_chains(frontend, route, numbers, pods, self.options, visit)
            }
            _ => route::filter_chain(frontend, route, visit),
        }
    }

    /// Updates the layout with `change`, and returns the edits for the two tables. `old_pins` is
    /// what [`Layout::pins`] held before, if the change has replaced that.
    pub(super) fn edits(
        &mut self,
        change: &Change,
        plan: &Plan,
        old_pins: Option<&Assignment>,
    ) -> [Edit; 2] {
        let family = self.family;
        let routes = || change.routes.iter().filter(|route| route.frontend.family() == family);
        let mut touched: BTreeMap<_, _> =
            routes().map(|it| (it.frontend, [it.old.as_ref(), it.new.as_ref()])).collect();
        if let Some(old_pins) = old_pins {
            // These may have had to give up their lists for another Service's sake.
            for (frontend, _) in self.pins.iter().filter(|(at, _)| old_pins.get(at).is_none()) {
                touched.entry(*frontend).or_insert([plan.routes.get(frontend); 2]);
            }
        }
        TABLES.map(|table| {
            let mut edit = Edit::of(table);
            let pins = [old_pins.unwrap_or(&self.pins), &self.pins];
            if table == IptablesTable::Nat && old_pins.is_some() {
                let [old, new] = pins.map(|pins| affinity::shared_chains(pins, family));
                edit.replace(old, new);
            }
            for (frontend, routes) in &touched {
                let [old, new] = [0, 1].map(|side| {
                    let mut chains = Vec::new();
                    if let Some(route) = routes[side] {
                        let visit = &mut |chain| chains.push(chain);
                        self.route_chains(table, frontend, route, pins[side], visit);
                    }
                    chains
                });
                edit.replace(old, new);
            }
            for (dispatch, tree) in self.trees.iter_mut().filter(|(of, _)| of.table() == table) {
                let (added, removed) = match dispatch {
                    Dispatch::Hairpins => (
                        hairpin_keys(family, &change.local_backends.added).collect(),
                        hairpin_keys(family, &change.local_backends.removed).collect(),
                    ),
                    _ => frontend_keys(*dispatch, routes()),
                };
                let (mut old, mut new) = (Vec::new(), Vec::new());
                tree.change(
                    &added,
                    &removed,
                    &mut |node, branches| old.push(dispatch.chain(family, node, branches)),
                    &mut |node, branches| new.push(dispatch.chain(family, node, branches)),
                );
                edit.replace(old, new);
            }
            edit
        })
    }
}

fn hairpin_keys<'a>(
    family: Family,
    backends: impl IntoIterator<Item = &'a IpAddr>,
) -> impl Iterator<Item = Key> {
    let backends = backends.into_iter().filter(move |ip| family.holds(**ip));
    backends.map(|ip| Key::new(*ip, Protocol::Tcp, 0))
}

/// The keys that a tree gains, and those that it loses.
fn frontend_keys<'a>(
    dispatch: Dispatch,
    changes: impl Iterator<Item = &'a RouteChange>,
) -> (BTreeSet<Key>, BTreeSet<Key>) {
    let (mut added, mut removed) = (BTreeSet::new(), BTreeSet::new());
    for RouteChange { frontend, old, new } in changes {
        let holds = |route: &Option<Route>| {
            route.as_ref().is_some_and(|route| dispatch.holds(frontend, route))
        };
        match (holds(old), holds(new)) {
            (false, true) => added.insert(frontend.into()),
            (true, false) => removed.insert(frontend.into()),
            _ => continue,
        };
    }
    (added, removed)
}
