//! The Prometheus registry. Each part keeps its own metrics in statics that it registers here.

mod process;
mod requests;
mod sync;

use std::sync::atomic::AtomicU64;
use std::sync::{LazyLock, Mutex, PoisonError};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::prometheus_text;
pub(crate) use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use prometheus_client::metrics::family::Family as Labelled;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::{Metric, Registry};

pub(crate) use self::process::start_time;
pub(crate) use self::requests::record_get;
pub(crate) use self::sync::SYNC;
use crate::net::Family;

type FloatGauge = Gauge<f64, AtomicU64>;

static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(Mutex::default);

/// Exports `metric` and hands it back. A counter's name gains `_total` when it is exported.
pub(crate) fn register<M: Metric + Clone>(name: &str, help: &str, metric: M) -> M {
    let mut registry = REGISTRY.lock().unwrap_or_else(PoisonError::into_inner);
    registry.register(name, help, metric.clone());
    metric
}

/// Exports series that `collector` makes anew for each scrape.
pub(crate) fn register_collector(collector: impl Collector) {
    let mut registry = REGISTRY.lock().unwrap_or_else(PoisonError::into_inner);
    registry.register_collector(Box::new(collector));
}

/// Everything, in Prometheus's text format, whose media type is `CONTENT_TYPE`.
pub(crate) fn exposition() -> String {
    LazyLock::force(&SYNC);
    process::measure();
    let mut text = String::new();
    let registry = REGISTRY.lock().unwrap_or_else(PoisonError::into_inner);
    prometheus_text::encode(&mut text, &registry).expect("writing to a string cannot fail");
    text
}

/// A metric with the label `ip_family`.
pub(crate) struct PerFamily<M>(Labelled<[(&'static str, &'static str); 1], M>);

impl<M: Clone> PerFamily<M>
where
    Labelled<[(&'static str, &'static str); 1], M>: Metric,
{
    pub(crate) fn register(name: &str, help: &str, new: fn() -> M) -> PerFamily<M> {
        PerFamily(register(name, help, Labelled::new_with_constructor(new)))
    }

    pub(crate) fn of(&self, family: Family) -> M {
        self.0.get_or_create_owned(&[("ip_family", family.name())])
    }
}

/// Seconds since 1970, as timestamp gauges count them.
pub(crate) fn now() -> f64 {
    jiff::Timestamp::now().as_duration().as_secs_f64()
}
