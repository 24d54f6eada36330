//! The embedded programs, loaded with aya. `cargo xtask ebpf` builds them from `ebpf/`.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, bail};
use aya::maps::Map;
use aya::programs::Program;
use aya::{Ebpf, EbpfLoader, VerifierLogLevel};
use bytemuck::Pod;
use nix::sched::{CloneFlags, unshare};
use nix::unistd::chroot;

use super::pins::Pins;
use super::sys::Table;

pub(super) static EMBEDDED: &[u8] = aya::include_bytes_aligned!("../../../../ebpf/programs.o");

pub(super) const CONTROL: &str = "shunt_control";
pub(super) const CPUS: &str = "shunt_cpus";
pub(super) const FLOWS: &str = "shunt_flows";
pub(super) const LINKS: &str = "shunt_links";
pub(super) const PROPOSALS: &str = "shunt_proposals";
pub(super) const SERVICES: &str = "shunt_services";
/// The maps that the next start needs. The rest hold only what the programs learn again at once.
pub(super) const PINNED: [&str; 6] = [CONTROL, CPUS, FLOWS, LINKS, SERVICES, "shunt_sockets"];

/// A new loader parses the kernel's BTF if it can find it, which the programs have no use for and
/// which takes more memory than all the rest of shunt. So it is made on a thread with another root.
fn loader<'a>() -> EbpfLoader<'a> {
    let made = std::thread::scope(|scope| {
        let thread = scope.spawn(|| {
            // Without the privilege, it only costs that memory.
            let _ = unshare(CloneFlags::CLONE_FS).and_then(|()| chroot("/proc"));
            EbpfLoader::new()
        });
        thread.join()
    });
    made.unwrap_or_default()
}

pub(super) struct Object(Ebpf);

impl Object {
    /// Creates the maps, or adopts the pinned ones.
    pub(super) fn open(bytes: &[u8], pins: Option<&Pins>) -> Result<Object> {
        let mut loader = loader();
        loader.btf(None).verifier_log_level(VerifierLogLevel::DEBUG);
        for (name, pins) in itertools::iproduct!(PINNED, pins) {
            loader.map_pin_path(name, pins.path(name));
        }
        Ok(Object(loader.load(bytes).context("cannot create the eBPF maps")?))
    }

    /// Passes a program through the verifier. A refusal carries the verifier's log.
    pub(super) fn program(&mut self, name: &str) -> Result<OwnedFd> {
        let program = self.0.program_mut(name).with_context(|| format!("no program {name}"))?;
        match program {
            Program::SchedClassifier(program) => program.load(),
            Program::CgroupSockAddr(program) => program.load(),
            _ => bail!("{name} is of an unexpected type"),
        }
        .with_context(|| format!("the kernel refuses {name}"))?;
        Ok(program.fd()?.as_fd().try_clone_to_owned()?)
    }

    #[cfg(test)]
    pub(super) fn loaded(&self, name: &str) -> &Program {
        self.0.program(name).unwrap()
    }

    pub(super) fn map<T>(&mut self, name: &str) -> Result<T>
    where
        T: TryFrom<Map, Error = aya::maps::MapError>,
    {
        Ok(self.0.take_map(name).with_context(|| format!("no map {name}"))?.try_into()?)
    }

    pub(super) fn table<K: Pod, V: Pod>(&self, name: &str) -> Result<Table<K, V>> {
        let Some(Map::Array(map) | Map::HashMap(map) | Map::ArrayOfMaps(map)) = self.0.map(name)
        else {
            bail!("no table {name}");
        };
        Table::adopt(map.fd().as_fd().try_clone_to_owned()?).with_context(|| name.to_owned())
    }
}
