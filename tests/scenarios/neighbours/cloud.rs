//! Imitations of the clouds' agents, which route by connection marks of their own.

use anyhow::Result;
use shunt_lab::{Family, Lab, Mode, Scenario, scenario};

use super::imitation::imitate;
use super::{doctor_names, serve, server_of, services_work};

pub fn all() -> Vec<Scenario> {
    let all = [
        scenario!(aws_vpc_cni),
        scenario!(gke_netd),
        scenario!(gke_netd_passes_a_hairpin_with_masquerade_all).flags(&["--masquerade-all"]),
    ];
    // Both make these rules for IPv4 only.
    all.map(|it| it.modes(&Mode::WITHOUT_IPVS).family(Family::V4)).into()
}

/// The pods are on a second interface. What leaves the VPC is marked, to go out by the first.
fn aws_vpc_cni(lab: &Lab) -> Result<()> {
    lab.link((&lab.node_a, "eth1"), (&lab.gateway, "to-eth1"))?;
    // The VPC drops a packet whose source belongs to another interface.
    let vpc = "
        ip address add 192.168.11.1/24 dev to-eth1
        ip route replace {pods} via 192.168.11.10
        raw -A PREROUTING -i to-node-a -s {pods} -j DROP";
    imitate(lab, &lab.gateway, vpc)?;
    let script = "
        ip address add 192.168.11.10/24 dev eth1
        ip route add default via 192.168.11.1 table 2
        ip rule add priority 512 to {pods} lookup main
        ip rule add priority 1024 fwmark 0x80/0x80 lookup main
        ip rule add priority 1536 from {pods} lookup 2
        mangle -A PREROUTING -i wan0 -j CONNMARK --set-xmark 0x80/0x80
        mangle -A PREROUTING -i pod-+ -j CONNMARK --restore-mark --mask 0x80
        nat -N AWS-CONNMARK-CHAIN-0
        nat -N AWS-SNAT-CHAIN-0
        nat -A PREROUTING -i pod-+ -j AWS-CONNMARK-CHAIN-0
        nat -A PREROUTING -j CONNMARK --restore-mark --mask 0x80
        nat -A AWS-CONNMARK-CHAIN-0 ! -d {cluster} -j CONNMARK --set-xmark 0x80/0x80
        nat -A POSTROUTING -j AWS-SNAT-CHAIN-0
        nat -A AWS-SNAT-CHAIN-0 -d {cluster} -j RETURN
        nat -A AWS-SNAT-CHAIN-0 -m addrtype ! --dst-type LOCAL -j SNAT --to-source {node-a}";
    imitate(lab, &lab.node_a, script)?;
    services_work(lab)?;
    lab.pod.tcp(server_of(lab, &lab.gateway)).sample(2)?.masqueraded_by(&lab.node_a)?;
    doctor_names(lab, "AWS VPC CNI", None)
}

/// Intranode visibility: even between two pods of the node, a packet passes the VPC's router,
/// unless its connection is masqueraded.
fn lay_out_netd(lab: &Lab) -> Result<()> {
    lab.gateway.set_sysctl("net/ipv4/conf/all/send_redirects", "0")?;
    lab.gateway.set_sysctl("net/ipv4/conf/to-node-a/send_redirects", "0")?;
    let script = "
        ip route add default via {gateway} table 1
        ip rule add priority 74 fwmark 0x4000/0x4000 lookup main
        ip rule add priority 75 iif lo lookup main
        ip rule add priority 76 iif pod-pod lookup 1
        ip rule add priority 76 iif pod-a1 lookup 1
        mangle -N GCP-PREROUTING
        mangle -N GCP-POSTROUTING
        mangle -A PREROUTING -j GCP-PREROUTING
        mangle -A POSTROUTING -j GCP-POSTROUTING
        mangle -A GCP-PREROUTING -j CONNMARK --restore-mark --mask 0x4000
        mangle -A GCP-POSTROUTING -m mark --mark 0x4000/0x4000 -j CONNMARK --save-mark --mask 0x4000";
    imitate(lab, &lab.node_a, script)
}

fn gke_netd(lab: &Lab) -> Result<()> {
    lay_out_netd(lab)?;
    let (near, far) = (serve(lab, &lab.a1)?, serve(lab, &lab.b1)?);
    lab.proxy.await_fast_path()?;
    for (service, backend) in [(&near, &lab.a1), (&far, &lab.b1)] {
        for probe in lab.probes(&lab.clients(), &[service.node_port(&lab.node_a)]) {
            probe.reaches(&[backend])?;
        }
        let probe = lab.pod.tcp(service.cluster_ip());
        probe.reaches(&[backend])?.source_kept()?;
        probe.open_warm()?;
    }
    lab.pod.tcp(serve(lab, &lab.pod)?.cluster_ip()).misses(&lab.pod)?;
    lab.gateway.filter("forward", "meta l4proto tcp drop")?;
    lab.pod.tcp(near.cluster_ip()).is_dropped()?;
    doctor_names(lab, "GKE netd", Some("--masquerade-all"))
}

fn gke_netd_passes_a_hairpin_with_masquerade_all(lab: &Lab) -> Result<()> {
    lay_out_netd(lab)?;
    lab.pod.tcp(serve(lab, &lab.pod)?.cluster_ip()).reaches(&[&lab.pod])?;
    doctor_names(lab, "GKE netd", None)
}
