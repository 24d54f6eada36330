//! What the manual shows of a run. A part that the run did not measure is left out.

use itertools::{Itertools, iproduct};
use shunt_lab::Mode::{self, Ebpf, Iptables, IptablesLegacy, Ipvs, Nftables};

use super::measure::{
    ALL_MEMORY, CHANGE, Contender, FLEET, FLEET_RELIST, FLEET_START, Measure, PACED_LAG,
    ROLLING_LAG, START, Server, Step,
};
use super::schedule::parts::{FLEET_STEP, HEADLINE, LARGE, SMALL};
use super::targets;
use crate::report::{Figure, Report, Summary, markdown, significant};

const MEASURES: [Measure; 3] = [START, CHANGE, ALL_MEMORY];
const COLUMNS: [&str; 3] = ["Start to traffic", "One endpoint change", "Memory"];
const MOST_NODES: f64 = 5000.0;

pub fn summary(report: &Report) -> Summary {
    let (header, rows) = (header(""), headline(report));
    let sections =
        [hard_cases(report), mode_by_mode(report), rolling_update(report), fleet(report)];
    let growth = MEASURES.map(|it| it.key(LARGE, Contender::shunt(Nftables)).chart_file());
    Summary {
        readme: Some(markdown(header.clone(), rows.clone())),
        header,
        rows,
        notes: too_slow(report).into_iter().chain(sections.into_iter().flatten()).collect(),
        line_charts: growth.into(),
        ..Summary::default()
    }
}

fn header(first: &str) -> Vec<String> {
    [first].into_iter().chain(COLUMNS).map_into().collect()
}

/// Each of shunt's modes in the long tail, against whichever mode of kube-proxy does best there.
fn headline(report: &Report) -> Vec<Vec<String>> {
    let best = |measure: Measure| {
        let keys = iproduct!(HEADLINE, Mode::WITHOUT_IPVS)
            .map(|(step, mode)| measure.key(step, Contender::peer(mode)));
        keys.filter_map(|key| report.figure(&key)).min_by(|a, b| a.value().total_cmp(&b.value()))
    };
    let of_peer = row("kube-proxy's best mode", |measure| {
        let best = best(measure)?;
        Some(format!("{}, {}", best.show(), best.key.contender.trim_start_matches("kube-proxy ")))
    });
    let ours = [Nftables, Ebpf, IptablesLegacy, Iptables].map(Contender::shunt).map(|contender| {
        row(&contender.to_string(), |measure| {
            let own = report.figure(&measure.key(HEADLINE[1], contender))?;
            let gain = best(measure).map(|best| format!(", {}", gain(own, best)));
            Some(own.show() + &gain.unwrap_or_default())
        })
    });
    [of_peer].into_iter().chain(ours).flatten().collect()
}

fn too_slow(report: &Report) -> Option<String> {
    let keys = Mode::WITHOUT_IPVS.map(|mode| START.key(HEADLINE[0], Contender::peer(mode)));
    let stopped = keys.iter().filter_map(|key| report.figure(key)).filter(|it| it.unfinished);
    let list = stopped.map(|it| format!("{}, {}", it.key.contender, it.show())).join("; ");
    (!list.is_empty()).then(|| format!("These did not start, and so made no change: {list}."))
}

fn hard_cases(report: &Report) -> Option<String> {
    let table =
        Report { targets: targets::hard_cases(Server::Real), ..report.clone() }.target_table();
    section("Hard cases", "Each is against the same mode of shunt, in the same run.", table)
}

fn mode_by_mode(report: &Report) -> Option<String> {
    let modes = [Nftables, Ebpf, IptablesLegacy, Iptables, Ipvs];
    let rows = modes.into_iter().filter_map(|mode| {
        let peer = Contender::peer(if mode == Ebpf { Nftables } else { mode });
        let name = Contender::shunt(mode).to_string();
        row(name.trim_start_matches("shunt "), |measure| {
            let own = report.figure(&measure.key(SMALL, Contender::shunt(mode)))?;
            let other = report.figure(&measure.key(SMALL, peer))?;
            Some(format!("{} / {}, {}", own.show(), other.show(), gain(own, other)))
        })
    });
    let text = format!(
        "{} Services of 10 endpoints. Each cell is shunt / kube-proxy in the same mode, or in nftables mode for ebpf.",
        SMALL.size
    );
    section("Mode by mode", &text, markdown(header("Mode"), rows.collect()))
}

fn rolling_update(report: &Report) -> Option<String> {
    let rows = Contender::all().filter_map(|contender| {
        let lags = [PACED_LAG, ROLLING_LAG]
            .map(|lag| report.figure(&lag.key(SMALL, contender)).map(Figure::show));
        [Some(contender.to_string())].into_iter().chain(lags).collect()
    });
    let header = ["", "`minSyncPeriod: 1s`", "`minSyncPeriod: 0s`"].map(String::from);
    let text = format!(
        "The lag behind 100 changes a second, on {} Services. kube-proxy's default is 1 s and shunt's is 0 s.\n\
         What lies between the two columns is gained by that setting, which kube-proxy has too.",
        SMALL.size
    );
    section("A rolling update", &text, markdown(header.into(), rows.collect()))
}

fn fleet(report: &Report) -> Option<String> {
    let contenders =
        [("shunt", Contender::shunt(Nftables)), ("kube-proxy", Contender::peer(IptablesLegacy))];
    let events = [("start", FLEET_START), ("list again", FLEET_RELIST)];
    let rows =
        iproduct!(events, contenders).filter_map(|((event, measures), (name, contender))| {
            let figure = |measure: Measure| report.figure(&measure.key(FLEET_STEP, contender));
            let proxies = figure(FLEET)?.value();
            let cells = measures.map(|measure| {
                let figure = figure(measure)?;
                let derived = figure.unit.show(figure.value() * MOST_NODES / proxies);
                Some(format!("{} / {derived}", figure.show()))
            });
            [Some(format!("{proxies} of {name} {event}"))].into_iter().chain(cells).collect()
        });
    let header = ["", "Requests", "Bytes sent", "CPU"].map(String::from);
    let Step { size, .. } = FLEET_STEP;
    let text = format!(
        "On a long tail of {size} Services. Each cell is what was measured / that in proportion for {MOST_NODES} nodes.\n\
         Bytes and CPU also grow with the Services: the full long tail has {} times as many.",
        HEADLINE[0].size / size
    );
    section("Load on the API server", &text, markdown(header.into(), rows.collect()))
}

/// `None` if no measure has a cell.
fn row(name: &str, cell: impl Fn(Measure) -> Option<String>) -> Option<Vec<String>> {
    let cells = MEASURES.map(cell);
    let has_any = cells.iter().any(Option::is_some);
    has_any.then(|| [name.into()].into_iter().chain(cells.map(Option::unwrap_or_default)).collect())
}

fn gain(own: &Figure, other: &Figure) -> String {
    let ratio = other.value() / own.value();
    match (own.unfinished, other.unfinished) {
        (false, true) if ratio >= 1.0 => format!("over {}× less", significant(ratio)),
        (false, false) if ratio >= 1.0 => format!("{}× less", significant(ratio)),
        (false, false) => format!("{}× more", significant(1.0 / ratio)),
        _ => "no ratio".into(),
    }
}

fn section(title: &str, text: &str, table: String) -> Option<String> {
    table.starts_with('|').then(|| format!("### {title}\n\n{text}\n\n{}", table.trim_end()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_column_is_against_the_mode_of_kube_proxy_that_is_best_in_it() {
        let mut report = Report::new("scale", &[]).unwrap();
        for (contender, step, start, change) in [
            (Contender::peer(IptablesLegacy), HEADLINE[0], 8.0, 4.0),
            (Contender::peer(Nftables), HEADLINE[0], 30.0, 2.0),
            (Contender::shunt(Ebpf), HEADLINE[1], 2.0, 3.0),
        ] {
            report.record(START.figure(step, contender, start));
            report.record(CHANGE.figure(step, contender, change));
        }
        let expected = [
            ["kube-proxy's best mode", "8.00 s, iptables-legacy", "2.00 s, nftables", ""],
            ["shunt ebpf", "2.00 s, 4.00× less", "3.00 s, 1.50× more", ""],
        ];
        let Summary { rows, notes, .. } = summary(&report);
        assert_eq!(rows, expected);
        assert_eq!(notes, [""; 0]);
    }

    #[test]
    fn the_load_of_a_fleet_is_scaled_by_its_measured_size() {
        let (mut report, shunt) = (Report::new("scale", &[]).unwrap(), Contender::shunt(Nftables));
        report.record(FLEET.figure(FLEET_STEP, shunt, 50.0));
        for (measure, value) in FLEET_START.into_iter().zip([350.0, f64::from(1 << 25), 0.5]) {
            report.record(measure.figure(FLEET_STEP, shunt, value));
        }
        let row = "| 50 of shunt start | 350 / 35000 | 32.0 MiB / 3.12 GiB | 500 ms / 50.0 s |";
        assert!(fleet(&report).unwrap().ends_with(row), "{:?}", fleet(&report));
    }
}
