//! Where the watchers leave news for the sync thread. Posting never waits for a sync.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;

use crate::plan::Host;
use crate::state::Updates;

#[derive(Default)]
pub(super) struct Inbox {
    news: Mutex<News>,
    pub stirred: Notify,
}

#[derive(Default)]
pub(super) struct News {
    pub updates: Updates,
    pub host: Option<Host>,
}

impl Inbox {
    pub(super) fn post(&self, updates: Updates) {
        self.lock().updates.absorb(updates);
        self.stirred.notify_one();
    }

    pub(super) fn post_host(&self, host: Host) {
        self.lock().host = Some(host);
        self.stirred.notify_one();
    }

    pub(super) fn take(&self) -> News {
        std::mem::take(&mut self.lock())
    }

    fn lock(&self) -> MutexGuard<'_, News> {
        self.news.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
