//! Flags and the config file, resolved into one checked value. `table` lists the settings.

mod file;
mod flags;
mod load;
mod resolve;
mod scheduler;
mod setting;
mod settings;
mod table;
mod value;
mod watch;

pub(crate) use flags::{Flags, go_spellings};
pub(crate) use load::{LoadedConfig, RunMode, load, load_under_flags};
pub(crate) use scheduler::Scheduler;
pub(crate) use settings::*;
pub(crate) use watch::ConfigWatcher;

#[cfg(test)]
mod reference;
#[cfg(test)]
mod tests;
