//! Every setting, described once. The flags, the config file, `/configz` and the reference in
//! `docs/configuration.md` all come from here. Two rows may share a flag, which then sets both.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::setting::Effect::{Never, Only};
use super::setting::{self, Spec, both, field, flag, table};
use super::value::*;
use super::{Delivery, LogFormat, Mode, NodePortAddress, Scheduler};

pub(super) type Setting = setting::Setting<Config>;
type Effect = setting::Effect<Config>;

const IPTABLES: Effect = Only("in iptables mode", |config| config.mode == Mode::Iptables);
const IPVS: Effect = Only("in ipvs mode", |config| config.mode == Mode::Ipvs);
const EBPF: Effect = Only("in ebpf mode", |config| config.mode == Mode::Ebpf);
const ON_XTABLES: Effect = Only("in iptables and ipvs mode", |config| !config.on_nftables());
const ON_NFTABLES: Effect = Only("in nftables and ebpf mode", Config::on_nftables);
const CLUSTER: Effect = Only("without --manifests", |config| config.manifests.is_none());
const TEXT: Effect = Only("to text logs", |config| config.log_format == LogFormat::Text);
const JSON: Effect = Only("to JSON logs", |config| config.log_format == LogFormat::Json);
const UNBUFFERED: Effect = Never("each log line is written at once");
const FEW_REQUESTS: Effect = Never("shunt holds a few watches open and sends little else");
const NO_MACHINE_ID: Effect = Never("shunt reads no identifier of the machine");
const NO_CGROUP: Effect = Never("shunt attaches no program to a cgroup");
const WINDOWS: Effect = Never("shunt runs on Linux only");

table! {
    /// How Services are programmed: iptables, ipvs, nftables or ebpf.
    mode: Mode = "iptables", both("proxy-mode", "mode");
    /// A KubeProxyConfiguration file, followed for changes. It replaces most flags.
    config: Option<PathBuf> = "", flag("config").overrides_file();
    /// Write the settings in force to this file, as a KubeProxyConfiguration, and exit.
    write_config_to: Option<PathBuf> = "", flag("write-config-to").overrides_file();
    /// Remove what any mode of shunt or kube-proxy left in the kernel, and exit.
    cleanup: bool = "false", flag("cleanup").overrides_file();
    /// Set the sysctls that need full privilege, and exit. A later run needs only CAP_NET_ADMIN.
    init_only: bool = "false", flag("init-only").overrides_file();
    /// Print the version and exit.
    version: VersionFlag = "false", flag("version").overrides_file();

    /// The name of this node's Node object, if it is not the host name.
    hostname_override: String = "", both("hostname-override", "hostnameOverride").overrides_file();
    /// How to reach the API server. Without it, shunt uses its pod's service account.
    kubeconfig: Option<PathBuf> = "",
        both("kubeconfig", "clientConnection.kubeconfig").effect(CLUSTER);
    /// The API server's URL, in place of the one in the kubeconfig.
    master: String = "", flag("master").overrides_file().effect(CLUSTER);
    /// The encoding to ask the API server for: the default, or application/json.
    api_content_type: ContentType = "application/vnd.kubernetes.protobuf",
        both("kube-api-content-type", "clientConnection.contentType").effect(CLUSTER);
    /// A file or folder of Services, EndpointSlices and Nodes to read instead of a cluster.
    manifests: Option<PathBuf> = "", both("manifests", "shunt.manifests").overrides_file();

    /// Overrides the Node's primary address, unless it is 0.0.0.0 or ::. Nothing binds to it.
    bind_address: IpAddr = "0.0.0.0", both("bind-address", "bindAddress");
    /// Where NodePorts answer: CIDRs, primary, localhost or all. Unset, it means every address in
    /// iptables and ipvs mode, and primary in nftables and ebpf mode.
    node_port_addresses: Vec<NodePortAddress> = "", both("nodeport-addresses", "nodePortAddresses");
    /// Let IPv4 NodePorts answer on 127.0.0.1 too.
    localhost_node_ports: bool = "true",
        both("iptables-localhost-nodeports", "iptables.localhostNodePorts").effect(IPTABLES);
    /// How to tell that a packet comes from a pod: ClusterCIDR, NodeCIDR, BridgeInterface or
    /// InterfaceNamePrefix.
    detect_local: LocalMode = "ClusterCIDR", both("detect-local-mode", "detectLocalMode");
    /// The range of all pods' addresses, or one range for each family.
    cluster_cidr: RangePerFamily = "", both("cluster-cidr", "clusterCIDR")
        .effect(Only("to ClusterCIDR detection", |c| c.detect_local == LocalMode::ClusterCidr));
    /// The bridge on which pods' packets arrive.
    bridge: LinkName = "", both("pod-bridge-interface", "detectLocal.bridgeInterface").effect(
        Only("to BridgeInterface detection", |c| c.detect_local == LocalMode::BridgeInterface));
    /// The prefix of the names of pods' interfaces.
    link_prefix: LinkName = "", both("pod-interface-name-prefix", "detectLocal.interfaceNamePrefix")
        .effect(Only("to InterfaceNamePrefix detection",
            |c| c.detect_local == LocalMode::InterfaceNamePrefix));
    /// AllowServiceExternalIPs=false turns externalIPs off. Other gates only log a warning.
    feature_gates: Gates = "", both("feature-gates", "featureGates");

    /// Masquerade all traffic to cluster IPs, whoever sends it.
    iptables_masquerade_all: bool = "false",
        both("masquerade-all", "iptables.masqueradeAll").effect(ON_XTABLES);
    /// The same.
    nftables_masquerade_all: bool = "false",
        both("masquerade-all", "nftables.masqueradeAll").effect(ON_NFTABLES);
    /// The bit of the packet mark that asks for masquerade, from 0 to 31.
    iptables_masquerade_bit: Bounded<0, 31> = "14",
        both("iptables-masquerade-bit", "iptables.masqueradeBit").literal_zero().effect(ON_XTABLES);
    /// The same.
    nftables_masquerade_bit: Bounded<0, 31> = "14",
        both("iptables-masquerade-bit", "nftables.masqueradeBit").literal_zero().effect(ON_NFTABLES);
    /// The bit of the connection mark that shunt sets on what it translates, from 0 to 31.
    connection_mark_bit: Bounded<0, 31> = "12",
        both("connection-mark-bit", "shunt.connectionMarkBit").literal_zero().overrides_file();
    /// How often the kernel is checked and repaired.
    iptables_sync_period: Period = "30s",
        both("iptables-sync-period", "iptables.syncPeriod").effect(IPTABLES);
    /// The same.
    nftables_sync_period: Period = "30s",
        both("iptables-sync-period", "nftables.syncPeriod").effect(ON_NFTABLES);
    /// How often the kernel is checked and repaired.
    ipvs_sync_period: Period = "30s", both("ipvs-sync-period", "ipvs.syncPeriod").effect(IPVS);
    /// The minimum pause between two syncs.
    iptables_min_sync_period: Duration = "0s",
        both("iptables-min-sync-period", "iptables.minSyncPeriod").effect(IPTABLES);
    /// The same.
    nftables_min_sync_period: Duration = "0s",
        both("iptables-min-sync-period", "nftables.minSyncPeriod").effect(ON_NFTABLES);
    /// The minimum pause between two syncs.
    ipvs_min_sync_period: Duration = "0s",
        both("ipvs-min-sync-period", "ipvs.minSyncPeriod").effect(IPVS);

    /// How a backend is picked, unless a Service says otherwise: random, round-robin,
    /// least-connections, source-hash or flow-hash. Unset, it follows --ipvs-scheduler.
    scheduler: Scheduler = "", both("scheduler", "shunt.scheduler").overrides_file();
    /// Send no new connections to a backend that fails them, unless a Service says otherwise.
    eject: bool = "false", both("eject", "shunt.eject").overrides_file();
    /// The kernel's scheduler that picks a backend, such as rr, lc or mh. Other modes use their
    /// nearest one. Unset, it means rr in ipvs mode, and random in the others.
    ipvs_scheduler: IpvsScheduler = "", both("ipvs-scheduler", "ipvs.scheduler").effect(Only(
        "in ipvs mode, or without --scheduler",
        |c| c.mode == Mode::Ipvs || c.scheduler == Scheduler::Default));
    /// Ranges whose virtual servers belong to someone else, and are never removed.
    ipvs_exclude_cidrs: Vec<IpNet> = "", both("ipvs-exclude-cidrs", "ipvs.excludeCIDRs");
    /// Do not answer ARP for Service addresses (arp_ignore=1, arp_announce=2).
    ipvs_strict_arp: bool = "false", both("ipvs-strict-arp", "ipvs.strictARP").effect(IPVS);
    /// How long IPVS remembers an idle TCP connection. Zero keeps the kernel's value.
    ipvs_tcp_timeout: Duration = "0s", both("ipvs-tcp-timeout", "ipvs.tcpTimeout").effect(IPVS);
    /// How long IPVS remembers a TCP connection after a FIN. Zero keeps the kernel's value.
    ipvs_tcp_fin_timeout: Duration = "0s",
        both("ipvs-tcpfin-timeout", "ipvs.tcpFinTimeout").effect(IPVS);
    /// How long IPVS remembers an idle UDP flow. Zero keeps the kernel's value.
    ipvs_udp_timeout: Duration = "0s", both("ipvs-udp-timeout", "ipvs.udpTimeout").effect(IPVS);

    /// The cgroup v2 folder that holds the node's processes and its pods.
    cgroup_root: PathBuf = "/sys/fs/cgroup",
        both("ebpf-cgroup-root", "shunt.ebpfCgroupRoot").overrides_file().effect(NO_CGROUP);
    /// A bpffs, where programs and maps are pinned so that they outlive the process.
    pin_root: PathBuf = "/sys/fs/bpf", both("ebpf-pin-root", "shunt.ebpfPinRoot").overrides_file();
    /// How outside clients of load balancer and external addresses reach a backend, unless a
    /// Service says otherwise: nat or direct.
    forwarding: Delivery = "nat", both("forwarding", "shunt.forwarding").overrides_file().effect(EBPF);
    /// The links on which the shortcut and direct forwarding run in XDP. On the others they run in tc.
    xdp_links: Vec<LinkName> = "",
        both("ebpf-xdp-links", "shunt.ebpfXDPLinks").overrides_file().effect(EBPF);

    /// Count each Service's connections, failures and bytes, for the metrics and the commands.
    track_traffic: bool = "true", both("track-traffic", "shunt.trackTraffic").overrides_file();
    /// The most Service ports that get series of their own, and the most backends.
    traffic_series_limit: Count = "500",
        both("traffic-series-limit", "shunt.trafficSeriesLimit").literal_zero().overrides_file();
    /// Give backends series of their own too.
    traffic_backend_series: bool = "false",
        both("traffic-backend-series", "shunt.trafficBackendSeries").overrides_file();
    /// Track only a sample of the new connections while there are more than this in a second.
    traffic_sample_above: Bounded<1, { i32::MAX }> = "5000",
        both("traffic-sample-above", "shunt.trafficSampleAbove").overrides_file();

    /// Raise the conntrack table's limit to this many entries for each CPU. Zero keeps the limit.
    conntrack_max_per_core: Count = "32768",
        both("conntrack-max-per-core", "conntrack.maxPerCore").literal_zero();
    /// Raise the conntrack table's limit to at least this, however few CPUs there are.
    conntrack_min: Count = "131072", both("conntrack-min", "conntrack.min").literal_zero()
        .effect(Only("with a limit per core above zero", |c| c.conntrack_max_per_core.0 > 0));
    /// How long conntrack remembers an idle TCP connection. Zero keeps the kernel's value.
    conntrack_tcp_established: Duration = "24h0m0s",
        both("conntrack-tcp-timeout-established", "conntrack.tcpEstablishedTimeout").literal_zero();
    /// How long conntrack remembers a TCP connection in CLOSE_WAIT. Zero keeps the kernel's value.
    conntrack_tcp_close_wait: Duration = "1h0m0s",
        both("conntrack-tcp-timeout-close-wait", "conntrack.tcpCloseWaitTimeout").literal_zero();
    /// Have conntrack accept TCP packets outside the window, and exit if that cannot be set.
    /// Without it, shunt sets it where it can.
    conntrack_tcp_be_liberal: bool = "false",
        both("conntrack-tcp-be-liberal", "conntrack.tcpBeLiberal");
    /// Leave nf_conntrack_tcp_be_liberal as it is, instead of turning it on. While it is off, a TCP
    /// packet outside the window can reset its connection.
    conntrack_tcp_strict: bool = "false",
        both("conntrack-tcp-strict", "shunt.conntrackTcpStrict").overrides_file()
        .effect(Only("without --conntrack-tcp-be-liberal", |c| !c.conntrack_tcp_be_liberal));
    /// How long conntrack remembers an unanswered UDP flow. Zero keeps the kernel's value.
    conntrack_udp: Duration = "0s", both("conntrack-udp-timeout", "conntrack.udpTimeout");
    /// How long conntrack remembers an answered UDP flow. Zero keeps the kernel's value.
    conntrack_udp_stream: Duration = "0s",
        both("conntrack-udp-timeout-stream", "conntrack.udpStreamTimeout");

    /// Where /healthz and /livez are served, or disabled.
    healthz: Listen = "0.0.0.0:10256", both("healthz-bind-address", "healthzBindAddress");
    /// The port for a --healthz-bind-address that names none. Zero disables the server.
    healthz_port: Bounded<0, 65535> = "10256", flag("healthz-port");
    /// Where /metrics, /configz and the other pages are served, or disabled.
    metrics: Listen = "127.0.0.1:10249", both("metrics-bind-address", "metricsBindAddress");
    /// The port for a --metrics-bind-address that names none. Zero disables the server.
    metrics_port: Bounded<0, 65535> = "10249", flag("metrics-port");
    /// Exit when either of the two servers cannot bind, rather than try again.
    bind_hard_fail: bool = "false", both("bind-address-hard-fail", "bindAddressHardFail");
    /// shunt's OOM score adjustment, from -1000 to 1000. The lower, the later it is killed.
    oom_score_adj: Bounded<-1000, 1000> = "-999", both("oom-score-adj", "oomScoreAdj").literal_zero();

    /// How much to log: 2 adds each sync, 5 all detail, and 6 the libraries' own logs.
    verbosity: Count = "0", both("v", "logging.verbosity").overrides_file();
    /// The form of the logs: text or json.
    log_format: LogFormat = "text", both("logging-format", "logging.format").overrides_file();
    /// Send only warnings and errors to standard error, and the rest to standard output.
    log_text_split: bool = "false",
        both("log-text-split-stream", "logging.options.text.splitStream").overrides_file().effect(TEXT);
    /// Send only warnings and errors to standard error, and the rest to standard output.
    log_json_split: bool = "false",
        both("log-json-split-stream", "logging.options.json.splitStream").overrides_file().effect(JSON);

    /// Buffer size for text logs.
    log_text_buffer: Quantity = "0",
        both("log-text-info-buffer-size", "logging.options.text.infoBufferSize")
            .overrides_file().effect(UNBUFFERED);
    /// Buffer size for JSON logs.
    log_json_buffer: Quantity = "0",
        both("log-json-info-buffer-size", "logging.options.json.infoBufferSize")
            .overrides_file().effect(UNBUFFERED);
    /// Time between flushes of the logs.
    log_flush: FlushPeriod = "5s",
        both("log-flush-frequency", "logging.flushFrequency").overrides_file().effect(UNBUFFERED);
    /// Log levels by source file.
    vmodule: FileLevels = "", both("vmodule", "logging.vmodule").overrides_file()
        .effect(Never("its patterns name kube-proxy's source files; use -v"));
    /// Time between replays of all objects.
    config_sync_period: Period = "15m0s", both("config-sync-period", "configSyncPeriod")
        .effect(Never("the watches report every change, and the sync period sets how often rules are repaired"));
    /// Requests a second to the API server.
    api_qps: f32 = "5", both("kube-api-qps", "clientConnection.qps").effect(FEW_REQUESTS);
    /// Requests in a burst to the API server.
    api_burst: Count = "10", both("kube-api-burst", "clientConnection.burst").effect(FEW_REQUESTS);
    /// Encodings of answers from the API server.
    api_accept: String = "", field("clientConnection.acceptContentTypes")
        .effect(Never("contentType decides what shunt asks for"));
    /// Serve Go's profiler.
    profiling: bool = "false", both("profiling", "enableProfiling")
        .effect(Never("shunt has no built-in profiler; use perf"));
    /// Export the metrics that a release hid.
    hidden_metrics: String = "", both("show-hidden-metrics-for-version", "showHiddenMetricsForVersion")
        .effect(Never("shunt hides no metrics"));
    /// Files that hold the boot ID.
    boot_id_file: String = "/proc/sys/kernel/random/boot_id",
        flag("boot-id-file").overrides_file().effect(NO_MACHINE_ID);
    /// Files that hold the machine ID.
    machine_id_file: String = "/etc/machine-id,/var/lib/dbus/machine-id",
        flag("machine-id-file").overrides_file().effect(NO_MACHINE_ID);
    /// Ports for a proxy in user space.
    port_range: String = "", field("portRange").effect(Never("no traffic passes through user space"));
    /// Run as a Windows service.
    windows_service: bool = "false", field("windowsRunAsService").effect(WINDOWS);
    /// The Windows network.
    windows_network: String = "", field("winkernel.networkName").effect(WINDOWS);
    /// The Windows source address.
    windows_source_vip: String = "", field("winkernel.sourceVip").effect(WINDOWS);
    /// Direct server return on Windows.
    windows_dsr: bool = "false", field("winkernel.enableDSR").effect(WINDOWS);
    /// The Windows root endpoint.
    windows_root_endpoint: String = "", field("winkernel.rootHnsEndpointName").effect(WINDOWS);
    /// Forward health checks on Windows.
    windows_forward_health: bool = "false", field("winkernel.forwardHealthCheckVip").effect(WINDOWS);
}

impl Config {
    /// The mode takes its settings from the file's `nftables` section.
    pub(super) fn on_nftables(&self) -> bool {
        matches!(self.mode, Mode::Nftables | Mode::Ebpf)
    }
}
