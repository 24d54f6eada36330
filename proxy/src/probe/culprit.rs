//! Names what stopped a packet, so that an operator can find it.

use std::fmt;
use std::time::Instant;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::legacy::{self, LegacyTables};
use super::{Destination, Sender};
use crate::dataplane::nftables::trace::{self, Checkpoint, HookPoint, NftChain};
use crate::dataplane::xtables::{self, CountedRule, Variant};
use crate::input::shorten;
use crate::net::Family;

const IPTABLES_TABLES: [&str; 5] = ["raw", "mangle", "nat", "filter", "security"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub(crate) struct Culprit {
    /// The program that lists the table, as in `nft` or `ip6tables-legacy`. `None` if it was no rule.
    firewall: Option<String>,
    /// For nft, with its family.
    table: Option<String>,
    /// Without a firewall, the last hook that the packet entered.
    chain: String,
    /// Exactly one, unless the kernel cannot tell.
    rules: Vec<Rule>,
    /// The sender was told.
    pub rejects: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Rule {
    Policy,
    Nft { handle: u64, comment: Option<String> },
    Iptables { chain: String, number: usize, text: String },
}

impl Rule {
    fn listed(rule: &CountedRule) -> Rule {
        let (chain, text) = (rule.chain.to_string(), rule.text.clone());
        rule.number.map_or(Rule::Policy, |number| Rule::Iptables { chain, number, text })
    }

    fn describe(&self, in_chain: &str) -> String {
        match self {
            Rule::Policy => format!("chain {in_chain}, its policy"),
            Rule::Nft { handle, comment: None } => format!("chain {in_chain}, handle {handle}"),
            Rule::Nft { handle, comment: Some(comment) } => {
                format!("chain {in_chain}, handle {handle}, comment \"{comment}\"")
            }
            Rule::Iptables { chain, number, text } => {
                format!("chain {chain}, rule {number}: {}", shorten(text))
            }
        }
    }
}

impl Culprit {
    pub(super) fn kernel(hook: HookPoint) -> Culprit {
        Culprit { chain: hook.name().into(), ..Culprit::default() }
    }
}

impl fmt::Display for Culprit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Culprit { firewall, table, chain, rules, .. } = self;
        let (Some(firewall), Some(table)) = (firewall, table) else {
            return write!(
                f,
                "no rule, after the hook {chain}: see routes, rp_filter and forwarding"
            );
        };
        let mut described = rules.iter().map(|rule| rule.describe(chain));
        let place = match rules.len() {
            0 => format!("chain {chain}; the kernel cannot tell which rule"),
            1 => described.join(""),
            _ => format!("one of these, which all count packets: {}", described.join("; ")),
        };
        // Names and comments are another owner's text.
        f.write_str(&format!("{firewall} table {table}, {place}").replace(char::is_control, " "))
    }
}

/// Looks rules up until a deadline, and after it names only what it knows already.
pub(super) struct Culprits<'a> {
    sender: &'a Sender,
    legacy: LegacyTables,
    deadline: Instant,
    known: FxHashMap<(NftChain, Option<u64>), Culprit>,
}

impl Culprits<'_> {
    pub(super) fn new(sender: &Sender, legacy: LegacyTables, deadline: Instant) -> Culprits<'_> {
        Culprits { sender, legacy, deadline, known: FxHashMap::default() }
    }

    /// The rule with this handle, or else the chain's policy.
    pub(super) fn nft(&mut self, chain: &NftChain, handle: Option<u64>) -> Culprit {
        let look_up = || nft_culprit(chain, handle, Instant::now() < self.deadline);
        self.known.entry((chain.clone(), handle)).or_insert_with(look_up).clone()
    }

    /// `None` unless a legacy table comes right after `checkpoint`.
    pub(super) fn legacy(&self, checkpoint: Checkpoint, to: Destination) -> Option<Culprit> {
        let family = Family::of(to.address.ip());
        let table = self.legacy.after(checkpoint, family)?;
        let chain = checkpoint.hook.name().to_uppercase();
        // Without the tool, the table and chain still stand.
        let suspects = legacy::suspects((table, &chain), self.sender, to, self.deadline);
        let suspects = suspects.unwrap_or_default();
        Some(Culprit {
            firewall: Some(Variant::Legacy.program(family)),
            table: Some(table.into()),
            chain,
            rules: suspects.iter().map(Rule::listed).collect(),
            rejects: matches!(suspects.as_slice(), [only] if only.target == "REJECT"),
        })
    }
}

fn nft_culprit(chain: &NftChain, handle: Option<u64>, has_time: bool) -> Culprit {
    let found = handle.filter(|_| has_time).and_then(|it| trace::find_rule(chain, it).ok()?);
    let comment = found.as_ref().and_then(|rule| rule.comment.clone());
    let native = Culprit {
        firewall: Some("nft".into()),
        table: Some(format!("{} {}", chain.family_keyword(), chain.table)),
        chain: chain.name.to_string(),
        rules: vec![handle.map_or(Rule::Policy, |handle| Rule::Nft { handle, comment })],
        rejects: found.as_ref().is_some_and(|rule| rule.rejects),
    };
    // Such a table may be nft's own all the same, and then iptables does not list the rule.
    let as_iptables = || {
        let is_named_so = has_time && IPTABLES_TABLES.contains(&chain.table.as_str());
        let family = chain.ip_family().filter(|_| is_named_so)?;
        let number = if handle.is_some() { Some(found?.number) } else { None };
        let rules = xtables::counted_rules(Variant::Nft, family, &chain.table).ok()?;
        let rule = rules.iter().find(|it| it.chain == chain.name && it.number == number)?;
        Some(Culprit {
            firewall: Some(Variant::Nft.program(family)),
            table: Some(chain.table.to_string()),
            chain: chain.name.to_string(),
            rules: vec![Rule::listed(rule)],
            rejects: rule.target == "REJECT",
        })
    };
    as_iptables().unwrap_or(native)
}
