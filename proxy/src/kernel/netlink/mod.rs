//! Blocking netlink for the dataplanes: many messages a send, and dumps read as they stream.

mod batch;
mod socket;

pub(crate) use batch::{Attributes, Batch, attribute, attributes};
pub(crate) use socket::Socket;
