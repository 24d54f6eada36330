//! kube-proxy's flags, as the real one lists them, and what they do to the process and the node.

use std::fs;
use std::process::Output;

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde_json::Value;
use shunt_lab::{Family, Lab, Launch, Mode, Program, Scenario, Source, scenario};

pub fn all() -> Vec<Scenario> {
    let once = |it: Scenario| it.modes(&[Mode::Nftables]);
    [
        once(scenario!(every_flag_of_kube_proxy_is_taken_with_its_default)),
        once(scenario!(each_proxy_reads_the_config_that_the_other_writes)),
        once(scenario!(a_wrong_flag_exits_1_before_the_kernel_is_touched)),
        once(scenario!(version_prints_and_exits)),
        once(scenario!(logs_can_be_json_and_split)),
        once(scenario!(a_start_sets_conntrack_timeouts_and_the_oom_score)),
        scenario!(after_init_only_a_run_needs_only_net_admin)
            .modes(&[Mode::Iptables, Mode::Nftables]),
    ]
    .map(|it| it.family(Family::V4).source(Source::Manifests).unstarted().shunt_only())
    .into()
}

fn run(lab: &Lab, program: Program, arguments: &[impl AsRef<str>]) -> Result<Output> {
    let mut command = lab.proxy.bare_command(&lab.launch().program(program))?;
    command.args(arguments.iter().map(AsRef::as_ref));
    lab.node_a.output(command)
}

/// Standard output and standard error of a run that must succeed.
fn printed(output: Output) -> Result<(String, String)> {
    let (out, err) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
    ensure!(output.status.success(), "{}: {err}", output.status);
    Ok((out, err))
}

fn init_only(lab: &Lab, flags: &[&str]) -> Result<(String, String)> {
    let launch = lab.launch().flags([&["--init-only"], flags].concat());
    printed(lab.node_a.output(lab.proxy.command(&launch)?)?)
}

fn conntrack(lab: &Lab, name: &str) -> Result<String> {
    lab.node_a.sysctl(&format!("net/netfilter/nf_conntrack_{name}"))
}

/// A line of `--help` that begins a flag's entry, as that flag with its default.
fn with_default(line: &str) -> Option<String> {
    let entry = line.strip_prefix("      --").or(line.strip_prefix("  -v, --"))?;
    let (name, rest) = entry.split_once(' ')?;
    let default = match (rest.rsplit_once("(default "), rest.split(' ').next()?) {
        (Some((_, default)), _) => default.trim_end_matches(')').trim_matches('"'),
        (None, "" | "version[=true]") => "false",
        (None, "duration" | "Level" | "quantity") => "0",
        (None, _) => "",
    };
    Some(format!("--{name}={default}"))
}

fn every_flag_of_kube_proxy_is_taken_with_its_default(lab: &Lab) -> Result<()> {
    let (help, _) = printed(run(lab, Program::KubeProxy, &["--help"])?)?;
    let mut flags = help.lines().filter_map(with_default).collect_vec();
    ensure!(flags.len() >= 56, "with --help, kube-proxy has 57 flags: {flags:?}");
    let (our_help, _) = printed(run(lab, Program::Shunt, &["--help"])?)?;
    for (name, _) in flags.iter().filter_map(|flag| flag.split_once('=')) {
        ensure!(our_help.contains(name), "--help lacks {name}");
    }
    let file = lab.folder().join("written.conf");
    flags.push(format!("--write-config-to={}", file.display()));
    let (_, log) = printed(run(lab, Program::Shunt, &flags)?)?;
    ensure!(log.matches("--profiling has no effect: ").count() == 1, "{log}");
    ensure!(fs::read_to_string(file)?.contains("mode: iptables"));
    Ok(())
}

fn each_proxy_reads_the_config_that_the_other_writes(lab: &Lab) -> Result<()> {
    let write = |program, name: &str, flags: &[&str]| {
        let file = lab.folder().join(name).display().to_string();
        let arguments = [flags, &["--write-config-to", &file]].concat();
        let (_, log) = printed(run(lab, program, &arguments)?)?;
        ensure!(!log.contains("unknown field"), "{log}");
        let config: Value = serde_saphyr::from_str(&fs::read_to_string(&file)?)?;
        Ok((file, config))
    };
    let flags = [
        "--proxy-mode=ipvs",
        "--ipvs-scheduler=lc",
        "--ipvs-min-sync-period=1.5s",
        "--ipvs-exclude-cidrs=192.0.2.0/24",
        "--cluster-cidr=10.0.0.0/8,fd00::/48",
        "--metrics-bind-address=[::]:9000",
        "--conntrack-max-per-core=0",
        "--masquerade-all",
    ];
    let (ours, _) = write(Program::Shunt, "ours", &flags)?;
    let (theirs, from_flags) = write(Program::KubeProxy, "theirs", &flags)?;
    let (_, from_ours) = write(Program::KubeProxy, "1", &["--config", &ours])?;
    let (_, from_theirs) = write(Program::Shunt, "2", &["--config", &theirs])?;
    for field in [
        "/mode",
        "/ipvs",
        "/clusterCIDR",
        "/metricsBindAddress",
        "/conntrack",
        "/iptables/masqueradeAll",
    ] {
        let values = [&from_flags, &from_ours, &from_theirs].map(|config| config.pointer(field));
        ensure!(values[0].is_some() && values.iter().all_equal(), "{field}: {values:?}");
    }
    Ok(())
}

fn a_wrong_flag_exits_1_before_the_kernel_is_touched(lab: &Lab) -> Result<()> {
    let before = conntrack(lab, "tcp_timeout_established")?;
    for flag in ["--cluster-cidr=10.0.0.0/33", "--healthz-bind-address=0.0.0.0:70000", "--no-such"]
    {
        let output = lab.node_a.output(lab.proxy.command(&lab.launch().flags([flag]))?)?;
        let error = String::from_utf8(output.stderr)?;
        ensure!(output.status.code() == Some(1), "{flag}: {}", output.status);
        ensure!(flag.split('=').all(|part| error.contains(part)), "{flag}: {error}");
    }
    ensure!(conntrack(lab, "tcp_timeout_established")? == before);
    ensure!(lab.node_a.run("nft list ruleset")?.is_empty());
    Ok(())
}

fn version_prints_and_exits(lab: &Lab) -> Result<()> {
    for flag in ["--version", "--version=raw"] {
        let (out, _) = printed(run(lab, Program::Shunt, &[flag, "--conntrack-max-per-core=0"])?)?;
        ensure!(out == concat!("shunt v", env!("CARGO_PKG_VERSION"), "\n"), "{out}");
    }
    Ok(())
}

fn logs_can_be_json_and_split(lab: &Lab) -> Result<()> {
    let flags = ["--logging-format=json", "--log-json-split-stream", "--profiling"];
    let (out, err) = init_only(lab, &flags)?;
    for (stream, level) in [(out, "INFO"), (err, "WARN")] {
        let records: Vec<Value> = stream.lines().map(serde_json::from_str).try_collect()?;
        let is_right = |record: &Value| record["level"] == level && record["message"].is_string();
        ensure!(!records.is_empty() && records.iter().all(is_right), "{stream}");
    }
    let (out, err) = init_only(lab, &["--feature-gates=Two\nLines=true"])?;
    ensure!(out.is_empty() && err.lines().count() == 1 && err.contains(r"Two\nLines"), "{err}");
    Ok(())
}

fn a_start_sets_conntrack_timeouts_and_the_oom_score(lab: &Lab) -> Result<()> {
    let close_wait = conntrack(lab, "tcp_timeout_close_wait")?;
    lab.restart(&lab.launch().flags([
        "--oom-score-adj=777",
        "--conntrack-tcp-be-liberal",
        "--conntrack-tcp-timeout-close-wait=0",
        "--conntrack-udp-timeout=41s",
        "--conntrack-udp-timeout-stream=3m2s",
    ]))?;
    for (name, expected) in [
        ("tcp_timeout_established", "86400"),
        ("tcp_timeout_close_wait", &close_wait),
        ("tcp_be_liberal", "1"),
        ("udp_timeout", "41"),
        ("udp_timeout_stream", "182"),
    ] {
        ensure!(conntrack(lab, name)? == expected, "{name}");
    }
    ensure!(fs::read_to_string(format!("/proc/{}/oom_score_adj", lab.proxy.pid()?))? == "777\n");
    ensure!(!lab.proxy.log().contains("DEBUG"));
    Ok(())
}

fn after_init_only_a_run_needs_only_net_admin(lab: &Lab) -> Result<()> {
    init_only(lab, &[])?;
    ensure!(conntrack(lab, "tcp_timeout_close_wait")? == "3600");
    ensure!(lab.node_a.run("nft list ruleset")?.is_empty());

    // As in a container that is not privileged.
    let script = "mount --bind -o ro /proc/sys /proc/sys
        exec setpriv --bounding-set=-all,+net_admin \"$@\"";
    let usual = lab.proxy.command(lab.launch())?;
    let unshare = Program::At(shunt_lab::tools::find("unshare")?);
    let mut confined = lab.proxy.bare_command(&Launch::new(unshare, lab.mode()))?;
    confined.args(["--mount", "sh", "-ec", script, "sh"]);
    confined.arg(usual.get_program()).args(usual.get_args());
    lab.proxy.start_command(confined, lab.mode())?;
    let web = lab.service("web").endpoints([&lab.a1]);
    lab.apply(&web)?;
    lab.pod.tcp(web.cluster_ip()).reaches(&[&lab.a1])?;
    Ok(())
}
