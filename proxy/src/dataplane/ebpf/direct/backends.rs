//! The backends of the direct frontends, and the probes that find out which of them are ready.
//!
//! A probe goes where a wrapped packet would, and is as large as the route allows. So an answer
//! shows that the backend's node would unwrap, and that the network lets full-size packets through.
//! A narrower link on the way teaches the kernel its MTU, which the program then goes by.

use std::collections::hash_map::Entry;
use std::io;
use std::net::{IpAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytemuck::{Zeroable, bytes_of, pod_read_unaligned};
use rustc_hash::{FxHashMap, FxHashSet};
use shunt_maps::direct::{Backend, BackendId, PORT, Part, VERSION, Wrapper};
use shunt_maps::{Endpoint, TCP};

use super::metrics;
use crate::dataplane::ebpf::maps::{self, Hash, address};
use crate::plan::Direct;

const PERIOD: Duration = Duration::from_secs(5);
/// The wait for an answer, which doubles with each miss up to [`PERIOD`].
const FIRST_RETRY: Duration = Duration::from_millis(50);
/// A ready backend falls silent after so many misses, which take about six seconds.
const MISSES: u32 = 7;
/// Their answers fit a socket's default receive buffer.
const PROBES_A_ROUND: usize = 48;
const PROBE_HEADER: usize = size_of::<Wrapper>() + size_of::<Endpoint>();

pub(super) struct Backends {
    map: Hash<Part, Backend>,
    peers: FxHashMap<Endpoint, FxHashMap<BackendId, Peer>>,
    /// By their own address.
    sockets: FxHashMap<IpAddr, UdpSocket>,
}

struct Peer {
    entry: Backend,
    /// From where and to where it is probed. `None` if it is not.
    ends: Option<(IpAddr, IpAddr)>,
    due: Instant,
    misses: u32,
    /// Its TCP connections may go on after it has left the plan.
    may_linger: bool,
    left: Option<Instant>,
}

impl Peer {
    fn new(entry: Backend) -> Peer {
        Peer { entry, ends: None, due: Instant::now(), misses: 0, may_linger: false, left: None }
    }

    fn set_state(&mut self, state: u16, key: Part, map: &mut Hash<Part, Backend>) -> Result<()> {
        if std::mem::replace(&mut self.entry.state, state) != state {
            maps::insert(map, &key, &self.entry)?;
        }
        Ok(())
    }
}

impl Backends {
    pub(super) fn adopt(mut map: Hash<Part, Backend>) -> Result<Backends> {
        let mut peers = FxHashMap::<_, FxHashMap<_, _>>::default();
        maps::try_each(&mut map, |_, key, entry| {
            let peer = Peer { may_linger: key.frontend.protocol == TCP, ..Peer::new(*entry) };
            peers.entry(key.frontend).or_default().insert(key.number, peer);
            Ok(())
        })?;
        Ok(Backends { map, peers, sockets: FxHashMap::default() })
    }

    /// A backend that is there already keeps its state.
    pub(super) fn add(&mut self, frontend: Endpoint, direct: &Direct) -> Result<()> {
        let peers = self.peers.entry(frontend).or_default();
        for member in &direct.members {
            let peer = peers.entry(member.id).or_insert_with(|| Peer::new(Backend::zeroed()));
            let (old, token) = (peer.entry, bytemuck::cast(member.token));
            let state = match member.is_local {
                true => Backend::LOCAL,
                false if old.token == token && !is_here(&old) => old.state,
                false => Backend::UNHEARD,
            };
            let takes_new_connections = (member.weight > 0).into();
            peer.entry = Backend {
                address: address(member.backend.ip),
                token,
                state,
                takes_new_connections,
            };
            peer.ends = (!member.is_local).then_some((direct.node, member.backend.ip));
            (peer.may_linger, peer.left) = (member.may_linger, None);
            if peer.entry != old {
                (peer.due, peer.misses) = (Instant::now(), 0);
                // One that the map has no room for takes the NAT path.
                maps::insert(&mut self.map, &Part { frontend, number: member.id }, &peer.entry)?;
            }
        }
        Ok(())
    }

    /// Those that have left `direct`, and may still have connections.
    pub(super) fn lingering(&self, frontend: Endpoint, direct: &Direct) -> FxHashSet<BackendId> {
        let peers = self.peers.get(&frontend).into_iter().flatten();
        let reached = peers.filter(|(_, it)| it.may_linger && it.entry.state != Backend::UNHEARD);
        reached.map(|(id, _)| *id).filter(|id| !direct.has(*id)).collect()
    }

    /// Deals with the backends that have left `direct`. One on another node stays only if a slot has
    /// `remembered` it, for the packets of its open connections. One on this node always stays, so
    /// that the packets which others still send it are passed on.
    pub(super) fn dismiss(
        &mut self,
        frontend: Endpoint,
        direct: &Direct,
        remembered: &FxHashSet<BackendId>,
    ) -> Result<()> {
        self.retain(frontend, |id, it| direct.has(id) || remembered.contains(&id) || is_here(it))?;
        let peers = self.peers.get_mut(&frontend).into_iter().flatten();
        for (&number, peer) in peers.filter(|(id, it)| !direct.has(**id) && it.left.is_none()) {
            (peer.ends, peer.left) = (None, Some(Instant::now()));
            let state = if is_here(&peer.entry) { Backend::LEFT } else { Backend::SILENT };
            peer.set_state(state, Part { frontend, number }, &mut self.map)?;
        }
        Ok(())
    }

    /// The programs skip a slot's owner that is not in the map.
    pub(super) fn end_lingering(&mut self, after: Duration) -> Result<()> {
        for (&frontend, peers) in &mut self.peers {
            let is_over = |peer: &Peer| peer.left.is_some_and(|it| it.elapsed() > after);
            for (number, _) in peers.extract_if(|_, peer| is_over(peer)) {
                maps::remove(&mut self.map, &Part { frontend, number })?;
            }
        }
        Ok(())
    }

    pub(super) fn is_ready(&self, frontend: Endpoint, id: BackendId) -> bool {
        let peer = self.peers.get(&frontend).and_then(|peers| peers.get(&id));
        peer.is_some_and(|it| matches!(it.entry.state, Backend::READY | Backend::LOCAL))
    }

    pub(super) fn retain(
        &mut self,
        frontend: Endpoint,
        stays: impl Fn(BackendId, &Backend) -> bool,
    ) -> Result<()> {
        let Entry::Occupied(mut peers) = self.peers.entry(frontend) else { return Ok(()) };
        for (number, _) in peers.get_mut().extract_if(|id, it| !stays(*id, &it.entry)) {
            maps::remove(&mut self.map, &Part { frontend, number })?;
        }
        if peers.get().is_empty() {
            peers.remove();
        }
        Ok(())
    }

    pub(super) fn stop_probing(&mut self, frontend: Endpoint) {
        let peers = self.peers.get_mut(&frontend).into_iter().flat_map(|it| it.values_mut());
        peers.for_each(|peer| peer.ends = None);
    }

    /// Reads the answers, and sends the probes that are due. True if it sent any.
    pub(super) fn probe(&mut self) -> Result<bool> {
        self.read_answers()?;
        let (now, mut sent, mut counts) = (Instant::now(), 0, [0; 2]);
        for (&frontend, peers) in &mut self.peers {
            for (&number, peer) in peers {
                let Some(ends) = peer.ends else { continue };
                if peer.due <= now && sent < PROBES_A_ROUND {
                    let key = Part { frontend, number };
                    if peer.misses >= MISSES && peer.entry.state == Backend::READY {
                        peer.set_state(Backend::SILENT, key, &mut self.map)?;
                    }
                    peer.due = now + (FIRST_RETRY * (1 << peer.misses.min(MISSES))).min(PERIOD);
                    (peer.misses, sent) = (peer.misses.saturating_add(1), sent + 1);
                    if let Err(error) = send(&mut self.sockets, ends, key, &peer.entry) {
                        tracing::debug!(backend = %ends.1, %error, "cannot send a probe");
                    }
                }
                counts[usize::from(peer.entry.state == Backend::READY)] += 1;
            }
        }
        metrics::set_remote_backends(counts);
        Ok(sent > 0)
    }

    fn read_answers(&mut self) -> Result<()> {
        let mut answer = [0; PROBE_HEADER];
        for socket in self.sockets.values() {
            // Bounded, since anyone may send to the socket.
            for _ in 0..4 * PROBES_A_ROUND {
                let Ok(length) = socket.recv(&mut answer) else { break };
                let (wrapper, frontend) = answer.split_at(size_of::<Wrapper>());
                let wrapper: Wrapper = pod_read_unaligned(wrapper);
                let key =
                    Part { frontend: pod_read_unaligned(frontend), number: wrapper.owners[0] };
                let peer = self.peers.get_mut(&key.frontend).and_then(|it| it.get_mut(&key.number));
                if let Some(peer) = peer.filter(|it| it.ends.is_some())
                    && (length, wrapper.token) == (PROBE_HEADER, peer.entry.token)
                {
                    (peer.due, peer.misses) = (Instant::now() + PERIOD, 0);
                    peer.set_state(Backend::READY, key, &mut self.map)?;
                }
            }
        }
        Ok(())
    }
}

fn is_here(backend: &Backend) -> bool {
    matches!(backend.state, Backend::LOCAL | Backend::LEFT)
}

fn send(
    sockets: &mut FxHashMap<IpAddr, UdpSocket>,
    (from, to): (IpAddr, IpAddr),
    key: Part,
    backend: &Backend,
) -> io::Result<()> {
    let socket = match sockets.entry(from) {
        Entry::Occupied(socket) => socket.into_mut(),
        Entry::Vacant(place) => {
            let socket = UdpSocket::bind((from, 0))?;
            socket.set_nonblocking(true)?;
            place.insert(socket)
        }
    };
    let wrapper = Wrapper {
        version: VERSION,
        kind: Wrapper::PROBE,
        token: backend.token,
        owners: [key.number, 0, 0, 0],
        ..Wrapper::zeroed()
    };
    let mut probe = [bytes_of(&wrapper), bytes_of(&key.frontend)].concat();
    let headers = if to.is_ipv4() { 28 } else { 48 };
    probe.resize(path_mtu(from, to)?.saturating_sub(headers).max(PROBE_HEADER), 0);
    socket.send_to(&probe, (to, PORT)).map(drop)
}

fn path_mtu(from: IpAddr, to: IpAddr) -> io::Result<usize> {
    let socket = UdpSocket::bind((from, 0))?;
    socket.connect((to, PORT))?;
    let (level, option) = match to {
        IpAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_MTU),
        IpAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_MTU),
    };
    let (mut mtu, mut size) = (0_u32, size_of::<u32>() as libc::socklen_t);
    // SAFETY: the kernel writes no more than `size` bytes to the number.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, option, (&raw mut mtu).cast(), &raw mut size)
    };
    nix::errno::Errno::result(status)?;
    Ok(mtu.min(u16::MAX.into()) as usize)
}
