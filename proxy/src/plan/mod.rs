//! Service semantics: who goes where. No I/O happens here, and no policy is decided elsewhere.

mod claims;
pub(crate) mod explain;
mod node;
mod planner;
mod route;
#[cfg(test)]
pub(crate) mod samples;
mod select;
mod service;
mod table;
mod tally;
#[cfg(test)]
mod tests;

pub(crate) use node::Host;
pub(crate) use planner::{HealthCheck, Outcome, Planner};
pub(crate) use route::{
    Action, Backend, Backends, Client, Frontend, FrontendKind, Masquerade, Route, ServicePortName,
};
pub(crate) use table::{Change, FamilyPlan, Plan, PodMatch, RouteChange, SetChange};
pub(crate) use tally::Tally;
