//! The commands that need no running shunt, through the real binary.

use std::io::Write;
use std::process::{Command, Output, Stdio};

const OBJECTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/doctor/trial.yaml");

/// In a network namespace of its own, so that no slip can reach the machine's rules.
fn isolated(program: &str, arguments: &str) -> Command {
    let mut command = Command::new("unshare");
    command.args(["--net", program]).args(arguments.split_whitespace());
    command
}

fn shunt(arguments: &str) -> Command {
    let mut command = isolated(env!("CARGO_BIN_EXE_shunt"), arguments);
    command.args([
        "--manifests",
        OBJECTS,
        "--hostname-override=trial",
        "--conntrack-max-per-core=0",
    ]);
    command
}

fn printed(arguments: &str) -> String {
    let Output { status, stdout, stderr } = shunt(arguments).output().unwrap();
    assert!(status.success(), "{arguments}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

#[test]
fn bad_input_gets_one_line_that_names_the_cause() {
    for (arguments, cause) in [
        ("explain fd00::1:30080", "an IPv6 address with a port needs brackets"),
        ("explain 10.96.0.256", "is not an IP address"),
        ("explain web:0", "the port is not from 1 to 65535"),
        ("explain 10.96.0.1:0", "the port is not from 1 to 65535"),
        ("explain 10.96.0.1:65536", "the port is not from 1 to 65535"),
        ("explain 10.96.0.256:80", "is not an IP address"),
        ("explain 10.96.0.1:53/udp", "--protocol"),
        ("explain http://10.96.0.1:80", "without a scheme"),
        ("explain www.example.org", "NAME.NAMESPACE"),
        ("explain web.shop -n other", "--namespace says \"other\""),
        ("explain 10.96.0.1:80 --from fd00::1", "not of one IP family"),
        ("explain 10.96.0.1:80 --from me", "'me' for '--from <IP>'"),
        ("explain 10.96.0.1:80 --protocol icmp", "is not TCP, UDP or SCTP"),
        ("explain web --probe", "--probe runs on a node"),
        ("explain", "<TARGET>"),
        ("top", "only a running shunt sees traffic"),
        ("top --sort size", "possible values: connections, open"),
        ("flows --client web", "give an IP address"),
        ("flows --limit 0", "0 is not in 1..=50000"),
        ("flows --follow --slow", "cannot be used with"),
        ("services -o xml", "possible values: text, json"),
        ("render --family 5", "is not IPv4 or IPv6"),
        ("render --proxy-mode userspace", "\"userspace\" for --proxy-mode"),
        ("expalin", "'explain'"),
        ("--no-such-flag", "'--no-such-flag'"),
    ] {
        let output = shunt(arguments).output().unwrap();
        let error = String::from_utf8(output.stderr).unwrap();
        assert_eq!(
            (output.status.code(), error.lines().count()),
            (Some(1), 1),
            "{arguments}: {error}"
        );
        assert!(error.contains(cause), "{arguments}: {error}");
    }
}

#[test]
fn explain_takes_a_service_by_any_of_its_names() {
    let whole = printed("explain default/trial --protocol tcp");
    assert_eq!(whole.matches(" of default/trial:served").count(), 3, "{whole}");
    for target in [
        "trial --protocol tcp",
        "trial -n default --protocol tcp",
        "trial.default:80",
        "default/trial:served",
        "Trial.Default.svc.cluster.local.:80",
    ] {
        assert_eq!(printed(&format!("explain {target}")), whole, "{target}");
    }
}

#[test]
fn explain_takes_a_bare_address() {
    for (address, is_well, words) in [
        ("192.0.2.1", false, &["192.0.2.1:53/udp is the", "192.0.2.1:80/tcp is the"][..]),
        ("192.0.2.1 -o json", false, &[r#""address": "192.0.2.1""#, r#""frontends""#]),
        ("203.0.113.1", true, &["30080/tcp is the IPv4 NodePort"]),
        ("198.51.100.1", false, &["No Service has", "is an endpoint of Service default/trial"]),
        ("[fd00::1]", false, &["No Service has fd00::1 on"]),
        ("fd00::1:80", false, &["with a port, write [fd00::1]:80"]),
    ] {
        let output = shunt(&format!("explain {address}")).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert_eq!(output.status.success(), is_well, "{text}");
        assert!(words.iter().all(|words| text.contains(words)), "{text}");
    }
}

#[test]
fn a_pod_never_silently_counts_as_an_outside_client() {
    const NOTE: &str = "a pod counts as an outside client";
    for from in ["pod", "198.51.100.9"] {
        let explain = format!("explain 203.0.113.1:30080 --from {from}");
        assert!(printed(&explain).contains(NOTE));
        assert!(printed(&format!("{explain} -o json")).contains(NOTE));
        assert!(!printed(&format!("{explain} --cluster-cidr 198.51.100.0/24")).contains(NOTE));
    }
}

#[test]
fn a_closed_pipe_is_no_error() {
    for arguments in [
        "render",
        "services --protocol tcp -o json",
        "explain 192.0.2.1:80",
        "completions zsh",
        "--help",
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = shunt(arguments).stdout(writer).output().unwrap();
        assert_eq!(
            (output.status.code(), &*String::from_utf8_lossy(&output.stderr)),
            (Some(0), ""),
            "{arguments}"
        );
    }
}

#[test]
fn the_modes_own_tools_accept_what_is_rendered() {
    for (arguments, tool, options) in [
        ("--proxy-mode iptables", "iptables-nft-restore", "--test"),
        ("--proxy-mode iptables", "iptables-legacy-restore", "--test"),
        ("--proxy-mode iptables --family ipv6", "ip6tables-restore", "--test"),
        ("--proxy-mode nftables", "nft", "-c -f -"),
    ] {
        let rules = printed(&format!("render {arguments}"));
        assert_eq!(rules.contains("192.0.2.1"), !arguments.contains("ipv6"), "{rules}");
        let mut tool = isolated(tool, options).stdin(Stdio::piped()).spawn().unwrap();
        tool.stdin.take().unwrap().write_all(rules.as_bytes()).unwrap();
        assert!(tool.wait().unwrap().success(), "{arguments}");
    }
}

#[test]
fn rendering_is_stable_in_every_mode() {
    for mode in ["iptables", "ipvs", "nftables", "ebpf"] {
        let [first, second] = [(); 2].map(|()| printed(&format!("render --proxy-mode {mode}")));
        assert!(first.contains("192.0.2.1") && first == second, "{mode}: {first}");
    }
}

#[test]
fn every_help_has_examples_and_completions_name_the_commands() {
    let commands = ["explain", "services", "top", "flows", "render", "doctor", "completions"];
    for command in commands.iter().chain(&[""]) {
        let help = printed(&format!("{command} --help"));
        let (_, examples) = help.split_once("\nExample").unwrap_or_else(|| panic!("{help}"));
        assert!(examples.contains(&format!("shunt {command}")), "{help}");
    }
    for shell in ["bash", "zsh", "fish"] {
        let script = printed(&format!("completions {shell}"));
        assert!(
            commands.iter().chain(&["proxy-mode"]).all(|word| script.contains(word)),
            "{shell}"
        );
    }
}
