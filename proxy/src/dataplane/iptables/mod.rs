//! iptables mode. `docs/modes/iptables.md` draws the chains.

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
    self, ChainWriter, FilterAccepts, IptablesTable, IptablesTools, Variant, all_of, in_parallel,
};
use super::{Dataplane, Drift, log_support};
use crate::config::DataplaneSettings;
use crate::kernel::sysctl;
use crate::net::Family;
use crate::plan::{Capabilities, Change, Plan, Scheduler};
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
    Box::new(move |change, _| {
        let edits = layouts.iter_mut().flatten().flat_map(|layout| layout.edits(change));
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
            layout: None,
        });
        Iptables { settings: settings.clone(), variant, families }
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
        let batches = self.families.iter_mut().filter_map(|tables| {
            let edits = tables.layout.as_mut()?.edits(change);
            edits.iter().any(|edit| !edit.is_empty()).then_some((&mut tables.writer, edits))
        });
        all_of(in_parallel(batches, |(writer, edits)| writer.edit(edits)))?;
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
        let mut drift = Drift::default();
        for FamilyTables { forward, writer, layout } in &mut self.families {
            drift.absorb(forward.drift(plan)?);
            if let Some(layout) = layout {
                drift.absorb(writer.drift(&layout.rules(plan))?);
            }
        }
        Ok(drift)
    }

    fn maintain(&mut self, _plan: &Plan) -> Result<()> {
        counters::export();
        Ok(())
    }

    fn iptables_variant(&self) -> Option<Variant> {
        Some(self.variant)
    }
}

struct FamilyTables {
    forward: FilterAccepts,
    writer: ChainWriter,
    /// What the kernel holds. `None` for a family that is not proxied, or has no rules yet.
    layout: Option<Layout>,
}

impl FamilyTables {
    fn reconcile(&mut self, plan: &Plan, options: Options) -> Result<()> {
        let family = self.writer.family();
        self.layout = None;
        let Some(layout) = Layout::of(plan, family, options) else {
            return self.writer.remove_proxy_chains(&[IptablesTable::Nat, IptablesTable::Filter]);
        };
        self.forward.reconcile(plan)?;
        if let Err(error) = self.writer.reconcile(&layout.rules(plan)) {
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

    fn is_used(&self, plan: &Plan) -> bool {
        plan.routes_of(self.writer.family()).next().is_some()
    }
}
