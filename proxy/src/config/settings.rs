//! The settings in force, after defaults, precedence and validation.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::Scheduler;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Mode {
    #[default]
    Iptables,
    Ipvs,
    Nftables,
    Ebpf,
}

impl Mode {
    pub(crate) const ALL: [Mode; 4] = [Mode::Iptables, Mode::Ipvs, Mode::Nftables, Mode::Ebpf];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Mode::Iptables => "iptables",
            Mode::Ipvs => "ipvs",
            Mode::Nftables => "nftables",
            Mode::Ebpf => "ebpf",
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Settings {
    pub mode: Mode,
    /// The name of this node's Node object.
    pub node_name: SmolStr,
    pub source: SourceSettings,
    pub policy: Policy,
    pub pacing: Pacing,
    pub dataplane: DataplaneSettings,
    pub conntrack: ConntrackSettings,
    pub traffic: TrafficSettings,
    pub servers: ServerSettings,
    pub logging: LogSettings,
    pub oom_score_adj: i32,
}

/// Where the objects come from. With nothing set: the cluster that shunt runs in.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct SourceSettings {
    pub kubeconfig: Option<PathBuf>,
    /// The API server's URL, in place of the kubeconfig's.
    pub master: Option<String>,
    /// A file or folder that stands in for the cluster.
    pub manifests: Option<PathBuf>,
    /// Ask the API server for JSON, not protobuf.
    pub json_only: bool,
}

/// The settings that affect the plan.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Policy {
    pub detect_local: DetectLocal,
    pub masquerade_all: bool,
    /// Empty means every address of the node.
    pub node_port_addresses: Vec<NodePortAddress>,
    /// Set in iptables mode only.
    pub localhost_node_ports: bool,
    /// Stands in for the Node's primary address of its family.
    pub node_ip: Option<IpAddr>,
    /// The `AllowServiceExternalIPs` gate is off.
    pub ignore_external_ips: bool,
    /// For a Service that names none.
    pub scheduler: Scheduler,
    /// For a Service that does not say.
    pub ejects: bool,
    /// Likewise.
    pub delivery: Delivery,
}

/// How packets get to the chosen backend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Delivery {
    /// This node translates the destination, and replies come back through it.
    #[default]
    Nat,
    /// This node wraps the packet, and the backend's node answers the client.
    Direct,
}

impl Delivery {
    pub(crate) const ALL: [Delivery; 2] = [Delivery::Nat, Delivery::Direct];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Delivery::Nat => "nat",
            Delivery::Direct => "direct",
        }
    }
}

/// Link names hold only ASCII letters, digits, `-`, `.` and `_`, and at most 15 bytes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum DetectLocal {
    /// At most one range per family.
    ClusterCidr(Vec<IpNet>),
    NodeCidr,
    BridgeInterface(SmolStr),
    InterfaceNamePrefix(SmolStr),
}

impl Default for DetectLocal {
    fn default() -> Self {
        DetectLocal::ClusterCidr(Vec::new())
    }
}

/// One entry of `--nodeport-addresses`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NodePortAddress {
    Range(IpNet),
    Primary,
    Localhost,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Pacing {
    /// The least pause between the end of one sync and the start of the next.
    pub min_sync_period: Duration,
    /// The kernel is checked against the plan at least this often.
    pub sync_period: Duration,
}

impl Default for Pacing {
    fn default() -> Self {
        Pacing { min_sync_period: Duration::ZERO, sync_period: Duration::from_secs(30) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct DataplaneSettings {
    /// One bit of the packet mark, which asks for masquerade.
    pub mark: u32,
    /// One bit of the connection mark, which says that shunt translated the connection.
    pub connection_mark: u32,
    /// The rules log what they reject or drop, so that it can be counted.
    pub logs_refusals: bool,
    pub ipvs: IpvsSettings,
    pub ebpf: EbpfSettings,
}

impl DataplaneSettings {
    pub(crate) fn marks(&self) -> Marks {
        Marks { masquerade: self.mark, connection: self.connection_mark }
    }
}

/// The two bits of [`DataplaneSettings`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Marks {
    pub masquerade: u32,
    pub connection: u32,
}

impl Marks {
    /// The first release marked connections with the masquerade bit, and they may still be open.
    pub(crate) fn of_older_connections(self) -> u32 {
        self.masquerade
    }
}

impl Default for DataplaneSettings {
    fn default() -> Self {
        DataplaneSettings {
            mark: 1 << 14,
            connection_mark: 1 << 12,
            logs_refusals: true,
            ipvs: IpvsSettings::default(),
            ebpf: EbpfSettings::default(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct IpvsSettings {
    pub scheduler: SmolStr,
    pub exclude_cidrs: Vec<IpNet>,
    pub strict_arp: bool,
    /// Zero keeps the kernel's value, here and in the next two.
    pub tcp_timeout: Duration,
    pub tcp_fin_timeout: Duration,
    pub udp_timeout: Duration,
}

impl Default for IpvsSettings {
    fn default() -> Self {
        IpvsSettings {
            scheduler: SmolStr::new_static("rr"),
            exclude_cidrs: Vec::new(),
            strict_arp: false,
            tcp_timeout: Duration::ZERO,
            tcp_fin_timeout: Duration::ZERO,
            udp_timeout: Duration::ZERO,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct EbpfSettings {
    /// `--ebpf-pin-root`: a bpffs, under which shunt keeps a folder of its own.
    pub pin_root: PathBuf,
    pub xdp_links: Vec<SmolStr>,
}

impl Default for EbpfSettings {
    fn default() -> Self {
        EbpfSettings { pin_root: "/sys/fs/bpf".into(), xdp_links: Vec::new() }
    }
}

/// A zero or `false` leaves the kernel's value alone.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ConntrackSettings {
    pub max_per_core: u32,
    pub min: u32,
    pub tcp_established_timeout: Duration,
    pub tcp_close_wait_timeout: Duration,
    pub tcp_be_liberal: bool,
    /// Leave `nf_conntrack_tcp_be_liberal` alone, instead of turning it on by default.
    pub tcp_strict: bool,
    pub udp_timeout: Duration,
    pub udp_stream_timeout: Duration,
}

impl Default for ConntrackSettings {
    fn default() -> Self {
        ConntrackSettings {
            max_per_core: 32_768,
            min: 131_072,
            tcp_established_timeout: Duration::from_secs(24 * 3600),
            tcp_close_wait_timeout: Duration::from_secs(3600),
            tcp_be_liberal: false,
            tcp_strict: false,
            udp_timeout: Duration::ZERO,
            udp_stream_timeout: Duration::ZERO,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct TrafficSettings {
    pub is_on: bool,
    /// How many Service ports get series of their own, and how many backends.
    pub series_limit: usize,
    pub has_backend_series: bool,
    /// New connections a second.
    pub sample_above: u32,
}

impl Default for TrafficSettings {
    fn default() -> Self {
        TrafficSettings {
            is_on: true,
            series_limit: 500,
            has_backend_series: false,
            sample_above: 5000,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ServerSettings {
    pub healthz: Option<SocketAddr>,
    pub metrics: Option<SocketAddr>,
    /// Exit when either cannot be bound, rather than try again.
    pub bind_hard_fail: bool,
}

impl Default for ServerSettings {
    fn default() -> Self {
        ServerSettings {
            healthz: Some((Ipv4Addr::UNSPECIFIED, 10256).into()),
            metrics: Some((Ipv4Addr::LOCALHOST, 10249).into()),
            bind_hard_fail: false,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct LogSettings {
    pub format: LogFormat,
    pub verbosity: u32,
    /// Only warnings and errors go to standard error, and the rest to standard output.
    pub split_streams: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
}

impl LogFormat {
    pub(super) fn name(self) -> &'static str {
        match self {
            LogFormat::Text => "text",
            LogFormat::Json => "json",
        }
    }
}
