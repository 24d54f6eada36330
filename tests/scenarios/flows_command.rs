//! `shunt flows`.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde_json::{Value, json};
use shunt_lab::{
    End, Lab, Listener, Mode, Network, Scenario, Source, Terminal, eventually, scenario,
};

use crate::commands::shunt;
use crate::traffic_incidents::{backend, dial, soon, tcp_service};

pub fn all() -> Vec<Scenario> {
    [
        scenario!(lists_and_filters).source(Source::Manifests),
        scenario!(follows_connections_to_their_ends),
        scenario!(says_why_a_flow_stays_off_the_fast_path)
            .modes(&[Mode::Ebpf])
            .source(Source::Manifests)
            .unstarted(),
    ]
    .map(Scenario::shunt_only)
    .into()
}

fn flows(lab: &Lab, arguments: &str) -> Result<Vec<Value>> {
    let listing = shunt(lab, &format!("flows {arguments} -o json"))?.succeeds()?.json()?;
    listing["flows"].as_array().cloned().with_context(|| listing.to_string())
}

fn lists_and_filters(lab: &Lab) -> Result<()> {
    const BYTES: u64 = 300_000;
    let in_namespace = json!({ "metadata": { "namespace": "listed" } });
    let service = |name, pod| {
        let service = lab.service(name).type_node_port().ports(&Listener::SERVICE_PORTS);
        service.endpoints([pod]).with(in_namespace.clone())
    };
    let (near, far) = (service("near", &lab.a1), service("far", &lab.b1));
    lab.apply(&[&near, &far])?;
    lab.proxy.await_fast_path()?;
    let listener = Listener::on(&[&lab.a1, &lab.b1], lab.family)?;
    let busy = listener.connect(&lab.pod.tcp(near.cluster_ip()))?;
    let outer = listener.connect(&lab.outside.tcp(far.node_port(&lab.node_a)))?;
    let own = listener.connect(&lab.node_a.udp(far.cluster_ip()))?;
    let ended = listener.connect(&lab.pod.tcp(far.cluster_ip()))?;
    own.talk(1)?;
    outer.half_close(End::Client)?;
    End::BOTH.into_iter().try_for_each(|end| ended.half_close(end))?;
    lab.proxy.speeds_up(&busy)?;
    busy.send(End::Server, BYTES as usize)?;

    let is_ebpf = lab.mode() == Mode::Ebpf;
    let found = flows(lab, "near.listed")?;
    let fields = ["client", "frontend", "backend", "pod", "node", "state", "fast_path"];
    let to = SocketAddr::new(lab.a1.ip(lab.family), Listener::PORT);
    let path = if is_ebpf { "yes" } else { "no" };
    let wanted = json!([[busy.client(), near.cluster_ip(), to, "a1", "node-a", "open", path]]);
    let shown = found.iter().map(|flow| fields.map(|field| &flow[field])).collect_vec();
    ensure!(json!(shown) == wanted, "{found:#?}");
    let received = found[0]["received"]["bytes"].as_u64().unwrap_or(0);
    let age = found[0]["age_seconds"].as_f64().unwrap_or(0.0);
    ensure!((BYTES..2 * BYTES).contains(&received) && age > 0.0 && age < 600.0, "{found:#?}");

    let slow: &[_] = if is_ebpf { &[&own, &outer] } else { &[&own, &outer, &busy] };
    for (filter, pairs) in [
        // The newest come first, and the ended ones last.
        (String::new(), &[&own, &outer, &busy, &ended][..]),
        ("--limit 1".into(), &[&own]),
        ("far --protocol TCP".into(), &[&outer, &ended]),
        (format!("--client {}", Network::pod_cidr(&lab.node_a, lab.family)), &[&busy, &ended]),
        (format!("--backend {to}"), &[&busy]),
        ("--backend b1 --state closing,Closed".into(), &[&outer, &ended]),
        ("--slow".into(), slow),
    ] {
        let found = flows(lab, &format!("-n listed {filter}"))?;
        let clients = found.iter().map(|flow| &flow["client"]).collect_vec();
        let wanted = pairs.iter().map(|pair| pair.client()).collect_vec();
        ensure!(json!(clients) == json!(wanted), "{filter}: {found:#?}");
    }
    let why =
        if is_ebpf { "not_forwarded: the client is the node" } else { "mode has no fast path" };
    let row = format!("listed/far {} {}/udp", own.client(), far.cluster_ip());
    shunt(lab, "flows -n listed --limit 1")?.succeeds()?.says(&[&row, "These are 1 of 4", why])?;
    shunt(lab, "flows near")?.fails()?.says(&["no Service default/near is proxied"])?;
    Ok(())
}

fn follows_connections_to_their_ends(lab: &Lab) -> Result<()> {
    let follow = |arguments: &str| {
        let mut command = lab.proxy.bare_command(lab.launch())?;
        command.args(["flows", "--follow"]).args(arguments.split_whitespace());
        Terminal::run(&lab.node_a, command, 400, 60)
    };
    let mut all = follow(&format!("--client {}", lab.pod.ip(lab.family)))?;
    all.shows(&["SERVICE CLIENT FRONTEND"])?;
    // These Services are newer than the command.
    let web = tcp_service(lab, "followed", Network::SERVER_PORT).endpoints([&lab.a1]);
    let shut = tcp_service(lab, "shut", 8088).endpoints([&lab.b1]);
    let silent = tcp_service(lab, "silent", Network::SERVER_PORT).endpoints([&lab.b2]);
    lab.apply(&[&web, &shut, &silent])?;
    lab.b2.filter("input", "tcp dport 8080 drop")?;
    let mut failures = follow("silent --state unanswered --limit 1")?;
    failures.shows(&["STATE"])?;
    let _waiting = dial(lab, &silent)?;

    let mut flow = lab.pod.tcp(web.cluster_ip()).open()?;
    let client = flow.transfer(0, 20_000)?.source;
    let row =
        format!("default/followed {client} {}/tcp {}", web.cluster_ip(), backend(lab, &lab.a1));
    let [opening, open, closed] =
        ["opening", "open -", "closed"].map(|it| format!("{row} a1 node-a {it}"));
    all.shows(&[&opening, &open])?;
    drop(flow);
    all.shows(&[&closed])?;
    lab.pod.tcp(shut.cluster_ip()).is_refused()?;
    all.shows(&["b1 node-b refused", "b2 node-b unanswered"])?;
    ensure!(failures.shows(&["b2 node-b unanswered"])?.is_given_back()?.success());

    let mut lines = follow("shut --state refused --limit 1 -o json")?;
    eventually(|| {
        lab.pod.tcp(shut.cluster_ip()).is_refused()?;
        let text = lines.text()?;
        let line: Value = serde_json::from_str(&text).with_context(|| text.clone())?;
        ensure!(line["state"] == "refused" && line["pod"] == "b1", "{text}");
        Ok(())
    })
}

fn says_why_a_flow_stays_off_the_fast_path(lab: &Lab) -> Result<()> {
    let service = |name, pod| tcp_service(lab, name, Network::SERVER_PORT).endpoints([pod]);
    let (web, marked) = (service("web", &lab.a1), service("marked", &lab.b1));
    lab.put(&[&web, &marked])?;
    lab.restart(&lab.launch().mode(Mode::Nftables))?;
    let old = lab.pod.tcp(web.cluster_ip()).open()?;
    lab.restart(lab.launch())?;
    lab.proxy.await_fast_path()?;
    let ip = lab.family.pick("ip", "ip6");
    lab.node_a
        .filter("forward", &format!("{ip} daddr {} {ip} dscp set af21", lab.b1.ip(lab.family)))?;
    let open = |service: &shunt_lab::Service| lab.pod.tcp(service.cluster_ip()).open();
    let (mut busy, mut quiet) = ([old, open(&marked)?, open(&web)?], open(&web)?);
    quiet.ask()?;

    let wanted = json!([
        ["no", "not_admitted"],
        ["yes", null],
        ["no", "altered"],
        ["no", "no_timeout_policy"]
    ]);
    eventually(|| {
        busy.iter_mut().try_for_each(|flow| flow.warm_up().map(drop))?;
        let found = flows(lab, "--state open")?;
        let paths = found.iter().map(|flow| [&flow["fast_path"], &flow["reason"]]).collect_vec();
        ensure!(json!(paths) == wanted, "{found:#?}");
        Ok(())
    })?;
    let meaning = "altered: something on the node changes more than its addresses";
    soon(lab, "flows marked --slow", &["b1 node-b open", "no: altered", meaning])?.succeeds()?;
    Ok(())
}
