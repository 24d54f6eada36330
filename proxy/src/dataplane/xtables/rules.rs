//! What a mode wants a table to hold.
//!
//! Rules are compared with the kernel's as text, so each must be written exactly as
//! `iptables -S` prints it.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Write};

use smol_str::SmolStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum IptablesTable {
    Nat,
    Filter,
    Mangle,
}

impl IptablesTable {
    pub(crate) fn name(self) -> &'static str {
        match self {
            IptablesTable::Nat => "nat",
            IptablesTable::Filter => "filter",
            IptablesTable::Mangle => "mangle",
        }
    }
}

impl Display for IptablesTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A chain of ours, with all its rules.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Chain {
    pub name: SmolStr,
    /// One `-A` line for each rule.
    text: String,
    rules: usize,
}

impl Chain {
    pub(crate) fn new(name: impl Into<SmolStr>) -> Chain {
        Chain { name: name.into(), text: String::new(), rules: 0 }
    }

    pub(crate) fn push(&mut self, rule: impl Display) {
        let _infallible = writeln!(self.text, "-A {} {rule}", self.name);
        self.rules += 1;
    }

    pub(super) fn rules(&self) -> usize {
        self.rules
    }

    pub(crate) fn with(mut self, rule: impl Display) -> Chain {
        self.push(rule);
        self
    }

    pub(super) fn lines(&self) -> impl Iterator<Item = &str> {
        self.text.lines()
    }
}

/// The lines of a batch that create the chain or replace its rules.
impl Display for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, ":{} - [0:0]\n{}", self.name, self.text)
    }
}

/// One rule of ours in a chain that others use too. That chain is created if it is missing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Jump {
    pub(super) from: &'static str,
    pub(super) rule: String,
    pub(super) last: bool,
}

impl Jump {
    /// Inserted at the top once. Others may insert above it. `matches` may be empty. The
    /// comment must start with `kubernetes ` or `shunt `, so that a stale jump can be recognised.
    pub(crate) fn first(from: &'static str, matches: &str, comment: &str, to: &str) -> Jump {
        let rule = format!("{matches} -m comment --comment \"{comment}\" -j {to}");
        Jump::verbatim(from, rule.trim_start())
    }

    /// Kept below every rule that could refuse a packet, but above a closing one that refuses all.
    pub(crate) fn last(from: &'static str, comment: &str, to: &str) -> Jump {
        Jump { last: true, ..Jump::first(from, "", comment, to) }
    }

    pub(crate) fn verbatim(from: &'static str, rule: &str) -> Jump {
        Jump { from, rule: rule.to_owned(), last: false }
    }
}

pub(super) fn is_built_in(chain: &str) -> bool {
    ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"].contains(&chain)
}

/// The line of a batch that adds the rule.
impl Display for Jump {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} {} {}", if self.last { "-A" } else { "-I" }, self.from, self.rule)
    }
}

/// Hands out chains one at a time, so that a large table is never in memory.
type Chains<'a> = Box<dyn Fn(&mut dyn FnMut(Chain)) + Sync + 'a>;

/// All that one owner wants in one table.
pub(crate) struct Rules<'a> {
    pub table: IptablesTable,
    /// True for the chains that this owner may rewrite, and delete when they are not wanted.
    pub owns: fn(&str) -> bool,
    pub jumps: Vec<Jump>,
    /// Each chain comes once, after those that it jumps to.
    pub chains: Chains<'a>,
}

impl Rules<'_> {
    pub(crate) fn fixed(
        table: IptablesTable,
        owns: fn(&str) -> bool,
        jumps: Vec<Jump>,
        chains: Vec<Chain>,
    ) -> Rules<'static> {
        let chains = move |visit: &mut dyn FnMut(Chain)| chains.iter().cloned().for_each(visit);
        Rules { table, owns, jumps, chains: Box::new(chains) }
    }

    pub(crate) fn none(table: IptablesTable, owns: fn(&str) -> bool) -> Rules<'static> {
        Rules::fixed(table, owns, Vec::new(), Vec::new())
    }

    /// The shared chains that the jumps need to exist.
    pub(super) fn shared_chains(&self) -> impl Iterator<Item = &'static str> {
        let shared = self.jumps.iter().filter(|jump| !is_built_in(jump.from));
        itertools::Itertools::unique(shared.map(|jump| jump.from))
    }
}

/// A change to a table whose content is known.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Edit {
    pub table: IptablesTable,
    /// Ordered so that a chain comes after the new chains that it jumps to.
    pub write: Vec<Chain>,
    pub delete: Vec<SmolStr>,
    /// The rules that the table gains.
    pub(super) growth: i64,
}

impl Edit {
    pub(crate) fn of(table: IptablesTable) -> Edit {
        Edit { table, write: Vec::new(), delete: Vec::new(), growth: 0 }
    }

    /// Adds what turns the chains `old` into `new`. One that is the same in both is left alone.
    pub(crate) fn replace(&mut self, old: Vec<Chain>, new: Vec<Chain>) {
        let rules = |chains: &[Chain]| chains.iter().map(Chain::rules).sum::<usize>() as i64;
        self.growth += rules(&new) - rules(&old);
        let mut old: BTreeMap<_, _> =
            old.into_iter().map(|chain| (chain.name, chain.text)).collect();
        let differs = |chain: &Chain| old.remove(&chain.name).is_none_or(|text| text != chain.text);
        self.write.extend(new.into_iter().filter(differs));
        self.delete.extend(old.into_keys());
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.write.is_empty() && self.delete.is_empty()
    }
}

/// The `iptables-restore --noflush` batch that writes `tables` to an empty kernel.
pub(crate) fn render(tables: &[Rules<'_>]) -> String {
    let mut text = String::new();
    for rules in tables {
        text += &format!("*{}\n", rules.table);
        (rules.chains)(&mut |chain| text += &chain.to_string());
        text.extend(rules.shared_chains().map(|chain| format!("-N {chain}\n")));
        text.extend(rules.jumps.iter().map(Jump::to_string));
        text += "COMMIT\n";
    }
    text
}
