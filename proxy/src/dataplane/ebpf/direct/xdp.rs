//! Keeps the XDP program on the links of `--ebpf-xdp-links`. Where it is missing, tc does its work.
//!
//! It is attached by a `bpf_link`, which the kernel refuses if the link has any XDP program. Its pin
//! lets the next start swap the program in place, which spares the driver a reset.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use anyhow::Result;
use aya::programs::links::{FdLink, PinnedLink};
use aya::programs::{ProgramError, XdpMode};
use shunt_maps::Mac;
use smol_str::SmolStr;

use super::{XDP_LINKS, metrics};
use crate::dataplane::ebpf::maps::{self, Hash};
use crate::dataplane::ebpf::object::Object;
use crate::dataplane::ebpf::pins::Pins;

pub(super) const PROGRAM: &str = "shunt_xdp";
/// Followed by the link's index.
const PIN_PREFIX: &str = "xdp_link_";

pub(super) struct XdpLinks {
    object: Object,
    pins: Pins,
    names: Vec<SmolStr>,
    map: Hash<u32, Mac>,
    /// Whether the program runs on each link that has been tried.
    tried: BTreeMap<u32, bool>,
    missing: BTreeSet<SmolStr>,
}

impl XdpLinks {
    pub(super) fn new(object: Object, pins: Pins, names: Vec<SmolStr>) -> Result<XdpLinks> {
        let map = object.map(XDP_LINKS)?.try_into()?;
        if names.is_empty() {
            detach_all_but(&pins, &[]);
        }
        Ok(XdpLinks { object, pins, names, map, tried: BTreeMap::new(), missing: BTreeSet::new() })
    }

    /// Tries each link once, as it appears.
    pub(super) fn follow(&mut self) -> Result<()> {
        if self.names.is_empty() {
            return Ok(());
        }
        let links = nix::ifaddrs::getifaddrs()?.filter_map(|it| {
            let link = *it.address?.as_link_addr()?;
            let mac: Mac = bytemuck::cast(link.addr()?);
            Some((SmolStr::from(it.interface_name), (link.ifindex() as u32, mac)))
        });
        let links = BTreeMap::from_iter(links.filter(|(name, _)| self.names.contains(name)));
        for name in self.names.iter().filter(|name| !links.contains_key(*name)) {
            if self.missing.insert(name.clone()) {
                tracing::warn!(link = ?name, "--ebpf-xdp-links names a link that the node lacks");
            }
        }
        let mut attached = Vec::new();
        for (name, (index, mac)) in links {
            if !self.tried.contains_key(&index) {
                let outcome = self.attach(index).inspect_err(|error| {
                    let cause = format!("{error:#}");
                    tracing::warn!(link = ?name, cause, "direct forwarding runs in tc, not in XDP");
                });
                self.tried.insert(index, outcome.is_ok());
            }
            if self.tried[&index] && maps::insert(&mut self.map, &index, &mac)? {
                attached.push(index);
            }
        }
        maps::try_each(&mut self.map, |map, index, _| match attached.contains(index) {
            true => Ok(()),
            false => maps::remove(map, index),
        })?;
        self.tried.retain(|index, runs| !*runs || attached.contains(index));
        detach_all_but(&self.pins, &attached);
        metrics::set_xdp_links(attached.len());
        Ok(())
    }

    fn attach(&mut self, index: u32) -> Result<()> {
        let program = self.object.xdp_program(PROGRAM)?;
        match program.load() {
            Err(ProgramError::AlreadyLoaded) => {}
            loaded => loaded?,
        }
        let pin = self.pins.path(&format!("{PIN_PREFIX}{index}"));
        if let Ok(pinned) = PinnedLink::from_pin(&pin) {
            match program.attach_to_link(FdLink::from(pinned).try_into()?) {
                Ok(id) => return Ok(program.take_link(id).map(drop)?),
                // Its link is gone, and another has the index now.
                Err(_) => fs::remove_file(&pin)?,
            }
        }
        let id = program.attach_to_if_index(index, XdpMode::Driver)?;
        FdLink::try_from(program.take_link(id)?)?.pin(pin)?;
        Ok(())
    }
}

pub(super) fn detach_all_but(pins: &Pins, kept: &[u32]) {
    for pin in fs::read_dir(pins.path("")).into_iter().flatten().flatten() {
        let name = pin.file_name();
        let index = name.to_str().and_then(|name| name.strip_prefix(PIN_PREFIX)?.parse().ok());
        if index.is_some_and(|index| !kept.contains(&index)) {
            // A program that stays finds no entry for its link, or no heartbeat, and does nothing.
            let _ = fs::remove_file(pin.path());
        }
    }
}
