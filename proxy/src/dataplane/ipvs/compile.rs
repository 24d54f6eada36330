//! From a plan, or a change to it, to the objects that carry it. Pure.

use std::collections::BTreeSet;
use std::net::IpAddr;

use itertools::Itertools;

use super::schedulers::KernelScheduler;
use super::state::{AddressState, BaseObject, Entry, Server, ServerOptions, Set, SetMember, State};
use crate::config::DataplaneSettings;
use crate::net::Family;
use crate::plan::{
    Action, Change, Frontend, FrontendKind, Masquerade, Plan, Pool, Route, RouteChange,
};

/// In seconds. The kernel stores a server's timeout as 32 bits of ticks, which must not overflow.
const LONGEST_AFFINITY: u32 = 2_000_000;

/// The packet mark that steers a packet to IPVS, from PREROUTING to INPUT. Kubernetes has always
/// reserved bits 14 and 15, so CNIs leave both alone.
pub(super) fn steering_mark(settings: &DataplaneSettings) -> u32 {
    // It marks some connections too, so it must differ from both of the other bits.
    let taken = settings.mark | settings.connection_mark;
    [1 << 15, 1 << 14].into_iter().find(|bit| taken & bit == 0).unwrap_or(1 << 12)
}

/// Whether pods and the node must be sent elsewhere than outside clients. A virtual server has
/// one list of destinations, which serves the outside; rules translate for the others.
pub(super) fn is_split(route: &Route) -> bool {
    route.outside.as_ref().is_some_and(|outside| outside.backends() != route.action.backends())
}

pub(super) fn full_state(plan: &Plan, settings: &DataplaneSettings) -> State {
    let mut state = State::default();
    state.base_objects.insert(BaseObject::Link);
    for &family in plan.families.keys() {
        state.base_objects.extend(Set::ALL.map(|set| BaseObject::Set(set.of(family))));
        state.base_objects.insert(BaseObject::Steering(family, steering_mark(settings)));
        state.base_objects.extend(BaseObject::for_replies(family));
    }
    for (frontend, route) in &plan.routes {
        for server in servers_of(frontend, plan) {
            if server == *frontend || !plan.routes.contains_key(&server) {
                state.add_server(server, route, settings);
            }
        }
        state.add_address(frontend, route);
    }
    state.add_hairpins(&plan.local_backends);
    state
}

/// The part of the state that `change` touches, before and after it.
pub(super) fn touched(
    change: &Change,
    plan: &Plan,
    settings: &DataplaneSettings,
) -> (State, State) {
    let now = |frontend: &Frontend| plan.routes.get(frontend);
    let earlier = |frontend: &Frontend| match change
        .routes
        .binary_search_by_key(frontend, |changed| changed.frontend)
    {
        Ok(place) => change.routes[place].old.as_ref(),
        Err(_) => plan.routes.get(frontend),
    };
    let (mut before, mut after) = (State::default(), State::default());

    let servers = change.routes.iter().flat_map(|changed| servers_of(&changed.frontend, plan));
    for server in servers.collect::<BTreeSet<Frontend>>() {
        if let Some(route) = route_of(&server, plan, earlier) {
            before.add_server(server, route, settings);
        }
        if let Some(route) = route_of(&server, plan, now) {
            after.add_server(server, route, settings);
        }
    }

    let kind = |route: &Option<Route>| route.as_ref().map(|route| route.kind);
    let moved = |changed: &&RouteChange| kind(&changed.old) != kind(&changed.new);
    for (ip, changes) in &change.routes.iter().filter(moved).chunk_by(|moved| moved.frontend.ip) {
        let remaining = plan.routes_within(ip.into()).map(|(frontend, _)| frontend);
        for frontend in remaining.chain(changes.map(|changed| &changed.frontend)) {
            earlier(frontend).inspect(|route| before.add_address(frontend, route));
            now(frontend).inspect(|route| after.add_address(frontend, route));
        }
    }

    before.add_hairpins(&change.local_backends.removed);
    after.add_hairpins(&change.local_backends.added);
    (before, after)
}

/// The virtual servers at which a frontend may answer.
fn servers_of(frontend: &Frontend, plan: &Plan) -> impl Iterator<Item = Frontend> {
    let family = plan.families.get(&frontend.family()).filter(|_| frontend.is_node_port());
    let node_addresses = family.into_iter().flat_map(|family| &family.node_port_addresses);
    let own = (!frontend.is_node_port()).then_some(*frontend);
    node_addresses.map(|&ip| Frontend { ip, ..*frontend }).chain(own)
}

fn route_of<'a>(
    server: &Frontend,
    plan: &Plan,
    routes: impl Fn(&Frontend) -> Option<&'a Route>,
) -> Option<&'a Route> {
    routes(server).or_else(|| {
        plan.families.get(&server.family())?.node_port_addresses.get(&server.ip)?;
        routes(&Frontend::node_port(server.family(), server.port, server.protocol))
    })
}

fn options(family: Family, route: &Route, choice: KernelScheduler) -> ServerOptions {
    let KernelScheduler { name: scheduler, flags: scheduler_flags } = choice;
    ServerOptions {
        scheduler,
        flags: scheduler_flags | route.affinity.map_or(0, |_| ServerOptions::PERSISTENT),
        timeout: route.affinity.map_or(0, |seconds| seconds.get().min(LONGEST_AFFINITY)),
        netmask: ServerOptions::one_client(family),
    }
}

impl State {
    fn add_server(&mut self, server: Frontend, route: &Route, settings: &DataplaneSettings) {
        // A set cannot hold a range of length 0, and such a range admits everybody anyway.
        let ranges = route.allowed_sources.as_ref();
        let ranges = ranges.filter(|ranges| ranges.iter().all(|range| range.prefix_len() > 0));
        self.entries.extend(ranges.into_iter().flat_map(|ranges| ranges.iter()).map(|range| {
            Entry {
                set: Set::Sources.of(server.family()),
                member: SetMember::Source(server, *range),
            }
        }));

        let is_external =
            matches!(route.kind, FrontendKind::ExternalIp | FrontendKind::LoadBalancer);
        let memberships = [
            (Set::Servers, true),
            (Set::Guarded, ranges.is_some()),
            (Set::Drop, route.action == Action::Drop),
            (Set::DropOutside, route.outside == Some(Action::Drop)),
            (Set::Reject, route.action == Action::Reject && settings.logs_refusals),
            (Set::MasqueradeAll, route.masquerade == Masquerade::Always),
            (Set::MasqueradeUnlessPod, route.masquerade == Masquerade::UnlessPod),
            (Set::MasqueradeNode, route.masquerade == Masquerade::NodeOnly),
            (Set::Split, is_split(route)),
            (Set::Steered, is_external),
        ];
        let sets = memberships.into_iter().filter_map(|(set, belongs)| belongs.then_some(set));
        self.entries.extend(sets.map(|set| Entry::of_server(set, server)));

        // IPVS itself rejects connections to a server that has no destination.
        let action = route.outside.as_ref().unwrap_or(&route.action);
        let serving = action.sorted_backends();
        let uneven = action.pool().filter(|pool| pool.slots().len() > serving.len());
        let weights = uneven.into_iter().flat_map(Pool::weights).filter(|(_, weight)| *weight > 1);
        let asked = action.pool().map(|pool| pool.balancing.scheduler).unwrap_or_default();
        let scheduler = KernelScheduler::choose(asked, uneven.is_some(), &settings.ipvs.scheduler);
        let bare = Server::without_destinations(options(server.family(), route, scheduler));
        self.servers.insert(server, Server { serving, weights: weights.collect(), ..bare });
    }

    fn add_address(&mut self, frontend: &Frontend, route: &Route) {
        let Frontend { ip, .. } = *frontend;
        match route.kind {
            FrontendKind::NodePort => {}
            FrontendKind::ClusterIp => {
                self.addresses.insert(ip, AddressState::ALL_PORTS);
                let set = Set::ClusterIps.of(frontend.family());
                self.entries.insert(Entry { set, member: SetMember::Address(ip) });
            }
            FrontendKind::ExternalIp | FrontendKind::LoadBalancer => {
                self.addresses.entry(ip).or_insert(AddressState::ports_only(frontend.family()));
            }
        }
    }

    fn add_hairpins<'a>(&mut self, local_backends: impl IntoIterator<Item = &'a IpAddr>) {
        self.entries.extend(local_backends.into_iter().map(|&ip| Entry {
            set: Set::Hairpins.of(Family::of(ip)),
            member: SetMember::Hairpin(ip),
        }));
    }
}
