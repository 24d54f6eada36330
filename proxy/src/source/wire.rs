//! The few fields of Kubernetes' objects that shunt reads, as protobuf and as JSON or YAML.
//! Everything else, such as managedFields, is skipped without being copied. The types accept
//! invalid values, which `convert` checks later, so that one bad value never fails a whole list.

use std::collections::BTreeMap;

use prost::Message;
use serde::{Deserialize, Deserializer};

/// Gives each struct both decodings, with every field optional.
macro_rules! messages {
    ($($item:item)*) => {$(
        #[derive(Clone, PartialEq, Message, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        $item
    )*};
}

messages! {
    pub(super) struct Meta {
        #[prost(string, tag = "1")]
        pub name: String,
        #[prost(string, tag = "3")]
        pub namespace: String,
        #[prost(string, tag = "5")]
        pub uid: String,
        #[prost(string, tag = "6")]
        pub resource_version: String,
        #[prost(message, optional, tag = "8")]
        pub creation_timestamp: Option<Time>,
        #[prost(message, optional, tag = "9")]
        pub deletion_timestamp: Option<Time>,
        #[prost(btree_map = "string, string", tag = "11")]
        pub labels: BTreeMap<String, String>,
        #[prost(btree_map = "string, string", tag = "12")]
        pub annotations: BTreeMap<String, String>,
    }

    pub(super) struct Service {
        #[prost(message, required, tag = "1")]
        pub metadata: Meta,
        #[prost(message, required, tag = "2")]
        pub spec: ServiceSpec,
        #[prost(message, required, tag = "3")]
        pub status: ServiceStatus,
    }

    pub(super) struct ServiceSpec {
        #[prost(message, repeated, tag = "1")]
        pub ports: Vec<Port>,
        #[prost(string, tag = "3")]
        #[serde(rename = "clusterIP")]
        pub cluster_ip: String,
        #[prost(string, tag = "4")]
        pub r#type: String,
        #[prost(string, repeated, tag = "5")]
        #[serde(rename = "externalIPs")]
        pub external_ips: Vec<String>,
        #[prost(string, tag = "7")]
        pub session_affinity: String,
        #[prost(string, repeated, tag = "9")]
        pub load_balancer_source_ranges: Vec<String>,
        #[prost(string, tag = "11")]
        pub external_traffic_policy: String,
        #[prost(int64, tag = "12")]
        pub health_check_node_port: i64,
        #[prost(message, required, tag = "14")]
        pub session_affinity_config: AffinityConfig,
        #[prost(string, repeated, tag = "18")]
        #[serde(rename = "clusterIPs")]
        pub cluster_ips: Vec<String>,
        #[prost(string, repeated, tag = "19")]
        pub ip_families: Vec<String>,
        #[prost(string, tag = "22")]
        pub internal_traffic_policy: String,
    }

    /// Of a Service or of a slice: the two agree in their first three fields.
    pub(super) struct Port {
        #[prost(string, tag = "1")]
        pub name: String,
        #[prost(string, tag = "2")]
        pub protocol: String,
        #[prost(int64, optional, tag = "3")]
        pub port: Option<i64>,
        #[prost(int64, tag = "5")]
        pub node_port: i64,
    }

    pub(super) struct AffinityConfig {
        #[prost(message, required, tag = "1")]
        #[serde(rename = "clientIP")]
        pub client_ip: ClientIpConfig,
    }

    pub(super) struct ClientIpConfig {
        #[prost(int64, optional, tag = "1")]
        pub timeout_seconds: Option<i64>,
    }

    pub(super) struct ServiceStatus {
        #[prost(message, required, tag = "1")]
        pub load_balancer: LoadBalancerStatus,
    }

    pub(super) struct LoadBalancerStatus {
        #[prost(message, repeated, tag = "1")]
        pub ingress: Vec<Ingress>,
    }

    pub(super) struct Ingress {
        #[prost(string, tag = "1")]
        pub ip: String,
        #[prost(string, tag = "3")]
        pub ip_mode: String,
    }

    pub(super) struct EndpointSlice {
        #[prost(message, required, tag = "1")]
        pub metadata: Meta,
        #[prost(message, repeated, tag = "2")]
        #[serde(deserialize_with = "null_as_empty")]
        pub endpoints: Vec<Endpoint>,
        #[prost(message, repeated, tag = "3")]
        #[serde(deserialize_with = "null_as_empty")]
        pub ports: Vec<Port>,
        #[prost(string, tag = "4")]
        pub address_type: String,
    }

    pub(super) struct Endpoint {
        #[prost(string, repeated, tag = "1")]
        pub addresses: Vec<String>,
        #[prost(message, required, tag = "2")]
        pub conditions: Conditions,
        #[prost(message, optional, boxed, tag = "4")]
        pub target_ref: Option<Box<Reference>>,
        #[prost(string, optional, tag = "6")]
        pub node_name: Option<String>,
        #[prost(message, required, tag = "8")]
        pub hints: Hints,
    }

    pub(super) struct Reference {
        #[prost(string, tag = "1")]
        pub kind: String,
        #[prost(string, tag = "3")]
        pub name: String,
    }

    pub(super) struct Conditions {
        #[prost(bool, optional, tag = "1")]
        pub ready: Option<bool>,
        #[prost(bool, optional, tag = "2")]
        pub serving: Option<bool>,
        #[prost(bool, optional, tag = "3")]
        pub terminating: Option<bool>,
    }

    pub(super) struct Hints {
        #[prost(message, repeated, tag = "1")]
        pub for_zones: Vec<Named>,
        #[prost(message, repeated, tag = "2")]
        pub for_nodes: Vec<Named>,
    }

    pub(super) struct Named {
        #[prost(string, tag = "1")]
        pub name: String,
    }

    pub(super) struct Node {
        #[prost(message, required, tag = "1")]
        pub metadata: Meta,
        #[prost(message, required, tag = "2")]
        pub spec: NodeSpec,
        #[prost(message, required, tag = "3")]
        pub status: NodeStatus,
    }

    pub(super) struct NodeSpec {
        #[prost(string, tag = "1")]
        #[serde(rename = "podCIDR")]
        pub pod_cidr: String,
        #[prost(message, repeated, tag = "5")]
        pub taints: Vec<Taint>,
        #[prost(string, repeated, tag = "7")]
        #[serde(rename = "podCIDRs")]
        pub pod_cidrs: Vec<String>,
    }

    pub(super) struct Taint {
        #[prost(string, tag = "1")]
        pub key: String,
    }

    pub(super) struct NodeStatus {
        #[prost(message, repeated, tag = "5")]
        pub addresses: Vec<NodeAddress>,
    }

    pub(super) struct NodeAddress {
        #[prost(string, tag = "1")]
        pub r#type: String,
        #[prost(string, tag = "2")]
        pub address: String,
    }

    pub(super) struct ListMeta {
        #[prost(string, tag = "2")]
        pub resource_version: String,
    }

    pub(super) struct Status {
        #[prost(string, tag = "3")]
        pub message: String,
        #[prost(int64, tag = "6")]
        pub code: i64,
    }
}

#[derive(Clone, Copy, PartialEq, Message, Deserialize)]
#[serde(from = "jiff::Timestamp")]
pub(super) struct Time {
    #[prost(int64, tag = "1")]
    pub seconds: i64,
}

impl From<jiff::Timestamp> for Time {
    fn from(time: jiff::Timestamp) -> Time {
        Time { seconds: time.as_second() }
    }
}

/// The API server's own version, which comes only in JSON.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Version {
    /// As in `31`, or `31+` from some vendors.
    pub minor: String,
}

/// v1 Endpoints, which only files hold.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Endpoints {
    pub metadata: Meta,
    pub subsets: Vec<Subset>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Subset {
    pub addresses: Vec<SubsetAddress>,
    pub not_ready_addresses: Vec<SubsetAddress>,
    pub ports: Vec<Port>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct SubsetAddress {
    pub ip: String,
    pub target_ref: Option<Box<Reference>>,
    pub node_name: Option<String>,
}

fn null_as_empty<'de, D, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}
