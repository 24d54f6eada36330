//! What identifies a connection in the start of a logged packet.

use std::net::SocketAddr;

use etherparse::LaxIpSlice;

use crate::net::Protocol;

/// The same for a first packet and for its retransmissions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Attempt {
    pub protocol: Protocol,
    pub client: SocketAddr,
    pub destination: SocketAddr,
    /// A SYN's sequence number, which tells a new connection from the last one on the same port.
    pub sequence: Option<[u8; 4]>,
}

impl Attempt {
    /// `packet` starts with its IP header, and may be cut short.
    pub(super) fn read(packet: &[u8]) -> Option<Attempt> {
        const SYN: u8 = 0x02;
        let (ip, _) = LaxIpSlice::from_slice(packet).ok()?;
        let protocol = Protocol::from_number(ip.payload_ip_number().0)?;
        // TCP, UDP and SCTP all start with the two ports.
        let header = ip.payload().payload;
        let port = |at: usize| Some(u16::from_be_bytes(*header.get(at..)?.first_chunk()?));
        let is_syn = protocol == Protocol::Tcp && header.get(13)? & SYN != 0;
        Some(Attempt {
            protocol,
            client: SocketAddr::new(ip.source_addr(), port(0)?),
            destination: SocketAddr::new(ip.destination_addr(), port(2)?),
            sequence: header.get(4..)?.first_chunk().copied().filter(|_| is_syn),
        })
    }
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;
    use proptest::prelude::*;

    use super::*;

    fn segment(sequence: u32, is_syn: bool) -> Vec<u8> {
        let tcp = PacketBuilder::ipv6([1; 16], [2; 16], 64).tcp(4000, 80, sequence, 100);
        let mut packet = Vec::new();
        let tcp = if is_syn { tcp.syn() } else { tcp.ack(1) };
        tcp.write(&mut packet, &[0; 500]).unwrap();
        packet
    }

    #[test]
    fn only_a_syn_with_another_sequence_number_is_another_connection() {
        let read = |sequence, is_syn| Attempt::read(&segment(sequence, is_syn)[..60]).unwrap();
        assert_eq!(read(7, true).destination, SocketAddr::from(([2; 16], 80)));
        assert_eq!(read(7, true).client, SocketAddr::from(([1; 16], 4000)));
        assert_ne!(read(7, true), read(8, true));
        assert_eq!(read(7, false), read(8, false));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn a_damaged_packet_is_read_only_if_it_has_room_for_ports(
            length in 0..80usize,
            place in 0..60usize,
            byte: u8,
        ) {
            let mut packet = segment(7, true);
            packet[place] = byte;
            prop_assert!(Attempt::read(&packet[..length]).is_none() || length >= 24);
        }
    }
}
