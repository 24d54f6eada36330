//! The config file: kubeadm's own, and changes under a running proxy.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use shunt_lab::{
    ApiServer, Family, Lab, Mode, Outage, Scenario, Service, Source, Volume, eventually, scenario,
};

use crate::iptables_tools::{link_tool, write_script};
use crate::servers::{event, occupy};

const FAST_PATH: &str = "shunt_fast_path_active";
const RULES: &str = "kubeproxy_sync_proxy_rules_iptables_total";
const REFUSED: &str = "shunt_config_refused";

pub fn all() -> Vec<Scenario> {
    let of_files = |it: Scenario| it.source(Source::Manifests);
    [
        of_files(scenario!(kubeadms_file_means_the_defaults)).modes(&[Mode::Nftables]),
        of_files(scenario!(a_valid_change_takes_effect_however_it_is_saved))
            .modes(&[Mode::Iptables, Mode::Ebpf]),
        of_files(scenario!(an_invalid_or_half_written_file_is_not_taken)).modes(&[Mode::Nftables]),
        of_files(scenario!(a_mode_that_the_node_lacks_is_refused_and_fails_a_start))
            .modes(&[Mode::Nftables]),
        of_files(scenario!(a_failed_first_sync_is_undone)).modes(&[Mode::Nftables, Mode::Ebpf]),
        of_files(scenario!(an_edit_leaves_ipvs_mode_and_returns_to_it)).modes(&[Mode::Ipvs]),
        of_files(scenario!(tracking_is_turned_off_and_on_again)).modes(&[Mode::Nftables]),
        of_files(scenario!(a_listener_moves_only_to_a_free_port)).modes(&[Mode::Nftables]),
        scenario!(a_source_must_deliver_before_it_is_taken)
            .source(Source::Api)
            .modes(&[Mode::Nftables]),
        scenario!(verbosity_and_mode_change_while_the_api_server_is_down)
            .source(Source::Mock)
            .modes(&[Mode::Iptables]),
    ]
    .map(|it| it.family(Family::V4).unstarted().shunt_only())
    .into()
}

/// A file in which `fields` come last.
fn config(mode: &str, fields: &str) -> String {
    format!(
        "apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
conntrack: {{maxPerCore: 0}}
mode: {mode}
{fields}
"
    )
}

const MASQUERADE_ALL: &str = "iptables: {masqueradeAll: true}\nnftables: {masqueradeAll: true}";

/// A running proxy, and its config file on a ConfigMap volume.
struct Configured<'a> {
    lab: &'a Lab,
    volume: Volume,
    web: Service,
}

impl<'a> Configured<'a> {
    fn start(lab: &'a Lab) -> Result<Self> {
        Configured::start_with(lab, "", None)
    }

    /// `tools` is the whole `PATH`.
    fn start_with(lab: &'a Lab, fields: &str, tools: Option<&Path>) -> Result<Self> {
        let fields = format!("hostnameOverride: node-a\n{fields}");
        let files = json!({ "conf": config(lab.mode().flag(), &fields) });
        let web = lab.service("web").type_load_balancer().external_local();
        let web = web.endpoints([&lab.a1, &lab.b1]);
        let proxy = Configured { lab, volume: Volume::new(lab, "config", &files)?, web };
        lab.put(&proxy.web)?;
        proxy.launch(tools)?;
        lab.sync()?;
        lab.proxy.health_becomes(200)?;
        eventually(|| proxy.passes_probes())?;
        Ok(proxy)
    }

    fn launch(&self, tools: Option<&Path>) -> Result<()> {
        let file = format!("--config={}", self.volume.path("conf").display());
        let launch = self.lab.launch().flags([&file, "--hostname-override="]);
        let mut command = self.lab.proxy.command(&launch)?;
        command.envs(tools.map(|tools| ("PATH", tools)));
        self.lab.proxy.start_command(command, self.lab.mode())
    }

    fn publish(&self, text: &str) -> Result<()> {
        self.volume.publish(&json!({ "conf": text }))
    }

    fn edit(&self, mode: &str, fields: &str) -> Result<()> {
        self.publish(&config(mode, &format!("hostnameOverride: node-a\n{fields}")))
    }

    /// Waits until the proxy has taken the edit that `save` makes.
    fn takes(&self, save: impl FnOnce() -> Result<()>) -> Result<()> {
        let taken = || self.lab.proxy.log().matches("new settings are in force").count();
        let before = taken();
        save()?;
        eventually(|| {
            ensure!(taken() > before, "the edit was not taken");
            ensure!(self.lab.proxy.metric(REFUSED)? == 0.0, "{REFUSED} stays 1");
            Ok(())
        })
    }

    /// Waits for a refusal that holds `words`. The proxy must go on as it was started.
    fn refuses(&self, words: &[&str]) -> Result<()> {
        self.lab.proxy.logged(&[&["ERROR", "keeping the settings in force"], words].concat())?;
        ensure!(self.lab.proxy.metric(REFUSED)? == 1.0, "{REFUSED} is not 1");
        self.runs_in(self.lab.mode().flag())?;
        self.follows_a_change()
    }

    fn runs_in(&self, mode: &str) -> Result<()> {
        let named = self.lab.proxy.inquire("/proxyMode")?.body;
        ensure!(named == mode, "/proxyMode says {named}, not {mode}");
        Ok(())
    }

    fn follows_a_change(&self) -> Result<()> {
        let (lab, moving) = (self.lab, self.lab.service("moving"));
        for pod in [&lab.a2, &lab.b2] {
            lab.apply(&moving.endpoints([pod]))?;
            lab.pod.tcp(moving.cluster_ip()).reaches(&[pod])?;
        }
        lab.delete(&moving)
    }

    fn masquerades(&self, expected: bool) -> Result<()> {
        let lab = self.lab;
        let answers = lab.pod.tcp(self.web.cluster_ip()).reaches(&[&lab.a1, &lab.b1])?.by(&lab.b1);
        if expected { answers.masqueraded_by(&lab.node_a) } else { answers.source_kept() }.map(drop)
    }

    fn passes_probes(&self) -> Result<()> {
        let check = self.web.health_check(&self.lab.node_a);
        let statuses = [
            self.lab.proxy.health("/healthz")?,
            self.lab.proxy.health("/livez")?,
            self.lab.outside.http_get(check, "/")?.status,
        ];
        ensure!(statuses == [200; 3], "/healthz, /livez and the health check say {statuses:?}");
        Ok(())
    }

    /// No connection and no probe may fail during `edits`.
    fn undisturbed_by(&self, edits: impl FnOnce() -> Result<()>) -> Result<()> {
        let lab = self.lab;
        let traffic = lab.pod.tcp(self.web.cluster_ip()).keep_reaching(&[&lab.a1, &lab.b1])?;
        let (editing, edited) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let prober = scope.spawn(move || {
                while edited.recv_timeout(Duration::from_millis(5))
                    == Err(RecvTimeoutError::Timeout)
                {
                    self.passes_probes()?;
                }
                self.passes_probes()
            });
            let outcome = edits();
            drop(editing);
            outcome.and(prober.join().expect("the prober panicked"))
        })?;
        traffic.finish()?.flawless()?;
        lab.proxy.check_alive()
    }
}

fn becomes(lab: &Lab, metric: &str, wanted: f64) -> Result<()> {
    eventually(|| {
        let value = lab.proxy.metric(metric)?;
        ensure!(value == wanted, "{metric} is {value}, not {wanted}");
        Ok(())
    })
}

/// An empty folder, for a `PATH` of the scenario's own.
fn tool_folder(lab: &Lab) -> Result<PathBuf> {
    let folder = lab.folder().join("tools");
    fs::create_dir(&folder)?;
    Ok(folder)
}

fn kubeadms_file_means_the_defaults(lab: &Lab) -> Result<()> {
    let manifests = lab.kubeadm_manifests()?;
    let text = manifests.iter().find_map(|object| object["data"]["config.conf"].as_str());
    let text = text.context("kubeadm printed no config")?;
    let effective = |flag: &str| {
        let mut command = lab.proxy.bare_command(lab.launch())?;
        command.args([flag, "--write-config-to=out"]).current_dir(lab.folder());
        let output = lab.node_a.output(command)?;
        ensure!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        Ok(serde_saphyr::from_str::<Value>(&fs::read_to_string(lab.folder().join("out"))?)?)
    };
    let expected = effective("--kubeconfig=/var/lib/kube-proxy/kubeconfig.conf")?;
    for saved in [text.into(), format!("\u{feff}{}", text.replace('\n', " \r\n\r\n"))] {
        fs::write(lab.folder().join("in"), saved)?;
        ensure!(effective("--config=in")? == expected);
    }
    Ok(())
}

fn a_valid_change_takes_effect_however_it_is_saved(lab: &Lab) -> Result<()> {
    let proxy = Configured::start(lab)?;
    let (mode, [draft, file]) =
        (lab.mode().flag(), ["draft", "conf"].map(|it| proxy.volume.path(it)));
    let (own_metric, at_first) = match lab.mode() {
        Mode::Ebpf => (FAST_PATH, 2.0),
        _ => (RULES, lab.proxy.metric(RULES)?),
    };
    proxy.masquerades(false)?;
    proxy.undisturbed_by(|| {
        proxy.takes(|| proxy.edit(mode, MASQUERADE_ALL))?;
        proxy.masquerades(true).context("after a ConfigMap update")?;

        fs::write(&draft, config(mode, "hostnameOverride: node-a"))?;
        proxy.takes(|| Ok(fs::rename(&draft, &file)?))?;
        proxy.masquerades(false).context("after a rename")?;
        becomes(lab, own_metric, at_first)?;

        let text = config("NFTables", &format!("hostnameOverride: node-a\n{MASQUERADE_ALL}"));
        proxy.takes(|| Ok(fs::write(&file, text)?))?;
        proxy.masquerades(true).context("after a write")?;
        proxy.runs_in("nftables")
    })?;
    // Or the alert that the fast path is off would fire.
    ensure!(lab.proxy.metric(FAST_PATH).is_err(), "the last mode's gauge stays");
    Ok(())
}

fn an_invalid_or_half_written_file_is_not_taken(lab: &Lab) -> Result<()> {
    let proxy = Configured::start(lab)?;
    proxy.undisturbed_by(|| {
        proxy.edit("warp", MASQUERADE_ALL)?;
        proxy.refuses(&["mode", "warp"])?;
        proxy.edit("nftables", "nftables: {masqueradeAll: tr")?;
        proxy.refuses(&["config file", "line"])?;
        proxy.publish("")?;
        proxy.refuses(&["expected one document"])?;
        proxy.masquerades(false)?;

        // The first half is valid, and asks for the default mode.
        let whole = config("nftables", &format!("hostnameOverride: node-a\n{MASQUERADE_ALL}"));
        let (first, second) = whole.split_at(whole.find("mode:").context("no mode")?);
        fs::remove_file(proxy.volume.path("conf"))?;
        let mut file = File::create(proxy.volume.path("conf"))?;
        file.write_all(first.as_bytes())?;
        thread::sleep(Duration::from_millis(700));
        proxy.takes(move || Ok(file.write_all(second.as_bytes())?))?;
        proxy.masquerades(true)
    })?;
    let shown = lab.proxy.inquire("/configz")?.json()?;
    ensure!(shown["kubeproxy.config.k8s.io"]["nftables"]["masqueradeAll"] == true);
    for once in ["warp", "new settings are in force"] {
        ensure!(lab.proxy.logged(&[once])?.len() == 1, "{once} is logged more than once");
    }
    Ok(())
}

/// Without the iptables tools, ipvs mode fails on a kernel that has IPVS too.
fn a_mode_that_the_node_lacks_is_refused_and_fails_a_start(lab: &Lab) -> Result<()> {
    let tools = tool_folder(lab)?;
    let proxy = Configured::start_with(lab, "", Some(&tools))?;
    let has_ipvs = lab.node_a.read("/proc/thread-self/net/ip_vs").is_ok();
    proxy.undisturbed_by(|| {
        proxy.edit("ipvs", MASQUERADE_ALL)?;
        proxy.refuses(&[if has_ipvs { "iptables" } else { "the kernel has no IPVS" }])?;
        proxy.masquerades(false)?;
        proxy.takes(|| proxy.edit("nftables", MASQUERADE_ALL))?;
        proxy.edit("iptables", "")?;
        proxy.refuses(&["iptables mode needs the iptables tools"])
    })?;

    lab.proxy.stop()?;
    proxy.launch(Some(&tools))?;
    ensure!(lab.proxy.wait()?.code() == Some(1));
    proxy.masquerades(true)
}

/// The IPv4 rules of the new mode get written, and the IPv6 ones hang and then fail.
fn a_failed_first_sync_is_undone(lab: &Lab) -> Result<()> {
    let tools = tool_folder(lab)?;
    for name in ["iptables", "iptables-restore", "ip6tables", "ip6tables-restore"] {
        link_tool(&tools, name)?;
    }
    let [began, may_end] = ["began", "may-end"].map(|name| lab.folder().join(name));
    let script = format!(
        ": >{}; until [ -e {} ]; do /bin/sleep 0.05; done; echo no memory left >&2; exit 3",
        began.display(),
        may_end.display()
    );
    let proxy = Configured::start_with(lab, "", Some(&tools))?;
    let restore = tools.join("ip6tables-restore");
    fs::remove_file(&restore)?;
    write_script(&restore, &script)?;
    let has_nat_rules = || anyhow::Ok(lab.iptables("-t nat -S")?.contains("KUBE-SVC"));
    proxy.undisturbed_by(|| {
        proxy.edit("iptables", "")?;
        eventually(|| {
            ensure!(began.exists() && has_nat_rules()?, "the new mode is not being tried");
            Ok(())
        })?;
        proxy.runs_in(lab.mode().flag())?;
        File::create(&may_end)?;
        proxy.refuses(&["first sync", "no memory left"])?;
        ensure!(!has_nat_rules()?, "the failed mode's rules stay");
        if lab.mode() == Mode::Ebpf {
            becomes(lab, FAST_PATH, 2.0)?;
        }

        link_tool(&tools, "ip6tables-restore")?;
        proxy.takes(|| proxy.edit("iptables", MASQUERADE_ALL))?;
        proxy.runs_in("iptables")?;
        proxy.masquerades(true)?;
        proxy.follows_a_change()
    })
}

fn an_edit_leaves_ipvs_mode_and_returns_to_it(lab: &Lab) -> Result<()> {
    let proxy = Configured::start(lab)?;
    let traffic = lab.pod.tcp(proxy.web.cluster_ip()).keep_reaching(&[&lab.a1, &lab.b1])?;
    for mode in ["nftables", "ipvs"] {
        proxy.takes(|| proxy.edit(mode, ""))?;
        proxy.runs_in(mode)?;
        proxy.passes_probes()?;
        proxy.follows_a_change().with_context(|| format!("in {mode} mode"))?;
    }
    traffic.finish()?.flawless().map(drop)
}

fn tracking_is_turned_off_and_on_again(lab: &Lab) -> Result<()> {
    let proxy = Configured::start(lab)?;
    let mut held = lab.pod.tcp(proxy.web.cluster_ip()).open()?;
    held.ask()?;
    for (is_on, open, accounting) in [(false, None, "0"), (true, Some(1.0), "1")] {
        let fields = format!("shunt: {{trackTraffic: {is_on}}}");
        proxy.takes(|| proxy.edit("nftables", &fields))?;
        eventually(|| {
            let found = lab.proxy.metric(r#"shunt_service_open_connections{service="web"}"#).ok();
            ensure!(found == open, "{found:?} connections are open");
            ensure!(lab.node_a.sysctl("net/netfilter/nf_conntrack_acct")? == accounting);
            Ok(())
        })?;
    }
    Ok(())
}

fn a_listener_moves_only_to_a_free_port(lab: &Lab) -> Result<()> {
    let proxy = Configured::start(lab)?;
    let pages = |port| (lab.node_a.ip(lab.family), port).into();
    let squatter = occupy(lab, 9000)?;
    proxy.undisturbed_by(|| {
        proxy.edit("iptables", "healthzBindAddress: 0.0.0.0:9000")?;
        proxy.refuses(&["/healthz", "9000", "in use"])?;

        // From a wildcard address to a specific one on the same port, and the other way.
        let same_ports = "healthzBindAddress: 127.0.0.1:10256\nmetricsBindAddress: 0.0.0.0:10249";
        proxy.takes(|| proxy.edit("nftables", same_ports))?;
        ensure!(lab.outside.http_get(pages(10249), "/metrics")?.status == 200);
        eventually(|| lab.outside.tcp(pages(10256)).is_refused())?;

        // What was refused is tried again.
        proxy.edit("nftables", "metricsBindAddress: 0.0.0.0:9000")?;
        proxy.refuses(&["/metrics", "9000", "in use"])?;
        drop(squatter);
        eventually(|| lab.outside.tcp(pages(10249)).is_refused())?;
        ensure!(lab.outside.http_get(pages(9000), "/proxyMode")?.body == "nftables");
        Ok(())
    })
}

fn a_source_must_deliver_before_it_is_taken(lab: &Lab) -> Result<()> {
    let since = jiff::Timestamp::now();
    let using = |path: &Path| format!("clientConnection: {{kubeconfig: {}}}", path.display());
    let saved = |name, kubeconfig: &Value| {
        let path = lab.folder().join(name);
        fs::write(&path, kubeconfig.to_string()).map(|()| using(&path))
    };
    let good = lab.api()?.kubeconfig(lab.family, ApiServer::PROXY_TOKEN);
    let stranger = lab.api()?.kubeconfig(lab.family, ApiServer::STRANGER_TOKEN);
    let mut nowhere = good.clone();
    nowhere["clusters"][0]["cluster"]["server"] = "https://127.0.0.1:1".into();

    let proxy = Configured::start_with(lab, &using(&lab.kubeconfig()), None)?;
    proxy.undisturbed_by(|| {
        proxy.edit("nftables", &using(&lab.folder().join("missing")))?;
        proxy.refuses(&["cannot read", "missing"])?;
        proxy.edit("nftables", &saved("nowhere", &nowhere)?)?;
        proxy.refuses(&["cannot list", "refused"])?;
        proxy.edit("nftables", &saved("stranger", &stranger)?)?;
        proxy.refuses(&["cannot list", "forbidden"])?;
        let misnamed = format!("hostnameOverride: node-z\n{}", using(&lab.kubeconfig()));
        proxy.publish(&config("nftables", &misnamed))?;
        proxy.refuses(&["no Node", "node-z"])?;

        proxy.takes(|| proxy.edit("nftables", &saved("good", &good)?))?;
        proxy.follows_a_change()
    })?;
    for (reason, kind) in [("ConfigRefused", "Warning"), ("ConfigApplied", "Normal")] {
        let event = event(lab, reason, since)?;
        ensure!(event["type"] == kind && event["involvedObject"]["name"] == "node-a", "{event}");
    }
    Ok(())
}

fn verbosity_and_mode_change_while_the_api_server_is_down(lab: &Lab) -> Result<()> {
    let proxy = Configured::start(lab)?;
    lab.mock()?.fail(Outage::Status(503));
    lab.proxy.logged(&["answered 503"])?;
    proxy.undisturbed_by(|| {
        ensure!(!lab.proxy.log().contains("DEBUG"));
        proxy.takes(|| proxy.edit("iptables", "logging: {verbosity: 2}"))?;
        for (mode, has_table) in [("nftables", true), ("iptables", false)] {
            proxy.takes(|| proxy.edit(mode, "logging: {verbosity: 2}"))?;
            proxy.runs_in(mode)?;
            let tables = lab.node_a.inspect("nft list tables")?;
            ensure!(tables.contains("table ip shunt\n") == has_table, "{mode} mode has {tables}");
        }
        lab.proxy.logged(&["DEBUG"])?;
        lab.mock()?.recover();
        proxy.follows_a_change()
    })?;

    // After a start, the kernel may hold any mode's rules until the first sync.
    lab.mock()?.fail(Outage::Status(503));
    lab.proxy.stop()?;
    proxy.launch(None)?;
    ensure!(eventually(|| lab.proxy.inquire("/proxyMode"))?.status == 503);
    Ok(())
}
