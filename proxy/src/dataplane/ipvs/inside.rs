//! DNAT rules for inside clients, which are pods and the node. Under external policy Local they
//! reach all backends, while the virtual server holds only the local ones. Pure.
//!
//! A second virtual server would not work. IPVS could select it only by the whole packet mark,
//! which CNIs use too, or after a DNAT, which makes IPVS lose track of the connection.

use smol_str::SmolStr;

use super::compile::is_split;
use crate::dataplane::xtables::syntax::{chain_name, comment, to};
use crate::dataplane::xtables::{Chain, Edit, IptablesTable, dnat, names};
use crate::net::Family;
use crate::plan::{Change, Frontend, Plan, Route, RouteChange, Scheduler};

/// Only packets for a frontend in the `SPLIT` ipset reach this chain.
pub(super) const DISPATCH: &str = "SHUNT-IPVS-INSIDE";

pub(super) fn chains(plan: &Plan, family: Family, steering: u32, visit: &mut dyn FnMut(Chain)) {
    for (frontend, route) in plan.routes_of(family).filter(|(_, route)| is_split(route)) {
        frontend_chains(frontend, route, steering, visit);
    }
    visit(dispatch(plan, family));
}

pub(super) fn edit(change: &Change, plan: &Plan, family: Family, steering: u32) -> Edit {
    let mut edit = Edit::of(IptablesTable::Nat);
    let mut dispatch_changes = false;
    for RouteChange { frontend, old, new } in &change.routes {
        let [old, new] = [old, new].map(|route| {
            let mut chains = Vec::new();
            if let Some(route) =
                route.as_ref().filter(|it| frontend.family() == family && is_split(it))
            {
                frontend_chains(frontend, route, steering, &mut |chain| chains.push(chain));
            }
            chains
        });
        dispatch_changes |= old.is_empty() != new.is_empty();
        edit.replace(old, new);
    }
    edit.write.extend(dispatch_changes.then(|| dispatch(plan, family)));
    edit
}

pub(super) fn clear_mark(bit: u32) -> String {
    format!("-j MARK --set-xmark 0x0/{bit:#x}")
}

fn frontend_chains(
    frontend: &Frontend,
    route: &Route,
    steering: u32,
    visit: &mut dyn FnMut(Chain),
) {
    // The connection mark keeps later packets from being steered, even where the backend has the
    // frontend's own address and so nothing is translated.
    let chain = Chain::new(name(frontend))
        .with(format_args!("{}{}", comment(&route.service), clear_mark(steering)))
        .with(names::mark_connection(steering));
    match route.action.pool() {
        Some(pool) => dnat::chains(frontend, route, pool, Scheduler::Random, chain, visit),
        None => visit(chain),
    }
}

fn dispatch(plan: &Plan, family: Family) -> Chain {
    let split = plan.routes_of(family).filter(|(_, route)| is_split(route));
    let (node_ports, addressed): (Vec<&Frontend>, Vec<_>) =
        split.map(|(frontend, _)| frontend).partition(|frontend| frontend.is_node_port());
    let mut chain = Chain::new(DISPATCH);
    for frontend in addressed.into_iter().chain(node_ports) {
        let Frontend { ip, port, protocol } = *frontend;
        let address = if frontend.is_node_port() { String::new() } else { to(ip).to_string() };
        let name = name(frontend);
        chain.push(format_args!("{address}-p {protocol} -m {protocol} --dport {port} -g {name}"));
    }
    chain
}

fn name(frontend: &Frontend) -> SmolStr {
    chain_name("SHUNT-IPVS-IN-", frontend.to_string().as_bytes())
}
