use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

const FIELDS: &str = "\
mode: ipvs
clusterCIDR: 10.244.0.0/16,fd00::/56
ipvs:
  scheduler: lc
  syncPeriod: 1m0s
  excludeCIDRs:
  - 192.0.2.0/24
";

#[test]
fn files_as_people_save_them_load_as_the_clean_one() {
    let clean = format!("{HEADER}{FIELDS}");
    let expected = from_text(&clean, &[]).unwrap();
    assert_eq!(expected.settings.pacing.sync_period, Duration::from_secs(60));
    assert_eq!(expected.settings.dataplane.ipvs.exclude_cidrs, ["192.0.2.0/24".parse().unwrap()]);
    for variant in [
        clean.replace('\n', "\r\n"),
        format!("\u{feff}{clean}"),
        format!("\u{feff}# the proxy\r\n---\r\n{}", clean.replace('\n', "  # why\r\n\r\n")),
        clean.replace('\n', " \t\n").replace(": ", ":   "),
        clean.replace("mode: ipvs", "mode: ' IPVS '").replace("lc", "LC").replace(',', ", "),
        clean.trim_end().into(),
        format!("{clean}---\n"),
        format!("{:#}", expected.effective).replace("  ", "\t"),
    ] {
        let loaded = from_text(&variant, &[]).expect(&variant);
        assert_eq!((loaded.settings, loaded.warnings), (expected.settings.clone(), vec![]));
    }
}

#[test]
fn zero_and_null_select_the_default() {
    let zeros = "
mode: ''
healthzBindAddress: ''
configSyncPeriod: 0s
oomScoreAdj: null
clientConnection: {burst: 0, qps: 0, contentType: ''}
iptables: {syncPeriod: 0s, masqueradeBit: null, localhostNodePorts: null}
conntrack: {maxPerCore: null, tcpCloseWaitTimeout: null}
logging: {flushFrequency: 0}
ipvs:
";
    let (loaded, plain) = (from_fields(zeros, &[]).unwrap(), from_flags(&[""]).unwrap());
    assert_eq!((loaded.effective, loaded.warnings), (plain.effective, vec![]));
}

#[test]
fn where_kube_proxy_takes_a_zero_literally_so_does_shunt() {
    let zeros = "
oomScoreAdj: 0
iptables: {masqueradeBit: 0, localhostNodePorts: false}
conntrack: {maxPerCore: 0, min: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
";
    let Settings { oom_score_adj, dataplane, policy, conntrack, .. } =
        from_fields(zeros, &[]).unwrap().settings;
    assert_eq!((oom_score_adj, dataplane.mark, policy.localhost_node_ports), (0, 1, false));
    assert_eq!((conntrack.max_per_core, conntrack.min), (0, 0));
    assert!((conntrack.tcp_established_timeout + conntrack.tcp_close_wait_timeout).is_zero());
}

#[test]
fn each_mode_reads_its_own_section() {
    let sections = "
iptables: {syncPeriod: 1s, masqueradeBit: 1, masqueradeAll: true}
nftables: {syncPeriod: 2s, masqueradeBit: 2}
ipvs: {syncPeriod: 3s}
";
    for (mode, expected, idle) in [
        ("iptables", (1, 2, true), "nftables.syncPeriod"),
        ("ipvs", (3, 2, true), "iptables.syncPeriod"),
        ("nftables", (2, 4, false), "iptables.masqueradeAll"),
        ("ebpf", (2, 4, false), "ipvs.syncPeriod"),
    ] {
        let LoadedConfig { settings, warnings, .. } =
            from_fields(&format!("mode: {mode}{sections}"), &[]).unwrap();
        let period = settings.pacing.sync_period.as_secs();
        assert_eq!((period, settings.dataplane.mark, settings.policy.masquerade_all), expected);
        assert!(warnings.iter().any(|warning| warning.starts_with(idle)), "{mode}: {warnings:?}");
    }
}

#[test]
fn the_node_name_the_log_flags_and_our_own_flags_win_over_the_file() {
    let fields = "mode: ebpf\nhostnameOverride: filed\nlogging: {verbosity: 1, format: json}";
    let flags = ["--hostname-override=Given", "-v=4", "--manifests=m", "--ebpf-pin-root=/pins"];
    let settings = from_fields(fields, &flags).unwrap().settings;
    assert_eq!(settings.node_name, "given");
    assert_eq!((settings.logging.verbosity, settings.logging.format), (4, LogFormat::Json));
    assert_eq!(settings.source.manifests, Some("m".into()));
    assert_eq!(settings.dataplane.ebpf.pin_root.to_str(), Some("/pins"));
    assert_eq!(from_fields(fields, &["--hostname-override="]).unwrap().settings.node_name, "filed");
}

#[test]
fn an_ipv6_bind_address_moves_the_default_servers() {
    let servers = from_fields("bindAddress: '::'", &[]).unwrap().settings.servers;
    assert_eq!(servers.healthz, "[::]:10256".parse().ok());
    assert_eq!(servers.metrics, "[::1]:10249".parse().ok());
}

#[test]
fn an_unknown_field_is_a_warning_that_names_it() {
    let loaded = from_fields("mode: ipvs\nipvs: {strictArp: true}\nturbo: {on: 1}", &[]).unwrap();
    assert_eq!(loaded.settings.mode, Mode::Ipvs);
    let unknown = |field| format!("the config file has an unknown field {field:?}");
    assert_eq!(loaded.warnings, ["ipvs.strictArp", "turbo"].map(unknown));
}

#[test]
fn a_file_of_the_wrong_shape_is_refused() {
    assert_refused(from_text("", &[]), &["KubeProxyConfiguration"]);
    assert_refused(from_text(&HEADER.replace("KubeProxy", "Kubelet"), &[]), &["kind", "Kubelet"]);
    assert_refused(from_fields("ipvs: 3", &[]), &["ipvs", "section"]);
    assert_refused(from_fields("mode: [ipvs]", &[]), &["mode", "nftables"]);
    assert_refused(from_fields("mode: ipvs\nmode: ebpf", &[]), &["mode", "line 4"]);
    assert_refused(from_fields("mode: 'ipvs", &[]), &["line 3"]);
    assert_refused(from_fields(&format!("a: {}", "[".repeat(10_000)), &[]), &["config file"]);
    assert_refused(from_fields(&"#".repeat(2 << 20), &[]), &["limit"]);
    assert_refused(from_flags(&["--config=/no/such/file"]), &["/no/such/file"]);
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_damaged_file_loads_or_is_refused_in_one_line(
        at in 0..FIELDS.len(),
        damage in r#"[\[\]{}:&*!|>'"\n -]{0,4}|\PC{0,4}"#,
    ) {
        if let Err(error) = from_fields(&format!("{}{damage}{}", &FIELDS[..at], &FIELDS[at..]), &[]) {
            assert_refused(Err(error), &["config file"]);
        }
    }
}

#[test]
fn a_huge_value_or_name_is_quoted_in_part() {
    let huge = "x".repeat(100_000);
    for field in ["mode", "iptables", "clusterCIDR"] {
        let error = format!("{:#}", from_fields(&format!("{field}: {huge}"), &[]).unwrap_err());
        assert!(error.len() < 600 && error.contains(&format!("for {field}: ")), "{error:.700}");
    }
    let names = format!("? {huge}\n: 1\nfeatureGates:\n  ? {huge}\n  : true");
    let warnings = from_fields(&names, &[]).unwrap().warnings;
    assert!(warnings.len() == 2 && warnings.iter().all(|warning| warning.len() < 500));
}

#[test]
fn outside_ipvs_mode_an_ipvs_scheduler_maps_to_the_nearest() {
    for (fields, expected) in [
        ("mode: nftables\nipvs: {scheduler: ''}", "default"),
        ("mode: nftables\nipvs: {scheduler: rr}", "round-robin"),
        ("mode: ebpf\nipvs: {scheduler: WLC}", "least-connections"),
        ("mode: iptables\nipvs: {scheduler: sh}", "source-hash"),
        ("mode: ebpf\nipvs: {scheduler: mh}", "flow-hash"),
        ("mode: ebpf\nipvs: {scheduler: fo}", "default"),
        ("mode: ebpf\nipvs: {scheduler: mh}\nshunt: {scheduler: Random}", "random"),
        ("mode: ipvs\nipvs: {scheduler: sed}", "default"),
    ] {
        let policy = from_fields(fields, &[]).unwrap().settings.policy;
        assert_eq!(policy.scheduler.to_string(), expected, "{fields}");
    }
}
