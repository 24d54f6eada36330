//! Random histories of a few connections, through the table, the ledger and a follower.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::connections::{Books, Connections};
use super::follow::{Followers, Request};
use super::ledger::{Account, Ledger};
use super::observation::{Ends, Observation, Occasion, state};
use super::{Figures, Outcome, OutcomeKind, Volume};
use crate::config::TrafficSettings;
use crate::net::Protocol;
use crate::plan::{Backend, Frontend, ServicePortName};

fn web() -> Arc<ServicePortName> {
    Arc::new(ServicePortName::new(&"default".into(), &"web".into(), &"".into()))
}

impl Books for &RefCell<Ledger> {
    fn service(&self, _: &Ends) -> Option<Arc<ServicePortName>> {
        Some(web())
    }

    fn account(&self, service: &Arc<ServicePortName>, ends: &Ends) -> Option<Account> {
        Some(self.borrow_mut().account(service, Some(ends.backend)))
    }
}

fn ledger() -> RefCell<Ledger> {
    RefCell::new(Ledger::new(TrafficSettings::default()))
}

fn figures(ledger: &RefCell<Ledger>) -> Figures {
    ledger.borrow().snapshot(None).services.pop().map(|it| it.figures).unwrap_or_default()
}

fn follower() -> (Followers, mpsc::Receiver<Outcome>) {
    let (mut followers, (sender, outcomes)) = (Followers::default(), mpsc::channel());
    let send = move |all: &[Outcome]| all.iter().for_each(|it| sender.send(it.clone()).unwrap());
    for request in [Request::Start(Box::new(send)), Request::Follow([web()].into_iter().collect())]
    {
        followers.take(0, request, |_, _| Vec::new());
    }
    (followers, outcomes)
}

/// `replies` is the number of packets from the backend.
fn seen(id: u32, occasion: Occasion, tcp_state: u8, replies: u64) -> Observation {
    let frontend = Frontend { ip: [10, 96, 0, 1].into(), port: 80, protocol: Protocol::Tcp };
    let backend = Backend { ip: [10, 244, 0, 1].into(), port: 8080 };
    let is_answered = replies > 0 && tcp_state != state::CLOSE;
    Observation {
        occasion,
        id,
        ends: Ends { client: ([10, 244, 0, 2], 40_000).into(), frontend, backend, zone: 0 },
        mark: 1,
        is_answered,
        is_assured: is_answered,
        tcp_state: Some(tcp_state),
        volumes: Some([1, replies].map(|packets| Volume { bytes: 60 * packets, packets })),
        started: None,
    }
}

#[test]
fn only_the_backends_reset_is_a_refusal() {
    use OutcomeKind::{Closed, Opened, Refused, Unanswered};

    for (replies, kind) in [(1, Refused), (0, Unanswered)] {
        let (ledger, (followers, outcomes), now) = (ledger(), follower(), Instant::now());
        let mut connections = Connections::new(&ledger, 1, followers);
        connections.observe(&seen(7, Occasion::Created, state::SYN_SENT, 0), now);
        connections.observe(&seen(7, Occasion::Deleted, state::CLOSE, replies), now);
        connections.followers.deliver();
        assert_eq!(Vec::from_iter(outcomes.try_iter().map(|it| it.kind)), [Opened, kind, Closed]);
        assert_eq!(figures(&ledger).total.failed.refused, replies);
    }
}

#[test]
fn a_crowd_is_thinned_to_a_sample_of_the_same_weight() {
    let (ledger, now) = (ledger(), Instant::now());
    let mut connections = Connections::new(&ledger, 1, Followers::default());
    for id in 0..60_000 {
        connections.adopt(&seen(id, Occasion::Seen, state::ESTABLISHED, 1), now);
    }
    assert!(connections.is_crowded());
    connections.one_in = 2;
    connections.resample(false);
    assert!(!connections.is_crowded() && !connections.has_room_for_all());
    assert_eq!(figures(&ledger).open, 60_000);
}

proptest! {
    #![proptest_config(crate::testing::seeded(256))]

    /// Events may be lost or come twice, and the sample may change at any time.
    #[test]
    fn every_connection_ends_once_and_fails_at_most_once(
        is_followed: bool,
        steps in prop::collection::vec((0..7u8, 0..4u32, 1..9u8, 0..2u64), 0..60),
    ) {
        let (ledger, (followers, outcomes), mut now) = (ledger(), follower(), Instant::now());
        let followers = if is_followed { followers } else { Followers::default() };
        let mut connections = Connections::new(&ledger, 1, followers);
        for (step, id, tcp_state, replies) in steps {
            now += Duration::from_millis(400);
            let seen = |occasion| seen(id, occasion, tcp_state, replies);
            match step {
                0 => {
                    let first = Observation { tcp_state: None, ..seen(Occasion::Created) };
                    connections.observe(&first, now);
                }
                1 | 2 => connections.observe(&seen(Occasion::Seen), now),
                3 => connections.observe(&seen(Occasion::Deleted), now),
                4 => connections.adopt(&seen(Occasion::Seen), now),
                5 => {
                    connections.one_in = 1 << id;
                    connections.resample(replies == 0);
                }
                _ => {
                    for (key, _) in connections.take_due(now, 2) {
                        connections.settle(key, replies == 0, now);
                    }
                }
            }
        }
        // No lookup is answered, so all are gone.
        now += Duration::from_secs(60);
        for (key, _) in connections.take_due(now, usize::MAX) {
            connections.settle(key, true, now);
        }
        connections.followers.deliver();
        prop_assert_eq!(figures(&ledger).open, 0);

        let (mut open, mut failed) = (BTreeSet::new(), BTreeSet::new());
        for Outcome { kind, connection, .. } in outcomes.try_iter() {
            let is_in_order = match kind {
                OutcomeKind::Opened | OutcomeKind::Found => {
                    failed.remove(&connection);
                    open.insert(connection)
                }
                OutcomeKind::Closed => open.remove(&connection),
                OutcomeKind::Refused | OutcomeKind::Unanswered => failed.insert(connection),
                _ => open.contains(&connection),
            };
            prop_assert!(is_in_order, "{kind:?} of {connection:x}");
        }
        prop_assert!(open.is_empty());
    }
}
