//! Tells a client's retry from a new connection, in bounded memory.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::packet::Attempt;

/// Longer than Linux's longest pause between two SYNs of one connection.
const GENERATION: Duration = Duration::from_secs(70);
/// As many as a hash table of 32,768 places holds.
const GENERATION_SIZE: usize = 28_672;

/// Remembers each attempt for one to two generations after its last packet.
pub(super) struct RetryFilter {
    /// Keyed, since clients choose what is hashed.
    hasher: RandomState,
    current: FxHashSet<u64>,
    previous: FxHashSet<u64>,
    began: Instant,
}

impl RetryFilter {
    pub(super) fn new(now: Instant) -> RetryFilter {
        let (hasher, current, previous) = Default::default();
        RetryFilter { hasher, current, previous, began: now }
    }

    pub(super) fn is_new(&mut self, attempt: &Attempt, now: Instant) -> bool {
        let age = now.duration_since(self.began);
        if age >= GENERATION || self.current.len() >= GENERATION_SIZE {
            self.previous = std::mem::take(&mut self.current);
            self.began = now;
        }
        if age >= 2 * GENERATION {
            self.previous = FxHashSet::default();
        }
        let hash = self.hasher.hash_one(attempt);
        self.current.insert(hash) && !self.previous.contains(&hash)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::Protocol;

    fn attempt(number: usize) -> Attempt {
        let address = ([10, 0, 0, 1], 80).into();
        let sequence = Some((number as u32).to_be_bytes());
        Attempt { protocol: Protocol::Tcp, client: address, destination: address, sequence }
    }

    #[test]
    fn a_client_that_keeps_trying_counts_once_and_again_after_a_long_pause() {
        let start = Instant::now();
        let mut filter = RetryFilter::new(start);
        let mut counted = vec![0, 1, 3, 7, 15, 31, 63, 127, 190, 250, 600, 601];
        counted.retain(|second| filter.is_new(&attempt(1), start + Duration::from_secs(*second)));
        assert_eq!(counted, [0, 600]);
    }

    #[test]
    fn a_flood_is_counted_whole_in_bounded_memory() {
        let now = Instant::now();
        let mut filter = RetryFilter::new(now);
        assert!((0..3 * GENERATION_SIZE).all(|number| filter.is_new(&attempt(number), now)));
        assert!(filter.current.capacity() + filter.previous.capacity() <= 2 * GENERATION_SIZE);
    }
}
