//! Whether a kernel lacks what iptables' rules need to log a refused connection. They must load
//! there too, and so are written again without the logging.

use anyhow::Result;

use super::nftables;
use super::xtables::refusal_log;
use crate::plan::Plan;
use crate::refusals;

/// Whether writing the rules of `plan` failed on such a kernel. If so, it warns. The kernel is asked
/// only after a failure, so that a start costs no more elsewhere.
pub(super) fn explains_failure(written: &Result<()>, plan: &Plan) -> bool {
    let Err(error) = written else { return false };
    // iptables-nft writes a limit and a log as nftables' own.
    let is_lacking =
        nftables::cannot_log() || !plan.families.keys().copied().all(refusal_log::has_extensions);
    if is_lacking {
        refusals::warn_of_no_logging(error);
    }
    is_lacking
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::config::{DataplaneSettings, Mode};
    use crate::dataplane::{open, xtables};
    use crate::plan::samples::every_kind;
    use crate::testing::in_new_network;

    #[test]
    fn another_failure_leaves_the_logging_on_and_no_table_behind() {
        in_new_network(|| {
            assert!(!explains_failure(&Err(anyhow::anyhow!("the tool hung")), &every_kind()));
            assert_eq!(xtables::nft_tables().unwrap(), [""; 0]);
        });
    }

    /// `ipvs::tests::in_guest` runs it, before the guest may load `nfnetlink_log`.
    #[test]
    #[ignore = "runs in the guest"]
    fn the_rules_load_on_a_kernel_that_cannot_log() {
        let plan = every_kind();
        for mode in [Mode::Nftables, Mode::Iptables, Mode::Ipvs] {
            in_new_network(|| {
                assert!(nftables::cannot_log());
                assert!(
                    Command::new("ip")
                        .args(["link", "set", "lo", "up"])
                        .status()
                        .unwrap()
                        .success()
                );
                let mut dataplane = open(mode, &DataplaneSettings::default()).unwrap();
                dataplane.reconcile(&plan).unwrap();
                assert!(dataplane.drift(&plan).unwrap().is_empty(), "{mode}");
            });
        }
    }
}
