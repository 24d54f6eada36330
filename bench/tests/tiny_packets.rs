//! Keeps the packet benchmarks working. It asserts that each row is measured, and on which path,
//! never how fast it is.

use std::path::Path;
use std::process::Command;

use serde_json::Value;
use shunt_lab::Program;

#[test]
fn a_tiny_run_measures_every_row_in_both_families() {
    let output = tempfile::tempdir().unwrap();
    let mut bench = Command::new(env!("CARGO_BIN_EXE_shunt-bench"));
    bench.args(["packets", "--rounds=3", "--round-ms=5", "--flows=128", "--services=20"]);
    bench
        .args(["--links=8", "--churn-seconds=1", "--baseline"])
        .arg(Program::Shunt.path().unwrap());
    let run = bench.arg("--output").arg(output.path()).output().unwrap();
    assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));

    let results = std::fs::read(output.path().join("results.json")).unwrap();
    let results: Value = serde_json::from_slice(&results).unwrap();
    let figures = results["figures"].as_array().unwrap();
    assert!(figures.iter().all(|figure| figure["rounds"][0].is_f64()));
    for contender in ["IPv4 shunt ebpf", "IPv6 shunt ebpf"] {
        let shares = figures.iter().filter(|figure| {
            figure["contender"] == contender && figure["measure"] == "On the fast path"
        });
        let (churn, timed): (Vec<&Value>, Vec<_>) =
            shares.partition(|figure| figure["case"] == "Pod churn, 8 links");
        assert_eq!(churn.len(), 1, "{contender}");
        let carried = timed.iter().filter(|figure| figure["rounds"][0].as_f64() > Some(0.5));
        assert_eq!(carried.count(), 15, "{contender}");
    }
    let table = std::fs::read_to_string(output.path().join("results.md")).unwrap();
    assert!(table.contains("as fast (") && !table.contains("did not measure"), "{table}");
    assert_eq!(table.matches("against baseline ebpf").count(), 2 * 14, "{table}");
    assert_eq!(table.matches("; against shunt ebpf, untracked").count(), 2 * 3, "{table}");
    for wanted in
        ["10000 connections a second; CPU of shunt", "in use; Resident memory", "proxy's own CPU"]
    {
        assert!(table.contains(wanted), "no {wanted:?} in {table}");
    }

    let page = publish(output.path());
    for wanted in ["| Bulk TCP, NodePort ", "×", "Pod churn, 8 links", "kube-proxy.svg"] {
        assert!(page.contains(wanted), "no {wanted:?} in {page}");
    }
    assert!(!page.contains("baseline"), "{page}");
}

/// The performance page that a run in `folder` gives.
fn publish(folder: &Path) -> String {
    let page = folder.join("docs/performance.md");
    std::fs::create_dir(folder.join("docs")).unwrap();
    std::fs::write(&page, "<!-- packets --><!-- /packets -->").unwrap();
    let mut bench = Command::new(env!("CARGO_BIN_EXE_shunt-bench"));
    assert!(bench.args(["publish", "."]).current_dir(folder).status().unwrap().success());
    std::fs::read_to_string(page).unwrap()
}
