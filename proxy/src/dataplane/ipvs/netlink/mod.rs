//! Reads the kernel into a [`State`], and writes [`Edit`]s to it in batches.

mod connections;
mod routing;
mod servers;
mod sets;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, ensure};
use backon::{BlockingRetryable, ConstantBuilder};
use itertools::{Itertools, iproduct};

pub(super) use self::connections::busy_destinations;
use self::routing::{Routing, Verb};
use self::servers::{Command, Servers};
use super::edits::Edit;
use super::state::{
    AddressState, BaseObject, Entry, Server, ServerOptions, Set, SetMember, SetType, State,
};
use crate::kernel::ipset::{self, Sets};
use crate::kernel::netlink::{Batch, Socket};
use crate::net::Family;
use crate::plan::{Backend, Frontend};

/// Bounds a batch's memory, and that of its errors.
const EDITS_PER_SEND: usize = 512;

/// Whether the ip_vs module is loaded. Asking this way loads nothing.
pub(super) fn has_ipvs() -> bool {
    Path::new("/proc/thread-self/net/ip_vs").exists()
}

pub(super) fn addresses_of_other_links() -> Result<BTreeSet<IpAddr>> {
    until_undisturbed(routing::addresses_of_other_links).context("cannot list the node's addresses")
}

/// Pods that come and go disturb a dump of addresses.
fn until_undisturbed<T>(dump: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    dump.retry(ConstantBuilder::new().with_delay(Duration::from_millis(10)).with_max_times(10))
        .when(|error| error.kind() == io::ErrorKind::Interrupted)
        .call()
}

pub(super) struct IpvsSockets {
    servers: Servers,
    sets: Sets,
    routing: Routing,
}

/// Which socket an edit goes through. A change to the link gets a batch of its own, because the
/// addresses that follow need the link's index.
#[derive(Clone, Copy, PartialEq)]
enum SocketKind {
    Servers,
    Sets,
    Routing,
    Link,
}

impl IpvsSockets {
    pub(super) fn open() -> Result<IpvsSockets> {
        let servers = Servers::open().context("cannot reach IPVS over generic netlink")?;
        Ok(IpvsSockets {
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
            self.has_scheduler(scheduler)?,
            "the kernel has no IPVS scheduler {scheduler:?}: module ip_vs_{scheduler} cannot be loaded"
        );
        self.servers.scheduler = scheduler.into();
        Ok(())
    }

    /// Asking loads its module.
    pub(super) fn has_scheduler(&mut self, scheduler: &str) -> Result<bool> {
        self.servers.has_scheduler(scheduler).context("cannot ask IPVS for a scheduler")
    }

    pub(super) fn has_ipv6(&mut self) -> Result<bool> {
        self.servers.has_ipv6().context("cannot ask IPVS whether it has IPv6")
    }

    pub(super) fn set_timeouts(&mut self, timeouts: [Duration; 3]) -> Result<()> {
        self.servers.set_timeouts(timeouts).context("cannot set the IPVS timeouts")
    }

    /// Reads all of our objects, and any other virtual server for which `claimed` is true.
    pub(super) fn read(&mut self, claimed: impl Fn(&Frontend) -> bool) -> Result<State> {
        let mut state = self.read_sets()?;
        for (server, options) in self.list_servers()? {
            if claimed(&server) || state.entries.contains(&Entry::of_server(Set::Servers, server)) {
                state.servers.insert(server, self.read_server(&server, options)?);
            }
        }
        state.base_objects.extend(self.routing.find_link()?.then_some(BaseObject::Link));
        let rules = self.routing.steering_rules().context("cannot list the routing rules")?;
        state
            .base_objects
            .extend(rules.into_iter().map(|(family, mark)| BaseObject::Steering(family, mark)));
        let for_replies =
            self.servers.reply_objects().context("cannot list the replies' server")?;
        state.base_objects.extend(for_replies);
        state.addresses = self.read_addresses()?;
        Ok(state)
    }

    pub(super) fn read_addresses(&mut self) -> Result<BTreeMap<IpAddr, AddressState>> {
        self.routing.find_link()?;
        until_undisturbed(|| self.routing.address_states())
            .context("cannot list addresses and routes")
    }

    /// Our sets and their entries, and nothing else.
    pub(super) fn read_sets(&mut self) -> Result<State> {
        let mut state = State::default();
        let names = self.set_names()?;
        for set in iproduct!(Set::ALL, Family::ALL).map(|(set, family)| set.of(family)) {
            let name = set.to_string();
            if names.contains(&name) {
                state.base_objects.insert(BaseObject::Set(set));
                let members = self.set_members(&name, set.set.set_type(), set.family)?;
                state.entries.extend(members.into_iter().map(|member| Entry { set, member }));
            }
        }
        Ok(state)
    }

    pub(super) fn list_servers(&mut self) -> Result<Vec<(Frontend, ServerOptions)>> {
        self.servers.list().context("cannot list the virtual servers")
    }

    pub(super) fn set_names(&mut self) -> Result<BTreeSet<String>> {
        Ok(self.sets.names().context("cannot list the ipsets")?.into_iter().flatten().collect())
    }

    pub(super) fn set_members(
        &mut self,
        name: &str,
        set_type: SetType,
        family: Family,
    ) -> Result<Vec<SetMember>> {
        self.sets
            .list(name, |member| sets::parse_member(member, set_type, family))
            .with_context(|| format!("cannot list ipset {name}"))
    }

    pub(super) fn set_ports(&mut self, name: &str) -> Result<Vec<u16>> {
        self.sets.list(name, ipset::parse_port).with_context(|| format!("cannot list ipset {name}"))
    }

    pub(super) fn destroy_set(&mut self, name: &str) -> Result<()> {
        self.sets.destroy(name)
    }

    /// Removes the server's destinations that have drained, and returns those that have not.
    pub(super) fn remove_drained(&mut self, server: &Frontend) -> Result<Vec<Backend>> {
        let destinations = self.destinations(server)?;
        let (busy, drained): (Vec<_>, Vec<_>) =
            destinations.iter().filter(|it| it.weight == 0).partition(|it| it.has_connections);
        let removals = drained.iter().map(|it| Edit::RemoveDestination(*server, it.backend));
        self.write(&removals.collect_vec())?;
        Ok(busy.iter().map(|it| it.backend).collect())
    }

    pub(super) fn write(&mut self, edits: &[Edit]) -> Result<()> {
        self.send(edits)?
    }

    /// Continues after a refused edit, so that one bad Service does not hold up the others. The
    /// inner error is the first refusal. The outer one means that some edits were never sent.
    pub(super) fn send(&mut self, edits: &[Edit]) -> Result<Result<()>> {
        let mut first_refusal = None;
        let runs = edits.chunk_by(|one, next| socket_kind(one) == socket_kind(next));
        for edits in runs.flat_map(|run| run.chunks(EDITS_PER_SEND)) {
            let mut batch = Batch::default();
            edits.iter().for_each(|edit| self.push(&mut batch, edit));
            let socket_kind = socket_kind(&edits[0]);
            let refusals = self.socket(socket_kind).execute(&batch);
            for refusal in refusals.with_context(|| format!("cannot {}", edits[0]))? {
                let edit =
                    edits.get(refusal.index).context("the kernel refused no request of ours")?;
                if !(edit.is_removal() && is_absence(&refusal.error)) {
                    first_refusal.get_or_insert_with(|| explain(edit, refusal.error));
                }
            }
            if socket_kind == SocketKind::Link {
                self.routing.find_link()?;
            }
        }
        Ok(first_refusal.map_or(Ok(()), Err))
    }

    fn read_server(&mut self, server: &Frontend, options: ServerOptions) -> Result<Server> {
        let (mut serving, mut draining, mut altered) = (Vec::new(), Vec::new(), Vec::new());
        let mut weights = BTreeMap::new();
        for destination in self.destinations(server)? {
            if destination.weight > 1 && destination.is_nat {
                weights.insert(destination.backend, destination.weight);
            }
            match destination.weight {
                0 => &mut draining,
                _ if destination.is_nat => &mut serving,
                _ => &mut altered,
            }
            .push(destination.backend);
        }
        Ok(Server { options, serving: serving.into(), weights, draining, altered })
    }

    fn destinations(&mut self, server: &Frontend) -> Result<Vec<servers::Destination>> {
        let listed = self.servers.destinations(server);
        let mut listed =
            listed.with_context(|| format!("cannot list the destinations of {server}"))?;
        listed.sort_unstable_by_key(|destination| destination.backend);
        Ok(listed)
    }

    fn socket(&mut self, socket_kind: SocketKind) -> &mut Socket {
        match socket_kind {
            SocketKind::Servers => &mut self.servers.socket,
            SocketKind::Sets => &mut self.sets.socket,
            SocketKind::Routing | SocketKind::Link => &mut self.routing.socket,
        }
    }

    fn push(&self, batch: &mut Batch, edit: &Edit) {
        let IpvsSockets { servers, routing, .. } = self;
        let verb = if edit.is_removal() { Verb::Delete } else { Verb::Add };
        match edit {
            Edit::Create(BaseObject::Set(name)) => sets::push_create(batch, *name),
            Edit::Destroy(BaseObject::Set(name)) => ipset::push_destroy(batch, &name.to_string()),
            Edit::Create(BaseObject::Link) | Edit::Destroy(BaseObject::Link) => {
                routing.push_link(batch, verb);
            }
            Edit::Create(BaseObject::Steering(family, mark))
            | Edit::Destroy(BaseObject::Steering(family, mark)) => {
                routing.push_rule(batch, verb, *family, *mark);
            }
            Edit::Create(BaseObject::ReplyServer(family)) => {
                servers.push_for_replies(batch, Command::NewServer, *family);
            }
            Edit::Destroy(BaseObject::ReplyServer(family)) => {
                servers.push_for_replies(batch, Command::DeleteServer, *family);
            }
            Edit::Create(BaseObject::ReplyDestination(family)) => {
                servers.push_for_replies(batch, Command::NewDestination, *family);
            }
            Edit::Destroy(BaseObject::ReplyDestination(family)) => {
                servers.push_for_replies(batch, Command::DeleteDestination, *family);
            }
            Edit::AddEntry(entry) => sets::push_entry(batch, ipset::Command::Add, entry),
            Edit::RemoveEntry(entry) => sets::push_entry(batch, ipset::Command::Delete, entry),
            Edit::AddServer(server, options) => {
                servers.push_server(batch, Command::NewServer, server, Some(options));
            }
            Edit::ChangeServer(server, options) => {
                servers.push_server(batch, Command::SetServer, server, Some(options));
            }
            Edit::RemoveServer(server) => {
                servers.push_server(batch, Command::DeleteServer, server, None);
            }
            Edit::AddDestination(server, to, weight) => {
                servers.push_destination(batch, Command::NewDestination, server, to, *weight);
            }
            Edit::SetWeight(server, to, weight) => {
                servers.push_destination(batch, Command::SetDestination, server, to, *weight);
            }
            Edit::Drain(server, to) => {
                servers.push_destination(batch, Command::SetDestination, server, to, 0);
            }
            Edit::RemoveDestination(server, to) => {
                servers.push_destination(batch, Command::DeleteDestination, server, to, 0);
            }
            Edit::Bind(ip) | Edit::Unbind(ip) => routing.push_address(batch, verb, *ip),
            Edit::RemoveLocalRoute(ip) => routing.push_remove_local_route(batch, *ip),
            Edit::Steer(ip) | Edit::Unsteer(ip) => routing.push_steering_route(batch, verb, *ip),
            Edit::Route(ip) | Edit::Unroute(ip) => routing.push_draining_route(batch, verb, *ip),
        }
    }
}

fn socket_kind(edit: &Edit) -> SocketKind {
    match edit {
        Edit::Create(object) | Edit::Destroy(object) => match object {
            BaseObject::Link => SocketKind::Link,
            BaseObject::Set(_) => SocketKind::Sets,
            BaseObject::Steering(..) => SocketKind::Routing,
            BaseObject::ReplyServer(_) | BaseObject::ReplyDestination(_) => SocketKind::Servers,
        },
        Edit::AddEntry(_) | Edit::RemoveEntry(_) => SocketKind::Sets,
        Edit::AddServer(..)
        | Edit::ChangeServer(..)
        | Edit::RemoveServer(_)
        | Edit::AddDestination(..)
        | Edit::SetWeight(..)
        | Edit::Drain(..)
        | Edit::RemoveDestination(..) => SocketKind::Servers,
        Edit::Bind(_)
        | Edit::Unbind(_)
        | Edit::RemoveLocalRoute(_)
        | Edit::Steer(_)
        | Edit::Unsteer(_)
        | Edit::Route(_)
        | Edit::Unroute(_) => SocketKind::Routing,
    }
}

fn is_absence(error: &io::Error) -> bool {
    let absent = [libc::ENOENT, libc::ESRCH, libc::ENODEV, libc::EADDRNOTAVAIL];
    error.raw_os_error().is_some_and(|code| absent.contains(&code))
}

fn explain(edit: &Edit, error: io::Error) -> Error {
    let module = match (edit, error.raw_os_error()) {
        (Edit::Create(BaseObject::Link), Some(libc::EOPNOTSUPP)) => "dummy",
        (Edit::Create(BaseObject::Set(name)), Some(ipset::NO_SUCH_TYPE)) => {
            sets::module(name.set.set_type())
        }
        _ => return Error::new(error).context(format!("cannot {edit}")),
    };
    anyhow!("cannot {edit}: module {module} cannot be loaded")
}
