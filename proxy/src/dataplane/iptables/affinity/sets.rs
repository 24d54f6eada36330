//! The numbered ipsets in the kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{Display, from_fn};
use std::net::IpAddr;
use std::num::NonZeroU32;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::block_of;
use crate::dataplane::xtables::{all_of, has_match};
use crate::kernel::ipset::{self, Command, Sets, data};
use crate::kernel::netlink::{Attributes, Batch};
use crate::net::Family;
use crate::plan::{Frontend, Plan};

const KIND: ipset::Kind = ("hash:ip,port,ip", 1);
/// Every pin has a timeout of its own. This one only sets how often expired pins are freed.
const DEFAULT_SECONDS: u32 = 180;
/// Bounds a batch's memory, and that of its errors.
const REQUESTS_PER_SEND: usize = 512;

/// A client, and what it dialled: for a NodePort, an address of the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Visit {
    pub client: IpAddr,
    pub dialled: Frontend,
}

pub(super) struct Pin {
    pub visit: Visit,
    pub number: u32,
    pub seconds: NonZeroU32,
}

/// Not in capitals, which would make it one of ipvs mode's.
fn prefix(family: Family) -> &'static str {
    match family {
        Family::V4 => "shunt-pins4-",
        Family::V6 => "shunt-pins6-",
    }
}

pub(super) fn set_name(family: Family, number: u32) -> impl Display {
    from_fn(move |f| write!(f, "{}{number}", prefix(family)))
}

/// The kernel numbers its sets with 16 bits, so no higher one is ours.
pub(super) fn number_of(family: Family, set: &str) -> Option<u32> {
    set.strip_prefix(prefix(family))?.parse::<u16>().ok().map(u32::from)
}

/// A packet cannot make a set grow, and a bucket holds 12 pins. Low numbers get the most buckets,
/// since every frontend has them.
fn buckets(number: u32) -> u32 {
    (32_768 / (number + 1)).next_power_of_two().max(256)
}

pub(super) fn are_supported(family: Family) -> bool {
    // Only nftables can be asked for a match. Without it even `recent` seems to be missing.
    // One module serves both families, but the revision that is asked for exists only for IPv4.
    let has_set_match = has_match(Family::V4, "set") || !has_match(Family::V4, "recent");
    has_set_match && Sets::open().is_ok_and(|mut sets| sets.has_kind(KIND, family))
}

pub(super) fn existing(family: Family) -> Result<BTreeSet<u32>> {
    // A kernel without nfnetlink has no sets.
    let Ok(mut sets) = Sets::open() else { return Ok(BTreeSet::new()) };
    let names = sets.names().context("cannot list the ipsets")?;
    Ok(names.iter().flatten().filter_map(|name| number_of(family, name)).collect())
}

/// Call it once no rule refers to the sets.
pub(crate) fn remove_all() -> Result<()> {
    all_of(Family::ALL.map(|family| remove_from(family, 0)))
}

pub(super) fn remove_from(family: Family, first: u32) -> Result<()> {
    let spare = existing(family)?.split_off(&first);
    if spare.is_empty() {
        return Ok(());
    }
    let mut sets = Sets::open()?;
    spare.iter().try_for_each(|number| sets.destroy(&set_name(family, *number).to_string()))
}

pub(super) struct PinSets {
    family: Family,
    sets: Sets,
}

impl PinSets {
    pub(super) fn open(family: Family) -> Result<PinSets> {
        Ok(PinSets { family, sets: Sets::open().context("cannot reach ipset")? })
    }

    /// Makes the sets that `fresh` numbers need, and deletes the pins to the backends that had
    /// those numbers before.
    pub(super) fn prepare(
        &mut self,
        plan: &Plan,
        fresh: &BTreeMap<u32, BTreeSet<Frontend>>,
    ) -> Result<()> {
        let (family, existing) = (self.family, existing(self.family)?);
        let needed = fresh.keys().map(|number| block_of(*number)).dedup().flatten();
        let missing = needed.filter(|number| !existing.contains(number)).collect_vec();
        self.send(&missing, |batch, number| {
            let options = [(data::BUCKETS, buckets(*number)), (data::TIMEOUT, DEFAULT_SECONDS)];
            let name = set_name(family, *number).to_string();
            ipset::push_create(batch, &name, KIND, family, &options);
        })
        .context("cannot create an ipset for affinity")?;

        for (number, frontends) in fresh.iter().filter(|(number, _)| existing.contains(number)) {
            let is_stale = |Visit { dialled, .. }: &Visit| {
                let node_port = Frontend::node_port(family, dialled.port, dialled.protocol);
                frontends.contains(dialled)
                    || frontends.contains(&node_port) && !plan.routes.contains_key(dialled)
            };
            let name = set_name(family, *number).to_string();
            let stale = self.sets.list(&name, |member| parse(member, family).filter(is_stale));
            let stale = stale.with_context(|| format!("cannot list ipset {name}"))?;
            self.send(&stale, |batch, visit| {
                ipset::push_member(batch, Command::Delete, &name, |nest| put(nest, visit));
            })
            .with_context(|| format!("cannot delete from ipset {name}"))?;
        }
        Ok(())
    }

    pub(super) fn add(&mut self, pins: &[Pin]) -> Result<()> {
        let family = self.family;
        self.send(pins, |batch, Pin { visit, number, seconds }| {
            let name = set_name(family, *number).to_string();
            ipset::push_member(batch, Command::Add, &name, |nest| {
                put(nest, visit);
                ipset::put_number(nest, data::TIMEOUT, seconds.get());
            });
        })
        .context("cannot add affinity pins to an ipset")
    }

    fn send<T>(&mut self, items: &[T], push: impl Fn(&mut Batch, &T)) -> Result<()> {
        for items in items.chunks(REQUESTS_PER_SEND) {
            let mut batch = Batch::default();
            items.iter().for_each(|item| push(&mut batch, item));
            if let Some(refusal) = self.sets.socket.execute(&batch)?.pop() {
                return Err(refusal.error.into());
            }
        }
        Ok(())
    }
}

fn put(nest: &mut Attributes<'_>, Visit { client, dialled }: &Visit) {
    ipset::put_ip(nest, data::IP, *client);
    ipset::put_port(nest, dialled.port, dialled.protocol);
    ipset::put_ip(nest, data::SECOND_IP, dialled.ip);
}

fn parse(member: &[u8], family: Family) -> Option<Visit> {
    let dialled = Frontend {
        ip: ipset::parse_ip(member, data::SECOND_IP, family)?,
        port: ipset::parse_port(member)?,
        protocol: ipset::parse_protocol(member)?,
    };
    Some(Visit { client: ipset::parse_ip(member, data::IP, family)?, dialled })
}
