//! `shunt top`.

mod live;
mod screen;
mod table;

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result, ensure};
use smol_str::SmolStr;

use self::table::{Order, Table};
use super::output::Output;
use super::service_name::ServiceName;
use super::traffic::{PortReport, TRACKING_IS_OFF, TrafficReport};
use crate::state::ObjectKey;

const EXAMPLES: &str = "\
Examples:
  kubectl -n kube-system exec -it POD -- shunt top
  shunt top web -n shop --sort open
  shunt top --once -o json";

/// Show this node's Services by connections, failures and bytes, or one Service's backends
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct TopArgs {
    /// Show the backends of this Service: NAME, NAMESPACE/NAME or its DNS name
    service: Option<ServiceName>,
    /// Only this namespace
    #[arg(short, long)]
    namespace: Option<String>,
    /// What comes first
    #[arg(long, default_value = "connections", ignore_case = true)]
    sort: Order,
    /// Print the table once, as when the output is not a terminal
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    output: Output,
}

/// What the table lists.
#[derive(Clone, Debug, PartialEq)]
enum Scope {
    Services { namespace: Option<SmolStr> },
    Backends { service: ObjectKey, port: Option<SmolStr> },
}

impl Scope {
    async fn report(&self) -> Result<TrafficReport> {
        match self {
            Scope::Services { namespace } => {
                let mut report = TrafficReport::of_all().await?.context(TRACKING_IS_OFF)?;
                report.ports.retain(|it| namespace.iter().all(|own| it.service.namespace == *own));
                Ok(report)
            }
            Scope::Backends { service, port } => {
                let mut report = TrafficReport::of(service).await?.context(TRACKING_IS_OFF)?;
                report.ports.retain(|it| port.iter().all(|own| it.service.port == *own));
                ensure!(!report.ports.is_empty(), "no Service {service} is proxied on this node");
                Ok(report)
            }
        }
    }
}

pub(super) fn run(options: &TopArgs) -> Result<bool> {
    let TopArgs { service, namespace, sort, once, output } = options;
    let namespace = namespace.as_deref();
    let all = Scope::Services { namespace: namespace.map(|it| it.trim().to_lowercase().into()) };
    let scope = match service {
        Some(name) => Scope::Backends { service: name.key(namespace)?, port: None },
        None => all.clone(),
    };
    let report = super::block_on(scope.report())?;
    let has_screen = io::stdin().is_terminal()
        && io::stdout().is_terminal()
        && std::env::var_os("TERM").is_none_or(|it| it != "dumb");
    if has_screen && !once && !output.is_json() {
        return super::block_on(live::run(all, scope, *sort, report)).map(|()| true);
    }
    output.print(&report, |out| write(out, &Table::of(&report, &scope, *sort)))?;
    Ok(!report.ports.iter().any(PortReport::is_failing))
}

fn write(out: &mut dyn Write, Table { title, columns, rows, notes }: &Table) -> io::Result<()> {
    writeln!(out, "{title}\n{}", columns.heading())?;
    rows.iter().try_for_each(|row| writeln!(out, "{}", columns.line(&row.cells)))?;
    notes.iter().try_for_each(|note| writeln!(out, "{note}"))
}
