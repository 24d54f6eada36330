//! `explain --probe`, in the incidents that it is for.

use std::net::SocketAddr;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use shunt_lab::Protocol::{Tcp, Udp};
use shunt_lab::{Addresses, Endpoint, Host, Lab, Mode, Network, Scenario, eventually, scenario};

use crate::commands::{Printed, shunt};

pub fn all() -> Vec<Scenario> {
    let scenarios = [
        scenario!(names_the_pod_that_answers_and_a_wrong_target_port),
        scenario!(follows_a_connection_from_a_bridge),
        scenario!(names_a_silent_backend_and_leaves_nothing_behind)
            .flags(&["--iptables-sync-period=1s", "--ipvs-sync-period=1s"])
            .costly()
            .always_in(&[Mode::Ebpf]),
        scenario!(names_another_owners_rule).costly().always_in(&[Mode::Nftables]),
        scenario!(says_when_no_rule_dropped_it).modes(&[Mode::Nftables]),
        scenario!(samples_a_huge_service).costly().always_in(&[Mode::Iptables]),
    ];
    scenarios.map(Scenario::shunt_only).into()
}

/// The flag that probes from `lab.pod`, whose network is put where a runtime keeps it.
fn from_pod(lab: &Lab) -> Result<String> {
    lab.node_a.run(&format!("ip netns attach cni-pod {}", lab.pod.netns()))?;
    Ok(format!("--from {}", lab.pod.ip(lab.family)))
}

fn server(lab: &Lab, host: &Host) -> SocketAddr {
    SocketAddr::new(host.ip(lab.family), Network::SERVER_PORT)
}

fn connections(printed: &Printed) -> Result<Vec<Value>> {
    Ok(serde_json::from_value(printed.json()?["probe"]["connections"].take())?)
}

fn follows_a_connection_from_a_bridge(lab: &Lab) -> Result<()> {
    lab.bridge_pods(lab.family)?;
    let from = from_pod(lab)?;
    for (pod, node) in [(&lab.a1, "node-a"), (&lab.b1, "node-b")] {
        let name = pod.name();
        lab.apply(&lab.service(name).endpoints([pod]))?;
        let named = format!("answered by {} (pod {name} on {node})", server(lab, pod));
        shunt(lab, &format!("explain {name} --probe {from}"))?.succeeds()?.says(&[&named])?;
    }
    Ok(())
}

fn names_the_pod_that_answers_and_a_wrong_target_port(lab: &Lab) -> Result<()> {
    let web = lab.service("web").every_frontend().endpoints([&lab.b1]);
    let ports = [(Tcp, 80, 8099), (Udp, 80, 8099)];
    let wrong = lab.service("wrong").ports(&ports).endpoints([&lab.a1, &lab.b1]);
    lab.apply(&[&web, &wrong])?;
    let b1 = format!("{} (pod b1 on node-b)", server(lab, &lab.b1));
    for from in [String::new(), from_pod(lab)?] {
        let printed = shunt(lab, &format!("explain web --probe {from}"))?;
        printed.succeeds()?.says(&[
            &format!("backend {b1} tcp answered backend {b1} udp answered"),
            "No connection failed",
        ])?;
        for to in web.frontends(&lab.node_a) {
            printed.says(&[&format!("{to} tcp answered by {b1}")])?;
            printed.says(&[&format!("{to} udp answered by {b1}")])?;
        }
        shunt(lab, &format!("explain wrong --probe {from}"))?.fails()?.says(&[
            &format!("frontend {} tcp refused by", wrong.cluster_ip()),
            "Every backend of default/wrong:tcp-80 refuses port 8099/tcp. Is that the right targetPort?",
            "Every backend of default/wrong:udp-80 refuses port 8099/udp.",
            "6 of 6 connections FAILED",
        ])?;
    }
    let stranger = format!("explain web --probe --from {}", lab.b1.ip(lab.family));
    shunt(lab, &stranger)?.fails()?.says(&["run this on the pod's node"]).map(drop)
}

fn names_a_silent_backend_and_leaves_nothing_behind(lab: &Lab) -> Result<()> {
    let web = lab.service("web").endpoints([&lab.a1, &lab.a2, &lab.b1]);
    let mute = lab.service("mute").ports(&[(Udp, 514, 8080)]).endpoints([&lab.b1]);
    lab.apply(&[&web, &mute])?;
    lab.b1.filter("input", "th dport 8080 drop")?;
    let (before, log) = (lab.kernel_state()?, lab.proxy.log());
    let is_tracing = || anyhow::Ok(lab.node_a.run("nft list tables")?.contains("shunt-probe"));

    let (silent, logs) = std::thread::scope(|scope| {
        let logs = scope.spawn(|| shunt(lab, "explain mute --probe"));
        (shunt(lab, "explain web --probe"), logs.join().unwrap())
    });
    let b1 = format!("{} (pod b1 on node-b)", server(lab, &lab.b1));
    silent?.fails()?.says(&[
        &format!("{b1} tcp no answer; it passed this node's rules and left by eth0"),
        &format!("1 of 3 backends of default/web:tcp-80: no answer from {b1}"),
        &format!("1 of 3 backends of default/web:udp-80: no answer from {b1}"),
    ])?;
    logs?.succeeds()?.says(&["silence proves nothing for default/mute"])?;
    ensure!(!is_tracing()?, "its table is still there");

    let mut command = lab.proxy.bare_command(lab.launch())?;
    command.args(["explain", "web", "--probe"]).stdout(Stdio::null());
    let mut killed = lab.node_a.spawn(command)?;
    let traces = eventually(|| is_tracing()?.then_some(()).context("it made no table"));
    killed.kill()?;
    killed.wait()?;
    traces?;
    ensure!(!is_tracing()?, "its table outlives kill -9");
    ensure!(lab.kernel_state()? == before, "the proxy's rules have changed");
    let since = lab.proxy.log().split_off(log.len());
    ensure!(!since.contains("repair"), "the proxy took it for drift:\n{since}");
    Ok(())
}

/// Each destination meets another kind of rule, so one probe must tell them all apart.
fn names_another_owners_rule(lab: &Lab) -> Result<()> {
    let backends = [&lab.a1, &lab.a2, &lab.b1, &lab.b2];
    let web = lab.service("web").endpoints(backends);
    lab.apply(&web)?;
    let [dropped, rejected, by_policy, muted] = backends.map(|host| server(lab, host));
    let victims = Victims { in_raw: web.cluster_ip(), dropped, rejected, by_policy, muted };
    for (from, early, late) in
        [(from_pod(lab)?, "PREROUTING", "FORWARD"), (String::new(), "OUTPUT", "OUTPUT")]
    {
        let probe = |more| shunt(lab, &format!("explain web --probe {from} {more}"));
        victims.meet_nft(lab, [early, late], probe)?;
        for variant in ["nft", "legacy"] {
            let program = format!("{}-{variant}", lab.family.pick("iptables", "ip6tables"));
            victims.meet_iptables(lab, &program, [early, late], probe)?;
        }
    }
    Ok(())
}

struct Victims {
    in_raw: SocketAddr,
    dropped: SocketAddr,
    rejected: SocketAddr,
    by_policy: SocketAddr,
    /// Its answers are dropped.
    muted: SocketAddr,
}

impl Victims {
    fn meet_nft(
        &self,
        lab: &Lab,
        hooks: [&str; 2],
        probe: impl Fn(&'static str) -> Result<Printed>,
    ) -> Result<()> {
        let ([early, late], ip) = (hooks.map(str::to_lowercase), lab.family.pick("ip", "ip6"));
        let [in_raw, dropped, rejected, by_policy, muted] = self.ips();
        lab.node_a.add_rules(&format!(
            "table inet guard {{
                chain early {{
                    type filter hook {early} priority raw
                    {ip} daddr {in_raw} drop comment \"no VIPs\"
                }}
                chain deny {{ {ip} daddr {dropped} drop; }}
                chain late {{
                    type filter hook {late} priority filter; policy drop
                    jump deny
                    {ip} daddr {rejected} reject comment \"go away\"
                    meta nfproto != {} accept
                    {ip} daddr != {by_policy} accept
                }}
                chain answers {{
                    type filter hook prerouting priority mangle
                    {ip} saddr {muted} drop
                }}
            }}",
            lab.family.pick("ipv4", "ipv6")
        ))?;
        let listed = lab.node_a.run("nft --handle list table inet guard")?;
        let handle = |ip: &str| {
            let line = listed.lines().find(|line| line.contains(&format!("addr {ip} ")));
            line.and_then(|line| line.rsplit(' ').next()).unwrap_or("unknown")
        };
        let by = "on this node by nft table inet guard, chain";
        probe("")?.fails()?.says(&[
            &format!("frontend {} tcp dropped on this node", self.in_raw),
            &format!(
                "2 of 10 connections: dropped {by} early, handle {}, comment \"no VIPs\"",
                handle(&in_raw)
            ),
            &format!("2 of 10 connections: dropped {by} deny, handle {}", handle(&dropped)),
            &format!(
                "2 of 10 connections: rejected {by} late, handle {}, comment \"go away\"",
                handle(&rejected)
            ),
            &format!("2 of 10 connections: dropped {by} late, its policy"),
            &format!(
                "2 of 10 connections: the answer was dropped {by} answers, handle {}",
                handle(&muted)
            ),
        ])?;
        lab.node_a.run("nft delete table inet guard").map(drop)
    }

    fn meet_iptables(
        &self,
        lab: &Lab,
        program: &str,
        [early, late]: [&str; 2],
        probe: impl Fn(&'static str) -> Result<Printed>,
    ) -> Result<()> {
        let [in_raw, dropped, rejected, by_policy, muted] = self.ips();
        let rules = [
            ("raw", early, format!("-d {in_raw} -m comment --comment no-vips -j DROP")),
            ("mangle", "PREROUTING", format!("-s {muted} -j DROP")),
            ("filter", "DENY", format!("-d {dropped} -j DROP")),
            ("filter", "DENY", format!("-d {rejected} -j REJECT")),
            ("filter", late, format!("! -d {by_policy} -j ACCEPT")),
            ("filter", late, "-j DENY".into()),
        ];
        let run = |arguments: &str| lab.node_a.run(&format!("{program} -w {arguments}"));
        let edit = |verb: &str| {
            let mut rules = rules.iter();
            rules.try_for_each(|(table, chain, rule)| {
                run(&format!("-t {table} {verb} {chain} {rule}")).map(drop)
            })
        };
        run("-N DENY")?;
        edit("-I")?;
        run(&format!("-P {late} DROP"))?;

        let all = connections(probe("-o json")?.fails()?)?;
        let listed = |chain, number, index: usize| {
            let line = run(&format!("-t {} -S {chain} {number}", rules[index].0))?;
            let text = line.trim().splitn(3, ' ').last().unwrap_or_default().to_owned();
            anyhow::Ok(
                json!({ "kind": "iptables", "chain": chain, "number": number, "text": text }),
            )
        };
        for (to, packet, table, rule) in [
            (self.in_raw, "request", "raw", listed(early, 1, 0)?),
            (self.muted, "reply", "mangle", listed("PREROUTING", 1, 1)?),
            (self.dropped, "request", "filter", listed("DENY", 2, 2)?),
            (self.rejected, "request", "filter", listed("DENY", 1, 3)?),
            (self.by_policy, "request", "filter", json!({ "kind": "policy" })),
        ] {
            let wanted = json!(["dropped", packet, program, table, [rule], to == self.rejected]);
            let fields =
                ["/result", "/packet", "/by/firewall", "/by/table", "/by/rules", "/by/rejects"];
            let found = all.iter().filter(|it| it["to"] == json!(to));
            let found = Vec::from_iter(found.map(|it| json!(fields.map(|at| it.pointer(at)))));
            ensure!(found == [wanted.clone(), wanted], "{program}, to {to}: {:#}", json!(found));
        }
        if late == "FORWARD" {
            probe("--protocol tcp")?.fails()?.says(&[
                &format!("rejected on this node by {program} table filter, chain DENY, rule 1: -d {rejected}/"),
                &format!("dropped on this node by {program} table filter, chain FORWARD, its policy"),
            ])?;
        }
        run(&format!("-P {late} ACCEPT"))?;
        edit("-D")?;
        run("-X DENY").map(drop)
    }

    fn ips(&self) -> [String; 5] {
        [self.in_raw, self.dropped, self.rejected, self.by_policy, self.muted]
            .map(|address| address.ip().to_string())
    }
}

fn says_when_no_rule_dropped_it(lab: &Lab) -> Result<()> {
    let web = lab.service("web").endpoints([&lab.b1]);
    let ranges = [ipnet::IpNet::from(lab.outside.ip(lab.family))];
    let closed = lab.service("closed").type_load_balancer().source_ranges(ranges);
    lab.apply(&[&web, &closed.endpoints([&lab.a1])])?;
    shunt(lab, "explain closed --probe")?
        .succeeds()?
        .says(&["was not probed: the node is outside loadBalancerSourceRanges"])?;

    lab.node_a.configure(&format!("route add blackhole {}", lab.b1.ip(lab.family)))?;
    shunt(lab, &format!("explain web --probe {}", from_pod(lab)?))?.fails()?.says(&[
        "4 of 4 connections: dropped on this node by no rule, after the hook prerouting",
    ])?;
    let unreachable =
        format!("backend {} (pod b1 on node-b) tcp unreachable", server(lab, &lab.b1));
    shunt(lab, "explain web --probe")?.fails()?.says(&[&unreachable]).map(drop)
}

fn samples_a_huge_service(lab: &Lab) -> Result<()> {
    // The gateway answers at each of these.
    let at = |n: u16| {
        Endpoint::at(Addresses::twins([198, 19, 100 + (n / 200) as u8, 1 + (n % 200) as u8]))
    };
    lab.apply(&lab.service("huge").ports(&[(Tcp, 80, 80)]).endpoints((0..600).map(at)))?;
    let printed = shunt(lab, "explain huge --probe -o json")?;
    let notes = &printed.succeeds()?.json()?["probe"]["notes"];
    ensure!(*notes == json!(["400 of 600 backends were probed, chosen at random"]), "{notes}");
    let all = connections(&printed)?;
    let is_answered = |it: &&Value| it["result"] == "answered" && it["backend"].is_string();
    ensure!(all.iter().filter(is_answered).count() == 401, "{:#}", json!(all));
    Ok(())
}
