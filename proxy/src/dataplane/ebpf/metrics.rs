//! What the fast path reports of itself.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex, PoisonError};

use aya::maps::{MapData, PerCpuArray};
use prometheus_client::encoding::{EncodeMetric, MetricEncoder};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use shunt_maps::{Counters, Decline};

use super::maps::{Resizable, Stored};
use crate::dataplane::nftables;
use crate::metrics::register;

type Gauges = Family<[(&'static str, &'static str); 1], Gauge>;

#[derive(Clone, Copy)]
pub(super) enum Layer {
    Pick,
    Flow,
}

impl Layer {
    pub(super) const ALL: [Layer; 2] = [Layer::Pick, Layer::Flow];

    pub(super) fn name(self) -> &'static str {
        match self {
            Layer::Pick => "pick",
            Layer::Flow => "flow",
        }
    }
}

struct Metrics {
    active: Gauges,
    entries: Gauges,
    capacity: Gauges,
    bytes: Gauges,
    xdp_links: Gauges,
}

static PROGRAM_COUNTERS: Mutex<Option<PerCpuArray<MapData, Counters>>> = Mutex::new(None);
/// What the proxy itself declined, by [`Decline`].
static DECLINED: [AtomicU64; Decline::ALL.len()] = [const { AtomicU64::new(0) }; _];

static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let counter = |name, help, read| register(name, help, ReadAtScrape(read));
    let carried = || program_counters().iter().map(|cpu| cpu.carried + cpu.carried_in_xdp).sum();
    counter("shunt_fast_path_packets", "Packets that the flow layer carried", carried);
    let in_xdp = || program_counters().iter().map(|cpu| cpu.carried_in_xdp).sum();
    counter("shunt_fast_path_xdp_packets", "Packets that the flow layer carried in XDP", in_xdp);
    let picks = || nftables::picks_taken().unwrap_or(0);
    counter(
        "shunt_fast_path_picks",
        "Connections that went to the backend that eBPF picked",
        picks,
    );
    counter("shunt_fast_path_connects", "Always 0: shunt translates no connect call", || 0);
    register("shunt_fast_path_declined", "What the fast path left to nftables, and why", Declines);
    let gauges = |name, help| register(name, help, Gauges::default());
    Metrics {
        active: gauges("shunt_fast_path_active", "1 for each layer whose programs are attached"),
        entries: gauges("shunt_map_entries", "Entries in an eBPF map"),
        capacity: gauges("shunt_map_capacity", "Entries that an eBPF map holds before it grows"),
        bytes: gauges("shunt_map_bytes", "Kernel memory that an eBPF map takes"),
        xdp_links: gauges("shunt_xdp_links", "Links with the XDP program, and those that it uses"),
    }
});

/// A counter that the kernel keeps.
#[derive(Clone, Debug)]
struct ReadAtScrape(fn() -> u64);

impl EncodeMetric for ReadAtScrape {
    fn encode(&self, encoder: MetricEncoder) -> fmt::Result {
        ConstCounter::new(self.0()).encode(encoder)
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Counter
    }
}

#[derive(Clone, Debug)]
struct Declines;

impl EncodeMetric for Declines {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let cpus = program_counters();
        Decline::ALL.iter().try_for_each(|decline| {
            let ((stage, reason), index) = (decline.labels(), *decline as usize);
            let by_programs: u64 = cpus.iter().map(|cpu| cpu.declined[index]).sum();
            let count = ConstCounter::new(by_programs + DECLINED[index].load(Ordering::Relaxed));
            count.encode(encoder.encode_family(&[("stage", stage), ("reason", reason)])?)
        })
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Counter
    }
}

/// One for each CPU.
fn program_counters() -> Vec<Counters> {
    let map = PROGRAM_COUNTERS.lock().unwrap_or_else(PoisonError::into_inner);
    map.as_ref().and_then(|map| map.get(&0, 0).ok()).map(|cpus| cpus.to_vec()).unwrap_or_default()
}

pub(super) fn count_from(counters: PerCpuArray<MapData, Counters>) {
    *PROGRAM_COUNTERS.lock().unwrap_or_else(PoisonError::into_inner) = Some(counters);
}

pub(super) fn count_decline(reason: Decline) {
    DECLINED[reason as usize].fetch_add(1, Ordering::Relaxed);
}

pub(super) fn set_active(layer: Layer, active: bool) {
    METRICS.active.get_or_create(&[("layer", layer.name())]).set(active.into());
}

pub(super) fn set_xdp_links(counts: [usize; 3]) {
    for (state, count) in ["attached", "receiving", "sending"].into_iter().zip(counts) {
        METRICS.xdp_links.get_or_create(&[("state", state)]).set(count as i64);
    }
}

/// In another mode, a layer that is off is no fault.
pub(super) fn clear_gauges() {
    let Metrics { active, entries, capacity, bytes, xdp_links } = &*METRICS;
    [active, entries, capacity, bytes, xdp_links].into_iter().for_each(Gauges::clear);
}

pub(super) fn map_use<K: Stored, V: Stored>(
    name: &'static str,
    map: &Resizable<K, V>,
    entries: usize,
) {
    let label = &[("map", name)];
    METRICS.entries.get_or_create(label).set(entries as i64);
    METRICS.capacity.get_or_create(label).set(map.capacity().into());
    METRICS.bytes.get_or_create(label).set(map.bytes().unwrap_or(0));
}
