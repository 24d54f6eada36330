//! The chains of one frontend.
//!
//! The nat table cannot drop or reject. It lets such a packet pass untranslated, and the filter
//! table then refuses it, because its connection lacks the mark.

use smol_str::SmolStr;

use super::affinity::{self, Numbers};
use super::options::Options;
use crate::dataplane::xtables::key::Key;
use crate::dataplane::xtables::refusal_log::RefusalLog;
use crate::dataplane::xtables::syntax::{self, FROM_NODE, chain_name, comment};
use crate::dataplane::xtables::{Chain, dnat};
use crate::plan::{Action, Client, Frontend, Masquerade, PodMatch, Route};
use crate::refusals::Reason;

/// Named so that kube-proxy deletes the chains when it takes the node back.
pub(super) const REFUSAL_LOG: RefusalLog = RefusalLog("KUBE-SVC-LOG-");

pub(super) fn entry_name(key: Key) -> SmolStr {
    chain_name("KUBE-SVC-", key.bytes())
}

pub(super) fn refusal_name(key: Key) -> SmolStr {
    chain_name("SHUNT-NO-", key.bytes())
}

pub(super) fn marking_chain_name(masquerade: Masquerade) -> &'static str {
    match masquerade {
        Masquerade::Never => "KUBE-SVC-MASQ-NEVER",
        Masquerade::Always => "KUBE-SVC-MASQ-ALWAYS",
        Masquerade::UnlessPod => "KUBE-SVC-MASQ-UNLESS-POD",
        Masquerade::NodeOnly => "KUBE-SVC-MASQ-NODE-ONLY",
    }
}

pub(super) fn refuses_any(route: &Route) -> bool {
    let mut actions = route.outside.iter().chain([&route.action]);
    route.allowed_sources.is_some() || actions.any(|action| action.backends().is_empty())
}

pub(super) fn filter_chain(frontend: &Frontend, route: &Route, visit: &mut dyn FnMut(Chain)) {
    if !refuses_any(route) {
        return;
    }
    let mut chain = Chain::new(refusal_name(frontend.into()));
    let (comment, reject) = (comment(&route.service), syntax::reject(frontend.family()));
    match (&route.action, &route.allowed_sources) {
        (Action::Reject, None) => chain.push(format_args!("{comment}{reject}")),
        (action, ranges) => {
            if let (Action::Reject, Some(ranges)) = (action, ranges) {
                for range in ranges.iter() {
                    chain.push(format_args!("{}{reject}", syntax::from(*range)));
                }
            }
            chain.push(format_args!("{comment}-j DROP"));
        }
    }
    visit(chain);
}

pub(super) fn nat_chains(
    frontend: &Frontend,
    route: &Route,
    numbers: Option<&Numbers>,
    pods: Option<&PodMatch>,
    options: Options,
    visit: &mut dyn FnMut(Chain),
) {
    let key = Key::from(frontend);
    let mut compiler = Compiler { frontend, route, numbers, options, visit };
    let mut chain = Chain::new(entry_name(key));
    if let Some(ranges) = &route.allowed_sources {
        let admitted = Chain::new(chain_name("KUBE-FW-", key.bytes()));
        for range in ranges.iter() {
            chain.push(format_args!("{}-g {}", syntax::from(*range), admitted.name));
        }
        compiler.by_client(admitted, pods);
        compiler.refuse(chain, Reason::SourceRange);
    } else {
        compiler.by_client(chain, pods);
    }
}

/// Each method completes the chain that it is given, and passes it to `visit` after the chains
/// that it jumps to.
struct Compiler<'a> {
    frontend: &'a Frontend,
    route: &'a Route,
    /// Set if the frontend keeps its pins in sets.
    numbers: Option<&'a Numbers>,
    options: Options,
    visit: &'a mut dyn FnMut(Chain),
}

impl Compiler<'_> {
    fn by_client(&mut self, mut chain: Chain, pods: Option<&PodMatch>) {
        if self.route.outside.is_none() {
            return self.act(chain, Client::Pod);
        }
        let inside = chain_name("KUBE-SVC-IN-", Key::from(self.frontend).bytes());
        if let Some(pods) = pods {
            chain.push(format_args!("{}-g {inside}", syntax::from_pod(pods)));
        }
        chain.push(format_args!("{FROM_NODE}-g {inside}"));
        self.act(Chain::new(inside), Client::Pod);
        self.act(chain, Client::Outside);
    }

    fn refuse(&mut self, mut chain: Chain, reason: Reason) {
        if self.options.logs_refusals {
            chain.push(format_args!("-j {}", REFUSAL_LOG.chain_name(reason)));
        }
        (self.visit)(chain.with(format_args!("{}-j ACCEPT", comment(&self.route.service))));
    }

    fn act(&mut self, mut chain: Chain, client: Client) {
        let pool = match self.route.action_for(client) {
            Action::Forward(pool) => pool,
            Action::Reject => return self.refuse(chain, Reason::NoEndpoints),
            Action::Drop => return self.refuse(chain, Reason::LocalPolicy),
        };
        let comment = comment(&self.route.service);
        chain.push(format_args!("{comment}-j {}", marking_chain_name(self.route.masquerade)));
        let Compiler { frontend, route, .. } = *self;
        match self.numbers {
            Some(numbers) => {
                let is_outside = client == Client::Outside;
                affinity::pool_chains(frontend, is_outside, pool, numbers, chain, self.visit);
            }
            None => {
                dnat::chains(frontend, route, pool, pool.balancing.scheduler, chain, self.visit)
            }
        }
    }
}
