//! Flags and the config file, resolved into one checked value.

mod settings;

pub(crate) use settings::*;
