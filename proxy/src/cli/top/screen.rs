//! The terminal, for as long as the live view has it.

use std::io::{self, Write};

use crossterm::cursor::{Hide, MoveTo, Show};
use crossterm::event::{self, Event};
use crossterm::style::{Attribute, Color, ContentStyle, PrintStyledContent, SetAttribute};
use crossterm::terminal::{self, EnterAlternateScreen, LeaveAlternateScreen};
use crossterm::{execute, queue};
use tokio::sync::mpsc;

/// For a terminal that does not know its size, as under `kubectl exec` at first.
const USUAL_SIZE: (u16, u16) = (80, 24);

#[derive(Default)]
pub(super) struct Line {
    pub text: String,
    pub is_bold: bool,
    pub is_red: bool,
    pub is_selected: bool,
}

/// Gives the terminal back when it is dropped, and on a panic.
pub(super) struct Screen {
    events: mpsc::Receiver<io::Result<Event>>,
}

impl Screen {
    pub(super) fn take() -> io::Result<Screen> {
        // A release build aborts, and so drops nothing.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            restore();
            report(panic);
        }));
        let (sender, events) = mpsc::channel(16);
        let screen = Screen { events };
        terminal::enable_raw_mode()?;
        execute!(io::stdout(), EnterAlternateScreen, Hide)?;
        let read = move || while sender.blocking_send(event::read()).is_ok() {};
        std::thread::Builder::new().name("keys".into()).spawn(read)?;
        Ok(screen)
    }

    pub(super) async fn event(&mut self) -> io::Result<Event> {
        self.events.recv().await.unwrap_or_else(|| Err(io::ErrorKind::UnexpectedEof.into()))
    }

    /// Takes what makes the lines for a width and a height.
    pub(super) fn draw(&self, lines: impl FnOnce(usize, usize) -> Vec<Line>) -> io::Result<()> {
        let size = terminal::window_size().map(|it| (it.columns, it.rows)).ok();
        let (width, height) = size.filter(|it| it.0 > 0 && it.1 > 0).unwrap_or(USUAL_SIZE);
        let (width, mut frame) = (usize::from(width), Vec::new());
        for (row, line) in (0..height).zip(lines(width, height.into())) {
            let mut style = ContentStyle::new();
            style.foreground_color = line.is_red.then_some(Color::Red);
            let wanted = [(line.is_bold, Attribute::Bold), (line.is_selected, Attribute::Reverse)];
            wanted.iter().filter(|it| it.0).for_each(|it| style.attributes.set(it.1));
            let text = format!("{:width$.width$}", line.text.replace(char::is_control, " "));
            queue!(frame, MoveTo(0, row), PrintStyledContent(style.apply(text)))?;
        }
        let mut out = io::stdout().lock();
        out.write_all(&frame).and_then(|()| out.flush())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        restore();
    }
}

fn restore() {
    let _ = execute!(io::stdout(), SetAttribute(Attribute::Reset), Show, LeaveAlternateScreen);
    let _ = terminal::disable_raw_mode();
}
