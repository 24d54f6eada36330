//! Conntrack's events and the replies to lookups. They share a socket, and so arrive in order.

use std::io::{self, IoSliceMut};
use std::os::fd::AsRawFd;

use libc::{BPF_ABS, BPF_H, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_LDX};
use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP, NLM_F_MULTIPART, NetlinkBuffer};
use netlink_sys::protocols::NETLINK_NETFILTER;
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, MultiHeaders, recvmmsg, setsockopt, sockopt};
use socket2::{SockFilter, SockRef};

use super::observation::{Ends, Observation};
use crate::kernel::conntrack::{ConntrackTuple, ID, MARK, MSG_GET, TUPLE_ORIG, ZONE, header};
use crate::kernel::netlink::{Batch, Socket};

const GROUP_NEW: u32 = 1;
const GROUP_UPDATE: u32 = 2;
const GROUP_DESTROY: u32 = 3;

/// Room for about 16,000 events. The kernel takes the memory only while they wait.
const QUEUE_BYTES: usize = 8 << 20;
const MESSAGE_BYTES: usize = 1024;
const MESSAGES_A_CALL: usize = 64;
/// A flood must not keep the thread from its other work.
const CALLS_A_DRAIN: usize = 512;

/// Which events the kernel passes on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Interest {
    pub mark: u32,
    /// A power of two.
    pub one_in: u32,
    /// Changes of state too. The kernel then builds five more events for each TCP connection.
    pub has_updates: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Drained {
    All,
    /// More is waiting.
    Part,
    /// The queue overflowed.
    WithLosses,
}

pub(super) struct EventSocket {
    socket: netlink_sys::Socket,
    interest: Interest,
    headers: MultiHeaders<()>,
    buffers: Vec<[u8; MESSAGE_BYTES]>,
}

impl EventSocket {
    pub(super) fn open(mark: u32) -> io::Result<EventSocket> {
        let mut socket = netlink_sys::Socket::new(NETLINK_NETFILTER)?;
        socket.bind_auto()?;
        socket.connect(&netlink_sys::SocketAddr::new(0, 0))?;
        setsockopt(&socket, sockopt::RcvBufForce, &QUEUE_BYTES)
            .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &QUEUE_BYTES))?;
        let interest = Interest { mark, one_in: 1, has_updates: false };
        SockRef::from(&socket).attach_filter(&filter(interest))?;
        socket.add_membership(GROUP_NEW)?;
        socket.add_membership(GROUP_DESTROY)?;
        let headers = MultiHeaders::preallocate(MESSAGES_A_CALL, None);
        let buffers = vec![[0; MESSAGE_BYTES]; MESSAGES_A_CALL];
        Ok(EventSocket { socket, interest, headers, buffers })
    }

    pub(super) fn want(&mut self, interest: Interest) -> io::Result<()> {
        if interest != self.interest {
            SockRef::from(&self.socket).attach_filter(&filter(interest))?;
            match (self.interest.has_updates, interest.has_updates) {
                (false, true) => self.socket.add_membership(GROUP_UPDATE)?,
                (true, false) => self.socket.drop_membership(GROUP_UPDATE)?,
                _ => {}
            }
            self.interest = interest;
        }
        Ok(())
    }

    /// The replies are queued by the time this returns. A connection that is gone gets none.
    pub(super) fn look_up<'a>(&self, all: impl Iterator<Item = &'a Ends>) -> io::Result<()> {
        self.socket.send(lookups(all, 0).bytes(), 0).map(drop)
    }

    pub(super) fn drain(&mut self, mut visit: impl FnMut(&Observation)) -> io::Result<Drained> {
        let (mut lengths, mut has_losses) = (Vec::with_capacity(MESSAGES_A_CALL), false);
        for _ in 0..CALLS_A_DRAIN {
            let mut slices =
                Vec::from_iter(self.buffers.iter_mut().map(|it| [IoSliceMut::new(it)]));
            let (socket, flags) = (self.socket.as_raw_fd(), MsgFlags::MSG_DONTWAIT);
            match recvmmsg(socket, &mut self.headers, &mut slices, flags, None) {
                Ok(messages) => lengths.extend(messages.map(|message| message.bytes)),
                Err(Errno::EAGAIN) if has_losses => break,
                Err(Errno::EAGAIN) => return Ok(Drained::All),
                Err(Errno::ENOBUFS) => has_losses = true,
                Err(Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
            }
            for (buffer, length) in self.buffers.iter().zip(lengths.drain(..)) {
                let message = buffer.get(..length).map(NetlinkBuffer::new_checked);
                let Some(Ok(message)) = message else { continue };
                let (kind, flags) = (message.message_type(), message.flags());
                Observation::read(kind, flags, message.payload()).inspect(&mut visit);
            }
        }
        Ok(if has_losses { Drained::WithLosses } else { Drained::Part })
    }
}

fn lookups<'a>(all: impl Iterator<Item = &'a Ends>, flags: u16) -> Batch {
    let mut requests = Batch::default();
    for Ends { client, frontend, zone, .. } in all {
        let ends = [*client, frontend.address()];
        requests.push(MSG_GET, flags, &header(frontend.family()), |request| {
            ConntrackTuple { protocol: frontend.protocol, ends }.write(TUPLE_ORIG, request);
            if *zone != 0 {
                request.put(ZONE, &zone.to_be_bytes());
            }
        });
    }
    requests
}

/// Looks one connection up, over a socket that gets no events.
pub(super) fn find(socket: &mut Socket, ends: &Ends) -> io::Result<Option<Observation>> {
    let (request, mut found) = (lookups([ends].into_iter(), NLM_F_ACK), None);
    match socket.query(&request, |kind, payload| found = Observation::read(kind, 0, payload)) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(found),
    }
}

/// Visits all of conntrack's table.
pub(super) fn dump(mut visit: impl FnMut(&Observation)) -> io::Result<()> {
    let mut request = Batch::default();
    request.push(MSG_GET, NLM_F_DUMP, &[0; 4], |_| {});
    Socket::open(NETLINK_NETFILTER)?.query(&request, |kind, payload| {
        Observation::read(kind, 0, payload).inspect(&mut visit);
    })
}

/// A classic BPF program that passes the replies to lookups, and the events that are wanted.
fn filter(Interest { mark, one_in, .. }: Interest) -> Vec<SockFilter> {
    const FLAGS_AT: u32 = 6;
    const ATTRIBUTES_AT: u32 = 20;
    let step = |code: u32, value| SockFilter::new(code as u16, 0, 0, value);
    let jump = |test: u32, value, yes, no| SockFilter::new((BPF_JMP | test) as u16, yes, no, value);
    // Loads a numeric attribute, or drops a message that lacks it.
    let load = |kind: u16| {
        [
            step(BPF_LD | BPF_IMM, ATTRIBUTES_AT),
            step(BPF_LDX | BPF_IMM, kind.into()),
            step(BPF_LD | BPF_ABS, (libc::SKF_AD_OFF + libc::SKF_AD_NLATTR).cast_unsigned()),
            jump(BPF_JEQ, 0, 0, 1),
            step(libc::BPF_RET, 0),
            step(libc::BPF_MISC | libc::BPF_TAX, 0),
            step(BPF_LD | BPF_IND, 4),
        ]
    };
    let (pass, drop) = (|| step(libc::BPF_RET, u32::MAX), || step(libc::BPF_RET, 0));
    let mut program = vec![step(BPF_LD | BPF_H | BPF_ABS, FLAGS_AT)];
    program.extend([jump(BPF_JEQ, NLM_F_MULTIPART.to_be().into(), 0, 1), pass()]);
    program.extend(load(MARK));
    program.extend([jump(BPF_JSET, mark, 1, 0), drop()]);
    program.extend(load(ID));
    program.extend([jump(BPF_JSET, one_in - 1, 0, 1), drop(), pass()]);
    program
}
