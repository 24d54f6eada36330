//! The real kube-proxy starts where shunt was stopped or killed, with no clean-up in between.

use anyhow::{Context, Result, ensure};
use itertools::{Itertools, iproduct};
use shunt_lab::Mode::{Ebpf, Iptables, IptablesLegacy, Ipvs, Nftables};
use shunt_lab::{
    Family, Lab, Launch, Mode, Program, Scenario, Service, Source, Tally, eventually, scenario,
};

pub fn all() -> Vec<Scenario> {
    [
        scenario!(to_kube_proxys_iptables_mode).modes(&Mode::WITHOUT_IPVS),
        scenario!(to_kube_proxys_iptables_mode).modes(&[Ipvs]).costly(),
        scenario!(to_kube_proxys_nftables_mode).modes(&Mode::WITHOUT_IPVS),
        scenario!(to_kube_proxys_ipvs_mode).modes(&[Iptables, Nftables, Ipvs]).in_guest().costly(),
    ]
    // Each sends traffic in both families at once.
    .map(|it| it.family(Family::V4).source(Source::Mock).unstarted().shunt_only())
    .into()
}

fn to_kube_proxys_iptables_mode(lab: &Lab) -> Result<()> {
    let mode = if lab.mode() == IptablesLegacy { IptablesLegacy } else { Iptables };
    Services::of(lab).go_back(mode)?.iter().try_for_each(|it| it.flawless().map(drop))?;
    ensure!(!calico_would_use_nftables(lab)?, "kube-proxy's table has appeared");
    Ok(())
}

fn to_kube_proxys_ipvs_mode(lab: &Lab) -> Result<()> {
    Services::of(lab).go_back(Ipvs)?.iter().try_for_each(|it| it.flawless().map(drop))
}

/// That mode deletes iptables' rules as it starts. So new connections fail until its first sync,
/// unless shunt has a gate in the table that an earlier kube-proxy left.
fn to_kube_proxys_nftables_mode(lab: &Lab) -> Result<()> {
    let services = Services::of(lab);
    for has_gate in [false, matches!(lab.mode(), Nftables | Ebpf)] {
        for tally in services.go_back(Nftables)? {
            ensure!(tally.broken.is_empty(), "open connections broke: {:?}", tally.broken);
            if has_gate {
                tally.flawless()?;
            }
        }
    }
    Ok(())
}

/// Calico's automatic mode asks this of the node.
pub fn calico_would_use_nftables(lab: &Lab) -> Result<bool> {
    let listed: serde_json::Value =
        serde_json::from_str(&lab.node_a.inspect("nft --json list chains")?)?;
    let entries = listed["nftables"].as_array().context("nft listed nothing")?;
    Ok(entries.iter().any(|entry| entry["chain"]["table"] == "kube-proxy"))
}

/// Kills shunt, and waits until its tables know.
pub fn kill_shunt(lab: &Lab) -> Result<()> {
    lab.proxy.kill()?;
    if !matches!(lab.mode(), Nftables | Ebpf) {
        return Ok(());
    }
    ["ip", "ip6"].iter().try_for_each(|family| {
        eventually(|| {
            let set = lab.node_a.inspect(&format!("nft list set {family} shunt heartbeat"))?;
            ensure!(!set.contains("expires"), "the heartbeat goes on: {set}");
            Ok(())
        })
    })
}

/// Each gets another verdict under kube-proxy than the one that shunt left.
struct Services<'a> {
    lab: &'a Lab,
    moved: Service,
    sticky: Service,
    rejected: Service,
    dropped: Service,
    restricted: Service,
    emptied: Service,
    deleted: Service,
}

impl Services<'_> {
    fn of(lab: &Lab) -> Services<'_> {
        let service = |name| lab.service(name).dual_stack().endpoints([&lab.a1]);
        let nobody = ["192.0.2.0/24", "2001:db8::/64"];
        Services {
            lab,
            moved: service("moved").type_node_port().endpoints([&lab.a1, &lab.b1]),
            sticky: service("sticky").affinity(600),
            rejected: service("rejected").type_node_port().no_endpoints(),
            dropped: service("dropped").internal_local().endpoints([&lab.b1]),
            restricted: service("restricted").type_load_balancer().source_ranges(nobody),
            emptied: service("emptied"),
            deleted: service("deleted"),
        }
    }

    /// Runs shunt and then kube-proxy in `mode`. Returns what came of the traffic in between.
    fn go_back(&self, mode: Mode) -> Result<Vec<Tally>> {
        let Services { lab, moved, sticky, rejected, dropped, restricted, emptied, deleted } = self;
        lab.put(&[moved, sticky, rejected, dropped, restricted, emptied, deleted])?;
        let had_table = calico_would_use_nftables(lab)?;
        let full_syncs = || lab.proxy.log().matches("synced all rules").count();
        let earlier = full_syncs();
        lab.restart(lab.launch())?;
        // Traffic flows before the gate is written.
        eventually(|| (full_syncs() > earlier).then_some(()).context("shunt is still syncing"))?;
        lab.proxy.await_fast_path()?;
        ensure!(calico_would_use_nftables(lab)? == had_table, "Calico would change its dataplane");
        let mut traffic = Vec::new();
        for family in Family::BOTH {
            let moved = moved.families(&[family]);
            let (inside, outside) = (moved.cluster_ip(), moved.node_port(&lab.node_a));
            let second = family.pick(lab.outside.tcp(outside), lab.node_a.tcp(inside));
            // More traffic would starve the proxy of the guest's one CPU.
            let count = if mode == Ipvs || lab.mode() == Ipvs { 1 } else { 2 };
            for probe in [second, lab.pod.tcp(inside)].iter().take(count) {
                traffic.push(probe.keep_reaching(&[&lab.a1, &lab.b1])?);
            }
            lab.pod.tcp(sticky.families(&[family]).cluster_ip()).reaches(&[&lab.a1])?;
        }

        kill_shunt(lab)?;
        traffic.iter().try_for_each(|it| it.let_run(2))?;
        for it in &traffic {
            it.tally().flawless().context("while no proxy ran")?;
        }
        // The lab's iptables variant stays first on the PATH, as in kube-proxy's image.
        let variant = if lab.mode() == IptablesLegacy { IptablesLegacy } else { mode };
        let flags = [format!("--proxy-mode={}", mode.flag()), JSON.into()];
        lab.restart(&Launch::new(Program::KubeProxy, variant).flags(flags))?;
        let tallies = traffic.into_iter().map(|it| it.finish()).try_collect()?;
        self.kube_proxy_rules(mode)?;
        Ok(tallies)
    }

    fn kube_proxy_rules(&self, mode: Mode) -> Result<()> {
        let Services { lab, moved, sticky, rejected, dropped, restricted, emptied, deleted } = self;
        let opened = restricted.source_ranges(["0.0.0.0/0", "::/0"]);
        let served = [moved, sticky, rejected, dropped, &opened].map(|it| it.endpoints([&lab.a2]));
        lab.put(&served)?;
        lab.put(&emptied.no_endpoints())?;
        lab.delete(deleted)?;
        lab.sync()?;
        for (family, client) in iproduct!(Family::BOTH, [&lab.pod, &lab.node_a]) {
            let of = |service: &Service| service.families(&[family]);
            let frontends = served.iter().flat_map(|it| of(it).frontends(&lab.node_a));
            for probe in frontends.map(|frontend| client.tcp(frontend)) {
                let answer = probe.answer()?;
                ensure!(answer.is_from(&lab.a2), "{probe} reached {}", answer.server);
            }
            // Only kube-proxy's ipvs mode knows of virtual servers.
            if lab.mode() != Ipvs || mode == Ipvs {
                client.tcp(of(emptied).cluster_ip()).misses(&lab.a1)?;
                client.tcp(of(deleted).cluster_ip()).misses(&lab.a1)?;
            }
        }
        Ok(())
    }
}

/// The mock API server has no other encoding for kube-proxy.
const JSON: &str = "--kube-api-content-type=application/json";
