//! Markdown tables, padded so that they read well in a terminal too.

use itertools::Itertools;

use super::{Figure, Key, Report};

pub(super) fn targets(report: &Report) -> String {
    let header = ["Work", "Contender", "Figure", "Against", "Result", "Target", "Met"];
    let rows = report.targets.iter().filter_map(|target| {
        let name = [target.work.clone(), target.subject.contender.clone()];
        Some(name.into_iter().chain(target.judge(report)?).collect())
    });
    let rows = rows.collect_vec();
    let note = match report.targets.len() - rows.len() {
        0 => String::new(),
        missing => format!("\nThis run did not measure {missing} more targets.\n"),
    };
    markdown(header.map(String::from).into(), rows) + &note
}

/// A table for each case and measure: contenders down, sizes across.
pub(super) fn figures(report: &Report) -> String {
    let tables = series(report).into_iter().map(|figures| {
        let Key { case, measure, .. } = &figures[0].key;
        let sizes = figures.iter().map(|figure| figure.key.size).sorted().dedup().collect_vec();
        let rows = contenders(&figures).into_iter().map(|contender| {
            let cell = |size: &usize| {
                let mut figures = figures.iter();
                let found = figures.find(|f| f.key.contender == contender && f.key.size == *size);
                found.map(|figure| figure.show()).unwrap_or_default()
            };
            [contender.to_owned()].into_iter().chain(sizes.iter().map(cell)).collect()
        });
        let header = [case.clone()].into_iter().chain(sizes.iter().map(usize::to_string));
        format!("## {measure}: {case}\n\n{}", markdown(header.collect(), rows.collect()))
    });
    tables.format("\n").to_string()
}

/// The figures, grouped by case and measure in the order of their first appearance.
pub(super) fn series(report: &Report) -> Vec<Vec<&Figure>> {
    let keys = report.figures.iter().map(|figure| (&figure.key.case, &figure.key.measure)).unique();
    let group = |wanted| {
        report.figures.iter().filter(|f| (&f.key.case, &f.key.measure) == wanted).collect()
    };
    keys.map(group).collect()
}

pub(super) fn contenders<'a>(figures: &[&'a Figure]) -> Vec<&'a str> {
    figures.iter().map(|figure| figure.key.contender.as_str()).sorted().dedup().collect()
}

pub fn markdown(header: Vec<String>, rows: Vec<Vec<String>>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let width = |column: usize| {
        let cells = rows.iter().chain([&header]).map(|row| row[column].chars().count());
        cells.fold(3, usize::max)
    };
    let widths = (0..header.len()).map(width).collect_vec();
    let rule = widths.iter().map(|width| "-".repeat(*width)).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}"));
        format!("| {} |\n", cells.format(" | "))
    };
    [&header, &rule].into_iter().chain(&rows).map(line).collect()
}
