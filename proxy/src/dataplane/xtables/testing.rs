//! The tools as someone else on the node would run them. Only for use in a new network namespace.

use std::io::Write;
use std::process::{Command, Stdio};

use super::Variant;
use crate::net::Family;

/// Commits `lines` to one table.
pub(crate) fn meddle(variant: Variant, family: Family, table: &str, lines: &str) {
    let mut restore = Command::new(variant.program(family) + "-restore");
    let mut child = restore.args(["--wait", "--noflush"]).stdin(Stdio::piped()).spawn().unwrap();
    write!(child.stdin.take().unwrap(), "*{table}\n{lines}\nCOMMIT\n").unwrap();
    assert!(child.wait().unwrap().success(), "{variant} refused:\n{lines}");
}

/// The user-defined chains and the rules of one table, chain by chain in the order of their names.
pub(crate) fn listing(variant: Variant, family: Family, table: &str) -> Vec<String> {
    let output = Command::new(variant.program(family)).args(["-w", "-t", table, "-S"]).output();
    let output = output.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    let lines = text.lines().filter(|line| !line.starts_with("-P "));
    let mut lines: Vec<String> = lines.map(String::from).collect();
    lines.sort_by_key(|line| line.split(' ').nth(1).map(String::from));
    lines
}
