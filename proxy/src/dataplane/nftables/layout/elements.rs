//! The elements that stand for a route.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use itertools::Itertools;
use rustc_hash::FxHashMap;
use smol_str::{SmolStr, format_smolstr};

use super::excerpt::Excerpt;
use super::rotations::RotationId;
use super::sets::{Choice, HashKey, KeyKind, Role, SHARD_MASK, SetId, Tags, Traffic};
use super::size::SizeClass;
use super::values::{chosen, entry, hashed, member, priority_tag, tag, target, words};
use crate::dataplane::nftables::model::{Data, Element, PackedFields};
use crate::net::Family;
use crate::plan::{Action, Frontend, HashTable, Masquerade, Pool, Route, Scheduler};

/// What one route puts into one set.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RouteElements<'a> {
    pub set: SetId,
    frontend: &'a Frontend,
    route: &'a Route,
}

/// How the slots differ between an old pool and a new one, which several frontends and sets share.
#[derive(Default)]
pub(crate) struct ChangedSlots(FxHashMap<[*const Pool; 2], [Excerpt; 2]>);

impl ChangedSlots {
    fn between(&mut self, old: &Pool, new: &Pool) -> &[Excerpt; 2] {
        let known = self.0.entry([old, new].map(std::ptr::from_ref));
        known.or_insert_with(|| Excerpt::differing(old, new))
    }
}

/// One entry for each set in which the route has elements.
pub(crate) fn route_elements<'a>(
    frontend: &'a Frontend,
    route: &'a Route,
    tags: Tags,
) -> Vec<RouteElements<'a>> {
    let kind = KeyKind::of(frontend);
    let mut sets = vec![SetId::Frontends(kind)];
    if let Some(ranges) = &route.allowed_sources {
        sets.push(SetId::Restricted(kind));
        let lengths = ranges.iter().map(|range| range.prefix_len()).unique();
        sets.extend(lengths.map(|length| SetId::Sources(kind, length)));
    }
    if route.masquerade != Masquerade::Never {
        sets.push(SetId::Masqueraded(kind, route.masquerade));
    }
    if route.direct.is_some() {
        sets.push(SetId::Direct);
    }
    if route.outside.is_some() {
        sets.push(SetId::Local(kind));
    }
    for (outside, action) in [(false, Some(&route.action)), (true, route.outside.as_ref())] {
        let traffic = Traffic { kind, outside };
        match action {
            Some(Action::Forward(pool)) => {
                let choice = Choice::of(route, tags);
                sets.extend(affinity_sets(traffic, choice));
                add_pick_sets(&mut sets, frontend, pool, traffic, choice);
            }
            Some(Action::Reject) => sets.push(SetId::Rejected(kind)),
            // A connection that finds no backend is dropped.
            Some(Action::Drop) | None => {}
        }
    }
    sets.into_iter().map(|set| RouteElements { set, frontend, route }).collect()
}

fn affinity_sets(traffic: Traffic, choice: Choice) -> impl Iterator<Item = SetId> {
    let sets = match choice {
        Choice::Backend => None,
        Choice::Tag => {
            Some([SetId::Affinity, SetId::Timeouts, SetId::Tagged].map(|it| it(traffic)))
        }
        Choice::PriorityTag => {
            Some([SetId::Timeouts(traffic), SetId::PriorityTagged(traffic), SetId::FrontendPins])
        }
    };
    sets.into_iter().flatten()
}

fn add_pick_sets(
    sets: &mut Vec<SetId>,
    frontend: &Frontend,
    pool: &Pool,
    traffic: Traffic,
    choice: Choice,
) {
    let set = |role| SetId::Scheduled(traffic, choice, role);
    let hashed = |key| {
        let roles = [Role::Hashed(key), Role::Slots, Role::SlotCounts];
        roles.into_iter().chain(HashTable::of(pool).map(Role::Table)).map(set)
    };
    sets.extend(RotationId::of(pool, choice).map(RotationId::turns));
    match pool.balancing.scheduler {
        Scheduler::RoundRobin => sets.push(set(Role::Rotations)),
        Scheduler::LeastConnections => sets.extend([Role::Rotations, Role::Offers].map(set)),
        Scheduler::SourceHash => sets.extend(hashed(HashKey::Source)),
        Scheduler::FlowHash => sets.extend(hashed(HashKey::Flow)),
        Scheduler::Default | Scheduler::Random => {
            let is_large = !SizeClass::of(pool.slots().len()).is_exact();
            sets.extend(is_large.then_some(SetId::Sizes(traffic)));
            sets.push(match choice {
                Choice::Backend => {
                    SetId::Backends(traffic, (traffic == Traffic::MAIN).then(|| shard(frontend.ip)))
                }
                Choice::Tag => SetId::Candidates(traffic),
                Choice::PriorityTag => SetId::PriorityCandidates(traffic),
            });
        }
    }
}

impl RouteElements<'_> {
    /// The optional rule that these elements need, as `UseCounts` identifies it.
    pub(super) fn optional_rule(&self) -> Option<(SetId, u32)> {
        let number = match self.set {
            SetId::Backends(traffic, _)
            | SetId::Candidates(traffic)
            | SetId::PriorityCandidates(traffic)
            | SetId::Scheduled(traffic, _, Role::SlotCounts) => self.size(traffic),
            SetId::Timeouts(_) => self.timeout(),
            SetId::Sources(..) | SetId::Sizes(_) | SetId::Affinity(_) | SetId::Tagged(_) => 0,
            SetId::FrontendPins | SetId::PriorityTagged(_) | SetId::Direct => 0,
            SetId::Scheduled(..) | SetId::Turns(..) => 0,
            _ => return None,
        };
        Some((self.set, number))
    }

    pub(crate) fn append_to(&self, elements: &mut Vec<Element>) {
        let slots = self.followed_pool().map(|pool| Excerpt::whole(pool.slots()));
        self.append_for(&slots.unwrap_or_default(), elements);
    }

    /// The elements of this and of `new`, in the same set. Some that both have may be left out.
    pub(crate) fn beside(&self, new: &Self, changed: &mut ChangedSlots) -> [Vec<Element>; 2] {
        let (mut before, mut after) = (Vec::new(), Vec::new());
        if let Some((old_pool, new_pool)) = self.followed_pool().zip(new.followed_pool()) {
            let [old_slots, new_slots] = changed.between(old_pool, new_pool);
            self.append_for(old_slots, &mut before);
            new.append_for(new_slots, &mut after);
        } else {
            self.append_to(&mut before);
            new.append_to(&mut after);
        }
        [before, after]
    }

    /// The pool, if each of these elements follows from the slots at one of its addresses.
    fn followed_pool(&self) -> Option<&Pool> {
        match self.set {
            SetId::Backends(traffic, _)
            | SetId::Candidates(traffic)
            | SetId::PriorityCandidates(traffic)
            | SetId::Tagged(traffic)
            | SetId::Scheduled(traffic, _, Role::Offers | Role::Slots) => {
                self.action(traffic).pool()
            }
            _ => None,
        }
    }

    /// `slots` are of the followed pool.
    fn append_for(&self, slots: &Excerpt, elements: &mut Vec<Element>) {
        let Frontend { ip, port, protocol } = *self.frontend;
        let key = if self.frontend.is_node_port() { PackedFields::EMPTY } else { words(ip) };
        let key = key.protocol(protocol).port(port);
        match self.set {
            SetId::Sources(_, length) => {
                let ranges = self.route.allowed_sources.iter().flat_map(|ranges| ranges.iter());
                let ranges = ranges.filter(|range| range.prefix_len() == length);
                elements.extend(ranges.map(|range| member(key.address(range.network()))));
            }
            SetId::Backends(..) => slot_entries(key, slots, Choice::Backend, elements),
            SetId::Affinity(_) => {
                let name = format!("{}/{protocol}", self.route.service);
                elements.push(entry(key, words(hashed(&name, Family::of(ip)))));
            }
            SetId::Sizes(traffic) => elements.push(member(key.number(self.size(traffic)))),
            SetId::Timeouts(_) => elements.push(member(key.number(self.timeout()))),
            SetId::Candidates(_) => slot_entries(key, slots, Choice::Tag, elements),
            SetId::Tagged(_) => {
                let sorted = slots.backends();
                let backends =
                    sorted.iter().map(|to| (tag(to, &sorted), to)).unique_by(|(tag, _)| *tag);
                elements.extend(backends.map(|(tag, to)| entry(key.address(tag), target(to))));
            }
            SetId::PriorityCandidates(_) => slot_entries(key, slots, Choice::PriorityTag, elements),
            SetId::PriorityTagged(traffic) => {
                let sorted = self.action(traffic).sorted_backends();
                let backends = sorted.iter().unique_by(|to| priority_tag(to));
                elements.extend(backends.map(|to| entry(key.number(priority_tag(to)), target(to))));
            }
            SetId::Direct => {
                let members = self.route.direct.iter().flat_map(|direct| &direct.members);
                let local = members.filter(|member| member.is_local);
                elements.extend(local.map(|it| entry(key.number(it.id), target(&it.backend))));
            }
            SetId::Scheduled(traffic, choice, role) => {
                let Some(pool) = self.action(traffic).pool() else { return };
                match role {
                    Role::Rotations => elements.extend(
                        RotationId::of(pool, choice)
                            .map(|id| Element { key, data: Data::Jump(id.chain_name()) }),
                    ),
                    Role::Offers | Role::Slots => slot_entries(key, slots, choice, elements),
                    Role::Hashed(_) => elements.push(member(key)),
                    Role::Table(table) => {
                        let slots = Excerpt::whole(pool.slots());
                        let (value, entries) = (chosen(&slots, choice), table.entries(pool));
                        elements.extend(entries.map(|(at, to)| entry(key.number(at), value(&to))));
                    }
                    Role::SlotCounts => elements.push(member(key.number(self.size(traffic)))),
                }
            }
            // Packets fill the one, and the other's elements belong to pools.
            SetId::FrontendPins | SetId::Turns(..) => {}
            _ => elements.push(member(key)),
        }
    }

    fn size(&self, traffic: Traffic) -> u32 {
        SizeClass::of(self.action(traffic).backends().len()).0
    }

    fn action(&self, traffic: Traffic) -> &Action {
        let outside = self.route.outside.as_ref().filter(|_| traffic.outside);
        outside.unwrap_or(&self.route.action)
    }

    fn timeout(&self) -> u32 {
        self.route.affinity.map_or(0, u32::from)
    }
}

fn slot_entries(key: PackedFields, slots: &Excerpt, choice: Choice, elements: &mut Vec<Element>) {
    let value = chosen(slots, choice);
    elements.extend(slots.slots().map(|(slot, to)| entry(key.number(slot), value(&to))));
}

fn shard(address: IpAddr) -> u8 {
    let last = match address {
        IpAddr::V4(ip) => ip.octets()[3],
        IpAddr::V6(ip) => ip.octets()[15],
    };
    last & SHARD_MASK
}

/// The address that is all zeros but for its last byte.
pub(super) fn ending_in(byte: u8, family: Family) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::from_bits(byte.into()).into(),
        Family::V6 => Ipv6Addr::from_bits(byte.into()).into(),
    }
}

pub(super) fn shard_chain(shard: u8) -> SmolStr {
    format_smolstr!("{}-pick-{shard}", Traffic::MAIN)
}

/// The element that leads to `set`, if that is a shard.
pub(super) fn shard_entry(set: SetId, family: Family) -> Option<Element> {
    let SetId::Backends(_, Some(shard)) = set else { return None };
    Some(Element { key: words(ending_in(shard, family)), data: Data::Jump(shard_chain(shard)) })
}

pub(crate) fn address(address: IpAddr) -> Element {
    member(words(address))
}

pub(crate) fn hairpin(backend: IpAddr) -> Element {
    member(words(backend).address(backend))
}
