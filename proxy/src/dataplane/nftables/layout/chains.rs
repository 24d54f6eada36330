//! The chains of the table. All are NAT chains, so only a connection's first packet meets them.

use ipnet::IpNet;
use smol_str::{SmolStr, ToSmolStr, format_smolstr};

use super::Census;
use super::elements::{SHARD_MASK, ending_in, shard_chain};
use super::sets::{Lane, MASQUERADES, Scope, SetId};
use crate::dataplane::nftables::model::Address::{Destination, Source};
use crate::dataplane::nftables::model::{Chain, Expr, Hook, Mark, Rule, Statement, Verdict};
use crate::net::Family;
use crate::plan::{Masquerade, PodMatch};

const DROP: Statement = Statement::Verdict(Verdict::Drop);

pub(super) fn build(
    family: Family,
    census: &Census,
    pods: Option<&PodMatch>,
    mark: u32,
) -> Vec<Chain> {
    let mut builder = Builder { family, census, pods, mark, chains: Vec::new() };
    builder.hooks();
    for scope in Scope::ALL {
        builder.frontends(scope);
    }
    builder.chains.sort_by(|a, b| (a.hook.is_none(), &a.name).cmp(&(b.hook.is_none(), &b.name)));
    builder.chains
}

struct Builder<'a> {
    family: Family,
    census: &'a Census,
    pods: Option<&'a PodMatch>,
    mark: u32,
    chains: Vec<Chain>,
}

impl Builder<'_> {
    fn hooks(&mut self) {
        let (service, node_port) = (Scope::Service, Scope::NodePort);
        let arrival = vec![
            rule([is(service, SetId::Frontends), goto(service.to_smolstr())]),
            rule([
                Statement::In(Expr::Header(Destination), SetId::NodePortAddresses.name()),
                is(node_port, SetId::Frontends),
                goto(node_port.to_smolstr()),
            ]),
        ];
        let ends = Expr::Header(Source).and(Expr::Header(Destination));
        let departure = vec![
            // The bit is cleared, or a tunnel's outer packet would be masqueraded as well.
            rule([
                Statement::HasBit(Mark::Packet, self.mark),
                Statement::ClearBit(Mark::Packet, self.mark),
                Statement::Masquerade,
            ]),
            rule([
                Statement::HasBit(Mark::Connection, self.mark),
                Statement::In(ends, SetId::Hairpins.name()),
                Statement::Masquerade,
            ]),
        ];
        let translated = vec![rule([
            Statement::HasPriority(shunt_maps::TRANSLATED_PRIORITY),
            Statement::ClearPriority,
            Statement::SetBit(Mark::Connection, self.mark),
            Statement::Verdict(Verdict::Accept),
        ])];
        for (hook, rules) in [
            (Hook::Prerouting, [translated, arrival.clone()].concat()),
            (Hook::Output, arrival),
            (Hook::Postrouting, departure),
        ] {
            self.chains.push(Chain { name: hook.name().into(), hook: Some(hook), rules });
        }
    }

    /// Decides a connection that is known to be for a frontend.
    fn frontends(&mut self, scope: Scope) {
        let mut rules = vec![
            rule([is(scope, SetId::Restricted), jump(self.sources(scope))]),
            rule([is(scope, SetId::Rejected), Statement::Reject]),
            rule([Statement::SetBit(Mark::Connection, self.mark)]),
        ];
        for kind in MASQUERADES {
            let mut statements = vec![is(scope, |scope| SetId::Masqueraded(scope, kind))];
            statements.extend(self.not_from_pod().filter(|_| kind != Masquerade::Always));
            statements.extend((kind == Masquerade::NodeOnly).then_some(Statement::FromNode(true)));
            statements.push(Statement::SetBit(Mark::Packet, self.mark));
            rules.push(Rule(statements));
        }

        let outside = Lane { scope, outside: true };
        let outside_rules = self.lane(outside);
        let mut statements = vec![is(scope, SetId::Local)];
        statements.extend(self.not_from_pod());
        statements.push(Statement::FromNode(false));
        statements.push(goto(self.add(outside.to_smolstr(), outside_rules)));
        rules.push(Rule(statements));

        rules.extend(self.lane(Lane { scope, outside: false }));
        self.add(scope.to_smolstr(), rules);
    }

    /// One hash lookup per prefix length in use. A set of intervals would need a single lookup,
    /// but the kernel copies all of it on every change.
    fn sources(&mut self, scope: Scope) -> SmolStr {
        let admit = |set| {
            let SetId::Sources(of, length) = set else { return None };
            let mask = IpNet::new(self.family.unspecified(), length).ok()?.netmask();
            let key = frontend(scope).and(Expr::Masked(Source, mask));
            let admitted = [Statement::In(key, set.name()), Statement::Verdict(Verdict::Return)];
            (of == scope).then(|| rule(admitted))
        };
        let rules = self.census.sets().filter_map(admit).chain([rule([DROP])]).collect();
        self.add(format_smolstr!("{scope}-sources"), rules)
    }

    /// The rules that send a connection to one of the lane's backends, or drop it.
    fn lane(&mut self, lane: Lane) -> Vec<Rule> {
        let mut rules = Vec::new();
        if self.census.uses(SetId::Affinity(lane)) {
            rules.push(rule([tag_service(lane), goto(self.affinity(lane))]));
        }
        if lane == Lane::MAIN {
            for set in self.census.sets() {
                if let SetId::Backends(_, Some(shard)) = set {
                    self.add(shard_chain(shard), self.pick_backend(lane, set));
                }
            }
            let shard = Expr::Masked(Destination, ending_in(SHARD_MASK, self.family));
            rules.extend([rule([Statement::Dispatch(shard, SetId::Shards.name())]), rule([DROP])]);
        } else {
            rules.extend(self.pick_backend(lane, SetId::Backends(lane, None)));
        }
        rules
    }

    fn pick_backend(&self, lane: Lane, slots: SetId) -> Vec<Rule> {
        self.pick(frontend(lane.scope), slots, |backend| rule([Statement::Dnat(backend)]))
    }

    /// One draw per backend count in use, from the highest down. A frontend of `n` backends fills
    /// slots 0 to `n - 1`, so a draw from more slots hits each of them equally or misses, and its
    /// own draw always hits. Slot 0 comes last, for a packet that a change overtakes half-way.
    fn pick(&self, frontend: Expr, slots: SetId, take: impl Fn(Expr) -> Rule) -> Vec<Rule> {
        let counts = self.census.numbers(slots).rev().filter(|count| *count > 1);
        let counts = counts.chain(self.census.uses(slots).then_some(1));
        let draws = counts.map(|count| frontend.and(Expr::Random(count)).lookup(slots.name()));
        draws.map(take).chain([rule([DROP])]).collect()
    }

    /// Affinity needs the result of one lookup as the key of the next, and nftables has no
    /// variables. The packet's own addresses serve, since conntrack remembers the real ones: the
    /// source holds the Service port's tag and the destination a backend's. Every way out of
    /// these chains restores the source and translates the destination, or drops the packet.
    fn affinity(&mut self, lane: Lane) -> SmolStr {
        let (frontend, pins) = (original_frontend(lane.scope), SetId::Pins.name());
        let (key, value) = (self.pin_key(), Expr::Header(Destination));

        let timeouts = SetId::Timeouts(lane);
        let renew = |seconds| {
            let (map, key, value) = (pins.clone(), key.clone(), value.clone());
            rule([
                Statement::In(frontend.and(Expr::Constant(seconds)), timeouts.name()),
                Statement::Remember { map, key, value, seconds },
            ])
        };
        let mut rules: Vec<Rule> = self.census.numbers(timeouts).map(renew).collect();
        rules.push(rule([
            Statement::Rewrite(Source, Expr::Original(Source)),
            Statement::Dnat(frontend.and(value.clone()).lookup(SetId::Tagged(lane).name())),
        ]));
        // The pinned backend is not on offer: let it go, and return to pick another.
        let forget = Statement::Forget { map: pins.clone(), key: key.clone(), value };
        rules.push(rule([tag_service(lane), forget]));
        let pinned = self.add(format_smolstr!("{lane}-pinned"), rules);

        let try_tag = |tag| rule([Statement::Rewrite(Destination, tag), jump(pinned.clone())]);
        let mut rules = vec![try_tag(key.lookup(pins))];
        rules.extend(self.pick(frontend, SetId::Candidates(lane), try_tag));
        self.add(format_smolstr!("{lane}-affinity"), rules)
    }

    /// The client and the Service port's tag. For IPv6 they are hashed to 64 bits, because nft
    /// 1.0.6 aborts on a rule that updates a map by a key of more than 16 bytes.
    fn pin_key(&self) -> Expr {
        let key = Expr::Original(Source).and(Expr::Header(Source));
        let hash = |seed| Expr::Hash { of: Box::new(key.clone()), seed };
        match self.family {
            Family::V4 => key,
            Family::V6 => hash(1).and(hash(2)),
        }
    }

    fn not_from_pod(&self) -> Option<Statement> {
        self.pods.map(|pods| match pods {
            PodMatch::Source(range) => Statement::SourceNotIn(*range),
            PodMatch::Link(name) => Statement::LinkIsNot(name.clone()),
            PodMatch::LinkPrefix(prefix) => Statement::LinkLacksPrefix(prefix.clone()),
        })
    }

    fn add(&mut self, name: SmolStr, rules: Vec<Rule>) -> SmolStr {
        self.chains.push(Chain { name: name.clone(), hook: None, rules });
        name
    }
}

fn tag_service(lane: Lane) -> Statement {
    Statement::Rewrite(Source, original_frontend(lane.scope).lookup(SetId::Affinity(lane).name()))
}

fn frontend(scope: Scope) -> Expr {
    frontend_at(scope, Expr::Header(Destination))
}

fn original_frontend(scope: Scope) -> Expr {
    frontend_at(scope, Expr::Original(Destination))
}

fn frontend_at(scope: Scope, address: Expr) -> Expr {
    match scope {
        Scope::Service => address.and(Expr::Protocol).and(Expr::Port),
        Scope::NodePort => Expr::Protocol.and(Expr::Port),
    }
}

/// Tests whether the packet's frontend is in a set.
fn is(scope: Scope, set: impl FnOnce(Scope) -> SetId) -> Statement {
    Statement::In(frontend(scope), set(scope).name())
}

fn goto(chain: SmolStr) -> Statement {
    Statement::Verdict(Verdict::Goto(chain))
}

fn jump(chain: SmolStr) -> Statement {
    Statement::Verdict(Verdict::Jump(chain))
}

fn rule<const N: usize>(statements: [Statement; N]) -> Rule {
    Rule(statements.into())
}
