//! The connections that this node translates, to a local backend or on the NAT path. A node keeps
//! nothing for a connection that it only wraps.

use shunt_maps::Tuple;
use shunt_maps::direct::{Backend, BackendId, Frontend, Known, Seconds};

use crate::headers::{Role, Summary};
use crate::maps;

/// The packet's connection, if this node has it.
#[inline(always)]
pub fn recognise(packet: &Summary, now: Seconds) -> Option<&'static Known> {
    let tuple = &packet.tuple;
    let known = maps::known(tuple)?;
    let is_over = match packet.role {
        // Otherwise the SYN is a repeat or a stray, and must not move the connection.
        Role::Syn => known.is_closed != 0 || known.is_idle(now),
        _ => known.is_over(tuple, now),
    };
    // A UDP flow leaves a backend that has gone.
    let has_left = |it: &Backend| it.state == Backend::LEFT;
    let is_orphan =
        || known.pick != 0 && maps::backend(tuple.target(), known.pick).is_none_or(has_left);
    if is_over || (!tuple.is_tcp() && is_orphan()) {
        maps::forget(tuple);
        return None;
    }
    if packet.role != Role::Error && known.last_seen != now {
        known.last_seen = now;
    }
    if packet.role == Role::FinOrRst {
        known.is_closed = 1;
    }
    Some(known)
}

#[inline(always)]
pub fn affinity_key(tuple: &Tuple) -> Tuple {
    Tuple { source_port: 0, ..*tuple }
}

/// The local backend to which the client has an affinity, or zero.
#[inline(always)]
pub fn affinity(packet: &Summary, frontend: &Frontend, now: Seconds) -> BackendId {
    if frontend.affinity == 0 || !packet.may_open() {
        return 0;
    }
    let Some(pin) = maps::known(&affinity_key(&packet.tuple)) else { return 0 };
    let serves = |it: &Backend| it.state == Backend::LOCAL && it.takes_new_connections != 0;
    let holds = now.saturating_sub(pin.last_seen) <= frontend.affinity
        && maps::backend(packet.tuple.target(), pin.pick).is_some_and(serves);
    if holds { pin.pick } else { 0 }
}

#[inline(always)]
pub fn remember(packet: &Summary, frontend: &Frontend, pick: BackendId, now: Seconds) {
    let known = Known { last_seen: now, pick, is_closed: (packet.role == Role::FinOrRst).into() };
    maps::remember(&packet.tuple, &known);
    if pick != 0 && frontend.affinity != 0 && packet.may_open() {
        maps::remember(&affinity_key(&packet.tuple), &known);
    }
}
