//! The connections that shunt's own rules reject or drop. Conntrack never lists those, so the rules
//! send their first packets here, through netfilter's log groups.

mod listener;
mod packet;
mod retries;

use std::net::SocketAddr;

pub(crate) use self::listener::listen;
use crate::net::Protocol;

/// For each reason and family, the rules log this many packets a second, and as many in a burst.
pub(crate) const FULLY_LOGGED_PER_SECOND: u32 = 1000;
/// Of the packets over that rate, they log one in this many.
pub(crate) const SAMPLING_INTERVAL: u32 = 128;
const FIRST_GROUP: u16 = 29_540;

/// The order gives the log groups, which rules of an earlier run may still use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    NoEndpoints,
    SourceRange,
    /// The traffic policy is Local, and only other nodes have endpoints.
    LocalPolicy,
}

impl Reason {
    pub(crate) const ALL: [Reason; 3] =
        [Reason::NoEndpoints, Reason::SourceRange, Reason::LocalPolicy];

    /// The log group of the packets within [`FULLY_LOGGED_PER_SECOND`].
    pub(crate) fn group(self) -> u16 {
        FIRST_GROUP + 2 * self as u16
    }

    /// The log group of the samples of the rest.
    pub(crate) fn sample_group(self) -> u16 {
        self.group() + 1
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Refusal {
    pub reason: Reason,
    pub protocol: Protocol,
    /// As the client dialled it, so an address of the node for a NodePort.
    pub destination: SocketAddr,
    /// It stands for [`SAMPLING_INTERVAL`] connections.
    pub is_sample: bool,
}

impl Refusal {
    pub(crate) fn connections(&self) -> u64 {
        if self.is_sample { SAMPLING_INTERVAL.into() } else { 1 }
    }
}

/// Called when rules that log could not be written, and the kernel turns out to lack the means.
pub(crate) fn warn_of_no_logging(cause: &anyhow::Error) {
    tracing::warn!(
        cause = format!("{cause:#}"),
        "the kernel cannot log packets, so rejected and dropped connections are not counted"
    );
}
