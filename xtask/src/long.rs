//! Long runs: the scenarios that take `--size`, at a large size and against a release build.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::setup;

#[derive(clap::Args)]
pub struct Options {
    /// The number of seeds, changes or Services
    #[arg(long)]
    size: Option<usize>,
    /// For the scenario runner, such as `--mode nftables`, `--no-guest` or `--seed 7`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<String>,
}

pub fn differential(sh: &Shell, options: &Options) -> Result<()> {
    run(sh, "differential::", &[options.size.unwrap_or(200)], options)
}

pub fn soak(sh: &Shell, options: &Options) -> Result<()> {
    run(sh, "faults::soak::", &[options.size.unwrap_or(1_000_000)], options)
}

/// A tenth of the size comes first, to show how the cost grows.
pub fn limits(sh: &Shell, options: &Options) -> Result<()> {
    let size = options.size.unwrap_or(100_000);
    run(sh, "faults::limits::many_", &[size / 10, size], options)
}

fn run(sh: &Shell, filter: &str, sizes: &[usize], options: &Options) -> Result<()> {
    setup::require_privileges("the scenarios")?;
    setup::everything(sh)?;
    if sh.var_os("SHUNT_BIN").is_none() {
        cmd!(sh, "cargo build --locked --release").run()?;
        sh.set_var("SHUNT_BIN", sh.current_dir().join("target/release/shunt"));
    }
    for size in sizes.iter().map(usize::to_string) {
        cmd!(sh, "cargo test --locked --workspace --test scenarios -- {filter} --size {size}")
            .arg("--test-threads=1")
            .args(&options.arguments)
            .run()?;
    }
    Ok(())
}
