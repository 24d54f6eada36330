//! iptables mode. `docs/modes/iptables.md` draws the chains.

mod counters;
mod dispatch;
mod fixed;
mod key;
mod layout;
mod route;
mod spelling;
#[cfg(test)]
mod tests;
mod tree;

use anyhow::{Context, Result};

use super::xtables::{self, Forward, Host, Keeper, Variant, all_of, at_once};
use super::{Dataplane, Drift, leftovers};
use crate::config::{DataplaneSettings, Mode};
use crate::kernel::sysctl;
use crate::net::Family;
use crate::plan::{Change, Plan};
pub(crate) use counters::remove as remove_counters;
use layout::{Layout, Options};

pub(crate) fn open(settings: &DataplaneSettings) -> Result<Box<dyn Dataplane>> {
    let host = Host::default();
    let variant = host.variant().context("iptables mode needs the iptables tools")?;
    tracing::info!(%variant, "chose the iptables variant");
    Ok(Box::new(Iptables::new(&host, variant, settings)))
}

/// The batch of one family, IPv4 unless another is asked for.
pub(crate) fn render(plan: &Plan, settings: &DataplaneSettings, family: Option<Family>) -> String {
    let family = family.unwrap_or(Family::V4);
    let options = Options { mark: settings.mark, drop_invalid: true, count: false };
    let Some(layout) = Layout::of(plan, family, options) else { return String::new() };
    let [nat, filter] = layout.rules(plan);
    xtables::render(&[Forward::rules(plan, settings.mark, family), nat, filter])
}

struct Iptables {
    settings: DataplaneSettings,
    variant: Variant,
    forward: Forward,
    families: [FamilyTables; 2],
}

struct FamilyTables {
    keeper: Keeper,
    /// What the kernel holds. `None` for a family that is not proxied.
    layout: Option<Layout>,
}

impl Iptables {
    fn new(host: &Host, variant: Variant, settings: &DataplaneSettings) -> Iptables {
        let tables = |family| FamilyTables { keeper: host.keeper(variant, family), layout: None };
        Iptables {
            settings: settings.clone(),
            variant,
            forward: Forward::new(host, settings.mark, Some(variant)),
            families: Family::ALL.map(tables),
        }
    }
}

impl Dataplane for Iptables {
    fn reconcile(&mut self, plan: &Plan) -> Result<()> {
        let liberal = sysctl::read("net/netfilter/nf_conntrack_tcp_be_liberal");
        let options = Options {
            mark: self.settings.mark,
            drop_invalid: liberal.unwrap_or(0) == 0,
            count: counters::create(),
        };
        self.forward.reconcile(plan)?;
        all_of(at_once(&mut self.families, |FamilyTables { keeper, layout }| {
            *layout = Layout::of(plan, keeper.family(), options);
            match layout {
                Some(layout) => keeper.reconcile(&layout.rules(plan)),
                None => keeper.remove_proxy_chains(&[xtables::Table::Nat, xtables::Table::Filter]),
            }
        }))?;
        // Only now, with the rule in place that keeps neighbours off the loopback range.
        if plan.families.values().any(|family| family.localhost_node_ports.is_some()) {
            sysctl::ensure("net/ipv4/conf/all/route_localnet", 1)?;
        }
        Ok(())
    }

    fn apply(&mut self, change: &Change, plan: &Plan) -> Result<()> {
        let batches = self.families.iter_mut().filter_map(|FamilyTables { keeper, layout }| {
            let edits = layout.as_mut()?.edits(change);
            edits.iter().any(|edit| !edit.is_empty()).then_some((keeper, edits))
        });
        all_of(at_once(batches, |(keeper, edits)| keeper.edit(edits)))?;
        self.forward.apply(change, plan)
    }

    fn drift(&mut self, plan: &Plan) -> Result<Drift> {
        let mut drift = self.forward.drift(plan)?;
        for FamilyTables { keeper, layout } in &mut self.families {
            if let Some(layout) = layout {
                drift.absorb(keeper.drift(&layout.rules(plan))?);
            }
        }
        Ok(drift)
    }

    fn maintain(&mut self, _plan: &Plan) -> Result<()> {
        counters::export();
        Ok(())
    }

    fn take_over(&mut self, _plan: &Plan) -> Result<()> {
        leftovers::take_over(Mode::Iptables, Some(self.variant), &self.settings)
    }
}
