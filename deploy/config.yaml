apiVersion: v1
kind: ConfigMap
metadata:
  name: shunt
  namespace: kube-system
data:
  # Set these to the API server's own address, as `kubectl cluster-info` prints it.
  # Its cluster IP will not do: that answers only once shunt has programmed it.
  apiServerHost: control-plane.invalid
  apiServerPort: "6443"
  config.conf: |
    apiVersion: kubeproxy.config.k8s.io/v1alpha1
    kind: KubeProxyConfiguration
    # iptables, ipvs, nftables or ebpf.
    mode: nftables
    # The range of all pods' addresses, so that traffic from elsewhere is masqueraded.
    clusterCIDR: ""
