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
    let of_both = ["Start", "Restart", "One endpoint", "Rolling", "Connect", "Memory, with", "CPU"];
    let of_shunt = ["Rules", "Rolling update, lag at", "Churn", "Change of another", "Compiling"];
    for (contender, measures) in [
        ("kube-proxy nftables", &of_both[..]),
        ("shunt nftables", &of_both),
        ("shunt nftables", &of_shunt),
        ("shunt nftables", &["Fleet's start, requests", "Fleet's relist, bytes"]),
        ("shunt iptables-nft", &["Worst change beside", "Idle CPU beside", "Idle CPU, children"]),
        ("shunt iptables-legacy", &["Clean-up", "Longest stall of the kernel in a clean-up"]),
    ] {
        for start in measures {
            let is_it = |figure: &Value| {
                figure["contender"] == contender
                    && figure["measure"].as_str().unwrap().starts_with(start)
                    && (figure["rounds"][0] != 0.0 || start.starts_with("Idle"))
            };
            assert!(figures.iter().any(is_it), "no {start} of {contender}");
        }
    }
    assert!(output.path().join("services-mock-api-server-start-to-traffic.svg").exists());

    let mut foreign = results.clone();
    foreign["setting"] = "another machine".into();
    std::fs::write(output.path().join("results.json"), foreign.to_string()).unwrap();
    let merge = bench.arg("--merge").output().unwrap();
    let complaint = String::from_utf8_lossy(&merge.stderr);
    assert!(complaint.contains("cannot merge into a run on another machine"), "{complaint}");
}
