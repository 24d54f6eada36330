//! What kube-proxy's own command line can ask for.

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;

use super::block_on;
use crate::config::{self, Action, Flags};
use crate::{daemon, dataplane};

pub(super) fn run(flags: &Flags) -> Result<ExitCode> {
    let loaded = config::load(flags)?;
    loaded.start_logging();
    let settings = &loaded.settings;
    let done = match &loaded.action {
        Action::Version => {
            let _ = writeln!(std::io::stdout(), "shunt v{}", env!("CARGO_PKG_VERSION"));
            Ok(())
        }
        Action::WriteConfig(path) => loaded.write_config(path),
        Action::Cleanup => daemon::Lock::take()
            .and_then(|_lock| dataplane::leftovers::remove_all(&settings.dataplane)),
        Action::InitOnly => daemon::prepare_node(settings),
        Action::Run => block_on(daemon::run(flags, &loaded)),
    };
    // Through the log, so that it is JSON where the rest is.
    Ok(done.map_or_else(
        |error| {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    ))
}
