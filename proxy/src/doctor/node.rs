//! The node's settings on which every mode depends.

use std::fs;

use itertools::Itertools;

use super::{Finding, Grade};
use crate::dataplane::xtables;
use crate::kernel::sysctl;

pub(super) fn iptables_variant() -> Finding {
    const CHECK: &str = "iptables variant";
    match xtables::IptablesTools::default().variant() {
        Ok(variant) => Finding::ok(CHECK, format!("this node uses iptables-{variant}")),
        Err(error) => Finding::not_ok(
            Grade::Warning,
            CHECK,
            format!("{error:#}"),
            "install iptables: without it, no mode can get Service traffic past a FORWARD policy of DROP",
        ),
    }
}

/// IPv6 is checked only if the node has an IPv6 address other than loopback and link-local.
pub(super) fn forwarding() -> Vec<Finding> {
    let check = |family: &str, name: &str, grade| {
        let (check, shown) = (format!("{family} forwarding"), name.replace('/', "."));
        match sysctl::read(name) {
            Ok(1..) => Finding::ok(&check, "on"),
            _ => Finding::not_ok(
                grade,
                &check,
                "off, so no packet reaches a pod",
                format!("sysctl -w {shown}=1"),
            ),
        }
    };
    let addresses = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|it| it.address);
    let mut ipv6 = addresses.filter_map(|address| Some(address.as_sockaddr_in6()?.ip()));
    let has_ipv6 = ipv6.any(|ip| !ip.is_loopback() && !ip.is_unicast_link_local());
    let mut findings = vec![check("IPv4", "net/ipv4/ip_forward", Grade::Problem)];
    // An IPv4 cluster may well run on hosts that have IPv6 addresses.
    findings
        .extend(has_ipv6.then(|| check("IPv6", "net/ipv6/conf/all/forwarding", Grade::Warning)));
    findings
}

pub(super) fn bridges() -> Finding {
    const CHECK: &str = "br_netfilter";
    let links = fs::read_dir("/sys/class/net").into_iter().flatten().flatten();
    let has_ports = |link: &fs::DirEntry| {
        fs::read_dir(link.path().join("brif")).is_ok_and(|mut it| it.next().is_some())
    };
    let bridges = links
        .filter(has_ports)
        .map(|link| link.file_name().display().to_string())
        .sorted()
        .join(", ");
    let names = ["net/bridge/bridge-nf-call-iptables", "net/bridge/bridge-nf-call-ip6tables"];
    if bridges.is_empty() {
        Finding::ok(CHECK, "not needed: no bridge has ports")
    } else if names.iter().all(|name| sysctl::read(name).is_ok_and(|on| on == 1)) {
        Finding::ok(CHECK, format!("on, for {bridges}"))
    } else {
        Finding::not_ok(
            Grade::Warning,
            CHECK,
            format!("off, so pods on {bridges} get no reply from backends on the same bridge"),
            format!(
                "modprobe br_netfilter; sysctl -w {}",
                names.map(|it| it.replace('/', ".") + "=1").join(" ")
            ),
        )
    }
}
