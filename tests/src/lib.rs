//! The lab and the packet scenarios.

pub mod guest;
