//! Which flows were asked for.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use anyhow::{Result, ensure};
use ipnet::IpNet;

use super::node::Node;
use super::row::Row;
use crate::cli::service_name::ServiceName;
use crate::net::Protocol;
use crate::plan::ServicePortName;
use crate::traffic::FlowState;

#[derive(clap::Args)]
pub(super) struct FilterArgs {
    /// Only this Service: NAME, NAMESPACE/NAME or its DNS name
    service: Option<ServiceName>,
    /// Only this namespace
    #[arg(short, long)]
    namespace: Option<String>,
    /// Only from this address, ADDRESS:PORT or range
    #[arg(long, value_name = "ADDRESS")]
    client: Option<Addresses>,
    /// Only to this address, ADDRESS:PORT or range, or to the pod or node of this name
    #[arg(long, value_name = "ADDRESS|NAME")]
    backend: Option<Backends>,
    /// Only TCP, UDP or SCTP
    #[arg(long)]
    protocol: Option<Protocol>,
    /// Only in these states
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    state: Vec<FlowState>,
    /// Only those that have not ended, and are off the fast path in either direction
    #[arg(long)]
    slow: bool,
}

pub(super) struct Filter<'a> {
    options: &'a FilterArgs,
    /// Without a port.
    service: Option<ServicePortName>,
}

impl FilterArgs {
    pub(super) fn resolve(&self, node: &Node) -> Result<Filter<'_>> {
        let key = self.service.as_ref().map(|it| it.key(self.namespace.as_deref())).transpose()?;
        let service =
            key.as_ref().map(|it| ServicePortName::new(&it.namespace, &it.name, &"".into()));
        let filter = Filter { options: self, service };
        if let Some(key) = key {
            let exists = node.services().any(|it| filter.admits_service(it));
            ensure!(exists, "no Service {key} is proxied on this node");
        }
        Ok(filter)
    }
}

impl Filter<'_> {
    fn admits_service(&self, port: &ServicePortName) -> bool {
        match (&self.service, &self.options.namespace) {
            (Some(only), _) => (&port.namespace, &port.name) == (&only.namespace, &only.name),
            (None, Some(only)) => port.namespace.eq_ignore_ascii_case(only.trim()),
            (None, None) => true,
        }
    }

    /// By what conntrack says.
    pub(super) fn admits(&self, Row { flow, service, .. }: &Row) -> bool {
        let FilterArgs { client, backend, protocol, state, slow, .. } = self.options;
        let is_elsewhere =
            matches!(backend, Some(Backends::At(it)) if !it.hold(flow.backend.address()));
        self.admits_service(service)
            && client.is_none_or(|it| it.hold(flow.client))
            && !is_elsewhere
            && protocol.is_none_or(|it| it == flow.frontend.protocol)
            && (state.is_empty() || state.contains(&flow.state))
            && !(*slow && flow.has_ended())
    }

    /// Whether the proxy must be asked about every flow, and not only about those that are printed.
    pub(super) fn needs_details(&self) -> bool {
        self.options.slow || matches!(self.options.backend, Some(Backends::Named(_)))
    }

    /// By what the proxy says.
    pub(super) fn admits_details(&self, Row { name, path, .. }: &Row) -> bool {
        let is_named = match &self.options.backend {
            Some(Backends::Named(it)) => name.pod.iter().chain(&name.node).any(|own| own == it),
            _ => true,
        };
        is_named && !(self.options.slow && path.as_ref().is_some_and(|it| it.reason.is_none()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Addresses {
    range: IpNet,
    port: Option<u16>,
}

impl Addresses {
    fn hold(&self, address: SocketAddr) -> bool {
        self.range.contains(&address.ip()) && self.port.is_none_or(|it| it == address.port())
    }
}

impl FromStr for Addresses {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Addresses, &'static str> {
        let text = text.trim();
        let one = |ip: IpAddr, port| Addresses { range: ip.to_canonical().into(), port };
        (text.parse().map(|range| Addresses { range, port: None }).ok())
            .or_else(|| text.parse().map(|it: SocketAddr| one(it.ip(), Some(it.port()))).ok())
            .or_else(|| text.trim_matches(['[', ']']).parse().map(|ip| one(ip, None)).ok())
            .ok_or("give an IP address, ADDRESS:PORT, or a range as in 10.244.1.0/24")
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Backends {
    At(Addresses),
    Named(String),
}

impl FromStr for Backends {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Backends, &'static str> {
        let is_name = text.contains(char::is_alphabetic) && !text.contains([':', '/']);
        if is_name {
            Ok(Backends::Named(text.trim().to_lowercase()))
        } else {
            text.parse().map(Backends::At)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_taken_in_any_form_and_a_slip_is_not_taken_for_a_name() {
        for (text, inside, outside) in [
            (" 10.0.0.1\r\n", "10.0.0.1:5", "10.0.0.2:5"),
            ("10.0.0.1:5", "10.0.0.1:5", "10.0.0.1:6"),
            ("10.0.0.9/24", "10.0.0.1:5", "10.0.1.1:5"),
            ("::ffff:10.0.0.1", "10.0.0.1:5", "[fd00::1]:5"),
            ("[FD00::1]", "[fd00::1]:5", "[fd00::2]:5"),
            ("[fd00::1]:5", "[fd00::1]:5", "[fd00::1]:6"),
        ] {
            let Ok(Backends::At(addresses)) = text.parse() else { panic!("{text}") };
            let held = [inside, outside].map(|it| addresses.hold(it.parse().unwrap()));
            assert_eq!(held, [true, false], "{text}");
        }
        assert_eq!(" Web-0 ".parse(), Ok(Backends::Named("web-0".into())));
        for text in ["", "10.0.0.256", "10.0.0.1/33", "fd00:::1", "10.0.0.1:http"] {
            assert!(text.parse::<Backends>().is_err(), "{text}");
        }
    }
}
