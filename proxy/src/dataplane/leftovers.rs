//! Removes what kube-proxy or another mode left on the node: at take-over, and for `--cleanup`.

use anyhow::Result;
use itertools::iproduct;

use super::xtables::{Forward, Host, Table, Variant, all_of};
use super::{ebpf, iptables, ipvs, nftables};
use crate::config::{DataplaneSettings, Mode};
use crate::net::Family;

/// Removes all but what `mode` itself has just written, and goes on past errors. `own` is the
/// iptables variant in which that mode keeps its chains.
pub(crate) fn take_over(
    mode: Mode,
    own: Option<Variant>,
    settings: &DataplaneSettings,
) -> Result<()> {
    remove_all_but(Some(mode), own, settings)
}

/// Removes all that any mode of shunt or kube-proxy left, and goes on past errors.
pub(crate) fn remove_all(settings: &DataplaneSettings) -> Result<()> {
    all_of([remove_all_but(None, None, settings), Forward::remove(&Host::default())])
}

fn remove_all_but(
    kept: Option<Mode>,
    own: Option<Variant>,
    settings: &DataplaneSettings,
) -> Result<()> {
    let host = Host::default();
    let mut outcomes = Vec::new();
    if kept != Some(Mode::Ebpf) {
        outcomes.push(ebpf::remove_ours(settings));
    }
    // Before the ipsets and counters, which the kernel keeps while a rule uses them.
    for (variant, family) in iproduct!(Variant::ALL, Family::ALL) {
        // A mode's reconcile has already replaced the chains of the tables that it writes.
        let tables: &[Table] = match kept.filter(|_| own == Some(variant)) {
            Some(Mode::Ipvs) => &[],
            Some(Mode::Iptables) => &[Table::Mangle],
            _ => &[Table::Nat, Table::Filter, Table::Mangle],
        };
        outcomes.push(host.keeper(variant, family).remove_proxy_chains(tables));
    }
    if kept != Some(Mode::Iptables) {
        iptables::remove_counters();
    }
    if kept != Some(Mode::Ipvs) {
        outcomes.push(ipvs::remove_ours(settings));
    }
    outcomes.push(ipvs::remove_kube_proxy(settings));
    if !matches!(kept, Some(Mode::Nftables | Mode::Ebpf)) {
        outcomes.push(nftables::remove_ours(settings));
    }
    outcomes.push(nftables::remove_kube_proxy(settings));
    all_of(outcomes)
}
