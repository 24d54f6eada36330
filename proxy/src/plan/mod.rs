//! Service semantics: who goes where. No I/O happens here, and no policy is decided elsewhere.

mod address;
mod capabilities;
mod claims;
mod counts;
mod desired_state;
mod direct;
mod ejection;
pub(crate) mod explain;
mod hash_tables;
mod maglev;
mod name;
mod node;
mod planner;
mod pool;
mod route;
#[cfg(test)]
pub(crate) mod samples;
mod select;
mod service;
mod slots;
mod split;
#[cfg(test)]
mod tests;

pub(crate) use address::{Backend, Backends, Frontend};
pub(crate) use capabilities::Capabilities;
pub(crate) use counts::PlanCounts;
pub(crate) use desired_state::{Change, FamilyPlan, Plan, PodMatch, RouteChange, SetChange};
pub(crate) use direct::{DIRECT_ID_PREFIX, Direct, DirectMember};
pub(crate) use ejection::{Ejection, Ejections, Failure};
pub(crate) use hash_tables::HashTable;
pub(crate) use name::ServicePortName;
pub(crate) use node::NodeNetwork;
pub(crate) use planner::{HealthCheck, Outcome, Planner};
pub(crate) use pool::{Balancing, Member, Pool, PoolId};
pub(crate) use route::{Action, Client, FrontendKind, Masquerade, Route};

pub(crate) use crate::config::{Delivery, Scheduler};
