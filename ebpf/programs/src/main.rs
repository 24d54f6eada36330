//! The fast path. Each program may decline, and the slow path then does the whole job.
//! `docs/fast-path.md` explains the two layers.

#![no_std]
#![no_main]

mod flow;
mod frame;
mod kernel;
mod maps;
mod socket;

use aya_ebpf::macros::{cgroup_sock_addr, classifier};
use aya_ebpf::programs::{SockAddrContext, TcContext};

use frame::{Ipv4, Ipv6};
use kernel::{Call, Packet};

/// Hands a packet to the link's next program, under tcx and clsact alike.
const NEXT: i32 = -1;
/// Lets a system call go ahead. Anything else would fail it with EPERM.
const PROCEED: i32 = 1;

#[classifier]
fn shunt_ingress(context: TcContext) -> i32 {
    let packet = Packet::new(&context);
    let verdict = match packet.ethertype() {
        Ipv4::ETHERTYPE => flow::arrive::<Ipv4>(packet),
        Ipv6::ETHERTYPE => flow::arrive::<Ipv6>(packet),
        _ => None,
    };
    verdict.unwrap_or(NEXT)
}

#[classifier]
fn shunt_egress(context: TcContext) -> i32 {
    let packet = Packet::new(&context);
    if packet.is_from_this_node() {
        socket::see_node_syn(packet);
    } else if let Some(cpu) = maps::cpu().filter(|cpu| cpu.witness.length != 0) {
        match packet.ethertype() {
            Ipv4::ETHERTYPE => flow::depart::<Ipv4>(packet, &cpu.witness),
            Ipv6::ETHERTYPE => flow::depart::<Ipv6>(packet, &cpu.witness),
            _ => None,
        };
        cpu.witness.length = 0;
    }
    NEXT
}

#[cgroup_sock_addr(connect4)]
fn shunt_connect4(context: SockAddrContext) -> i32 {
    socket::connect(Call::<false>::new(&context));
    PROCEED
}

#[cgroup_sock_addr(connect6)]
fn shunt_connect6(context: SockAddrContext) -> i32 {
    socket::connect(Call::<true>::new(&context));
    PROCEED
}

#[cgroup_sock_addr(getpeername4)]
fn shunt_peer4(context: SockAddrContext) -> i32 {
    socket::name_peer(Call::<false>::new(&context));
    PROCEED
}

#[cgroup_sock_addr(getpeername6)]
fn shunt_peer6(context: SockAddrContext) -> i32 {
    socket::name_peer(Call::<true>::new(&context));
    PROCEED
}

/// Compares word by word. `==` on a struct becomes a loop over its bytes.
#[inline(always)]
fn same<T: bytemuck::Pod>(left: &T, right: &T) -> bool {
    let words = |value| bytemuck::cast_slice::<T, u32>(core::slice::from_ref(value)).iter();
    words(left).zip(words(right)).fold(0, |differing, (a, b)| differing | (a ^ b)) == 0
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses a program that can reach this loop.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
