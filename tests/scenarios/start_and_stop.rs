//! What the proxy does before it knows the cluster, and what it leaves when told to stop.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use shunt_lab::{ApiServer, Family, Lab, Mode, Scenario, Source, scenario};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(sigterm_leaves_the_rules_in_place),
        scenario!(nothing_is_added_or_removed_before_the_first_lists_are_complete)
            .source(Source::Api)
            .modes(&Mode::WITHOUT_IPVS)
            .family(Family::V4),
    ]
}

fn sigterm_leaves_the_rules_in_place(lab: &Lab) -> Result<()> {
    let pods = [&lab.a1, &lab.b1];
    let web = lab.service("web").type_node_port().endpoints(pods);
    lab.apply(&web)?;
    let (mut held, _) = lab.outside.tcp(web.node_port(&lab.node_a)).open_warm()?;

    let status = lab.proxy.stop()?;
    ensure!(status.success() || lab.runs_kube_proxy(), "SIGTERM gave {status}");
    held.warm_up()?;
    for client in lab.clients() {
        for target in web.frontends(&lab.node_a) {
            client.tcp(target).reaches(&pods)?;
        }
    }
    Ok(())
}

/// Lets the user `stranger` read `resources`.
fn grant(name: &str, resources: &[&str]) -> [Value; 2] {
    let group = "rbac.authorization.k8s.io";
    let rule =
        json!({ "apiGroups": ["*"], "resources": resources, "verbs": ["get", "list", "watch"] });
    let (version, metadata) = (format!("{group}/v1"), json!({ "name": name }));
    [
        json!({ "apiVersion": version, "kind": "ClusterRole", "metadata": metadata, "rules": [rule] }),
        json!({
            "apiVersion": version,
            "kind": "ClusterRoleBinding",
            "metadata": metadata,
            "roleRef": { "apiGroup": group, "kind": "ClusterRole", "name": name },
            "subjects": [{ "apiGroup": group, "kind": "User", "name": "stranger" }],
        }),
    ]
}

/// cilium/cilium#27215. The Services are listed, and the slices are withheld.
fn nothing_is_added_or_removed_before_the_first_lists_are_complete(lab: &Lab) -> Result<()> {
    let [kept, gone, new] = ["kept", "gone", "new"]
        .map(|name| lab.service(name).with_external_ip().endpoints([&lab.a1]));
    lab.put(&grant("all-but-slices", &["services", "nodes", "servicecidrs"]))?;
    lab.apply(&[&kept, &gone])?;
    lab.proxy.stop()?;
    lab.remove(&gone)?;
    lab.put(&new)?;

    let kubeconfig = lab.api()?.kubeconfig(lab.family, ApiServer::STRANGER_TOKEN);
    fs::write(lab.kubeconfig(), kubeconfig.to_string())?;
    lab.proxy.start(lab.launch())?;
    // By the second refusal, it has long had the Services.
    shunt_lab::eventually(|| {
        ensure!(lab.proxy.logged(&["endpointslices", "forbidden"])?.len() > 1, "refused only once");
        Ok(())
    })?;
    let reaches = |servers: [_; 3]| {
        let mut pairs = [&kept, &gone, &new].into_iter().zip(servers);
        pairs.try_for_each(|(service, server)| {
            lab.pod.tcp(service.external_ip()).reaches(&[server]).map(drop)
        })
    };
    reaches([&lab.a1, &lab.a1, &lab.gateway])?;

    lab.apply(&grant("slices", &["endpointslices"]))?;
    reaches([&lab.a1, &lab.gateway, &lab.a1])
}
