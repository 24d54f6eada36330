//! The node's iptables tools: which variant is in use, and how to list a table with them.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use anyhow::Result;
use itertools::iproduct;

use super::process::{LOCK_WAIT, Process};
use super::variant::plain_program;
use super::{IptablesTable, Variant, probe};
use crate::net::Family;

/// The node's iptables. A dataplane makes one and hands out clones.
#[derive(Clone, Debug, Default)]
pub(crate) struct IptablesTools(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    plain: OnceLock<Variant>,
    commits: Mutex<CommitCounts>,
}

/// Counts nftables transactions, to tell other programs' from our own.
#[derive(Debug, Default)]
struct CommitCounts {
    own: u32,
    running_batches: u32,
    /// Other programs' transactions, as last counted while no batch of ours ran.
    foreign: u32,
}

impl IptablesTools {
    /// The first that applies: the variant that has the kubelet's hint chain, the only one that
    /// holds rules, or that of the `iptables` on PATH.
    pub(crate) fn variant(&self) -> Result<Variant> {
        for variant in Variant::ALL {
            if self.has_kubelet_hint(variant)? {
                return Ok(variant);
            }
        }
        match (holds_rules(Variant::Nft)?, holds_rules(Variant::Legacy)?) {
            (true, false) => Ok(Variant::Nft),
            (false, true) => Ok(Variant::Legacy),
            _ => self.plain(),
        }
    }

    /// The names of a table's chains that `wanted` accepts.
    pub(crate) fn chains(
        &self,
        variant: Variant,
        family: Family,
        table: IptablesTable,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<String>> {
        let mut found = Vec::new();
        let mut visit = |chain: &str| found.extend(wanted(chain).then(|| chain.to_owned()));
        match variant {
            Variant::Nft => probe::nft_chains(family, table, |chain, _| visit(chain))?,
            Variant::Legacy if probe::holds_rules(variant, family, table)? => {
                let tool = Tool::new(self, variant, family);
                tool.list(table, |line| line.strip_prefix("-N ").into_iter().for_each(&mut visit))?;
            }
            Variant::Legacy => {}
        }
        Ok(found)
    }

    /// Visits each line of `iptables -S`.
    pub(crate) fn list(
        &self,
        variant: Variant,
        family: Family,
        table: IptablesTable,
        visit: impl FnMut(&str),
    ) -> Result<()> {
        Tool::new(self, variant, family).list(table, visit)
    }

    fn has_kubelet_hint(&self, variant: Variant) -> Result<bool> {
        let is_hint = |chain: &str| ["KUBE-IPTABLES-HINT", "KUBE-KUBELET-CANARY"].contains(&chain);
        for family in Family::ALL {
            if !self.chains(variant, family, IptablesTable::Mangle, is_hint)?.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn plain(&self) -> Result<Variant> {
        if let Some(variant) = self.0.plain.get() {
            return Ok(*variant);
        }
        let mut variant = Variant::Legacy;
        read_lines(Command::new("iptables").arg("--version"), |line| {
            if line.contains("nf_tables") {
                variant = Variant::Nft;
            }
        })?;
        Ok(*self.0.plain.get_or_init(|| variant))
    }
}

fn holds_rules(variant: Variant) -> Result<bool> {
    for (family, table) in
        iproduct!(Family::ALL, [IptablesTable::Filter, IptablesTable::Nat, IptablesTable::Mangle])
    {
        if probe::holds_rules(variant, family, table)? {
            return Ok(true);
        }
    }
    Ok(false)
}

pub(super) fn read_lines(command: &mut Command, visit: impl FnMut(&str)) -> Result<()> {
    read_output(Process::start(command.stdin(Stdio::null()).stdout(Stdio::piped()))?, visit)
}

fn read_output(mut process: Process, mut visit: impl FnMut(&str)) -> Result<()> {
    let read = process.child.stdout.take().map_or(Ok(()), |stdout| {
        let mut lines = BufReader::with_capacity(64 * 1024, stdout).split(b'\n');
        lines.try_for_each(|line| line.map(|line| visit(&String::from_utf8_lossy(&line))))
    });
    process.finish()?;
    Ok(read?)
}

/// While a table's version stays the same, no other program has added or deleted anything in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TableVersion {
    ForeignTransactions(u32),
    Legacy(Option<probe::LegacyInfo>),
}

/// The tools of one variant and family.
#[derive(Clone, Debug)]
pub(super) struct Tool {
    tools: IptablesTools,
    pub variant: Variant,
    pub family: Family,
}

impl Tool {
    pub(super) fn new(tools: &IptablesTools, variant: Variant, family: Family) -> Tool {
        Tool { tools: tools.clone(), variant, family }
    }

    /// Plain `iptables` if that is the right variant, because every system has that name.
    pub(super) fn program(&self) -> String {
        match self.tools.plain() {
            Ok(plain) if plain == self.variant => plain_program(self.family).to_owned(),
            _ => self.variant.program(self.family),
        }
    }

    /// Visits each line of `iptables -S`, which unlike `iptables-save` fetches only one table.
    pub(super) fn list(&self, table: IptablesTable, visit: impl FnMut(&str)) -> Result<()> {
        if !probe::exists(self.variant, self.family, table)? {
            return Ok(());
        }
        let arguments = ["-w", LOCK_WAIT, "-t", table.name(), "-S"];
        read_lines(Command::new(self.program()).args(arguments), visit)
    }

    /// The same for some chains. The tool prints nothing before it has read all their names.
    pub(super) fn list_chains<'a>(
        &self,
        table: IptablesTable,
        chains: impl Iterator<Item = &'a str>,
        visit: impl FnMut(&str),
    ) -> Result<()> {
        let mut process = Process::start(self.restore_command().stdout(Stdio::piped()))?;
        let commands: String = chains.flat_map(|chain| ["-S ", chain, "\n"]).collect();
        if let Some(mut input) = process.child.stdin.take() {
            // A write fails only when the tool has gone, and its status then says why.
            let _ = input.write_all(format!("*{table}\n{commands}COMMIT\n").as_bytes());
        }
        read_output(process, visit)
    }

    pub(super) fn restore_command(&self) -> Command {
        let mut command = Command::new(self.program() + "-restore");
        command.args(["-w", LOCK_WAIT, "--noflush"]).stdin(Stdio::piped());
        command
    }

    pub(super) fn version(&self, table: IptablesTable) -> Result<TableVersion> {
        Ok(match self.variant {
            Variant::Legacy => TableVersion::Legacy(probe::legacy_info(self.family, table)?),
            Variant::Nft => {
                let mut commits = self.commits();
                // While a batch runs, we cannot know how many of its transactions are in. Keep the
                // older count then: the next check still sees any change.
                if commits.running_batches == 0 {
                    commits.foreign = probe::nft_generation()?.wrapping_sub(commits.own);
                }
                TableVersion::ForeignTransactions(commits.foreign)
            }
        })
    }

    pub(super) fn batch_begins(&self) {
        self.commits().running_batches += u32::from(self.variant == Variant::Nft);
    }

    /// After a failure `transactions` is unknown. The count then jumps, so that every earlier
    /// version looks out of date.
    pub(super) fn batch_ended(&self, transactions: Option<u32>) {
        if self.variant == Variant::Nft {
            let mut commits = self.commits();
            commits.running_batches -= 1;
            commits.own = match transactions {
                Some(transactions) => commits.own.wrapping_add(transactions),
                None => commits.own.wrapping_sub(1 << 16),
            };
        }
    }

    fn commits(&self) -> MutexGuard<'_, CommitCounts> {
        self.tools.0.commits.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::super::ChainWriter;
    use super::super::testing::tamper;
    use super::*;
    use crate::testing::in_new_network;

    #[test]
    fn the_kubelets_hint_outranks_rules_which_outrank_the_path() {
        for variant in Variant::ALL {
            in_new_network(|| {
                let tools = IptablesTools::default();
                assert_eq!(tools.variant().unwrap(), tools.plain().unwrap());
                tamper(variant, Family::V4, "filter", "-A INPUT -j ACCEPT");
                assert_eq!(tools.variant().unwrap(), variant);
                tamper(variant.other(), Family::V6, "mangle", "-N KUBE-IPTABLES-HINT");
                assert_eq!(tools.variant().unwrap(), variant.other());
            });
        }
    }

    #[test]
    fn looking_creates_no_table() {
        in_new_network(|| {
            let tools = IptablesTools::default();
            tools.variant().unwrap();
            for variant in Variant::ALL {
                ChainWriter::new(&tools, variant, Family::V4)
                    .remove_proxy_chains(&[IptablesTable::Nat])
                    .unwrap();
            }
            let tables = std::fs::read_to_string("/proc/thread-self/net/ip_tables_names");
            assert_eq!(tables.unwrap(), "");
            assert!(!probe::exists(Variant::Nft, Family::V4, IptablesTable::Nat).unwrap());
        });
    }
}
