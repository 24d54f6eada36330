//! Direct forwarding. It is an object of its own, which a node loads with its first direct Service.
//! `docs/direct-forwarding.md` explains the design.

#![no_std]
#![no_main]

mod flows;
mod forward;
mod headers;
mod maps;
mod packet;
mod too_big;
mod wrap;
mod xdp;
#[path = "../xdp_frame.rs"]
mod xdp_frame;

use aya_ebpf::bindings::xdp_action::XDP_PASS;
use aya_ebpf::macros::{classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};

use headers::{Ethernet, Ip, Ipv4, Ipv6};
use packet::Skb;
use xdp_frame::XdpFrame;

/// Hands a packet to the link's next program.
const NEXT: i32 = -1;

/// Runs as the first stage of `shunt_ingress`.
#[classifier]
#[inline(always)]
fn shunt_direct(context: TcContext) -> i32 {
    let packet = Skb::new(&context);
    let verdict = match packet.ethertype() {
        Ipv4::ETHERTYPE => forward::in_tc::<Ipv4>(packet),
        Ipv6::ETHERTYPE => forward::in_tc::<Ipv6>(packet),
        _ => forward::STAYS,
    };
    if verdict == forward::STAYS {
        maps::hand_back(packet);
    }
    verdict
}

/// Runs as the first stage of `shunt_xdp`.
#[xdp(frags)]
#[inline(always)]
fn shunt_xdp_wrap(context: XdpContext) -> u32 {
    let packet = XdpFrame::new(&context);
    let Some(ethernet) = packet.get::<Ethernet>(0) else { return XDP_PASS };
    match ethernet.ethertype {
        Ipv4::ETHERTYPE => xdp::forward::<Ipv4>(packet, &ethernet),
        Ipv6::ETHERTYPE => xdp::forward::<Ipv6>(packet, &ethernet),
        _ => XDP_PASS,
    }
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses a program that can reach this loop.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
