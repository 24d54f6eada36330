//! The ways to a real API server: its oldest version, HTTP proxies, and credentials.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use shunt_lab::{ApiServer, Family, Host, HttpProxy, Lab, Mode, Scenario, Source, scenario, tools};

use crate::commands::shunt;

/// Each node has a `/run` of its own.
const SERVICE_ACCOUNT: &str = "/run/secrets/kubernetes.io/serviceaccount";

pub fn all() -> Vec<Scenario> {
    // The way from the server to the plan is the same in every mode.
    let once = |it: Scenario| it.modes(&[Mode::Nftables]).family(Family::V4).shunt_only();
    let newest = |it: Scenario| once(it).source(Source::Api).unstarted();
    vec![
        once(scenario!(the_oldest_server_is_followed_and_its_etcd_spared))
            .source(Source::OldestApi),
        newest(scenario!(the_proxy_variables_mean_what_they_mean_to_go)),
        newest(scenario!(a_pod_follows_the_cluster_through_an_http_proxy)),
        newest(scenario!(a_large_list_comes_compressed_unless_the_kubeconfig_declines)),
        newest(scenario!(each_kind_of_credential_is_sent)),
        newest(scenario!(a_rotated_authority_needs_no_restart)),
    ]
}

fn follows_a_change(lab: &Lab, clients: &[&Host]) -> Result<()> {
    let web = lab.service("web").dual_stack();
    for server in [&lab.a1, &lab.b1] {
        lab.apply(&web.endpoints([server]))?;
        for (client, family) in itertools::iproduct!(clients, Family::BOTH) {
            client.tcp(web.families(&[family]).cluster_ip()).reaches(&[server])?;
        }
    }
    lab.delete(&web)
}

fn the_oldest_server_is_followed_and_its_etcd_spared(lab: &Lab) -> Result<()> {
    let api = lab.api()?;
    let version = api.get("/version")?;
    ensure!(format!("1.{}", version["minor"].as_str().unwrap_or("")) == tools::OLDEST_KUBERNETES);
    let lists_from_etcd = || {
        let page = api.get("/metrics")?;
        let series = r#"apiserver_storage_list_total{resource="endpointslices.discovery.k8s.io"} "#;
        let count = page.as_str().and_then(|it| it.lines().find_map(|it| it.strip_prefix(series)));
        anyhow::Ok(count.context("the server does not count its lists")?.parse::<u32>()?)
    };

    let shop = lab.service("shop").every_frontend().external_local().endpoints([&lab.a1, &lab.b1]);
    let headless =
        lab.service("peers").spec(json!({ "clusterIP": "None", "clusterIPs": ["None"] }));
    lab.apply(&[&shop, &headless])?;
    for target in shop.outer_frontends(&lab.node_a) {
        lab.outside.tcp(target).reaches(&[&lab.a1])?.source_kept()?;
    }
    ensure!(lab.outside.http_get(shop.health_check(&lab.node_a), "/")?.status == 200);
    follows_a_change(lab, &[&lab.pod])?;
    shunt(lab, "explain default/peers")?.fails()?.says(&["is headless"])?;
    shunt(lab, "explain default/absent")?.fails()?;
    shunt(lab, &format!("services shop --kubeconfig={}", lab.kubeconfig().display()))?
        .says(&[&shop.cluster_ip().to_string()])?;
    crate::servers::event(lab, "Starting", jiff::Timestamp::UNIX_EPOCH)?;
    ensure!(!lab.proxy.log().contains("the next try"), "a list or a watch failed");

    let before = lists_from_etcd()?;
    lab.restart(lab.launch())?;
    ensure!(lists_from_etcd()? == before, "a start read from etcd");

    // A server that has restarted knows no events from before.
    lab.proxy.signal(Signal::SIGSTOP)?;
    api.stop()?;
    api.start()?;
    lab.put(&shop.endpoints([&lab.a2]))?;
    let before = lists_from_etcd()?;
    lab.proxy.signal(Signal::SIGCONT)?;
    lab.sync()?;
    lab.proxy.logged(&["cannot watch endpointslices", "answered 410"])?;
    lab.pod.tcp(shop.cluster_ip()).reaches(&[&lab.a2])?;
    ensure!(lists_from_etcd()? == before, "the list after a 410 read from etcd");
    api.get("/apis/discovery.k8s.io/v1/endpointslices")?;
    ensure!(lists_from_etcd()? == before + 1, "the server's count misses a list from etcd");
    Ok(())
}

/// The lab's kubeconfig without its `server`, and with `cluster` merged in.
fn write_kubeconfig(lab: &Lab, cluster: Value) -> Result<String> {
    let mut kubeconfig = lab.api()?.kubeconfig(Family::V4, ApiServer::PROXY_TOKEN);
    for patch in [json!({ "server": null }), cluster] {
        json_patch::merge(&mut kubeconfig["clusters"][0]["cluster"], &patch);
    }
    let path = lab.folder().join("own.conf");
    fs::write(&path, kubeconfig.to_string())?;
    Ok(format!("--kubeconfig={}", path.display()))
}

fn a_large_list_comes_compressed_unless_the_kubeconfig_declines(lab: &Lab) -> Result<()> {
    // The server compresses from 128 KiB.
    const PADDING: u64 = 200_000;
    let (api, padding) = (lab.api()?, "x".repeat(PADDING as usize));
    let web = lab.service("web").annotation("lab.invalid/padding", &padding).endpoints([&lab.a1]);
    lab.put(&web)?;
    for declines in [false, true] {
        let kubeconfig = write_kubeconfig(lab, json!({ "disable-compression": declines }))?;
        let mut command = lab.proxy.bare_command(lab.launch())?;
        command.args(["render", "--hostname-override=node-a", &kubeconfig]);
        command.arg(format!("--master=https://{}", api.address(Family::V4)));
        let before = api.bytes_sent()?;
        let rules = String::from_utf8(lab.node_a.output(command)?.stdout)?;
        let sent = api.bytes_sent()? - before;
        ensure!(rules.contains(&web.cluster_ip().ip().to_string()), "no Service in {rules}");
        ensure!((sent > PADDING) == declines, "{sent} bytes with disable-compression: {declines}");
    }
    Ok(())
}

fn the_proxy_variables_mean_what_they_mean_to_go(lab: &Lab) -> Result<()> {
    let api = lab.api()?;
    let [v4, v6] = Family::BOTH.map(|family| api.address(family));
    let hop = HttpProxy::start(&lab.gateway, v4)?;
    let hosts = lab.folder().join("hosts");
    fs::write(&hosts, format!("{} api.lab.test\n", v4.ip()))?;
    lab.node_a.run(&format!("mount --bind {} /etc/hosts", hosts.display()))?;
    let uses_the_proxy = |host: &Host, cluster: Value, master: &str, variables: &[(&str, &str)]| {
        let mut command = lab.proxy.bare_command(lab.launch())?;
        command.args(["render", "--hostname-override=node-a", &write_kubeconfig(lab, cluster)?]);
        command.arg(format!("--master={master}")).envs(variables.iter().copied());
        let output = host.output(command)?;
        ensure!(output.status.success(), "{master} with {variables:?}: {output:?}");
        let requests = hop.take_requests();
        let target = master.trim_start_matches("https://");
        ensure!(requests.iter().all(|it| it.starts_with(&format!("CONNECT {target} "))));
        Ok(!requests.is_empty())
    };

    let (bare, url) = (hop.address().to_string(), format!("http://{}", hop.address()));
    let (by_v4, by_v6) = (format!("https://{v4}"), format!("https://{v6}"));
    let by_name = "https://api.lab.test:6443";
    let (node, beside) = (&lab.node_a, api.host());
    for (host, master, no_proxy, is_proxied) in [
        (node, by_v4.as_str(), "", true),
        (node, &by_v4, "10.0.0.0/8,other.test,", true),
        (node, &by_v4, "other.test, 192.168.9.0/24,", false),
        (node, &by_v4, &v4.to_string(), false),
        (node, &by_v4, &format!("{}:443", v4.ip()), true),
        (node, &by_v6, "192.168.9.0/24", true),
        (node, &by_v6, "fd00::/8", false),
        (node, by_name, "b.test", true),
        (node, by_name, "lab.test", false),
        (node, by_name, ".Lab.Test:6443", false),
        (beside, "https://127.0.0.1:6443", "", false),
        (beside, "https://[::1]:6443", "", false),
    ] {
        for [proxy, exemptions] in [
            [("HTTPS_PROXY", bare.as_str()), ("NO_PROXY", no_proxy)],
            [("https_proxy", url.as_str()), ("no_proxy", no_proxy)],
        ] {
            let used = uses_the_proxy(host, json!({}), master, &[proxy, exemptions])?;
            ensure!(used == is_proxied, "{master} with {exemptions:?}: proxied is {used}");
        }
    }
    let exempt = [("HTTPS_PROXY", bare.as_str()), ("NO_PROXY", "lab.test")];
    let replaced = json!({ "server": by_name });
    ensure!(uses_the_proxy(node, replaced, &by_v4, &exempt)?, "--master is not what counts");
    let explicit = json!({ "proxy-url": url });
    ensure!(uses_the_proxy(node, explicit, by_name, &exempt)?, "NO_PROXY overruled proxy-url");
    Ok(())
}

fn each_kind_of_credential_is_sent(lab: &Lab) -> Result<()> {
    let [certificate, key] = lab.api()?.client_certificate();
    let encoded = |path: &Path| lab.node_a.run(&format!("base64 -w0 {}", path.display()));
    fs::copy(&key, lab.folder().join("our.key"))?;
    fs::write(lab.folder().join("token"), format!("{}\n", ApiServer::PROXY_TOKEN))?;
    let (plugin, version) = (lab.folder().join("plugin"), "client.authentication.k8s.io/v1");
    let answer = json!({ "apiVersion": version, "status": { "token": ApiServer::PROXY_TOKEN } });
    fs::write(&plugin, format!("#!/bin/sh\necho '{answer}'\n"))?;
    fs::set_permissions(&plugin, fs::Permissions::from_mode(0o755))?;

    let render_as = |user: Value| {
        let mut kubeconfig = lab.api()?.kubeconfig(Family::V4, "");
        kubeconfig["users"][0]["user"] = user;
        let path = lab.folder().join("own.conf");
        fs::write(&path, kubeconfig.to_string())?;
        shunt(lab, &format!("render --kubeconfig={}", path.display()))
    };
    for user in [
        json!({ "client-certificate": certificate, "client-key": "our.key" }),
        json!({ "client-certificate-data": encoded(&certificate)?, "client-key-data": encoded(&key)? }),
        json!({ "tokenFile": "token" }),
        json!({ "exec": { "apiVersion": version, "command": "./plugin", "provideClusterInfo": true } }),
    ] {
        render_as(user)?.succeeds()?;
    }
    render_as(json!({}))?.fails()?.says(&["answered 403"]).map(drop)
}

/// The proxy of `node_b`, as a pod with a service account and no kubeconfig.
fn command_in_cluster(lab: &Lab) -> Result<Command> {
    let server = lab.api()?.address(Family::V4);
    mount_service_account(lab)?;
    let mut command = lab.proxy_b.command(&lab.launch().flags(["--kubeconfig="]))?;
    command.env("KUBERNETES_SERVICE_HOST", server.ip().to_string());
    command.env("KUBERNETES_SERVICE_PORT", server.port().to_string());
    Ok(command)
}

fn mount_service_account(lab: &Lab) -> Result<()> {
    let authority = fs::read(lab.api()?.certificate())?;
    lab.node_b.enter(move || {
        fs::create_dir_all(SERVICE_ACCOUNT)?;
        fs::write(format!("{SERVICE_ACCOUNT}/token"), ApiServer::PROXY_TOKEN)?;
        Ok(fs::write(format!("{SERVICE_ACCOUNT}/ca.crt"), authority)?)
    })
}

fn a_pod_follows_the_cluster_through_an_http_proxy(lab: &Lab) -> Result<()> {
    let server = lab.api()?.address(Family::V4);
    let hop = HttpProxy::start(&lab.gateway, server)?;
    lab.node_b.filter("output", &format!("ip daddr {} reject", server.ip()))?;
    let mut command = command_in_cluster(lab)?;
    command.env("HTTPS_PROXY", format!("me:open%20sesame@{}", hop.address()));
    command.env("NO_PROXY", "localhost,.svc,10.96.0.0/16,").arg("-v=10");
    lab.proxy_b.start_command(command, lab.mode())?;
    follows_a_change(lab, &[&lab.b2])?;

    let requests = hop.take_requests();
    let is_authorised = |head: &String| head.contains("Basic bWU6b3BlbiBzZXNhbWU=");
    ensure!(!requests.is_empty() && requests.iter().all(is_authorised), "{requests:?}");
    let address = hop.address();
    drop(hop);
    lab.proxy_b.logged(&["cannot watch services", &format!("through the proxy {address}")])?;
    ensure!(!lab.proxy_b.log().contains("sesame"), "the proxy's password is in the log");
    Ok(())
}

fn a_rotated_authority_needs_no_restart(lab: &Lab) -> Result<()> {
    let api = lab.api()?;
    let authority = lab.folder().join("ca.crt");
    fs::copy(api.certificate(), &authority)?;
    let kubeconfig = write_kubeconfig(lab, json!({ "certificate-authority": "ca.crt" }))?;
    let master = format!("--master=https://{}", api.address(Family::V4));
    lab.proxy.start(&lab.launch().flags([kubeconfig, master]))?;
    lab.proxy_b.start_command(command_in_cluster(lab)?, lab.mode())?;
    let web = lab.service("steady").type_load_balancer().endpoints([&lab.a1]);
    lab.apply(&web)?;

    // A file that is being written is no reason to forget the old one.
    fs::write(&authority, "-----BEGIN CERT")?;
    let proxies = [&lab.proxy, &lab.proxy_b];
    // Or the pauses between their tries would grow while the server starts.
    proxies.iter().try_for_each(|proxy| proxy.signal(Signal::SIGSTOP))?;
    api.rotate_certificate()?;
    proxies.iter().try_for_each(|proxy| proxy.signal(Signal::SIGCONT))?;
    lab.proxy.logged(&["WARN", "holds no certificate", "stay in use"])?;
    for proxy in proxies {
        proxy.logged(&["cannot watch", "invalid peer certificate"])?;
    }
    lab.pod.tcp(web.cluster_ip()).reaches(&[&lab.a1])?;
    fs::copy(api.certificate(), &authority)?;
    mount_service_account(lab)?;
    follows_a_change(lab, &[&lab.pod, &lab.b2])?;

    // Events go the same way. A taken health check port makes one.
    let (since, local) = (jiff::Timestamp::now(), web.external_local());
    let _squatter = crate::servers::occupy(lab, local.health_check(&lab.node_a).port())?;
    lab.apply(&local)?;
    crate::servers::event(lab, "FailedToStartServiceHealthcheck", since).map(drop)
}
