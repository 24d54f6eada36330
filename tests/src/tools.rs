//! Where the programs that the lab runs are found. `xtask` installs into the same places.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};

/// The folder of everything that `cargo xtask` downloads or builds for its own use.
pub fn cache() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("neither XDG_CACHE_HOME nor HOME is set")?;
    Ok(base.join("shunt"))
}

/// Where firewalld and the other real neighbours are unpacked, as if it were `/`.
pub fn neighbour_packages() -> Result<PathBuf> {
    Ok(cache()?.join("neighbours-1"))
}

/// The commit of the last release, from which an upgrade must lose nothing.
pub const RELEASE: &str = "9c235ee";

/// Where that commit's `shunt` is kept.
pub fn released_shunt() -> Result<PathBuf> {
    Ok(cache()?.join(format!("released/shunt-{RELEASE}")))
}

/// The oldest version that shunt supports and conda-forge has.
pub const OLDEST_KUBERNETES: &str = "1.29";

/// The folder that holds that version's `bin/kube-apiserver`.
pub fn oldest_kubernetes() -> Result<PathBuf> {
    Ok(cache()?.join(format!("kubernetes-{OLDEST_KUBERNETES}")))
}

/// Where containerd, runc, the CNI plugins and busybox are unpacked, as if it were `/`.
pub fn node_packages() -> Result<PathBuf> {
    Ok(cache()?.join("node-1"))
}

/// Where Prometheus and promtool are unpacked, as if it were `/`.
pub fn prometheus_packages() -> Result<PathBuf> {
    Ok(cache()?.join("prometheus-1"))
}

/// Where the packages of nft 0.9.8 are unpacked.
pub fn old_nft() -> Result<PathBuf> {
    Ok(cache()?.join("nft-0.9.8"))
}

/// Looks on the `PATH`, in the system's `sbin`, in `KUBEBUILDER_ASSETS` and in the cache.
pub fn find(program: &str) -> Result<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .chain(env::var_os("KUBEBUILDER_ASSETS").map(PathBuf::from))
        .chain(cache().map(|cache| cache.join("kubernetes/bin")))
        .chain(cache().map(|cache| cache.join("helm/bin")))
        .chain(prometheus_packages().map(|root| root.join("usr/bin")))
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
        .with_context(|| format!("{program} is not installed; `cargo xtask setup` installs it"))
}
