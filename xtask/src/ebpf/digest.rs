//! Ties the committed object to its sources, with no eBPF toolchain. `cargo xtask ebpf` records
//! the digests, and a test compares them.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{fs, io};

use sha2::{Digest, Sha256};

pub const OBJECT: &str = "programs.o";
pub const RECORD: &str = "programs.sha256";

/// What `sha256sum` would print in `folder` for the object and all that it is built from.
pub fn current(folder: &Path) -> io::Result<String> {
    let fixed = [OBJECT, "maps/Cargo.toml", "programs/Cargo.toml", "programs/Cargo.lock"];
    let mut files = Vec::from(fixed.map(PathBuf::from));
    for sources in ["maps/src", "programs/src"] {
        for entry in fs::read_dir(folder.join(sources))? {
            files.push(Path::new(sources).join(entry?.file_name()));
        }
    }
    files.sort();
    let mut record = String::new();
    for file in files {
        for byte in Sha256::digest(fs::read(folder.join(&file))?) {
            let _ = write!(record, "{byte:02x}");
        }
        let _ = writeln!(record, "  {}", file.display());
    }
    Ok(record)
}
