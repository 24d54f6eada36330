//! The steps from one state to another, in an order that never misroutes a packet. Pure.

use std::fmt;
use std::net::IpAddr;

use itertools::{EitherOrBoth, Itertools};

use super::state::{Entry, Fixture, Holding, LINK, Options, Server, State};
use crate::net::Protocol;
use crate::plan::{Backend, Frontend};

/// One netlink request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Edit {
    Create(Fixture),
    Destroy(Fixture),
    AddEntry(Entry),
    RemoveEntry(Entry),
    AddServer(Frontend, Box<Options>),
    ChangeServer(Frontend, Box<Options>),
    RemoveServer(Frontend),
    AddDestination(Frontend, Backend),
    /// Back to weight 1.
    Resume(Frontend, Backend),
    /// To weight 0: its connections go on, and it gets no new ones.
    Drain(Frontend, Backend),
    RemoveDestination(Frontend, Backend),
    Bind(IpAddr),
    Unbind(IpAddr),
    /// Deletes the local route that binding made.
    Disown(IpAddr),
    Steer(IpAddr),
    Unsteer(IpAddr),
}

/// The iptables rules change between the two lists.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Edits {
    pub opening: Vec<Edit>,
    pub closing: Vec<Edit>,
}

impl Edits {
    pub(super) fn between(have: &State, want: &State) -> Edits {
        let mut edits = Edits::default();
        edits.opening.extend(want.fixtures.difference(&have.fixtures).copied().map(Edit::Create));
        edits.opening.extend(want.entries.difference(&have.entries).copied().map(Edit::AddEntry));

        let servers = have.servers.iter().merge_join_by(&want.servers, |old, new| old.0.cmp(new.0));
        let mut gone = Vec::new();
        for pair in servers {
            match pair {
                EitherOrBoth::Left((&server, _)) => gone.push(Edit::RemoveServer(server)),
                EitherOrBoth::Right((&server, new)) => edits.add_server(server, new),
                EitherOrBoth::Both((&server, old), (_, new)) => {
                    edits.change_server(server, old, new)
                }
            }
        }

        for ip in have.addresses.keys().merge(want.addresses.keys()).dedup() {
            let holding = |state: &State| state.addresses.get(ip).copied().unwrap_or_default();
            edits.change_address(*ip, holding(have), holding(want));
        }

        edits.closing.extend(gone);
        let stale = have.entries.iter().rev().filter(|entry| !want.entries.contains(entry));
        edits.closing.extend(stale.copied().map(Edit::RemoveEntry));
        // A set that nothing wants is left empty: rules of its family may still refer to it.
        let stale = have.fixtures.difference(&want.fixtures);
        let stale = stale.filter(|fixture| matches!(fixture, Fixture::Steering(..)));
        edits.closing.extend(stale.copied().map(Edit::Destroy));
        edits
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Edit> {
        self.opening.iter().chain(&self.closing)
    }

    fn add_server(&mut self, server: Frontend, new: &Server) {
        self.opening.push(Edit::AddServer(server, Box::new(new.options.clone())));
        self.opening
            .extend(new.serving.iter().map(|backend| Edit::AddDestination(server, *backend)));
    }

    fn change_server(&mut self, server: Frontend, old: &Server, new: &Server) {
        if old.options != new.options {
            self.opening.push(Edit::ChangeServer(server, Box::new(new.options.clone())));
        }
        let among = |backends: &[Backend], backend| backends.binary_search(&backend).is_ok();
        for &backend in new.serving.iter().filter(|backend| !among(&old.serving, **backend)) {
            let exists = among(&old.draining, backend) || among(&old.altered, backend);
            self.opening
                .push(if exists { Edit::Resume } else { Edit::AddDestination }(server, backend));
        }

        // A UDP flow never ends by itself, and `dh` would go on picking a draining destination.
        let drains = server.protocol != Protocol::Udp && new.options.scheduler != "dh";
        let retire = if drains { Edit::Drain } else { Edit::RemoveDestination };
        let undrainable = if drains { &[][..] } else { &old.draining };
        let present = old.serving.iter().chain(&old.altered).chain(undrainable);
        let unwanted = present.filter(|backend| !among(&new.serving, **backend));
        self.closing.extend(unwanted.map(|backend| retire(server, *backend)));
    }

    fn change_address(&mut self, ip: IpAddr, old: Holding, new: Holding) {
        // Only binding anew brings a local route back.
        let rebinds = old.bound && new.local && !old.local;
        let binds = rebinds || new.bound && !old.bound;
        let opening = [
            (new.steered && !old.steered, Edit::Steer(ip)),
            (rebinds, Edit::Unbind(ip)),
            (binds, Edit::Bind(ip)),
            (binds && !new.local, Edit::Disown(ip)),
        ];
        let closing = [
            (old.local && new.bound && !new.local, Edit::Disown(ip)),
            (old.bound && !new.bound, Edit::Unbind(ip)),
            (old.steered && !new.steered, Edit::Unsteer(ip)),
        ];
        self.opening.extend(opening.into_iter().filter_map(|(due, edit)| due.then_some(edit)));
        self.closing.extend(closing.into_iter().filter_map(|(due, edit)| due.then_some(edit)));
    }
}

impl Edit {
    /// Whether it has done its work when its object is found to be gone already.
    pub(super) fn is_removal(&self) -> bool {
        matches!(
            self,
            Edit::Destroy(_)
                | Edit::RemoveEntry(_)
                | Edit::RemoveServer(_)
                | Edit::Drain(..)
                | Edit::RemoveDestination(..)
                | Edit::Unbind(_)
                | Edit::Disown(_)
                | Edit::Unsteer(_)
        )
    }
}

impl fmt::Display for Fixture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Fixture::Link => write!(f, "dummy link {LINK}"),
            Fixture::Set(name) => write!(f, "ipset {name}"),
            Fixture::Steering(family, mark) => {
                write!(f, "{family} routing rule for mark {mark:#x}")
            }
        }
    }
}

impl fmt::Display for Edit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Edit::Create(fixture) => write!(f, "create {fixture}"),
            Edit::Destroy(fixture) => write!(f, "remove {fixture}"),
            Edit::AddEntry(Entry { set, member }) => write!(f, "add {member} to ipset {set}"),
            Edit::RemoveEntry(Entry { set, member }) => {
                write!(f, "remove {member} from ipset {set}")
            }
            Edit::AddServer(server, _) => write!(f, "add virtual server {server}"),
            Edit::ChangeServer(server, _) => {
                write!(f, "set the options of virtual server {server}")
            }
            Edit::RemoveServer(server) => write!(f, "remove virtual server {server}"),
            Edit::AddDestination(server, to) => write!(f, "add destination {to} to {server}"),
            Edit::Resume(server, to) => write!(f, "restore destination {to} of {server}"),
            Edit::Drain(server, to) => write!(f, "drain destination {to} of {server}"),
            Edit::RemoveDestination(server, to) => write!(f, "remove destination {to} of {server}"),
            Edit::Bind(ip) => write!(f, "add address {ip} to {LINK}"),
            Edit::Unbind(ip) => write!(f, "remove address {ip} from {LINK}"),
            Edit::Disown(ip) => write!(f, "remove the local route of {ip}"),
            Edit::Steer(ip) => write!(f, "add the steering route of {ip}"),
            Edit::Unsteer(ip) => write!(f, "remove the steering route of {ip}"),
        }
    }
}
