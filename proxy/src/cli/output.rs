//! Prints the output of the commands, as text or JSON.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use serde::Serialize;

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Args)]
pub(super) struct Output {
    /// Print text or JSON
    #[arg(short = 'o', long = "output", default_value = "text", ignore_case = true)]
    format: Format,
}

impl Output {
    pub(super) fn is_json(&self) -> bool {
        matches!(self.format, Format::Json)
    }

    pub(super) fn print(
        &self,
        json: &impl Serialize,
        text: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        print(|out| match self.format {
            Format::Text => text(out),
            Format::Json => {
                serde_json::to_writer_pretty(&mut *out, json)?;
                writeln!(out)
            }
        })
    }
}

/// A closed pipe, as in `shunt services | head`, is not an error.
pub(super) fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the output"),
    }
}

/// Lines up the columns that `write` divides with tabs.
pub(super) fn table(
    out: &mut dyn Write,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut columns = tabwriter::TabWriter::new(out);
    write(&mut columns)?;
    columns.flush()
}

pub(super) fn complain(message: impl Display) {
    let _ = writeln!(io::stderr(), "shunt: {message}");
}
