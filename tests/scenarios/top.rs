//! `shunt top`, in a pipe and in a terminal.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::json;
use shunt_lab::Protocol::{Tcp, Udp};
use shunt_lab::{Endpoint, Family, Host, Lab, Mode, Network, Scenario, Source, Terminal, scenario};

use crate::commands::shunt;
use crate::traffic_incidents::{backend, dial, soon, tcp_service};

const DOWN: &str = "\x1b[B";
const ESCAPE: &str = "\x1b";

pub fn all() -> Vec<Scenario> {
    [
        scenario!(the_live_view_opens_sorts_fits_and_gives_the_terminal_back)
            .source(Source::Manifests),
        scenario!(it_says_when_figures_are_sampled_or_missing)
            .source(Source::Manifests)
            .unstarted(),
        scenario!(the_picture_in_the_readme)
            .source(Source::Manifests)
            .family(Family::V4)
            .fresh()
            .costly(),
    ]
    .map(|scenario| scenario.modes(&[Mode::Nftables]).shunt_only())
    .into()
}

fn top(lab: &Lab, arguments: &str, columns: u16, rows: u16) -> Result<Terminal> {
    let mut command = lab.proxy.bare_command(lab.launch())?;
    command.arg("top").args(arguments.split_whitespace());
    Terminal::run(&lab.node_a, command, columns, rows)
}

fn named(pod: &Host, name: &str) -> Endpoint {
    pod.endpoint().with(json!({ "targetRef": { "name": name } }))
}

fn the_live_view_opens_sorts_fits_and_gives_the_terminal_back(lab: &Lab) -> Result<()> {
    let service = |name, pod| {
        let service = tcp_service(lab, name, Network::SERVER_PORT).endpoints([pod]);
        service.with(json!({ "metadata": { "namespace": "top" } }))
    };
    let zoo = service("zoo", lab.a1.endpoint());
    let ark = service("ark", named(&lab.b1, "b1\u{1b}[2J\r\n!"));
    lab.apply(&[&zoo, &ark])?;
    let mut terminal = top(lab, "-n top", 100, 12)?;
    terminal.shows(&["No Service has traffic now.", "q quit"])?;
    let open = |service: &shunt_lab::Service| lab.pod.tcp(service.cluster_ip()).open();
    let _held = [open(&zoo)?, open(&zoo)?, open(&ark)?];
    terminal.shows(&["OPEN FAILED FAIL% BYTES/S WHY > top/zoo tcp-80", "top/ark"])?;

    terminal.press(DOWN)?.shows(&["> top/ark"])?.press("\r")?;
    let row = format!("> {} b1??2j??? node-b tcp-80", backend(lab, &lab.b1));
    terminal.shows(&["Backends of top/ark", &row, "Esc Services"])?;
    terminal.press(ESCAPE)?.shows(&["> top/ark", "top/zoo"])?;
    terminal.press("ssss")?.shows(&["by name", "WHY > top/ark"])?;
    terminal.resize(30, 4)?.press("j")?.shows(&["SERVICE CONN/S OPEN FAIL% > top/zoo"])?;
    terminal.resize(100, 12)?.shows(&["BYTES/S WHY top/ark"])?;

    lab.proxy.stop()?;
    terminal.shows(&["no shunt is running here"])?;
    lab.restart(lab.launch())?;
    terminal.shows(&["> top/zoo"])?;
    ensure!(terminal.press("q")?.is_given_back()?.success());

    let live = || top(lab, "zoo.top", 80, 24);
    live()?.shows(&["Backends of top/zoo", "a1 node-a"])?.press("\x03")?.is_given_back()?;
    for signal in [Signal::SIGTERM, Signal::SIGHUP] {
        live()?.shows(&["q quit"])?.signal(signal)?.is_given_back()?;
    }
    let mut once = top(lab, "-n top --once", 100, 12)?;
    ensure!(once.is_given_back()?.success());
    once.shows(&["top/zoo tcp-80"])?;
    shunt(lab, "top top/nothing")?.fails()?.says(&["no Service top/nothing is proxied"])?;
    Ok(())
}

fn it_says_when_figures_are_sampled_or_missing(lab: &Lab) -> Result<()> {
    let web = lab.service("web").endpoints([&lab.a1]);
    lab.put(&web)?;
    lab.restart(&lab.launch().flags(["--track-traffic=false"]))?;
    shunt(lab, "top")?.fails()?.says(&["--track-traffic=false"])?;
    shunt(lab, "explain web")?.succeeds()?.says(&["Recent failures are unknown"])?;

    lab.restart(&lab.launch().flags(["--traffic-sample-above=1"]))?;
    lab.pod.tcp(web.cluster_ip()).sample(50)?;
    for command in ["top", "explain web"] {
        soon(lab, command, &["The figures are estimates"])?.succeeds()?;
    }
    Ok(())
}

/// With `SHUNT_PICTURE` set, it writes the two screens to that file.
fn the_picture_in_the_readme(lab: &Lab) -> Result<()> {
    let service = |namespace, name, (protocol, port, target), pods: &[(&Host, &str)]| {
        let pods = pods.iter().map(|(pod, suffix)| named(pod, &format!("{name}-{suffix}")));
        let service = lab.service(name).ports(&[(protocol, port, target)]).endpoints(pods);
        service.with(json!({ "metadata": { "namespace": namespace } }))
    };
    let three = [(&lab.a1, "6d4b9-x7k2p"), (&lab.b1, "6d4b9-m2wqc"), (&lab.b2, "6d4b9-t9zhd")];
    let web = service("shop", "web", (Tcp, 80, 8081), &three);
    let checkout = service("shop", "checkout", (Tcp, 443, 8080), &three);
    let dns = service("kube-system", "dns", (Udp, 53, 8080), &three[..2]);
    let database = service("shop", "postgres", (Tcp, 5432, 8080), &[(&lab.a2, "0")]);
    let search = service("shop", "search", (Tcp, 9200, 9300), &three[..2]);
    lab.apply(&[&web, &checkout, &dns, &database, &search])?;
    lab.b2.filter("input", "tcp dport 8080 drop")?;

    let pool = (0..8).map(|_| lab.pod.tcp(database.cluster_ip()).open());
    let (mut pool, mut waiting) = (Result::<Vec<_>>::from_iter(pool)?, Vec::new());
    let start = Instant::now();
    for round in (0..).take_while(|_| start.elapsed() < Duration::from_secs(16)) {
        lab.pod.tcp(web.cluster_ip()).sample(5)?;
        lab.pod.udp(dns.cluster_ip()).sample(2)?;
        pool[round % 8].transfer(200, 40_000)?;
        waiting.push(dial(lab, &checkout)?);
        if round % 4 == 0 {
            lab.pod.tcp(search.cluster_ip()).is_refused()?;
        }
        waiting.retain(|socket| socket.peer_addr().is_err());
        std::thread::sleep(Duration::from_millis(40));
    }
    let (mut services, mut backends) = (top(lab, "", 100, 9)?, top(lab, "shop/checkout", 100, 11)?);
    services.shows(&["shop/postgres", "q quit"])?.press(&DOWN.repeat(2))?;
    services.shows(&["> shop/checkout", "refused"])?;
    backends.shows(&["(pod checkout-6d4b9-t9zhd on node-b) does not answer", "q quit"])?;
    if let Some(file) = std::env::var_os("SHUNT_PICTURE") {
        std::fs::write(file, Terminal::picture(&[&services, &backends])?)?;
    }
    Ok(())
}
