//! One pinned thread plays both ends. A veth delivers a packet within the sender's system call, so
//! that thread also does all the work of the hosts in between, and never waits for another.

use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::time::ClockId;
use nix::unistd::Pid;
use shunt_lab::{Family, Host, Protocol, patience};
use socket2::Socket;

pub trait Generator {
    /// The units that one step sends.
    const STEP: u64;

    /// Returns the units that the receiver got.
    fn step(&mut self) -> Result<u64>;
}

pub struct TrafficPath {
    /// Names the thread, so that a profile can tell the contenders apart.
    pub name: String,
    pub client: Host,
    pub server: Host,
    /// Where the client sends.
    pub targets: Vec<SocketAddr>,
    /// Where that arrives.
    pub listeners: Vec<SocketAddr>,
}

impl TrafficPath {
    pub fn listen(&self, protocol: Protocol, address: SocketAddr) -> Result<Socket> {
        let socket = self.server.socket(Family::of(address.ip()), protocol)?;
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        Ok(socket)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Round {
    pub sent: u64,
    pub delivered: u64,
    pub wall: Duration,
    pub cpu: Duration,
}

/// The thread of one generator, in the client's network namespace.
pub struct Driver {
    orders: Sender<Duration>,
    rounds: Receiver<Result<Round>>,
    thread: JoinHandle<()>,
}

impl Driver {
    pub fn start<G: Generator>(
        path: TrafficPath,
        make: impl FnOnce(&TrafficPath) -> Result<G> + Send + 'static,
    ) -> Result<Driver> {
        let ((orders, lengths), (results, rounds)) = (mpsc::channel(), mpsc::channel());
        let (client, builder) =
            (path.client.clone(), thread::Builder::new().name(path.name.clone()));
        let drive = move || match pin().and_then(|()| make(&path)) {
            Ok(mut generator) => {
                lengths.iter().for_each(|length| drop(results.send(round(&mut generator, length))));
            }
            Err(error) => drop(results.send(Err(error))),
        };
        let thread = client.enter(|| Ok(builder.spawn(drive)?))?;
        Ok(Driver { orders, rounds, thread })
    }

    pub fn round(&self, length: Duration) -> Result<Round> {
        // A thread that has ended has left its error.
        let _ = self.orders.send(length);
        self.rounds.recv_timeout(3 * patience()).context("the traffic has stalled")?
    }

    /// Returns once the sockets are closed.
    pub fn stop(self) {
        drop(self.orders);
        let _ = self.thread.join();
    }
}

fn round<G: Generator>(generator: &mut G, length: Duration) -> Result<Round> {
    // Another contender has had the caches.
    generator.step()?;
    let cpu_time = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from);
    let (cpu_start, start) = (cpu_time()?, Instant::now());
    let (mut sent, mut delivered) = (0, 0);
    loop {
        delivered += generator.step()?;
        sent += G::STEP;
        let wall = start.elapsed();
        if wall >= length {
            return Ok(Round { sent, delivered, wall, cpu: cpu_time()? - cpu_start });
        }
    }
}

/// To the last core that this thread may use: the first tends to take the machine's interrupts.
pub fn pin() -> Result<()> {
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread)?;
    let last = (0..CpuSet::count()).rfind(|&core| allowed.is_set(core) == Ok(true));
    let mut only = CpuSet::new();
    only.set(last.context("no core is allowed")?)?;
    Ok(sched_setaffinity(this_thread, &only)?)
}
