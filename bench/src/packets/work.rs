//! What is measured, and what ebpf mode should reach in each.

use std::fmt;

use self::Contender::{Direct, Ebpf, KubeProxy, Nftables, Routing};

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
}

impl Contender {
    pub fn has_proxy(self) -> bool {
        !matches!(self, Routing | Direct)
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
}

impl Load {
    /// What the receiver counts.
    pub fn unit(self) -> &'static str {
        match self {
            Load::Udp | Load::Flows => "packet",
            Load::Exchange => "exchange",
            Load::Bulk => "64 KiB",
            Load::Connection | Load::Connect => "connection",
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
pub struct Work {
    pub load: Load,
    pub entry: Entry,
    pub backend: Backend,
    /// The least speed of ebpf mode, as a multiple of another contender's.
    pub targets: &'static [(Contender, f64)],
}

impl Work {
    /// In the order of a run: the last two leave many Services and flows behind.
    pub fn all() -> Vec<Work> {
        use Backend::{Local, Remote};
        use Entry::{ClusterIp, NodePort};
        const LOCAL_UDP: &[(Contender, f64)] = &[(KubeProxy, 1.3), (Routing, 1.0)];

        let work = |load, entry, backend, targets| Work { load, entry, backend, targets };
        let tcp = itertools::iproduct!(
            [Load::Exchange, Load::Bulk],
            [NodePort, ClusterIp],
            [Local, Remote]
        );
        let mut all = vec![
            work(Load::Udp, NodePort, Local, LOCAL_UDP),
            work(Load::Udp, NodePort, Remote, &[(KubeProxy, 1.15)]),
        ];
        all.extend(tcp.map(|(load, entry, to)| work(load, entry, to, &[(KubeProxy, 1.0)])));
        all.extend([
            work(Load::Connection, NodePort, Local, &[(Nftables, 0.95)]),
            work(Load::Connection, ClusterIp, Local, &[(Nftables, 0.95)]),
            work(Load::Connect, ClusterIp, Local, &[(Direct, 1.0 / 1.03)]),
            work(Load::Flows, NodePort, Local, LOCAL_UDP),
        ]);
        all
    }

    /// How many times the usual length a round has. Leases age by the clock, so with many flows
    /// ebpf mode must run most of the time, and long enough to pay for renewing every lease.
    pub fn stretch(&self, contender: Contender) -> u32 {
        match (self.load, contender) {
            (Load::Flows, Ebpf) => 14,
            _ => 1,
        }
    }

    /// ebpf mode comes first: it takes longest to warm up, and the others' flows would expire.
    pub fn contenders(&self) -> &'static [Contender] {
        match self.load {
            // A third node's flows would pass the usual limit of the machine's conntrack table.
            Load::Flows => &[Ebpf, KubeProxy, Routing],
            Load::Connect => &[Ebpf, KubeProxy, Routing, Direct, Nftables],
            _ => &[Ebpf, KubeProxy, Routing, Nftables],
        }
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let load = match self.load {
            Load::Udp | Load::Flows => "UDP",
            Load::Exchange => "TCP exchange",
            Load::Bulk => "Bulk TCP",
            Load::Connection => "New connections",
            Load::Connect => "Connect",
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
