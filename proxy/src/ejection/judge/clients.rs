//! What a pool has seen of its clients, which decides how much a client's failure proves.

use std::net::IpAddr;
use std::time::Instant;

use rustc_hash::FxHashMap;

use crate::plan::Backend;

/// A table holds at least this many of its latest clients, and at most twice as many.
const REMEMBERED: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    /// It has finished a handshake, so its address is real and its replies pass this node.
    Known,
    /// It may be a forged address, whose replies go elsewhere.
    Stranger,
    /// Several backends have failed it since its last success, so the fault may well be its own.
    Blocked,
}

#[derive(Clone, Copy, Default)]
struct History {
    connected: Option<Instant>,
    /// Since then.
    failed_on: Option<Backend>,
    is_blocked: bool,
}

#[derive(Default)]
pub(super) struct Clients {
    known: Table,
    /// Kept apart, so that a flood cannot push the known ones out.
    strangers: Table,
    /// How many clients have become known.
    pub newcomers: u64,
}

impl Clients {
    pub(super) fn connected(&mut self, client: IpAddr, now: Instant) {
        let new = History { connected: Some(now), ..History::default() };
        let old = std::mem::replace(self.known.renew(client), new);
        self.newcomers += u64::from(old.connected.is_none());
    }

    pub(super) fn failed(&mut self, client: IpAddr, backend: Backend, opened: Instant) {
        let is_known = self.known.get(client).is_some();
        let history = if is_known { &mut self.known } else { &mut self.strangers }.renew(client);
        if history.connected.is_none_or(|connected| connected <= opened) {
            history.is_blocked |= *history.failed_on.get_or_insert(backend) != backend;
        }
    }

    pub(super) fn standing(&self, client: IpAddr) -> Standing {
        match self.known.get(client).or_else(|| self.strangers.get(client)) {
            Some(History { is_blocked: true, .. }) => Standing::Blocked,
            Some(History { connected: Some(_), .. }) => Standing::Known,
            _ => Standing::Stranger,
        }
    }
}

#[derive(Default)]
struct Table {
    latest: FxHashMap<IpAddr, History>,
    earlier: FxHashMap<IpAddr, History>,
}

impl Table {
    fn get(&self, client: IpAddr) -> Option<&History> {
        self.latest.get(&client).or_else(|| self.earlier.get(&client))
    }

    fn renew(&mut self, client: IpAddr) -> &mut History {
        let earlier = self.earlier.remove(&client);
        if self.latest.len() >= REMEMBERED && !self.latest.contains_key(&client) {
            self.earlier = std::mem::take(&mut self.latest);
        }
        self.latest.entry(client).or_insert(earlier.unwrap_or_default())
    }
}
