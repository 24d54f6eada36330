//! Kernel interfaces that several layers use.

pub(crate) mod addresses;
pub(crate) mod conntrack;
pub(crate) mod ipset;
pub(crate) mod netlink;
pub(crate) mod sysctl;
pub(crate) mod tuning;
