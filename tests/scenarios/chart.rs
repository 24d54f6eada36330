//! The chart, rendered against a real API server. Its pods run in the image, with no kubelet.

use std::process::Output;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use shunt_lab::{Family, Lab, Mode, Network, Pod, Program, Scenario, Source, scenario};

use crate::shipping::{self, Manifests, admin_kubeconfig, keeps_the_verdicts_of_iptables_mode};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../charts/shunt");
const KUBE_PROXY: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy";

pub fn all() -> Vec<Scenario> {
    let mut scenarios = vec![
        scenario!(settings_come_from_kube_proxy_and_outlive_it),
        scenario!(wrong_values_are_refused_by_name),
        scenario!(probes_and_monitoring_follow_the_config),
    ];
    if shipping::has_image() {
        scenarios.extend([
            scenario!(a_change_of_mode_keeps_kube_proxys_verdicts),
            scenario!(preflight_pods_pass_only_if_nothing_would_change),
            scenario!(the_hooks_take_nodes_and_give_them_back),
        ]);
    }
    let each = |it: Scenario| {
        it.modes(&[Mode::Nftables]).family(Family::V4).source(Source::Api).unstarted().shunt_only()
    };
    scenarios.into_iter().map(each).collect()
}

/// What `helm install` would create. `values` is as for `--set`.
fn render(lab: &Lab, values: &str) -> Result<Manifests> {
    let cluster = format!("--kubeconfig={}", admin_kubeconfig(lab)?.display());
    let options = "--dry-run=server --disable-openapi-validation --take-ownership";
    render_alone(lab, &format!("{values} {cluster} {options}"))
}

/// With no cluster to read, as in GitOps.
fn render_alone(lab: &Lab, values: &str) -> Result<Manifests> {
    let usual = "image.repository=shunt,config.conntrack.maxPerCore=0";
    let command = format!("helm template shunt {CHART} -n kube-system --set {usual},{values}");
    Manifests::printed_by(lab, &command)
}

fn named<'a>(release: &'a Manifests, kind: &str, name: &str) -> Result<&'a Value> {
    let mut objects = release.0.iter();
    let found = objects.find(|it| it["kind"] == kind && it["metadata"]["name"] == name);
    found.with_context(|| format!("no {kind} {name}"))
}

/// The files of a pod's config volume.
fn files(owner: &Value) -> Value {
    let config = owner["spec"]["template"]["metadata"]["annotations"]["shunt/config"].as_str();
    json!({ "config.conf": config.unwrap_or("") })
}

fn config(release: &Manifests) -> Result<Value> {
    let files = files(release.of_kind("DaemonSet")?);
    Ok(serde_saphyr::from_str(files["config.conf"].as_str().unwrap_or(""))?)
}

fn container(release: &Manifests) -> Result<&Value> {
    Ok(&release.of_kind("DaemonSet")?["spec"]["template"]["spec"]["containers"][0])
}

fn config_map(name: &str, data: Value) -> Value {
    let metadata = json!({ "name": name, "namespace": "kube-system" });
    json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data })
}

/// Installs kubeadm's kube-proxy, in iptables mode, and returns its DaemonSet.
fn put_kube_proxy(lab: &Lab) -> Result<Value> {
    let manifests = Manifests(lab.kubeadm_manifests()?);
    let mut data = manifests.config(lab)?;
    let file = data["config.conf"].as_str().unwrap_or("").replace("mode: nftables", "mode: ''");
    ensure!(file.contains("mode: ''"), "{file}");
    data["config.conf"] = file.into();
    lab.put(&manifests.0)?;
    lab.put(&config_map("kube-proxy", data))?;
    manifests.of_kind("DaemonSet").cloned()
}

/// Creates all but the Jobs.
fn put(lab: &Lab, release: &Manifests) -> Result<()> {
    release.0.iter().filter(|it| it["kind"] != "Job").try_for_each(|it| lab.put(it))
}

fn a_change_of_mode_keeps_kube_proxys_verdicts(lab: &Lab) -> Result<()> {
    put_kube_proxy(lab)?;
    let release = render(lab, "config.mode=nftables")?;
    put(lab, &release)?;
    let daemon_set = release.of_kind("DaemonSet")?;
    Pod::start(lab, daemon_set, &files(daemon_set), &shipping::token(lab, "shunt", &[])?)?;
    keeps_the_verdicts_of_iptables_mode(lab)?;
    let web = lab.service("web").type_node_port().endpoints([&lab.a1]);
    lab.apply(&web)?;
    lab.node_a.tcp((Family::V4.loopback(), web.node_port_of(80)).into()).reaches(&[&lab.a1])?;
    lab.proxy.logged(&["starting", "mode=nftables"]).map(drop)
}

fn preflight_pods_pass_only_if_nothing_would_change(lab: &Lab) -> Result<()> {
    put_kube_proxy(lab)?;
    lab.put(&lab.service("web").type_node_port().endpoints([&lab.a1]))?;
    lab.restart(&lab.launch().program(Program::KubeProxy).mode(Mode::Iptables))?;
    let [v4, v6] = Family::BOTH.map(Network::cluster_cidr);
    let check = |more: &str| {
        let values = format!("takeOver=preflight,config.clusterCIDR={v4}\\,{v6},{more}");
        let release = render(lab, &values)?;
        ensure!(named(&release, "DaemonSet", "shunt").is_err());
        put(lab, &release)?;
        let pods = named(&release, "DaemonSet", "shunt-preflight")?;
        let output = Pod::run(lab, pods, &files(pods), &shipping::token(lab, "shunt", &[])?)?;
        Ok((output.status.success(), String::from_utf8([output.stdout, output.stderr].concat())?))
    };
    let (passed, report) = check("config.mode=iptables")?;
    ensure!(passed && report.contains("No verdict would change"), "{report}");
    let (passed, report) = check("config.nodePortAddresses[0]=primary")?;
    ensure!(!passed && report.contains("default/web"), "{report}");
    Ok(())
}

fn settings_come_from_kube_proxy_and_outlive_it(lab: &Lab) -> Result<()> {
    // As on EKS, in two ConfigMaps, and as an editor on Windows may save it.
    let file = "\u{feff}kind: KubeProxyConfiguration\r\nmode: ipvs\r\nclusterCIDR: 10.1.0.0/16\r\n\
        clientConnection: { kubeconfig: /elsewhere }\r\nconntrack: { maxPerCore: 9, min: 2000000 }\r\n\
        iptables: { masqueradeAll: true, masqueradeBit: 0 }\r\nnftables: { masqueradeBit: 14 }\r\n";
    let kubeconfig = "clusters: [{ cluster: { server: 'https://api.example' } }]";
    let theirs = vec![
        config_map("kube-proxy-config", json!({ "config": file })),
        config_map("kube-proxy", json!({ "kubeconfig": kubeconfig })),
    ];
    lab.put(&theirs)?;
    let release = render(lab, "config.mode=ebpf")?;
    let masquerade = json!({ "masqueradeAll": true, "masqueradeBit": 0 });
    let expected = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "mode": "ebpf",
        "clusterCIDR": "10.1.0.0/16",
        "conntrack": { "maxPerCore": 0, "min": 2000000 },
        "nodePortAddresses": ["all"],
        "iptables": masquerade,
        "nftables": masquerade,
    });
    ensure!(config(&release)? == expected, "{}", config(&release)?);
    let env = &container(&release)?["env"];
    ensure!(env[1]["value"] == "api.example" && env[2]["value"] == "443", "{env}");

    let same_mode = config(&render(lab, "config.iptables.masqueradeAll=false")?)?;
    ensure!(same_mode["mode"] == "ipvs" && same_mode["nodePortAddresses"].is_null(), "{same_mode}");
    ensure!(same_mode["iptables"]["masqueradeAll"] == false, "{same_mode}");

    lab.put(named(&release, "ConfigMap", "shunt-inherited")?)?;
    lab.remove(&theirs)?;
    let upgrade = render(lab, "config.mode=ebpf")?;
    ensure!(upgrade.of_kind("DaemonSet")? == release.of_kind("DaemonSet")?);

    let kubeadm = json!({ "ClusterConfiguration": "networking: { podSubnet: 10.2.0.0/16 }" });
    lab.put(&config_map("kubeadm-config", kubeadm))?;
    let own = config(&render(lab, "kubeProxy.inheritConfig=false")?)?;
    ensure!(own["clusterCIDR"] == "10.2.0.0/16" && own["nodePortAddresses"][0] == "all", "{own}");
    Ok(())
}

fn wrong_values_are_refused_by_name(lab: &Lab) -> Result<()> {
    let refuses = |values: &str, cause: &str| {
        let Err(error) = render(lab, values) else { bail!("{values} was accepted") };
        let error = error.to_string();
        ensure!(error.split_once("Error:").is_some_and(|(_, it)| it.contains(cause)), "{error}");
        Ok(())
    };
    refuses("takeOver=all", "set apiServer")?;
    refuses("apiServer=10.0.0.1:6443", "apiServer")?;
    refuses("apiServer=https://api,takeover=all", "takeover")?;
    refuses("apiServer=https://api,config.mode=userspace", "mode")?;
    refuses("apiServer=https://api,config.shunt.forwarding=dsr", "forwarding")?;
    let direct = "config.shunt.forwarding=direct,config.shunt.ebpfXDPLinks={eth0,eth1}";
    let own = &config(&render(lab, &format!("apiServer=https://api,{direct}"))?)?["shunt"];
    ensure!(own["forwarding"] == "direct" && own["ebpfXDPLinks"][1] == "eth1", "{own}");
    lab.put(&config_map("kube-proxy", json!({ "config": "kind: KubeProxyConfiguration\n[" })))?;
    refuses("apiServer=https://api", "cannot read kube-proxy's config")
}

fn probes_and_monitoring_follow_the_config(lab: &Lab) -> Result<()> {
    let release = render_alone(
        lab,
        "apiServer=https://[fd00::1]:6443,config.healthzBindAddress=[::1]:1234,\
         monitoring.podMonitor.enabled=true,monitoring.alerts.enabled=true,\
         monitoring.dashboard.enabled=true",
    )?;
    let shunt = container(&release)?;
    ensure!(shunt["env"][1]["value"] == "fd00::1" && shunt["env"][2]["value"] == "6443", "{shunt}");
    let probe = json!({ "host": "::1", "port": 1234, "path": "/healthz" });
    ensure!(shunt["readinessProbe"]["httpGet"] == probe, "{shunt}");

    let monitor = &release.of_kind("PodMonitor")?["spec"];
    ensure!(monitor["selector"] == release.of_kind("DaemonSet")?["spec"]["selector"]);
    ensure!(monitor["podMetricsEndpoints"][0]["port"] == shunt["ports"][0]["name"]);
    let served = format!("0.0.0.0:{}", shunt["ports"][0]["containerPort"]);
    ensure!(config(&release)?["metricsBindAddress"] == served);

    let file = |name| std::fs::read_to_string(format!("{CHART}/files/{name}"));
    ensure!(
        release.of_kind("PodMonitor")?["spec"]["podMetricsEndpoints"][0]["honorLabels"] == true
    );
    let alerts: Value = serde_saphyr::from_str(&file("alerts.yaml")?)?;
    ensure!(release.of_kind("PrometheusRule")?["spec"] == alerts);
    let dashboard = named(&release, "ConfigMap", "shunt-dashboard")?;
    ensure!(dashboard["data"]["shunt.json"] == file("dashboard.json")?);

    let silent = render_alone(lab, "apiServer=https://api,config.healthzBindAddress=disabled")?;
    ensure!(container(&silent)?["livenessProbe"].is_null());
    Ok(())
}

fn the_hooks_take_nodes_and_give_them_back(lab: &Lab) -> Result<()> {
    let mut kube_proxy = put_kube_proxy(lab)?;
    let [labelled, all] = [render(lab, "takeOver=labelled")?, render(lab, "takeOver=all")?];
    put(lab, &labelled)?;
    let token = shipping::token(lab, "shunt-take-over", &[])?;
    let run = |release: &Manifests, name: &str| {
        let job = named(release, "Job", name)?;
        let Output { status, stderr, .. } = Pod::run(lab, job, &files(job), &token)?;
        ensure!(status.success(), "{}", String::from_utf8_lossy(&stderr));
        Ok(())
    };
    let template = || anyhow::Ok(lab.api()?.get(KUBE_PROXY)?["spec"]["template"].clone());
    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    let rule =
        |key, operator, value| json!({ "key": key, "operator": operator, "values": [value] });
    // The new role takes a moment to reach the authorizer.
    shunt_lab::eventually(|| run(&labelled, "shunt-give-back"))?;

    let linux = json!({ "matchExpressions": [rule("kubernetes.io/os", "In", "linux")] });
    let by_name = json!({ "matchFields": [rule("metadata.name", "In", "node-a")] });
    let preferred = json!({
        "preferredDuringSchedulingIgnoredDuringExecution": [{ "weight": 1, "preference": linux }],
    });
    for (affinity, count) in [
        (json!(null), 1),
        (json!({ "nodeAffinity": preferred }), 1),
        (json!({ "nodeAffinity": { required: { "nodeSelectorTerms": [linux, by_name] } } }), 2),
    ] {
        kube_proxy["spec"]["template"]["spec"]["affinity"] = affinity;
        lab.put(&kube_proxy)?;
        let original = template()?;
        for (release, ours) in [
            (&labelled, rule("shunt/proxy", "NotIn", "shunt")),
            (&all, rule("shunt/proxy", "In", "kube-proxy")),
        ] {
            run(release, "shunt-take-over")?;
            let terms = &template()?["spec"]["affinity"]["nodeAffinity"][required];
            let terms = terms["nodeSelectorTerms"].as_array().context("no terms")?;
            ensure!(terms.len() == count, "{terms:?}");
            for term in terms {
                let rules = term["matchExpressions"].as_array().into_iter().flatten();
                ensure!(rules.filter(|it| it["key"] == "shunt/proxy").eq([&ours]), "{term}");
            }
        }
        run(&all, "shunt-give-back")?;
        // Only the one term against shunt's pods stays.
        let mut left = template()?;
        let apart = left["spec"]["affinity"]["podAntiAffinity"].take();
        ensure!(apart[required].as_array().map(Vec::len) == Some(1), "{apart}");
        let mut expected = original;
        expected["spec"]["affinity"]["podAntiAffinity"] = Value::Null;
        ensure!(left == expected, "{left}");
    }

    let refused = |values: &str, cause: &str| {
        let original = template()?;
        let error = run(&render(lab, values)?, "shunt-take-over").err().context("it succeeded")?;
        ensure!(error.to_string().contains(cause) && template()? == original, "{error}");
        Ok(())
    };
    refused("config.clusterCIDR=10.0.0.0/33", "clusterCIDR")?;
    // The account was made for kube-proxy's DaemonSet alone.
    refused("kubeProxy.daemonSet=shunt", "forbidden")?;

    lab.remove(&kube_proxy)?;
    run(&all, "shunt-take-over").context("on a cluster with no kube-proxy")?;
    run(&all, "shunt-give-back")
}
