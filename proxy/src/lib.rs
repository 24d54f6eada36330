//! shunt, a Kubernetes Service proxy. `ARCHITECTURE.md` has the map.

mod config;
mod dataplane;
mod kernel;
mod metrics;
mod net;
mod plan;
#[cfg(test)]
mod testing;
