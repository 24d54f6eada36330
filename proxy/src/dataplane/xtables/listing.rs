//! Reads `iptables -S` as it streams, and says how it differs from the wanted rules.

use std::fmt;
use std::hash::BuildHasher;

use itertools::Itertools;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use smol_str::SmolStr;

use super::placement::{Outline, Placement};
use super::words::comment_and_target;
use super::{Chain, Jump, Rules, names};

/// One step from what the kernel holds toward what is wanted.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Repair<'a> {
    Create(Chain),
    Rewrite(Chain),
    /// Adds the rules of an empty chain without declaring it again. In iptables-nft, a batch that
    /// declares a new chain twice fails if another program commits first.
    Fill(Chain),
    CreateEmpty(&'a str),
    AddJump(&'a Jump),
    /// As the rule with this number.
    InsertJump(&'a Jump, usize),
    /// A chain's name and a rule of it.
    DeleteRule(&'a str),
    Flush(&'a str),
    DeleteChain(&'a str),
}

impl Repair<'_> {
    /// The chain that it makes, rewrites or removes whole.
    pub(super) fn chain(&self) -> Option<&str> {
        match self {
            Repair::Create(chain) | Repair::Rewrite(chain) | Repair::Fill(chain) => {
                Some(&chain.name)
            }
            Repair::CreateEmpty(name) | Repair::Flush(name) | Repair::DeleteChain(name) => {
                Some(name)
            }
            Repair::AddJump(_) | Repair::InsertJump(..) | Repair::DeleteRule(_) => None,
        }
    }

    /// The chain whose present rules it deletes.
    pub(super) fn empties(&self) -> Option<&str> {
        match self {
            Repair::Rewrite(chain) => Some(&chain.name),
            Repair::Flush(name) => Some(name),
            _ => None,
        }
    }
}

/// Describes what is wrong, for the drift report.
impl fmt::Display for Repair<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Repair::Create(chain) => write!(f, "chain {} is missing", chain.name),
            Repair::Rewrite(chain) => write!(f, "chain {} has other rules", chain.name),
            Repair::Fill(chain) => write!(f, "chain {} has no rules", chain.name),
            Repair::CreateEmpty(name) => write!(f, "chain {name} is missing"),
            Repair::AddJump(jump) | Repair::InsertJump(jump, _) => {
                write!(f, "{} lacks its rule `{}`", jump.from, jump.rule)
            }
            Repair::DeleteRule(rule) => write!(f, "rule `{rule}` is out of place"),
            Repair::Flush(name) => write!(f, "chain {name} has stale rules"),
            Repair::DeleteChain(name) => write!(f, "chain {name} is stale"),
        }
    }
}

/// A hash of a chain's rules, in their order. The default is that of an empty chain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Digest(u64);

impl Digest {
    fn then(self, line: &str) -> Digest {
        Digest(FxBuildHasher.hash_one((self.0, line)))
    }
}

/// What is kept of a listed chain of ours.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ChainSummary {
    digest: Digest,
    recent_matches: u32,
}

impl ChainSummary {
    pub(super) fn add_rule(&mut self, line: &str) {
        self.digest = self.digest.then(line);
        self.recent_matches += u32::from(line.contains("-m recent "));
    }
}

/// The part of a listed table that matters to `rules`. It takes a few dozen bytes a chain.
pub(super) struct TableListing<'a> {
    rules: &'a Rules<'a>,
    owned: FxHashMap<SmolStr, ChainSummary>,
    missing_shared: Vec<&'static str>,
    /// How often the kernel holds each wanted jump.
    jump_copies: Vec<usize>,
    /// Kept only if a jump must be last.
    outline: Option<Outline>,
    stale_jumps: Vec<String>,
    /// Chains of ours that someone else's rule leads to. The kernel refuses to delete them.
    used_by_others: FxHashSet<SmolStr>,
}

impl<'a> TableListing<'a> {
    pub(super) fn empty(rules: &'a Rules<'a>) -> TableListing<'a> {
        TableListing {
            rules,
            owned: FxHashMap::default(),
            missing_shared: rules.shared_chains().collect(),
            jump_copies: vec![0; rules.jumps.len()],
            outline: rules.jumps.iter().any(|jump| jump.last).then(Outline::default),
            stale_jumps: Vec::new(),
            used_by_others: FxHashSet::default(),
        }
    }

    pub(super) fn add_owned(&mut self, chain: &SmolStr, summary: ChainSummary) {
        self.missing_shared.retain(|shared| shared != chain);
        self.owned.insert(chain.clone(), summary);
    }

    /// The number of `recent` matches in each chain of ours that has any.
    pub(super) fn recent_matches(&self) -> FxHashMap<SmolStr, u32> {
        let holders = self.owned.iter().filter(|(_, summary)| summary.recent_matches > 0);
        holders.map(|(chain, summary)| (chain.clone(), summary.recent_matches)).collect()
    }

    pub(super) fn read_line(&mut self, line: &str) {
        if let Some(chain) = line.strip_prefix("-N ") {
            self.missing_shared.retain(|shared| *shared != chain);
            if (self.rules.owns)(chain) {
                self.owned.entry(chain.into()).or_default();
            } else if let Some(outline) = &mut self.outline {
                outline.add_chain(chain);
            }
        } else if let Some(entry) = line.strip_prefix("-A ") {
            let (chain, rule) = entry.split_once(' ').unwrap_or((entry, ""));
            match self.owned.get_mut(chain) {
                Some(summary) => summary.add_rule(line),
                None => self.read_shared_rule(chain, rule),
            }
        }
    }

    fn read_shared_rule(&mut self, chain: &str, rule: &str) {
        let (comment, target) = comment_and_target(rule);
        let mut wanted = false;
        for (jump, copies) in self.rules.jumps.iter().zip(&mut self.jump_copies) {
            if jump.from == chain && jump.rule == rule {
                *copies += 1;
                wanted = true;
            }
        }
        if let Some(outline) = &mut self.outline {
            outline.add_rule(chain, rule, &self.rules.jumps);
        }
        match target.filter(|target| !wanted && (self.rules.owns)(target)) {
            Some(_) if comment.is_some_and(names::is_proxy_comment) => {
                self.stale_jumps.push(format!("{chain} {rule}"));
            }
            Some(target) => drop(self.used_by_others.insert(target.into())),
            None => {}
        }
    }

    /// Hands out the repairs in an order that one transaction accepts, and counts the wanted rules.
    pub(super) fn repairs(mut self, mut repair: impl FnMut(Repair<'_>)) -> usize {
        // Jumps first, while the listing's rule numbers still hold.
        self.repair_jumps(&mut repair);
        let mut wanted = self.rules.jumps.len();
        (self.rules.chains)(&mut |chain| {
            wanted += chain.rules();
            match self.owned.remove(&chain.name).map(|listed| listed.digest) {
                None => repair(Repair::Create(chain)),
                Some(listed) if listed == chain.lines().fold(Digest::default(), Digest::then) => {}
                Some(listed) if listed == Digest::default() => repair(Repair::Fill(chain)),
                Some(_) => repair(Repair::Rewrite(chain)),
            }
        });

        // The CNI portmap plugin may rely on this one chain, so it stays whole while in use.
        if self.used_by_others.contains(names::MARK_MASQ) {
            self.owned.remove(names::MARK_MASQ);
        }
        let stale = self.owned.iter().sorted_by_key(|(name, _)| *name).collect_vec();
        for (name, _) in stale.iter().filter(|(_, listed)| listed.digest != Digest::default()) {
            repair(Repair::Flush(name));
        }
        for (name, _) in stale.iter().filter(|(name, _)| !self.used_by_others.contains(*name)) {
            repair(Repair::DeleteChain(name));
        }
        wanted
    }

    fn repair_jumps(&mut self, repair: &mut impl FnMut(Repair<'_>)) {
        self.missing_shared.iter().for_each(|chain| repair(Repair::CreateEmpty(chain)));
        // A last jump comes first, while the listing's rule numbers still hold.
        for (index, jump) in self.rules.jumps.iter().enumerate().sorted_by_key(|(_, it)| !it.last) {
            let copies = self.jump_copies[index];
            let outline = self.outline.as_ref().filter(|_| jump.last);
            let placement = outline.map(|outline| outline.place(jump.from, index));
            let stays = placement.as_ref().map_or(copies > 0, |it| *it == Placement::Stays);
            // Delete duplicates only of jumps to our chains: the kubelet may own a copy of others.
            if let Some(target) =
                comment_and_target(&jump.rule).1.filter(|to| (self.rules.owns)(to))
            {
                if !self.owned.contains_key(target) {
                    self.owned.insert(target.into(), ChainSummary::default());
                    repair(Repair::CreateEmpty(target));
                }
                for _ in usize::from(stays)..copies {
                    repair(Repair::DeleteRule(&format!("{} {}", jump.from, jump.rule)));
                }
            }
            match placement {
                _ if stays => {}
                Some(Placement::InsertAt(number)) => repair(Repair::InsertJump(jump, number)),
                _ => repair(Repair::AddJump(jump)),
            }
        }
        self.stale_jumps.iter().for_each(|rule| repair(Repair::DeleteRule(rule)));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::IptablesTable;
    use super::*;

    fn faults(listing: &str) -> Vec<String> {
        let rules = Rules::fixed(
            IptablesTable::Nat,
            names::is_proxy_chain(IptablesTable::Nat),
            vec![Jump::last("OUTPUT", "shunt test", "SHUNT-A")],
            vec![Chain::new("SHUNT-A").with("-j ACCEPT")],
        );
        let mut listed = TableListing::empty(&rules);
        listing.lines().for_each(|line| listed.read_line(line));
        let mut faults = Vec::new();
        listed.repairs(|repair| faults.push(repair.to_string()));
        faults
    }

    const RIGHT: &str = "-N SHUNT-A\n-A SHUNT-A -j ACCEPT\n\
                         -A OUTPUT -m comment --comment \"shunt test\" -j SHUNT-A\n";

    #[test]
    fn a_last_jump_moves_only_for_a_rule_that_could_refuse() {
        assert_eq!(faults(&format!("{RIGHT}-A OUTPUT -j ACCEPT\n-A INPUT -j DROP")), [""; 0]);
        assert_eq!(faults(&format!("{RIGHT}-A OUTPUT -j POLICY")).len(), 2);
    }

    #[test]
    fn a_chain_that_another_owner_jumps_to_is_not_deleted() {
        let listing = "-N KUBE-MARK-MASQ\n-A KUBE-MARK-MASQ -j MARK\n-A CNI -j KUBE-MARK-MASQ\n\
                       -N KUBE-SVC-X\n-A KUBE-SVC-X -j ACCEPT\n-A CNI -g KUBE-SVC-X";
        assert_eq!(faults(&format!("{RIGHT}{listing}")), ["chain KUBE-SVC-X has stale rules"]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(128))]

        #[test]
        fn no_listing_has_a_foreign_chain_removed(
            listing in r#"((-A |-N |-P )?(SHUNT-A|SHUNT-B|OUTPUT|CNI|é)( -j| -g| --comment| SHUNT-B| "shunt |["\\ é\r])*\n){0,8}"#,
        ) {
            for fault in faults(&listing) {
                prop_assert!(!fault.starts_with("chain ") || fault.starts_with("chain SHUNT-"));
            }
        }
    }
}
