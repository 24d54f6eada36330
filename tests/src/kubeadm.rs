//! What kubeadm would install.

use anyhow::Result;
use serde_json::Value;

use crate::network::CONTROL_PLANE;
use crate::{Addresses, Lab};

impl Lab {
    /// kube-proxy's account, RBAC, ConfigMap and DaemonSet, for the lab's API server.
    pub fn kubeadm_manifests(&self) -> Result<Vec<Value>> {
        let version = self.node_a.run("kubeadm version -o short")?;
        let printed = self.node_a.run(&format!(
            "kubeadm init phase addon kube-proxy --print-manifest \
             --kubernetes-version {version} --apiserver-advertise-address {}",
            Addresses::twins(CONTROL_PLANE).v4
        ))?;
        Ok(serde_saphyr::from_multiple(&printed)?)
    }
}
