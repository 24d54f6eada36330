//! Removes what kube-proxy or another mode left on the node: at take-over, and for `--cleanup`.

use anyhow::Result;
use itertools::iproduct;

use super::xtables::{
    ChainWriter, FilterAccepts, IptablesTable, IptablesTools, Variant, all_of, has_nft_table,
};
use super::{Dataplane, ebpf, iptables, ipvs, nftables};
use crate::config::{DataplaneSettings, Mode};
use crate::net::Family;
use crate::plan::Plan;

/// Kernel state that shows that a proxy runs on this node, or did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Leftover {
    /// True if shunt left it, false if kube-proxy did.
    pub is_shunts: bool,
    pub mode: Mode,
    pub what: String,
}

/// Only reads. ebpf mode also shows as nftables mode, whose table it uses.
pub(crate) fn find(settings: &DataplaneSettings) -> Result<Vec<Leftover>> {
    /// A chain of the nat table that only one proxy in one mode has.
    const MARKER_CHAINS: [(&str, bool, Mode); 4] = [
        ("KUBE-SVC-ADDRESSES", true, Mode::Iptables),
        ("SHUNT-IPVS-SERVE", true, Mode::Ipvs),
        ("KUBE-PROXY-CANARY", false, Mode::Iptables),
        ("KUBE-LOAD-BALANCER", false, Mode::Ipvs),
    ];
    let (tools, mut found) = (IptablesTools::default(), Vec::new());
    for (variant, family) in iproduct!(Variant::ALL, Family::ALL) {
        let is_marker = |chain: &str| MARKER_CHAINS.iter().any(|(marker, ..)| *marker == chain);
        let chains = tools.chains(variant, family, IptablesTable::Nat, is_marker)?;
        for (marker, is_shunts, mode) in MARKER_CHAINS {
            if chains.iter().any(|chain| chain == marker) {
                let what = format!("{family} chains of iptables-{variant}");
                found.push(Leftover { is_shunts, mode, what });
            }
        }
    }
    for (table, family) in iproduct!([nftables::TABLE, nftables::KUBE_PROXY_TABLE], Family::ALL) {
        let is_shunts = table == nftables::TABLE;
        if has_nft_table(family, table)? && (is_shunts || nftables::has_kube_proxy_rules(family)?) {
            let what = format!("{family} nftables table {table}");
            found.push(Leftover { is_shunts, mode: Mode::Nftables, what });
        }
    }
    found.extend(ebpf::pinned(settings).map(|folder| Leftover {
        is_shunts: true,
        mode: Mode::Ebpf,
        what: format!("eBPF pins in {}", folder.display()),
    }));
    Ok(found)
}

/// Removes everything but what `dataplane`, which runs `mode`, has just written. Goes on past
/// errors. Call it after the first reconcile, so that new connections always find rules.
pub(crate) fn take_over(
    mode: Mode,
    dataplane: &dyn Dataplane,
    plan: &Plan,
    settings: &DataplaneSettings,
) -> Result<()> {
    let outcome = remove_all_but(Some(mode), dataplane.iptables_variant(), settings);
    if mode == Mode::Nftables { nftables::count_cleanup(plan, outcome) } else { outcome }
}

/// Removes all that any mode of shunt or kube-proxy left, and goes on past errors.
pub(crate) fn remove_all(settings: &DataplaneSettings) -> Result<()> {
    all_of([remove_all_but(None, None, settings), FilterAccepts::remove(&IptablesTools::default())])
}

/// `own` is the iptables variant in which the `kept` mode has its chains.
fn remove_all_but(
    kept: Option<Mode>,
    own: Option<Variant>,
    settings: &DataplaneSettings,
) -> Result<()> {
    let tools = IptablesTools::default();
    let mut outcomes = Vec::new();
    if kept != Some(Mode::Ebpf) {
        outcomes.push(ebpf::remove_ours(settings));
    }
    // Before the slow steps: these tables clear the connection mark, which other modes need.
    let uses_nftables = matches!(kept, Some(Mode::Nftables | Mode::Ebpf));
    outcomes.push(match kept {
        Some(_) => {
            nftables::empty_kube_proxy_table(uses_nftables.then_some(settings.connection_mark))
        }
        None => nftables::remove_kube_proxy(settings),
    });
    if !uses_nftables {
        outcomes.push(nftables::remove_ours(settings));
    }
    // Rules go first: the kernel refuses to delete an ipset or counter that a rule uses.
    for (variant, family) in iproduct!(Variant::ALL, Family::ALL) {
        // A mode's reconcile has already replaced the chains of the tables that it writes.
        let tables: &[IptablesTable] = match kept.filter(|_| own == Some(variant)) {
            Some(Mode::Ipvs) => &[],
            Some(Mode::Iptables) => &[IptablesTable::Mangle],
            Some(Mode::Nftables | Mode::Ebpf) => &[IptablesTable::Filter, IptablesTable::Mangle],
            None => &[IptablesTable::Nat, IptablesTable::Filter, IptablesTable::Mangle],
        };
        outcomes.push(ChainWriter::new(&tools, variant, family).remove_proxy_chains(tables));
    }
    if kept != Some(Mode::Iptables) {
        iptables::remove_counters();
        outcomes.push(iptables::remove_pin_sets());
    }
    outcomes.push(match kept {
        None => ipvs::remove_ours(settings),
        Some(Mode::Ipvs) => ipvs::end_drain(own),
        Some(_) => ipvs::drain(settings).map(drop),
    });
    outcomes.push(ipvs::remove_kube_proxy(settings));
    all_of(outcomes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dataplane::xtables::testing::tamper;
    use crate::plan::samples::every_kind;
    use crate::testing::in_new_network;

    #[test]
    fn each_proxy_is_recognised_by_what_it_left() {
        let (mut settings, no_pins) = (DataplaneSettings::default(), tempfile::tempdir().unwrap());
        settings.ebpf.pin_root = no_pins.path().into();
        in_new_network(|| {
            assert_eq!(find(&settings).unwrap(), []);
            nftables::open(&settings).unwrap().reconcile(&every_kind()).unwrap();
            iptables::open(&settings).unwrap().reconcile(&every_kind()).unwrap();
            tamper(Variant::Legacy, Family::V6, "nat", "-N KUBE-LOAD-BALANCER");
            let found = find(&settings).unwrap();
            let count = |owner| found.iter().filter(|it| (it.is_shunts, it.mode) == owner).count();
            let owners = [(true, Mode::Iptables), (true, Mode::Nftables), (false, Mode::Ipvs)];
            assert_eq!((owners.map(count), found.len()), ([2, 2, 1], 5));
        });
    }
}
