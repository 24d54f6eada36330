//! The API server fails. The rules stay, and afterwards equal the newest objects.

use std::time::Duration;

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde_json::json;
use shunt_lab::{
    Family, Host, Lab, Mode, Outage, Protocol, Scenario, Service, Source, eventually, scenario,
};

use super::{Bystanders, HOST_MODES, QUICK_CHECKS, ipvs_only_on_request};

pub fn all() -> Vec<Scenario> {
    let mocked = |scenario: Scenario| scenario.source(Source::Mock).family(Family::V4);
    let real = |scenario: Scenario| scenario.source(Source::Api).family(Family::V4);
    let modes = ipvs_only_on_request();
    vec![
        mocked(scenario!(a_start_removes_nothing_before_the_lists_are_in)).flags(&QUICK_CHECKS),
        mocked(scenario!(a_list_cut_short_deletes_nothing)).modes(modes),
        mocked(scenario!(a_silent_watch_is_noticed)).modes(modes).flags(&QUICK_CHECKS),
        mocked(scenario!(refusals_are_retried_with_back_off)).modes(modes),
        real(scenario!(the_server_dies_and_is_down_at_a_start)).modes(&HOST_MODES),
        // The way from the server to the plan is the same in every mode.
        real(scenario!(a_real_server_is_read_in_json))
            .modes(&[Mode::Nftables])
            .flags(&["--kube-api-content-type=application/json"]),
        mocked(scenario!(the_server_is_behind_a_service_of_our_own)).flags(&QUICK_CHECKS),
    ]
}

/// One Service that moves, one that goes and one that comes while the proxy cannot hear of it.
struct Changes {
    moved: Service,
    deleted: Service,
    added: Service,
}

impl Changes {
    fn prepare(lab: &Lab, prefix: &str) -> Result<Changes> {
        let [moved, deleted, added] = ["moved", "deleted", "added"]
            .map(|name| lab.service(&format!("{prefix}-{name}")).endpoints([&lab.a1]));
        lab.apply(&[&moved, &deleted])?;
        Ok(Changes { moved, deleted, added })
    }

    fn make(&self, lab: &Lab) -> Result<()> {
        lab.put(&[&self.moved.endpoints([&lab.a2]), &self.added])?;
        lab.remove(&self.deleted)
    }

    fn are_unknown(&self, lab: &Lab) -> Result<()> {
        self.answers_are(lab, [&lab.a1, &lab.a1, &lab.gateway])
    }

    fn arrive(&self, lab: &Lab) -> Result<()> {
        lab.sync()?;
        self.answers_are(lab, [&lab.a2, &lab.gateway, &lab.a1])
    }

    fn answers_are(&self, lab: &Lab, servers: [&Host; 3]) -> Result<()> {
        for (service, server) in [&self.moved, &self.deleted, &self.added].into_iter().zip(servers)
        {
            lab.pod.tcp(service.cluster_ip()).reaches(&[server])?;
        }
        Ok(())
    }
}

fn await_requests(lab: &Lab, count: usize) -> Result<()> {
    eventually(|| {
        let made = lab.mock()?.requests().len();
        ensure!(made >= count, "the proxy asked only {made} times");
        Ok(())
    })
}

fn a_start_removes_nothing_before_the_lists_are_in(lab: &Lab) -> Result<()> {
    let (bystanders, changes) = (Bystanders::apart(lab)?, Changes::prepare(lab, "start")?);
    lab.proxy.stop()?;
    lab.mock()?.fail(Outage::Status(503));
    changes.make(lab)?;
    lab.proxy.start(lab.launch())?;
    await_requests(lab, 3)?;
    changes.are_unknown(lab)?;
    let probes = [lab.proxy.health("/healthz")?, lab.proxy.health("/livez")?];
    ensure!(probes == [503, 200], "/healthz and /livez say {probes:?}");

    lab.mock()?.recover();
    changes.arrive(lab)?;
    lab.proxy.health_becomes(200)?;
    bystanders.noticed_nothing().map(drop)
}

fn a_list_cut_short_deletes_nothing(lab: &Lab) -> Result<()> {
    let (bystanders, changes) = (Bystanders::apart(lab)?, Changes::prepare(lab, "short")?);
    lab.mock()?.fail(Outage::ShortLists);
    changes.make(lab)?;
    lab.proxy.logged(&["cannot list services", "the rules stay"])?;
    lab.proxy.logged(&["cannot list endpointslices", "the rules stay"])?;
    changes.are_unknown(lab)?;

    lab.mock()?.recover();
    changes.arrive(lab)?;
    bystanders.noticed_nothing().map(drop)
}

fn a_silent_watch_is_noticed(lab: &Lab) -> Result<()> {
    let changes = Changes::prepare(lab, "silent")?;
    let bystanders = Bystanders::apart(lab)?;
    lab.mock()?.fail(Outage::Silence);
    changes.make(lab)?;
    changes.are_unknown(lab)?;

    // The connections that were open stay open, and silent.
    lab.mock()?.recover();
    changes.arrive(lab)?;
    lab.proxy.logged(&["cannot watch services", "silent for 5s"])?;
    bystanders.noticed_nothing().map(drop)
}

fn refusals_are_retried_with_back_off(lab: &Lab) -> Result<()> {
    let bystanders = Bystanders::apart(lab)?;
    for code in [401, 410, 429, 500] {
        let changes = Changes::prepare(lab, &format!("http-{code}"))?;
        lab.mock()?.fail(Outage::Status(code));
        changes.make(lab)?;
        await_requests(lab, if code == 500 { 2 } else { 1 })?;
        lab.proxy.logged(&["services", &format!("answered {code}"), "the rules stay"])?;
        changes.are_unknown(lab)?;
        ensure!(lab.proxy.health("/healthz")? == 200, "the node left its load balancers");

        lab.mock()?.recover();
        changes.arrive(lab)?;
        // A slow machine only lengthens a pause.
        let least = Duration::from_millis(if code == 429 { 1000 } else { 200 });
        let requests = lab.mock()?.requests();
        let pause = requests[1] - requests[0];
        ensure!(pause >= least, "after a {code} the proxy asked again in {pause:?}");
        // Or the pauses would go on growing from one code to the next.
        lab.restart(lab.launch())?;
    }
    let retries = lab.proxy.logged(&["the next try is in"])?;
    let pauses = retries.iter().filter_map(|line| line.rsplit(' ').next()).unique().count();
    ensure!(pauses > 4, "the pauses have no jitter: {retries:#?}");
    bystanders.noticed_nothing().map(drop)
}

fn the_server_dies_and_is_down_at_a_start(lab: &Lab) -> Result<()> {
    let (bystanders, changes) = (Bystanders::apart(lab)?, Changes::prepare(lab, "dead")?);
    lab.proxy_b.start(lab.launch())?;
    lab.sync()?;
    lab.api()?.stop()?;
    lab.proxy.logged(&["cannot watch services", "the rules stay"])?;
    lab.proxy_b.stop()?;
    lab.proxy_b.start(lab.launch())?;
    lab.proxy_b.logged(&["cannot list services", "the rules stay"])?;
    changes.are_unknown(lab)?;
    let from_b = lab.b1.tcp(changes.moved.cluster_ip());
    from_b.reaches(&[&lab.a1])?;

    lab.api()?.start()?;
    changes.make(lab)?;
    changes.arrive(lab)?;
    from_b.reaches(&[&lab.a2])?;
    bystanders.noticed_nothing().map(drop)
}

fn a_real_server_is_read_in_json(lab: &Lab) -> Result<()> {
    let changes = Changes::prepare(lab, "json")?;
    changes.make(lab)?;
    changes.arrive(lab)?;
    lab.restart(lab.launch())?;
    changes.arrive(lab)?;
    ensure!(!lab.proxy.log().contains("the rules stay,"), "a list or a watch failed");
    Ok(())
}

/// The proxy's own connections depend on its rules: on those of the run before it at a start, and
/// on its repairs after a flush.
fn the_server_is_behind_a_service_of_our_own(lab: &Lab) -> Result<()> {
    let server = lab.mock()?.address();
    let front = lab.service("api").ports(&[(Protocol::Tcp, 443, server.port())]);
    let front = front.endpoints([lab.gateway.endpoint().with(json!({ "nodeName": null }))]);
    lab.apply(&front)?;
    let mut through_service = lab.launch().clone();
    through_service.flags.push(format!("--master=http://{}", front.cluster_ip()));
    lab.restart(&through_service)?;
    let changes = Changes::prepare(lab, "own")?;

    super::meddling::remove_everything(lab)?;
    lab.node_a.run("conntrack -F")?;
    lab.mock()?.fail(Outage::Status(500));
    changes.make(lab)?;
    lab.mock()?.recover();
    changes.arrive(lab)
}
