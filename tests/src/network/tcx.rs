//! The tcx programs at the ingress of a host's link, which Debian's `tc` cannot show.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use anyhow::Result;
use nix::net::if_::if_nametoindex;

use crate::Host;

const PROG_DETACH: u32 = 9;
const PROG_GET_FD_BY_ID: u32 = 13;
const PROG_QUERY: u32 = 16;
const TCX_INGRESS: u32 = 46;

impl Host {
    /// Their ids. A kernel without tcx has none.
    pub fn tcx_programs(&self, link: &'static str) -> Result<Vec<u32>> {
        self.visit(move || {
            let mut ids = [0_u32; 64];
            let list = (ids.as_mut_ptr().expose_provenance() as u64).to_ne_bytes();
            let [low, high] = [0, 1].map(|half| u32::from_ne_bytes(list.as_chunks().0[half]));
            let query = [if_nametoindex(link)?, TCX_INGRESS, 0, 0, low, high, ids.len() as u32];
            // SAFETY: the list has room for as many ids as stated.
            match unsafe { bpf(PROG_QUERY, &query) } {
                Err(error) if error.kind() != io::ErrorKind::InvalidInput => Err(error.into()),
                _ => Ok(ids.into_iter().take_while(|id| *id != 0).collect()),
            }
        })
    }

    pub fn detach_tcx(&self, link: &'static str, id: u32) -> Result<()> {
        self.enter(move || {
            // SAFETY: neither request holds a pointer, and the first returns a new descriptor.
            unsafe {
                let program = OwnedFd::from_raw_fd(bpf(PROG_GET_FD_BY_ID, &[id])?);
                let program = program.as_raw_fd() as u32;
                bpf(PROG_DETACH, &[if_nametoindex(link)?, program, TCX_INGRESS])?;
            }
            Ok(())
        })
    }
}

/// # Safety
/// Each pointer in `fields` must be good for what the command does with it.
unsafe fn bpf(command: u32, fields: &[u32]) -> io::Result<i32> {
    let mut request = [0; 32];
    request[..fields.len()].copy_from_slice(fields);
    // SAFETY: the request is as long as stated, and the caller answers for its pointers.
    match unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut request, size_of_val(&request)) }
    {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}
