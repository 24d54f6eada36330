//! Puts a contender through its works in a lab.

use std::thread::sleep;
use std::time::Instant;

use anyhow::{Context, Result};
use shunt_lab::Lab;

use super::measure::{self, Contender, Work};
use super::site::Site;
use super::trial::{OutOfTime, Setting, Trial};
use crate::report::Figure;

/// Makes a node track connections, as any node with a firewall does.
const TRACKING: &str = "table ip tracking {
    chain prerouting {
        type filter hook prerouting priority 0; ct state untracked
    }
}";

/// Every work but [`Work::Idle`], on `node_a` of a lab in which no proxy has run.
pub fn alone(
    lab: &Lab,
    setting: &Setting<'_>,
    contender: Contender,
    works: &[Work],
) -> Result<Vec<Figure>> {
    let mut trial = Trial::new(Site::on_node_a(lab)?, setting, contender);
    let mut run = || {
        trial.start()?;
        trial.memory()?;
        if works.contains(&Work::Change) {
            trial.changes()?;
        }
        if works.contains(&Work::Connect) {
            lab.node_b.run_with_input("nft -f -", TRACKING)?;
            trial.connects(&mut Site::on_node_b(lab)?)?;
        }
        if works.contains(&Work::Rolling) {
            trial.rolling_update()?;
        }
        if works.contains(&Work::Restart) {
            trial.restart()?;
        }
        Ok(())
    };
    within_limit(run())
        .map_err(|error| lab.with_logs(error))
        .with_context(|| contender.to_string())?;
    Ok(trial.figures)
}

/// [`Work::Idle`] for one contender or two: it is all waiting, so each node takes one.
pub fn idle(lab: &Lab, setting: &Setting<'_>, contenders: &[Contender]) -> Result<Vec<Figure>> {
    let mut trials = Vec::new();
    for (site, contender) in
        [Site::on_node_a(lab)?, Site::on_node_b(lab)?].into_iter().zip(contenders)
    {
        let mut trial = Trial::new(site, setting, *contender);
        if within_limit(trial.start()).map_err(|error| lab.with_logs(error))? {
            trial.figures.clear();
            // The first check after a write reads legacy tables whole, and is no idle one.
            trial.ask_for_a_check()?;
            trials.push(trial);
        }
    }
    let before: Vec<_> = trials.iter().map(Trial::cpu).collect::<Result<_>>()?;
    let began = Instant::now();
    sleep(setting.effort.idle_time);
    for (trial, before) in trials.iter_mut().zip(before) {
        let used = trial.cpu()?.since(before).total();
        trial.record(measure::IDLE_CPU, used / began.elapsed().as_secs_f64());
    }
    Ok(trials.into_iter().flat_map(|trial| trial.figures).collect())
}

/// False when the contender ran out of time.
fn within_limit(outcome: Result<()>) -> Result<bool> {
    match outcome {
        Err(error) if error.is::<OutOfTime>() => Ok(false),
        outcome => outcome.map(|()| true),
    }
}
