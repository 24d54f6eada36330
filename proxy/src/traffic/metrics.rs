//! The ledger as Prometheus series, made anew for each scrape.

use std::fmt;
use std::sync::{LazyLock, Once};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::gauge::ConstGauge;

use super::ledger::Series;
use super::{Figures, LEDGER, lock, names};
use crate::metrics;

/// The `service` of the sum beyond the limit. No Service can have this name.
const OTHERS: &str = "(other)";

pub(super) static OVERRUNS: LazyLock<Counter> = LazyLock::new(|| {
    let help = "Times that conntrack's events came too fast, and some were lost";
    metrics::register("shunt_traffic_overruns", help, Counter::default())
});

/// A value, and the label that sets it apart from the others of the same figures.
type Value = (Option<(&'static str, &'static str)>, u64);
type Metric = (&'static str, &'static str, MetricType, fn(&Figures) -> Vec<Value>);

const METRICS: [Metric; 5] = [
    ("connections", "New connections, failed ones included", MetricType::Counter, |it| {
        vec![(None, it.total.connections)]
    }),
    ("open_connections", "Open connections", MetricType::Gauge, |it| vec![(None, it.open)]),
    ("failed_connections", "New connections that failed", MetricType::Counter, |it| {
        let failed = it.total.failed;
        let reasons = [
            ("no_endpoints", failed.no_endpoints),
            ("policy", failed.source_range + failed.local_policy),
            ("refused", failed.refused),
            ("unanswered", failed.unanswered),
        ];
        reasons.map(|(reason, count)| (Some(("reason", reason)), count)).into()
    }),
    ("bytes", "Bytes, from the IP header on", MetricType::Counter, |it| {
        by_direction(it.total.sent.bytes, it.total.received.bytes)
    }),
    ("packets", "Packets", MetricType::Counter, |it| {
        by_direction(it.total.sent.packets, it.total.received.packets)
    }),
];

fn by_direction(sent: u64, received: u64) -> Vec<Value> {
    vec![(Some(("direction", "to_backend")), sent), (Some(("direction", "to_client")), received)]
}

pub(super) fn register() {
    static ONCE: Once = Once::new();
    LazyLock::force(&OVERRUNS);
    ONCE.call_once(|| metrics::register_collector(LedgerCollector));
}

#[derive(Debug)]
struct LedgerCollector;

impl Collector for LedgerCollector {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let read = lock(&LEDGER).as_ref().map(|it| (it.series(), it.is_sampling()));
        let Some((series, is_sampling)) = read else { return Ok(()) };
        let help = "1 while the recent figures on traffic are estimated from a sample";
        let sampling =
            encoder.encode_descriptor("shunt_traffic_sampling", help, None, MetricType::Gauge)?;
        ConstGauge::new(i64::from(is_sampling)).encode(sampling)?;

        let (services, backends): (Vec<_>, Vec<_>) =
            series.iter().partition(|it| it.backend.is_none());
        encode(&mut encoder, "shunt_service", &services)?;
        if backends.is_empty() { Ok(()) } else { encode(&mut encoder, "shunt_backend", &backends) }
    }
}

fn encode(encoder: &mut DescriptorEncoder<'_>, prefix: &str, all: &[&Series]) -> fmt::Result {
    let labels = labels(all);
    for (name, help, kind, values) in METRICS {
        let name = format!("{prefix}_{name}");
        let mut metric = encoder.encode_descriptor(&name, help, None, kind)?;
        for (series, labels) in all.iter().zip(&labels) {
            for (label, value) in values(&series.figures) {
                let labels = labels.iter().map(|(name, value)| (*name, value.as_str()));
                let labels = Vec::from_iter(labels.chain(label));
                let line = metric.encode_family(&labels)?;
                match kind {
                    MetricType::Gauge => ConstGauge::new(value.cast_signed()).encode(line),
                    _ => ConstCounter::new(value).encode(line),
                }?;
            }
        }
    }
    Ok(())
}

/// The series of one Service port come together.
fn labels(all: &[&Series]) -> Vec<Vec<(&'static str, String)>> {
    let mut labels = Vec::new();
    for of_port in all.chunk_by(|a, b| a.service == b.service) {
        let port = of_port[0].service.as_deref();
        let values = port.map_or(["", OTHERS, ""], |it| [&it.namespace, &it.name, &it.port]);
        let shared = || ["namespace", "service", "port"].into_iter().zip(values.map(String::from));
        let names =
            port.filter(|_| of_port[0].backend.is_some()).map(names::of).unwrap_or_default();
        labels.extend(of_port.iter().map(|series| {
            let own = series.backend.map(|backend| {
                let name = names.get(&backend.address()).cloned().unwrap_or_default();
                let [pod, node] = [name.pod, name.node].map(|it| it.unwrap_or_default().into());
                [("backend", backend.to_string()), ("backend_pod", pod), ("backend_node", node)]
            });
            shared().chain(own.into_iter().flatten()).collect()
        }));
    }
    labels
}
