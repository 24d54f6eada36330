//! The Helm chart, from its first canary to `helm uninstall`.

use anyhow::{Result, ensure};
use shunt_lab::real_cluster::RealCluster;
use shunt_lab::real_cluster::images::{KUBE_PROXY, SHUNT};
use shunt_lab::{Lab, Mode, Scenario, scenario};

use super::workload::under_traffic;

const KUBEADMS: (&str, Mode) = (KUBE_PROXY, Mode::Iptables);

pub fn all() -> Vec<Scenario> {
    vec![scenario!(from_a_canary_to_the_uninstall).always_in(&[Mode::Nftables])]
}

fn from_a_canary_to_the_uninstall(lab: &Lab) -> Result<()> {
    let first = lab.mode();
    let second = match first {
        Mode::Iptables => Mode::Nftables,
        Mode::Nftables => Mode::Ebpf,
        _ => Mode::Iptables,
    };
    under_traffic(lab, |cluster, workload| {
        workload.step("take a canary", |_| {
            cluster.install_chart(first, "labelled")?;
            cluster.kubectl("label node node-a shunt/proxy=shunt")?;
            cluster.await_proxies([(SHUNT, first), KUBEADMS])
        })?;
        workload.step("give it back", |_| {
            cluster.kubectl("label node node-a shunt/proxy-")?;
            cluster.await_proxies([KUBEADMS; 2])
        })?;
        workload.step("take every node", |_| {
            upgrade(cluster, "takeOver=all")?;
            cluster.await_proxies([(SHUNT, first); 2])
        })?;
        workload
            .step("roll the backends off node-a", |it| it.roll_backends(&[&cluster.nodes[1]]))?;
        workload.step("restart node-a", |workload| {
            workload.restart_node(0)?;
            cluster.await_proxies([(SHUNT, first); 2])?;
            probe_from_each_client(cluster)
        })?;
        workload.step("change the mode", |_| {
            upgrade(cluster, &format!("config.mode={}", second.flag()))?;
            cluster.await_proxies([(SHUNT, second); 2])
        })?;
        workload.step("try a wrong config, and roll back", |_| {
            let refused = upgrade(cluster, "config.clusterCIDR=10.0.0.0/33");
            ensure!(refused.is_err(), "helm took the wrong config");
            cluster.helm("rollback shunt -n kube-system")?;
            cluster.await_proxies([(SHUNT, second); 2])
        })?;
        workload.step("roll the backends", |it| it.roll_backends(&cluster.nodes.each_ref()))?;
        workload.step("uninstall", |_| {
            cluster.helm("uninstall shunt -n kube-system")?;
            cluster.await_proxies([KUBEADMS; 2])
        })
    })
}

/// shunt's own pod finds a pod's network by the pod's name.
fn probe_from_each_client(cluster: &RealCluster) -> Result<()> {
    let pods = cluster.pods("kube-system", "app.kubernetes.io/name=shunt")?;
    ensure!(pods.len() == 2, "there are {} pods of shunt", pods.len());
    for pod in pods {
        let [name, node] = [&pod["metadata"]["name"], &pod["spec"]["nodeName"]]
            .map(|text| text.as_str().unwrap_or_default());
        let client = node.replace("node", "client");
        let probe = format!("-n kube-system exec {name} -- shunt explain web --from-pod {client}");
        let printed = cluster.await_that(|| cluster.kubectl(&probe))?;
        // Two frontends and a backend, in two families and two protocols.
        let named =
            printed.lines().filter(|it| it.contains(" answered") && it.contains("pod web-"));
        ensure!(named.count() == 12, "{printed}");
    }
    Ok(())
}

fn upgrade(cluster: &RealCluster, value: &str) -> Result<()> {
    cluster
        .helm(&format!("upgrade shunt charts/shunt -n kube-system --reuse-values --set {value}"))
        .map(drop)
}
