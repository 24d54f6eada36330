//! The flow layer's side in the proxy: a thread that answers the programs' reports, and sweeps.

mod conntrack;
mod meters;
mod paths;
mod repair;
mod table;
mod timeouts;

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use itertools::Itertools;
use shunt_maps::{Meter, Report};

pub(super) use self::conntrack::{Conntrack, state as tcp_state};
use self::paths::FlowPaths;
pub(crate) use self::paths::{FlowPath, flow_paths};
pub(super) use self::repair::restore_tcp_connections;
#[cfg(test)]
pub(super) use self::table::unleased;
pub(super) use self::table::{FlowTable, LARGEST};
pub(super) use self::timeouts::Timeouts;
use super::object::{FLOWS, Object, REPORTS};
use super::warn_once;
use super::worker::{StopSignal, Worker};
use crate::config::Marks;

const TICK: Duration = Duration::from_secs(1);
const REPORTS_A_ROUND: usize = 1024;
/// The pause after each round, in which the work of the next one gathers.
const REST: Duration = Duration::from_millis(4);
/// A further pause for each report that was turned down. So a flood of refused traffic gets at
/// most 5,000 lookups a second, and the programs drop the rest of its reports.
const REST_PER_REFUSAL: Duration = Duration::from_micros(200);

struct FlowThread {
    table: FlowTable,
    reports: RingBuf<MapData>,
    next_tick: Instant,
    next_sweep: Instant,
    /// How many more sweeps also restore TCP connections. The second catches what the programs of an
    /// earlier start carried before they were replaced.
    restores_due: u8,
    _paths: Arc<FlowPaths>,
}

/// `policy_was_lost` says that no open connection has a timeout policy any more.
pub(super) fn start(object: &Object, marks: Marks, policy_was_lost: bool) -> Result<Worker> {
    let mut table = FlowTable::adopt(object.map(FLOWS)?, marks, LARGEST)?;
    if policy_was_lost { table.start_afresh() } else { table.refresh() }?;
    let (reports, now) = (object.map(REPORTS)?.try_into()?, Instant::now());
    let _paths = FlowPaths::publish(object.map(FLOWS)?, marks)?;
    let thread =
        FlowThread { table, reports, next_tick: now, next_sweep: now, restores_due: 2, _paths };
    Ok(Worker::spawn("flows", |stop| thread.run(&stop))?)
}

impl FlowThread {
    fn run(mut self, stop: &StopSignal) {
        loop {
            let rest = self.tick().and_then(|()| self.answer_reports()).unwrap_or_else(|error| {
                warn_once("the flow layer is held up", format_args!("{error:#}"));
                TICK / 10
            });
            let until_tick = || self.next_tick.saturating_duration_since(Instant::now());
            if !(stop.wait(None, rest) && stop.wait(Some(self.reports.as_fd()), until_tick())) {
                return;
            }
        }
    }

    fn tick(&mut self) -> Result<()> {
        let (now, lease) = (Instant::now(), self.table.longest_lease());
        if now < self.next_tick {
            return Ok(());
        }
        self.next_tick = now + lease.clamp(TICK / 10, TICK);
        self.table.refresh()?;
        self.next_sweep = self.next_sweep.min(now + lease);
        if now >= self.next_sweep {
            self.next_sweep = now + lease;
            // A lease has run out by then, with half as long again for a packet to renew it.
            self.table.sweep(lease * 3 / 2)?;
            self.table.shrink()?;
            if self.restores_due > 0 {
                self.table.restore_tcp_connections()?;
                self.restores_due -= 1;
            }
        } else {
            self.table.read_few_meters()?;
        }
        self.table.report();
        Ok(())
    }

    /// Returns how long to rest afterwards.
    fn answer_reports(&mut self) -> Result<Duration> {
        let mut reports = Vec::new();
        for _ in 0..REPORTS_A_ROUND {
            let Some(message) = self.reports.next() else { break };
            match bytemuck::try_pod_read_unaligned::<Meter>(&message) {
                Ok(meter) => self.table.count(&meter),
                Err(_) => reports.extend(bytemuck::try_pod_read_unaligned::<Report>(&message).ok()),
            }
        }
        let mut refusals = 0;
        // A busy flow is reported several times before its entry is there.
        for report in reports.iter().unique() {
            refusals += u32::from(!self.table.handle(report)?);
        }
        Ok(REST + REST_PER_REFUSAL * refusals)
    }
}
