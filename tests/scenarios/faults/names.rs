//! A file may hold names that no API server would admit. They stay text.

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde_json::json;
use shunt_lab::{Family, Lab, Scenario, Source, eventually, scenario};

use super::{QUICK_CHECKS, await_one_check};

pub fn all() -> Vec<Scenario> {
    let scenario = scenario!(quotes_spaces_and_newlines_stay_text).source(Source::Manifests);
    vec![scenario.family(Family::V4).flags(&[QUICK_CHECKS[0], QUICK_CHECKS[1], "--v=2"])]
}

fn quotes_spaces_and_newlines_stay_text(lab: &Lab) -> Result<()> {
    let long = "long ".repeat(80) + "name";
    let names = [
        "a\" -j ACCEPT\n-N FORGED\nCOMMIT\n#",
        "b'; flush ruleset; $(c) `d` \\",
        "e\r\nFORGED: yes\u{1b}[2J\u{0}é",
        &long,
    ];
    let services = names.map(|name| {
        let service = lab.service(name).type_load_balancer().external_local();
        service.with(json!({ "metadata": { "namespace": name } })).endpoints([&lab.a1])
    });
    let mut objects = Vec::new();
    for service in &services {
        let (mut object, mut slice) = (service.object(), service.slice("only"));
        object["spec"]["ports"][0]["name"] = service.name().into();
        slice["ports"][0]["name"] = service.name().into();
        // A value that is skipped, so that the name and the value reach the log.
        object["spec"]["externalIPs"] = json!([service.name()]);
        objects.extend([object, slice]);
    }
    lab.apply(&objects)?;

    for service in &services {
        lab.outside.tcp(service.load_balancer()).reaches(&[&lab.a1])?;
        let reply = eventually(|| lab.outside.http_get(service.health_check(&lab.node_a), "/"))?;
        let named = json!({ "namespace": service.name(), "name": service.name() });
        ensure!(reply.json()?["service"] == named, "the health reply is {}", reply.body);
        ensure!(reply.header("forged").is_none(), "a name became a header");
    }
    // The rules read back as they were written.
    await_one_check(lab)?;
    ensure!(lab.proxy.metric("shunt_repairs_total")? == 0.0, "the rules read back otherwise");
    let state = lab.kernel_state()?;
    ensure!(!state.iter().any(|line| line.ends_with(":FORGED")), "a name became a chain");

    let warnings = lab.proxy.logged(&["skipped externalIP"])?;
    ensure!(warnings.len() == names.len(), "{warnings:#?}");
    let log = lab.proxy.log();
    let is_forged = |line: &&str| !line.starts_with("20") || line.contains(char::is_control);
    let forged = log.split_terminator('\n').filter(is_forged).collect_vec();
    ensure!(forged.is_empty(), "a name broke out of its line: {forged:#?}");
    Ok(())
}
