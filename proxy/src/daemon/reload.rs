//! Takes the settings of a changed config file, or none of them. An edit reaches every node at
//! once, so whatever it changes is tried beside what runs before that is let go.

use std::convert::Infallible;
use std::future::pending;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, ensure};
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use prometheus_client::metrics::gauge::Gauge;
use serde_json::Value as Json;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use super::engine::FirstSyncFailed;
use super::sync_thread::SyncHandle;
use crate::config::{ConfigWatcher, Flags, LoadedConfig, LogSettings, Settings};
use crate::kernel::tuning;
use crate::metrics;
use crate::serve::{EventRecorder, Servers};
use crate::source::{Api, Source};
use crate::traffic::Tracker;

const FIRST_RETRY_DELAY: Duration = Duration::from_secs(4);
/// Long, because a try may list the whole cluster, and every node makes it.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(600);

static REFUSED: LazyLock<Gauge> = LazyLock::new(|| {
    let help = "1 while the config file holds settings that shunt could not take";
    metrics::register("shunt_config_refused", help, Gauge::default())
});

/// The settings in force, and the parts of the proxy that depend on them.
pub(super) struct Reloader<'a> {
    pub in_force: LoadedConfig,
    pub servers: Servers,
    pub sync: &'a SyncHandle,
    pub sources: mpsc::UnboundedSender<Source>,
    pub api: watch::Sender<Option<Api>>,
    pub events: watch::Sender<EventRecorder>,
    pub tracker: Tracker,
    pub set_logging: fn(&LogSettings),
}

/// Settings that were tried and failed.
struct Refused {
    effective: Json,
    retries: ExponentialBackoff,
    /// `None` if the try wrote rules: another could disturb traffic again.
    next_try: Option<Instant>,
}

impl Reloader<'_> {
    pub(super) async fn follow(mut self, flags: &Flags) -> Infallible {
        REFUSED.set(0);
        let watcher = ConfigWatcher::new(flags, &self.in_force).inspect_err(|error| {
            tracing::error!("a change to the config file will need a restart: {error:#}");
        });
        let Ok(Some(mut file)) = watcher else { return pending().await };
        let (mut refused, mut reported) = (None::<Refused>, None);
        loop {
            let read = file.next().await;
            refused.take_if(|it| read.as_ref().is_ok_and(|read| read.effective != it.effective));
            let outcome = match read {
                Ok(loaded) if loaded.effective == self.in_force.effective => Ok(()),
                Ok(_) if refused.as_ref().is_some_and(|it| !it.is_due()) => continue,
                Ok(loaded) => self.take(&loaded).await.inspect_err(|error| {
                    refused.get_or_insert_with(|| Refused::new(loaded.effective)).failed(error);
                }),
                Err(error) => Err(error),
            };
            let reason = outcome.err().map(|error| format!("{error:#}"));
            REFUSED.set(reason.is_some().into());
            if let Some(reason) = reason.as_ref().filter(|_| reason != reported) {
                let note = format!("keeping the settings in force: {reason}");
                tracing::error!("{note}");
                self.events.borrow().config_refused(note);
            }
            reported = reason;
        }
    }

    /// The steps that may fail come first, and of those the one that writes rules comes last.
    async fn take(&mut self, loaded: &LoadedConfig) -> Result<()> {
        let (old, new) = (&self.in_force.settings, &loaded.settings);
        let has_new_source = (&old.source, &old.node_name) != (&new.source, &new.node_name);
        let source = if has_new_source { Some(tried_source(new).await?) } else { None };
        let listeners = self.servers.listen(&new.servers)?;
        self.sync.reconfigure(new.clone()).await?;

        (self.set_logging)(&new.logging);
        loaded.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        if old.oom_score_adj != new.oom_score_adj {
            tuning::tune_process(new.oom_score_adj);
        }
        if let Some(source) = source {
            let client = source.api().as_ref().map(Api::client);
            self.events.send_replace(EventRecorder::new(client, &new.node_name));
            self.api.send_replace(source.api());
            let _ = self.sources.send(source);
        }
        self.tracker.configure(new);
        self.servers.switch(listeners, loaded);
        self.in_force = loaded.clone();
        tracing::info!(mode = %new.mode, "the config file's new settings are in force");
        self.events.borrow().config_applied(new.mode);
        Ok(())
    }
}

/// Opens the source, and makes sure that it gives all that a sync and `/healthz` need.
async fn tried_source(settings: &Settings) -> Result<Source> {
    let mut source = Source::open(&settings.source, &settings.node_name).await?;
    let has_node = source.snapshot().await?.node.flatten().is_some();
    ensure!(has_node || source.api().is_none(), "there is no Node {:?}", settings.node_name);
    Ok(source)
}

impl Refused {
    fn new(effective: Json) -> Refused {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(FIRST_RETRY_DELAY)
            .with_max_delay(MAX_RETRY_DELAY)
            .without_max_times();
        Refused { effective, retries: backoff.build(), next_try: None }
    }

    fn failed(&mut self, error: &anyhow::Error) {
        let delay = self.retries.next().filter(|_| !error.is::<FirstSyncFailed>());
        self.next_try = delay.map(|delay| Instant::now() + delay);
    }

    fn is_due(&self) -> bool {
        self.next_try.is_some_and(|time| time <= Instant::now())
    }
}
