//! Writes 64-byte UDP frames to a packet socket. The sending core also does the node's work.

use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use etherparse::PacketBuilder;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{LinkAddr, MsgFlags, MultiHeaders, sendmmsg};
use nix::time::ClockId;
use shunt_lab::{Host, Lab};
use socket2::{Domain, Socket, Type};

use crate::packets::pin;

pub const BATCH: usize = 50;
pub type Frame = [u8; 64];

/// Sends from `outside` to `node_a`.
pub struct Sender {
    socket: Socket,
    link: LinkAddr,
    next_hop: LinkAddr,
}

impl Sender {
    pub fn new(lab: &Lab) -> Result<Sender> {
        Ok(Sender {
            socket: lab.outside.any_socket(Domain::PACKET, Type::RAW, 0.into())?,
            link: link_address(&lab.outside, "eth0")?,
            next_hop: link_address(&lab.node_a, "wan0")?,
        })
    }

    pub fn frame(&self, from: SocketAddr, to: SocketAddr) -> Result<Frame> {
        let [own, next_hop] = [self.link, self.next_hop].map(|it| it.addr().unwrap_or_default());
        let ethernet = PacketBuilder::ethernet2(own, next_hop);
        let ip = match (from.ip(), to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
            (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 64),
            _ => bail!("{from} and {to} differ in family"),
        };
        let (udp, mut frame) = (ip.udp(from.port(), to.port()), [0; _]);
        let payload = vec![b'.'; size_of::<Frame>() - udp.size(0)];
        udp.write(&mut &mut frame[..], &payload)?;
        Ok(frame)
    }

    /// The seconds for each of `frames`. The first few only fill the caches again.
    pub fn time(&self, frames: &[Frame], clock: ClockId) -> Result<f64> {
        let (first, timed) = frames.split_at(BATCH.min(frames.len() / 2));
        let time = || {
            pin()?;
            self.send(first)?;
            let start = clock.now()?;
            self.send(timed)?;
            Ok(Duration::from(clock.now()? - start).as_secs_f64() / timed.len() as f64)
        };
        std::thread::scope(|scope| scope.spawn(time).join()).ok().context("the sender panicked")?
    }

    pub fn send(&self, frames: &[Frame]) -> Result<()> {
        let mut headers = MultiHeaders::preallocate(BATCH, None);
        let packets = Vec::from_iter(frames.iter().map(|frame| [IoSlice::new(frame)]));
        let (socket, links) = (self.socket.as_raw_fd(), [Some(self.link); BATCH]);
        for batch in packets.chunks(BATCH) {
            sendmmsg(socket, &mut headers, batch, &links[..batch.len()], [], MsgFlags::empty())?;
        }
        Ok(())
    }
}

fn link_address(host: &Host, name: &'static str) -> Result<LinkAddr> {
    host.enter(move || {
        let mut named = getifaddrs()?.filter(|it| it.interface_name == name);
        named.find_map(|it| it.address?.as_link_addr().copied()).context("no such link")
    })
}
