//! One `iptables-restore --noflush` batch, streamed to the tool as it is compiled.

use std::fmt::Display;
use std::io::{BufWriter, Write};
use std::process::{ChildStdin, Command, Stdio};

use anyhow::{Context, Result};

use super::listing::Repair;
use super::process::{LOCK_WAIT, Process};
use super::tools::Tool;
use super::{IptablesTable, Variant, metrics};

/// iptables-nft takes time quadratic in the number of chains that a batch names, unless the batch
/// has a command for the whole table. So after this many chains we send `-S`, and discard its
/// output.
const CHAINS_BEFORE_LISTING: usize = 1500;
/// The kernel searches all `recent` lists for each match that it frees, and does so without a pause
/// for a whole transaction.
const RECENT_MATCHES_PER_TRANSACTION: usize = 500;

/// The tool starts with the first line, so a batch that stays empty costs nothing.
pub(super) struct Restore<'a> {
    tool: &'a Tool,
    running: Option<Result<(Process, BufWriter<ChildStdin>)>>,
    /// The open transaction's table, with the chains and rules that it has named.
    open: Option<(IptablesTable, usize, usize)>,
    transactions: u32,
    /// The `recent` matches that the open transaction frees.
    freed_matches: usize,
}

impl<'a> Restore<'a> {
    pub(super) fn new(tool: &'a Tool) -> Restore<'a> {
        Restore { tool, running: None, open: None, transactions: 0, freed_matches: 0 }
    }

    /// Consecutive repairs of the same table go into one transaction.
    pub(super) fn push(&mut self, table: IptablesTable, repair: &Repair<'_>) {
        if self.open.is_none_or(|(open, ..)| open != table) {
            self.commit();
            self.send(format_args!("*{table}\n"));
        }
        let (_, chains, rules) = self.open.get_or_insert((table, 0, 0));
        *chains += 1;
        if let Repair::Create(chain) | Repair::Rewrite(chain) | Repair::Fill(chain) = repair {
            *rules += chain.rules();
        }
        if *chains == CHAINS_BEFORE_LISTING && self.tool.variant == Variant::Nft {
            self.send("-S\n");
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

    /// Call it only where the table is sound without the repairs that are still to come. The legacy
    /// variant gains nothing by it: each of its transactions loads and frees every rule.
    pub(super) fn note_freed_matches(&mut self, count: usize) {
        self.freed_matches += count;
        if self.freed_matches >= RECENT_MATCHES_PER_TRANSACTION && self.tool.variant == Variant::Nft
        {
            self.commit();
        }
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
        if let Some((table, _, rules)) = self.open.take() {
            metrics::rules_written(self.tool.family, table, rules);
            self.transactions += 1;
            self.freed_matches = 0;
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
    let mut command = Command::new(tool.program() + "-restore");
    command.args(["-w", LOCK_WAIT, "--noflush"]).stdin(Stdio::piped()).stdout(Stdio::null());
    let mut process = Process::start(&mut command)?;
    let input = process.child.stdin.take().context("iptables-restore has no input")?;
    Ok((process, BufWriter::with_capacity(64 * 1024, input)))
}
