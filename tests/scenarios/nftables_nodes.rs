//! nftables mode on nodes that are out of the ordinary.

use std::fs::{self, File};
use std::process::{Child, Command};

use anyhow::{Result, ensure};
use itertools::Itertools;
use nix::sched::{CloneFlags, setns};
use shunt_lab::Mode::{Ebpf, Nftables};
use shunt_lab::{Family, Host, Lab, Scenario, Source, eventually, scenario, tools};

use crate::schedulers::scheduled;

pub fn all() -> Vec<Scenario> {
    [
        scenario!(an_old_nft_lists_the_rules).modes(&[Nftables, Ebpf]).family(Family::V4),
        scenario!(affinity_works_in_a_user_namespace).modes(&[Nftables]).unstarted(),
    ]
    .map(|it| it.source(Source::Manifests).shunt_only())
    .into()
}

fn an_old_nft_lists_the_rules(lab: &Lab) -> Result<()> {
    let web = |name| lab.service(name).dual_stack().every_frontend().endpoints([&lab.a1, &lab.b1]);
    let sticky = web("sticky").external_local().affinity(600);
    lab.apply(&[&web("plain").source_ranges(["192.0.2.0/24"]), &sticky])?;
    for name in ["round-robin", "least-connections", "source-hash", "flow-hash"] {
        let under = |name: &str, scheduler| scheduled(lab, name, scheduler).dual_stack();
        let services = [under(name, name), under(&format!("sticky-{name}"), name).affinity(600)];
        lab.apply(&services.map(|it| it.type_node_port().endpoints([&lab.a1, &lab.b1])))?;
    }
    for family in Family::BOTH {
        let probes = lab.probes(&lab.clients(), &[sticky.families(&[family]).cluster_ip()]);
        probes.iter().try_for_each(|probe| probe.answer().map(drop))?;
    }
    lists_with_both_nfts(&lab.node_a, "pins")
}

pub fn lists_with_both_nfts(node: &Host, pins: &str) -> Result<()> {
    let root = tools::old_nft()?;
    ensure!(root.exists(), "nft 0.9.8 is missing; `cargo xtask setup` unpacks it");
    let libraries = root.join(format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH));
    let old =
        format!("env LD_LIBRARY_PATH={} {}/usr/sbin/nft", libraries.display(), root.display());
    ensure!(node.inspect(&format!("{old} --version"))?.contains("v0.9.8"));
    for nft in [&old, "nft"] {
        node.inspect(&format!("{nft} --json list ruleset"))?;
        let listing = node.inspect(&format!("{nft} list ruleset"))?;
        let mut maps = listing.split("\n\n").filter(|it| it.contains(&format!("map {pins} {{")));
        ensure!(maps.any(|map| map.contains("expires")), "{nft} shows no pin: {listing}");
    }
    Ok(())
}

/// The kernel refuses to let rules there write to packets.
fn affinity_works_in_a_user_namespace(lab: &Lab) -> Result<()> {
    let (node, owner) = rootless_node(lab)?;
    let start = || {
        let shunt = lab.proxy.command(lab.launch())?;
        let mut command = Command::new("nsenter");
        command.args(["--user", "--net", &format!("--target={}", owner.0.id())]);
        command.arg(shunt.get_program()).args(shunt.get_args());
        lab.proxy.start_command(command, lab.mode())
    };
    let (plain, sticky) = (lab.service("plain"), lab.service("sticky").affinity(600));
    let [turns, hashed] =
        ["round-robin", "flow-hash"].map(|it| scheduled(lab, it, it).affinity(600));
    let sticky = [sticky, turns, hashed];
    let probes = lab.probes(&[&node], &sticky.each_ref().map(|it| it.cluster_ip()));
    let sticks_to = |pod| probes.iter().try_for_each(|it| it.reaches(&[pod]).map(drop));
    // One file holds all Services, so the plain one shows when the others are programmed.
    let apply = |pods: &[&Host], marker: &Host| {
        let sticky = sticky.iter().map(|it| it.endpoints(pods.iter().copied()));
        lab.put(&sticky.chain([plain.endpoints([marker])]).collect_vec())?;
        eventually(|| node.tcp(plain.cluster_ip()).reaches(&[marker]).map(drop))
    };
    start()?;
    apply(&[], &lab.a1)?;
    apply(&[&lab.a1], &lab.a2)?;
    sticks_to(&lab.a1)?;
    let all = [&lab.a1, &lab.a2, &lab.b1, &lab.b2];
    apply(&all, &lab.a1)?;
    sticks_to(&lab.a1)?;
    lab.proxy.stop()?;
    start()?;
    apply(&all, &lab.a2)?;
    sticks_to(&lab.a1)?;
    apply(&all[1..], &lab.a1)?;
    probes.iter().map(|it| it.sticks_to_one_of(&all[1..])).try_collect::<_, Vec<_>, _>()?;
    lists_with_both_nfts(&node, "frontend-pins")
}

/// Keeps a user namespace alive.
struct Owner(Child);

impl Drop for Owner {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A host beside `node_a`'s pods whose network belongs to a new user namespace.
fn rootless_node(lab: &Lab) -> Result<(Host, Owner)> {
    let node = lab.add_host("rootless", [10, 244, 1, 100], None)?;
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "sleep", "600"]);
    let owner = Owner(node.spawn(command)?);
    let process = format!("/proc/{}", owner.0.id());
    eventually(|| {
        ensure!(fs::read_to_string(format!("{process}/comm"))? == "sleep\n", "no namespace yet");
        Ok(())
    })?;
    let network = File::open(format!("{process}/ns/net"))?;
    node.enter(move || Ok(setns(network, CloneFlags::CLONE_NEWNET)?))?;
    node.set_sysctl("net/ipv6/conf/default/accept_dad", "0")?;
    lab.attach_pod(&node, &lab.node_a)?;
    Ok((node, owner))
}
