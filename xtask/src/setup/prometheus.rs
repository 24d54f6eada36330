//! Prometheus and promtool, against which the dashboard and the alerts are checked.

use anyhow::Result;
use xshell::Shell;

use super::unpack::unpack;
use crate::tools;

pub fn prometheus(sh: &Shell) -> Result<()> {
    unpack(sh, &tools::prometheus_packages()?, &["prometheus"])
}
