//! Which UDP flows are stale. Pure.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::flow::UdpFlow;
use crate::net::{Family, Protocol};
use crate::plan::{Backend, Backends, FamilyPlan, Frontend, Plan};

/// The frontends whose flows the next sweep checks.
#[derive(Debug, Default)]
pub(super) struct SweepScope {
    pub frontends: BTreeSet<Frontend>,
    /// Check every flow, even those of Services that were deleted while shunt was not running.
    pub everything: bool,
}

impl SweepScope {
    pub(super) fn is_empty(&self) -> bool {
        !self.everything && self.frontends.is_empty()
    }

    pub(super) fn merge(&mut self, mut other: SweepScope) {
        self.frontends.append(&mut other.frontends);
        self.everything |= other.everything;
    }

    pub(super) fn includes(&self, family: Family) -> bool {
        self.everything || self.frontends.iter().any(|frontend| frontend.family() == family)
    }

    /// The port, if all frontends have the same one. The kernel can then filter the dump by it.
    pub(super) fn only_port(&self) -> Option<u16> {
        let ports = self.frontends.iter().map(|frontend| frontend.port);
        ports.dedup().exactly_one().ok().filter(|_| !self.everything)
    }
}

/// The endpoints that may keep their flows, for each UDP frontend.
#[derive(Debug, Default)]
pub(super) struct UdpEndpoints {
    endpoints: FxHashMap<Frontend, Backends>,
    node: BTreeMap<Family, FamilyPlan>,
}

impl UdpEndpoints {
    pub(super) fn follow_node(&mut self, plan: &Plan) {
        self.node.clone_from(&plan.families);
    }

    pub(super) fn families(&self) -> Vec<Family> {
        self.node.keys().copied().collect()
    }

    /// Returns whether a sweep is needed: after an endpoint is removed, and when a frontend is new
    /// or gets its first endpoint, since flows sent to it earlier were tracked without NAT.
    pub(super) fn set(&mut self, frontend: Frontend, new: Option<Backends>) -> bool {
        let Some(new) = new else { return self.endpoints.remove(&frontend).is_some() };
        let old = self.endpoints.insert(frontend, new.clone());
        old.is_none_or(|old| {
            // Both are sorted, so one pass over `new` finds all of `old`.
            let mut rest = new.iter();
            (old.is_empty() && !new.is_empty()) || !old.iter().all(|it| rest.any(|new| new == it))
        })
    }

    pub(super) fn is_stale(&self, flow: &UdpFlow, scope: &SweepScope, mark: u32) -> bool {
        let (ip, port) = (flow.destination.ip(), flow.destination.port());
        let own = Frontend { ip, port, protocol: Protocol::Udp };
        let node_port = self.node.get(&own.family()).is_some_and(|it| it.has_node_ports_at(ip));
        let node_port = node_port.then(|| Frontend::node_port(own.family(), port, Protocol::Udp));
        let frontends = || std::iter::once(own).chain(node_port);

        let is_named = frontends().any(|frontend| scope.frontends.contains(&frontend));
        let reply_source = Backend { ip: flow.reply_source.ip(), port: flow.reply_source.port() };
        match frontends().find_map(|frontend| self.endpoints.get(&frontend)) {
            Some(serving) => {
                (is_named || scope.everything) && serving.binary_search(&reply_source).is_err()
            }
            // With the frontend gone, a flow that was never translated is someone else's.
            None if flow.reply_source == flow.destination => false,
            None => is_named || (scope.everything && flow.mark & mark != 0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::samples;

    const MARK: u32 = 0x4000;

    fn frontend(address: &str) -> Frontend {
        let address: std::net::SocketAddr = address.parse().unwrap();
        Frontend { ip: address.ip(), port: address.port(), protocol: Protocol::Udp }
    }

    fn pods(numbers: &[u16]) -> Option<Backends> {
        Some(samples::forward(Family::V4, numbers.to_vec()).backends().into())
    }

    fn flow(destination: &str, reply_source: &str, mark: u32) -> UdpFlow {
        UdpFlow {
            destination: destination.parse().unwrap(),
            reply_source: reply_source.parse().unwrap(),
            mark,
        }
    }

    fn serving() -> UdpEndpoints {
        let mut serving = UdpEndpoints::default();
        serving.follow_node(&samples::plan_of([]));
        serving.set(frontend("10.96.0.1:53"), pods(&[1]));
        serving.set(frontend("0.0.0.0:30053"), pods(&[1]));
        serving
    }

    #[test]
    fn only_a_loss_or_a_first_endpoint_calls_for_a_sweep() {
        let (mut serving, dns) = (UdpEndpoints::default(), frontend("10.96.0.1:53"));
        let steps = [
            (pods(&[]), true),
            (pods(&[]), false),
            (pods(&[1]), true),
            (pods(&[1, 2]), false),
            (pods(&[2, 3]), true),
            (None, true),
            (None, false),
        ];
        for (step, (endpoints, calls)) in steps.into_iter().enumerate() {
            assert_eq!(serving.set(dns, endpoints), calls, "step {step}");
        }
    }

    #[test]
    fn only_flows_in_scope_that_lead_to_no_endpoint_are_stale() {
        let named = ["10.96.0.1:53", "0.0.0.0:30053", "10.96.0.9:53"].map(frontend);
        let scope = SweepScope { frontends: named.into(), everything: false };
        for (destination, reply_source, stale) in [
            ("10.96.0.1:53", "10.244.0.1:8080", false),
            ("10.96.0.1:53", "10.244.0.2:8080", true),
            ("10.96.0.1:53", "10.244.0.1:8081", true),
            ("10.96.0.1:53", "10.96.0.1:53", true),
            ("10.96.0.1:54", "10.244.0.2:8080", false),
            ("10.1.0.1:30053", "10.244.0.2:8080", true),
            ("10.1.0.2:30053", "10.1.0.2:30053", false),
            ("10.96.0.9:53", "10.244.0.1:8080", true),
            ("10.96.0.9:53", "10.96.0.9:53", false),
        ] {
            let flow = flow(destination, reply_source, MARK);
            assert_eq!(serving().is_stale(&flow, &scope, MARK), stale, "{flow:?}");
        }
    }

    #[test]
    fn a_full_sweep_clears_our_orphans_and_spares_other_owners_translations() {
        let scope = SweepScope { everything: true, ..SweepScope::default() };
        let orphan = |mark| flow("10.96.0.7:53", "10.244.0.2:8080", mark);
        assert!(serving().is_stale(&orphan(MARK | 1), &scope, MARK));
        assert!(!serving().is_stale(&orphan(1), &scope, MARK));
    }
}
