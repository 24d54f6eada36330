//! Asks conntrack whether a SYN has been answered, and makes it forget one that has not.

use std::io;
use std::net::SocketAddr;

use netlink_packet_core::NLM_F_ACK;
use netlink_sys::protocols::NETLINK_NETFILTER;

use crate::kernel::conntrack::{
    ConntrackEntry, ConntrackTuple, ID, IPS_CONFIRMED, IPS_SEEN_REPLY, MSG_DELETE, MSG_GET,
    MSG_UPDATE, PROTOINFO, PROTOINFO_TCP, PROTOINFO_TCP_STATE, STATUS, TUPLE_ORIG, ZONE, header,
    number,
};
use crate::kernel::netlink::{Attributes, Batch, Socket};
use crate::net::{Family, Protocol};
use crate::plan::Backend;

/// In this TCP state, conntrack takes a SYN-ACK as invalid, and does not translate it.
const TCP_STATE_NONE: u8 = 0;
const TCP_STATE_SYN_SENT: u8 = 1;

#[derive(Clone, Copy, Debug)]
pub(super) struct Handshake {
    pub client: SocketAddr,
    pub dialled: SocketAddr,
    pub zone: u16,
    pub backend: Backend,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    /// Holds the entry's id.
    Unanswered(u32),
    Answered,
    Gone,
}

pub(super) struct Handshakes(Socket);

impl Handshakes {
    pub(super) fn open() -> io::Result<Handshakes> {
        Socket::open(NETLINK_NETFILTER).map(Handshakes)
    }

    pub(super) fn progress(&mut self, handshake: &Handshake) -> io::Result<Progress> {
        let mut progress = None;
        let read = |payload: &[u8]| {
            let entry = ConntrackEntry::read(payload)?;
            (entry.reply.ends[0] == handshake.backend.address()).then_some(())?;
            if entry.status()? & IPS_SEEN_REPLY != 0 {
                return Some(Progress::Answered);
            }
            // Conntrack also picks connections up in mid-stream, as after a stray ACK.
            let is_syn = entry.tcp(PROTOINFO_TCP_STATE) == Some(TCP_STATE_SYN_SENT);
            number(entry.attributes, ID).filter(|_| is_syn).map(Progress::Unanswered)
        };
        let request = handshake.request(MSG_GET, |_| {});
        took_effect(self.0.query(&request, |_, payload| progress = read(payload)))?;
        Ok(progress.unwrap_or(Progress::Gone))
    }

    /// Deletes the entry, so that the client's next SYN gets a new pick. False if it has been
    /// answered after all, or is gone.
    ///
    /// The client may have had its SYN-ACK since the entry was read, and a deletion would then
    /// reset its connection. So an update first shuts the SYN-ACK out. The kernel refuses that
    /// update once it has seen a reply, because the status in it would clear that bit.
    pub(super) fn forget(&mut self, handshake: &Handshake, id: u32) -> io::Result<bool> {
        let shut = handshake.request(MSG_UPDATE, |message| {
            message.put(STATUS, &IPS_CONFIRMED.to_be_bytes());
            message.nest(PROTOINFO, |info| {
                info.nest(PROTOINFO_TCP, |tcp| tcp.put(PROTOINFO_TCP_STATE, &[TCP_STATE_NONE]));
            });
        });
        let delete = handshake.request(MSG_DELETE, |message| message.put(ID, &id.to_be_bytes()));
        Ok(took_effect(self.0.query(&shut, |_, _| {}))?
            && took_effect(self.0.query(&delete, |_, _| {}))?)
    }
}

impl Handshake {
    fn request(&self, kind: u16, more: impl FnOnce(&mut Attributes<'_>)) -> Batch {
        let tuple = ConntrackTuple { protocol: Protocol::Tcp, ends: [self.client, self.dialled] };
        let mut request = Batch::default();
        request.push(kind, NLM_F_ACK, &header(Family::of(self.client.ip())), |message| {
            tuple.write(TUPLE_ORIG, message);
            // A kernel without zones refuses the attribute.
            if self.zone != 0 {
                message.put(ZONE, &self.zone.to_be_bytes());
            }
            more(message);
        });
        request
    }
}

fn took_effect(result: io::Result<()>) -> io::Result<bool> {
    result.map(|()| true).or_else(|error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::ResourceBusy => Ok(false),
        _ => Err(error),
    })
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::plan::samples::{address, backend};
    use crate::testing::in_new_network;

    fn conntrack(action: &str, handshake: &Handshake, more: &str) {
        let Handshake { client, dialled, .. } = handshake;
        let (from, to) = (client.ip(), dialled.ip());
        let ports = format!("--sport {} --dport {}", client.port(), dialled.port());
        let line = format!("{action} -p tcp -s {from} -d {to} {ports} {more}");
        let output = Command::new("conntrack").args(line.split_whitespace()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }

    fn opened(family: Family, zone: u16) -> (Handshakes, Handshake, u32) {
        let handshake = Handshake {
            client: (address(family, 7, 1), 5000).into(),
            dialled: (address(family, 96, 1), 80).into(),
            zone,
            backend: backend(family, 1),
        };
        let reply = format!("-r {} -q {}", handshake.backend.ip, handshake.client.ip());
        let ports = "--reply-port-src 8080 --reply-port-dst 5000";
        conntrack("-I", &handshake, &format!("{reply} {ports} --state SYN_SENT -t 60 -w {zone}"));
        let mut handshakes = Handshakes::open().unwrap();
        let progress = handshakes.progress(&handshake).unwrap();
        let Progress::Unanswered(id) = progress else { panic!("{progress:?}") };
        (handshakes, handshake, id)
    }

    #[test]
    fn an_unanswered_entry_is_forgotten() {
        for (family, zone) in [(Family::V4, 0), (Family::V6, 7)] {
            in_new_network(|| {
                let (mut handshakes, handshake, id) = opened(family, zone);
                let elsewhere = Handshake { backend: backend(family, 2), ..handshake };
                assert_eq!(handshakes.progress(&elsewhere).unwrap(), Progress::Gone);
                assert!(handshakes.forget(&handshake, id).unwrap());
                assert_eq!(handshakes.progress(&handshake).unwrap(), Progress::Gone);
                assert!(!handshakes.forget(&handshake, id).unwrap());
            });
        }
    }

    #[test]
    fn an_entry_that_is_answered_at_the_last_moment_stays() {
        for family in Family::ALL {
            in_new_network(|| {
                let (mut handshakes, handshake, id) = opened(family, 0);
                conntrack("-U", &handshake, "--status SEEN_REPLY --state SYN_RECV");
                assert!(!handshakes.forget(&handshake, id).unwrap());
                assert_eq!(handshakes.progress(&handshake).unwrap(), Progress::Answered);
            });
        }
    }
}
