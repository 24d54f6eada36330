//! The files that the guest copies into its own memory as it boots.
//!
//! Opening a file of the machine, or following a link there, takes a round trip through qemu even
//! when its content is cached. For the tools that a lab launches by the hundred, those trips cost
//! more than the tools' own work.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::tools;

const PROGRAMS: [&str; 6] = ["ip", "xtables-nft-multi", "ipvsadm", "ipset", "nft", "sh"];
const EXTENSIONS: &str = "/usr/lib/x86_64-linux-gnu/xtables";
const USUAL_EXTENSIONS: &str = "standard tcp udp set comment conntrack addrtype mark connmark \
    statistic recent limit MARK CONNMARK REJECT MASQUERADE DNAT NFLOG";

/// Each file and each link on the way to it, by a path that has no link in it.
pub(super) fn files(modprobe: &Path) -> Result<BTreeSet<PathBuf>> {
    let mut wanted: Vec<PathBuf> = PROGRAMS.iter().flat_map(|name| tools::find(name)).collect();
    wanted.push(modprobe.into());
    let shell = Shell::new()?;
    let programs = &wanted;
    let libraries = cmd!(shell, "ldd {programs...}").ignore_status().ignore_stderr().read()?;
    let libraries = libraries.split_whitespace().filter(|word| word.starts_with('/'));
    wanted.extend(libraries.map(PathBuf::from).chain(["/etc/ld.so.cache".into()]));
    for name in USUAL_EXTENSIONS.split(' ') {
        wanted.extend(
            ["xt", "ipt", "ip6t"].map(|of| format!("{EXTENSIONS}/lib{of}_{name}.so").into()),
        );
    }

    let mut found = BTreeSet::new();
    wanted.iter().filter(|path| path.is_file()).try_for_each(|path| trace(path, &mut found))?;
    Ok(found)
}

fn trace(path: &Path, found: &mut BTreeSet<PathBuf>) -> Result<()> {
    for step in path.ancestors().filter(|step| step.is_symlink() || step.is_file()) {
        let Some((folder, name)) = step.parent().zip(step.file_name()) else { continue };
        let folder = folder.canonicalize()?;
        if found.insert(folder.join(name)) && step.is_symlink() {
            trace(&folder.join(fs::read_link(step)?), found)?;
        }
    }
    Ok(())
}
