//! The names of the pods and nodes behind a Service's endpoints. Routing never reads them.

use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

/// The longest name that Kubernetes gives a pod or a node.
const MAX_LENGTH: usize = 253;

/// Both names hold only small ASCII letters, digits and `-._?`, so they are safe in a terminal, a log
/// line and a metric's label.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct BackendName {
    pub pod: Option<SmolStr>,
    pub node: Option<SmolStr>,
}

impl BackendName {
    /// As in `10.244.1.5:8080 (pod web-1 on node-a)`.
    pub(crate) fn with_address(&self, address: SocketAddr) -> impl fmt::Display {
        fmt::from_fn(move |f| match (&self.pod, &self.node) {
            (Some(pod), Some(node)) => write!(f, "{address} (pod {pod} on {node})"),
            (Some(pod), None) => write!(f, "{address} (pod {pod})"),
            (None, Some(node)) => write!(f, "{address} (on {node})"),
            (None, None) => write!(f, "{address}"),
        })
    }
}

/// The names of a slice's endpoints, in their order. The pods of a Service differ in a few letters,
/// and so do the nodes of a cluster, so each name is stored as its difference from the one before:
/// the lengths of the shared start, the shared end and the rest, and then the rest.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct EndpointNames(Box<[u8]>);

impl EndpointNames {
    /// Takes the pod's and the node's name of each endpoint. An empty name is an unknown one.
    pub(crate) fn new<'a>(names: impl IntoIterator<Item = [&'a str; 2]>) -> EndpointNames {
        let (mut packed, mut name) = (Vec::new(), Vec::new());
        let mut previous = [Vec::new(), Vec::new()];
        for pair in names {
            for (text, previous) in pair.into_iter().zip(&mut previous) {
                name.clear();
                name.extend(text.trim().bytes().take(MAX_LENGTH).map(harmless));
                let start = shared(name.iter(), previous.iter());
                let end = shared(name[start..].iter().rev(), previous[start..].iter().rev());
                let rest = &name[start..name.len() - end];
                packed.extend([start, end, rest.len()].map(|length| length as u8));
                packed.extend(rest);
                std::mem::swap(previous, &mut name);
            }
        }
        EndpointNames(packed.as_slice().into())
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = BackendName> {
        let mut packed = &*self.0;
        let mut next = move |name: &mut Vec<u8>| {
            let (lengths, after) = packed.split_first_chunk::<3>()?;
            let [start, end, length] = lengths.map(usize::from);
            let rest;
            (rest, packed) = after.split_at(length);
            name.splice(start..name.len() - end, rest.iter().copied());
            Some((!name.is_empty()).then(|| String::from_utf8_lossy(name).into()))
        };
        let (mut pod, mut node) = (Vec::new(), Vec::new());
        std::iter::from_fn(move || {
            Some(BackendName { pod: next(&mut pod)?, node: next(&mut node)? })
        })
    }
}

/// The API server does not check a `targetRef`, and nobody checks a manifest file.
fn harmless(byte: u8) -> u8 {
    let is_harmless = byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.' | b'_');
    if is_harmless { byte.to_ascii_lowercase() } else { b'?' }
}

fn shared<'a>(a: impl Iterator<Item = &'a u8>, b: impl Iterator<Item = &'a u8>) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).count()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn pack(names: &[[String; 2]]) -> EndpointNames {
        EndpointNames::new(names.iter().map(|[pod, node]| [pod.as_str(), node.as_str()]))
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn names_come_back_as_they_went_in(names in vec(["[ab]{0,5}", "[ab.]{0,253}"], 0..8)) {
            let text = |name: Option<SmolStr>| name.unwrap_or_default().to_string();
            let packed = pack(&names);
            let back = packed.iter().map(|it| [text(it.pod), text(it.node)]);
            prop_assert_eq!(Vec::from_iter(back), names);
        }
    }

    #[test]
    fn a_hostile_name_is_cut_and_loses_its_control_characters() {
        let names = pack(&[[" a\u{1b}[2J\"\n\u{e9}b\r\n".into(), "n".repeat(1000)]]);
        let wanted =
            BackendName { pod: Some("a??2j????b".into()), node: Some("n".repeat(253).into()) };
        assert_eq!(Vec::from_iter(names.iter()), [wanted]);
    }

    #[test]
    fn the_pods_of_a_deployment_take_under_twenty_bytes_each() {
        let names = Vec::from_iter((0..100u32).map(|it| {
            let pod = format!("checkout-7c9f8d6b54-{:05x}", it.wrapping_mul(0x9e37_79b9) >> 12);
            [pod, format!("ip-10-0-{}-{}.eu-west-1.compute.internal", it % 7, it * 37 % 256)]
        }));
        assert!(pack(&names).0.len() < 20 * names.len());
    }
}
