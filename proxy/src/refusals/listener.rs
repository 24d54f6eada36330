//! Receives the logged packets. The constants are from `linux/netfilter/nfnetlink_log.h`.

use std::io;
use std::time::Instant;

use anyhow::{Context, Result};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::packet::Attempt;
use super::retries::RetryFilter;
use super::{Reason, Refusal};
use crate::kernel::netlink::{Batch, Socket, attribute};

const MSG_PACKET: u16 = (libc::NFNL_SUBSYS_ULOG << 8 | libc::NFULNL_MSG_PACKET) as u16;
const MSG_CONFIG: u16 = (libc::NFNL_SUBSYS_ULOG << 8 | libc::NFULNL_MSG_CONFIG) as u16;
/// Room for IPv6 extension headers before the ports.
const COPIED_BYTES: u32 = 128;
/// How long the kernel may collect packets before it sends them, in hundredths of a second.
const BATCHING_DELAY: u32 = 10;

/// Hands `report` each refused connection, on a thread that lasts as long as the process.
pub(crate) fn listen(report: impl FnMut(Refusal) + Send + 'static) -> Result<()> {
    let socket = bind().context("cannot listen to netfilter's log groups")?;
    let work = move || {
        let Err(error) = receive(socket, report);
        tracing::warn!("rejected and dropped connections are no longer counted: {error}");
    };
    let thread = std::thread::Builder::new().name("refusals".into());
    thread.spawn(work).map(drop).context("cannot start the thread for refused connections")
}

fn bind() -> io::Result<Socket> {
    let mut requests = Batch::default();
    for group in Reason::ALL.into_iter().flat_map(|it| [it.group(), it.sample_group()]) {
        let [high, low] = group.to_be_bytes();
        requests.push(MSG_CONFIG, 0, &[0, 0, high, low], |config| {
            let mode = [&COPIED_BYTES.to_be_bytes()[..], &[libc::NFULNL_COPY_PACKET as u8, 0]];
            config.put(libc::NFULA_CFG_CMD as u16, &[libc::NFULNL_CFG_CMD_BIND as u8]);
            config.put(libc::NFULA_CFG_MODE as u16, &mode.concat());
            config.put(libc::NFULA_CFG_TIMEOUT as u16, &BATCHING_DELAY.to_be_bytes());
        });
    }
    let mut socket = Socket::open(NETLINK_NETFILTER)?;
    socket.execute(&requests)?.pop().map_or(Ok(socket), |refused| Err(refused.error))
}

fn receive(
    mut socket: Socket,
    mut report: impl FnMut(Refusal),
) -> io::Result<std::convert::Infallible> {
    let mut retries = RetryFilter::new(Instant::now());
    loop {
        socket.wait_for_messages(|kind, payload| {
            if let Some((refusal, attempt)) = read(payload).filter(|_| kind == MSG_PACKET)
                && retries.is_new(&attempt, Instant::now())
            {
                report(refusal);
            }
        })?;
    }
}

fn read(payload: &[u8]) -> Option<(Refusal, Attempt)> {
    let (&[_, _, high, low], attributes) = payload.split_first_chunk()?;
    let group = u16::from_be_bytes([high, low]);
    let reason =
        Reason::ALL.into_iter().find(|it| [it.group(), it.sample_group()].contains(&group))?;
    let attempt = Attempt::read(attribute(attributes, libc::NFULA_PAYLOAD as u16)?)?;
    let Attempt { protocol, destination, .. } = attempt;
    let is_sample = group == reason.sample_group();
    Some((Refusal { reason, protocol, destination, is_sample }, attempt))
}
