//! Puts a Service port's recent failures into words, and says whether they dominate.

use std::cmp::Reverse;

use itertools::Itertools;

use super::{BackendReport, PortReport};
use crate::traffic::{Counts, Failure};

/// Fewer failures of one backend may be chance.
const LEAST_FAILURES: u64 = 3;
const MAX_BACKENDS_NAMED: usize = 5;

/// A failure is known later than its attempt, which may have left the window by then.
pub(crate) fn attempts(counts: &Counts) -> u64 {
    counts.connections.max(counts.failed.sum())
}

/// Never rounds to none or to all.
pub(crate) fn percent(part: u64, whole: u64) -> String {
    match part as f64 * 100.0 / whole.max(1) as f64 {
        share if part > 0 && share < 1.0 => "<1%".into(),
        share if part < whole => format!("{:.0}%", share.min(99.0)),
        share => format!("{share:.0}%"),
    }
}

pub(crate) fn main_failure(counts: &Counts) -> Option<Failure> {
    let happened = Failure::ALL.into_iter().filter(|it| counts.failed.get(*it) > 0);
    happened.max_by_key(|it| counts.failed.get(*it))
}

fn cause(failure: Failure) -> &'static str {
    match failure {
        Failure::NoEndpoints => "rejected: the Service has no usable endpoint",
        Failure::SourceRange => "dropped: the client is outside loadBalancerSourceRanges",
        Failure::LocalPolicy => {
            "dropped: the traffic policy is Local, and no usable endpoint is on this node"
        }
        Failure::Refused => "refused: the backend answered with a reset",
        Failure::Unanswered => "unanswered: nothing came back from the backend",
    }
}

impl PortReport {
    /// Most connections fail, or most of those to one backend that is still in use.
    pub(crate) fn is_failing(&self) -> bool {
        let recent = &self.figures.recent;
        2 * recent.failed.sum() > attempts(recent) || self.is_failing_behind_the_rules()
    }

    /// The same, of the connections that the rules passed on to a backend.
    pub(crate) fn is_failing_behind_the_rules(&self) -> bool {
        let recent = &self.figures.recent;
        let failed = recent.failed.refused + recent.failed.unanswered;
        let passed_on = attempts(recent) - (recent.failed.sum() - failed);
        2 * failed > passed_on || self.backends.iter().any(BackendReport::is_failing)
    }

    pub(super) fn find(&self) -> Vec<String> {
        let recent = &self.figures.recent;
        let counts = Failure::ALL.into_iter().map(|it| (recent.failed.get(it), it));
        let counts = counts.filter(|(count, _)| *count > 0).sorted_by_key(|it| Reverse(it.0));
        let mut lines = counts.map(|(count, it)| format!("{count} {}", cause(it))).collect_vec();
        match self.common_fault() {
            Some(fault) => lines.push(fault),
            None => lines.extend(self.backend_faults()),
        }
        if recent.one_way > 0 {
            lines.push(format!("{} of the UDP flows got no reply", recent.one_way));
        }
        lines
    }

    /// When all backends fail alike, the fault is seldom theirs.
    fn common_fault(&self) -> Option<String> {
        let tried = self.backends.iter().filter(|it| attempts(&it.figures.recent) > 0);
        let tried = tried.filter(|it| it.is_chosen).collect_vec();
        let failures = tried.iter().map(|it| it.mostly_fails().then(|| it.failure()).flatten());
        let failure = failures.dedup().exactly_one().ok()??;
        let is_in_a_family_tried = |it: &&BackendReport| {
            tried.iter().any(|one| one.address.is_ipv4() == it.address.is_ipv4())
        };
        let all =
            self.backends.iter().filter(|it| it.is_chosen).filter(is_in_a_family_tried).count();
        let which = match tried.len() {
            1 if all > 1 || failure != Failure::Refused => return None,
            some if some < all => format!("backend that was tried ({some} of {all})"),
            _ => "backend".into(),
        };
        let ports = tried.iter().map(|it| it.address.port()).sorted().dedup().join(" or ");
        Some(match failure {
            Failure::Refused => {
                format!(
                    "Every {which} refuses port {ports}: do the pods listen on that targetPort?"
                )
            }
            _ => format!("No {which} answers on port {ports}: look at NetworkPolicies and the CNI"),
        })
    }

    fn backend_faults(&self) -> Vec<String> {
        let failed = |it: &BackendReport| it.figures.recent.failed.sum();
        let faulty = self.backends.iter().filter(|it| failed(it) > 0);
        let mut faulty = faulty.sorted_by_key(|it| Reverse(failed(it)));
        let named = faulty.by_ref().take(MAX_BACKENDS_NAMED).map(|it| {
            let fault = match it.failure() {
                _ if !it.mostly_fails() => "fails at times",
                Some(Failure::Refused) => "refuses connections",
                _ => "does not answer",
            };
            format!(
                "{} {fault}: {} of its {} failed, {} of all failures",
                it.name.with_address(it.address),
                failed(it),
                attempts(&it.figures.recent),
                percent(failed(it), self.figures.recent.failed.sum())
            )
        });
        let mut lines = named.collect_vec();
        if faulty.len() > 0 {
            lines.push(format!("Backends with fewer failures: {} more", faulty.len()));
        }
        lines
    }
}

impl BackendReport {
    pub(crate) fn is_failing(&self) -> bool {
        self.is_chosen && self.mostly_fails() && self.figures.recent.failed.sum() >= LEAST_FAILURES
    }

    fn mostly_fails(&self) -> bool {
        2 * self.figures.recent.failed.sum() > attempts(&self.figures.recent)
    }

    fn failure(&self) -> Option<Failure> {
        main_failure(&self.figures.recent)
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use super::*;
    use crate::plan::ServicePortName;
    use crate::traffic::Figures;

    /// Takes each backend's attempts, refusals and unanswered attempts.
    fn port(backends: &[[u64; 3]]) -> PortReport {
        let figures = |[connections, refused, unanswered]: [u64; 3]| {
            let mut recent = Counts { connections, ..Counts::default() };
            (recent.failed.refused, recent.failed.unanswered) = (refused, unanswered);
            Figures { recent, ..Figures::default() }
        };
        let report = |(own, number): (&[u64; 3], u8)| BackendReport {
            address: SocketAddr::from(([10, 0, 0, number], 81)),
            name: Default::default(),
            is_chosen: true,
            figures: figures(*own),
        };
        PortReport {
            service: ServicePortName::new(&"default".into(), &"web".into(), &"".into()),
            figures: figures([0, 1, 2].map(|index| backends.iter().map(|it| it[index]).sum())),
            backends: backends.iter().zip(1..).map(report).collect(),
            ejected: Vec::new(),
            findings: Vec::new(),
        }
    }

    #[test]
    fn the_last_finding_says_where_the_fault_is() {
        for (backends, is_failing, finding) in [
            (&[[4, 4, 0], [3, 3, 0]][..], true, "Every backend refuses port 81:"),
            (&[[1, 1, 0]], true, "Every backend refuses port 81:"),
            (
                &[[4, 4, 0], [3, 3, 0], [0; 3]],
                true,
                "Every backend that was tried (2 of 3) refuses",
            ),
            (&[[4, 4, 0], [0; 3]], true, "10.0.0.1:81 refuses connections: 4 of its 4 failed"),
            (&[[4, 0, 3], [3, 0, 5]], true, "No backend answers on port 81:"),
            (&[[4, 0, 4]], true, "10.0.0.1:81 does not answer"),
            (
                &[[6, 0, 6], [2, 2, 0]],
                true,
                "10.0.0.2:81 refuses connections: 2 of its 2 failed, 25%",
            ),
            (
                &[[90, 0, 0], [3, 0, 3]],
                true,
                "10.0.0.2:81 does not answer: 3 of its 3 failed, 100%",
            ),
            (&[[90, 0, 0], [2, 0, 2]], false, "10.0.0.2:81 does not answer"),
            (&[[10, 5, 0]], false, "10.0.0.1:81 fails at times: 5 of its 10 failed"),
            (&[[9, 1, 0]; 7], false, "Backends with fewer failures: 2 more"),
        ] {
            let port = port(backends);
            let found = port.find().pop().unwrap();
            assert!(found.starts_with(finding), "{backends:?}: {found}");
            assert_eq!(port.is_failing(), is_failing, "{backends:?}");
        }
        assert!(port(&[[9, 0, 0]]).find().is_empty());
    }

    #[test]
    fn clients_that_the_rules_turn_away_say_nothing_of_the_backends() {
        let mut port = port(&[[2, 0, 0]]);
        port.figures.recent.connections += 7;
        port.figures.recent.failed.source_range = 7;
        assert_eq!(port.find(), ["7 dropped: the client is outside loadBalancerSourceRanges"]);
        assert!(port.is_failing() && !port.is_failing_behind_the_rules());
    }

    #[test]
    fn a_backend_that_has_left_is_no_problem() {
        let mut port = port(&[[90, 0, 0], [9, 0, 9]]);
        port.backends[1].is_chosen = false;
        assert!(!port.is_failing());
    }

    #[test]
    fn a_share_is_none_or_all_only_if_it_is() {
        let shares = [(0, 0), (1, 1000), (1, 3), (999, 1000), (7, 7)].map(|(a, b)| percent(a, b));
        assert_eq!(shares, ["0%", "<1%", "33%", "99%", "100%"]);
    }
}
