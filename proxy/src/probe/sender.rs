//! The network from which connections start: the node's, or a pod's.

use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use anyhow::{Context, Result, anyhow};
use itertools::Itertools;
use nix::sched::{CloneFlags, setns};

use super::pod;
use crate::net::Family;
use crate::state::ObjectKey;

/// Where containerd and CRI-O keep the pods' network namespaces.
const NAMESPACES: &str = "/run/netns";

pub(crate) struct Sender {
    /// `None` for the node's.
    namespace: Option<File>,
    /// At most one of each family. Without one, routing chooses.
    addresses: Vec<IpAddr>,
    pub name: String,
}

impl Sender {
    pub(crate) fn node() -> Sender {
        Sender { namespace: None, addresses: Vec::new(), name: "the node".into() }
    }

    /// The node or its pod, whichever has `ip`.
    pub(crate) fn with_address(ip: IpAddr) -> Result<Sender> {
        if has_address(ip)? {
            let name = format!("the node ({ip})");
            return Ok(Sender { namespace: None, addresses: vec![ip], name });
        }
        Sender::in_pod(vec![ip], format!("the pod with {ip}"))
    }

    pub(crate) fn pod(key: &ObjectKey) -> Result<Sender> {
        Sender::in_pod(pod::addresses(key)?, format!("the pod {key}"))
    }

    fn in_pod(addresses: Vec<IpAddr>, name: String) -> Result<Sender> {
        let mut sender = Sender { namespace: None, addresses, name };
        // A pod may end meanwhile, and leave a file that is no namespace.
        for entry in fs::read_dir(NAMESPACES).into_iter().flatten().flatten() {
            let Ok(namespace) = File::open(entry.path()) else { continue };
            sender.namespace = Some(namespace);
            let has_all =
                || Ok(sender.addresses.iter().all(|ip| has_address(*ip).unwrap_or(false)));
            if sender.within(has_all).unwrap_or(false) {
                return Ok(sender);
            }
        }
        Err(anyhow!(
            "neither this node nor a network namespace in {NAMESPACES} has {}; run this on the pod's node, with that folder mounted",
            sender.addresses.iter().format(" and ")
        ))
    }

    pub(crate) fn address(&self, family: Family) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|ip| family.holds(*ip))
    }

    /// Runs `work` in the sender's network. A socket stays in the network in which it was made.
    pub(super) fn within<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let Some(namespace) = &self.namespace else { return work() };
        let entered = || {
            setns(namespace, CloneFlags::CLONE_NEWNET).context("cannot enter the pod's network")?;
            work()
        };
        std::thread::scope(|scope| scope.spawn(entered).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Call it [`within`](Sender::within) the sender's network. It sends nothing.
    pub(super) fn source_toward(&self, destination: SocketAddr) -> io::Result<IpAddr> {
        let family = Family::of(destination.ip());
        let socket = UdpSocket::bind((self.address(family).unwrap_or(family.unspecified()), 0))?;
        socket.connect(destination)?;
        Ok(socket.local_addr()?.ip())
    }
}

fn has_address(ip: IpAddr) -> Result<bool> {
    let links = nix::ifaddrs::getifaddrs().context("cannot list the addresses")?;
    Ok(links.filter_map(|link| link.address).any(|address| match ip {
        IpAddr::V4(ip) => address.as_sockaddr_in().is_some_and(|it| it.ip() == ip),
        IpAddr::V6(ip) => address.as_sockaddr_in6().is_some_and(|it| it.ip() == ip),
    }))
}
