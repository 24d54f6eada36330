//! The metrics: that they measure, that they match kube-proxy's, and that those named elsewhere exist.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use itertools::Itertools;
use jiff::Timestamp;
use serde_json::{Value, json};
use shunt_lab::{Family, Lab, Mode, Program, Scenario, Service, Source, eventually, scenario};

use crate::conntrack_room::{LOW_PORTS, crowded_node_port};
use crate::ejection::eject_one;

const DASHBOARD: &str = include_str!("../../deploy/monitoring/dashboard.json");
const ALERTS: &str = include_str!("../../deploy/monitoring/alerts.yaml");
const MANUAL: &str = include_str!("../../docs/metrics.md");

pub fn all() -> Vec<Scenario> {
    let once = |it: Scenario| it.family(Family::V4).source(Source::Api).unstarted().shunt_only();
    vec![
        scenario!(they_follow_what_happens).modes(&[Mode::Nftables]).fresh().shunt_only(),
        scenario!(skipped_objects_and_repairs_are_counted)
            .modes(&[Mode::Nftables])
            .family(Family::V4)
            .source(Source::Manifests)
            .flags(&["--iptables-sync-period=200ms"]),
        once(scenario!(changes_that_wait_for_a_sync_are_pending)).modes(&[Mode::Nftables]),
        once(scenario!(every_series_of_kube_proxy_is_there))
            .modes(&[Mode::Iptables, Mode::Nftables]),
        once(scenario!(the_dashboard_the_alerts_and_the_manual_name_real_ones))
            .modes(&[Mode::Ebpf]),
    ]
}

/// The Service, with a slice that says when the event behind it happened.
pub fn triggered(service: &Service, time: Timestamp) -> Vec<Value> {
    let mut slices = service.slices();
    for slice in &mut slices {
        slice["metadata"]["annotations"] =
            json!({ "endpoints.kubernetes.io/last-change-trigger-time": time });
    }
    [vec![service.object()], slices].concat()
}

pub fn becomes(lab: &Lab, selector: &str, holds: impl Fn(f64) -> bool) -> Result<()> {
    eventually(|| {
        let value = lab.proxy.metric(selector)?;
        ensure!(holds(value), "{selector} is {value}");
        Ok(())
    })
}

fn they_follow_what_happens(lab: &Lab) -> Result<()> {
    let ours = |name: &str| format!("{name}{{ip_family=\"{}\"}}", lab.family.api_name());
    let rules = |name: &str| format!("kubeproxy_sync_proxy_rules_{name}");
    let latency = |part: &str| format!("kubeproxy_network_programming_duration_seconds_{part}");
    becomes(lab, &ours("shunt_frontends"), |count| count > 0.0)?;
    let rising = [
        ours(&rules("duration_seconds_count")),
        ours(&rules("duration_seconds_sum")),
        ours(&rules("last_timestamp_seconds")),
        ours(&rules("last_queued_timestamp_seconds")),
        ours("kubeproxy_sync_partial_proxy_rules_duration_seconds_count"),
        ours("kubeproxy_conntrack_reconciler_deleted_entries_total"),
        ours("kubeproxy_conntrack_reconciler_sync_duration_seconds_count"),
        rules("service_changes_total"),
        rules("endpoint_changes_total"),
    ];
    let before: Vec<f64> = rising.iter().map(|name| lab.proxy.metric(name)).try_collect()?;
    let frontends = lab.proxy.metric(&ours("shunt_frontends"))?;
    let backends = lab.proxy.metric(&ours("shunt_backends"))?;

    let began = Timestamp::now();
    let web = lab.service("web").endpoints([&lab.a1]);
    lab.apply(&triggered(&web, began - Duration::from_secs(3600)))?;
    lab.pod.udp(web.cluster_ip()).answer()?;
    let web = web.endpoints([&lab.b1, &lab.b2]);
    let least = Timestamp::now().duration_since(began).as_secs_f64();
    lab.apply(&triggered(&web, began))?;

    for (name, before) in rising.iter().zip(before) {
        becomes(lab, name, |value| value > before)?;
    }
    becomes(lab, &ours("shunt_frontends"), |count| count == frontends + 2.0)?;
    becomes(lab, &ours("shunt_backends"), |count| count == backends + 4.0)?;
    // The first trigger was before the start.
    becomes(lab, &latency("count"), |count| count == 1.0)?;
    let most = Timestamp::now().duration_since(began).as_secs_f64();
    becomes(lab, &ours(&latency("sum")), |seconds| (least..most).contains(&seconds))?;

    lab.apply(&web.internal_local())?;
    becomes(lab, &rules("no_local_endpoints_total{traffic_policy=\"internal\"}"), |n| n == 2.0)?;
    becomes(lab, &rules("no_local_endpoints_total{traffic_policy=\"external\"}"), |n| n == 0.0)?;
    lab.node_a.http_get((lab.family.loopback(), 10256).into(), "/livez")?;
    becomes(lab, "kubeproxy_proxy_livez_total{code=\"200\"}", |count| count == 1.0)?;

    let now = Timestamp::now().as_duration().as_secs_f64();
    becomes(lab, "process_start_time_seconds", |time| (now - 600.0..now).contains(&time))?;
    becomes(lab, "process_resident_memory_bytes", |bytes| (1e6..1e9).contains(&bytes))
}

fn skipped_objects_and_repairs_are_counted(lab: &Lab) -> Result<()> {
    let broken = lab.service("broken").spec(json!({ "externalIPs": ["10.0.0.999"] }));
    lab.apply(&broken)?;
    becomes(lab, "shunt_skipped_objects", |count| count == 1.0)?;
    lab.delete(&broken)?;
    becomes(lab, "shunt_skipped_objects", |count| count == 0.0)?;

    becomes(lab, "shunt_repairs_total", |count| count == 0.0)?;
    lab.node_a.run("nft flush ruleset")?;
    becomes(lab, "shunt_repairs_total", |count| count >= 1.0)
}

fn changes_that_wait_for_a_sync_are_pending(lab: &Lab) -> Result<()> {
    let pending = |kind| format!("kubeproxy_sync_proxy_rules_{kind}_changes_pending");
    let rarely = ["--iptables-sync-period=1h", "--iptables-min-sync-period=1h"];
    lab.proxy.start(&lab.launch().flags(rarely))?;
    becomes(lab, "shunt_frontends", |count| count > 0.0)?;
    ensure!(lab.proxy.metric(&pending("service"))? == 0.0);
    lab.put(&lab.service("web").endpoints([&lab.a1]))?;
    becomes(lab, &pending("service"), |count| count == 1.0)?;
    becomes(lab, &pending("endpoint"), |count| count == 1.0)
}

/// Starts `program` in `mode`, and gives it one of everything that makes a series appear.
fn exercise(lab: &Lab, program: Program, mode: Mode) -> Result<()> {
    let is_shunt = matches!(program, Program::Shunt);
    lab.restart(&lab.launch().program(program).mode(mode))?;
    let web = lab.service(&format!("web-{}", fastrand::u32(..))).dual_stack().endpoints([&lab.a1]);
    lab.apply(&triggered(&web, Timestamp::now()))?;
    for path in ["/healthz", "/livez"] {
        lab.node_a.http_get((Family::V4.loopback(), 10256).into(), path)?;
    }
    if is_shunt {
        becomes(lab, "shunt_service_connections_total", |count| count > 0.0)?;
    }
    Ok(())
}

/// Each `# TYPE` line, and each series without its value.
fn shapes(lab: &Lab) -> Result<BTreeSet<String>> {
    let page = lab.proxy.inquire("/metrics")?;
    ensure!(
        page.header("content-type").is_some_and(|it| it.starts_with("text/plain; version=0.0.4"))
    );
    let shape = |line: &str| {
        if line.starts_with('#') {
            return line.starts_with("# TYPE").then(|| line.into());
        }
        let mut parts = line.rsplit_once(' ')?.0.split(['{', ',', '}']).filter(|it| !it.is_empty());
        Some(format!("{} {}", parts.next()?, parts.sorted().join(" ")))
    };
    Ok(page.body.lines().filter_map(shape).collect())
}

fn every_series_of_kube_proxy_is_there(lab: &Lab) -> Result<()> {
    exercise(lab, Program::KubeProxy, lab.mode())?;
    let mut theirs = shapes(lab)?;
    let shared =
        ["kubeproxy_", "rest_client_requests_total", "rest_client_request_duration", "process_cpu"];
    theirs
        .retain(|shape| shared.iter().any(|name| shape.contains(name)) && !shape.contains("POST"));
    ensure!(theirs.len() > 200, "{theirs:#?}");
    exercise(lab, Program::Shunt, lab.mode())?;
    eventually(|| {
        let ours = shapes(lab)?;
        ensure!(theirs.is_subset(&ours), "shunt lacks:\n{}", theirs.difference(&ours).join("\n"));
        Ok(())
    })
}

/// The words that look like a metric's or a label's name, and are not a function's.
fn names_in(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|it: char| !it.is_ascii_alphanumeric() && !"_($".contains(it));
    let words = words.filter_map(|word| word.rsplit('(').next());
    words.filter(|word| word.contains('_') && !word.starts_with('$'))
}

fn the_dashboard_the_alerts_and_the_manual_name_real_ones(lab: &Lab) -> Result<()> {
    let mut exported = BTreeSet::new();
    for mode in [Mode::Iptables, Mode::Nftables, Mode::Ebpf] {
        exercise(lab, Program::Shunt, mode)?;
        exported.extend(shapes(lab)?);
    }
    // Some series exist only once their feature is in use.
    lab.restart_with_xdp()?;
    lab.apply(&lab.direct_service("direct").endpoints([&lab.b1]))?;
    eject_one(lab)?;
    crowded_node_port(lab, LOW_PORTS)?;
    becomes(lab, "shunt_masquerade_exhausted", |value| value == 1.0)?;
    exported.extend(shapes(lab)?);
    let real: BTreeSet<_> = exported.iter().flat_map(|shape| names_in(shape)).collect();
    serde_json::from_str::<Value>(DASHBOARD)?;
    serde_saphyr::from_str::<Value>(ALERTS)?;
    for text in [DASHBOARD, ALERTS, MANUAL] {
        ensure!(names_in(text).count() > 5);
        let unknown = names_in(text).filter(|name| !real.contains(name)).join(", ");
        ensure!(unknown.is_empty(), "not exported: {unknown}");
    }
    let families =
        exported.iter().filter(|shape| shape.starts_with('#')).flat_map(|it| names_in(it));
    let missing = families.filter(|name| !names_in(MANUAL).contains(name)).join(", ");
    ensure!(missing.is_empty(), "docs/metrics.md lacks {missing}");
    Ok(())
}
