//! Finds the backends toward which masquerade has few source ports left.
//!
//! Masqueraded connections to one backend differ only in their source port. When the kernel finds
//! no free one, it drops the packet and counts a failed insert, but does not say toward what.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use itertools::Itertools;
use netlink_packet_core::NLM_F_DUMP;
use netlink_sys::protocols::NETLINK_NETFILTER;
use serde::{Deserialize, Serialize};

use crate::kernel::conntrack::{ConntrackEntry, ConntrackTuple, MSG_GET};
use crate::kernel::netlink::{Batch, Socket};
use crate::net::Protocol;

const STATUS: u16 = 3;
const STATUS_MASK: u16 = 26;
const SOURCE_NAT: u32 = 1 << 4;

/// The kernel tries only some 250 ports, so it starts to fail about here.
const SHORT_PERCENT: u32 = 80;
const MOST_COUNTED: usize = 14_000;
const MOST_REPORTED: usize = 8;

/// The source ports that one group of connections shares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct PortPool {
    pub backend: SocketAddr,
    pub protocol: Protocol,
    /// The node's address that the backend sees.
    source: IpAddr,
    size: u32,
}

impl PortPool {
    fn of(reply: &ConntrackTuple) -> PortPool {
        let [backend, source] = reply.ends;
        // The kernel keeps a privileged source port in its class.
        let size = match source.port() {
            ..512 => 511,
            512..1024 => 424,
            1024.. => 64_512,
        };
        PortPool { backend, protocol: reply.protocol, source: source.ip(), size }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PortShortage {
    pub pool: PortPool,
    used: u32,
}

impl PortShortage {
    pub(crate) const REMEDY: &str = "add backends, have clients reuse their connections, or avoid \
        masquerade with externalTrafficPolicy: Local";
}

impl fmt::Display for PortShortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let PortShortage { pool: PortPool { backend, protocol, source, size }, used } = self;
        write!(f, "{backend}/{protocol} ({used} of {size} ports of {source} in use)")
    }
}

/// The worst few, fullest first. It reads every masqueraded entry of the table.
pub(crate) fn port_shortages() -> Result<Vec<PortShortage>> {
    let mut request = Batch::default();
    request.push(MSG_GET, NLM_F_DUMP, &[0; 4], |filter| {
        filter.put(STATUS, &SOURCE_NAT.to_be_bytes());
        filter.put(STATUS_MASK, &SOURCE_NAT.to_be_bytes());
    });
    let mut counts = PortCounts::default();
    let count = |_, payload: &[u8]| {
        // Kernels before 5.15 ignore the filter.
        if let Some(entry) = ConntrackEntry::read(payload)
            && entry.status().is_some_and(|status| status & SOURCE_NAT != 0)
        {
            counts.add(PortPool::of(&entry.reply));
        }
    };
    let listed = Socket::open(NETLINK_NETFILTER).and_then(|mut it| it.query(&request, count));
    listed.context("cannot list conntrack entries")?;
    Ok(counts.shortages())
}

/// The Misra-Gries summary, since a node may talk to any number of hosts. A count is too low by at
/// most one for each [`MOST_COUNTED`] entries.
#[derive(Default)]
struct PortCounts(HashMap<PortPool, u32>);

impl PortCounts {
    fn add(&mut self, pool: PortPool) {
        *self.0.entry(pool).or_default() += 1;
        if self.0.len() > MOST_COUNTED {
            self.0.retain(|_, used| {
                *used -= 1;
                *used > 0
            });
        }
    }

    fn shortages(self) -> Vec<PortShortage> {
        let percent = |it: &PortShortage| it.used.saturating_mul(100) / it.pool.size;
        (self.0.into_iter().map(|(pool, used)| PortShortage { pool, used }))
            .filter(|it| percent(it) >= SHORT_PERCENT)
            .k_smallest_by_key(MOST_REPORTED, |it| (Reverse(percent(it)), it.pool))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    fn pool(backend: u32, source_port: u16) -> PortPool {
        let ends = [(Ipv4Addr::from_bits(backend), 80).into(), ([10, 0, 0, 1], source_port).into()];
        PortPool::of(&ConntrackTuple { protocol: Protocol::Tcp, ends })
    }

    #[test]
    fn a_full_backend_is_found_among_more_hosts_than_are_counted() {
        let mut counts = PortCounts::default();
        for port in 1024..=u16::MAX {
            counts.add(pool(1, port));
            counts.add(pool(2 + u32::from(port % 2), port));
            counts.add(pool(u32::from(port), port));
            assert!(counts.0.len() <= MOST_COUNTED);
        }
        let found = counts.shortages().into_iter().exactly_one().unwrap();
        assert_eq!(found.pool, pool(1, 1024));
        assert!((64_490..=64_512).contains(&found.used), "{found}");
    }
}
