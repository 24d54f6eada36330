//! `cargo xtask deploy`: makes the plain manifests of `deploy/` from the chart.

use std::path::Path;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::setup;

const CHART: &str = "charts/shunt";
const HEADER: &str = "# Made from charts/shunt by `cargo xtask deploy`.";
/// The operator fills in the image and the API server, and removes kube-proxy.
const VALUES: &str = "image.repository=shunt,apiServer=https://control-plane.invalid:6443,\
                      takeOver=all,liveConfig=true,kubeProxy.daemonSet=";

pub fn run(sh: &Shell) -> Result<()> {
    files(sh)?.into_iter().try_for_each(|(path, text)| Ok(sh.write_file(path, text)?))
}

/// Each path, with its text.
fn files(sh: &Shell) -> Result<Vec<(String, String)>> {
    let helm = setup::helm(sh)?;
    let mut files = Vec::new();
    for name in ["config.yaml", "daemonset.yaml", "rbac.yaml"] {
        let rendered = cmd!(sh, "{helm} template shunt {CHART} -n kube-system --set {VALUES}")
            .args(["--kube-version=1.34.0", "--show-only", &format!("templates/{name}")])
            .read()?;
        // Helm's versions differ in their blank lines.
        let lines = rendered.lines().skip(1);
        let lines = lines.filter(|line| !line.is_empty() && !line.starts_with("# Source:"));
        let text = [HEADER].into_iter().chain(lines).flat_map(|line| [line, "\n"]).collect();
        files.push((format!("deploy/{name}"), text));
    }
    for name in ["alerts.yaml", "dashboard.json"] {
        let text = sh.read_file(Path::new(CHART).join("files").join(name))?;
        files.push((format!("deploy/monitoring/{name}"), text));
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn workspace() -> Result<Shell> {
        let sh = Shell::new()?;
        sh.change_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
        Ok(sh)
    }

    #[test]
    fn deploy_is_what_the_chart_gives() -> Result<()> {
        let sh = workspace()?;
        for (path, text) in files(&sh)? {
            let remedy = "edit charts/shunt, then run `cargo xtask deploy`";
            assert!(sh.read_file(&path)? == text, "{path} is out of date: {remedy}");
        }
        Ok(())
    }

    #[test]
    fn each_alert_fires_when_it_should_and_no_sooner() -> Result<()> {
        let sh = workspace()?;
        let (rules, cases) = ("charts/shunt/files/alerts.yaml", "tests/alerts.yaml");
        for line in sh.read_file(rules)?.lines() {
            if let Some(name) = line.trim().strip_prefix("- alert: ") {
                assert!(sh.read_file(cases)?.contains(name), "{cases} has no case for {name}");
            }
        }
        setup::prometheus(&sh)?;
        let promtool = crate::tools::find("promtool")?;
        Ok(cmd!(sh, "{promtool} test rules {cases}").run()?)
    }

    #[test]
    fn the_chart_and_deploy_have_the_workspaces_version() -> Result<()> {
        let sh = workspace()?;
        for (path, field) in [
            ("charts/shunt/Chart.yaml", "version"),
            ("charts/shunt/Chart.yaml", "appVersion"),
            ("deploy/kustomization.yaml", "newTag"),
        ] {
            let line = format!("{field}: {}", env!("CARGO_PKG_VERSION"));
            assert!(sh.read_file(path)?.lines().any(|it| it.trim() == line), "{path} lacks {line}");
        }
        Ok(())
    }
}
