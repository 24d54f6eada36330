//! A table that the programs reach through a one-entry map, so that it can be swapped whole.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use aya::maps::MapData;
use bytemuck::Pod;

use super::metrics;
use super::sys::{self, Table};

/// Takes a table's descriptor, and gives back its id.
pub(super) type Holder = Table<u32, u32>;

pub(super) struct Growing<K, V> {
    name: &'static str,
    holder: Holder,
    pub table: Table<K, V>,
}

impl<K: Pod, V: Pod> Growing<K, V> {
    /// Takes over the table in `holder`, or else starts one that `replace` will put there.
    pub(super) fn adopt(name: &'static str, holder: Holder) -> io::Result<Self> {
        let table = match holder.get(&0)? {
            Some(id) => {
                let map = MapData::from_id(id).map_err(io::Error::other)?;
                Table::adopt(map.fd().as_fd().try_clone_to_owned()?)?
            }
            None => Table::create(name, 1)?,
        };
        Ok(Growing { name, holder, table })
    }

    /// Puts a new table with these entries in place, and returns the old one.
    pub(super) fn replace(
        &mut self,
        capacity: u32,
        entries: impl Iterator<Item = (K, V)>,
    ) -> io::Result<Table<K, V>> {
        let table = Table::create(self.name, capacity)?;
        table.extend(entries)?;
        self.holder.set(&0, &(table.fd().as_raw_fd() as u32))?;
        Ok(std::mem::replace(&mut self.table, table))
    }

    pub(super) fn is_in_place(&self) -> io::Result<bool> {
        Ok(self.holder.get(&0)? == Some(sys::id(self.table.fd())?))
    }

    pub(super) fn report(&self, entries: usize) {
        let details = format!("/proc/self/fdinfo/{}", self.table.fd().as_raw_fd());
        let details = std::fs::read_to_string(details).unwrap_or_default();
        let bytes =
            details.lines().find_map(|line| line.strip_prefix("memlock:")?.trim().parse().ok());
        metrics::map_use(self.name, entries, self.table.capacity(), bytes.unwrap_or(0));
    }
}
