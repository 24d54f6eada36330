//! A table with aligned numbers, which can give up columns to fit a terminal or go on growing.

use itertools::Itertools;

const GAP: &str = "  ";
/// A name is cut to this before a column is left out for it.
const AMPLE_NAME: usize = 28;

#[derive(Clone, Copy)]
pub(super) struct Column {
    title: &'static str,
    is_number: bool,
    /// The column with the highest is left out first, and none with 0 is.
    dispensable: u8,
    width: usize,
}

impl Column {
    pub(super) const fn text(title: &'static str) -> Column {
        Column { title, is_number: false, dispensable: 0, width: title.len() }
    }

    pub(super) const fn number(title: &'static str) -> Column {
        Column { is_number: true, ..Column::text(title) }
    }

    pub(super) const fn dispensable(self, rank: u8) -> Column {
        Column { dispensable: rank, ..self }
    }

    pub(super) const fn at_least(self, width: usize) -> Column {
        Column { width, ..self }
    }
}

/// A column that is left out has no width.
pub(super) struct Columns(pub Vec<Column>);

impl Columns {
    pub(super) fn widen_for(&mut self, cells: &[String]) {
        for (column, cell) in self.0.iter_mut().zip(cells) {
            column.width = column.width.max(cell.chars().count());
        }
    }

    pub(super) fn fit(&mut self, room: usize) {
        while self.width(AMPLE_NAME) > room {
            let shown = self.0.iter_mut().filter(|it| it.width > 0 && it.dispensable > 0);
            let Some(column) = shown.max_by_key(|it| it.dispensable) else { break };
            column.width = 0;
        }
        while self.width(usize::MAX) > room {
            let names = self.0.iter_mut().filter(|it| !it.is_number && it.width > it.title.len());
            let Some(column) = names.max_by_key(|it| it.width) else { break };
            column.width -= 1;
        }
    }

    fn width(&self, widest: usize) -> usize {
        let widths = self.0.iter().filter(|it| it.width > 0).map(|it| it.width.min(widest));
        widths.map(|width| width + GAP.len()).sum::<usize>().saturating_sub(GAP.len())
    }

    pub(super) fn heading(&self) -> String {
        self.line(&self.0.iter().map(|it| it.title.into()).collect_vec())
    }

    pub(super) fn line(&self, cells: &[String]) -> String {
        let shown = self.0.iter().zip(cells).filter(|(column, _)| column.width > 0);
        let mut cells = shown.map(|(&Column { is_number, width, .. }, cell)| match is_number {
            true => format!("{cell:>width$}"),
            false => format!("{:width$}", without_middle(cell, width)),
        });
        cells.join(GAP).trim_end().into()
    }
}

/// Pods' names and addresses differ at their ends.
fn without_middle(text: &str, width: usize) -> String {
    let length = text.chars().count();
    if length <= width {
        return text.into();
    }
    let end = text.chars().skip(length - width / 2);
    text.chars().take(width - width / 2 - 1).chain(['…']).chain(end).collect()
}

/// At most three digits, as in 0.4, 12, 340k and 1.2G.
pub(super) fn rounded(mut number: f64) -> String {
    let mut prefixes = ["k", "M", "G", "T", "P", "E"].into_iter();
    let mut prefix = "";
    while number >= 999.5
        && let Some(next) = prefixes.next()
    {
        (number, prefix) = (number / 1000.0, next);
    }
    let decimals = usize::from(number > 0.0 && number < 9.95);
    format!("{number:.decimals$}{prefix}")
}

pub(super) fn or_dash(text: Option<impl ToString>) -> String {
    text.map(|it| it.to_string()).filter(|it| !it.is_empty()).unwrap_or_else(|| "-".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_narrow_table_cuts_a_long_name_then_loses_columns() {
        let line = |room| {
            let (name, open) = (Column::text("POD"), Column::number("OPEN"));
            let mut columns = Columns(vec![name, open, Column::text("WHY").dispensable(1)]);
            let cells = ["checkout-frontend-7c9f8d6b54-x7k2p", "12", "refused"].map(String::from);
            columns.widen_for(&cells);
            columns.fit(room);
            columns.line(&cells)
        };
        assert_eq!(line(80), "checkout-frontend-7c9f8d6b54-x7k2p    12  refused");
        assert_eq!(line(43), "checkout-fron…9f8d6b54-x7k2p    12  refused");
        assert_eq!(line(17), "check…x7k2p    12");
        assert_eq!(line(0), "c…p    12");
    }

    #[test]
    fn a_number_keeps_three_digits_at_most() {
        let numbers = [0.0, 0.08, 9.96, 999.4, 999.6, 340_200.0, 1.25e9 + 1.0, u64::MAX as f64];
        assert_eq!(numbers.map(rounded), ["0", "0.1", "10", "999", "1.0k", "340k", "1.3G", "18E"]);
    }
}
