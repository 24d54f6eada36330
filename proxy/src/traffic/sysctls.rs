//! The sysctls that tracking needs. They cost every connection a little, so they are put back.

use std::sync::Mutex;

use super::lock;
use crate::kernel::sysctl;

/// By default, events depend on a switch that all network namespaces share, and that a listener in
/// any pod turns off as it leaves. Timestamps give `shunt flows` a connection's age.
const NEEDED: [&str; 3] = [
    "net/netfilter/nf_conntrack_events",
    "net/netfilter/nf_conntrack_acct",
    "net/netfilter/nf_conntrack_timestamp",
];

static CHANGED: Mutex<Vec<(&str, u64)>> = Mutex::new(Vec::new());

/// Tracking goes on without them, and sees less.
pub(crate) fn prepare_node() {
    for name in NEEDED {
        match sysctl::read(name).and_then(|old| sysctl::ensure(name, 1).map(|()| old)) {
            Ok(1) => {}
            Ok(old) => lock(&CHANGED).push((name, old)),
            Err(error) => tracing::warn!("{error:#}; the figures on traffic may be incomplete"),
        }
    }
}

pub(super) fn restore() {
    for (name, old) in lock(&CHANGED).drain(..) {
        if let Err(error) = sysctl::ensure(name, old) {
            tracing::warn!("{error:#}");
        }
    }
}
