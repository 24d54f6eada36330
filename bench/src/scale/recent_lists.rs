//! Keeps a run from locking up the machine. The kernel finds each list of iptables' `recent` match
//! by comparing its name with every other, and does not yield while it frees them.

use std::fs;

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde_json::json;
use shunt_lab::{Family, Lab, Mode};

use super::measure::{Contender, Program, Step};
use super::trial::Conditions;
use super::workload::Workload;

const MOST_LISTS: usize = 10_000;

/// kube-proxy makes a list for each backend, and so did earlier builds of shunt.
pub fn forbid(step: Step, contender: Contender) -> bool {
    are_at_stake(step, contender) && contender.program != Program::Shunt
}

/// Asks the build under test how many lists it would make, since `SHUNT_BIN` may name any build.
pub fn check(lab: &Lab, conditions: &Conditions<'_>, contender: Contender) -> Result<()> {
    if !are_at_stake(conditions.step, contender) {
        return Ok(());
    }
    let pinning = conditions.cluster.services().iter().filter(|service| service.has_affinity);
    let items = pinning.flat_map(|service| service.objects()).collect_vec();
    let manifest = lab.folder().join("affinity.json");
    fs::write(
        &manifest,
        json!({ "apiVersion": "v1", "kind": "List", "items": items }).to_string(),
    )?;
    let mut lists = 0;
    for family in Family::BOTH {
        let mut render = lab.proxy.bare_command(&conditions.how_to_launch(contender)?)?;
        render.args(["render", "--proxy-mode=iptables", "--hostname-override=node-a"]);
        render.arg(format!("--family={family}")).arg("--manifests").arg(&manifest);
        let output = lab.node_a.output(render)?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        lists += count(&String::from_utf8_lossy(&output.stdout));
    }
    ensure!(lists <= MOST_LISTS, "refused: freeing its {lists} `recent` lists would lock a CPU");
    Ok(())
}

fn are_at_stake(step: Step, contender: Contender) -> bool {
    step.workload == Workload::LongTail && Mode::IPTABLES.contains(&contender.mode)
}

fn count(rules: &str) -> usize {
    let words = rules.split_whitespace().tuple_windows();
    words.filter(|(option, _)| *option == "--name").unique().count()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_counts_once_however_many_rules_use_it() {
        let rules = "-A S -m recent --rcheck --name A -j A\n-A A -m recent --set --name A\n\
                     -A B -m recent --set --name B";
        assert_eq!(super::count(rules), 2);
    }
}
