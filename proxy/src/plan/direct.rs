//! What a frontend needs for direct forwarding, besides its pool.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;
use sha2::{Digest, Sha256};

use super::select::Candidate;
use super::{Backend, Pool, maglev};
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
    /// The same on every node. Of two backends with one id, the second takes the NAT path.
    pub id: u32,
    /// Shows that a wrapped packet's sender may read the Service.
    pub token: [u8; 8],
    pub is_local: bool,
}

impl Direct {
    pub(super) fn new<'a>(
        (node, pods): (IpAddr, IpNet),
        service_uid: &str,
        protocol: Protocol,
        candidates: impl Iterator<Item = Candidate<'a>>,
    ) -> Direct {
        let keeps_connections = |Candidate { endpoint, .. }: &Candidate<'_>| {
            protocol == Protocol::Tcp || endpoint.ready || endpoint.serving
        };
        let members =
            candidates.filter(keeps_connections).map(|Candidate { backend, endpoint }| {
                let name = Sha256::digest(backend.to_string());
                let secret = Sha256::digest(format!("{service_uid} {backend}"));
                DirectMember {
                    backend,
                    id: u32::from_be_bytes([DIRECT_ID_PREFIX, name[0], name[1], name[2]]),
                    token: std::array::from_fn(|index| secret[index]),
                    is_local: endpoint.locality == Locality::ThisNode,
                }
            });
        let members = members.sorted_by_key(|it| (it.id, it.backend)).dedup_by(|a, b| a.id == b.id);
        Direct { node, pods, members: members.collect() }
    }

    pub(crate) fn has(&self, id: u32) -> bool {
        self.members.binary_search_by_key(&id, |member| member.id).is_ok()
    }

    /// The id of each slot's backend in a Maglev table of `size`, or zero where there is none.
    pub(crate) fn table(&self, pool: Option<&Pool>, size: usize) -> Vec<u32> {
        let Some(weights) = pool.map(Pool::weights) else { return vec![0; size] };
        let mut ids = vec![0; weights.len()];
        for member in &self.members {
            if let Ok(index) = weights.binary_search_by_key(&member.backend, |it| it.0) {
                ids[index] = member.id;
            }
        }
        maglev::build(&weights, size).iter().map(|index| ids[*index as usize]).collect()
    }
}
