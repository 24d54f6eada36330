//! A report as rows, in the order that was asked for.

use std::cmp::Reverse;
use std::net::SocketAddr;

use clap::ValueEnum;
use itertools::Itertools;

use super::Scope;
use crate::cli::columns::{Column, Columns, or_dash, rounded};
use crate::cli::traffic::{PortReport, TrafficReport, attempts, main_failure, percent};
use crate::plan::ServicePortName;
use crate::traffic::{Failure, Figures};

const SERVICE: [Column; 2] = [Column::text("SERVICE"), Column::text("PORT").dispensable(4)];
const BACKEND: [Column; 4] = [
    Column::text("BACKEND"),
    Column::text("POD").dispensable(2),
    Column::text("NODE").dispensable(6),
    Column::text("PORT").dispensable(8),
];
const FIGURES: [Column; 6] = [
    Column::number("CONN/S"),
    Column::number("OPEN"),
    Column::number("FAILED").dispensable(7),
    Column::number("FAIL%").dispensable(1),
    Column::number("BYTES/S").dispensable(3),
    Column::text("WHY").dispensable(5),
];

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(super) enum Order {
    Connections,
    Open,
    Failures,
    Bytes,
    Name,
}

impl Order {
    pub(super) fn next(self) -> Order {
        let all = Order::value_variants();
        all[(self as usize + 1) % all.len()]
    }

    fn rank(self, Figures { open, recent, .. }: &Figures) -> [u64; 2] {
        match self {
            Order::Connections => [recent.connections, *open],
            Order::Open => [*open, recent.connections],
            Order::Failures => [recent.failed.sum(), recent.connections],
            Order::Bytes => [recent.sent.bytes.saturating_add(recent.received.bytes), *open],
            Order::Name => [0; 2],
        }
    }
}

/// The same from one report to the next.
pub(super) type RowId = (ServicePortName, Option<SocketAddr>);

pub(super) struct Row {
    pub id: RowId,
    pub cells: Vec<String>,
    pub is_failing: bool,
    rank: [u64; 2],
}

pub(super) struct Table {
    pub title: String,
    pub columns: Columns,
    pub rows: Vec<Row>,
    pub notes: Vec<String>,
}

impl Table {
    pub(super) fn of(report: &TrafficReport, scope: &Scope, order: Order) -> Table {
        let seconds = report.window_seconds.max(1.0);
        let row = |id, names: Vec<String>, figures: &Figures, is_failing, is_ejected| Row {
            id,
            cells: names.into_iter().chain(cells(figures, is_ejected, seconds)).collect(),
            is_failing,
            rank: order.rank(figures),
        };
        let (mut rows, mut notes) = (Vec::new(), Vec::new());
        for port @ PortReport { service, figures, backends, ejected, findings } in &report.ports {
            notes.extend(ejected.iter().map(|it| {
                let backend = it.name.with_address(it.address);
                format!("{service}: {backend} is ejected, since {}", it.reason)
            }));
            let port_name = || or_dash(Some(&service.port));
            if let Scope::Services { .. } = scope {
                let names = vec![format!("{}/{}", service.namespace, service.name), port_name()];
                rows.push(row((service.clone(), None), names, figures, port.is_failing(), false));
                continue;
            }
            rows.extend(backends.iter().map(|it| {
                let [pod, node] = [&it.name.pod, &it.name.node].map(|it| or_dash(it.as_ref()));
                let names = vec![it.address.to_string(), pod, node, port_name()];
                let id = (service.clone(), Some(it.address));
                let is_ejected = ejected.iter().any(|out| out.address == it.address);
                row(id, names, &it.figures, it.is_failing(), is_ejected)
            }));
            notes.extend(findings.iter().map(|finding| match report.ports.len() {
                1 => finding.clone(),
                _ => format!("{}: {finding}", service.port),
            }));
        }
        rows.sort_by(|a, b| (Reverse(a.rank), &a.id).cmp(&(Reverse(b.rank), &b.id)));

        let (subject, names, none) = match scope {
            Scope::Services { .. } => {
                ("Services".into(), &SERVICE[..], "No Service has traffic now.")
            }
            Scope::Backends { service, .. } => {
                (format!("Backends of {service}"), &BACKEND[..], "It has no usable endpoint.")
            }
        };
        let mut columns = Columns([names, &FIGURES].concat());
        rows.iter().for_each(|row| columns.widen_for(&row.cells));
        let first = report.sampling_note().into_iter().chain(rows.is_empty().then_some(none));
        let notes = first.map_into().chain(notes).collect();
        let order = format!("{order:?}").to_lowercase();
        let title =
            format!("{subject}, seen from this node in the last {seconds:.0} s, by {order}");
        Table { title, columns, rows, notes }
    }
}

fn cells(
    Figures { open, recent, .. }: &Figures,
    is_ejected: bool,
    seconds: f64,
) -> [String; FIGURES.len()] {
    let failed = recent.failed.sum();
    let why = main_failure(recent).map(|failure| match failure {
        Failure::NoEndpoints => "no endpoints",
        Failure::SourceRange => "source range",
        Failure::LocalPolicy => "Local policy",
        Failure::Refused => "refused",
        Failure::Unanswered => "unanswered",
    });
    [
        rounded(recent.connections as f64 / seconds),
        open.to_string(),
        failed.to_string(),
        or_dash((failed > 0).then(|| percent(failed, attempts(recent)))),
        rounded((recent.sent.bytes as f64 + recent.received.bytes as f64) / seconds),
        or_dash(is_ejected.then_some("ejected").or(why)),
    ]
}
