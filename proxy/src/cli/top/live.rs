//! The live view: what the keys do, and what goes where on the screen.

use std::time::Duration;

use anyhow::Result;
use crossterm::event::{Event, KeyCode, KeyEvent, KeyModifiers};
use tokio::signal::unix::{SignalKind, signal};

use super::Scope;
use super::screen::{Line, Screen};
use super::table::{Order, RowId, Table};
use crate::cli::traffic::TrafficReport;
use crate::state::ObjectKey;

const PERIOD: Duration = Duration::from_secs(1);

pub(super) async fn run(
    all: Scope,
    scope: Scope,
    order: Order,
    report: TrafficReport,
) -> Result<()> {
    let [terminate, interrupt, hangup, quit] =
        [SignalKind::terminate, SignalKind::interrupt, SignalKind::hangup, SignalKind::quit]
            .map(|kind| signal(kind()));
    let mut signals = [terminate?, interrupt?, hangup?, quit?];
    let mut signalled =
        futures::future::select_all(signals.iter_mut().map(|it| Box::pin(it.recv())));
    let ask_after = |pause, scope: Scope| {
        Box::pin(async move {
            tokio::time::sleep(pause).await;
            scope.report().await
        })
    };
    let mut screen = Screen::take()?;
    let mut next_report = ask_after(PERIOD, scope.clone());
    let mut view = View::new(all, scope, order, report);
    loop {
        screen.draw(|width, height| view.lines(width, height))?;
        tokio::select! {
            _ = &mut signalled => return Ok(()),
            report = &mut next_report => {
                view.report = report.map_err(|error| format!("{error:#}"));
                next_report = ask_after(PERIOD, view.scope.clone());
            }
            event = screen.event() => match event? {
                Event::Key(key) if quits(key) => return Ok(()),
                Event::Key(key) => {
                    if let Some(scope) = view.press(key.code) {
                        next_report = ask_after(Duration::ZERO, scope);
                    }
                }
                _ => {}
            },
        }
    }
}

fn quits(key: KeyEvent) -> bool {
    match key.code {
        KeyCode::Char('c' | 'd') => key.modifiers.contains(KeyModifiers::CONTROL),
        code => matches!(code, KeyCode::Char('q' | 'Q')),
    }
}

struct View {
    /// Where Esc leads.
    all: Scope,
    scope: Scope,
    order: Order,
    /// Or why there is none.
    report: Result<TrafficReport, String>,
    /// It moves with its row. Without one, the first row is selected.
    selected: Option<RowId>,
    first_shown: usize,
    page: usize,
}

impl View {
    fn new(all: Scope, scope: Scope, order: Order, report: TrafficReport) -> View {
        View { all, scope, order, report: Ok(report), selected: None, first_shown: 0, page: 1 }
    }

    /// With the number of the selected row.
    fn table(&self) -> (Table, usize) {
        let none = TrafficReport::default();
        let mut table = Table::of(self.report.as_ref().unwrap_or(&none), &self.scope, self.order);
        if let Err(cause) = &self.report {
            (table.title, table.notes) = (cause.clone(), Vec::new());
        }
        let selected = table.rows.iter().position(|row| Some(&row.id) == self.selected.as_ref());
        (table, selected.unwrap_or(0))
    }

    /// Returns the new scope, if the key has changed it.
    fn press(&mut self, key: KeyCode) -> Option<Scope> {
        let (Table { rows, .. }, at) = self.table();
        let shows_services = self.scope == self.all;
        let to = match key {
            KeyCode::Up | KeyCode::Char('k') => at.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => at + 1,
            KeyCode::PageUp => at.saturating_sub(self.page),
            KeyCode::PageDown => at + self.page,
            KeyCode::Home => 0,
            KeyCode::End => rows.len(),
            KeyCode::Char('s' | 'S') => {
                (self.order, self.selected) = (self.order.next(), None);
                return None;
            }
            KeyCode::Enter | KeyCode::Right if shows_services => {
                let (port, _) = rows.get(at)?.id.clone();
                let service = ObjectKey { namespace: port.namespace, name: port.name };
                return Some(self.show(Scope::Backends { service, port: Some(port.port) }, None));
            }
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace if !shows_services => {
                let port = self.report.iter().flat_map(|it| &it.ports).next();
                return Some(
                    self.show(self.all.clone(), port.map(|it| (it.service.clone(), None))),
                );
            }
            _ => return None,
        };
        self.selected = rows.get(to).or(rows.last()).map(|row| row.id.clone());
        None
    }

    fn show(&mut self, scope: Scope, selected: Option<RowId>) -> Scope {
        (self.scope, self.selected, self.report) = (scope.clone(), selected, Err("Asking…".into()));
        scope
    }

    fn lines(&mut self, width: usize, height: usize) -> Vec<Line> {
        let (Table { title, mut columns, rows, notes }, selected) = self.table();
        columns.fit(width);
        let mut notes = Vec::from_iter(notes.iter().flat_map(|note| wrapped(note, width)));
        // The title, the heading and the keys take a line each.
        let room = height.saturating_sub(3);
        notes.truncate((room / 2).max(room.saturating_sub(rows.len() + 1)));
        self.page = room.saturating_sub(notes.len() + usize::from(!notes.is_empty())).max(1);
        self.first_shown = (self.first_shown.min(rows.len().saturating_sub(self.page)))
            .clamp((selected + 1).saturating_sub(self.page), selected);

        let plain = |text| Line { text, ..Line::default() };
        let mut lines = vec![plain(title), Line { is_bold: true, ..plain(columns.heading()) }];
        let shown = rows.iter().enumerate().skip(self.first_shown).take(self.page);
        lines.extend(shown.map(|(number, row)| Line {
            is_red: row.is_failing,
            is_selected: number == selected,
            ..plain(columns.line(&row.cells))
        }));
        lines.push(Line::default());
        lines.extend(notes.into_iter().map(plain));
        lines.resize_with(height.saturating_sub(1), Line::default);
        let step = if self.scope == self.all { "Enter backends" } else { "Esc Services" };
        let mut keys = format!("q quit   ↑↓ move   {step}   s sort");
        if rows.len() > self.page {
            keys += &format!("   row {} of {}", selected + 1, rows.len());
        }
        lines.push(plain(keys));
        lines
    }
}

fn wrapped(text: &str, width: usize) -> Vec<String> {
    let mut lines = Vec::<String>::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < width => *line += &format!(" {word}"),
            Some(_) => lines.push(format!("  {word}")),
            None => lines.push(word.into()),
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::cli::traffic::PortReport;
    use crate::plan::ServicePortName;

    fn view(services: usize) -> View {
        let port = |number| PortReport {
            service: ServicePortName::new(&"a".into(), &format!("s{number:02}").into(), &"".into()),
            figures: Default::default(),
            backends: Vec::new(),
            ejected: Vec::new(),
            findings: Vec::new(),
        };
        let ports = (0..services).map(port).collect();
        let all = Scope::Services { namespace: None };
        let report = TrafficReport { ports, is_sampling: true, window_seconds: 10.0 };
        View::new(all.clone(), all, Order::Connections, report)
    }

    fn selected(view: &mut View, height: usize) -> Option<String> {
        view.lines(80, height).into_iter().find(|it| it.is_selected).map(|it| it.text[..5].into())
    }

    #[test]
    fn the_selection_stays_with_its_row_when_that_moves() {
        let mut view = view(3);
        view.press(KeyCode::Down);
        view.report.as_mut().unwrap().ports[1].figures.open = 1;
        assert_eq!(selected(&mut view, 24).unwrap(), "a/s01");
        assert_eq!(view.table().1, 0);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(64))]

        #[test]
        fn any_keys_leave_the_selection_on_a_screen_of_any_size(
            services in 1..30usize,
            width in 1..90usize,
            height in 1..30usize,
            keys in prop::collection::vec(prop::sample::select(vec![
                KeyCode::Up, KeyCode::Down, KeyCode::PageUp, KeyCode::PageDown, KeyCode::End,
                KeyCode::Home, KeyCode::Esc, KeyCode::Char('s'),
            ]), 0..12),
        ) {
            let mut view = view(services);
            for key in keys {
                view.press(key);
                prop_assert_eq!(view.lines(width, height).len(), height);
                prop_assert!(height < 4 || selected(&mut view, height).is_some());
            }
        }
    }
}
