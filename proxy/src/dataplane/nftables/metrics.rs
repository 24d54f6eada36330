//! kube-proxy's metrics of its nftables mode.

use std::sync::LazyLock;

use anyhow::Result;
use prometheus_client::metrics::counter::Counter;

use crate::metrics::PerFamily;
use crate::plan::Plan;

pub(super) struct Failures {
    pub sync: PerFamily<Counter>,
    pub cleanup: PerFamily<Counter>,
}

pub(super) static FAILURES: LazyLock<Failures> = LazyLock::new(|| Failures {
    sync: PerFamily::register(
        "kubeproxy_sync_proxy_rules_nftables_sync_failures",
        "Syncs whose nftables transaction failed",
        Counter::default,
    ),
    cleanup: PerFamily::register(
        "kubeproxy_sync_proxy_rules_nftables_cleanup_failures",
        "Failed attempts to remove an earlier proxy's rules",
        Counter::default,
    ),
});

/// A success counts as zero, so that the series exists before the first failure.
pub(super) fn counted(
    failures: &PerFamily<Counter>,
    plan: &Plan,
    result: Result<()>,
) -> Result<()> {
    for &family in plan.families.keys() {
        failures.of(family).inc_by(result.is_err().into());
    }
    result
}
