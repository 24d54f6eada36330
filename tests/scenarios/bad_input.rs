//! Objects and flags that cannot be used. One Service never harms another.

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde_json::{Value, json};
use shunt_lab::{Family, Lab, Mode, Objects, Scenario, Source, scenario};

pub fn all() -> Vec<Scenario> {
    // The API server would refuse most of these objects, and stamps ages in whole seconds.
    let unchecked = [
        scenario!(a_service_that_cannot_be_programmed_is_skipped_with_one_warning),
        scenario!(bad_values_are_skipped_and_the_rest_of_their_object_is_used),
        scenario!(an_unreadable_source_range_never_opens_the_service),
        scenario!(text_from_the_cluster_stays_text),
        scenario!(the_older_claim_wins_on_every_node_until_it_goes).on_both_nodes(),
        scenario!(the_older_claim_wins_across_kinds_of_frontend),
    ];
    let flag = scenario!(an_invalid_flag_exits_1_and_is_named_with_its_value);
    let flag = flag.unstarted().modes(&[Mode::Nftables]).family(Family::V4);
    unchecked.into_iter().chain([flag]).map(|one| one.source(Source::Manifests)).collect()
}

fn warned_once(lab: &Lab, words: &[&str]) -> Result<()> {
    let warnings = lab.proxy.logged(&[&["WARN"], words].concat())?;
    ensure!(warnings.len() == 1, "should warn once about {words:?}: {warnings:#?}");
    Ok(())
}

fn push(array: &mut Value, item: Value) {
    array.as_array_mut().expect("an array").insert(0, item);
}

fn a_service_that_cannot_be_programmed_is_skipped_with_one_warning(lab: &Lab) -> Result<()> {
    let port =
        |port: i64| json!({ "ports": [{ "name": "tcp-80", "protocol": "TCP", "port": port }] });
    let faults = [
        ("bad-address", json!({ "clusterIP": "10.96.0.256", "clusterIPs": ["10.96.0.256"] })),
        ("port-zero", port(0)),
        ("port-too-high", port(65_536 + 80)),
        ("port-negative", port(80 - 65_536)),
        ("mixed-family", json!({ "ipFamilies": [lab.family.other().api_name()] })),
    ];
    let bad = faults.map(|(name, spec)| lab.service(name).endpoints([&lab.a1]).spec(spec));
    let good = lab.service("good").endpoints([&lab.b1]);
    lab.put(&bad)?;
    lab.apply(&good)?;
    lab.apply(&good.endpoints([&lab.b2]))?;

    lab.pod.tcp(good.cluster_ip()).reaches(&[&lab.b2])?;
    for service in &bad {
        lab.pod.tcp(service.cluster_ip()).misses(&lab.a1)?;
        warned_once(lab, &[&format!("default/{}", service.name())])?;
    }
    // Once mended, it is programmed.
    let mended = lab.service(bad[0].name()).endpoints([&lab.a1]);
    lab.apply(&mended)?;
    lab.pod.tcp(mended.cluster_ip()).reaches(&[&lab.a1]).map(drop)
}

fn bad_values_are_skipped_and_the_rest_of_their_object_is_used(lab: &Lab) -> Result<()> {
    let web = lab.service("web").every_frontend().endpoints([&lab.a1]);
    let (mut service, mut slice) = (web.object(), web.slice("patchy"));
    push(&mut service["spec"]["externalIPs"], "not-an-address".into());
    push(&mut service["status"]["loadBalancer"]["ingress"], json!({ "ip": "300.1.1.1" }));
    push(&mut service["spec"]["ports"], json!({ "name": "zero", "port": 0 }));
    let foreign = lab.b1.ip(lab.family.other()).to_string();
    for address in [foreign.as_str(), "nonsense"] {
        push(&mut slice["endpoints"], json!({ "addresses": [address] }));
    }
    push(&mut slice["endpoints"], json!({ "addresses": [] }));
    lab.apply(&[service, slice])?;

    for target in web.frontends(&lab.node_a) {
        lab.outside.tcp(target).reaches(&[&lab.a1])?;
    }
    warned_once(lab, &["default/web", "not-an-address", "300.1.1.1"])?;
    warned_once(lab, &["default/web-patchy", &foreign, "nonsense"])
}

fn an_unreadable_source_range_never_opens_the_service(lab: &Lab) -> Result<()> {
    let sources = lab.outside_sources(lab.family);
    let (readable, unreadable) =
        (ipnet::IpNet::from(sources[1]).to_string(), format!("{}/200", sources[0]));
    let [partly, wholly] =
        [("partly", vec![&unreadable, &readable]), ("wholly", vec![&unreadable])].map(
            |(name, ranges)| {
                lab.service(name).type_load_balancer().endpoints([&lab.a1]).source_ranges(ranges)
            },
        );
    lab.apply(&[&partly, &wholly])?;

    lab.outside.tcp(partly.load_balancer()).from(sources[1]).reaches(&[&lab.a1])?;
    for service in [partly, wholly] {
        lab.outside.tcp(service.load_balancer()).is_dropped()?;
        lab.outside.tcp(service.cluster_ip()).reaches(&[&lab.a1])?;
        warned_once(lab, &[service.name(), &unreadable])?;
    }
    Ok(())
}

fn text_from_the_cluster_stays_text(lab: &Lab) -> Result<()> {
    let names =
        ["a\" -j DROP \\", "b\nCOMMIT\nforged line", "c; flush ruleset #é", &"d".repeat(400)];
    let odd =
        names.map(|name| lab.service(name).spec(json!({ "externalIPs": ["x\nforged line"] })));
    let good = lab.service("good").endpoints([&lab.b1]);
    lab.put(&odd.iter().map(|service| service.endpoints([&lab.a1])).collect_vec())?;
    lab.apply(&good)?;
    lab.pod.tcp(good.cluster_ip()).reaches(&[&lab.b1])?;
    let log = lab.proxy.log();
    ensure!(!log.lines().any(|line| line.starts_with("forged")), "a name began a line of the log");
    ensure!(!log.contains("ERROR"), "a name made a sync fail");
    Ok(())
}

fn the_older_claim_wins_on_every_node_until_it_goes(lab: &Lab) -> Result<()> {
    let shared = lab.service("shared").external_ip();
    // Their ages are in neither order of their names.
    let pods = [("middle", &lab.a1), ("zebra", &lab.b1), ("ant", &lab.a2)];
    let claims = pods.map(|(name, pod)| {
        lab.service(name).endpoints([pod]).spec(json!({ "externalIPs": [shared.ip()] }))
    });
    lab.apply(&claims)?;
    lab.proxy.logged(&["WARN", "default/middle", "default/zebra", &shared.to_string()])?;
    lab.pod.tcp(claims[1].cluster_ip()).reaches(&[&lab.b1])?;

    for (claim, (_, pod)) in claims.iter().zip(pods) {
        for probe in lab.probes(&[&lab.pod, &lab.b2], &[shared]) {
            probe.reaches(&[pod])?;
        }
        lab.delete(claim)?;
    }
    lab.pod.tcp(shared).reaches(&[&lab.gateway]).map(drop)
}

fn the_older_claim_wins_across_kinds_of_frontend(lab: &Lab) -> Result<()> {
    let older = lab.service("older").type_load_balancer().endpoints([&lab.a1]);
    let mut newer = lab.service("newer").type_node_port().endpoints([&lab.b1]).objects();
    let spec = &mut newer[1]["spec"];
    spec["externalIPs"] = json!([older.cluster_ip().ip(), older.load_balancer().ip()]);
    spec["ports"][0]["nodePort"] = older.node_port_of(80).into();
    lab.put(&older)?;
    lab.apply(&newer)?;
    let all_reach = |pod| {
        older
            .frontends(&lab.node_a)
            .into_iter()
            .try_for_each(|target| lab.outside.tcp(target).reaches(&[pod]).map(drop))
    };
    all_reach(&lab.a1)?;
    lab.delete(&older)?;
    all_reach(&lab.b1)
}

fn an_invalid_flag_exits_1_and_is_named_with_its_value(lab: &Lab) -> Result<()> {
    for (flag, value) in [
        ("--proxy-mode", "userspace"),
        ("--cluster-cidr", "10.244.0.0/33"),
        ("--nodeport-addresses", "everywhere"),
        ("--iptables-masquerade-bit", "32"),
        ("--detect-local-mode", "Guess"),
        ("--manifests", "/run/lab/absent"),
    ] {
        let output = lab
            .node_a
            .output(lab.proxy.command(&lab.launch().flags([format!("{flag}={value}")]))?)?;
        let message = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.code() == Some(1) && message.contains(flag) && message.contains(value),
            "{flag}={value} gave {}: {message}",
            output.status
        );
    }
    Ok(())
}
