//! The thread that sends the heartbeat and the probes, and forgets old flows.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use aya::maps::{Array, MapData};
use shunt_maps::Tuple;
use shunt_maps::direct::{Known, Node, Seconds, seconds};

use super::backends::Backends;
use super::{FLOWS, NODE};
use crate::dataplane::ebpf::maps::{self, Hash};
use crate::dataplane::ebpf::object::Object;
use crate::dataplane::ebpf::warn_once;
use crate::dataplane::ebpf::worker::Worker;

/// Long enough for a restart. Another proxy that takes the node over gets new connections after it.
const OPENS_FOR: Duration = Duration::from_secs(20);
const CARRIES_FOR: Duration = Duration::from_secs(600);

const TICK: Duration = Duration::from_millis(100);
const TICK_WHILE_PROBING: Duration = Duration::from_millis(10);
const HEARTBEAT_PERIOD: Duration = Duration::from_secs(2);
const SWEEP_PERIOD: Duration = Duration::from_secs(30);

struct Upkeep {
    node: Array<MapData, Node>,
    flows: Hash<Tuple, Known>,
    backends: Arc<Mutex<Backends>>,
    next_heartbeat: Instant,
    next_sweep: Instant,
}

pub(super) fn start(object: &Object, backends: Arc<Mutex<Backends>>) -> Result<Worker> {
    let mut upkeep = Upkeep {
        node: object.map(NODE)?.try_into()?,
        flows: object.map(FLOWS)?.try_into()?,
        backends,
        next_heartbeat: Instant::now(),
        next_sweep: Instant::now() + SWEEP_PERIOD,
    };
    Ok(Worker::spawn("direct", move |stop| {
        let mut pause = Duration::ZERO;
        while stop.wait(None, pause) {
            pause = upkeep.round().unwrap_or_else(|error| {
                warn_once("direct forwarding may fall back to NAT", format_args!("{error:#}"));
                TICK
            });
        }
    })?)
}

impl Upkeep {
    /// Returns the pause before the next one.
    fn round(&mut self) -> Result<Duration> {
        let is_probing = self.backends.lock().unwrap_or_else(PoisonError::into_inner).probe();
        if self.next_heartbeat <= Instant::now() {
            self.next_heartbeat = Instant::now() + HEARTBEAT_PERIOD;
            heartbeat(&mut self.node)?;
        }
        if self.next_sweep <= Instant::now() {
            self.next_sweep = Instant::now() + SWEEP_PERIOD;
            self.sweep()?;
        }
        Ok(if is_probing? { TICK_WHILE_PROBING } else { TICK })
    }

    /// Makes room, so that the kernel need not evict a connection that is only idle.
    fn sweep(&mut self) -> Result<()> {
        let now = now();
        maps::try_each(&mut self.flows, |flows, tuple, known| {
            let is_affinity = tuple.source_port == 0;
            if !is_affinity && known.is_over(tuple, now) {
                maps::remove(flows, tuple)
            } else {
                Ok(())
            }
        })
    }
}

pub(super) fn heartbeat(node: &mut Array<MapData, Node>) -> Result<()> {
    let [opens_until, carries_until] = [OPENS_FOR, CARRIES_FOR].map(|it| now() + in_seconds(it));
    Ok(node.set(0, Node { opens_until, carries_until }, 0)?)
}

pub(super) fn now() -> Seconds {
    in_seconds(maps::clock())
}

pub(super) fn in_seconds(duration: Duration) -> Seconds {
    seconds(duration.as_nanos() as u64)
}
