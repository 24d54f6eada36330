//! `cargo xtask test`.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::setup;

pub fn run(sh: &Shell) -> Result<()> {
    setup::require_privileges("the tests")?;
    setup::everything(sh)?;
    cmd!(sh, "cargo fmt --all --check").run()?;
    cmd!(sh, "cargo clippy --locked --workspace --all-targets -- -D warnings").run()?;
    crate::ebpf::lint(sh)?;
    cmd!(sh, "cargo build --locked --workspace --all-targets").run()?;
    crate::image::unpack_for_tests(sh)?;
    cmd!(sh, "cargo test --locked --workspace --no-fail-fast").run()?;
    Ok(())
}
