//! The chains that log a refused connection for [`crate::refusals`], and then return.

use smol_str::{SmolStr, format_smolstr};

use super::syntax::probability;
use super::{Chain, probe};
use crate::net::Family;
use crate::refusals::{FULLY_LOGGED_PER_SECOND, Reason, SAMPLING_INTERVAL};

/// Holds what the names of the chains start with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RefusalLog(pub &'static str);

impl RefusalLog {
    pub(crate) fn chain_name(self, reason: Reason) -> SmolStr {
        let end = match reason {
            Reason::NoEndpoints => "EMPTY",
            Reason::SourceRange => "RANGE",
            Reason::LocalPolicy => "LOCAL",
        };
        format_smolstr!("{}{end}", self.0)
    }

    pub(crate) fn chains(self) -> impl Iterator<Item = Chain> {
        Reason::ALL.into_iter().flat_map(move |reason| {
            let (name, rate) = (self.chain_name(reason), FULLY_LOGGED_PER_SECOND);
            let log = |group| format!("-j NFLOG --nflog-group {group}");
            let each = Chain::new(format_smolstr!("{name}-EACH")).with(log(reason.group()));
            let by_chance = probability(1, SAMPLING_INTERVAL as usize);
            let entry = Chain::new(name)
                .with(format_args!(
                    "-m limit --limit {rate}/sec --limit-burst {rate} -g {}",
                    each.name
                ))
                .with(format_args!("{by_chance}{}", log(reason.sample_group())));
            [each, entry]
        })
    }
}

/// Whether the kernel has the matches and the target of these chains.
pub(crate) fn has_extensions(family: Family) -> bool {
    probe::has_target(family, "NFLOG")
        && ["limit", "statistic"].into_iter().all(|name| probe::has_match(family, name))
}
