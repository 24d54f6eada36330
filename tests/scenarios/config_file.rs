//! The config file: kubeadm's own, and changes under a running proxy.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use shunt_lab::{Family, Lab, Mode, Scenario, Source, Volume, eventually, scenario};

pub fn all() -> Vec<Scenario> {
    [
        scenario!(kubeadms_file_means_the_defaults).modes(&[Mode::Nftables]),
        scenario!(a_valid_change_takes_effect_however_it_is_saved)
            .modes(&[Mode::Iptables, Mode::Ebpf]),
        scenario!(an_invalid_change_is_reported_and_ignored).modes(&[Mode::Nftables]),
    ]
    .map(|it| it.family(Family::V4).source(Source::Manifests).unstarted().shunt_only())
    .into()
}

fn config(mode: &str, masquerade_all: bool) -> String {
    format!(
        "apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: {mode}
conntrack: {{maxPerCore: 0}}
iptables: {{masqueradeAll: {masquerade_all}}}
nftables: {{masqueradeAll: {masquerade_all}}}
"
    )
}

fn start_on_a_volume(lab: &Lab) -> Result<Volume> {
    let volume = Volume::new(lab, "config", &json!({ "conf": config(lab.mode().flag(), false) }))?;
    lab.restart(&lab.launch().flags([format!("--config={}", volume.path("conf").display())]))?;
    Ok(volume)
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
    let volume = start_on_a_volume(lab)?;
    let web = lab.service("web").endpoints([&lab.b1]);
    lab.apply(&web)?;
    let probe = lab.pod.tcp(web.cluster_ip());
    let masquerades = |expected| {
        eventually(|| {
            let answers = probe.sample(3)?;
            if expected { answers.masqueraded_by(&lab.node_a) } else { answers.source_kept() }
                .map(drop)
        })
    };
    masquerades(false)?;
    let traffic = probe.keep_reaching(&[&lab.b1])?;
    let mode = lab.mode().flag();

    volume.publish(&json!({ "conf": config(mode, true) }))?;
    masquerades(true).context("after a ConfigMap update")?;
    fs::write(volume.path("draft"), config(mode, false))?;
    fs::rename(volume.path("draft"), volume.path("conf"))?;
    masquerades(false).context("after a rename")?;
    fs::write(volume.path("conf"), config("NFTables", true))?;
    masquerades(true).context("after a write")?;

    ensure!(lab.proxy.inquire("/proxyMode")?.body == "nftables");
    traffic.finish()?.flawless()?;
    lab.proxy.check_alive()
}

fn an_invalid_change_is_reported_and_ignored(lab: &Lab) -> Result<()> {
    let volume = start_on_a_volume(lab)?;
    volume.publish(&json!({ "conf": config("warp", true) }))?;
    lab.proxy.logged(&["ERROR", "mode", "warp"])?;
    let web = lab.service("web").endpoints([&lab.b1]);
    lab.apply(&web)?;
    lab.pod.tcp(web.cluster_ip()).reaches(&[&lab.b1])?.source_kept()?;

    volume.publish(&json!({ "conf": config("nftables", true) }))?;
    eventually(|| {
        let shown = lab.proxy.inquire("/configz")?.json()?;
        ensure!(shown["kubeproxy.config.k8s.io"]["nftables"]["masqueradeAll"] == true);
        Ok(())
    })?;
    ensure!(lab.proxy.logged(&["warp"])?.len() == 1);
    Ok(())
}
