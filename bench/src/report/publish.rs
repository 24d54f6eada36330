//! Puts a run into the manual: its summary on the performance page, and the rest beside it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::{BASELINE, BarChart, Report, table};

/// One small table, and the charts below it.
#[derive(Default)]
pub struct Summary {
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
    /// Paragraphs below the table.
    pub notes: Vec<String>,
    /// By file name, among those that [`Report::save`] draws.
    pub line_charts: Vec<String>,
    pub bar_charts: Vec<BarChart>,
    /// For the README, if that has the run's markers.
    pub readme: Option<String>,
}

impl Report {
    /// Replaces the run's folder in `docs`, and its part of `performance.md` and of the README.
    pub fn publish(mut self, docs: &Path, summarise: fn(&Report) -> Summary) -> Result<()> {
        // The manual describes one build.
        self.figures
            .retain(|it| !it.key.contender.contains(BASELINE) && !it.key.case.contains(BASELINE));
        self.targets.retain(|it| !it.work.contains(BASELINE));

        let (name, path) = (&self.name, docs.join("performance.md"));
        let page = fs::read_to_string(&path).with_context(|| path.display().to_string())?;
        let (before, after) = around(&page, name).with_context(|| {
            format!("{} lacks <!-- {name} --> and <!-- /{name} -->", path.display())
        })?;

        let folder = docs.join("performance").join(name);
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        self.save(&folder)?;
        let Summary { header, rows, notes, line_charts, bar_charts, readme } = summarise(&self);
        bar_charts.iter().try_for_each(|chart| chart.draw(&folder))?;
        let files =
            line_charts.iter().map(String::as_str).chain(bar_charts.iter().map(|it| it.file));
        let drawn = files.filter(|file| folder.join(file).exists());
        let charts = drawn.map(|file| format!("![](performance/{name}/{file})\n")).join("");
        let notes = notes.iter().map(|note| format!("{note}\n\n")).join("");
        let (table, setting) = (table::markdown(header, rows), &self.setting);
        let rest = format!("[Every figure, chart and target](performance/{name}/results.md).");
        let part = format!("{table}\n{notes}{charts}\nMeasured on {setting}\n{rest}");
        fs::write(&path, format!("{before}\n{part}\n{after}"))?;

        let path = docs.join("../README.md");
        if let Some(table) = readme
            && let Ok(page) = fs::read_to_string(&path)
            && let Some((before, after)) = around(&page, name)
        {
            fs::write(&path, format!("{before}\n{table}{after}"))?;
        }
        Ok(())
    }
}

/// `page` to the end of `<!-- NAME -->`, and from the start of `<!-- /NAME -->`.
fn around<'a>(page: &'a str, name: &str) -> Option<(&'a str, &'a str)> {
    let (open, close) = (format!("<!-- {name} -->"), format!("<!-- /{name} -->"));
    let (before, rest) = page.split_at(page.find(&open)? + open.len());
    Some((before, &rest[rest.find(&close)?..]))
}
