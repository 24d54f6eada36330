//! The chains that keep pins in sets, and how to read the backends' numbers back from them. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::net::SocketAddr;
use std::num::NonZeroU32;

use itertools::{Itertools, iproduct};
use rustc_hash::FxHashMap;
use smol_str::{SmolStr, format_smolstr};

use super::sets::{number_of, set_name};
use super::{Assignment, Numbers, block_of};
use crate::dataplane::xtables::key::Key;
use crate::dataplane::xtables::syntax::{chain_name, translate_to};
use crate::dataplane::xtables::{Chain, dnat};
use crate::net::Family;
use crate::plan::{Backend, Frontend, Plan, Pool};

const FOLLOW_PREFIX: &str = "KUBE-SVC-ON-";
/// The client, and the port and address that it dialled.
const KEY: &str = "src,dst,dst";
/// The kernel's jump stack has room for no more, between the two levels that pins take.
const MAX_SPLITS: u8 = 1;

/// Completes `chain`: it follows the client's pin, or else makes one and follows that.
/// `is_outside` tells a frontend's two pools apart.
pub(in super::super) fn pool_chains(
    frontend: &Frontend,
    is_outside: bool,
    pool: &Pool,
    numbers: &Numbers,
    mut chain: Chain,
    visit: &mut dyn FnMut(Chain),
) {
    let (family, protocol, seconds) = (frontend.family(), frontend.protocol, numbers.seconds);
    let backends = pool.sorted_backends();
    let numbered = backends.iter().filter_map(|backend| Some((numbers.of(backend)?, backend)));
    let mut follow = Chain::new(follow_name(frontend, is_outside));
    for (block, members) in &numbered.sorted_unstable().chunk_by(|it| block_of(it.0).start) {
        follow.push(format_args!("-j {}", renew_name(seconds, block)));
        for (number, backend) in members {
            let (set, target) = (set_name(family, number), translate_to(backend));
            follow.push(format_args!("-p {protocol} -m set --match-set {set} {KEY} {target}"));
        }
    }

    let pick = Chain::new(chain_name("KUBE-SVC-OF-", follow.name.as_bytes()));
    for step in [&follow, &pick, &follow] {
        chain.push(format_args!("-j {}", step.name));
    }
    // Reached only if the set had no room for the pin.
    if let Some(backend) = backends.first() {
        chain.push(format_args!("-p {protocol} {}", translate_to(backend)));
    }
    let pin = |chain: &mut Chain, condition: &dyn Display, backend: &Backend| {
        if let Some(number) = numbers.of(backend) {
            chain.push(format_args!("{condition}-g {}", pin_name(seconds, number)));
        }
    };
    visit(follow);
    dnat::spread(frontend, pool, pool.balancing.scheduler, pick, MAX_SPLITS, &pin, visit);
    visit(chain);
}

/// The chains that write to the sets. Frontends with the same timeout share them, because a rule
/// that names a set takes the tools several times as long as another.
pub(in super::super) fn shared_chains(assignment: &Assignment, family: Family) -> Vec<Chain> {
    let blocks = assignment.in_use().map(|(seconds, number)| (seconds, block_of(number).start));
    let mut chains = Vec::new();
    for (seconds, block) in blocks.dedup().collect::<BTreeSet<_>>() {
        let mut renew = Chain::new(renew_name(seconds, block));
        for number in block_of(block) {
            let set = set_name(family, number);
            let add = format!("-j SET --add-set {set} {KEY} --exist --timeout {seconds}");
            renew.push(format_args!("-m set --match-set {set} {KEY} {add}"));
            chains.push(Chain::new(pin_name(seconds, number)).with(add));
        }
        chains.push(renew);
    }
    chains
}

pub(super) fn is_follow_chain(name: &str) -> bool {
    name.starts_with(FOLLOW_PREFIX)
}

fn follow_name(frontend: &Frontend, is_outside: bool) -> SmolStr {
    chain_name(FOLLOW_PREFIX, &[Key::from(frontend).bytes(), &[is_outside.into()][..]].concat())
}

fn pin_name(seconds: NonZeroU32, number: u32) -> SmolStr {
    format_smolstr!("KUBE-SVC-PIN-{seconds}-{number}")
}

fn renew_name(seconds: NonZeroU32, block: u32) -> SmolStr {
    format_smolstr!("KUBE-SVC-RENEW-{seconds}-{block}")
}

/// Collects the numbers in the lines of `iptables -S`, for the planned frontends with affinity.
pub(super) struct NumberReader {
    family: Family,
    by_chain: FxHashMap<SmolStr, Frontend>,
    pub found: BTreeMap<Frontend, Vec<(Backend, u32)>>,
}

impl NumberReader {
    pub(super) fn new(plan: &Plan, family: Family) -> NumberReader {
        let frontends = plan.routes_of(family).filter(|(_, route)| route.affinity.is_some());
        let by_chain = iproduct!(frontends, [false, true])
            .map(|((frontend, _), is_outside)| (follow_name(frontend, is_outside), *frontend));
        NumberReader { family, by_chain: by_chain.collect(), found: BTreeMap::new() }
    }

    pub(super) fn read_line(&mut self, line: &str) {
        if let Some((frontend, claim)) = self.parse(line) {
            self.found.entry(frontend).or_default().push(claim);
        }
    }

    fn parse(&self, line: &str) -> Option<(Frontend, (Backend, u32))> {
        let (chain, rule) = line.strip_prefix("-A ")?.split_once(' ')?;
        let frontend = *self.by_chain.get(chain)?;
        let after = |option| rule.split(' ').skip_while(|word| *word != option).nth(1);
        let number = number_of(self.family, after("--match-set")?)?;
        let target: SocketAddr = after("--to-destination")?.parse().ok()?;
        Some((frontend, (Backend { ip: target.ip(), port: target.port() }, number)))
    }
}
