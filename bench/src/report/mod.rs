//! The figures of a run, and their forms: JSON, Markdown tables and SVG charts.

mod bar_chart;
mod chart;
mod publish;
mod table;
mod target;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};
use itertools::Itertools;
use procfs::Current;
use serde::{Deserialize, Serialize};
use shunt_lab::tools;

pub use bar_chart::BarChart;
pub use publish::Summary;
pub use table::markdown;
pub use target::{Goal, Target};

/// Begins the contender's name of another build of shunt.
pub const BASELINE: &str = "baseline";
const RESULTS: &str = "results.json";
/// Fewer rounds are shown with their whole range.
const ROUNDS_FOR_QUARTILES: usize = 8;
const GIB: f64 = (1 << 30) as f64;

/// Names one figure.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Key {
    /// What was set up, such as a workload.
    pub case: String,
    pub size: usize,
    pub contender: String,
    pub measure: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Seconds,
    Bytes,
    /// A share of one core.
    Cores,
    /// A share of all packets or connections.
    Share,
    PerSecond,
    Count,
}

impl Unit {
    /// Three significant digits, in the unit that reads best.
    pub fn show(self, value: f64) -> String {
        let (value, suffix) = match self {
            Unit::Seconds if value >= 1.0 => (value, " s"),
            Unit::Seconds if value >= 1e-3 || value == 0.0 => (value * 1e3, " ms"),
            Unit::Seconds => (value * 1e6, " µs"),
            Unit::Bytes if value >= GIB => (value / GIB, " GiB"),
            Unit::Bytes => (value / f64::from(1 << 20), " MiB"),
            Unit::Cores | Unit::Share => (value * 100.0, "%"),
            Unit::PerSecond => (value, "/s"),
            Unit::Count => return format!("{value:.0}"),
        };
        significant(value) + suffix
    }
}

pub fn significant(value: f64) -> String {
    let decimals = match value.abs() {
        99.95.. | 0.0 => 0,
        9.995.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Figure {
    #[serde(flatten)]
    pub key: Key,
    pub unit: Unit,
    /// One for each round. The figure is their median.
    pub rounds: Vec<f64>,
    /// The contender was stopped at a time limit, so the true value is higher.
    pub unfinished: bool,
}

impl Figure {
    pub fn value(&self) -> f64 {
        quantile(&self.rounds, 0.5)
    }

    /// How many times as long `other` takes, at this quantile of the pairs of rounds.
    pub fn speedup_over(&self, other: &Figure, share: f64) -> f64 {
        let ratios = other.rounds.iter().zip(&self.rounds).map(|(other, own)| other / own);
        quantile(&ratios.collect_vec(), share)
    }

    pub fn show(&self) -> String {
        let value = self.unit.show(self.value());
        match (self.unfinished, self.rounds.len()) {
            (true, _) if self.unit == Unit::Seconds => return format!("not within {value}"),
            (true, _) => return format!("over {value}"),
            (false, ..2) => return value,
            (false, ..ROUNDS_FOR_QUARTILES) => {
                let [least, most] = [0.0, 1.0].map(|it| self.unit.show(quantile(&self.rounds, it)));
                return format!("{value} ({least} to {most})");
            }
            _ => {}
        }
        let middle_half = quantile(&self.rounds, 0.75) - quantile(&self.rounds, 0.25);
        format!("{value} ±{:.0}%", 50.0 * middle_half / self.value())
    }
}

/// By nearest rank. Not a number when there are no samples.
pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let rank = (samples.len() as f64 * share).ceil() as usize;
    let mut sorted = samples.iter().copied().sorted_by(f64::total_cmp);
    sorted.nth(rank.saturating_sub(1)).unwrap_or(f64::NAN)
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// Names the report's folder under `docs/performance` and its place in the page.
    pub name: String,
    /// The machine and the programs, in a sentence.
    pub setting: String,
    pub targets: Vec<Target>,
    pub figures: Vec<Figure>,
}

impl Report {
    /// The setting names the version of each of `programs`.
    pub fn new(name: &str, programs: &[&str]) -> Result<Report> {
        let versioned = |program: &&str| {
            let output = Command::new(tools::find(program)?).arg("--version").output()?;
            let text = String::from_utf8(output.stdout)?;
            anyhow::Ok(format!("{program} {}", text.split_whitespace().nth(1).unwrap_or_default()))
        };
        let programs = programs.iter().map(versioned).process_results(|mut all| all.join(", "))?;
        let cpus = procfs::CpuInfo::current()?;
        let model = cpus.model_name(0).unwrap_or("an unknown processor");
        let kernel = nix::sys::utsname::uname()?;
        let kernel = kernel.release().to_string_lossy();
        let version = kernel.split('-').next().unwrap_or_default();
        let setting =
            format!("{} cores of {model}, Linux {version}, {programs}.", cpus.num_cores());
        let (targets, figures) = Default::default();
        Ok(Report { name: name.into(), setting, targets, figures })
    }

    pub fn is_in(folder: &Path) -> bool {
        folder.join(RESULTS).exists()
    }

    pub fn load(folder: &Path) -> Result<Report> {
        let path = folder.join(RESULTS);
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&path)?)?);
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Adds a round to the figure of the same key, or a new figure.
    pub fn record(&mut self, figure: Figure) {
        match self.figures.iter_mut().find(|known| known.key == figure.key) {
            Some(known) => {
                known.rounds.extend(figure.rounds);
                known.unfinished |= figure.unfinished;
            }
            None => self.figures.push(figure),
        }
    }

    pub fn figure(&self, key: &Key) -> Option<&Figure> {
        self.figures.iter().find(|figure| figure.key == *key)
    }

    pub fn target_table(&self) -> String {
        table::targets(self)
    }

    pub fn figure_tables(&self) -> String {
        table::figures(self)
    }

    /// Writes `results.json`, `results.md` and the charts.
    pub fn save(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
        fs::write(folder.join(RESULTS), serde_json::to_string(self)? + "\n")?;
        let charts = chart::draw_all(self, folder)?;
        let charts = charts.iter().map(|file| format!("![]({file})\n")).join("");
        let (setting, targets, figures) =
            (&self.setting, self.target_table(), self.figure_tables());
        let page =
            format!("# Results\n\n{setting}\n\n## Targets\n\n{targets}\n{figures}\n{charts}");
        Ok(fs::write(folder.join("results.md"), page)?)
    }
}

/// Prints what a long run is doing, with the time since its start.
pub struct Progress(Instant);

impl Progress {
    pub fn start() -> Progress {
        Progress(Instant::now())
    }

    pub fn say(&self, news: impl std::fmt::Display) {
        let seconds = self.0.elapsed().as_secs();
        eprintln!("[{:2}:{:02}] {news}", seconds / 60, seconds % 60);
    }
}

#[cfg(test)]
mod tests;
