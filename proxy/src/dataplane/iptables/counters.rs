//! The two nfacct packet counters that kube-proxy keeps in iptables mode, and their metrics.

use std::io;
use std::sync::LazyLock;

use netlink_packet_core::NLM_F_CREATE;
use netlink_sys::protocols::NETLINK_NETFILTER;
use prometheus_client::metrics::counter::Counter;

use crate::dataplane::xtables::has_match;
use crate::kernel::netlink::{self, Batch, Socket};
use crate::metrics::register;
use crate::net::Family;

pub(super) const INVALID: &str = "ct_state_invalid_dropped_pkts";
pub(super) const LOCALHOST: &str = "localhost_nps_accepted_pkts";

const NEW_COUNTER: u16 = (libc::NFNL_SUBSYS_ACCT as u16) << 8;
const GET_COUNTER: u16 = NEW_COUNTER | 1;
const DELETE_COUNTER: u16 = NEW_COUNTER | 3;
const NFACCT_NAME: u16 = 1;
const NFACCT_PKTS: u16 = 2;
const HEADER: [u8; 4] = [libc::NFPROTO_IPV4 as u8, 0, 0, 0];

static METRICS: LazyLock<[(&str, Counter); 2]> = LazyLock::new(|| {
    let invalid = register(
        "kubeproxy_iptables_ct_state_invalid_dropped_packets",
        "Forwarded packets dropped because conntrack found them invalid",
        Counter::default(),
    );
    let localhost = register(
        "kubeproxy_iptables_localhost_nodeports_accepted_packets",
        "Connections accepted on a NodePort of a loopback address",
        Counter::default(),
    );
    [(INVALID, invalid), (LOCALHOST, localhost)]
});

/// Makes the counters, and says whether rules can use them. Many kernels lack nfacct.
pub(super) fn create() -> bool {
    let usable = has_match(Family::V4, "nfacct")
        && [INVALID, LOCALHOST].into_iter().all(|name| {
            let _exists_already = send(NEW_COUNTER, NLM_F_CREATE, name);
            packets(name).is_some()
        });
    export();
    usable
}

/// Brings the metrics up to the kernel's counts.
pub(super) fn export() {
    for (name, metric) in METRICS.iter() {
        metric.inc_by(packets(name).unwrap_or(0).saturating_sub(metric.get()));
    }
}

/// Ignores errors: a counter that is missing or still in use does not affect traffic.
pub(crate) fn remove() {
    for name in [INVALID, LOCALHOST] {
        let _ = send(DELETE_COUNTER, 0, name);
    }
}

fn packets(name: &str) -> Option<u64> {
    let counter = ask(&request(GET_COUNTER, 0, name))?;
    Some(u64::from_be_bytes(*netlink::attribute(&counter, NFACCT_PKTS)?.first_chunk()?))
}

/// The attributes of the one reply.
fn ask(request: &Batch) -> Option<Vec<u8>> {
    let mut attributes = None;
    // The kernel flags these replies as the first of many, so the query always ends in an error.
    let _ = Socket::open(NETLINK_NETFILTER).ok()?.query(request, |_, reply| {
        attributes = reply.get(HEADER.len()..).map(<[u8]>::to_vec);
    });
    attributes
}

fn send(message: u16, flags: u16, name: &str) -> io::Result<()> {
    Socket::open(NETLINK_NETFILTER)?.execute(&request(message, flags, name)).map(drop)
}

fn request(message: u16, flags: u16, name: &str) -> Batch {
    let mut request = Batch::default();
    request.push(message, flags, &HEADER, |attributes| attributes.text(NFACCT_NAME, name));
    request
}
