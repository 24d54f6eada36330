//! How many new connections stand behind each one that is tracked.

use std::time::Duration;

const SPARSEST: u32 = 4096;

/// Whether the connection with this key is in a sample of one in `one_in`, a power of two. A
/// sparser sample is part of every denser one. The socket's filter makes the same test.
pub(super) fn is_in_sample(key: u64, one_in: u32) -> bool {
    key & u64::from(one_in - 1) == 0
}

/// What a period's load calls for. It rises at once, and halves at most.
pub(super) fn next_one_in(
    one_in: u32,
    connections: u64,
    period: Duration,
    most_a_second: u32,
    is_overwhelmed: bool,
) -> u32 {
    let load = connections as f64 / period.as_secs_f64() / f64::from(most_a_second);
    let for_load = (load.ceil() as u32).min(SPARSEST).next_power_of_two();
    for_load.max(if is_overwhelmed { one_in * 2 } else { one_in / 2 }).min(SPARSEST)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_rises_with_the_load_and_falls_by_halves() {
        let next = |one_in, connections, is_overwhelmed| {
            next_one_in(one_in, connections, Duration::from_secs(2), 100, is_overwhelmed)
        };
        assert_eq!([0, 200, 201, 900, u64::MAX].map(|it| next(1, it, false)), [1, 1, 2, 8, 4096]);
        assert_eq!([next(8, 0, false), next(8, 0, true), next(4096, 0, true)], [4, 16, 4096]);
    }
}
