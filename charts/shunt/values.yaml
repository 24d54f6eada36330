image:
  # Required, unless the chart came from a release.
  repository: ""
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Which nodes shunt takes from kube-proxy.
#   preflight: none. Each node only reports what would change.
#   labelled:  those labelled shunt/proxy=shunt.
#   all:       all but those labelled shunt/proxy=kube-proxy.
takeOver: labelled

# The API server's own URL, as `kubectl cluster-info` prints it. Its cluster IP will not do: that
# answers only once a proxy has programmed it. Empty: the one that kube-proxy uses.
apiServer: ""

# Fields of a KubeProxyConfiguration, such as `mode`. They are laid over kube-proxy's own.
# shunt's own are under `shunt`, as in `shunt: {scheduler: least-connections, eject: true}`.
# For direct forwarding: `{mode: ebpf, shunt: {forwarding: direct, ebpfXDPLinks: [eth0]}}`.
config: {}

# false: the config is part of the pod template, so a change rolls out node by node.
# true:  it is in the ConfigMap `shunt`, and every node follows a change at once.
liveConfig: false

# Mount the node's /run/netns and /var/lib/cni/results, read-only, so that `shunt explain --probe`
# can connect from a pod's network.
probeFromPods: true

kubeProxy:
  namespace: kube-system
  # The DaemonSet that a hook keeps off shunt's nodes. It need not exist. Empty: run no hook.
  daemonSet: kube-proxy
  # The label whose value is `kube-proxy` on its pods. On GKE it is `component`.
  podLabel: k8s-app
  # Start from kube-proxy's config.
  inheritConfig: true
  # The hook must run before a new cluster's nodes are ready, but never on an unreachable one.
  hookTolerations:
    - { key: CriticalAddonsOnly, operator: Exists }
    - { key: node-role.kubernetes.io/control-plane, operator: Exists }
    - { key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists }
    - { key: node.kubernetes.io/network-unavailable, operator: Exists }
    - { key: node.kubernetes.io/not-ready, operator: Exists }

updateStrategy:
  type: RollingUpdate
  rollingUpdate: { maxUnavailable: 1 }
minReadySeconds: 0
resources:
  requests: { cpu: 50m, memory: 32Mi }
# More environment variables, such as HTTPS_PROXY.
env: []
podAnnotations: {}
podLabels: {}

monitoring:
  # For the Prometheus Operator. It also serves the metrics on all the node's addresses.
  podMonitor:
    enabled: false
    interval: 30s
    labels: {}
  # A PrometheusRule.
  alerts:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    labels: { grafana_dashboard: "1" }
