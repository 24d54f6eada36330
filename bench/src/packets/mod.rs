//! The packet benchmarks. `docs/performance.md` gives the method.

mod case;
mod churn;
mod figures;
mod generator;
mod measure;
mod summary;
mod tcp;
mod testbed;
mod tracking;
mod udp;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use shunt_lab::{Family, sandbox};

use self::case::{Case, Contender, Load};
use self::figures::{Clock, Row};
use self::testbed::Testbed;
use crate::report::{Progress, Report};

pub use generator::pin;
pub use summary::summary;

pub const NAME: &str = "packets";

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
    /// Compare with this other build of shunt too, in ebpf mode
    #[arg(long, value_name = "PATH", value_parser = |path: &str| std::fs::canonicalize(path))]
    baseline: Option<PathBuf>,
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
    /// Pod links on the node in the `churn` load
    #[arg(long, default_value_t = 250, value_parser = clap::value_parser!(u16).range(4..=2000))]
    links: u16,
    /// How long the `churn` load is measured. `tracking` takes half as long for each rate
    #[arg(long, default_value_t = 10, value_parser = positive::<u64>())]
    churn_seconds: u64,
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

impl Options {
    fn runs_load(&self, load: Load) -> bool {
        self.load.is_empty() || self.load.contains(&load)
    }

    fn runs_contender(&self, contender: Contender) -> bool {
        match contender {
            Contender::KubeProxy => !self.no_peer,
            Contender::Baseline => self.baseline.is_some(),
            _ => true,
        }
    }
}

pub fn run(options: &Options) -> Result<()> {
    let output = &options.output;
    sandbox::enter()?;
    let progress = Progress::start();
    let mut report = Report::new(NAME, &["kube-proxy"])?;
    for family in options.family.map_or(Family::BOTH.into(), |only| vec![only]) {
        progress.say(format_args!("building the labs for {}", family.api_name()));
        time_cases(options, family, &mut report, &progress)?;
        if options.runs_load(Load::Churn) {
            // One at a time: all link changes on a machine wait for one lock.
            for contender in [Contender::Ebpf, Contender::Baseline] {
                if options.runs_contender(contender) {
                    progress.say(format_args!("  {}: {contender}", churn::TITLE));
                    let testbed = Testbed::new(contender, family, options)?;
                    churn::measure(&testbed, &options.size, &mut report)
                        .map_err(|error| testbed.lab.with_logs(error))?;
                }
            }
            report.save(output)?;
        }
    }
    if options.runs_load(Load::Tracking) {
        progress.say(tracking::TITLE);
        tracking::measure(options, options.family.unwrap_or(Family::V4), &mut report)?;
        report.save(output)?;
    }
    println!("{}\n{}", report.figure_tables(), report.target_table());
    println!("JSON and tables are in {}", output.display());
    Ok(())
}

fn time_cases(
    options: &Options,
    family: Family,
    report: &mut Report,
    progress: &Progress,
) -> Result<()> {
    let size = &options.size;
    let mut cases = Case::all(options.baseline.is_some());
    cases.retain(|case| options.runs_load(case.load));
    let contenders = cases.iter().flat_map(|case| case.contenders).copied().unique();
    let contenders = contenders.filter(|&it| options.runs_contender(it));
    let testbeds: Vec<_> = contenders.map(|it| Testbed::new(it, family, options)).try_collect()?;
    for case in cases {
        let row = Row { case, family, size: *size };
        progress.say(format_args!("  {}", row.title()));
        match case.load {
            Load::Connect => (case.contenders.iter().filter_map(|&it| Testbed::of(it, &testbeds)))
                .try_for_each(|it| it.add_services(size.services))?,
            Load::Flows => check_room(&testbeds[0], &case, size.flows)?,
            _ => {}
        }
        let samples = measure::measure(&testbeds, &case, size).with_context(|| row.title())?;
        row.record(report, &samples, options.clock);
        if case.load == Load::Flows {
            let ebpf = Testbed::of(Contender::Ebpf, &testbeds).context("ebpf mode has no lab")?;
            row.record_memory(report, ebpf.lab.proxy.metric("shunt_map_bytes")?);
        }
        report.save(&options.output)?;
    }
    Ok(())
}

/// The labs share the machine's conntrack hash, and must not crowd it.
fn check_room(testbed: &Testbed, case: &Case, flows: usize) -> Result<()> {
    let limit: usize = testbed.lab.node_a.sysctl("net/netfilter/nf_conntrack_max")?.parse()?;
    let nodes = case.contenders.iter().filter(|contender| contender.has_proxy()).count();
    ensure!(
        flows.saturating_mul(nodes) < limit,
        "{nodes} nodes with {flows} flows each pass nf_conntrack_max ({limit}); lower --flows"
    );
    Ok(())
}
