//! The command line. With no subcommand, shunt is the proxy.

mod cluster_config;
mod columns;
mod doctor;
mod explain;
mod flows;
mod go_runner;
mod logging;
mod output;
mod preflight;
mod probe;
mod proxy;
mod recent_traffic;
mod render;
mod service_name;
mod services;
mod take_over;
mod target;
mod top;
mod traffic;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::error::ErrorKind;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::config::{self, Flags};
use crate::inspect::{self, Query, Reply};

const EXAMPLES: &str = "\
Examples:
  shunt --config /var/lib/kube-proxy/config.conf --hostname-override node-1
  shunt --kubeconfig admin.conf --proxy-mode ebpf --cluster-cidr 10.244.0.0/16
  shunt explain default/web
  shunt top
  shunt doctor";

/// The proxy's flags that a command's help lists. It takes the others too.
const COMMAND_FLAGS: [&str; 7] = [
    "cluster-cidr",
    "config",
    "hostname-override",
    "kubeconfig",
    "manifests",
    "nodeport-addresses",
    "proxy-mode",
];

/// A Kubernetes Service proxy that takes kube-proxy's place, flags and config file.
#[derive(Parser)]
#[command(name = "shunt", bin_name = "shunt", after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    Explain(explain::ExplainArgs),
    Services(services::ServicesArgs),
    Top(top::TopArgs),
    Flows(flows::FlowsArgs),
    Render(render::RenderArgs),
    Doctor(doctor::DoctorArgs),
    TakeOver(take_over::TakeOverArgs),
    Preflight(preflight::PreflightArgs),
    /// Print the script that completes shunt's commands and flags
    #[command(after_help = "Example:\n  source <(shunt completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
}

/// Runs shunt with the arguments of this process.
pub fn run() -> ExitCode {
    let ran = if go_runner::is_our_name() {
        go_runner::GoRunner::try_parse().map(|options| block_on(go_runner::run(options)))
    } else {
        let matches = command().try_get_matches_from(config::go_spellings(std::env::args_os()));
        matches.and_then(|matches| Cli::from_arg_matches(&matches)).map(dispatch)
    };
    let outcome = match ran {
        Ok(outcome) => outcome,
        Err(help) if help.kind() == ErrorKind::DisplayHelp => {
            let _ = help.print();
            Ok(true)
        }
        Err(usage) => Err(anyhow::anyhow!(in_one_line(&usage))),
    };
    if let Err(error) = &outcome {
        output::complain(format_args!("{error:#}"));
    }
    if outcome.is_ok_and(|is_healthy| is_healthy) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// False when the command found a problem, and has said so.
fn dispatch(Cli { command: chosen, flags }: Cli) -> Result<bool> {
    match chosen {
        None => proxy::run(&flags),
        Some(Command::Explain(options)) => explain::run(&options, &flags),
        Some(Command::Services(options)) => services::run(&options, &flags),
        Some(Command::Top(options)) => on_this_node(&flags).and_then(|()| top::run(&options)),
        Some(Command::Flows(options)) => on_this_node(&flags).and_then(|()| flows::run(&options)),
        Some(Command::Render(options)) => render::run(&options, &flags),
        Some(Command::Doctor(options)) => doctor::run(&options, &flags),
        Some(Command::TakeOver(options)) => take_over::run(&options, &flags),
        Some(Command::Preflight(options)) => preflight::run(&options, &flags),
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command(), "shunt", &mut script);
            output::print(|out| out.write_all(&script)).map(|()| true)
        }
    }
}

/// The proxy's flags may stand before a subcommand or after it.
fn command() -> clap::Command {
    let shared = Flags::augment_args(clap::Command::new("flags"));
    Cli::command().mut_args(|flag| flag.global(true)).mut_subcommands(|command| {
        let takes_none = matches!(command.get_name(), "completions" | "top" | "flows");
        command.args(shared.get_arguments().map(|flag| {
            let is_listed = !takes_none && COMMAND_FLAGS.contains(&flag.get_id().as_str());
            flag.clone().global(true).hide(!is_listed).help_heading("Without a running shunt")
        }))
    })
}

/// clap's error and any tip on one line, without the usage text.
fn in_one_line(usage: &clap::Error) -> String {
    let text = usage.render().to_string();
    let lines = text
        .lines()
        .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
    let words = Vec::from_iter(lines.flat_map(str::split_whitespace)).join(" ");
    words.trim_start_matches("error: ").replace(" tip: ", "; ")
}

/// Asks the source that the flags name, or else the shunt that runs on this node.
fn ask(query: &Query, flags: &Flags) -> Result<Reply> {
    block_on(async {
        if !names_a_source(flags) {
            let nobody = "no shunt is running here; give --kubeconfig or --manifests";
            return inspect::control::ask(query).await?.context(nobody);
        }
        ask_source(query, &config::load(flags)?.settings).await
    })
}

async fn ask_source(query: &Query, settings: &config::Settings) -> Result<Reply> {
    let (reply, warnings) = inspect::from_source(query, settings).await?;
    warnings.iter().for_each(|warning| output::complain(format_args!("warning: {warning}")));
    Ok(reply)
}

/// For the commands that show traffic, which no other source knows.
fn on_this_node(flags: &Flags) -> Result<()> {
    let refusal =
        "only a running shunt sees traffic; run this in its pod, and name no other source";
    anyhow::ensure!(!names_a_source(flags), refusal);
    Ok(())
}

fn names_a_source(flags: &Flags) -> bool {
    ["config", "kubeconfig", "manifests", "master"].iter().any(|flag| flags.has(flag))
}

/// Does not wait for background tasks at the end, so that the process exits promptly.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}
