//! The outcomes of single connections, for those who balance by them.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashSet;

use super::lock;
use crate::plan::{Backend, Frontend, ServicePortName};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Outcome {
    pub kind: OutcomeKind,
    /// The same in all outcomes of a connection. Another may have it once this one is closed.
    pub connection: u64,
    pub service: Arc<ServicePortName>,
    /// With `frontend` and `zone`, what conntrack finds the connection by.
    pub client: SocketAddr,
    /// As the client dialled it, so a NodePort has the node's address.
    pub frontend: Frontend,
    pub zone: u16,
    pub backend: Backend,
}

/// A connection starts with `Opened` or `Found`, and always ends with one `Closed`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OutcomeKind {
    /// Its first packet went to the backend.
    Opened,
    /// It was there before the follower asked for its Service, or its start was missed.
    Found,
    /// The backend replied.
    Answered,
    /// The client finished TCP's handshake, so its address is not forged.
    Established,
    Refused,
    /// No reply came in two seconds, or before its entry was deleted. One may yet come.
    Unanswered,
    /// It has ended, or its Service is no longer followed.
    Closed,
}

pub(super) type Services = FxHashSet<Arc<ServicePortName>>;
pub(super) type OnOutcomes = Box<dyn FnMut(&[Outcome]) + Send>;

/// What followers have asked for since the tracker's last round.
static REQUESTS: Mutex<Vec<(u64, Request)>> = Mutex::new(Vec::new());

pub(super) enum Request {
    Start(OnOutcomes),
    Follow(Services),
    Stop,
}

/// Gets every connection of the Services that it follows, about 5 ms after the packet. That holds
/// while others are sampled, and with `--track-traffic=false`.
pub(crate) struct Follower {
    id: u64,
    services: Services,
}

impl Follower {
    /// `on_outcomes` runs on the tracker's thread, so it must not block. While any Service is
    /// followed it runs every 5 ms, with or without outcomes.
    pub(crate) fn new(on_outcomes: impl FnMut(&[Outcome]) + Send + 'static) -> Follower {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        lock(&REQUESTS).push((id, Request::Start(Box::new(on_outcomes))));
        Follower { id, services: Services::default() }
    }

    /// Replaces the Service ports that it follows. Cheap if they are the same.
    pub(crate) fn follow(&mut self, services: impl IntoIterator<Item = Arc<ServicePortName>>) {
        let services = Services::from_iter(services);
        if services != self.services {
            lock(&REQUESTS).push((self.id, Request::Follow(services.clone())));
            self.services = services;
        }
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        lock(&REQUESTS).push((self.id, Request::Stop));
    }
}

/// The tracker's side of all followers.
#[derive(Default)]
pub(super) struct Followers(Vec<Subscription>);

struct Subscription {
    id: u64,
    services: Services,
    outcomes: Vec<Outcome>,
    on_outcomes: OnOutcomes,
}

impl Followers {
    /// `known` lists the connections of the given Services as outcomes of the given kind. True if a
    /// Service is newly followed.
    pub(super) fn take_requests(
        &mut self,
        known: impl Fn(&Services, OutcomeKind) -> Vec<Outcome>,
    ) -> bool {
        let (requests, mut follows_more) = (std::mem::take(&mut *lock(&REQUESTS)), false);
        for (id, request) in requests {
            follows_more |= self.take(id, request, &known);
        }
        follows_more
    }

    pub(super) fn take(
        &mut self,
        id: u64,
        request: Request,
        known: impl Fn(&Services, OutcomeKind) -> Vec<Outcome>,
    ) -> bool {
        match request {
            Request::Start(on_outcomes) => {
                let (services, outcomes) = Default::default();
                self.0.push(Subscription { id, services, outcomes, on_outcomes });
            }
            Request::Stop => self.0.retain(|it| it.id != id),
            Request::Follow(services) => {
                let Some(it) = self.0.iter_mut().find(|it| it.id == id) else { return false };
                let (added, removed) = (&services - &it.services, &it.services - &services);
                it.outcomes.extend(known(&removed, OutcomeKind::Closed));
                it.outcomes.extend(known(&added, OutcomeKind::Found));
                it.services = services;
                return !added.is_empty();
            }
        }
        false
    }

    pub(super) fn follow_any(&self) -> bool {
        self.0.iter().any(|it| !it.services.is_empty())
    }

    pub(super) fn follow(&self, service: &ServicePortName) -> bool {
        self.0.iter().any(|it| it.services.contains(service))
    }

    pub(super) fn tell(&mut self, service: &ServicePortName, outcome: impl Fn() -> Outcome) {
        for it in self.0.iter_mut().filter(|it| it.services.contains(service)) {
            it.outcomes.push(outcome());
        }
    }

    pub(super) fn deliver(&mut self) {
        for it in self.0.iter_mut().filter(|it| !it.services.is_empty() || !it.outcomes.is_empty())
        {
            (it.on_outcomes)(&std::mem::take(&mut it.outcomes));
        }
    }
}
