//! What tracking connections costs shunt's own process. The timed cases show what it costs packets.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use shunt_lab::{Family, eventually};

use super::Options;
use super::case::{Backend, Case, Contender, Entry, Load};
use super::figures::{key, single};
use super::generator::Driver;
use super::tcp::Connects;
use super::testbed::Testbed;
use crate::report::{Goal, Report, Target, Unit};
use crate::usage::Cpu;

pub const TITLE: &str = "Tracking";

/// Connections a second. By default, shunt samples the second rate and not the first.
const RATES: [u32; 2] = [4000, 10_000];
const BURST: Duration = Duration::from_millis(2);
const SERVICES: u16 = 5000;
const MOST_CPU: f64 = 0.05;
const MOST_MEMORY: f64 = 1.2;

pub(super) fn measure(options: &Options, family: Family, report: &mut Report) -> Result<()> {
    let tracked = Testbed::new(Contender::Nftables, family, options)?;
    let untracked = Testbed::new(Contender::NftablesUntracked, family, options)?;
    let mut record = |title: &str, contender, measure, unit, value, goal: Option<Goal>| {
        let subject = key(title, family, contender, measure);
        report.record(single(subject.clone(), unit, value));
        let work = format!("{title}; {measure}");
        report.targets.extend(goal.map(|goal| Target { work, subject, goal }));
    };

    let count = options.size.services.min(SERVICES);
    let (title, measure) = (format!("{TITLE}, {count} Services in use"), "Resident memory");
    let goal = Goal::AtMostTimes(MOST_MEMORY, key(&title, family, untracked.contender, measure));
    for (testbed, goal) in [(&untracked, None), (&tracked, Some(goal))] {
        let bytes = memory(testbed, count).map_err(|error| testbed.lab.with_logs(error))?;
        record(&title, testbed.contender, measure, Unit::Bytes, bytes, goal);
    }

    let (entry, backend) = (Entry::ClusterIp, Backend::Local);
    let case = Case { load: Load::Connect, entry, backend, contenders: &[], targets: &[] };
    let driver = Driver::start(tracked.path(&case), Connects::new)?;
    let (length, pid) = (Duration::from_secs(options.size.churn_seconds), tracked.lab.proxy.pid()?);
    for rate in RATES {
        connect_at(&driver, rate, length / 5)?;
        let (start, cpu) = (Instant::now(), Cpu::of(pid)?);
        let connections = connect_at(&driver, rate, length / 2)?;
        let (seconds, cpu) = (start.elapsed().as_secs_f64(), Cpu::of(pid)?.since(cpu).total());
        let (title, least) = (format!("{TITLE}, {rate} connections a second"), 0.9 * rate as f64);
        for (measure, unit, value, goal) in [
            ("Connections made", Unit::PerSecond, connections as f64, Goal::AtLeast(least)),
            ("CPU of shunt", Unit::Cores, cpu, Goal::Under(MOST_CPU)),
        ] {
            record(&title, tracked.contender, measure, unit, value / seconds, Some(goal));
        }
    }
    driver.stop();
    Ok(())
}

/// After one connection to each of `count` Services, and a scrape.
fn memory(testbed: &Testbed, count: u16) -> Result<f64> {
    let lab = &testbed.lab;
    testbed.add_services(count)?;
    for number in 0..count {
        lab.pod.tcp(testbed.filler(number).cluster_ip()).answer()?;
    }
    if testbed.contender == Contender::Nftables {
        eventually(|| {
            let counted = lab.proxy.metric("shunt_service_connections_total")?;
            anyhow::ensure!(counted >= 0.9 * f64::from(count), "only {counted} are counted");
            Ok(())
        })?;
    }
    lab.proxy.metric("process_resident_memory_bytes")
}

/// Returns the number of connections.
fn connect_at(driver: &Driver, rate: u32, length: Duration) -> Result<u32> {
    let (start, mut connections) = (Instant::now(), 0);
    while start.elapsed() < length {
        // The driver takes one step before it starts the clock.
        connections += driver.round(BURST)?.delivered as u32 + 1;
        sleep((Duration::from_secs(connections.into()) / rate).saturating_sub(start.elapsed()));
    }
    Ok(connections)
}
