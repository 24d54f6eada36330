//! The backends that this node avoids for now, and which of them a pool can do without.

use std::fmt;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{Backend, ServicePortName};
use crate::net::Family;

/// What a backend was ejected for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Failure {
    Unanswered,
    Refused,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Failure::Unanswered => "it leaves connections unanswered",
            Failure::Refused => "it refuses connections",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ejection {
    pub backend: Backend,
    pub failure: Failure,
}

/// For each TCP port of a Service and each family, latest first.
#[derive(Debug, Default)]
pub(crate) struct Ejections(FxHashMap<(ServicePortName, Family), Vec<Ejection>>);

impl Ejections {
    pub(crate) fn of(&self, port: &ServicePortName, family: Family) -> &[Ejection] {
        self.0.get(&(port.clone(), family)).map_or(&[], Vec::as_slice)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (&ServicePortName, &Ejection)> {
        self.0.iter().flat_map(|((port, _), out)| out.iter().map(move |ejection| (port, ejection)))
    }

    pub(super) fn set(&mut self, port: &ServicePortName, family: Family, out: Vec<Ejection>) {
        match out.is_empty() {
            true => self.0.remove(&(port.clone(), family)),
            false => self.0.insert((port.clone(), family), out),
        };
    }
}

/// Those of `ejections` that hold in a pool of the sorted `backends`: the latest, up to half of it.
/// The limit is applied here, because a pool may be local, or have shrunk since the ejection.
pub(super) fn within_limit(ejections: &[Ejection], backends: &[Backend]) -> Vec<Ejection> {
    let members = ejections.iter().filter(|it| backends.binary_search(&it.backend).is_ok());
    members.take(backends.len() / 2).copied().collect()
}
