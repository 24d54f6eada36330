//! A copy of a table of iptables-nft, kept up to date by reading only the chains that changed.
//!
//! The tools start a listing again whenever anyone commits to any nftables table, so beside a busy
//! program the listing of a large table never ends. The kernel's own form of the rules is quick to
//! fetch and tells which chains changed, and the tools then list those, a few at a time.

use std::sync::Arc;

use anyhow::Result;
use itertools::Itertools;
use rustc_hash::FxHashMap;
use smol_str::SmolStr;

use super::listing::{ChainSummary, TableListing};
use super::probe::{self, ChainPrint};
use super::tools::Tool;
use super::{IptablesTable, Rules};

/// The tools list this many chains and rules in a few hundredths of a second.
const LINES_PER_LISTING: usize = 2000;
/// The tools' time is quadratic in the chains that they are asked for.
const CHAINS_PER_LISTING: usize = 250;
/// A listing fails if one of its chains has just been deleted.
const ATTEMPTS: usize = 4;

#[derive(Clone, Default)]
pub(super) struct Mirror(FxHashMap<SmolStr, (u64, Content)>);

#[derive(Clone)]
enum Content {
    Owned(ChainSummary),
    /// The lines of `iptables -S`.
    Shared(Arc<String>),
}

impl Mirror {
    pub(super) fn refresh(
        &mut self,
        tool: &Tool,
        table: IptablesTable,
        owns: fn(&str) -> bool,
    ) -> Result<()> {
        let mut outcome = Ok(());
        for _ in 0..ATTEMPTS {
            // Before the listing, so that a change in between shows at the next refresh.
            let prints = probe::nft_chain_prints(tool.family, table)?;
            let is_small = prints.iter().map(|it| it.rules + 1).sum::<usize>() <= LINES_PER_LISTING;
            let (mut old, mut changed) = (std::mem::take(&mut self.0), Vec::new());
            for print in prints {
                match old.remove(&print.name) {
                    Some((hash, content))
                        if hash == print.hash
                            && matches!(content, Content::Owned(_)) == owns(&print.name) =>
                    {
                        self.0.insert(print.name, (hash, content));
                    }
                    _ => changed.push(print),
                }
            }
            if is_small && !changed.is_empty() {
                return self.read(&changed, owns, |visit| tool.list(table, visit));
            }
            outcome = Ok(());
            for group in groups(&changed) {
                let names = group.iter().map(|it| &*it.name);
                let read = self.read(group, owns, |visit| tool.list_chains(table, names, visit));
                outcome = outcome.and(read);
            }
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    pub(super) fn listing<'a>(&self, rules: &'a Rules<'a>) -> TableListing<'a> {
        let mut listed = TableListing::empty(rules);
        for (name, (_, content)) in &self.0 {
            match content {
                Content::Owned(summary) => listed.add_owned(name, *summary),
                Content::Shared(text) => text.lines().for_each(|line| listed.read_line(line)),
            }
        }
        listed
    }

    fn read(
        &mut self,
        chains: &[ChainPrint],
        owns: fn(&str) -> bool,
        list: impl FnOnce(&mut dyn FnMut(&str)) -> Result<()>,
    ) -> Result<()> {
        let mut found: FxHashMap<&str, Option<Content>> =
            chains.iter().map(|it| (&*it.name, None)).collect();
        list(&mut |line| {
            let Some((command, name)) = line.split(' ').next_tuple() else { return };
            let Some(content) = found.get_mut(name) else { return };
            match content.get_or_insert_with(|| match owns(name) {
                true => Content::Owned(ChainSummary::default()),
                false => Content::Shared(Arc::default()),
            }) {
                Content::Owned(summary) if command == "-A" => summary.add_rule(line),
                Content::Owned(_) => {}
                Content::Shared(text) => Arc::make_mut(text).extend([line, "\n"]),
            }
        })?;
        for ChainPrint { name, hash, .. } in chains {
            self.0.extend(found.remove(&**name).flatten().map(|it| (name.clone(), (*hash, it))));
        }
        Ok(())
    }
}

/// Visits the lines of `iptables -S` for at least the chains that `wanted` accepts.
pub(super) fn list_some(
    tool: &Tool,
    table: IptablesTable,
    wanted: impl Fn(&str) -> bool,
    mut visit: impl FnMut(&str),
) -> Result<()> {
    let mut chains = probe::nft_chain_prints(tool.family, table)?;
    chains.retain(|it| wanted(&it.name));
    groups(&chains)
        .try_for_each(|group| tool.list_chains(table, group.iter().map(|it| &*it.name), &mut visit))
}

/// As many chains at a time as one listing takes, and at least one.
fn groups(mut chains: &[ChainPrint]) -> impl Iterator<Item = &[ChainPrint]> {
    std::iter::from_fn(move || {
        let mut lines = 0;
        let fits = chains.iter().take(CHAINS_PER_LISTING).take_while(|it| {
            lines += it.rules + 1;
            lines <= LINES_PER_LISTING
        });
        chains.split_off(..fits.count().max(1))
    })
}
