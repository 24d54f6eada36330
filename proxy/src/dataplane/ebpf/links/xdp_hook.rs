//! A link's XDP hook.
//!
//! The program is attached by a `bpf_link`, which the kernel refuses if the link has any XDP
//! program. Its pin lets the next start swap the program in place, which spares the driver a reset.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Result, ensure};
use aya::programs::links::{FdLink, PinnedLink};
use aya::programs::{Xdp, XdpMode};

use crate::dataplane::ebpf::pins::Pins;

/// Followed by the link's index.
const PIN_PREFIX: &str = "xdp_link_";

pub(super) struct XdpHooks {
    pins: Option<Pins>,
    /// Without a bpffs, the program stays for as long as these are open.
    unpinned: BTreeMap<u32, FdLink>,
}

impl XdpHooks {
    pub(super) fn new(pins: Option<Pins>) -> XdpHooks {
        XdpHooks { pins, unpinned: BTreeMap::new() }
    }

    /// `is_taken` says that the link has a program, which may be that of an earlier start.
    pub(super) fn attach(&mut self, program: &mut Xdp, index: u32, is_taken: bool) -> Result<()> {
        let pin = self.pins.as_ref().map(|pins| pins.path(&format!("{PIN_PREFIX}{index}")));
        if let Some(pin) = &pin
            && let Ok(pinned) = PinnedLink::from_pin(pin)
        {
            match program.attach_to_link(FdLink::from(pinned).try_into()?) {
                Ok(id) => return Ok(program.take_link(id).map(drop)?),
                // Someone has detached it, or its link is gone and another has the index now.
                Err(_) => fs::remove_file(pin)?,
            }
        }
        ensure!(!is_taken, "it has another owner's XDP program");
        let id = program.attach_to_if_index(index, XdpMode::Driver)?;
        let attachment = FdLink::try_from(program.take_link(id)?)?;
        match pin {
            Some(pin) => drop(attachment.pin(pin)?),
            None => drop(self.unpinned.insert(index, attachment)),
        }
        Ok(())
    }

    pub(super) fn retain(&mut self, stays: impl Fn(u32) -> bool) {
        self.unpinned.retain(|index, _| stays(*index));
        let folder = self.pins.iter().flat_map(|pins| fs::read_dir(pins.path("")));
        for pin in folder.flatten().flatten() {
            let name = pin.file_name();
            let index = name.to_str().and_then(|name| name.strip_prefix(PIN_PREFIX)?.parse().ok());
            if index.is_some_and(|index| !stays(index)) {
                // A program that stays finds no entry for its link, and does nothing.
                let _ = fs::remove_file(pin.path());
            }
        }
    }
}
