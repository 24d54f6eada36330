//! Turns the rounds of one case into the report's figures and targets.

use shunt_lab::Family;

use super::Size;
use super::case::{AS_FAST, Case, Contender, Load};
use super::generator::Round;
use super::measure::Samples;
use crate::report::{BASELINE, Figure, Goal, Key, Report, Target, Unit};

pub(super) const FAST_SHARE: &str = "On the fast path";
/// The least share of their rates that connections and packets keep when they are tracked.
const TRACKED_CONNECTIONS: f64 = 0.97;
const TRACKED_PACKETS: f64 = 0.99;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Clock {
    /// Elapsed time
    Wall,
    /// The CPU time of the load's thread, which holds up on a busy machine
    Cpu,
}

impl Clock {
    fn seconds_each(self, round: &Round) -> f64 {
        let time = match self {
            Clock::Wall => round.wall,
            Clock::Cpu => round.cpu,
        };
        time.as_secs_f64() / round.delivered as f64
    }
}

/// One case in one family.
pub(super) struct Row {
    pub case: Case,
    pub family: Family,
    pub size: Size,
}

impl Row {
    pub fn record(&self, report: &mut Report, samples: &Samples, judged_by: Clock) {
        for (&contender, rounds) in &samples.rounds {
            let of_proxy = samples.proxy_cpu[&contender];
            for clock in [Clock::Wall, Clock::Cpu] {
                let rounds =
                    rounds.iter().map(|round| clock.seconds_each(round) + of_proxy).collect();
                let key = self.time(contender, clock);
                report.record(Figure { key, unit: Unit::Seconds, rounds, unfinished: false });
            }
            if contender.has_proxy() {
                let measure = format!("Of that, the proxy's own CPU per {}", self.case.load.unit());
                report.record(single(self.key(contender, &measure), Unit::Seconds, of_proxy));
            }
            if matches!(self.case.load, Load::Udp | Load::Flows) {
                let total = |count: fn(&Round) -> u64| rounds.iter().map(count).sum::<u64>() as f64;
                let share = total(|round| round.delivered) / total(|round| round.sent);
                report.record(single(self.key(contender, "Delivered"), Unit::Share, share));
            }
        }
        let key = self.key(Contender::Ebpf, FAST_SHARE);
        report.record(single(key, Unit::Share, samples.fast_share));
        let baseline = samples.rounds.contains_key(&Contender::Baseline);
        let baseline = baseline.then_some((Contender::Baseline, AS_FAST));
        let targets = self.case.targets.iter().copied().chain(baseline);
        report.targets.extend(targets.map(|(other, least)| Target {
            work: format!("{}; against {other}", self.title()),
            subject: self.time(Contender::Ebpf, judged_by),
            goal: Goal::TimesAsFast(least, self.time(other, judged_by)),
        }));
        let least = if self.case.load.connects() { TRACKED_CONNECTIONS } else { TRACKED_PACKETS };
        report.targets.extend(samples.rounds.keys().filter_map(|&untracked| {
            Some(Target {
                work: format!("{}; against {untracked}", self.title()),
                subject: self.time(untracked.tracked()?, judged_by),
                goal: Goal::TimesAsFast(least, self.time(untracked, judged_by)),
            })
        }));
    }

    pub fn record_memory(&self, report: &mut Report, bytes: f64) {
        let subject = self.key(Contender::Ebpf, "Memory of the flow and Service maps");
        let work = format!("{}; the maps' memory", self.title());
        report.record(single(subject.clone(), Unit::Bytes, bytes));
        report.targets.push(Target { work, subject, goal: Goal::Reported });
    }

    pub fn title(&self) -> String {
        let count = match self.case.load {
            Load::Connect => format!(", {} Services", self.size.services),
            Load::Flows if self.case.contenders.contains(&Contender::Baseline) => {
                format!(", {} flows, beside the {BASELINE}", self.size.flows)
            }
            Load::Flows => format!(", {} flows", self.size.flows),
            _ => String::new(),
        };
        format!("{}{count}", self.case)
    }

    fn time(&self, contender: Contender, clock: Clock) -> Key {
        let clock = match clock {
            Clock::Wall => "Time",
            Clock::Cpu => "CPU time",
        };
        self.key(contender, &format!("{clock} per {}", self.case.load.unit()))
    }

    fn key(&self, contender: Contender, measure: &str) -> Key {
        key(&self.title(), self.family, contender, measure)
    }
}

pub(super) fn key(case: &str, family: Family, contender: Contender, measure: &str) -> Key {
    let contender = format!("{} {contender}", family.api_name());
    Key { case: case.into(), size: 1, contender, measure: measure.into() }
}

pub(super) fn single(key: Key, unit: Unit, value: f64) -> Figure {
    Figure { key, unit, rounds: vec![value], unfinished: false }
}
