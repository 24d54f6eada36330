//! A link's traffic-control hooks: tcx where the kernel has it, and else a clsact filter.
//! Either way the kernel holds the program, so it needs no pin and goes with its link.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use anyhow::{Result, ensure};
use aya::programs::{ProgramInfo, SchedClassifier, TcAttachType};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE, Parseable};
use netlink_packet_route::RouteNetlinkMessage::{
    DelTrafficFilter, GetQueueDiscipline, GetTrafficFilter, NewQueueDiscipline, NewTrafficFilter,
};
use netlink_packet_route::tc::{
    TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcHeader, TcMessage, TcOption,
};

use super::rtnetlink::Rtnetlink;
use crate::dataplane::ebpf::object::PROGRAMS;
use crate::dataplane::ebpf::sys::{self, TcxPosition};
use crate::kernel::netlink::attribute;

/// Our filters come after nearly any other.
const PRIORITY: u32 = 0xfff0;
const HANDLE: TcHandle = TcHandle { major: 0, minor: 0x7368 };

/// One hook of one link.
#[derive(Clone, Copy)]
pub(super) struct Hook<'a> {
    pub index: u32,
    pub link_name: &'a str,
    pub direction: TcAttachType,
}

/// Who runs on a hook.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Attached {
    /// The id of shunt's program, which may be that of an earlier start.
    pub ours: Option<u32>,
    pub others: bool,
    pub others_after_ours: bool,
    /// The ids of all tcx programs, whose coming and going the kernel does not announce.
    pub tcx: Vec<u32>,
}

pub(super) struct TrafficControl {
    socket: Rtnetlink,
    pub has_tcx: bool,
}

impl TrafficControl {
    pub(super) fn open() -> io::Result<TrafficControl> {
        let has_tcx = SchedClassifier::query_tcx("lo", TcAttachType::Ingress).is_ok();
        Ok(TrafficControl { socket: Rtnetlink::open()?, has_tcx })
    }

    fn tcx_programs(&self, hook: Hook<'_>) -> Result<Vec<ProgramInfo>> {
        match self.has_tcx {
            true => Ok(SchedClassifier::query_tcx(hook.link_name, hook.direction)?.1),
            false => Ok(Vec::new()),
        }
    }

    pub(super) fn attached(&mut self, hook: Hook<'_>) -> Result<Attached> {
        let (mut found, has_tcx) = (Attached::default(), self.has_tcx);
        for program in self.tcx_programs(hook)? {
            found.tcx.push(program.id());
            if is_ours(&program) {
                found.ours = Some(program.id());
            } else {
                found.others = true;
                found.others_after_ours |= found.ours.is_some();
            }
        }
        self.socket.query(&GetTrafficFilter(filters_of(hook)), NLM_F_DUMP, |payload| {
            // Only the header is read of others' filters, which may be of any kind.
            let Ok(TcHeader { handle, info, .. }) = TcHeader::parse(payload) else { return };
            if (info >> 16, handle) == (PRIORITY, HANDLE) && !has_tcx {
                found.ours = program_id(payload);
            } else if handle != TcHandle::UNSPEC {
                found.others = true;
                found.others_after_ours |= has_tcx || info >> 16 >= PRIORITY;
            }
        })?;
        Ok(found)
    }

    /// Goes last at ingress, where a shortcut would skip whoever came after, and first at egress,
    /// where everyone runs again for the packets that take it. Replaces an earlier start's program.
    pub(super) fn attach(
        &mut self,
        hook: Hook<'_>,
        name: &str,
        program: BorrowedFd<'_>,
    ) -> Result<()> {
        if self.has_tcx {
            let old = self.tcx_programs(hook)?.into_iter().find(is_ours);
            let old = old.map(|old| old.fd()).transpose()?;
            let position = match &old {
                Some(old) => TcxPosition::InsteadOf(old.as_fd()),
                None if hook.direction == TcAttachType::Ingress => TcxPosition::Last,
                None => TcxPosition::First,
            };
            return Ok(sys::attach_tcx(hook.index, hook.direction, program, position)?);
        }
        self.add_clsact(hook.index)?;
        let options = [
            TcFilterBpfOption::ProgFd(program.as_raw_fd().cast_unsigned()),
            TcFilterBpfOption::ProgName(name.into()),
            TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
        ];
        let mut filter = our_filter(hook);
        filter.attributes = vec![
            TcAttribute::Kind("bpf".into()),
            TcAttribute::Options(options.map(TcOption::Bpf).into()),
        ];
        Ok(self.socket.change(&NewTrafficFilter(filter), NLM_F_CREATE | NLM_F_REPLACE)?)
    }

    pub(super) fn detach(&mut self, hook: Hook<'_>) -> Result<()> {
        if !self.has_tcx {
            return Ok(self.socket.change(&DelTrafficFilter(our_filter(hook)), 0)?);
        }
        for program in self.tcx_programs(hook)?.into_iter().filter(is_ours) {
            sys::detach_tcx(hook.index, hook.direction, program.fd()?.as_fd())?;
        }
        Ok(())
    }

    /// Whether someone has given the link a queue that may hold packets back or rank them. The
    /// kernel's default queues, which have no handle, and plain FIFOs only wait for the card.
    pub(super) fn has_shaping_queue(&mut self, index: u32) -> io::Result<bool> {
        const TC_HEADER: usize = 20;
        const PLAIN: [&[u8]; 6] =
            [b"noqueue\0", b"mq\0", b"pfifo\0", b"bfifo\0", b"clsact\0", b"ingress\0"];
        let mut found = false;
        self.socket.query(&GetQueueDiscipline(TcMessage::default()), NLM_F_DUMP, |payload| {
            let Ok(header) = TcHeader::parse(payload) else { return };
            let kind = payload.get(TC_HEADER..).and_then(|it| attribute(it, libc::TCA_KIND));
            found |= header.index == index.cast_signed()
                && header.handle != TcHandle::UNSPEC
                && kind.is_none_or(|kind| !PLAIN.contains(&kind));
        })?;
        Ok(found)
    }

    fn add_clsact(&mut self, index: u32) -> Result<()> {
        let clsact = TcAttribute::Kind("clsact".into());
        let mut qdisc = TcMessage::with_index(index.cast_signed());
        qdisc.header.parent = TcHandle::CLSACT;
        qdisc.header.handle = TcHandle { minor: 0, ..TcHandle::CLSACT };
        qdisc.attributes.push(clsact.clone());
        match self.socket.change(&NewQueueDiscipline(qdisc), NLM_F_CREATE | NLM_F_EXCL) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            added => return Ok(added?),
        }
        let mut is_clsact = false;
        self.socket.query(&GetQueueDiscipline(TcMessage::default()), NLM_F_DUMP, |payload| {
            is_clsact |= TcHeader::parse(payload).is_ok_and(|it| it.index == index.cast_signed())
                && TcMessage::parse(payload).is_ok_and(|it| it.attributes.contains(&clsact));
        })?;
        ensure!(is_clsact, "it has an ingress qdisc, and the kernel has no tcx");
        Ok(())
    }
}

fn filters_of(hook: Hook<'_>) -> TcMessage {
    let is_ingress = hook.direction == TcAttachType::Ingress;
    let minor = if is_ingress { TcHandle::MIN_INGRESS } else { TcHandle::MIN_EGRESS };
    let mut message = TcMessage::with_index(hook.index.cast_signed());
    message.header.parent = TcHandle { minor, ..TcHandle::CLSACT };
    message
}

fn our_filter(hook: Hook<'_>) -> TcMessage {
    let every_protocol = u32::from((libc::ETH_P_ALL as u16).to_be());
    let mut message = filters_of(hook);
    (message.header.handle, message.header.info) = (HANDLE, PRIORITY << 16 | every_protocol);
    message
}

fn program_id(filter: &[u8]) -> Option<u32> {
    TcMessage::parse(filter).ok()?.attributes.into_iter().find_map(|attribute| {
        let TcAttribute::Options(options) = attribute else { return None };
        options.into_iter().find_map(|option| match option {
            TcOption::Bpf(TcFilterBpfOption::ProgId(id)) => Some(id),
            _ => None,
        })
    })
}

/// Every release gives its programs the same names.
fn is_ours(program: &ProgramInfo) -> bool {
    PROGRAMS.iter().any(|(name, _)| program.name() == name.as_bytes())
}
