//! The chains of one frontend.
//!
//! The nat table cannot refuse a packet. It accepts one untranslated, and the filter table
//! refuses what reaches it without the mark of a translated connection.

use std::num::NonZeroU32;

use smol_str::SmolStr;

use super::fixed::marking_chain_name;
use super::key::{Key, Prefix};
use super::spelling::{self, FROM_NODE, by_chance, chain_name, comment, recent, translate_to};
use crate::dataplane::xtables::Chain;
use crate::plan::{Action, Backend, Frontend, PodMatch, Route};

/// More backends than this are split by address prefix: a packet then meets few rules, and a
/// backend that comes or goes changes few.
const BACKENDS_IN_A_CHAIN: usize = 32;
const MOST_SPLITS: u8 = 3;

pub(super) fn entry_name(key: Key) -> SmolStr {
    chain_name("KUBE-SVC-", key.bytes())
}

pub(super) fn refusal_name(key: Key) -> SmolStr {
    chain_name("SHUNT-NO-", key.bytes())
}

pub(super) fn refuses_any(route: &Route) -> bool {
    let mut actions = route.outside.iter().chain([&route.action]);
    route.allowed_sources.is_some() || actions.any(|action| action.backends().is_empty())
}

pub(super) fn filter_chain(frontend: &Frontend, route: &Route, visit: &mut dyn FnMut(Chain)) {
    if !refuses_any(route) {
        return;
    }
    let mut chain = Chain::new(refusal_name(frontend.into()));
    let (comment, reject) = (comment(&route.service), spelling::reject(frontend.family()));
    match (&route.action, &route.allowed_sources) {
        (Action::Reject, None) => chain.push(format_args!("{comment}{reject}")),
        (action, ranges) => {
            if let (Action::Reject, Some(ranges)) = (action, ranges) {
                for range in ranges.iter() {
                    chain.push(format_args!("{}{reject}", spelling::from(*range)));
                }
            }
            chain.push(format_args!("{comment}-j DROP"));
        }
    }
    visit(chain);
}

pub(super) fn nat_chains(
    frontend: &Frontend,
    route: &Route,
    pods: Option<&PodMatch>,
    visit: &mut dyn FnMut(Chain),
) {
    let key = Key::from(frontend);
    let mut compiler = Compiler { frontend, route, visit };
    let mut chain = Chain::new(entry_name(key));
    if let Some(ranges) = &route.allowed_sources {
        let admitted = Chain::new(chain_name("KUBE-FW-", key.bytes()));
        for range in ranges.iter() {
            chain.push(format_args!("{}-g {}", spelling::from(*range), admitted.name));
        }
        compiler.by_client(admitted, pods);
        compiler.act(chain, &Action::Drop);
    } else {
        compiler.by_client(chain, pods);
    }
}

/// Ends `chain` with the rules that send a connection to a backend of the route's own action.
pub(crate) fn translation_chains(
    frontend: &Frontend,
    route: &Route,
    chain: Chain,
    visit: &mut dyn FnMut(Chain),
) {
    Compiler { frontend, route, visit }.translate(chain, route.action.backends());
}

/// Each method ends the chain that it is given, and hands it to `visit` after those below it.
struct Compiler<'a> {
    frontend: &'a Frontend,
    route: &'a Route,
    visit: &'a mut dyn FnMut(Chain),
}

impl Compiler<'_> {
    fn by_client(&mut self, mut chain: Chain, pods: Option<&PodMatch>) {
        let Some(outside) = &self.route.outside else { return self.act(chain, &self.route.action) };
        let inside = chain_name("KUBE-SVC-IN-", Key::from(self.frontend).bytes());
        if let Some(pods) = pods {
            chain.push(format_args!("{}-g {inside}", spelling::from_pod(pods)));
        }
        chain.push(format_args!("{FROM_NODE}-g {inside}"));
        self.act(Chain::new(inside), &self.route.action);
        self.act(chain, outside);
    }

    fn act(&mut self, mut chain: Chain, action: &Action) {
        let comment = comment(&self.route.service);
        let Action::Forward(backends) = action else {
            return (self.visit)(chain.with(format_args!("{comment}-j ACCEPT")));
        };
        chain.push(format_args!("{comment}-j {}", marking_chain_name(self.route.masquerade)));
        self.translate(chain, backends);
    }

    fn translate(&mut self, mut chain: Chain, backends: &[Backend]) {
        if let Some(seconds) = self.route.affinity {
            self.follow_pins(&mut chain, backends, seconds);
        }
        let owner = chain.name.clone();
        self.pick(chain, &owner, backends, MOST_SPLITS);
    }

    fn follow_pins(&self, chain: &mut Chain, backends: &[Backend], seconds: NonZeroU32) {
        let Frontend { protocol, .. } = self.frontend;
        let renew = format!("--update --seconds {seconds} --reap");
        for backend in backends {
            let list = spelling::pin_list(&self.route.service, *protocol, backend);
            let pinned = recent(&renew, &list, self.frontend.family());
            chain.push(format_args!("-p {protocol} {pinned}{}", translate_to(backend)));
        }
    }

    /// Gives each of `backends` an even chance.
    fn pick(&mut self, mut chain: Chain, owner: &str, backends: &[Backend], splits_left: u8) {
        let protocol = self.frontend.protocol;
        let key = |backend: &Backend| Key::new(backend.ip, protocol, backend.port);
        let span =
            |group: &[Backend]| Prefix::shared_by(key(&group[0]), key(&group[group.len() - 1]));
        let split =
            (backends.len() > BACKENDS_IN_A_CHAIN && splits_left > 0).then(|| span(backends));
        let together = |one: &Backend, next: &Backend| {
            split.is_some_and(|all| all.part_with(key(one)) == all.part_with(key(next)))
        };
        let mut remaining = backends.len();
        for group in backends.chunk_by(together) {
            let chance = by_chance(group.len(), remaining);
            remaining -= group.len();
            match (group, self.route.affinity) {
                ([backend], None) => {
                    chain.push(format_args!("-p {protocol} {chance}{}", translate_to(backend)));
                }
                ([backend], Some(_)) => {
                    let list = spelling::pin_list(&self.route.service, protocol, backend);
                    let pin = recent("--set", &list, self.frontend.family());
                    chain
                        .push(format_args!("-p {protocol} {chance}{pin}{}", translate_to(backend)));
                }
                _ => {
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
