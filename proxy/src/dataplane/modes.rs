//! From a [`Mode`] to the dataplane that implements it.

use anyhow::Result;

use super::{Dataplane, ebpf, iptables, ipvs, nftables};
use crate::config::{DataplaneSettings, Mode};
use crate::net::Family;
use crate::plan::{Capabilities, Plan};

/// Which pools the mode serves exactly. The planner gives it no others.
pub(crate) fn capabilities(mode: Mode) -> Capabilities {
    match mode {
        Mode::Iptables => iptables::CAPABILITIES,
        Mode::Ipvs => ipvs::CAPABILITIES,
        Mode::Nftables => nftables::CAPABILITIES,
        Mode::Ebpf => ebpf::CAPABILITIES,
    }
}

/// Writes nothing yet. A node that cannot serve the mode gives an error that says what it lacks.
pub(crate) fn open(mode: Mode, settings: &DataplaneSettings) -> Result<Box<dyn Dataplane>> {
    match mode {
        Mode::Iptables => iptables::open(settings),
        Mode::Ipvs => ipvs::open(settings),
        Mode::Nftables => nftables::open(settings),
        Mode::Ebpf => ebpf::open(settings),
    }
}

/// What the mode would program, in the form that its own tool reads. Pure.
pub(crate) fn render(
    mode: Mode,
    plan: &Plan,
    settings: &DataplaneSettings,
    family: Option<Family>,
) -> String {
    match mode {
        Mode::Iptables => iptables::render(plan, settings, family),
        Mode::Ipvs => ipvs::render(plan, settings, family),
        Mode::Nftables => nftables::render(plan, settings, family),
        Mode::Ebpf => ebpf::render(plan, settings, family),
    }
}

/// Compiles `plan` as for an empty kernel, and returns what compiles a change to it and tells the
/// size of the result. Pure: it is what the benchmarks time.
#[cfg(feature = "benchmarks")]
pub(crate) fn dry_run(mode: Mode, plan: &Plan, settings: &DataplaneSettings) -> super::Compiler {
    match mode {
        Mode::Iptables => iptables::dry_run(plan, settings),
        Mode::Ipvs => ipvs::dry_run(plan, settings),
        Mode::Nftables => nftables::dry_run(plan, settings),
        Mode::Ebpf => ebpf::dry_run(plan, settings),
    }
}
