//! Keeps the direct frontends in the kernel equal to the plan.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustc_hash::FxHashSet;
use shunt_maps::direct::{self as shared, Known, MAX_FRONTENDS};
use shunt_maps::{Endpoint, Tuple};

use super::backends::Backends;
use super::slots::Slots;
use super::{FLOWS, FRONTENDS, SLOTS, upkeep};
use crate::dataplane::ebpf::flows::{Conntrack, tcp_state};
use crate::dataplane::ebpf::maps::{self, Hash, address, frontend_key};
use crate::dataplane::ebpf::object::Object;
use crate::dataplane::ebpf::warn_once;
use crate::net::Protocol;
use crate::plan::{Direct, DirectMember, Frontend, Route, Scheduler};

/// For how long direct TCP connections outlive their frontend's return to NAT, or their endpoint.
const RETIREMENT: Duration = Duration::from_secs(3600);

pub(super) struct Frontends {
    map: Hash<Endpoint, shared::Frontend>,
    slots: Slots,
    flows: Hash<Tuple, Known>,
    backends: Arc<Mutex<Backends>>,
    /// Those that this process has written, and since when each is retired.
    written: BTreeMap<Frontend, Option<Instant>>,
}

impl Frontends {
    pub(super) fn adopt(object: &Object, backends: Arc<Mutex<Backends>>) -> Result<Frontends> {
        Ok(Frontends {
            map: object.map(FRONTENDS)?.try_into()?,
            slots: Slots(object.map(SLOTS)?.try_into()?),
            flows: object.map(FLOWS)?.try_into()?,
            backends,
            written: BTreeMap::new(),
        })
    }

    /// Those that an earlier start left.
    pub(super) fn adopted(&self) -> Result<Vec<Frontend>> {
        let frontend = |key: Endpoint| {
            let at = maps::socket_address(key.address, key.port, true);
            let protocol = Protocol::from_number(key.protocol.try_into().ok()?)?;
            Some(Frontend { ip: at.ip(), port: at.port(), protocol })
        };
        let keys = self.map.keys().collect::<Result<Vec<_>, _>>()?;
        Ok(keys.into_iter().filter_map(frontend).collect())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.written.is_empty()
    }

    pub(super) fn is_ready(&self, frontend: &Frontend, member: &DirectMember) -> bool {
        lock(&self.backends).is_ready(frontend_key(frontend), member.id)
    }

    /// Takes each frontend's new route, whether it is direct or not.
    pub(super) fn update<'a>(
        &mut self,
        routes: impl Iterator<Item = (Frontend, Option<&'a Route>)>,
    ) -> Result<()> {
        // Held to the end, so that no backend of a new frontend becomes ready any sooner.
        let backends = Arc::clone(&self.backends);
        let backends = &mut *lock(&backends);
        let mut new = FxHashSet::default();
        for (frontend, route) in routes {
            let key = frontend_key(&frontend);
            let present = maps::get(&self.map, &key)?;
            match (route, route.and_then(|it| it.direct.as_deref()), present) {
                (_, None, None) => {}
                (_, Some(_), None) if self.written.len() >= MAX_FRONTENDS as usize => {
                    let cause = format_args!("a node has room for {MAX_FRONTENDS}");
                    warn_once("some direct frontends take the NAT path", cause);
                }
                (Some(route), Some(direct), _) => {
                    self.write(key, route, direct, backends)?;
                    new.extend(self.written.insert(frontend, None).is_none().then_some(key));
                }
                // UDP too, since other nodes go on wrapping until they hear of the change.
                (Some(_), None, Some(entry)) => {
                    self.map.insert(key, shared::Frontend { is_retired: 1, ..entry }, 0)?;
                    backends.stop_probing(key);
                    self.written.entry(frontend).or_default().get_or_insert_with(Instant::now);
                }
                _ => self.remove(frontend, backends)?,
            }
        }
        if new.is_empty() { Ok(()) } else { self.keep_open_connections(&new) }
    }

    pub(super) fn remove_long_retired(&mut self) -> Result<()> {
        lock(&self.backends).end_lingering(RETIREMENT)?;
        let is_due = |since: &Option<Instant>| since.is_some_and(|it| it.elapsed() > RETIREMENT);
        let due = self.written.iter().filter(|(_, since)| is_due(since));
        let due = Vec::from_iter(due.map(|(frontend, _)| (*frontend, None)));
        self.update(due.into_iter())
    }

    /// In an order in which no entry names another that is missing.
    fn write(
        &mut self,
        key: Endpoint,
        route: &Route,
        direct: &Direct,
        backends: &mut Backends,
    ) -> Result<()> {
        let pool = route.action.pool();
        backends.add(key, direct)?;
        let remembered = self.slots.write(key, direct, &backends.lingering(key, direct))?;
        let hashes_source = pool.is_some_and(|it| it.balancing.scheduler == Scheduler::SourceHash);
        let affinity = route.affinity.map(|it| Duration::from_secs(it.get().into()));
        let entry = shared::Frontend {
            node: address(direct.node),
            pods: address(direct.pods.network()),
            pods_mask: address(direct.pods.netmask()),
            affinity: affinity.map_or(0, |it| upkeep::in_seconds(it) + 1),
            hashes_source: (hashes_source || affinity.is_some()).into(),
            is_retired: 0,
        };
        self.map.insert(key, entry, 0)?;
        backends.dismiss(key, direct, &remembered)
    }

    fn remove(&mut self, frontend: Frontend, backends: &mut Backends) -> Result<()> {
        let key = frontend_key(&frontend);
        self.written.remove(&frontend);
        maps::remove(&mut self.map, &key)?;
        self.slots.remove(key);
        backends.retain(key, |_, _| false)
    }

    /// Tells the program which connections to these frontends conntrack already has, so that it
    /// leaves them on this node.
    fn keep_open_connections(&mut self, frontends: &FxHashSet<Endpoint>) -> Result<()> {
        const UNLESS_PRESENT: u64 = aya_obj::generated::BPF_NOEXIST as u64;
        let last_seen = upkeep::now();
        Ok(Conntrack::open()?.each_marked(0, |connection| {
            if frontends.contains(&connection.original.target()) {
                let is_closed = connection.tcp_state.is_some_and(|it| it > tcp_state::ESTABLISHED);
                let known = Known { last_seen, pick: 0, is_closed: is_closed.into() };
                // The map makes room by itself, so this fails only for an entry that is there.
                let _ = self.flows.insert(connection.original, known, UNLESS_PRESENT);
            }
        })?)
    }
}

fn lock(backends: &Mutex<Backends>) -> MutexGuard<'_, Backends> {
    backends.lock().unwrap_or_else(PoisonError::into_inner)
}
