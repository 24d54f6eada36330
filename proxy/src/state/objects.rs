//! Our own forms of Service, EndpointSlice and Node. They hold checked values, and only those
//! that shunt uses, because they make up most of the memory in a large cluster.

use std::fmt;
use std::net::IpAddr;
use std::num::{NonZeroU16, NonZeroU32};

use ipnet::IpNet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::EndpointNames;
use crate::config::{Delivery, Scheduler};
use crate::input::shorten;
use crate::net::{Family, Protocol};

/// The name of an object. It is not validated, so it is escaped and shortened when printed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct ObjectKey {
    pub namespace: SmolStr,
    pub name: SmolStr,
}

impl ObjectKey {
    /// Another object of the same namespace.
    pub(crate) fn sibling(&self, name: &SmolStr) -> ObjectKey {
        ObjectKey { namespace: self.namespace.clone(), name: name.clone() }
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (namespace, name) = (self.namespace.escape_debug(), self.name.escape_debug());
        f.write_str(&shorten(format_args!("{namespace}/{name}")))
    }
}

/// The values of an object that had to be skipped, each in a few words.
pub(crate) type Problems = Box<[String]>;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Service {
    /// Seconds since the epoch. If two Services claim one frontend, the older one gets it.
    pub created: i64,
    /// Why shunt does not proxy this Service, if it does not.
    pub unproxied: Option<Unproxied>,
    /// At most one per family.
    pub cluster_ips: Box<[IpAddr]>,
    pub ports: Box<[ServicePort]>,
    pub internal_local: bool,
    pub affinity: Option<NonZeroU32>,
    /// Boxed, because most Services have none of it.
    pub external_access: Option<Box<ExternalAccess>>,
    pub annotations: Option<Box<Annotations>>,
    pub problems: Problems,
}

impl Service {
    /// Empty without a split.
    pub(crate) fn split(&self) -> &[Share] {
        self.annotations.as_ref().map_or(&[], |it| &it.split)
    }

    /// Those of its annotations too.
    pub(crate) fn all_problems(&self) -> impl Iterator<Item = &String> {
        self.problems.iter().chain(self.annotations.iter().flat_map(|it| &it.problems))
    }
}

/// What a Service's `shunt/` annotations ask for.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Annotations {
    /// The Service's, by which `kubectl describe` finds an Event.
    pub uid: SmolStr,
    pub scheduler: Option<Scheduler>,
    pub forwarding: Option<Delivery>,
    /// Each Service once, and at least one share above 0. Empty without a split.
    pub split: Box<[Share]>,
    pub eject: Option<bool>,
    pub problems: Problems,
}

/// One entry of a split.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Share {
    /// In the namespace of the Service that has the split.
    pub service: SmolStr,
    /// Relative to the other shares.
    pub share: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Unproxied {
    Headless,
    ExternalName,
    /// The value of its `service.kubernetes.io/service-proxy-name` label.
    OtherProxy(SmolStr),
}

/// How a Service is reached from outside the cluster, its NodePorts aside.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ExternalAccess {
    pub external_local: bool,
    pub external_ips: Vec<IpAddr>,
    /// Those in VIP mode.
    pub load_balancer_ips: Vec<IpAddr>,
    /// Those in Proxy mode, whose traffic must reach the load balancer itself.
    pub proxy_mode_ips: Vec<IpAddr>,
    pub source_ranges: Vec<IpNet>,
    /// The families for which a source range was given and could not be read.
    pub unreadable_ranges: Vec<Family>,
    pub health_port: Option<NonZeroU16>,
    /// The Service's, if it has an address here: direct forwarding takes it for a shared secret.
    pub uid: SmolStr,
}

impl ExternalAccess {
    pub(crate) fn has_addresses(&self) -> bool {
        !(self.external_ips.is_empty() && self.load_balancer_ips.is_empty())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ServicePort {
    pub name: SmolStr,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<NonZeroU16>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Slice {
    /// The Service's name, in the slice's namespace.
    pub service: SmolStr,
    pub family: Family,
    pub ports: Box<[SlicePort]>,
    pub endpoints: Box<[Endpoint]>,
    pub names: EndpointNames,
    /// When the change that led to this version happened, by the controller's clock.
    pub triggered: Option<Timestamp>,
    pub problems: Problems,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SlicePort {
    pub name: SmolStr,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Endpoint {
    pub ip: IpAddr,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    pub locality: Locality,
    pub hints: Option<Box<Hints>>,
}

impl Endpoint {
    /// It may carry connections, if not new ones.
    pub(crate) fn is_usable(&self) -> bool {
        self.ready || self.serving
    }
}

/// What an endpoint's `nodeName` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Locality {
    ThisNode,
    OtherNode,
    Unnamed,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Hints {
    pub zones: Box<[SmolStr]>,
    /// Whether the node hints name this node. `None` without node hints.
    pub for_this_node: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Node {
    pub zone: Option<SmolStr>,
    /// The primary address of each family.
    pub primary_ips: Vec<IpAddr>,
    pub pod_cidrs: Vec<IpNet>,
    /// It is being deleted, so load balancers should stop sending to it.
    pub leaving: bool,
}
