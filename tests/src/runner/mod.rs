//! Runs scenarios. Each mode and family of a scenario is a case, and each case is a test.

mod peer;
mod scenario;
mod selection;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, ExitCode};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{env, io};

use anyhow::{Result, anyhow, ensure};
use clap::{Args, Parser};
use itertools::{Itertools, iproduct};
use libtest_mimic::{Arguments, Trial};

pub use self::scenario::Scenario;
use crate::guest::{self, Guest, GuestKernel};
use crate::{Family, Lab, Launch, Mode, Program, Setup, Source, sandbox};

/// A scenario spends much of its time waiting, so more labs than cores run at once.
const LABS_AT_ONCE: usize = 3;

/// Labs that a scenario has left as good as new, for the next one to use.
static IDLE: Mutex<Vec<Lab>> = Mutex::new(Vec::new());

static EXTENT: OnceLock<Extent> = OnceLock::new();

/// The options for long runs and for random scenarios.
#[derive(Args, Clone, Copy)]
pub struct Extent {
    /// The number of kills, seeds, endpoint changes, flows or Services
    #[arg(long)]
    pub size: Option<usize>,
    /// The first seed of whatever is random, the choice of cases included
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
}

pub fn extent() -> Extent {
    *EXTENT.get().expect("the runner has read its options")
}

#[derive(Parser)]
struct Options {
    /// Run each scenario in all its modes and families, as a filter, --mode, --family or --peer does
    #[arg(long, env = "SHUNT_FULL")]
    full: bool,
    /// Run in these modes only
    #[arg(long, value_delimiter = ',')]
    mode: Vec<Mode>,
    /// Run in this family only
    #[arg(long)]
    family: Option<Family>,
    /// Run the real kube-proxy in place of shunt
    #[arg(long)]
    peer: bool,
    /// Where objects come from, unless a scenario says [default: api; in the guest, manifests]
    #[arg(long)]
    source: Option<Source>,
    /// Leave out what needs the guest
    #[arg(long)]
    no_guest: bool,
    /// Print how long each scenario took
    #[arg(long)]
    times: bool,
    /// Set by the runner when it runs itself in the guest
    #[arg(long, hide = true)]
    inside_guest: Option<GuestKernel>,
    #[command(flatten)]
    extent: Extent,
    #[command(flatten)]
    harness: Arguments,
}

/// One scenario in one mode and family.
#[derive(Clone)]
struct Case {
    scenario: Scenario,
    setup: Setup,
    family: Family,
    kernel: Option<GuestKernel>,
}

/// The `main` of a test binary. The list of scenarios may depend on [`extent`].
pub fn main(scenarios: fn() -> Vec<Scenario>) -> Result<ExitCode> {
    let mut options = Options::parse();
    EXTENT.get_or_init(|| options.extent);
    let mut cases = scenarios().iter().flat_map(|scenario| options.cases(scenario)).collect_vec();
    if !options.takes_every_case() {
        for (mode, family) in iproduct!(Mode::ALL, Family::BOTH) {
            let is_it = |case: &Case| (case.setup.launch.mode, case.family) == (mode, family);
            ensure!(cases.iter().any(is_it), "no case runs in {mode} mode over {family}");
        }
    }
    cases.retain(|case| !options.harness.is_filtered_out(&Trial::test(case.name(), || Ok(()))));
    // Cases with the same setup run one after another, and can share a lab.
    cases.sort_by_key(|case| case.setup.clone());
    (options.harness.filter, options.harness.skip) = (None, Vec::new());

    let (here, elsewhere): (Vec<_>, Vec<_>) = cases
        .into_iter()
        .partition(|case| options.harness.list || case.kernel == options.inside_guest);
    let mut trials = Vec::new();
    if options.inside_guest.is_none() && !options.no_guest {
        for kernel in GuestKernel::ALL {
            let count = elsewhere.iter().filter(|case| case.kernel == Some(kernel)).count();
            if count > 0 {
                // The guest is downloaded now, since the sandbox has no network.
                trials.push(guest_trial(Guest::prepare(kernel)?, kernel, count));
            }
        }
    }
    let labs = if guest::running_inside() { 2 } else { LABS_AT_ONCE };
    options.harness.test_threads.get_or_insert(labs);
    trials.extend(here.into_iter().map(|case| case.into_trial(options.times)));
    ensure!(!trials.is_empty() || extent().size.is_none(), "no scenario fits these options");
    if !options.harness.list && !trials.is_empty() {
        sandbox::enter()?;
    }
    Ok(libtest_mimic::run(&options.harness, trials).exit_code())
}

/// Boots once, and runs this program there with the same arguments.
fn guest_trial(guest: Guest, kernel: GuestKernel, count: usize) -> Trial {
    Trial::test(format!("guest::{count}_scenarios_on_linux_{}", kernel.version()), move || {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).args(["--inside-guest", kernel.version()]);
        command.envs(
            ["SHUNT_BIN", "SHUNT_FULL", "KUBEBUILDER_ASSETS"]
                .into_iter()
                .filter_map(|name| Some((name, env::var_os(name)?))),
        );
        let each = if extent().size.is_some() { 86_400 } else { 30 };
        let guest = guest.timeout(Duration::from_secs(300 + each * count as u64));
        match guest.run_into(&command, &mut io::stderr(), &mut io::stderr()) {
            Ok(0) => Ok(()),
            Ok(_) => Err("some failed; the guest's own report is above".into()),
            Err(error) => Err(format!("{error:#}").into()),
        }
    })
}

impl Options {
    fn takes_every_case(&self) -> bool {
        let is_filtered =
            self.harness.filter.is_some() || !self.mode.is_empty() || self.family.is_some();
        self.full || self.peer || is_filtered
    }

    fn cases(&self, scenario: &Scenario) -> Vec<Case> {
        let is_for_peer =
            !scenario.is_shunt_only && scenario.source.is_none_or(|it| it == Source::Api);
        let modes = scenario.modes.iter().copied().filter(|mode| {
            (self.mode.is_empty() || self.mode.contains(mode))
                && (!self.peer || is_for_peer && *mode != Mode::Ebpf)
        });
        let families = scenario.families.iter().copied();
        let families = families.filter(|&family| self.family.is_none_or(|only| only == family));
        let chosen = match self.takes_every_case() {
            true => iproduct!(modes, families).collect(),
            false => selection::select(scenario, self.extent.seed),
        };
        let mut cases = Vec::new();
        for (mode, family) in chosen {
            let kernels = match scenario.kernels.as_slice() {
                // A guest has one CPU, so the families run in two guests, one for each kernel.
                [] if mode == Mode::Ipvs || scenario.needs_guest => {
                    vec![Some(family.pick(GuestKernel::V6_1, GuestKernel::V6_12))]
                }
                [] => vec![None],
                named => named.iter().copied().map(Some).collect(),
            };
            for kernel in kernels {
                let program = if self.peer { Program::KubeProxy } else { Program::Shunt };
                let source = match (self.peer, self.source) {
                    // kube-proxy reads no manifests.
                    (true, None | Some(Source::Manifests)) => Source::Api,
                    (_, Some(source)) => source,
                    (_, None) if kernel.is_some() => Source::Manifests,
                    (_, None) => Source::Api,
                };
                let setup = Setup {
                    launch: Launch::new(program, mode).flags(&scenario.flags),
                    source: scenario.source.unwrap_or(source),
                    families: if scenario.is_single_stack {
                        vec![family]
                    } else {
                        Family::BOTH.into()
                    },
                    proxies: scenario.proxies,
                };
                cases.push(Case { scenario: scenario.clone(), setup, family, kernel });
            }
        }
        cases
    }
}

impl Case {
    fn name(&self) -> String {
        format!("{}::{}::{}", self.scenario.name, self.setup.launch.mode, self.family)
    }

    fn into_trial(self, is_timed: bool) -> Trial {
        Trial::test(self.name(), move || {
            let start = Instant::now();
            let result = self.run();
            if is_timed {
                eprintln!("{:6.2} s {}", start.elapsed().as_secs_f32(), self.name());
            }
            // The closing report is minutes away, and lost if the guest runs out of time.
            if let (true, Err(error)) = (guest::running_inside(), &result) {
                eprintln!("{} failed: {error:#}", self.name());
            }
            Ok(result.map_err(|error| format!("{error:#}"))?)
        })
    }

    fn run(&self) -> Result<()> {
        let mut lab = self.take_lab()?;
        lab.family = self.family;
        let result = catch_unwind(AssertUnwindSafe(|| (self.scenario.body)(&lab)))
            .unwrap_or_else(|_| Err(anyhow!("the scenario panicked, as printed above")))
            .and_then(|()| lab.proxy.check_alive());
        let mut failures = self.scenario.peer_failures.iter();
        let expected = failures.find(|it| lab.runs_kube_proxy() && it.modes.contains(&lab.mode()));
        if let Some(expected) = expected {
            let error = lab.proxy.check_alive().and_then(|()| expected.check(result));
            let error = error.map_err(|error| lab.with_logs(error))?;
            eprintln!("{}: kube-proxy differs: {}\n    {error}", self.name(), expected.difference);
            return Ok(());
        }
        result.map_err(|error| lab.with_logs(error))?;
        let log = lab.proxy.log();
        ensure!(!log.contains("panicked at"), "the proxy panicked:\n{log}");
        if !self.scenario.is_fresh && lab.reset().map_err(|error| lab.with_logs(error))? {
            IDLE.lock().unwrap().push(lab);
        }
        Ok(())
    }

    /// An idle lab of the right kind, or a new one in place of an idle one of the wrong kind.
    fn take_lab(&self) -> Result<Lab> {
        let mut idle = IDLE.lock().unwrap();
        let fitting =
            idle.iter().position(|lab| *lab.setup() == self.setup && !self.scenario.is_fresh);
        if let Some(position) = fitting {
            return Ok(idle.swap_remove(position));
        }
        let unfitting = idle.pop();
        drop(idle);
        drop(unfitting);
        Lab::new(self.setup.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_by_hand_takes_every_case_that_matches() {
        let scenario = Scenario::new("scenarios::topic::one", |_| Ok(()));
        let count = |arguments: &str| {
            let mut options = Options::parse_from(format!("runner {arguments}").split_whitespace());
            // The environment may ask for a full run.
            options.full &= arguments == "--full";
            options.cases(&scenario).len()
        };
        assert!(count("") <= 3);
        let by_hand = ["--full", "topic", "--peer", "--family=ipv6", "--mode=ebpf"];
        assert_eq!(by_hand.map(count), [10, 10, 8, 5, 2]);
    }
}
