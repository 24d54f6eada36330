//! The socket layer's programs on the node's cgroup.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, fstatfs};

use super::object::Object;
use super::pins::Pins;
use super::sys::{self, Hook};
use crate::dataplane::Drift;

/// `getpeername` is answered before any `connect` is translated.
pub(super) const PROGRAMS: [(&str, Hook); 4] = [
    ("shunt_peer4", Hook::PeerName4),
    ("shunt_peer6", Hook::PeerName6),
    ("shunt_connect4", Hook::Connect4),
    ("shunt_connect6", Hook::Connect6),
];

pub(super) struct Cgroup {
    folder: File,
    attachments: Vec<Attachment>,
}

struct Attachment {
    name: &'static str,
    hook: Hook,
    program: u32,
    /// Without a pin, only this keeps the program attached.
    _link: OwnedFd,
}

impl Cgroup {
    pub(super) fn attach(root: &Path, object: &mut Object, pins: Option<&Pins>) -> Result<Cgroup> {
        let folder = File::open(root).with_context(|| format!("cannot open {}", root.display()))?;
        let is_cgroup2 = fstatfs(&folder)?.filesystem_type() == CGROUP2_SUPER_MAGIC;
        ensure!(is_cgroup2, "{} is not a cgroup2; see --ebpf-cgroup-root", root.display());
        #[cfg(test)]
        assert!(root.join("cgroup.type").exists(), "a test must not use the machine's root cgroup");

        let mut cgroup = Cgroup { folder, attachments: Vec::new() };
        for (name, hook) in PROGRAMS {
            let program = object.program(name)?;
            let pin = pins.map(|pins| pins.path(name));
            let link = cgroup.link(hook, &program, pin.as_deref());
            let _link =
                link.with_context(|| format!("cannot attach {name} to {}", root.display()))?;
            cgroup.attachments.push(Attachment {
                name,
                hook,
                program: sys::id(program.as_fd())?,
                _link,
            });
        }
        Ok(cgroup)
    }

    /// Swaps the program of the pinned link, unless that link is dead or on another cgroup.
    fn link(&self, hook: Hook, program: &OwnedFd, pin: Option<&Path>) -> io::Result<OwnedFd> {
        if let Some((pin, Ok(link))) = pin.map(|pin| (pin, sys::open_pin(pin))) {
            let swapped = sys::update_link(link.as_fd(), program.as_fd()).is_ok();
            if swapped && self.runs(hook, sys::id(program.as_fd())?)? {
                return Ok(link);
            }
            fs::remove_file(pin)?;
        }
        let link = sys::create_link(self.folder.as_fd(), hook, program.as_fd())?;
        pin.map(|pin| sys::pin(link.as_fd(), pin)).transpose()?;
        Ok(link)
    }

    fn runs(&self, hook: Hook, program: u32) -> io::Result<bool> {
        Ok(sys::attached(self.folder.as_raw_fd() as u32, hook)?.contains(&program))
    }

    pub(super) fn drift(&self, drift: &mut Drift) {
        for Attachment { name, hook, program, .. } in &self.attachments {
            if !self.runs(*hook, *program).unwrap_or(false) {
                drift.note(format_args!("the eBPF program {name} is detached from its cgroup"));
            }
        }
    }
}
