//! Which cases of a scenario the usual run takes. `--full` takes them all.
//!
//! The choice depends only on the scenario's name and the seed, so adding a scenario moves no other.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::Scenario;
use crate::{Family, Mode};

/// The modes of one group write much the same rules, so one of them stands for both.
const GROUPS: [[Mode; 2]; 2] = [Mode::IPTABLES, [Mode::Nftables, Mode::Ebpf]];
/// ipvs mode runs in an emulated guest, at ten times the cost. One scenario in so many gets it.
const IPVS_ONE_IN: usize = 10;

/// The modes to run, each in one family. The families alternate.
pub(super) fn select(scenario: &Scenario, seed: u64) -> Vec<(Mode, Family)> {
    let draw = |purpose: &str, choices: usize| {
        let mut hasher = DefaultHasher::new();
        (seed, &scenario.name, purpose).hash(&mut hasher);
        (hasher.finish() % choices as u64) as usize
    };
    let offered = |modes: &[Mode]| -> Vec<Mode> {
        modes.iter().copied().filter(|mode| scenario.modes.contains(mode)).collect()
    };
    let mut chosen = offered(&scenario.required_modes);
    let mut choose_one = |purpose, modes: &[Mode]| {
        let is_covered = modes.iter().any(|mode| chosen.contains(mode));
        if !scenario.is_costly && !modes.is_empty() && !is_covered {
            chosen.push(modes[draw(purpose, modes.len())]);
        }
    };

    let outside_guest = offered(&Mode::WITHOUT_IPVS);
    if scenario.needs_guest || outside_guest.is_empty() {
        choose_one("guest", &scenario.modes);
    } else {
        if outside_guest.len() <= 2 {
            // A scenario that names so few modes is about each of them.
            outside_guest.iter().for_each(|&mode| choose_one("named", &[mode]));
        } else {
            choose_one("iptables", &offered(&GROUPS[0]));
            choose_one("nftables", &offered(&GROUPS[1]));
        }
        if draw("ipvs", IPVS_ONE_IN) == 0 {
            choose_one("ipvs", &offered(&[Mode::Ipvs]));
        }
    }
    let families = scenario.families.iter().copied().cycle();
    chosen.into_iter().zip(families.skip(draw("family", scenario.families.len()))).collect()
}

#[cfg(test)]
mod tests {
    use itertools::{Itertools, iproduct};

    use super::*;

    const COUNT: usize = 1000;

    fn selections(shape: impl Fn(Scenario) -> Scenario) -> Vec<Vec<(Mode, Family)>> {
        let scenario = |n| Scenario::new(&format!("scenarios::topic::number_{n}"), |_| Ok(()));
        (0..COUNT).map(|n| select(&shape(scenario(n)), 1)).collect()
    }

    fn modes(selection: &[(Mode, Family)]) -> Vec<Mode> {
        selection.iter().map(|(mode, _)| *mode).collect()
    }

    #[test]
    fn a_scenario_runs_once_in_each_group_and_in_both_families() {
        for selection in selections(|it| it) {
            for group in GROUPS {
                assert_eq!(selection.iter().filter(|(mode, _)| group.contains(mode)).count(), 1);
            }
            assert_ne!(selection[0].1, selection[1].1);
        }
    }

    #[test]
    fn every_mode_and_family_gets_its_share() {
        let all = selections(|it| it).concat();
        for case in iproduct!(Mode::ALL, Family::BOTH) {
            let share = COUNT / 2 / if case.0 == Mode::Ipvs { IPVS_ONE_IN } else { 2 };
            let count = all.iter().filter(|it| **it == case).count();
            assert!(count.abs_diff(share) < share / 3, "{case:?} has {count}, not about {share}");
        }
    }

    #[test]
    fn every_scenario_runs_and_only_where_it_can() {
        for (offered, family) in iproduct!(Mode::ALL.into_iter().powerset().skip(1), Family::BOTH) {
            for selection in selections(|it| it.modes(&offered).family(family)) {
                assert!(
                    !selection.is_empty() && selection.iter().map(|it| it.0 as u8).all_unique()
                );
                assert!(selection.iter().all(|it| offered.contains(&it.0) && it.1 == family));
            }
        }
    }

    #[test]
    fn a_required_mode_always_runs_and_stands_for_its_group() {
        for selection in selections(|it| it.always_in(&[Mode::Ebpf, Mode::Ipvs])) {
            let modes = modes(&selection);
            assert!(modes.contains(&Mode::Ebpf) && modes.contains(&Mode::Ipvs));
            assert!(!modes.contains(&Mode::Nftables));
        }
    }

    #[test]
    fn a_costly_scenario_runs_only_where_it_asks_to() {
        assert!(selections(Scenario::costly).iter().all(Vec::is_empty));
        for selection in selections(|it| it.costly().always_in(&[Mode::Ebpf])) {
            assert_eq!(modes(&selection), [Mode::Ebpf]);
        }
    }

    #[test]
    fn a_scenario_of_two_modes_runs_in_both() {
        for selection in selections(|it| it.modes(&[Mode::Nftables, Mode::Ebpf])) {
            assert_eq!(modes(&selection), [Mode::Nftables, Mode::Ebpf]);
        }
    }

    #[test]
    fn a_scenario_for_the_guest_runs_once() {
        assert!(selections(Scenario::in_guest).iter().all(|selection| selection.len() == 1));
    }

    #[test]
    fn the_choice_repeats_and_another_seed_changes_it() {
        assert_eq!(selections(|it| it), selections(|it| it));
        let scenario = Scenario::new("scenarios::topic::one", |_| Ok(()));
        assert!(!(1..20).map(|seed| select(&scenario, seed)).all_equal());
    }
}
