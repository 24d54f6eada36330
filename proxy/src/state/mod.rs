//! What shunt remembers of the cluster: slim objects, and which Services an update touched.

mod cluster;
mod names;
mod objects;
mod updates;

pub(crate) use cluster::Cluster;
pub(crate) use names::{BackendName, EndpointNames, backend_names};
pub(crate) use objects::*;
pub(crate) use updates::{ObjectUpdates, Updates};
