//! Loops over the table, so that a new flag is tested from the start.

use itertools::iproduct;

use super::*;
use crate::config::flags;
use crate::config::table::Setting;

/// A valid value other than the default.
fn unusual(flag: &str, setting: &Setting) -> &'static str {
    match (flag, setting.hint, setting.default) {
        ("proxy-mode", ..) => "ebpf",
        ("detect-local-mode", ..) => "NodeCIDR",
        ("ipvs-scheduler", ..) => "mh",
        ("scheduler", ..) => "source-hash",
        ("forwarding", ..) => "direct",
        ("ebpf-xdp-links", ..) => "eth0,eth1",
        ("logging-format", ..) => "json",
        ("kube-api-content-type", ..) => "application/json",
        ("feature-gates", ..) => "AllowServiceExternalIPs=false",
        ("vmodule", ..) => "proxier=4,cache*=2",
        (_, "BOOL", "true") => "false",
        (_, "BOOL", _) => "true",
        (_, "DURATION", _) => "7.25s",
        (_, "NUMBER", _) => "7",
        (_, "SIZE", _) => "2Ki",
        (_, "IP", _) => "fd00::7",
        (_, "IP:PORT", _) => "[fd00::7]:77",
        (_, "LIST" | "CIDR[,CIDR]", _) => "10.7.0.0/16,fd00:7::/64",
        // Text that YAML would take for a number, were it not quoted.
        _ => "0700",
    }
}

/// Every flag but `--config`, with an unusual value, after each set of flags that it may need.
fn cases() -> impl Iterator<Item = (&'static str, Vec<String>, Vec<String>)> {
    let contexts: [&[&str]; 5] = [
        &[],
        &["--proxy-mode=ipvs", "--logging-format=json"],
        &["--proxy-mode=nftables", "--manifests=m"],
        &["--proxy-mode=ebpf", "--detect-local-mode=BridgeInterface", "--pod-bridge-interface=b"],
        &["--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=p"],
    ];
    let flags = flags::all().filter(|(flag, _)| *flag != "config");
    iproduct!(flags, contexts).filter_map(|((flag, setting), context)| {
        let without = Vec::from_iter(context.iter().map(|flag| flag.to_string()));
        let given = format!("--{flag}={}", unusual(flag, setting));
        let with = [without.clone(), vec![given.clone()]].concat();
        (!without.contains(&given)).then_some((flag, without, with))
    })
}

#[test]
fn each_takes_its_own_default() {
    let plain = from_flags(&[""]).unwrap();
    for (flag, setting) in flags::all() {
        let loaded = from_flags(&[format!("--{flag}={}", setting.default)]).unwrap();
        assert_eq!((&loaded.settings, &loaded.action), (&plain.settings, &RunMode::Run), "{flag}");
    }
}

#[test]
fn the_tables_defaults_are_those_that_other_tests_assume() {
    let settings = from_flags(&["--hostname-override=a"]).unwrap().settings;
    let policy = Policy { localhost_node_ports: true, ..Policy::default() };
    let node_name = "a".into();
    assert_eq!(
        settings,
        Settings { node_name, policy, oom_score_adj: -999, ..Settings::default() }
    );
}

#[test]
fn each_changes_something_or_says_once_why_not() {
    for (flag, without, with) in cases() {
        let (before, after) = (from_flags(&without).unwrap(), from_flags(&with).unwrap());
        let changed = (before.settings, before.action) != (after.settings, after.action);
        let prefix = format!("--{flag} has no effect: ");
        let warnings = after.warnings.iter().filter(|warning| warning.starts_with(&prefix)).count();
        assert!(warnings == 1 || (changed && warnings == 0), "{with:?}: {:?}", after.warnings);
    }
}

#[test]
fn each_survives_being_written_and_read() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let edges = ["--healthz-bind-address=", "--oom-score-adj=0", "--iptables-masquerade-bit=0"];
    let edges = edges.map(|edge| vec![edge.to_owned()]);
    for arguments in cases().map(|(.., with)| with).chain(edges) {
        let written = from_flags(&arguments).unwrap();
        written.write_config(file.path()).unwrap();
        let mut again = vec![format!("--config={}", file.path().display())];
        // It has no field.
        again.extend(arguments.iter().filter(|flag| flag.starts_with("--master=")).cloned());
        let read = from_flags(&again).unwrap();
        assert_eq!(read.settings, written.settings, "{arguments:?}");
        assert_eq!(read.effective, written.effective, "{arguments:?}");
    }
}

#[test]
fn beside_a_config_file_each_applies_or_says_that_it_does_not() {
    let plain = from_fields("", &[]).unwrap();
    for (flag, setting) in flags::all().filter(|(flag, _)| *flag != "config") {
        let loaded = from_fields("", &[&format!("--{flag}={}", unusual(flag, setting))]).unwrap();
        let changed = (&loaded.settings, &loaded.action) != (&plain.settings, &plain.action);
        if setting.overrides_file {
            assert!(changed || loaded.warnings.len() == 1, "{flag}");
        } else {
            assert!(!changed, "{flag}");
            let warning = format!("--{flag} has no effect: the file of --config replaces it");
            assert_eq!(loaded.warnings, [warning]);
        }
    }
}

#[test]
fn each_refuses_nonsense_by_name_and_says_what_it_takes() {
    for (flag, setting) in flags::all().filter(|(_, it)| !["TEXT", "PATH"].contains(&it.hint)) {
        let allowed = (setting.allowed)();
        let refusal = from_flags(&[format!("--{flag}=no such")]);
        assert_refused(refusal, &[&format!("--{flag}"), "no such", &allowed]);
        for field in flags::rows(flag).filter_map(|row| row.field) {
            let nested = field
                .rsplit('.')
                .fold("no such".into(), |inner: String, name| format!("{{{name}: {inner}}}"));
            let fields = &nested[1..nested.len() - 1];
            assert_refused(from_fields(fields, &[]), &[field, "no such", &allowed]);
        }
    }
}
