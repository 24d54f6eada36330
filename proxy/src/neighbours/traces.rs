//! What programs have left on the node.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use itertools::iproduct;
use procfs::FromReadSI;
use procfs::net::{TcpNetEntries, TcpState};

use crate::dataplane::xtables::{self, IptablesTable, IptablesTools, Variant};
use crate::net::Family;

/// Something that gives a program away. A name that ends in `*` is a prefix.
#[derive(Clone, Copy, Debug)]
pub(super) enum Sign {
    Link(&'static str),
    /// In iptables, of either variant.
    Chain(&'static str),
    /// In nftables.
    Table(&'static str),
    /// Seen only from the node's PID namespace. The kernel keeps 15 bytes of a name.
    Process(&'static str),
    TcpListener(u16),
    /// A raw socket for this IP protocol.
    RawSocket(u16),
}

#[derive(Debug, Default)]
pub(super) struct Traces {
    pub links: BTreeSet<String>,
    /// Each with the name of its link.
    pub addresses: Vec<(String, IpAddr)>,
    pub chains: BTreeSet<String>,
    pub tables: BTreeSet<String>,
    pub processes: BTreeSet<String>,
    pub tcp_listeners: BTreeSet<u16>,
    pub raw_sockets: BTreeSet<u16>,
}

impl Traces {
    /// Whatever cannot be read is left out, with a warning.
    pub(super) fn read() -> Traces {
        let mut traces = Traces {
            processes: processes(),
            tcp_listeners: local_ports("tcp", |state| *state == TcpState::Listen),
            // A raw socket's protocol stands in the place of its port.
            raw_sockets: local_ports("raw", |_| true),
            ..Traces::default()
        };
        let outcomes = [traces.read_links(), traces.read_tables(), traces.read_chains()];
        if let Err(error) = xtables::all_of(outcomes) {
            tracing::warn!("some neighbours may go unrecognised: {error:#}");
        }
        traces
    }

    pub(super) fn has(&self, sign: Sign) -> bool {
        self.evidence(sign).is_some()
    }

    pub(super) fn evidence(&self, sign: Sign) -> Option<String> {
        let named = |kind: &str, names: &BTreeSet<String>, pattern: &str| {
            let matches = |name: &&String| match pattern.strip_suffix('*') {
                Some(prefix) => name.starts_with(prefix),
                None => *name == pattern,
            };
            names.iter().find(matches).map(|name| format!("{kind} {}", name.escape_debug()))
        };
        match sign {
            Sign::Link(name) => named("link", &self.links, name),
            Sign::Chain(name) => named("iptables chain", &self.chains, name),
            Sign::Table(name) => named("nftables table", &self.tables, name),
            Sign::Process(name) => named("process", &self.processes, name),
            Sign::TcpListener(port) => {
                self.tcp_listeners.contains(&port).then(|| format!("a listener on TCP port {port}"))
            }
            Sign::RawSocket(protocol) => self
                .raw_sockets
                .contains(&protocol)
                .then(|| format!("a socket for IP protocol {protocol}")),
        }
    }

    fn read_links(&mut self) -> Result<()> {
        for entry in nix::ifaddrs::getifaddrs()? {
            let ip = entry.address.and_then(|address| {
                let v4 = address.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
                v4.or(address.as_sockaddr_in6().map(|it| it.ip().into()))
            });
            self.addresses.extend(ip.map(|ip| (entry.interface_name.clone(), ip)));
            self.links.insert(entry.interface_name);
        }
        Ok(())
    }

    fn read_tables(&mut self) -> Result<()> {
        self.tables.extend(xtables::nft_tables()?);
        Ok(())
    }

    fn read_chains(&mut self) -> Result<()> {
        // A proxy may have 100,000 chains with these prefixes.
        let is_of_a_service =
            |chain: &str| ["KUBE-SVC-", "KUBE-SEP-"].iter().any(|it| chain.starts_with(it));
        let tools = IptablesTools::default();
        let tables = [IptablesTable::Filter, IptablesTable::Nat, IptablesTable::Mangle];
        let places = iproduct!(Variant::ALL, Family::ALL, tables);
        xtables::all_of(places.map(|(variant, family, table)| {
            self.chains.extend(tools.chains(variant, family, table, |it| !is_of_a_service(it))?);
            Ok(())
        }))
    }
}

fn processes() -> BTreeSet<String> {
    let all = procfs::process::all_processes().into_iter().flatten().flatten();
    all.filter_map(|process| Some(process.stat().ok()?.comm)).collect()
}

/// Of the sockets of both families in `/proc/net/KIND` whose state is `wanted`.
fn local_ports(kind: &str, wanted: fn(&TcpState) -> bool) -> BTreeSet<u16> {
    let tables = ["", "6"].map(|family| {
        let path = format!("/proc/thread-self/net/{kind}{family}");
        TcpNetEntries::from_file(path, procfs::current_system_info())
    });
    let sockets = tables.into_iter().flatten().flat_map(|table| table.0);
    sockets.filter(|it| wanted(&it.state)).map(|it| it.local_address.port()).collect()
}
