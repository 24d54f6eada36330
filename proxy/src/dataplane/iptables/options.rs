//! What the rules depend on besides the plan.

use crate::config::{DataplaneSettings, Marks};

#[derive(Clone, Copy, Debug)]
pub(super) struct Options {
    pub marks: Marks,
    pub drop_invalid: bool,
    /// The nfacct counters exist.
    pub count: bool,
    pub logs_refusals: bool,
}

impl Options {
    /// For output that must not depend on the node.
    pub(super) fn usual(settings: &DataplaneSettings) -> Options {
        let (marks, logs_refusals) = (settings.marks(), settings.logs_refusals);
        Options { marks, drop_invalid: true, count: false, logs_refusals }
    }
}
