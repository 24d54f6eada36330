//! The DNAT rules that send a connection to a member of a pool.

use std::fmt::Display;
use std::num::NonZeroU32;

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

/// Completes `chain`, and passes it to `visit` after the chains that it jumps to.
pub(crate) fn chains(
    frontend: &Frontend,
    route: &Route,
    pool: &Pool,
    scheduler: Scheduler,
    mut chain: Chain,
    visit: &mut dyn FnMut(Chain),
) {
    // iptables cannot look a slot up by its number, so only each backend's count of slots matters.
    let slots = pool.slots().iter().copied().sorted_unstable().collect_vec();
    let mut builder = Builder { frontend, route, visit };
    if let Some(seconds) = route.affinity {
        builder.follow_pins(&mut chain, &slots, seconds);
    }
    let owner = chain.name.clone();
    match scheduler {
        Scheduler::RoundRobin => builder.take_turns(chain, pool.slots()),
        _ => builder.pick(chain, &owner, &slots, MAX_SPLITS),
    }
}

struct Builder<'a> {
    frontend: &'a Frontend,
    route: &'a Route,
    visit: &'a mut dyn FnMut(Chain),
}

impl Builder<'_> {
    fn follow_pins(&self, chain: &mut Chain, slots: &[Backend], seconds: NonZeroU32) {
        let Frontend { protocol, .. } = self.frontend;
        let renew = format!("--update --seconds {seconds} --reap");
        for backend in slots.iter().dedup() {
            let list = pin_list(&self.route.service, *protocol, backend);
            let pinned = recent(&renew, &list, self.frontend.family());
            chain.push(format_args!("-p {protocol} {pinned}{}", translate_to(backend)));
        }
    }

    fn translate(&self, chain: &mut Chain, condition: impl Display, backend: &Backend) {
        let (protocol, target) = (self.frontend.protocol, translate_to(backend));
        if self.route.affinity.is_none() {
            return chain.push(format_args!("-p {protocol} {condition}{target}"));
        }
        let list = pin_list(&self.route.service, protocol, backend);
        let pin = recent("--set", &list, self.frontend.family());
        chain.push(format_args!("-p {protocol} {condition}{pin}{target}"));
    }

    /// Each rule takes one in so many of the connections that reach it. Branches must be of equal
    /// length, so the slots that are left over have rules of their own.
    fn take_turns(&mut self, mut chain: Chain, slots: &[Backend]) {
        let in_branches =
            if slots.len() > SLOTS_IN_A_CHAIN { slots.len() / BRANCHES * BRANCHES } else { 0 };
        let (branched, single) = slots.split_at(in_branches);
        for (before, backend) in single.iter().enumerate() {
            self.translate(&mut chain, every(slots.len() - before), backend);
        }
        for number in 0..BRANCHES.min(branched.len()) {
            let branch = Chain::new(chain_name(
                "KUBE-SVC-OF-",
                format!("{}/{number}", chain.name).as_bytes(),
            ));
            chain.push(format_args!("{}-g {}", every(BRANCHES - number), branch.name));
            // By stride, so that a slot stays in its branch when the table grows.
            let slots = branched.iter().copied().skip(number).step_by(BRANCHES);
            self.take_turns(branch, &slots.collect_vec());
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
                Ok(backend) => self.translate(&mut chain, chance, backend),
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
