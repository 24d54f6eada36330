//! Probes the frontends and backends of an explanation, and says what the outcomes add up to.

use std::net::SocketAddr;

use anyhow::Result;
use itertools::Itertools;
use serde::Serialize;

use super::{Destination, Outcome, Sender};
use crate::net::Protocol;
use crate::plan::explain::{Answer, Verdict};
use crate::state::BackendName;

/// Together they stay well below the usual limits on open files and on the neighbour table.
const MAX_FRONTENDS: usize = 100;
const MAX_BACKENDS: usize = 400;
const DNS_PORT: u16 = 53;

#[derive(Serialize)]
pub(crate) struct Report {
    pub from: String,
    pub ok: bool,
    pub connections: Vec<Probed>,
    /// What the failures have in common, a sentence each.
    pub findings: Vec<String>,
    /// What was left out, or could not be told.
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub(crate) struct Probed {
    pub to: SocketAddr,
    pub protocol: Protocol,
    pub service: String,
    pub is_frontend: bool,
    /// For a frontend, the one that the connection was sent on to.
    pub backend: Option<SocketAddr>,
    #[serde(flatten)]
    pub name: BackendName,
    #[serde(flatten)]
    pub outcome: Outcome,
    pub failed: bool,
}

/// One connection to make.
#[derive(Clone, Copy)]
struct Wanted<'a> {
    answer: &'a Answer,
    address: SocketAddr,
    is_frontend: bool,
}

impl Report {
    pub(crate) fn of(sender: &Sender, answers: &[Answer]) -> Result<Report> {
        let mut notes = Vec::new();
        let wanted = choose(sender, answers, &mut notes);
        let dns = answers.iter().filter(|it| it.planned.port == DNS_PORT).map(|it| &it.service);
        let dns = dns.collect_vec();
        let destinations = wanted.iter().map(|Wanted { answer, address, .. }| Destination {
            address: *address,
            protocol: answer.planned.protocol,
            is_dns: dns.contains(&&answer.service),
        });
        let found = super::probe(sender, &destinations.collect_vec())?;
        notes.extend(found.untraced.map(|why| format!("cannot tell where packets ended: {why}")));

        // A UDP server may ignore what it does not understand. Its silence is a failure only if
        // others of the same port answer.
        let outcomes = wanted.iter().zip(&found.outcomes);
        let answering = outcomes.filter(|(_, (outcome, _))| *outcome == Outcome::Answered);
        let talkative = answering.map(|(it, _)| &it.answer.service).chain(dns).collect_vec();
        let connections = wanted.iter().zip(found.outcomes).map(|(wanted, (outcome, last))| {
            let Wanted { answer, address, is_frontend } = *wanted;
            let protocol = answer.planned.protocol;
            let backend = match is_frontend {
                true => last.filter(|it| answer.backends.contains(it)),
                false => Some(address),
            };
            let failed = match outcome {
                Outcome::Answered => false,
                Outcome::NoAnswer { .. } if protocol == Protocol::Udp => {
                    talkative.contains(&&answer.service)
                }
                _ => true,
            };
            let name = backend.and_then(|it| answer.names.get(&it)).cloned().unwrap_or_default();
            let service = answer.service.clone();
            Probed { to: address, protocol, service, is_frontend, backend, name, outcome, failed }
        });
        let connections = connections.collect_vec();
        let ignored = connections.iter().filter(|it| !it.failed && it.outcome != Outcome::Answered);
        notes.extend(ignored.map(|it| &it.service).unique().map(|service| {
            format!("silence proves nothing for {service}: a UDP server may ignore the probe")
        }));
        Ok(Report {
            from: sender.name.clone(),
            ok: !connections.is_empty() && connections.iter().all(|it| !it.failed),
            findings: dropped(&connections).chain(failing_backends(&connections)).collect(),
            connections,
            notes,
        })
    }
}

fn choose<'a>(sender: &Sender, answers: &'a [Answer], notes: &mut Vec<String>) -> Vec<Wanted<'a>> {
    let (mut frontends, mut backends) = (Vec::new(), Vec::new());
    for answer in answers {
        let planned = answer.planned;
        if planned.protocol == Protocol::Sctp {
            notes.push(format!("{planned} was not probed: only TCP and UDP are"));
            continue;
        }
        let wanted = |address, is_frontend| Wanted { answer, address, is_frontend };
        backends.extend(answer.backends.iter().map(|backend| wanted(*backend, false)));
        match answer.reachable_at {
            None => notes.push(format!("{planned} was not probed: no address has NodePorts")),
            Some(address) if is_shut_out(sender, answer, address) => notes.push(format!(
                "{planned} was not probed: {} is outside loadBalancerSourceRanges",
                sender.name
            )),
            Some(address) => frontends.push(wanted(address, true)),
        }
    }
    let backends = backends.into_iter().unique_by(|it| (&it.answer.service, it.address)).collect();
    let frontends = at_most(MAX_FRONTENDS, frontends, "frontends", notes);
    [frontends, at_most(MAX_BACKENDS, backends, "backends", notes)].concat()
}

/// The verdict was given for the node, without knowing which of its addresses it would use.
fn is_shut_out(sender: &Sender, answer: &Answer, address: SocketAddr) -> bool {
    let ranges = answer.allowed_sources.as_ref().filter(|_| answer.verdict == Verdict::Forward);
    ranges.is_some_and(|ranges| {
        let source = sender.within(|| Ok(sender.source_toward(address)?));
        source.is_ok_and(|source| !ranges.iter().any(|range| range.contains(&source)))
    })
}

/// At random, so that a second run tries others.
fn at_most<T>(most: usize, all: Vec<T>, what: &str, notes: &mut Vec<String>) -> Vec<T> {
    if all.len() > most {
        notes.push(format!("{most} of {} {what} were probed, chosen at random", all.len()));
    }
    let mut chosen = fastrand::choose_multiple(all.into_iter().enumerate(), most);
    chosen.sort_by_key(|(index, _)| *index);
    chosen.into_iter().map(|(_, item)| item).collect()
}

fn dropped(connections: &[Probed]) -> impl Iterator<Item = String> {
    let drops = connections.iter().filter_map(|it| match &it.outcome {
        Outcome::Dropped { by, .. } => Some(format!("{} by {by}", it.outcome)),
        _ => None,
    });
    let counted = drops.counts().into_iter().sorted();
    counted.map(|(how, count)| format!("{count} of {} connections: {how}", connections.len()))
}

fn failing_backends(connections: &[Probed]) -> impl Iterator<Item = String> {
    let backends = connections.iter().filter(|it| !it.is_frontend);
    let by_port = backends.into_group_map_by(|it| (&it.service, it.to.is_ipv6(), it.protocol));
    by_port.into_iter().sorted_by_key(|(port, _)| *port).flat_map(|((service, _, protocol), all)| {
        if all.iter().all(|it| it.outcome == Outcome::Refused) {
            let ports = all.iter().map(|it| it.to.port()).sorted().dedup().join(" or ");
            return vec![format!(
                "Every backend of {service} refuses port {ports}/{protocol}. Is that the right targetPort?"
            )];
        }
        let failed = all.iter().filter(|it| it.failed && !matches!(it.outcome, Outcome::Dropped { .. }));
        let by_outcome = failed.into_group_map_by(|it| it.outcome.to_string());
        let sentences = by_outcome.into_iter().map(|(outcome, failed)| {
            let (count, total) = (failed.len(), all.len());
            let names = failed.iter().take(3).map(|it| it.name.with_address(it.to).to_string());
            let names = names.chain((count > 3).then(|| "and more".into())).join(", ");
            format!("{count} of {total} backends of {service}: {outcome} from {names}")
        });
        sentences.sorted().collect()
    })
    .unique()
}
