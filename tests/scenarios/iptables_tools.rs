//! The iptables tools misbehave: traffic goes on, and the change arrives once they work again.
//! Also the metrics that only iptables mode has.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use shunt_lab::{Family, Lab, Mode, Scenario, Source, eventually, scenario, tools};

use crate::commands::shunt;
use crate::going_back::kill_shunt;

pub fn all() -> Vec<Scenario> {
    let with_own_path = |scenario: Scenario| {
        let scenario =
            scenario.modes(&[Mode::Iptables]).family(Family::V4).source(Source::Manifests);
        scenario.flags(&["--iptables-sync-period=300ms"]).unstarted().shunt_only()
    };
    vec![
        with_own_path(scenario!(a_failing_restore_loses_no_change)),
        with_own_path(scenario!(a_hanging_restore_is_killed)),
        with_own_path(scenario!(a_missing_restore_is_named)),
        with_own_path(scenario!(ipv4_services_need_no_ip6tables)),
        with_own_path(scenario!(nftables_mode_needs_no_iptables)).modes(&[Mode::Nftables]),
        with_own_path(scenario!(tables_serve_if_shunt_dies_before_their_gate_is_written))
            .modes(&[Mode::Nftables]),
        scenario!(a_change_waits_for_the_xtables_lock).modes(&[Mode::IptablesLegacy]),
        with_own_path(scenario!(rules_and_localhost_connections_are_counted)),
        scenario!(a_check_reads_no_table_that_only_shunt_wrote)
            .modes(&[Mode::Iptables])
            .unstarted()
            .shunt_only(),
        scenario!(a_check_runs_no_tool_for_commits_to_other_tables)
            .modes(&[Mode::Iptables, Mode::Nftables])
            .shunt_only(),
    ]
}

fn a_check_runs_no_tool_for_commits_to_other_tables(lab: &Lab) -> Result<()> {
    let web = lab.service("web").endpoints([&lab.a1]);
    lab.apply(&web)?;
    let check_after_a_commit = |table: &str| {
        lab.node_a.run(&format!("nft add table inet {table}"))?;
        // Traffic changes the rules' counters.
        lab.pod.tcp(web.cluster_ip()).reaches(&[&lab.a1])?;
        shunt(lab, &format!("explain {}", web.cluster_ip()))?.succeeds()?;
        lab.proxy.children_mark()
    };
    // The first check reads what shunt itself has written.
    let before = check_after_a_commit("first")?;
    ensure!(check_after_a_commit("second")? == before, "the check ran a tool");
    Ok(())
}

/// The families are written at once, and neither may take the other's writes for a stranger's.
fn a_check_reads_no_table_that_only_shunt_wrote(lab: &Lab) -> Result<()> {
    let web = lab.service("web").endpoints([&lab.a1]);
    lab.put(&web)?;
    lab.restart(lab.launch())?;
    lab.apply(&web.endpoints([&lab.a2]))?;
    // It is answered between syncs, so the last one's tool has ended.
    shunt(lab, "services")?.says(&["default/web"])?;
    let before = lab.proxy.children_mark()?;
    shunt(lab, &format!("explain {}", web.cluster_ip()))?.succeeds()?;
    ensure!(lab.proxy.children_mark()? == before, "the check ran a tool");
    Ok(())
}

fn a_failing_restore_loses_no_change(lab: &Lab) -> Result<()> {
    let script = "echo no memory left >&2; exit 3";
    survives(lab, |restore| write_script(restore, script), "no memory left")
}

fn a_hanging_restore_is_killed(lab: &Lab) -> Result<()> {
    // It mends itself, so that only one run has to be waited out.
    let real = tools::find("xtables-nft-multi")?;
    let script = format!("/bin/ln -sf {} \"$0\"; /bin/sleep 600", real.display());
    survives(lab, |restore| write_script(restore, &script), "iptables-restore hung")
}

fn a_missing_restore_is_named(lab: &Lab) -> Result<()> {
    survives(lab, |_| Ok(()), "iptables-restore is not on PATH")
}

/// Replaces `iptables-restore` by whatever `sabotage` puts at its path.
fn survives(lab: &Lab, sabotage: impl Fn(&Path) -> Result<()>, complaint: &str) -> Result<()> {
    let web = lab.service("web").endpoints([&lab.a1]);
    let path = start_with(lab, &["iptables", "ip6tables"])?;
    lab.apply(&web)?;
    let traffic = lab.pod.tcp(web.cluster_ip()).keep_reaching(&[&lab.a1, &lab.a2])?;

    let restore = path.join("iptables-restore");
    fs::remove_file(&restore)?;
    sabotage(&restore)?;
    lab.put(&web.endpoints([&lab.a2]))?;
    lab.proxy.health_becomes(503)?;
    lab.proxy.logged(&[complaint])?;

    link_tool(&path, "iptables-restore")?;
    eventually(|| lab.pod.tcp(web.cluster_ip()).reaches(&[&lab.a2]))?;
    lab.proxy.health_becomes(200)?;
    traffic.finish()?.flawless()?;
    let failures =
        lab.proxy.metric("kubeproxy_sync_proxy_rules_iptables_restore_failures_total")?;
    ensure!(failures > 0.0, "no failure was counted");
    Ok(())
}

fn tables_serve_if_shunt_dies_before_their_gate_is_written(lab: &Lab) -> Result<()> {
    let web = lab.service("web").endpoints([&lab.a1]);
    lab.put(&web)?;
    let (path, began) = (tool_path(lab, &["iptables", "ip6tables"])?, lab.folder().join("began"));
    let script = format!(
        r#"rules=$(/bin/cat)
        case $rules in *'*nat'*) : >{began}; while [ -e {began} ]; do /bin/sleep 0.1; done; exit 3;; esac
        echo "$rules" | {real} iptables-restore "$@""#,
        began = began.display(),
        real = tools::find("xtables-nft-multi")?.display(),
    );
    fs::remove_file(path.join("iptables-restore"))?;
    write_script(&path.join("iptables-restore"), &script)?;
    start_on(lab, &path)?;
    eventually(|| Ok(fs::metadata(&began)?))?;
    kill_shunt(lab)?;
    fs::remove_file(began)?;
    for probe in lab.probes(&[&lab.pod, &lab.node_a], &[web.cluster_ip()]) {
        probe.reaches(&[&lab.a1])?;
    }
    Ok(())
}

fn ipv4_services_need_no_ip6tables(lab: &Lab) -> Result<()> {
    let web = lab.service("web").endpoints([&lab.a1]);
    lab.put(&web)?;
    lab.remove(&lab.service("lab-marker-ipv6").families(&[Family::V6]))?;
    let path = start_with(lab, &["iptables"])?;
    eventually(|| lab.pod.tcp(web.cluster_ip()).reaches(&[&lab.a1]))?;
    lab.proxy.health_becomes(200)?;

    link_tool(&path, "ip6tables")?;
    link_tool(&path, "ip6tables-restore")?;
    let six = lab.service("six").families(&[Family::V6]).endpoints([&lab.a1]);
    lab.apply(&six)?;
    lab.pod.tcp(six.cluster_ip()).reaches(&[&lab.a1]).map(drop)
}

fn nftables_mode_needs_no_iptables(lab: &Lab) -> Result<()> {
    lab.iptables("-A FORWARD -p tcp --dport 9 -j DROP")?;
    let web = lab.service("web").endpoints([&lab.a1]);
    start_with(lab, &[])?;
    lab.apply(&web)?;
    lab.pod.tcp(web.cluster_ip()).reaches(&[&lab.a1])?;
    lab.proxy.health_becomes(200)?;
    let warnings = lab.proxy.logged(&["filter table", "not on PATH"])?;
    ensure!(warnings.len() == 1, "{warnings:#?}");
    Ok(())
}

fn a_change_waits_for_the_xtables_lock(lab: &Lab) -> Result<()> {
    let web = lab.service("web").endpoints([&lab.a1]);
    lab.apply(&web)?;
    let lock = lab.node_a.enter(|| Ok(File::create("/run/xtables.lock")?))?;
    lock.lock()?;
    lab.put(&web.endpoints([&lab.a2]))?;
    let inode = format!(":{} ", lock.metadata()?.ino());
    eventually(|| {
        let locks = fs::read_to_string("/proc/locks")?;
        let is_waiter = |line: &str| line.contains("->") && line.contains(&inode);
        ensure!(locks.lines().any(is_waiter), "nobody waits for the lock");
        Ok(())
    })?;
    let probe = lab.pod.tcp(web.cluster_ip());
    probe.reaches(&[&lab.a1])?;
    lock.unlock()?;
    eventually(|| probe.reaches(&[&lab.a2])).map(drop)
}

fn rules_and_localhost_connections_are_counted(lab: &Lab) -> Result<()> {
    let web = lab.service("web").type_node_port().endpoints([&lab.a1, &lab.b1]);
    lab.restart(lab.launch())?;
    lab.apply(&web)?;
    let localhost = (Family::V4.loopback(), web.node_port(&lab.node_a).port());
    lab.node_a.tcp(localhost.into()).sample(3)?;
    lab.outside.tcp(web.node_port(&lab.node_a)).answer()?;
    let rules = lab.iptables("-t nat -S")?.lines().filter(|line| line.starts_with("-A")).count();
    eventually(|| {
        let total = r#"kubeproxy_sync_proxy_rules_iptables_total{ip_family="IPv4",table="nat"}"#;
        let accepted = "kubeproxy_iptables_localhost_nodeports_accepted_packets_total";
        let counted = (lab.proxy.metric(total)?, lab.proxy.metric(accepted)?);
        ensure!(counted == (rules as f64, 3.0), "counted {counted:?} with {rules} rules");
        Ok(())
    })
}

/// Starts the proxy with only these tools and their restores on its PATH, and returns that folder.
fn start_with(lab: &Lab, names: &[&str]) -> Result<PathBuf> {
    let path = tool_path(lab, names)?;
    start_on(lab, &path)?;
    Ok(path)
}

fn tool_path(lab: &Lab, names: &[&str]) -> Result<PathBuf> {
    let path = lab.folder().join("path");
    fs::create_dir(&path)?;
    for name in names {
        link_tool(&path, name)?;
        link_tool(&path, &format!("{name}-restore"))?;
    }
    Ok(path)
}

fn start_on(lab: &Lab, path: &Path) -> Result<()> {
    let mut command = lab.proxy.command(lab.launch())?;
    command.env("PATH", path);
    lab.proxy.start_command(command, lab.mode())
}

pub fn link_tool(path: &Path, name: &str) -> Result<()> {
    symlink(tools::find("xtables-nft-multi")?, path.join("new"))?;
    Ok(fs::rename(path.join("new"), path.join(name))?)
}

pub fn write_script(path: &Path, script: &str) -> Result<()> {
    fs::write(path, format!("#!/bin/sh\n{script}\n"))?;
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o755))?)
}
