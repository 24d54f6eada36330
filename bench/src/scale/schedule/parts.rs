//! The trials of the default run, of the full one and of the tiny one.

use clap::ValueEnum;
use itertools::iproduct;
use shunt_lab::Mode::{self, Ebpf, Iptables, IptablesLegacy, Ipvs, Nftables};

use crate::scale::measure::Work::{
    Change, Churn, CleanUp, Compile, Connect, Fleet, Idle, Neighbour, Paced, Restart, Rolling,
    Start,
};
use crate::scale::measure::{Contender, Step, Work};
use crate::scale::workload::Workload::{
    Balanced, Big, LongTail, LongTailNoAffinity, Mix, Plain, Split,
};

/// Going from the first to the second rewrites only a quarter of the Services.
pub const HEADLINE: [Step; 2] = [Step::real(LongTailNoAffinity, 5000), Step::real(LongTail, 5000)];
/// Every mode of kube-proxy starts on this in seconds.
pub const SMALL: Step = Step::real(Plain, 500);
pub const LARGE: Step = Step::mock(Plain, 5000);
pub const HUGE: Step = Step::mock(Plain, 50_000);
pub const BIG: Step = Step::mock(Big, 5000);
pub const FLEET_STEP: Step = Step::real(LongTailNoAffinity, 250);

const ON_THIS_KERNEL: &[Mode] = &Mode::WITHOUT_IPVS;
const NETLINK: &[Mode] = &[Nftables, Ebpf];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub step: Step,
    pub contender: Contender,
    pub work: Work,
}

/// They run in this order, which asks the least writing of the real API server.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Part {
    /// A neighbour, churn, 50,000 Services, and a change without the API server's time
    HardCases,
    /// How shunt's costs grow with the number of Services, and with annotations
    Growth,
    /// The load of 100 proxies on the API server
    Fleet,
    /// Each mode against kube-proxy's on 500 Services, and a rolling update there
    Small,
    /// ipvs mode in the guest, at 500 and 5,000 Services
    Ipvs,
    /// The long tail, against kube-proxy, three times over
    Headline,
}

impl Part {
    pub fn entries(self) -> Vec<Entry> {
        let [without_affinity, long_tail] = HEADLINE;
        let rows = match self {
            Part::Headline => vec![
                peer(without_affinity, ON_THIS_KERNEL, &[Start, Change]),
                ours(without_affinity, &Mode::IPTABLES, &[Start]),
                ours(long_tail, ON_THIS_KERNEL, &[Start, Change, Connect, CleanUp]),
            ],
            Part::HardCases => vec![
                ours(Step::mock(LongTail, 500), &[Nftables], &[Connect]),
                ours(Step::mock(LongTail, 10_000), &[Nftables], &[Connect]),
                ours(Step::mock(LongTail, 5000), NETLINK, &[Change]),
                ours(BIG, NETLINK, &[Change, Churn]),
                ours(LARGE, ON_THIS_KERNEL, &[Start, Change, Connect, Neighbour, Compile, Idle]),
                ours(HUGE, NETLINK, &[Start, Change]),
            ],
            Part::Growth => vec![
                ours(Step::mock(Plain, 1000), ON_THIS_KERNEL, &[Start, Change, Compile]),
                ours(Step::mock(Plain, 10_000), ON_THIS_KERNEL, &[Start, Change, Compile]),
                ours(Step::mock(Plain, 10_000), NETLINK, &[Rolling]),
                ours(Step::mock(Mix, 1000), ON_THIS_KERNEL, &[Start]),
                ours(Step::mock(Mix, 10_000), ON_THIS_KERNEL, &[Start]),
                ours(Step::mock(Balanced, 5000), ON_THIS_KERNEL, &[Start, Change]),
                ours(Step::mock(Split, 5000), ON_THIS_KERNEL, &[Change]),
            ],
            // The mode makes no difference to the server, so each has the one that starts soonest.
            Part::Fleet => vec![
                ours(FLEET_STEP, &[Nftables], &[Fleet]),
                peer(FLEET_STEP, &[IptablesLegacy], &[Fleet]),
            ],
            Part::Small => vec![
                ours(SMALL, ON_THIS_KERNEL, &[Start, Change, Restart]),
                peer(SMALL, ON_THIS_KERNEL, &[Start, Change, Restart]),
                ours(SMALL, &[Nftables], &[Rolling, Paced]),
                peer(SMALL, &[Nftables, IptablesLegacy], &[Rolling, Paced]),
            ],
            Part::Ipvs => vec![
                ours(SMALL, &[Ipvs], &[Start, Change]),
                peer(SMALL, &[Ipvs], &[Start, Change]),
                ours(Step { size: 5000, ..SMALL }, &[Ipvs], &[Start]),
            ],
        };
        rows.concat()
    }
}

pub fn full() -> Vec<Entry> {
    let sweep = iproduct!([100, 500, 1000, 2500, 5000, 10_000], [Plain, Mix]);
    let others = [Big, Balanced, LongTailNoAffinity, LongTail].map(|workload| (5000, workload));
    let steps = sweep.chain(others).map(|(size, workload)| Step::real(workload, size));
    let swept = steps.flat_map(everything).filter(|entry| entry.work != Fleet);
    Part::value_variants().iter().flat_map(|part| part.entries()).chain(swept).collect()
}

/// Every work once, and every workload.
pub fn tiny() -> Vec<Entry> {
    let real = Step::real(Plain, 10);
    [
        ours(real, &[Nftables], &[Change, Connect, Rolling, Restart, Paced, Compile, Fleet]),
        peer(real, &[Nftables], &[Change, Connect, Rolling, Restart]),
        ours(Step::real(LongTail, 20), &[IptablesLegacy], &[Change, Connect, CleanUp]),
        ours(Step::mock(Plain, 10), &[Iptables], &[Neighbour, Idle]),
        ours(Step::mock(Plain, 20), &[Ebpf], &[Start]),
        ours(Step::mock(Mix, 20), &[Nftables], &[Change]),
        ours(Step::mock(Big, 150), &[Nftables], &[Change, Churn]),
        ours(Step::mock(Balanced, 60), &[Nftables], &[Change]),
        ours(Step::mock(Split, 21), &[Nftables], &[Change]),
    ]
    .concat()
}

pub fn everything(step: Step) -> Vec<Entry> {
    [ours, peer].map(|rows| rows(step, &Mode::ALL, Work::value_variants())).concat()
}

/// For shunt, and for a baseline.
fn ours(step: Step, modes: &[Mode], works: &[Work]) -> Vec<Entry> {
    entries(step, |it| !it.is_peer() && modes.contains(&it.mode), works)
}

fn peer(step: Step, modes: &[Mode], works: &[Work]) -> Vec<Entry> {
    entries(step, |it| it.is_peer() && modes.contains(&it.mode), works)
}

fn entries(step: Step, takes_part: impl Fn(&Contender) -> bool, works: &[Work]) -> Vec<Entry> {
    let of = |contender| works.iter().map(move |&work| Entry { step, contender, work });
    Contender::all().filter(takes_part).flat_map(of).collect()
}
