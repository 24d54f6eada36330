//! Keeps the benchmark of a node's cost working. It fails by itself if packets take another path.

use std::process::Command;

#[test]
fn a_tiny_run_measures_every_contender() {
    let mut bench = Command::new(env!("CARGO_BIN_EXE_shunt-bench"));
    bench.args(["node-cost", "--family=ipv6", "--no-peer", "--rounds=3", "--flows=150"]);
    let run = bench.output().unwrap();
    assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
    let table = String::from_utf8_lossy(&run.stdout);
    assert_eq!(table.lines().filter(|line| line.starts_with("| ")).count(), 5, "{table}");
}
