//! What many proxies cost the real API server: when they start together, and when all list again.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use http::Method;
use itertools::Itertools;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use procfs::process::all_processes;
use serde_json::json;
use shunt_lab::{ApiServer, Lab, Network, Protocol, Proxy, Service, within};

use super::measure::{self, Contender, Measure};
use super::trial::{Budget, Conditions};
use crate::report::Figure;
use crate::usage::{self, Cpu};

/// What a proxy asks for, as the server's metrics label it. Its requests to itself are for others.
const SUBJECTS: [&str; 6] =
    ["services", "endpointslices", "nodes", "servicecidrs", "events", "/version"];

struct Fleet<'a> {
    lab: &'a Lab,
    budget: Budget,
    proxies: Vec<Proxy>,
}

pub fn run(
    lab: &Lab,
    conditions: &Conditions<'_>,
    contender: Contender,
    figures: &mut Vec<Figure>,
) -> Result<()> {
    let Conditions { step, budget, .. } = *conditions;
    let (api, launch) = (lab.api()?, conditions.how_to_launch(contender)?);
    let node = |number| lab.add_node(&format!("worker-{number}"), [192, 168, 10 + number, 10]);
    let fleet = Fleet { lab, budget, proxies: (0..budget.fleet).map(node).try_collect()? };
    figures.push(measure::FLEET.figure(step, contender, budget.fleet.into()));
    let mut record = |measures: [Measure; 3], values: [f64; 3]| {
        let pairs = measures.into_iter().zip(values);
        figures.extend(pairs.map(|(measure, value)| measure.figure(step, contender, value)));
    };

    let marker = lab.service("marker").endpoints([&lab.gateway]);
    let marker_on = |port| marker.clone().ports(&[(Protocol::Tcp, port, Network::SERVER_PORT)]);
    record(measure::FLEET_START, fleet.load_of(&marker_on(1000), |proxy| proxy.start(&launch))?);

    // A restarted server has no history, so it expires every watch from before its last write.
    // The proxies sleep meanwhile, which keeps the server's own start out of the figures.
    fleet.proxies.iter().try_for_each(|proxy| proxy.signal(Signal::SIGSTOP))?;
    let unwatched = json!({ "metadata": { "generateName": "unwatched-" } });
    api.request(Method::POST, "/api/v1/namespaces", &unwatched)?;
    api.stop()?;
    api.start()?;
    let resume = |proxy: &Proxy| proxy.signal(Signal::SIGCONT);
    record(measure::FLEET_RELIST, fleet.load_of(&marker_on(1001), resume)?);
    Ok(())
}

impl Fleet<'_> {
    /// Requests, bytes and seconds of CPU, from `wake` until every node serves `marker`.
    fn load_of(&self, marker: &Service, wake: impl Fn(&Proxy) -> Result<()>) -> Result<[f64; 3]> {
        let api = self.lab.api()?;
        self.lab.put(marker)?;
        usage::let_machine_rest(self.budget.rest)?;
        let (requests_before, bytes_before) = (Requests::of(api)?, api.bytes_sent()?);
        let (began, cpu_before) = (Instant::now(), server_cpu()?);
        self.proxies.iter().try_for_each(wake)?;
        for proxy in &self.proxies {
            let probe = proxy.node().tcp(marker.cluster_ip());
            let arrives = || probe.attempt(Duration::from_millis(200))?.answer();
            // The proxies share the cores, so the first may be ready no sooner than the last.
            within(5 * self.budget.limit, arrives).with_context(|| proxy.log())?;
        }
        // A proxy's other watches come back after pauses of their own.
        sleep(self.budget.phase);
        let (took, cpu_after) = (began.elapsed(), server_cpu()?);

        // The server is never quite idle, and that must not count against the slower fleet.
        sleep(self.budget.phase);
        let idle = (server_cpu()? - cpu_after) * took.div_duration_f64(self.budget.phase);
        let requests = Requests::of(api)?;
        let lists = requests.slice_lists - requests_before.slice_lists;
        ensure!(lists >= self.proxies.len() as f64, "only {lists} proxies listed the slices");
        let cpu = (cpu_after - cpu_before - idle).max(0.0);
        let bytes = api.bytes_sent()? - bytes_before;
        Ok([requests.all - requests_before.all, bytes as f64, cpu])
    }
}

impl Drop for Fleet<'_> {
    fn drop(&mut self) {
        self.proxies.iter().for_each(|proxy| drop(proxy.kill()));
    }
}

struct Requests {
    /// Those that have ended, and the watches that are open.
    all: f64,
    slice_lists: f64,
}

impl Requests {
    fn of(api: &ApiServer) -> Result<Requests> {
        let page = api.get("/metrics")?;
        let mut requests = Requests { all: 0.0, slice_lists: 0.0 };
        let lines = page.as_str().context("the metrics are no text")?.lines();
        for (series, value) in lines.filter_map(|line| line.rsplit_once(' ')) {
            let has_label = |value: &str| series.contains(&format!("=\"{value}\""));
            let counts = series.starts_with("apiserver_request_total{")
                || series.starts_with("apiserver_longrunning_requests{");
            if counts && SUBJECTS.into_iter().any(has_label) {
                let count: f64 = value.parse()?;
                requests.all += count;
                if has_label("endpointslices") && has_label("LIST") {
                    requests.slice_lists += count;
                }
            }
        }
        Ok(requests)
    }
}

/// The sandbox shows no other server than the run's own.
fn server_cpu() -> Result<f64> {
    let processes = all_processes()?.flatten().filter_map(|process| process.stat().ok());
    let servers = processes.filter(|it| ["kube-apiserver", "etcd"].contains(&it.comm.as_str()));
    servers.map(|server| Ok(Cpu::of(Pid::from_raw(server.pid))?.own)).sum()
}
