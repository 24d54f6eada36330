use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;
use crate::net::Family;
use crate::plan::samples::{address, backend};

const TICK: Duration = Duration::from_millis(10);

/// How a backend treats a connection.
type Reply = Result<(), Failure>;
const SILENCE: Reply = Err(Failure::Unanswered);

/// Plays connections to a judge as the ejector does, on a clock of its own.
struct Simulation {
    judge: Judge,
    start: Instant,
    now: Instant,
    unanswered: Vec<(IpAddr, Backend, Instant)>,
    /// Each with its time.
    ejections: Vec<(Duration, Backend, Duration)>,
}

fn pod(number: u16) -> Backend {
    backend(Family::V4, number)
}

impl Simulation {
    fn of(pods: u16) -> Simulation {
        let (judge, now) = (Judge::default(), Instant::now());
        let mut it = Simulation { judge, start: now, now, unanswered: vec![], ejections: vec![] };
        it.judge.set_members((0..pods).map(pod).collect());
        it
    }

    /// Each of `pods` has answered each of `clients`.
    fn warm(pods: u16, clients: u16) -> Simulation {
        let mut it = Simulation::of(pods);
        for (client, to) in itertools::iproduct!(0..clients, 0..pods) {
            it.connect(client, pod(to), Ok(()));
        }
        it.tick();
        it
    }

    fn out(&self) -> Vec<Backend> {
        self.judge.ejections().iter().map(|ejection| ejection.backend).collect()
    }

    fn pick(&self, draw: usize) -> Backend {
        let out = self.out();
        let serving = self.judge.members.iter().filter(|it| !out.contains(it)).collect_vec();
        *serving[draw % serving.len()]
    }

    fn connect(&mut self, client: u16, to: Backend, reply: Reply) {
        let client = address(Family::V4, 7, client);
        self.judge.opened(to, self.now);
        match reply {
            Ok(()) => {
                self.judge.answered(client, to, Some(Duration::ZERO), self.now);
                self.judge.connected(client, self.now);
            }
            Err(Failure::Refused) => self.judge.failed(client, to, Failure::Refused, self.now),
            Err(Failure::Unanswered) => self.unanswered.push((client, to, self.now)),
        }
    }

    fn tick(&mut self) {
        self.now += TICK;
        let Simulation { judge, now, .. } = self;
        self.unanswered.retain(|&(client, to, opened)| {
            let is_due = *now - opened >= judge.patience(to);
            is_due.then(|| judge.failed(client, to, Failure::Unanswered, opened)).is_none()
        });
        for verdict in self.judge.decide(self.now) {
            if let Verdict::Ejected { backend, pause, .. } = verdict {
                self.ejections.push((self.now - self.start, backend, pause));
            }
        }
    }

    /// One connection a tick, by turns to each backend that is in. Returns how many failed.
    fn run(
        &mut self,
        ticks: usize,
        client: impl Fn(usize) -> u16,
        reply: impl Fn(Backend) -> Reply,
    ) -> usize {
        let step = |&turn: &usize| {
            let to = self.pick(turn);
            self.connect(client(turn), to, reply(to));
            self.tick();
            reply(to).is_err()
        };
        (0..ticks).filter(step).count()
    }

    fn pauses(&self) -> Vec<u64> {
        self.ejections.iter().map(|(_, _, pause)| pause.as_secs()).collect()
    }
}

fn only(dead: u16, reply: Reply) -> impl Fn(Backend) -> Reply {
    move |to| if to == pod(dead) { reply } else { Ok(()) }
}

#[test]
fn the_pause_grows_and_starts_over_after_a_recovery() {
    let mut it = Simulation::warm(4, 1);
    it.run(16_000, |_| 0, only(2, SILENCE));
    assert_eq!(it.pauses(), [3, 6, 12, 24, 48, 60, 60]);
    assert_eq!(it.run(13_000, |_| 0, |_| Ok(())), 0);
    it.ejections.clear();
    it.run(100, |_| 0, only(2, SILENCE));
    assert_eq!((it.pauses(), it.out()), (vec![3], vec![pod(2)]));
}

#[test]
fn a_lone_client_needs_no_second_try() {
    for reply in [SILENCE, Err(Failure::Refused)] {
        let mut it = Simulation::warm(4, 1);
        it.connect(0, pod(1), reply);
        (0..30).for_each(|_| it.tick());
        assert_eq!(it.out(), [pod(1)]);
    }
}

#[test]
fn clients_that_never_return_get_a_backend_ejected_too() {
    let mut it = Simulation::of(4);
    it.run(1000, |turn| turn as u16, |_| Ok(()));
    it.run(100, |turn| 1000 + turn as u16, only(3, SILENCE));
    assert_eq!(it.out(), [pod(3)]);
}

#[test]
fn a_flood_aimed_at_one_backend_does_not_make_newcomers_of_known_clients() {
    let mut it = Simulation::warm(2, 2);
    for turn in 0..100 {
        (0..300).for_each(|source| it.connect(100 + 300 * turn + source, pod(0), SILENCE));
        it.connect(0, pod(1), Ok(()));
        it.tick();
    }
    assert_eq!(it.ejections, []);
}

#[test]
fn nobody_is_out_while_all_fail() {
    for (reply, clients) in itertools::iproduct!([SILENCE, Err(Failure::Refused)], [1, 7]) {
        let mut it = Simulation::warm(4, clients);
        it.run(3000, |turn| turn as u16 % clients, |_| reply);
        assert_eq!(it.ejections, [], "{reply:?}, {clients} clients");
    }
}

#[test]
fn a_recovered_backend_returns_early_when_its_sibling_dies() {
    let mut it = Simulation::warm(2, 1);
    it.run(5000, |_| 0, only(0, SILENCE));
    assert_eq!(it.pauses().last(), Some(&48));
    it.run(100, |_| 0, only(1, SILENCE));
    assert_eq!(it.out(), [pod(1)]);
}

#[test]
fn an_ejection_ends_with_the_membership() {
    let mut it = Simulation::warm(4, 1);
    it.run(100, |_| 0, only(3, SILENCE));
    assert_eq!(it.out(), [pod(3)]);
    for pods in [3, 4] {
        it.judge.set_members((0..pods).map(pod).collect());
    }
    assert!(it.out().is_empty() && !it.judge.has_open_cases());
}

#[test]
fn slow_backends_are_no_alternative_to_each_other() {
    let mut it = Simulation::of(3);
    assert!(!Simulation::of(1).judge.has_alternative_to(pod(0), it.now));
    assert!(it.judge.has_alternative_to(pod(0), it.now));
    let client = address(Family::V4, 7, 0);
    it.judge.answered(client, pod(1), Some(REDIRECT_AGE), it.now);
    assert!(!it.judge.has_alternative_to(pod(0), it.now));
    it.judge.answered(client, pod(2), Some(Duration::from_millis(300)), it.now);
    assert!(it.judge.has_alternative_to(pod(0), it.now));
    assert_eq!(it.judge.patience(pod(2)), Duration::from_millis(600));
}

#[test]
fn a_syn_is_queued_while_its_backend_answers_only_older_ones() {
    let mut it = Simulation::warm(2, 1);
    let (client, opened, now) = (address(Family::V4, 7, 0), it.now, it.now + REDIRECT_AGE);
    assert!(!it.judge.is_queued(pod(0), opened, now));
    it.judge.answered(client, pod(0), Some(REDIRECT_AGE + TICK), now);
    assert!(it.judge.is_queued(pod(0), opened, now));
    assert!(!it.judge.is_queued(pod(0), opened, now + QUEUE_STEP));
    it.judge.answered(client, pod(0), Some(TICK), now);
    assert!(!it.judge.is_queued(pod(0), opened, now));
}

#[derive(Clone, Debug)]
enum Step {
    Connect { client: u16, draw: usize, reply: Reply },
    Members(BTreeSet<u16>),
    Wait(u16),
}

fn any_failure() -> impl Strategy<Value = Reply> {
    prop_oneof![Just(SILENCE), Just(Err(Failure::Refused))]
}

fn any_step() -> impl Strategy<Value = Step> {
    let reply = prop_oneof![Just(Ok(())), any_failure()];
    prop_oneof![
        12 => (0..3u16, 0..64usize, reply)
            .prop_map(|(client, draw, reply)| Step::Connect { client, draw, reply }),
        1 => prop::collection::btree_set(0..8u16, 1..8).prop_map(Step::Members),
        3 => (1..120u16).prop_map(Step::Wait),
    ]
}

proptest! {
    #![proptest_config(crate::testing::seeded(48))]

    #[test]
    fn at_most_half_are_out_and_all_return(steps in prop::collection::vec(any_step(), 1..150)) {
        let mut it = Simulation::warm(8, 3);
        for step in steps {
            match step {
                Step::Connect { client, draw, reply } => it.connect(client, it.pick(draw), reply),
                Step::Members(pods) => it.judge.set_members(pods.into_iter().map(pod).collect()),
                Step::Wait(ticks) => (0..ticks).for_each(|_| it.tick()),
            }
            it.tick();
            prop_assert!(2 * it.out().len() <= it.judge.members.len());
            prop_assert!(it.out().iter().all(|out| it.judge.members.contains(out)));
        }
        it.now += LONGEST_PAUSE;
        it.tick();
        prop_assert!(!it.judge.has_open_cases());
    }

    /// The others come only every few seconds, and the blocked client a hundred times as often.
    #[test]
    fn one_blocked_client_ejects_no_backend_that_serves_others(
        pods in 2..6u16,
        blocked_from in prop::collection::btree_set(0..6u16, 1..6),
        client in prop_oneof![Just(1u16), Just(9)],
        failure in any_failure(),
        gap in 1..150usize,
    ) {
        let mut it = Simulation::warm(pods, 2);
        let is_blocked = |to| blocked_from.iter().any(|it| pod(*it) == to);
        for turn in 0..12 {
            it.run(gap, |_| client, |to| if is_blocked(to) { failure } else { Ok(()) });
            it.connect(0, pod(turn % pods), Ok(()));
        }
        prop_assert_eq!(it.ejections, []);
    }

    /// Their replies go elsewhere. With a hash scheduler, they can all aim at one backend.
    #[test]
    fn forged_sources_eject_no_backend_that_serves_others(
        pods in 2..6u16,
        is_aimed: bool,
        sources in 1..2000u16,
        gap in 1..150u16,
    ) {
        let mut it = Simulation::warm(pods, 1);
        for turn in 0..12 * gap {
            let to = pod(if is_aimed { 0 } else { turn % pods });
            it.connect(100 + turn % sources, to, SILENCE);
            it.tick();
            if turn % gap == 0 {
                it.connect(0, pod(turn / gap % pods), Ok(()));
            }
        }
        prop_assert_eq!(it.ejections, []);
    }

    #[test]
    fn a_dead_backend_is_out_before_the_first_retransmission(
        pods in 2..8u16,
        clients in prop_oneof![Just(1u16), Just(11)],
        dead in 0..2u16,
        failure in any_failure(),
    ) {
        let mut it = Simulation::warm(pods, clients);
        let failed = it.run(3000, |turn| turn as u16 % clients, only(dead, failure));
        prop_assert!(it.ejections[0].0 < REDIRECT_AGE);
        prop_assert!(it.ejections.iter().all(|(_, backend, _)| *backend == pod(dead)));
        prop_assert!(failed < 60, "{failed} of 3000");
    }
}
