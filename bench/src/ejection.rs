//! One of four backends goes silent under a steady load. `docs/performance.md` gives the method.

use std::path::PathBuf;
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use itertools::Itertools;
use shunt_lab::{Family, Lab, Launch, Mode, Probe, Program, Setup, Source, sandbox};

use crate::report::{Figure, Goal, Key, Progress, Report, Summary, Target, Unit};

pub const NAME: &str = "ejection";

const RATE: u32 = 200;
const TIMEOUT: Duration = Duration::from_secs(3);
/// A connection that took longer than this has sent its SYN again.
const DELAYED_AFTER: Duration = Duration::from_millis(900);
const DELAYED: &str = "Delayed";
const FAILED: &str = "Failed";
const SLOWEST: &str = "Slowest success";

#[derive(clap::Args)]
pub struct Options {
    /// How long the backend is silent
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..=120))]
    seconds: u32,
    /// Run shunt in these modes
    #[arg(long, value_delimiter = ',', default_value = "iptables,nftables,ebpf")]
    mode: Vec<Mode>,
    /// Run in this family only
    #[arg(long)]
    family: Option<Family>,
    /// Leave out kube-proxy, and with it the API server
    #[arg(long)]
    no_peer: bool,
    /// The folder for the results
    #[arg(long, default_value = "target/bench/ejection")]
    output: PathBuf,
}

pub fn run(options: &Options) -> Result<()> {
    sandbox::enter()?;
    let progress = Progress::start();
    let mut report = Report::new(NAME, &["kube-proxy"])?;
    let peer = (!options.no_peer).then(|| Launch::new(Program::KubeProxy, Mode::Nftables));
    let ours = options.mode.iter().map(|mode| Launch::new(Program::Shunt, *mode));
    let families = options.family.map_or(Family::BOTH.into(), |only| vec![only]);
    let launches = peer.into_iter().chain(ours).collect_vec();
    for family in families {
        progress.say(family.api_name());
        let labs: Vec<_> = launches.iter().map(|it| prepare(it, family)).try_collect()?;
        // A run is mostly idle, so the contenders have theirs at the same time.
        let runs = thread::scope(|scope| {
            let runs = labs.iter().map(|(lab, probe)| {
                scope.spawn(|| measure(lab, probe, options.seconds).map_err(|it| lab.with_logs(it)))
            });
            join_all(runs)
        })?;
        labs.iter().zip(runs).for_each(|((lab, _), times)| record(&mut report, lab, &times));
        report.save(&options.output)?;
    }
    println!("{}\n{}", report.figure_tables(), report.target_table());
    println!("JSON and tables are in {}", options.output.display());
    Ok(())
}

/// A lab whose four backends all answer the probe.
fn prepare(launch: &Launch, family: Family) -> Result<(Lab, Probe)> {
    let source = if launch.program == Program::KubeProxy { Source::Api } else { Source::Manifests };
    let mut lab = Lab::new(Setup::new(launch.clone(), source))?;
    lab.family = family;
    let pods = [&lab.a1, &lab.a2, &lab.b1, &lab.b2];
    let web = lab.service("web").endpoints(pods).annotation("shunt/eject", "true");
    lab.apply(&web)?;
    let probe = lab.pod.tcp(web.cluster_ip());
    probe.reaches(&pods).map_err(|error| lab.with_logs(error))?;
    Ok((lab, probe))
}

/// How long each connection of the outage took. `None` for one that failed.
fn measure(lab: &Lab, probe: &Probe, seconds: u32) -> Result<Vec<Option<Duration>>> {
    lab.b2.filter("prerouting", "meta l4proto tcp drop")?;

    let start = Instant::now();
    thread::scope(|scope| {
        let clients = (0..seconds * RATE).map(|number| {
            let due = start + Duration::from_secs(number.into()) / RATE;
            thread::sleep(due.saturating_duration_since(Instant::now()));
            scope.spawn(|| time_request(probe))
        });
        join_all(clients)
    })
}

/// Starts all `threads` before it waits for any.
fn join_all<'a, T>(
    threads: impl Iterator<Item = ScopedJoinHandle<'a, Result<T>>>,
) -> Result<Vec<T>> {
    let threads = threads.collect_vec().into_iter();
    threads.map(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?).collect()
}

fn time_request(probe: &Probe) -> Result<Option<Duration>> {
    let start = Instant::now();
    let is_answered = probe.attempt(TIMEOUT)?.answer().is_ok();
    Ok(Some(start.elapsed()).filter(|took| is_answered && *took <= TIMEOUT))
}

fn record(report: &mut Report, lab: &Lab, times: &[Option<Duration>]) {
    let is_peer = lab.runs_kube_proxy();
    let contender = format!("{} {}", if is_peer { "kube-proxy" } else { "shunt" }, lab.mode());
    let share = |count: usize| count as f64 / times.len() as f64;
    let successes = times.iter().flatten().collect_vec();
    let delayed = successes.iter().filter(|time| ***time > DELAYED_AFTER).count();
    let slowest = successes.iter().max().map_or(0.0, |time| time.as_secs_f64());
    for (measure, unit, value, limit) in [
        (FAILED, Unit::Share, share(times.len() - successes.len()), Some(0.001)),
        (DELAYED, Unit::Share, share(delayed), Some(0.02)),
        (SLOWEST, Unit::Seconds, slowest, None),
    ] {
        let (case, contender) = (lab.family.api_name().to_owned(), contender.clone());
        let work = format!("{measure}, {case}");
        let key = Key { case, size: times.len(), contender, measure: measure.into() };
        if let Some(limit) = limit.filter(|_| !is_peer) {
            let (subject, goal) = (key.clone(), Goal::Under(limit));
            report.targets.push(Target { work, subject, goal });
        }
        report.record(Figure { key, unit, rounds: vec![value], unfinished: false });
    }
}

pub fn summary(report: &Report) -> Summary {
    let runs = report.figures.iter().chunk_by(|it| (&it.key.contender, &it.key.case));
    let rows = runs.into_iter().map(|((contender, family), figures)| {
        [format!("{contender}, {family}")].into_iter().chain(figures.map(Figure::show)).collect()
    });
    Summary {
        header: ["Proxy", FAILED, DELAYED, SLOWEST].map(String::from).into(),
        rows: rows.collect(),
        readme: readme(report),
        ..Summary::default()
    }
}

/// Each program's worst figure, of all its modes and families.
fn readme(report: &Report) -> Option<String> {
    let worst = |program: &str, measure: &str| {
        let own = report.figures.iter().filter(|it| it.key.contender.starts_with(program));
        let figures = own.filter(|it| it.key.measure == measure);
        figures.max_by(|a, b| a.rounds[0].total_cmp(&b.rounds[0])).map(Figure::show)
    };
    let (failed, delayed) = (worst("shunt", FAILED)?, worst("shunt", DELAYED)?);
    let peer = worst("kube-proxy", FAILED).map(|it| format!(" kube-proxy fails {it}."));
    Some(format!(
        "While one of four backends is silent, shunt fails {failed} of connections and delays {delayed}.{}\n",
        peer.unwrap_or_default()
    ))
}
