//! The proxy is killed, restarted, or started twice.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::thread::sleep;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use shunt_lab::{
    Family, Host, Lab, Mode, Scenario, Service, Source, eventually, guest, runner, scenario,
};
use socket2::{Domain, Socket, Type};

use super::{Bystanders, QUICK_CHECKS, await_one_check};

pub fn all() -> Vec<Scenario> {
    let in_both_families = |scenario: Scenario| scenario.family(Family::V4).source(Source::Mock);
    vec![
        in_both_families(scenario!(kills_at_any_moment_lose_no_traffic)),
        in_both_families(scenario!(a_restart_with_no_change_writes_nothing)).flags(&QUICK_CHECKS),
        in_both_families(scenario!(a_second_shunt_waits_for_the_first)).unstarted(),
    ]
}

/// Services that change at random, and whom each should reach.
struct Churn<'a> {
    lab: &'a Lab,
    random: fastrand::Rng,
    services: Vec<(Service, Option<Vec<&'a Host>>)>,
}

impl Churn<'_> {
    fn change(&mut self) -> Result<()> {
        let Churn { lab, random, services } = self;
        for (service, servers) in services {
            match random.u8(..6) {
                0 | 1 => {}
                2 => *servers = lab.remove(service).map(|()| None)?,
                _ => {
                    let pods = [&lab.a1, &lab.a2, &lab.b1, &lab.b2];
                    let chosen = pods.into_iter().filter(|_| random.bool()).collect_vec();
                    let shaped = service.endpoints(chosen.clone());
                    lab.put(&if random.bool() { shaped.every_frontend() } else { shaped })?;
                    *servers = Some(chosen);
                }
            }
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        for (service, servers) in &self.services {
            let probe = self.lab.pod.tcp(service.cluster_ip());
            match servers.as_deref() {
                None => probe.reaches(&[&self.lab.gateway]).map(drop)?,
                Some([]) => probe.is_refused()?,
                Some(servers) => probe.reaches(servers).map(drop)?,
            }
        }
        Ok(())
    }
}

/// Each round kills the proxy twice: within the time that a change takes, and then within the time
/// that a start takes. The start after that must converge.
fn kills_at_any_moment_lose_no_traffic(lab: &Lab) -> Result<()> {
    let extent = runner::extent();
    let kills = extent.size.unwrap_or(if guest::running_inside() { 4 } else { 50 });
    let services = (0..4).map(|index| {
        let service = lab.service(&format!("changing-{index}"));
        (service.families(&[Family::BOTH[index % 2]]), None)
    });
    let random = fastrand::Rng::with_seed(extent.seed);
    let mut churn = Churn { lab, random, services: services.collect() };

    let pods = [&lab.a1, &lab.a2, &lab.b1, &lab.b2];
    let sticky = lab.service("sticky").dual_stack().affinity(3600).endpoints(pods);
    lab.apply(&sticky)?;
    let clients = Family::BOTH.into_iter().flat_map(|family| {
        let probe = lab.outside.tcp(sticky.families(&[family]).cluster_ip());
        lab.outside_sources(family).into_iter().take(4).map(move |source| probe.from(source))
    });
    let clients = clients.collect_vec();
    let pins = || clients.iter().map(|it| Ok(it.answer()?.server)).collect::<Result<Vec<_>>>();
    let first_pins = pins()?;
    let bystanders = Bystanders::apart(lab)?;

    let timed = |step: &dyn Fn() -> Result<()>| {
        let start = Instant::now();
        step().map(|()| start.elapsed())
    };
    let change_takes = timed(&|| lab.sync())?;
    let mut start_takes = timed(&|| lab.restart(lab.launch()))?;
    for round in 0..kills / 2 {
        churn.change()?;
        sleep(change_takes.mul_f32(churn.random.f32() / 2.0));
        lab.proxy.kill()?;
        churn.change()?;
        lab.proxy.start(lab.launch())?;
        sleep(start_takes.mul_f32(churn.random.f32()));
        lab.proxy.kill()?;
        churn.change()?;
        start_takes = timed(&|| lab.restart(lab.launch()))?;
        churn.check().with_context(|| format!("in round {round} of seed {}", extent.seed))?;
        ensure!(pins()? == first_pins, "affinity pins moved in round {round}");
    }
    let connections = bystanders.noticed_nothing()?;
    eprintln!("{}: {kills} kills beside {connections} connections", lab.mode());
    Ok(())
}

fn a_restart_with_no_change_writes_nothing(lab: &Lab) -> Result<()> {
    let web = lab.service("web").dual_stack().every_frontend().external_local().affinity(600);
    let web = web.endpoints([&lab.a1, &lab.b1]).source_ranges(["203.0.113.0/24"]);
    lab.apply(&[&web, &lab.service("empty").dual_stack().type_node_port()])?;
    lab.pod.tcp(web.cluster_ip()).answer()?;
    let before = eventually(|| traces(lab, &web))?;

    lab.proxy.kill()?;
    lab.proxy.start(lab.launch())?;
    await_one_check(lab)?;
    let after = traces(lab, &web)?;
    ensure!(before == after, "something was written:\n{before}\nbecame\n{after}");
    ensure!(lab.proxy.metric("shunt_repairs_total")? == 0.0, "the proxy saw differences");
    Ok(())
}

/// What any write would change: the count of nftables transactions, and the counters of legacy
/// rules and IPVS destinations.
fn traces(lab: &Lab, used: &Service) -> Result<String> {
    let counters = match lab.mode() {
        Mode::IptablesLegacy => {
            let rules = lab.node_a.run("iptables-legacy-save -c -t nat")?;
            rules.lines().filter(|rule| rule.contains("DNAT")).join("\n")
        }
        Mode::Ipvs => {
            let table =
                lab.node_a.run(&format!("ipvsadm -L -n --stats -t {}", used.cluster_ip()))?;
            let server = table.lines().find(|line| line.starts_with("TCP"));
            // IPVS adds its counters up every two seconds.
            let connections = server.and_then(|line| line.split_whitespace().nth(2));
            ensure!(
                connections == Some("1"),
                "the server has not counted one connection:\n{table}"
            );
            format!("{connections:?}")
        }
        _ => String::new(),
    };
    Ok(format!("generation {}\n{counters}", lab.node_a.enter(nftables_generation)?))
}

/// No tool prints it.
fn nftables_generation() -> Result<u32> {
    const HEADERS: usize = 20;
    let protocol = Some(libc::NETLINK_NETFILTER.into());
    let mut socket = Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, protocol)?;
    let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETGEN) as u16;
    let (length, flags) = (HEADERS as u32, libc::NLM_F_REQUEST as u16);
    let request = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 12]];
    socket.write_all(&request.concat())?;
    // The first attribute of the reply.
    let mut reply = [0; HEADERS + 8];
    socket.read_exact(&mut reply)?;
    ensure!(reply[4..6] == kind.wrapping_sub(1).to_ne_bytes(), "not a generation: {reply:?}");
    Ok(u32::from_be_bytes(reply[HEADERS + 4..].try_into()?))
}

/// As in a surge rollout. The second one masquerades everything, which shows whose rules stand.
fn a_second_shunt_waits_for_the_first(lab: &Lab) -> Result<()> {
    let first_log = lab.folder().join("first.log");
    let mut command = lab.proxy.command(lab.launch())?;
    command.stderr(File::create(&first_log)?);
    let mut first = lab.node_a.spawn(command)?;
    let mut overlap = || -> Result<()> {
        eventually(|| {
            ensure!(fs::read_to_string(&first_log)?.contains("synced all rules"), "no first sync");
            Ok(())
        })?;
        lab.proxy.start(&lab.launch().flags(["--masquerade-all"]))?;
        lab.proxy.logged(&["another shunt is running", "waiting"])?;
        let bystanders = Bystanders::apart(lab)?;
        let web = lab.service("web").endpoints([&lab.b1]);
        lab.apply(&web)?;
        let probe = lab.pod.tcp(web.cluster_ip());
        probe.reaches(&[&lab.b1])?.source_kept()?;

        let cleanup = lab.node_a.output(lab.proxy.command(&lab.launch().flags(["--cleanup"]))?)?;
        let complaint = String::from_utf8_lossy(&cleanup.stderr);
        let is_refused = !cleanup.status.success() && complaint.contains("another shunt");
        ensure!(is_refused, "--cleanup beside a running shunt: {}: {complaint}", cleanup.status);

        first.kill()?;
        first.wait()?;
        lab.sync()?;
        probe.reaches(&[&lab.b1])?.masqueraded_by(&lab.node_a)?;
        lab.proxy.health_becomes(200)?;
        bystanders.noticed_nothing().map(drop)
    };
    let result = overlap();
    first.kill()?;
    result
}
