//! What `shunt explain` is asked about.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use anyhow::Result;
use smol_str::SmolStr;

use super::service_name::ServiceName;
use crate::plan::explain::Target;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum TypedTarget {
    Address(SocketAddr),
    Ip(IpAddr),
    /// With the name or number of a port, if one was given.
    Service(ServiceName, Option<SmolStr>),
}

impl FromStr for TypedTarget {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<TypedTarget, &'static str> {
        let text = text.trim();
        if let Ok(ip) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
            return Ok(TypedTarget::Ip(ip.to_canonical()));
        }
        let (host, port) = text.rsplit_once(':').map_or((text, None), |it| (it.0, Some(it.1)));
        let is_numeric = |text: &str| text.chars().all(|it| it.is_ascii_digit() || it == '.');
        let is_port = |port: &str| port.parse::<u16>().is_ok_and(|port| port > 0);
        // A Service's name begins with a letter, or at least has one.
        let is_address = host.starts_with('[') || (is_numeric(host) && host.contains('.'));
        match (text.parse::<SocketAddr>(), text.split_once('/')) {
            (Ok(address), _) if address.port() > 0 => Ok(TypedTarget::Address(address)),
            (_, Some((address, _))) if address.parse::<SocketAddr>().is_ok() => {
                Err("give the protocol with --protocol")
            }
            _ if text.contains("://") => Err("give ADDRESS:PORT or NAME:PORT, without a scheme"),
            _ if host.contains(':') && !text.starts_with('[') => {
                Err("an IPv6 address with a port needs brackets, as in [fd00::1]:80")
            }
            _ if port.is_some_and(|port| (is_address || is_numeric(port)) && !is_port(port)) => {
                Err("the port is not from 1 to 65535")
            }
            _ if is_address && port.is_some() => {
                Err("what stands before the port is not an IP address")
            }
            _ if is_address => Err("it is not an IP address"),
            _ => Ok(TypedTarget::Service(host.parse()?, port.map(|it| it.to_lowercase().into()))),
        }
    }
}

impl TypedTarget {
    /// `namespace` is the value of `--namespace`.
    pub(super) fn resolve(&self, namespace: Option<&str>) -> Result<Target> {
        Ok(match self {
            TypedTarget::Address(address) => Target::Address(*address),
            TypedTarget::Ip(ip) => Target::Ip(*ip),
            TypedTarget::Service(name, None) => Target::Service(name.key(namespace)?),
            TypedTarget::Service(name, Some(port)) => {
                Target::ServicePort(name.key(namespace)?, port.clone())
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn an_address_is_never_taken_for_a_name(ip: IpAddr, port in 1u16..) {
            prop_assert_eq!(ip.to_string().parse(), Ok(TypedTarget::Ip(ip.to_canonical())));
            let address = SocketAddr::new(ip, port);
            prop_assert_eq!(address.to_string().parse(), Ok(TypedTarget::Address(address)));
        }

        #[test]
        fn a_name_that_is_taken_has_no_empty_part(text in r"[a1.:/\[\] é]{0,12}") {
            if let Ok(TypedTarget::Service(name, port)) = text.parse() {
                let mut parts = [Some(name.name), name.namespace, port].into_iter().flatten();
                prop_assert!(parts.all(|part| !part.is_empty()));
            }
        }
    }
}
