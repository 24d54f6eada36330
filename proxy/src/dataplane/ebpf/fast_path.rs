//! The loaded fast path: its maps, and as many of its layers as the node allows.

use std::io;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use anyhow::{Context, Result};

use super::cgroup::Cgroup;
use super::control::Controls;
use super::keeper::Keeper;
use super::metrics::{self, Layer};
use super::object::{self, CONTROL, CPUS, Object, SERVICES};
use super::pins::Pins;
use super::services::Services;
use super::sys::{self, Table};
use super::{slots, warn_once};
use crate::config::DataplaneSettings;
use crate::dataplane::Drift;
use crate::plan::{Plan, PodMatch};

static RUNNING: Mutex<Weak<Controls>> = Mutex::new(Weak::new());

/// Sends the next packet of every flow through netfilter. Call it after deleting conntrack
/// entries, whose flows would otherwise keep their shortcut until its lease ends.
pub(crate) fn end_leases() {
    let controls = RUNNING.lock().unwrap_or_else(PoisonError::into_inner).upgrade();
    if let Some(Err(error)) = controls.map(|controls| controls.end_leases()) {
        warn_once("leases run their full time", error);
    }
}

pub(super) struct FastPath {
    pub services: Services,
    controls: Arc<Controls>,
    keeper: Keeper,
    cgroup: Option<Cgroup>,
    pins: Option<Pins>,
    pod_links: Vec<PodMatch>,
}

impl FastPath {
    /// Adopts what an earlier start pinned, and swaps its programs in place.
    pub(super) fn start(
        bytes: &[u8],
        settings: &DataplaneSettings,
        plan: &Plan,
    ) -> Result<FastPath> {
        let pins = Pins::create(&settings.ebpf.pin_root).inspect_err(|error| {
            warn_once("the fast path keeps nothing across a restart", format_args!("{error:#}"));
        });
        let pins = pins.ok();
        let mut object = Object::open(bytes, pins.as_ref())?;
        let controls = Arc::new(Controls::new(object.table(CONTROL)?)?);
        let services = Services::new(object.table(SERVICES)?)?;
        metrics::count_from(object.map(CPUS)?);

        // The socket layer learns from the tc programs, so it cannot run without them.
        let pod_links = pod_links(plan);
        let keeper =
            Keeper::start(&mut object, controls.clone(), settings.mark, pod_links.clone())?;
        let cgroup = Cgroup::attach(&settings.ebpf.cgroup_root, &mut object, pins.as_ref())
            .inspect_err(|error| warn_once("the socket layer is off", format_args!("{error:#}")));
        if let Some(Err(error)) = pins.as_ref().map(Pins::remove_others) {
            warn_once("the pins of another release stay", error);
        }
        *RUNNING.lock().unwrap_or_else(PoisonError::into_inner) = Arc::downgrade(&controls);
        Ok(FastPath { services, controls, keeper, cgroup: cgroup.ok(), pins, pod_links })
    }

    /// Has the programs of an earlier start decline, before the slow path moves on without them.
    pub(super) fn suspend_pinned(settings: &DataplaneSettings) {
        let pinned = sys::open_pin(&Pins::under(&settings.ebpf.pin_root).path(CONTROL));
        // Where there is no such map, there is nothing to suspend.
        let _ = pinned.and_then(Table::adopt).and_then(Controls::new);
    }

    /// Has the socket layer decline until `resume`.
    pub(super) fn suspend(&self) -> io::Result<()> {
        self.controls.change(|control| control.services_current = 0)
    }

    pub(super) fn resume(&mut self, plan: &Plan) -> Result<()> {
        self.services.rebuild(plan).with_context(|| format!("cannot fill {SERVICES}"))?;
        self.controls.change(|control| {
            control.pods = slots::pod_ranges(plan);
            control.services_current = self.cgroup.is_some().into();
        })?;
        metrics::set_active(Layer::Socket, self.cgroup.is_some());
        Ok(self.controls.end_leases()?)
    }

    pub(super) fn has_socket_layer(&self) -> bool {
        self.cgroup.is_some()
    }

    /// Whether only a new start can serve `plan`.
    pub(super) fn is_spent(&self, plan: &Plan) -> bool {
        !self.damage().is_empty() || self.pod_links != pod_links(plan)
    }

    pub(super) fn drift(&self, plan: &Plan) -> io::Result<Drift> {
        let mut drift = self.damage();
        drift.absorb(self.keeper.take_repairs());
        self.services.drift(plan, &mut drift)?;
        Ok(drift)
    }

    fn damage(&self) -> Drift {
        let mut drift = Drift::default();
        self.cgroup.iter().for_each(|cgroup| cgroup.drift(&mut drift));
        for (pins, name) in itertools::iproduct!(&self.pins, object::PINNED) {
            if !pins.path(name).exists() {
                drift.note(format_args!("the eBPF map {name} is no longer pinned"));
            }
        }
        drift
    }
}

fn pod_links(plan: &Plan) -> Vec<PodMatch> {
    let matches = plan.families.values().filter_map(|family| family.pods.clone());
    matches.filter(|pods| !matches!(pods, PodMatch::Source(_))).collect()
}
