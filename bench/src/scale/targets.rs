//! What shunt sets out to reach, as ratios within one run.

use itertools::iproduct;
use shunt_lab::Mode::{self, Ebpf, Iptables, IptablesLegacy, Ipvs, Nftables};

use super::measure::*;
use super::workload::Workload;
use crate::report::{BASELINE, Goal, Key, Target};

const ON_THIS_KERNEL: [Mode; 4] = [Nftables, Ebpf, Iptables, IptablesLegacy];

pub fn all() -> Vec<Target> {
    [against_kube_proxy(), connects(), growth()].concat()
}

/// A change to shunt must cost no more than one run differs from the next.
pub fn against_baseline(steps: &[Step]) -> Vec<Target> {
    let target = |(&step, measure, mode): (&Step, Measure, Mode)| {
        let baseline = measure.key(step, Contender { program: Program::Baseline, mode });
        Target {
            work: format!("{}; {step}; against the {BASELINE}", baseline.measure),
            subject: measure.key(step, shunt(mode)),
            goal: Goal::AtMostTimes(1.1, baseline),
        }
    };
    iproduct!(steps, [START, CHANGE, MEMORY], ON_THIS_KERNEL).map(target).collect()
}

fn against_kube_proxy() -> Vec<Target> {
    let (start, change, memory) = ("Start to traffic", "One endpoint change", "Peak memory");
    let rows = [
        (start, START, 5000, Nftables, Nftables, 15.0),
        (start, START, 5000, Ebpf, Nftables, 15.0),
        (start, START, 5000, Nftables, IptablesLegacy, 1.0),
        (start, START, 5000, Ebpf, IptablesLegacy, 1.0),
        (start, START, 1000, Iptables, Iptables, 4.0),
        (start, START, 5000, Iptables, Nftables, 5.0),
        (start, START, 5000, IptablesLegacy, IptablesLegacy, 1.5),
        (start, START, 1000, Ipvs, Ipvs, 5.0),
        (change, CHANGE, 5000, Nftables, Nftables, 100.0),
        (change, CHANGE, 5000, Ebpf, Nftables, 100.0),
        (change, CHANGE, 5000, IptablesLegacy, IptablesLegacy, 3.0),
        (change, CHANGE, 1000, Iptables, Iptables, 3.0),
        (change, CHANGE, 1000, Ipvs, Ipvs, 3.0),
        (memory, MEMORY, 5000, Nftables, Nftables, 5.0),
        (memory, MEMORY, 5000, Ebpf, Nftables, 5.0),
        (memory, MEMORY, 5000, IptablesLegacy, IptablesLegacy, 5.0),
        (memory, MEMORY, 1000, Iptables, Iptables, 5.0),
        (memory, MEMORY, 1000, Ipvs, Ipvs, 5.0),
    ];
    let target = |(work, measure, size, mode, peer_mode, times): (_, Measure, _, _, _, _)| {
        let peer = Contender { program: Program::KubeProxy, mode: peer_mode };
        Target {
            work: format!("{work} at {size}, against {peer}"),
            subject: ours(measure, size, mode),
            goal: Goal::TimesBelow(times, measure.key(plain(size), peer)),
        }
    };
    rows.map(target).into()
}

fn connects() -> Vec<Target> {
    let target = |mode| Target {
        work: "Connect to the slowest of 5000, against a direct one".into(),
        subject: ours(CONNECT_SLOWEST, 5000, mode),
        goal: Goal::AtMostTimes(1.15, ours(CONNECT_DIRECT, 5000, mode)),
    };
    Mode::IPTABLES.map(target).into()
}

fn growth() -> Vec<Target> {
    let mut targets = Vec::new();
    let mut add = |work: &str, modes: &[Mode], of: &dyn Fn(Mode) -> (Key, Goal)| {
        let pairs = modes.iter().map(|mode| of(*mode));
        targets.extend(pairs.map(|(subject, goal)| Target { work: work.into(), subject, goal }));
    };
    for (workload, of_what) in [(Workload::Plain, ""), (Workload::Mix, " in the mix")] {
        for (name, measure) in [("Start", START), ("Memory", MEMORY)] {
            add(&format!("{name} at 10000{of_what}, against 1000"), &ON_THIS_KERNEL, &|mode| {
                let at = |size| measure.key(Step { workload, size }, shunt(mode));
                (at(10_000), Goal::AtMostTimes(12.0, at(1000)))
            });
        }
    }
    let balanced = Step { workload: Workload::Balanced, size: 5000 };
    for (name, measure) in [("Start", START), ("Memory", MEMORY)] {
        add(
            &format!("{name} at 5000 with a tenth annotated, against none"),
            &ON_THIS_KERNEL,
            &|mode| {
                (
                    measure.key(balanced, shunt(mode)),
                    Goal::AtMostTimes(1.3, ours(measure, 5000, mode)),
                )
            },
        );
    }
    add("A change to a Maglev Service of 100 backends, among 5000", &[Nftables, Ebpf], &|mode| {
        (CHANGE.key(balanced, shunt(mode)), Goal::Under(0.02))
    });
    add("Planning and compiling a change at 10000, against 100", &ON_THIS_KERNEL, &|mode| {
        let at = |size| ours(PLAN_CHANGE, size, mode);
        (at(10_000), Goal::AtMostTimes(1.5, at(100)))
    });
    add("Compiling 5000, against the restore's CPU time", &Mode::IPTABLES, &|mode| {
        (ours(COMPILE, 5000, mode), Goal::TimesBelow(10.0, ours(START_CHILD_CPU, 5000, mode)))
    });
    add("Lag late in 100 changes a second, at 10000", &[Nftables, Ebpf], &|mode| {
        (ours(ROLLING_LAG, 10_000, mode), Goal::Under(0.05))
    });
    add("Idle CPU at 10000", &ON_THIS_KERNEL, &|mode| {
        (ours(IDLE_CPU, 10_000, mode), Goal::Under(0.005))
    });
    targets
}

pub(super) fn plain(size: usize) -> Step {
    Step { workload: Workload::Plain, size }
}

fn shunt(mode: Mode) -> Contender {
    Contender { program: Program::Shunt, mode }
}

pub(super) fn ours(measure: Measure, size: usize, mode: Mode) -> Key {
    measure.key(plain(size), shunt(mode))
}
