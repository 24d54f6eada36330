//! Direct forwarding, for a client beyond the gateway, which may send its packets to either node.

mod changes;
mod delivery;
mod flood;
mod guards;
mod networks;
mod packets;
mod switching;
mod xdp;

use anyhow::{Result, ensure};
use shunt_lab::{Answer, Flow, Lab, Mode, Probe, Scenario, Service};

pub fn all() -> Vec<Scenario> {
    let started = [changes::all(), delivery::all(), flood::all(), switching::all(), xdp::all()];
    let started = started.concat().into_iter().map(Scenario::on_both_nodes);
    let unstarted = [networks::all(), switching::from_the_last_release()].concat();
    let all = started.chain(unstarted.into_iter().map(Scenario::unstarted));
    let all = all.map(|it| it.modes(&[Mode::Ebpf]));
    all.chain([delivery::in_other_modes()]).map(Scenario::shunt_only).collect()
}

/// Applies `service`, and waits until `node_b` has that many more `pairs` ready.
fn add(lab: &Lab, service: &Service, pairs: usize) -> Result<()> {
    // The series begins with the first direct Service.
    let before = lab.proxy_b.metric(r#"shunt_direct_backends{state="ready"}"#).unwrap_or(0.0);
    lab.apply(service)?;
    lab.proxy_b.await_direct(before as usize + pairs)
}

/// Open connections, with the first answer that each got.
struct Held(Vec<(Flow, Answer)>);

impl Held {
    fn open(probes: &[Probe], each: usize) -> Result<Held> {
        let open = |(probe, _): (&Probe, usize)| {
            let mut flow = probe.open()?;
            flow.ask().map(|answer| (flow, answer))
        };
        Ok(Held(itertools::iproduct!(probes, 0..each).map(open).collect::<Result<_>>()?))
    }

    /// Each still has its backend, which still sees the same client.
    fn go_on(&mut self) -> Result<()> {
        self.0.iter_mut().try_for_each(|(flow, first)| {
            let answer = flow.ask()?;
            ensure!(answer == *first, "{flow} changed from {first:?} to {answer:?}");
            Ok(())
        })
    }
}
