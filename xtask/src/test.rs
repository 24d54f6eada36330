//! `cargo xtask test`.

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

use crate::{setup, tools};

#[derive(clap::Args)]
pub struct Options {
    /// Run each scenario in all its modes and families, rather than in a few
    #[arg(long)]
    full: bool,
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    setup::require_privileges("the tests")?;
    setup::everything(sh)?;
    cmd!(sh, "cargo fmt --all --check").run()?;
    crate::ebpf::lint(sh)?;
    with_lints(cmd!(sh, "cargo build --locked --workspace --all-targets"))?.run()?;
    // The image gets shunt as it ships, without the feature that the benchmarks turn on. Naming a
    // test keeps the dependencies' features as they were above, so few are compiled again.
    let shipped = "--workspace --exclude shunt-bench --bin shunt --test command_line".split(' ');
    with_lints(cmd!(sh, "cargo build --locked {shipped...}"))?.run()?;
    crate::image::unpack_for_tests(sh)?;
    let test = with_lints(cmd!(sh, "cargo test --locked --workspace --no-fail-fast"))?;
    Ok(test.env("SHUNT_FULL", options.full.to_string()).run()?)
}

/// Has clippy compile the workspace's own crates, and fail on a warning. A separate
/// `cargo clippy` would go through every dependency a second time.
fn with_lints(cargo: Cmd<'_>) -> Result<Cmd<'_>> {
    let driver = tools::find("clippy-driver").ok().context("clippy is not installed")?;
    Ok(cargo.env("RUSTC_WORKSPACE_WRAPPER", driver).env("CLIPPY_ARGS", "-Dwarnings"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_build_with_lints_fails_on_a_warning_of_clippy() -> Result<()> {
        let sh = Shell::new()?;
        let folder = sh.create_temp_dir()?;
        sh.change_dir(folder.path());
        sh.write_file("Cargo.toml", "[package]\nname = 'sample'\nedition = '2024'\n[workspace]")?;
        sh.write_file("src/lib.rs", "pub fn one() -> u8 { return 1; }")?;
        let build = with_lints(cmd!(sh, "cargo build --offline --target-dir target"))?;
        let output = build.ignore_status().output()?;
        let errors = String::from_utf8(output.stderr)?;
        assert!(!output.status.success() && errors.contains("needless_return"), "{errors}");
        Ok(())
    }
}
