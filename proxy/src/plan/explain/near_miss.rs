//! For an address or a name that nothing serves: what comes close, and why it does not count.

use std::net::IpAddr;

use itertools::Itertools;

use super::{Explainer, Target};
use crate::net::{Family, Protocol};
use crate::plan::Frontend;
use crate::state::{ObjectKey, Service, Unproxied};

const MAX_NOTES: usize = 12;

/// For each of `services` that `target` names and that shunt leaves alone by design, the reason.
pub(crate) fn why_unproxied<'a>(
    target: &Target,
    services: impl Iterator<Item = (&'a ObjectKey, &'a Service)>,
) -> Vec<String> {
    let named = services.filter(|(key, service)| match target {
        Target::Address(address) => has_address(service, address.ip()),
        Target::Ip(ip) => has_address(service, *ip),
        Target::Service(asked) | Target::ServicePort(asked, _) => asked == *key,
    });
    named.filter_map(|(key, service)| unproxied_reason(key, service)).sorted().collect()
}

fn unproxied_reason(key: &ObjectKey, service: &Service) -> Option<String> {
    Some(match service.unproxied.as_ref()? {
        Unproxied::Headless => {
            format!("Service {key} is headless: clients reach its pods through DNS")
        }
        Unproxied::ExternalName => {
            format!("Service {key} is an ExternalName, which only DNS serves")
        }
        Unproxied::OtherProxy(proxy) => format!(
            "Service {key} belongs to another proxy: its label service.kubernetes.io/service-proxy-name is {proxy:?}"
        ),
    })
}

fn has_address(service: &Service, ip: IpAddr) -> bool {
    let exposed = service
        .external_access
        .iter()
        .flat_map(|it| [&it.external_ips, &it.load_balancer_ips, &it.proxy_mode_ips]);
    service.cluster_ips.iter().chain(exposed.flatten()).contains(&ip)
}

impl Explainer<'_> {
    pub(super) fn near_misses(&self, asked: Frontend) -> Vec<String> {
        let plan = self.planner.plan();
        let Some(node) = plan.families.get(&asked.family()) else {
            return vec![format!("this node has {} switched off", asked.family())];
        };
        let mut notes = Vec::new();
        let same_address = plan.routes_within(asked.ip.into()).filter(|(it, _)| !it.is_node_port());
        for (frontend, route) in same_address.sorted_by_key(|(it, _)| it.port != asked.port) {
            let differs = if frontend.port == asked.port { "protocol" } else { "port" };
            notes.push(format!("another {differs}: {frontend} is {}", route.service));
        }
        for protocol in Protocol::ALL {
            let Some(route) =
                plan.routes.get(&Frontend::node_port(asked.family(), asked.port, protocol))
            else {
                continue;
            };
            let node_port =
                format!("{}/{protocol} is the NodePort of {}", asked.port, route.service);
            notes.push(if node.has_node_ports_at(asked.ip) {
                format!("another protocol: {node_port}")
            } else {
                let addresses = node.node_port_addresses.iter().format(", ");
                format!("{node_port}, which answers at [{addresses}]; see --nodeport-addresses")
            });
        }
        notes.extend(self.other_uses(asked.ip));
        notes.truncate(MAX_NOTES);
        notes
    }

    /// The Services that name `ip`, though not as a frontend that works.
    pub(super) fn other_uses(&self, ip: IpAddr) -> Vec<String> {
        let quoted = format!("\"{ip}\"");
        let related = self.cluster.services().filter(|(_, service)| {
            has_address(service, ip) || service.problems.iter().any(|it| it.contains(&quoted))
        });
        let problems = related.map(|(key, _)| key).sorted().flat_map(|key| self.problems(key));
        let is_behind = |key: &&ObjectKey| {
            let slices = self.cluster.slices_of(key).iter();
            slices.flat_map(|slice| &slice.endpoints).any(|endpoint| endpoint.ip == ip)
        };
        let behind = self.cluster.services().map(|(key, _)| key).filter(is_behind).sorted();
        let behind = behind.map(|key| format!("{ip} is an endpoint of Service {key}"));
        problems.chain(behind).take(MAX_NOTES).collect()
    }

    pub(super) fn similar_names(&self, asked: &ObjectKey) -> Vec<String> {
        let is_similar = |key: &&ObjectKey| {
            key.name == asked.name
                || (key.namespace == asked.namespace && key.name.contains(&*asked.name))
        };
        let similar = self.cluster.services().map(|(key, _)| key).filter(is_similar).sorted();
        let mut notes: Vec<String> =
            similar.take(MAX_NOTES).map(|key| format!("there is a Service {key}")).collect();
        if !self.cluster.slices_of(asked).is_empty() {
            notes.push(format!("some EndpointSlices name {asked} as their Service"));
        }
        notes
    }

    /// Every reason why a Service, or a part of it, is not planned as it asks.
    pub(super) fn problems(&self, key: &ObjectKey) -> Vec<String> {
        let Some(view) = self.planner.view(self.cluster, key) else { return Vec::new() };
        if let Some(why) = unproxied_reason(key, view.service) {
            return vec![why];
        }
        let mut notes =
            Vec::from_iter(self.skipped(key).map(|what| format!("Service {key}: skipped {what}")));
        let fallbacks =
            self.planner.services.get(key).into_iter().flat_map(|it| &it.plan.fallbacks);
        notes.extend(fallbacks.map(|fallback| format!("Service {key}: {fallback}")));
        for family in view.service.cluster_ips.iter().map(|ip| Family::of(*ip)) {
            if !self.planner.plan().families.contains_key(&family) {
                notes.push(format!(
                    "Service {key} has an {family} address, and this node has {family} switched off"
                ));
            }
        }
        for ip in &view.external_access().proxy_mode_ips {
            notes.push(format!("Service {key} has ipMode Proxy at {ip}, so traffic goes to the load balancer itself"));
        }
        if view.node_context.ignore_external_ips && !view.external_access().external_ips.is_empty()
        {
            notes.push(format!(
                "Service {key} has externalIPs, and the gate AllowServiceExternalIPs is off"
            ));
        }
        notes
    }

    /// The values of a Service and of its slices that were left out, or the reason that all were.
    pub(super) fn skipped(&self, key: &ObjectKey) -> impl Iterator<Item = String> {
        let refusal = self.planner.services.get(key).and_then(|it| it.plan.refusal.as_ref());
        let own = self.cluster.service(key).into_iter().flat_map(Service::all_problems);
        let of_slices = self.cluster.backing_slices(key);
        let of_slices = of_slices.iter().flat_map(|slice| &slice.problems);
        let refusal = refusal.map(|why| format!("all of it, because {why}"));
        refusal
            .into_iter()
            .chain(own.cloned())
            .chain(of_slices.map(|it| format!("an EndpointSlice's {it}")).sorted())
    }
}
