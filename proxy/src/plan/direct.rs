//! What a frontend needs for direct forwarding, besides its pool.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;
use sha2::{Digest, Sha256};

use super::select::Candidate;
use super::{Backend, Member, maglev};
use crate::net::Protocol;
use crate::state::Locality;

/// The first byte of every [`DirectMember::id`].
pub(crate) const DIRECT_ID_PREFIX: u8 = 0x75;

/// Outside clients' packets go wrapped to the node of their backend, which answers them itself.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Direct {
    /// This node's primary address.
    pub node: IpAddr,
    /// Clients in this range take the NAT path, and may send nothing wrapped.
    pub pods: IpNet,
    /// Every endpoint that may keep the connections it has, sorted by id.
    pub members: Box<[DirectMember]>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct DirectMember {
    pub backend: Backend,
    /// The same on every node. Of two backends with one id, the second is no member.
    pub id: u32,
    /// Its share of new connections. Ejection has no part in it, because each node ejects by itself
    /// and all must pick alike.
    pub weight: u32,
    /// Shows that a wrapped packet's sender may read the Service.
    pub token: [u8; 8],
    pub is_local: bool,
    /// Its pod may run on, with its connections, once it is no longer a member.
    pub may_linger: bool,
}

impl Direct {
    /// `weighted` are the candidates that take new connections, sorted.
    pub(super) fn new<'a>(
        (node, pods): (IpAddr, IpNet),
        service_uid: &str,
        protocol: Protocol,
        candidates: impl Iterator<Item = Candidate<'a>>,
        weighted: &[Member],
    ) -> Direct {
        let keeps_connections = |Candidate { endpoint, .. }: &Candidate<'_>| {
            protocol == Protocol::Tcp || endpoint.is_usable()
        };
        let members = candidates.filter(keeps_connections).map(|candidate| {
            let (backend, endpoint) = (candidate.backend(), candidate.endpoint);
            let name = Sha256::digest(backend.to_string());
            let secret = Sha256::digest(format!("{service_uid} {backend}"));
            let place = weighted.binary_search_by_key(&backend, |it| it.backend);
            DirectMember {
                backend,
                id: u32::from_be_bytes([DIRECT_ID_PREFIX, name[0], name[1], name[2]]),
                weight: place.map_or(0, |place| weighted[place].weight),
                token: std::array::from_fn(|index| secret[index]),
                is_local: endpoint.locality == Locality::ThisNode,
                may_linger: protocol == Protocol::Tcp && !endpoint.terminating,
            }
        });
        let members = members.sorted_by_key(|it| (it.id, it.backend)).dedup_by(|a, b| a.id == b.id);
        Direct { node, pods, members: members.collect() }
    }

    pub(crate) fn has(&self, id: u32) -> bool {
        self.members.binary_search_by_key(&id, |member| member.id).is_ok()
    }

    /// The members that take new connections, in address order.
    pub(crate) fn serving(&self) -> impl Iterator<Item = &DirectMember> {
        self.members.iter().filter(|it| it.weight > 0).sorted_by_key(|it| it.backend)
    }

    /// Whether a connection that this node tracks got its backend by direct forwarding.
    pub(crate) fn has_picked(&self, client: IpAddr, backend: Backend) -> bool {
        client != self.node
            && !self.pods.contains(&client)
            && self.members.iter().any(|it| it.is_local && it.backend == backend)
    }

    /// The id of each slot's backend in a Maglev table of `size`, or zeros if none serves.
    pub(crate) fn table(&self, size: usize) -> Vec<u32> {
        let (ids, weights): (Vec<_>, Vec<_>) =
            self.serving().map(|it| (it.id, (it.backend, it.weight))).unzip();
        if ids.is_empty() {
            return vec![0; size];
        }
        maglev::build(&weights, size).iter().map(|index| ids[*index as usize]).collect()
    }
}
