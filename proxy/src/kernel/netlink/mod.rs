//! Blocking netlink for the dataplanes: many messages a send, and dumps read as they stream.
//!
//! It carries nftables, IPVS, ipset and conntrack messages, for which netlink-packet-route has no
//! types.

mod batch;
mod socket;
pub(crate) mod wire;

pub(crate) use batch::{Attributes, Batch, attribute, attributes};
pub(crate) use socket::{GENERIC_HEADER, Socket};
