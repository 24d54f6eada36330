//! The fast path. A program may decline anything, and the slow path then does the whole job.
//! `docs/fast-path.md` explains the design.

#![no_std]
#![no_main]

mod admission;
mod flow;
mod frame;
mod kernel;
mod maps;
mod pick;
mod witness;
mod xdp_frame;

use aya_ebpf::bindings::xdp_action::XDP_PASS;
use aya_ebpf::macros::{classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};
use shunt_maps::xdp::{STAGE_DIRECT, STAGE_FLOWS};
use shunt_maps::{Decline, is_pick};

use frame::{Frame, Ip, Ipv4, Ipv6};
use kernel::{Packet, Verdict};
use maps::Context;
use xdp_frame::XdpFrame;

/// Hands a packet to the link's next program, under tcx and clsact alike.
const NEXT: i32 = -1;

#[classifier]
fn shunt_ingress(context: TcContext) -> i32 {
    let packet = Packet::new(&context);
    if !packet.take_handed_back() {
        maps::try_direct_forwarding(packet);
    }
    let (Some(mut context), Some(witness)) = (Context::get(), witness::pending()) else {
        return NEXT;
    };
    // This CPU has moved on to another packet, so it is done with the last one.
    witness.conclude(&mut context);
    let verdict = match packet.ethertype() {
        Ipv4::ETHERTYPE => arrive::<Ipv4>(packet, &mut context, witness),
        Ipv6::ETHERTYPE => arrive::<Ipv6>(packet, &mut context, witness),
        _ => Err(Decline::OtherProtocol),
    };
    verdict.map(i32::from).unwrap_or_else(|reason| {
        context.count(reason);
        NEXT
    })
}

#[inline(always)]
fn arrive<I: Ip>(
    packet: Packet,
    context: &mut Context,
    witness: &mut witness::Witness,
) -> Result<Verdict, Decline> {
    let mut frame = Frame::<I>::empty();
    frame.load(packet)?;
    let tuple = frame.tuple();
    let flow = context.flow(&tuple);

    if frame.changes_state() {
        if let Some(flow) = flow {
            flow::close(&frame, &tuple, flow, context);
        }
        if frame.opens_connection() {
            admission::restart_count(&tuple);
            pick::offer(packet, &tuple, frame.sequence(), context);
        }
        return Err(Decline::SynFinRst);
    }
    let Some(flow) = flow else {
        admission::count(&tuple, context);
        // Only conntrack knows which datagram is a flow's first, so each one gets a pick.
        if !tuple.is_tcp() {
            pick::offer(packet, &tuple, 0, context);
        }
        return Err(Decline::NotAdmitted);
    };
    flow::forward(packet, &mut frame, &tuple, flow, context, witness)
}

#[classifier]
fn shunt_egress(context: TcContext) -> i32 {
    let packet = Packet::new(&context);
    if packet.is_from_this_node() {
        return NEXT;
    }
    // nftables clears a pick, but a bridged packet may never have passed it.
    if is_pick(packet.priority()) {
        packet.set_priority(0);
    }
    if let Some(witness) = witness::pending().filter(|witness| witness.is_under_way()) {
        match packet.ethertype() {
            Ipv4::ETHERTYPE => witness.see_departure::<Ipv4>(packet),
            Ipv6::ETHERTYPE => witness.see_departure::<Ipv6>(packet),
            _ => {}
        }
    }
    NEXT
}

/// The one program that is attached to a link's XDP hook.
#[xdp(frags)]
fn shunt_xdp(context: XdpContext) -> u32 {
    maps::try_xdp_stage(XdpFrame::new(&context), STAGE_DIRECT);
    maps::try_xdp_stage(XdpFrame::new(&context), STAGE_FLOWS);
    XDP_PASS
}

#[xdp(frags)]
#[inline(always)]
fn shunt_xdp_flows(context: XdpContext) -> u32 {
    let packet = XdpFrame::new(&context);
    let verdict = match packet.get(frame::ETHERTYPE) {
        Some(Ipv4::ETHERTYPE) => flow::forward_in_xdp::<Ipv4>(packet),
        Some(Ipv6::ETHERTYPE) => flow::forward_in_xdp::<Ipv6>(packet),
        _ => None,
    };
    verdict.unwrap_or(XDP_PASS)
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses a program that can reach this loop.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
