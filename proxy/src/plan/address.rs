//! The two ends of a Service: the frontend that a client dials, and a backend behind it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::net::{Family, Protocol};

/// Where clients connect. Sorts by family, then address, so a prefix is a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Frontend {
    /// Unspecified for a NodePort, which answers on each of the node's NodePort addresses.
    /// A frontend with an address of its own takes precedence over a NodePort.
    pub ip: IpAddr,
    pub port: u16,
    pub protocol: Protocol,
}

impl Frontend {
    pub(crate) fn node_port(family: Family, port: u16, protocol: Protocol) -> Frontend {
        Frontend { ip: family.unspecified(), port, protocol }
    }

    pub(crate) fn is_node_port(&self) -> bool {
        self.ip.is_unspecified()
    }

    pub(crate) fn family(&self) -> Family {
        Family::of(self.ip)
    }

    pub(crate) fn address(&self) -> SocketAddr {
        SocketAddr::new(self.ip, self.port)
    }
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address(), self.protocol)
    }
}

/// Where a connection may be sent. Always of its frontend's family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Backend {
    pub ip: IpAddr,
    pub port: u16,
}

impl Backend {
    pub(super) fn address_bits(&self) -> u128 {
        match self.ip {
            IpAddr::V4(ip) => ip.to_bits().into(),
            IpAddr::V6(ip) => ip.to_bits(),
        }
    }

    pub(crate) fn address(&self) -> SocketAddr {
        SocketAddr::new(self.ip, self.port)
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address().fmt(f)
    }
}

/// A list that is cheap to share.
pub(crate) type Backends = Arc<[Backend]>;
