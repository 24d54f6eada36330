//! Picks the backend of a new connection. nftables checks the pick, and translates.

use shunt_maps::{Decline, Pick, Ticks, Tuple, ticks};

use crate::admission;
use crate::kernel::{self, Packet};
use crate::maps::{self, Context, Opening};

/// Conntrack's usual timeout of a UDP flow.
const REPEAT_WINDOW: Ticks = ticks(30_000_000_000);

#[inline(always)]
pub fn offer(packet: Packet, tuple: &Tuple, sequence: u32, context: &mut Context) {
    let Some(pick) = maps::frontend(tuple) else { return };
    // Conntrack has this connection's backend, so a pick from a queue would be wasted.
    if pick.queue != 0 && is_repeat(tuple, sequence) {
        return;
    }
    match choose(packet, pick, context) {
        Ok(priority) => packet.set_priority(priority),
        Err(reason) => context.count(reason),
    }
}

#[inline(always)]
fn choose(packet: Packet, pick: Pick, context: &Context) -> Result<u32, Decline> {
    if context.control.picks_enabled == 0 || kernel::now() >= context.control.heartbeat_deadline {
        return Err(Decline::PicksSuspended);
    }
    // nftables could not put another owner's priority back.
    if packet.priority() != 0 {
        return Err(Decline::PriorityInUse);
    }
    let slot = match pick.queue {
        0 => kernel::random().checked_rem(pick.slots.into()),
        key => take_queued(&key),
    };
    let code = slot.and_then(maps::slot_code).ok_or(Decline::NoSlots)?;
    Ok(u32::from(pick.class) << 16 | u32::from(code))
}

/// Two CPUs may take the same slot. The proxy's next queue makes up for that.
#[inline(always)]
fn take_queued(key: &u64) -> Option<u32> {
    let queue = maps::queue(key)?;
    let taken = queue.taken;
    if taken >= queue.length {
        return None;
    }
    queue.taken = taken + 1;
    queue.slots.get(taken as usize).map(|slot| (*slot).into())
}

/// Whether this is a retransmitted SYN, or a later datagram of a flow. It errs toward no.
#[inline(always)]
fn is_repeat(tuple: &Tuple, sequence: u32) -> bool {
    let hash = admission::hash(tuple);
    let Some(last) = maps::opening((hash >> (64 - maps::OPENING_CELLS.ilog2())) as u32) else {
        return false;
    };
    let this = Opening { flow: (hash >> 18) as u32 ^ sequence, seen: ticks(kernel::now()) };
    let is_repeat = last.flow == this.flow && this.seen.wrapping_sub(last.seen) < REPEAT_WINDOW;
    *last = this;
    is_repeat
}
