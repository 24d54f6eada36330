//! `shunt flows`.

mod filter;
mod node;
mod reasons;
mod row;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, poll};
use serde::Serialize;

use self::filter::{Filter, FilterArgs};
use self::node::{FLOWS_A_QUERY, Node};
use self::row::Row;
use super::columns::{Column, Columns};
use super::output::{self, Output};
use crate::config::Mode;
use crate::traffic::{self, FlowWatch};

const EXAMPLES: &str = "\
Examples:
  shunt flows web -n shop
  shunt flows --slow --protocol tcp
  shunt flows --client 10.244.1.0/24 --backend web-6d4b9-x7k2p
  shunt flows --follow --state refused,unanswered -o json";

const USUAL_LIMIT: u32 = 100;
/// The command holds twice as many rows, and its memory counts against the proxy's pod.
const HIGHEST_LIMIT: i64 = 50_000;
const FOLLOW_PERIOD_MILLISECONDS: u8 = 100;

/// List this node's connections to Services, and say why any is off the fast path
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct FlowsArgs {
    #[command(flatten)]
    filter: FilterArgs,
    /// Print at most so many [default: 100, and with --follow no limit]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=HIGHEST_LIMIT))]
    limit: Option<u32>,
    /// From now on, print a line whenever one starts, opens, fails or ends
    #[arg(short, long, conflicts_with = "slow")]
    follow: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Listing {
    mode: Mode,
    /// How many passed the filters, whether or not the limit let them through.
    matched: usize,
    flows: Vec<Row>,
    /// What each of the flows' reasons means.
    reasons: BTreeMap<String, &'static str>,
}

pub(super) fn run(options: &FlowsArgs) -> Result<bool> {
    let mut node = Node::ask()?;
    let filter = options.filter.resolve(&node)?;
    if options.follow {
        follow(&mut node, &filter, options)?;
    } else {
        let listing = list(&mut node, &filter, options.limit.unwrap_or(USUAL_LIMIT) as usize)?;
        options.output.print(&listing, |out| listing.write(out))?;
    }
    Ok(true)
}

fn list(node: &mut Node, filter: &Filter<'_>, limit: usize) -> Result<Listing> {
    let (mut flows, mut matched) = (Vec::<Row>::new(), 0);
    let keep_first = |flows: &mut Vec<Row>| {
        flows.sort_by_key(|it| (it.flow.has_ended(), it.flow.age.unwrap_or(Duration::MAX)));
        flows.truncate(limit);
    };
    let mut take = |node: &mut Node, mut batch: Vec<Row>| {
        if filter.needs_details() {
            node.describe(&mut batch)?;
            batch.retain(|row| filter.admits_details(row));
        }
        matched += batch.len();
        flows.append(&mut batch);
        if flows.len() > 2 * limit {
            keep_first(&mut flows);
        }
        anyhow::Ok(())
    };
    let (mut batch, mut taken) = (Vec::new(), Ok(()));
    let listed = traffic::each_flow(|flow| {
        batch.extend(node.row(flow).filter(|row| taken.is_ok() && filter.admits(row)));
        if batch.len() == FLOWS_A_QUERY {
            taken = take(node, std::mem::take(&mut batch));
        }
    });
    listed.context("cannot list conntrack entries")?;
    taken.and_then(|()| take(node, batch))?;
    keep_first(&mut flows);
    if !filter.needs_details() {
        node.describe(&mut flows)?;
    }
    let reasons = flows.iter().filter_map(|it| it.path.as_ref()?.reason.clone());
    let reasons = reasons.filter_map(|it| Some((it.clone(), reasons::meaning(&it)?))).collect();
    Ok(Listing { mode: node.mode(), matched, flows, reasons })
}

impl Listing {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let Listing { mode, matched, flows, reasons } = self;
        let path = (*mode == Mode::Ebpf).then_some(Column::text("FAST PATH"));
        let mut columns = Columns(Row::COLUMNS.into_iter().chain(path).collect());
        flows.iter().for_each(|row| columns.widen_for(&row.cells()));
        writeln!(out, "{}", columns.heading())?;
        flows.iter().try_for_each(|row| writeln!(out, "{}", columns.line(&row.cells())))?;
        if *matched > flows.len() {
            writeln!(out, "These are {} of {matched}; see --limit and the filters.", flows.len())?;
        }
        if *mode != Mode::Ebpf {
            return writeln!(out, "{mode} mode has no fast path.");
        }
        reasons.iter().try_for_each(|(reason, meaning)| writeln!(out, "{reason}: {meaning}"))
    }
}

/// JSON comes as one object on each line.
fn follow(node: &mut Node, filter: &Filter<'_>, options: &FlowsArgs) -> Result<()> {
    let mut watch = FlowWatch::open(node.mark()).context("cannot listen to conntrack")?;
    let mut left = options.limit.map_or(usize::MAX, |it| it as usize);
    let mut columns = Columns(Row::COLUMNS.into());
    let mut heading = String::new();
    while left > 0 && has_reader_after_pause() {
        let (flows, has_losses) = watch.changes().context("cannot read conntrack's events")?;
        if has_losses {
            output::complain("warning: changes came too fast, and some are missing");
        }
        node.refresh_for(&flows);
        let rows = flows.into_iter().filter_map(|flow| node.row(flow));
        let mut rows = Vec::from_iter(rows.filter(|row| filter.admits(row)));
        // The proxy may be restarting, while the connections go on.
        let _ = node.name(&mut rows);
        rows.retain(|row| filter.admits_details(row));
        rows.truncate(left);
        left -= rows.len();
        output::print(|out| {
            if options.output.is_json() {
                return rows.iter().try_for_each(|row| writeln!(out, "{}", serde_json::json!(row)));
            }
            rows.iter().for_each(|row| columns.widen_for(&row.cells()));
            if std::mem::replace(&mut heading, columns.heading()) != heading {
                writeln!(out, "{heading}")?;
            }
            rows.iter().try_for_each(|row| writeln!(out, "{}", columns.line(&row.cells())))
        })?;
    }
    Ok(())
}

/// False once the output's pipe is closed, as in `shunt flows --follow | head`.
fn has_reader_after_pause() -> bool {
    let out = io::stdout();
    poll(&mut [PollFd::new(out.as_fd(), PollFlags::empty())], FOLLOW_PERIOD_MILLISECONDS) != Ok(1)
}
