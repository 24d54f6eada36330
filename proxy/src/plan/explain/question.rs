//! What can be asked, and what the answers are drawn from.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::net::{Family, Protocol};
use crate::plan::{Client, Frontend, NodeNetwork, Planner};
use crate::state::{Cluster, ObjectKey};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Target {
    Address(SocketAddr),
    /// Every port of an address.
    Ip(IpAddr),
    Service(ObjectKey),
    /// With the port's name or number.
    ServicePort(ObjectKey, SmolStr),
}

impl Target {
    pub(crate) fn ip(&self) -> Option<IpAddr> {
        match self {
            Target::Address(address) => Some(address.ip().to_canonical()),
            Target::Ip(ip) => Some(*ip),
            Target::Service(_) | Target::ServicePort(..) => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Origin {
    Address(IpAddr),
    Kind(Client),
    /// A pod's address of each family, if it has one.
    Pod([Option<IpAddr>; 2]),
}

impl Origin {
    pub(crate) fn address(self, family: Family) -> Option<IpAddr> {
        let addresses = match self {
            Origin::Address(ip) => [Some(ip), None],
            Origin::Kind(_) => [None; 2],
            Origin::Pod(addresses) => addresses,
        };
        addresses.into_iter().flatten().find(|ip| family.holds(*ip))
    }

    pub(crate) fn can_reach(self, family: Family) -> bool {
        matches!(self, Origin::Kind(_)) || self.address(family).is_some()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Question {
    pub target: Target,
    /// Without one: a pod for a cluster IP, and an outside client for the other frontends.
    pub from: Option<Origin>,
    /// Without one: TCP for an address with a port, and else all.
    pub protocol: Option<Protocol>,
}

impl Question {
    /// Whether the frontend is of the protocol and family that were asked for.
    pub(super) fn covers(&self, frontend: &Frontend) -> bool {
        self.protocol.is_none_or(|protocol| protocol == frontend.protocol)
            && self.from.is_none_or(|from| from.can_reach(frontend.family()))
    }
}

/// A plan, and what it was made from.
pub(crate) struct Explainer<'a> {
    pub cluster: &'a Cluster,
    pub planner: &'a Planner,
    pub host: &'a NodeNetwork,
}
