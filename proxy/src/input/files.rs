//! Reads config files, credentials and manifests within the size limits.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::limits;

/// The text of a file of at most `most_bytes`, without its byte order mark.
pub(crate) fn read_text(path: &Path, most_bytes: usize) -> Result<String> {
    let read = || -> Result<String> {
        let too_large = || format!("it is {}", limits::over(most_bytes));
        let file = File::open(path)?;
        ensure!(file.metadata()?.len() <= most_bytes as u64, too_large());
        let mut bytes = Vec::new();
        // A pipe has no length to ask for.
        file.take(most_bytes as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= most_bytes, too_large());
        // A byte order mark overrules UTF-8: PowerShell's `>` writes UTF-16.
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!is_malformed, "it is not text in UTF-8 or UTF-16");
        Ok(text.into_owned())
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}
