//! One contender's node, between a sender on `wan0` and a sink beyond `eth0`.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use shunt_lab::{Family, Host, Lab, Launch, Mode, Program, Setup, Source, eventually};

use super::case::Contender;
use super::sender::{BATCH, Frame, Sender};

pub const FIRST_PORT: u16 = 2000;

pub struct Testbed {
    pub lab: Lab,
    pub contender: Contender,
    pub sender: Sender,
    pub frontend: SocketAddr,
    _rewrite: Option<OwnedFd>,
}

impl Testbed {
    pub fn new(contender: Contender, family: Family, flows: u16) -> Result<Testbed> {
        let has_xdp = matches!(contender, Contender::NatInXdp | Contender::DirectInXdp);
        let (launch, source) = match contender {
            Contender::KubeProxy => (Launch::new(Program::KubeProxy, Mode::Nftables), Source::Api),
            _ => (Launch::new(Program::Shunt, Mode::Ebpf), Source::Manifests),
        };
        // The backend's node must answer the probes of direct forwarding.
        let proxies = if contender.is_direct() { 2 } else { contender.translates().into() };
        let mut lab = Lab::new(Setup { proxies, ..Setup::new(launch, source) })?;
        lab.family = family;
        lab.make_links_like_cards()?;
        if contender.translates() {
            // No flow may expire between its rounds.
            lab.node_a.set_conntrack_timeout("udp_timeout", 300)?;
        }
        let service = match contender.is_direct() {
            true => lab.direct_service("web"),
            false => lab.service("web").type_load_balancer(),
        };
        lab.apply(&service.endpoints([&lab.b1]))?;
        if has_xdp {
            lab.restart_with_xdp()?;
            lab.proxy.await_xdp([2, 2, 2])?;
        }
        match contender.is_direct() {
            true => lab.proxy.await_direct(2)?,
            false => lab.proxy.await_fast_path()?,
        }
        let ports = FIRST_PORT..FIRST_PORT + flows;
        let rewrite = || lab.node_a.attach_bare_rewrite(["wan0", "eth0"], family, ports);
        let _rewrite = (contender == Contender::BareRewrite).then(rewrite).transpose()?;
        let (sender, frontend) = (Sender::new(&lab)?, service.load_balancer());
        Ok(Testbed { lab, contender, sender, frontend, _rewrite })
    }

    pub fn blame(&self, error: anyhow::Error) -> anyhow::Error {
        self.lab.with_logs(error).context(self.contender)
    }

    /// Has the backend answer each flow once, so that conntrack takes it for established.
    pub fn establish(&self, frames: &[Frame]) -> Result<()> {
        let family = self.lab.family;
        // No socket waits for the answers.
        let answers = || self.lab.outside.counter(family.pick("UdpNoPorts", "Udp6NoPorts"));
        let mut answered = answers()?;
        frames.chunks(BATCH).try_for_each(|batch| {
            let wanted = answered + batch.len() as u64;
            eventually(|| {
                self.sender.send(batch)?;
                let start = Instant::now();
                while answered < wanted {
                    ensure!(start.elapsed() < Duration::from_secs(1), "the backend is silent");
                    std::thread::sleep(Duration::from_micros(200));
                    answered = answers()?;
                }
                Ok(())
            })
        })
    }

    pub fn sink(&self) -> (&Host, &'static str) {
        match self.contender {
            Contender::Nothing => (&self.lab.node_a, "wan0"),
            _ => (&self.lab.gateway, "to-node-a"),
        }
    }

    pub fn sunk(&self) -> Result<u64> {
        let (host, link) = self.sink();
        host.sunk(link)
    }

    /// The packets so far on the fast path that the contender stands for.
    pub fn carried(&self) -> Result<u64> {
        let proxy = &self.lab.proxy;
        match self.contender {
            Contender::KubeProxy => Ok(0),
            Contender::NatInTc => proxy.fast_packets(),
            Contender::NatInXdp => proxy.xdp_packets(),
            Contender::DirectInTc => proxy.direct_packets("tc"),
            Contender::DirectInXdp => proxy.direct_packets("xdp"),
            Contender::Nothing | Contender::BareRewrite => {
                Ok(self.sunk()?.saturating_sub(self.lab.node_a.forwarded(self.lab.family)?))
            }
        }
    }

    /// A packet that the node only routed would reach the sink too.
    pub fn check_translation(&self, client: SocketAddr) -> Result<()> {
        let Testbed { lab, frontend, .. } = self;
        let (from, to) = (client.ip(), frontend.ip());
        let ports = format!("--sport {} --dport {}", client.port(), frontend.port());
        let entry = lab.node_a.run(&format!("conntrack -G -p udp -s {from} -d {to} {ports}"))?;
        let backend = format!("src={} ", lab.b1.ip(lab.family));
        ensure!(entry.contains(&backend), "the node did not translate: {entry}");
        Ok(())
    }
}
