//! ebpf mode: a fast path over the nftables dataplane, which is right by itself. Nothing that goes
//! wrong here fails a sync. `docs/fast-path.md` explains the design; the programs are in `ebpf/`.

mod direct;
mod fast_path;
mod flows;
mod links;
mod maps;
mod metrics;
mod object;
mod picks;
mod pins;
mod sys;
#[cfg(test)]
mod tests;
mod worker;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use self::fast_path::FastPath;
pub(crate) use self::flows::{FlowPath, flow_paths};
use self::flows::{FlowTable, Timeouts};
use self::maps::Controls;
use self::metrics::Layer;
use self::pins::Pins;
use super::nftables::{self, EBPF_TABLE, EbpfTable, TcpTimeouts};
use super::{Dataplane, Drift};
use crate::config::{DataplaneSettings, Marks};
use crate::net::{Family, Protocol};
use crate::plan::{Capabilities, Change, Client, DirectMember, Frontend, Plan, Route, Scheduler};

pub(crate) const CAPABILITIES: Capabilities = Capabilities {
    schedulers: &[
        Scheduler::Random,
        Scheduler::RoundRobin,
        Scheduler::LeastConnections,
        Scheduler::SourceHash,
        Scheduler::FlowHash,
    ],
    direct_delivery: true,
    ..nftables::CAPABILITIES
};

pub(crate) fn open(settings: &DataplaneSettings) -> Result<Box<dyn Dataplane>> {
    Ok(Box::new(Ebpf::open(settings, object::EMBEDDED)?))
}

pub(crate) fn render(plan: &Plan, _settings: &DataplaneSettings, family: Option<Family>) -> String {
    picks::render(plan, family)
}

/// Compiles the whole plan's table and map entries, and returns what does so for a change. For
/// benchmarks.
#[cfg(feature = "benchmarks")]
pub(crate) fn dry_run(plan: &Plan, settings: &DataplaneSettings) -> super::Compiler {
    use std::hint::black_box;

    let mut slow = nftables::dry_run(plan, settings);
    black_box(picks::entries(plan).collect::<Vec<_>>());
    Box::new(move |change, plan| {
        slow(change, plan) + black_box(picks::changes(change).collect::<Vec<_>>()).len()
    })
}

/// Passes every program through this kernel's verifier, and attaches and pins nothing.
pub(crate) fn check_programs() -> Result<()> {
    let mut object = object::Object::open(object::EMBEDDED, None)?;
    object::PROGRAMS.iter().try_for_each(|(name, _)| object.program(name).map(drop))
}

/// The folder of any release's pins, if there is one.
pub(crate) fn pinned(settings: &DataplaneSettings) -> Option<std::path::PathBuf> {
    Some(Pins::under(&settings.ebpf.pin_root).parent().to_owned()).filter(|folder| folder.exists())
}

/// Removes the programs, the pins and the second table, going on past errors. The main nftables
/// table is that mode's to remove.
pub(crate) fn remove_ours(settings: &DataplaneSettings) -> Result<()> {
    let pins = Pins::under(&settings.ebpf.pin_root);
    pins.turn_programs_off();
    let detached = links::detach_all().context("cannot detach the tc programs");
    let has_table = Family::ALL.iter().any(|it| nftables::has_table(*it, EBPF_TABLE));
    let was_in_use = has_table || pinned(settings).is_some() || !matches!(detached, Ok(false));
    let restored = if was_in_use { restore_timeouts(&pins, settings.marks()) } else { Ok(()) };
    let restored = restored.context("cannot give bypassed connections their timeouts back");
    let unpinned = pins.remove_all().context("cannot remove the eBPF pins");
    detached.and(restored).and(unpinned).and(nftables::remove(EBPF_TABLE))
}

fn restore_timeouts(pins: &Pins, marks: Marks) -> Result<()> {
    if let Some(flows) = pins.open(object::FLOWS) {
        FlowTable::adopt(flows, marks, flows::LARGEST)?.sweep(Duration::ZERO)?;
    }
    flows::restore_tcp_connections(marks, |_| false)
}

struct Ebpf {
    slow: Box<dyn Dataplane>,
    table: EbpfTable,
    /// `None` before the first reconcile, and from a failure until the next one.
    fast: Option<FastPath>,
    /// The running fast path's, for other threads.
    controls: Arc<Mutex<Weak<Controls>>>,
    /// The fast path worked and then failed, so another start is worth a try.
    interrupted: bool,
    /// The policy that was last asked for, whether or not the kernel took it.
    policy: Option<TcpTimeouts>,
    /// The second table was made anew since the fast path last started.
    policy_was_lost: bool,
    settings: DataplaneSettings,
    object: &'static [u8],
}

impl Ebpf {
    fn open(settings: &DataplaneSettings, object: &'static [u8]) -> Result<Ebpf> {
        Ok(Ebpf {
            slow: nftables::open_for_ebpf(settings)?,
            table: EbpfTable::open(settings.connection_mark)?,
            fast: None,
            controls: Arc::default(),
            interrupted: false,
            policy: None,
            policy_was_lost: false,
            settings: settings.clone(),
            object,
        })
    }

    /// Runs a step of the fast path, and turns all of it off if that fails.
    fn try_fast<T>(&mut self, step: impl FnOnce(&mut FastPath) -> Result<T>) -> Option<T> {
        let result = step(self.fast.as_mut()?);
        self.interrupted = result.is_err();
        result.map_err(|error| self.turn_off(&error)).ok()
    }

    fn turn_off(&mut self, error: &anyhow::Error) {
        warn_once("the fast path is off", format_args!("{error:#}"));
        self.stop();
    }

    fn stop(&mut self) {
        let controls = self.fast.take().map(|fast| fast.controls);
        // Should this write fail, the programs stop once they miss the heartbeat.
        let _ = controls.map(|it| it.change(|control| *control = bytemuck::Zeroable::zeroed()));
        Layer::ALL.into_iter().for_each(|layer| metrics::set_active(layer, false));
    }

    /// Starts the fast path unless it runs and is whole, and gives it the plan.
    fn resume(&mut self, plan: &Plan) {
        if self.policy_was_lost || self.fast.as_ref().is_none_or(|it| !it.missing_pins().is_empty())
        {
            self.stop();
            match FastPath::start(self.object, &self.settings, self.policy_was_lost) {
                Ok(fast) => {
                    *self.controls.lock().unwrap_or_else(PoisonError::into_inner) =
                        Arc::downgrade(&fast.controls);
                    (self.fast, self.policy_was_lost) = (Some(fast), false);
                }
                Err(error) => self.turn_off(&error),
            }
        }
        self.try_fast(|fast| fast.resume(plan));
    }

    fn with_fast_drift(&mut self, mut drift: Drift, plan: &Plan) -> Result<Drift> {
        if let Some(found) = self.try_fast(|fast| fast.drift(plan)) {
            drift.absorb(found);
            drift.absorb(self.table.drift(plan)?);
        }
        Ok(drift)
    }

    fn wanted_policy(&mut self) -> Option<TcpTimeouts> {
        let policy = self.table.others_have_timeouts().and_then(|others_have| {
            ensure!(!others_have, "its timeout policy would override another owner's");
            Ok(Timeouts::read()?.policy())
        });
        policy.inspect_err(warn_of_slow_tcp).ok()
    }

    /// Writes the second table, without the policy if the kernel refuses that.
    fn write_table(&mut self, plan: &Plan, policy: Option<TcpTimeouts>) -> Result<()> {
        self.policy.clone_from(&policy);
        let written = self.table.write(plan, policy).inspect_err(warn_of_slow_tcp);
        self.policy_was_lost |= written.or_else(|_| self.table.write(plan, None))?;
        Ok(())
    }
}

impl Dataplane for Ebpf {
    fn suspend(&mut self) {
        self.stop();
        metrics::clear_gauges();
        self.slow.suspend();
    }

    fn on_flows_deleted(&self) -> Box<dyn Fn() + Send> {
        let controls = Arc::clone(&self.controls);
        Box::new(move || {
            let controls = controls.lock().unwrap_or_else(PoisonError::into_inner).upgrade();
            if let Some(Err(error)) = controls.map(|controls| controls.revoke_all()) {
                warn_once("leases run their full time", error);
            }
        })
    }

    fn reconcile(&mut self, plan: &Plan) -> Result<()> {
        if self.try_fast(|fast| fast.suspend_picks()).is_none() {
            Pins::under(&self.settings.ebpf.pin_root).turn_programs_off();
        }
        // Before the main table, which would take a later commit for another program's.
        let policy = self.wanted_policy();
        let table = self.write_table(plan, policy);
        // The slow path comes before the programs, so that traffic never waits for the verifier.
        self.slow.reconcile(plan)?;
        match table {
            Ok(()) => self.resume(plan),
            Err(error) => self.turn_off(&error),
        }
        Ok(())
    }

    fn apply(&mut self, change: &Change, plan: &Plan) -> Result<()> {
        self.slow.apply(change, plan)?;
        self.try_fast(|fast| fast.services.apply(change, plan));
        self.fast.iter_mut().for_each(|fast| fast.direct.apply(change, plan));
        Ok(())
    }

    fn follow_firewall(&mut self, plan: &Plan) -> Result<Drift> {
        self.slow.follow_firewall(plan)
    }

    fn drift(&mut self, plan: &Plan) -> Result<Drift> {
        let drift = self.slow.drift(plan)?;
        self.with_fast_drift(drift, plan)
    }

    fn start_check(&mut self, plan: &Plan) -> Result<Drift> {
        let drift = self.slow.start_check(plan)?;
        self.with_fast_drift(drift, plan)
    }

    fn finish_check(&mut self, plan: &Plan) -> Result<Drift> {
        self.slow.finish_check(plan)
    }

    fn maintain(&mut self, plan: &Plan) -> Result<()> {
        let policy = self.wanted_policy();
        if policy != self.policy {
            match self.write_table(plan, policy) {
                Ok(()) => self.interrupted |= self.policy_was_lost,
                Err(error) => self.turn_off(&error),
            }
        }
        if self.interrupted {
            self.resume(plan);
        }
        self.fast.iter().for_each(|fast| fast.services.report());
        self.fast.iter_mut().for_each(|fast| fast.direct.maintain(plan));
        self.slow.maintain(plan)
    }

    fn iptables_variant(&self) -> Option<super::xtables::Variant> {
        self.slow.iptables_variant()
    }

    fn reaches_directly(&self, frontend: &Frontend, member: &DirectMember) -> bool {
        self.fast.as_ref().is_some_and(|fast| fast.direct.is_ready(frontend, member))
    }

    fn fast_layers(&self, frontend: &Frontend, route: &Route, client: Client) -> Vec<&'static str> {
        let runs_direct = self.fast.as_ref().is_some_and(|fast| fast.direct.is_running());
        if runs_direct && route.is_direct_for(client) {
            return vec!["direct"];
        }
        let is_carried = match frontend.protocol {
            Protocol::Tcp => self.table.has_timeouts(),
            protocol => protocol == Protocol::Udp,
        };
        let applies = |layer: &Layer| match layer {
            Layer::Pick => picks::is_picked_for(frontend, route, client),
            Layer::Flow => is_carried && client != Client::Node,
        };
        let layers = Layer::ALL.into_iter().filter(|layer| self.fast.is_some() && applies(layer));
        layers.map(Layer::name).collect()
    }
}

fn warn_of_slow_tcp(error: &anyhow::Error) {
    warn_once("new TCP connections stay on the slow path", format_args!("{error:#}"));
}

/// Warns the first time that `effect` sets in. Such a fault costs speed only, and tends to last.
fn warn_once(effect: &'static str, cause: impl Display) {
    static WARNED: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    if WARNED.lock().unwrap_or_else(PoisonError::into_inner).insert(effect) {
        tracing::warn!(%cause, "{effect}");
    } else {
        tracing::debug!(%cause, "{effect}");
    }
}
