//! Sends notices as Events. Every node notices the same things about a Service, so such an Event is
//! named after its content: the API server keeps the first, and refuses the other nodes' copies.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use super::EventRecorder;
use crate::state::{Notice, Subject};

/// Notices beyond this many in the queue are only logged.
pub(crate) const QUEUED_NOTICES: usize = 256;
/// Each Event waits for a random part of a window, so that nodes do not all send at once.
const MIN_WINDOW: Duration = Duration::from_secs(2);
const MAX_WINDOW: Duration = Duration::from_secs(120);

pub(crate) async fn follow(
    mut notices: mpsc::Receiver<Notice>,
    events: &watch::Receiver<EventRecorder>,
) -> Infallible {
    let mut window = MIN_WINDOW;
    while let Some(Notice { about, reason, note }) = notices.recv().await {
        let events = events.borrow().clone();
        let Subject::Service { key, uid } = about else {
            events.warn_of_node(reason, note);
            continue;
        };
        sleep(window.mul_f64(fastrand::f64())).await;
        let is_first = events.warn_of_service_once(&key, &uid, reason, note).await;
        // A node that is not the first leaves the rest of its queue to those ahead of it.
        window = match is_first || notices.is_empty() {
            true => MIN_WINDOW,
            false => MAX_WINDOW.min(window * 2),
        };
    }
    pending().await
}
