//! The picks of the pools that have a scheduler. A connection gets here only after the random pick
//! has found no slot for it, so other Services pass none of these rules.

use smol_str::{SmolStr, format_smolstr};

use super::chains::{Builder, frontend, goto, jump, original_frontend, pick_counter, rule};
use super::sets::{Choice, HashKey, Role, SetId, Traffic};
use super::size::SizeClass;
use crate::dataplane::nftables::model::Address::{Destination, Source};
use crate::dataplane::nftables::model::{Expr, Rule, Statement, Verdict};
use crate::plan::HashTable;

const RETURN: Statement = Statement::Verdict(Verdict::Return);
/// Above the seeds of the hash tables' lookups.
const FIRST_CLASS_SEED: u32 = 1000;

impl Choice {
    /// Translates to the backend that `lookup` finds, or returns with its tag in place.
    pub(super) fn take(self, lookup: Expr) -> Rule {
        match self {
            Choice::Backend => rule([Statement::Dnat(lookup)]),
            Choice::Tag => rule([Statement::Rewrite(Destination, lookup), RETURN]),
            Choice::PriorityTag => rule([Statement::SetPriority(lookup), RETURN]),
        }
    }

    fn frontend(self, traffic: Traffic) -> Expr {
        if self == Choice::Tag { original_frontend(traffic.kind) } else { frontend(traffic.kind) }
    }

    /// Nothing of the destination counts, because a NodePort's address differs from node to node.
    fn client(self, key: HashKey) -> Box<Expr> {
        let source =
            if self == Choice::Tag { Expr::Original(Source) } else { Expr::Header(Source) };
        Box::new(if key == HashKey::Flow { source.and(Expr::SourcePort) } else { source })
    }
}

impl Builder<'_> {
    /// The rule that runs the schedulers of this traffic, if it has any.
    pub(super) fn schedule(&mut self, traffic: Traffic, choice: Choice) -> Option<Rule> {
        let (set, frontend) =
            (|role| SetId::Scheduled(traffic, choice, role), choice.frontend(traffic));
        let mut rules = Vec::new();
        if let Some((has_pick, found)) = self.picked(traffic, &frontend, set(Role::Offers)) {
            rules.extend(match choice {
                Choice::Backend => {
                    Some(rule([has_pick, Statement::CountedDnat(found, pick_counter())]))
                }
                Choice::Tag => {
                    let take = Statement::Rewrite(Destination, found);
                    Some(rule([has_pick, take, Statement::Use(pick_counter()), RETURN]))
                }
                Choice::PriorityTag => None,
            });
        }
        if self.use_counts.uses(set(Role::Rotations)) {
            rules
                .push(rule([Statement::VerdictMap(frontend.clone(), set(Role::Rotations).name())]));
        }
        for key in [HashKey::Source, HashKey::Flow] {
            if self.use_counts.uses(set(Role::Hashed(key))) {
                let is_hashed = Statement::In(frontend.clone(), set(Role::Hashed(key)).name());
                rules.push(rule([is_hashed, goto(self.hash(traffic, choice, key))]));
            }
        }
        let name = format_smolstr!("{traffic}{choice}-schedulers");
        (!rules.is_empty()).then(|| rule([jump(self.add(name, rules))]))
    }

    /// Tries each lookup of the hash tables, and then a plain hash over the slots. That has a chain
    /// of its own, so that a new size class does not rewrite all the lookups.
    fn hash(&mut self, traffic: Traffic, choice: Choice, key: HashKey) -> SmolStr {
        let (set, frontend) =
            (|role| SetId::Scheduled(traffic, choice, role), choice.frontend(traffic));
        let take = |role, index| choice.take(frontend.and(index).lookup(set(role).name()));
        let hash = |modulus, seed| Expr::Hash { of: choice.client(key), modulus, seed };
        let name = set(Role::Hashed(key)).name();

        // For a packet that was in these chains while its frontend's size changed.
        let first_slot = take(Role::Slots, Expr::Constant(0));
        let mut rest = Vec::new();
        for class @ SizeClass(limit) in
            self.use_counts.numbers(set(Role::SlotCounts)).map(SizeClass)
        {
            let Rule(mut statements) = if class.is_exact() {
                take(Role::Slots, hash(limit, 0))
            } else {
                let tries = class.moduli().zip(FIRST_CLASS_SEED..);
                let tries = tries.map(|(modulus, seed)| take(Role::Slots, hash(modulus, seed)));
                let tries = tries.chain([first_slot.clone()]).collect();
                rule([goto(self.add(format_smolstr!("{name}-to-{limit}"), tries))])
            };
            let sized = frontend.and(Expr::Constant(limit));
            statements.insert(0, Statement::In(sized, set(Role::SlotCounts).name()));
            rest.push(Rule(statements));
        }
        rest.push(first_slot);
        let rest = self.add(format_smolstr!("{name}-rest"), rest);

        let lookups = HashTable::lookups()
            .filter(|(table, _)| self.use_counts.uses(set(Role::Table(*table))))
            .map(|(table, seed)| take(Role::Table(table), hash(table.length, seed)));
        let rules = lookups.chain([rule([goto(rest)])]).collect();
        self.add(name, rules)
    }
}
