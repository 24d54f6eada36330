//! `cargo xtask bench`.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::setup;

pub fn run(sh: &Shell, arguments: &[String]) -> Result<()> {
    setup::require_privileges("the benchmarks")?;
    setup::lab(sh)?;
    setup::kubernetes(sh)?;
    // The harness runs the `shunt` that lies beside it.
    cmd!(sh, "cargo build --locked --release --package shunt --package shunt-bench").run()?;
    let harness = sh.var("CARGO_TARGET_DIR").unwrap_or("target".into()) + "/release/shunt-bench";
    Ok(cmd!(sh, "{harness} {arguments...}").quiet().run()?)
}
