//! Follows chosen connections through netfilter, with nftables' trace.
//!
//! A table of its own switches the trace on for their packets. That table also has empty chains,
//! the checkpoints, which report each packet that gets so far.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result};
use itertools::Itertools;
use smol_str::{SmolStr, format_smolstr};

use super::edit::{Edit, Edits};
pub(crate) use super::model::HookPoint;
use super::model::{
    Address, Chain, Data, DataType, Element, Expr, Field, Hook, PackedFields, Rule, Set, Statement,
};
pub(crate) use super::wire::NftChain;
use super::wire::{NftRule, NftSocket, TraceMessage, TraceVerdict, Transaction};
use crate::kernel::conntrack::ConntrackTuple;
use crate::kernel::netlink::Socket;
use crate::net::Family;

const CONNECTIONS: SmolStr = SmolStr::new_static("connections");
/// Conntrack has looked the packet up by then, so a reply is known for one.
const AFTER_CONNTRACK: i32 = libc::NF_IP_PRI_CONNTRACK + 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Checkpoint {
    pub hook: HookPoint,
    pub priority: i32,
}

impl Checkpoint {
    const FIRST: i32 = i32::MIN + 1;
    const LAST: i32 = i32::MAX - 1;
    /// A packet that gets here is handed to a socket of the node.
    pub(crate) const DELIVERED: Checkpoint =
        Checkpoint { hook: HookPoint::Input, priority: Checkpoint::LAST };
    /// A packet that gets here is handed to a link.
    pub(crate) const SENT: Checkpoint =
        Checkpoint { hook: HookPoint::Postrouting, priority: Checkpoint::LAST };
    /// Shows a packet's new destination while it still has its id, which a bridge then changes.
    const TRANSLATED: Checkpoint =
        Checkpoint { hook: HookPoint::Prerouting, priority: Checkpoint::LAST };

    fn name(self) -> SmolStr {
        format_smolstr!("{}_{}", self.hook.name(), self.priority)
    }
}

pub(crate) struct TraceEvent {
    /// The same for each event of one packet.
    pub packet: u32,
    /// The packet's addresses at this point. Only the first event of a base chain has them.
    pub tuple: Option<ConntrackTuple>,
    pub step: Step,
}

pub(crate) enum Step {
    /// With the index of the link by which the packet is to leave.
    Passed(Checkpoint, Option<u32>),
    /// Dropped or queued by the rule with this handle, or else by the chain's policy.
    Stopped(NftChain, Option<u64>),
    WentOn,
}

/// The kernel removes its table when it is dropped, however the process ends.
pub(crate) struct Tracer {
    _owner: NftSocket,
    events: Socket,
    table: &'static str,
    checkpoints: Vec<(SmolStr, Checkpoint)>,
}

impl Tracer {
    /// Traces both directions of `connections`, whose source addresses and ports must be their
    /// own. Each hook has a checkpoint at its start, besides those of `more`.
    pub(crate) fn start(connections: &[ConntrackTuple], more: &[Checkpoint]) -> Result<Tracer> {
        let mut owner = NftSocket::open().context("cannot use nftables")?;
        let events = Socket::open(netlink_sys::protocols::NETLINK_NETFILTER)?;
        events.join_group(libc::NFNLGRP_NFTRACE as u32)?;
        // Several commands may trace at once, each from a process that soon ends.
        let table = &*format!("shunt-probe-{:08x}", fastrand::u32(..)).leak();

        let starts = HookPoint::ALL.map(|hook| Checkpoint { hook, priority: Checkpoint::FIRST });
        let tracked = HookPoint::DNAT.map(|hook| Checkpoint { hook, priority: AFTER_CONNTRACK });
        let ends = [Checkpoint::TRANSLATED, Checkpoint::DELIVERED, Checkpoint::SENT];
        let checkpoints = [&starts[..], &tracked, &ends, more].concat().into_iter();
        let checkpoints = checkpoints.map(|it| (it.name(), it)).unique_by(|it| it.0.clone());
        let checkpoints = checkpoints.collect_vec();

        let key = vec![Field::Address, Field::Address, Field::Protocol, Field::Port];
        let set = Set { name: CONNECTIONS, key, data: DataType::None, dynamic_size: None };
        let mut transaction = Transaction::on(table);
        let by_family = connections.iter().map(|it| (Family::of(it.ends[0].ip()), element(it)));
        for (family, elements) in by_family.into_group_map() {
            transaction.add_owned_table(family);
            transaction.push(family, Edit::AddSet(&set));
            transaction.push(family, Edit::AddElements(&set, &elements));
            for chain in checkpoints.iter().map(|(_, checkpoint)| chain(*checkpoint)) {
                transaction.push(family, Edit::AddChain(&chain));
                transaction.push(family, Edit::AddRules(&chain));
            }
        }
        owner.commit(transaction)?;
        Ok(Tracer { _owner: owner, events, table, checkpoints })
    }

    /// Visits the events that have come, other programs' too. False if some were lost.
    pub(crate) fn read(&mut self, mut visit: impl FnMut(TraceEvent)) -> io::Result<bool> {
        self.events.drain(|payload| {
            let Some(message) = TraceMessage::read(payload) else { return };
            let TraceMessage { packet, tuple, chain, verdict, out_link } = message;
            let is_ours = chain.table == self.table;
            let checkpoint = self.checkpoints.iter().find(|it| is_ours && it.0 == chain.name);
            let step = match (verdict, checkpoint) {
                // A chain reports more than once, and names the link only the first time.
                (_, Some((_, point))) if tuple.is_some() => Step::Passed(*point, out_link),
                (TraceVerdict::StoppedByRule(handle), _) => Step::Stopped(chain, Some(handle)),
                (TraceVerdict::StoppedByPolicy, _) => Step::Stopped(chain, None),
                (TraceVerdict::WentOn, _) => Step::WentOn,
            };
            visit(TraceEvent { packet, tuple, step });
        })
    }
}

/// Readable when there are events.
impl AsFd for Tracer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

/// `None` if the rule has gone since.
pub(crate) fn find_rule(chain: &NftChain, handle: u64) -> io::Result<Option<NftRule>> {
    NftSocket::open()?.rule(chain, handle)
}

fn element(connection: &ConntrackTuple) -> Element {
    let [source, destination]: [SocketAddr; 2] = connection.ends;
    let addresses = PackedFields::EMPTY.address(source.ip()).address(destination.ip());
    Element { key: addresses.protocol(connection.protocol).port(source.port()), data: Data::None }
}

fn chain(checkpoint: Checkpoint) -> Chain {
    let Checkpoint { hook, priority } = checkpoint;
    let key = |address: fn(Address) -> Expr, port| {
        let [source, destination] = [Address::Source, Address::Destination].map(address);
        Expr::Concat(vec![source, destination, Expr::Protocol, port])
    };
    let key = match priority {
        _ if !HookPoint::DNAT.contains(&hook) => None,
        Checkpoint::FIRST => Some(key(Expr::Header, Expr::SourcePort)),
        AFTER_CONNTRACK => Some(key(Expr::Original, Expr::OriginalSourcePort)),
        _ => None,
    };
    let rule = key.map(|key| Rule(vec![Statement::In(key, CONNECTIONS), Statement::Trace]));
    let hook = Some(Hook { point: hook, priority, is_nat: false });
    Chain { name: checkpoint.name(), hook, rules: Vec::from_iter(rule) }
}
