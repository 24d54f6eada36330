//! Reads and deletes conntrack entries over netlink, a few at a time.

use std::io;
use std::net::SocketAddr;

use anyhow::{Context, Result};
use netlink_packet_core::{NLA_F_NESTED, NLM_F_DUMP};
use netlink_sys::protocols::NETLINK_NETFILTER;

use crate::kernel::conntrack::{
    ConntrackEntry, ID, MSG_DELETE, MSG_GET, PROTO_NUMBER, PROTO_PORTS, TUPLE_ORIG, TUPLE_PROTO,
    ZONE, header,
};
use crate::kernel::netlink::{Batch, Socket, attributes};
use crate::net::{Family, Protocol};

const FILTER: u16 = 25;
const FILTER_ORIG_FLAGS: u16 = 1;
// From the kernel's nf_internals.h.
const BY_PROTOCOL: u32 = 1 << 3;
const BY_DESTINATION_PORT: u32 = 1 << 5;

const DELETIONS_PER_SEND: usize = 256;

/// A UDP flow as conntrack sees it.
#[derive(Debug, PartialEq)]
pub(super) struct UdpFlow {
    /// Where the client sends.
    pub destination: SocketAddr,
    /// Where replies are expected from: the backend, if the flow is translated.
    pub reply_source: SocketAddr,
    pub mark: u32,
}

/// Deletes the UDP flows that `is_stale` picks, and returns their number. `port` lets the
/// kernel filter the dump.
pub(super) fn delete_udp(
    family: Family,
    port: Option<u16>,
    is_stale: impl Fn(&UdpFlow) -> bool,
) -> Result<u64> {
    let open = || Socket::open(NETLINK_NETFILTER).context("cannot open ctnetlink");
    let (mut reader, mut writer) = (open()?, open()?);
    let (mut deletions, mut sent) = (Batch::default(), Vec::new());
    let dumped = reader.query(&dump_request(&header(family), port), |_, payload| {
        let Some(ConntrackEntry { original, reply, mark, attributes: entry }) =
            ConntrackEntry::read(payload)
        else {
            return;
        };
        let flow = UdpFlow { destination: original.ends[1], reply_source: reply.ends[0], mark };
        if original.protocol != Protocol::Udp || !is_stale(&flow) {
            return;
        }
        // A delete without a tuple would flush the whole table; the entry was parsed, so it has
        // one. The id keeps a newer flow with the same tuple from being deleted.
        deletions.push(MSG_DELETE, 0, &header(family), |message| {
            for (kind, value) in attributes(entry) {
                match kind {
                    TUPLE_ORIG => message.put(kind | NLA_F_NESTED, value),
                    ID | ZONE => message.put(kind, value),
                    _ => {}
                }
            }
        });
        if deletions.len() >= DELETIONS_PER_SEND {
            sent.push(send(&mut writer, &std::mem::take(&mut deletions)));
        }
    });
    sent.push(send(&mut writer, &deletions));
    dumped.context("cannot list conntrack entries")?;
    sent.into_iter().sum::<io::Result<u64>>().context("cannot delete conntrack entries")
}

fn send(socket: &mut Socket, deletions: &Batch) -> io::Result<u64> {
    let refusals = socket.execute(deletions)?;
    let deleted = (deletions.len() - refusals.len()) as u64;
    let mut errors = refusals.into_iter().map(|refusal| refusal.error);
    errors.find(|error| error.kind() != io::ErrorKind::NotFound).map_or(Ok(deleted), Err)
}

/// Kernels before 5.8 ignore the filter and send everything.
fn dump_request(header: &[u8], port: Option<u16>) -> Batch {
    let mut request = Batch::default();
    request.push(MSG_GET, NLM_F_DUMP, header, |message| {
        message.nest(TUPLE_ORIG, |tuple| {
            tuple.nest(TUPLE_PROTO, |proto| {
                proto.put(PROTO_NUMBER, &[Protocol::Udp.number()]);
                if let Some(port) = port {
                    proto.put(PROTO_PORTS[1], &port.to_be_bytes());
                }
            });
        });
        let flags = BY_PROTOCOL | port.map_or(0, |_| BY_DESTINATION_PORT);
        message.nest(FILTER, |filter| filter.put(FILTER_ORIG_FLAGS, &flags.to_ne_bytes()));
    });
    request
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;
    use crate::testing::in_new_network;

    /// Has the `conntrack` tool make one flow for each source port.
    fn insert(
        protocol: &str,
        client: &str,
        frontend: &str,
        port: u16,
        sources: std::ops::Range<u16>,
    ) {
        let tool = Command::new("conntrack")
            .args(["--load-file", "-"])
            .stdin(Stdio::piped())
            .stderr(Stdio::null())
            .spawn();
        let mut tool = tool.expect("this test needs the conntrack tool");
        let state = if protocol == "tcp" { "--state ESTABLISHED" } else { "" };
        for source in sources {
            let line = format!(
                "-I -p {protocol} -s {client} -d {frontend} --sport {source} --dport {port} -t 60 {state}"
            );
            writeln!(tool.stdin.as_ref().unwrap(), "{}", line.trim()).unwrap();
        }
        assert!(tool.wait().unwrap().success());
    }

    fn count() -> u64 {
        let output = Command::new("conntrack").arg("-C").output().unwrap();
        String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()
    }

    #[test]
    fn deletes_more_flows_than_one_send_holds_and_no_others() {
        for (family, client, dns) in
            [(Family::V4, "10.244.0.1", "10.96.0.1"), (Family::V6, "fd00::1", "fd00:96::1")]
        {
            in_new_network(|| {
                insert("udp", client, dns, 53, 1000..1700);
                insert("udp", client, dns, 54, 1000..1010);
                insert("tcp", client, dns, 53, 1000..1010);
                let stale = SocketAddr::new(dns.parse().unwrap(), 53);
                assert_eq!(delete_udp(family, Some(55), |_| true).unwrap(), 0);
                assert_eq!(
                    delete_udp(family, None, |flow| flow.destination == stale).unwrap(),
                    700
                );
                assert_eq!(count(), 20);
                assert_eq!(delete_udp(family, Some(54), |_| true).unwrap(), 10);
                assert_eq!(count(), 10);
            });
        }
    }
}
