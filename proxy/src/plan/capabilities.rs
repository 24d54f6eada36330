//! What a dataplane can serve, and the one place where a pool falls back to that.

use std::collections::BTreeSet;
use std::fmt;

use itertools::Itertools;
use smol_str::SmolStr;

use super::{Balancing, Delivery, Member, Pool, PoolId, Scheduler};

/// Declared by each dataplane. The default is the least that any can do: its own scheduler, equal
/// shares and NAT.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Capabilities {
    /// Besides [`Scheduler::Default`].
    pub schedulers: &'static [Scheduler],
    /// The most members that a hash scheduler can have.
    pub hash_limit: Option<usize>,
    pub weights: bool,
    pub direct_delivery: bool,
}

/// One way in which a pool is not served as it was asked for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fallback {
    Scheduler {
        asked: Scheduler,
        used: Scheduler,
    },
    EqualWeights,
    TooLargeToHash,
    OverHashLimit(usize),
    IdleBackends,
    NoSuchService(SmolStr),
    Nat,
    /// Direct forwarding needs this, and it is missing.
    NatWithout(&'static str),
}

impl Capabilities {
    /// For a dataplane that picks a random slot of the slot table, and translates.
    pub(crate) const RANDOM_SLOT: Capabilities = Capabilities {
        schedulers: &[Scheduler::Random],
        hash_limit: None,
        weights: true,
        direct_delivery: false,
    };

    pub(super) fn serves(&self, scheduler: Scheduler) -> bool {
        scheduler == Scheduler::Default || self.schedulers.contains(&scheduler)
    }

    /// `None` if the dataplane serves `asked`.
    pub(super) fn fallback_from(&self, asked: Scheduler) -> Option<Fallback> {
        let used = match asked {
            _ if self.serves(asked) => return None,
            Scheduler::LeastConnections if self.serves(Scheduler::RoundRobin) => {
                Scheduler::RoundRobin
            }
            _ => Scheduler::Default,
        };
        Some(Fallback::Scheduler { asked, used })
    }

    /// The nearest pool that the dataplane can serve. Adds to `fallbacks` what was given up.
    pub(super) fn nearest_pool(
        &self,
        id: PoolId,
        mut balancing: Balancing,
        mut members: Vec<Member>,
        fallbacks: &mut BTreeSet<Fallback>,
    ) -> Option<Pool> {
        let Balancing { scheduler, delivery, .. } = balancing;
        if let Some(fallback @ Fallback::Scheduler { used, .. }) = self.fallback_from(scheduler) {
            balancing.scheduler = used;
            fallbacks.insert(fallback);
        }
        let exceeded = self.hash_limit.filter(|limit| members.len() > *limit);
        if let Some(limit) = exceeded.filter(|_| balancing.scheduler.hashes()) {
            balancing.scheduler = Scheduler::Default;
            fallbacks.insert(Fallback::OverHashLimit(limit));
        }
        if delivery == Delivery::Direct && !self.direct_delivery {
            balancing.delivery = Delivery::Nat;
            fallbacks.insert(Fallback::Nat);
        }
        let active = members.iter().filter(|member| member.takes_new_connections());
        if !self.weights && !active.map(|member| member.weight).all_equal() {
            members.iter_mut().for_each(|member| member.weight = member.weight.min(1));
            fallbacks.insert(Fallback::EqualWeights);
        }
        Pool::new(id, balancing, members)
    }
}

impl fmt::Display for Fallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Fallback::Scheduler { asked, used: Scheduler::Default } => {
                write!(f, "this mode has no scheduler {asked}, so it uses its default")
            }
            Fallback::Scheduler { asked, used } => {
                write!(f, "this mode has no scheduler {asked}, so it uses {used}")
            }
            Fallback::EqualWeights => {
                f.write_str("this mode has no weights, so its backends get equal shares")
            }
            Fallback::TooLargeToHash => f.write_str(
                "its hash tables would be over the limit on entries, so it uses the mode's default scheduler",
            ),
            Fallback::OverHashLimit(limit) => {
                write!(f, "this mode hashes over at most {limit} backends, so it uses its default scheduler")
            }
            Fallback::IdleBackends => f.write_str(
                "a share of its split is too small for all of that Service's endpoints, so some get nothing",
            ),
            Fallback::NoSuchService(name) => write!(
                f,
                "its split names {name}, which is missing, headless or another proxy's, so that share goes to the rest"
            ),
            Fallback::NatWithout(what) => write!(f, "direct forwarding needs {what}, so it uses NAT"),
            Fallback::Nat => f.write_str("this mode cannot forward directly, so it uses NAT"),
        }
    }
}
