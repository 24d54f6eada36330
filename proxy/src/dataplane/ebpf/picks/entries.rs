//! Compiles a plan into the entries of `shunt_services`, without I/O.

use std::fmt::Write;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use shunt_maps::{Endpoint, PICK_CLASS, PICK_SLOTS, Pick};

use crate::dataplane::ebpf::maps::frontend_key as key;
use crate::net::{Family, Protocol};
use crate::plan::{Action, Backend, Change, Client, Frontend, Plan, Pool, Route, Scheduler};

pub(crate) fn entries(plan: &Plan) -> impl Iterator<Item = (Endpoint, Pick)> {
    plan.routes.iter().filter_map(|(frontend, route)| Some((key(frontend), pick(frontend, route)?)))
}

/// An entry before and after a change.
pub(crate) struct EntryChange {
    pub key: Endpoint,
    pub old: Option<Pick>,
    pub new: Option<Pick>,
}

/// Replacing one backend with another changes no entry: the slot stays, and nftables knows its
/// new backend.
pub(crate) fn changes(change: &Change) -> impl Iterator<Item = EntryChange> {
    let changes = change.routes.iter().map(|change| {
        let side = |route: &Option<Route>| pick(&change.frontend, route.as_ref()?);
        EntryChange { key: key(&change.frontend), old: side(&change.old), new: side(&change.new) }
    });
    changes.filter(|change| change.old != change.new)
}

/// Whether nftables would use the program's pick for this client. The node's own connections pass
/// no ingress hook.
pub(crate) fn is_picked_for(frontend: &Frontend, route: &Route, client: Client) -> bool {
    let has_this_table = client == Client::Outside || route.outside.is_none();
    has_this_table && client != Client::Node && pick(frontend, route).is_some_and(|it| it.slots > 0)
}

/// A frontend without backends has no entry, so traffic to it is never even reported.
fn pick(frontend: &Frontend, route: &Route) -> Option<Pick> {
    (frontend.protocol != Protocol::Sctp && route.backends().next().is_some()).then(|| Pick {
        slots: slots(route).len() as u16,
        class: PICK_CLASS + u16::from(route.outside.is_some()),
        padding: 0,
        queue: queued_pool(frontend, route).map_or(0, |pool| queue_key(pool)),
    })
}

/// The pool from whose queue the program picks for this frontend.
pub(super) fn queued_pool<'a>(frontend: &Frontend, route: &'a Route) -> Option<&'a Arc<Pool>> {
    let has_queue = |pool: &&Arc<Pool>| pool.balancing.scheduler == Scheduler::LeastConnections;
    pool(route).filter(has_queue).filter(|_| frontend.protocol != Protocol::Sctp)
}

pub(super) fn queue_key(pool: &Pool) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(&pool.id).max(1)
}

fn slots(route: &Route) -> &[Backend] {
    pool(route).map_or(&[], |pool| pool.slots())
}

/// Under external policy Local the program picks for outside clients, who make nearly all of such
/// a frontend's connections. nftables tells them from the others, and picks for those itself.
///
/// Round robin and the hashes are left to nftables, which alone sees every client's connections,
/// and each of them once.
fn pool(route: &Route) -> Option<&Arc<Pool>> {
    use Scheduler::{Default, LeastConnections, Random};
    let Action::Forward(pool) = route.action_for(Client::Outside) else { return None };
    let is_ours = matches!(pool.balancing.scheduler, Default | Random | LeastConnections);
    (is_ours && pool.slots().len() <= PICK_SLOTS as usize).then_some(pool)
}

/// Each entry's slots, with the backend that each stands for. A `-` leaves the pick to nftables.
pub(crate) fn render(plan: &Plan, family: Option<Family>) -> String {
    let mut table = String::from("FRONTEND\tSLOT\tBACKEND\tCLIENTS\tSERVICE\n");
    let routes = plan.routes.iter().filter(|(at, _)| family.is_none_or(|only| at.family() == only));
    for (frontend, route) in routes {
        let (service, count) = (&route.service, pick(frontend, route).map_or(0, |it| it.slots));
        let clients = if route.outside.is_some() { "outside" } else { "pod,outside" };
        for (slot, backend) in slots(route).iter().enumerate().take(count.into()) {
            let _ = writeln!(table, "{frontend}\t{slot}\t{backend}\t{clients}\t{service}");
        }
        if count == 0 {
            let _ = writeln!(table, "{frontend}\t0\t-\t-\t{service}");
        }
    }
    let mut aligned = tabwriter::TabWriter::new(Vec::new());
    let _ = std::io::Write::write_all(&mut aligned, table.as_bytes());
    String::from_utf8_lossy(&aligned.into_inner().unwrap_or_default()).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::samples::{self, forward, route};

    #[test]
    fn every_kind_of_route_as_a_table() {
        insta::assert_snapshot!(render(&samples::every_kind(), None));
    }

    #[test]
    fn a_frontend_is_picked_for_from_the_table_of_its_outside_clients() {
        let ip = samples::address(Family::V4, 96, 1);
        let tcp = Frontend { ip, port: 80, protocol: Protocol::Tcp };
        let with = |count: u16| route("web", forward(Family::V4, 0..count));
        let local = |outside| Route { outside: Some(outside), ..with(3) };
        let entry = |route| pick(&tcp, &route).map(|it| (it.slots, it.class - PICK_CLASS));

        assert_eq!(entry(with(3)), Some((3, 0)));
        assert_eq!(entry(with(8192)), Some((8192, 0)));
        assert_eq!(entry(with(8193)), Some((0, 0)));
        assert_eq!(entry(local(forward(Family::V4, [1]))), Some((1, 1)));
        assert_eq!(entry(local(Action::Drop)), Some((0, 1)));
        assert_eq!(entry(route("web", Action::Reject)), None);
        let under = |it| route("web", samples::with_scheduler(it, &with(3).action));
        assert_eq!(entry(under(Scheduler::LeastConnections)), Some((3, 0)));
        assert_eq!(entry(under(Scheduler::RoundRobin)), Some((0, 0)));
        assert_eq!(entry(under(Scheduler::SourceHash)), Some((0, 0)));
        assert_eq!(pick(&Frontend { protocol: Protocol::Sctp, ..tcp }, &with(3)), None);
    }
}
