//! shunt's folder on the bpffs: `shunt/v3`, where the number is the layout of the maps.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, Map, MapData};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

pub(super) const CONTROL: &str = "shunt_control";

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

    pub(super) fn open(&self, name: &str) -> Option<Map> {
        open(&self.path(name))
    }

    /// Makes the programs that any release left behind decline everything, by zeroing their
    /// control map. Where there is no such map, there is nothing to turn off.
    pub(super) fn turn_programs_off(&self) {
        fn zero<const BYTES: usize>(control: &Path) -> Option<()> {
            Array::<_, [u8; BYTES]>::try_from(open(control)?).ok()?.set(0, [0; BYTES], 0).ok()
        }
        const LAYOUT_1_BYTES: usize = 96;
        const LAYOUT_2_BYTES: usize = 32;
        zero::<LAYOUT_1_BYTES>(&self.parent().join("v1").join(CONTROL));
        zero::<LAYOUT_2_BYTES>(&self.parent().join("v2").join(CONTROL));
        zero::<{ size_of::<shunt_maps::Control>() }>(&self.path(CONTROL));
    }

    /// Removes what releases with other layouts left. That detaches the cgroup programs of layout
    /// 1, which only their pins hold in place.
    pub(super) fn remove_other_layouts(&self) -> io::Result<()> {
        self.versions()?.filter(|folder| *folder != self.folder).try_for_each(fs::remove_dir_all)
    }

    pub(super) fn remove_all(&self) -> io::Result<()> {
        match self.versions() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            versions => {
                versions?.try_for_each(fs::remove_dir_all).and(fs::remove_dir(self.parent()))
            }
        }
    }

    pub(super) fn parent(&self) -> &Path {
        self.folder.parent().unwrap_or(&self.folder)
    }

    fn versions(&self) -> io::Result<impl Iterator<Item = PathBuf>> {
        Ok(fs::read_dir(self.parent())?.flatten().map(|entry| entry.path()))
    }
}

fn open(pin: &Path) -> Option<Map> {
    Map::from_map_data(MapData::from_pin(pin).ok()?).ok()
}
