//! What shunt sets out to reach, mostly as ratios within one run.

use itertools::iproduct;
use shunt_lab::Mode::{self, Ebpf, Iptables, IptablesLegacy, Ipvs, Nftables};

use super::measure::*;
use super::schedule::parts::{BIG, HEADLINE, HUGE, LARGE, SMALL};
use super::workload::Workload;
use crate::report::Goal::{AtLeast, AtMostTimes, TimesBelow, Under};
use crate::report::{BASELINE, Goal, Key, Target};

const ON_THIS_KERNEL: [Mode; 4] = Mode::WITHOUT_IPVS;
const NETLINK: [Mode; 2] = [Nftables, Ebpf];
const MIB: f64 = (1 << 20) as f64;

/// `server` is that of the long tail.
pub fn all(server: Server) -> Vec<Target> {
    [hard_cases(server), against_kube_proxy(), growth()].concat()
}

/// A change to shunt must cost no more than one run differs from the next.
pub fn against_baseline(steps: &[Step]) -> Vec<Target> {
    let target = |(&step, measure, mode): (&Step, Measure, Mode)| {
        let baseline = measure.key(step, Contender { program: Program::Baseline, mode });
        Target {
            work: format!("{}; {step}; against the {BASELINE}", baseline.measure),
            subject: measure.key(step, Contender::shunt(mode)),
            goal: Goal::AtMostTimes(1.1, baseline),
        }
    };
    iproduct!(steps, [START, CHANGE, MEMORY], ON_THIS_KERNEL).map(target).collect()
}

/// The shapes of real clusters on which a proxy is most likely to be slow.
pub fn hard_cases(server: Server) -> Vec<Target> {
    let [without_affinity, long_tail] = HEADLINE.map(|step| Step { server, ..step });
    let on_mock = Step { server: Server::Mock, ..long_tail };
    let with_neighbour = [Iptables, Nftables, Ebpf];
    [
        against(
            "Start in the long tail, against no affinity",
            &Mode::IPTABLES,
            (START, long_tail),
            2.0,
            (START, without_affinity),
        ),
        bounded(
            "Longest stall of the kernel in that start",
            &ON_THIS_KERNEL,
            (START_STALL, long_tail),
            Under(1.0),
        ),
        bounded(
            "Longest stall of the kernel in its clean-up",
            &ON_THIS_KERNEL,
            (CLEAN_UP_STALL, long_tail),
            Under(1.0),
        ),
        against(
            "Worst connect in the long tail, against a direct one",
            &NETLINK,
            (CONNECT_SLOWEST, long_tail),
            1.1,
            (CONNECT_DIRECT, long_tail),
        ),
        against(
            "Rules in a long tail of 10000, against 5000",
            &[Nftables],
            (RULES, Step { size: 10_000, ..on_mock }),
            1.25,
            (RULES, long_tail),
        ),
        bounded(
            "One change in the long tail, from its arrival",
            &NETLINK,
            (CHANGE, on_mock),
            Under(0.001),
        ),
        against(
            "Worst change beside a neighbour, against a quiet node",
            &[Iptables],
            (NEIGHBOUR_WORST, LARGE),
            3.0,
            (QUIET_WORST, LARGE),
        ),
        bounded("Worst change beside a neighbour", &NETLINK, (NEIGHBOUR_WORST, LARGE), Under(0.05)),
        bounded("CPU beside a neighbour", &with_neighbour, (NEIGHBOUR_CPU, LARGE), Under(0.05)),
        bounded("CPU while 5000 endpoints churn", &NETLINK, (CHURN_CPU, BIG), Under(0.05)),
        against(
            "Another Service's change meanwhile, against no churn",
            &NETLINK,
            (BYSTANDER, BIG),
            2.0,
            (BYSTANDER_CALM, BIG),
        ),
        against(
            "Start at 5000 Services, against 500",
            &[Ipvs],
            (START, Step { size: 5000, ..SMALL }),
            12.0,
            (START, SMALL),
        ),
        against(
            "Start at 50000 Services, against 5000",
            &NETLINK,
            (START, HUGE),
            12.0,
            (START, LARGE),
        ),
        against(
            "One change at 50000 Services, against 5000",
            &NETLINK,
            (CHANGE, HUGE),
            2.0,
            (CHANGE, LARGE),
        ),
        bounded(
            "Memory of the process at 50000 Services",
            &NETLINK,
            (MEMORY, HUGE),
            Under(200.0 * MIB),
        ),
        bounded(
            "The same with its kernel objects",
            &NETLINK,
            (ALL_MEMORY, HUGE),
            Under(200.0 * MIB),
        ),
    ]
    .concat()
}

/// In the long tail, against the one mode of kube-proxy that starts there within the limit.
fn against_kube_proxy() -> Vec<Target> {
    let [without_affinity, long_tail] = HEADLINE;
    let rows = [
        (START, &NETLINK[..], 1.0),
        (START, &[IptablesLegacy], 1.5),
        (CHANGE, &NETLINK, 100.0),
        (CHANGE, &[IptablesLegacy], 3.0),
        (MEMORY, &ON_THIS_KERNEL, 5.0),
    ];
    let peer = Contender::peer(IptablesLegacy);
    let targets = rows.into_iter().flat_map(|(measure, modes, times)| {
        let other = measure.key(without_affinity, peer);
        let work = format!("{} in the long tail, against {peer}", other.measure);
        bounded(&work, modes, (measure, long_tail), TimesBelow(times, other))
    });
    let in_guest = [(START, 5.0), (CHANGE, 3.0), (MEMORY, 5.0)].map(|(measure, times)| {
        let other = measure.key(SMALL, Contender::peer(Ipvs));
        let work = format!("{} at {}, against {}", other.measure, SMALL.size, other.contender);
        bounded(&work, &[Ipvs], (measure, SMALL), TimesBelow(times, other))
    });
    targets.chain(in_guest.concat()).collect()
}

fn growth() -> Vec<Target> {
    let plain = |size| Step::mock(Workload::Plain, size);
    let balanced = Step { workload: Workload::Balanced, ..LARGE };
    let mut targets = Vec::new();
    for (name, measure) in [("Start", START), ("Memory", MEMORY)] {
        for (workload, of_what) in [(Workload::Plain, ""), (Workload::Mix, " in the mix")] {
            let work = format!("{name} at 10000{of_what}, against 1000");
            let at = |size| (measure, Step::mock(workload, size));
            targets.push(against(&work, &ON_THIS_KERNEL, at(10_000), 12.0, at(1000)));
        }
        let work = format!("{name} at 5000 with a tenth annotated, against none");
        targets.push(against(&work, &ON_THIS_KERNEL, (measure, balanced), 1.3, (measure, LARGE)));
    }
    let compiling = Mode::IPTABLES.map(|mode| Target {
        work: "Compiling 5000, against the restore's CPU time".into(),
        subject: ours((COMPILE, LARGE), mode),
        goal: TimesBelow(10.0, ours((START_CHILD_CPU, LARGE), mode)),
    });
    targets.extend([
        compiling.into(),
        against(
            "Connect to the slowest of 5000, against a direct one",
            &Mode::IPTABLES,
            (CONNECT_SLOWEST, LARGE),
            1.15,
            (CONNECT_DIRECT, LARGE),
        ),
        bounded(
            "A change to a Maglev Service of 100 backends, among 5000",
            &NETLINK,
            (CHANGE, balanced),
            Under(0.02),
        ),
        against(
            "A change to a Service of a split, against a plain one",
            &ON_THIS_KERNEL,
            (CHANGE, Step { workload: Workload::Split, ..LARGE }),
            1.1,
            (CHANGE, LARGE),
        ),
        against(
            "Planning and compiling a change at 10000, against 1000",
            &ON_THIS_KERNEL,
            (PLAN_CHANGE, plain(10_000)),
            1.5,
            (PLAN_CHANGE, plain(1000)),
        ),
        bounded(
            "Lag late in 100 changes a second, at 10000",
            &NETLINK,
            (ROLLING_LAG, plain(10_000)),
            Under(0.05),
        ),
        bounded("Idle CPU at 5000", &ON_THIS_KERNEL, (IDLE_CPU, LARGE), Under(0.005)),
        // These show that the loads were as heavy as they claim.
        bounded(
            "Changes a second to the Service that churns",
            &NETLINK,
            (CHURN_RATE, BIG),
            AtLeast(47.5),
        ),
        bounded(
            "Commits a second of the neighbour",
            &[Iptables, Nftables, Ebpf],
            (NEIGHBOUR_RATE, LARGE),
            AtLeast(4.5),
        ),
    ]);
    targets.concat()
}

/// One target for each of shunt's `modes`.
fn bounded(work: &str, modes: &[Mode], subject: (Measure, Step), goal: Goal) -> Vec<Target> {
    let target = |mode: &Mode| Target {
        work: work.into(),
        subject: ours(subject, *mode),
        goal: goal.clone(),
    };
    modes.iter().map(target).collect()
}

/// In each of `modes`, `subject` is at most so many `times` the same mode's `other`.
fn against(
    work: &str,
    modes: &[Mode],
    subject: (Measure, Step),
    times: f64,
    other: (Measure, Step),
) -> Vec<Target> {
    let target = |&mode| bounded(work, &[mode], subject, AtMostTimes(times, ours(other, mode)));
    modes.iter().flat_map(target).collect()
}

fn ours((measure, step): (Measure, Step), mode: Mode) -> Key {
    measure.key(step, Contender::shunt(mode))
}
