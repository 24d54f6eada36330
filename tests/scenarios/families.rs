//! IPv4 and IPv6 side by side, and each alone.

use std::net::IpAddr;

use anyhow::Result;
use serde_json::json;
use shunt_lab::{Family, Lab, Scenario, scenario};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(ipv6_throughout_a_dual_stack_service_answers_in_both_families),
        scenario!(ipv6_throughout_a_single_stack_service_has_no_frontend_in_the_other_family),
        scenario!(ipv6_throughout_a_service_gains_and_loses_a_family),
        scenario!(ipv6_throughout_a_node_of_one_family_serves_it).single_stack(),
        scenario!(ipv6_throughout_rules_cover_one_address_and_no_neighbour),
        scenario!(ipv6_throughout_the_log_has_brackets).family(Family::V6).shunt_only(),
        scenario!(a_load_balancer_address_of_the_wrong_family_harms_nothing),
    ]
}

fn ipv6_throughout_a_dual_stack_service_answers_in_both_families(lab: &Lab) -> Result<()> {
    let web = lab.service("web").dual_stack().every_frontend();
    let [first, second] = [(lab.family, &lab.a1), (lab.family.other(), &lab.b1)]
        .map(|(family, pod)| (web.families(&[family]).endpoints([pod]), pod));
    lab.apply(&[web.object(), first.0.slice("first"), second.0.slice("second")])?;
    for (half, pod) in [first, second] {
        for target in half.frontends(&lab.node_a) {
            lab.outside.tcp(target).reaches(&[pod])?;
        }
    }
    Ok(())
}

fn ipv6_throughout_a_single_stack_service_has_no_frontend_in_the_other_family(
    lab: &Lab,
) -> Result<()> {
    let web = lab.service("web").type_node_port().endpoints([&lab.a1]);
    let twin = web.families(&[lab.family.other()]);
    let external_ips = json!({ "externalIPs": [web.external_ip().ip(), twin.external_ip().ip()] });
    lab.put(&twin.slices())?;
    lab.put(&web.spec(external_ips))?;
    lab.sync()?;
    lab.outside.tcp(web.external_ip()).reaches(&[&lab.a1])?;
    lab.outside.tcp(twin.external_ip()).reaches(&[&lab.gateway])?;
    lab.outside.tcp(twin.node_port(&lab.node_a)).is_refused()
}

fn ipv6_throughout_a_service_gains_and_loses_a_family(lab: &Lab) -> Result<()> {
    let web = lab.service("web").type_node_port().endpoints([&lab.a1]);
    let second = lab.outside.tcp(web.families(&[lab.family.other()]).node_port(&lab.node_a));
    lab.apply(&web)?;
    lab.apply(&web.dual_stack())?;
    second.reaches(&[&lab.a1])?;

    lab.put(&web)?;
    lab.sync()?;
    second.is_refused()?;
    lab.outside.tcp(web.node_port(&lab.node_a)).reaches(&[&lab.a1]).map(drop)
}

fn ipv6_throughout_a_node_of_one_family_serves_it(lab: &Lab) -> Result<()> {
    let pods = [&lab.a1, &lab.b1];
    let web = lab.service("web").dual_stack().every_frontend().endpoints(pods);
    let foreign = lab.service("foreign").families(&[lab.family.other()]).endpoints(pods);
    lab.apply(&[&foreign, &web])?;
    for target in web.frontends(&lab.node_a) {
        lab.pod.tcp(target).reaches(&pods)?;
        lab.outside.udp(target).reaches(&pods)?.masqueraded_by(&lab.node_a)?;
    }
    Ok(())
}

fn ipv6_throughout_rules_cover_one_address_and_no_neighbour(lab: &Lab) -> Result<()> {
    let web = lab.service("web").with_external_ip().endpoints([&lab.a1]);
    lab.apply(&web)?;
    lab.pod.tcp(web.external_ip()).reaches(&[&lab.a1])?;
    let neighbours: Vec<IpAddr> = match web.external_ip().ip() {
        IpAddr::V4(own) => [0, 15].map(|bit| IpAddr::V4((own.to_bits() ^ 1 << bit).into())).into(),
        IpAddr::V6(own) => {
            [0, 32, 64].map(|bit| IpAddr::V6((own.to_bits() ^ 1 << bit).into())).into()
        }
    };
    neighbours
        .into_iter()
        .try_for_each(|other| lab.pod.tcp((other, 80).into()).reaches(&[&lab.gateway]).map(drop))
}

fn ipv6_throughout_the_log_has_brackets(lab: &Lab) -> Result<()> {
    let first = lab.service("first").with_external_ip();
    let address = first.external_ip().ip();
    lab.apply(&[&first, &lab.service("second").spec(json!({ "externalIPs": [address] }))])?;
    lab.proxy.logged(&[&format!("[{address}]:80")]).map(drop)
}

/// kubernetes/kubernetes#73157
fn a_load_balancer_address_of_the_wrong_family_harms_nothing(lab: &Lab) -> Result<()> {
    let web = lab.service("web").type_load_balancer().endpoints([&lab.a1]);
    let foreign = web.families(&[lab.family.other()]).load_balancer();
    let ingress = json!([{ "ip": foreign.ip() }, { "ip": web.load_balancer().ip() }]);
    let other = lab.service("other").endpoints([&lab.b1]);
    lab.put(&[&web.with(json!({ "status": { "loadBalancer": { "ingress": ingress } } })), &other])?;
    lab.sync()?;
    lab.outside.tcp(web.load_balancer()).reaches(&[&lab.a1])?;
    lab.outside.tcp(other.cluster_ip()).reaches(&[&lab.b1])?;
    lab.outside.tcp(foreign).reaches(&[&lab.gateway]).map(drop)
}
