//! Turns the rounds into figures and targets, and those into the manual's table.

use itertools::Itertools;
use shunt_lab::Family;

use super::case::{Contender, Load};
use crate::report::{Figure, Goal, Key, Report, Summary, Target, Unit};

/// The first of `contenders`, and of `times`, is [`Contender::Nothing`].
pub fn record(
    report: &mut Report,
    (family, load, flows): (Family, Load, usize),
    contenders: &[Contender],
    times: &[Vec<f64>],
) {
    let key = |contender: Contender| Key {
        case: family.api_name().into(),
        size: if load == Load::OneFlow { 1 } else { flows },
        contender: contender.to_string(),
        measure: load.title(flows),
    };
    for (&contender, own) in contenders.iter().zip(times) {
        let rounds = match contender {
            Contender::Nothing => own.clone(),
            _ => own.iter().zip(&times[0]).map(|(whole, ends)| whole - ends).collect(),
        };
        report.record(Figure {
            key: key(contender),
            unit: Unit::Seconds,
            rounds,
            unfinished: false,
        });
        report.targets.extend(contender.target(load).map(|times| Target {
            work: format!("{}, {}", load.title(flows), family.api_name()),
            subject: key(contender),
            goal: Goal::TimesAsFast(times, key(Contender::KubeProxy)),
        }));
    }
}

pub fn summary(report: &Report) -> Summary {
    let [nothing, peer] = [Contender::Nothing, Contender::KubeProxy].map(|it| it.to_string());
    let cell = |figure: &Figure| {
        let time = format!("{:.0} ns", figure.value() * 1e9);
        match report.figure(&Key { contender: peer.clone(), ..figure.key.clone() }) {
            Some(peer) if peer.key != figure.key => {
                format!("{time} ({:.1}×)", figure.speedup_over(peer, 0.5))
            }
            _ => time,
        }
    };
    let name = |figure: &Figure| format!("{}, {}", figure.key.contender, figure.key.case);
    let shown = report.figures.iter().filter(|it| it.key.contender != nothing).collect_vec();
    let rows = shown.iter().map(|it| name(it)).unique().map(|row| {
        let cells = shown.iter().filter(|it| name(it) == row).map(|it| cell(it));
        [row.clone()].into_iter().chain(cells).collect()
    });
    let loads = shown.iter().map(|it| it.key.measure.clone()).unique();
    Summary {
        header: ["Node".to_owned()].into_iter().chain(loads).collect(),
        rows: rows.collect(),
        ..Summary::default()
    }
}
