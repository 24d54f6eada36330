//! ipsets, over nfnetlink (`linux/netfilter/ipset/ip_set.h`).

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use backon::{BlockingRetryable, ConstantBuilder};
use netlink_packet_core::{NLA_F_NET_BYTEORDER, NLM_F_DUMP};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::netlink::wire::{address_family, fixed, ip_of, text_of};
use super::netlink::{Attributes, Batch, Socket, attribute, attributes};
use crate::net::{Family, Protocol};

#[derive(Clone, Copy)]
pub(crate) enum Command {
    Create = 2,
    Destroy = 3,
    List = 7,
    Add = 9,
    Delete = 10,
    Type = 13,
}

/// The name and revision of a type of set.
pub(crate) type Kind = (&'static str, u8);

/// The oldest version that kernels still accept.
const PROTOCOL_VERSION: u8 = 6;
pub(crate) const NETFILTER_HEADER: usize = 4;
const MAX_MEMBERS: u32 = 1 << 26;
/// ipset's own error number for a set that a rule refers to.
const IN_USE: i32 = 4100;
pub(crate) const NO_SUCH_TYPE: i32 = 4098;
const LIST_NAMES_ONLY: u32 = 1 << 1;

mod top {
    pub const PROTOCOL: u16 = 1;
    pub const NAME: u16 = 2;
    pub const TYPE: u16 = 3;
    pub const REVISION: u16 = 4;
    pub const FAMILY: u16 = 5;
    pub const FLAGS: u16 = 6;
    pub const DATA: u16 = 7;
    pub const MEMBERS: u16 = 8;
}

/// The attributes of a member, and of a new set.
pub(crate) mod data {
    pub const IP: u16 = 1;
    pub const PORT: u16 = 4;
    pub const TIMEOUT: u16 = 6;
    pub const PROTOCOL: u16 = 7;
    pub const BUCKETS: u16 = 18;
    pub const MAX_MEMBERS: u16 = 19;
    pub const SECOND_IP: u16 = 20;
    pub const SECOND_PREFIX: u16 = 21;
    pub const IPV4: u16 = 1;
    pub const IPV6: u16 = 2;
}

pub(crate) struct Sets {
    pub socket: Socket,
}

impl Sets {
    pub(crate) fn open() -> io::Result<Sets> {
        Ok(Sets { socket: Socket::open(NETLINK_NETFILTER)? })
    }

    /// The names of every owner's sets. `None` on a kernel without ipset.
    pub(crate) fn names(&mut self) -> io::Result<Option<Vec<String>>> {
        let mut request = Batch::default();
        push(&mut request, Command::List, NLM_F_DUMP, |message| {
            put_number(message, top::FLAGS, LIST_NAMES_ONLY);
        });
        let mut names = Vec::new();
        match self.socket.query(&request, |_, reply| names.extend(parse_name(reply))) {
            // nfnetlink's answer for a subsystem that it cannot load.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(None),
            outcome => outcome.map(|()| Some(names)),
        }
    }

    /// Whether the kernel has this type of set, or can load it.
    pub(crate) fn has_kind(&mut self, (kind, _): Kind, family: Family) -> bool {
        let mut request = Batch::default();
        push(&mut request, Command::Type, 0, |message| {
            message.text(top::TYPE, kind);
            message.put(top::FAMILY, &[address_family(family)]);
        });
        self.socket.query(&request, |_, _| {}).is_ok()
    }

    /// The members that `parse` accepts.
    pub(crate) fn list<T>(
        &mut self,
        name: &str,
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let mut request = Batch::default();
        push(&mut request, Command::List, NLM_F_DUMP, |message| message.text(top::NAME, name));
        let mut found = Vec::new();
        self.socket.query(&request, |_, reply| found.extend(listed(reply).filter_map(&parse)))?;
        Ok(found)
    }

    /// Retries, because a set stays in use for a moment after its last rule was deleted.
    pub(crate) fn destroy(&mut self, name: &str) -> Result<()> {
        let mut request = Batch::default();
        push_destroy(&mut request, name);
        let in_use = |error: &io::Error| error.raw_os_error() == Some(IN_USE);
        let destroy = || match self.socket.execute(&request)?.pop() {
            Some(refusal) if refusal.error.kind() != io::ErrorKind::NotFound => Err(refusal.error),
            _ => Ok(()),
        };
        let backoff =
            ConstantBuilder::new().with_delay(Duration::from_millis(20)).with_max_times(25);
        destroy.retry(backoff).when(in_use).call().map_err(|error| match in_use(&error) {
            true => anyhow!("cannot remove ipset {name}: an iptables rule still refers to it"),
            false => Error::new(error).context(format!("cannot remove ipset {name}")),
        })
    }
}

/// `options` are attributes of [`data`], with their values.
pub(crate) fn push_create(
    batch: &mut Batch,
    name: &str,
    (kind, revision): Kind,
    family: Family,
    options: &[(u16, u32)],
) {
    push(batch, Command::Create, 0, |message| {
        message.text(top::NAME, name);
        message.text(top::TYPE, kind);
        message.put(top::REVISION, &[revision]);
        message.put(top::FAMILY, &[address_family(family)]);
        message.nest(top::DATA, |nest| {
            put_number(nest, data::MAX_MEMBERS, MAX_MEMBERS);
            options.iter().for_each(|(kind, value)| put_number(nest, *kind, *value));
        });
    });
}

pub(crate) fn push_destroy(batch: &mut Batch, name: &str) {
    push(batch, Command::Destroy, 0, |message| message.text(top::NAME, name));
}

/// Adding what is there, or deleting what is not, succeeds.
pub(crate) fn push_member(
    batch: &mut Batch,
    command: Command,
    set: &str,
    member: impl FnOnce(&mut Attributes<'_>),
) {
    push(batch, command, 0, |message| {
        message.text(top::NAME, set);
        message.nest(top::DATA, member);
    });
}

fn push(batch: &mut Batch, command: Command, flags: u16, write: impl FnOnce(&mut Attributes<'_>)) {
    let kind = (libc::NFNL_SUBSYS_IPSET as u16) << 8 | command as u16;
    batch.push(kind, flags, &[0; NETFILTER_HEADER], |message| {
        message.put(top::PROTOCOL, &[PROTOCOL_VERSION]);
        write(message);
    });
}

pub(crate) fn put_number(nest: &mut Attributes<'_>, kind: u16, value: u32) {
    nest.put(kind | NLA_F_NET_BYTEORDER, &value.to_be_bytes());
}

pub(crate) fn put_ip(nest: &mut Attributes<'_>, kind: u16, ip: IpAddr) {
    nest.nest(kind, |inner| inner.ip(address_kind(Family::of(ip)) | NLA_F_NET_BYTEORDER, ip));
}

pub(crate) fn put_port(nest: &mut Attributes<'_>, port: u16, protocol: Protocol) {
    nest.put(data::PORT | NLA_F_NET_BYTEORDER, &port.to_be_bytes());
    nest.put(data::PROTOCOL, &[protocol.number()]);
}

fn address_kind(family: Family) -> u16 {
    match family {
        Family::V4 => data::IPV4,
        Family::V6 => data::IPV6,
    }
}

pub(crate) fn parse_name(reply: &[u8]) -> Option<String> {
    text_of(attribute(reply.get(NETFILTER_HEADER..)?, top::NAME)?).map(String::from)
}

/// The attributes of each member in one reply.
pub(crate) fn listed(reply: &[u8]) -> impl Iterator<Item = &[u8]> {
    let members = reply.get(NETFILTER_HEADER..).and_then(|reply| attribute(reply, top::MEMBERS));
    attributes(members.unwrap_or_default()).map(|(_, member)| member)
}

pub(crate) fn parse_ip(nest: &[u8], kind: u16, family: Family) -> Option<IpAddr> {
    ip_of(attribute(attribute(nest, kind)?, address_kind(family))?, family)
}

pub(crate) fn parse_port(nest: &[u8]) -> Option<u16> {
    fixed(nest, data::PORT).map(u16::from_be_bytes)
}

pub(crate) fn parse_protocol(nest: &[u8]) -> Option<Protocol> {
    Protocol::from_number(fixed(nest, data::PROTOCOL).map(u8::from_be_bytes)?)
}
