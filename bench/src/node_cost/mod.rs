//! What one node spends on a packet. `docs/direct-forwarding.md` gives the method.

mod sender;
mod testbed;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use clap::ValueEnum;
use itertools::Itertools;
use shunt_lab::{Family, sandbox};

use self::testbed::{Contender, Load, Testbed};
use crate::report::Progress;

#[derive(clap::Args)]
pub struct Options {
    /// Run in this family only
    #[arg(long)]
    family: Option<Family>,
    /// Leave out kube-proxy, and with it the API server
    #[arg(long)]
    no_peer: bool,
    /// Rounds for each contender and load
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..=100))]
    rounds: u16,
    /// Flows in the second load, and in all rounds of the third
    #[arg(long, default_value_t = 50_000, value_parser = clap::value_parser!(u16).range(100..=55_000))]
    flows: u16,
}

pub fn run(options: &Options) -> Result<()> {
    sandbox::enter()?;
    let progress = Progress::start();
    for family in options.family.map_or(Family::BOTH.into(), |only| vec![only]) {
        let mut times = BTreeMap::new();
        for &contender in Contender::value_variants() {
            if contender == Contender::KubeProxy && options.no_peer {
                continue;
            }
            progress.say(format_args!("{}: {contender}", family.api_name()));
            let testbed = Testbed::new(contender, family, options)?;
            let time = |load| testbed.time(load, options).with_context(|| format!("{load:?}"));
            let measured: Result<Vec<_>> = Load::ALL.into_iter().map(time).collect();
            times.insert(contender, measured.map_err(|error| testbed.lab.with_logs(error))?);
        }
        print_table(family, options.flows, times)?;
    }
    Ok(())
}

fn print_table(family: Family, flows: u16, mut times: BTreeMap<Contender, Vec<f64>>) -> Result<()> {
    let baseline = times.remove(&Contender::Nothing).context("there is no baseline")?;
    for row in times.values_mut() {
        row.iter_mut().zip(&baseline).for_each(|(time, baseline)| *time -= baseline);
    }
    let family = family.api_name();
    println!("\n| {family}, ns | One flow | {flows} flows | Each packet a new flow |");
    println!("|---|---|---|---|");
    let peer = times.get(&Contender::KubeProxy);
    for (contender, row) in &times {
        let cells = row.iter().enumerate().map(|(load, time)| match peer {
            Some(peer) if peer != row => format!("{time:.0} ({:.1}×)", peer[load] / time),
            _ => format!("{time:.0}"),
        });
        println!("| {contender} | {} |", cells.format(" | "));
    }
    println!(
        "\nEach is less the sender's and the sink's own {:.0} ns.",
        baseline.iter().format(", ")
    );
    Ok(())
}
