//! The mode against a real kernel with IPVS. One test boots the guest and runs the others there.

use std::io::Write;
use std::process::{Command, Stdio};

use itertools::Itertools;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::*;
use crate::testing::{in_new_network, seeded};

#[test]
fn the_ignored_tests_pass_in_the_guest() {
    let tests = std::env::current_exe().unwrap();
    let guest = tests.ancestors().nth(2).unwrap().join("shunt-guest");
    assert!(guest.exists(), "build the guest's runner first: cargo build --workspace --bins");
    let module = module_path!().trim_start_matches("shunt::");
    // One more test shares the boot. It needs a kernel that has not loaded `nfnetlink_log`.
    let script = r#"
        mkdir -p /run/modprobe.d
        echo 'install nfnetlink_log /bin/false' > /run/modprobe.d/no-log.conf
        "$0" --ignored dataplane::log_support
        rm /run/modprobe.d/no-log.conf
        "$0" --ignored "$1""#;
    let output =
        Command::new(guest).args(["sh", "-ec", script]).arg(tests).arg(module).output().unwrap();
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && !report.contains("running 0 tests"), "{report}");
}

fn run(line: &str) -> String {
    let output = Command::new("sh").args(["-ec", line]).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn on_a_node(test: impl FnOnce() + Send) {
    in_new_network(|| {
        run("ip link set lo up");
        test();
    });
}

fn started(plan: &Plan, settings: &DataplaneSettings) -> Box<dyn Dataplane> {
    let mut dataplane = open(settings).unwrap();
    dataplane.reconcile(plan).unwrap();
    dataplane
}

fn saved_servers() -> Vec<String> {
    let has_address = |line: &&str| !line.contains(" -f ");
    run("ipvsadm --save -n").lines().filter(has_address).map(String::from).sorted().collect()
}

#[test]
#[ignore = "runs in the guest"]
fn changes_one_by_one_leave_nothing_for_a_full_sync_to_write() {
    on_a_node(|| {
        let settings = DataplaneSettings::default();
        let mut runner = TestRunner::new(seeded(1));
        let mut random = || any_crowded_plan().new_tree(&mut runner).unwrap().current();
        let plans = [every_kind(), random(), random(), random(), random(), plan_of([])];
        let mut dataplane = started(&plans[0], &settings);
        for (old, new) in plans.iter().tuple_windows() {
            dataplane.apply(&Change::between(old, new), new).unwrap();
            assert_eq!(IpvsSockets::open().unwrap().read(|_| true).unwrap(), full_state(new));
        }
        assert_eq!(open(&settings).unwrap().drift(&plans[5]).unwrap(), Drift::default());
    });
}

#[test]
#[ignore = "runs in the guest"]
fn a_restart_finds_no_difference_and_each_tampering_is_found_and_repaired() {
    on_a_node(|| {
        let (plan, settings) = (every_kind(), DataplaneSettings::default());
        drop(started(&plan, &settings));
        let mut dataplane = open(&settings).unwrap();
        assert_eq!(dataplane.drift(&plan).unwrap(), Drift::default());

        let tamperings = [
            ("ipvsadm -D -u 10.96.0.2:80", "add virtual server 10.96.0.2:80/udp"),
            ("ipvsadm -d -t [fd00:60::1]:80 -r [fd00:f4::2]:8080", "add destination [fd00:f4::2]"),
            ("ipvsadm -e -t 10.96.0.1:80 -r 10.244.0.2:8080 -m -w 7", "restore destination"),
            ("ipvsadm -E -t 10.96.0.6:80 -s rr", "set the options of virtual server 10.96.0.6"),
            ("ipvsadm -D -f 12371 -6", "create IPv6 virtual server for replies"),
            ("ipset del SHUNT-4-SERVERS 10.1.0.1,tcp:30001", "to ipset SHUNT-4-SERVERS"),
            ("ip address del fd00:60::1/128 dev kube-ipvs0", "add address fd00:60::1"),
            ("ip route del local 10.200.0.1 table 21320", "add the steering route of 10.200.0.1"),
            ("ip -6 rule del priority 5", "create IPv6 routing rule"),
            ("iptables -t mangle -D SHUNT-IPVS-GUARD 1", "SHUNT-IPVS-GUARD"),
            ("ip link del kube-ipvs0", "create dummy link"),
        ];
        for (tampering, finding) in tamperings {
            run(tampering);
            let drift = dataplane.drift(&plan).unwrap();
            assert!(drift.examples.iter().any(|it| it.contains(finding)), "{tampering}: {drift:?}");
            // The iptables tables are slow to read here, so the rule waits for the last repair.
            let mut sockets = IpvsSockets::open().unwrap();
            let edits = Edits::between(&sockets.read(|_| true).unwrap(), &full_state(&plan));
            sockets.write(&edits.iter().cloned().collect_vec()).unwrap();
        }
        run("ipvsadm --clear; ipset flush");
        dataplane.reconcile(&plan).unwrap();
        assert_eq!(dataplane.drift(&plan).unwrap(), Drift::default());
    });
}

#[test]
#[ignore = "runs in the guest"]
fn ipvsadm_restores_from_render_what_the_mode_writes() {
    on_a_node(|| {
        let (plan, mut settings) = (every_kind(), DataplaneSettings::default());
        settings.ipvs.scheduler = "mh".into();
        let mut sockets = tuning::load("mh").unwrap();
        sockets
            .write(
                &Edits::between(&State::default(), &compile::full_state(&plan, &settings))
                    .before_rules,
            )
            .unwrap();
        let written = saved_servers();
        assert!(written.len() > plan.routes.len());

        run("ipvsadm --clear");
        let mut restore = Command::new("ipvsadm").arg("-R").stdin(Stdio::piped()).spawn().unwrap();
        restore.stdin.take().unwrap().write_all(render(&plan, &settings, None).as_bytes()).unwrap();
        assert!(restore.wait().unwrap().success());
        assert_eq!(saved_servers(), written);
    });
}

#[test]
#[ignore = "runs in the guest"]
fn every_scheduler_of_the_kernel_is_found_and_a_missing_one_is_named() {
    on_a_node(|| {
        for scheduler in "rr wrr lc wlc sh dh sed nq mh fo ovf".split(' ') {
            tuning::load(scheduler).unwrap().require(scheduler).unwrap();
        }
        let mut sockets = tuning::load("best").unwrap();
        let error = sockets.require("best").unwrap_err().to_string();
        assert!(error.contains("module ip_vs_best"), "{error}");
        assert_eq!(sockets.list_servers().unwrap(), []);
    });
}

#[test]
#[ignore = "runs in the guest"]
fn the_locality_schedulers_load_while_pods_come_and_go() {
    let loader = std::thread::spawn(|| {
        for scheduler in ["lblc", "lblcr"] {
            on_a_node(|| tuning::load(scheduler).unwrap().require(scheduler).unwrap());
        }
    });
    // A deadlock stops this loop too, and the guest runs out of time.
    for _ in (0..1000).take_while(|_| !loader.is_finished()) {
        in_new_network(|| {});
    }
    loader.join().unwrap();
}
