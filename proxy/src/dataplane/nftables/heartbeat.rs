//! Tells the tables that shunt is running, by packets that renew an element with a timeout.
//!
//! A transaction would do too, but each one restarts other programs' dumps and restores. A table
//! with the owner flag dies with its process, but `nft --json` before 1.1 reads freed memory on it.

use std::net::SocketAddr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{io, thread};

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use super::layout::{HEARTBEAT_CLASS, HEARTBEAT_SECONDS};
use crate::net::Family;

const INTERVAL: Duration = Duration::from_millis(HEARTBEAT_SECONDS as u64 * 400);
const DISCARD_PORT: u16 = 9;

/// Beats until it is dropped.
pub(super) struct Heartbeat {
    _stop: mpsc::Sender<()>,
}

impl Heartbeat {
    pub(super) fn start() -> io::Result<Heartbeat> {
        let loopback = Family::ALL.map(Family::loopback);
        let targets = loopback.map(|ip| SocketAddr::new(ip, DISCARD_PORT));
        // A kernel without IPv6 gives no such socket, and has no such table.
        let sockets = targets.map(|target| (open(target), target.into()));
        let beat = move || {
            for (socket, target) in &sockets {
                // The rule drops the packet, so even a beat that arrives is an error.
                let _ = socket.as_ref().map(|socket| socket.send_to(&[], target));
            }
        };
        beat();
        let (_stop, stopped) = mpsc::channel();
        thread::Builder::new().name("heartbeat".into()).spawn(move || {
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                beat();
            }
        })?;
        Ok(Heartbeat { _stop })
    }
}

/// Only a privileged program can give its packets such a priority.
fn open(target: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(target), Type::DGRAM, None)?;
    socket.set_nonblocking(true)?;
    setsockopt(&socket, sockopt::Priority, &(i32::from(HEARTBEAT_CLASS) << 16))?;
    Ok(socket)
}
