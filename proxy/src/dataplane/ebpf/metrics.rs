//! What the fast path reports of itself.

use std::fmt;
use std::sync::{LazyLock, Mutex, PoisonError};

use aya::maps::{MapData, PerCpuArray};
use prometheus_client::encoding::{EncodeMetric, MetricEncoder};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use shunt_maps::Cpu;

use crate::metrics::register;

pub(super) type Cpus = PerCpuArray<MapData, [u64; size_of::<Cpu>() / 8]>;
type Gauges = Family<[(&'static str, &'static str); 1], Gauge>;

#[derive(Clone, Copy)]
pub(super) enum Layer {
    Socket,
    Flow,
}

impl Layer {
    pub(super) fn name(self) -> &'static str {
        match self {
            Layer::Socket => "socket",
            Layer::Flow => "flow",
        }
    }
}

struct Metrics {
    active: Gauges,
    entries: Gauges,
    capacity: Gauges,
    bytes: Gauges,
}

static CPUS: Mutex<Option<Cpus>> = Mutex::new(None);
static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let (packets, connects) = (KernelCounter(|cpu| cpu.packets), KernelCounter(|cpu| cpu.connects));
    register("shunt_fast_path_packets", "Packets that the flow layer carried", packets);
    register("shunt_fast_path_connects", "Connects that the socket layer translated", connects);
    let gauges = |name, help| register(name, help, Gauges::default());
    Metrics {
        active: gauges("shunt_fast_path_active", "1 for each layer whose programs are attached"),
        entries: gauges("shunt_map_entries", "Entries in an eBPF map"),
        capacity: gauges("shunt_map_capacity", "Entries that an eBPF map holds before it grows"),
        bytes: gauges("shunt_map_bytes", "Kernel memory that an eBPF map takes"),
    }
});

/// A count that the programs keep, summed over the CPUs at each scrape.
#[derive(Clone, Debug)]
struct KernelCounter(fn(Cpu) -> u64);

impl EncodeMetric for KernelCounter {
    fn encode(&self, encoder: MetricEncoder) -> fmt::Result {
        let cpus = CPUS.lock().unwrap_or_else(PoisonError::into_inner);
        let values = cpus.as_ref().and_then(|cpus| cpus.get(&0, 0).ok());
        let counts = values.iter().flat_map(|values| values.iter());
        ConstCounter::new(counts.map(|cpu| self.0(bytemuck::cast(*cpu))).sum::<u64>())
            .encode(encoder)
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Counter
    }
}

pub(super) fn count_from(cpus: Cpus) {
    *CPUS.lock().unwrap_or_else(PoisonError::into_inner) = Some(cpus);
}

pub(super) fn set_active(layer: Layer, active: bool) {
    METRICS.active.get_or_create(&[("layer", layer.name())]).set(active.into());
}

pub(super) fn map_use(map: &'static str, entries: usize, capacity: u32, bytes: i64) {
    let map = &[("map", map)];
    METRICS.entries.get_or_create(map).set(entries as i64);
    METRICS.capacity.get_or_create(map).set(capacity.into());
    METRICS.bytes.get_or_create(map).set(bytes);
}
