//! The chains of the table. All but `clear-direct` are NAT chains, which see only a connection's
//! first packet.

use ipnet::IpNet;
use shunt_maps::{PICK_CLASS, PICK_SEED, PICK_SLOTS};
use smol_str::{SmolStr, ToSmolStr, format_smolstr};

use super::UseCounts;
use super::elements::{ending_in, shard_chain};
use super::refusal;
use super::sets::{Choice, KeyKind, MASQUERADES, SHARD_MASK, SetId, Tags, Traffic};
use super::size::SizeClass;
use super::values::PRIORITY_TAG_PREFIX;
use crate::config::{DataplaneSettings, Marks};
use crate::dataplane::nftables::model::Address::{Destination, Source};
use crate::dataplane::nftables::model::{
    Chain, Expr, Hook, HookPoint, Mark, Object, Rule, Statement, Verdict,
};
use crate::net::Family;
use crate::plan::{DIRECT_ID_PREFIX, FamilyPlan, Masquerade, PodMatch};
use crate::refusals::Reason;

const DROP: Statement = Statement::Verdict(Verdict::Drop);
/// Direct forwarding has delivered the packet, and its priority is the id of its backend.
const HAS_DIRECT_PICK: Statement =
    Statement::HasPriorityClass { class: (DIRECT_ID_PREFIX as u16) << 8, mask: 0xff00 };
/// Counts the connections whose backend eBPF picked.
pub(crate) const PICK_COUNTER: &str = "ebpf-picks";
/// The upper half of the priority of a heartbeat's packet.
pub(crate) const HEARTBEAT_CLASS: u16 = 0x736a;
/// How long after its last heartbeat shunt counts as running.
pub(crate) const HEARTBEAT_SECONDS: u32 = 1;

#[derive(Clone, Copy, Debug)]
pub(crate) struct RuleOptions {
    pub marks: Marks,
    /// In ebpf mode: use the slot that the tc program picked, where the frontend has it.
    pub takes_picks: bool,
    /// Without a heartbeat, serve only the connections that a gate lets through.
    pub is_gated: bool,
    pub logs_refusals: bool,
    pub tags: Tags,
}

impl RuleOptions {
    pub(crate) fn plain(settings: &DataplaneSettings) -> RuleOptions {
        let (marks, logs_refusals) = (settings.marks(), settings.logs_refusals);
        RuleOptions {
            marks,
            takes_picks: false,
            is_gated: true,
            logs_refusals,
            tags: Tags::InAddresses,
        }
    }
}

/// Gives a packet with a pick its priority back. The program only picks where that was zero.
pub(crate) fn clear_pick() -> Rule {
    rule([Statement::HasPriorityClass { class: PICK_CLASS, mask: !1 }, Statement::ClearPriority])
}

pub(super) fn build(
    family: Family,
    use_counts: &UseCounts,
    shared: &FamilyPlan,
    RuleOptions { marks, takes_picks, is_gated, logs_refusals, .. }: RuleOptions,
) -> Vec<Chain> {
    let pods = shared.pods.as_ref();
    let chains = if logs_refusals { refusal::chains() } else { Vec::new() };
    let mut builder =
        Builder { family, use_counts, pods, marks, takes_picks, logs_refusals, chains };
    for point in HookPoint::DNAT {
        let localhost = shared.localhost_node_ports.filter(|_| point == HookPoint::Output);
        builder.arrival(point, localhost, is_gated);
    }
    builder.departure();
    if use_counts.uses(SetId::Direct) {
        let clear = rule([HAS_DIRECT_PICK, Statement::ClearPriority]);
        builder.attach("clear-direct".into(), Hook::AFTER_DNAT, vec![clear]);
    }
    for kind in KeyKind::ALL {
        builder.frontends(kind);
    }
    builder.chains.sort_by(|a, b| (a.hook.is_none(), &a.name).cmp(&(b.hook.is_none(), &b.name)));
    builder.chains
}

pub(super) struct Builder<'a> {
    family: Family,
    pub use_counts: &'a UseCounts,
    pods: Option<&'a PodMatch>,
    marks: Marks,
    takes_picks: bool,
    logs_refusals: bool,
    chains: Vec<Chain>,
}

impl Builder<'_> {
    /// While shunt runs, it translates before any other owner's NAT chain. Otherwise it does so after
    /// them all, and only through a gate: see `gate.rs`.
    fn arrival(&mut self, point: HookPoint, localhost: Option<IpNet>, is_gated: bool) {
        let for_frontends = |action: &dyn Fn(KeyKind) -> Statement| {
            let (service, node_port) = (KeyKind::Service, KeyKind::NodePort);
            let at_node = Statement::In(Expr::Header(Destination), SetId::NodePortAddresses.name());
            let places = [at_node].into_iter().chain(localhost.map(Statement::DestinationIn));
            let mut rules = vec![rule([is(service, SetId::Frontends), action(service)])];
            rules.extend(
                places.map(|at| rule([at, is(node_port, SetId::Frontends), action(node_port)])),
            );
            rules
        };
        let name = |suffix| format_smolstr!("{}-{suffix}", point.name());
        let serve = self.add(name("frontends"), for_frontends(&|kind| goto(kind.to_smolstr())));
        let set = SetId::Heartbeat.name();
        let key = Expr::Masked(Destination, self.family.unspecified());
        let (mut early, mut late) = (Vec::new(), Vec::new());
        if point == HookPoint::Output {
            let (set, key) = (set.clone(), key.clone());
            early.push(rule([
                Statement::HasPriorityClass { class: HEARTBEAT_CLASS, mask: !0 },
                Statement::UpdateMember { set, key, seconds: HEARTBEAT_SECONDS },
                DROP,
            ]));
        }
        early.push(rule([Statement::In(key, set), goto(serve.clone())]));
        if is_gated {
            early.extend(for_frontends(&|_| {
                Statement::SetBit(Mark::Connection, self.marks.connection)
            }));
            late.push(rule([
                Statement::HasBit(Mark::Connection, self.marks.connection),
                Statement::ClearBit(Mark::Connection, self.marks.connection),
                Statement::Verdict(Verdict::Return),
            ]));
        }
        late.push(rule([goto(serve)]));
        self.attach(point.name().into(), Hook::dnat(point, -1), early);
        self.attach(name("late"), Hook::dnat(point, 2), late);
    }

    fn departure(&mut self) {
        let ends = Expr::Header(Source).and(Expr::Header(Destination));
        let departure = vec![
            // The bit is cleared, or a tunnel's outer packet would be masqueraded as well.
            rule([
                Statement::HasBit(Mark::Packet, self.marks.masquerade),
                Statement::ClearBit(Mark::Packet, self.marks.masquerade),
                Statement::Masquerade,
            ]),
            rule([
                Statement::HasBit(Mark::Connection, self.marks.connection),
                Statement::In(ends, SetId::Hairpins.name()),
                Statement::Masquerade,
            ]),
        ];
        let clear_tag = self.use_counts.uses(SetId::FrontendPins).then(|| {
            let class = u16::from(PRIORITY_TAG_PREFIX) << 8;
            rule([Statement::HasPriorityClass { class, mask: 0xff00 }, Statement::ClearPriority])
        });
        let rules = clear_tag.into_iter().chain(departure).collect();
        self.attach(Hook::SNAT.point.name().into(), Hook::SNAT, rules);
    }

    /// Decides a connection that is known to be for a frontend.
    fn frontends(&mut self, kind: KeyKind) {
        let mut rules = vec![
            rule([is(kind, SetId::Restricted), jump(self.sources(kind))]),
            rule([is(kind, SetId::Rejected), self.refuse(Reason::NoEndpoints)]),
            rule([Statement::SetBit(Mark::Connection, self.marks.connection)]),
        ];
        if kind == KeyKind::Service && self.use_counts.uses(SetId::Direct) {
            let backend = frontend(kind).and(Expr::Priority).lookup(SetId::Direct.name());
            rules.push(rule([HAS_DIRECT_PICK, Statement::Dnat(backend)]));
        }
        // The test for a pod comes first, since it is cheaper than the lookup that it may save.
        for clients in MASQUERADES {
            let not_from_pod = self.not_from_pod().filter(|_| clients != Masquerade::Always);
            let mut statements = Vec::from_iter(not_from_pod);
            statements.push(is(kind, |kind| SetId::Masqueraded(kind, clients)));
            statements
                .extend((clients == Masquerade::NodeOnly).then_some(Statement::FromNode(true)));
            statements.push(Statement::SetBit(Mark::Packet, self.marks.masquerade));
            rules.push(Rule(statements));
        }

        let outside = Traffic { kind, outside: true };
        let outside_rules = self.pick_rules(outside);
        let mut statements = Vec::from_iter(self.not_from_pod());
        statements.extend([is(kind, SetId::Local), Statement::FromNode(false)]);
        statements.push(goto(self.add(outside.to_smolstr(), outside_rules)));
        rules.push(Rule(statements));

        rules.extend(self.pick_rules(Traffic { kind, outside: false }));
        self.add(kind.to_smolstr(), rules);
    }

    /// One hash lookup per prefix length in use. A set of intervals would need a single lookup,
    /// but the kernel copies all of it on every change.
    fn sources(&mut self, kind: KeyKind) -> SmolStr {
        let admit = |set| {
            let SetId::Sources(of, length) = set else { return None };
            let mask = IpNet::new(self.family.unspecified(), length).ok()?.netmask();
            let key = frontend(kind).and(Expr::Masked(Source, mask));
            let admitted = [Statement::In(key, set.name()), Statement::Verdict(Verdict::Return)];
            (of == kind).then(|| rule(admitted))
        };
        let refuse = rule([self.refuse(Reason::SourceRange)]);
        let rules = self.use_counts.sets().filter_map(admit).chain([refuse]).collect();
        self.add(format_smolstr!("{kind}-sources"), rules)
    }

    /// The rules that send a connection to one of its frontend's backends, or drop it.
    fn pick_rules(&mut self, traffic: Traffic) -> Vec<Rule> {
        let mut rules = Vec::new();
        if self.use_counts.uses(SetId::Affinity(traffic)) {
            rules.push(rule([tag_service(traffic), goto(self.affinity(traffic))]));
        }
        if self.use_counts.uses(SetId::PriorityTagged(traffic)) {
            let (chain, sticky) = (
                self.priority_affinity(traffic),
                self.by_timeout(traffic, &frontend(traffic.kind)),
            );
            rules.extend(sticky.into_iter().map(|(_, has_it)| rule([has_it, goto(chain.clone())])));
        }
        if traffic == Traffic::MAIN {
            for set in self.use_counts.sets() {
                if let SetId::Backends(_, Some(shard)) = set {
                    let rules = self.pick_backend(traffic, set);
                    self.add(shard_chain(shard), rules);
                }
            }
            let shard = Expr::Masked(Destination, ending_in(SHARD_MASK, self.family));
            rules.push(rule([Statement::VerdictMap(shard, SetId::Shards.name())]));
        } else {
            rules.extend(self.pick_backend(traffic, SetId::Backends(traffic, None)));
        }
        rules.extend(self.schedule(traffic, Choice::Backend));
        rules.push(rule([self.refuse(Reason::LocalPolicy)]));
        rules
    }

    fn pick_backend(&mut self, traffic: Traffic, slots: SetId) -> Vec<Rule> {
        let frontend = frontend(traffic.kind);
        let picked = self.picked(traffic, &frontend, slots).map(|(has_pick, backend)| {
            rule([has_pick, Statement::CountedDnat(backend, pick_counter())])
        });
        let drawn =
            self.pick(traffic, &frontend, slots, |backend| rule([Statement::Dnat(backend)]));
        picked.into_iter().chain(drawn).collect()
    }

    /// The test for a pick by eBPF among this traffic's slots, and the lookup of that slot. The
    /// map holds only backends that the client may reach, so a stale pick can only miss.
    pub(super) fn picked(
        &self,
        traffic: Traffic,
        frontend: &Expr,
        slots: SetId,
    ) -> Option<(Statement, Expr)> {
        (self.takes_picks && self.use_counts.uses(slots)).then(|| {
            let class = PICK_CLASS + u16::from(traffic.outside);
            let of = Box::new(Expr::PriorityMinor);
            let slot = Expr::Hash { of, modulus: PICK_SLOTS, seed: PICK_SEED };
            (
                Statement::HasPriorityClass { class, mask: !0 },
                frontend.and(slot).lookup(slots.name()),
            )
        })
    }

    /// A large frontend goes to the chain of its size class. For the others there is one rule per
    /// slot count in use, from the highest down. Each looks up a random slot below its count. A
    /// frontend fills slots 0 to `n - 1`, so a rule for a higher count either misses or hits each
    /// slot equally often, and the rule for `n` always hits. A last rule tries slot 0, in case the
    /// frontend's size changed while the packet was in these chains.
    fn pick(
        &mut self,
        traffic: Traffic,
        frontend: &Expr,
        slots: SetId,
        take: impl Fn(Expr) -> Rule,
    ) -> Vec<Rule> {
        let draw = |modulus| take(frontend.and(Expr::Random(modulus)).lookup(slots.name()));
        let (use_counts, mut rules) = (self.use_counts, Vec::new());
        let classes = || use_counts.numbers(slots).map(SizeClass);
        for class @ SizeClass(limit) in classes().filter(|class| !class.is_exact()) {
            let draws = class.moduli().map(draw).collect();
            let chain = self.add(format_smolstr!("{slots}-to-{limit}"), draws);
            let sized = frontend.and(Expr::Constant(limit));
            rules.push(rule([Statement::In(sized, SetId::Sizes(traffic).name()), jump(chain)]));
        }
        let counts = classes().rev().filter(|class| class.is_exact() && class.0 > 1);
        let counts = counts.map(|class| class.0).chain(use_counts.uses(slots).then_some(1));
        rules.extend(counts.map(draw));
        rules
    }

    /// Affinity needs the result of one lookup as the key of the next, and nftables has no
    /// variables. So the packet's addresses are used as variables, which is safe because conntrack
    /// has the real ones: the source holds the Service port's tag, and the destination a backend's.
    /// Every exit from these chains restores the source and translates the destination, or drops.
    fn affinity(&mut self, traffic: Traffic) -> SmolStr {
        let (frontend, pins) = (original_frontend(traffic.kind), SetId::Pins.name());
        let (key, value) = (self.pin_key(), Expr::Header(Destination));

        let mut rules = self.renewals(traffic, &frontend, (&pins, &key, &value));
        rules.push(rule([
            Statement::Rewrite(Source, Expr::Original(Source)),
            Statement::Dnat(frontend.and(value.clone()).lookup(SetId::Tagged(traffic).name())),
        ]));
        // The pinned backend is gone: delete the pin, and return to pick another.
        let forget = Statement::DeleteEntry { map: pins.clone(), key: key.clone(), value };
        rules.push(rule([tag_service(traffic), forget]));
        let pinned = self.add(format_smolstr!("{traffic}-pinned"), rules);

        let try_tag = |tag| rule([Statement::Rewrite(Destination, tag), jump(pinned.clone())]);
        let mut rules = vec![try_tag(key.lookup(pins))];
        let candidates = SetId::Candidates(traffic);
        rules.extend(self.picked(traffic, &frontend, candidates).map(|(has_pick, tag)| {
            let (take, count) =
                (Statement::Rewrite(Destination, tag), Statement::Use(pick_counter()));
            rule([has_pick, take, count, jump(pinned.clone())])
        }));
        rules.extend(self.pick(traffic, &frontend, candidates, try_tag));
        self.finish_affinity(traffic, Choice::Tag, rules, pinned)
    }

    /// The same with one variable, the packet's priority. It holds the backend's tag.
    fn priority_affinity(&mut self, traffic: Traffic) -> SmolStr {
        let (frontend, pins) = (frontend(traffic.kind), SetId::FrontendPins.name());
        let client = Expr::Header(Source).and(Expr::Header(Destination));
        let (key, value) = (hashed(client.and(Expr::Protocol).and(Expr::Port)), Expr::Priority);

        let mut rules = self.renewals(traffic, &frontend, (&pins, &key, &value));
        let backend = frontend.and(value.clone()).lookup(SetId::PriorityTagged(traffic).name());
        rules.push(rule([Statement::Dnat(backend)]));
        rules.push(rule([Statement::DeleteEntry { map: pins.clone(), key: key.clone(), value }]));
        let pinned = self.add(format_smolstr!("{traffic}-pinned"), rules);

        let try_tag = |tag| rule([Statement::SetPriority(tag), jump(pinned.clone())]);
        let mut rules = vec![try_tag(key.lookup(pins))];
        rules.extend(self.pick(traffic, &frontend, SetId::PriorityCandidates(traffic), try_tag));
        self.finish_affinity(traffic, Choice::PriorityTag, rules, pinned)
    }

    /// A scheduler makes the pick for a client that the `rules` have not served.
    fn finish_affinity(
        &mut self,
        traffic: Traffic,
        choice: Choice,
        mut rules: Vec<Rule>,
        pinned: SmolStr,
    ) -> SmolStr {
        if let Some(schedule) = self.schedule(traffic, choice) {
            rules.extend([schedule, rule([jump(pinned)])]);
        }
        rules.push(rule([self.refuse(Reason::LocalPolicy)]));
        self.add(format_smolstr!("{traffic}-affinity"), rules)
    }

    /// The rules that make or renew a pin, with its frontend's timeout.
    fn renewals(
        &self,
        traffic: Traffic,
        frontend: &Expr,
        (map, key, value): (&SmolStr, &Expr, &Expr),
    ) -> Vec<Rule> {
        let renew = |(seconds, has_it)| {
            let (map, key, value) = (map.clone(), key.clone(), value.clone());
            rule([has_it, Statement::UpdateEntry { map, key, value, seconds }])
        };
        self.by_timeout(traffic, frontend).into_iter().map(renew).collect()
    }

    /// Each affinity timeout in use, with the test whether the frontend has it.
    fn by_timeout(&self, traffic: Traffic, frontend: &Expr) -> Vec<(u32, Statement)> {
        let timeouts = SetId::Timeouts(traffic);
        let test = |seconds| Statement::In(frontend.and(Expr::Constant(seconds)), timeouts.name());
        self.use_counts.numbers(timeouts).map(|seconds| (seconds, test(seconds))).collect()
    }

    /// The client and the Service port's tag.
    fn pin_key(&self) -> Expr {
        let key = Expr::Original(Source).and(Expr::Header(Source));
        match self.family {
            Family::V4 => key,
            Family::V6 => hashed(key),
        }
    }

    fn refuse(&self, reason: Reason) -> Statement {
        if self.logs_refusals {
            goto(refusal::chain_name(reason))
        } else {
            refusal::verdict(reason)
        }
    }

    fn not_from_pod(&self) -> Option<Statement> {
        self.pods.map(|pods| match pods {
            PodMatch::Source(range) => Statement::SourceNotIn(*range),
            PodMatch::Link(name) => Statement::LinkIsNot(name.clone()),
            PodMatch::LinkPrefix(prefix) => Statement::LinkLacksPrefix(prefix.clone()),
        })
    }

    fn attach(&mut self, name: SmolStr, hook: Hook, rules: Vec<Rule>) {
        self.chains.push(Chain { name, hook: Some(hook), rules });
    }

    pub(super) fn add(&mut self, name: SmolStr, rules: Vec<Rule>) -> SmolStr {
        self.chains.push(Chain { name: name.clone(), hook: None, rules });
        name
    }
}

/// 64 bits, because nft 1.0.6 aborts on a rule that updates a map by a key of more than 16 bytes.
fn hashed(key: Expr) -> Expr {
    let hash = |seed| Expr::Hash { of: Box::new(key.clone()), modulus: u32::MAX, seed };
    hash(1).and(hash(2))
}

pub(super) fn pick_counter() -> Object {
    Object::Counter(PICK_COUNTER.into())
}

fn tag_service(traffic: Traffic) -> Statement {
    Statement::Rewrite(
        Source,
        original_frontend(traffic.kind).lookup(SetId::Affinity(traffic).name()),
    )
}

pub(super) fn frontend(kind: KeyKind) -> Expr {
    frontend_at(kind, Expr::Header(Destination))
}

pub(super) fn original_frontend(kind: KeyKind) -> Expr {
    frontend_at(kind, Expr::Original(Destination))
}

fn frontend_at(kind: KeyKind, address: Expr) -> Expr {
    match kind {
        KeyKind::Service => address.and(Expr::Protocol).and(Expr::Port),
        KeyKind::NodePort => Expr::Protocol.and(Expr::Port),
    }
}

/// Tests whether the packet's frontend is in a set.
fn is(kind: KeyKind, set: impl FnOnce(KeyKind) -> SetId) -> Statement {
    Statement::In(frontend(kind), set(kind).name())
}

pub(super) fn goto(chain: SmolStr) -> Statement {
    Statement::Verdict(Verdict::Goto(chain))
}

pub(super) fn jump(chain: SmolStr) -> Statement {
    Statement::Verdict(Verdict::Jump(chain))
}

pub(super) fn rule<const N: usize>(statements: [Statement; N]) -> Rule {
    Rule(statements.into())
}
