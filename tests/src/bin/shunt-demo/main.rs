//! What `cargo xtask demo` shows. Every line of it is checked, so it fails if shunt does.

mod cluster;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result};
use clap::Parser;
use itertools::Itertools;
use serde_json::Value;
use shunt_lab::guest::{self, Guest, GuestKernel};
use shunt_lab::{Family, Host, Lab, Launch, Mode, Probe, Program, Setup, Source, sandbox};

#[derive(Parser)]
struct Options {
    #[arg(long)]
    mode: Mode,
    #[arg(long)]
    source: Source,
    /// Start real nodes, and then a shell
    #[arg(long)]
    cluster: bool,
    /// The folder of example manifests
    examples: PathBuf,
}

fn main() -> ExitCode {
    run(Options::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(Options { mode, source, cluster, examples }: Options) -> Result<ExitCode> {
    if cluster {
        return cluster::run(mode);
    }
    if mode == Mode::Ipvs && !guest::running_inside() {
        println!("Booting a guest, whose kernel is sure to have IPVS.");
        let mut again = Command::new(env::current_exe()?);
        let code = Guest::prepare(GuestKernel::V6_1)?.run(again.args(env::args_os().skip(1)))?;
        return Ok(ExitCode::from(u8::from(code != 0)));
    }
    sandbox::enter()?;
    let watched = if source == Source::Api { "a real kube-apiserver" } else { "manifest files" };
    println!(
        "Building two nodes in network namespaces. On each, shunt in {mode} mode follows {watched}."
    );
    println!("Pods a1, a2 and pod are on node-a; b1 and b2 are on node-b.");
    let lab =
        Lab::new(Setup { proxies: 2, ..Setup::new(Launch::new(Program::Shunt, mode), source) })?;
    let mut objects = read_objects(&examples)?;
    if source == Source::Api {
        // It chooses each UID itself.
        let metadata = objects.iter_mut().filter_map(|it| it["metadata"].as_object_mut());
        metadata.for_each(|it| drop(it.remove("uid")));
    }
    tour(&lab, &objects).map_err(|error| lab.with_logs(error))?;
    drop(lab);
    println!("\nThe lab is gone, and this machine's network was never touched.");
    Ok(ExitCode::SUCCESS)
}

fn tour(lab: &Lab, examples: &[Value]) -> Result<()> {
    let web = lab.pod.tcp("10.96.0.80:80".parse()?);
    let web_over_ipv6 = lab.pod.tcp("[fd00:10:96::80]:80".parse()?);
    let node_port = lab.outside.tcp("192.168.2.10:30080".parse()?);
    let dns = lab.pod.udp("10.96.0.53:53".parse()?);

    println!("\nWith the Services of examples/:");
    lab.apply(&examples.to_vec())?;
    show("web, cluster IP", &web, &[&lab.a1, &lab.b1])?;
    show("web, over IPv6", &web_over_ipv6, &[&lab.a1, &lab.b1])?;
    show("web, node port", &node_port, &[&lab.a1, &lab.b1])?;
    show("shop, policy Local", &lab.outside.tcp("198.18.0.43:80".parse()?), &[&lab.a2])?;
    show("dns", &dns, &[&lab.b1])?;
    show("workers, by turns", &lab.pod.tcp("10.96.0.70:80".parse()?), &[&lab.a1, &lab.a2])?;
    tally("api, split 95 to 5", &lab.pod.tcp("10.96.0.90:80".parse()?), 100)?;
    eject(lab)?;
    let (mut resolver, _) = dns.open_warm()?;

    println!("\nAfter b2 has replaced b1 in the EndpointSlices:");
    lab.apply(&with_pod_replaced(examples, &lab.b1, &lab.b2)?)?;
    show("web, cluster IP", &web, &[&lab.a1, &lab.b2])?;
    show("web, over IPv6", &web_over_ipv6, &[&lab.a1, &lab.b2])?;
    show("web, node port", &node_port, &[&lab.a1, &lab.b2])?;
    let server = resolver.moves_to(&lab.b2)?.server;
    println!("  {:20}a UDP socket that was talking to b1 is now answered by {server}", "dns");
    if lab.mode() == Mode::Ebpf {
        return lose_a_node(lab);
    }
    println!("\nWith --mode ebpf, the demo also shows a connection that outlives its node.");
    Ok(())
}

fn eject(lab: &Lab) -> Result<()> {
    println!("\nWhile b2 answers nothing, and stays Ready:");
    let checkout = lab.pod.tcp("10.96.0.95:80".parse()?);
    checkout.reaches(&[&lab.a1, &lab.a2, &lab.b2])?;
    let silence = format!("blackhole {}", lab.pod.ip(Family::V4));
    lab.b2.configure(&format!("route add {silence}"))?;
    tally("checkout, ejecting", &checkout, 40)?;
    lab.b2.configure(&format!("route del {silence}")).map(drop)
}

fn lose_a_node(lab: &Lab) -> Result<()> {
    println!(
        "\nWith direct forwarding, and a router that sends load balancer addresses to node-b:"
    );
    let edge = lab.edge(&lab.node_b)?;
    lab.proxy_b.await_direct(1)?;
    let probe = edge.client.tcp("198.18.0.44:80".parse()?);
    show("stream", &probe, &[&lab.a1])?;
    let mut connection = probe.open()?;
    let before = connection.ask()?;

    println!("\nAfter node-b has died, and the router has moved to node-a:");
    lab.proxy_b.kill()?;
    lab.node_b.configure("link set eth0 down")?;
    edge.route_to(&lab.node_a)?;
    let after = connection.ask()?;
    anyhow::ensure!(after == before, "the connection changed from {before:?} to {after:?}");
    println!(
        "  {:20}the open TCP connection from {} goes on with {}",
        "stream", after.source, after.server
    );
    Ok(())
}

fn show(title: &str, probe: &Probe, pods: &[&Host]) -> Result<()> {
    let answers = probe.reaches(pods)?;
    let shares = pods.iter().map(|pod| {
        let own = answers.by(pod).all;
        format!("{} answered {} and saw {}", pod.name(), own.len(), own[0].source.ip())
    });
    println!("  {title:20}{probe}\n  {:22}{}", "", shares.format("; "));
    Ok(())
}

fn tally(title: &str, probe: &Probe, connections: usize) -> Result<()> {
    let answers = probe.sample(connections)?;
    let counts = answers.counts().into_iter().map(|(pod, count)| format!("{pod} answered {count}"));
    println!("  {title:20}of {connections} connections, {}", counts.format("; "));
    Ok(())
}

fn read_objects(folder: &Path) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for entry in fs::read_dir(folder).with_context(|| folder.display().to_string())? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "yaml") {
            let documents = serde_saphyr::from_multiple(&fs::read_to_string(&path)?);
            objects.extend::<Vec<Value>>(documents.with_context(|| path.display().to_string())?);
        }
    }
    Ok(objects)
}

fn with_pod_replaced(objects: &[Value], old: &Host, new: &Host) -> Result<Vec<Value>> {
    let mut text = serde_json::to_string(objects)?;
    for family in Family::BOTH {
        text = text.replace(&format!("\"{}\"", old.ip(family)), &format!("\"{}\"", new.ip(family)));
    }
    Ok(serde_json::from_str(&text)?)
}
