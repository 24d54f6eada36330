//! Carries pins over from `recent` lists, shunt's or kube-proxy's, to the sets.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use itertools::{Itertools, iproduct};
use rustc_hash::FxHashSet;

use super::sets::{Pin, Visit};
use super::{Assignment, Numbers};
use crate::dataplane::xtables::syntax::pin_list;
use crate::net::Family;
use crate::plan::{Frontend, Plan};

pub(super) const FOLDER: &str = "/proc/thread-self/net/xt_recent";

/// The frontends that are moving to the sets and have lists.
pub(super) struct Migration<'a> {
    frontends: Vec<Moving<'a>>,
    copied: FxHashSet<Visit>,
}

struct Moving<'a> {
    /// What a client may have dialled.
    addresses: Vec<Frontend>,
    numbers: &'a Numbers,
    /// Each with its backend's number.
    lists: Vec<(PathBuf, u32)>,
}

impl<'a> Migration<'a> {
    pub(super) fn of(
        plan: &Plan,
        family: Family,
        old: &Assignment,
        new: &'a Assignment,
    ) -> Result<Migration<'a>> {
        let mut migration = Migration { frontends: Vec::new(), copied: FxHashSet::default() };
        let mut arriving = new.iter().filter(|(at, _)| old.get(at).is_none()).peekable();
        let existing = if arriving.peek().is_some() { names()? } else { FxHashSet::default() };
        for (frontend, numbers) in arriving.take_while(|_| !existing.is_empty()) {
            let Some(route) = plan.routes.get(frontend) else { continue };
            let lists = numbers.iter().filter_map(|(backend, number)| {
                let name = pin_list(&route.service, frontend.protocol, &backend);
                existing.contains(&name).then(|| (Path::new(FOLDER).join(name), number))
            });
            let (addresses, lists) = (addresses(plan, family, frontend), lists.collect_vec());
            if !lists.is_empty() {
                migration.frontends.push(Moving { addresses, numbers, lists });
            }
        }
        Ok(migration)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.frontends.is_empty()
    }

    /// The pins that no earlier call has returned. A list counts time in ticks of an unknown length,
    /// so each gets its whole timeout anew.
    pub(super) fn new_pins(&mut self) -> Vec<Pin> {
        let mut pins = Vec::new();
        for Moving { addresses, numbers, lists } in &self.frontends {
            let mut entries = Vec::new();
            for (path, number) in lists {
                // A list goes with its last rule, at any moment.
                let list = fs::read_to_string(path).unwrap_or_default();
                entries.extend(list.lines().filter_map(parse).map(|entry| (entry, *number)));
            }
            // An expired entry may linger in the list of the client's earlier backend.
            entries.sort_unstable_by_key(|((_, last_seen), _)| Reverse(*last_seen));
            for (((client, _), number), dialled) in iproduct!(entries, addresses) {
                let visit = Visit { client, dialled: *dialled };
                if Family::of(client) == dialled.family() && self.copied.insert(visit) {
                    pins.push(Pin { visit, number, seconds: numbers.seconds });
                }
            }
        }
        pins
    }
}

pub(super) fn names() -> Result<FxHashSet<String>> {
    match fs::read_dir(FOLDER) {
        Ok(files) => {
            Ok(files.flatten().filter_map(|it| it.file_name().into_string().ok()).collect())
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(FxHashSet::default()),
        Err(error) => Err(error).context("cannot read /proc/net/xt_recent"),
    }
}

fn addresses(plan: &Plan, family: Family, frontend: &Frontend) -> Vec<Frontend> {
    let Some(node) = plan.families.get(&family).filter(|_| frontend.is_node_port()) else {
        return vec![*frontend];
    };
    let localhost = node.localhost_node_ports.map(|_| Ipv4Addr::LOCALHOST.into());
    let own = node.node_port_addresses.iter().copied().chain(localhost);
    own.map(|ip| Frontend { ip, ..*frontend }).filter(|it| !plan.routes.contains_key(it)).collect()
}

/// The client and the time in `src=10.0.0.1 ttl: 64 last_seen: 4295 oldest_pkt: 1 4295`.
fn parse(line: &str) -> Option<(IpAddr, u64)> {
    let mut words = line.strip_prefix("src=")?.split(' ');
    let client = words.next()?.parse().ok()?;
    Some((client, words.skip_while(|word| *word != "last_seen:").nth(1)?.parse().ok()?))
}
