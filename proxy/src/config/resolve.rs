//! Turns the raw values into the `Settings` of the chosen mode, and checks their combinations.

use anyhow::{Context, Result, ensure};
use smol_str::SmolStr;

use super::Scheduler;
use super::settings::*;
use super::table::Config;
use super::value::{JSON_TYPE, Listen, LocalMode, Value};

pub(super) const EXTERNAL_IPS_GATE: &str = "AllowServiceExternalIPs";

impl Config {
    pub(super) fn resolve(&self) -> Result<Settings> {
        let socket = |listen| match listen {
            Listen::Socket(socket) => Some(socket),
            Listen::Disabled | Listen::Ip(_) => None,
        };
        Ok(Settings {
            mode: self.mode,
            node_name: self.node_name()?,
            source: SourceSettings {
                kubeconfig: self.kubeconfig.clone(),
                master: Some(self.master.clone()).filter(|url| !url.is_empty()),
                manifests: self.manifests.clone(),
                json_only: self.api_content_type == JSON_TYPE,
            },
            policy: self.policy()?,
            pacing: self.pacing()?,
            dataplane: self.dataplane(),
            conntrack: ConntrackSettings {
                max_per_core: self.conntrack_max_per_core.0.unsigned_abs(),
                min: self.conntrack_min.0.unsigned_abs(),
                tcp_established_timeout: self.conntrack_tcp_established,
                tcp_close_wait_timeout: self.conntrack_tcp_close_wait,
                tcp_be_liberal: self.conntrack_tcp_be_liberal,
                tcp_strict: self.conntrack_tcp_strict,
                udp_timeout: self.conntrack_udp,
                udp_stream_timeout: self.conntrack_udp_stream,
            },
            traffic: TrafficSettings {
                is_on: self.track_traffic,
                series_limit: self.traffic_series_limit.0.unsigned_abs() as usize,
                has_backend_series: self.traffic_backend_series,
                sample_above: self.traffic_sample_above.0.unsigned_abs(),
            },
            servers: ServerSettings {
                healthz: socket(self.healthz),
                metrics: socket(self.metrics),
                bind_hard_fail: self.bind_hard_fail,
            },
            logging: LogSettings {
                format: self.log_format,
                verbosity: self.verbosity.0.unsigned_abs(),
                split_streams: match self.log_format {
                    LogFormat::Text => self.log_text_split,
                    LogFormat::Json => self.log_json_split,
                },
            },
            oom_score_adj: self.oom_score_adj.0,
        })
    }

    fn node_name(&self) -> Result<SmolStr> {
        let name = match self.hostname_override.as_str() {
            "" => {
                let name = nix::unistd::gethostname().context("cannot read the host name")?;
                name.to_string_lossy().into_owned()
            }
            name => name.into(),
        };
        Ok(name.trim().to_lowercase().into())
    }

    fn policy(&self) -> Result<Policy> {
        let node_port_addresses = match self.node_port_addresses.as_slice() {
            [] if self.on_nftables() => vec![NodePortAddress::Primary],
            given => given.to_vec(),
        };
        Ok(Policy {
            detect_local: self.detect_local()?,
            masquerade_all: match self.on_nftables() {
                true => self.nftables_masquerade_all,
                false => self.iptables_masquerade_all,
            },
            node_port_addresses,
            localhost_node_ports: self.serves_localhost(),
            node_ip: Some(self.bind_address).filter(|ip| !ip.is_unspecified()),
            ignore_external_ips: self.feature_gates.get(EXTERNAL_IPS_GATE) == Some(&false),
            ejects: self.eject,
            delivery: if self.mode == Mode::Ebpf { self.forwarding } else { Delivery::Nat },
            scheduler: match self.scheduler {
                Scheduler::Default if self.mode != Mode::Ipvs => {
                    Scheduler::nearest_to_ipvs(self.ipvs_scheduler.0)
                }
                given => given,
            },
        })
    }

    /// Whether `--nodeport-addresses` asks for loopback, and does not merely include it.
    pub(super) fn names_localhost(&self) -> bool {
        self.node_port_addresses.iter().any(|entry| match entry {
            NodePortAddress::Range(range) => range.network().is_loopback(),
            keyword => *keyword == NodePortAddress::Localhost,
        })
    }

    pub(super) fn serves_localhost(&self) -> bool {
        match self.mode {
            Mode::Iptables => self.localhost_node_ports,
            Mode::Nftables | Mode::Ebpf => self.names_localhost(),
            Mode::Ipvs => false,
        }
    }

    fn detect_local(&self) -> Result<DetectLocal> {
        let required = |name: &SmolStr, setting| {
            let mode = self.detect_local.to_json();
            ensure!(
                !name.is_empty(),
                "--detect-local-mode (detectLocalMode) {mode} needs {setting}"
            );
            Ok(name.clone())
        };
        Ok(match self.detect_local {
            LocalMode::ClusterCidr => DetectLocal::ClusterCidr(self.cluster_cidr.0.clone()),
            LocalMode::NodeCidr => DetectLocal::NodeCidr,
            LocalMode::BridgeInterface => DetectLocal::BridgeInterface(required(
                &self.bridge.0,
                "--pod-bridge-interface (detectLocal.bridgeInterface)",
            )?),
            LocalMode::InterfaceNamePrefix => DetectLocal::InterfaceNamePrefix(required(
                &self.link_prefix.0,
                "--pod-interface-name-prefix (detectLocal.interfaceNamePrefix)",
            )?),
        })
    }

    fn pacing(&self) -> Result<Pacing> {
        let (flag, section, least, period) = match self.mode {
            Mode::Iptables => {
                ("iptables", "iptables", self.iptables_min_sync_period, self.iptables_sync_period)
            }
            Mode::Nftables | Mode::Ebpf => {
                ("iptables", "nftables", self.nftables_min_sync_period, self.nftables_sync_period)
            }
            Mode::Ipvs => ("ipvs", "ipvs", self.ipvs_min_sync_period, self.ipvs_sync_period),
        };
        ensure!(
            least <= period.0,
            "invalid value {} for --{flag}-min-sync-period ({section}.minSyncPeriod): \
             expected at most the sync period, {}",
            least.to_json(),
            period.to_json(),
        );
        Ok(Pacing { min_sync_period: least, sync_period: period.0 })
    }

    fn dataplane(&self) -> DataplaneSettings {
        let bit = match self.on_nftables() {
            true => self.nftables_masquerade_bit,
            false => self.iptables_masquerade_bit,
        };
        DataplaneSettings {
            mark: 1 << bit.0,
            connection_mark: 1 << self.connection_mark_bit.0,
            logs_refusals: self.track_traffic,
            ipvs: IpvsSettings {
                scheduler: match self.ipvs_scheduler.0 {
                    "" => IpvsSettings::default().scheduler,
                    name => SmolStr::new_static(name),
                },
                exclude_cidrs: self.ipvs_exclude_cidrs.clone(),
                strict_arp: self.ipvs_strict_arp,
                tcp_timeout: self.ipvs_tcp_timeout,
                tcp_fin_timeout: self.ipvs_tcp_fin_timeout,
                udp_timeout: self.ipvs_udp_timeout,
            },
            ebpf: EbpfSettings {
                pin_root: self.pin_root.clone(),
                xdp_links: self.xdp_links.iter().map(|name| name.0.clone()).collect(),
            },
        }
    }
}
