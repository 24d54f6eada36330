//! The steps from one state to another, in an order that never misroutes a packet. Pure.

use std::fmt;
use std::net::IpAddr;

use itertools::{EitherOrBoth, Itertools};

use super::state::{AddressState, BaseObject, Entry, LINK, Server, ServerOptions, State};
use crate::net::Protocol;
use crate::plan::{Backend, Frontend};

/// One netlink request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Edit {
    Create(BaseObject),
    Destroy(BaseObject),
    AddEntry(Entry),
    RemoveEntry(Entry),
    AddServer(Frontend, Box<ServerOptions>),
    ChangeServer(Frontend, Box<ServerOptions>),
    RemoveServer(Frontend),
    /// With its weight.
    AddDestination(Frontend, Backend, u32),
    /// Sets a weight above 0.
    SetWeight(Frontend, Backend, u32),
    /// Sets the weight to 0: its connections go on, and it gets no new ones.
    Drain(Frontend, Backend),
    RemoveDestination(Frontend, Backend),
    Bind(IpAddr),
    Unbind(IpAddr),
    /// Deletes the local route that binding made.
    RemoveLocalRoute(IpAddr),
    Steer(IpAddr),
    Unsteer(IpAddr),
    /// Adds the local route that stands in for binding during a drain.
    Route(IpAddr),
    Unroute(IpAddr),
}

/// The edits to send before the iptables rules are written, and those to send after.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Edits {
    pub before_rules: Vec<Edit>,
    pub after_rules: Vec<Edit>,
}

impl Edits {
    pub(super) fn between(have: &State, want: &State) -> Edits {
        let mut edits = Edits::default();
        edits
            .before_rules
            .extend(want.base_objects.difference(&have.base_objects).copied().map(Edit::Create));
        edits
            .before_rules
            .extend(want.entries.difference(&have.entries).copied().map(Edit::AddEntry));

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
            let address_state =
                |state: &State| state.addresses.get(ip).copied().unwrap_or_default();
            edits.change_address(*ip, address_state(have), address_state(want));
        }

        edits.after_rules.extend(gone);
        let stale = have.entries.iter().rev().filter(|entry| !want.entries.contains(entry));
        edits.after_rules.extend(stale.copied().map(Edit::RemoveEntry));
        // An unwanted set is emptied but kept, because rules may still refer to it.
        let stale = have.base_objects.difference(&want.base_objects);
        let stale = stale.filter(|object| {
            matches!(object, BaseObject::Steering(..) | BaseObject::ReplyServer(_))
        });
        edits.after_rules.extend(stale.copied().map(Edit::Destroy));
        edits
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Edit> {
        self.before_rules.iter().chain(&self.after_rules)
    }

    fn add_server(&mut self, server: Frontend, new: &Server) {
        self.before_rules.push(Edit::AddServer(server, Box::new(new.options.clone())));
        self.before_rules
            .extend(new.weighted().map(|(to, weight)| Edit::AddDestination(server, to, weight)));
    }

    fn change_server(&mut self, server: Frontend, old: &Server, new: &Server) {
        if old.options != new.options {
            self.before_rules.push(Edit::ChangeServer(server, Box::new(new.options.clone())));
        }
        let among = |backends: &[Backend], backend| backends.binary_search(&backend).is_ok();
        for (backend, weight) in new.weighted() {
            let is_serving = among(&old.serving, backend);
            if is_serving && old.weight_of(&backend) == weight {
                continue;
            }
            let exists =
                is_serving || among(&old.draining, backend) || among(&old.altered, backend);
            let edit = if exists { Edit::SetWeight } else { Edit::AddDestination };
            self.before_rules.push(edit(server, backend, weight));
        }

        // A UDP flow never ends by itself, and `dh` would go on picking a draining destination.
        let drains = server.protocol != Protocol::Udp && new.options.scheduler != "dh";
        let retire = if drains { Edit::Drain } else { Edit::RemoveDestination };
        let undrainable = if drains { &[][..] } else { &old.draining };
        let present = old.serving.iter().chain(&old.altered).chain(undrainable);
        let unwanted = present.filter(|backend| !among(&new.serving, **backend));
        self.after_rules.extend(unwanted.map(|backend| retire(server, *backend)));
    }

    fn change_address(&mut self, ip: IpAddr, old: AddressState, new: AddressState) {
        // To get a deleted local route back, the address must be added again.
        let rebinds = old.bound && new.local && !old.local;
        let binds = rebinds || new.bound && !old.bound;
        let before_rules = [
            (new.steered && !old.steered, Edit::Steer(ip)),
            (new.routed && !old.routed, Edit::Route(ip)),
            (rebinds, Edit::Unbind(ip)),
            (binds, Edit::Bind(ip)),
            (binds && !new.local, Edit::RemoveLocalRoute(ip)),
        ];
        let after_rules = [
            (old.local && new.bound && !new.local, Edit::RemoveLocalRoute(ip)),
            (old.bound && !new.bound, Edit::Unbind(ip)),
            (old.steered && !new.steered, Edit::Unsteer(ip)),
            (old.routed && !new.routed, Edit::Unroute(ip)),
        ];
        self.before_rules
            .extend(before_rules.into_iter().filter_map(|(due, edit)| due.then_some(edit)));
        self.after_rules
            .extend(after_rules.into_iter().filter_map(|(due, edit)| due.then_some(edit)));
    }
}

impl Edit {
    /// True if the edit counts as done when its object is already gone.
    pub(super) fn is_removal(&self) -> bool {
        matches!(
            self,
            Edit::Destroy(_)
                | Edit::RemoveEntry(_)
                | Edit::RemoveServer(_)
                | Edit::Drain(..)
                | Edit::RemoveDestination(..)
                | Edit::Unbind(_)
                | Edit::RemoveLocalRoute(_)
                | Edit::Unsteer(_)
                | Edit::Unroute(_)
        )
    }
}

impl fmt::Display for BaseObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            BaseObject::Link => write!(f, "dummy link {LINK}"),
            BaseObject::Set(name) => write!(f, "ipset {name}"),
            BaseObject::Steering(family, mark) => {
                write!(f, "{family} routing rule for mark {mark:#x}")
            }
            BaseObject::ReplyServer(family) => write!(f, "{family} virtual server for replies"),
            BaseObject::ReplyDestination(family) => write!(f, "{family} destination for replies"),
        }
    }
}

impl fmt::Display for Edit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Edit::Create(object) => write!(f, "create {object}"),
            Edit::Destroy(object) => write!(f, "remove {object}"),
            Edit::AddEntry(Entry { set, member }) => write!(f, "add {member} to ipset {set}"),
            Edit::RemoveEntry(Entry { set, member }) => {
                write!(f, "remove {member} from ipset {set}")
            }
            Edit::AddServer(server, _) => write!(f, "add virtual server {server}"),
            Edit::ChangeServer(server, _) => {
                write!(f, "set the options of virtual server {server}")
            }
            Edit::RemoveServer(server) => write!(f, "remove virtual server {server}"),
            Edit::AddDestination(server, to, _) => write!(f, "add destination {to} to {server}"),
            Edit::SetWeight(server, to, weight) => {
                write!(f, "restore destination {to} of {server} to weight {weight}")
            }
            Edit::Drain(server, to) => write!(f, "drain destination {to} of {server}"),
            Edit::RemoveDestination(server, to) => write!(f, "remove destination {to} of {server}"),
            Edit::Bind(ip) => write!(f, "add address {ip} to {LINK}"),
            Edit::Unbind(ip) => write!(f, "remove address {ip} from {LINK}"),
            Edit::RemoveLocalRoute(ip) => write!(f, "remove the local route of {ip}"),
            Edit::Steer(ip) => write!(f, "add the steering route of {ip}"),
            Edit::Unsteer(ip) => write!(f, "remove the steering route of {ip}"),
            Edit::Route(ip) => write!(f, "add the draining route of {ip}"),
            Edit::Unroute(ip) => write!(f, "remove the draining route of {ip}"),
        }
    }
}
