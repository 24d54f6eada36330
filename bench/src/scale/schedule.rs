//! Which trials a run makes.

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use itertools::{Itertools, iproduct};
use shunt_lab::Mode;

use super::measure::{Contender, Program, Step, Work};
use super::trial::Budget;
use super::workload::Workload;

const MOST_SERVICES: u64 = 11_000;

/// With no option, the run takes every figure that a target needs, in under ten minutes.
#[derive(clap::Args)]
pub struct Options {
    /// Every contender through every work at every size, three times over: hours
    #[arg(long, conflicts_with = "tiny")]
    full: bool,
    /// A few Services and no guest, to check that the harness works
    #[arg(long)]
    tiny: bool,
    /// Only these workloads
    #[arg(long, value_delimiter = ',')]
    workload: Vec<Workload>,
    /// These sizes, with every contender and work that no other option leaves out
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u64).range(1..=MOST_SERVICES))]
    size: Vec<u64>,
    /// Only these modes
    #[arg(long, value_delimiter = ',')]
    mode: Vec<Mode>,
    /// Only these programs
    #[arg(long, value_delimiter = ',')]
    program: Vec<Program>,
    /// Compare with this other build of shunt too, in every mode but ipvs
    #[arg(long, value_name = "PATH", value_parser = |path: &str| std::fs::canonicalize(path))]
    pub baseline: Option<PathBuf>,
    /// Only these works
    #[arg(long, value_delimiter = ',')]
    work: Vec<Work>,
    /// Leave out ipvs mode, which runs in the guest
    #[arg(long)]
    no_guest: bool,
    /// How often to make each trial [default: 1; with --full, 3]
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: Option<u8>,
    /// Seconds after which a contender is stopped [default: 120; with --full, 900]
    #[arg(long)]
    limit: Option<u32>,
    /// The folder for JSON, tables and charts
    #[arg(long, default_value = super::OUTPUT)]
    pub output: PathBuf,
    /// Keep the figures in that folder which this run does not take again
    #[arg(long)]
    pub merge: bool,
}

impl Options {
    pub fn budget(&self) -> Budget {
        let (limit, changes, changes_time, connects, rolling_time, idle_time) = match self {
            Options { tiny: true, .. } => (120, 3, 0, 3, 1, 1),
            Options { full: true, .. } => (900, 300, 60, 500, 30, 120),
            // The proxies check their rules every 30 seconds.
            _ => (120, 100, 2, 150, 8, 30),
        };
        Budget {
            limit: Duration::from_secs(self.limit.unwrap_or(limit).into()),
            changes,
            changes_time: Duration::from_secs(changes_time),
            connects,
            rolling_time: Duration::from_secs(rolling_time),
            idle_time: Duration::from_secs(idle_time),
        }
    }

    pub fn rounds(&self) -> u8 {
        self.rounds.unwrap_or(if self.full { 3 } else { 1 })
    }

    /// In the order that asks the least writing of the API server.
    pub fn steps(&self) -> Vec<Step> {
        let sizes = |workload| match workload {
            _ if !self.size.is_empty() => self.size.iter().map(|size| *size as usize).collect(),
            Workload::Big if self.tiny => vec![150],
            Workload::Plain if self.tiny => vec![10, 20],
            Workload::Mix if self.tiny => vec![20],
            Workload::Balanced if self.tiny => vec![60],
            Workload::Big | Workload::Balanced => vec![5000],
            _ if self.full => vec![100, 300, 1000, 2500, 5000, 10_000],
            Workload::Plain => vec![100, 1000, 5000, 10_000],
            Workload::Mix => vec![1000, 10_000],
        };
        let workloads = match (self.workload.as_slice(), self.size.is_empty()) {
            ([], true) => Workload::value_variants(),
            ([], false) => &[Workload::Plain],
            (chosen, _) => chosen,
        };
        let steps = workloads.iter().flat_map(|&w| iproduct!([w], sizes(w)));
        let steps = steps.map(|(workload, size)| Step { workload, size });
        let order = |step: &Step| (step.workload != Workload::Big, step.size, step.workload as u8);
        steps.sorted_by_key(order).filter(|step| !self.trials(*step).is_empty()).collect()
    }

    pub fn trials(&self, step: Step) -> Vec<(Contender, Vec<Work>)> {
        let contenders = Contender::all().filter(|contender| {
            (self.mode.is_empty() || self.mode.contains(&contender.mode))
                && (self.program.is_empty() || self.program.contains(&contender.program))
                && (contender.program != Program::Baseline
                    || self.baseline.is_some() && contender.mode != Mode::Ipvs)
                && !(contender.mode == Mode::Ipvs && (self.tiny || self.no_guest))
        });
        let trials = contenders.map(|contender| {
            let mut works = match self {
                Options { tiny: true, .. } => tiny(step, contender),
                _ if self.full || !self.size.is_empty() => Work::value_variants().into(),
                _ => usual(step, contender),
            };
            works.retain(|work| self.work.is_empty() || self.work.contains(work));
            (contender, works)
        });
        trials.filter(|(_, works)| !works.is_empty()).collect()
    }
}

/// What the targets need, and whatever else is quick.
fn usual(step: Step, contender: Contender) -> Vec<Work> {
    use Mode::{Ebpf, Iptables, IptablesLegacy, Ipvs, Nftables};
    use Program::{Baseline, KubeProxy, Shunt};
    use Work::{Change, Connect, Idle, Restart, Rolling, Start};
    use Workload::{Balanced, Big, Mix, Plain};
    match (step.workload, step.size, contender.program, contender.mode) {
        (Plain, 1000, _, Ipvs) => vec![Start, Change],
        (_, _, _, Ipvs) | (Balanced, _, KubeProxy, _) => vec![],
        (Plain, 1000, KubeProxy, Iptables) => vec![Start, Change, Connect],
        (Plain, 1000, _, _) => vec![Start, Change, Connect, Restart],
        (Plain, 100, _, _) | (Big, _, Shunt | Baseline, _) => vec![Start, Change],
        (_, _, KubeProxy, Iptables) | (_, 10_000, KubeProxy, _) => vec![],
        (Plain, 5000, Shunt | Baseline, _) => vec![Start, Change, Connect, Restart],
        (Plain, 10_000, _, Nftables | Ebpf) => vec![Start, Change, Connect, Rolling, Idle],
        (Plain, 10_000, _, Iptables | IptablesLegacy) => vec![Start, Change, Idle],
        (Plain | Big | Balanced, ..) => vec![Start, Change],
        (Mix, ..) => vec![Start],
    }
}

fn tiny(step: Step, contender: Contender) -> Vec<Work> {
    match (step.workload, step.size, contender.mode) {
        (Workload::Plain, 10, Mode::Nftables) => Work::value_variants().into(),
        (Workload::Plain, 20, _) if !contender.is_peer() => vec![Work::Start],
        (Workload::Mix | Workload::Big | Workload::Balanced, _, Mode::Nftables)
            if !contender.is_peer() =>
        {
            vec![Work::Change]
        }
        _ => vec![],
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::super::{measure, targets};
    use super::*;
    use crate::report::Goal;

    #[test]
    fn the_default_run_has_a_trial_for_both_sides_of_every_target() {
        let options = crate::Arguments::parse_from(["bench"]).scale;
        let trials = options.steps().into_iter().flat_map(|step| {
            let contenders = options.trials(step).into_iter().map(|(contender, _)| contender);
            contenders.map(move |contender| measure::START.key(step, contender))
        });
        let trials = trials.map(|key| (key.case, key.size, key.contender)).collect_vec();
        for target in targets::all() {
            let other = match target.goal {
                Goal::TimesBelow(_, key)
                | Goal::AtMostTimes(_, key)
                | Goal::TimesAsFast(_, key) => Some(key),
                Goal::Under(_) | Goal::AtLeast(_) | Goal::Reported => None,
            };
            for key in other.into_iter().chain([target.subject]) {
                assert!(trials.contains(&(key.case, key.size, key.contender)), "{}", target.work);
            }
        }
    }
}
