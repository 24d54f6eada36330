//! A large new table is filled in pieces.

use super::*;

fn large_plan() -> Plan {
    plan_of(itertools::iproduct!(Family::ALL, 0..32).map(|(family, host)| {
        (cluster_ip(family, host), route(&format!("s{host}"), forward(family, 0..400)))
    }))
}

#[test]
fn a_large_new_table_is_filled_in_pieces_and_an_old_one_changes_at_once() {
    in_new_network(|| {
        let (plan, before) = (large_plan(), generation());
        let mut writer = written(&plan);
        assert_eq!(generation() - before, 3);
        writer.start_audit().unwrap();
        assert!(!writer.is_auditing(), "it took its own commits for another program's");
        assert_eq!(tables().drift(&plan).unwrap(), Drift::default());

        written(&plan_of([]));
        let before = generation();
        written(&plan);
        assert_eq!(generation() - before, 1);
    });
}

#[test]
fn a_half_filled_table_sees_no_packet_and_is_completed_or_removed() {
    let plan = large_plan();
    let half_fill = || {
        let mut staging = staging::Staging::open(&plan).unwrap();
        for family in Family::ALL {
            let contents = layout::TableContents::of(&plan, family, layout::Tags::InAddresses);
            let options = RuleOptions::plain(&DataplaneSettings::default());
            let read = |_: &str| anyhow::Ok(None);
            compile::CompiledTable::full_sync(contents.unwrap(), options, None, read, &mut staging)
                .unwrap();
        }
        let listed = nft(&["--terse"], "list ruleset");
        assert!(listed.contains("map service-backends-0") && !listed.contains("hook"), "{listed}");
        staging
    };
    in_new_network(|| {
        half_fill().abandon();
        assert_eq!(nft(&[], "list tables"), "");
        half_fill();
        written(&plan);
        assert_eq!(tables().drift(&plan).unwrap(), Drift::default());
    });
}
