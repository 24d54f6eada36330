//! One TCP connection or UDP datagram, and what its socket says of it.

use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;
use std::os::fd::AsFd;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags};
use socket2::{Domain, Socket, Type};

use super::{Destination, Sender};
use crate::kernel::conntrack::ConntrackTuple;
use crate::net::Protocol;

/// Asks for the root's name servers, without recursion. Any name server answers or refuses at once.
const DNS_QUERY: &[u8] = b"sh\0\0\0\x01\0\0\0\0\0\0\0\0\x02\0\x01";

pub(super) enum Reply {
    Answered,
    Refused,
    Failed(io::Error),
}

impl From<io::Error> for Reply {
    fn from(error: io::Error) -> Reply {
        match error.kind() {
            ErrorKind::ConnectionRefused => Reply::Refused,
            _ => Reply::Failed(error),
        }
    }
}

pub(super) struct Connection {
    to: Destination,
    /// With its own address. `None` if the sender has no route.
    socket: Option<(Socket, SocketAddr)>,
    reply: Option<Reply>,
}

impl Connection {
    /// Sends nothing yet. Each socket is bound, so that its packets can be told in advance.
    pub(super) fn open_all(sender: &Sender, all: &[Destination]) -> Result<Vec<Connection>> {
        sender.within(|| all.iter().map(|to| Connection::open(sender, *to)).collect())
    }

    fn open(sender: &Sender, to: Destination) -> Result<Connection> {
        let source = match sender.source_toward(to.address) {
            Ok(source) => source,
            Err(error) => return Ok(Connection { to, socket: None, reply: Some(error.into()) }),
        };
        let kind = if to.protocol == Protocol::Udp { Type::DGRAM } else { Type::STREAM };
        let socket = Socket::new(Domain::for_address(to.address), kind.nonblocking(), None)?;
        socket.bind(&SocketAddr::new(source, 0).into())?;
        let own = socket.local_addr()?.as_socket();
        Ok(Connection { to, socket: own.map(|own| (socket, own)), reply: None })
    }

    pub(super) fn tuple(&self) -> Option<ConntrackTuple> {
        let (_, own) = self.socket.as_ref()?;
        Some(ConntrackTuple { protocol: self.to.protocol, ends: [*own, self.to.address] })
    }

    pub(super) fn start(&mut self) {
        let Some((socket, _)) = &self.socket else { return };
        let mut started = socket.connect(&self.to.address.into());
        if self.to.protocol == Protocol::Udp {
            let request = if self.to.is_dns { DNS_QUERY } else { b"\n" };
            started = started.and_then(|()| socket.send(request).map(drop));
        }
        let error = started.err().filter(|it| it.raw_os_error() != Some(libc::EINPROGRESS));
        self.reply = error.map(Reply::from);
    }

    /// What to wait for, unless the reply is in.
    pub(super) fn awaited(&self) -> Option<PollFd<'_>> {
        let (socket, _) = self.socket.as_ref().filter(|_| self.reply.is_none())?;
        let is_udp = self.to.protocol == Protocol::Udp;
        Some(PollFd::new(
            socket.as_fd(),
            if is_udp { PollFlags::POLLIN } else { PollFlags::POLLOUT },
        ))
    }

    pub(super) fn look_for_reply(&mut self) {
        let (Some((socket, _)), None) = (&mut self.socket, &self.reply) else { return };
        let state = match self.to.protocol {
            Protocol::Udp => socket.read(&mut [0]).map(drop),
            // Unlike `SO_ERROR`, this leaves out an error after which TCP tries again.
            _ => socket.connect(&self.to.address.into()),
        };
        self.reply = match state.map_err(|error| (error.raw_os_error(), error)) {
            // A connection that is reset had been accepted.
            Ok(()) | Err((Some(libc::EISCONN | libc::ECONNRESET | libc::EPIPE), _)) => {
                Some(Reply::Answered)
            }
            Err((Some(libc::EAGAIN | libc::EALREADY), _)) => None,
            Err((_, error)) => Some(error.into()),
        };
    }

    pub(super) fn close(self) -> Option<Reply> {
        self.reply
    }
}
