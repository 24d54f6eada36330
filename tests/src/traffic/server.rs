//! A server that answers with its name and the source that it saw.

use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn6, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use socket2::{SockFilter, Socket};

use super::{LARGEST_DATAGRAM, Protocol};

/// Stops when dropped.
pub struct Server {
    shared: Arc<ServerState>,
    thread: Option<JoinHandle<()>>,
}

struct ServerState {
    name: String,
    port: u16,
    socket: Socket,
    connections: Mutex<Vec<Weak<Socket>>>,
    stopped: AtomicBool,
}

impl Server {
    /// An IPv6 wildcard address serves both families.
    pub(crate) fn start(
        name: &str,
        socket: Socket,
        protocol: Protocol,
        address: SocketAddr,
    ) -> io::Result<Server> {
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        match protocol {
            Protocol::Udp if address.ip().is_unspecified() => {
                setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?;
            }
            Protocol::Udp => {}
            Protocol::Tcp | Protocol::Sctp => socket.listen(1024)?,
        }
        let (connections, stopped) = Default::default();
        let port = address.port();
        let shared =
            Arc::new(ServerState { name: name.into(), port, socket, connections, stopped });
        let server = shared.clone();
        let thread = thread::spawn(move || {
            let mut buffer = vec![0; LARGEST_DATAGRAM];
            while !server.stopped.load(Ordering::SeqCst) {
                // An error belongs to one client, whose probe reports it.
                let _ = match protocol {
                    Protocol::Udp if address.ip().is_unspecified() => {
                        server.answer_from_any_address(&mut buffer)
                    }
                    Protocol::Udp => server.answer_datagram(&mut buffer),
                    Protocol::Tcp | Protocol::Sctp => server.accept(),
                };
            }
        });
        Ok(Server { shared, thread: Some(thread) })
    }

    /// Drops every new connection's first packet, until [`resume`](Server::resume). Open TCP
    /// connections go on.
    pub fn silence(&self) -> io::Result<()> {
        let keep_nothing = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0);
        self.shared.socket.attach_filter(&[keep_nothing])
    }

    pub fn resume(&self) -> io::Result<()> {
        self.shared.socket.detach_filter()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Ordering::SeqCst);
        let _ = self.shared.socket.shutdown(Shutdown::Both);
        for connection in self.shared.connections.lock().unwrap().iter().filter_map(Weak::upgrade) {
            let _ = connection.shutdown(Shutdown::Both);
        }
        // Shutting down an SCTP listener does not wake its thread, so that one is left behind.
        if self.shared.socket.protocol().is_ok_and(|known| known != Some(socket2::Protocol::SCTP)) {
            self.thread.take().map(JoinHandle::join);
        }
    }
}

impl ServerState {
    fn accept(&self) -> io::Result<()> {
        let (connection, client) = self.socket.accept()?;
        let header = self.header(client.as_socket().ok_or(io::ErrorKind::InvalidData)?);
        let connection = Arc::new(connection);
        let mut connections = self.connections.lock().unwrap();
        connections.retain(|known| known.strong_count() > 0);
        connections.push(Arc::downgrade(&connection));
        super::workers::run(move || {
            let mut requests = BufReader::new(&*connection).split(b'\n');
            let _ended = requests
                .try_for_each(|request| (&*connection).write_all(&reply(&header, &request?)));
        });
        Ok(())
    }

    fn answer_datagram(&self, buffer: &mut [u8]) -> io::Result<()> {
        let client = self.socket.peek_sender()?;
        let length = io::Read::read(&mut &self.socket, buffer)?;
        let header = self.header(client.as_socket().ok_or(io::ErrorKind::InvalidData)?);
        self.socket.send_to(&reply(&header, &buffer[..length]), &client).map(drop)
    }

    /// Replies from the address that the request was sent to, which routing alone would not pick.
    fn answer_from_any_address(&self, buffer: &mut [u8]) -> io::Result<()> {
        let (socket, flags) = (self.socket.as_raw_fd(), MsgFlags::empty());
        let mut control = nix::cmsg_space!(libc::in6_pktinfo);
        let mut parts = [IoSliceMut::new(buffer)];
        let request = recvmsg::<SockaddrIn6>(socket, &mut parts, Some(&mut control), flags)?;
        let (length, Some(client), Some(ControlMessageOwned::Ipv6PacketInfo(mut source))) =
            (request.bytes, request.address, request.cmsgs()?.next())
        else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        source.ipi6_ifindex = 0;
        let reply = reply(&self.header(SocketAddr::V6(client.into())), &buffer[..length]);
        let source = [ControlMessage::Ipv6PacketInfo(&source)];
        sendmsg(socket, &[IoSlice::new(&reply)], &source, flags, Some(&client))?;
        Ok(())
    }

    fn header(&self, client: SocketAddr) -> String {
        let client = SocketAddr::new(client.ip().to_canonical(), client.port());
        format!("{} {client} {} ", self.name, self.port)
    }
}

fn reply(header: &str, request: &[u8]) -> Vec<u8> {
    let first_word = request.split(u8::is_ascii_whitespace).next().unwrap_or_default();
    let wanted = String::from_utf8_lossy(first_word).parse().unwrap_or(0);
    [header, &".".repeat(wanted), "\n"].concat().into_bytes()
}
