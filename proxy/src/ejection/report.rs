//! Each ejection's log line, metrics and Event.

use std::collections::VecDeque;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family as Labelled;
use prometheus_client::metrics::gauge::Gauge;

use super::Ruling;
use super::judge::Verdict;
use crate::metrics::register;
use crate::net::Family;
use crate::plan::{Backend, Failure, Planner, ServicePortName};
use crate::state::{Cluster, Notice, ObjectKey, Subject, backend_names};

/// In this time a node sends one Event for a backend, and [`MAX_EVENTS`] in all.
const EVENT_WINDOW: Duration = Duration::from_secs(600);
const MAX_EVENTS: usize = 10;

type Labels = Vec<(&'static str, String)>;

static EJECTIONS: LazyLock<Labelled<Labels, Counter>> = LazyLock::new(|| {
    register("shunt_ejections", "Times that this node ejected a backend", Labelled::default())
});
static EJECTED: LazyLock<Labelled<Labels, Gauge>> = LazyLock::new(|| {
    register("shunt_ejected_backends", "Backends that this node has ejected", Labelled::default())
});
pub(super) static REDIRECTED: LazyLock<Counter> = LazyLock::new(|| {
    let help = "Unanswered connections whose next SYN gets a new pick";
    register("shunt_redirected_connections", help, Counter::default())
});

pub(super) struct Reporter {
    /// Oldest first.
    events: VecDeque<(Instant, ObjectKey, Backend)>,
}

impl Reporter {
    pub(super) fn new() -> Reporter {
        LazyLock::force(&REDIRECTED);
        Reporter { events: VecDeque::new() }
    }

    pub(super) fn report(
        &mut self,
        Ruling { port: (port, _), verdicts, .. }: &Ruling,
        service: &ObjectKey,
        cluster: &Cluster,
        planner: &Planner,
    ) -> Vec<Notice> {
        EJECTED.get_or_create(&labels(port)).set(ejected(port, planner) as i64);
        let names = backend_names(&cluster.backing_slices(service));
        let named = |backend: Backend| {
            let name = names.get(&backend.address());
            name.map_or(backend.to_string(), |name| {
                name.with_address(backend.address()).to_string()
            })
        };
        let mut notices = Vec::new();
        for verdict in verdicts {
            match *verdict {
                Verdict::Returned(backend) => {
                    tracing::info!("{port}: trying {} again", named(backend));
                }
                Verdict::Ejected { backend, failure, pause } => {
                    let name = named(backend);
                    EJECTIONS.get_or_create(&with_reason(port, failure)).inc();
                    tracing::warn!("{port}: ejected {name} for {pause:?}, since {failure}");
                    if self.may_send(service, backend, Instant::now()) {
                        let asked = cluster.service(service).and_then(|it| it.annotations.as_ref());
                        let uid = asked.map(|asked| asked.uid.clone()).unwrap_or_default();
                        notices.push(Notice {
                            about: Subject::Service { key: service.clone(), uid },
                            reason: "BackendEjected",
                            note: format!("ejected {name}, since {failure}"),
                        });
                    }
                }
            }
        }
        notices
    }

    fn may_send(&mut self, service: &ObjectKey, backend: Backend, now: Instant) -> bool {
        self.events.retain(|(sent, ..)| now - *sent < EVENT_WINDOW);
        let is_repeat = self.events.iter().any(|(_, of, about)| (of, *about) == (service, backend));
        let may_send = !is_repeat && self.events.len() < MAX_EVENTS;
        self.events.extend(may_send.then(|| (now, service.clone(), backend)));
        may_send
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        EJECTED.clear();
    }
}

/// Removes the series of a port that is no longer watched, unless its other family needs them.
pub(super) fn forget(port: &ServicePortName, planner: &Planner) {
    match ejected(port, planner) {
        0 => {
            EJECTED.remove(&labels(port));
            for failure in [Failure::Unanswered, Failure::Refused] {
                EJECTIONS.remove(&with_reason(port, failure));
            }
        }
        count => drop(EJECTED.get_or_create(&labels(port)).set(count as i64)),
    }
}

fn ejected(port: &ServicePortName, planner: &Planner) -> usize {
    Family::ALL.iter().map(|family| planner.ejections().of(port, *family).len()).sum()
}

fn labels(ServicePortName { namespace, name, port }: &ServicePortName) -> Labels {
    let labels = [("namespace", namespace), ("service", name), ("port", port)];
    labels.map(|(label, value)| (label, value.to_string())).into()
}

fn with_reason(port: &ServicePortName, failure: Failure) -> Labels {
    let reason = match failure {
        Failure::Unanswered => "unanswered",
        Failure::Refused => "refused",
    };
    [labels(port), vec![("reason", reason.into())]].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::samples::backend;

    #[test]
    fn events_are_limited_for_each_backend_and_in_all() {
        let (mut reporter, start) = (Reporter::new(), Instant::now());
        let web = ObjectKey { namespace: "default".into(), name: "web".into() };
        let mut sends = |pod, time| reporter.may_send(&web, backend(Family::V4, pod), time);
        assert!(sends(0, start) && !sends(0, start + EVENT_WINDOW / 2));
        assert_eq!((1..50).filter(|pod| sends(*pod, start)).count(), MAX_EVENTS - 1);
        assert!(sends(0, start + EVENT_WINDOW));
    }
}
