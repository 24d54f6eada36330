//! The part of `shunt explain` that says what became of recent connections.

use std::io::{self, Write};

use anyhow::Result;
use itertools::Itertools;
use serde::Serialize;

use super::traffic::{PortReport, TRACKING_IS_OFF, TrafficReport, attempts, percent};
use crate::plan::explain::Answer;
use crate::state::ObjectKey;

/// `None` while tracking is off.
#[derive(Serialize)]
pub(super) struct RecentTraffic(Option<TrafficReport>);

impl RecentTraffic {
    /// Asks the running shunt about the Service ports of `answers`.
    pub(super) async fn of(answers: &[Answer]) -> Result<RecentTraffic> {
        let services = answers.iter().filter_map(|it| {
            let (namespace, name) = it.service.split(':').next()?.split_once('/')?;
            Some(ObjectKey { namespace: namespace.into(), name: name.into() })
        });
        let mut ports = Vec::new();
        let mut last = TrafficReport::default();
        for service in services.unique() {
            let Some(report) = TrafficReport::of(&service).await? else {
                return Ok(RecentTraffic(None));
            };
            last = report;
            ports.append(&mut last.ports);
        }
        ports.retain(|port| {
            answers.iter().map(|it| &it.service).contains(&port.service.to_string())
        });
        Ok(RecentTraffic(Some(TrafficReport { ports, ..last })))
    }

    /// For one client the verdict says what the rules do, whatever they did to others.
    pub(super) fn is_failing(&self, is_for_one_client: bool) -> bool {
        let is_failing = match is_for_one_client {
            true => PortReport::is_failing_behind_the_rules,
            false => PortReport::is_failing,
        };
        self.0.iter().flat_map(|report| &report.ports).any(is_failing)
    }

    pub(super) fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let Some(report) = &self.0 else {
            return writeln!(out, "Recent failures are unknown: {TRACKING_IS_OFF}.");
        };
        let lately = format!("In the last {:.0} s", report.window_seconds.max(1.0));
        let used = report.ports.iter().filter(|it| attempts(&it.figures.recent) > 0).collect_vec();
        if used.is_empty() {
            writeln!(out, "{lately}, this node saw no new connection to it.")?;
        }
        for PortReport { service, figures, findings, .. } in used {
            let (failed, all) = (figures.recent.failed.sum(), attempts(&figures.recent));
            let end = if failed > 0 { format!(" ({}):", percent(failed, all)) } else { ".".into() };
            writeln!(
                out,
                "{lately}, {failed} of {all} connections to {service} failed on this node{end}"
            )?;
            findings.iter().try_for_each(|finding| writeln!(out, "  {finding}"))?;
        }
        report.sampling_note().iter().try_for_each(|note| writeln!(out, "{note}"))
    }
}
