//! Keeps the benchmark of a node's cost working. It fails by itself if packets take another path.

use std::fs;
use std::process::Command;

#[test]
fn a_tiny_run_is_measured_and_published() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("docs")).unwrap();
    let page = folder.path().join("docs/performance.md");
    fs::write(&page, "<!-- node-cost --><!-- /node-cost -->").unwrap();
    // In many rounds, since a young lab's own changes end the leases once or twice.
    let tiny = "node-cost --family=ipv6 --rounds=100 --flows=200 --output=run \
                --contender=nat-in-xdp,direct-in-xdp,bare-rewrite";
    for arguments in [tiny, "publish run"] {
        let mut bench = Command::new(env!("CARGO_BIN_EXE_shunt-bench"));
        let run = bench.args(arguments.split(' ')).current_dir(&folder).output().unwrap();
        assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
    }
    let page = fs::read_to_string(page).unwrap();
    assert_eq!(page.matches(" ns ").count(), 9, "{page}");
}
