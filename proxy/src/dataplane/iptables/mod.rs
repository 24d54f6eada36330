//! iptables mode. `docs/modes/iptables.md` draws the chains.

mod affinity;
mod counters;
mod dispatch;
mod fixed;
mod layout;
mod options;
mod route;
#[cfg(test)]
mod tests;
mod tree;

use anyhow::{Context, Result};

use super::xtables::{
    self, ChainWriter, FilterAccepts, IptablesTable, IptablesTools, Rules, Variant, all_of,
    in_parallel,
};
use super::{Dataplane, Drift, log_support};
use crate::config::DataplaneSettings;
use crate::kernel::sysctl;
use crate::net::Family;
use crate::plan::{Capabilities, Change, Plan, Scheduler};
use affinity::PinStore;
pub(crate) use affinity::remove_pin_sets;
pub(crate) use counters::remove as remove_counters;
use layout::Layout;
use options::Options;

/// It cannot hash. HMARK overwrites the whole packet mark, and iptables lets a `cluster` match name
/// only six buckets, so that a table would take thousands of rules.
pub(crate) const CAPABILITIES: Capabilities = Capabilities {
    schedulers: &[Scheduler::Random, Scheduler::RoundRobin],
    ..Capabilities::RANDOM_SLOT
};

pub(crate) fn open(settings: &DataplaneSettings) -> Result<Box<dyn Dataplane>> {
    let tools = IptablesTools::default();
    let variant = tools.variant().context("iptables mode needs the iptables tools")?;
    tracing::info!(%variant, "chose the iptables variant");
    Ok(Box::new(Iptables::new(&tools, variant, settings)))
}

/// The batch of one family, IPv4 unless another is asked for.
pub(crate) fn render(plan: &Plan, settings: &DataplaneSettings, family: Option<Family>) -> String {
    let family = family.unwrap_or(Family::V4);
    let options = Options::usual(settings);
    let Some(layout) = Layout::of(plan, family, options) else { return String::new() };
    let [nat, filter] = layout.rules(plan);
    xtables::render(&[FilterAccepts::rules(plan, settings.marks(), family), nat, filter])
}

/// For benchmarks: compiles `plan`, and returns a function that compiles a change to it and counts
/// the chains of its batch.
#[cfg(feature = "benchmarks")]
pub(crate) fn dry_run(plan: &Plan, settings: &DataplaneSettings) -> super::Compiler {
    use std::hint::black_box;

    let options = Options::usual(settings);
    let mut layouts = Family::ALL.map(|family| Layout::of(plan, family, options));
    for rules in layouts.iter().flatten().flat_map(|layout| layout.rules(plan)) {
        (rules.chains)(&mut |chain| drop(black_box(chain)));
    }
    Box::new(move |change, plan| {
        let edits =
            layouts.iter_mut().flatten().flat_map(|layout| layout.edits(change, plan, None));
        edits.map(black_box).map(|edit| edit.write.len() + edit.delete.len()).sum()
    })
}

struct Iptables {
    settings: DataplaneSettings,
    variant: Variant,
    families: [FamilyTables; 2],
}

impl Iptables {
    fn new(tools: &IptablesTools, variant: Variant, settings: &DataplaneSettings) -> Iptables {
        let families = Family::ALL.map(|family| FamilyTables {
            forward: FilterAccepts::new(tools, settings.marks(), Some(variant)).only(family),
            writer: ChainWriter::new(tools, variant, family),
            pin_store: PinStore::new(family),
            layout: None,
        });
        Iptables { settings: settings.clone(), variant, families }
    }

    fn check(
        &mut self,
        plan: &Plan,
        of_accepts: fn(&mut FilterAccepts, &Plan) -> Result<Drift>,
        of_chains: fn(&mut ChainWriter, &[Rules<'_>]) -> Result<Drift>,
    ) -> Result<Drift> {
        let mut drift = Drift::default();
        for FamilyTables { forward, writer, layout, .. } in &mut self.families {
            drift.absorb(of_accepts(forward, plan)?);
            if let Some(layout) = layout {
                drift.absorb(of_chains(writer, &layout.rules(plan))?);
            }
        }
        Ok(drift)
    }
}

impl Dataplane for Iptables {
    /// The legacy variant restarts every count whenever anyone writes the table, so its round robin
    /// would favour the first backends.
    fn capabilities(&self, of_mode: Capabilities) -> Capabilities {
        match self.variant {
            Variant::Nft => of_mode,
            Variant::Legacy => Capabilities { schedulers: &[Scheduler::Random], ..of_mode },
        }
    }

    fn reconcile(&mut self, plan: &Plan) -> Result<()> {
        let liberal = sysctl::read("net/netfilter/nf_conntrack_tcp_be_liberal");
        let options = Options {
            drop_invalid: liberal.unwrap_or(0) == 0,
            count: counters::create(),
            ..Options::usual(&self.settings)
        };
        let written = all_of(in_parallel(&mut self.families, |it| it.reconcile(plan, options)));
        if options.logs_refusals && log_support::explains_failure(&written, plan) {
            self.settings.logs_refusals = false;
            return self.reconcile(plan);
        }
        written
    }

    fn apply(&mut self, change: &Change, plan: &Plan) -> Result<()> {
        if self.families.iter().any(|tables| tables.layout.is_none() && tables.is_used(plan)) {
            return self.reconcile(plan);
        }
        let touched = self.families.iter_mut().filter(|it| touches(change, it.writer.family()));
        all_of(in_parallel(touched, |tables| tables.apply(change, plan)))?;
        all_of(self.families.iter_mut().map(|tables| tables.forward.apply(change, plan)))
    }

    fn follow_firewall(&mut self, plan: &Plan) -> Result<Drift> {
        let mut drift = Drift::default();
        for tables in &mut self.families {
            drift.absorb(tables.forward.follow_changes(plan)?);
        }
        Ok(drift)
    }

    fn drift(&mut self, plan: &Plan) -> Result<Drift> {
        self.check(plan, FilterAccepts::drift, ChainWriter::drift)
    }

    fn start_check(&mut self, plan: &Plan) -> Result<Drift> {
        self.check(plan, FilterAccepts::drift, ChainWriter::start_check)
    }

    fn finish_check(&mut self, plan: &Plan) -> Result<Drift> {
        self.check(plan, |_, _| Ok(Drift::default()), ChainWriter::finish_check)
    }

    fn maintain(&mut self, _plan: &Plan) -> Result<()> {
        counters::export();
        for FamilyTables { pin_store, layout, .. } in &mut self.families {
            layout.iter().for_each(|layout| pin_store.remove_spare_sets(&layout.pins));
        }
        Ok(())
    }

    fn iptables_variant(&self) -> Option<Variant> {
        Some(self.variant)
    }
}

fn touches(change: &Change, family: Family) -> bool {
    let mut local_backends =
        change.local_backends.added.iter().chain(&change.local_backends.removed);
    change.routes.iter().any(|it| it.frontend.family() == family)
        || local_backends.any(|ip| family.holds(*ip))
}

struct FamilyTables {
    forward: FilterAccepts,
    writer: ChainWriter,
    pin_store: PinStore,
    /// What the kernel holds. `None` for a family that is not proxied, or has no rules yet.
    layout: Option<Layout>,
}

impl FamilyTables {
    fn reconcile(&mut self, plan: &Plan, options: Options) -> Result<()> {
        let family = self.writer.family();
        let remembered = self.layout.take().map(|layout| layout.pins).unwrap_or_default();
        let old_pins = self.pin_store.read(&self.writer, plan, &remembered)?;
        let pins = self.pin_store.assign(plan, &old_pins);
        let Some(layout) = Layout::with_pins(plan, family, options, pins) else {
            return self.writer.remove_proxy_chains(&[IptablesTable::Nat, IptablesTable::Filter]);
        };
        self.forward.reconcile(plan)?;
        let write = || self.writer.reconcile(&layout.rules(plan));
        if let Err(error) = self.pin_store.switch(plan, [&old_pins, &layout.pins], write) {
            // Many IPv4 clusters run on nodes that have IPv6 but no NAT for it.
            let is_unneeded = !self.is_used(plan) && !plan.routes.is_empty();
            if !is_unneeded || self.writer.has_table(IptablesTable::Nat)? {
                return Err(error);
            }
            tracing::warn!("cannot write the {family} rules, which no Service needs: {error:#}");
            return Ok(());
        }
        self.layout = Some(layout);
        // Set last, once the rule that keeps neighbours off 127.0.0.0/8 is in place.
        if plan.families[&family].localhost_node_ports.is_some() {
            sysctl::ensure("net/ipv4/conf/all/route_localnet", 1)?;
        }
        Ok(())
    }

    fn apply(&mut self, change: &Change, plan: &Plan) -> Result<()> {
        let Some(layout) = &mut self.layout else { return Ok(()) };
        let family = self.writer.family();
        let changes = change.routes.iter().filter(|it| it.frontend.family() == family);
        let mut routes = changes.flat_map(|it| it.old.iter().chain(&it.new));
        if routes.all(|route| route.affinity.is_none()) {
            return self.writer.edit(layout.edits(change, plan, None));
        }
        let pins = self.pin_store.assign(plan, &layout.pins);
        let old_pins = std::mem::replace(&mut layout.pins, pins);
        let edits = layout.edits(change, plan, Some(&old_pins));
        let write = || self.writer.edit(edits);
        let written = self.pin_store.switch(plan, [&old_pins, &layout.pins], write);
        if written.is_err() {
            // The reconcile that follows must not take the new numbers for ready.
            layout.pins = old_pins;
        }
        written
    }

    fn is_used(&self, plan: &Plan) -> bool {
        plan.routes_of(self.writer.family()).next().is_some()
    }
}
