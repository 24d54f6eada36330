//! Finds the config file of a node's proxy in the cluster.

use anyhow::{Context, Result, anyhow};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};

use super::{Api, COMMAND_TIMEOUT};
use crate::input::shorten;

const SYSTEM: &str = "kube-system";
const SHUNT_PODS: &str = "app.kubernetes.io/name=shunt";
const KUBE_PROXY_PODS: &str = "k8s-app=kube-proxy";
/// Where the chart puts a pod's config, unless it is in the ConfigMap.
const ANNOTATION: &str = "shunt/config";
const SHUNT_MAP: &str = "shunt";
/// kubeadm's, and EKS's.
const KUBE_PROXY_MAPS: [&str; 2] = ["kube-proxy", "kube-proxy-config"];

pub(crate) struct ProxyConfig {
    /// As in `the ConfigMap kube-system/kube-proxy`.
    pub origin: String,
    /// A `KubeProxyConfiguration`.
    pub text: String,
}

impl Api {
    /// While shunt replaces kube-proxy, a cluster has the configs of both. So the proxy's pod on
    /// this node decides, if it can be seen.
    pub(crate) async fn proxy_config(&self) -> Result<ProxyConfig> {
        let found = tokio::time::timeout(COMMAND_TIMEOUT, self.find_proxy_config()).await;
        found.context("the API server does not answer").flatten()
    }

    async fn find_proxy_config(&self) -> Result<ProxyConfig> {
        let on_node = format!("spec.nodeName={}", self.node_name);
        let mut shunt = self.proxy_pod(SHUNT_PODS, &on_node).await;
        let runs_kube_proxy =
            shunt.is_none() && self.proxy_pod(KUBE_PROXY_PODS, &on_node).await.is_some();
        if shunt.is_none() && !runs_kube_proxy {
            shunt = self.proxy_pod(SHUNT_PODS, "").await;
        }
        let Some(pod) = shunt.map(|pod| pod.metadata) else {
            let ours = (!runs_kube_proxy).then_some(SHUNT_MAP);
            return self.config_map(SYSTEM, ours.into_iter().chain(KUBE_PROXY_MAPS)).await;
        };
        let (namespace, name) = (pod.namespace.unwrap_or_default(), pod.name.unwrap_or_default());
        match pod.annotations.unwrap_or_default().remove(ANNOTATION) {
            Some(text) => {
                let origin = format!("the pod {}", format!("{namespace}/{name}").escape_debug());
                Ok(ProxyConfig { origin, text })
            }
            None => self.config_map(&namespace, [SHUNT_MAP]).await,
        }
    }

    /// `None` too if pods may not be listed: the ConfigMaps may still be readable.
    async fn proxy_pod(&self, labels: &str, fields: &str) -> Option<DynamicObject> {
        let pods = kube::Api::<DynamicObject>::all_with(self.client(), &core_kind("Pod"));
        let selection = ListParams::default().labels(labels).fields(fields).limit(10);
        let mut pods = pods.list(&selection).await.ok()?.items.into_iter();
        pods.find(|pod| pod.data["spec"]["hostNetwork"] == true)
    }

    async fn config_map(
        &self,
        namespace: &str,
        names: impl IntoIterator<Item = &'static str>,
    ) -> Result<ProxyConfig> {
        let kind = core_kind("ConfigMap");
        let maps = kube::Api::<DynamicObject>::namespaced_with(self.client(), namespace, &kind);
        let namespace = namespace.escape_debug();
        let mut failure = None;
        for name in names {
            let origin = format!("the ConfigMap {namespace}/{name}");
            match maps.get_opt(name).await {
                Ok(map) => {
                    let files = map.iter().filter_map(|map| map.data["data"].as_object()).flatten();
                    let mut texts = files.filter_map(|(_, text)| text.as_str());
                    if let Some(text) = texts.find(|text| text.contains("KubeProxyConfiguration")) {
                        return Ok(ProxyConfig { origin, text: text.into() });
                    }
                }
                Err(kube::Error::Api(status)) if status.code == 403 => {
                    failure = Some(format!("you may not read the ConfigMaps of {namespace}"));
                }
                Err(error) => failure = Some(format!("cannot read {origin}: {}", shorten(error))),
            }
        }
        Err(anyhow!(failure.unwrap_or(format!("no ConfigMap of {namespace} holds it"))))
    }
}

fn core_kind(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", kind))
}
