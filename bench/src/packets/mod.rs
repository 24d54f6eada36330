//! The packet benchmarks. `docs/performance.md` gives the method.

mod figures;
mod generator;
mod measure;
mod site;
mod tcp;
mod udp;
mod work;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use shunt_lab::{Family, sandbox};

use self::figures::{Clock, Row};
use self::site::Site;
use self::work::{Contender, Load, Work};
use crate::report::{Progress, Report};

#[derive(clap::Args)]
pub struct Options {
    /// Run these loads only
    #[arg(long, value_delimiter = ',')]
    load: Vec<Load>,
    /// Run in this family only
    #[arg(long)]
    family: Option<Family>,
    /// Leave out kube-proxy, and with it the API server
    #[arg(long)]
    no_peer: bool,
    /// What the targets are judged by. The figures have both
    #[arg(long, default_value = "wall")]
    clock: Clock,
    /// The folder for the results
    #[arg(long, default_value = "target/bench/packets")]
    output: PathBuf,
    #[command(flatten)]
    size: Size,
}

#[derive(Clone, Copy, clap::Args)]
struct Size {
    /// Rounds for each contender in each row
    #[arg(long, default_value_t = 60, value_parser = positive::<usize>())]
    rounds: usize,
    /// The length of a round
    #[arg(long, default_value_t = 10, value_parser = positive::<u64>())]
    round_ms: u64,
    /// Concurrent flows in the `flows` load
    #[arg(long, default_value_t = 100_000, value_parser = positive::<usize>())]
    flows: usize,
    /// Services in the `connect` load
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u16).range(1..=60_000))]
    services: u16,
    /// Run the proxy on the remote pod's node too
    #[arg(long)]
    both_nodes: bool,
}

fn positive<T: TryFrom<u64>>() -> clap::builder::RangedU64ValueParser<T> {
    clap::builder::RangedU64ValueParser::new().range(1..)
}

impl Size {
    fn round(&self) -> Duration {
        Duration::from_millis(self.round_ms)
    }
}

pub fn run(options: &Options) -> Result<()> {
    let Options { load: loads, size, output, .. } = options;
    sandbox::enter()?;
    let progress = Progress::start();
    let mut report = Report::new("packets", &["kube-proxy"])?;
    let mut works = Work::all();
    works.retain(|work| loads.is_empty() || loads.contains(&work.load));
    for family in options.family.map_or(Family::BOTH.into(), |only| vec![only]) {
        progress.say(format_args!("building the labs for {}", family.api_name()));
        let contenders = works.iter().flat_map(Work::contenders).unique();
        let contenders = contenders.filter(|it| !options.no_peer || **it != Contender::KubeProxy);
        let nodes = 1 + usize::from(size.both_nodes);
        let sites: Vec<_> = contenders.map(|&it| Site::new(it, family, nodes)).try_collect()?;
        for &work in &works {
            let row = Row { work, family, size: *size };
            progress.say(format_args!("  {}", row.title()));
            match work.load {
                Load::Connect => sites.iter().try_for_each(|it| it.add_services(size.services))?,
                Load::Flows => check_room(&sites[0], &work, size.flows)?,
                _ => {}
            }
            let samples = measure::measure(&sites, &work, size).with_context(|| row.title())?;
            row.record(&mut report, &samples, options.clock);
            if work.load == Load::Flows {
                let proxy =
                    &Site::of(Contender::Ebpf, &sites).context("ebpf mode has no lab")?.lab.proxy;
                row.record_memory(&mut report, proxy.metric("shunt_map_bytes")?);
            }
            report.save(output)?;
        }
    }
    println!("{}\n{}", report.figure_tables(), report.target_table());
    println!("JSON and tables are in {}", output.display());
    Ok(())
}

/// The labs share the machine's conntrack hash, and must not crowd it.
fn check_room(site: &Site, work: &Work, flows: usize) -> Result<()> {
    let limit: usize = site.lab.node_a.sysctl("net/netfilter/nf_conntrack_max")?.parse()?;
    let nodes = work.contenders().iter().filter(|contender| contender.has_proxy()).count();
    ensure!(
        flows.saturating_mul(nodes) < limit,
        "{nodes} nodes with {flows} flows each pass nf_conntrack_max ({limit}); lower --flows"
    );
    Ok(())
}
