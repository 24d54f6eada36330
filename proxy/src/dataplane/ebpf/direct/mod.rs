//! Direct forwarding's side in the proxy. `docs/direct-forwarding.md` explains the design.
//!
//! Its programs, maps and thread exist only while some frontend is direct. If any of it fails,
//! those frontends take the NAT path, and the rest of the fast path goes on.

mod backends;
mod frontends;
mod metrics;
mod slots;
mod upkeep;

use std::fs;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use aya::maps::{MapData, ProgramArray};
use aya::programs::ProgramFd;
use itertools::Itertools;
use shunt_maps::direct::{STAGE_DIRECT, STAGE_INGRESS};
use shunt_maps::xdp;

use self::backends::Backends;
use self::frontends::Frontends;
use super::object::{LINKS, Object, PROGRAMS, STAGES, XDP_LINKS, XDP_STAGES};
use super::pins::Pins;
use super::warn_once;
use super::worker::Worker;
use crate::plan::{Change, DirectMember, Frontend, Plan, Route};

static EMBEDDED: &[u8] = aya::include_bytes_aligned!("../../../../../ebpf/direct.o");

const PROGRAM: &str = "shunt_direct";
const XDP_PROGRAM: &str = "shunt_xdp_wrap";
const BACKENDS: &str = "direct_backends";
const COUNTERS: &str = "direct_counters";
const FLOWS: &str = "direct_flows";
const FRONTENDS: &str = "direct_frontends";
const NODE: &str = "direct_node";
const SLOTS: &str = "direct_slots";
const PINNED: [&str; 6] = [BACKENDS, COUNTERS, FLOWS, FRONTENDS, NODE, SLOTS];

/// Dropping it leaves the kernel as it is, for the next start to adopt.
pub(super) struct DirectForwarding {
    pins: Option<Pins>,
    stages: ProgramArray<MapData>,
    ingress: ProgramFd,
    xdp_stages: ProgramArray<MapData>,
    has_xdp: bool,
    running: Option<Running>,
    has_failed: bool,
}

struct Running {
    frontends: Frontends,
    _upkeep: Worker,
}

impl DirectForwarding {
    /// `fast_path` has its programs loaded. Starts nothing yet.
    pub(super) fn new(
        fast_path: &Object,
        pins: Option<Pins>,
        has_xdp: bool,
    ) -> Result<DirectForwarding> {
        Ok(DirectForwarding {
            pins,
            stages: fast_path.map(STAGES)?.try_into()?,
            ingress: fast_path.handle(PROGRAMS[0].0)?,
            xdp_stages: fast_path.map(XDP_STAGES)?.try_into()?,
            has_xdp,
            running: None,
            has_failed: false,
        })
    }

    pub(super) fn reconcile(&mut self, plan: &Plan) {
        self.running = None;
        let was_running = self.pins.as_ref().is_some_and(|pins| pins.path(FRONTENDS).exists());
        let is_needed = was_running || plan.routes.values().any(|route| route.direct.is_some());
        let started = if is_needed { self.start(plan) } else { Ok(()) };
        self.conclude(started);
    }

    /// `plan` includes `change`, and nftables has it already.
    pub(super) fn apply(&mut self, change: &Change, plan: &Plan) {
        let routes = change.routes.iter().map(|change| (change.frontend, change.new.as_ref()));
        if let Some(running) = &mut self.running {
            let updated = running.frontends.update(routes);
            self.conclude(updated);
        } else if !self.has_failed && routes.filter_map(|it| it.1).any(|it| it.direct.is_some()) {
            self.reconcile(plan);
        }
    }

    pub(super) fn maintain(&mut self, plan: &Plan) {
        if self.has_failed {
            self.reconcile(plan);
        } else if let Some(running) = &mut self.running {
            let removed = running.frontends.remove_long_retired();
            self.conclude(removed);
        }
    }

    pub(super) fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub(super) fn is_ready(&self, frontend: &Frontend, member: &DirectMember) -> bool {
        self.running.as_ref().is_some_and(|it| it.frontends.is_ready(frontend, member))
    }

    fn start(&mut self, plan: &Plan) -> Result<()> {
        // aya shares a map between two objects only by its pin.
        let pins = self.pins.as_ref().context("it needs a bpffs at --ebpf-pin-root")?;
        let mut object = open(Some(pins))?;
        object.program(PROGRAM)?;
        metrics::count_from(object.map(COUNTERS)?.try_into()?);
        let backends = Arc::new(Mutex::new(Backends::adopt(object.map(BACKENDS)?.try_into()?)?));
        let mut frontends = Frontends::adopt(&object, Arc::clone(&backends))?;

        // First, so that the program sees every connection that opens while conntrack is read.
        upkeep::heartbeat(&mut object.map(NODE)?.try_into()?)?;
        self.stages.set(STAGE_INGRESS, &self.ingress, 0)?;
        self.stages.set(STAGE_DIRECT, &object.handle(PROGRAM)?, 0)?;

        let is_direct = |(_, route): &(&Frontend, &Route)| route.direct.is_some();
        let wanted = plan.routes.iter().filter(is_direct).map(|(frontend, _)| *frontend);
        // The adopted ones first, since they may fill the map.
        let all = frontends.adopted()?.into_iter().chain(wanted).unique();
        frontends.update(all.map(|it| (it, plan.routes.get(&it))))?;
        let _upkeep = upkeep::start(&object, backends)?;
        if self.has_xdp {
            match object.xdp_program(XDP_PROGRAM) {
                Ok(program) => self.xdp_stages.set(xdp::STAGE_DIRECT, program.fd()?, 0)?,
                Err(error) => warn_once("direct forwarding runs in tc", format_args!("{error:#}")),
            }
        }
        self.running = Some(Running { frontends, _upkeep });
        Ok(())
    }

    /// Takes everything out of the kernel after a failure, and when the last frontend has gone.
    fn conclude(&mut self, outcome: Result<()>) {
        self.has_failed = outcome.is_err();
        if let Err(error) = outcome {
            warn_once("direct frontends take the NAT path", format_args!("{error:#}"));
        } else if self.running.as_ref().is_some_and(|it| !it.frontends.is_empty()) {
            return;
        }
        self.running = None;
        metrics::stop();
        // Each of these fails only if there is nothing to remove.
        let _ = self.xdp_stages.clear_index(&xdp::STAGE_DIRECT);
        for stage in [STAGE_DIRECT, STAGE_INGRESS] {
            let _ = self.stages.clear_index(&stage);
        }
        if let Some(pins) = &self.pins {
            PINNED.iter().for_each(|name| drop(fs::remove_file(pins.path(name))));
        }
    }
}

impl Drop for DirectForwarding {
    /// Another mode may follow in this process.
    fn drop(&mut self) {
        self.running = None;
        metrics::stop();
    }
}

fn open(pins: Option<&Pins>) -> Result<Object> {
    Object::open_pinning(
        EMBEDDED,
        &[&PINNED[..], &[LINKS, STAGES, XDP_LINKS, XDP_STAGES]].concat(),
        pins,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_verifier_accepts_both_programs() {
        let mut object = open(None).unwrap();
        object.program(PROGRAM).unwrap();
        object.xdp_program(XDP_PROGRAM).unwrap();
    }
}
