//! One `iptables-restore --noflush` batch, streamed to the tool as it is compiled.

use std::fmt::Display;
use std::io::{BufWriter, Write};
use std::process::{ChildStdin, Stdio};

use anyhow::{Context, Result};

use super::listing::Repair;
use super::process::Process;
use super::tools::Tool;
use super::{IptablesTable, Variant, metrics, names};

/// iptables-nft takes time quadratic in the chains that a transaction names. It also starts one
/// again whenever another program commits first, so a long one might never get its turn.
const CHAINS_PER_TRANSACTION: usize = 250;
const RULES_PER_TRANSACTION: usize = 4000;
/// The kernel searches all `recent` lists for each match that it frees, and does so without a pause
/// for a whole transaction.
const RECENT_MATCHES_PER_TRANSACTION: u32 = 500;

/// The tool starts with the first line, so a batch that stays empty costs nothing.
pub(super) struct Restore<'a> {
    tool: &'a Tool,
    running: Option<Result<(Process, BufWriter<ChildStdin>)>>,
    open: Option<Transaction>,
    transactions: u32,
}

struct Transaction {
    table: IptablesTable,
    chains: usize,
    rules: usize,
    freed_matches: u32,
    /// It has replaced a chain that kube-proxy's rules may lead to. The other top-level chains
    /// follow, and must change at the same moment.
    is_switching: bool,
}

impl Transaction {
    fn of(table: IptablesTable) -> Transaction {
        Transaction { table, chains: 0, rules: 0, freed_matches: 0, is_switching: false }
    }

    fn is_full(&self) -> bool {
        !self.is_switching
            && (self.chains >= CHAINS_PER_TRANSACTION
                || self.rules >= RULES_PER_TRANSACTION
                || self.freed_matches >= RECENT_MATCHES_PER_TRANSACTION)
    }
}

impl<'a> Restore<'a> {
    pub(super) fn new(tool: &'a Tool) -> Restore<'a> {
        Restore { tool, running: None, open: None, transactions: 0 }
    }

    /// Consecutive repairs of the same table go into one transaction, in the nft variant only up
    /// to a size. So the table must be sound after each of them.
    pub(super) fn push(&mut self, table: IptablesTable, repair: &Repair<'_>) {
        if matches!(repair, Repair::Flush(_) | Repair::DeleteChain(_)) {
            self.open.iter_mut().for_each(|open| open.is_switching = false);
        }
        let may_split = self.tool.variant == Variant::Nft;
        if self.open.as_ref().is_none_or(|open| open.table != table || may_split && open.is_full())
        {
            self.commit();
            self.send(format_args!("*{table}\n"));
        }
        let open = self.open.get_or_insert(Transaction::of(table));
        open.chains += 1;
        open.is_switching |= matches!(repair, Repair::Rewrite(it) if it.name == names::NODE_PORTS);
        if let Repair::Create(chain) | Repair::Rewrite(chain) | Repair::Fill(chain) = repair {
            open.rules += chain.rules();
        }
        match repair {
            Repair::Create(chain) | Repair::Rewrite(chain) => self.send(chain),
            Repair::Fill(chain) => {
                chain.lines().for_each(|line| self.send(format_args!("{line}\n")))
            }
            Repair::CreateEmpty(name) => self.send(format_args!("-N {name}\n")),
            Repair::AddJump(jump) => self.send(jump),
            Repair::InsertJump(jump, number) => {
                self.send(format_args!("-I {} {number} {}\n", jump.from, jump.rule))
            }
            Repair::DeleteRule(rule) => self.send(format_args!("-D {rule}\n")),
            Repair::Flush(name) => self.send(format_args!(":{name} - [0:0]\n")),
            Repair::DeleteChain(name) => self.send(format_args!("-X {name}\n")),
        }
    }

    /// The last repair has deleted so many `recent` matches.
    pub(super) fn note_freed_matches(&mut self, count: u32) {
        self.open.iter_mut().for_each(|open| open.freed_matches += count);
    }

    pub(super) fn finish(mut self) -> Result<()> {
        self.commit();
        let Some(running) = self.running else { return Ok(()) };
        let outcome = running.and_then(|(process, mut input)| {
            let sent = input.flush();
            drop(input);
            process.finish()?;
            sent.context("iptables-restore did not read the whole batch")
        });
        self.tool.batch_ended(outcome.is_ok().then_some(self.transactions));
        if outcome.is_err() {
            metrics::restore_failed(self.tool.family);
        }
        outcome
    }

    fn commit(&mut self) {
        if let Some(Transaction { table, rules, .. }) = self.open.take() {
            metrics::rules_written(self.tool.family, table, rules);
            self.transactions += 1;
            self.send("COMMIT\n");
        }
    }

    fn send(&mut self, lines: impl Display) {
        if let Ok((_, input)) = self.running.get_or_insert_with(|| start(self.tool)) {
            // A write fails only when the tool has gone, and `finish` then learns why.
            let _ = write!(input, "{lines}");
        }
    }
}

fn start(tool: &Tool) -> Result<(Process, BufWriter<ChildStdin>)> {
    tool.batch_begins();
    let mut process = Process::start(tool.restore_command().stdout(Stdio::null()))?;
    let input = process.child.stdin.take().context("iptables-restore has no input")?;
    Ok((process, BufWriter::with_capacity(64 * 1024, input)))
}
