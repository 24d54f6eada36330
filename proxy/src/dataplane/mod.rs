//! From plan to kernel. Each mode compiles without I/O, then applies the result. None decides
//! policy.

pub(crate) mod ebpf;
pub(crate) mod iptables;
pub(crate) mod ipvs;
pub(crate) mod kube_proxy;
pub(crate) mod leftovers;
mod log_support;
mod modes;
pub(crate) mod nftables;
pub(crate) mod xtables;

use anyhow::Result;

#[cfg(feature = "benchmarks")]
pub(crate) use self::modes::dry_run;
pub(crate) use self::modes::{capabilities, open, render};
use crate::plan::{Capabilities, Change, Client, DirectMember, Frontend, Plan, PodMatch, Route};

#[cfg(any(test, feature = "benchmarks"))]
pub(crate) type Compiler = Box<dyn FnMut(&Change, &Plan) -> usize>;

/// One way of making the kernel carry a plan. Calls block, and come from one thread.
///
/// The kernel's state is the only stored state: dropping a dataplane leaves all of it in place.
pub(crate) trait Dataplane: Send {
    /// What this node serves of all that its mode can.
    fn capabilities(&self, of_mode: Capabilities) -> Capabilities {
        of_mode
    }

    /// Reads the kernel, adopts what is right and writes the difference from `plan`, so that
    /// traffic with correct rules is not disturbed. Runs at start, after any error and
    /// after a change to `plan.families`, and must not trust what earlier calls remembered.
    fn reconcile(&mut self, plan: &Plan) -> Result<()>;

    /// Carries out `change` at a cost in proportion to its size. `plan` already includes it.
    fn apply(&mut self, change: &Change, plan: &Plan) -> Result<()>;

    /// Says how the kernel differs from `plan`, which was the last one written, and writes
    /// nothing. It should be cheap while nobody else writes rules.
    fn drift(&mut self, plan: &Plan) -> Result<Drift>;

    /// The same, once per sync period. It may leave what takes long to another thread, so that no
    /// change waits for it.
    fn start_check(&mut self, plan: &Plan) -> Result<Drift> {
        self.drift(plan)
    }

    /// What that thread has found, if it has ended. Runs several times a second.
    fn finish_check(&mut self, _plan: &Plan) -> Result<Drift> {
        Ok(Drift::default())
    }

    /// Gets Service traffic past a firewall that has just come or changed, and returns what was
    /// wrong. Runs several times a second.
    fn follow_firewall(&mut self, plan: &Plan) -> Result<Drift>;

    /// Periodic upkeep, such as removing a drained backend. Runs once per sync period.
    fn maintain(&mut self, _plan: &Plan) -> Result<()> {
        Ok(())
    }

    /// Stops, until the next reconcile, any work in the background that would undo another
    /// dataplane's. Traffic goes on.
    fn suspend(&mut self) {}

    /// What to call, from any thread, after conntrack entries were deleted: a dataplane that
    /// caches flows must stop using them. Asked for once, before the first reconcile.
    fn on_flows_deleted(&self) -> Box<dyn Fn() + Send> {
        Box::new(|| {})
    }

    /// The layers of the fast path that would now carry such a connection.
    fn fast_layers(&self, _: &Frontend, _: &Route, _: Client) -> Vec<&'static str> {
        Vec::new()
    }

    /// Whether direct forwarding would now reach this backend of the frontend.
    fn reaches_directly(&self, _: &Frontend, _: &DirectMember) -> bool {
        false
    }

    /// The iptables variant in which this mode keeps chains of its own, which a take-over spares.
    fn iptables_variant(&self) -> Option<xtables::Variant> {
        None
    }
}

/// The settings that kube-proxy's rules of one family show.
#[derive(Clone, Debug, Default)]
pub(crate) struct KubeProxyRules {
    pods: Option<PodMatch>,
    masquerades_all: bool,
    /// `None` if NodePorts answer on every address.
    node_port_addresses: Option<Vec<std::net::IpAddr>>,
    localhost_node_ports: bool,
}

/// The differences between kernel and plan, each in a few words for an operator. A long list is
/// cut short, so that a flushed table costs no memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Drift {
    pub count: usize,
    pub examples: Vec<String>,
}

impl Drift {
    const MAX_EXAMPLES: usize = 8;

    pub(crate) fn note(&mut self, difference: impl std::fmt::Display) {
        self.count += 1;
        if self.examples.len() < Drift::MAX_EXAMPLES {
            self.examples.push(difference.to_string());
        }
    }

    pub(crate) fn absorb(&mut self, other: Drift) {
        self.count += other.count - other.examples.len();
        other.examples.into_iter().for_each(|example| self.note(example));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.count == 0
    }
}
