//! A program in a pseudo-terminal, and the screen that a person would see.

use std::fmt::Write as _;
use std::fs::File;
use std::io::{Read, Write};
use std::num::NonZeroU16;
use std::os::fd::{AsFd, AsRawFd, FromRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, setsid};

use crate::{Host, eventually};

pub struct Terminal {
    master: File,
    /// Kept open, so that its modes can be read after the program has ended.
    slave: File,
    program: Child,
    emulator: vt100::Parser,
}

impl Terminal {
    /// Starts `command` on `host`, with a controlling terminal of this size.
    pub fn run(host: &Host, mut command: Command, columns: u16, rows: u16) -> Result<Terminal> {
        let (master, slave) = open_pair()?;
        let (rows, columns) = set_size(&master, columns, rows)?;
        command.stdin(slave.try_clone()?).stdout(slave.try_clone()?).stderr(slave.try_clone()?);
        command.env("TERM", "xterm").env_remove("NO_COLOR");
        // SAFETY: both are bare system calls without pointers, so they may follow a fork.
        unsafe {
            command.pre_exec(|| {
                setsid()?;
                Ok(Errno::result(libc::ioctl(0, libc::TIOCSCTTY, 0)).map(drop)?)
            })
        };
        let emulator = vt100::Parser::new(rows, columns, 0);
        Ok(Terminal { master, slave, program: host.spawn(command)?, emulator })
    }

    pub fn press(&mut self, keys: &str) -> Result<&mut Terminal> {
        self.master.write_all(keys.as_bytes())?;
        Ok(self)
    }

    pub fn resize(&mut self, columns: u16, rows: u16) -> Result<&mut Terminal> {
        let (rows, columns) = set_size(&self.master, columns, rows)?;
        self.emulator.set_size(rows, columns);
        Ok(self)
    }

    pub fn signal(&mut self, signal: Signal) -> Result<&mut Terminal> {
        kill(Pid::from_raw(self.program.id().try_into()?), signal)?;
        Ok(self)
    }

    /// Waits until the screen has each phrase, whatever the width of the columns. A `>` stands
    /// before the row in reverse video.
    pub fn shows(&mut self, phrases: &[&str]) -> Result<&mut Terminal> {
        eventually(|| {
            let text = self.text()?;
            let words = text.split_whitespace().join(" ");
            let missing = phrases.iter().find(|phrase| !words.contains(**phrase));
            ensure!(missing.is_none(), "the screen should show {missing:?}:\n{text}");
            Ok(())
        })?;
        Ok(self)
    }

    /// Waits for the program's end, after which the terminal must be as a shell needs it.
    pub fn is_given_back(&mut self) -> Result<ExitStatus> {
        let status = eventually(|| {
            let text = self.text()?;
            self.program.try_wait()?.with_context(|| format!("it still runs:\n{text}"))
        })?;
        let mut stty = Command::new("stty");
        let modes =
            String::from_utf8(stty.arg("-a").stdin(self.slave.try_clone()?).output()?.stdout)?;
        let is_set = |mode| modes.split_whitespace().contains(mode);
        ensure!(["echo", "icanon", "isig"].iter().all(is_set), "the terminal is raw: {modes}");
        eventually(|| {
            self.text()?;
            let screen = self.emulator.screen();
            ensure!(!screen.alternate_screen(), "the shell's screen is not back");
            ensure!(!screen.hide_cursor(), "the cursor is still hidden");
            Ok(status)
        })
    }

    /// The screen's rows of text, in a picture. Pass several to stack them.
    pub fn picture(terminals: &[&Terminal]) -> Result<String> {
        const CELL: [usize; 2] = [9, 20];
        const MARGIN: usize = 12;
        const DARK: &str = "#161b22";
        let (mut body, mut width, mut top) = (String::new(), 0, 0);
        for screen in terminals.iter().map(|it| it.emulator.screen()) {
            let (rows, columns) = screen.size();
            let [inner, height] = [usize::from(columns.get()), usize::from(rows.get())];
            let [inner, height] = [inner * CELL[0], height * CELL[1] + 2 * MARGIN];
            width = inner + 2 * MARGIN;
            let frame = format!(r#"width="{width}" height="{height}" rx="6" fill="{DARK}""#);
            writeln!(body, r#"<rect y="{top}" {frame}/>"#)?;
            for (row, text) in (0..).zip(screen.rows(0, columns.get())) {
                let cell = screen.cell(row, 0).context("a row without cells")?;
                let is_plain = cell.fgcolor() == vt100::Color::Default;
                let mut colour = if is_plain { "#d0d7de" } else { "#ff7b72" };
                let y = top + MARGIN + usize::from(row) * CELL[1];
                if cell.inverse() {
                    let bar = format!(r#"width="{inner}" height="{}" fill="{colour}""#, CELL[1]);
                    writeln!(body, r#"<rect x="{MARGIN}" y="{y}" {bar}/>"#)?;
                    colour = DARK;
                }
                let weight = if cell.bold() { "bold" } else { "normal" };
                writeln!(body, r#"<g fill="{colour}" font-weight="{weight}">"#)?;
                // Each word is placed, so that the columns line up in any font.
                let mut x = MARGIN;
                for word in text.split(' ') {
                    let length = word.chars().count() * CELL[0];
                    let word = word.replace('&', "&amp;").replace('<', "&lt;");
                    if length > 0 {
                        write!(body, r#"<text x="{x}" y="{}">{word}</text>"#, y + 15)?;
                    }
                    x += length + CELL[0];
                }
                writeln!(body, "</g>")?;
            }
            top += height + MARGIN;
        }
        let size = format!(r#"width="{width}" height="{}""#, top.saturating_sub(MARGIN));
        let font = r#"font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="15""#;
        Ok(format!("<svg xmlns=\"http://www.w3.org/2000/svg\" {size} {font}>\n{body}</svg>\n"))
    }

    pub fn text(&mut self) -> Result<String> {
        let mut output = [0; 4096];
        while poll(&mut [PollFd::new(self.master.as_fd(), PollFlags::POLLIN)], 0u8)? > 0 {
            let length = self.master.read(&mut output)?;
            self.emulator.process(&output[..length]);
        }
        let screen = self.emulator.screen();
        let mut rows = (0..).zip(screen.rows(0, screen.size().1.get())).map(|(row, text)| {
            let is_reversed = screen.cell(row, 0).is_some_and(|cell| cell.inverse());
            format!("{}{text}", if is_reversed { "> " } else { "  " })
        });
        Ok(rows.join("\n"))
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.program.kill();
        let _ = self.program.wait();
    }
}

fn open_pair() -> Result<(File, File)> {
    let mut options = File::options();
    let master = options.read(true).write(true).custom_flags(libc::O_NOCTTY).open("/dev/ptmx")?;
    let (descriptor, flags) = (master.as_raw_fd(), libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC);
    // SAFETY: neither call takes a pointer, and nothing else owns the new descriptor.
    let slave = unsafe {
        Errno::result(libc::unlockpt(descriptor))?;
        File::from_raw_fd(Errno::result(libc::ioctl(descriptor, libc::TIOCGPTPEER, flags))?)
    };
    Ok((master, slave))
}

/// Returns the rows and columns as the emulator takes them.
fn set_size(master: &File, columns: u16, rows: u16) -> Result<(NonZeroU16, NonZeroU16)> {
    let size = libc::winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the request only reads a `winsize`.
    Errno::result(unsafe { libc::ioctl(master.as_raw_fd(), libc::TIOCSWINSZ, &size) })?;
    Ok((rows.try_into()?, columns.try_into()?))
}
