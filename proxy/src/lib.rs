//! shunt, a Kubernetes Service proxy. `ARCHITECTURE.md` has the map.

mod config;
mod dataplane;
mod files;
mod kernel;
mod limits;
mod logging;
mod metrics;
mod net;
mod plan;
#[cfg(test)]
mod testing;
