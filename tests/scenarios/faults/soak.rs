//! Endpoints change without end, and nothing piles up. `cargo xtask soak` runs the long form.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Instant;

use anyhow::{Result, ensure};
use itertools::Itertools;
use shunt_lab::{Family, Lab, Protocol, Scenario, Service, Source, eventually, runner, scenario};

use super::Bystanders;

const ENDPOINTS_EACH: usize = 10;
const MOST_SERVICES: usize = 200;
const FEWEST_ROUNDS: usize = 10;

pub fn all() -> Vec<Scenario> {
    vec![scenario!(endless_changes_pile_nothing_up).source(Source::Mock).family(Family::V4).fresh()]
}

/// A round gives every Service new endpoints, at addresses that none had before, and moves one
/// Service to a new address. It waits for the kernel, so that no change is merged into the next.
fn endless_changes_pile_nothing_up(lab: &Lab) -> Result<()> {
    let wanted = runner::extent().size.unwrap_or(800);
    let count = (wanted / ENDPOINTS_EACH / FEWEST_ROUNDS).clamp(1, MOST_SERVICES);
    let rounds = wanted.div_ceil(count * ENDPOINTS_EACH).max(FEWEST_ROUNDS);
    let services = (0..count).map(|index| service(lab, index)).collect_vec();
    lab.put(&services.iter().map(Service::object).collect_vec())?;
    let bystanders = Bystanders::apart(lab)?;
    let mut visitor = None;
    let mut play = |round: usize| {
        for (index, service) in services.iter().enumerate() {
            let first = (round * count + index) * ENDPOINTS_EACH;
            let text = |version| slice(service, first, version);
            lab.mock()?.put_text("EndpointSlice", service.name(), text);
        }
        let name = format!("visitor-{round}");
        let next = Service::new(&name, 1000 + (round % 60_000) as u16, lab.family);
        lab.remove(&Vec::from_iter(visitor.take()))?;
        lab.put(visitor.insert(next.endpoints([&lab.a2])))?;
        lab.sync()
    };

    let (start, settled) = (Instant::now(), rounds / 5);
    (0..settled).try_for_each(&mut play)?;
    let (early, early_objects) = (lab.proxy.usage()?, lab.kernel_state()?.len());
    ensure!(
        early_objects > count * ENDPOINTS_EACH,
        "the kernel holds only {early_objects} objects"
    );
    (settled..rounds).try_for_each(&mut play)?;
    let connections = bystanders.noticed_nothing()?;

    // A descriptor may be open for a moment, as during a sweep of conntrack.
    let late = eventually(|| {
        let late = lab.proxy.usage()?;
        ensure!(late.descriptors <= early.descriptors, "descriptors grew: {early:?} to {late:?}");
        Ok(late)
    })?;
    let late_objects = lab.kernel_state()?.len();
    eprintln!(
        "{}: {} changes in {:.0?} ({:.0?} of CPU) beside {connections} connections; from a fifth \
         to the end: {} to {} KiB, {} to {} descriptors, {early_objects} to {late_objects} kernel \
         objects",
        lab.mode(),
        rounds * count * ENDPOINTS_EACH,
        start.elapsed(),
        late.cpu,
        early.resident_kib,
        late.resident_kib,
        early.descriptors,
        late.descriptors,
    );
    // Where an address falls in iptables mode's dispatch tree is worth a few rules.
    ensure!(late_objects <= early_objects + 8, "kernel objects piled up");
    ensure!(late.resident_kib <= early.resident_kib + 4096, "memory grew");
    ensure!(lab.proxy.metric("shunt_sync_failures_total")? == 0.0, "a sync failed");
    ensure!(lab.proxy.metric("shunt_repairs_total")? == 0.0, "the kernel strayed from the plan");
    Ok(())
}

fn service(lab: &Lab, index: usize) -> Service {
    let protocol = if index % 5 == 1 { Protocol::Udp } else { Protocol::Tcp };
    let plain = lab.service(&format!("soak-{index}")).ports(&[(protocol, 80, 8080)]);
    let plain = plain.families(&[if index % 3 == 2 { Family::V6 } else { Family::V4 }]);
    match index % 20 {
        3 => plain.affinity(600),
        4 => plain.type_node_port().external_local(),
        _ => plain,
    }
}

/// Its endpoints have the numbers from `first` on. Two of them are on this node.
fn slice(service: &Service, first: usize, version: usize) -> String {
    let endpoints = (0..ENDPOINTS_EACH).format_with(",", |offset, write| {
        let number = (first + offset) as u32 % (1 << 22);
        let address: IpAddr = service.family().pick(
            Ipv4Addr::from_bits(0x6440_0000 + number).into(),
            Ipv6Addr::from_bits((0xfd00_0100 << 96) + u128::from(number)).into(),
        );
        let node = if offset < 2 { "node-a" } else { "node-b" };
        write(&format_args!(r#"{{"addresses":["{address}"],"nodeName":"{node}"}}"#))
    });
    let (name, family) = (service.name(), service.family().api_name());
    format!(
        r#"{{"metadata":{{"name":"{name}","resourceVersion":"{version}","labels":{{"kubernetes.io/service-name":"{name}"}}}},"addressType":"{family}","ports":{PORTS},"endpoints":[{endpoints}]}}"#
    )
}

const PORTS: &str =
    r#"[{"name":"tcp-80","port":8080},{"name":"udp-80","protocol":"UDP","port":8080}]"#;
