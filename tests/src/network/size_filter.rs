//! Another owner's program on a link, as a CNI or a policy engine would attach it.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{fmt, io};

use anyhow::{Context, Result};

use crate::Host;

const PROG_LOAD: u32 = 5;
pub(super) const LINK_CREATE: u32 = 28;
const SCHED_CLS: u32 = 3;
const TCX_INGRESS: u32 = 46;
const TCX_EGRESS: u32 = 47;
const BEFORE_ALL: u32 = 1 << 3;
const AFTER_ALL: u32 = 1 << 4;

/// The lengths of the frames that are dropped. No neighbour discovery or handshake is among them.
const SHORTEST: u32 = 300;
const LONGEST: u32 = 450;
const DROP: u32 = 2;
const NEXT: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Ingress,
    Egress,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttachPoint {
    FirstInTcx,
    LastInTcx,
    /// A clsact filter of this priority. The kernel runs those after all of tcx.
    Filter(u16),
}

/// Drops frames of a certain size, so that one which gets through shows that it did not run.
/// Detached when dropped.
pub struct SizeFilter {
    _tcx_link: Option<OwnedFd>,
    filter: Option<(Host, String)>,
}

impl SizeFilter {
    /// A packet with about this much payload is dropped.
    pub const FORBIDDEN: usize = SHORTEST as usize;

    pub fn attach(
        host: &Host,
        link: &str,
        way: Direction,
        point: AttachPoint,
    ) -> Result<SizeFilter> {
        let flags = match point {
            AttachPoint::FirstInTcx => BEFORE_ALL,
            AttachPoint::LastInTcx => AFTER_ALL,
            AttachPoint::Filter(priority) => {
                let filter = format!("dev {link} {way} priority {priority}");
                // Classic BPF: load the length, jump on `>=`, jump on `>`, return, return.
                let code = format!(
                    "5,128 0 0 0,53 0 2 {SHORTEST},37 1 0 {LONGEST},6 0 0 {DROP},6 0 0 {NEXT}"
                );
                let script = format!(
                    "qdisc replace dev {link} clsact\nfilter add {filter} bpf da bytecode \"{code}\"\n"
                );
                host.run_with_input("tc -batch -", &script)?;
                return Ok(SizeFilter { _tcx_link: None, filter: Some((host.clone(), filter)) });
            }
        };
        let hook = if way == Direction::Ingress { TCX_INGRESS } else { TCX_EGRESS };
        let link = link.to_owned();
        let attached = host.enter(move || {
            let (program, index) = (load()?, nix::net::if_::if_nametoindex(&*link)?);
            bpf(LINK_CREATE, &[program.as_raw_fd() as u32, index, hook, flags])
                .context("attaching to tcx, which needs Linux 6.6")
        })?;
        Ok(SizeFilter { _tcx_link: Some(attached), filter: None })
    }
}

impl Drop for SizeFilter {
    fn drop(&mut self) {
        if let Some((host, filter)) = &self.filter {
            let _ = host.run(&format!("tc filter delete {filter}"));
        }
    }
}

impl fmt::Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Direction::Ingress { "ingress" } else { "egress" })
    }
}

/// The kernel's `bpf_insn`: operation, registers, jump, constant.
#[repr(C)]
pub(super) struct Instruction(pub u8, pub u8, pub i16, pub u32);

/// The start of the kernel's `bpf_attr` for a load: type, length, code, licence.
#[repr(C)]
struct Load(u32, u32, u64, u64);

fn load() -> Result<OwnedFd> {
    let code = [
        Instruction(0x61, 0x12, 0, 0),     // r2 = skb.len
        Instruction(0xb7, 0, 0, NEXT),     // r0 = NEXT
        Instruction(0xa5, 2, 2, SHORTEST), // if r2 < SHORTEST, skip two
        Instruction(0x25, 2, 1, LONGEST),  // if r2 > LONGEST, skip one
        Instruction(0xb7, 0, 0, DROP),     // r0 = DROP
        Instruction(0x95, 0, 0, 0),        // return r0
    ];
    load_code(SCHED_CLS, &code)
}

pub(super) fn load_code(kind: u32, code: &[Instruction]) -> Result<OwnedFd> {
    let request = Load(kind, code.len() as u32, code.as_ptr() as u64, c"".as_ptr() as u64);
    bpf(PROG_LOAD, &request).context("loading a program")
}

/// For the commands that only read their request, and return a descriptor.
pub(super) fn bpf<T>(command: u32, request: &T) -> io::Result<OwnedFd> {
    // SAFETY: the kernel reads no more of the request than its size.
    let fd = unsafe { libc::syscall(libc::SYS_bpf, command, &raw const *request, size_of::<T>()) };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}
