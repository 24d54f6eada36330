//! A host's connection tracking table.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};

use crate::{Family, Host, Pair, Protocol, patience, within};

/// One entry of the table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tracked {
    pub client: SocketAddr,
    /// What the client connected to, before any translation.
    pub target: SocketAddr,
    /// Where the connection went, after it.
    pub server: SocketAddr,
    /// A TCP state such as `ESTABLISHED`. For UDP, `REPLIED` or `UNREPLIED`.
    pub state: String,
    /// Until the entry expires.
    pub seconds: u64,
}

impl Tracked {
    fn parse(line: &str) -> Option<Tracked> {
        let field = |name: &str| line.split(' ').find_map(|word| word.strip_prefix(name));
        let end = |address, port| {
            Some(SocketAddr::new(field(address)?.parse().ok()?, field(port)?.parse().ok()?))
        };
        let mut words = line.split_whitespace().skip(2);
        let seconds = words.next()?.parse().ok()?;
        let state = match words.next()? {
            state if !state.contains('=') => state,
            _ if line.contains("[UNREPLIED]") => "UNREPLIED",
            _ => "REPLIED",
        };
        let (client, target) = (end("src=", "sport=")?, end("dst=", "dport=")?);
        let reply = |name: &str| line.rsplit(' ').find_map(|word| word.strip_prefix(name));
        let server = SocketAddr::new(reply("src=")?.parse().ok()?, reply("sport=")?.parse().ok()?);
        Some(Tracked { client, target, server, state: state.into(), seconds })
    }
}

impl Host {
    pub fn tracked(&self, family: Family, protocol: Protocol) -> Result<Vec<Tracked>> {
        let query = format!("conntrack --dump -f {family} -p {protocol}").to_lowercase();
        let parse = |line| Tracked::parse(line).with_context(|| format!("cannot read `{line}`"));
        self.inspect(&query)?.lines().map(parse).collect()
    }

    /// Each of `pairs` is tracked in `state`, with at least `seconds` to live.
    pub fn keeps(&self, pairs: &[Pair], state: &str, seconds: u64) -> Result<()> {
        let first = pairs.first().context("no connection to look for")?;
        // A delayed acknowledgement may still be to come.
        within(patience() / 5, || {
            let table = self.tracked(Family::of(first.client().ip()), first.protocol())?;
            pairs.iter().try_for_each(|pair| {
                // A connection to another address may have had the same source port.
                let target =
                    pair.socket(crate::End::Client).peer_addr().ok().and_then(|it| it.as_socket());
                let entries = table.iter().filter(|it| it.client == pair.client());
                let entry = entries.max_by_key(|it| Some(it.target) == target);
                let entry = entry.with_context(|| format!("conntrack does not know {pair}"))?;
                ensure!(
                    entry.state == state && entry.seconds >= seconds,
                    "{pair} should be {state} for {seconds} s or more, but is {} for {} s",
                    entry.state,
                    entry.seconds
                );
                Ok(())
            })
        })
    }

    /// Sets `nf_conntrack_NAME`, as in `tcp_timeout_close`.
    pub fn set_conntrack_timeout(&self, name: &str, seconds: u64) -> Result<()> {
        self.set_sysctl(&format!("net/netfilter/nf_conntrack_{name}"), &seconds.to_string())
    }
}
