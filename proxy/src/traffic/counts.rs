//! The figures that are kept, and a snapshot of all of them.

use std::ops::{AddAssign, Mul, Sub};

use serde::{Deserialize, Serialize};

use crate::plan::{Backend, ServicePortName};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    /// What `recent` covers: 10 to 15 seconds, or less just after the start.
    pub window_seconds: f64,
    /// Some of the recent figures are estimates.
    pub is_sampling: bool,
    /// One new connection in so many is now tracked, and stands for the others.
    pub sampling_one_in: u32,
    /// The Service ports that had traffic on this node, in order.
    pub services: Vec<ServiceTraffic>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ServiceTraffic {
    pub service: ServicePortName,
    pub figures: Figures,
    /// Those with an open connection, or with traffic in the last five minutes, in order.
    pub backends: Vec<BackendTraffic>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct BackendTraffic {
    pub backend: Backend,
    pub figures: Figures,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Figures {
    /// Established TCP connections, and the other protocols' flows in conntrack.
    pub open: u64,
    pub total: Counts,
    pub recent: Counts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Counts {
    /// Attempts, so failed ones too.
    pub connections: u64,
    pub failed: Failures,
    /// UDP flows that got no reply. That is no failure, since many protocols expect none.
    pub one_way: u64,
    /// By the clients.
    pub sent: Volume,
    pub received: Volume,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Failure {
    NoEndpoints,
    SourceRange,
    LocalPolicy,
    Refused,
    Unanswered,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Failures {
    pub no_endpoints: u64,
    pub source_range: u64,
    pub local_policy: u64,
    pub refused: u64,
    pub unanswered: u64,
}

/// Bytes are counted from the IP header on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Volume {
    pub bytes: u64,
    pub packets: u64,
}

impl Figures {
    /// It has an open connection, or has lately had traffic.
    pub(crate) fn is_active(&self) -> bool {
        self.open > 0 || self.recent != Counts::default()
    }
}

impl Failure {
    pub(crate) const ALL: [Failure; 5] = [
        Failure::NoEndpoints,
        Failure::SourceRange,
        Failure::LocalPolicy,
        Failure::Refused,
        Failure::Unanswered,
    ];
}

impl Failures {
    pub(crate) fn get(mut self, failure: Failure) -> u64 {
        *self.of(failure)
    }

    pub(crate) fn sum(self) -> u64 {
        Failure::ALL.into_iter().map(|failure| self.get(failure)).sum()
    }

    pub(super) fn of(&mut self, failure: Failure) -> &mut u64 {
        match failure {
            Failure::NoEndpoints => &mut self.no_endpoints,
            Failure::SourceRange => &mut self.source_range,
            Failure::LocalPolicy => &mut self.local_policy,
            Failure::Refused => &mut self.refused,
            Failure::Unanswered => &mut self.unanswered,
        }
    }
}

impl Counts {
    /// Combines each figure with its like in `other`.
    pub(super) fn zip(mut self, other: Counts, combine: fn(u64, u64) -> u64) -> Counts {
        for failure in Failure::ALL {
            *self.failed.of(failure) = combine(self.failed.get(failure), other.failed.get(failure));
        }
        Counts {
            connections: combine(self.connections, other.connections),
            failed: self.failed,
            one_way: combine(self.one_way, other.one_way),
            sent: self.sent.zip(other.sent, combine),
            received: self.received.zip(other.received, combine),
        }
    }
}

impl Volume {
    fn zip(self, other: Volume, combine: fn(u64, u64) -> u64) -> Volume {
        let bytes = combine(self.bytes, other.bytes);
        Volume { bytes, packets: combine(self.packets, other.packets) }
    }
}

impl AddAssign for Volume {
    fn add_assign(&mut self, other: Volume) {
        *self = self.zip(other, u64::saturating_add);
    }
}

/// Stops at zero: anyone may reset the kernel's counters.
impl Sub for Volume {
    type Output = Volume;

    fn sub(self, other: Volume) -> Volume {
        self.zip(other, u64::saturating_sub)
    }
}

impl Mul<u64> for Volume {
    type Output = Volume;

    fn mul(self, factor: u64) -> Volume {
        self.zip(Volume { bytes: factor, packets: factor }, u64::saturating_mul)
    }
}
