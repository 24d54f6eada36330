//! A network, its objects and its proxies, together.

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::{Itertools, iproduct};
use serde_json::Value;
use tempfile::TempDir;

use crate::cluster::{self, Store};
use crate::{
    ApiServer, Family, Host, Launch, MockApi, Mode, Network, Objects, Probe, Program, Protocol,
    Proxy, Service, Source, patience, sandbox, within,
};

/// The names of the Services behind [`Lab::sync`] begin with this.
const MARKER: &str = "lab-marker";
const FIRST_SERVICE_NUMBER: u16 = 10;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Setup {
    pub launch: Launch,
    pub source: Source,
    /// The families in which the hosts have addresses.
    pub families: Vec<Family>,
    /// Start the proxy on this many nodes: none, `node_a`, or both.
    pub proxies: usize,
}

impl Setup {
    /// Dual-stack, with a proxy on `node_a`.
    pub fn new(launch: Launch, source: Source) -> Setup {
        Setup { launch, source, families: Family::BOTH.into(), proxies: 1 }
    }
}

/// Its hosts are the fields of [`Network`].
pub struct Lab {
    /// The family of the Services that [`Lab::service`] makes.
    pub family: Family,
    /// The proxy of `node_a`.
    pub proxy: Proxy,
    pub proxy_b: Proxy,
    setup: Setup,
    network: Network,
    api: Option<Arc<ApiServer>>,
    mock: Option<Arc<MockApi>>,
    store: Mutex<Store>,
    services: AtomicU16,
    markers: AtomicU16,
    folder: TempDir,
}

impl Deref for Lab {
    type Target = Network;

    fn deref(&self) -> &Network {
        &self.network
    }
}

impl Lab {
    /// Builds the lab and waits until its proxies carry traffic. Needs [`sandbox::enter`].
    pub fn new(setup: Setup) -> Result<Lab> {
        let folder = sandbox::scratch()?;
        let api = ApiServer::borrow(setup.source)?;
        let network = Network::build(&setup.families, api.as_deref().map(ApiServer::host))?;
        let (manifests, kubeconfig) =
            (folder.path().join("manifests"), folder.path().join("kubeconfig"));
        let start_mock = || MockApi::start(&network.gateway, setup.families[0]).map(Arc::new);
        let mock = (setup.source == Source::Mock).then(start_mock).transpose()?;
        let source = match (&api, &mock) {
            (Some(api), _) => {
                let config = api.kubeconfig(setup.families[0], ApiServer::PROXY_TOKEN);
                fs::write(&kubeconfig, config.to_string())?;
                format!("--kubeconfig={}", kubeconfig.display())
            }
            (_, Some(mock)) => format!("--master=http://{}", mock.address()),
            _ => format!("--manifests={}", manifests.display()),
        };
        let pods = setup.families.iter().map(|&family| Network::cluster_cidr(family)).join(",");
        let flags = [source, format!("--cluster-cidr={pods}")];
        let lab = Lab {
            family: setup.families[0],
            proxy: Proxy::new(&network.node_a, folder.path(), &flags)?,
            proxy_b: Proxy::new(&network.node_b, folder.path(), &flags)?,
            store: Mutex::new(Store::new(api.clone(), mock.clone(), &manifests)?),
            services: FIRST_SERVICE_NUMBER.into(),
            markers: 0.into(),
            setup,
            network,
            api,
            mock,
            folder,
        };
        lab.open().map_err(|error| lab.with_logs(error))?;
        Ok(lab)
    }

    fn open(&self) -> Result<()> {
        self.put(&[self.node_object(&self.node_a), self.node_object(&self.node_b)])?;
        if self.mode() == Mode::IptablesLegacy {
            // The kubelet leaves this chain, to say which variant the node uses.
            for (node, &family) in iproduct!([&self.node_a, &self.node_b], self.families()) {
                node.run(&format!(
                    "{} -t mangle -N KUBE-IPTABLES-HINT",
                    self.mode().iptables(family)
                ))?;
            }
        }
        for proxy in &self.proxies()[..self.setup.proxies] {
            proxy.start(self.launch())?;
        }
        self.sync()?;
        self.network.take_altered();
        Ok(())
    }

    pub fn setup(&self) -> &Setup {
        &self.setup
    }

    /// How the lab starts its proxies.
    pub fn launch(&self) -> &Launch {
        &self.setup.launch
    }

    pub fn mode(&self) -> Mode {
        self.setup.launch.mode
    }

    pub fn runs_kube_proxy(&self) -> bool {
        self.setup.launch.program == Program::KubeProxy
    }

    pub fn api(&self) -> Result<&ApiServer> {
        self.gateway.alter();
        self.api.as_deref().context("this lab has no API server")
    }

    pub fn mock(&self) -> Result<&MockApi> {
        self.gateway.alter();
        self.mock.as_deref().context("this lab has no mock API server")
    }

    /// For the scenario's own files. Every host sees it.
    pub fn folder(&self) -> &Path {
        self.gateway.alter();
        self.folder.path()
    }

    /// The folder that `--manifests` follows. The lab's own objects are in `cluster.json`.
    pub fn manifests(&self) -> PathBuf {
        self.folder().join("manifests")
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.folder.path().join("kubeconfig")
    }

    /// A Service of the lab's family, whose addresses no earlier one had.
    pub fn service(&self, name: &str) -> Service {
        Service::new(name, self.services.fetch_add(1, Ordering::Relaxed), self.family)
    }

    pub fn node_object(&self, node: &Host) -> Value {
        cluster::node(node, self.families())
    }

    /// One more node of the cluster, with no pods. The caller starts and ends its proxy.
    pub fn add_node(&self, name: &str, octets: [u8; 4]) -> Result<Proxy> {
        let node = self.add_bare_node(name, octets)?;
        self.put(&self.node_object(&node))?;
        Proxy::new(&node, self.folder.path(), &self.proxy.lab_flags)
    }

    /// The three kinds of client: a pod, the node, and outside.
    pub fn clients(&self) -> [&Host; 3] {
        [&self.pod, &self.node_a, &self.outside]
    }

    /// A TCP and a UDP probe from each of `clients` to each of `targets`.
    pub fn probes(&self, clients: &[&Host], targets: &[SocketAddr]) -> Vec<Probe> {
        iproduct!(clients, targets, Protocol::TCP_AND_UDP)
            .map(|(client, &target, protocol)| client.to(protocol, target))
            .collect()
    }

    /// Runs the node's iptables, of the lab's family, on `node_a`.
    pub fn iptables(&self, arguments: &str) -> Result<String> {
        self.node_a.run(&format!("{} -w {arguments}", self.mode().iptables(self.family)))
    }

    /// Creates or replaces objects, and waits until every running proxy has programmed them.
    pub fn apply(&self, objects: &impl Objects) -> Result<()> {
        let objects = objects.objects();
        self.change(&objects, Store::put)?;
        self.sync_families(&self.families_of(&objects))
    }

    /// Deletes objects, and waits like [`apply`](Lab::apply).
    pub fn delete(&self, objects: &impl Objects) -> Result<()> {
        let objects = objects.objects();
        self.change(&objects, Store::remove)?;
        self.sync_families(&self.families_of(&objects))
    }

    /// [`apply`](Lab::apply) without the wait.
    pub fn put(&self, objects: &impl Objects) -> Result<()> {
        self.change(&objects.objects(), Store::put)?;
        self.store.lock().unwrap().publish()
    }

    /// [`delete`](Lab::delete) without the wait.
    pub fn remove(&self, objects: &impl Objects) -> Result<()> {
        self.change(&objects.objects(), Store::remove)?;
        self.store.lock().unwrap().publish()
    }

    /// Waits until every running proxy has programmed all Services and slices written so far.
    ///
    /// It moves a marker Service, and its slice, to a new port and waits for an answer there. Each
    /// watch delivers in order, so whatever came before has been seen too.
    pub fn sync(&self) -> Result<()> {
        self.sync_families(self.families())
    }

    /// Stops `node_a`'s proxy, if it runs, starts it as `launch` says, and waits for its rules.
    pub fn restart(&self, launch: &Launch) -> Result<()> {
        if self.proxy.mode().is_some() {
            self.proxy.stop()?;
        }
        self.proxy.start(launch)?;
        self.sync()
    }

    /// Adds the end of each proxy's log to `error`.
    pub fn with_logs(&self, error: anyhow::Error) -> anyhow::Error {
        let logs = self.proxies().map(|proxy| match proxy.log().lines().tail(25).join("\n") {
            tail if tail.is_empty() => tail,
            tail => format!("\n\nThe log of {}'s proxy ends:\n{tail}", proxy.node().name()),
        });
        anyhow::anyhow!("{error:#}{}", logs.concat())
    }

    /// Deletes a scenario's objects. Returns whether the lab can be reused.
    pub(crate) fn reset(&mut self) -> Result<bool> {
        if self.network.take_altered() {
            return Ok(false);
        }
        let is_marker = |object: &Value| {
            object["metadata"]["name"].as_str().is_some_and(|name| name.starts_with(MARKER))
        };
        let store = self.store.get_mut().unwrap();
        let added = store.objects().filter(|object| object["kind"] != "Node" && !is_marker(object));
        let added = added.cloned().collect_vec();
        self.delete(&added)?;
        self.proxy.forget_log();
        self.proxy_b.forget_log();
        Ok(true)
    }

    fn proxies(&self) -> [&Proxy; 2] {
        [&self.proxy, &self.proxy_b]
    }

    fn change(&self, objects: &[Value], how: fn(&mut Store, &Value) -> Result<()>) -> Result<()> {
        if objects.iter().any(|object| object["kind"] == "Node") {
            self.gateway.alter();
        }
        let mut store = self.store.lock().unwrap();
        objects.iter().try_for_each(|object| how(&mut store, object))
    }

    /// The lab's family, and any other that `objects` name.
    fn families_of(&self, objects: &[Value]) -> Vec<Family> {
        let named: BTreeSet<_> = objects
            .iter()
            .flat_map(|object| {
                let families = &object["spec"]["ipFamilies"];
                [&families[0], &families[1], &object["addressType"]]
            })
            .filter_map(Value::as_str)
            .collect();
        let is_touched =
            |family: &Family| *family == self.family || named.contains(family.api_name());
        self.families().iter().copied().filter(is_touched).collect()
    }

    fn sync_families(&self, families: &[Family]) -> Result<()> {
        self.move_markers(families)?;
        // If a sync is not atomic, the marker may answer before the sync has finished. So move it
        // twice: the second move is programmed only after the first sync is over.
        let is_atomic = |mode| mode == Mode::Nftables;
        if !self.proxies().into_iter().filter_map(Proxy::mode).all(is_atomic) {
            self.move_markers(&families[..1])?;
        }
        Ok(())
    }

    fn move_markers(&self, families: &[Family]) -> Result<()> {
        let port = 10_000 + self.markers.fetch_add(1, Ordering::Relaxed) % 20_000;
        let markers = families.iter().map(|&family| {
            Service::new(&format!("{MARKER}-{family}"), 2, family)
                .ports(&[(Protocol::Tcp, port, Network::SERVER_PORT)])
                .endpoints([&self.gateway])
        });
        let markers = markers.collect_vec();
        self.put(&markers)?;
        for (proxy, marker) in iproduct!(self.proxies(), &markers) {
            let probe = proxy.node().tcp(marker.cluster_ip());
            within(3 * patience(), || {
                if proxy.mode().is_some() && proxy.check_alive().is_ok() {
                    let answer = probe.attempt(Duration::from_millis(50))?.answer()?;
                    ensure!(answer.is_from(&self.gateway), "answered by {}", answer.server);
                }
                Ok(())
            })
            .with_context(|| format!("the proxy did not program the lab's marker ({probe})"))?;
            proxy.check_alive()?;
        }
        Ok(())
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        self.proxies().into_iter().for_each(Proxy::discard);
        if let (Some(api), Ok(store)) = (&self.api, self.store.lock()) {
            // A server whose objects cannot be deleted is stopped instead of reused.
            let _ = api.return_to_pool(store.objects());
        }
    }
}
