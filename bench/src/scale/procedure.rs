//! The order of the measurements in one trial.

use std::thread::sleep;
use std::time::Instant;

use anyhow::{Context, Result};
use shunt_lab::{Lab, Mode};

use super::background::repeating;
use super::measure::{self, Contender, Work};
use super::neighbour::Neighbour;
use super::node::TestNode;
use super::trial::{Conditions, OutOfTime, Trial};
use super::{pure, recent_lists};
use crate::report::Figure;

/// Makes a node track connections, as any node with a firewall does.
const TRACKING: &str = "table inet tracking {
    chain prerouting {
        type filter hook prerouting priority 0; ct state untracked
    }
}";

/// The works that share a node, on `node_a` of a lab in which no proxy has run. `figures` gets
/// what was measured, even if a later work fails.
pub fn run_works(
    lab: &Lab,
    conditions: &Conditions<'_>,
    contender: Contender,
    works: &[Work],
    figures: &mut Vec<Figure>,
) -> Result<()> {
    recent_lists::check(lab, conditions, contender)?;
    let mut trial = Trial::new(TestNode::on_node_a(lab)?, conditions, contender);
    let outcome = trial.start().and_then(|()| {
        works.iter().try_for_each(|work| match work {
            Work::Change => trial.changes(),
            Work::Connect => {
                lab.node_b.run_with_input("nft -f -", TRACKING)?;
                trial.connects(&mut TestNode::on_node_b(lab)?)?;
                trial.count_rules()
            }
            Work::Rolling => trial.rolling_update(),
            Work::Churn => trial.churn(),
            Work::Paced => trial.paced_rolling_update(),
            Work::Neighbour => trial.changes_beside_a_neighbour(),
            Work::Restart => trial.restart(),
            Work::CleanUp => trial.clean_up(),
            Work::Compile => {
                pure::figures(conditions.step, contender).map(|it| trial.figures.extend(it))
            }
            Work::Start | Work::Idle | Work::Fleet => Ok(()),
        })
    });
    figures.append(&mut trial.figures);
    let outcome = within_limit(outcome).map_err(|error| lab.with_logs(error));
    outcome.map(drop).with_context(|| contender.to_string())
}

/// [`Work::Idle`]: each contender on a quiet node of its lab, and on another beside a neighbour.
/// They use next to no CPU, so all are measured at once.
pub fn run_idle(
    labs: &[(Contender, Lab)],
    conditions: &Conditions<'_>,
    figures: &mut Vec<Figure>,
) -> Result<()> {
    let (mut trials, mut neighbours) = (Vec::new(), Vec::new());
    for (contender, lab) in labs {
        recent_lists::check(lab, conditions, *contender)?;
        let mut nodes = vec![(measure::IDLE_CPU, TestNode::on_node_a(lab)?)];
        if contender.mode != Mode::IptablesLegacy {
            nodes.push((measure::NEIGHBOUR_CPU, TestNode::on_node_b(lab)?));
            neighbours.push(Neighbour::on(&lab.node_b)?);
        }
        for (measure, node) in nodes {
            let mut trial = Trial::new(node, conditions, *contender);
            if within_limit(trial.start_to_traffic()).map_err(|error| lab.with_logs(error))? {
                trial.settle()?;
                // The first check after a write reads the legacy tables whole, so it is not measured.
                trial.ask_for_a_check()?;
                trials.push((measure, trial));
            }
        }
    }
    let commit = |_| neighbours.iter_mut().try_for_each(Neighbour::commit);
    let idle = || {
        let before: Vec<_> = trials.iter().map(|(_, trial)| trial.cpu()).collect::<Result<_>>()?;
        let began = Instant::now();
        sleep(conditions.budget.idle_time);
        for ((measure, trial), before) in trials.iter().zip(before) {
            let cores = trial.cpu()?.since(before).total() / began.elapsed().as_secs_f64();
            figures.push(measure.figure(conditions.step, trial.contender, cores));
        }
        Ok(())
    };
    repeating(Neighbour::PERIOD, commit, idle).map(drop)
}

/// False when the contender ran out of time.
fn within_limit(outcome: Result<()>) -> Result<bool> {
    match outcome {
        Err(error) if error.is::<OutOfTime>() => Ok(false),
        outcome => outcome.map(|()| true),
    }
}
