//! A link's traffic-control hooks: tcx where the kernel has it, and else a clsact filter.
//! Either way the kernel holds the program, so it needs no pin and goes with its link.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE};
use rustc_hash::FxHashMap;

use super::sys::{self, Hook, Place};
use crate::kernel::netlink::{Batch, Socket, attribute};

pub(super) const PROGRAMS: [(&str, Hook); 2] =
    [("shunt_ingress", Hook::Ingress), ("shunt_egress", Hook::Egress)];

/// Our filters come after nearly any other.
const PRIORITY: u32 = 0xfff0;
const HANDLE: u32 = 0x7368;

const CLSACT: u32 = 0xffff_fff1;
const CLSACT_HANDLE: u32 = 0xffff_0000;
const TCA_BPF_FD: u16 = 6;
const TCA_BPF_NAME: u16 = 7;
const TCA_BPF_FLAGS: u16 = 8;
const TCA_BPF_ID: u16 = 11;
const DIRECT_ACTION: u32 = 1;

/// The kernel's `tcmsg`.
#[repr(C)]
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
struct Header {
    family: u32,
    link: u32,
    handle: u32,
    parent: u32,
    /// For a filter: its priority, then its protocol.
    info: u32,
}

impl Header {
    fn filters(link: u32, hook: Hook) -> Header {
        let parent = if hook == Hook::Ingress { CLSACT + 1 } else { CLSACT + 2 };
        Header { link, parent, ..Header::default() }
    }

    fn our_filter(link: u32, hook: Hook) -> Header {
        let every_protocol = u32::from((libc::ETH_P_ALL as u16).to_be());
        Header {
            handle: HANDLE,
            info: PRIORITY << 16 | every_protocol,
            ..Header::filters(link, hook)
        }
    }
}

/// Who runs on one hook of a link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Occupants {
    /// The id of shunt's program, which may be that of an earlier start.
    pub ours: Option<u32>,
    pub others: bool,
    pub others_after_ours: bool,
}

pub(super) struct Tc {
    socket: Socket,
    pub has_tcx: bool,
    /// The links that can have filters, and whether on egress too.
    filtered: FxHashMap<u32, bool>,
}

impl Tc {
    pub(super) fn open() -> io::Result<Tc> {
        const LOOPBACK: u32 = 1;
        let socket = Socket::open(netlink_sys::protocols::NETLINK_ROUTE)?;
        let has_tcx = sys::attached(LOOPBACK, Hook::Ingress).is_ok();
        Ok(Tc { socket, has_tcx, filtered: FxHashMap::default() })
    }

    /// Comes before a round of `occupants`.
    pub(super) fn read_qdiscs(&mut self) -> io::Result<()> {
        let mut filtered = FxHashMap::default();
        self.dump(libc::RTM_GETQDISC, Header::default(), |header, rest| {
            if header.parent == CLSACT {
                filtered.insert(header.link, attribute(rest, libc::TCA_KIND) == Some(b"clsact\0"));
            }
        })?;
        self.filtered = filtered;
        Ok(())
    }

    /// The programs that tcx runs, of whose coming and going the kernel gives no notice.
    pub(super) fn tcx_programs(&self, link: u32, hook: Hook) -> Vec<u32> {
        let programs = self.has_tcx.then(|| sys::attached(link, hook).ok());
        programs.flatten().unwrap_or_default()
    }

    pub(super) fn occupants(&mut self, link: u32, hook: Hook) -> io::Result<Occupants> {
        let mut found = Occupants::default();
        for id in self.tcx_programs(link, hook) {
            if is_ours(id) {
                found.ours = Some(id);
            } else {
                found.others = true;
                found.others_after_ours |= found.ours.is_some();
            }
        }
        if self.filtered.get(&link).is_some_and(|egress| *egress || hook == Hook::Ingress) {
            let has_tcx = self.has_tcx;
            self.dump(libc::RTM_GETTFILTER, Header::filters(link, hook), |header, rest| {
                let priority = header.info >> 16;
                if (priority, header.handle) == (PRIORITY, HANDLE) && !has_tcx {
                    let options = attribute(rest, libc::TCA_OPTIONS).unwrap_or_default();
                    found.ours = attribute(options, TCA_BPF_ID).and_then(word);
                } else if header.handle != 0 {
                    found.others = true;
                    found.others_after_ours |= has_tcx || priority >= PRIORITY;
                }
            })?;
        }
        Ok(found)
    }

    /// Goes last at ingress, where a shortcut would skip whoever came after, and first at egress,
    /// where everyone runs again for the packets that take it.
    pub(super) fn attach(
        &mut self,
        link: u32,
        (name, hook): (&str, Hook),
        program: BorrowedFd<'_>,
        instead_of: Option<u32>,
    ) -> io::Result<()> {
        if self.has_tcx {
            let old = instead_of.map(sys::program).transpose()?;
            let place = match &old {
                Some(old) => Place::InsteadOf(old.as_fd()),
                None if hook == Hook::Ingress => Place::Last,
                None => Place::First,
            };
            return sys::attach(link, hook, program, place);
        }
        let mut batch = Batch::default();
        match self.filtered.insert(link, true) {
            Some(true) => {}
            Some(false) => {
                self.filtered.insert(link, false);
                return Err(io::Error::other("it has an ingress qdisc, and the kernel has no tcx"));
            }
            None => {
                let qdisc =
                    Header { link, handle: CLSACT_HANDLE, parent: CLSACT, ..Header::default() };
                let flags = NLM_F_CREATE | NLM_F_EXCL;
                batch.push(libc::RTM_NEWQDISC, flags, bytemuck::bytes_of(&qdisc), |message| {
                    message.text(libc::TCA_KIND, "clsact");
                });
                self.execute(&std::mem::take(&mut batch))?;
            }
        }
        let (filter, flags) = (Header::our_filter(link, hook), NLM_F_CREATE | NLM_F_REPLACE);
        batch.push(libc::RTM_NEWTFILTER, flags, bytemuck::bytes_of(&filter), |message| {
            message.text(libc::TCA_KIND, "bpf");
            message.nest(libc::TCA_OPTIONS, |options| {
                options.put(TCA_BPF_FD, &program.as_raw_fd().to_ne_bytes());
                options.text(TCA_BPF_NAME, name);
                options.put(TCA_BPF_FLAGS, &DIRECT_ACTION.to_ne_bytes());
            });
        });
        self.execute(&batch)
    }

    pub(super) fn detach(&mut self, link: u32, hook: Hook, program: u32) -> io::Result<()> {
        if self.has_tcx {
            return sys::detach(link, hook, sys::program(program)?.as_fd());
        }
        let (mut batch, filter) = (Batch::default(), Header::our_filter(link, hook));
        batch.push(libc::RTM_DELTFILTER, 0, bytemuck::bytes_of(&filter), |_| {});
        self.execute(&batch)
    }

    fn execute(&mut self, batch: &Batch) -> io::Result<()> {
        self.socket.execute(batch)?.pop().map_or(Ok(()), |refusal| Err(refusal.error))
    }

    fn dump(
        &mut self,
        kind: u16,
        header: Header,
        mut visit: impl FnMut(Header, &[u8]),
    ) -> io::Result<()> {
        let mut request = Batch::default();
        request.push(kind, NLM_F_DUMP, bytemuck::bytes_of(&header), |_| {});
        self.socket.query(&request, |_, payload| {
            if let Some((header, rest)) = payload.split_at_checked(size_of::<Header>()) {
                visit(bytemuck::pod_read_unaligned(header), rest);
            }
        })
    }
}

/// Every release gives its programs the same names.
fn is_ours(id: u32) -> bool {
    let name = sys::program(id).and_then(|program| sys::program_name(program.as_fd()));
    name.is_ok_and(|name| PROGRAMS.iter().any(|(ours, _)| name == *ours))
}

pub(super) fn word(value: &[u8]) -> Option<u32> {
    value.try_into().ok().map(u32::from_ne_bytes)
}
