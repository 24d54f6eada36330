//! Least connections. From the open connections of a pool's backends, the proxy works out the next
//! picks that level them, and the program takes these one by one. So a pick counts at once, and
//! costs the same in any pool. Once the pool is level, nftables' rotation keeps it so.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use bytemuck::Zeroable;
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use shunt_maps::PickQueue;

use super::entries::{queue_key, queued_pool};
use crate::dataplane::ebpf::maps::{self, Hash};
use crate::dataplane::ebpf::warn_once;
use crate::plan::{Backend, Change, Frontend, Plan, Pool, Route, ServicePortName};
use crate::traffic::{Follower, Outcome, OutcomeKind};

/// Longer than the tracker takes to see a connection, or a pick would be made up for twice.
const REFRESH_PERIOD: Duration = Duration::from_millis(20);
/// Every queue is written this often, since a pick that a rule drops causes no outcome.
const FULL_REFRESH_PERIOD: Duration = Duration::from_secs(5);

pub(super) struct LeastConnections {
    queues: Arc<Mutex<Queues>>,
    follower: Follower,
}

struct Queues {
    map: Hash<u64, PickQueue>,
    pools: FxHashMap<Arc<ServicePortName>, FxHashMap<Frontend, Arc<Pool>>>,
    open: FxHashMap<(Arc<ServicePortName>, Backend), u32>,
    stale: FxHashSet<Arc<ServicePortName>>,
    refreshed: Instant,
    all_refreshed: Instant,
}

impl LeastConnections {
    pub(super) fn new(map: Hash<u64, PickQueue>) -> LeastConnections {
        let ((pools, open, stale), now) = (Default::default(), Instant::now());
        let queues = Queues { map, pools, open, stale, refreshed: now, all_refreshed: now };
        let queues = Arc::new(Mutex::new(queues));
        let shared = Arc::clone(&queues);
        let follower = Follower::new(move |outcomes| {
            if let Err(error) = lock(&shared).observe(outcomes, Instant::now()) {
                warn_once("least connections may act as round robin", format_args!("{error:#}"));
            }
        });
        LeastConnections { queues, follower }
    }

    pub(super) fn rebuild(&mut self, plan: &Plan) -> Result<()> {
        let queues = &mut *lock(&self.queues);
        queues.pools.clear();
        maps::clear(&mut queues.map)?;
        plan.routes.iter().for_each(|(frontend, route)| queues.add(frontend, route));
        self.follower.follow(queues.pools.keys().cloned());
        queues.refresh()
    }

    pub(super) fn apply(&mut self, change: &Change) -> Result<()> {
        let queues = &mut *lock(&self.queues);
        let mut is_affected = false;
        for change in &change.routes {
            let mut routes = change.old.iter().chain(&change.new);
            is_affected |= routes.any(|route| queued_pool(&change.frontend, route).is_some());
            change.old.iter().try_for_each(|old| queues.remove(&change.frontend, old))?;
            change.new.iter().for_each(|new| queues.add(&change.frontend, new));
        }
        if !is_affected {
            return Ok(());
        }
        self.follower.follow(queues.pools.keys().cloned());
        queues.refresh()
    }
}

impl Queues {
    fn add(&mut self, frontend: &Frontend, route: &Route) {
        let Some(pool) = queued_pool(frontend, route) else { return };
        let pools = self.pools.entry(Arc::clone(&route.service)).or_default();
        pools.insert(*frontend, Arc::clone(pool));
        self.stale.insert(Arc::clone(&route.service));
    }

    fn remove(&mut self, frontend: &Frontend, route: &Route) -> Result<()> {
        let Some(pools) = self.pools.get_mut(&route.service) else { return Ok(()) };
        let Some(pool) = pools.remove(frontend) else { return Ok(()) };
        if pools.is_empty() {
            self.pools.remove(&route.service);
        }
        // The pool's other frontends, if it has any, get a new queue with the next refresh.
        self.stale.insert(Arc::clone(&route.service));
        maps::remove(&mut self.map, &queue_key(&pool))
    }

    fn observe(&mut self, outcomes: &[Outcome], now: Instant) -> Result<()> {
        for Outcome { kind, service, backend, .. } in outcomes {
            let change = match kind {
                OutcomeKind::Opened | OutcomeKind::Found => 1,
                OutcomeKind::Closed => -1,
                _ => continue,
            };
            let key = (Arc::clone(service), *backend);
            match self.open.get(&key).unwrap_or(&0).saturating_add_signed(change) {
                0 => self.open.remove(&key),
                open => self.open.insert(key, open),
            };
            self.stale.insert(Arc::clone(service));
        }
        if now >= self.all_refreshed + FULL_REFRESH_PERIOD {
            self.all_refreshed = now;
            self.stale.extend(self.open.keys().map(|(service, _)| Arc::clone(service)));
        }
        if now < self.refreshed + REFRESH_PERIOD { Ok(()) } else { self.refresh() }
    }

    fn refresh(&mut self) -> Result<()> {
        for service in std::mem::take(&mut self.stale) {
            self.refreshed = Instant::now();
            let pools = self.pools.get(&service).into_iter().flat_map(|pools| pools.values());
            for pool in pools.unique_by(|pool| &pool.id) {
                let open = |backend| self.open.get(&(Arc::clone(&service), backend)).copied();
                let queue = levelling_picks(pool, |backend| open(backend).unwrap_or(0));
                match queue.length {
                    0 => maps::remove(&mut self.map, &queue_key(pool))?,
                    // A pool for which the map has no room keeps to its rotation.
                    _ => drop(maps::insert(&mut self.map, &queue_key(pool), &queue)?),
                }
            }
        }
        Ok(())
    }
}

/// The picks that bring every backend up to the busiest one, the idlest first. A backend's load is
/// its connections for each of its slots.
fn levelling_picks(pool: &Pool, open: impl Fn(Backend) -> u32) -> PickQueue {
    let load = |connections: u32, slots: usize| (u64::from(connections) << 32) / slots as u64;
    let slots = pool.slots().iter().zip(0..=u16::MAX).sorted_unstable();
    let (mut candidates, mut busiest) = (BinaryHeap::new(), 0);
    for (weight, (backend, slot)) in slots.dedup_by_with_count(|one, next| one.0 == next.0) {
        // Ties are broken at random, or short connections would favour the first slots.
        let (open, rank) = (open(*backend), fastrand::u32(..));
        busiest = busiest.max(load(open, weight));
        candidates.push(Reverse((load(open + 1, weight), rank, open + 1, weight, slot)));
    }
    let mut queue = PickQueue::zeroed();
    for place in &mut queue.slots {
        let Some(Reverse((next_load, rank, open, weight, slot))) = candidates.pop() else { break };
        if next_load > busiest {
            break;
        }
        (*place, queue.length) = (slot, queue.length + 1);
        candidates.push(Reverse((load(open + 1, weight), rank, open + 1, weight, slot)));
    }
    queue
}

fn lock(queues: &Mutex<Queues>) -> MutexGuard<'_, Queues> {
    queues.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::Family;
    use crate::plan::samples::{backend, forward_weighted};

    /// The picks, as places in `backends`. Each of these is a weight and a count of connections.
    fn picks(backends: &[(u32, u32)]) -> Vec<usize> {
        let action = forward_weighted(Family::V4, backends.iter().map(|(weight, _)| *weight));
        let place = |of| (1..).position(|pod| backend(Family::V4, pod) == of).unwrap();
        let queue = levelling_picks(action.pool().unwrap(), |of| backends[place(of)].1);
        let slots = &queue.slots[..queue.length as usize];
        slots.iter().map(|slot| place(action.backends()[usize::from(*slot)])).collect()
    }

    #[test]
    fn the_idlest_backend_comes_first_until_all_are_level() {
        assert_eq!(picks(&[(1, 7), (1, 7)]), [0; 0]);
        assert_eq!(picks(&[(1, 30), (1, 30), (1, 0)]), [2; 30]);
        let picks = picks(&[(1, 5), (1, 1), (1, 4)]);
        assert!(picks == [1, 1, 1, 1, 2] || picks == [1, 1, 1, 2, 1], "{picks:?}");
    }

    #[test]
    fn a_heavier_backend_holds_more() {
        assert_eq!(picks(&[(19, 0), (1, 2)]), [0; 38]);
        assert_eq!(picks(&[(19, 56), (1, 0)]), [1; 2]);
    }

    #[test]
    fn a_queue_holds_the_first_picks_of_a_longer_way() {
        assert_eq!(picks(&[(1, 100_000), (1, 0)]), [1; PickQueue::CAPACITY]);
    }

    #[test]
    fn a_tie_favours_nobody() {
        let firsts = (0..200).map(|_| picks(&[(1, 1), (1, 0), (1, 0), (1, 0)])[0]);
        assert_eq!(firsts.unique().count(), 3);
    }
}
