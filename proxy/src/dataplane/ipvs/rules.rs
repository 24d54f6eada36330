//! The iptables rules around IPVS. All but those of [`inside`] look frontends up in sets, so they
//! are the same for any number of Services. Pure.

use super::compile::steering_mark;
use super::inside;
use super::state::{REPLY_MARK, Set};
use crate::config::DataplaneSettings;
use crate::dataplane::xtables::refusal_log::RefusalLog;
use crate::dataplane::xtables::syntax::{self, FROM_NODE};
use crate::dataplane::xtables::{Chain, IptablesTable, Jump, Rules, names};
use crate::net::Family;
use crate::plan::Plan;
use crate::refusals::Reason;

const GUARD: &str = "SHUNT-IPVS-GUARD";
const STEER: &str = "SHUNT-IPVS-STEER";
const ARRIVE: &str = "SHUNT-IPVS-ARRIVE";
const REPLY: &str = "SHUNT-IPVS-REPLY";
const SERVE: &str = "SHUNT-IPVS-SERVE";
const OUT_OF_RANGE: &str = "SHUNT-IPVS-OUT-OF-RANGE";
const NO_LOCAL: &str = "SHUNT-IPVS-NO-LOCAL";
const NO_LOCAL_OUTSIDE: &str = "SHUNT-IPVS-NO-LOCAL-OUTSIDE";
const LOG: RefusalLog = RefusalLog("SHUNT-IPVS-LOG-");
const UNLESS_POD: &str = "SHUNT-IPVS-MASQ-UNLESS-POD";
const ACCEPT: &str = "SHUNT-IPVS-ACCEPT";
const DRAIN_STEER: &str = "SHUNT-DRAIN-STEER";
const DRAIN_ARRIVE: &str = "SHUNT-DRAIN-ARRIVE";
const DRAIN_FORWARD: &str = "SHUNT-DRAIN-FORWARD";
const DRAIN_ACCEPT: &str = "SHUNT-DRAIN-ACCEPT";

const NEW: &str = "-m conntrack --ctstate NEW";
/// IPVS never schedules from FTP's data port, and hands such a packet to the node's own sockets.
const FTP_DATA: u16 = 20;

/// The nat table is written last, because that replaces the DNAT rules of an earlier mode.
pub(super) fn tables<'a>(
    plan: &'a Plan,
    settings: &'a DataplaneSettings,
    family: Family,
) -> [Rules<'a>; 3] {
    let pods = plan.families.get(&family).and_then(|family| family.pods.as_ref());
    let writer = RuleBuilder {
        family,
        from_pod: pods.map(|pods| syntax::from_pod(pods).to_string()),
        mark: settings.mark,
        connection_mark: settings.connection_mark,
        steering: steering_mark(settings),
        logs_refusals: settings.logs_refusals,
    };
    [writer.mangle(), writer.filter(), writer.nat(plan)]
}

/// What the connections that IPVS already has need, beside another mode's rules. `steering` is the
/// mark that steers external addresses, which kube-proxy's ipvs mode does not have.
pub(super) fn draining(family: Family, steering: Option<u32>) -> Vec<Rules<'static>> {
    let fixed = |table, jumps, chains| Rules::fixed(table, names::is_drain_chain, jumps, chains);
    let accept =
        Chain::new(DRAIN_ACCEPT).with(format_args!("{}-j ACCEPT", to(Set::Servers, family)));
    let jumps = vec![
        shield_jump(),
        Jump::last("INPUT", "shunt accepts draining connections", DRAIN_ACCEPT),
    ];
    let mut tables = vec![fixed(IptablesTable::Filter, jumps, vec![shield(family), accept])];
    let Some(bit) = steering else { return tables };

    let steered = to(Set::Steered, family);
    let jump = |from, comment, chain| Jump::first(from, steered.trim_end(), comment, chain);
    let jumps = vec![
        jump("PREROUTING", "shunt steers draining connections", DRAIN_STEER),
        jump("INPUT", "shunt clears the mark of draining connections", DRAIN_ARRIVE),
        jump("FORWARD", "shunt leaves forwarded connections alone", DRAIN_FORWARD),
    ];
    let chains = vec![
        steer(Chain::new(DRAIN_STEER).with("-m conntrack ! --ctstatus CONFIRMED -j RETURN"), bit),
        Chain::new(DRAIN_ARRIVE).with(inside::clear_mark(bit)),
        // For a backend at the frontend's own address, whose new connections show no DNAT.
        Chain::new(DRAIN_FORWARD).with(format_args!("{NEW} {}", names::mark_connection(bit))),
    ];
    tables.push(fixed(IptablesTable::Mangle, jumps, chains));
    tables
}

/// Marks the packet for local delivery, unless rules translate its connection.
fn steer(chain: Chain, bit: u32) -> Chain {
    chain
        .with("-m conntrack --ctstate DNAT -j RETURN")
        .with(format_args!("{} -j RETURN", names::marked_connection(bit)))
        .with(names::mark_packet(bit))
}

/// Rejects what would reach the node's own ports through a Service's address.
fn shield(family: Family) -> Chain {
    let (addresses, unserved) = (Set::ClusterIps.of(family), not_to(Set::Servers, family));
    let reject = syntax::reject(family);
    Chain::new(names::IPVS_FILTER)
        .with("-m conntrack ! --ctstate NEW -j RETURN")
        .with(format_args!("-m set --match-set {addresses} dst {unserved}{reject}"))
}

/// As kube-proxy writes it, so that it does not add a second.
fn shield_jump() -> Jump {
    Jump::first("INPUT", "", "kubernetes ipvs access filter", names::IPVS_FILTER)
}

fn to(set: Set, family: Family) -> String {
    format!("-m set --match-set {} dst,dst ", set.of(family))
}

fn not_to(set: Set, family: Family) -> String {
    format!("-m set ! --match-set {} dst,dst ", set.of(family))
}

/// A match ends with a space, as in [`syntax`].
struct RuleBuilder {
    family: Family,
    from_pod: Option<String>,
    mark: u32,
    connection_mark: u32,
    steering: u32,
    logs_refusals: bool,
}

impl RuleBuilder {
    fn mangle(&self) -> Rules<'static> {
        let turned = syntax::to(self.family.loopback());
        let mut guard =
            Chain::new(GUARD).with(format_args!("{turned}-m conntrack --ctstate DNAT -j DROP"));
        self.refused().iter().for_each(|refused| guard.push(format_args!("{refused}-j DROP")));
        guard.push(format_args!("{}-j RETURN", self.not_to(Set::DropOutside)));
        for inside in self.inside_clients() {
            guard.push(format_args!("{inside}-j RETURN"));
        }
        guard.push("-j DROP");

        // Only our nat rules set the mark, so the guard lapses once kube-proxy has replaced them.
        let served_here = format!("{NEW} {}", names::marked_connection(self.connection_mark));

        let (steered, bit) = (self.to(Set::Steered), self.steering);
        let steer = steer(Chain::new(STEER), bit);
        let arrive = Chain::new(ARRIVE).with(inside::clear_mark(bit));
        let replies = format!("-m conntrack --ctdir REPLY {}", self.to(Set::Servers));
        let reply =
            Chain::new(REPLY).with(format_args!("-j MARK --set-xmark {REPLY_MARK:#x}/0xffffffff"));

        let jumps = vec![
            Jump::first("INPUT", replies.trim_end(), "shunt keeps replies from IPVS", REPLY),
            Jump::first(
                "PREROUTING",
                steered.trim_end(),
                "shunt steers external addresses to IPVS",
                STEER,
            ),
            Jump::first("INPUT", steered.trim_end(), "shunt clears its steering mark", ARRIVE),
            Jump::first("INPUT", &served_here, "shunt guards Services", GUARD),
            Jump::first(
                "POSTROUTING",
                &format!("{turned}{served_here}"),
                "shunt guards Services",
                GUARD,
            ),
        ];
        let owns = |chain: &str| {
            names::is_proxy_chain(IptablesTable::Mangle)(chain) || names::is_drain_chain(chain)
        };
        Rules::fixed(IptablesTable::Mangle, owns, jumps, vec![guard, steer, arrive, reply])
    }

    fn filter(&self) -> Rules<'static> {
        let reject = syntax::reject(self.family);
        let served = self.to(Set::Servers);
        let shield = shield(self.family)
            .with(format_args!("-p tcp -m tcp --sport {FTP_DATA} {served}{reject}"))
            .with(format_args!("-p udp -m udp --sport {FTP_DATA} {served}{reject}"));
        // In this mode Service traffic passes INPUT, where a DROP policy must not stop it.
        let accept = Chain::new(ACCEPT).with(format_args!("{served}-j ACCEPT"));

        let jumps =
            vec![shield_jump(), Jump::last("INPUT", "shunt accepts Service traffic", ACCEPT)];
        let owns = |chain: &str| {
            names::is_proxy_chain(IptablesTable::Filter)(chain) || names::is_drain_chain(chain)
        };
        Rules::fixed(IptablesTable::Filter, owns, jumps, vec![shield, accept])
    }

    fn nat(self, plan: &Plan) -> Rules<'_> {
        let chains = move |visit: &mut dyn FnMut(Chain)| {
            inside::chains(plan, self.family, self.steering, visit);
            if self.logs_refusals {
                LOG.chains().chain([self.log_outside_clients()]).for_each(&mut *visit);
            }
            let served = self.to(Set::Servers);
            let services = Chain::new(names::SERVICES).with(format_args!("{served}-j {SERVE}"));
            let fixed = [
                names::mark_masq_chain(self.mark),
                self.masquerade_unless_pod(),
                self.refuse(OUT_OF_RANGE, Reason::SourceRange),
                self.refuse(NO_LOCAL, Reason::LocalPolicy),
                self.serve(),
                services,
                self.postrouting(),
            ];
            fixed.into_iter().for_each(visit);
        };
        Rules {
            table: IptablesTable::Nat,
            owns: names::is_proxy_chain(IptablesTable::Nat),
            jumps: names::nat_jumps(),
            chains: Box::new(chains),
        }
    }

    /// Sees the first packet of each connection to a virtual server.
    fn serve(&self) -> Chain {
        let mut serve = Chain::new(SERVE).with(names::mark_connection(self.connection_mark));
        let cluster_ips = Set::ClusterIps.of(self.family);
        let masquerades = [
            (self.to(Set::MasqueradeAll), names::MARK_MASQ),
            (self.to(Set::MasqueradeUnlessPod), UNLESS_POD),
            (self.to(Set::MasqueradeNode) + FROM_NODE, UNLESS_POD),
            // The node uses a cluster IP as its source for that IP, and no backend can reply to it.
            (format!("-m set --match-set {cluster_ips} src "), names::MARK_MASQ),
        ];
        for (matches, chain) in masquerades {
            serve.push(format_args!("{matches}-j {chain}"));
        }
        for (refused, chain) in self.refused().iter().zip([OUT_OF_RANGE, NO_LOCAL]) {
            serve.push(format_args!("{refused}-j {chain}"));
        }
        if self.logs_refusals {
            let log = LOG.chain_name(Reason::NoEndpoints);
            serve.push(format_args!("{}-j {log}", self.to(Set::Reject)));
            serve.push(format_args!("{}-j {NO_LOCAL_OUTSIDE}", self.to(Set::DropOutside)));
        }
        for client in self.inside_clients() {
            serve.push(format_args!("{client}{}-j {}", self.to(Set::Split), inside::DISPATCH));
        }
        // Keeps a later rule, such as a host port's, from translating a packet for IPVS.
        serve.with("-j ACCEPT")
    }

    /// Leaves a connection to the guard. The node's own packets would reach IPVS before that, so
    /// they are turned to loopback.
    fn refuse(&self, name: &str, reason: Reason) -> Chain {
        let mut chain = Chain::new(name);
        if self.logs_refusals {
            chain.push(format_args!("-j {}", LOG.chain_name(reason)));
        }
        chain
            .with(format_args!("{FROM_NODE}-j DNAT --to-destination {}", self.family.loopback()))
            .with("-j ACCEPT")
    }

    fn log_outside_clients(&self) -> Chain {
        let mut chain = Chain::new(NO_LOCAL_OUTSIDE);
        self.inside_clients().for_each(|inside| chain.push(format_args!("{inside}-j RETURN")));
        chain.with(format_args!("-j {}", LOG.chain_name(Reason::LocalPolicy)))
    }

    fn masquerade_unless_pod(&self) -> Chain {
        let mut chain = Chain::new(UNLESS_POD);
        if let Some(from_pod) = &self.from_pod {
            chain.push(format_args!("{from_pod}-j RETURN"));
        }
        chain.with(names::mark_packet(self.mark))
    }

    fn postrouting(&self) -> Chain {
        let (translated, hairpins) =
            (names::marked_connection(self.connection_mark), Set::Hairpins.of(self.family));
        let hairpin =
            format!("{translated} -m set --match-set {hairpins} src,dst -j {}", names::MARK_MASQ);
        names::masquerade_marked(Chain::new(names::POSTROUTING).with(hairpin), self.mark)
    }

    /// The matches for connections that are dropped wherever they come from: by a source range,
    /// and by a Local policy.
    fn refused(&self) -> [String; 2] {
        let sources = Set::Sources.of(self.family);
        let unlisted = format!("-m set ! --match-set {sources} dst,dst,src ");
        [self.to(Set::Guarded) + &unlisted, self.to(Set::Drop)]
    }

    fn inside_clients(&self) -> impl Iterator<Item = &str> {
        self.from_pod.as_deref().into_iter().chain([FROM_NODE])
    }

    fn to(&self, set: Set) -> String {
        to(set, self.family)
    }

    fn not_to(&self, set: Set) -> String {
        not_to(set, self.family)
    }
}
