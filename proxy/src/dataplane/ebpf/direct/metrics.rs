//! What direct forwarding reports of itself. A node has these series from its first direct Service.

use std::fmt;
use std::sync::{LazyLock, Mutex, PoisonError};

use aya::maps::{MapData, PerCpuArray};
use prometheus_client::encoding::{EncodeMetric, MetricEncoder};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use shunt_maps::direct::{Counters, Outcome};

use crate::metrics::register;

type Gauges = Family<[(&'static str, &'static str); 1], Gauge>;

static COUNTERS: Mutex<Option<PerCpuArray<MapData, Counters>>> = Mutex::new(None);

static BACKENDS: LazyLock<Gauges> = LazyLock::new(|| {
    register("shunt_direct_packets", "What became of the packets for direct frontends", Packets);
    let backends = "Pairs of a direct frontend and a backend on another node";
    register("shunt_direct_backends", backends, Family::default())
});

#[derive(Clone, Debug)]
struct Packets;

impl EncodeMetric for Packets {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let map = COUNTERS.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(cpus) = map.as_ref().and_then(|map| map.get(&0, 0).ok()) else { return Ok(()) };
        Outcome::LABELS.into_iter().enumerate().try_for_each(|(index, (outcome, reason))| {
            let count = ConstCounter::new(cpus.iter().map(|cpu| cpu[index]).sum::<u64>());
            count.encode(encoder.encode_family(&[("outcome", outcome), ("reason", reason)])?)
        })
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Counter
    }
}

pub(super) fn count_from(counters: PerCpuArray<MapData, Counters>) {
    LazyLock::force(&BACKENDS);
    *COUNTERS.lock().unwrap_or_else(PoisonError::into_inner) = Some(counters);
}

pub(super) fn stop() {
    if COUNTERS.lock().unwrap_or_else(PoisonError::into_inner).take().is_some() {
        set_remote_backends([0; 2]);
    }
}

pub(super) fn set_remote_backends([not_ready, ready]: [i64; 2]) {
    for (state, count) in [("not_ready", not_ready), ("ready", ready)] {
        BACKENDS.get_or_create(&[("state", state)]).set(count);
    }
}
