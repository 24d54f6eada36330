//! A real kube-apiserver and its etcd, on a host of their own.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use http::{Method, Request};
use http_body_util::BodyExt;
use itertools::Itertools;
use kube::client::Body;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::network::{CLUSTER_IPS, CONTROL_PLANE, Role};
use crate::{Addresses, Family, Host, Source, patience, sandbox, tools, within};

const PORT: u16 = 6443;
pub(crate) const ADMIN_TOKEN: &str = "admin";
const CLIENT_FILES: [&str; 2] = ["proxy.crt", "proxy.key"];

/// Servers that no lab is using. They are reused, since starting one is the slowest part of a lab.
static IDLE: Mutex<Vec<Arc<ApiServer>>> = Mutex::new(Vec::new());

pub struct ApiServer {
    program: PathBuf,
    host: Host,
    runtime: Arc<Runtime>,
    client: kube::Client,
    server: Mutex<Option<Child>>,
    etcd: Child,
    is_reusable: bool,
    folder: TempDir,
}

impl ApiServer {
    /// The token of the user `system:kube-proxy`, who has kube-proxy's rights and no more.
    pub const PROXY_TOKEN: &str = "proxy";

    /// The token of the user `stranger`, who has no rights until a scenario grants some.
    pub const STRANGER_TOKEN: &str = "stranger";
    /// Has every right.
    pub const ADMIN_TOKEN: &str = ADMIN_TOKEN;

    /// `None` for a source that is no real server.
    pub(crate) fn borrow(source: Source) -> Result<Option<Arc<ApiServer>>> {
        let program = match source {
            Source::Api | Source::OwnApi => tools::find("kube-apiserver")?,
            Source::OldestApi => tools::oldest_kubernetes()?.join("bin/kube-apiserver"),
            Source::Manifests | Source::Mock => return Ok(None),
        };
        let is_reusable = source != Source::OwnApi;
        let fits = |it: &mut Arc<ApiServer>| is_reusable && it.program == program;
        let idle = IDLE.lock().unwrap().extract_if(.., fits).next();
        idle.map_or_else(|| Ok(Arc::new(ApiServer::create(program, is_reusable)?)), Ok).map(Some)
    }

    /// Deletes `objects` and offers the server to the next lab.
    pub(crate) fn return_to_pool<'a>(
        self: &Arc<Self>,
        mut objects: impl Iterator<Item = &'a Value>,
    ) -> Result<()> {
        if !self.is_reusable {
            return Ok(());
        }
        self.host.configure("link delete eth0")?;
        self.start()?;
        objects.try_for_each(|object| self.delete(object))?;
        IDLE.lock().unwrap().push(self.clone());
        Ok(())
    }

    fn create(program: PathBuf, is_reusable: bool) -> Result<ApiServer> {
        let host = Host::new("control-plane", Addresses::twins(CONTROL_PLANE), Role::Outside)?;
        host.configure("link set lo up")?;
        let folder = sandbox::scratch()?;
        let mut etcd = logged(&tools::find("etcd")?, folder.path())?;
        etcd.args(["--data-dir=etcd", "--election-timeout=500", "--heartbeat-interval=100"]);
        let etcd = host.spawn(etcd)?;

        let key = host.run("openssl ecparam -name prime256v1 -genkey -noout")?;
        fs::write(folder.path().join("accounts.key"), key)?;
        let [certificate, key] = CLIENT_FILES.map(|name| folder.path().join(name));
        host.run(&format!(
            "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 \
             -subj /CN=system:kube-proxy -out {} -keyout {}",
            certificate.display(),
            key.display()
        ))?;
        let (proxy, stranger) = (ApiServer::PROXY_TOKEN, ApiServer::STRANGER_TOKEN);
        let tokens = format!(
            "{ADMIN_TOKEN},admin,1,system:masters\n{proxy},system:kube-proxy,2\n{stranger},stranger,3\n"
        );
        fs::write(folder.path().join("tokens.csv"), tokens)?;

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let local = SocketAddr::new(Family::V4.loopback(), PORT);
        let client = runtime.block_on(async { ApiServer::admin_client(local) })?;
        let api = ApiServer {
            program,
            host,
            runtime: runtime.into(),
            client,
            server: Mutex::default(),
            etcd,
            is_reusable,
            folder,
        };
        api.start()?;
        Ok(api)
    }

    /// Call this inside a runtime. The client connects from that runtime's thread and namespace.
    pub fn admin_client(server: SocketAddr) -> Result<kube::Client> {
        let mut config = kube::Config::new(format!("https://{server}").parse()?);
        config.accept_invalid_certs = true;
        config.proxy_url = None;
        config.auth_info.token = Some(ADMIN_TOKEN.into());
        Ok(config.try_into()?)
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    pub fn address(&self, family: Family) -> SocketAddr {
        SocketAddr::new(self.host.ip(family), PORT)
    }

    /// The serving certificate and its authority. It is valid for the IPv4 address.
    pub fn certificate(&self) -> PathBuf {
        self.folder.path().join("certificates/apiserver.crt")
    }

    /// A certificate of the user `system:kube-proxy`, and its key. It is its own authority.
    pub fn client_certificate(&self) -> [PathBuf; 2] {
        CLIENT_FILES.map(|name| self.folder.path().join(name))
    }

    /// The key that signs service accounts' tokens.
    pub(crate) fn accounts_key(&self) -> PathBuf {
        self.folder.path().join("accounts.key")
    }

    pub fn kubeconfig(&self, family: Family, token: &str) -> Value {
        let server = format!("https://{}", self.address(family));
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "contexts": [{ "name": "lab", "context": { "cluster": "lab", "user": "lab" } }],
            "clusters": [{ "name": "lab", "cluster": {
                "server": server,
                "certificate-authority": self.certificate(),
                "tls-server-name": "localhost",
            } }],
            "users": [{ "name": "lab", "user": { "token": token } }],
        })
    }

    /// Starts kube-apiserver, unless it runs, and waits until it is ready.
    pub fn start(&self) -> Result<()> {
        let mut server = self.server.lock().unwrap();
        if server.is_some() {
            return Ok(());
        }
        let [a, b] = CLUSTER_IPS;
        let Addresses { v4, v6 } = Addresses::twins([a, b, 0, 0]);
        let mut command = logged(&self.program, self.folder.path())?;
        command.arg(format!("--service-cluster-ip-range={v4}/16,{v6}/112"));
        command.arg(format!("--advertise-address={}", self.host.ip(Family::V4)));
        command.arg(format!("--client-ca-file={}", CLIENT_FILES[0]));
        command.arg(format!("--secure-port={PORT}")).env("GOGC", "300").args([
            "--etcd-servers=http://127.0.0.1:2379",
            "--cert-dir=certificates",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--service-account-issuer=https://lab.invalid",
            "--endpoint-reconciler-type=none",
            "--enable-priority-and-fairness=false",
            "--allow-privileged",
            "--kubelet-preferred-address-types=InternalIP",
        ]);
        *server = Some(self.host.spawn(command)?);
        within(6 * patience(), || {
            self.get("/readyz")?;
            self.get("/api/v1/namespaces/default/services/kubernetes")
        })
        .map(drop)
        .with_context(|| {
            let log = fs::read_to_string(self.folder.path().join("kube-apiserver.log"));
            format!(
                "kube-apiserver is not ready:\n{}",
                log.unwrap_or_default().lines().tail(15).join("\n")
            )
        })
    }

    /// Kills kube-apiserver. Its objects stay in etcd.
    pub fn stop(&self) -> Result<()> {
        if let Some(mut server) = self.server.lock().unwrap().take() {
            server.kill()?;
            server.wait()?;
        }
        Ok(())
    }

    /// Restarts the server with a new authority, which is then in [`certificate`](Self::certificate).
    pub fn rotate_certificate(&self) -> Result<()> {
        self.stop()?;
        fs::remove_dir_all(self.folder.path().join("certificates"))?;
        self.start()
    }

    /// Over its link. The lab's own requests go over its loopback.
    pub fn bytes_sent(&self) -> Result<u64> {
        let links = self.host.read("/proc/thread-self/net/dev")?;
        let counters = links.lines().find_map(|line| line.trim_start().strip_prefix("eth0:"));
        let sent = counters.and_then(|counters| counters.split_whitespace().nth(8));
        Ok(sent.context("the API server has no link")?.parse()?)
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        self.request(Method::GET, path, &Value::Null)
    }

    /// Sends `body` as the administrator; a PATCH is a merge patch. A reply that is not JSON
    /// comes back as a string.
    pub fn request(&self, method: Method, path: &str, body: &Value) -> Result<Value> {
        self.request_if_found(&method, path, body)?
            .with_context(|| format!("{method} {path}: not found"))
    }

    fn request_if_found(&self, method: &Method, path: &str, body: &Value) -> Result<Option<Value>> {
        let kind = if method == Method::PATCH { "merge-patch+json" } else { "json" };
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header("content-type", format!("application/{kind}"))
            .body(if body.is_null() {
                Body::empty()
            } else {
                body.to_string().into_bytes().into()
            })?;
        let (runtime, client) = (self.runtime.clone(), self.client.clone());
        let exchange = async move {
            let (head, body) = client.send(request).await?.into_parts();
            anyhow::Ok((head.status, body.collect().await?.to_bytes()))
        };
        let (status, body) = self
            .host
            .visit(move || {
                runtime.block_on(async { tokio::time::timeout(patience(), exchange).await? })
            })
            .with_context(|| format!("{method} {path}"))?;
        let text = String::from_utf8_lossy(&body);
        if status == http::StatusCode::NOT_FOUND {
            return Ok(None);
        }
        anyhow::ensure!(status.is_success(), "{method} {path}: {status}: {text}");
        Ok(Some(serde_json::from_str(&text).unwrap_or_else(|_| text.into())))
    }

    /// Creates or replaces `object`, and its status where it has one.
    pub fn apply(&self, object: &Value) -> Result<()> {
        let path = path_of(object)?;
        if self.request_if_found(&Method::PUT, &path, object)?.is_none() {
            let collection = path.rsplit_once('/').map_or("", |(collection, _)| collection);
            self.request(Method::POST, collection, object)?;
        }
        if object.get("status").is_some() {
            self.request(Method::PUT, &format!("{path}/status"), object)?;
        }
        Ok(())
    }

    pub fn delete(&self, object: &Value) -> Result<()> {
        self.request_if_found(&Method::DELETE, &path_of(object)?, &Value::Null).map(drop)
    }
}

impl Drop for ApiServer {
    fn drop(&mut self) {
        let _ = self.stop();
        let _ = self.etcd.kill();
        let _ = self.etcd.wait();
    }
}

pub(super) fn path_of(object: &Value) -> Result<String> {
    let text = |field| {
        let value = object.pointer(field).and_then(Value::as_str);
        value.with_context(|| format!("no {field} in {object}"))
    };
    let version = text("/apiVersion")?;
    let root = if version == "v1" { "api" } else { "apis" };
    let scope =
        text("/metadata/namespace").map(|name| format!("/namespaces/{name}")).unwrap_or_default();
    let singular = text("/kind")?.to_lowercase();
    Ok(format!(
        "/{root}/{version}{scope}/{}s/{}",
        singular.trim_end_matches('s'),
        text("/metadata/name")?
    ))
}

pub(crate) fn logged(program: &Path, folder: &Path) -> Result<Command> {
    let log =
        File::create(folder.join(program.file_name().unwrap_or_default()).with_extension("log"))?;
    let mut command = Command::new(program);
    command.env_clear().current_dir(folder).stdout(log.try_clone()?).stderr(log);
    Ok(command)
}
