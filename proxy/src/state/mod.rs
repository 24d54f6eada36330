//! What shunt remembers of the cluster: slim objects, and which Services an update touched.

mod backend_names;
mod cluster;
mod names;
mod notice;
mod objects;
mod updates;

pub(crate) use backend_names::backend_names;
pub(crate) use cluster::{Backing, Cluster};
pub(crate) use names::{BackendName, EndpointNames};
pub(crate) use notice::{Notice, Subject};
pub(crate) use objects::*;
pub(crate) use updates::{ObjectUpdates, Updates};
