//! The last release's `shunt`, which the upgrade scenarios start from.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::tools::{self, RELEASE};

/// Another name keeps it from replacing `target/debug/shunt`.
const BINARY: &str = "shunt-released";

/// Builds it from the history, in this workspace's `target`, where its dependencies are compiled.
pub fn released_shunt(sh: &Shell) -> Result<()> {
    let cached = tools::released_shunt()?;
    if cached.exists() {
        return Ok(());
    }
    let folder = sh.create_temp_dir()?;
    let source = folder.path();
    cmd!(sh, "git archive --output {source}/source.tar {RELEASE}").run().with_context(|| {
        format!(
            "the upgrade tests need commit {RELEASE}; in a shallow clone, `git fetch --unshallow`"
        )
    })?;
    cmd!(sh, "tar -xf {source}/source.tar -C {source}").run()?;
    sh.create_dir(source.join("proxy/src/bin"))?;
    cmd!(sh, "mv {source}/proxy/src/main.rs {source}/proxy/src/bin/{BINARY}.rs").run()?;
    let manifest = source.join("Cargo.toml");
    sh.write_file(
        &manifest,
        with_profiles(&sh.read_file(&manifest)?, &sh.read_file("Cargo.toml")?),
    )?;

    let target = sh.current_dir().join(sh.var_os("CARGO_TARGET_DIR").unwrap_or("target".into()));
    // Cargo would take the release's crates for this workspace's, unless a setting tells them apart.
    let apart = ["shunt", "shunt-maps"]
        .map(|it| format!("--config=profile.dev.package.{it}.codegen-units=15"));
    // The tests turn this feature on. Without it, all that uses tokio would be compiled twice.
    cmd!(sh, "cargo build --locked --workspace --bin {BINARY} --manifest-path {manifest} --target-dir {target} {apart...}")
        .arg("--features=tokio/test-util")
        .env("CARGO_INCREMENTAL", "0")
        .run()?;
    // A copy that was cut short must not pass for the binary.
    let draft = cached.with_extension("draft");
    cmd!(sh, "install -D {target}/debug/{BINARY} {draft}").run()?;
    Ok(std::fs::rename(draft, cached)?)
}

/// `manifest` with the profiles of `other`, since a dependency is reused only under the same
/// profile. Profiles stand last in both.
fn with_profiles(manifest: &str, other: &str) -> String {
    let start = |text: &str| text.find("\n[profile.").unwrap_or(text.len());
    [&manifest[..start(manifest)], &other[start(other)..]].concat()
}
