//! Reads and deletes conntrack entries over netlink, a few at a time.

use std::io;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use netlink_packet_core::NLM_F_DUMP;
use netlink_sys::protocols::NETLINK_NETFILTER;

use crate::kernel::netlink::{Batch, Socket, attribute, attributes};
use crate::net::{Family, Protocol};

// From linux/netfilter/nfnetlink_conntrack.h.
const MSG_GET: u16 = 1 << 8 | 1;
const MSG_DELETE: u16 = 1 << 8 | 2;
const TUPLE_ORIG: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const MARK: u16 = 8;
const ID: u16 = 12;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const FILTER_ORIG_FLAGS: u16 = 1;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTO: u16 = 2;
const PROTO_NUMBER: u16 = 1;
const PROTO_SOURCE_PORT: u16 = 2;
const PROTO_DESTINATION_PORT: u16 = 3;
// From the kernel's nf_internals.h.
const BY_PROTOCOL: u32 = 1 << 3;
const BY_DESTINATION_PORT: u32 = 1 << 5;

const DELETIONS_PER_SEND: usize = 256;

/// A UDP flow as conntrack sees it.
#[derive(Debug, PartialEq)]
pub(super) struct Flow {
    /// Where the client sends.
    pub destination: SocketAddr,
    /// Where replies are expected from: the backend, if the flow is translated.
    pub replier: SocketAddr,
    pub mark: u32,
}

/// Deletes the UDP flows that `is_stale` picks, and returns their number. `port` only saves work.
pub(super) fn delete_udp(
    family: Family,
    port: Option<u16>,
    is_stale: impl Fn(&Flow) -> bool,
) -> Result<u64> {
    let open = || Socket::open(NETLINK_NETFILTER).context("cannot open ctnetlink");
    let (mut reader, mut writer) = (open()?, open()?);
    let header = [if family == Family::V4 { libc::AF_INET } else { libc::AF_INET6 } as u8, 0, 0, 0];
    let (mut deletions, mut deleted) = (Batch::default(), Ok(0));
    let mut flush = |deletions: &mut Batch| {
        let sent = send(&mut writer, &std::mem::take(deletions));
        deleted = std::mem::replace(&mut deleted, Ok(0)).and_then(|so_far: u64| Ok(so_far + sent?));
    };
    let dumped = reader.query(&dump_request(&header, port), |_, payload| {
        let entry = payload.get(header.len()..).unwrap_or_default();
        if parse(entry).is_some_and(|flow| is_stale(&flow)) {
            // `parse` found the tuple, without which this message would flush the whole table.
            // The id spares a newer flow that has the same one.
            deletions.push(MSG_DELETE, 0, &header, |message| {
                let named =
                    attributes(entry).filter(|(kind, _)| [TUPLE_ORIG, ID, ZONE].contains(kind));
                named.for_each(|(kind, value)| match kind {
                    TUPLE_ORIG => message.put(kind | netlink_packet_core::NLA_F_NESTED, value),
                    _ => message.put(kind, value),
                });
            });
            if deletions.len() >= DELETIONS_PER_SEND {
                flush(&mut deletions);
            }
        }
    });
    flush(&mut deletions);
    dumped.context("cannot list conntrack entries")?;
    deleted.map_err(|error: io::Error| error).context("cannot delete conntrack entries")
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
                    proto.put(PROTO_DESTINATION_PORT, &port.to_be_bytes());
                }
            });
        });
        let flags = BY_PROTOCOL | port.map_or(0, |_| BY_DESTINATION_PORT);
        message.nest(FILTER, |filter| filter.put(FILTER_ORIG_FLAGS, &flags.to_ne_bytes()));
    });
    request
}

fn parse(entry: &[u8]) -> Option<Flow> {
    let (_, destination) = udp_tuple(attribute(entry, TUPLE_ORIG)?)?;
    let (replier, _) = udp_tuple(attribute(entry, TUPLE_REPLY)?)?;
    let mark = attribute(entry, MARK).and_then(|mark| mark.try_into().ok());
    Some(Flow { destination, replier, mark: mark.map_or(0, u32::from_be_bytes) })
}

/// Source and destination.
fn udp_tuple(tuple: &[u8]) -> Option<(SocketAddr, SocketAddr)> {
    let (ips, proto) = (attribute(tuple, TUPLE_IP)?, attribute(tuple, TUPLE_PROTO)?);
    if attribute(proto, PROTO_NUMBER)? != [Protocol::Udp.number()] {
        return None;
    }
    let end = |v4_kind: u16, port_kind| {
        let v4 = attribute(ips, v4_kind).and_then(|ip| <[u8; 4]>::try_from(ip).ok());
        let v6 = || <[u8; 16]>::try_from(attribute(ips, v4_kind + 2)?).ok();
        let ip = v4.map(IpAddr::from).or_else(|| v6().map(IpAddr::from))?;
        Some(SocketAddr::new(ip, u16::from_be_bytes(attribute(proto, port_kind)?.try_into().ok()?)))
    };
    Some((end(1, PROTO_SOURCE_PORT)?, end(2, PROTO_DESTINATION_PORT)?))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use proptest::prelude::*;

    use super::*;
    use crate::testing::{in_new_network, seeded};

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

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn a_damaged_entry_is_passed_over_or_read(place in 0..104usize, byte: u8, length in 0..=104usize) {
            let mut batch = Batch::default();
            batch.push(0, 0, &[], |entry| {
                for kind in [TUPLE_ORIG, TUPLE_REPLY] {
                    entry.nest(kind, |tuple| {
                        tuple.nest(TUPLE_IP, |ips| (1..=2).for_each(|kind| ips.put(kind, &[10, 0, 0, 1])));
                        tuple.nest(TUPLE_PROTO, |proto| {
                            proto.put(PROTO_NUMBER, &[17]);
                            (2..=3).for_each(|kind| proto.put(kind, &[0, 53]));
                        });
                    });
                }
            });
            let mut entry = batch.bytes()[16..].to_vec();
            prop_assert!(parse(&entry).is_some());
            prop_assert_eq!(parse(&entry[..length]).is_some(), length == entry.len());
            entry[place] = byte;
            parse(&entry);
        }
    }
}
