//! Ties the committed object to its sources, with no eBPF toolchain. `cargo xtask ebpf` records
//! the digests, and a test compares them.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{fs, io};

use sha2::{Digest, Sha256};

/// Each object, with the binary of `ebpf/programs` that it is made from.
pub const OBJECTS: [(&str, &str); 2] =
    [("programs.o", "shunt-programs"), ("direct.o", "shunt-direct")];
pub const RECORD: &str = "programs.sha256";

/// What `sha256sum` would print in `folder` for the objects and all that they are built from.
pub fn current(folder: &Path) -> io::Result<String> {
    let fixed = ["maps/Cargo.toml", "programs/Cargo.toml", "programs/Cargo.lock"];
    let mut files = Vec::from(fixed.map(PathBuf::from));
    files.extend(OBJECTS.map(|(object, _)| PathBuf::from(object)));
    for sources in ["maps/src", "programs/src", "programs/src/direct"] {
        for entry in fs::read_dir(folder.join(sources))? {
            files.push(Path::new(sources).join(entry?.file_name()));
        }
    }
    files.retain(|file| folder.join(file).is_file());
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
