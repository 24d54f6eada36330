//! The DNAT rules that send a connection to a member of a pool.

use std::fmt::Display;

use itertools::Itertools;

use super::Chain;
use super::key::{Key, Prefix};
use super::syntax::{chain_name, every, pin_list, probability, recent, translate_to};
use crate::plan::{Backend, Frontend, Pool, Route, Scheduler};

/// More slots than this are split by address prefix. A packet then passes few rules, and a backend
/// that comes or goes changes few.
const SLOTS_IN_A_CHAIN: usize = 32;
const MAX_SPLITS: u8 = 3;
/// The chains among which a long table is divided at each level, to take turns.
const BRANCHES: usize = 8;

/// Adds the rule that gives a backend the connections that meet a condition.
type Choose<'a> = &'a dyn Fn(&mut Chain, &dyn Display, &Backend);

/// Completes `chain`, and passes it to `visit` after the chains that it jumps to. Affinity's pins
/// are kept in a `recent` list for each backend.
pub(crate) fn chains(
    frontend: &Frontend,
    route: &Route,
    pool: &Pool,
    scheduler: Scheduler,
    mut chain: Chain,
    visit: &mut dyn FnMut(Chain),
) {
    let (family, protocol) = (frontend.family(), frontend.protocol);
    let list = |backend: &Backend| pin_list(&route.service, protocol, backend);
    if let Some(seconds) = route.affinity {
        let renew = format!("--update --seconds {seconds} --reap");
        for backend in pool.sorted_backends().iter() {
            let list = list(backend);
            let pinned = recent(&renew, &list, family);
            chain.push(format_args!("-p {protocol} {pinned}{}", translate_to(backend)));
        }
    }
    let translate = |chain: &mut Chain, condition: &dyn Display, backend: &Backend| {
        let target = translate_to(backend);
        if route.affinity.is_none() {
            return chain.push(format_args!("-p {protocol} {condition}{target}"));
        }
        let list = list(backend);
        let pin = recent("--set", &list, family);
        chain.push(format_args!("-p {protocol} {condition}{pin}{target}"));
    };
    spread(frontend, pool, scheduler, chain, MAX_SPLITS, &translate, visit);
}

/// Completes `chain` with a choice among the pool's slots, at most `splits` chains deep.
pub(crate) fn spread(
    frontend: &Frontend,
    pool: &Pool,
    scheduler: Scheduler,
    chain: Chain,
    splits: u8,
    choose: Choose<'_>,
    visit: &mut dyn FnMut(Chain),
) {
    let mut builder = Builder { frontend, choose, visit };
    if scheduler == Scheduler::RoundRobin {
        return builder.take_turns(chain, pool.slots(), splits);
    }
    // iptables cannot look a slot up by its number, so only each backend's count of slots matters.
    let slots = pool.slots().iter().copied().sorted_unstable().collect_vec();
    let owner = chain.name.clone();
    builder.pick(chain, &owner, &slots, splits);
}

struct Builder<'a> {
    frontend: &'a Frontend,
    choose: Choose<'a>,
    visit: &'a mut dyn FnMut(Chain),
}

impl Builder<'_> {
    /// Each rule takes one in so many of the connections that reach it. Branches must be of equal
    /// length, so the slots that are left over have rules of their own.
    fn take_turns(&mut self, mut chain: Chain, slots: &[Backend], splits_left: u8) {
        let splits = slots.len() > SLOTS_IN_A_CHAIN && splits_left > 0;
        let in_branches = if splits { slots.len() / BRANCHES * BRANCHES } else { 0 };
        let (branched, single) = slots.split_at(in_branches);
        for (before, backend) in single.iter().enumerate() {
            (self.choose)(&mut chain, &every(slots.len() - before), backend);
        }
        for number in 0..BRANCHES.min(branched.len()) {
            let branch = Chain::new(chain_name(
                "KUBE-SVC-OF-",
                format!("{}/{number}", chain.name).as_bytes(),
            ));
            chain.push(format_args!("{}-g {}", every(BRANCHES - number), branch.name));
            // By stride, so that a slot stays in its branch when the table grows.
            let slots = branched.iter().copied().skip(number).step_by(BRANCHES);
            self.take_turns(branch, &slots.collect_vec(), splits_left - 1);
        }
        (self.visit)(chain);
    }

    /// Gives each of the sorted `slots` an equal chance, with one rule for each backend.
    fn pick(&mut self, mut chain: Chain, owner: &str, slots: &[Backend], splits_left: u8) {
        let protocol = self.frontend.protocol;
        let key = |backend: &Backend| Key::new(backend.ip, protocol, backend.port);
        let span =
            |group: &[Backend]| Prefix::shared_by(key(&group[0]), key(&group[group.len() - 1]));
        let split = (slots.len() > SLOTS_IN_A_CHAIN && splits_left > 0).then(|| span(slots));
        let together = |one: &Backend, next: &Backend| {
            one == next
                || split.is_some_and(|all| all.part_with(key(one)) == all.part_with(key(next)))
        };
        let mut remaining = slots.len();
        for group in slots.chunk_by(together) {
            let chance = probability(group.len(), remaining);
            remaining -= group.len();
            match group.iter().all_equal_value() {
                Ok(backend) => (self.choose)(&mut chain, &chance, backend),
                Err(_) => {
                    let identity = [owner.as_bytes(), &span(group).identity()].concat();
                    let name = chain_name("KUBE-SVC-OF-", &identity);
                    chain.push(format_args!("{chance}-g {name}"));
                    self.pick(Chain::new(name), owner, group, splits_left - 1);
                }
            }
        }
        (self.visit)(chain);
    }
}
