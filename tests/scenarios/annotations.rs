//! How a Service and a node ask for a scheduler, and what they hear when they cannot have it.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde_json::Value;
use shunt_lab::{Family, Lab, Mode, Scenario, Service, Source, eventually, scenario};

use crate::commands::shunt;

pub fn all() -> Vec<Scenario> {
    let scenarios = [
        scenario!(a_bad_one_is_skipped_with_one_event_for_the_cluster)
            .modes(&[Mode::Nftables])
            .source(Source::Api)
            .on_both_nodes(),
        scenario!(a_fallback_shows_in_an_event_and_in_explain)
            .modes(&[Mode::IptablesLegacy])
            .source(Source::Api),
        scenario!(an_ipvs_scheduler_carries_over_to_other_modes)
            .modes(&[Mode::Iptables])
            .flags(&["--ipvs-scheduler=rr"]),
    ];
    scenarios.map(|scenario| scenario.family(Family::V4).shunt_only()).into()
}

/// The notes of the Events that `kubectl describe` shows for the Service.
fn notes(lab: &Lab, service: &Service) -> Result<Vec<String>> {
    let object =
        lab.api()?.get(&format!("/api/v1/namespaces/default/services/{}", service.name()))?;
    let uid = object["metadata"]["uid"].as_str().context("no UID")?;
    let events =
        lab.api()?.get(&format!("/api/v1/events?fieldSelector=involvedObject.uid={uid}"))?;
    let events = events["items"].as_array().into_iter().flatten();
    Ok(events.map(|event| &event["message"]).filter_map(Value::as_str).map_into().collect())
}

fn has_one_event_for_each(lab: &Lab, service: &Service, causes: &[&str]) -> Result<()> {
    eventually(|| {
        let notes = notes(lab, service)?;
        let is_told = |cause: &&str| notes.iter().any(|note| note.contains(cause));
        ensure!(notes.len() == causes.len() && causes.iter().all(is_told), "{causes:?}: {notes:?}");
        Ok(())
    })
}

fn a_bad_one_is_skipped_with_one_event_for_the_cluster(lab: &Lab) -> Result<()> {
    let web = lab.service("web").endpoints([&lab.a1, &lab.b1]);
    let web = web.annotation("shunt/split", "canary=half");
    lab.apply(&web)?;
    lab.pod.tcp(web.cluster_ip()).reaches(&[&lab.a1, &lab.b1])?;
    let share = "gives canary a share that is not a whole number";
    has_one_event_for_each(lab, &web, &[share])?;

    // A restarted node notices the first one again, and sends it before the second.
    lab.proxy_b.stop()?;
    lab.restart(lab.launch())?;
    lab.apply(&web.annotation("shunt/shceduler", "random"))?;
    let unknown = r#"shunt/shceduler "random", which is not an annotation that shunt knows"#;
    has_one_event_for_each(lab, &web, &[share, unknown])?;
    shunt(lab, "explain default/web")?.succeeds()?.says(&[share, unknown]).map(drop)
}

fn a_fallback_shows_in_an_event_and_in_explain(lab: &Lab) -> Result<()> {
    let web = lab.service("web").endpoints([&lab.a1, &lab.b1]);
    lab.apply(&web.annotation("Shunt/Scheduler", " Round-Robin "))?;
    lab.pod.tcp(web.cluster_ip()).reaches(&[&lab.a1, &lab.b1])?;
    let fallback = "this mode has no scheduler round-robin, so it uses its default";
    shunt(lab, "explain default/web")?.succeeds()?.says(&[fallback])?;
    has_one_event_for_each(lab, &web, &[&format!("shunt in iptables mode: {fallback}")])
}

fn an_ipvs_scheduler_carries_over_to_other_modes(lab: &Lab) -> Result<()> {
    let web = lab.service("web").endpoints([&lab.a1, &lab.a2, &lab.b1, &lab.b2]);
    let probe = lab.pod.tcp(web.cluster_ip());
    lab.apply(&web)?;
    let answers = probe.sample(40)?;
    ensure!(answers.counts().values().eq(&[10; 4]), "not by turns: {:?}", answers.counts());
    shunt(lab, "explain default/web")?.succeeds()?.says(&["scheduler round-robin"])?;

    // At random, 100 connections keep to the turns in one run of 10^57.
    lab.apply(&web.annotation("shunt/scheduler", "random"))?;
    let servers = probe.sample(100)?.all.into_iter().map(|answer| answer.server).collect_vec();
    ensure!(servers[4..] != servers[..96], "the annotation did not override the node's default");
    Ok(())
}
