//! shunt's folder on the bpffs: `shunt/v1`, where the number is the layout of the maps.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use super::sys;

#[derive(Clone, Debug)]
pub(super) struct Pins {
    folder: PathBuf,
}

impl Pins {
    /// Touches nothing.
    pub(super) fn under(root: &Path) -> Pins {
        Pins { folder: root.join("shunt").join(format!("v{}", shunt_maps::LAYOUT)) }
    }

    pub(super) fn create(root: &Path) -> Result<Pins> {
        let kind = statfs(root).with_context(|| format!("cannot reach {}", root.display()))?;
        ensure!(kind.filesystem_type() == BPF_FS_MAGIC, "{} is not a bpffs", root.display());
        let pins = Pins::under(root);
        fs::create_dir_all(&pins.folder)
            .with_context(|| format!("cannot create {}", pins.folder.display()))?;
        Ok(pins)
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Removes what releases with other layouts left.
    pub(super) fn remove_others(&self) -> io::Result<()> {
        self.versions()?.filter(|folder| *folder != self.folder).try_for_each(remove_folder)
    }

    pub(super) fn remove_all(&self) -> io::Result<()> {
        match self.versions() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            versions => versions?.try_for_each(remove_folder).and(fs::remove_dir(self.parent())),
        }
    }

    pub(super) fn parent(&self) -> &Path {
        self.folder.parent().unwrap_or(&self.folder)
    }

    fn versions(&self) -> io::Result<impl Iterator<Item = PathBuf>> {
        Ok(fs::read_dir(self.parent())?.flatten().map(|entry| entry.path()))
    }
}

fn remove_folder(folder: PathBuf) -> io::Result<()> {
    for entry in fs::read_dir(&folder)? {
        // Unpinned, a link would linger until the kernel gets round to it. Maps refuse this.
        let _ = sys::open_pin(&entry?.path())
            .map(|pin| sys::detach_link(std::os::fd::AsFd::as_fd(&pin)));
    }
    fs::remove_dir_all(folder)
}
