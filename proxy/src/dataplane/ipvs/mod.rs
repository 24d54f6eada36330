//! ipvs mode: virtual servers, sets and addresses over netlink, and a few iptables rules around
//! them. `docs/modes/ipvs.md` has the kernel layout.

mod compile;
mod drain;
mod edits;
mod inside;
mod netlink;
mod node_ports;
mod removal;
mod render;
mod rules;
mod schedulers;
mod state;
#[cfg(test)]
mod tests;
mod tuning;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

pub(crate) use self::drain::{drain, end_drain, prepare_drain};
use self::edits::{Edit, Edits};
use self::netlink::IpvsSockets;
pub(crate) use self::node_ports::node_port_addresses;
pub(crate) use self::removal::{remove_kube_proxy, remove_ours};
pub(crate) use self::render::render;
pub(crate) use self::schedulers::CAPABILITIES;
pub(crate) use self::state::LINK as SERVICE_LINK;
use self::state::{BaseObject, State};
use super::xtables::{ChainWriter, FilterAccepts, IptablesTools, Variant, all_of, in_parallel};
use super::{Dataplane, Drift, log_support};
use crate::config::DataplaneSettings;
use crate::net::Family;
use crate::plan::{Backend, Capabilities, Change, Frontend, Plan, Scheduler};

pub(crate) fn open(settings: &DataplaneSettings) -> Result<Box<dyn Dataplane>> {
    let mut sockets = tuning::load(&settings.ipvs.scheduler)?;
    sockets.require(&settings.ipvs.scheduler)?;
    let tools = IptablesTools::default();
    let variant = tools.variant()?;
    Ok(Box::new(Ipvs {
        settings: settings.clone(),
        schedulers: schedulers::available(&mut sockets)?,
        sockets,
        variant,
        writers: Family::ALL.map(|family| ChainWriter::new(&tools, variant, family)),
        forward: FilterAccepts::new(&tools, settings.marks(), Some(variant)),
        draining: BTreeMap::new(),
    }))
}

/// Sets the mode's sysctls and timeouts and nothing else, for `--init-only`.
pub(crate) fn prepare_node(settings: &DataplaneSettings) -> Result<()> {
    tuning::tune(&mut tuning::load(&settings.ipvs.scheduler)?, &settings.ipvs)
}

/// Compiles `plan` for an empty kernel, and returns what compiles a change. For the benchmarks.
#[cfg(any(test, feature = "benchmarks"))]
pub(crate) fn dry_run(plan: &Plan, settings: &DataplaneSettings) -> super::Compiler {
    use std::hint::black_box;

    black_box(Edits::between(&State::default(), &compile::full_state(plan, settings)));
    for &family in plan.families.keys() {
        black_box(super::xtables::render(&rules::tables(plan, settings, family)));
    }
    let (settings, steering) = (settings.clone(), compile::steering_mark(settings));
    Box::new(move |change, plan| {
        let (before, after) = compile::touched(change, plan, &settings);
        let rules = Family::ALL.map(|family| inside::edit(change, plan, family, steering));
        let chains: usize = rules.iter().map(|edit| edit.write.len() + edit.delete.len()).sum();
        chains + Edits::between(&before, &after).iter().count()
    })
}

struct Ipvs {
    settings: DataplaneSettings,
    sockets: IpvsSockets,
    schedulers: &'static [Scheduler],
    variant: Variant,
    writers: [ChainWriter; 2],
    forward: FilterAccepts,
    /// The destinations of weight 0. They are in the kernel, but no longer in the plan.
    draining: BTreeMap<Frontend, Vec<Backend>>,
}

impl Dataplane for Ipvs {
    fn capabilities(&self, of_mode: Capabilities) -> Capabilities {
        // Round robin's scheduler is the one for weights too.
        let weights = self.schedulers.contains(&Scheduler::RoundRobin);
        Capabilities { schedulers: self.schedulers, weights, ..of_mode }
    }

    fn reconcile(&mut self, plan: &Plan) -> Result<()> {
        tuning::tune(&mut self.sockets, &self.settings.ipvs)?;
        let (have, edits) = self.compare(plan)?;
        let servers =
            have.servers.into_iter().map(|(frontend, server)| (frontend, server.draining));
        self.draining = servers.filter(|(_, draining)| !draining.is_empty()).collect();
        let forwarded = self.forward.reconcile(plan);
        let written = self.write(&edits, |Ipvs { writers, settings, .. }| {
            all_of(in_parallel(writers_of(writers, plan), |writer| {
                writer.reconcile(&rules::tables(plan, settings, writer.family()))
            }))
        });
        if self.settings.logs_refusals && log_support::explains_failure(&written, plan) {
            self.settings.logs_refusals = false;
            return self.reconcile(plan);
        }
        all_of([forwarded, written])
    }

    fn apply(&mut self, change: &Change, plan: &Plan) -> Result<()> {
        let (mut before, after) = compile::touched(change, plan, &self.settings);
        for (frontend, server) in &mut before.servers {
            server.draining = self.draining.get(frontend).cloned().unwrap_or_default();
        }
        let steering = compile::steering_mark(&self.settings);
        self.write(&Edits::between(&before, &after), |Ipvs { writers, .. }| {
            let writers = writers_of(writers, plan);
            all_of(writers.map(|it| it.edit([inside::edit(change, plan, it.family(), steering)])))
        })?;
        self.forward.apply(change, plan)
    }

    fn follow_firewall(&mut self, plan: &Plan) -> Result<Drift> {
        self.forward.follow_changes(plan)
    }

    fn drift(&mut self, plan: &Plan) -> Result<Drift> {
        let mut drift = self.forward.drift(plan)?;
        for edit in self.compare(plan)?.1.iter() {
            drift.note(format_args!("must {edit}"));
        }
        for writer in writers_of(&mut self.writers, plan) {
            drift.absorb(writer.drift(&rules::tables(plan, &self.settings, writer.family()))?);
        }
        Ok(drift)
    }

    fn maintain(&mut self, _plan: &Plan) -> Result<()> {
        self.remove_drained(self.draining.keys().copied().collect())
    }

    fn iptables_variant(&self) -> Option<Variant> {
        Some(self.variant)
    }
}

impl Ipvs {
    /// The kernel's state, and the edits that turn it into the plan's.
    fn compare(&mut self, plan: &Plan) -> Result<(State, Edits)> {
        let mut want = compile::full_state(plan, &self.settings);
        // A node may have IPv6, while its cluster and its kernel's IPVS do not.
        if !self.sockets.has_ipv6()? {
            want.base_objects.retain(|it| !BaseObject::for_replies(Family::V6).contains(it));
        }
        let have = self.sockets.read(|server| want.servers.contains_key(server))?;
        let edits = Edits::between(&have, &want);
        Ok((have, edits))
    }

    fn write(
        &mut self,
        edits: &Edits,
        write_rules: impl FnOnce(&mut Ipvs) -> Result<()>,
    ) -> Result<()> {
        // If the new backends could not be sent, stop here and keep the old ones.
        let added = self.sockets.send(&edits.before_rules)?;
        let rules_written = write_rules(self);
        // Remove the old backends even if the rules could not be written.
        let removed = self.sockets.write(&edits.after_rules);
        let drains = edits.iter().filter_map(|edit| match edit {
            Edit::Drain(server, _) => Some(*server),
            Edit::RemoveServer(server)
            | Edit::RemoveDestination(server, _)
            | Edit::SetWeight(server, ..) => self.draining.contains_key(server).then_some(*server),
            _ => None,
        });
        all_of([added, rules_written, removed])?;
        self.remove_drained(drains.collect())
    }

    fn remove_drained(&mut self, servers: BTreeSet<Frontend>) -> Result<()> {
        for server in servers {
            match self.sockets.remove_drained(&server)? {
                busy if busy.is_empty() => self.draining.remove(&server),
                busy => self.draining.insert(server, busy),
            };
        }
        Ok(())
    }
}

fn writers_of<'a>(
    writers: &'a mut [ChainWriter],
    plan: &Plan,
) -> impl Iterator<Item = &'a mut ChainWriter> {
    writers.iter_mut().filter(|writer| plan.families.contains_key(&writer.family()))
}
