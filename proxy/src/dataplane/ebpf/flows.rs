//! Admits proposed flows to `shunt_flows`, and removes idle ones.

use std::io;
use std::time::Duration;

use bytemuck::Zeroable;
use shunt_maps::{Flow, Tuple, fold};

use super::conntrack::{Conntrack, Stage, is_tcp};
use super::control::{self, LONGEST_LEASE};
use super::growing::{Growing, Holder};
use super::object::FLOWS;
use super::warn_once;
use crate::kernel::sysctl;

const SMALLEST: u32 = 1 << 13;
/// Two entries to a connection.
pub(super) const LARGEST: u32 = 1 << 21;
const GROWTH: u32 = 8;

pub(super) struct Flows {
    map: Growing<Tuple, Flow>,
    conntrack: Conntrack,
    mark: u32,
    largest: u32,
    /// The programs remove entries too, so this is exact only after a sweep.
    entries: usize,
}

impl Flows {
    pub(super) fn new(holder: Holder, mark: u32, largest: u32) -> io::Result<Flows> {
        let map = Growing::adopt(FLOWS, holder)?;
        Ok(Flows { map, conntrack: Conntrack::open()?, mark, largest, entries: 0 })
    }

    /// Puts a table in place, where there is none.
    pub(super) fn prepare(&mut self) -> io::Result<()> {
        if !self.map.is_in_place()? {
            self.grow(self.map.table.capacity().max(SMALLEST).min(self.largest))?;
        }
        Ok(())
    }

    pub(super) fn admit(&mut self, tuple: &Tuple) -> io::Result<()> {
        match self.copy_from_conntrack(tuple) {
            Err(error) if error.raw_os_error() == Some(libc::E2BIG) => {
                let capacity = self.map.table.capacity();
                if capacity >= self.largest {
                    let cause = format_args!("{FLOWS} is full at {capacity} entries");
                    warn_once("further flows stay on the slow path", cause);
                    return Ok(());
                }
                self.grow(capacity.saturating_mul(GROWTH).min(self.largest))?;
                self.copy_from_conntrack(tuple)
            }
            done => done,
        }
    }

    /// The flows move by way of conntrack, since one may close while the tables change places.
    fn grow(&mut self, capacity: u32) -> io::Result<()> {
        let old = self.map.replace(capacity, std::iter::empty())?;
        self.entries = 0;
        let mut outcome = Ok(());
        old.for_each(|tuple, _| {
            if outcome.is_ok() && matches!(self.map.table.get(tuple), Ok(None)) {
                outcome = self.copy_from_conntrack(tuple);
            }
        })?;
        outcome
    }

    fn copy_from_conntrack(&mut self, tuple: &Tuple) -> io::Result<()> {
        let connection = self.conntrack.find(tuple)?;
        match connection {
            Some(it) if it.stage == Stage::Closed => Ok(()),
            Some(it)
                if it.stage == Stage::Open
                    && it.mark & self.mark != 0
                    && !it.needs_every_packet =>
            {
                if is_tcp(tuple) {
                    self.conntrack.loosen(tuple, None)?;
                }
                self.write(&it.original, it.reply.reversed())?;
                self.write(&it.reply, it.original.reversed())
            }
            // An entry without a translation keeps the flow from being proposed over and over.
            _ => self.write(tuple, Tuple::zeroed()),
        }
    }

    fn write(&mut self, tuple: &Tuple, translated: Tuple) -> io::Result<()> {
        let old = self.map.table.get(tuple)?;
        if old.is_none_or(|old| old.translated != translated) {
            self.map.table.set(tuple, &unleased(tuple, translated))?;
            self.entries += usize::from(old.is_none());
        }
        Ok(())
    }

    /// Removes the connections that got no lease within `idle`, in either direction.
    pub(super) fn sweep(&mut self, idle: Duration) -> io::Result<()> {
        let (now, idle) = (control::now(), control::in_ticks(idle).cast_signed());
        // A lease may be granted during the sweep, and so be younger than `now`.
        let is_idle = |flow: &Flow| now.wrapping_sub(flow.granted).cast_signed() >= idle;
        let timeout = conntrack_timeout("tcp_timeout_established");
        let Flows { map: Growing { table, .. }, conntrack, .. } = self;
        let (mut kept, mut outcome) = (0, Ok(()));
        let mut visit = |tuple: &Tuple, flow: &Flow| {
            let is_busy_opposite = |it: Flow| it.translated == tuple.reversed() && !is_idle(&it);
            if !is_idle(flow)
                || table.get(&flow.translated.reversed())?.is_some_and(is_busy_opposite)
            {
                kept += 1;
                return Ok(());
            }
            table.remove(tuple)?;
            // If the last packet that conntrack saw held data, it would wait only minutes for an
            // acknowledgement that has long since taken the shortcut.
            let was_bypassed = is_tcp(tuple) && flow.largest != 0;
            if was_bypassed && conntrack.find(tuple)?.is_some_and(|it| it.stage == Stage::Open) {
                conntrack.loosen(tuple, timeout)?;
            }
            Ok(())
        };
        table.for_each(|tuple, flow| {
            if let Err(error) = visit(tuple, flow) {
                outcome = Err(error);
            }
        })?;
        self.entries = kept;
        outcome
    }

    pub(super) fn report(&self) {
        self.map.report(self.entries);
    }
}

pub(super) fn unleased(tuple: &Tuple, translated: Tuple) -> Flow {
    let addresses =
        |tuple: &Tuple| bytemuck::cast::<_, [u16; 16]>([tuple.source, tuple.destination]);
    let ports = |tuple: &Tuple| [tuple.source_port, tuple.destination_port];
    Flow {
        translated,
        address_sum: difference(&addresses(tuple), &addresses(&translated)),
        port_sum: difference(&ports(tuple), &ports(&translated)),
        granted: control::now(),
        ..Flow::zeroed()
    }
}

/// What replacing the words `old` with `new` adds to a ones' complement sum.
fn difference(old: &[u16], new: &[u16]) -> u16 {
    let words = old.iter().map(|word| !word).chain(new.iter().copied());
    fold(words.map(u32::from).sum()) % u16::MAX
}

/// Short enough that conntrack sees a packet, and an idle flow is swept, before any entry expires.
pub(super) fn longest_lease() -> Duration {
    let timeouts = [
        "udp_timeout",
        "udp_timeout_stream",
        "tcp_timeout_established",
        "tcp_timeout_unacknowledged",
        "tcp_timeout_max_retrans",
    ];
    let leases = timeouts.into_iter().filter_map(conntrack_timeout);
    leases.map(|seconds| Duration::from_secs(seconds.into()) / 4).fold(LONGEST_LEASE, Duration::min)
}

fn conntrack_timeout(name: &str) -> Option<u32> {
    sysctl::read(&format!("net/netfilter/nf_conntrack_{name}")).ok()?.try_into().ok()
}
