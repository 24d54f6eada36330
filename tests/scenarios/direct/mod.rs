//! Direct forwarding, for a client beyond the gateway, which may send its packets to either node.

mod changes;
mod delivery;
mod guards;
mod packets;
mod xdp;

use anyhow::{Result, ensure};
use shunt_lab::{Answer, Flow, Mode, Probe, Scenario};

pub fn all() -> Vec<Scenario> {
    let all = [changes::all(), delivery::all(), guards::all(), packets::all(), xdp::all()].concat();
    let all = all.into_iter().map(|it| it.modes(&[Mode::Ebpf]).on_both_nodes());
    all.chain([delivery::in_other_modes()]).map(Scenario::shunt_only).collect()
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
