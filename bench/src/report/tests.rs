use super::*;

fn key(contender: &str, size: usize) -> Key {
    Key { case: "Services".into(), size, contender: contender.into(), measure: "Start".into() }
}

fn report(figures: &[(Key, f64, bool)]) -> Report {
    let mut report = Report::new("scale", &[]).unwrap();
    for (key, value, unfinished) in figures.iter().cloned() {
        report.record(Figure { key, unit: Unit::Seconds, rounds: vec![value], unfinished });
    }
    report
}

#[test]
fn a_figure_is_the_median_of_its_rounds() {
    let report = report(&[9.0, 0.002, 0.5].map(|value| (key("shunt ebpf", 1), value, false)));
    assert_eq!(
        report.figures.iter().map(Figure::show).collect_vec(),
        ["500 ms (2.00 ms to 9.00 s)"]
    );
    assert_eq!(quantile(&(1..=200).map(f64::from).collect_vec(), 0.99), 198.0);
}

#[test]
fn a_target_is_met_missed_or_unknown() {
    let (ours, peer, slow) = (key("shunt", 1), key("peer", 1), key("slow", 1));
    let figures =
        [(ours.clone(), 2.0, false), (peer.clone(), 8.0, false), (slow.clone(), 90.0, true)];
    let report = report(&figures);
    let judge = |subject: &Key, goal| {
        let target = Target { work: String::new(), subject: subject.clone(), goal };
        target.judge(&report).map(|[_, _, result, _, met]| format!("{result}: {met}"))
    };
    assert_eq!(judge(&ours, Goal::TimesBelow(4.0, peer.clone())).unwrap(), "4.00× less: yes");
    assert_eq!(judge(&ours, Goal::TimesBelow(5.0, peer.clone())).unwrap(), "4.00× less: **no**");
    assert_eq!(judge(&ours, Goal::TimesBelow(15.0, slow.clone())).unwrap(), "over 45.0× less: yes");
    assert_eq!(
        judge(&ours, Goal::TimesBelow(50.0, slow.clone())).unwrap(),
        "over 45.0× less: unknown"
    );
    assert_eq!(judge(&peer, Goal::AtMostTimes(3.0, ours.clone())).unwrap(), "4.00×: **no**");
    assert_eq!(judge(&slow, Goal::Under(100.0)).unwrap(), "not within 90.0 s: **no**");
    assert_eq!(judge(&ours, Goal::AtLeast(2.0)).unwrap(), "2.00 s: yes");
    assert_eq!(judge(&ours, Goal::AtLeast(2.1)).unwrap(), "2.00 s: **no**");
    assert_eq!(judge(&ours, Goal::TimesBelow(1.0, key("absent", 1))), None);
}

#[test]
fn publishing_replaces_the_last_run_and_nothing_else() {
    let root = tempfile::tempdir().unwrap();
    let docs = root.path().join("docs");
    let (page, readme) = (docs.join("performance.md"), root.path().join("README.md"));
    let old_chart = docs.join("performance/scale/old.svg");
    fs::create_dir_all(docs.join("performance/scale")).unwrap();
    for file in [&page, &readme, &old_chart] {
        fs::write(file, "above\n<!-- scale -->\nstale\n<!-- /scale -->\nbelow\n").unwrap();
    }
    let figures = [("shunt ebpf", 10), ("shunt ebpf", 100), ("baseline ebpf", 10)];
    let report = report(&figures.map(|(contender, size)| (key(contender, size), 0.1, false)));
    let summarise = |report: &Report| Summary {
        header: vec!["Start".into()],
        rows: vec![vec![report.figures[0].show()]],
        line_charts: vec![key("", 0).chart_file()],
        readme: Some("fresh\n".into()),
        ..Summary::default()
    };
    report.publish(&docs, summarise).unwrap();

    assert!(!old_chart.exists());
    let readme = fs::read_to_string(readme).unwrap();
    assert_eq!(readme, "above\n<!-- scale -->\nfresh\n<!-- /scale -->\nbelow\n");
    let page = fs::read_to_string(page).unwrap();
    assert!(
        page.starts_with("above\n<!-- scale -->\n| Start  |\n| ------ |\n| 100 ms |\n")
            && page.ends_with("<!-- /scale -->\nbelow\n")
    );
    assert!(page.contains("(performance/scale/services-start.svg)") && !page.contains("stale"));
    assert_eq!(Report::load(&docs.join("performance/scale")).unwrap().figures.len(), 2);
}

#[test]
fn a_speed_is_compared_round_by_round_and_shown_with_its_spread() {
    let (ours, peer) = (key("shunt", 1), key("peer", 1));
    let times = [(1.0, 3.0), (2.0, 2.0), (4.0, 6.0), (8.0, 16.0)].repeat(2);
    let rounds = |(own, other)| [(ours.clone(), own, false), (peer.clone(), other, false)];
    let report = report(&times.into_iter().flat_map(rounds).collect_vec());
    let judge = |least| {
        let goal = Goal::TimesAsFast(least, peer.clone());
        Target { work: String::new(), subject: ours.clone(), goal }.judge(&report).unwrap()
    };
    let result = "1.50× as fast (1.00–2.00)";
    assert_eq!(judge(1.5), ["2.00 s ±75%", "3.00 s ±67%", result, "1.50× as fast", "yes"]);
    assert_eq!(judge(1.6)[4], "**no**");
}
