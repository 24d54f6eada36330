//! Which of the kernel's schedulers serves each of ours.

use std::sync::OnceLock;

use anyhow::Result;
use smol_str::SmolStr;

use super::netlink::IpvsSockets;
use super::state::ServerOptions;
use crate::plan::{Capabilities, Scheduler};

/// IPVS has no scheduler that picks at random.
pub(crate) const CAPABILITIES: Capabilities = Capabilities {
    schedulers: &[
        Scheduler::RoundRobin,
        Scheduler::LeastConnections,
        Scheduler::SourceHash,
        Scheduler::FlowHash,
    ],
    // `mh` refuses more destinations than its table's 4,093 entries, and draining ones count.
    hash_limit: Some(2000),
    ..Capabilities::RANDOM_SLOT
};

/// Those of [`CAPABILITIES`] whose modules the kernel has. It is asked once.
pub(super) fn available(sockets: &mut IpvsSockets) -> Result<&'static [Scheduler]> {
    static FOUND: OnceLock<Vec<Scheduler>> = OnceLock::new();
    if let Some(found) = FOUND.get() {
        return Ok(found);
    }
    let mut found = Vec::new();
    for &ours in CAPABILITIES.schedulers {
        if sockets.has_scheduler(&KernelScheduler::choose(ours, false, "").name)? {
            found.push(ours);
        }
    }
    Ok(FOUND.get_or_init(|| found))
}

pub(super) struct KernelScheduler {
    pub name: SmolStr,
    pub flags: u32,
}

impl KernelScheduler {
    /// Many schedulers that can be `configured` ignore weights, or do not take them as shares.
    pub(super) fn choose(asked: Scheduler, is_weighted: bool, configured: &str) -> KernelScheduler {
        let name = match asked {
            Scheduler::RoundRobin => "wrr",
            Scheduler::LeastConnections => "wlc",
            Scheduler::SourceHash | Scheduler::FlowHash => "mh",
            Scheduler::Default | Scheduler::Random if is_weighted => "wrr",
            Scheduler::Default | Scheduler::Random => configured,
        };
        let flags = match name {
            "mh" if asked != Scheduler::SourceHash => {
                ServerOptions::FALL_BACK | ServerOptions::HASH_PORT
            }
            "mh" | "sh" => ServerOptions::FALL_BACK,
            _ => 0,
        };
        KernelScheduler { name: name.into(), flags }
    }
}
