//! Which of a Service port's endpoints may take new connections, and why not the others.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Backend, Failure, Member};
use crate::net::Family;
use crate::state::{Endpoint, Locality, ServicePort, Slice};

/// An endpoint that offers the port.
#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate<'a> {
    pub endpoint: &'a Endpoint,
    port: u16,
    /// The first 32 bits in which the candidates' addresses may differ, to sort by.
    prefix: u32,
}

impl Candidate<'_> {
    pub(super) fn backend(&self) -> Backend {
        Backend { ip: self.endpoint.ip, port: self.port }
    }
}

/// The slices' endpoints for one port, sorted. Of duplicates the readiest is kept, whatever
/// the slices' order: a pod that reuses a terminating one's address must get traffic.
pub(super) fn candidates<'a>(
    slices: &'a [Arc<Slice>],
    family: Family,
    port: &ServicePort,
) -> Vec<Candidate<'a>> {
    let slices = slices.iter().filter(|slice| slice.family == family);
    let mut candidates = Vec::with_capacity(slices.clone().map(|it| it.endpoints.len()).sum());
    for slice in slices {
        for target in
            slice.ports.iter().filter(|it| it.name == port.name && it.protocol == port.protocol)
        {
            let candidate = |endpoint| Candidate { endpoint, port: target.port, prefix: 0 };
            candidates.extend(slice.endpoints.iter().map(candidate));
        }
    }
    if sort(&mut candidates, family) {
        return candidates;
    }
    let rank = |&Candidate { endpoint, .. }: &Candidate<'a>| {
        let Endpoint { ready, terminating, serving, locality, hints, .. } = endpoint;
        (!ready, terminating, !serving, locality, hints.is_none(), hints)
    };
    candidates.dedup_by(|other, kept| {
        let is_duplicate = other.backend() == kept.backend();
        if is_duplicate && rank(other) < rank(kept) {
            *kept = *other;
        }
        is_duplicate
    });
    candidates
}

/// Sorts by prefix, which is several times faster, and compares only ties in full. True if there
/// were none, and so no duplicates.
fn sort(candidates: &mut [Candidate<'_>], family: Family) -> bool {
    let bits = |candidate: &Candidate<'_>| candidate.backend().address_bits();
    let shift = candidates.first().filter(|_| family == Family::V6).map_or(0, |first| {
        let differing = candidates.iter().fold(0, |all, it| all | (bits(it) ^ bits(first)));
        (u128::BITS - differing.leading_zeros()).saturating_sub(32)
    });
    candidates.iter_mut().for_each(|it| it.prefix = (bits(it) >> shift) as u32);
    candidates.sort_unstable_by_key(|it| it.prefix);
    let mut are_distinct = true;
    for ties in candidates.chunk_by_mut(|a, b| a.prefix == b.prefix).filter(|ties| ties.len() > 1) {
        ties.sort_unstable_by_key(Candidate::backend);
        are_distinct = false;
    }
    are_distinct
}

/// Why an endpoint takes no new connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Exclusion {
    NotReady,
    Terminating,
    OtherNode,
    OtherZone,
    NoSuchPortName,
    EjectedUnanswered,
    EjectedRefused,
}

impl From<Failure> for Exclusion {
    fn from(failure: Failure) -> Exclusion {
        match failure {
            Failure::Unanswered => Exclusion::EjectedUnanswered,
            Failure::Refused => Exclusion::EjectedRefused,
        }
    }
}

impl std::fmt::Display for Exclusion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Exclusion::NotReady => "not ready",
            Exclusion::Terminating => "terminating",
            Exclusion::OtherNode => "other node",
            Exclusion::OtherZone => "other zone",
            Exclusion::NoSuchPortName => "no such port name",
            Exclusion::EjectedUnanswered => {
                return write!(f, "ejected, since {}", Failure::Unanswered);
            }
            Exclusion::EjectedRefused => return write!(f, "ejected, since {}", Failure::Refused),
        })
    }
}

/// Decides which endpoints of a port one traffic policy uses.
#[derive(Clone, Copy, Debug)]
pub(super) struct EndpointFilter<'a> {
    only_local: bool,
    /// No eligible endpoint is ready, so terminating ones that still serve are used.
    pub uses_terminating: bool,
    hint: Option<Hint<'a>>,
}

#[derive(Clone, Copy, Debug)]
enum Hint<'a> {
    ThisNode,
    Zone(&'a str),
}

impl Hint<'_> {
    /// `None` when the endpoint has no hint of this kind.
    fn includes_this_node(self, endpoint: &Endpoint) -> Option<bool> {
        let hints = endpoint.hints.as_ref()?;
        match self {
            Hint::ThisNode => hints.for_this_node,
            Hint::Zone(_) if hints.zones.is_empty() => None,
            Hint::Zone(zone) => Some(hints.zones.iter().any(|hinted| hinted == zone)),
        }
    }
}

impl<'a> EndpointFilter<'a> {
    /// Policy Cluster. A kind of hint counts only if every ready endpoint has it and one of them
    /// is meant for us: half-written hints must not leave a node without backends.
    pub(super) fn cluster(
        candidates: &[Candidate<'_>],
        zone: Option<&'a str>,
    ) -> EndpointFilter<'a> {
        let ready = || candidates.iter().map(|it| it.endpoint).filter(|endpoint| endpoint.ready);
        let hint =
            [Some(Hint::ThisNode), zone.map(Hint::Zone)].into_iter().flatten().find(|hint| {
                ready().all(|endpoint| hint.includes_this_node(endpoint).is_some())
                    && ready().any(|endpoint| hint.includes_this_node(endpoint) == Some(true))
            });
        EndpointFilter { only_local: false, uses_terminating: ready().next().is_none(), hint }
    }

    /// Policy Local. It falls back to this node's terminating endpoints even if other nodes have
    /// ready ones.
    pub(super) fn local(candidates: &[Candidate<'_>]) -> EndpointFilter<'a> {
        let ready_here =
            |it: &Candidate<'_>| it.endpoint.ready && it.endpoint.locality == Locality::ThisNode;
        EndpointFilter {
            only_local: true,
            uses_terminating: !candidates.iter().any(ready_here),
            hint: None,
        }
    }

    #[inline]
    pub(super) fn excludes(&self, endpoint: &Endpoint) -> Option<Exclusion> {
        let draining = endpoint.serving && endpoint.terminating;
        if !(endpoint.ready || self.uses_terminating && draining) {
            return Some(if endpoint.terminating {
                Exclusion::Terminating
            } else {
                Exclusion::NotReady
            });
        }
        if self.only_local && endpoint.locality != Locality::ThisNode {
            return Some(Exclusion::OtherNode);
        }
        match self.hint.filter(|hint| hint.includes_this_node(endpoint) != Some(true))? {
            Hint::ThisNode => Some(Exclusion::OtherNode),
            Hint::Zone(_) => Some(Exclusion::OtherZone),
        }
    }

    pub(super) fn passing(&self, candidates: &[Candidate<'_>]) -> Vec<Member> {
        let passing = candidates.iter().filter(|it| self.excludes(it.endpoint).is_none());
        let mut members = Vec::with_capacity(candidates.len());
        members.extend(passing.map(|candidate| Member::serving(candidate.backend())));
        members
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr};

    use itertools::Itertools;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn candidates_sort_as_their_backends_do(
            shared in any::<u128>(),
            shift in 0..127u32,
            parts in prop::collection::vec((0..4u128, 0..4u128, 1..3u16), 0..24),
            is_v4: bool,
        ) {
            let family = if is_v4 { Family::V4 } else { Family::V6 };
            let endpoints = Vec::from_iter(parts.into_iter().map(|(high, low, port)| {
                let bits = shared ^ (high << shift) ^ low;
                let ip = match family {
                    Family::V4 => Ipv4Addr::from_bits(bits as u32).into(),
                    Family::V6 => Ipv6Addr::from_bits(bits).into(),
                };
                let (ready, serving, terminating, locality) = (true, true, false, Locality::OtherNode);
                (Endpoint { ip, ready, serving, terminating, locality, hints: None }, port)
            }));
            let candidates =
                endpoints.iter().map(|(endpoint, port)| Candidate { endpoint, port: *port, prefix: 0 });
            let mut candidates = candidates.collect_vec();
            let wanted = candidates.iter().map(Candidate::backend).sorted().collect_vec();
            let is_distinct = sort(&mut candidates, family);
            prop_assert!(!is_distinct || wanted.iter().all_unique());
            prop_assert_eq!(candidates.iter().map(Candidate::backend).collect_vec(), wanted);
        }
    }
}
