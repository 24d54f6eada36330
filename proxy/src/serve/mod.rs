//! What shunt tells the cluster: probes, metrics, health checks of Services, and Events.

mod events;
mod health;
mod health_checks;
mod http;
mod listener;
mod notices;
mod pages;
mod servers;

use std::sync::LazyLock;

use ::http::StatusCode;
use ::http::header::ACCEPT;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family as Labelled;
use serde_json::json;

pub(crate) use self::events::EventRecorder;
pub(crate) use self::health::Health;
use self::health::Probe;
pub(crate) use self::health_checks::{HealthChecks, follow as follow_health_checks};
use self::http::{Request, Response};
pub(crate) use self::notices::{QUEUED_NOTICES, follow as follow_notices};
pub(crate) use self::servers::Servers;
use crate::config::LoadedConfig;
use crate::metrics;

type ResponseCounts = Labelled<[(&'static str, u16); 1], Counter>;

static PROBE_RESPONSES: LazyLock<[ResponseCounts; 2]> = LazyLock::new(|| {
    ["healthz", "livez"].map(|probe| {
        let help = format!("Answers to /{probe}, by status");
        metrics::register(&format!("kubeproxy_proxy_{probe}"), &help, ResponseCounts::default())
    })
});

fn answer_probe(path: &str, health: &Health) -> Response {
    let [healthz, livez] = &*PROBE_RESPONSES;
    let (probe, answers) = match path {
        "/healthz" => (Probe::Healthz, healthz),
        "/livez" => (Probe::Livez, livez),
        _ => return http::text(StatusCode::NOT_FOUND, "try /healthz or /livez\n"),
    };
    let (passes, body) = health.report(probe);
    let response = http::json(passes, &body);
    answers.get_or_create(&[("code", response.status().as_u16())]).inc();
    response
}

fn answer_metrics_port(request: &Request, config: &LoadedConfig, health: &Health) -> Response {
    let accept = request.headers.get(ACCEPT).and_then(|it| it.to_str().ok()).unwrap_or_default();
    match request.uri.path() {
        "/metrics" => http::response(StatusCode::OK, metrics::CONTENT_TYPE, metrics::exposition()),
        // Until then the kernel holds an earlier proxy's rules, of whatever mode.
        "/proxyMode" if !health.has_synced() => {
            http::text(StatusCode::SERVICE_UNAVAILABLE, "the first sync is still to come\n")
        }
        "/proxyMode" => http::text(StatusCode::OK, config.settings.mode.name()),
        "/configz" => http::json(true, &json!({"kubeproxy.config.k8s.io": config.effective})),
        "/healthz" => http::text(StatusCode::OK, "ok"),
        "/flagz" => pages::flagz(config, accept),
        "/statusz" => pages::statusz(accept),
        _ => http::text(StatusCode::NOT_FOUND, &format!("try {}\n", pages::PATHS.join(" "))),
    }
}
