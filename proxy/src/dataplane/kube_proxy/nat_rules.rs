//! Reads the nat table of kube-proxy's iptables or ipvs mode, as `iptables -S` lists it.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;

use crate::config::Mode;
use crate::dataplane::KubeProxyRules;
use crate::dataplane::xtables::words;
use crate::plan::PodMatch;

#[derive(Default)]
pub(super) struct Reader {
    mode: Option<Mode>,
    rules: KubeProxyRules,
    listed_addresses: Vec<IpAddr>,
    serves_every_address: bool,
}

impl Reader {
    pub(super) fn read_line(&mut self, line: &str) {
        match words(line).collect_vec().as_slice() {
            ["-N", "KUBE-PROXY-CANARY"] => drop(self.mode.get_or_insert(Mode::Iptables)),
            // A node keeps the canary when kube-proxy goes from iptables mode to ipvs mode.
            ["-N", "KUBE-LOAD-BALANCER"] => self.mode = Some(Mode::Ipvs),
            ["-A", "KUBE-SERVICES", words @ .., "-j", "KUBE-NODEPORTS"] => self.node_ports(words),
            ["-A", "KUBE-SERVICES", words @ .., "-j", "KUBE-MARK-MASQ"] => {
                let names_cluster_ips = |(set, fields): (&&str, &&str)| {
                    set.ends_with("-CLUSTER-IP") && *fields == "dst,dst"
                };
                if words.iter().tuple_windows().any(names_cluster_ips) {
                    self.cluster_ip_masquerade(words);
                }
            }
            ["-A", chain, words @ .., "-j", "KUBE-MARK-MASQ"]
                if chain.starts_with("KUBE-SVC-") || chain.starts_with("KUBE-SVL-") =>
            {
                self.cluster_ip_masquerade(words);
            }
            // Under masqueradeAll, only a Service with external policy Local shows the pod match.
            ["-A", chain, words @ ..] if chain.starts_with("KUBE-EXT-") => {
                self.rules.pods = self.rules.pods.take().or_else(|| pod_match(words));
            }
            _ => {}
        }
    }

    pub(super) fn finish(mut self) -> Option<(Mode, KubeProxyRules)> {
        if !self.serves_every_address {
            self.rules.node_port_addresses = Some(self.listed_addresses);
        }
        Some((self.mode?, self.rules))
    }

    fn node_ports(&mut self, words: &[&str]) {
        match (words.first(), value_of("-d", words).and_then(|it| it.parse::<IpNet>().ok())) {
            (Some(&"-d"), Some(address)) => {
                self.rules.localhost_node_ports |= address.addr().is_loopback();
                self.listed_addresses.push(address.addr());
            }
            (_, excluded) => {
                self.rules.localhost_node_ports = excluded.is_none();
                self.serves_every_address = true;
            }
        }
    }

    fn cluster_ip_masquerade(&mut self, words: &[&str]) {
        match pod_match(words) {
            Some(pods) => self.rules.pods = Some(pods),
            None => self.rules.masquerades_all = true,
        }
    }
}

fn pod_match(words: &[&str]) -> Option<PodMatch> {
    let by_link = || {
        let name = value_of("-i", words)?;
        Some(match name.strip_suffix('+') {
            Some(prefix) => PodMatch::LinkPrefix(prefix.into()),
            None => PodMatch::Link(name.into()),
        })
    };
    value_of("-s", words).and_then(|it| it.parse().ok()).map(PodMatch::Source).or_else(by_link)
}

/// Looks only before the first `-m`, so never in a comment.
fn value_of<'a>(option: &str, words: &[&'a str]) -> Option<&'a str> {
    let basic = words.iter().take_while(|word| **word != "-m");
    basic.skip_while(|word| **word != option).nth(1).copied()
}
