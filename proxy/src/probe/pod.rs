//! A pod's addresses, from the results of CNI plugins that the node's runtime keeps. This needs no
//! right to read the cluster's pods.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result};
use ipnet::IpNet;
use itertools::Itertools;
use serde::Deserialize;

use crate::input::{files, limits};
use crate::state::ObjectKey;

const RESULTS: &str = "/var/lib/cni/results";
/// The pod's link to the cluster's network.
const LINK: &str = "eth0";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Attachment {
    if_name: String,
    cni_args: Vec<(String, String)>,
    result: PluginResult,
}

#[derive(Deserialize)]
struct PluginResult {
    ips: Vec<Assignment>,
}

#[derive(Deserialize)]
struct Assignment {
    address: IpNet,
}

/// One of each family that the pod has.
pub(super) fn addresses(pod: &ObjectKey) -> Result<Vec<IpAddr>> {
    addresses_in(Path::new(RESULTS), pod).with_context(|| {
        format!(
            "{RESULTS} has no pod {pod}; run this on the pod's node, or give its address with --from. A pod with hostNetwork is --from node"
        )
    })
}

fn addresses_in(folder: &Path, pod: &ObjectKey) -> Option<Vec<IpAddr>> {
    let of_pod = fs::read_dir(folder).ok()?.flatten().filter_map(|file| {
        let text = files::read_text(&file.path(), limits::CONFIG_BYTES).ok()?;
        let Attachment { if_name, cni_args, result } = serde_json::from_str(&text).ok()?;
        let says = |key, value: &str| cni_args.iter().any(|it| it.0 == key && it.1 == value);
        let ips = result.ips.iter().map(|it| it.address.addr()).filter(|ip| !ip.is_loopback());
        let ips = ips.unique_by(IpAddr::is_ipv4).collect_vec();
        let is_wanted =
            says("K8S_POD_NAMESPACE", &pod.namespace) && says("K8S_POD_NAME", &pod.name);
        let written = file.metadata().ok()?.modified().ok()?;
        (is_wanted && if_name == LINK && !ips.is_empty()).then_some((written, ips))
    });
    // The result for an earlier pod of that name may linger.
    of_pod.max().map(|(_, ips)| ips)
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use serde_json::json;

    use super::*;

    #[test]
    fn the_latest_result_for_the_pods_own_link_counts() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("broken"), "{").unwrap();
        for (second, (namespace, link, ip)) in [
            ("shop", "eth0", "10.0.0.9"),
            ("shop", "eth0", "10.0.0.2"),
            ("shop", "net1", "10.0.0.3"),
            ("shop", "eth0", "127.0.0.1"),
            ("other", "eth0", "10.0.0.4"),
        ]
        .into_iter()
        .enumerate()
        {
            let result = json!({
                "ifName": link,
                "cniArgs": [["K8S_POD_NAMESPACE", namespace], ["K8S_POD_NAME", "web"]],
                "result": { "ips": [{ "address": format!("{ip}/24") }] },
            });
            let file = fs::File::create(folder.path().join(second.to_string())).unwrap();
            serde_json::to_writer(&file, &result).unwrap();
            file.set_modified(UNIX_EPOCH + Duration::from_secs(second as u64)).unwrap();
        }
        let find = |name: &str| {
            addresses_in(folder.path(), &ObjectKey { namespace: "shop".into(), name: name.into() })
        };
        assert_eq!(find("web"), Some(vec!["10.0.0.2".parse().unwrap()]));
        assert_eq!(find("db"), None);
    }
}
