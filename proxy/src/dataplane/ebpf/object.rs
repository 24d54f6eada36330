//! The embedded programs, loaded with aya. `cargo xtask ebpf` builds them from `ebpf/`.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use aya::maps::{Map, MapData};
use aya::programs::{ProgramFd, SchedClassifier, TcAttachType, Xdp};
use aya::{Ebpf, EbpfLoader, VerifierLogLevel};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::chroot;

pub(super) use super::pins::CONTROL;
use super::pins::Pins;

pub(super) static EMBEDDED: &[u8] = aya::include_bytes_aligned!("../../../../ebpf/programs.o");

pub(super) const PROGRAMS: [(&str, TcAttachType); 2] =
    [("shunt_ingress", TcAttachType::Ingress), ("shunt_egress", TcAttachType::Egress)];

pub(super) const XDP_ENTRY: &str = "shunt_xdp";
pub(super) const XDP_FLOWS: &str = "shunt_xdp_flows";

pub(super) const BRIDGED: &str = "shunt_bridged";
pub(super) const CODES: &str = "shunt_codes";
pub(super) const COUNTERS: &str = "shunt_counters";
pub(super) const FLOWS: &str = "shunt_flows";
pub(super) const LINKS: &str = "shunt_links";
pub(super) const QUEUES: &str = "shunt_queues";
pub(super) const REPORTS: &str = "shunt_reports";
pub(super) const REVOKED: &str = "shunt_revoked";
pub(super) const SERVICES: &str = "shunt_services";
pub(super) const STAGES: &str = "shunt_stages";
pub(super) const XDP_LINKS: &str = "shunt_xdp_links";
pub(super) const XDP_STAGES: &str = "shunt_xdp_stages";
/// The maps that the next start shares with this one's programs until it has replaced them.
pub(super) const PINNED: [&str; 10] =
    [STAGES, BRIDGED, CONTROL, COUNTERS, FLOWS, LINKS, REVOKED, SERVICES, XDP_LINKS, XDP_STAGES];

/// A new aya loader parses the kernel's BTF. The programs do not need that, and it takes more memory
/// than all the rest of shunt. So the loader is made on a thread whose root folder has no BTF.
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
        Object::open_pinning(bytes, &PINNED, pins)
    }

    pub(super) fn open_pinning(
        bytes: &[u8],
        pinned: &[&str],
        pins: Option<&Pins>,
    ) -> Result<Object> {
        let mut loader = loader();
        loader.btf(None).verifier_log_level(VerifierLogLevel::DEBUG);
        for (name, pins) in itertools::iproduct!(pinned, pins) {
            loader.map_pin_path(name, pins.path(name));
        }
        Ok(Object(loader.load(bytes).context("cannot create the eBPF maps")?))
    }

    /// Passes a program through the verifier, and returns it with its id. A refusal carries the
    /// verifier's log.
    pub(super) fn program(&mut self, name: &str) -> Result<(OwnedFd, u32)> {
        let program = self.0.program_mut(name).with_context(|| format!("no program {name}"))?;
        let program: &mut SchedClassifier = program.try_into()?;
        program.load().with_context(|| format!("the kernel refuses {name}"))?;
        Ok((program.fd()?.as_fd().try_clone_to_owned()?, program.info()?.id()))
    }

    /// Another handle on a program that has passed the verifier.
    pub(super) fn handle(&self, name: &str) -> Result<ProgramFd> {
        Ok(self.0.program(name).with_context(|| format!("no program {name}"))?.fd()?.try_clone()?)
    }

    /// Passes an XDP program through the verifier.
    pub(super) fn xdp_program(&mut self, name: &str) -> Result<&Xdp> {
        let program = self.0.program_mut(name).with_context(|| format!("no program {name}"))?;
        let program: &mut Xdp = program.try_into()?;
        program.load().with_context(|| format!("the kernel refuses {name}"))?;
        Ok(program)
    }

    #[cfg(test)]
    pub(super) fn loaded<'a, T>(&'a self, name: &str) -> &'a T
    where
        &'a T: TryFrom<&'a aya::programs::Program, Error = aya::programs::ProgramError>,
    {
        self.0.program(name).unwrap().try_into().unwrap()
    }

    /// Another handle on a map. The object keeps its own, which the programs need until they load.
    pub(super) fn map(&self, name: &str) -> Result<Map> {
        let Some(
            Map::Array(map)
            | Map::ArrayOfMaps(map)
            | Map::HashMap(map)
            | Map::LruHashMap(map)
            | Map::PerCpuArray(map)
            | Map::ProgramArray(map)
            | Map::RingBuf(map),
        ) = self.0.map(name)
        else {
            anyhow::bail!("no map {name}");
        };
        Ok(Map::from_map_data(MapData::from_fd(map.fd().as_fd().try_clone_to_owned()?)?)?)
    }
}
