//! shunt's pure steps, timed in this process: in a trial their time is mixed with the kernel's.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::measure::{self, Contender, Measure, Step};
use crate::report::{Figure, quantile};

const SAMPLING_TIME: Duration = Duration::from_millis(100);
const FEWEST_SAMPLES: usize = 5;

pub fn figures(step: Step, contender: Contender) -> Result<Vec<Figure>> {
    let wanted =
        [(measure::COMPILE, "compile"), (measure::PLAN_CHANGE, "plan-and-compile-one-change")];
    let figure = |(measure, name): (Measure, &str)| {
        let time = median_time(&format!("{name}/{}", contender.mode.flag()), step.size)?;
        Ok(measure.figure(step, contender, time))
    };
    wanted.into_iter().map(figure).collect()
}

fn median_time(name: &str, services: usize) -> Result<f64> {
    let steps = shunt::workloads::all(services.try_into()?);
    let (_, prepare) = steps.iter().find(|it| it.0 == name).context("no such step")?;
    let (mut step, began, mut times) = (prepare(), Instant::now(), Vec::new());
    while times.len() < FEWEST_SAMPLES || began.elapsed() < SAMPLING_TIME {
        let start = Instant::now();
        black_box(step());
        times.push(start.elapsed().as_secs_f64());
    }
    Ok(quantile(&times, 0.5))
}
