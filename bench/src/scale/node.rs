//! One node of the lab, with a client and with a pod that owns every endpoint's address.
//!
//! Over veths a handshake completes within `connect`, so one thread plays both ends, and no time
//! includes the waking of another.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use shunt_lab::{Family, Host, Lab, Protocol, Proxy};
use socket2::{Domain, Socket, Type};

use super::workload::{POD_PORT, endpoint_range};

/// Only a dropped SYN takes this long.
const CONNECT_LIMIT: Duration = Duration::from_millis(20);
/// Sockets are made on their host's thread, this many a visit.
const SOCKETS_AT_ONCE: usize = 64;

pub struct TestNode<'a> {
    pub lab: &'a Lab,
    pub proxy: &'a Proxy,
    pub pod: Client,
    pub outside: Client,
    pub backend: Backend,
}

impl<'a> TestNode<'a> {
    pub fn on_node_a(lab: &'a Lab) -> Result<TestNode<'a>> {
        TestNode::new(lab, &lab.proxy, &lab.pod, &lab.a1)
    }

    pub fn on_node_b(lab: &'a Lab) -> Result<TestNode<'a>> {
        TestNode::new(lab, &lab.proxy_b, &lab.b1, &lab.b2)
    }

    fn new(lab: &'a Lab, proxy: &'a Proxy, client: &Host, backend: &Host) -> Result<TestNode<'a>> {
        let routes = |route: &dyn Fn(Family) -> String| Family::BOTH.map(route).concat();
        backend.set_sysctl("net/ipv6/ip_nonlocal_bind", "1")?;
        backend
            .configure(&routes(&|f| format!("route add local {} dev lo\n", endpoint_range(f))))?;
        let link = format!("pod-{}", backend.name());
        let to_backend =
            |f| format!("route add {} via {} dev {link}\n", endpoint_range(f), backend.ip(f));
        proxy.node().configure(&routes(&to_backend))?;

        let listener = backend.socket(Family::V6, Protocol::Tcp)?;
        listener.bind(&SocketAddr::new(Family::V6.unspecified(), POD_PORT).into())?;
        listener.listen(128)?;
        listener.set_nonblocking(true)?;
        let backend = Backend { listener };
        Ok(TestNode {
            lab,
            proxy,
            pod: Client::new(client),
            outside: Client::new(&lab.outside),
            backend,
        })
    }
}

pub struct Backend {
    listener: Socket,
}

/// A connection that reached the backend.
pub struct Arrival {
    pub endpoint: IpAddr,
    pub took: Duration,
}

pub struct Client {
    host: Host,
    spare: [Vec<Socket>; 2],
}

impl Client {
    fn new(host: &Host) -> Client {
        Client { host: host.clone(), spare: Default::default() }
    }

    /// Makes one connection and resets it. `None` unless it reached `backend`.
    pub fn connect(&mut self, target: SocketAddr, backend: &Backend) -> Result<Option<Arrival>> {
        let (socket, address) = (self.socket(Family::of(target.ip()))?, target.into());
        let start = Instant::now();
        let connected = socket.connect(&address).is_ok();
        let took = start.elapsed();
        // An earlier connection may have arrived after its client gave up; the last one is ours.
        let accepted = std::iter::from_fn(|| backend.listener.accept().ok()).last();
        let Some((accepted, _)) = accepted.filter(|_| connected) else { return Ok(None) };
        let local = accepted.local_addr()?.as_socket().context("not an IP socket")?;
        drop(socket);
        Ok(Some(Arrival { endpoint: local.ip().to_canonical(), took }))
    }

    /// Makes sockets now, so that the next connections need not wait for them.
    pub fn stock_up(&mut self, family: Family) -> Result<()> {
        let spare = &mut self.spare[family.pick(0, 1)];
        let missing = SOCKETS_AT_ONCE - spare.len();
        let open = move |_| {
            let socket = Socket::new(family.pick(Domain::IPV4, Domain::IPV6), Type::STREAM, None)?;
            socket.set_write_timeout(Some(CONNECT_LIMIT))?;
            // A reset leaves no socket in TIME_WAIT, so the ports never run out.
            socket.set_linger(Some(Duration::ZERO))?;
            Ok(socket)
        };
        let made: Vec<_> = self.host.enter(move || (0..missing).map(open).collect())?;
        spare.extend(made);
        Ok(())
    }

    fn socket(&mut self, family: Family) -> Result<Socket> {
        let index = family.pick(0, 1);
        if self.spare[index].is_empty() {
            self.stock_up(family)?;
        }
        self.spare[index].pop().context("no socket was made")
    }
}
