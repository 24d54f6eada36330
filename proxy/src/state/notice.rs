//! What a user should hear of as a Kubernetes Event.

use smol_str::SmolStr;

use super::ObjectKey;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Notice {
    pub about: Subject,
    pub reason: &'static str,
    pub note: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Subject {
    ThisNode,
    /// Every node notices the same, so the note must not name this one.
    Service {
        key: ObjectKey,
        uid: SmolStr,
    },
}
