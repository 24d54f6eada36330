//! Service semantics: who goes where. No I/O happens here, and no policy is decided elsewhere.

mod route;
#[cfg(test)]
pub(crate) mod samples;
mod table;

pub(crate) use route::{
    Action, Backend, Backends, Client, Frontend, FrontendKind, Masquerade, Route, ServicePortName,
};
pub(crate) use table::{Change, FamilyPlan, Plan, PodMatch, RouteChange, SetChange};
