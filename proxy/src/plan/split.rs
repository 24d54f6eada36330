//! Traffic splits: from the endpoints of several Services and their shares, to weighted members.
//! A Service without a split is one part, which has all the traffic.

use std::collections::BTreeSet;
use std::net::IpAddr;

use itertools::Itertools;
use smol_str::SmolStr;

use super::capabilities::Fallback;
use super::pool::MemberState;
use super::select::{Candidate, EndpointFilter, candidates};
use super::{Backend, Ejection, Member, ejection};
use crate::net::Family;
use crate::state::{Backing, Locality, ServicePort};

/// A split may fill this many slots, or [`SLOTS_PER_BACKEND`] for each backend if that is more.
const SLOTS: usize = 1024;
const SLOTS_PER_BACKEND: usize = 4;
/// How far a share may be off so that the table is small: a quarter of a point, or a tenth of it.
const ABSOLUTE_ERROR: f64 = 0.0025;
const RELATIVE_ERROR: f64 = 0.1;

/// The slots of a split among this many backends, at most, but for rounding.
pub(super) fn slot_budget(backends: usize) -> usize {
    backends.saturating_mul(SLOTS_PER_BACKEND).max(SLOTS)
}

/// The endpoints that one Service gives to a port.
pub(super) struct Part<'a> {
    pub service: &'a SmolStr,
    pub share: u16,
    pub candidates: Vec<Candidate<'a>>,
}

/// All the endpoints behind one port of a Service, in one family.
pub(super) struct PortEndpoints<'a> {
    parts: Vec<Part<'a>>,
    zone: Option<&'a str>,
    ejections: &'a [Ejection],
}

impl<'a> PortEndpoints<'a> {
    pub(super) fn new(
        backings: &[Backing<'a>],
        family: Family,
        port: &ServicePort,
        zone: Option<&'a str>,
        ejections: &'a [Ejection],
    ) -> PortEndpoints<'a> {
        let parts = backings.iter().map(|&Backing { service, share, slices }| Part {
            service,
            share,
            candidates: candidates(slices, family, port),
        });
        PortEndpoints { parts: parts.collect(), zone, ejections }
    }

    /// In address order. An endpoint of several parts comes once for each.
    pub(super) fn candidates(&self) -> impl Iterator<Item = &Candidate<'a>> {
        self.parts.iter().map(|part| &part.candidates).kmerge_by(|a, b| a.backend() < b.backend())
    }

    /// The addresses on this node or on no named one, of the endpoints that may carry connections.
    pub(super) fn nearby(&self) -> impl Iterator<Item = IpAddr> {
        let endpoints = self.parts.iter().flat_map(|part| &part.candidates).map(|it| it.endpoint);
        endpoints.filter(|it| it.locality != Locality::OtherNode && it.is_usable()).map(|it| it.ip)
    }

    /// Each part follows its own hints. Terminating endpoints serve only if no part has a ready one.
    pub(super) fn filters(&self, is_local: bool) -> Vec<(&Part<'a>, EndpointFilter<'a>)> {
        let filter = |part: &Part<'a>| match is_local {
            true => EndpointFilter::local(&part.candidates),
            false => EndpointFilter::cluster(&part.candidates, self.zone),
        };
        let mut filters = self.parts.iter().map(|part| (part, filter(part))).collect_vec();
        if filters.iter().any(|(_, filter)| !filter.uses_terminating) {
            filters.iter_mut().for_each(|(_, filter)| filter.uses_terminating = false);
        }
        filters
    }

    /// The ejections that hold in the pool for one traffic policy.
    pub(super) fn ejected(&self, is_local: bool) -> Vec<Ejection> {
        if self.ejections.is_empty() {
            return Vec::new();
        }
        let parts = self.filters(is_local).into_iter();
        let members = parts.flat_map(|(part, filter)| filter.passing(&part.candidates));
        let backends = members.map(|member| member.backend).sorted_unstable().dedup();
        ejection::within_limit(self.ejections, &backends.collect_vec())
    }

    /// The members of the pool for one traffic policy, sorted and distinct.
    pub(super) fn members(
        &self,
        is_local: bool,
        fallbacks: &mut BTreeSet<Fallback>,
    ) -> Vec<Member> {
        let out = BTreeSet::from_iter(self.ejected(is_local).iter().map(|it| it.backend));
        let ejected = |&backend| Member { state: MemberState::Ejected, ..Member::serving(backend) };
        let serving = self.weighted(is_local, &out, fallbacks);
        if out.is_empty() {
            return serving;
        }
        serving
            .into_iter()
            .merge_by(out.iter().map(ejected), |a, b| a.backend < b.backend)
            .collect()
    }

    /// The members under policy Cluster, as if none were ejected.
    pub(super) fn members_before_ejection(&self) -> Vec<Member> {
        self.weighted(false, &BTreeSet::new(), &mut BTreeSet::new())
    }

    /// The members that are not `out`. A part keeps its share while it has one of them.
    fn weighted(
        &self,
        is_local: bool,
        out: &BTreeSet<Backend>,
        fallbacks: &mut BTreeSet<Fallback>,
    ) -> Vec<Member> {
        let passing = self.filters(is_local).into_iter().map(|(part, filter)| {
            let mut members = filter.passing(&part.candidates);
            if !out.is_empty() {
                members.retain(|member| !out.contains(&member.backend));
            }
            (part.share, members)
        });
        let mut parts = passing.filter(|(_, members)| !members.is_empty()).collect_vec();
        if parts.len() < 2 {
            return parts.pop().map(|(_, members)| members).unwrap_or_default();
        }
        let slots =
            slots_of_parts(&parts.iter().map(|(share, of)| (*share, of.len())).collect_vec());
        for ((_, members), slots) in parts.iter_mut().zip(slots) {
            let count = members.len();
            if slots < count {
                fallbacks.insert(Fallback::IdleBackends);
            }
            for (place, member) in members.iter_mut().enumerate() {
                member.weight = (slots / count + usize::from(place < slots % count)) as u32;
            }
        }
        let all = parts.into_iter().map(|(_, of)| of).kmerge_by(|a, b| a.backend < b.backend);
        all.coalesce(|one, next| match one.backend == next.backend {
            true => Ok(Member { weight: one.weight + next.weight, ..one }),
            false => Err((one, next)),
        })
        .collect()
    }
}

/// The slots for each part, given its share and its count of backends. It prefers the smallest
/// table in which a part's backends are all equal. Failing that, the shares still hold.
fn slots_of_parts(parts: &[(u16, usize)]) -> Vec<usize> {
    let total: f64 = parts.iter().map(|(share, _)| f64::from(*share)).sum();
    let parts = parts.iter().map(|&(share, count)| (f64::from(share) / total, count)).collect_vec();
    let lightest = parts.iter().map(|(share, count)| share / *count as f64).fold(1.0, f64::min);
    let with_lightest_weight = |weight: u32| {
        let weight = |share: f64, count| f64::from(weight) * share / count as f64 / lightest;
        let slots =
            parts.iter().map(|&(share, count)| weight(share, count).round() as usize * count);
        slots.collect_vec()
    };
    let is_close = |slots: &Vec<usize>| {
        let size = slots.iter().sum::<usize>() as f64;
        slots.iter().zip(&parts).all(|(slots, (share, _))| {
            (*slots as f64 / size - share).abs() <= ABSOLUTE_ERROR.min(share * RELATIVE_ERROR)
        })
    };
    let tables = (1..).map(with_lightest_weight);
    let even = tables.take_while(|slots| slots.iter().sum::<usize>() <= SLOTS).find(is_close);
    even.unwrap_or_else(|| {
        let size = slot_budget(parts.iter().map(|(_, count)| count).sum()) as f64;
        parts.iter().map(|(share, _)| ((share * size).round() as usize).max(1)).collect()
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_usual_split_has_a_small_table() {
        assert_eq!(slots_of_parts(&[(50, 3), (50, 3)]), [3, 3]);
        assert_eq!(slots_of_parts(&[(95, 19), (5, 1)]), [19, 1]);
        assert_eq!(slots_of_parts(&[(90, 11), (10, 10)]), [88, 10]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn shares_hold_in_a_bounded_table_whatever_the_pod_counts(
            parts in prop::collection::vec(
                (prop_oneof![1..100u16, 1..=u16::MAX], prop_oneof![1..12usize, 1..3000usize]),
                2..5,
            ),
        ) {
            let slots = slots_of_parts(&parts);
            let size: usize = slots.iter().sum();
            prop_assert!(size <= slot_budget(parts.iter().map(|it| it.1).sum()) + parts.len());
            let total: f64 = parts.iter().map(|it| f64::from(it.0)).sum();
            for (slots, (share, _)) in slots.into_iter().zip(parts) {
                let error = slots as f64 / size as f64 - f64::from(share) / total;
                prop_assert!(slots > 0 && error.abs() < 0.004, "{error}");
            }
        }
    }
}
