//! Reads trace messages, and the rules that they name, whoever wrote those.

use std::ffi::CStr;
use std::io;
use std::net::{IpAddr, SocketAddr};

use smol_str::SmolStr;

use super::replies::{number, text};
use super::{NftSocket, TABLE_NAME, data, message_type, rule};
use crate::kernel::conntrack::ConntrackTuple;
use crate::kernel::netlink::{Batch, attribute, attributes};
use crate::net::{Family, Protocol};

const CHAIN: u16 = 2;
/// In a rule as in a trace message.
const HANDLE: u16 = 3;
const VERDICT: u16 = 5;
const PACKET_ID: u16 = 6;
const NETWORK_HEADER: u16 = 8;
const TRANSPORT_HEADER: u16 = 9;
const OUT_LINK: u16 = 12;
const POLICY: u16 = 16;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct NftChain {
    /// Its table's `NFPROTO_*`.
    family: u8,
    pub table: SmolStr,
    pub name: SmolStr,
}

impl NftChain {
    /// `None` unless the table serves exactly one IP family.
    pub(crate) fn ip_family(&self) -> Option<Family> {
        Family::ALL.into_iter().find(|family| super::protocol_family(*family) == self.family)
    }

    /// nft's word for the table's family.
    pub(crate) fn family_keyword(&self) -> &'static str {
        match i32::from(self.family) {
            libc::NFPROTO_IPV4 => "ip",
            libc::NFPROTO_IPV6 => "ip6",
            libc::NFPROTO_BRIDGE => "bridge",
            libc::NFPROTO_NETDEV => "netdev",
            _ => "inet",
        }
    }
}

pub(crate) struct TraceMessage {
    pub packet: u32,
    pub tuple: Option<ConntrackTuple>,
    pub chain: NftChain,
    pub verdict: TraceVerdict,
    pub out_link: Option<u32>,
}

pub(crate) enum TraceVerdict {
    /// With the rule's handle.
    StoppedByRule(u64),
    StoppedByPolicy,
    WentOn,
}

impl TraceMessage {
    pub(crate) fn read(payload: &[u8]) -> Option<TraceMessage> {
        let (&[family, ..], message) = payload.split_first_chunk::<4>()?;
        let code = attribute(message, VERDICT).and_then(|it| number(it, data::VERDICT_CODE));
        let verdict = match (handle(message), code, number(message, POLICY)) {
            (Some(handle), Some(code), _) if stops(code) => TraceVerdict::StoppedByRule(handle),
            (_, _, Some(policy)) if stops(policy) => TraceVerdict::StoppedByPolicy,
            _ => TraceVerdict::WentOn,
        };
        let (table, name) = (text(message, TABLE_NAME)?.into(), text(message, CHAIN)?.into());
        Some(TraceMessage {
            packet: number(message, PACKET_ID)?,
            tuple: tuple(message),
            chain: NftChain { family, table, name },
            verdict,
            out_link: number(message, OUT_LINK),
        })
    }
}

/// The low byte of a jump or a return, which are negative, is none of these.
fn stops(verdict: u32) -> bool {
    [libc::NF_DROP, libc::NF_QUEUE].contains(&(verdict.cast_signed() & libc::NF_VERDICT_MASK))
}

fn handle(message: &[u8]) -> Option<u64> {
    Some(u64::from_be_bytes(attribute(message, HANDLE)?.try_into().ok()?))
}

fn tuple(message: &[u8]) -> Option<ConntrackTuple> {
    fn pair<const N: usize>(header: &[u8], offset: usize) -> Option<[[u8; N]; 2]> {
        let (first, rest) = header.get(offset..)?.split_first_chunk()?;
        Some([*first, *rest.first_chunk()?])
    }
    let network = attribute(message, NETWORK_HEADER)?;
    let (protocol, ips) = match network.first()? >> 4 {
        4 => (network.get(9)?, pair::<4>(network, 12)?.map(IpAddr::from)),
        6 => (network.get(6)?, pair::<16>(network, 8)?.map(IpAddr::from)),
        _ => return None,
    };
    let ports = pair(attribute(message, TRANSPORT_HEADER)?, 0)?.map(u16::from_be_bytes);
    let ends = [0, 1].map(|end| SocketAddr::new(ips[end], ports[end]));
    Some(ConntrackTuple { protocol: Protocol::from_number(*protocol)?, ends })
}

#[derive(Clone)]
pub(crate) struct NftRule {
    /// Its place in its chain, from 1.
    pub number: usize,
    pub comment: Option<String>,
    /// It has nft's `reject`.
    pub rejects: bool,
}

impl NftSocket {
    pub(crate) fn rule(&mut self, chain: &NftChain, wanted: u64) -> io::Result<Option<NftRule>> {
        const EXPRESSION_NAME: u16 = 1;
        let (kind, header) = (message_type(libc::NFT_MSG_GETRULE), [chain.family, 0, 0, 0]);
        let mut request = Batch::default();
        request.push(kind, libc::NLM_F_DUMP as u16, &header, |of| {
            of.text(TABLE_NAME, &chain.table);
            of.text(rule::CHAIN, &chain.name);
        });
        let read = |(count, found): &mut (usize, Option<NftRule>), reply: &[u8]| {
            *count += 1;
            if handle(reply) == Some(wanted) {
                let mut steps = attributes(attribute(reply, rule::EXPRESSIONS).unwrap_or_default());
                *found = Some(NftRule {
                    number: *count,
                    comment: attribute(reply, rule::USERDATA).and_then(comment),
                    rejects: steps.any(|(_, it)| text(it, EXPRESSION_NAME) == Some("reject")),
                });
            }
        };
        Ok(self.fold(&request, (0, None), read)?.1)
    }
}

/// nft writes a comment as the first item of a rule's user data, with the type zero.
fn comment(user_data: &[u8]) -> Option<String> {
    let [0, _length, text @ ..] = user_data else { return None };
    Some(CStr::from_bytes_until_nul(text).ok()?.to_string_lossy().into_owned())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn a_tuple_needs_whole_headers(
            version in prop::sample::select(&[(4u8, 20usize), (6, 40)][..]),
            network in 1..48usize,
            transport in 0..8usize,
        ) {
            let mut header = vec![Protocol::Udp.number(); network];
            header[0] = version.0 << 4;
            let mut batch = Batch::default();
            batch.push(0, 0, &[], |message| {
                message.put(NETWORK_HEADER, &header);
                message.put(TRANSPORT_HEADER, &vec![1; transport]);
            });
            let is_whole = network >= version.1 && transport >= 4;
            prop_assert_eq!(tuple(&batch.bytes()[16..]).is_some(), is_whole);
        }
    }
}
