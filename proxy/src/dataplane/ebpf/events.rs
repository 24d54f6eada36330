//! The kernel's notices of changes to the ways that packets take.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::NetlinkBuffer;
use rustc_hash::FxHashMap;

use crate::kernel::netlink::attribute;

const RTNLGRP_NEXTHOP: u32 = 32;
const GROUPS: [u32; 8] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_TC,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
    RTNLGRP_NEXTHOP,
];
const NEIGHBOUR_HEADER: usize = 12;
const MOST_NEIGHBOURS: usize = 1 << 16;

/// What has changed. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum News {
    Nothing,
    Paths,
    Links,
}

pub(super) struct Events {
    socket: netlink_sys::Socket,
    datagram: Vec<u8>,
    neighbours: Neighbours,
}

/// Link addresses, by link and IP address. Most notices only report the age of one.
#[derive(Default)]
struct Neighbours(FxHashMap<Vec<u8>, Vec<u8>>);

impl Events {
    pub(super) fn subscribe() -> io::Result<Events> {
        let mut socket = netlink_sys::Socket::new(netlink_sys::protocols::NETLINK_ROUTE)?;
        socket.bind_auto()?;
        GROUPS.into_iter().try_for_each(|group| socket.add_membership(group))?;
        Ok(Events {
            socket,
            datagram: Vec::with_capacity(16 * 1024),
            neighbours: Neighbours::default(),
        })
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// Reads all that is queued, short of a flood.
    pub(super) fn read(&mut self) -> News {
        let mut news = News::Nothing;
        for _ in 0..4096 {
            self.datagram.clear();
            match self.socket.recv(&mut self.datagram, libc::MSG_DONTWAIT) {
                Ok(_) => news = news.max(self.neighbours.judge(&self.datagram)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // Notices were lost, and could have said anything.
                Err(_) => {
                    self.neighbours.0.clear();
                    return News::Links;
                }
            }
        }
        news
    }
}

impl Neighbours {
    fn judge(&mut self, datagram: &[u8]) -> News {
        let Ok(message) = NetlinkBuffer::new_checked(datagram) else { return News::Links };
        match message.message_type() {
            libc::RTM_NEWLINK..=libc::RTM_SETLINK | libc::RTM_NEWQDISC..=libc::RTM_GETTFILTER => {
                News::Links
            }
            kind @ (libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH) => {
                let unchanged = self.is_unchanged(kind == libc::RTM_NEWNEIGH, message.payload());
                if unchanged == Some(true) { News::Nothing } else { News::Paths }
            }
            _ => News::Paths,
        }
    }

    fn is_unchanged(&mut self, exists: bool, payload: &[u8]) -> Option<bool> {
        let (header, rest) = payload.split_at_checked(NEIGHBOUR_HEADER)?;
        if i32::from(header[0]) == libc::AF_BRIDGE {
            return None;
        }
        let key = [&header[4..8], attribute(rest, libc::NDA_DST)?].concat();
        let Some(address) = attribute(rest, libc::NDA_LLADDR).filter(|_| exists) else {
            self.0.remove(&key);
            return None;
        };
        if self.0.len() >= MOST_NEIGHBOURS {
            self.0.clear();
        }
        Some(self.0.insert(key, address.to_vec())? == address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::netlink::Batch;

    #[test]
    fn a_neighbour_is_news_only_when_its_address_changes() {
        let mut neighbours = Neighbours::default();
        let mut notice = |kind, address: u8| {
            let mut batch = Batch::default();
            batch.push(kind, 0, &[0; NEIGHBOUR_HEADER], |message| {
                message.put(libc::NDA_DST, &[10, 0, 0, 1]);
                message.put(libc::NDA_LLADDR, &[address; 6]);
            });
            neighbours.judge(batch.bytes())
        };
        assert_eq!(notice(libc::RTM_NEWNEIGH, 1), News::Paths);
        assert_eq!(notice(libc::RTM_NEWNEIGH, 1), News::Nothing);
        assert_eq!(notice(libc::RTM_NEWNEIGH, 2), News::Paths);
        assert_eq!(notice(libc::RTM_DELNEIGH, 2), News::Paths);
        assert_eq!(notice(libc::RTM_NEWNEIGH, 2), News::Paths);
    }
}
