//! Inputs near the limits are served, and those past them refused. `cargo xtask limits` runs the
//! first three scenarios at full size.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use itertools::Itertools;
use shunt_lab::{
    Family, Lab, Mode, Protocol, Scenario, Source, eventually, patience, runner, scenario, within,
};

use super::{Bystanders, QUICK_CHECKS, await_one_check, ipvs_only_on_request, rises_above};
use crate::commands::shunt;

const USUAL_SIZE: usize = 400;
const SERVICE_ADDRESSES: Ipv4Addr = Ipv4Addr::new(10, 100, 0, 0);
const POD_ADDRESSES: Ipv4Addr = Ipv4Addr::new(10, 128, 0, 0);

pub fn all() -> Vec<Scenario> {
    let from_files = |scenario: Scenario| scenario.source(Source::Manifests).family(Family::V4);
    let modes = ipvs_only_on_request();
    vec![
        from_files(scenario!(many_services_are_served)).unstarted().modes(modes),
        from_files(scenario!(many_endpoints_are_served)).unstarted().modes(modes),
        from_files(scenario!(a_large_table_is_repaired))
            .flags(&QUICK_CHECKS)
            .modes(&[Mode::Nftables, Mode::Ebpf]),
        from_files(scenario!(many_udp_flows_are_cleared)).modes(&[Mode::Nftables]),
        // No mode sees what is refused.
        from_files(scenario!(each_limit_of_a_file_is_a_clear_refusal)).modes(&[Mode::Nftables]),
        from_files(scenario!(an_endless_file_or_question_is_refused)).modes(&[Mode::Nftables]),
        scenario!(an_oversized_object_blocks_no_other)
            .source(Source::Mock)
            .family(Family::V4)
            .modes(&[Mode::Nftables]),
    ]
}

fn nth(first: Ipv4Addr, index: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(first.to_bits() + index as u32)
}

/// The JSON of a Service with the number `index`, and `fields` in its spec.
fn service(name: &str, index: usize, fields: impl Display) -> String {
    let ip = nth(SERVICE_ADDRESSES, index);
    format!(
        r#"{{"kind":"Service","metadata":{{"name":"{name}"}},"spec":{{"clusterIP":"{ip}",{fields}}}}}"#
    )
}

fn ports(count: usize) -> String {
    let ports = (80..80 + count).map(|port| format!(r#"{{"name":"p{port}","port":{port}}}"#));
    format!(r#""ports":[{}]"#, ports.format(","))
}

/// The JSON of slices of up to 100 endpoints, as the cluster's controller cuts them.
fn slices(service: &str, endpoints: impl Iterator<Item = Ipv4Addr>) -> String {
    let chunks = endpoints.chunks(100);
    let slices = chunks.into_iter().enumerate().map(|(index, chunk)| {
        let endpoints = chunk.map(|ip| format!(r#"{{"addresses":["{ip}"],"nodeName":"node-b"}}"#));
        format!(
            r#"{{"kind":"EndpointSlice","metadata":{{"name":"{service}-{index}","labels":{{"kubernetes.io/service-name":"{service}"}}}},"addressType":"IPv4","ports":[{{"name":"p80","port":8080}}],"endpoints":[{}]}}"#,
            endpoints.format(",")
        )
    });
    slices.collect()
}

fn pods(count: usize) -> impl Iterator<Item = Ipv4Addr> {
    (0..count).map(|index| nth(POD_ADDRESSES, index))
}

fn write_manifest(lab: &Lab, name: &str, text: &str) -> Result<()> {
    let draft = lab.folder().join("draft");
    fs::write(&draft, text)?;
    Ok(fs::rename(draft, lab.manifests().join(name))?)
}

fn many_services_are_served(lab: &Lab) -> Result<()> {
    let count = runner::extent().size.unwrap_or(USUAL_SIZE);
    let servers = [&lab.b1, &lab.b2];
    let text = (0..count).map(|index| {
        let name = format!("s{index}");
        let endpoints = servers.iter().map(|host| host.addresses().v4);
        service(&name, index, ports(1)) + &slices(&name, endpoints)
    });
    measure(lab, &format!("{count} Services"), &text.collect::<String>())?;
    for index in [0, count / 2, count - 1] {
        lab.pod.tcp((nth(SERVICE_ADDRESSES, index), 80).into()).reaches(&servers)?;
    }
    Ok(())
}

fn many_endpoints_are_served(lab: &Lab) -> Result<()> {
    let count = runner::extent().size.unwrap_or(USUAL_SIZE) / 2;
    // The gateway answers for them all.
    lab.gateway.configure(&format!("route add local {POD_ADDRESSES}/12 dev lo"))?;
    let text = service("wide", 0, ports(1)) + &slices("wide", pods(count));
    measure(lab, &format!("{count} endpoints"), &text)?;
    let probe = lab.pod.tcp((SERVICE_ADDRESSES, 80).into());
    probe.reaches(&[&lab.gateway])?.on_port(8080)?;
    let backends = lab.proxy.metric("shunt_backends")?;
    ensure!(backends >= count as f64, "only {backends} backends are programmed");
    Ok(())
}

/// It is read back on another thread, which a small one is not.
fn a_large_table_is_repaired(lab: &Lab) -> Result<()> {
    lab.gateway.configure(&format!("route add local {POD_ADDRESSES}/12 dev lo"))?;
    let text = service("wide", 0, ports(1)) + &slices("wide", pods(1500));
    write_manifest(lab, "wide.json", &text)?;
    let probe = lab.pod.tcp((SERVICE_ADDRESSES, 80).into());
    let is_served = || probe.reaches(&[&lab.gateway])?.on_port(8080).map(drop);
    eventually(is_served)?;
    let repairs = || lab.proxy.metric("shunt_repairs_total");
    let before = repairs()?;

    lab.node_a.run("nft add table ip theirs")?;
    await_one_check(lab)?;
    ensure!(repairs()? == before, "another program's table counts as drift");
    lab.node_a.run("nft flush map ip shunt service-backends-0")?;
    eventually(is_served)?;
    ensure!(repairs()? == before + 1.0, "the repair is not counted once");
    lab.iptables("-t nat -F")?;
    rises_above(lab, "shunt_repairs_total", before + 1.0)
}

/// kubernetes/kubernetes#129982
fn many_udp_flows_are_cleared(lab: &Lab) -> Result<()> {
    const PORTS: Range<u16> = 1000..1100;
    let count = runner::extent().size.unwrap_or(USUAL_SIZE);
    // NAT has only 64,512 source ports towards one target port.
    let ports = PORTS.map(|port| (Protocol::Udp, port, port)).collect_vec();
    let dns = lab.service("dns").ports(&ports);
    lab.apply(&dns.endpoints([&lab.a1]))?;
    let clients = (0..count / PORTS.len()).map(|_| lab.pod.socket(lab.family, Protocol::Udp));
    let clients: Vec<_> = clients.try_collect()?;
    for (client, port) in clients.iter().cartesian_product(PORTS) {
        client.send_to(b"?", &SocketAddr::new(dns.cluster_ip().ip(), port).into())?;
    }

    let (before, start) = (lab.proxy.usage()?.peak_kib, Instant::now());
    lab.apply(&dns.endpoints([&lab.a2]))?;
    let deleted = eventually(|| {
        let deleted = lab.proxy.metric("kubeproxy_conntrack_reconciler_deleted_entries_total")?;
        ensure!(deleted as usize >= clients.len() * PORTS.len(), "{deleted} flows are cleared");
        Ok(deleted)
    })?;
    let (took, growth) = (start.elapsed(), lab.proxy.usage()?.peak_kib - before);
    eprintln!("{deleted} UDP flows cleared in {took:.1?}, with {growth} KiB more at the peak");
    Ok(())
}

/// Starts the proxy on `manifest`, and prints what it took to become healthy.
fn measure(lab: &Lab, what: &str, manifest: &str) -> Result<()> {
    write_manifest(lab, "large.json", manifest)?;
    let start = Instant::now();
    lab.proxy.start(lab.launch())?;
    let limit = runner::extent().size.map_or(patience(), |_| Duration::from_secs(900));
    within(limit, || {
        let has_failed = lab.proxy.log().contains("ERROR") || lab.proxy.check_alive().is_err();
        ensure!(has_failed || lab.proxy.health("/healthz")? == 200, "the first sync goes on");
        Ok(())
    })?;
    ensure!(lab.proxy.health("/healthz")? == 200, "the first sync failed");
    let (took, usage) = (start.elapsed(), lab.proxy.usage()?);
    let (mode, peak) = (lab.mode(), usage.peak_kib / 1024);
    eprintln!("{mode}: {what} in {took:.1?}, with {:.2?} of CPU and {peak} MiB", usage.cpu);
    Ok(())
}

fn each_limit_of_a_file_is_a_clear_refusal(lab: &Lab) -> Result<()> {
    // Past either cap the kernel ends the proxy.
    lab.node_a.run(&format!("prlimit --pid={} --data={} --cpu=60", lab.proxy.pid()?, 512 << 20))?;
    let bystanders = Bystanders::apart(lab)?;
    let list = |name: &str, count, suffix: &str| {
        let items = pods(count).map(|ip| format!(r#""{ip}{suffix}""#));
        format!(r#""{name}":[{}],"#, items.format(","))
    };
    let levels = (1..10).map(|it| format!("- &a{it} [{}]\n", format!("*a{}, ", it - 1).repeat(9)));
    let headless = (0..=250_000).map(|index| {
        format!(
            r#"{{"kind":"Service","metadata":{{"name":"h{index}"}},"spec":{{"clusterIP":"None"}}}}"#
        )
    });
    let mut cases = vec![
        (
            "endpoints.json",
            service("crowd", 0, ports(1)) + &slices("crowd", pods(100_001)),
            ["default/crowd", "100001 endpoints are over the limit of 100000"],
        ),
        (
            "ranges.json",
            service("picky", 0, list("loadBalancerSourceRanges", 10_001, "/32") + &ports(1)),
            ["default/picky", "10001 source ranges are over the limit of 10000"],
        ),
        (
            "frontends.json",
            service("broad", 0, list("externalIPs", 9_999, "") + &ports(10_000)),
            ["default/broad", "100000000 frontends are over the limit of 100000"],
        ),
        (
            "pairs.json",
            service("dense", 0, ports(1_001)) + &slices("dense", pods(1_000)),
            ["default/dense", "1001000 pairs of frontend and endpoint"],
        ),
        ("deep.yaml", "- ".repeat(100_000), ["deep.yaml", "over the limit of 64 levels"]),
        (
            "laughs.yaml",
            format!("kind: Laughs\nspec:\n- &a0 [x]\n{}", levels.collect::<String>()),
            ["laughs.yaml", "aliases are over the limit of 100000 values"],
        ),
        (
            "value.json",
            service("wordy", 0, format!(r#""ports":"{}""#, "x".repeat(5 << 20))),
            ["value.json", "spec.ports: invalid type"],
        ),
        ("deep.json", "[".repeat(100_000), ["deep.json", "recursion limit"]),
    ];
    // A debug build takes too long over so many.
    if runner::extent().size.is_some() {
        let complaint = ["skipped", "over the limit of 250000 Services"];
        cases.push(("services.json", headless.collect(), complaint));
    }
    for (name, text, complaint) in cases {
        write_manifest(lab, name, &text)?;
        within(3 * patience(), || lab.proxy.logged(&complaint))?;
        lab.sync()?;
        let frontends = lab.proxy.metric("shunt_frontends")?;
        ensure!(frontends < 20.0, "{frontends} frontends: some of {name} was programmed");
        fs::remove_file(lab.manifests().join(name))?;
    }
    // A hole, which takes no room.
    File::create(lab.manifests().join("huge.yaml"))?.set_len(1 << 40)?;
    lab.proxy.logged(&["huge.yaml", "over the limit of 256 MiB"])?;
    lab.sync()?;
    let longest = lab.proxy.log().lines().map(str::len).max();
    ensure!(longest < Some(600), "a line of the log has {longest:?} bytes");
    eprintln!("every refusal: {:?}", lab.proxy.usage()?);
    bystanders.noticed_nothing().map(drop)
}

fn an_endless_file_or_question_is_refused(lab: &Lab) -> Result<()> {
    for (flag, limit) in [("--kubeconfig", "4 MiB"), ("--config", "1 MiB")] {
        let refusal = format!("cannot read /dev/zero: it is over the limit of {limit}");
        shunt(lab, &format!("services {flag}=/dev/zero"))?.fails()?.says(&[&refusal])?;
    }
    let question = format!("explain default/{}", "x".repeat(70_000));
    shunt(lab, &question)?.fails()?.says(&["the question is over the limit of 64 KiB"])?;
    let mut socket = lab.node_a.enter(|| Ok(UnixStream::connect("/run/shunt/control.sock")?))?;
    socket.set_read_timeout(Some(patience()))?;
    socket.write_all(&[b' '; (64 << 10) + 1])?;
    let mut answer = String::new();
    socket.read_to_string(&mut answer)?;
    ensure!(answer.contains("over the limit of 64 KiB"), "it answered {answer}");
    shunt(lab, "services")?.succeeds().map(drop)
}

fn an_oversized_object_blocks_no_other(lab: &Lab) -> Result<()> {
    let padding = "x".repeat(33 << 20);
    lab.mock()?.put_text("Service", "fat", |_| service("fat", 0, format!(r#""pad":"{padding}""#)));
    lab.proxy.logged(&["skipped an object", "over the limit of 32 MiB"])?;
    let web = lab.service("web").endpoints([&lab.a1]);
    lab.apply(&web)?;
    lab.pod.tcp(web.cluster_ip()).reaches(&[&lab.a1]).map(drop)
}
