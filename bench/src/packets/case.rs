//! What is measured, and what ebpf mode should reach in each.

use std::fmt;

use self::Contender::{
    Baseline, Direct, Ebpf, EbpfUntracked, KubeProxy, Nftables, NftablesUntracked, Routing,
};
use crate::report::BASELINE;

/// A speed of this ratio or more counts as no loss: it is within the noise of a run.
pub const AS_FAST: f64 = 0.97;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Contender {
    /// In nftables mode.
    KubeProxy,
    /// No proxy and no netfilter. The client sends to the pod's own address.
    Routing,
    /// The same, on a node that tracks connections.
    Direct,
    Nftables,
    Ebpf,
    /// With `--track-traffic=false`, as is the next.
    NftablesUntracked,
    EbpfUntracked,
    /// Another build of shunt, in ebpf mode.
    Baseline,
}

impl Contender {
    pub fn has_proxy(self) -> bool {
        !matches!(self, Routing | Direct)
    }

    pub fn has_fast_path(self) -> bool {
        matches!(self, Ebpf | EbpfUntracked | Baseline)
    }

    /// The contender that differs from this one only in tracking its connections.
    pub fn tracked(self) -> Option<Contender> {
        match self {
            NftablesUntracked => Some(Nftables),
            EbpfUntracked => Some(Ebpf),
            _ => None,
        }
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            KubeProxy => "kube-proxy",
            Routing => "plain routing",
            Direct => "direct connect",
            Nftables => "shunt nftables",
            Ebpf => "shunt ebpf",
            NftablesUntracked => "shunt nftables, untracked",
            EbpfUntracked => "shunt ebpf, untracked",
            Baseline => return write!(f, "{BASELINE} ebpf"),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Load {
    /// Small UDP packets of one flow
    Udp,
    /// A one-byte request and response, on one TCP connection
    Exchange,
    /// One TCP stream
    Bulk,
    /// Connect, request, response and close
    Connection,
    /// Connect, accept and reset, among many Services
    Connect,
    /// Small UDP packets, each of another flow
    Flows,
    /// Steady UDP flows, while pods come and go
    Churn,
    /// Connections at a steady rate, and to many Services: what tracking them costs the process
    Tracking,
}

impl Load {
    /// Whether it makes new connections, rather than packets on open ones.
    pub fn connects(self) -> bool {
        matches!(self, Load::Connection | Load::Connect)
    }

    /// What the receiver counts.
    pub fn unit(self) -> &'static str {
        match self {
            Load::Udp | Load::Flows | Load::Churn => "packet",
            Load::Exchange => "exchange",
            Load::Bulk => "64 KiB",
            Load::Connection | Load::Connect | Load::Tracking => "connection",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    /// From outside.
    NodePort,
    /// From a pod.
    ClusterIp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Local,
    Remote,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub load: Load,
    pub entry: Entry,
    pub backend: Backend,
    /// ebpf mode comes first: it takes longest to warm up, and the others' flows would expire.
    pub contenders: &'static [Contender],
    /// The least speed of ebpf mode, as a multiple of another contender's.
    pub targets: &'static [(Contender, f64)],
}

impl Case {
    /// The timed cases, in the order of a run. Those that leave many Services or flows come last.
    pub fn all(has_baseline: bool) -> Vec<Case> {
        use Backend::{Local, Remote};
        use Entry::{ClusterIp, NodePort};
        const LOCAL_UDP: &[(Contender, f64)] = &[(KubeProxy, 1.3), (Routing, 1.0)];

        let contenders = &[Ebpf, Baseline, KubeProxy, Routing, Nftables];
        let case =
            |load, entry, backend, targets| Case { load, entry, backend, contenders, targets };
        let with_untracked = |case| Case {
            contenders: &[
                Ebpf,
                EbpfUntracked,
                Baseline,
                KubeProxy,
                Routing,
                Nftables,
                NftablesUntracked,
            ],
            ..case
        };
        let tcp = itertools::iproduct!(
            [Load::Exchange, Load::Bulk],
            [NodePort, ClusterIp],
            [Local, Remote]
        );
        let mut all = vec![
            with_untracked(case(Load::Udp, NodePort, Local, LOCAL_UDP)),
            case(Load::Udp, NodePort, Remote, &[(KubeProxy, 1.15)]),
        ];
        all.extend(tcp.map(|(load, entry, to)| case(load, entry, to, &[(KubeProxy, 1.0)])));
        all.extend([
            with_untracked(case(Load::Connection, NodePort, Local, &[(Nftables, AS_FAST)])),
            with_untracked(case(Load::Connection, ClusterIp, Local, &[(Nftables, AS_FAST)])),
            Case {
                contenders: &[Ebpf, Baseline, KubeProxy, Routing, Direct, Nftables],
                ..case(Load::Connect, ClusterIp, Local, &[(Nftables, AS_FAST)])
            },
        ]);
        // The flows of three nodes would not fit the machine's conntrack table, so two run at once.
        let flows = case(Load::Flows, NodePort, Local, LOCAL_UDP);
        all.push(Case { contenders: &[Ebpf, KubeProxy, Routing], ..flows });
        if has_baseline {
            all.push(Case { contenders: &[Ebpf, Baseline], targets: &[], ..flows });
        }
        all
    }

    /// A round is this many times the usual length. Leases expire by the clock, even during
    /// another contender's turn. So with many flows the fast path must run most of the time, or it
    /// would renew far more leases per packet than it does alone.
    pub fn round_factor(&self, contender: Contender) -> u32 {
        if self.load == Load::Flows && contender.has_fast_path() { 14 } else { 1 }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let load = match self.load {
            Load::Udp | Load::Flows | Load::Churn => "UDP",
            Load::Exchange => "TCP exchange",
            Load::Bulk => "Bulk TCP",
            Load::Connection => "New connections",
            Load::Connect | Load::Tracking => "Connect",
        };
        let entry = match self.entry {
            Entry::NodePort => "NodePort",
            Entry::ClusterIp => "ClusterIP",
        };
        let backend = match self.backend {
            Backend::Local => "local",
            Backend::Remote => "remote",
        };
        write!(f, "{load}, {entry} to {backend} pod")
    }
}
