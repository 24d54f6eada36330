//! Any owner's rules as the tools list them, with their counters.

use std::process::Command;

use anyhow::Result;
use rustc_hash::FxHashMap;
use smol_str::SmolStr;

use super::process::LOCK_WAIT;
use super::tools::{Tool, read_lines};
use super::words::{comment_and_target, words};
use super::{IptablesTools, Variant};
use crate::net::Family;

/// A rule, or a built-in chain's policy.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CountedRule {
    pub chain: SmolStr,
    /// Its place in its chain, from 1. `None` for the policy.
    pub number: Option<usize>,
    /// As in `-d 10.0.0.1/32 -j DROP`.
    pub text: String,
    pub target: SmolStr,
    pub packets: u64,
}

/// The table must exist: listing a legacy table creates it.
pub(crate) fn counted_rules(
    variant: Variant,
    family: Family,
    table: &str,
) -> Result<Vec<CountedRule>> {
    let program = Tool::new(&IptablesTools::default(), variant, family).program();
    let (mut rules, mut lengths) = (Vec::new(), FxHashMap::default());
    read_lines(Command::new(program).args(["-w", LOCK_WAIT, "-t", table, "-S", "-v"]), |line| {
        rules.extend(parse(line, &mut lengths));
    })?;
    Ok(rules)
}

/// `lengths` counts each chain's rules so far.
fn parse(line: &str, lengths: &mut FxHashMap<SmolStr, usize>) -> Option<CountedRule> {
    let mut words = words(line);
    let (command, chain) = (words.next()?, SmolStr::from(words.next()?));
    let (mut kept, mut packets) = (Vec::new(), 0);
    while let Some(word) = words.next() {
        if word == "-c" && kept.last() != Some(&"--comment") {
            packets = words.next()?.parse().ok()?;
            let _bytes = words.next();
        } else {
            kept.push(word);
        }
    }
    let text = kept.join(" ");
    let (number, target) = match command {
        "-P" => (None, text.as_str()),
        "-A" => {
            let length = lengths.entry(chain.clone()).and_modify(|it| *it += 1).or_insert(1);
            (Some(*length), comment_and_target(&text).1.unwrap_or_default())
        }
        _ => return None,
    };
    Some(CountedRule { chain, number, target: target.into(), text, packets })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comment_is_never_taken_for_a_counter() {
        let listing = "-P FORWARD DROP -c 3 180\n-N X\n-A FORWARD -c 9 1 -j X\n\
                       -A FORWARD -m comment --comment -c -m comment --comment \"a -c 1 2\" -c 7 9 -j REJECT";
        let mut lengths = FxHashMap::default();
        let rules = Vec::from_iter(listing.lines().filter_map(|line| parse(line, &mut lengths)));
        let found = Vec::from_iter(rules.iter().map(|it| (it.number, &*it.target, it.packets)));
        assert_eq!(found, [(None, "DROP", 3), (Some(1), "X", 9), (Some(2), "REJECT", 7)]);
        assert!(rules[2].text.ends_with("\"a -c 1 2\" -j REJECT"));
    }
}
