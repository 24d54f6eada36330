//! The time of `connect` through a Service, against a direct one.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::{Trial, spread};
use crate::report::quantile;
use crate::scale::measure;
use crate::scale::node::TestNode;

/// A Service's size may decide its path through the rules, so this many sizes are sampled too.
const SAMPLED_SIZES: usize = 16;

impl Trial<'_> {
    /// Takes turns between each Service and a direct connect to one of its endpoints, on `plain`, a
    /// node with no proxy.
    pub fn connects(&mut self, plain: &mut TestNode<'_>) -> Result<()> {
        let by_position = self.sampled();
        let sizes = self.conditions.cluster.services().iter().copied().unique_by(|it| it.endpoints);
        let by_size = spread(&sizes.sorted_by_key(|it| it.endpoints).collect_vec(), SAMPLED_SIZES);
        let services = by_position.iter().chain(&by_size).unique().collect_vec();

        let mut times = vec![[Vec::new(), Vec::new()]; services.len()];
        let time = |node: &mut TestNode<'_>, target| {
            let arrival = node.pod.connect(target, &node.backend)?;
            anyhow::Ok(arrival.map(|arrival| arrival.took.as_secs_f64()))
        };
        // A connect is slower after one in the other family, or after its client made sockets. So the
        // families come one after the other, and no Service keeps its place in the order.
        let mut random = fastrand::Rng::with_seed(0);
        let families =
            (0..services.len()).into_group_map_by(|at| services[*at].frontend().is_ipv6());
        for mut order in families.into_values() {
            for turn in 0..self.conditions.budget.connects {
                random.shuffle(&mut order);
                for &at in &order {
                    let [proxied, direct] = &mut times[at];
                    proxied.extend(time(&mut self.node, services[at].frontend())?);
                    direct.extend(time(plain, services[at].pod(turn))?);
                }
            }
        }
        ensure!(times.iter().flatten().all(|it| !it.is_empty()), "connects failed");

        let medians = times.iter().map(|it| it.each_ref().map(|it| quantile(it, 0.5)));
        let medians = medians.collect_vec();
        let ratio = |[proxied, direct]: &&[f64; 2]| proxied / direct;
        let worst = medians.iter().max_by(|a, b| ratio(a).total_cmp(&ratio(b)));
        let &[slowest, direct] = worst.context("no Service")?;
        self.record(measure::CONNECT_FIRST, medians[0][0]);
        self.record(measure::CONNECT_MIDDLE, medians[by_position.len() / 2][0]);
        self.record(measure::CONNECT_LAST, medians[by_position.len() - 1][0]);
        self.record(measure::CONNECT_SLOWEST, slowest);
        self.record(measure::CONNECT_DIRECT, direct);
        Ok(())
    }
}
