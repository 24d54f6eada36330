use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::config::table::{Config, TABLE};
use crate::config::value::Value;
use crate::testing::seeded;

fn settings(line: &str) -> Settings {
    from_flags(&Vec::from_iter(line.split(' '))).unwrap().settings
}

#[test]
fn gos_spellings_mean_the_same() {
    for spellings in [
        &["--proxy-mode=ipvs", "--proxy-mode IPVS", "--proxy_mode=ipvs", "--proxy_mode ipvs"][..],
        &["--proxy-mode=ebpf", "--proxy-mode=ipvs --proxy-mode=ebpf"],
        &["-v=2", "-v 2", "-v2", "--v=2", "--v 2"],
        &["--masquerade-all", "--masquerade-all=true", "--masquerade-all=1", "--masquerade_all=T"],
        &["--iptables-localhost-nodeports=false", "--iptables-localhost-nodeports=0"],
        &["--oom-score-adj=-5", "--oom-score-adj -5"],
        &[
            "--iptables-sync-period=1h0m0s",
            "--iptables-sync-period=60m",
            "--iptables-sync-period=0.5h30m",
        ],
        &[
            "--nodeport-addresses=10.0.0.0/8,primary",
            "--nodeport-addresses=10.1.2.3/8 --nodeport-addresses=Primary",
        ],
        &["--healthz-bind-address=0.0.0.0:81", "--healthz-port=81"],
        &["--metrics-bind-address=[::]:10249", "--metrics-bind-address=::"],
        &["--healthz-bind-address=", "--healthz-bind-address ", "--healthz-port=0"],
        &[
            "--hostname-override=node_a",
            "--hostname_override Node_A",
            " --hostname-override node_a ",
        ],
    ] {
        let first = settings(spellings[0]);
        assert_ne!(first, settings(""), "{spellings:?}");
        for spelling in spellings {
            assert_eq!(settings(spelling), first, "{spelling}");
        }
    }
}

#[test]
fn gos_durations_are_read() {
    let day = 86_400_000_000;
    for (text, micros) in [
        ("0", 0),
        ("1.5s", 1_500_000),
        ("300ms", 300_000),
        ("2us", 2),
        ("2µs", 2),
        ("48h0m0s", 2 * day),
    ] {
        assert_eq!(Duration::parse(text), Some(Duration::from_micros(micros)), "{text}");
    }
}

#[test]
fn wrong_values_are_refused() {
    for (flag, value) in [
        ("--bind-address", "10.0.0.256"),
        ("--cluster-cidr", "10.0.0.0/33"),
        ("--cluster-cidr", "10.0.0.0"),
        ("--cluster-cidr", "10.0.0.0/8,11.0.0.0/8"),
        ("--nodeport-addresses", "10.0.0.0/8,nope"),
        ("--healthz-bind-address", "0.0.0.0:65536"),
        ("--metrics-bind-address", "127.0.0.1:0"),
        ("--metrics-bind-address", "localhost:10249"),
        ("--iptables-masquerade-bit", "32"),
        ("--iptables-sync-period", "0s"),
        ("--iptables-sync-period", "30"),
        ("--conntrack-udp-timeout", "s"),
        ("--iptables-sync-period", "9999999999h"),
        ("--iptables-min-sync-period", "31s"),
        ("--conntrack-udp-timeout", "-1s"),
        ("--conntrack-min", "-1"),
        ("--oom-score-adj", "1001"),
        ("--pod-bridge-interface", "br0 -j DROP"),
        ("--detect-local-mode", "BridgeInterface"),
        ("--proxy-mode", "kernelspace"),
    ] {
        assert_refused(from_flags(&[flag, value]), &[flag, value]);
    }
    assert!(parse(&["stray"]).is_err());
}

#[test]
fn node_ports_default_to_the_primary_address_on_nftables() {
    for mode in Mode::ALL {
        let addresses = settings(&format!("--proxy-mode={mode}")).policy.node_port_addresses;
        let is_primary = matches!(mode, Mode::Nftables | Mode::Ebpf);
        assert_eq!(addresses, Vec::from_iter(is_primary.then_some(NodePortAddress::Primary)));
    }
}

#[test]
fn an_unknown_gate_is_a_warning() {
    let loaded = from_flags(&["--feature-gates=Warp=true, AllowServiceExternalIPs=false"]).unwrap();
    assert!(loaded.settings.policy.ignore_external_ips);
    assert!(matches!(&loaded.warnings[..], [only] if only.ends_with(": Warp")), "{loaded:?}");
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn whatever_a_setting_takes_it_writes_in_a_form_that_it_reads(
        text in r"[-0-9a-fhmsµ.:/,= \[\]]{0,8}|[0-9]{1,11}(\.[0-9]{1,9})?[hms]|\PC{0,6}",
    ) {
        for setting in TABLE {
            let (mut first, mut second) = (Config::default(), Config::default());
            if (setting.set)(&mut first, &text).is_some() {
                let written = (setting.flag_text)(&(setting.get)(&first)).unwrap();
                (setting.set)(&mut second, &written).unwrap();
                prop_assert_eq!(first, second);
            }
        }
    }
}
