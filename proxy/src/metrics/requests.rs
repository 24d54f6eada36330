//! Requests to the API server, under the names that Kubernetes dashboards ask for.

use std::sync::LazyLock;
use std::time::Duration;

use http::StatusCode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family as Labelled;
use prometheus_client::metrics::histogram::Histogram;

use super::register;

type Labels<const N: usize> = [(&'static str, String); N];

static COUNT: LazyLock<Labelled<Labels<3>, Counter>> = LazyLock::new(|| {
    register(
        "rest_client_requests",
        "List and watch requests to the API server",
        Labelled::default(),
    )
});

static DURATION: LazyLock<Labelled<Labels<2>, Histogram>> = LazyLock::new(|| {
    let new: fn() -> Histogram =
        || Histogram::new([0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0]);
    register(
        "rest_client_request_duration_seconds",
        "Time until the API server began its answer",
        Labelled::new_with_constructor(new),
    )
});

/// Counts a list or a watch. `status` is `None` when no answer came.
pub(crate) fn record_get(host: &str, status: Option<StatusCode>, took: Duration) {
    let code = status.as_ref().map_or("<error>", StatusCode::as_str);
    let host = ("host", host.to_owned());
    COUNT.get_or_create(&[("code", code.into()), host.clone(), ("method", "GET".into())]).inc();
    DURATION.get_or_create(&[host, ("verb", "GET".into())]).observe(took.as_secs_f64());
}
