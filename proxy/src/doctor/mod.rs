//! Examines a node. It changes nothing there, except that trying a mode may load its modules.

mod conntrack;
mod modes;
mod node;
mod proxies;

use serde::Serialize;

use crate::config::{Mode, Settings};
use crate::inspect::Status;
use crate::neighbours::{self, Neighbour};
use crate::source::Access;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Grade {
    Ok,
    Warning,
    /// Services do not work as they should, or would not.
    Problem,
}

#[derive(Debug, Serialize)]
pub(crate) struct Finding {
    pub check: String,
    pub grade: Grade,
    pub detail: String,
    /// What to do about it. Set unless the grade is `Ok`.
    pub remedy: Option<String>,
}

impl Finding {
    fn ok(check: &str, detail: impl Into<String>) -> Finding {
        Finding { check: check.into(), grade: Grade::Ok, detail: detail.into(), remedy: None }
    }

    fn not_ok(
        grade: Grade,
        check: &str,
        detail: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Finding {
        Finding { grade, remedy: Some(remedy.into()), ..Finding::ok(check, detail) }
    }
}

#[derive(Debug, Serialize)]
pub(crate) struct Diagnosis {
    pub findings: Vec<Finding>,
    pub recommended_mode: Option<Mode>,
}

impl Diagnosis {
    pub(crate) fn is_healthy(&self) -> bool {
        self.recommended_mode.is_some() && self.findings.iter().all(|it| it.grade != Grade::Problem)
    }
}

/// A mode that does not work is a problem if it is `asked` for or `running`, and else a warning.
pub(crate) fn examine(
    settings: &Settings,
    asked: Option<Mode>,
    running: Option<&Status>,
    access: Option<&Access>,
) -> Diagnosis {
    let chosen = asked.or(running.map(|status| status.mode));
    let (mut findings, recommended_mode) = modes::examine(&settings.dataplane, chosen);
    findings.push(node::iptables_variant());
    findings.extend(node::forwarding());
    findings.push(node::bridges());
    findings.extend(conntrack::examine(running));
    findings.extend([
        proxies::leftovers(&settings.dataplane, running),
        proxies::api(access),
        proxies::drift(running),
    ]);
    let found = match running.and_then(|status| status.choices).filter(|_| asked.is_none()) {
        Some(choices) => neighbours::find_with(&choices),
        None => neighbours::find(settings),
    };
    findings.extend(found.into_iter().map(neighbour));
    Diagnosis { findings, recommended_mode }
}

fn neighbour(Neighbour { name, evidence, advice }: Neighbour) -> Finding {
    let detail = format!("a neighbour, recognised by {evidence}");
    match advice {
        Some(advice) => Finding::not_ok(Grade::Warning, name, detail, advice),
        None => Finding::ok(name, detail),
    }
}
