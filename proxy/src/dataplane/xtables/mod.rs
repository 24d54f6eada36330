//! What every mode that touches iptables shares: the tools, rule syntax, and writing chains.
//!
//! A mode describes a table as [`Rules`], and a [`ChainWriter`] writes them to the kernel.

mod counted;
pub(crate) mod dnat;
mod forward;
pub(crate) mod key;
mod listing;
mod metrics;
mod mirror;
pub(crate) mod names;
mod placement;
mod probe;
mod process;
pub(crate) mod refusal_log;
mod restore;
mod rules;
pub(crate) mod syntax;
mod tools;
mod variant;
mod words;
mod writer;

pub(crate) use counted::{CountedRule, counted_rules};
pub(crate) use forward::FilterAccepts;
#[cfg(test)]
pub(crate) use probe::nft_generation;
pub(crate) use probe::{has_match, has_nft_table, legacy_tables, nft_tables};
pub(crate) use rules::{Chain, Edit, IptablesTable, Jump, Rules, render};
pub(crate) use tools::IptablesTools;
pub(crate) use variant::Variant;
pub(crate) use words::words;
pub(crate) use writer::ChainWriter;

use anyhow::Result;

/// Runs every step, then fails with the errors of all that failed.
pub(crate) fn all_of(steps: impl IntoIterator<Item = Result<()>>) -> Result<()> {
    let errors = steps.into_iter().filter_map(Result::err);
    let errors: Vec<String> = errors.map(|error| format!("{error:#}")).collect();
    anyhow::ensure!(errors.is_empty(), errors.join("; "));
    Ok(())
}

/// Does `work` on all items side by side: most of a tool's time is spent waiting for the kernel.
pub(crate) fn in_parallel<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    let mut items = items.into_iter();
    let first = items.next();
    std::thread::scope(|scope| {
        let others: Vec<_> = items.map(|item| scope.spawn(|| work(item))).collect();
        let first = first.map(&work);
        let others = others
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        first.into_iter().chain(others).collect()
    })
}

#[cfg(test)]
pub(crate) mod testing;
