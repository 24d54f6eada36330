//! Size classes, which bound the number of rules that pick a slot.
//!
//! The modulus of a draw is part of its rule. So a rule for each count of slots would make long
//! chains, which every change of a large pool would rewrite. Instead all pools of a class try the
//! same falling moduli, until one gives a slot that the pool has.

/// Up to this many slots, each count is a class of its own.
const MAX_EXACT: u32 = 16;
/// The moduli of a larger class, in sixteenths of its limit. Each that is at least a pool's count
/// hits its slots evenly, or misses. The first smaller one always hits, but not the last slots. So
/// those get less than their share, by the chance that all before have missed.
const SIXTEENTHS: [u32; 12] = [16, 16, 16, 16, 14, 12, 10, 8, 7, 6, 5, 4];

/// The most slots that a pool of the class has: up to 16, or a power of four.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SizeClass(pub u32);

impl SizeClass {
    pub(super) fn of(slots: usize) -> SizeClass {
        match slots as u32 {
            slots @ ..=MAX_EXACT => SizeClass(slots),
            slots => SizeClass(1 << slots.next_power_of_two().ilog2().next_multiple_of(2)),
        }
    }

    pub(super) fn is_exact(self) -> bool {
        self.0 <= MAX_EXACT
    }

    /// For a class that is not exact.
    pub(super) fn moduli(self) -> impl Iterator<Item = u32> {
        SIXTEENTHS.into_iter().map(move |sixteenths| self.0 / 16 * sixteenths)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_count_always_hits_and_each_slot_has_its_share_within_a_fifth_of_a_percent() {
        for count in 17..=400_000u32 {
            let (mut undecided, mut first, mut last, mut draws) = (1.0, 0.0, 0.0, 0.0);
            for modulus in SizeClass::of(count as usize).moduli() {
                draws += undecided;
                first += undecided / f64::from(modulus);
                last += if modulus >= count { undecided / f64::from(modulus) } else { 0.0 };
                undecided *= f64::from(modulus.saturating_sub(count)) / f64::from(modulus);
            }
            let [most, least] = [first, last].map(|share| share * f64::from(count));
            assert!(undecided == 0.0 && draws < 4.0, "{count}: {undecided}, {draws}");
            assert!(least > 0.998 && most < 1.002, "{count}: {least} to {most}");
        }
    }
}
