//! Which of the table's optional rules and sets are in use.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use itertools::Itertools;

use super::elements::{RouteElements, route_elements};
use super::sets::{SetId, Tags};
use crate::plan::{Frontend, Route};

/// Counts the routes that use each optional rule. A rule is identified by the set that it looks
/// up and a number, which is a size class or a timeout.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct UseCounts(BTreeMap<(SetId, u32), usize>);

impl UseCounts {
    /// True when the route is the first to need some rule.
    pub(crate) fn add(&mut self, frontend: &Frontend, route: &Route, tags: Tags) -> bool {
        let mut first = false;
        for optional_rule in
            route_elements(frontend, route, tags).iter().filter_map(RouteElements::optional_rule)
        {
            let routes = self.0.entry(optional_rule).or_default();
            *routes += 1;
            first |= *routes == 1;
        }
        first
    }

    /// True when the route was the last to need some rule.
    pub(crate) fn remove(&mut self, frontend: &Frontend, route: &Route, tags: Tags) -> bool {
        let mut last = false;
        for optional_rule in
            route_elements(frontend, route, tags).iter().filter_map(RouteElements::optional_rule)
        {
            if let Entry::Occupied(mut routes) = self.0.entry(optional_rule) {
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
    pub(super) fn sets(&self) -> impl Iterator<Item = SetId> {
        self.0.keys().map(|(set, _)| *set).dedup()
    }

    /// The numbers in use with `set`, rising.
    pub(super) fn numbers(&self, set: SetId) -> impl DoubleEndedIterator<Item = u32> {
        self.0.range((set, 0)..=(set, u32::MAX)).map(|((_, number), _)| *number)
    }

    pub(super) fn uses(&self, set: SetId) -> bool {
        self.numbers(set).next().is_some()
    }
}
