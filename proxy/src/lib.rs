//! shunt, a Kubernetes Service proxy. `ARCHITECTURE.md` has the map.

mod cli;
mod config;
mod conntrack;
mod daemon;
mod dataplane;
mod doctor;
mod ejection;
mod input;
mod inspect;
mod kernel;
mod metrics;
mod neighbours;
mod net;
mod plan;
mod preflight;
mod probe;
mod refusals;
mod serve;
mod source;
mod state;
#[cfg(test)]
mod testing;
mod traffic;
#[cfg(feature = "benchmarks")]
#[doc(hidden)]
pub mod workloads;

pub use cli::run;
