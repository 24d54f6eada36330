//! What one node spends on a packet. `docs/performance.md` gives the method.

mod case;
mod figures;
mod sender;
mod testbed;
mod trial;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use clap::ValueEnum;
use itertools::Itertools;
use shunt_lab::{Family, patience, sandbox};

use self::case::{Contender, Load};
use self::testbed::Testbed;
use self::trial::Trial;
use crate::report::{Progress, Report};

pub use figures::summary;

pub const NAME: &str = "node-cost";

#[derive(clap::Args)]
pub struct Options {
    /// Run in this family only
    #[arg(long)]
    family: Option<Family>,
    /// Run these contenders only
    #[arg(long, value_delimiter = ',')]
    contender: Vec<Contender>,
    /// Run these loads only
    #[arg(long, value_delimiter = ',')]
    load: Vec<Load>,
    /// Rounds for each contender. The load of new flows has at most 10
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..=1000))]
    rounds: u16,
    /// Flows in the second load, and in all rounds of the third
    #[arg(long, default_value_t = 50_000, value_parser = clap::value_parser!(u16).range(200..=55_000))]
    flows: u16,
    /// Go by the sender's CPU time, for a busy machine. The kernel must charge softirqs to it
    #[arg(long)]
    cpu_time: bool,
    /// The folder for the results
    #[arg(long, default_value = "target/bench/node-cost")]
    output: PathBuf,
}

pub fn run(options: &Options) -> Result<()> {
    sandbox::enter()?;
    let progress = Progress::start();
    let mut report = Report::new(NAME, &["kube-proxy"])?;
    let contenders = [vec![Contender::Nothing], chosen(&options.contender)].concat();
    for family in options.family.map_or(Family::BOTH.into(), |only| vec![only]) {
        progress.say(format_args!("building the labs for {}", family.api_name()));
        let build = |it| Testbed::new(it, family, options.flows).with_context(|| it.to_string());
        let testbeds: Vec<_> = contenders.iter().copied().map(build).try_collect()?;
        for load in chosen(&options.load) {
            progress.say(format_args!("  {}", load.title(options.flows.into())));
            let times = measure(&testbeds, load, options)?;
            figures::record(&mut report, (family, load, options.flows.into()), &contenders, &times);
            report.save(&options.output)?;
        }
    }
    println!("{}\n{}", report.figure_tables(), report.target_table());
    println!("JSON and tables are in {}", options.output.display());
    Ok(())
}

/// All, if none was asked for.
fn chosen<T: ValueEnum + PartialEq>(asked: &[T]) -> Vec<T> {
    let all = T::value_variants().iter();
    all.filter(|it| asked.is_empty() || asked.contains(it)).cloned().collect()
}

/// For each testbed, the seconds for a packet in each round. They take turns, in an order that
/// rotates, so that whatever slows the machine down slows them alike.
fn measure(testbeds: &[Testbed], load: Load, options: &Options) -> Result<Vec<Vec<f64>>> {
    let open = |testbed| Trial::open(testbed, load, options).map_err(|it| testbed.blame(it));
    let mut trials: Vec<_> = testbeds.iter().map(open).try_collect()?;
    // All together, or the first one's leases would run out meanwhile.
    let start = Instant::now();
    loop {
        let are_warm: Vec<_> = trials.iter().map(Trial::warm_up).try_collect()?;
        let Some(cold) = are_warm.iter().position(|is_warm| !is_warm) else { break };
        if start.elapsed() > 3 * patience() {
            return Err(testbeds[cold].blame(anyhow!("the flow layer does not take the flows")));
        }
    }
    let count = trials.len();
    for first in 0..trial::turns(load, options) {
        (first..first + count).try_for_each(|turn| trials[turn % count].take_turn())?;
    }
    let finish =
        |(trial, testbed): (Trial, &Testbed)| trial.finish().map_err(|it| testbed.blame(it));
    trials.into_iter().zip(testbeds).map(finish).collect()
}
