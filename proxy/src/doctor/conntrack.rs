//! Whether conntrack has room for new connections: in its table, and among masquerade's ports.

use itertools::Itertools;

use super::{Finding, Grade};
use crate::conntrack::{PortShortage, TableUsage, failed_inserts, port_shortages};
use crate::inspect::Status;

pub(super) fn examine(running: Option<&Status>) -> Vec<Finding> {
    match TableUsage::read() {
        Ok(usage) => vec![table(usage), masquerade(running)],
        Err(_) => {
            vec![Finding::not_ok(
                Grade::Problem,
                "conntrack",
                "not loaded",
                "modprobe nf_conntrack",
            )]
        }
    }
}

fn table(usage: TableUsage) -> Finding {
    const CHECK: &str = "conntrack";
    let detail = format!("{} of {} entries in use", usage.entries, usage.limit);
    match usage.percent() {
        TableUsage::NEARLY_FULL_PERCENT.. => {
            let detail = format!("nearly full: {detail}");
            Finding::not_ok(Grade::Problem, CHECK, detail, TableUsage::REMEDY)
        }
        TableUsage::FILLING_PERCENT.. => {
            Finding::not_ok(Grade::Warning, CHECK, detail, TableUsage::REMEDY)
        }
        _ => Finding::ok(CHECK, detail),
    }
}

fn masquerade(running: Option<&Status>) -> Finding {
    const CHECK: &str = "masquerade";
    let recent = running.map_or(&[][..], |status| &status.port_shortages);
    let (failed, now) = match failed_inserts().and_then(|failed| Ok((failed, port_shortages()?))) {
        Ok(found) => found,
        Err(error) => {
            let remedy = "modprobe nf_conntrack_netlink";
            return Finding::not_ok(Grade::Warning, CHECK, format!("{error:#}"), remedy);
        }
    };
    let (grade, state, shortages) = match (&now[..], recent) {
        ([], []) => return Finding::ok(CHECK, format!("ports are free; {failed} failed inserts")),
        ([], _) => (Grade::Problem, "ran out of ports in the last five minutes", recent),
        (now, _) if failed == 0 => (Grade::Warning, "is short of ports", now),
        (now, _) => (Grade::Problem, "has run out of ports", now),
    };
    let detail = format!("{state} toward {}; {failed} failed inserts", shortages.iter().join(", "));
    Finding::not_ok(grade, CHECK, detail, PortShortage::REMEDY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filling_table_is_a_warning_and_then_a_problem() {
        let grades = [(79, 100), (80, 100), (89, 100), (90, 100), (5, 0)]
            .map(|(entries, limit)| table(TableUsage { entries, limit }).grade);
        assert_eq!(grades, [Grade::Ok, Grade::Warning, Grade::Warning, Grade::Problem, Grade::Ok]);
    }
}
