//! Legacy iptables, which reports to no trace that a command can read.
//!
//! A checkpoint on either side of a table shows that a packet ended in it. The rule is then the one
//! whose counter grows when the packet is sent again.

use std::time::{Duration, Instant};

use anyhow::Result;
use itertools::{Itertools, iproduct};
use rustc_hash::FxHashSet;

use super::connection::Connection;
use super::{Destination, Sender};
use crate::dataplane::nftables::trace::{Checkpoint, HookPoint};
use crate::dataplane::xtables::{self, CountedRule, Variant};
use crate::net::Family;

/// The tables that may drop, with their priorities.
const TABLES: [(&str, i32); 4] = [
    ("raw", libc::NF_IP_PRI_RAW),
    ("mangle", libc::NF_IP_PRI_MANGLE),
    ("filter", libc::NF_IP_PRI_FILTER),
    ("security", libc::NF_IP_PRI_SECURITY),
];
const STOPPING_TARGETS: [&str; 4] = ["DROP", "REJECT", "NFQUEUE", "QUEUE"];
/// How long each round waits, in case it is the reply that is dropped. There are several rounds
/// because other traffic moves counters too, but seldom the same ones each time.
const ROUND_MILLISECONDS: [u64; 3] = [10, 150, 500];

/// Those that the node has.
pub(super) struct LegacyTables(Vec<(Family, &'static str, i32)>);

impl LegacyTables {
    pub(super) fn find() -> Result<LegacyTables> {
        let mut tables = Vec::new();
        for family in Family::ALL {
            let names = xtables::legacy_tables(family)?;
            let present = TABLES.into_iter().filter(|(name, _)| names.iter().any(|it| it == name));
            tables.extend(present.map(|(name, priority)| (family, name, priority)));
        }
        Ok(LegacyTables(tables))
    }

    pub(super) fn checkpoints(&self) -> Vec<Checkpoint> {
        iproduct!(&self.0, HookPoint::ALL, [-1, 1])
            .map(|((.., priority), hook, side)| Checkpoint { hook, priority: priority + side })
            .collect()
    }

    /// The table that comes right after `checkpoint`.
    pub(super) fn after(&self, checkpoint: Checkpoint, family: Family) -> Option<&'static str> {
        let table = self.0.iter().find(|it| it.0 == family && it.2 - 1 == checkpoint.priority);
        table.map(|(_, name, _)| *name)
    }
}

/// The rules, from the built-in `chain` on, that counted a packet each time that one went to `to`.
pub(super) fn suspects(
    (table, chain): (&str, &str),
    sender: &Sender,
    to: Destination,
    deadline: Instant,
) -> Result<Vec<CountedRule>> {
    let family = Family::of(to.address.ip());
    let list = || xtables::counted_rules(Variant::Legacy, family, table).map(|it| stops(it, chain));
    let is_same = |one: &CountedRule, other: &CountedRule| {
        (&one.chain, one.number, &one.text) == (&other.chain, other.number, &other.text)
    };
    let mut suspects = Vec::<CountedRule>::new();
    for wait in ROUND_MILLISECONDS.map(Duration::from_millis) {
        if suspects.len() == 1 || Instant::now() >= deadline {
            break;
        }
        let before = list()?;
        let mut again = Connection::open_all(sender, &[to])?;
        again.iter_mut().for_each(Connection::start);
        std::thread::sleep(wait);
        let mut grown = list()?;
        grown.retain(|now| before.iter().any(|it| is_same(it, now) && it.packets < now.packets));
        if !suspects.is_empty() {
            grown.retain(|rule| suspects.iter().any(|it| is_same(it, rule)));
        }
        if !grown.is_empty() {
            suspects = grown;
        }
    }
    Ok(suspects)
}

/// The rules that can stop a packet that enters `start`.
fn stops(rules: Vec<CountedRule>, start: &str) -> Vec<CountedRule> {
    let by_chain = rules.iter().into_group_map_by(|rule| rule.chain.as_str());
    let (mut reached, mut queue) = (FxHashSet::from_iter([start]), vec![start]);
    while let Some(chain) = queue.pop() {
        let targets = by_chain.get(chain).into_iter().flatten().map(|rule| rule.target.as_str());
        queue.extend(targets.filter(|target| reached.insert(*target)));
    }
    let stops = |rule: &&CountedRule| {
        reached.contains(rule.chain.as_str()) && STOPPING_TARGETS.contains(&rule.target.as_str())
    };
    rules.iter().filter(stops).cloned().collect()
}
