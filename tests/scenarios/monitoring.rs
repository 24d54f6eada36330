//! The dashboard's queries and the alerts, in a real Prometheus that scrapes a node in trouble.
//! `tests/alerts.yaml` covers how long each alert waits.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Child, Command};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use jiff::Timestamp;
use serde_json::{Value, json};
use shunt_lab::{
    Family, Lab, Mode, Scenario, Source, eventually, patience, scenario, tools, within,
};

use crate::conntrack_room::{LOW_PORTS, crowded_node_port, pretend_table_limit};
use crate::metrics::triggered;
use crate::refusals::guarded;

const DASHBOARD: &str = include_str!("../../deploy/monitoring/dashboard.json");
const ALERTS: &str = include_str!("../../deploy/monitoring/alerts.yaml");

pub fn all() -> Vec<Scenario> {
    let scenario = scenario!(every_panel_has_data_and_the_right_alerts_start);
    vec![scenario.modes(&[Mode::Ebpf]).family(Family::V4).source(Source::Api).fresh().shunt_only()]
}

/// Runs on `node_a` until it is dropped.
struct Prometheus<'a> {
    lab: &'a Lab,
    process: Child,
}

impl Prometheus<'_> {
    const ADDRESS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 9090);

    /// The target has the labels that the chart's PodMonitor gives it.
    fn start(lab: &Lab) -> Result<Prometheus<'_>> {
        let labels = json!({ "instance": "node-a", "namespace": "kube-system" });
        let config = json!({
            "global": { "scrape_interval": "500ms", "evaluation_interval": "500ms" },
            "rule_files": ["alerts.yaml"],
            "scrape_configs": [{
                "job_name": "shunt",
                "honor_labels": true,
                "static_configs": [{ "targets": ["127.0.0.1:10249"], "labels": labels }],
            }],
        });
        fs::write(lab.folder().join("alerts.yaml"), ALERTS)?;
        fs::write(lab.folder().join("prometheus.yml"), config.to_string())?;
        let mut command = Command::new(tools::find("prometheus")?);
        command
            .current_dir(lab.folder())
            .stderr(File::create(lab.folder().join("prometheus.log"))?);
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        command.arg(format!("--web.listen-address={}", Prometheus::ADDRESS));
        Ok(Prometheus { lab, process: lab.node_a.spawn(command)? })
    }

    /// The labels of each series that has a finite value.
    fn query(&self, expression: &str) -> Result<Vec<Value>> {
        let encoded = form_urlencoded::byte_serialize(expression.as_bytes()).join("");
        let path = format!("/api/v1/query?query={encoded}");
        let answer = self.lab.node_a.http_get(Prometheus::ADDRESS, &path)?.json()?;
        let series = answer["data"]["result"].as_array().with_context(|| answer.to_string())?;
        let value = |series: &Value| series["value"][1].as_str()?.parse::<f64>().ok();
        let finite = series.iter().filter(|series| value(series).is_some_and(f64::is_finite));
        Ok(finite.map(|series| series["metric"].clone()).collect())
    }
}

impl Drop for Prometheus<'_> {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn every_panel_has_data_and_the_right_alerts_start(lab: &Lab) -> Result<()> {
    let prometheus = Prometheus::start(lab)?;
    let crowded = crowded_node_port(lab, LOW_PORTS)?;
    pretend_table_limit(lab, 500)?;
    let (empty, guarded) = (lab.service("empty"), guarded(lab, "guarded").endpoints([&lab.a1]));
    let web = lab.service("web").endpoints([&lab.a1, &lab.b1]);
    lab.apply(&[&empty, &guarded, &web])?;
    let (mut held, _) = lab.pod.tcp(web.cluster_ip()).open_warm()?;

    let backend = format!("{}:8080", lab.a1.ip(lab.family));
    let expected = BTreeSet::from([
        "ShuntConntrackNearlyFull kube-system node-a".to_owned(),
        format!("ShuntMasqueradeOutOfPorts kube-system node-a {backend}"),
        "ShuntPolicyDropsClients default guarded".to_owned(),
        "ShuntServiceFails default empty no_endpoints".to_owned(),
    ]);
    let mut ports = (20_000..60_000).step_by(20);
    let mut load = || {
        lab.put(&triggered(&crowded, Timestamp::now()))?;
        held.warm_up()?;
        lab.pod.tcp(web.cluster_ip()).sample(5)?;
        (0..20).try_for_each(|_| lab.pod.tcp(empty.cluster_ip()).is_refused())?;
        let port = ports.next().context("no port is left")?;
        lab.pod.flood(guarded.load_balancer(), port..port + 20)
    };
    // Prometheus takes five to ten seconds to find its target.
    within(2 * patience(), || {
        load()?;
        let describe = |alert: &Value| {
            let labels = ["alertname", "namespace", "instance", "service", "reason", "backend"];
            labels.iter().filter_map(|label| alert[label].as_str()).join(" ")
        };
        let alerts: BTreeSet<_> = prometheus.query("ALERTS")?.iter().map(describe).collect();
        ensure!(alerts == expected, "the alerts are {alerts:#?}");
        Ok(())
    })?;

    let dashboard: Value = serde_json::from_str(DASHBOARD)?;
    let panels = dashboard["panels"].as_array().context("no panels")?;
    for target in panels.iter().flat_map(|panel| panel["targets"].as_array()).flatten() {
        let (expression, legend) = (target["expr"].as_str(), target["legendFormat"].as_str());
        let (expression, legend) = expression.zip(legend).context("a target lacks a field")?;
        let expression =
            expression.replace("$instance", "node-a").replace("$__rate_interval", "1m");
        eventually(|| {
            let series = prometheus.query(&expression)?;
            let Some(labels) = series.first() else {
                load()?;
                bail!("no data for {expression}");
            };
            for (label, _) in legend.split("{{").filter_map(|part| part.split_once("}}")) {
                ensure!(labels[label].is_string(), "{expression} has no {label} for its legend");
            }
            Ok(())
        })?;
    }
    Ok(())
}
