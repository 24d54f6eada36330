//! One flow, as text and as JSON.

use std::sync::Arc;
use std::time::Duration;

use serde::{Serialize, Serializer};
use serde_json::json;

use crate::cli::columns::{Column, or_dash, rounded};
use crate::dataplane::ebpf::FlowPath;
use crate::plan::ServicePortName;
use crate::state::{BackendName, ObjectKey};
use crate::traffic::{Flow, Volume};

pub(super) struct Row {
    pub flow: Flow,
    pub service: Arc<ServicePortName>,
    pub name: BackendName,
    /// `None` for one that has ended, and under `--follow`.
    pub path: Option<FlowPath>,
}

impl Row {
    /// The cells have one more, for the path.
    pub(super) const COLUMNS: [Column; 9] = [
        Column::text("SERVICE"),
        Column::text("CLIENT"),
        Column::text("FRONTEND"),
        Column::text("BACKEND"),
        Column::text("POD"),
        Column::text("NODE"),
        Column::text("STATE").at_least("unanswered".len()),
        Column::number("AGE").at_least("59m59s".len()),
        Column::number("BYTES"),
    ];

    pub(super) fn key(&self) -> ObjectKey {
        ObjectKey { namespace: self.service.namespace.clone(), name: self.service.name.clone() }
    }

    fn volumes(&self) -> Option<[Volume; 2]> {
        let mut volumes = self.flow.volumes?;
        let carried = self.path.iter().flat_map(|path| path.volumes);
        volumes.iter_mut().zip(carried).for_each(|(volume, more)| *volume += more);
        Some(volumes)
    }

    fn fast_path(&self) -> Option<&'static str> {
        self.path.as_ref().map(|path| match (path.is_fast, &path.reason) {
            (true, None) => "yes",
            (true, Some(_)) => "one-way",
            (false, _) => "no",
        })
    }

    fn reason(&self) -> Option<&str> {
        self.path.as_ref()?.reason.as_deref()
    }

    pub(super) fn cells(&self) -> [String; Row::COLUMNS.len() + 1] {
        let Flow { client, frontend, backend, state, age, .. } = self.flow;
        let bytes = self.volumes().map(|both| both.iter().map(|it| it.bytes as f64).sum());
        let path = Vec::from_iter(self.fast_path().into_iter().chain(self.reason()));
        [
            format!("{}/{}", self.service.namespace, self.service.name),
            client.to_string(),
            frontend.to_string(),
            backend.to_string(),
            or_dash(self.name.pod.as_ref()),
            or_dash(self.name.node.as_ref()),
            format!("{state:?}").to_lowercase(),
            or_dash(age.map(in_two_units)),
            or_dash(bytes.map(rounded)),
            or_dash(Some(path.join(": "))),
        ]
    }
}

impl Serialize for Row {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Flow { client, frontend, backend, state, age, .. } = self.flow;
        let row = json!({
            "namespace": self.service.namespace,
            "name": self.service.name,
            "port": self.service.port,
            "protocol": frontend.protocol,
            "client": client,
            "frontend": frontend.address(),
            "backend": backend.address(),
            "pod": self.name.pod,
            "node": self.name.node,
            "state": state,
            "age_seconds": age.map(|it| it.as_millis() as f64 / 1000.0),
            "sent": self.volumes().map(|[sent, _]| sent),
            "received": self.volumes().map(|[_, received]| received),
            "fast_path": self.fast_path(),
            "reason": self.reason(),
        });
        row.serialize(serializer)
    }
}

fn in_two_units(age: Duration) -> String {
    match age.as_secs() {
        ..10 => format!("{:.1}s", age.as_secs_f64()),
        seconds @ 10..60 => format!("{seconds}s"),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ 3600..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{:02}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_age_has_two_units_at_most() {
        let ages = [0, 59, 61, 3599, 3660, 90_000].map(Duration::from_secs).map(in_two_units);
        assert_eq!(ages, ["0.0s", "59s", "1m01s", "59m59s", "1h01m", "1d01h"]);
    }
}
