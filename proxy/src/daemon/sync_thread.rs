//! The sync thread.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{MissedTickBehavior, interval};

use super::engine::SyncEngine;
use super::inbox::Inbox;
use super::pacer::Pacer;
use crate::config::{Pacing, Settings};
use crate::inspect::{Query, Reply};

/// How often to look for the end of a check, and for a changed firewall. A change to that is
/// followed at the second look.
const FIREWALL_PERIOD: Duration = Duration::from_millis(200);

enum SyncRequest {
    Answer(Query, oneshot::Sender<Result<Reply>>),
    Reconfigure(Box<Settings>, oneshot::Sender<Result<()>>),
}

/// Sends requests to the sync thread, which handles them between syncs.
pub(super) struct SyncHandle(mpsc::Sender<SyncRequest>);

impl SyncHandle {
    pub(super) async fn ask(&self, query: Query) -> Result<Reply> {
        self.request(|reply| SyncRequest::Answer(query, reply)).await
    }

    /// Returns once the kernel has the rules of `settings`, or after a failure the old ones again.
    pub(super) async fn reconfigure(&self, settings: Settings) -> Result<()> {
        self.request(|reply| SyncRequest::Reconfigure(Box::new(settings), reply)).await
    }

    async fn request<T>(
        &self,
        request: impl FnOnce(oneshot::Sender<Result<T>>) -> SyncRequest,
    ) -> Result<T> {
        let (reply, replied) = oneshot::channel();
        let _ = self.0.send(request(reply)).await;
        replied.await.context("shunt is stopping")?
    }
}

pub(super) struct SyncThread {
    requests: mpsc::Sender<SyncRequest>,
    /// Closes when the thread ends.
    ended: oneshot::Receiver<()>,
}

impl SyncThread {
    pub(super) fn start(
        mut engine: SyncEngine,
        inbox: Arc<Inbox>,
        pacing: Pacing,
    ) -> Result<SyncThread> {
        let (requests, mut incoming) = mpsc::channel(8);
        let (alive, ended) = oneshot::channel();
        let work = async move {
            let _alive = alive;
            let mut pacer = Pacer::new(pacing);
            let mut firewall = interval(FIREWALL_PERIOD);
            firewall.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                tokio::select! {
                    due = pacer.next(&inbox.posted) => {
                        if let Some(result) = engine.sync(inbox.take(), due) {
                            pacer.finished(result.is_ok());
                        }
                    }
                    rulings = engine.rulings() => {
                        if !engine.eject(&rulings) {
                            inbox.posted.notify_one();
                        }
                    }
                    _ = firewall.tick() => {
                        if !(engine.finish_check() && engine.follow_firewall()) {
                            inbox.posted.notify_one();
                        }
                    }
                    request = incoming.recv() => match request {
                        Some(SyncRequest::Answer(query, reply)) => drop(reply.send(engine.answer(&query))),
                        Some(SyncRequest::Reconfigure(settings, reply)) => {
                            let outcome = engine.reconfigure(&settings);
                            if outcome.is_ok() {
                                pacer = Pacer::new(settings.pacing);
                            }
                            // Starts the retries, should the kernel be left out of sync.
                            inbox.posted.notify_one();
                            drop(reply.send(outcome));
                        }
                        None => return,
                    },
                }
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        let thread = std::thread::Builder::new().name("sync".into());
        thread.spawn(move || runtime.block_on(work)).context("cannot start the sync thread")?;
        Ok(SyncThread { requests, ended })
    }

    pub(super) fn handle(&self) -> SyncHandle {
        SyncHandle(self.requests.clone())
    }

    pub(super) async fn died(&mut self) -> anyhow::Error {
        let _ = (&mut self.ended).await;
        anyhow!("the sync thread died")
    }
}
