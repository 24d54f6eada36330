//! Whether one connection takes the shortcut, and why not, for `shunt flows`.

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use aya::maps::{ArrayOfMaps, Map, MapData};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use shunt_maps::{Decline, Flow, Tuple};

use super::conntrack::{Conntrack, tuple};
use crate::config::Marks;
use crate::dataplane::ebpf::maps::{self, Hash, LONGEST_LEASE};
use crate::kernel::conntrack::ConntrackTuple;
use crate::net::Protocol;
use crate::plan::Frontend;
use crate::traffic::Volume;

/// A busy flow is turned down again sooner than this.
const REMEMBERED_FOR: Duration = Duration::from_secs(40);
const MOST_REMEMBERED: usize = 3500;

static RUNNING: Mutex<Weak<FlowPaths>> = Mutex::new(Weak::new());
/// Why flows are not in the map, where their entries in conntrack do not show it.
static TURNED_DOWN: LazyLock<Mutex<FxHashMap<Tuple, (Decline, Instant)>>> =
    LazyLock::new(Mutex::default);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct FlowPath {
    /// At least one direction takes the shortcut.
    pub is_fast: bool,
    /// Why one does not: a `reason` of `shunt_fast_path_declined_total`.
    pub reason: Option<String>,
    /// What the shortcut carried since the flow was admitted: from the client, then to it.
    pub volumes: [Volume; 2],
}

/// Commands get answers for as long as it lives.
pub(super) struct FlowPaths {
    flows: ArrayOfMaps<MapData, Hash<Tuple, Flow>>,
    marks: Marks,
}

impl FlowPaths {
    pub(super) fn publish(flows: Map, marks: Marks) -> Result<Arc<FlowPaths>> {
        let paths = Arc::new(FlowPaths { flows: flows.try_into()?, marks });
        *lock(&RUNNING) = Arc::downgrade(&paths);
        Ok(paths)
    }
}

/// Takes each connection's client, and what it dialled. `None` while no fast path runs.
pub(crate) fn flow_paths(asked: &[(SocketAddr, Frontend)]) -> Result<Option<Vec<FlowPath>>> {
    let Some(paths) = lock(&RUNNING).upgrade() else { return Ok(None) };
    let (flows, mut conntrack) = (paths.flows.get(&0, 0)?, Conntrack::open()?);
    let path = |(client, frontend): &(SocketAddr, Frontend)| {
        let ends = [*client, frontend.address()];
        let original = tuple(ConntrackTuple { protocol: frontend.protocol, ends });
        if let Some(there) = maps::get(&flows, &original)? {
            let reply = there.shortcut.translation.apply(&original).reversed();
            return Ok(of_admitted([Some(there), maps::get(&flows, &reply)?]));
        }
        let reason = match conntrack.find(&original)? {
            _ if frontend.protocol == Protocol::Sctp => Decline::OtherProtocol,
            None => Decline::NotTracked,
            Some(connection) => match connection.check_kind(paths.marks) {
                Err(reason) => reason,
                Ok(()) => most_telling([original, connection.reply].iter().filter_map(recall))
                    .or((!connection.is_answered).then_some(Decline::Unanswered))
                    .unwrap_or(Decline::NotAdmitted),
            },
        };
        Ok(FlowPath { reason: Some(reason.labels().1.into()), ..FlowPath::default() })
    };
    asked.iter().map(path).collect::<Result<_>>().map(Some)
}

fn of_admitted(directions: [Option<Flow>; 2]) -> FlowPath {
    let reasons = directions.map(|it| it.map_or(Some(Decline::NotAdmitted), |it| why_slow(&it)));
    let is_fast = reasons.contains(&None);
    // A direction that sends nothing has no lease, and needs none.
    let reason =
        most_telling(reasons.into_iter().flatten()).filter(|it| !(is_fast && is_idle(*it)));
    let volume = |Flow { meter, .. }| Volume { bytes: meter.bytes, packets: meter.packets };
    FlowPath {
        is_fast,
        reason: reason.map(|it| it.labels().1.into()),
        volumes: directions.map(|it| it.map(volume).unwrap_or_default()),
    }
}

fn why_slow(flow: &Flow) -> Option<Decline> {
    let lease = flow.shortcut.lease;
    let age = maps::now().wrapping_sub(lease.granted).cast_signed();
    let has_expired = age >= maps::in_ticks(LONGEST_LEASE).cast_signed();
    flow.declined()
        .or((lease.largest == 0).then_some(Decline::NoLease))
        .or(has_expired.then_some(Decline::LeaseExpired))
}

fn is_idle(reason: Decline) -> bool {
    matches!(reason, Decline::NoLease | Decline::LeaseExpired)
}

fn most_telling(reasons: impl Iterator<Item = Decline>) -> Option<Decline> {
    reasons.min_by_key(|it| (is_idle(*it), *it == Decline::OneDirection))
}

pub(super) fn remember(tuple: &Tuple, reason: Decline) {
    use Decline::{ConntrackHelper, NotEstablished, NotService, NotTracked, Unanswered};
    // Conntrack shows these, and a flood would fill the table with them.
    if matches!(reason, NotTracked | NotService | ConntrackHelper | NotEstablished | Unanswered) {
        return;
    }
    let mut turned_down = lock(&TURNED_DOWN);
    if turned_down.len() >= MOST_REMEMBERED {
        turned_down.clear();
    }
    turned_down.insert(*tuple, (reason, Instant::now()));
}

fn recall(tuple: &Tuple) -> Option<Decline> {
    let (reason, time) = *lock(&TURNED_DOWN).get(tuple)?;
    (time.elapsed() < REMEMBERED_FOR).then_some(reason)
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}
