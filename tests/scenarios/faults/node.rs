//! The Node object changes or goes. The proxy follows it, with no restart.

use anyhow::{Result, ensure};
use serde_json::json;
use shunt_lab::{Addresses, Family, Lab, Network, Scenario, Source, eventually, scenario};

use super::Bystanders;

pub fn all() -> Vec<Scenario> {
    let flags = ["--detect-local-mode=NodeCIDR", "--nodeport-addresses=primary"];
    // A real server lets no pod CIDR change, short of deleting the Node.
    let scenario = scenario!(zone_pod_cidr_address_and_deletion).source(Source::Mock);
    vec![scenario.flags(&flags).family(Family::V4)]
}

fn zone_pod_cidr_address_and_deletion(lab: &Lab) -> Result<()> {
    let zoned = [lab.a1.endpoint().for_zone("zone-a"), lab.b1.endpoint().for_zone("zone-b")];
    let web = lab.service("web").type_node_port().endpoints(zoned);
    lab.apply(&web)?;
    let steady = lab.service("steady").dual_stack().type_node_port().endpoints([&lab.b2]);
    lab.apply(&steady)?;
    let bystanders = Bystanders::start(lab, &steady, &[&lab.b2])?;
    let from_pod = lab.pod.tcp(web.cluster_ip());
    from_pod.reaches(&[&lab.a1])?.source_kept()?;
    let mut node = lab.node_object(&lab.node_a);

    node["metadata"]["labels"]["topology.kubernetes.io/zone"] = "zone-b".into();
    lab.put(&node)?;
    eventually(|| from_pod.reaches(&[&lab.b1]))?.source_kept()?;

    let others = Family::BOTH.map(|family| Network::pod_cidr(&lab.node_b, family));
    node["spec"] = json!({ "podCIDR": others[0], "podCIDRs": others });
    lab.put(&node)?;
    eventually(|| from_pod.reaches(&[&lab.b1])?.masqueraded_by(&lab.node_a).map(drop))?;

    lab.remove(&node)?;
    lab.proxy.health_becomes(503)?;
    ensure!(lab.proxy.health("/livez")? == 200, "a restart would not bring the Node back");
    lab.sync()?;
    from_pod.reaches(&[&lab.b1])?;
    lab.put(&node)?;
    lab.proxy.health_becomes(200)?;

    let address = Addresses::twins([192, 168, 1, 77]).of(Family::V4);
    lab.node_a.configure(&format!("address add {address} dev eth0"))?;
    let steady = steady.families(&[Family::V4]);
    let old = lab.outside.tcp(steady.node_port(&lab.node_a));
    let new = lab.outside.tcp((address, steady.node_port_of(80)).into());
    new.is_refused()?;
    node["status"]["addresses"][0]["address"] = json!(address);
    lab.put(&node)?;
    eventually(|| new.reaches(&[&lab.b2]))?;
    eventually(|| old.is_refused())?;
    bystanders.noticed_nothing().map(drop)
}
