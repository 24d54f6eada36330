//! Turns a packet that cannot be wrapped within the MTU into the ICMP error that says so.

use shunt_maps::fold;

use crate::headers::{ETHERNET, Ip, Summary, sum};
use crate::packet::{Packet, Skb};
use crate::wrap;

const ICMP_HEADER: u32 = 8;
/// As much of the transport header as is quoted: up to TCP's checksum, and one more word.
type Quote = [u16; 10];

/// The packet must not be wrapped. True if it is ready to go back by the link it came by.
#[inline(always)]
pub fn answer<I: Ip>(packet: Skb, inner: &Summary, mtu: u16) -> bool {
    let (mut ip, mut quote) = (I::zeroed(), Quote::default());
    let transport = ETHERNET + I::LENGTH;
    if !(packet.load(ETHERNET, &mut ip) && packet.load(transport, &mut quote)) {
        return false;
    }
    // If the packet's checksum was left to the card, the card will still sum the quote and write
    // that to its checksum field. With a field of zero and a sum of zero, that changes no sum.
    quote[8] = 0;
    quote[9] = 0;
    if !inner.tuple.is_tcp() {
        quote[3] = 0;
    }
    quote[9] = !fold(sum(&quote));

    let length = ICMP_HEADER + I::LENGTH + size_of::<Quote>() as u32;
    let (frontend, client) = (&inner.tuple.destination, &inner.tuple.source);
    let (type_and_code, pseudo_header) = if I::VERSION == 4 {
        ([3, 4], 0)
    } else {
        ([2, 0], sum(frontend) + sum(client) + u32::from((length as u16 + I::ICMP).to_be()))
    };
    let mut icmp = [u16::from_ne_bytes(type_and_code), 0, 0, mtu.to_be()];
    icmp[1] = !fold(pseudo_header + sum(&icmp) + sum(&ip));

    packet.resize(transport + size_of::<Quote>() as u32)
        && packet.store(transport, &quote)
        && packet.adjust((I::LENGTH + ICMP_HEADER) as i32, 0)
        && packet.store(ETHERNET, &I::new(frontend, client, I::ICMP, I::LENGTH + length, 0))
        && packet.store(transport, &icmp)
        && wrap::swap_macs(packet)
}
