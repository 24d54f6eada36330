//! Service traffic through a node whose FORWARD chain refuses by default, as Docker leaves it.

use std::net::{SocketAddr, UdpSocket};

use anyhow::{Context, Result};
use shunt_lab::{
    Lab, Mode, Network, Program, Protocol, Scenario, Source, eventually, patience, scenario, tools,
};

const ALL_OF_IT: &str = "all traffic that the proxy translated passes, masqueraded or not";

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(forward_rules_for_node_ports_and_every_frontend_pass_a_drop_policy)
            .unstarted()
            .kube_proxy_fails(&Mode::WITHOUT_IPVS, &["TCP from ", ":80: dropped"], ALL_OF_IT),
        scenario!(forward_rules_follow_a_drop_policy_that_comes_later)
            // So that no periodic check can be what helps.
            .flags(&["--iptables-sync-period=1h", "--ipvs-sync-period=1h"])
            .always_in(&[Mode::Nftables])
            .fresh()
            .kube_proxy_fails(
                &Mode::WITHOUT_IPVS,
                &["should pass the new policy", ": dropped"],
                ALL_OF_IT,
            ),
        scenario!(forward_rules_follow_a_table_of_the_other_variant)
            .flags(&["--iptables-sync-period=1h"])
            .modes(&Mode::WITHOUT_IPVS)
            .fresh()
            .shunt_only(),
        scenario!(forward_rules_pass_a_last_rule_that_rejects_everything)
            .unstarted()
            .kube_proxy_fails(
                &[Mode::Nftables, Mode::Ipvs],
                &["TCP from outside", "refused"],
                ALL_OF_IT,
            )
            .kube_proxy_fails(
                &Mode::IPTABLES,
                &["TCP from outside", "should be dropped, but was answered by a2"],
                "the proxy's accept stands behind an operator's rules",
            ),
        scenario!(forward_rules_pass_a_one_way_flow_of_the_last_release)
            .modes(&Mode::WITHOUT_IPVS)
            .source(Source::Manifests)
            .unstarted()
            .shunt_only(),
        scenario!(only_the_chosen_bit_marks_a_connection)
            .flags(&["--connection-mark-bit=3"])
            .shunt_only(),
        scenario!(forward_rules_leave_a_network_policy_in_force)
            .unstarted()
            .kube_proxy_fails(
                &Mode::IPTABLES,
                &["TCP from outside", "should be dropped, but was answered by a1"],
                "the proxy's accept stands behind a CNI's rules",
            )
            .kube_proxy_fails(&[Mode::Nftables], &["TCP from outside", ": dropped"], ALL_OF_IT),
    ]
}

fn forward_rules_for_node_ports_and_every_frontend_pass_a_drop_policy(lab: &Lab) -> Result<()> {
    lab.iptables("-P FORWARD DROP")?;
    let pods = [&lab.a1, &lab.b1];
    let web = lab.service("web").every_frontend().endpoints(pods);
    let local = lab.service("local").every_frontend().external_local().endpoints(pods);
    lab.put(&[&web, &local])?;
    lab.restart(lab.launch())?;

    for probe in lab.probes(&[&lab.outside, &lab.pod], &web.frontends(&lab.node_a)) {
        probe.reaches(&pods)?;
    }
    for probe in lab.probes(&[&lab.outside], &local.outer_frontends(&lab.node_a)) {
        probe.reaches(&[&lab.a1])?.source_kept()?;
    }
    lab.outside.tcp(local.node_port(&lab.node_a)).open()?.transfer(300_000, 300_000)?;
    // The policy still holds for everything else.
    let direct = (lab.a1.ip(lab.family), Network::SERVER_PORT).into();
    lab.probes(&[&lab.outside, &lab.pod], &[direct]).iter().try_for_each(|probe| probe.is_dropped())
}

fn forward_rules_follow_a_drop_policy_that_comes_later(lab: &Lab) -> Result<()> {
    follow_a_drop_policy_in(lab, lab.mode())
}

fn forward_rules_follow_a_table_of_the_other_variant(lab: &Lab) -> Result<()> {
    let is_legacy = lab.mode() == Mode::IptablesLegacy;
    follow_a_drop_policy_in(lab, if is_legacy { Mode::Iptables } else { Mode::IptablesLegacy })
}

fn follow_a_drop_policy_in(lab: &Lab, variant: Mode) -> Result<()> {
    let web = lab.service("web").type_node_port().external_local().endpoints([&lab.a1]);
    lab.apply(&web)?;
    lab.node_a.run(&format!("{} -w -P FORWARD DROP", variant.iptables(lab.family)))?;
    let probe = lab.outside.tcp(web.node_port(&lab.node_a));
    eventually(|| probe.attempt(std::time::Duration::from_millis(100))?.answer())
        .with_context(|| format!("{probe}: should pass the new policy"))?;
    probe.reaches(&[&lab.a1])?.source_kept().map(drop)
}

fn forward_rules_leave_a_network_policy_in_force(lab: &Lab) -> Result<()> {
    lab.iptables("-P FORWARD DROP")?;
    // What IPVS sends on passes OUTPUT, which is where a CNI then puts its policy.
    let chain = if lab.mode() == Mode::Ipvs { "OUTPUT" } else { "FORWARD" };
    lab.iptables(&format!("-A {chain} -d {} -j DROP", lab.a1.ip(lab.family)))?;
    let [early, late, open] = [&lab.a1, &lab.a2, &lab.b1]
        .map(|pod| lab.service(pod.name()).type_node_port().endpoints([pod]));
    lab.put(&[&early, &late, &open])?;
    lab.restart(lab.launch())?;
    lab.iptables(&format!("-I {chain} -d {} -j DROP", lab.a2.ip(lab.family)))?;

    for guarded in [early, late] {
        lab.outside.tcp(guarded.node_port(&lab.node_a)).is_dropped()?;
        // Twice, since a pod's later connections may take a faster way than its first.
        lab.pod.tcp(guarded.cluster_ip()).is_dropped()?;
        lab.pod.tcp(guarded.cluster_ip()).is_dropped()?;
    }
    lab.outside.tcp(open.node_port(&lab.node_a)).reaches(&[&lab.b1])?;
    lab.pod.tcp(open.cluster_ip()).reaches(&[&lab.b1]).map(drop)
}

/// As the stock rules of Red Hat's and Oracle's systems do.
fn forward_rules_pass_a_last_rule_that_rejects_everything(lab: &Lab) -> Result<()> {
    // Service traffic passes INPUT and OUTPUT in ipvs mode.
    let is_ipvs = lab.mode() == Mode::Ipvs;
    let [guarding, closed] = if is_ipvs { ["OUTPUT", "INPUT"] } else { ["FORWARD"; 2] };
    lab.iptables(&format!("-A {guarding} -d {} -j DROP", lab.a2.ip(lab.family)))?;
    lab.iptables("-A INPUT -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT")?;
    lab.iptables("-A INPUT -p ipv6-icmp -j ACCEPT")?;
    lab.iptables(&format!("-A {closed} -j REJECT"))?;
    let [open, guarded] =
        [&lab.a1, &lab.a2].map(|pod| lab.service(pod.name()).type_node_port().endpoints([pod]));
    lab.put(&[&open, &guarded])?;
    lab.restart(lab.launch())?;

    lab.outside.tcp(open.node_port(&lab.node_a)).reaches(&[&lab.a1])?;
    lab.outside.tcp(guarded.node_port(&lab.node_a)).is_dropped()?;
    lab.pod.udp(open.cluster_ip()).reaches(&[&lab.a1])?.source_kept()?;
    let other = if is_ipvs { &lab.node_a } else { &lab.a1 };
    lab.outside.tcp((other.ip(lab.family), Network::SERVER_PORT).into()).is_refused()
}

/// That release marked connections with another bit, and such a flow is never established.
fn forward_rules_pass_a_one_way_flow_of_the_last_release(lab: &Lab) -> Result<()> {
    const PORT: u16 = 8125;
    lab.iptables("-P FORWARD DROP")?;
    let stats = lab.service("stats").ports(&[(Protocol::Udp, PORT, PORT)]).endpoints([&lab.a1]);
    lab.put(&stats)?;
    let any = SocketAddr::new(lab.family.unspecified(), PORT);
    let sender = lab.pod.enter(move || Ok(UdpSocket::bind(any)?))?;
    let receiver = lab.a1.enter(move || Ok(UdpSocket::bind(any)?))?;
    receiver.set_read_timeout(Some(patience()))?;
    let released = Program::At(tools::released_shunt()?);
    for launch in [&lab.launch().program(released), lab.launch()] {
        lab.restart(launch)?;
        sender.send_to(b"count", stats.cluster_ip())?;
        receiver.recv(&mut [0; 8]).with_context(|| format!("no datagram under {launch:?}"))?;
    }
    Ok(())
}

fn only_the_chosen_bit_marks_a_connection(lab: &Lab) -> Result<()> {
    lab.iptables("-P FORWARD DROP")?;
    let web = lab.service("web").type_node_port().endpoints([&lab.a1]);
    lab.apply(&web)?;
    let to_backend = format!("th dport {} ct mark != 0x8 drop", Network::SERVER_PORT);
    lab.node_a.filter("postrouting", &format!("oifname pod-a1 {to_backend}"))?;
    let probe = lab.outside.tcp(web.node_port(&lab.node_a));
    eventually(|| probe.attempt(std::time::Duration::from_millis(100))?.answer()).map(drop)
}
