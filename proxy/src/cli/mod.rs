//! The command line. With no subcommand, shunt is the proxy.

mod proxy;

use std::process::ExitCode;

use clap::Parser;

use crate::config::{self, Flags};

/// A Kubernetes Service proxy that takes kube-proxy's place, flags and config file.
#[derive(Parser)]
#[command(name = "shunt")]
struct Cli {
    #[command(flatten)]
    flags: Flags,
}

/// Runs shunt with the arguments of this process.
pub fn run() -> ExitCode {
    let cli = match Cli::try_parse_from(config::go_spellings(std::env::args_os())) {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            return if usage.use_stderr() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        }
    };
    proxy::run(&cli.flags).unwrap_or_else(|error| {
        eprintln!("shunt: {error:#}");
        ExitCode::FAILURE
    })
}

/// Leaves unfinished work behind rather than wait for it: an exit must be prompt.
fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}
