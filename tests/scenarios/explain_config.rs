//! `explain --kubeconfig` plans with the config of the cluster's own proxy.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use shunt_lab::{ApiServer, Family, Lab, Mode, Network, Scenario, Source, scenario};

use crate::commands::shunt;

pub fn all() -> Vec<Scenario> {
    let scenario = scenario!(is_that_of_the_nodes_proxy).modes(&[Mode::Nftables]);
    vec![scenario.source(Source::Api).shunt_only()]
}

fn is_that_of_the_nodes_proxy(lab: &Lab) -> Result<()> {
    let web = lab.service("web").type_load_balancer().external_local().endpoints([&lab.b1]);
    lab.apply(&web)?;
    let admin = lab.folder().join("admin.conf");
    fs::write(&admin, lab.api()?.kubeconfig(Family::V4, ApiServer::ADMIN_TOKEN).to_string())?;
    let question = format!("explain {} --from pod --hostname-override node-a", web.load_balancer());
    let explain =
        |more: &str| shunt(lab, &format!("{question} --kubeconfig {} {more}", admin.display()));
    let as_outside = "a pod counts as an outside client";
    let (as_pod, range) = ("client a pod verdict forward", Network::cluster_cidr(lab.family));
    let with_range = config(&range.to_string());

    explain("")?.fails()?.says(&[
        "config is UNKNOWN",
        "no ConfigMap of kube-system",
        as_outside,
    ])?;

    lab.apply(&config_map("kube-proxy", &with_range))?;
    explain("")?.succeeds()?.says(&[as_pod, "that of the ConfigMap kube-system/kube-proxy."])?;
    explain("--cluster-cidr=")?.fails()?.says(&[as_outside])?;
    shunt(lab, &format!("{question} --kubeconfig {}", lab.kubeconfig().display()))?
        .fails()?
        .says(&["config is UNKNOWN", "you may not read the ConfigMaps", as_outside])?;

    // As deploy/ leaves it, and then with a mistake.
    lab.apply(&config_map("shunt", &config("")))?;
    explain("")?.fails()?.says(&["that of the ConfigMap kube-system/shunt.", as_outside])?;
    lab.apply(&config_map("shunt", &config("everything")))?;
    explain("")?.fails()?.says(&["UNKNOWN", "kube-system/shunt: invalid value \"everything\""])?;

    // The chart has taken another node, and then kube-proxy's pod shows up on this one.
    let account = json!({ "name": "proxy", "namespace": "kube-system" });
    lab.apply(&json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": account }))?;
    let mut canary = pod("shunt-b", "node-b", json!({ "app.kubernetes.io/name": "shunt" }));
    canary["metadata"]["annotations"] = json!({ "shunt/config": with_range });
    lab.apply(&canary)?;
    explain("")?.succeeds()?.says(&[as_pod, "that of the pod kube-system/shunt-b."])?;
    lab.apply(&pod("kube-proxy-a", "node-a", json!({ "k8s-app": "kube-proxy" })))?;
    let answer = explain("-o json")?.succeeds()?.json()?;
    ensure!(answer["config"]["read_from"] == "the ConfigMap kube-system/kube-proxy", "{answer:#}");
    Ok(())
}

/// Its credentials and node are the proxy's own, and no business of the command's.
fn config(cluster_cidr: &str) -> String {
    let config = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": { "kubeconfig": "/var/lib/kube-proxy/kubeconfig.conf" },
        "hostnameOverride": "node-b",
        "clusterCIDR": cluster_cidr,
    });
    config.to_string()
}

fn config_map(name: &str, config: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": { "name": name, "namespace": "kube-system" },
        "data": { "apiServerPort": "6443", "config.conf": config },
    })
}

/// With no kubelet to end it, only a pod without a grace period can be deleted.
fn pod(name: &str, node: &str, labels: Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "name": name, "namespace": "kube-system", "labels": labels },
        "spec": {
            "nodeName": node,
            "hostNetwork": true,
            "serviceAccountName": "proxy",
            "terminationGracePeriodSeconds": 0,
            "containers": [{ "name": "proxy", "image": "proxy" }],
        },
    })
}
