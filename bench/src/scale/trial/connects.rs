//! The time of `connect` through a Service, against a direct one.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::{Trial, spread};
use crate::report::quantile;
use crate::scale::measure;
use crate::scale::node::TestNode;

/// A Service's size may decide its path through the rules, so this many sizes are sampled too.
const SAMPLED_SIZES: usize = 16;

impl Trial<'_> {
    /// Takes turns between the Services and a direct connect on `plain`, a node with no proxy.
    pub fn connects(&mut self, plain: &mut TestNode<'_>) -> Result<()> {
        let by_position = self.sampled();
        let sizes = self.conditions.cluster.services().iter().copied().unique_by(|it| it.endpoints);
        let by_size = spread(&sizes.sorted_by_key(|it| it.endpoints).collect_vec(), SAMPLED_SIZES);
        let services = by_position.iter().chain(&by_size).unique().collect_vec();

        let mut times = vec![Vec::new(); services.len()];
        let mut direct_by_family = BTreeMap::<_, Vec<_>>::new();
        let time = |node: &mut TestNode<'_>, target| {
            let arrival = node.pod.connect(target, &node.backend)?;
            anyhow::Ok(arrival.map(|arrival| arrival.took.as_secs_f64()))
        };
        for turn in 0..self.conditions.budget.connects {
            for (service, times) in services.iter().zip(&mut times) {
                times.extend(time(&mut self.node, service.frontend())?);
                let direct = direct_by_family.entry(service.frontend().is_ipv6()).or_default();
                direct.extend(time(plain, service.pod(turn))?);
            }
        }
        let all_arrived = times.iter().chain(direct_by_family.values()).all(|it| !it.is_empty());
        ensure!(all_arrived, "connects failed");

        let medians = times.iter().map(|times| quantile(times, 0.5)).collect_vec();
        let directs =
            services.iter().map(|service| &direct_by_family[&service.frontend().is_ipv6()]);
        let pairs = medians.iter().zip(directs.map(|times| quantile(times, 0.5)));
        let (slowest, direct) =
            pairs.max_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1))).context("no Service")?;
        self.record(measure::CONNECT_FIRST, medians[0]);
        self.record(measure::CONNECT_MIDDLE, medians[by_position.len() / 2]);
        self.record(measure::CONNECT_LAST, medians[by_position.len() - 1]);
        self.record(measure::CONNECT_SLOWEST, *slowest);
        self.record(measure::CONNECT_DIRECT, direct);
        Ok(())
    }
}
