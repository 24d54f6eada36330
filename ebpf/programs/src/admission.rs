//! Finds the flows that are worth admitting, with no state for any one flow: short and refused
//! flows allocate nothing.

use shunt_maps::{ReportKind, Tuple};

use crate::kernel;
use crate::maps::{self, Context, PacketCount};

/// The packets from a client after which a flow is likely to repay the cost of admitting it.
const BUSY_TCP: u8 = 16;
const BUSY_UDP: u8 = 8;
/// Counts start afresh every 2^35 ns, about half a minute.
const PERIOD_BITS: u32 = 35;

/// Counts a packet of a flow that is not admitted. A flow that the proxy turns down is reported
/// ever more rarely: whenever its count doubles, and in the end once in 127 packets.
#[inline(always)]
pub fn count(tuple: &Tuple, context: &mut Context) {
    let Some(cell) = cell(tuple) else { return };
    // The deadline moves on every second, and is cheaper to read than the clock.
    let deadline = context.control.heartbeat_deadline;
    let period = (deadline >> PERIOD_BITS) as u8;
    let packets = if cell.period == period { cell.packets.saturating_add(1) } else { 1 };
    let is_very_busy = packets == u8::MAX;
    *cell = PacketCount { period, packets: if is_very_busy { 128 } else { packets } };

    let busy = if tuple.is_tcp() { BUSY_TCP } else { BUSY_UDP };
    let is_due = is_very_busy || (packets >= busy && packets & (packets - 1) == 0);
    if is_due && kernel::now() < deadline && maps::frontend(tuple).is_some() {
        let kind = if is_very_busy { ReportKind::VERY_BUSY } else { ReportKind::BUSY };
        if !context.report(tuple, kind) {
            cell.packets = packets - busy / 2;
        }
    }
}

#[inline(always)]
pub fn restart_count(tuple: &Tuple) {
    if let Some(cell) = cell(tuple) {
        cell.packets = 0;
    }
}

#[inline(always)]
fn cell(tuple: &Tuple) -> Option<&'static mut PacketCount> {
    maps::packet_count((hash(tuple) >> (64 - maps::COUNT_CELLS.ilog2())) as u32)
}

/// The upper bits are the best mixed.
#[inline(always)]
pub fn hash(tuple: &Tuple) -> u64 {
    let words: &[u64; 5] = bytemuck::cast_ref(tuple);
    let mix =
        |hash: u64, word: &u64| (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    words.iter().fold(0, mix)
}
