//! `cargo xtask ebpf`: rebuilds the object that the proxy embeds.

mod digest;

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::setup;

const MANIFEST: &str = "ebpf/programs/Cargo.toml";
const BUILD_FOLDER: &str = "target/ebpf";
const TARGET: &str = "bpfel-unknown-none";
/// The last two have structs cleared and copied word by word, in place. Otherwise every packet
/// would pay for calls to `memset` and `memcpy`, which loop over bytes.
const LINKER_OPTIONS: [&str; 3] =
    ["--btf", "--disable-expand-memcpy-in-order", "--disable-memory-builtins"];

pub fn build(sh: &Shell) -> Result<()> {
    let (library, linker) = (setup::rust_source(sh)?, setup::bpf_linker(sh)?);
    let root = sh.current_dir().canonicalize()?;
    let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let cargo_home = cargo_home.or_else(|| Some(env::home_dir()?.join(".cargo")));
    let registries = sh.read_dir(cargo_home.context("HOME is not set")?.join("registry/src"))?;

    let mut flags = Vec::from(LINKER_OPTIONS.map(|option| format!("-Clink-arg={option}")));
    flags.push(format!("-Clinker={}", linker.display()));
    let renamed = registries.into_iter().map(|registry| (registry, "crates"));
    for (folder, name) in renamed.chain([(root.clone(), "shunt"), (library.clone(), "rust")]) {
        flags.push(format!("--remap-path-prefix={}={name}", folder.display()));
    }
    sh.cmd("cargo")
        .args(["build", "--release", "-Zbuild-std=core", "--target", TARGET])
        .args(["--manifest-path", MANIFEST, "--target-dir", BUILD_FOLDER])
        // The target has no prebuilt `core`, and building it is not stable yet.
        .env("RUSTC_BOOTSTRAP", "1")
        // Points cargo at the source without a change to the toolchain.
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", library)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .run()?;

    let folder = root.join("ebpf");
    for (object, binary) in digest::OBJECTS {
        let built = Path::new(BUILD_FOLDER).join(TARGET).join("release").join(binary);
        // DWARF is only the linker's source for BTF, which stays.
        setup::objcopy(sh)?.arg("--strip-debug").arg(built).arg(folder.join(object)).run()?;
    }
    Ok(sh.write_file(folder.join(digest::RECORD), digest::current(&folder)?)?)
}

/// Checks the programs' format and lints for this machine's target, which needs no other tool.
pub fn lint(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo fmt --check --manifest-path {MANIFEST}").run()?;
    let clippy = cmd!(sh, "cargo clippy --locked --manifest-path {MANIFEST}");
    Ok(clippy.args(["--target-dir", BUILD_FOLDER, "--", "-D", "warnings"]).run()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folder() -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../ebpf")
    }

    fn objects() -> [Vec<u8>; 2] {
        digest::OBJECTS.map(|(object, _)| std::fs::read(folder().join(object)).unwrap())
    }

    #[test]
    fn the_committed_object_matches_its_sources() {
        let recorded = std::fs::read_to_string(folder().join(digest::RECORD)).unwrap();
        let current = digest::current(&folder()).unwrap();
        assert_eq!(recorded, current, "ebpf/programs.o is stale: run `cargo xtask ebpf`");
    }

    #[test]
    fn no_program_calls_a_function_such_as_memset() {
        const CALL_TO_BE_LINKED: [u8; 8] = [0x85, 0x10, 0, 0, 0xff, 0xff, 0xff, 0xff];
        assert!(!objects().iter().any(|it| it.as_chunks().0.contains(&CALL_TO_BE_LINKED)));
    }

    #[test]
    fn the_committed_object_names_no_folder_of_its_builder() {
        let object = objects().concat();
        let object = String::from_utf8_lossy(&object);
        for trace in ["/home/", "/root/", "/.cargo/", "/.cache/", "/.rustup/", "/registry/"] {
            assert!(!object.contains(trace), "the object holds a path with {trace}");
        }
    }
}
