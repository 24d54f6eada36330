//! Single endpoint changes: on a quiet node, beside a neighbour, and beside a Service that churns.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use itertools::Itertools;
use shunt_lab::{Family, MockApi};

use super::{Budget, Trial};
use crate::report::quantile;
use crate::scale::background::repeating;
use crate::scale::cluster::{Pending, Replacement};
use crate::scale::measure::{self, Measure};
use crate::scale::neighbour::Neighbour;
use crate::scale::node::TestNode;
use crate::scale::workload::Service;

const FEWEST_CHANGES: usize = 3;
const CHURN_PERIOD: Duration = Duration::from_millis(20);
/// Between the changes of a stream. It shares no rhythm with the churn or the neighbour.
const STREAM_PAUSE: Duration = Duration::from_millis(13);

impl Trial<'_> {
    pub fn changes(&mut self) -> Result<()> {
        let Budget { changes, changes_time, .. } = self.conditions.budget;
        let (began, cpu_before, mut times) = (Instant::now(), self.cpu()?, Vec::new());
        while times.len() < FEWEST_CHANGES
            || times.len() < changes && began.elapsed() < changes_time
        {
            times.push(self.time_change(measure::CHANGE, self.changeable(times.len()))?);
            // What is left of this sync must not count towards the next change.
            self.settle_for(Duration::from_millis(5))?;
        }
        let (cpu, count) = (self.cpu()?.since(cpu_before), times.len() as f64);
        self.record(measure::CHANGE, quantile(&times, 0.5));
        self.record(measure::CHANGE_P99, quantile(&times, 0.99));
        self.record(measure::CHANGE_CPU, cpu.total() / count);
        Ok(())
    }

    pub fn changes_beside_a_neighbour(&mut self) -> Result<()> {
        let mut neighbour = Neighbour::on(self.node.proxy.node())?;
        // So that a check for drift falls into each phase.
        let period = self.conditions.budget.phase.mul_f64(0.75);
        self.restart_with(Some(&format!("--iptables-sync-period={}ms", period.as_millis())))?;
        let quiet = self.stream_of_changes(measure::QUIET_WORST)?;
        self.record(measure::QUIET_WORST, quantile(&quiet, 1.0));

        let (busy, rate) = repeating(
            Neighbour::PERIOD,
            |_| neighbour.commit(),
            || self.stream_of_changes(measure::NEIGHBOUR_WORST),
        )?;
        self.record(measure::NEIGHBOUR_WORST, quantile(&busy, 1.0));
        self.record(measure::NEIGHBOUR_RATE, rate);
        Ok(())
    }

    pub fn churn(&mut self) -> Result<()> {
        let calm = self.stream_of_changes(measure::BYSTANDER_CALM)?;
        self.record(measure::BYSTANDER_CALM, quantile(&calm, 0.9));

        let (cluster, lab, big) = (self.conditions.cluster, self.node.lab, self.changeable(0));
        let churn = |turn| cluster.replace_endpoint(lab, big, turn)?.1.wait();
        let (times, rate) = repeating(CHURN_PERIOD, churn, || {
            // The probes of a stream would add to the proxy's CPU time, so that is taken first.
            let (began, before) = (Instant::now(), self.cpu()?);
            sleep(self.conditions.budget.phase);
            let cpu = self.cpu()?.since(before).total() / began.elapsed().as_secs_f64();
            self.record(measure::CHURN_CPU, cpu);
            self.stream_of_changes(measure::BYSTANDER)
        })?;
        self.record(measure::CHURN_RATE, rate);
        self.record(measure::BYSTANDER, quantile(&times, 0.9));
        self.record(measure::BYSTANDER_WORST, quantile(&times, 1.0));
        // A proxy that had stopped following the big Service would look cheap.
        self.time_change(measure::CHANGE, big).map(drop)
    }

    /// Times changes to small Services for one phase. It never waits for the proxy to fall quiet,
    /// so some change meets whatever else the proxy does.
    fn stream_of_changes(&mut self, measure: Measure) -> Result<Vec<f64>> {
        let (began, mut times) = (Instant::now(), Vec::new());
        while times.len() < FEWEST_CHANGES || began.elapsed() < self.conditions.budget.phase {
            times.push(self.time_change(measure, self.small_service(times.len()))?);
            sleep(STREAM_PAUSE);
        }
        Ok(times)
    }

    fn time_change(&mut self, measure: Measure, service: Service) -> Result<f64> {
        let TestNode { pod, outside, .. } = &mut self.node;
        if service.change_port().is_some() { outside } else { pod }.stock_up(Family::V4)?;
        let (change, write) = self.replace_endpoint(service)?;
        write.wait()?;
        let took = self.await_arrival(measure, &change)?;
        // On the mock, the time counts from the write to the proxy's socket. During churn the last
        // write may be another Service's.
        let mock = self.node.lab.mock().ok().filter(|_| measure == measure::CHANGE);
        let written = mock.and_then(MockApi::last_sent).unwrap_or(change.sent);
        Ok(took - (written - change.sent).as_secs_f64())
    }

    pub(super) fn replace_endpoint(&self, service: Service) -> Result<(Replacement, Pending)> {
        self.conditions.cluster.replace_endpoint(self.node.lab, service, 0)
    }

    pub(super) fn await_arrival(&mut self, measure: Measure, change: &Replacement) -> Result<f64> {
        let probes = change.service.probes_in_a_row();
        self.until(measure, change.sent, |trial| trial.arrives_within(probes, change))
    }

    pub(super) fn changeable(&self, turn: usize) -> Service {
        let first = self.conditions.cluster.services()[0];
        if first.takes_every_change() { first } else { self.small_service(turn) }
    }

    /// Consecutive turns fall on Services that lie far apart. They are the smallest that show a
    /// change, since finding the new endpoint takes as many connections as there are endpoints.
    fn small_service(&self, turn: usize) -> Service {
        const PRIME: usize = 7919;
        let all = self.conditions.cluster.services();
        let from_here = all[turn * PRIME % all.len()..].iter().chain(all);
        let fitting = from_here.copied().filter(Service::shows_changes);
        fitting.min_by_key(|service| service.endpoints).unwrap_or(all[0])
    }

    pub(super) fn arrives_within(&mut self, probes: usize, change: &Replacement) -> Result<bool> {
        (0..probes).map(|_| self.has_arrived(change)).process_results(|mut all| all.contains(&true))
    }

    fn has_arrived(&mut self, change: &Replacement) -> Result<bool> {
        let TestNode { proxy, pod, outside, backend, .. } = &mut self.node;
        let arrival = match change.service.change_port() {
            Some(port) => {
                outside.connect(SocketAddr::new(proxy.node().ip(Family::V4), port), backend)
            }
            None => pod.connect(change.service.frontend(), backend),
        };
        Ok(arrival?.is_some_and(|arrival| arrival.endpoint == change.endpoint))
    }
}
