//! Installs what a task needs and the machine lacks. Every step is cheap when nothing is missing.

mod ebpf;
mod helm;
mod kubernetes;
mod neighbours;
mod nodes;
mod old_nft;
mod prometheus;
mod released;
mod unpack;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

pub use self::ebpf::{bpf_linker, objcopy, rust_source};
pub use self::helm::helm;
pub use self::kubernetes::kubernetes;
pub use self::nodes::real_nodes;
pub use self::prometheus::prometheus;
use crate::tools;

/// What `cargo xtask test` needs.
pub fn everything(sh: &Shell) -> Result<()> {
    // The build needs the cores, and the rest mostly the network.
    let builder = sh.clone();
    let build = std::thread::spawn(move || released::released_shunt(&builder));
    let installed = packages(sh);
    installed.and(build.join().ok().context("the build of the last release panicked")?)
}

fn packages(sh: &Shell) -> Result<()> {
    lab(sh)?;
    helm(sh)?;
    programs(sh, &[("strace", "strace"), ("prlimit", "util-linux")])?;
    kubernetes(sh)?;
    kubernetes::oldest_api_server(sh)?;
    neighbours::neighbours(sh)?;
    real_nodes(sh)?;
    prometheus(sh)?;
    old_nft::old_nft(sh)
}

/// What a lab needs to run on manifests.
pub fn lab(sh: &Shell) -> Result<()> {
    programs(
        sh,
        &[
            ("unshare", "util-linux"),
            ("ip", "iproute2"),
            ("xtables-nft-multi", "iptables"),
            ("nft", "nftables"),
            ("ipset", "ipset"),
            ("ipvsadm", "ipvsadm"),
            ("conntrack", "conntrack"),
            ("ethtool", "ethtool"),
        ],
    )
}

/// Installs the Debian package of each `(program, package)` whose program is missing.
pub fn programs(sh: &Shell, wanted: &[(&str, &str)]) -> Result<()> {
    let missing: Vec<_> = wanted
        .iter()
        .filter(|(program, _)| tools::find(program).is_err())
        .map(|(_, package)| *package)
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(", ");
    ensure!(tools::find("apt-get").is_ok(), "install these packages, then try again: {names}");
    cmd!(sh, "apt-get update -qq").run()?;
    cmd!(sh, "apt-get install -qq -y --no-install-recommends {missing...}")
        .env("DEBIAN_FRONTEND", "noninteractive")
        .run()
        .with_context(|| format!("installing {names}"))
}

/// Installs conda-forge's `packages` in the folder `prefix`.
pub fn conda_forge(sh: &Shell, prefix: &Path, packages: &[&str]) -> Result<()> {
    let micromamba = tools::find("micromamba").ok().context("micromamba is not installed")?;
    Ok(cmd!(sh, "{micromamba} create -q -y -p {prefix} -c conda-forge {packages...}").run()?)
}

/// Fails, in one line, unless this process may make namespaces and mounts.
pub fn require_privileges(purpose: &str) -> Result<()> {
    const NET_ADMIN_AND_SYS_ADMIN: u64 = 1 << 12 | 1 << 21;
    let status =
        std::fs::read_to_string("/proc/self/status").context("shunt runs on Linux only")?;
    let held = status.lines().find_map(|line| line.strip_prefix("CapEff:")).unwrap_or("0");
    ensure!(
        u64::from_str_radix(held.trim(), 16)? & NET_ADMIN_AND_SYS_ADMIN == NET_ADMIN_AND_SYS_ADMIN,
        "{purpose} must run as root (CAP_SYS_ADMIN and CAP_NET_ADMIN), to make network namespaces"
    );
    Ok(())
}
