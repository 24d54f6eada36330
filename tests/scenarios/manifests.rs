//! `--manifests`: files in place of a cluster. The mode makes no difference here.

use std::fs;

use anyhow::Result;
use shunt_lab::{Host, Lab, Mode, Scenario, Service, Source, eventually, scenario};

pub fn all() -> Vec<Scenario> {
    [
        scenario!(a_folder_is_followed_as_files_come_change_and_go),
        scenario!(a_single_file_is_followed_when_it_is_replaced).unstarted(),
        scenario!(a_broken_file_is_named_with_its_line_and_its_last_good_state_stays),
    ]
    .map(|one| one.source(Source::Manifests).modes(&[Mode::Nftables]))
    .into()
}

/// As a person would write it: few fields, v1 Endpoints, and a kind that is none of the proxy's.
fn by_hand(service: &Service, pod: &Host) -> String {
    let (name, cluster_ip) = (service.name(), service.cluster_ip().ip());
    let pod_ip = pod.ip(service.family());
    format!(
        "\
apiVersion: v1
kind: Service
metadata:
  name: {name}
spec:
  clusterIP: {cluster_ip}
  ports:
    - port: 80
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {name}
---
apiVersion: v1
kind: Endpoints
metadata:
  name: {name}
subsets:
  - addresses:
      - ip: {pod_ip}
    ports:
      - port: 8080
"
    )
}

fn comes_to_reach(lab: &Lab, service: &Service, server: &Host) -> Result<()> {
    eventually(|| lab.pod.tcp(service.cluster_ip()).reaches(&[server])).map(drop)
}

fn a_folder_is_followed_as_files_come_change_and_go(lab: &Lab) -> Result<()> {
    let (web, file) = (lab.service("web"), lab.manifests().join("web.yaml"));
    fs::write(&file, by_hand(&web, &lab.a1))?;
    comes_to_reach(lab, &web, &lab.a1)?;

    let from_windows = format!("\u{feff}{}", by_hand(&web, &lab.b1).replace('\n', "\r\n"));
    fs::write(&file, from_windows)?;
    comes_to_reach(lab, &web, &lab.b1)?;

    fs::remove_file(&file)?;
    comes_to_reach(lab, &web, &lab.gateway)
}

fn a_single_file_is_followed_when_it_is_replaced(lab: &Lab) -> Result<()> {
    let web = lab.service("web");
    let (file, draft) = (lab.folder().join("web.yml"), lab.folder().join("draft"));
    fs::write(&file, by_hand(&web, &lab.a1))?;
    lab.proxy.start(&lab.launch().flags([format!("--manifests={}", file.display())]))?;
    comes_to_reach(lab, &web, &lab.a1)?;
    for pod in [&lab.b1, &lab.a2] {
        fs::write(&draft, by_hand(&web, pod))?;
        fs::rename(&draft, &file)?;
        comes_to_reach(lab, &web, pod)?;
    }
    Ok(())
}

fn a_broken_file_is_named_with_its_line_and_its_last_good_state_stays(lab: &Lab) -> Result<()> {
    let (web, other) = (lab.service("web"), lab.service("other").endpoints([&lab.b2]));
    let (file, draft) = (lab.manifests().join("web.yaml"), lab.folder().join("draft"));
    fs::write(&file, by_hand(&web, &lab.a1))?;
    comes_to_reach(lab, &web, &lab.a1)?;

    fs::write(&draft, by_hand(&web, &lab.b1).replace("- port: 80\n", "- port: 80: 80\n"))?;
    fs::rename(&draft, &file)?;
    lab.proxy.logged(&["web.yaml", "line 8"])?;
    lab.apply(&other)?;
    lab.pod.tcp(web.cluster_ip()).reaches(&[&lab.a1])?;
    lab.pod.tcp(other.cluster_ip()).reaches(&[&lab.b2])?;

    fs::write(&file, by_hand(&web, &lab.b1))?;
    comes_to_reach(lab, &web, &lab.b1)
}
