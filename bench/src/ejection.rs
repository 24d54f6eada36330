//! One of four backends goes silent under a steady load. `docs/performance.md` gives the method.

use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use itertools::{Itertools, iproduct};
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
    for (family, launch) in iproduct!(families, peer.into_iter().chain(ours)) {
        let is_peer = launch.program == Program::KubeProxy;
        let contender = format!("{} {}", if is_peer { "kube-proxy" } else { "shunt" }, launch.mode);
        progress.say(format_args!("{contender}, {}", family.api_name()));
        let source = if is_peer { Source::Api } else { Source::Manifests };
        let mut lab = Lab::new(Setup::new(launch, source))?;
        lab.family = family;
        let times = measure(&lab, options.seconds).map_err(|error| lab.with_logs(error))?;

        let share = |count: usize| count as f64 / times.len() as f64;
        let successes = times.iter().flatten().collect_vec();
        let delayed = successes.iter().filter(|time| ***time > DELAYED_AFTER).count();
        let slowest = successes.iter().max().map_or(0.0, |time| time.as_secs_f64());
        for (measure, unit, value, limit) in [
            (FAILED, Unit::Share, share(times.len() - successes.len()), Some(0.001)),
            (DELAYED, Unit::Share, share(delayed), Some(0.02)),
            (SLOWEST, Unit::Seconds, slowest, None),
        ] {
            let (case, contender) = (family.api_name().to_owned(), contender.clone());
            let work = format!("{measure}, {case}");
            let key = Key { case, size: times.len(), contender, measure: measure.into() };
            if let Some(limit) = limit.filter(|_| !is_peer) {
                let (subject, goal) = (key.clone(), Goal::Under(limit));
                report.targets.push(Target { work, subject, goal });
            }
            report.record(Figure { key, unit, rounds: vec![value], unfinished: false });
        }
        report.save(&options.output)?;
    }
    println!("{}\n{}", report.figure_tables(), report.target_table());
    println!("JSON and tables are in {}", options.output.display());
    Ok(())
}

/// How long each connection of the outage took. `None` for one that failed.
fn measure(lab: &Lab, seconds: u32) -> Result<Vec<Option<Duration>>> {
    let pods = [&lab.a1, &lab.a2, &lab.b1, &lab.b2];
    let web = lab.service("web").endpoints(pods).annotation("shunt/eject", "true");
    lab.apply(&web)?;
    let probe = lab.pod.tcp(web.cluster_ip());
    probe.reaches(&pods)?;
    lab.b2.filter("prerouting", "meta l4proto tcp drop")?;

    let start = Instant::now();
    thread::scope(|scope| {
        let clients = (0..seconds * RATE).map(|number| {
            let due = start + Duration::from_secs(number.into()) / RATE;
            thread::sleep(due.saturating_duration_since(Instant::now()));
            scope.spawn(|| time_request(&probe))
        });
        let clients = clients.collect_vec().into_iter();
        clients.map(|client| client.join().map_err(|_| anyhow!("a client panicked"))?).collect()
    })
}

fn time_request(probe: &Probe) -> Result<Option<Duration>> {
    let start = Instant::now();
    let is_answered = probe.attempt(TIMEOUT)?.answer().is_ok();
    Ok(Some(start.elapsed()).filter(|took| is_answered && *took <= TIMEOUT))
}

pub fn summary(report: &Report) -> Summary {
    let runs = report.figures.iter().chunk_by(|it| (&it.key.contender, &it.key.case));
    let rows = runs.into_iter().map(|((contender, family), figures)| {
        [format!("{contender}, {family}")].into_iter().chain(figures.map(Figure::show)).collect()
    });
    Summary {
        header: ["Proxy", FAILED, DELAYED, SLOWEST].map(String::from).into(),
        rows: rows.collect(),
        ..Summary::default()
    }
}
