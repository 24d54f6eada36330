//! Keeps the harness working. It asserts that each figure is taken, never how large it is.

use std::process::Command;

use serde_json::Value;

#[test]
fn a_tiny_run_takes_every_measure_of_shunt_and_kube_proxy() {
    let output = tempfile::tempdir().unwrap();
    let mut bench = Command::new(env!("CARGO_BIN_EXE_shunt-bench"));
    let run = bench.arg("--tiny").arg("--output").arg(output.path()).output().unwrap();
    assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));

    let results = std::fs::read(output.path().join("results.json")).unwrap();
    let results: Value = serde_json::from_slice(&results).unwrap();
    let figures = results["figures"].as_array().unwrap();
    assert!(
        figures.iter().all(|figure| figure["unfinished"] == false && figure["rounds"][0].is_f64())
    );
    for contender in ["shunt nftables", "kube-proxy nftables"] {
        for start in
            ["Start", "Restart", "One endpoint", "Rolling", "Connect", "Peak", "Idle", "CPU"]
        {
            let is_it = |figure: &Value| {
                figure["contender"] == contender
                    && figure["measure"].as_str().unwrap().starts_with(start)
            };
            assert!(figures.iter().any(is_it), "no {start} of {contender}");
        }
    }
    assert!(output.path().join("services-start-to-traffic.svg").exists());

    let mut foreign = results.clone();
    foreign["setting"] = "another machine".into();
    std::fs::write(output.path().join("results.json"), foreign.to_string()).unwrap();
    let merge = bench.arg("--merge").output().unwrap();
    let complaint = String::from_utf8_lossy(&merge.stderr);
    assert!(complaint.contains("cannot merge into a run on another machine"), "{complaint}");
}
