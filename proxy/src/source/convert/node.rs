use std::net::IpAddr;

use itertools::Itertools;

use super::Object;
use super::values::reads_as;
use crate::net::Family;
use crate::source::wire;
use crate::state::Node;

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

impl Object for wire::Node {
    type Slim = Node;

    fn meta(&self) -> &wire::Meta {
        &self.metadata
    }

    fn slim(&self, node_name: &str) -> Option<Node> {
        let wire::Node { metadata, spec, status } = self;
        let of_type = |name: &'static str| {
            let addresses = status.addresses.iter().filter(move |it| reads_as(&it.r#type, name));
            addresses.filter_map(|it| it.address.trim().parse::<IpAddr>().ok())
        };
        let addresses = of_type("InternalIP").chain(of_type("ExternalIP"));
        let pod_cidrs = spec.pod_cidrs.iter().chain([&spec.pod_cidr]);
        reads_as(&metadata.name, node_name).then(|| Node {
            zone: metadata.labels.get(ZONE_LABEL).map(|zone| zone.trim().into()),
            primary_ips: addresses.unique_by(|ip| Family::of(*ip)).collect(),
            pod_cidrs: pod_cidrs.filter_map(|range| range.trim().parse().ok()).unique().collect(),
            leaving: metadata.deletion_timestamp.is_some()
                || spec.taints.iter().any(|taint| taint.key == AUTOSCALER_TAINT),
        })
    }
}
