//! ctnetlink's constants and tuples, from `linux/netfilter/nfnetlink_conntrack.h`.

use std::net::{IpAddr, SocketAddr};

use super::netlink::{Attributes, attribute};
use crate::net::{Family, Protocol};

pub(crate) const MSG_UPDATE: u16 = 1 << 8;
pub(crate) const MSG_GET: u16 = 1 << 8 | 1;
pub(crate) const MSG_DELETE: u16 = 1 << 8 | 2;

pub(crate) const TUPLE_ORIG: u16 = 1;
pub(crate) const TUPLE_REPLY: u16 = 2;
pub(crate) const STATUS: u16 = 3;
pub(crate) const PROTOINFO: u16 = 4;
pub(crate) const MARK: u16 = 8;
pub(crate) const ID: u16 = 12;
pub(crate) const ZONE: u16 = 18;

pub(crate) const IPS_SEEN_REPLY: u32 = 1 << 1;
pub(crate) const IPS_CONFIRMED: u32 = 1 << 3;

pub(crate) const PROTOINFO_TCP: u16 = 1;
pub(crate) const PROTOINFO_TCP_STATE: u16 = 1;

const TUPLE_IP: u16 = 1;
pub(crate) const TUPLE_PROTO: u16 = 2;
/// Source, then destination, here and in the next two.
const IP_V4: [u16; 2] = [1, 2];
const IP_V6: [u16; 2] = [3, 4];
pub(crate) const PROTO_PORTS: [u16; 2] = [2, 3];
pub(crate) const PROTO_NUMBER: u16 = 1;

/// The `nfgenmsg` header, which comes before a message's attributes.
pub(crate) fn header(family: Family) -> [u8; 4] {
    [if family == Family::V4 { libc::AF_INET } else { libc::AF_INET6 } as u8, 0, 0, 0]
}

/// One direction of a connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ConntrackTuple {
    pub protocol: Protocol,
    /// Source, then destination.
    pub ends: [SocketAddr; 2],
}

impl ConntrackTuple {
    pub(crate) fn write(&self, kind: u16, message: &mut Attributes<'_>) {
        message.nest(kind, |tuple| {
            tuple.nest(TUPLE_IP, |ips| {
                for (index, end) in self.ends.iter().enumerate() {
                    ips.ip(if end.is_ipv4() { IP_V4 } else { IP_V6 }[index], end.ip());
                }
            });
            tuple.nest(TUPLE_PROTO, |proto| {
                proto.put(PROTO_NUMBER, &[self.protocol.number()]);
                for (kind, end) in PROTO_PORTS.into_iter().zip(self.ends) {
                    proto.put(kind, &end.port().to_be_bytes());
                }
            });
        });
    }

    pub(crate) fn read(tuple: &[u8]) -> Option<ConntrackTuple> {
        let (ips, proto) = (attribute(tuple, TUPLE_IP)?, attribute(tuple, TUPLE_PROTO)?);
        let end = |index: usize| {
            let v4 = attribute(ips, IP_V4[index]).and_then(|ip| <[u8; 4]>::try_from(ip).ok());
            let v6 = || <[u8; 16]>::try_from(attribute(ips, IP_V6[index])?).ok();
            let ip = v4.map(IpAddr::from).or_else(|| v6().map(IpAddr::from))?;
            let port = attribute(proto, PROTO_PORTS[index])?.try_into().ok()?;
            Some(SocketAddr::new(ip, u16::from_be_bytes(port)))
        };
        let protocol = Protocol::from_number(*attribute(proto, PROTO_NUMBER)?.first()?)?;
        Some(ConntrackTuple { protocol, ends: [end(0)?, end(1)?] })
    }
}

/// A tracked connection of a protocol that Services have.
pub(crate) struct ConntrackEntry<'a> {
    pub original: ConntrackTuple,
    pub reply: ConntrackTuple,
    pub mark: u32,
    /// The raw attributes, for reading what the fields above leave out.
    pub attributes: &'a [u8],
}

impl ConntrackEntry<'_> {
    pub(crate) fn read(payload: &[u8]) -> Option<ConntrackEntry<'_>> {
        let (_, attributes) = payload.split_first_chunk::<4>()?;
        Some(ConntrackEntry {
            original: ConntrackTuple::read(attribute(attributes, TUPLE_ORIG)?)?,
            reply: ConntrackTuple::read(attribute(attributes, TUPLE_REPLY)?)?,
            mark: number(attributes, MARK).unwrap_or(0),
            attributes,
        })
    }

    pub(crate) fn status(&self) -> Option<u32> {
        number(self.attributes, STATUS)
    }

    /// The first byte of one of a TCP connection's own attributes.
    pub(crate) fn tcp(&self, kind: u16) -> Option<u8> {
        let path = [PROTOINFO, PROTOINFO_TCP, kind];
        path.into_iter().try_fold(self.attributes, attribute)?.first().copied()
    }
}

pub(crate) fn number(attributes: &[u8], kind: u16) -> Option<u32> {
    Some(u32::from_be_bytes(attribute(attributes, kind)?.try_into().ok()?))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::kernel::netlink::Batch;

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn an_entry_reads_back_whole_or_not_at_all(
            ip: IpAddr,
            ports: [u16; 2],
            place: prop::sample::Index,
            byte: u8,
        ) {
            let ends = ports.map(|port| SocketAddr::new(ip, port));
            let direction = ConntrackTuple { protocol: Protocol::Udp, ends };
            let mut batch = Batch::default();
            batch.push(MSG_GET, 0, &header(Family::of(ip)), |entry| {
                direction.write(TUPLE_ORIG, entry);
                direction.write(TUPLE_REPLY, entry);
            });
            let mut payload = batch.bytes()[16..].to_vec();
            let read = ConntrackEntry::read(&payload).map(|entry| [entry.original, entry.reply]);
            prop_assert_eq!(read, Some([direction; 2]));
            // The last two bytes are padding.
            let place = place.index(payload.len() - 2);
            prop_assert!(ConntrackEntry::read(&payload[..place]).is_none());
            payload[place] = byte;
            ConntrackEntry::read(&payload);
        }
    }
}
