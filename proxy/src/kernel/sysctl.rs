//! Numeric sysctls, named by their path under `/proc/sys`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

pub(crate) fn read(name: &str) -> Result<u64> {
    let text = fs::read_to_string(Path::new("/proc/sys").join(name));
    let text = text.with_context(|| format!("cannot read sysctl {name}"))?;
    text.trim().parse().with_context(|| format!("sysctl {name} is not a number"))
}

/// Writes only a differing value, so that a node prepared by `--init-only` needs no privilege.
pub(crate) fn ensure(name: &str, value: u64) -> Result<()> {
    if read(name)? != value {
        fs::write(Path::new("/proc/sys").join(name), value.to_string())
            .with_context(|| format!("cannot set sysctl {name} to {value}"))?;
        tracing::info!(name, value, "set a sysctl");
    }
    Ok(())
}
