//! The files that an operator hands to shunt: reading them within limits, and following them.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use notify::event::{AccessKind, AccessMode};
use notify::{EventKind, RecursiveMode, Watcher};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::limits;

/// The text of a UTF-8 file of at most `most_bytes`, without its byte order mark.
pub(crate) fn read_text(path: &Path, most_bytes: u64) -> Result<String> {
    let read = || -> Result<String> {
        let too_large = || format!("it is over the limit of {} MiB", most_bytes >> 20);
        let file = File::open(path)?;
        ensure!(file.metadata()?.len() <= most_bytes, too_large());
        let mut text = String::new();
        // A pipe has no length to ask for.
        let length = file.take(most_bytes + 1).read_to_string(&mut text)?;
        ensure!(length as u64 <= most_bytes, too_large());
        if text.starts_with('\u{feff}') {
            text.remove(0);
        }
        Ok(text)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Errors of one line, and bounds on nesting and aliases. The file's size bounds the rest.
pub(crate) fn yaml_options() -> serde_saphyr::Options {
    serde_saphyr::options! {
        with_snippet: false,
        strict_booleans: true,
        budget: serde_saphyr::budget! {
            max_depth: limits::YAML_DEPTH,
            max_reader_input_bytes: None,
            max_documents: usize::MAX,
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_total_scalar_bytes: limits::MANIFEST_BYTES as usize,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! {
            max_total_replayed_events: limits::YAML_ALIAS_EXPANSION,
        },
    }
}

/// Tells when a file, or a folder's content, may have changed. The caller compares.
pub(crate) struct Follower {
    path: PathBuf,
    watcher: notify::RecommendedWatcher,
    stirred: Arc<Notify>,
}

impl Follower {
    /// A writer that pauses for less than this is not read half-way.
    const QUIET: Duration = Duration::from_millis(15);
    const LONGEST_SETTLING: Duration = Duration::from_millis(500);
    /// Some file systems send no events.
    const POLL: Duration = Duration::from_secs(5);

    /// Make it before the first read, so that no change falls between the two.
    pub(crate) fn new(path: &Path) -> Result<Follower> {
        let stirred = Arc::new(Notify::new());
        let stir = Arc::clone(&stirred);
        let watcher = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
            match event.map(|event| event.kind) {
                Ok(EventKind::Access(kind)) if kind != AccessKind::Close(AccessMode::Write) => {}
                _ => stir.notify_one(),
            }
        });
        let cannot_follow = || format!("cannot follow {}", path.display());
        let watcher = watcher.with_context(cannot_follow)?;
        let path = std::path::absolute(path).with_context(cannot_follow)?;
        let mut follower = Follower { path, watcher, stirred };
        follower.watch();
        Ok(follower)
    }

    /// Returns after a change has settled, and also now and then without one.
    pub(crate) async fn changed(&mut self) {
        if timeout(Follower::POLL, self.stirred.notified()).await.is_ok() {
            let latest = Instant::now() + Follower::LONGEST_SETTLING;
            while timeout(Follower::QUIET, self.stirred.notified()).await.is_ok()
                && Instant::now() < latest
            {}
        }
        self.watch();
    }

    /// Editors and ConfigMap volumes replace a file rather than write to it, so the watch is on
    /// its folder, and is renewed because that may have been replaced too.
    fn watch(&mut self) {
        let folder = if self.path.is_dir() { Some(&*self.path) } else { self.path.parent() };
        if let Some(folder) = folder
            && let Err(error) = self.watcher.watch(folder, RecursiveMode::NonRecursive)
        {
            tracing::debug!(%error, "cannot watch a folder; polling it instead");
        }
    }
}
