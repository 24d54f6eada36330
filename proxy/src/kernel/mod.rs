//! Small doors into the kernel that several parts use.

pub(crate) mod addresses;
pub(crate) mod conntrack;
pub(crate) mod netlink;
pub(crate) mod sysctl;
pub(crate) mod tuning;
