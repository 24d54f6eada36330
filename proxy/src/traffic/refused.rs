//! Counts the connections that the rules reject or drop.

use std::sync::Once;

use super::{Failure, add_failures};
use crate::plan::Frontend;
use crate::refusals::{self, Reason, Refusal};

/// It need never stop: while tracking is off, the rules log nothing.
pub(super) fn start_counting() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        if let Err(error) = refusals::listen(count) {
            tracing::warn!("rejected and dropped connections are not counted: {error:#}");
        }
    });
}

fn count(refusal: Refusal) {
    let Refusal { reason, protocol, destination, is_sample } = refusal;
    let frontend = Frontend { ip: destination.ip(), port: destination.port(), protocol };
    let failure = match reason {
        Reason::NoEndpoints => Failure::NoEndpoints,
        Reason::SourceRange => Failure::SourceRange,
        Reason::LocalPolicy => Failure::LocalPolicy,
    };
    add_failures(frontend, failure, refusal.connections(), is_sample);
}
