//! A netlink socket. The kernel handles a request inside the send, so by the time that returns,
//! every error is already queued and nothing needs to be waited for.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{
    NLM_F_DUMP_INTR, NLM_F_MULTIPART, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
};
use nix::sys::socket::{setsockopt, sockopt};

use super::{Batch, attribute};

/// What comes before the attributes in generic netlink.
pub(crate) const GENERIC_HEADER: usize = 4;
/// The kernel fills no more than this into one datagram of a dump.
const MAX_REPLY_BYTES: usize = 64 * 1024;
/// Room for the errors of a large batch.
const RECEIVE_QUEUE: usize = 4 * 1024 * 1024;

/// A request that the kernel refused.
#[derive(Debug)]
pub(crate) struct RequestError {
    /// Its index in the batch.
    pub index: usize,
    pub error: io::Error,
}

pub(crate) struct Socket {
    socket: netlink_sys::Socket,
    reply: Vec<u8>,
    send_buffer_bytes: usize,
}

impl Socket {
    /// `protocol` is one of `netlink_sys::protocols`.
    pub(crate) fn open(protocol: isize) -> io::Result<Socket> {
        let mut socket = netlink_sys::Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.connect(&netlink_sys::SocketAddr::new(0, 0))?;
        socket.set_cap_ack(true)?;
        // This needs CAP_NET_ADMIN. Without it, the default size is used.
        let _ = setsockopt(&socket, sockopt::RcvBufForce, &RECEIVE_QUEUE);
        Ok(Socket {
            socket,
            reply: Vec::with_capacity(MAX_REPLY_BYTES),
            send_buffer_bytes: 64 * 1024,
        })
    }

    /// The number of a generic netlink family, if the kernel has it.
    pub(crate) fn generic_family(&mut self, name: &str) -> io::Result<Option<u16>> {
        let (mut request, mut family) = (Batch::default(), None);
        let header = [libc::CTRL_CMD_GETFAMILY as u8, 1, 0, 0];
        request.push(libc::GENL_ID_CTRL as u16, 0, &header, |message| {
            message.text(libc::CTRL_ATTR_FAMILY_NAME as u16, name);
        });
        let outcome = self.query(&request, |_, reply| {
            let found = reply.get(GENERIC_HEADER..).unwrap_or_default();
            let id = attribute(found, libc::CTRL_ATTR_FAMILY_ID as u16);
            family = id.and_then(|id| id.try_into().ok()).map(u16::from_ne_bytes);
        });
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            outcome => outcome.map(|()| family),
        }
    }

    /// From now on it gets that multicast group's messages.
    pub(crate) fn join_group(&self, group: u32) -> io::Result<()> {
        self.socket.add_membership(group)
    }

    /// Hands `visit` the payload of each queued message. False if the queue has overflowed.
    pub(crate) fn drain(&mut self, mut visit: impl FnMut(&[u8])) -> io::Result<bool> {
        let mut is_whole = true;
        loop {
            match self.receive() {
                Ok(true) => messages(&self.reply).flatten().for_each(|it| visit(it.payload())),
                Ok(false) => return Ok(is_whole),
                Err(error) => is_whole = !ignore_overrun(error)?,
            }
        }
    }

    /// Sends requests that need no answer, and returns those that were refused.
    pub(crate) fn execute(&mut self, batch: &Batch) -> io::Result<Vec<RequestError>> {
        let mut refusals = Vec::new();
        if batch.is_empty() {
            return Ok(refusals);
        }
        self.send(batch)?;
        while self.receive()? {
            for message in messages(&self.reply) {
                let message = message?;
                if let (NLMSG_ERROR, Err(error)) = (message.message_type(), status(&message)) {
                    refusals
                        .push(RequestError { index: message.sequence_number() as usize, error });
                }
            }
        }
        Ok(refusals)
    }

    /// Sends one get or dump request, and hands `visit` each reply's type and payload. A dump
    /// that the kernel marks as inconsistent is read to its end, then fails as `Interrupted`.
    pub(crate) fn query(
        &mut self,
        request: &Batch,
        mut visit: impl FnMut(u16, &[u8]),
    ) -> io::Result<()> {
        self.send(request)?;
        let mut interrupted = false;
        while self.receive()? {
            for message in messages(&self.reply) {
                let message = message?;
                interrupted |= message.flags() & NLM_F_DUMP_INTR != 0;
                match message.message_type() {
                    NLMSG_ERROR | NLMSG_DONE => status(&message)?,
                    kind => {
                        visit(kind, message.payload());
                        if message.flags() & NLM_F_MULTIPART != 0 {
                            continue;
                        }
                    }
                }
                return if interrupted { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) };
            }
        }
        Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the netlink reply ended early"))
    }

    /// Blocks for one datagram that the kernel sends unasked, and hands `visit` each message's
    /// type and payload. What did not fit into the queue is lost.
    pub(crate) fn wait_for_messages(
        &mut self,
        mut visit: impl FnMut(u16, &[u8]),
    ) -> io::Result<()> {
        self.reply.clear();
        match self.socket.recv(&mut self.reply, 0) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => drop(ignore_overrun(error)?),
            Ok(_) => (messages(&self.reply).flatten())
                .for_each(|message| visit(message.message_type(), message.payload())),
        }
        Ok(())
    }

    fn send(&mut self, batch: &Batch) -> io::Result<()> {
        // Discard replies left unread by an earlier failure, or they would look like this one's.
        while self.receive().or_else(ignore_overrun)? {}
        if batch.bytes().len() > self.send_buffer_bytes {
            setsockopt(&self.socket, sockopt::SndBufForce, &batch.bytes().len())
                .or_else(|_| setsockopt(&self.socket, sockopt::SndBuf, &batch.bytes().len()))?;
            self.send_buffer_bytes = batch.bytes().len();
        }
        self.socket.send(batch.bytes(), 0).map(drop)
    }

    /// Reads the next datagram into `reply`. False when none is queued.
    fn receive(&mut self) -> io::Result<bool> {
        self.reply.clear();
        match self.socket.recv(&mut self.reply, libc::MSG_DONTWAIT) {
            Ok(_) => Ok(true),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            Err(error) => Err(error),
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn ignore_overrun(error: io::Error) -> io::Result<bool> {
    if error.raw_os_error() == Some(libc::ENOBUFS) { Ok(true) } else { Err(error) }
}

fn messages(mut datagram: &[u8]) -> impl Iterator<Item = io::Result<NetlinkBuffer<&[u8]>>> {
    std::iter::from_fn(move || {
        let rest = std::mem::take(&mut datagram);
        if rest.is_empty() {
            return None;
        }
        let message = NetlinkBuffer::new_checked(rest).map_err(io::Error::other);
        if let Ok(message) = &message {
            let length = (message.length() as usize).next_multiple_of(4);
            datagram = rest.get(length..).unwrap_or_default();
        }
        Some(message)
    })
}

/// The outcome that an error, acknowledgement or end-of-dump message carries.
fn status(message: &NetlinkBuffer<&[u8]>) -> io::Result<()> {
    match message.payload().first_chunk().map(|code| i32::from_ne_bytes(*code)) {
        Some(code) if code < 0 => Err(io::Error::from_raw_os_error(code.saturating_neg())),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn any_datagram_ends(length in 0..80u32, rest in prop::collection::vec(any::<u8>(), 0..96)) {
            let datagram = [&length.to_ne_bytes()[..], &rest].concat();
            let read = Vec::from_iter(messages(&datagram).flatten().map(|message| status(&message))).len();
            prop_assert!(read <= datagram.len() / 16);
        }
    }
}
