//! The fast path across restarts, meddling, and nodes that lack what it needs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use anyhow::{Result, ensure};
use shunt_lab::Protocol::{Tcp, Udp};
use shunt_lab::guest::GuestKernel;
use shunt_lab::{Family, Lab, Mode, Scenario, Source, eventually, scenario, tools};

use crate::fast_path_flows::{becomes_slow, busy_flow};
use crate::fast_path_picks::{picked_by_ebpf, picked_service};

pub fn all() -> Vec<Scenario> {
    let scenarios = [
        scenario!(both_layers_work_on_the_oldest_kernel).on_kernels(&[GuestKernel::V6_1]),
        scenario!(both_layers_work_on_other_kernels).on_kernels(&[GuestKernel::V6_12]).costly(),
        scenario!(the_cgroup_flag_and_the_connects_counter_remain)
            .flags(&["--ebpf-cgroup-root=/run"]),
        scenario!(without_a_bpffs_both_layers_work_unpinned).flags(&["--ebpf-pin-root=/run"]),
        scenario!(without_the_right_to_load_programs_the_slow_path_serves).unstarted(),
        scenario!(a_restart_adopts_the_pins_and_loses_no_connection),
        scenario!(an_unattended_fast_path_stands_aside),
        scenario!(leaving_ebpf_mode_removes_every_program_and_pin),
        scenario!(removed_pins_and_programs_are_restored).flags(&["--iptables-sync-period=200ms"]),
    ];
    let in_ebpf_mode = |scenario: Scenario| scenario.modes(&[Mode::Ebpf]).shunt_only();
    scenarios.map(|it| in_ebpf_mode(it.family(Family::V4).source(Source::Manifests))).into()
}

const PINS: &str = "/sys/fs/bpf/shunt";

pub fn layers_become(lab: &Lab, wanted: bool) -> Result<()> {
    eventually(|| {
        for layer in ["pick", "flow"] {
            let active =
                lab.proxy.metric(&format!(r#"shunt_fast_path_active{{layer="{layer}"}}"#))?;
            ensure!((active == 1.0) == wanted, "the {layer} layer reports {active}");
        }
        Ok(())
    })
}

fn warns_once(lab: &Lab, words: &[&str]) -> Result<()> {
    lab.sync()?;
    let lines = lab.proxy.logged(words)?;
    ensure!(lines.len() == 1, "more than one warning: {lines:?}");
    Ok(())
}

fn has_tc_program(lab: &Lab) -> Result<bool> {
    let filters = lab.node_a.inspect("tc filter show dev wan0 ingress")?;
    Ok(filters.contains("shunt_ingress") || !lab.node_a.tcx_programs("wan0")?.is_empty())
}

fn both_layers_work_on_the_oldest_kernel(lab: &Lab) -> Result<()> {
    both_layers_work_on_other_kernels(lab)
}

fn both_layers_work_on_other_kernels(lab: &Lab) -> Result<()> {
    for family in Family::BOTH {
        let web = lab.service(family.pick("four", "six")).families(&[family]).endpoints([&lab.a1]);
        lab.apply(&web)?;
        picked_by_ebpf(lab, &lab.pod.tcp(web.cluster_ip()), &[&lab.a1])?;
        lab.proxy.shortcuts(&mut lab.pod.tcp(web.cluster_ip()).open()?)?;
        lab.proxy.shortcuts(&mut lab.outside.udp(web.cluster_ip()).open()?)?;
    }
    // The verifier judges the program of direct forwarding only when a Service asks for it.
    let direct = lab.direct_service("direct").endpoints([&lab.a1]);
    lab.apply(&direct)?;
    lab.outside.tcp(direct.load_balancer()).reaches(&[&lab.a1])?.source_kept()?;
    let has_tcx = !lab.node_a.read("/proc/sys/kernel/osrelease")?.starts_with("6.1.");
    ensure!(
        lab.node_a.tcx_programs("wan0")?.len() == usize::from(has_tcx),
        "clsact is for a kernel without tcx"
    );

    let mut flow = busy_flow(lab, Udp, &lab.b1)?;
    lab.make_links_like_cards()?;
    lab.restart_with_xdp()?;
    // Linux 6.1 does not say whether a veth takes frames from XDP.
    let sending = if has_tcx { 2 } else { 0 };
    lab.proxy.await_xdp([2, 2, sending])?;
    lab.proxy.shortcuts_in_xdp(&mut flow, sending.into(), 0)?;
    lab.restart(&lab.launch().mode(Mode::Nftables))?;
    becomes_slow(lab, &mut flow)?;
    eventually(|| {
        ensure!(!has_tc_program(lab)?, "a tc program is still attached");
        Ok(())
    })
}

fn the_cgroup_flag_and_the_connects_counter_remain(lab: &Lab) -> Result<()> {
    picked_service(lab, &[&lab.a1])?;
    layers_become(lab, true)?;
    ensure!(lab.proxy.metric("shunt_fast_path_connects_total")? == 0.0, "a connect was counted");
    // The shipped alert fires for any series of this metric that is 0.
    let page = lab.proxy.inquire("/metrics")?.body;
    let mut layers = page.lines().filter(|line| line.starts_with("shunt_fast_path_active"));
    ensure!(layers.all(|line| line.ends_with(" 1")), "a layer passes for broken:\n{page}");
    Ok(())
}

fn without_a_bpffs_both_layers_work_unpinned(lab: &Lab) -> Result<()> {
    layers_become(lab, true)?;
    warns_once(lab, &["/run is not a bpffs"])?;
    let web = picked_service(lab, &[&lab.a1])?;
    let mut flow = busy_flow(lab, Tcp, &lab.a1)?;
    lab.restart(lab.launch())?;
    lab.proxy.shortcuts(&mut flow)?;
    picked_by_ebpf(lab, &lab.pod.tcp(web.cluster_ip()), &[&lab.a1])
}

fn without_the_right_to_load_programs_the_slow_path_serves(lab: &Lab) -> Result<()> {
    let shunt = lab.proxy.command(lab.launch())?;
    let mut command = Command::new(tools::find("setpriv")?);
    command.args(["--bounding-set=-bpf,-sys_admin", "--inh-caps=-all"]);
    command.arg(shunt.get_program()).args(shunt.get_args());
    command.envs(shunt.get_envs().filter_map(|(name, value)| Some((name, value?))));
    lab.proxy.start_command(command, Mode::Ebpf)?;

    let web = lab.service("web").endpoints([&lab.a1]);
    lab.apply(&web)?;
    lab.probes(&lab.clients(), &[web.cluster_ip()])
        .iter()
        .try_for_each(|probe| probe.answer().map(drop))?;
    layers_become(lab, false)?;
    warns_once(lab, &["the fast path is off", "Operation not permitted"])
}

/// Each pin's name and inode.
fn pins(lab: &Lab) -> Result<Vec<(String, u64)>> {
    lab.node_a.enter(|| {
        let entries = fs::read_dir(format!("{PINS}/v3"))?.map(|entry| {
            let entry = entry?;
            Ok((entry.file_name().display().to_string(), entry.metadata()?.ino()))
        });
        let mut pins = entries.collect::<Result<Vec<_>>>()?;
        pins.sort();
        Ok(pins)
    })
}

fn a_restart_adopts_the_pins_and_loses_no_connection(lab: &Lab) -> Result<()> {
    let pods = [&lab.a1, &lab.b1];
    let web = picked_service(lab, &pods)?;
    let probe = lab.pod.tcp(web.cluster_ip());
    let (mut held, mut flow) = (probe.open()?, busy_flow(lab, Tcp, &lab.b1)?);
    let before = pins(lab)?;
    lab.node_a.enter(|| Ok(fs::create_dir(format!("{PINS}/v0"))?))?;

    let traffic = probe.keep_reaching(&pods)?;
    lab.restart(lab.launch())?;
    layers_become(lab, true)?;
    lab.proxy.kill()?;
    traffic.let_run(10)?;
    lab.restart(lab.launch())?;
    layers_become(lab, true)?;
    traffic.finish()?.flawless()?;

    ensure!(pins(lab)? == before, "the pins were replaced");
    ensure!(lab.node_a.inspect(&format!("ls {PINS}"))? == "v3\n", "another layout's pins stay");
    held.ask()?;
    lab.proxy.shortcuts(&mut flow)?;
    picked_by_ebpf(lab, &probe, &pods)
}

/// Whatever takes the node over, it is not overruled by the programs that shunt left.
fn an_unattended_fast_path_stands_aside(lab: &Lab) -> Result<()> {
    let web = picked_service(lab, &[&lab.a1])?;
    let mut flow = busy_flow(lab, Udp, &lab.a1)?;
    lab.proxy.kill()?;
    becomes_slow(lab, &mut flow)?;
    lab.node_a.run("nft delete table ip shunt")?;
    lab.pod.tcp(web.cluster_ip()).reaches(&[&lab.gateway]).map(drop)
}

fn leaving_ebpf_mode_removes_every_program_and_pin(lab: &Lab) -> Result<()> {
    let web = picked_service(lab, &[&lab.a1])?;
    let mut held = lab.pod.tcp(web.cluster_ip()).open()?;
    let mut flow = busy_flow(lab, Tcp, &lab.a1)?;
    ensure!(has_tc_program(lab)?, "no tc program to remove");

    lab.restart(&lab.launch().mode(Mode::Iptables))?;
    eventually(|| {
        ensure!(!lab.node_a.inspect("ls /sys/fs/bpf")?.contains("shunt"), "the pins stay");
        ensure!(!lab.node_a.inspect("nft list tables")?.contains("shunt"), "a table stays");
        ensure!(!has_tc_program(lab)?, "a tc program is still attached");
        Ok(())
    })?;
    held.ask()?;
    flow.ask().map(drop)
}

fn removed_pins_and_programs_are_restored(lab: &Lab) -> Result<()> {
    let web = picked_service(lab, &[&lab.a1])?;
    let mut flow = busy_flow(lab, Udp, &lab.a1)?;
    match lab.node_a.tcx_programs("wan0")?[..] {
        [ours] => lab.node_a.detach_tcx("wan0", ours)?,
        _ => drop(lab.node_a.run("tc qdisc del dev wan0 clsact")?),
    }
    lab.proxy.logged(&["repairing", "shunt_ingress was detached"])?;
    lab.proxy.shortcuts(&mut flow)?;

    let count = pins(lab)?.len();
    lab.node_a.enter(|| Ok(fs::remove_dir_all(PINS)?))?;
    lab.proxy.logged(&["repairing", "no longer pinned"])?;
    eventually(|| {
        ensure!(pins(lab)?.len() == count, "some pins are missing");
        Ok(())
    })?;
    lab.proxy.shortcuts(&mut flow)?;
    picked_by_ebpf(lab, &lab.pod.tcp(web.cluster_ip()), &[&lab.a1])
}
