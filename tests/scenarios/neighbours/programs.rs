//! Debian's own firewalld, ufw, keepalived and wireguard-go, run inside a node.

use std::fs::{self, File};
use std::process::Command;

use anyhow::{Context, Result};
use shunt_lab::{Host, Lab, Mode, Network, Scenario, eventually, no_dad, scenario, subnet, tools};

use super::imitation::twin;
use super::{Daemon, doctor_names, serve, server_of, services_work};

pub fn all() -> Vec<Scenario> {
    let all = [
        scenario!(firewalld),
        scenario!(ufw),
        scenario!(keepalived).flags(&["--nodeport-addresses=0.0.0.0/0,::/0"]),
        scenario!(wireguard),
    ];
    all.map(|it| it.modes(&Mode::WITHOUT_IPVS)).into()
}

/// Lays the unpacked packages over the node's `/usr` and `/etc`. Whatever the programs then write
/// there stays in the lab's folder.
fn install(lab: &Lab, node: &Host) -> Result<()> {
    for folder in ["usr", "etc"] {
        let unpacked = tools::neighbour_packages()?.join(folder);
        let unpacked =
            unpacked.canonicalize().context("`cargo xtask setup` unpacks the neighbours")?;
        let own = lab.folder().join(node.name()).join(folder);
        ["upper", "work"].iter().try_for_each(|part| fs::create_dir_all(own.join(part)))?;
        let (unpacked, own) = (unpacked.display(), own.display());
        let layers =
            format!("lowerdir={unpacked}:/{folder},upperdir={own}/upper,workdir={own}/work");
        node.run(&format!("mount -t overlay -o {layers} overlay /{folder}"))?;
    }
    Ok(())
}

/// They may be older than conntrack in the lab, and a firewall cuts what conntrack has not seen.
fn use_the_watches(lab: &Lab) -> Result<()> {
    lab.apply(&lab.service("early").endpoints([&lab.a1]))
}

/// `env` finds the program as the node sees it.
fn run(node: &Host, line: &str) -> Result<String> {
    node.run(&format!("env PATH=/usr/sbin:/usr/bin {line}"))
}

fn start(lab: &Lab, node: &Host, line: &str) -> Result<Daemon> {
    let log = File::options().create(true).append(true).open(lab.folder().join("neighbour.log"))?;
    let mut command = Command::new(tools::find("env")?);
    command
        .arg("PATH=/usr/sbin:/usr/bin")
        .args(line.split(' '))
        .stdout(log.try_clone()?)
        .stderr(log);
    Ok(Daemon(node.spawn(command)?))
}

/// [`eventually`], with what the programs have logged.
fn once_started<T>(lab: &Lab, attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let log = || fs::read_to_string(lab.folder().join("neighbour.log")).unwrap_or_default();
    eventually(attempt).with_context(log)
}

fn firewalld(lab: &Lab) -> Result<()> {
    let node = &lab.node_a;
    install(lab, node)?;
    use_the_watches(lab)?;
    node.run("mkdir /run/dbus")?;
    let bus = "dbus-daemon --session --nofork --address=unix:path=/run/dbus/system_bus_socket";
    let _bus = start(lab, node, bus)?;
    once_started(lab, || node.run("test -S /run/dbus/system_bus_socket"))?;
    let _firewalld = start(lab, node, "firewalld --nofork --nopid --log-target console")?;
    let closed = lab.outside.tcp(server_of(lab, node));
    once_started(lab, || run(node, "firewall-cmd --state"))?;
    let web = serve(lab, &lab.a1)?;
    run(node, "firewall-cmd --reload")?;
    // That flushes iptables' tables. The wait is shorter than a sync period.
    eventually(|| lab.outside.tcp(web.node_port(node)).reaches(&[&lab.a1]))?;
    services_work(lab)?;
    closed.misses(node)?;
    lab.outside.tcp(server_of(lab, &lab.a1)).misses(&lab.a1)?;
    doctor_names(lab, "firewalld", None)
}

/// With a policy of reject, it ends FORWARD with a chain that rejects everything.
fn ufw(lab: &Lab) -> Result<()> {
    let node = &lab.node_a;
    install(lab, node)?;
    use_the_watches(lab)?;
    // As the package does when it is installed.
    for file in ["before", "before6", "after", "after6", "user", "user6"] {
        node.run(&format!("cp /usr/share/ufw/{file}.rules /etc/ufw"))?;
    }
    node.run("cp /usr/share/ufw/ufw.conf /etc/ufw")?;
    run(node, "ufw default reject routed")?;
    run(node, &format!("ufw route deny to {}", lab.a2.ip(lab.family)))?;
    run(node, "ufw --force enable")?;
    let web = lab.service("health").type_load_balancer().external_local().endpoints([&lab.a1]);
    lab.apply(&web)?;
    eventually(|| lab.outside.tcp(web.node_port(node)).answer())?;
    services_work(lab)?;
    lab.outside.http_get(web.health_check(node), "/")?;
    lab.outside.tcp(serve(lab, &lab.a2)?.node_port(node)).is_dropped()?;
    lab.outside.tcp(server_of(lab, node)).is_dropped()?;
    lab.outside.tcp(server_of(lab, &lab.a1)).is_refused()?;
    doctor_names(lab, "ufw", None)
}

fn keepalived(lab: &Lab) -> Result<()> {
    let (web, vip) = (serve(lab, &lab.b1)?, twin(lab, [203, 0, 113, 100]));
    install(lab, &lab.node_a)?;
    let config = format!(
        "vrrp_instance lab {{
            version 3
            interface wan0
            virtual_router_id 1
            advert_int 0.05
            virtual_ipaddress {{
                {vip}
            }}
        }}\n"
    );
    lab.node_a.run_with_input("tee /etc/keepalived/keepalived.conf", &config)?;
    let _keepalived =
        start(lab, &lab.node_a, "keepalived --dont-fork --log-console --no-syslog --vrrp")?;
    let node_port = lab.outside.tcp((vip, web.node_port_of(80)).into());
    once_started(lab, || node_port.attempt(std::time::Duration::from_millis(100))?.answer())?;
    node_port.reaches(&[&lab.b1])?;
    lab.outside.tcp((vip, Network::SERVER_PORT).into()).reaches(&[&lab.node_a])?;
    doctor_names(lab, "keepalived", None)
}

/// The nodes' pods meet through a link without Ethernet headers, and with a smaller MTU.
fn wireguard(lab: &Lab) -> Result<()> {
    let (nodes, family) = ([&lab.node_a, &lab.node_b], lab.family);
    let (mut daemons, mut keys) = (Vec::new(), Vec::new());
    for node in nodes {
        install(lab, node)?;
        daemons.push(start(lab, node, "wireguard-go --foreground wg0")?);
        node.run_with_input("tee /run/key", &run(node, "wg genkey")?)?;
        once_started(lab, || run(node, "wg set wg0 listen-port 51820 private-key /run/key"))?;
        keys.push(run(node, "wg show wg0 public-key")?);
    }
    for (near, far) in [(0, 1), (1, 0)] {
        let endpoint = std::net::SocketAddr::new(nodes[far].ip(family), 51820);
        let peer = format!("peer {} endpoint {endpoint}", keys[far].trim());
        run(nodes[near], &format!("wg set wg0 {peer} allowed-ips {}/0", family.unspecified()))?;
        nodes[near].configure(&format!(
            "link set wg0 up\naddress add {} dev wg0 {}\nroute add {} dev wg0",
            subnet([172, 16, 0, 1 + near as u8], family),
            no_dad(family),
            Network::pod_cidr(nodes[far], family),
        ))?;
    }
    lab.gateway.filter("forward", &format!("th dport {} drop", Network::SERVER_PORT))?;
    let far = serve(lab, &lab.b1)?.cluster_ip();
    once_started(lab, || lab.pod.tcp(far).answer())?;
    services_work(lab)?;
    lab.pod.tcp(far).open_warm()?.0.transfer(100_000, 100_000)?;
    doctor_names(lab, "WireGuard", None)
}
