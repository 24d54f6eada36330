//! Virtual servers and their destinations, over generic netlink (`linux/ip_vs.h`).

use std::io;
use std::time::Duration;

use netlink_packet_core::NLM_F_DUMP;
use netlink_sys::protocols::NETLINK_GENERIC;
use smol_str::SmolStr;

use crate::dataplane::ipvs::state::{BaseObject, REPLY_MARK, ServerOptions};
use crate::kernel::netlink::wire::{address_family, family_of, fixed, ip_of, text_of};
use crate::kernel::netlink::{Attributes, Batch, GENERIC_HEADER, Socket, attribute};
use crate::net::{Family, Protocol};
use crate::plan::{Backend, Frontend};

#[derive(Clone, Copy)]
pub(super) enum Command {
    NewServer = 1,
    SetServer = 2,
    DeleteServer = 3,
    GetServers = 4,
    NewDestination = 5,
    SetDestination = 6,
    DeleteDestination = 7,
    GetDestinations = 8,
    SetTimeouts = 12,
}

const SERVER: u16 = 1;
const DESTINATION: u16 = 2;
/// For TCP, TCP after a FIN, and UDP.
const TIMEOUTS: [u16; 3] = [4, 5, 6];

mod server {
    pub const FAMILY: u16 = 1;
    pub const PROTOCOL: u16 = 2;
    pub const ADDRESS: u16 = 3;
    pub const PORT: u16 = 4;
    pub const MARK: u16 = 5;
    pub const SCHEDULER: u16 = 6;
    pub const FLAGS: u16 = 7;
    pub const TIMEOUT: u16 = 8;
    pub const NETMASK: u16 = 9;
}

mod destination {
    pub const ADDRESS: u16 = 1;
    pub const PORT: u16 = 2;
    pub const METHOD: u16 = 3;
    pub const WEIGHT: u16 = 4;
    pub const UPPER_THRESHOLD: u16 = 5;
    pub const LOWER_THRESHOLD: u16 = 6;
    pub const ACTIVE: u16 = 7;
    pub const INACTIVE: u16 = 8;
    pub const METHOD_NAT: u32 = 0;
    pub const METHOD_DIRECT: u32 = 3;
}

/// A destination as the kernel lists it.
#[derive(Debug, PartialEq)]
pub(in crate::dataplane::ipvs) struct Destination {
    pub backend: Backend,
    pub weight: u32,
    pub is_nat: bool,
    pub has_connections: bool,
}

pub(super) struct Servers {
    pub socket: Socket,
    /// The generic netlink family id of IPVS, which can differ from boot to boot.
    family: u16,
    /// For the server of [`REPLY_MARK`]. With one destination, any that the kernel has will do.
    pub scheduler: SmolStr,
}

impl Servers {
    /// `None` while the ip_vs module is not loaded.
    pub(super) fn open() -> io::Result<Option<Servers>> {
        let mut socket = Socket::open(NETLINK_GENERIC)?;
        let family = socket.generic_family("IPVS")?;
        Ok(family.map(|family| Servers { socket, family, scheduler: "rr".into() }))
    }

    /// `options` go with a server that is added or set.
    pub(super) fn push_server(
        &self,
        batch: &mut Batch,
        command: Command,
        server: &Frontend,
        options: Option<&ServerOptions>,
    ) {
        self.push(batch, command, 0, |message| put_server(message, server, options));
    }

    pub(super) fn push_destination(
        &self,
        batch: &mut Batch,
        command: Command,
        server: &Frontend,
        backend: &Backend,
        weight: u32,
    ) {
        self.push(batch, command, 0, |message| {
            put_server(message, server, None);
            put_destination(message, backend, destination::METHOD_NAT, weight);
        });
    }

    /// A command for the server of [`REPLY_MARK`], or for its destination.
    pub(super) fn push_for_replies(&self, batch: &mut Batch, command: Command, family: Family) {
        let ip = family.loopback();
        self.push(batch, command, 0, |message| {
            put_reply_server(message, family, &self.scheduler);
            put_destination(message, &Backend { ip, port: 0 }, destination::METHOD_DIRECT, 1);
        });
    }

    /// Those of [`BaseObject::for_replies`] that exist.
    pub(super) fn reply_objects(&mut self) -> io::Result<Vec<BaseObject>> {
        let mut found = Vec::new();
        for family in Family::ALL {
            let [server, destination] = BaseObject::for_replies(family);
            let (mut get, mut list) = (Batch::default(), Batch::default());
            self.push(&mut get, Command::GetServers, 0, |it| {
                put_reply_server(it, family, &self.scheduler)
            });
            self.push(&mut list, Command::GetDestinations, NLM_F_DUMP, |message| {
                put_reply_server(message, family, &self.scheduler);
            });
            match self.socket.query(&get, |_, _| found.push(server)) {
                Ok(()) => self.socket.query(&list, |_, _| found.push(destination))?,
                Err(error)
                    if matches!(error.raw_os_error(), Some(libc::ESRCH | libc::EAFNOSUPPORT)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(found)
    }

    /// The servers of every owner, except those that match by firewall mark.
    pub(super) fn list(&mut self) -> io::Result<Vec<(Frontend, ServerOptions)>> {
        let mut request = Batch::default();
        self.push(&mut request, Command::GetServers, NLM_F_DUMP, |_| {});
        let mut servers = Vec::new();
        self.socket.query(&request, |_, reply| servers.extend(parse_server(reply)))?;
        Ok(servers)
    }

    /// Empty for a server that does not exist.
    pub(super) fn destinations(&mut self, server: &Frontend) -> io::Result<Vec<Destination>> {
        let mut request = Batch::default();
        self.push(&mut request, Command::GetDestinations, NLM_F_DUMP, |message| {
            put_server(message, server, None);
        });
        let mut found = Vec::new();
        let family = server.family();
        self.socket.query(&request, |_, reply| found.extend(parse_destination(reply, family)))?;
        Ok(found)
    }

    pub(super) fn has_scheduler(&mut self, scheduler: &str) -> io::Result<bool> {
        Ok(self.refusal_of_invalid_server(scheduler)? != Some(libc::ENOENT))
    }

    pub(super) fn has_ipv6(&mut self) -> io::Result<bool> {
        Ok(self.refusal_of_invalid_server("none")? != Some(libc::EAFNOSUPPORT))
    }

    /// Tries to add an IPv6 server with an invalid netmask, so nothing is written. The kernel checks
    /// the family and the scheduler before the netmask, so its error tells whether they exist.
    fn refusal_of_invalid_server(&mut self, scheduler: &str) -> io::Result<Option<i32>> {
        let nowhere = Frontend::node_port(Family::V6, 1, Protocol::Tcp);
        let options =
            ServerOptions { scheduler: scheduler.into(), flags: 0, timeout: 0, netmask: 0 };
        let mut request = Batch::default();
        self.push_server(&mut request, Command::NewServer, &nowhere, Some(&options));
        Ok(self.socket.execute(&request)?.pop().and_then(|refusal| refusal.error.raw_os_error()))
    }

    /// A zero keeps the kernel's value.
    pub(super) fn set_timeouts(&mut self, timeouts: [Duration; 3]) -> io::Result<()> {
        let mut request = Batch::default();
        self.push(&mut request, Command::SetTimeouts, 0, |message| {
            for (kind, timeout) in TIMEOUTS.into_iter().zip(timeouts) {
                let seconds = u32::try_from(timeout.as_secs()).unwrap_or(u32::MAX);
                message.put(kind, &seconds.to_ne_bytes());
            }
        });
        self.socket.execute(&request)?.pop().map_or(Ok(()), |refusal| Err(refusal.error))
    }

    fn push(
        &self,
        batch: &mut Batch,
        command: Command,
        flags: u16,
        write: impl FnOnce(&mut Attributes<'_>),
    ) {
        batch.push(self.family, flags, &[command as u8, 1, 0, 0], write);
    }
}

fn put_server(message: &mut Attributes<'_>, frontend: &Frontend, options: Option<&ServerOptions>) {
    message.nest(SERVER, |nest| {
        nest.put(server::FAMILY, &u16::from(address_family(frontend.family())).to_ne_bytes());
        nest.put(server::PROTOCOL, &u16::from(frontend.protocol.number()).to_ne_bytes());
        nest.ip(server::ADDRESS, frontend.ip);
        nest.put(server::PORT, &frontend.port.to_be_bytes());
        if let Some(options) = options {
            put_options(nest, options);
        }
    });
}

fn put_reply_server(message: &mut Attributes<'_>, family: Family, scheduler: &SmolStr) {
    message.nest(SERVER, |nest| {
        nest.put(server::FAMILY, &u16::from(address_family(family)).to_ne_bytes());
        nest.put(server::MARK, &REPLY_MARK.to_ne_bytes());
        let (scheduler, netmask) = (scheduler.clone(), ServerOptions::one_client(family));
        put_options(nest, &ServerOptions { scheduler, flags: 0, timeout: 0, netmask });
    });
}

fn put_options(nest: &mut Attributes<'_>, options: &ServerOptions) {
    nest.text(server::SCHEDULER, &options.scheduler);
    let flags_and_mask = [options.flags, u32::MAX].map(u32::to_ne_bytes);
    nest.put(server::FLAGS, flags_and_mask.as_flattened());
    nest.put(server::TIMEOUT, &options.timeout.to_ne_bytes());
    nest.put(server::NETMASK, &options.netmask.to_ne_bytes());
}

fn put_destination(message: &mut Attributes<'_>, backend: &Backend, method: u32, weight: u32) {
    message.nest(DESTINATION, |nest| {
        nest.ip(destination::ADDRESS, backend.ip);
        nest.put(destination::PORT, &backend.port.to_be_bytes());
        nest.put(destination::METHOD, &method.to_ne_bytes());
        nest.put(destination::WEIGHT, &weight.to_ne_bytes());
        nest.put(destination::UPPER_THRESHOLD, &[0; 4]);
        nest.put(destination::LOWER_THRESHOLD, &[0; 4]);
    });
}

fn parse_server(reply: &[u8]) -> Option<(Frontend, ServerOptions)> {
    let nest = attribute(reply.get(GENERIC_HEADER..)?, SERVER)?;
    let small = |kind| u8::try_from(u16::from_ne_bytes(fixed(nest, kind)?)).ok();
    let number = |kind| fixed(nest, kind).map(u32::from_ne_bytes);
    let frontend = Frontend {
        ip: ip_of(attribute(nest, server::ADDRESS)?, family_of(small(server::FAMILY)?)?)?,
        port: u16::from_be_bytes(fixed(nest, server::PORT)?),
        protocol: Protocol::from_number(small(server::PROTOCOL)?)?,
    };
    let options = ServerOptions {
        scheduler: text_of(attribute(nest, server::SCHEDULER)?)?.into(),
        flags: number(server::FLAGS)? & !ServerOptions::HASHED,
        timeout: number(server::TIMEOUT)?,
        netmask: number(server::NETMASK)?,
    };
    Some((frontend, options))
}

fn parse_destination(reply: &[u8], family: Family) -> Option<Destination> {
    let nest = attribute(reply.get(GENERIC_HEADER..)?, DESTINATION)?;
    let number = |kind| fixed(nest, kind).map(u32::from_ne_bytes);
    Some(Destination {
        backend: Backend {
            ip: ip_of(attribute(nest, destination::ADDRESS)?, family)?,
            port: u16::from_be_bytes(fixed(nest, destination::PORT)?),
        },
        weight: number(destination::WEIGHT)?,
        is_nat: number(destination::METHOD)? == destination::METHOD_NAT,
        has_connections: number(destination::ACTIVE)? > 0 || number(destination::INACTIVE)? > 0,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::kernel::netlink::wire::tests::{any_reply, payload};

    #[test]
    fn a_flag_that_the_kernel_adds_is_no_difference() {
        let server =
            Frontend { ip: "fd00::1".parse().unwrap(), port: 80, protocol: Protocol::Sctp };
        let wanted = ServerOptions {
            scheduler: "rr".into(),
            flags: ServerOptions::PERSISTENT,
            timeout: 9,
            netmask: 128,
        };
        let listed =
            ServerOptions { flags: wanted.flags | ServerOptions::HASHED, ..wanted.clone() };
        let reply = payload(&[0; 4], |message| put_server(message, &server, Some(&listed)));
        assert_eq!(parse_server(&reply), Some((server, wanted)));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn no_reply_yields_the_hashed_flag_or_a_mixed_family(reply in any_reply(GENERIC_HEADER)) {
            prop_assert!(parse_server(&reply).is_none_or(|(_, it)| it.flags & ServerOptions::HASHED == 0));
            for family in Family::ALL {
                let found = parse_destination(&reply, family);
                prop_assert!(found.is_none_or(|found| family.holds(found.backend.ip)));
            }
        }
    }
}
