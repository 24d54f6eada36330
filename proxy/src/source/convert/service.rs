use std::net::IpAddr;
use std::num::NonZeroU32;

use ipnet::IpNet;
use itertools::Itertools;

use super::annotations::annotations;
use super::values::{Validator, reads_as};
use super::{Object, PROXY_NAME_LABEL};
use crate::net::Family;
use crate::source::wire;
use crate::state::{ExternalAccess, Service, ServicePort, Unproxied};

const DEFAULT_AFFINITY: NonZeroU32 = NonZeroU32::new(10_800).unwrap();
const MAX_AFFINITY: u32 = 86_400;

impl Object for wire::Service {
    type Slim = Service;

    fn meta(&self) -> &wire::Meta {
        &self.metadata
    }

    fn slim(&self, _node_name: &str) -> Option<Service> {
        // A manifest without a creation time counts as the newest Service.
        let created = self.metadata.creation_timestamp.map_or(i64::MAX, |time| time.seconds);
        let unproxied = self.unproxied();
        let (spec, mut check) = (&self.spec, Validator::default());
        let cluster_ips = cluster_ips(spec, &mut check);
        // A Service that shunt does not proxy is not checked, so it causes no warnings.
        let is_ours = unproxied.is_none();
        let problems = |check: Validator| if is_ours { check.finish() } else { Box::default() };
        if cluster_ips.is_empty() {
            return Some(Service {
                created,
                unproxied,
                problems: problems(check),
                ..Service::default()
            });
        }
        let families: Vec<Family> = cluster_ips.iter().copied().map(Family::of).collect();
        let external_access = self.external_access(&families, &mut check);
        Some(Service {
            created,
            unproxied,
            cluster_ips: cluster_ips.into(),
            ports: spec.ports.iter().filter_map(|port| service_port(port, &mut check)).collect(),
            internal_local: check.is(
                "internalTrafficPolicy",
                &spec.internal_traffic_policy,
                "Local",
                "Cluster",
            ),
            affinity: affinity(spec, &mut check),
            external_access: (external_access != ExternalAccess::default())
                .then(|| Box::new(external_access)),
            annotations: annotations(&self.metadata).filter(|_| is_ours),
            problems: problems(check),
        })
    }
}

impl wire::Service {
    fn unproxied(&self) -> Option<Unproxied> {
        let spec = &self.spec;
        if let Some(proxy) = self.metadata.labels.get(PROXY_NAME_LABEL) {
            Some(Unproxied::OtherProxy(proxy.into()))
        } else if reads_as(&spec.r#type, "ExternalName") {
            Some(Unproxied::ExternalName)
        } else {
            let mut ips = spec.cluster_ips.iter().chain([&spec.cluster_ip]);
            ips.any(|ip| reads_as(ip, "None")).then_some(Unproxied::Headless)
        }
    }

    fn external_access(&self, families: &[Family], check: &mut Validator) -> ExternalAccess {
        let spec = &self.spec;
        let mut external_access = ExternalAccess {
            external_local: check.is(
                "externalTrafficPolicy",
                &spec.external_traffic_policy,
                "Local",
                "Cluster",
            ),
            external_ips: spec
                .external_ips
                .iter()
                .filter_map(|ip| check.ip("externalIP", ip, families))
                .collect(),
            ..ExternalAccess::default()
        };
        for ingress in self.status.load_balancer.ingress.iter().filter(|it| !it.ip.is_empty()) {
            if check.is("ipMode", &ingress.ip_mode, "Proxy", "VIP") {
                external_access.proxy_mode_ips.extend(ingress.ip.trim().parse::<IpAddr>());
            } else {
                external_access.load_balancer_ips.extend(check.ip(
                    "load balancer address",
                    &ingress.ip,
                    families,
                ));
            }
        }
        for text in spec.load_balancer_source_ranges.iter().map(|text| text.trim()) {
            match text.parse::<IpNet>() {
                Ok(range) if families.contains(&Family::of(range.addr())) => {
                    external_access.source_ranges.push(range.trunc());
                }
                Ok(_) => drop(check.skip::<()>("source range", text, "is of the wrong family")),
                Err(_) => {
                    check.skip::<()>("source range", text, "is not a CIDR");
                    external_access.unreadable_ranges.extend(families_meant(text));
                }
            }
        }
        external_access.unreadable_ranges =
            external_access.unreadable_ranges.into_iter().unique().collect();
        if external_access.external_local && reads_as(&spec.r#type, "LoadBalancer") {
            external_access.health_port =
                check.optional_port("healthCheckNodePort", spec.health_check_node_port);
        }
        if external_access.has_addresses() {
            external_access.uid = self.metadata.uid.as_str().into();
        }
        external_access
    }
}

/// The families that an invalid source range applies to: both if its text does not show which,
/// because its author meant to restrict access.
fn families_meant(unreadable: &str) -> &'static [Family] {
    match (unreadable.contains(':'), unreadable.contains('.')) {
        (true, false) => &[Family::V6],
        (false, true) => &[Family::V4],
        _ => &Family::ALL,
    }
}

fn cluster_ips(spec: &wire::ServiceSpec, check: &mut Validator) -> Vec<IpAddr> {
    let texts = match &spec.cluster_ips[..] {
        [] => std::slice::from_ref(&spec.cluster_ip),
        listed => listed,
    };
    let mut ips: Vec<IpAddr> = Vec::new();
    for (index, text) in texts.iter().enumerate() {
        let declared = spec.ip_families.get(index).and_then(|name| name.parse::<Family>().ok());
        let is_open = |family: &Family| {
            declared.is_none_or(|it| it == *family) && !ips.iter().any(|ip| family.holds(*ip))
        };
        let open: Vec<Family> = Family::ALL.into_iter().filter(is_open).collect();
        ips.extend(check.ip("clusterIP", text, &open));
    }
    ips
}

fn service_port(port: &wire::Port, check: &mut Validator) -> Option<ServicePort> {
    let (protocol, number) = check.port(port)?;
    let node_port = check.optional_port("nodePort", port.node_port);
    Some(ServicePort { name: port.name.trim().into(), protocol, port: number, node_port })
}

fn affinity(spec: &wire::ServiceSpec, check: &mut Validator) -> Option<NonZeroU32> {
    if !check.is("sessionAffinity", &spec.session_affinity, "ClientIP", "None") {
        return None;
    }
    let given = spec.session_affinity_config.client_ip.timeout_seconds.and_then(|seconds| {
        let valid = u32::try_from(seconds).ok().filter(|seconds| *seconds <= MAX_AFFINITY);
        valid.and_then(NonZeroU32::new).or_else(|| {
            let why = format_args!("is not from 1 to {MAX_AFFINITY}");
            check.skip("timeoutSeconds", &seconds.to_string(), why)
        })
    });
    Some(given.unwrap_or(DEFAULT_AFFINITY))
}
