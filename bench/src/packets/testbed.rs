//! One contender's lab, with the Services that the loads use.

use std::fs;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde_json::json;
use shunt_lab::{
    Family, Host, Lab, Launch, Mode, Objects, Program, Protocol, Service, Setup, Source,
    eventually, patience, within,
};

use super::Options;
use super::case::{Backend, Case, Contender, Entry, Load};
use super::generator::TrafficPath;
use super::udp::BATCH;
use crate::usage::Cpu;

/// Masquerade has 64,000 source ports for each server port, so many flows need several.
const SERVER_PORTS: [u16; 4] = [9000, 9001, 9002, 9003];
/// Above the Service numbers that the lab uses itself.
const FIRST_FILLER: u16 = 1000;

pub struct Testbed {
    pub contender: Contender,
    pub lab: Lab,
    local: Service,
    remote: Service,
    /// Together they have one node port for each packet of a batch.
    wide: Vec<Service>,
}

impl Testbed {
    pub fn new(contender: Contender, family: Family, options: &Options) -> Result<Testbed> {
        let (program, mode, source) = match contender {
            Contender::KubeProxy => (Program::KubeProxy, Mode::Nftables, Source::Api),
            Contender::Ebpf | Contender::EbpfUntracked => {
                (Program::Shunt, Mode::Ebpf, Source::Manifests)
            }
            Contender::Baseline => {
                let path = options.baseline.clone().context("--baseline is not given")?;
                (Program::At(path), Mode::Ebpf, Source::Manifests)
            }
            _ => (Program::Shunt, Mode::Nftables, Source::Manifests),
        };
        let nodes = 1 + usize::from(options.size.both_nodes);
        let proxies = if contender.has_proxy() { nodes } else { 0 };
        let flag = contender.tracked().map(|_| "--track-traffic=false");
        let launch = Launch::new(program, mode).flags(flag);
        let mut lab = Lab::new(Setup { proxies, ..Setup::new(launch, source) })?;
        lab.family = family;
        for server in [&lab.a1, &lab.b1] {
            // The client reuses each source port within a second, so TIME_WAIT is turned off.
            server.set_sysctl("net/ipv4/tcp_max_tw_buckets", "0")?;
        }
        for client in [&lab.outside, &lab.pod] {
            // Otherwise TCP would send smaller segments after each wait for its turn.
            client.set_sysctl("net/ipv4/tcp_slow_start_after_idle", "0")?;
            client.set_sysctl("net/ipv4/tcp_min_tso_segs", "64")?;
        }
        if contender == Contender::Direct {
            let rule = "table inet tracking { chain unhooked { ct state new; }; }";
            lab.node_a.run_with_input("nft -f -", rule)?;
        }

        let service = |name: &str, ports: &[_], pod: &Host| {
            lab.service(name).type_node_port().ports(ports).endpoints([pod])
        };
        let narrow = Protocol::TCP_AND_UDP.map(|protocol| (protocol, 80, SERVER_PORTS[0]));
        let (local, remote) =
            (service("local", &narrow, &lab.a1), service("remote", &narrow, &lab.b1));
        let ports = SERVER_PORTS.map(|port| (Protocol::Udp, port, port));
        let wide = (0..BATCH / ports.len()).map(|n| service(&format!("wide-{n}"), &ports, &lab.a1));
        let wide = wide.collect_vec();
        lab.apply(&[&local, &remote].into_iter().chain(&wide).collect_vec())?;
        Ok(Testbed { contender, lab, local, remote, wide })
    }

    pub fn of(contender: Contender, testbeds: &[Testbed]) -> Option<&Testbed> {
        testbeds.iter().find(|testbed| testbed.contender == contender)
    }

    pub fn path(&self, case: &Case) -> TrafficPath {
        let Testbed { lab, wide, .. } = self;
        let (server, service) = match case.backend {
            Backend::Local => (&lab.a1, &self.local),
            Backend::Remote => (&lab.b1, &self.remote),
        };
        let (client, frontend) = match case.entry {
            Entry::NodePort => (&lab.outside, service.node_port(&lab.node_a)),
            Entry::ClusterIp => (&lab.pod, service.cluster_ip()),
        };
        let mut listeners = SERVER_PORTS.map(|port| (server.ip(lab.family), port).into()).to_vec();
        let mut targets = vec![frontend];
        if matches!(case.load, Load::Flows | Load::Churn) {
            let node_port = |(service, port): (&Service, u16)| {
                SocketAddr::new(frontend.ip(), service.node_port_of(port))
            };
            targets = wide.iter().cartesian_product(SERVER_PORTS).map(node_port).collect();
        } else {
            listeners.truncate(1);
        }
        if !self.contender.has_proxy() {
            targets = listeners.iter().copied().cycle().take(targets.len()).collect();
        }
        let name = self.contender.to_string();
        TrafficPath { name, client: client.clone(), server: server.clone(), targets, listeners }
    }

    /// One of the Services of `add_services`.
    pub fn filler(&self, number: u16) -> Service {
        Service::new(&format!("filler-{number}"), FIRST_FILLER + number, self.lab.family)
            .ports(&[(Protocol::Tcp, 80, shunt_lab::Network::SERVER_PORT)])
            .endpoints([&self.lab.a2])
    }

    /// Gives shunt `count` more Services. kube-proxy would take minutes to load them, so it
    /// gets none, which can only favour it.
    pub fn add_services(&self, count: u16) -> Result<()> {
        if !self.contender.has_proxy() || self.contender == Contender::KubeProxy {
            return Ok(());
        }
        let (lab, filler) = (&self.lab, |number| self.filler(number));
        let items = (0..count).flat_map(|n| filler(n).objects()).collect_vec();
        let draft = lab.folder().join("fillers.json");
        fs::write(
            &draft,
            json!({ "apiVersion": "v1", "kind": "List", "items": items }).to_string(),
        )?;
        fs::rename(draft, lab.manifests().join("fillers.json"))?;
        let last = lab.pod.tcp(filler(count - 1).cluster_ip());
        within(3 * patience(), || last.reaches(&[&lab.a2]))?;
        lab.sync()
    }

    /// The seconds of CPU that the lab's proxies and their children have used.
    pub fn proxy_cpu(&self) -> Result<f64> {
        let running =
            [&self.lab.proxy, &self.lab.proxy_b].into_iter().filter(|it| it.mode().is_some());
        running.map(|proxy| Ok(Cpu::of(proxy.pid()?)?.total())).sum()
    }

    /// Empties the node's conntrack table, whose hash all the labs share.
    pub fn forget_flows(&self) -> Result<()> {
        [&self.lab.node_a, &self.lab.node_b]
            .iter()
            .try_for_each(|node| node.run("conntrack -F").map(drop))
    }

    /// The operations that took the fast path, and all that could have.
    pub fn carried(&self, load: Load, operations: u64) -> Result<(u64, u64)> {
        let Lab { proxy, family, .. } = &self.lab;
        Ok(match load {
            Load::Connect | Load::Connection => (proxy.fast_picks()?, operations),
            _ => {
                let fast = proxy.fast_packets()?;
                (fast, fast + proxy.node().forwarded(*family)?)
            }
        })
    }

    /// The connections in the flow layer's table, which holds each in both directions.
    pub fn admitted_flows(&self) -> Result<usize> {
        Ok(self.lab.proxy.metric(r#"shunt_map_entries{map="shunt_flows"}"#)? as usize / 2)
    }

    /// Fails unless the node tracks as many connections as its contender should.
    pub fn check_tracking(&self) -> Result<()> {
        eventually(|| {
            let count = self.lab.node_a.sysctl("net/netfilter/nf_conntrack_count")?;
            let tracks = self.contender != Contender::Routing;
            ensure!((count != "0") == tracks, "{} tracks {count} connections", self.contender);
            Ok(())
        })
    }
}
