//! The part of nftables that this mode uses, as values. `Display` gives nft's own syntax, and
//! `wire` gives the same values to the kernel.

mod family;
mod hook;
mod object;
mod rule;
mod set;

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use smol_str::SmolStr;

use crate::net::Family;

pub(super) use family::{address_length, keyword};
pub(super) use hook::Hook;
pub(crate) use hook::HookPoint;
pub(super) use object::{Object, ObjectId, ObjectKind};
pub(super) use rule::{Address, Expr, Fingerprint, Mark, Rule, Statement, Verdict};
pub(super) use set::{Data, DataType, Element, Field, PackedFields, Set, SetShape};

/// Everything in one family's table but the elements, which are too many to hold twice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct TableSchema {
    pub family: Family,
    pub sets: Vec<Set>,
    pub chains: Vec<Chain>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Chain {
    pub name: SmolStr,
    pub hook: Option<Hook>,
    pub rules: Vec<Rule>,
}

/// Enough of a table to tell it from another, whether it is ours or was read from the kernel.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct TableSummary {
    pub sets: BTreeMap<SmolStr, SetShape>,
    pub chains: BTreeMap<SmolStr, ChainSummary>,
    pub objects: BTreeSet<ObjectId>,
    /// It is dormant, or has a base chain that this mode would not make.
    pub foreign: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct ChainSummary {
    pub hook: Option<Hook>,
    pub rules: Vec<Fingerprint>,
}

impl TableSchema {
    pub(super) fn summary(&self) -> TableSummary {
        let sets = self.sets.iter().map(|set| (set.name.clone(), set.shape(self.family)));
        let chains = self.chains.iter().map(|chain| {
            let rules = chain.rules.iter().map(|rule| rule.fingerprint(self.family)).collect();
            (chain.name.clone(), ChainSummary { hook: chain.hook, rules })
        });
        let objects = self.objects().map(Object::id).collect();
        TableSummary { sets: sets.collect(), chains: chains.collect(), objects, foreign: false }
    }

    /// The objects that the rules use, each once.
    pub(super) fn objects(&self) -> impl Iterator<Item = &Object> {
        let statements = self.chains.iter().flat_map(|chain| &chain.rules).flat_map(|rule| &rule.0);
        statements.filter_map(Statement::object).unique()
    }
}
