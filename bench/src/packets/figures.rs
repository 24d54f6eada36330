//! Turns the rounds of one work into the report's figures and targets.

use shunt_lab::Family;

use super::Size;
use super::generator::Round;
use super::measure::Samples;
use super::work::{Contender, Load, Work};
use crate::report::{Figure, Goal, Key, Report, Target, Unit};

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

/// One work in one family.
pub(super) struct Row {
    pub work: Work,
    pub family: Family,
    pub size: Size,
}

impl Row {
    pub fn record(&self, report: &mut Report, samples: &Samples, judged_by: Clock) {
        for (&contender, rounds) in &samples.rounds {
            for clock in [Clock::Wall, Clock::Cpu] {
                let rounds = rounds.iter().map(|round| clock.seconds_each(round)).collect();
                let key = self.time(contender, clock);
                report.record(Figure { key, unit: Unit::Seconds, rounds, unfinished: false });
            }
            if matches!(self.work.load, Load::Udp | Load::Flows) {
                let total = |count: fn(&Round) -> u64| rounds.iter().map(count).sum::<u64>() as f64;
                let share = total(|round| round.delivered) / total(|round| round.sent);
                report.record(single(self.key(contender, "Delivered"), Unit::Share, share));
            }
        }
        let key = self.key(Contender::Ebpf, "On the fast path");
        report.record(single(key, Unit::Share, samples.fast_share));
        report.targets.extend(self.work.targets.iter().map(|&(other, least)| Target {
            work: format!("{}; against {other}", self.title()),
            subject: self.time(Contender::Ebpf, judged_by),
            goal: Goal::TimesAsFast(least, self.time(other, judged_by)),
        }));
    }

    pub fn record_memory(&self, report: &mut Report, bytes: f64) {
        let subject = self.key(Contender::Ebpf, "Memory of the flow and Service maps");
        let work = format!("{}; the maps' memory", self.title());
        report.record(single(subject.clone(), Unit::Bytes, bytes));
        report.targets.push(Target { work, subject, goal: Goal::Reported });
    }

    pub fn title(&self) -> String {
        let count = match self.work.load {
            Load::Connect => format!(", {} Services", self.size.services),
            Load::Flows => format!(", {} flows", self.size.flows),
            _ => String::new(),
        };
        format!("{}{count}", self.work)
    }

    fn time(&self, contender: Contender, clock: Clock) -> Key {
        let clock = match clock {
            Clock::Wall => "Time",
            Clock::Cpu => "CPU time",
        };
        self.key(contender, &format!("{clock} per {}", self.work.load.unit()))
    }

    fn key(&self, contender: Contender, measure: &str) -> Key {
        let contender = format!("{} {contender}", self.family.api_name());
        Key { case: self.title(), size: 1, contender, measure: measure.into() }
    }
}

fn single(key: Key, unit: Unit, value: f64) -> Figure {
    Figure { key, unit, rounds: vec![value], unfinished: false }
}
