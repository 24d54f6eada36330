//! `shunt_flows`: admits the flows that the programs report, and removes idle ones.

use std::time::Duration;

use anyhow::Result;
use aya::maps::Map;
use bytemuck::Zeroable;
use shunt_maps::{
    Decline, Flow, FlowState, Lease, Meter, Report, ReportKind, Shortcut, Translation, Tuple, fold,
};

use super::conntrack::{Connection, Conntrack, Update, flag};
use super::meters::Meters;
use super::timeouts::Timeouts;
use super::{paths, repair};
use crate::config::Marks;
use crate::dataplane::ebpf::maps::{self, Resizable};
use crate::dataplane::ebpf::object::FLOWS;
use crate::dataplane::ebpf::{metrics, warn_once};

const SMALLEST: u32 = 1 << 13;
/// Two entries to a connection.
pub(crate) const LARGEST: u32 = 1 << 21;
const GROWTH: u32 = 8;
/// A larger map has its meters read only by the sweeps.
const FEW_ENTRIES: usize = 1 << 14;

pub(crate) struct FlowTable {
    flows: Resizable<Tuple, Flow>,
    conntrack: Conntrack,
    timeouts: Timeouts,
    marks: Marks,
    meters: Meters,
    largest: u32,
    /// The programs remove entries too, so this is exact only after a sweep.
    entries: usize,
}

impl FlowTable {
    pub(crate) fn adopt(outer: Map, marks: Marks, largest: u32) -> Result<FlowTable> {
        let (mut flows, conntrack) = (Resizable::adopt(FLOWS, outer)?, Conntrack::open()?);
        let mut meters = Meters::new();
        maps::try_each(&mut flows.map, |_, _, flow: &Flow| {
            meters.read(&flow.meter);
            Ok(())
        })?;
        Ok(FlowTable {
            flows,
            conntrack,
            timeouts: Timeouts::read()?,
            marks,
            meters,
            largest,
            entries: 0,
        })
    }

    /// Follows the sysctls, and puts a map in place where there is none.
    pub(crate) fn refresh(&mut self) -> Result<()> {
        self.timeouts = Timeouts::read()?;
        if !self.flows.is_in_place()? {
            self.start_afresh()?;
        }
        Ok(())
    }

    /// Swaps in a new map, so that every TCP connection has to be admitted again.
    pub(crate) fn start_afresh(&mut self) -> Result<()> {
        self.resize(self.flows.capacity().max(SMALLEST).min(self.largest))
    }

    pub(crate) fn longest_lease(&self) -> Duration {
        self.timeouts.longest_lease()
    }

    /// False when the report was turned down.
    pub(crate) fn handle(&mut self, Report { tuple, kind }: &Report) -> Result<bool> {
        match *kind {
            ReportKind::RESET => repair::close_after_reset(
                &mut self.conntrack,
                &self.timeouts,
                &mut self.flows.map,
                tuple,
            )?,
            ReportKind::SEQUENCE_MOVED => repair::accept_any_reset(&mut self.conntrack, tuple)?,
            _ => return self.admit(tuple, *kind),
        }
        Ok(true)
    }

    fn admit(&mut self, tuple: &Tuple, kind: ReportKind) -> Result<bool> {
        let connection = self.conntrack.find(tuple)?.ok_or(Decline::NotTracked);
        let reason = match connection.and_then(|it| self.check(&it, kind).map(|()| it)) {
            Ok(connection) if self.insert(&connection)? => return Ok(true),
            Ok(_) => Decline::MapFull,
            Err(reason) => reason,
        };
        metrics::count_decline(reason);
        paths::remember(tuple, reason);
        if kind == ReportKind::STUCK {
            maps::get(&self.flows.map, tuple)?.inspect(|flow| self.meters.count(&flow.meter));
            maps::remove(&mut self.flows.map, tuple)?;
        }
        Ok(false)
    }

    fn check(&self, connection: &Connection, kind: ReportKind) -> Result<(), Decline> {
        let (is_tcp, seconds_left) = (connection.original.is_tcp(), connection.seconds_left);
        connection.check_kind(self.marks)?;
        if !connection.is_answered && kind == ReportKind::BUSY {
            Err(Decline::Unanswered)
        } else if is_tcp && !self.timeouts.is_under_policy(seconds_left) {
            Err(Decline::NoTimeoutPolicy)
        } else if Duration::from_secs(seconds_left.into()) < 2 * self.longest_lease() {
            Err(Decline::ShortTimeout)
        } else {
            Ok(())
        }
    }

    /// False when the map is full and may not grow.
    fn insert(&mut self, connection: &Connection) -> Result<bool> {
        let Connection { original, reply, tcp_flags, .. } = connection;
        if original.is_tcp() && tcp_flags & flag::BE_LIBERAL == 0 {
            let update = Update { set_flags: flag::BE_LIBERAL, ..Update::default() };
            self.conntrack.update(original, update)?;
        }
        let [there, back] = self.meters.pair(original, reply);
        while !(self.write(original, &reply.reversed(), there)?
            && self.write(reply, &original.reversed(), back)?)
        {
            let capacity = self.flows.capacity();
            if capacity >= self.largest {
                let cause = format_args!("{FLOWS} is full at {capacity} entries");
                warn_once("further flows stay on the slow path", cause);
                return Ok(false);
            }
            self.resize(capacity.saturating_mul(GROWTH).min(self.largest))?;
        }
        Ok(true)
    }

    fn write(&mut self, tuple: &Tuple, translated: &Tuple, meter: Meter) -> Result<bool> {
        let (old, new) = (maps::get(&self.flows.map, tuple)?, unleased(tuple, translated));
        if old.is_some_and(|old| old.shortcut.translation == new.shortcut.translation) {
            return Ok(true);
        }
        old.inspect(|old| self.meters.count(&old.meter));
        let has_room = maps::insert(&mut self.flows.map, tuple, &Flow { meter, ..new })?;
        self.entries += usize::from(has_room && old.is_none());
        Ok(has_room)
    }

    /// Moves the UDP flows over, without their leases. TCP flows are admitted again when they next
    /// send: a copy could outlive its connection, whose close only reaches the new map.
    fn resize(&mut self, capacity: u32) -> Result<()> {
        let mut old = self.flows.replace(capacity, [])?;
        self.entries = 0;
        maps::try_each(&mut old, |_, tuple, flow| {
            self.meters.count(&flow.meter);
            let mut copy = *flow;
            copy.shortcut.lease.largest = 0;
            let is_moved = !tuple.is_tcp() && maps::insert(&mut self.flows.map, tuple, &copy)?;
            self.entries += usize::from(is_moved);
            if is_moved {
                Ok(())
            } else {
                repair::hand_back(&mut self.conntrack, &self.timeouts, tuple, flow)
            }
        })
    }

    /// Removes the connections that got no lease within `idle`, in either direction.
    pub(crate) fn sweep(&mut self, idle: Duration) -> Result<()> {
        let (now, idle) = (maps::now(), maps::in_ticks(idle).cast_signed());
        // A lease may be granted during the sweep, and so be younger than `now`.
        let is_idle =
            |flow: &Flow| now.wrapping_sub(flow.shortcut.lease.granted).cast_signed() >= idle;
        self.entries = 0;
        self.meters.forget_unread();
        maps::try_each(&mut self.flows.map, |map, tuple, flow| {
            self.meters.count(&flow.meter);
            if flow.state == FlowState::RESET {
                return repair::close_after_reset(&mut self.conntrack, &self.timeouts, map, tuple);
            }
            let opposite = flow.shortcut.translation.apply(tuple).reversed();
            if !is_idle(flow) || maps::get(map, &opposite)?.is_some_and(|it| !is_idle(&it)) {
                self.entries += 1;
                return Ok(());
            }
            flow.declined().inspect(|reason| paths::remember(tuple, *reason));
            maps::remove(map, tuple)?;
            repair::hand_back(&mut self.conntrack, &self.timeouts, tuple, flow)
        })
    }

    pub(crate) fn count(&mut self, meter: &Meter) {
        self.meters.count(meter);
    }

    pub(crate) fn read_few_meters(&mut self) -> Result<()> {
        if !(1..=FEW_ENTRIES).contains(&self.entries) {
            return Ok(());
        }
        maps::try_each(&mut self.flows.map, |_, _, flow| {
            self.meters.count(&flow.meter);
            Ok(())
        })
    }

    /// Call after a sweep. A map's buckets keep their memory however few entries are left.
    pub(crate) fn shrink(&mut self) -> Result<()> {
        let fitting = u32::try_from(self.entries * 4)?.next_power_of_two().max(SMALLEST);
        if fitting * GROWTH <= self.flows.capacity() { self.resize(fitting) } else { Ok(()) }
    }

    pub(crate) fn restore_tcp_connections(&self) -> Result<()> {
        repair::restore_tcp_connections(self.marks, |tuple| self.flows.map.get(tuple, 0).is_ok())
    }

    pub(crate) fn report(&self) {
        metrics::map_use(FLOWS, &self.flows, self.entries);
    }
}

pub(crate) fn unleased(tuple: &Tuple, translated: &Tuple) -> Flow {
    let addresses =
        |tuple: &Tuple| bytemuck::cast::<_, [u16; 16]>([tuple.source, tuple.destination]);
    let ports = |tuple: &Tuple| [tuple.source_port, tuple.destination_port];
    let translation = Translation {
        source: translated.source,
        destination: translated.destination,
        source_port: translated.source_port,
        destination_port: translated.destination_port,
        address_sum: difference(&addresses(tuple), &addresses(translated)),
        port_sum: difference(&ports(tuple), &ports(translated)),
    };
    // The sweep counts idleness from `granted`.
    let lease = Lease { granted: maps::now(), ..Lease::zeroed() };
    Flow {
        shortcut: Shortcut { translation, lease, seal: 0 },
        admitted: lease.granted,
        ..Flow::zeroed()
    }
}

/// What replacing the words `old` with `new` adds to a ones' complement sum.
fn difference(old: &[u16], new: &[u16]) -> u16 {
    let words = old.iter().map(|word| !word).chain(new.iter().copied());
    fold(words.map(u32::from).sum()) % u16::MAX
}
