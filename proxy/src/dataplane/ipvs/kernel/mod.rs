//! Reads the kernel into a [`State`], and writes [`Edit`]s to it in batches.

mod routing;
mod servers;
mod sets;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, ensure};
use backon::{BlockingRetryable, ConstantBuilder};
use itertools::{Itertools, iproduct};

use self::routing::{Routing, Verb};
use self::servers::{Command, Servers};
use self::sets::Sets;
use super::edits::Edit;
use super::state::{Entry, Fixture, Holding, Member, Options, Server, Set, Shape, State};
use crate::kernel::netlink::{Batch, Socket};
use crate::net::Family;
use crate::plan::{Backend, Frontend};

/// Bounds a batch's memory, and that of its errors.
const EDITS_PER_SEND: usize = 512;

/// Whether the ip_vs module is loaded. Asking this way loads nothing.
pub(super) fn has_ipvs() -> bool {
    Path::new("/proc/thread-self/net/ip_vs").exists()
}

pub(super) struct Kernel {
    servers: Servers,
    sets: Sets,
    routing: Routing,
}

/// Which socket an edit goes through. A change to the link stands apart, since the addresses
/// after it need its index.
#[derive(Clone, Copy, PartialEq)]
enum Door {
    Servers,
    Sets,
    Routing,
    Link,
}

impl Kernel {
    pub(super) fn open() -> Result<Kernel> {
        let servers = Servers::open().context("cannot reach IPVS over generic netlink")?;
        Ok(Kernel {
            servers: servers.context("the kernel has no IPVS: module ip_vs cannot be loaded")?,
            sets: Sets::open().context("cannot reach ipset: module nfnetlink cannot be loaded")?,
            routing: Routing::open().context("cannot open an rtnetlink socket")?,
        })
    }

    pub(super) fn require(&mut self, scheduler: &str) -> Result<()> {
        ensure!(
            self.sets.names()?.is_some(),
            "the kernel has no ipset: module ip_set cannot be loaded"
        );
        ensure!(
            self.servers.has_scheduler(scheduler)?,
            "the kernel has no IPVS scheduler {scheduler:?}: module ip_vs_{scheduler} cannot be loaded"
        );
        Ok(())
    }

    pub(super) fn set_timeouts(&mut self, timeouts: [Duration; 3]) -> Result<()> {
        self.servers.set_timeouts(timeouts).context("cannot set the IPVS timeouts")
    }

    /// All that is ours, and the other servers that `claimed` picks.
    pub(super) fn read(&mut self, claimed: impl Fn(&Frontend) -> bool) -> Result<State> {
        let mut state = self.read_sets()?;
        for (server, options) in self.list_servers()? {
            if claimed(&server) || state.entries.contains(&Entry::of_server(Set::Servers, server)) {
                state.servers.insert(server, self.read_server(&server, options)?);
            }
        }
        state.fixtures.extend(self.routing.find_link()?.then_some(Fixture::Link));
        let rules = self.routing.steering_rules().context("cannot list the routing rules")?;
        state
            .fixtures
            .extend(rules.into_iter().map(|(family, mark)| Fixture::Steering(family, mark)));
        state.addresses = self.read_addresses()?;
        Ok(state)
    }

    pub(super) fn read_addresses(&mut self) -> Result<BTreeMap<IpAddr, Holding>> {
        self.routing.find_link()?;
        // Pods that come and go disturb a dump of addresses.
        (|| self.routing.holdings())
            .retry(ConstantBuilder::new().with_delay(Duration::from_millis(10)).with_max_times(10))
            .when(|error| error.kind() == io::ErrorKind::Interrupted)
            .call()
            .context("cannot list addresses and routes")
    }

    /// Our sets and their entries, and nothing else.
    pub(super) fn read_sets(&mut self) -> Result<State> {
        let mut state = State::default();
        let names = self.set_names()?;
        for set in iproduct!(Set::ALL, Family::ALL).map(|(set, family)| set.of(family)) {
            let name = set.to_string();
            if names.contains(&name) {
                state.fixtures.insert(Fixture::Set(set));
                let members = self.set_members(&name, set.set.shape(), set.family)?;
                state.entries.extend(members.into_iter().map(|member| Entry { set, member }));
            }
        }
        Ok(state)
    }

    pub(super) fn list_servers(&mut self) -> Result<Vec<(Frontend, Options)>> {
        self.servers.list().context("cannot list the virtual servers")
    }

    pub(super) fn set_names(&mut self) -> Result<BTreeSet<String>> {
        Ok(self.sets.names().context("cannot list the ipsets")?.into_iter().flatten().collect())
    }

    pub(super) fn set_members(
        &mut self,
        name: &str,
        shape: Shape,
        family: Family,
    ) -> Result<Vec<Member>> {
        self.sets.members(name, shape, family).with_context(|| format!("cannot list ipset {name}"))
    }

    pub(super) fn set_ports(&mut self, name: &str) -> Result<Vec<u16>> {
        self.sets.ports(name).with_context(|| format!("cannot list ipset {name}"))
    }

    /// The kernel lets go of a set a moment after the last rule that refers to it was deleted.
    pub(super) fn destroy_set(&mut self, name: &str) -> Result<()> {
        let mut request = Batch::default();
        sets::push_destroy(&mut request, name);
        let in_use = |error: &io::Error| error.raw_os_error() == Some(sets::IN_USE);
        let destroy = || match self.sets.socket.execute(&request)?.pop() {
            Some(refusal) if !is_absence(&refusal.error) => Err(refusal.error),
            _ => Ok(()),
        };
        let patience =
            ConstantBuilder::new().with_delay(Duration::from_millis(20)).with_max_times(25);
        destroy.retry(patience).when(in_use).call().map_err(|error| match in_use(&error) {
            true => anyhow!("cannot remove ipset {name}: an iptables rule still refers to it"),
            false => Error::new(error).context(format!("cannot remove ipset {name}")),
        })
    }

    /// Removes the server's destinations that have drained, and returns those that have not.
    pub(super) fn reap(&mut self, server: &Frontend) -> Result<Vec<Backend>> {
        let destinations = self.destinations(server)?;
        let (busy, drained): (Vec<_>, Vec<_>) =
            destinations.iter().filter(|it| it.weight == 0).partition(|it| it.has_connections);
        let removals = drained.iter().map(|it| Edit::RemoveDestination(*server, it.backend));
        self.write(&removals.collect_vec())?;
        Ok(busy.iter().map(|it| it.backend).collect())
    }

    pub(super) fn write(&mut self, edits: &[Edit]) -> Result<()> {
        self.deliver(edits)?
    }

    /// Goes on past a refusal, so that one bad Service does not hold up the others. The inner
    /// error is the first refusal; the outer one says that some edits never reached the kernel.
    pub(super) fn deliver(&mut self, edits: &[Edit]) -> Result<Result<()>> {
        let mut first_refusal = None;
        let runs = edits.chunk_by(|one, next| door(one) == door(next));
        for edits in runs.flat_map(|run| run.chunks(EDITS_PER_SEND)) {
            let mut batch = Batch::default();
            edits.iter().for_each(|edit| self.push(&mut batch, edit));
            let door = door(&edits[0]);
            let refusals = self.socket(door).execute(&batch);
            for refusal in refusals.with_context(|| format!("cannot {}", edits[0]))? {
                let edit =
                    edits.get(refusal.index).context("the kernel refused no request of ours")?;
                if !(edit.is_removal() && is_absence(&refusal.error)) {
                    first_refusal.get_or_insert_with(|| explain(edit, refusal.error));
                }
            }
            if door == Door::Link {
                self.routing.find_link()?;
            }
        }
        Ok(first_refusal.map_or(Ok(()), Err))
    }

    fn read_server(&mut self, server: &Frontend, options: Options) -> Result<Server> {
        let (mut serving, mut draining, mut altered) = (Vec::new(), Vec::new(), Vec::new());
        for destination in self.destinations(server)? {
            match destination.weight {
                0 => &mut draining,
                1 if destination.is_nat => &mut serving,
                _ => &mut altered,
            }
            .push(destination.backend);
        }
        Ok(Server { options, serving: serving.into(), draining, altered })
    }

    fn destinations(&mut self, server: &Frontend) -> Result<Vec<servers::Destination>> {
        let listed = self.servers.destinations(server);
        let mut listed =
            listed.with_context(|| format!("cannot list the destinations of {server}"))?;
        listed.sort_unstable_by_key(|destination| destination.backend);
        Ok(listed)
    }

    fn socket(&mut self, door: Door) -> &mut Socket {
        match door {
            Door::Servers => &mut self.servers.socket,
            Door::Sets => &mut self.sets.socket,
            Door::Routing | Door::Link => &mut self.routing.socket,
        }
    }

    fn push(&self, batch: &mut Batch, edit: &Edit) {
        let Kernel { servers, routing, .. } = self;
        let verb = if edit.is_removal() { Verb::Delete } else { Verb::Add };
        match edit {
            Edit::Create(Fixture::Set(name)) => sets::push_create(batch, *name),
            Edit::Destroy(Fixture::Set(name)) => sets::push_destroy(batch, &name.to_string()),
            Edit::Create(Fixture::Link) | Edit::Destroy(Fixture::Link) => {
                routing.push_link(batch, verb);
            }
            Edit::Create(Fixture::Steering(family, mark))
            | Edit::Destroy(Fixture::Steering(family, mark)) => {
                routing.push_rule(batch, verb, *family, *mark);
            }
            Edit::AddEntry(entry) => sets::push_entry(batch, sets::Command::Add, entry),
            Edit::RemoveEntry(entry) => sets::push_entry(batch, sets::Command::Delete, entry),
            Edit::AddServer(server, options) => {
                servers.push_server(batch, Command::NewServer, server, Some(options));
            }
            Edit::ChangeServer(server, options) => {
                servers.push_server(batch, Command::SetServer, server, Some(options));
            }
            Edit::RemoveServer(server) => {
                servers.push_server(batch, Command::DeleteServer, server, None);
            }
            Edit::AddDestination(server, to) => {
                servers.push_destination(batch, Command::NewDestination, server, to, 1);
            }
            Edit::Resume(server, to) => {
                servers.push_destination(batch, Command::SetDestination, server, to, 1);
            }
            Edit::Drain(server, to) => {
                servers.push_destination(batch, Command::SetDestination, server, to, 0);
            }
            Edit::RemoveDestination(server, to) => {
                servers.push_destination(batch, Command::DeleteDestination, server, to, 0);
            }
            Edit::Bind(ip) | Edit::Unbind(ip) => routing.push_address(batch, verb, *ip),
            Edit::Disown(ip) => routing.push_disown(batch, *ip),
            Edit::Steer(ip) | Edit::Unsteer(ip) => routing.push_steering_route(batch, verb, *ip),
        }
    }
}

fn door(edit: &Edit) -> Door {
    match edit {
        Edit::Create(fixture) | Edit::Destroy(fixture) => match fixture {
            Fixture::Link => Door::Link,
            Fixture::Set(_) => Door::Sets,
            Fixture::Steering(..) => Door::Routing,
        },
        Edit::AddEntry(_) | Edit::RemoveEntry(_) => Door::Sets,
        Edit::AddServer(..)
        | Edit::ChangeServer(..)
        | Edit::RemoveServer(_)
        | Edit::AddDestination(..)
        | Edit::Resume(..)
        | Edit::Drain(..)
        | Edit::RemoveDestination(..) => Door::Servers,
        Edit::Bind(_) | Edit::Unbind(_) | Edit::Disown(_) | Edit::Steer(_) | Edit::Unsteer(_) => {
            Door::Routing
        }
    }
}

fn is_absence(error: &io::Error) -> bool {
    let absent = [libc::ENOENT, libc::ESRCH, libc::ENODEV, libc::EADDRNOTAVAIL];
    error.raw_os_error().is_some_and(|code| absent.contains(&code))
}

fn explain(edit: &Edit, error: io::Error) -> Error {
    let module = match (edit, error.raw_os_error()) {
        (Edit::Create(Fixture::Link), Some(libc::EOPNOTSUPP)) => "dummy",
        (Edit::Create(Fixture::Set(name)), Some(sets::NO_SUCH_TYPE)) => {
            sets::module(name.set.shape())
        }
        _ => return Error::new(error).context(format!("cannot {edit}")),
    };
    anyhow!("cannot {edit}: module {module} cannot be loaded")
}
