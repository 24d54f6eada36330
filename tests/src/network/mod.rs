//! The hosts of a lab and the links between them, as drawn in `README.md`.

mod host;
mod layouts;
pub(crate) mod lending;
mod programs;
mod size_filter;
mod xdp;

use std::net::IpAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;
use ipnet::IpNet;

pub use host::Host;
pub(crate) use host::{Role, mount_node_folders};
pub use layouts::Monitor;
pub use size_filter::{AttachPoint, Direction, SizeFilter};

use crate::{Addresses, Family, Protocol};

pub(crate) const CLUSTER_IPS: [u8; 2] = [10, 96];
pub(crate) const LOAD_BALANCER_IPS: [u8; 2] = [198, 18];
pub(crate) const EXTERNAL_IPS: [u8; 2] = [198, 19];
pub(crate) const CONTROL_PLANE: [u8; 4] = [192, 168, 9, 10];
const POD_IPS: [u8; 2] = [10, 244];
const OUTSIDE_SOURCES: u8 = 16;

pub struct Network {
    /// The node under test: every client's traffic crosses it.
    pub node_a: Host,
    pub node_b: Host,
    pub a1: Host,
    pub a2: Host,
    /// The client pod, on `node_a`.
    pub pod: Host,
    pub b1: Host,
    pub b2: Host,
    /// A client beyond `node_a`'s link `wan0`.
    pub outside: Host,
    /// Routes between the nodes, and answers on ports 80 and 81 of every Service address: an
    /// answer from it shows that the proxy left a connection untouched.
    pub gateway: Host,
    families: Vec<Family>,
    added: Mutex<Vec<Host>>,
}

impl Network {
    /// Every host answers here, over TCP and UDP; pods do so on the next port too.
    pub const SERVER_PORT: u16 = 8080;

    pub(crate) fn build(families: &[Family], control_plane: Option<&Host>) -> Result<Network> {
        let host = |name, octets, role| Host::new(name, Addresses::twins(octets), role);
        let node_a = &host("node-a", [192, 168, 1, 10], Role::Node)?;
        let node_b = &host("node-b", [192, 168, 2, 10], Role::Node)?;
        let network = Network {
            a1: host("a1", [10, 244, 1, 11], Role::PodOn(node_a))?,
            a2: host("a2", [10, 244, 1, 12], Role::PodOn(node_a))?,
            pod: host("pod", [10, 244, 1, 13], Role::PodOn(node_a))?,
            b1: host("b1", [10, 244, 2, 11], Role::PodOn(node_b))?,
            b2: host("b2", [10, 244, 2, 12], Role::PodOn(node_b))?,
            outside: host("outside", [203, 0, 113, 10], Role::Outside)?,
            gateway: host("gateway", [192, 168, 1, 1], Role::Outside)?,
            node_a: node_a.clone(),
            node_b: node_b.clone(),
            families: families.to_vec(),
            added: Mutex::default(),
        };
        network.wire(control_plane)?;
        network.start_servers()?;
        network.take_altered();
        Ok(network)
    }

    pub fn families(&self) -> &[Family] {
        &self.families
    }

    /// Holds every pod's address.
    pub fn cluster_cidr(family: Family) -> IpNet {
        wide_range(POD_IPS, family)
    }

    pub fn pod_cidr(node: &Host, family: Family) -> IpNet {
        subnet([POD_IPS[0], POD_IPS[1], node.addresses().v4.octets()[2], 0], family).trunc()
    }

    /// The addresses from which `outside` can connect. The first is its usual one.
    pub fn outside_sources(&self, family: Family) -> Vec<IpAddr> {
        let [a, b, c, first] = self.outside.addresses().v4.octets();
        (0..OUTSIDE_SOURCES).map(|n| Addresses::twins([a, b, c, first + n]).of(family)).collect()
    }

    /// The address of `host`'s router, on their link. It ends in 1.
    pub fn router_of(host: &Host) -> Addresses {
        let [a, b, c, _] = host.addresses().v4.octets();
        Addresses::twins([a, b, c, 1])
    }

    /// One more pod, routed like the others over the node's link `pod-NAME`.
    pub fn add_pod(&self, name: &str, node: &Host) -> Result<Host> {
        let number = 100 + u8::try_from(self.added.lock().unwrap().len())?;
        let octets = [POD_IPS[0], POD_IPS[1], node.addresses().v4.octets()[2], number];
        let pod = self.add_host(name, octets, Some(node))?;
        self.attach_pod(&pod, node)?;
        serve_as_pod(&pod)?;
        Ok(pod)
    }

    /// Gives `pod` a link to `node`, addresses and routes, as a CNI plugin does.
    pub fn attach_pod(&self, pod: &Host, node: &Host) -> Result<()> {
        let mut batch = IpBatch::new(&self.families);
        batch.attach_pod(pod, node);
        batch.apply()
    }

    /// One more host, with no link yet. With a node, it lives in that node's cgroup.
    pub fn add_host(&self, name: &str, octets: [u8; 4], node: Option<&Host>) -> Result<Host> {
        self.gateway.alter();
        let host =
            Host::new(name, Addresses::twins(octets), node.map_or(Role::Outside, Role::PodOn))?;
        self.added.lock().unwrap().push(host.clone());
        Ok(host)
    }

    /// One more node behind `gateway`, with no pods.
    pub(crate) fn add_bare_node(&self, name: &str, octets: [u8; 4]) -> Result<Host> {
        let node = Host::new(name, Addresses::twins(octets), Role::Node)?;
        self.added.lock().unwrap().push(node.clone());
        self.attach(&node, &self.gateway, &format!("to-{name}"))?;
        Ok(node)
    }

    /// Makes `host`'s link `eth0` and `router`'s link `name` a subnet, and routes `host` through it.
    pub fn attach(&self, host: &Host, router: &Host, name: &str) -> Result<()> {
        let mut batch = IpBatch::new(&self.families);
        batch.attach(host, router, name);
        batch.apply()
    }

    /// A bare veth pair between two `(host, link name)`, up and without addresses.
    pub fn link(&self, one: (&Host, &str), other: (&Host, &str)) -> Result<()> {
        let mut batch = IpBatch::new(&self.families);
        batch.veth(one, other);
        batch.apply()
    }

    pub(crate) fn take_altered(&self) -> bool {
        self.hosts().iter().filter(|host| host.take_altered()).count() > 0
    }

    fn hosts(&self) -> [&Host; 9] {
        let Network { node_a, node_b, a1, a2, pod, b1, b2, outside, gateway, .. } = self;
        [node_a, node_b, a1, a2, pod, b1, b2, outside, gateway]
    }

    fn wire(&self, control_plane: Option<&Host>) -> Result<()> {
        let Network { node_a, node_b, outside, gateway, .. } = self;
        for router in [node_a, node_b, gateway] {
            router.set_sysctl("net/ipv4/ip_forward", "1")?;
            router.set_sysctl("net/ipv6/conf/all/forwarding", "1")?;
            if !self.families.contains(&Family::V6) {
                router.set_sysctl("net/ipv6/conf/all/disable_ipv6", "1")?;
            }
        }
        gateway.set_sysctl("net/ipv6/ip_nonlocal_bind", "1")?;

        let mut batch = IpBatch::new(&self.families);
        batch.attach(node_a, gateway, "to-node-a");
        batch.attach(node_b, gateway, "to-node-b");
        batch.attach(outside, node_a, "wan0");
        if let Some(host) = control_plane {
            batch.attach(host, gateway, "to-control");
        }
        for pod in [&self.a1, &self.a2, &self.pod] {
            batch.attach_pod(pod, node_a);
        }
        for pod in [&self.b1, &self.b2] {
            batch.attach_pod(pod, node_b);
        }
        for &family in &self.families {
            for (range, node) in [
                (Network::pod_cidr(node_a, family), node_a),
                (Network::pod_cidr(node_b, family), node_b),
                (subnet(outside.addresses().v4.octets(), family).trunc(), node_a),
            ] {
                batch.add(gateway, format!("route add {range} via {}", node.ip(family)));
            }
            for range in [CLUSTER_IPS, LOAD_BALANCER_IPS, EXTERNAL_IPS] {
                let range = wide_range(range, family);
                batch.add(gateway, format!("route add local {range} dev lo"));
            }
            // Marked deprecated, so that IPv6 uses one as a source only if a socket binds to it.
            for source in &self.outside_sources(family)[1..] {
                batch.add(
                    outside,
                    format!("address add {source} dev eth0 preferred_lft 0 {}", no_dad(family)),
                );
            }
        }
        batch.apply()
    }

    fn start_servers(&self) -> Result<()> {
        for pod in [&self.a1, &self.a2, &self.pod, &self.b1, &self.b2] {
            serve_as_pod(pod)?;
        }
        for protocol in Protocol::TCP_AND_UDP {
            for host in [&self.node_a, &self.node_b, &self.gateway] {
                host.serve(protocol, Network::SERVER_PORT)?;
            }
            self.gateway.serve(protocol, 80)?;
            self.gateway.serve(protocol, 81)?;
        }
        Ok(())
    }
}

fn serve_as_pod(pod: &Host) -> Result<()> {
    for protocol in Protocol::TCP_AND_UDP {
        pod.serve(protocol, Network::SERVER_PORT)?;
        pod.serve(protocol, Network::SERVER_PORT + 1)?;
    }
    Ok(())
}

/// `a.b.0.0/16`, or the matching IPv6 range.
pub(crate) fn wide_range([a, b]: [u8; 2], family: Family) -> IpNet {
    IpNet::new_assert(Addresses::twins([a, b, 0, 0]).of(family), family.pick(16, 48))
}

/// An address with the prefix of its `/24`, or the matching IPv6 range.
pub fn subnet(octets: [u8; 4], family: Family) -> IpNet {
    IpNet::new_assert(Addresses::twins(octets).of(family), family.pick(24, 64))
}

/// The option of `ip address add` that makes an address usable at once.
pub fn no_dad(family: Family) -> &'static str {
    family.pick("", "nodad")
}

/// Gathers `ip` commands, so that each host runs one process: a launch is slow in the guest.
struct IpBatch<'a> {
    families: &'a [Family],
    links: String,
    scripts: Vec<(&'a Host, String)>,
}

impl<'a> IpBatch<'a> {
    fn new(families: &'a [Family]) -> Self {
        IpBatch { families, links: String::new(), scripts: Vec::new() }
    }

    fn add(&mut self, host: &'a Host, line: String) {
        match self.scripts.iter_mut().find(|(known, _)| known.netns() == host.netns()) {
            Some((_, script)) => *script += &format!("{line}\n"),
            None => self.scripts.push((host, format!("link set lo up\n{line}\n"))),
        }
    }

    fn veth(&mut self, one: (&'a Host, &str), other: (&'a Host, &str)) {
        // The kernel may take a second to notice the carrier of a veth whose ends have one index.
        static INDEX: AtomicU32 = AtomicU32::new(1000);
        let [one, other] = [one, other].map(|(host, name)| {
            self.add(host, format!("link set {name} up"));
            let index = INDEX.fetch_add(1, Ordering::Relaxed);
            format!("name {name} index {index} netns {}", host.netns())
        });
        self.links += &format!("link add {one} type veth peer {other}\n");
    }

    fn attach(&mut self, host: &'a Host, router: &'a Host, name: &str) {
        self.veth((host, "eth0"), (router, name));
        let via = Network::router_of(host);
        for &family in self.families {
            for (end, link, addresses) in [(host, "eth0", host.addresses()), (router, name, via)] {
                let address = subnet(addresses.v4.octets(), family);
                self.add(end, format!("address add {address} dev {link} {}", no_dad(family)));
            }
            self.add(host, format!("route add default via {}", via.of(family)));
        }
    }

    fn attach_pod(&mut self, pod: &'a Host, node: &'a Host) {
        let link = format!("pod-{}", pod.name());
        self.veth((pod, "eth0"), (node, &link));
        for &family in self.families {
            let (address, via) = (pod.ip(family), Network::router_of(pod).of(family));
            self.add(node, format!("address add {via} dev {link} {}", no_dad(family)));
            self.add(node, format!("route add {address} dev {link}"));
            self.add(pod, format!("address add {address} dev eth0 {}", no_dad(family)));
            self.add(pod, format!("route add {via} dev eth0"));
            self.add(pod, format!("route add default via {via}"));
        }
    }

    fn apply(mut self) -> Result<()> {
        if let Some((_, first)) = self.scripts.first_mut() {
            first.insert_str(0, &self.links);
        }
        self.scripts.iter().try_for_each(|(host, script)| host.configure(script))
    }
}
