//! The proxy as a process. Watchers and servers share the main thread; syncs have their own, so
//! that a slow kernel never holds up a watch or a probe.

mod engine;
mod feeds;
mod inbox;
mod lock;
mod pacer;
mod programmer;
mod queries;
mod reload;
mod report;
mod sync_thread;
mod take_over_log;

use std::sync::Arc;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};

use self::engine::SyncEngine;
use self::inbox::Inbox;
pub(crate) use self::lock::Lock;
use self::programmer::Programmer;
use self::reload::Reloader;
use self::report::SyncReporter;
use self::sync_thread::SyncThread;
use crate::config::{Flags, LoadedConfig, LogSettings, Mode, Settings};
use crate::inspect::control;
use crate::serve::{self, EventRecorder, Health, HealthChecks, Servers};
use crate::source::{Api, Source};
use crate::traffic::{self, Tracker};
use crate::{conntrack, dataplane, kernel};

/// Runs until a signal asks it to stop. The rules stay, and carry traffic until the next start.
pub(crate) async fn run(
    flags: &Flags,
    loaded: &LoadedConfig,
    set_logging: fn(&LogSettings),
) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    tokio::select! {
        ended = proxy(flags, loaded, set_logging) => return ended,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("stopping; the rules stay in place");
    Ok(())
}

/// Writes the sysctls that need more privilege than the rules do. This is all of `--init-only`.
pub(crate) fn prepare_node(settings: &Settings) -> Result<()> {
    kernel::tuning::tune_conntrack(&settings.conntrack)?;
    if settings.traffic.is_on {
        traffic::prepare_node();
    }
    if settings.policy.localhost_node_ports {
        kernel::sysctl::ensure("net/ipv4/conf/all/route_localnet", 1)?;
    }
    if settings.mode == Mode::Ipvs {
        dataplane::ipvs::prepare_node(&settings.dataplane)?;
    }
    Ok(())
}

async fn proxy(flags: &Flags, loaded: &LoadedConfig, set_logging: fn(&LogSettings)) -> Result<()> {
    let settings = &loaded.settings;
    let (version, mode, node) = (env!("CARGO_PKG_VERSION"), settings.mode, &settings.node_name);
    tracing::info!(version, %mode, %node, "starting");
    let source = Source::open(&settings.source, &settings.node_name).await?;
    // Held to the end of the process, since the sync thread may outlive this function.
    std::mem::forget(tokio::task::spawn_blocking(Lock::wait).await??);
    let programmer = Programmer::open(settings)?;
    kernel::tuning::tune_process(settings.oom_score_adj);
    kernel::tuning::tune_conntrack(&settings.conntrack)?;
    let tracker = Tracker::start(settings)?;
    conntrack::start_monitor()?;
    let client = source.api().as_ref().map(Api::client);
    let (api, current_api) = watch::channel(source.api());
    let (events, current_events) = watch::channel(EventRecorder::new(client, &settings.node_name));
    events.borrow().started();

    let period = settings.pacing.sync_period;
    let health = Health::new(period);
    let servers = Servers::start(loaded, &health, &current_events).await?;
    let (health_checks, wanted_checks) = watch::channel(HealthChecks::default());
    let inbox = Arc::new(Inbox::default());
    let (notices, queued_notices) = mpsc::channel(serve::QUEUED_NOTICES);
    let report = SyncReporter::new(health.clone(), health_checks, notices);
    let engine = SyncEngine::new(programmer, report);
    let mut sync_thread = SyncThread::start(engine, Arc::clone(&inbox), settings.pacing)?;

    let sync = &sync_thread.handle();
    let answer = async |query| {
        let api = current_api.borrow().clone();
        queries::answer(query, sync, api.as_ref()).await
    };
    let (sources, new_sources) = mpsc::unbounded_channel();
    let in_force = loaded.clone();
    let reloader = Reloader { in_force, servers, sync, sources, api, events, tracker, set_logging };
    Err(tokio::select! {
        never = control::serve(answer) => match never {},
        never = serve::follow_health_checks(wanted_checks, &health, &current_events) => match never {},
        never = serve::follow_notices(queued_notices, &current_events) => match never {},
        never = reloader.follow(flags) => match never {},
        error = feeds::follow_objects(source, new_sources, period, &health, &inbox) => error,
        error = feeds::follow_addresses(period, &inbox) => error,
        error = sync_thread.died() => error,
    })
}
