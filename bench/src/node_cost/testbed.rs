//! One contender's node, between a sender on `wan0` and a sink beyond `eth0`.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Result, ensure};
use itertools::Itertools;
use shunt_lab::{Family, Host, Lab, Launch, Mode, Program, Setup, Source, eventually};

use super::Options;
use super::sender::{Frame, Sender};

const FIRST_PORT: u16 = 2000;
/// Enough for the flow layer to admit a flow, and grant its lease.
const WARM_UP_PASSES: usize = 12;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Contender {
    /// The sink is on the node's first link.
    Nothing,
    KubeProxy,
    Nat,
    DirectInTc,
    DirectInXdp,
    BareRewrite,
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Contender::Nothing => "the sender and the sink alone",
            Contender::KubeProxy => "kube-proxy, nftables",
            Contender::Nat => "shunt, ebpf, NAT",
            Contender::DirectInTc => "shunt, direct in tc",
            Contender::DirectInXdp => "shunt, direct in XDP",
            Contender::BareRewrite => "A bare XDP rewrite",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Load {
    OneFlow,
    ManyFlows,
    NewFlows,
}

impl Load {
    pub const ALL: [Load; 3] = [Load::OneFlow, Load::ManyFlows, Load::NewFlows];
}

pub struct Testbed {
    pub lab: Lab,
    contender: Contender,
    sender: Sender,
    frontend: SocketAddr,
    _rewrite: Option<OwnedFd>,
}

impl Testbed {
    pub fn new(contender: Contender, family: Family, options: &Options) -> Result<Testbed> {
        let ebpf = Launch::new(Program::Shunt, Mode::Ebpf);
        let (launch, source, proxies) = match contender {
            Contender::Nothing | Contender::BareRewrite => (ebpf, Source::Manifests, 0),
            Contender::KubeProxy => {
                (Launch::new(Program::KubeProxy, Mode::Nftables), Source::Api, 1)
            }
            Contender::Nat => (ebpf, Source::Manifests, 1),
            Contender::DirectInTc | Contender::DirectInXdp => (ebpf, Source::Manifests, 2),
        };
        let mut lab = Lab::new(Setup { proxies, ..Setup::new(launch, source) })?;
        lab.family = family;
        // A queue stands for a card, and prevents a redirect straight into the peer. With GRO on
        // and TSO off, a veth receives as a card does, and takes frames from XDP.
        for (link, peer, peers_link) in
            [("wan0", &lab.outside, "eth0"), ("eth0", &lab.gateway, "to-node-a")]
        {
            lab.node_a.run(&format!("tc qdisc add dev {link} root pfifo"))?;
            lab.node_a.run(&format!("ethtool --offload {link} gro on"))?;
            peer.run(&format!("ethtool --offload {peers_link} gro on tx off"))?;
        }
        // No flow may expire between the loads' rounds.
        if proxies > 0 {
            lab.node_a.set_conntrack_timeout("udp_timeout", 300)?;
        }
        let service = match proxies {
            2 => lab.direct_service("web"),
            _ => lab.service("web").type_load_balancer(),
        };
        lab.apply(&service.endpoints([&lab.b1]))?;
        if contender == Contender::DirectInXdp {
            lab.restart(&lab.launch().flags(["--ebpf-xdp-links=wan0,eth0"]))?;
            eventually(|| {
                ensure!(lab.proxy.metric("shunt_direct_xdp_links")? == 2.0, "XDP is not attached");
                Ok(())
            })?;
        }
        match proxies {
            2 => lab.proxy.await_direct(2)?,
            _ => lab.proxy.await_fast_path()?,
        }
        let ports = FIRST_PORT..FIRST_PORT + options.flows;
        let rewrite = || lab.node_a.attach_bare_rewrite(["wan0", "eth0"], family, ports);
        let _rewrite = (contender == Contender::BareRewrite).then(rewrite).transpose()?;
        let (sender, frontend) = (Sender::new(&lab)?, service.load_balancer());
        Ok(Testbed { lab, contender, sender, frontend, _rewrite })
    }

    /// The lower quartile of the rounds' nanoseconds for a packet.
    pub fn time(&self, load: Load, options: &Options) -> Result<f64> {
        let (flows, rounds) = (usize::from(options.flows), usize::from(options.rounds));
        let frames = self.frames(load, options.flows)?;
        let translates = matches!(self.contender, Contender::KubeProxy | Contender::Nat);
        if translates {
            // Masquerade would run out of ports.
            self.lab.node_a.run("conntrack -F")?;
        }
        if translates && load != Load::NewFlows {
            // The backend answers each flow once, so that it counts as established.
            let once = if load == Load::OneFlow { &frames[..1] } else { &frames };
            self.sender.send(once, Duration::from_millis(2))?;
            std::thread::sleep(Duration::from_millis(50));
        }
        let (sink, link) = self.sink();
        let _attached = sink.attach_xdp_sink(link, self.lab.family)?;
        let batches = match load {
            Load::NewFlows => frames.chunks_exact(flows / rounds).collect_vec(),
            _ => {
                for _ in 0..WARM_UP_PASSES {
                    self.sender.send(&frames, Duration::from_micros(100))?;
                }
                vec![&frames[..]; rounds]
            }
        };

        let mut times = Vec::new();
        let carried = self.carried(load)?;
        for batch in &batches {
            let before = sink.sunk(link)?;
            let elapsed = self.sender.send(batch, Duration::ZERO)?;
            let has_arrived = (sink.sunk(link)? - before) * 100 >= batch.len() as u64 * 98;
            times.extend(has_arrived.then(|| elapsed.as_nanos() as f64 / batch.len() as f64));
        }
        ensure!(times.len() * 2 > batches.len(), "only {} rounds arrived whole", times.len());
        if let (Some(before), Some(after)) = (carried, self.carried(load)?) {
            let (fast, sent) = (after - before, batches.concat().len() as u64);
            ensure!(
                fast * 2 > sent,
                "only {fast} of {sent} packets took the path that is measured"
            );
        }
        times.sort_by(f64::total_cmp);
        Ok(times[times.len() / 4])
    }

    fn frames(&self, load: Load, count: u16) -> Result<Vec<Frame>> {
        let source = self.lab.outside_sources(self.lab.family)[load as usize];
        let ports = (0..count).map(|it| FIRST_PORT + if load == Load::OneFlow { 0 } else { it });
        ports.map(|port| self.sender.frame((source, port).into(), self.frontend)).collect()
    }

    fn sink(&self) -> (&Host, &'static str) {
        match self.contender {
            Contender::Nothing => (&self.lab.node_a, "wan0"),
            _ => (&self.lab.gateway, "to-node-a"),
        }
    }

    /// The packets so far on the path that the contender stands for, if shunt counts that.
    fn carried(&self, load: Load) -> Result<Option<u64>> {
        let proxy = &self.lab.proxy;
        match self.contender {
            Contender::Nat if load != Load::NewFlows => proxy.fast_packets().map(Some),
            Contender::DirectInTc => proxy.direct_packets("tc").map(Some),
            Contender::DirectInXdp => proxy.direct_packets("xdp").map(Some),
            _ => Ok(None),
        }
    }
}
