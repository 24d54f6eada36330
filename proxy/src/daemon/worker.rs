//! The sync thread.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use tokio::sync::{mpsc, oneshot};

use super::engine::Engine;
use super::inbox::Inbox;
use super::pacer::Pacer;
use crate::config::Pacing;
use crate::inspect::{Query, Reply};

enum Errand {
    Answer(Query, oneshot::Sender<Result<Reply>>),
    Stop,
}

/// Puts questions to the sync thread, which answers between syncs.
pub(super) struct Errands(mpsc::Sender<Errand>);

impl Errands {
    pub(super) async fn ask(&self, query: Query) -> Result<Reply> {
        let (reply, replied) = oneshot::channel();
        let _ = self.0.send(Errand::Answer(query, reply)).await;
        replied.await.context("shunt is stopping")?
    }
}

pub(super) struct Worker {
    errands: mpsc::Sender<Errand>,
    /// Closes when the thread ends.
    ended: oneshot::Receiver<()>,
}

impl Worker {
    pub(super) fn start(mut engine: Engine, inbox: Arc<Inbox>, pacing: Pacing) -> Result<Worker> {
        let (errands, mut incoming) = mpsc::channel(8);
        let (alive, ended) = oneshot::channel();
        let work = async move {
            let _alive = alive;
            let mut pacer = Pacer::new(pacing);
            loop {
                tokio::select! {
                    due = pacer.next(&inbox.stirred) => {
                        if let Some(result) = engine.sync(inbox.take(), due) {
                            pacer.finished(result.is_ok());
                        }
                    }
                    errand = incoming.recv() => match errand {
                        Some(Errand::Answer(query, reply)) => drop(reply.send(engine.answer(&query))),
                        Some(Errand::Stop) | None => return,
                    },
                }
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        let thread = std::thread::Builder::new().name("sync".into());
        thread.spawn(move || runtime.block_on(work)).context("cannot start the sync thread")?;
        Ok(Worker { errands, ended })
    }

    pub(super) fn errands(&self) -> Errands {
        Errands(self.errands.clone())
    }

    pub(super) async fn died(&mut self) -> anyhow::Error {
        let _ = (&mut self.ended).await;
        anyhow!("the sync thread died")
    }

    /// Lets a running sync finish.
    pub(super) async fn stop(self) {
        let _ = self.errands.send(Errand::Stop).await;
        let _ = self.ended.await;
    }
}
