//! How full the table is, and how often a new entry did not get in.

use anyhow::{Context, Result};
use netlink_packet_core::NLM_F_DUMP;
use netlink_sys::protocols::NETLINK_NETFILTER;

use crate::kernel::conntrack::number;
use crate::kernel::netlink::{Batch, Socket};
use crate::kernel::sysctl;

const MSG_GET_STATS_CPU: u16 = 1 << 8 | 4;
const STATS_INSERT_FAILED: u16 = 9;

#[derive(Clone, Copy, Debug)]
pub(crate) struct TableUsage {
    pub entries: u64,
    /// Zero if there is none.
    pub limit: u64,
}

impl TableUsage {
    pub(crate) const FILLING_PERCENT: u64 = 80;
    pub(crate) const NEARLY_FULL_PERCENT: u64 = 90;
    pub(crate) const REMEDY: &str =
        "raise --conntrack-max-per-core: a full table drops new connections";

    pub(crate) fn read() -> Result<TableUsage> {
        let read = |name| sysctl::read(&format!("net/netfilter/nf_conntrack_{name}"));
        Ok(TableUsage { entries: read("count")?, limit: read("max")? })
    }

    pub(crate) fn percent(self) -> u64 {
        self.entries.saturating_mul(100).checked_div(self.limit).unwrap_or(0)
    }
}

/// The first packets that were dropped because another entry had their addresses and ports, since
/// the network namespace was made. A few come from harmless races.
pub(crate) fn failed_inserts() -> Result<u64> {
    let mut request = Batch::default();
    request.push(MSG_GET_STATS_CPU, NLM_F_DUMP, &[0; 4], |_| {});
    let mut sum = 0;
    let add_cpu = |_, reply: &[u8]| {
        let failed = reply.get(4..).and_then(|stats| number(stats, STATS_INSERT_FAILED));
        sum += u64::from(failed.unwrap_or(0));
    };
    let asked = Socket::open(NETLINK_NETFILTER).and_then(|mut it| it.query(&request, add_cpu));
    asked.context("cannot read conntrack's statistics")?;
    Ok(sum)
}
