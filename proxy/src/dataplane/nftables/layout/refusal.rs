//! The chains that log a connection for [`crate::refusals`], and then reject or drop it.

use smol_str::SmolStr;

use crate::dataplane::nftables::model::{Chain, Rule, Statement, Verdict};
use crate::refusals::{FULLY_LOGGED_PER_SECOND, Reason, SAMPLING_INTERVAL};

pub(super) fn chains() -> Vec<Chain> {
    Reason::ALL.map(chain).into()
}

pub(crate) fn chain(reason: Reason) -> Chain {
    let within_rate = Statement::WithinRate(FULLY_LOGGED_PER_SECOND);
    let rules = vec![
        Rule(vec![within_rate, Statement::Log(reason.group()), verdict(reason)]),
        Rule(vec![Statement::OneIn(SAMPLING_INTERVAL), Statement::Log(reason.sample_group())]),
        Rule(vec![verdict(reason)]),
    ];
    Chain { name: chain_name(reason), hook: None, rules }
}

pub(super) fn chain_name(reason: Reason) -> SmolStr {
    SmolStr::new_static(match reason {
        Reason::NoEndpoints => "no-endpoints",
        Reason::SourceRange => "out-of-range",
        Reason::LocalPolicy => "no-local-endpoints",
    })
}

pub(super) fn verdict(reason: Reason) -> Statement {
    match reason {
        Reason::NoEndpoints => Statement::Reject,
        Reason::SourceRange | Reason::LocalPolicy => Statement::Verdict(Verdict::Drop),
    }
}
