//! Keeps the ejection benchmark working. It asserts that every connection is counted, never how
//! fast it was.

use std::fs;
use std::process::Command;

#[test]
fn a_tiny_run_is_measured_and_published() {
    let folder = tempfile::tempdir().unwrap();
    let bench = |arguments: &str| {
        let mut bench = Command::new(env!("CARGO_BIN_EXE_shunt-bench"));
        let run = bench.args(arguments.split(' ')).current_dir(&folder).output().unwrap();
        assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
    };
    bench("ejection --seconds=1 --mode=nftables --family=ipv6 --no-peer --output=run");
    let results = fs::read_to_string(folder.path().join("run/results.json")).unwrap();
    assert!(results.contains(r#""size":200"#), "{results}");

    let page = folder.path().join("docs/performance.md");
    fs::create_dir(folder.path().join("docs")).unwrap();
    fs::write(&page, "<!-- ejection --><!-- /ejection -->").unwrap();
    let readme = folder.path().join("README.md");
    fs::copy(&page, &readme).unwrap();
    bench("publish run");
    assert!(fs::read_to_string(readme).unwrap().contains("is silent, shunt fails"));
    let page = fs::read_to_string(page).unwrap();
    assert!(page.contains("| shunt nftables, IPv6 |") && page.contains("Delayed"), "{page}");
}
