//! Which trials a run makes.

pub mod parts;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use itertools::{Itertools, iproduct};
use shunt_lab::Mode;

use self::parts::{Entry, Part};
use super::measure::{Contender, Program, Server, Step, Work};
use super::recent_lists;
use super::trial::Budget;
use super::workload::Workload;

/// A hundred kube-proxies with more Services would not fit in a small machine's memory.
const LARGEST_FLEET_SIZE: usize = 500;

/// With no option, the run takes every figure that a target needs.
#[derive(clap::Args)]
pub struct Options {
    /// Every contender through every work at every size, three times over: hours
    #[arg(long, conflicts_with = "tiny")]
    full: bool,
    /// A few Services and no guest, to check that the harness works
    #[arg(long)]
    tiny: bool,
    /// Only these parts of the default run
    #[arg(long, value_delimiter = ',', conflicts_with_all = ["full", "tiny", "size"])]
    part: Vec<Part>,
    /// Use the mock API server throughout, which leaves out ipvs mode and the fleet
    #[arg(long)]
    mock: bool,
    /// Only these workloads
    #[arg(long, value_delimiter = ',')]
    workload: Vec<Workload>,
    /// These sizes, with every contender and work that no other option leaves out
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u64).range(1..))]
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
    /// How often to make each trial [default: 3 for the headline figures and with --full, else 1]
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: Option<u8>,
    /// Seconds after which a contender is stopped [default: 60, and 40 for kube-proxy; with --full, 900]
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
        let seconds = Duration::from_secs;
        let usual = Budget {
            limit: seconds(60),
            peer_limit: seconds(40),
            changes: 100,
            changes_time: seconds(1),
            connects: 150,
            rolling_time: seconds(4),
            // The proxies check their rules every 30 seconds.
            idle_time: seconds(30),
            phase: seconds(3),
            rest: seconds(4),
            fleet: 100,
        };
        let budget = match self {
            Options { tiny: true, .. } => Budget {
                peer_limit: usual.limit,
                changes: 3,
                connects: 3,
                rolling_time: Duration::from_millis(200),
                idle_time: Duration::from_millis(200),
                phase: Duration::from_millis(200),
                rest: Duration::ZERO,
                fleet: 2,
                ..usual
            },
            Options { full: true, .. } => Budget {
                limit: seconds(900),
                peer_limit: seconds(900),
                changes: 300,
                changes_time: seconds(60),
                connects: 500,
                rolling_time: seconds(30),
                idle_time: seconds(120),
                phase: seconds(40),
                ..usual
            },
            _ => usual,
        };
        let limit = self.limit.map(|limit| seconds(limit.into()));
        limit.map_or(budget, |limit| Budget { limit, peer_limit: limit, ..budget })
    }

    /// The server of the steps that are meant for the real one.
    pub fn server(&self) -> Server {
        if self.mock { Server::Mock } else { Server::Real }
    }

    pub fn rounds(&self, step: Step) -> u8 {
        let is_headline = self.size.is_empty() && parts::HEADLINE.contains(&step);
        self.rounds.unwrap_or(if self.full || is_headline { 3 } else { 1 })
    }

    pub fn steps(&self) -> Result<Vec<Step>> {
        let steps = self.entries().iter().map(|entry| entry.step).unique().collect_vec();
        ensure!(!steps.is_empty(), "these options leave nothing to measure");
        for Step { workload, size, .. } in &steps {
            let most = workload.largest_size();
            ensure!(*size <= most, "the size of \"{}\" is at most {most}", workload.title());
        }
        Ok(steps)
    }

    /// Each contender's works, in the order in which they run.
    pub fn trials(&self, step: Step, round: u8) -> Vec<(Contender, Vec<Work>)> {
        let entries = self.entries();
        let repeats_all = round == 0 || self.full || self.rounds.is_some();
        let trials = Contender::all().map(|contender| {
            let works = Work::value_variants().iter().copied().filter(|&work| {
                entries.contains(&Entry { step, contender, work })
                    && (repeats_all || matches!(work, Work::Start | Work::Change))
            });
            (contender, works.collect_vec())
        });
        trials.filter(|(_, works)| !works.is_empty()).collect()
    }

    fn entries(&self) -> Vec<Entry> {
        let mut entries = match self {
            Options { tiny: true, .. } => parts::tiny(),
            _ if !self.size.is_empty() => {
                let workloads =
                    if self.workload.is_empty() { &[Workload::Plain] } else { &self.workload[..] };
                let steps = iproduct!(workloads, &self.size);
                let all =
                    steps.flat_map(|(it, size)| parts::everything(Step::real(*it, *size as usize)));
                all.filter(|it| it.work != Work::Fleet || self.work.contains(&it.work)).collect()
            }
            Options { full: true, .. } => parts::full(),
            _ => (Part::value_variants().iter())
                .filter(|part| allows(&self.part, part))
                .flat_map(|part| part.entries())
                .collect(),
        };
        if self.mock {
            entries.iter_mut().for_each(|entry| entry.step.server = Server::Mock);
        }
        entries.retain(|entry| self.asks_for(entry) && is_possible(entry));
        entries
    }

    fn asks_for(&self, Entry { step, contender, work }: &Entry) -> bool {
        allows(&self.workload, &step.workload)
            && allows(&self.mode, &contender.mode)
            && allows(&self.program, &contender.program)
            && allows(&self.work, work)
            && (contender.program != Program::Baseline || self.baseline.is_some())
            && !(contender.mode == Mode::Ipvs && self.no_guest)
    }
}

fn allows<T: PartialEq>(filter: &[T], value: &T) -> bool {
    filter.is_empty() || filter.contains(value)
}

fn is_possible(&Entry { step, contender, work }: &Entry) -> bool {
    let Step { workload, size, server } = step;
    let is_in_guest = contender.mode == Mode::Ipvs;
    let fits_the_work = match work {
        Work::Churn => workload == Workload::Big,
        Work::Neighbour => !is_in_guest && contender.mode != Mode::IptablesLegacy,
        Work::Compile => workload == Workload::Plain && contender.program == Program::Shunt,
        Work::Fleet => {
            matches!(workload, Workload::Plain | Workload::LongTailNoAffinity)
                && size <= LARGEST_FLEET_SIZE
                && server == Server::Real
        }
        _ => true,
    };
    let fits_the_guest =
        server == Server::Real && contender.program != Program::Baseline && !work.runs_apart();
    fits_the_work && (!is_in_guest || fits_the_guest) && !recent_lists::forbid(step, contender)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::super::{measure, targets};
    use super::*;
    use crate::report::Goal;

    fn entries(line: &str) -> Vec<Entry> {
        crate::Arguments::parse_from(line.split(' ')).scale.entries()
    }

    #[test]
    fn the_default_run_has_a_trial_for_both_sides_of_every_target() {
        let keys = entries("bench").into_iter().map(|it| measure::START.key(it.step, it.contender));
        let trials = keys.map(|key| (key.case, key.size, key.contender)).collect_vec();
        for target in targets::all(Server::Real) {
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

    #[test]
    fn no_options_give_the_long_tail_with_affinity_to_a_list_for_each_backend() {
        for options in ["", " --full", " --mock", " --workload=long-tail --size=5000"] {
            let all = entries(&format!("bench --baseline=/{options}"));
            let long_tail = all.iter().filter(|it| it.step.workload == Workload::LongTail);
            let in_iptables = long_tail.filter(|it| Mode::IPTABLES.contains(&it.contender.mode));
            let programs = in_iptables.map(|it| it.contender.program).dedup().collect_vec();
            assert_eq!(programs, [Program::Shunt], "{options}");
        }
    }
}
