//! Measures shunt and kube-proxy side by side. `docs/performance.md` gives the method.

mod ejection;
mod node_cost;
mod packets;
mod report;
mod scale;
mod usage;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, Subcommand};

use report::Report;

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench", about, args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    scale: scale::Options,
}

#[derive(Subcommand)]
enum Command {
    /// Measure the speed of packets and connections through a node
    Packets(packets::Options),
    /// Count the connections that fail while one of four backends is silent
    Ejection(ejection::Options),
    /// Measure what one node spends on a packet from a load balancer address to a remote backend
    NodeCost(node_cost::Options),
    /// Summarise a run in docs/performance.md, and copy its figures and charts beside that page
    Publish {
        /// The folder that the run wrote
        #[arg(default_value = scale::OUTPUT)]
        results: PathBuf,
    },
    /// The part of a run that happens in the guest
    #[command(hide = true)]
    InsideGuest { folder: PathBuf },
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    match arguments.command {
        None => scale::run(&arguments.scale),
        Some(Command::Packets(options)) => packets::run(&options),
        Some(Command::Ejection(options)) => ejection::run(&options),
        Some(Command::NodeCost(options)) => node_cost::run(&options),
        Some(Command::Publish { results }) => {
            let report = Report::load(&results)?;
            let summary = match report.name.as_str() {
                packets::NAME => packets::summary,
                ejection::NAME => ejection::summary,
                node_cost::NAME => node_cost::summary,
                _ => scale::summary,
            };
            report.publish("docs".as_ref(), summary)
        }
        Some(Command::InsideGuest { folder }) => scale::run_inside_guest(&folder),
    }
}
