//! nftables mode: one table per family, in which a Service is nothing but set elements.
//!
//! `layout` says what the table holds, in the values of `model`. `compile` finds the edits from one
//! table to the next, and `wire` sends them to the kernel in one transaction.

mod audit;
mod checksums;
mod compile;
mod ebpf_table;
mod edit;
mod gate;
mod heartbeat;
mod iptables_rules;
mod layout;
mod localhost;
mod metrics;
mod model;
mod render;
mod staging;
#[cfg(test)]
mod tests;
pub(crate) mod trace;
mod wire;
mod writer;

use anyhow::{Context, Result};

use self::edit::{Edit, Edits};
use self::heartbeat::Heartbeat;
use self::iptables_rules::IptablesRules;
use self::layout::{PICK_COUNTER, RuleOptions};
use self::metrics::{FAILURES, counted};
use self::wire::{NftSocket, Transaction};
use self::writer::TableWriter;
use super::{Dataplane, Drift, xtables};
use crate::config::DataplaneSettings;
use crate::net::Family;
use crate::plan::{Capabilities, Change, Plan, Scheduler};

pub(crate) use ebpf_table::{EBPF_TABLE, EbpfTable, TcpTimeouts};
pub(crate) use gate::{empty_kube_proxy_table, has_kube_proxy_rules};
pub(crate) use layout::TABLE;
pub(crate) use render::render;
pub(crate) use wire::read_kube_proxy;
pub(crate) use writer::cannot_log;

pub(crate) const CAPABILITIES: Capabilities = Capabilities {
    schedulers: &[
        Scheduler::Random,
        Scheduler::RoundRobin,
        Scheduler::SourceHash,
        Scheduler::FlowHash,
    ],
    ..Capabilities::RANDOM_SLOT
};
pub(crate) const KUBE_PROXY_TABLE: &str = "kube-proxy";

struct Nftables {
    tables: TableWriter,
    iptables: IptablesRules,
    /// Starts once the tables are right, so that it never revives stale ones.
    heartbeat: Option<Heartbeat>,
}

pub(crate) fn open(settings: &DataplaneSettings) -> Result<Box<dyn Dataplane>> {
    open_with(settings, RuleOptions::plain(settings))
}

/// The slow path of ebpf mode: the same table, with rules that take the tc program's picks.
pub(crate) fn open_for_ebpf(settings: &DataplaneSettings) -> Result<Box<dyn Dataplane>> {
    open_with(settings, RuleOptions { takes_picks: true, ..RuleOptions::plain(settings) })
}

/// The connections that went to the backend that eBPF picked, since the table was made.
pub(crate) fn picks_taken() -> std::io::Result<u64> {
    let mut socket = NftSocket::open()?;
    Family::ALL.into_iter().map(|family| socket.counter(family, TABLE, PICK_COUNTER)).sum()
}

fn open_with(settings: &DataplaneSettings, options: RuleOptions) -> Result<Box<dyn Dataplane>> {
    Ok(Box::new(Nftables {
        tables: TableWriter::open(options)?,
        iptables: IptablesRules::new(settings),
        heartbeat: None,
    }))
}

impl Nftables {
    /// The tables must not wait for a gate that could not be written.
    fn write_gate(&mut self, plan: &Plan) -> Result<()> {
        self.iptables.writers().gate.reconcile(plan);
        let is_gated = self.iptables_variant().is_some();
        counted(&FAILURES.sync, plan, self.tables.write_gated(is_gated, plan))
    }
}

impl Dataplane for Nftables {
    fn reconcile(&mut self, plan: &Plan) -> Result<()> {
        let mut iptables = self.iptables.writers();
        // First, since it may make the filter table that the next step looks for.
        iptables.localhost.reconcile(plan);
        iptables.forward.reconcile(plan)?;
        // Tables that rely on a gate that is not there yet would stop serving if shunt died now.
        let gate = &mut iptables.gate;
        self.tables.set_gated(gate.variant().is_some() && gate.drift(plan).is_empty());
        drop(iptables);
        counted(&FAILURES.sync, plan, self.tables.reconcile(plan))?;
        if self.heartbeat.is_none() {
            self.heartbeat = Some(Heartbeat::start().context("cannot start the heartbeat")?);
        }
        self.write_gate(plan)
    }

    fn apply(&mut self, change: &Change, plan: &Plan) -> Result<()> {
        counted(&FAILURES.sync, plan, self.tables.apply(change, plan))?;
        self.iptables.apply(change, plan)
    }

    fn follow_firewall(&mut self, plan: &Plan) -> Result<Drift> {
        self.iptables.follow_firewall(plan)
    }

    fn drift(&mut self, plan: &Plan) -> Result<Drift> {
        let mut drift = self.tables.drift(plan)?;
        drift.absorb(self.iptables.writers().drift(plan)?);
        Ok(drift)
    }

    fn start_check(&mut self, plan: &Plan) -> Result<Drift> {
        if self.tables.are_small() {
            return self.drift(plan);
        }
        let drift = self.finish_check(plan)?;
        if drift.is_empty() {
            self.tables.start_audit()?;
            self.iptables.start_audit(plan)?;
        }
        Ok(drift)
    }

    fn finish_check(&mut self, plan: &Plan) -> Result<Drift> {
        let mut drift = self.tables.finish_check(plan)?;
        drift.absorb(self.iptables.finish_check(plan)?);
        Ok(drift)
    }

    fn suspend(&mut self) {
        self.heartbeat = None;
    }

    fn maintain(&mut self, plan: &Plan) -> Result<()> {
        let has_failed = self.iptables.writers().gate.has_failed();
        if has_failed { self.write_gate(plan) } else { Ok(()) }
    }

    fn iptables_variant(&self) -> Option<xtables::Variant> {
        self.iptables.writers().gate.variant()
    }
}

/// Counts the `outcome` of a take-over in this mode's metric of failed clean-ups.
pub(crate) fn count_cleanup(plan: &Plan, outcome: Result<()>) -> Result<()> {
    counted(&FAILURES.cleanup, plan, outcome)
}

/// Compiles `plan` as for an empty kernel. The result compiles a change, and gives its bytes.
#[cfg(any(test, feature = "benchmarks"))]
pub(crate) fn dry_run(plan: &Plan, settings: &DataplaneSettings) -> super::Compiler {
    use std::convert::Infallible;

    use self::compile::CompiledTable;
    use self::layout::TableContents;

    let mut transaction = Transaction::on(TABLE);
    let compile = |family| {
        let (contents, read) =
            (TableContents::of(plan, family, layout::Tags::InAddresses)?, |_: &str| {
                Ok::<_, Infallible>(None)
            });
        let Ok(table) = CompiledTable::full_sync(
            contents,
            RuleOptions::plain(settings),
            None,
            read,
            &mut transaction,
        );
        Some(table)
    };
    let mut tables: Vec<CompiledTable> = Family::ALL.into_iter().filter_map(compile).collect();
    std::hint::black_box(transaction);
    Box::new(move |change, plan| {
        let mut transaction = Transaction::on(TABLE);
        for (table, shared) in tables.iter_mut().zip(plan.families.values()) {
            table.change(change, shared, &mut transaction);
        }
        transaction.size()
    })
}

pub(crate) fn remove_ours(_settings: &DataplaneSettings) -> Result<()> {
    remove(TABLE)
}

pub(crate) fn remove_kube_proxy(_settings: &DataplaneSettings) -> Result<()> {
    remove(KUBE_PROXY_TABLE)
}

/// False too where nftables cannot be read.
pub(crate) fn has_table(family: Family, table: &str) -> bool {
    NftSocket::open().is_ok_and(|mut socket| socket.has_table(family, table).unwrap_or(false))
}

pub(crate) fn remove(table: &'static str) -> Result<()> {
    let Some(mut socket) = NftSocket::open_if_present()? else { return Ok(()) };
    let outcomes = Family::ALL.map(|family| {
        if !socket.has_table(family, table)? {
            return Ok(());
        }
        let mut transaction = Transaction::on(table);
        transaction.push(family, Edit::DeleteTable);
        socket.commit(transaction)
    });
    outcomes.into_iter().collect()
}
