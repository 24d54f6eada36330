//! `shunt explain --probe`.

use std::io::{self, Write};

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use super::output::table;
use crate::config::Flags;
use crate::net::Family;
use crate::plan::Client;
use crate::plan::explain::{Origin, Target};
use crate::probe::{Outcome, Probed, Report, Sender};
use crate::state::ObjectKey;

/// The most frontends, and the most backends, that the text shows. JSON has all.
const MAX_ROWS: usize = 20;

#[derive(clap::Args)]
pub(super) struct ProbeArgs {
    /// Connect to each frontend and backend, from the node or a pod, and say where that ends
    #[arg(long)]
    probe: bool,
    /// The client is this pod of this node, as NAME or NAMESPACE/NAME; implies --probe
    #[arg(long, value_name = "POD", conflicts_with = "from")]
    from_pod: Option<String>,
}

impl ProbeArgs {
    /// Who probes, and as which client. A pod's namespace defaults to the Service's.
    pub(super) fn sender(
        &self,
        from: Option<Origin>,
        namespace: Option<&str>,
        target: &Target,
        flags: &Flags,
    ) -> Result<Option<(Sender, Origin)>> {
        if !self.probe && self.from_pod.is_none() {
            return Ok(None);
        }
        ensure!(
            !super::names_a_source(flags),
            "--probe runs on a node and asks its shunt; leave out --kubeconfig, --manifests and --config"
        );
        ensure!(nix::unistd::geteuid().is_root(), "--probe traces packets, and needs root");
        Ok(Some(match (&self.from_pod, from) {
            (Some(pod), _) => {
                let usual = match target {
                    Target::Service(key) | Target::ServicePort(key, _) => &key.namespace,
                    Target::Address(_) | Target::Ip(_) => namespace.unwrap_or("default"),
                };
                let (namespace, name) = pod.split_once('/').unwrap_or((usual, pod));
                let [namespace, name] = [namespace, name].map(|it| it.trim().to_lowercase().into());
                let pod = Sender::pod(&ObjectKey { namespace, name })?;
                let origin = Origin::Pod(Family::ALL.map(|family| pod.address(family)));
                (pod, origin)
            }
            (None, None | Some(Origin::Kind(Client::Node))) => {
                (Sender::node(), Origin::Kind(Client::Node))
            }
            (None, Some(origin @ Origin::Address(ip))) => (Sender::with_address(ip)?, origin),
            (None, Some(_)) => {
                bail!("--probe sends from the node, from --from-pod NAME, or from --from ADDRESS")
            }
        }))
    }
}

pub(super) fn write(out: &mut dyn Write, report: &Report) -> io::Result<()> {
    writeln!(out, "\nProbed from {}:", report.from)?;
    table(out, |out| {
        for (role, is_frontend) in [("frontend", true), ("backend", false)] {
            let rows = report.connections.iter().filter(|it| it.is_frontend == is_frontend);
            let rows = rows.sorted_by_key(|it| !it.failed).collect_vec();
            for row in rows.iter().take(MAX_ROWS) {
                let to = match is_frontend {
                    true => row.to.to_string(),
                    false => row.name.with_address(row.to).to_string(),
                };
                writeln!(out, "  {role}\t{to}\t{}\t{}", row.protocol, result(row))?;
            }
            if let Some(more) = rows.get(MAX_ROWS..).filter(|more| !more.is_empty()) {
                let failed = more.iter().filter(|it| it.failed).count();
                writeln!(out, "  {role}\tand {} more\t\t{failed} of them failed", more.len())?;
            }
        }
        Ok(())
    })?;
    report.notes.iter().try_for_each(|note| writeln!(out, "Note: {note}"))?;
    report.findings.iter().try_for_each(|finding| writeln!(out, "{finding}"))?;
    match (report.connections.iter().filter(|it| it.failed).count(), report.connections.len()) {
        (_, 0) => writeln!(out, "Nothing was probed."),
        (0, _) => writeln!(out, "No connection failed."),
        (failed, all) => writeln!(out, "{failed} of {all} connections FAILED."),
    }
}

fn result(Probed { outcome, is_frontend, backend, name, .. }: &Probed) -> String {
    let link = match outcome {
        Outcome::Answered | Outcome::Refused => " by",
        Outcome::NoAnswer { .. } => " from",
        Outcome::Unreachable { .. } | Outcome::Dropped { .. } => ", for",
    };
    let backend = backend.filter(|_| *is_frontend);
    let backend = backend.map(|it| format!("{link} {}", name.with_address(it))).unwrap_or_default();
    match outcome {
        Outcome::NoAnswer { last_seen: Some(place) } => format!("{outcome}{backend}; {place}"),
        _ => format!("{outcome}{backend}"),
    }
}
