//! Which way a flow's packets take, by the flow layer's counter.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::{Answer, Flow};
use crate::{Mode, Proxy, eventually};

/// Enough for the flow layer to take an interest in a flow.
const EXCHANGES: u64 = 20;

impl Proxy {
    /// The packets that the flow layer carries during `work`. None, in any other mode.
    pub fn carried(&self, work: impl FnOnce() -> Result<()>) -> Result<u64> {
        let count = || if self.mode() == Some(Mode::Ebpf) { self.fast_packets() } else { Ok(0) };
        let before = count()?;
        work()?;
        // A repair that makes the maps anew starts the counter again.
        count().map(|after| after.checked_sub(before).unwrap_or(after))
    }

    /// Uses `flow` until all its packets take the shortcut, both ways. In any other mode than
    /// ebpf, it only has to be answered.
    pub fn shortcuts(&self, flow: &mut Flow) -> Result<Answer> {
        self.shortcuts_ways(flow, if self.mode() == Some(Mode::Ebpf) { 2 } else { 0 }, 0)
    }

    /// Uses `flow`, with about `size` bytes a packet, until just so many of its two directions
    /// take the shortcut. No request may go unanswered meanwhile.
    pub fn shortcuts_ways(&self, flow: &mut Flow, ways: u64, size: usize) -> Result<Answer> {
        eventually(|| {
            let talk = || (0..EXCHANGES).try_for_each(|_| flow.transfer(size, size).map(drop));
            let carried = match self.carried(talk) {
                Ok(carried) => carried,
                Err(lost) => return Ok(Err(lost)),
            };
            // TCP may add a few acknowledgements. On a slow machine every round outlasts a lease,
            // and renewing it takes a packet each way.
            ensure!(
                (carried + 2) / EXCHANGES == ways,
                "{flow}: {ways} directions should take the shortcut, \
                 but {carried} packets of {EXCHANGES} exchanges did"
            );
            Ok(Ok(()))
        })
        .with_context(|| self.reasons_to_decline())??;
        flow.transfer(size, size)
    }

    fn reasons_to_decline(&self) -> String {
        let page = self.inquire("/metrics").map(|page| page.body).unwrap_or_default();
        let series =
            page.lines().filter_map(|line| line.strip_prefix("shunt_fast_path_declined_total"));
        format!("declined so far: {}", series.filter(|line| !line.ends_with(" 0")).join(", "))
    }
}
