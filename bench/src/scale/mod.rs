//! Cost against the size of the cluster: starts, changes, CPU, memory and connects.

mod background;
mod cluster;
mod fleet;
mod guest;
mod measure;
mod neighbour;
mod node;
mod procedure;
mod pure;
mod recent_lists;
mod schedule;
mod summary;
mod targets;
mod trial;
mod workload;

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use itertools::Itertools;
use shunt_lab::guest::{Guest, GuestKernel};
use shunt_lab::{Family, Lab, Launch, Mode, Program, Setup, Source, sandbox};

use self::cluster::Cluster;
use self::measure::{Contender, Server, Step, Work};
use self::trial::Conditions;
use crate::report::{Figure, Progress, Report};
use crate::usage;

pub use guest::run_inside as run_inside_guest;
pub use schedule::Options;
pub use summary::summary;

pub const OUTPUT: &str = "target/bench/scale";
const GUEST_KERNEL: GuestKernel = GuestKernel::V6_1;

pub fn run(options: &Options) -> Result<()> {
    let steps = options.steps()?;
    let mut contenders = steps.iter().flat_map(|step| options.trials(*step, 0));
    if contenders.any(|(contender, _)| contender.mode == Mode::Ipvs) {
        // The guest is downloaded now, since the sandbox has no network.
        Guest::prepare(GUEST_KERNEL)?;
    }
    sandbox::enter()?;

    let mut run = Run::begin(options, &steps)?;
    let mut real = None;
    for (number, step) in steps.iter().enumerate() {
        run.progress.say(format_args!("step {} of {}. {step}", number + 1, steps.len()));
        let outcome = match (step.server, &mut real) {
            (Server::Mock, _) => run.step(*step, &mut Cluster::mock()),
            (Server::Real, Some(cluster)) => run.step(*step, cluster),
            (Server::Real, None) => {
                start_api_server().and_then(|it| run.step(*step, real.insert(it)))
            }
        };
        run.note(outcome);
    }

    let report = run.save()?;
    println!("{}\n{}", report.figure_tables(), report.target_table());
    println!("JSON, tables and charts are in {}", options.output.display());
    ensure!(run.failures == 0, "{} trials failed, as printed above", run.failures);
    Ok(())
}

fn start_api_server() -> Result<Cluster> {
    let lab = empty_lab(Source::Api)?;
    let api = lab.api()?;
    let local = SocketAddr::new(Family::V4.loopback(), api.address(Family::V4).port());
    let cluster = Cluster::connect(api.host(), local, Vec::new())?;
    cluster.create_namespaces()?;
    Ok(cluster)
}

struct Run<'a> {
    options: &'a Options,
    progress: Progress,
    report: Report,
    /// From the run that this one is merged into.
    earlier: Vec<Figure>,
    failures: usize,
}

impl<'a> Run<'a> {
    fn begin(options: &'a Options, steps: &[Step]) -> Result<Run<'a>> {
        let mut report = Report::new("scale", &["kube-proxy", "iptables", "nft"])?;
        report.targets = targets::all(options.server());
        if options.baseline.is_some() {
            report.targets.extend(targets::against_baseline(steps));
        }
        let mut earlier = Vec::new();
        if options.merge && Report::is_in(&options.output) {
            let Report { setting, figures, .. } = Report::load(&options.output)?;
            // A ratio across two machines means nothing.
            ensure!(setting == report.setting, "cannot merge into a run on {setting}");
            earlier = figures;
        }
        Ok(Run { options, progress: Progress::start(), report, earlier, failures: 0 })
    }

    fn step(&mut self, step: Step, cluster: &mut Cluster) -> Result<()> {
        cluster.hold(step.workload.services(step.size))?;
        let (budget, baseline) = (self.options.budget(), self.options.baseline.clone());
        let conditions = Conditions { cluster, step, budget, kubeconfig: None, baseline };
        (0..self.options.rounds(step)).try_for_each(|round| self.round(&conditions, round))
    }

    /// Runs each contender once. Taking turns spreads the machine's slow periods over all of them.
    fn round(&mut self, conditions: &Conditions<'_>, round: u8) -> Result<()> {
        let step = conditions.step;
        let mut trials = self.options.trials(step, round);
        trials.retain(|(contender, _)| !self.has_timed_out(step, *contender));
        let (in_guest, here): (Vec<_>, Vec<_>) =
            trials.into_iter().partition(|(contender, _)| contender.mode == Mode::Ipvs);
        for (contender, works) in &here {
            if !works.iter().all(|work| work.runs_apart()) {
                self.take(&contender.to_string(), |figures| {
                    let lab = rested_lab(conditions)?;
                    procedure::run_works(&lab, conditions, *contender, works, figures)
                })?;
            }
            if works.contains(&Work::Fleet) {
                self.take(&format!("a fleet of {contender}"), |figures| {
                    fleet::run(&rested_lab(conditions)?, conditions, *contender, figures)
                })?;
            }
        }
        let idlers = here.iter().filter(|(_, works)| works.contains(&Work::Idle));
        let idlers =
            idlers.map(|it| it.0).filter(|it| !self.has_timed_out(step, *it)).collect_vec();
        // The real server is linked to one lab at a time.
        for idlers in idlers.chunks(if step.server == Server::Real { 1 } else { usize::MAX }) {
            self.take(&format!("idle: {}", idlers.iter().join(", ")), |figures| {
                let labs = idlers.iter().map(|idler| Ok((*idler, furnished_lab(conditions)?)));
                procedure::run_idle(&labs.collect::<Result<Vec<_>>>()?, conditions, figures)
            })?;
        }
        if !in_guest.is_empty() {
            self.take("ipvs in the guest", |figures| {
                let (guest, lab) = (Guest::prepare(GUEST_KERNEL)?, rested_lab(conditions)?);
                guest::run(guest, &lab, conditions, &in_guest, figures)
            })?;
        }
        Ok(())
    }

    /// Runs a trial, and keeps the figures that it took even if it then fails.
    fn take(
        &mut self,
        title: &str,
        trial: impl FnOnce(&mut Vec<Figure>) -> Result<()>,
    ) -> Result<()> {
        self.progress.say(format_args!("  {title}"));
        let mut figures = Vec::new();
        let outcome = trial(&mut figures);
        for figure in figures {
            if measure::HEADLINES.iter().any(|headline| headline.names(&figure.key)) {
                self.progress.say(format_args!("    {}: {}", figure.key.measure, figure.show()));
            }
            self.report.record(figure);
        }
        self.note(outcome);
        self.save().map(drop)
    }

    /// A failure is reported, and the run goes on.
    fn note(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.failures += 1;
            self.progress.say(format_args!("    failed: {error:#}"));
        }
    }

    /// Whether the contender ran out of time starting on this workload, at this size or below.
    fn has_timed_out(&self, step: Step, contender: Contender) -> bool {
        let key = measure::START.key(step, contender);
        self.report
            .figures
            .iter()
            .filter(|figure| figure.unfinished && figure.key.size <= step.size)
            .any(|figure| figure.key == crate::report::Key { size: figure.key.size, ..key.clone() })
    }

    /// Called after each trial, so that an interrupted run keeps its figures.
    fn save(&self) -> Result<Report> {
        let mut report = self.report.clone();
        let kept = self.earlier.iter().filter(|figure| self.report.figure(&figure.key).is_none());
        report.figures.splice(..0, kept.cloned());
        report.save(&self.options.output)?;
        Ok(report)
    }
}

fn rested_lab(conditions: &Conditions<'_>) -> Result<Lab> {
    let lab = furnished_lab(conditions)?;
    usage::let_machine_rest(conditions.budget.rest)?;
    Ok(lab)
}

/// A new lab whose API server holds the workload.
fn furnished_lab(conditions: &Conditions<'_>) -> Result<Lab> {
    let is_real = conditions.step.server == Server::Real;
    let lab = empty_lab(if is_real { Source::Api } else { Source::Mock })?;
    conditions.cluster.furnish(&lab)?;
    Ok(lab)
}

/// A lab in which no proxy runs yet.
fn empty_lab(source: Source) -> Result<Lab> {
    Lab::new(Setup {
        proxies: 0,
        ..Setup::new(Launch::new(Program::Shunt, Mode::Nftables), source)
    })
}
