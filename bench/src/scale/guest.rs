//! ipvs mode, under a kernel that has it.
//!
//! The lab is in the guest, and the API server stays outside at full speed. qemu runs on the
//! control plane's host and relays to it in user space, so the guest reaches nothing else.

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, anyhow, ensure};
use nix::mount::{MsFlags, mount};
use serde::{Deserialize, Serialize};
use serde_json::json;
use shunt_lab::guest::Guest;
use shunt_lab::{ApiServer, Family, Lab, Mode, Source, sandbox};

use super::cluster::Cluster;
use super::measure::{Contender, Program, Step, Work};
use super::trial::{Budget, Conditions};
use super::{empty_lab, procedure};
use crate::report::Figure;

/// How qemu's network shows the loopback address of the namespace in which it runs.
const API_SERVER: &str = "10.0.2.2:6443";
const OWN_ADDRESS: &str = "10.0.2.15/24";
/// The guest's root network namespace holds its link. This mount lets the sandbox reach it.
const FIRST_NETWORK: &str = "/tmp/first-network";

#[derive(Serialize, Deserialize)]
struct Job {
    step: Step,
    budget: Budget,
    first_replacement: u16,
    trials: Vec<(Program, Vec<Work>)>,
}

/// Boots once for all of `trials`.
pub fn run(
    guest: Guest,
    lab: &Lab,
    conditions: &Conditions<'_>,
    trials: &[(Contender, Vec<Work>)],
    figures: &mut Vec<Figure>,
) -> Result<()> {
    let (share, api) = (tempfile::tempdir()?, lab.api()?);
    let trials = trials.iter().map(|(one, works)| (one.program, works.clone())).collect();
    let first_replacement = conditions.cluster.reserve_replacements();
    // Emulation slows both contenders alike.
    let Budget { limit, peer_limit, .. } = conditions.budget;
    let budget = Budget { limit: 2 * limit, peer_limit: 2 * peer_limit, ..conditions.budget };
    let job = Job { step: conditions.step, budget, first_replacement, trials };
    fs::write(share.path().join("job.json"), serde_json::to_vec(&job)?)?;

    let certificate = share.path().join("authority.crt");
    fs::copy(api.certificate(), &certificate)?;
    let mut kubeconfig = api.kubeconfig(Family::V4, ApiServer::PROXY_TOKEN);
    let cluster = &mut kubeconfig["clusters"][0]["cluster"];
    cluster["server"] = json!(format!("https://{API_SERVER}"));
    cluster["certificate-authority"] = json!(certificate);
    fs::write(share.path().join("kubeconfig"), kubeconfig.to_string())?;

    let mut command = Command::new(env::current_exe()?);
    command.arg("inside-guest").arg(share.path());
    command.env("SHUNT_BIN", shunt_lab::Program::Shunt.path()?);
    command.envs(env::var_os("KUBEBUILDER_ASSETS").map(|path| ("KUBEBUILDER_ASSETS", path)));
    let limit = Duration::from_secs(300) + budget.limit * 8;
    let guest = guest.share(share.path())?.timeout(limit).user_network()?;
    let running = api.host().enter(|| Ok(thread::spawn(move || guest.run(&command))))?;
    let status = running.join().map_err(|_| anyhow!("the guest's thread panicked"))?;
    if let Ok(taken) = fs::read(share.path().join("figures.json")) {
        figures.extend(serde_json::from_slice::<Vec<Figure>>(&taken)?);
    }
    ensure!(status? == 0, "the run in the guest failed, as printed above");
    Ok(())
}

pub fn run_inside(share: &Path) -> Result<()> {
    ensure!(shunt_lab::guest::running_inside(), "this command is for the guest alone");
    if !sandbox::is_entered() {
        load_modules()?;
        fs::write(FIRST_NETWORK, "")?;
        mount(
            Some("/proc/self/ns/net"),
            FIRST_NETWORK,
            None::<&str>,
            MsFlags::MS_BIND,
            None::<&str>,
        )?;
    }
    sandbox::enter()?;
    let job: Job = serde_json::from_slice(&fs::read(share.join("job.json"))?)?;

    // The link lives on a host of its own, which outlasts each trial's lab.
    let first_lab = empty_lab(Source::Manifests)?;
    let uplink = first_lab.add_host("uplink", [192, 168, 9, 10], None)?;
    let netns = uplink.netns();
    uplink
        .run(&format!("nsenter --net={FIRST_NETWORK} ip link set eth0 name wan0 netns {netns}"))?;
    uplink.configure(&format!("address add {OWN_ADDRESS} dev wan0\nlink set wan0 up\n"))?;
    uplink.set_sysctl("net/ipv4/ip_forward", "1")?;
    let masquerade = "add table ip uplink
        add chain ip uplink out { type nat hook postrouting priority 100; }
        add rule ip uplink out oifname wan0 masquerade";
    uplink.run_with_input("nft -f -", masquerade)?;

    let services = job.step.workload.services(job.step.size);
    let cluster = Cluster::connect(&uplink, API_SERVER.parse()?, services)?;
    cluster.resume(job.first_replacement);
    let kubeconfig = Some(share.join("kubeconfig"));
    let conditions = Conditions {
        cluster: &cluster,
        step: job.step,
        budget: job.budget,
        kubeconfig,
        baseline: None,
    };

    let (mut first_lab, mut figures, mut outcome) = (Some(first_lab), Vec::new(), Ok(()));
    for (program, works) in job.trials {
        let contender = Contender { program, mode: Mode::Ipvs };
        let lab = first_lab.take().map_or_else(|| empty_lab(Source::Manifests), Ok)?;
        lab.attach(&uplink, &lab.gateway, "to-uplink")?;
        let via = uplink.ip(Family::V4);
        lab.gateway.configure(&format!("route add default via {via}")).context("routing out")?;
        outcome =
            outcome.and(procedure::run_works(&lab, &conditions, contender, &works, &mut figures));
        fs::write(share.join("figures.json"), serde_json::to_vec(&figures)?)?;
        uplink.configure("link delete eth0")?;
    }
    outcome
}

/// Loading on demand is slow under emulation, and would count against whoever goes first.
fn load_modules() -> Result<()> {
    let modules = "virtio_net ip_vs ip_vs_rr dummy ip_set_hash_ip ip_set_hash_ipport ip_set_hash_ipportip \
        ip_set_hash_ipportnet ip_set_bitmap_port nft_compat nf_conntrack_netlink xt_set xt_mark \
        xt_comment xt_conntrack xt_addrtype xt_connmark xt_tcpudp xt_MASQUERADE";
    let status = Command::new("modprobe").arg("--all").args(modules.split_whitespace()).status()?;
    ensure!(status.success(), "cannot load the guest's modules");
    Ok(())
}
