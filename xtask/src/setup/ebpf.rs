//! The tools that build the eBPF programs. Only a change under `ebpf/` needs them.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

use crate::tools;

const LIBRARY: &str = "lib/rustlib/src/rust/library";
const BPF_LINKER: &str = "bpf-linker@0.13.0";

/// The folder with the source of the compiler's own `core`.
pub fn rust_source(sh: &Shell) -> Result<PathBuf> {
    let (own, cached) = (sysroot(sh)?.join(LIBRARY), tools::cache()?.join("rust-src"));
    let missing = !own.exists() && !cached.join(LIBRARY).exists();
    if missing && cmd!(sh, "rustup component add rust-src").run().is_err() {
        let package = format!("rust-src={}", compiler_fact(sh, "release")?);
        super::conda_forge(sh, &cached, &[&package]).context("cannot get rust-src")?;
    }
    Ok(if own.exists() { own } else { cached.join(LIBRARY) })
}

/// The linker, built against the compiler's own LLVM so that no other is needed.
pub fn bpf_linker(sh: &Shell) -> Result<PathBuf> {
    let (root, llvm) = (tools::cache()?.join("bpf-linker"), tools::cache()?.join("llvm"));
    let linker = root.join("bin/bpf-linker");
    if linker.exists() {
        return Ok(linker);
    }
    let mut libraries = sh.read_dir(sysroot(sh)?.join("lib"))?.into_iter();
    let library = libraries
        .find(|path| path.to_string_lossy().contains("/libLLVM.so."))
        .context("the compiler has no shared LLVM; use a toolchain from rustup")?;
    let links = sh.create_dir(llvm.join("lib"))?;
    cmd!(sh, "ln -sf {library} {links}").run()?;
    cmd!(sh, "ln -sf {library} {links}/libLLVM.so").run()?;
    let version = compiler_fact(sh, "LLVM version")?;
    let feature = format!("llvm-{}", version.split('.').next().unwrap_or_default());
    cmd!(sh, "cargo install {BPF_LINKER} --locked --no-default-features --features {feature}")
        .arg("--root")
        .arg(root)
        .env("LLVM_PREFIX", llvm)
        .run()?;
    Ok(linker)
}

/// The one that comes with the compiler.
pub fn objcopy(sh: &Shell) -> Result<Cmd<'_>> {
    let host = compiler_fact(sh, "host")?;
    let libraries = sysroot(sh)?.join("lib");
    let program = libraries.join("rustlib").join(host).join("bin/rust-objcopy");
    Ok(sh.cmd(program).env("LD_LIBRARY_PATH", libraries))
}

fn sysroot(sh: &Shell) -> Result<PathBuf> {
    Ok(cmd!(sh, "rustc --print sysroot").read()?.into())
}

fn compiler_fact(sh: &Shell, name: &str) -> Result<String> {
    let facts = cmd!(sh, "rustc -vV").read()?;
    let value = facts.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    Ok(value.with_context(|| format!("rustc does not state its {name}"))?.to_owned())
}
