use super::values::{Validator, reads_as};
use super::{HEADLESS_LABEL, Object};
use crate::net::Family;
use crate::source::wire;
use crate::state::{Endpoint, EndpointNames, Hints, Locality, Slice, SlicePort};

const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";
const TRIGGER_TIME_ANNOTATION: &str = "endpoints.kubernetes.io/last-change-trigger-time";

impl Object for wire::EndpointSlice {
    type Slim = Slice;

    fn meta(&self) -> &wire::Meta {
        &self.metadata
    }

    fn slim(&self, node_name: &str) -> Option<Slice> {
        let wire::Meta { labels, annotations, .. } = &self.metadata;
        let service = labels.get(SERVICE_NAME_LABEL).map(|name| name.trim());
        let service = service.filter(|name| !name.is_empty())?;
        if labels.contains_key(HEADLESS_LABEL) || reads_as(&self.address_type, "FQDN") {
            return None;
        }
        let mut check = Validator::default();
        let family = self.address_type.parse().ok();
        let family =
            family.or_else(|| check.skip("addressType", &self.address_type, "is not IPv4 or IPv6"));
        // A port without a number means all ports, which is of use to DNS only.
        let ports = self.ports.iter().filter(|port| port.port.is_some()).filter_map(|port| {
            let (protocol, number) = check.port(port)?;
            Some(SlicePort { name: port.name.trim().into(), protocol, port: number })
        });
        let ports = ports.collect();
        let mut endpoints = Vec::with_capacity(self.endpoints.len());
        let names = EndpointNames::new(self.endpoints.iter().filter_map(|it| {
            endpoints.push(endpoint(it, family?, node_name, &mut check)?);
            Some(pod_and_node(it))
        }));
        Some(Slice {
            service: service.into(),
            family: family.unwrap_or(Family::V4),
            ports,
            endpoints: endpoints.into(),
            names,
            triggered: annotations.get(TRIGGER_TIME_ANNOTATION).and_then(|time| time.parse().ok()),
            problems: check.finish(),
        })
    }
}

fn endpoint(
    endpoint: &wire::Endpoint,
    family: Family,
    node_name: &str,
    check: &mut Validator,
) -> Option<Endpoint> {
    let wire::Endpoint { addresses, conditions, hints, .. } = endpoint;
    let hints = Hints {
        zones: hints.for_zones.iter().map(|zone| zone.name.trim().into()).collect(),
        for_this_node: (!hints.for_nodes.is_empty())
            .then(|| hints.for_nodes.iter().any(|node| reads_as(&node.name, node_name))),
    };
    Some(Endpoint {
        ip: check.ip("address", addresses.first()?, &[family])?,
        ready: conditions.ready.unwrap_or(true),
        serving: conditions.serving.unwrap_or(true),
        terminating: conditions.terminating.unwrap_or(false),
        locality: match endpoint.node_name.as_deref() {
            None | Some("") => Locality::Unnamed,
            Some(name) if reads_as(name, node_name) => Locality::ThisNode,
            Some(_) => Locality::OtherNode,
        },
        hints: (hints != Hints::default()).then(|| Box::new(hints)),
    })
}

fn pod_and_node(endpoint: &wire::Endpoint) -> [&str; 2] {
    let target = endpoint.target_ref.as_ref();
    let pod = target.filter(|it| it.kind.is_empty() || reads_as(&it.kind, "Pod"));
    [pod.map_or("", |it| &it.name), endpoint.node_name.as_deref().unwrap_or_default()]
}

/// One slice for each subset and family, as the cluster's mirroring controller would make them.
pub(in crate::source) fn endpoints_as_slices(
    endpoints: wire::Endpoints,
) -> Vec<wire::EndpointSlice> {
    let mut slices = Vec::new();
    for (index, subset) in endpoints.subsets.iter().enumerate() {
        let ready = subset.addresses.iter().map(|address| (address, true));
        let all = ready.chain(subset.not_ready_addresses.iter().map(|address| (address, false)));
        for family in Family::ALL {
            let of_family =
                all.clone().filter(|(it, _)| it.ip.contains(':') == (family == Family::V6));
            let members: Vec<_> = of_family
                .map(|(address, ready)| wire::Endpoint {
                    addresses: vec![address.ip.clone()],
                    conditions: wire::Conditions {
                        ready: Some(ready),
                        serving: Some(ready),
                        terminating: None,
                    },
                    target_ref: address.target_ref.clone(),
                    node_name: address.node_name.clone(),
                    hints: wire::Hints::default(),
                })
                .collect();
            if members.is_empty() {
                continue;
            }
            let mut metadata = endpoints.metadata.clone();
            metadata.labels.insert(SERVICE_NAME_LABEL.into(), metadata.name.clone());
            metadata.name = format!("{} (Endpoints, subset {index}, {family})", metadata.name);
            slices.push(wire::EndpointSlice {
                metadata,
                endpoints: members,
                ports: subset.ports.clone(),
                address_type: family.name().into(),
            });
        }
    }
    slices
}
