//! The loaded fast path: its maps, and the threads that tend them.

use std::sync::Arc;

use anyhow::{Context, Result};
use aya::maps::Array;

use super::direct::DirectForwarding;
use super::links::Links;
use super::maps::Controls;
use super::object::{self, CODES, CONTROL, COUNTERS, Object, REVOKED, SERVICES};
use super::picks::{self, ServiceMap, SlotCodes};
use super::pins::Pins;
use super::worker::Worker;
use super::{flows, metrics, warn_once};
use crate::config::DataplaneSettings;
use crate::dataplane::Drift;
use crate::plan::Plan;

pub(super) struct FastPath {
    pub services: ServiceMap,
    pub direct: DirectForwarding,
    pub controls: Arc<Controls>,
    links: Links,
    _flows: Worker,
    pins: Option<Pins>,
}

impl FastPath {
    /// Adopts what an earlier start pinned, and swaps its programs in place. `policy_was_lost` says
    /// that no open connection has a timeout policy any more.
    pub(super) fn start(
        bytes: &[u8],
        settings: &DataplaneSettings,
        policy_was_lost: bool,
    ) -> Result<FastPath> {
        let pins = Pins::create(&settings.ebpf.pin_root).inspect_err(|error| {
            warn_once("the fast path keeps nothing across a restart", format_args!("{error:#}"));
        });
        let pins = pins.ok();
        if let Some(Err(error)) = pins.as_ref().map(Pins::remove_other_layouts) {
            warn_once("the pins of another release stay", error);
        }
        let mut object = Object::open(bytes, pins.as_ref())?;
        let (control, revoked) = (object.map(CONTROL)?, object.map(REVOKED)?);
        let controls = Arc::new(Controls::new(control.try_into()?, revoked.try_into()?)?);
        Array::<_, SlotCodes>::try_from(object.map(CODES)?)?.set(0, picks::slot_codes(), 0)?;
        let services = ServiceMap::adopt(&object)?;
        metrics::count_from(object.map(COUNTERS)?.try_into()?);
        let _flows = flows::start(&object, settings.marks(), policy_was_lost)?;
        let xdp_links = &settings.ebpf.xdp_links;
        let links = Links::start(&mut object, &controls, pins.clone(), xdp_links)?;
        let direct = DirectForwarding::new(&object, pins.clone(), !xdp_links.is_empty())?;
        Ok(FastPath { direct, services, controls, links, _flows, pins })
    }

    /// Leaves every pick to nftables until `resume`.
    pub(super) fn suspend_picks(&self) -> Result<()> {
        self.controls.change(|control| control.picks_enabled = 0)
    }

    pub(super) fn resume(&mut self, plan: &Plan) -> Result<()> {
        self.services.rebuild(plan).with_context(|| format!("cannot fill {SERVICES}"))?;
        self.controls.change(|control| control.picks_enabled = 1)?;
        self.direct.reconcile(plan);
        self.controls.revoke_all()
    }

    pub(super) fn drift(&mut self, plan: &Plan) -> Result<Drift> {
        let mut drift = self.missing_pins();
        drift.absorb(self.links.take_repairs());
        self.services.drift(plan, &mut drift)?;
        Ok(drift)
    }

    /// Only a new start puts these back.
    pub(super) fn missing_pins(&self) -> Drift {
        let mut drift = Drift::default();
        for (pins, name) in itertools::iproduct!(&self.pins, object::PINNED) {
            if !pins.path(name).exists() {
                drift.note(format_args!("the eBPF map {name} is no longer pinned"));
            }
        }
        drift
    }
}
