//! Writes the workload to an API server: to the real one, many requests at a time over connections
//! that stay open, or to each lab's mock.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU16, Ordering};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use futures::{TryStreamExt, stream};
use http::{Method, Request};
use itertools::{EitherOrBoth, Itertools};
use serde_json::{Value, json};
use shunt_lab::{ApiServer, Host, Lab, MockApi};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::workload::{self, Service};

const REQUESTS_AT_ONCE: usize = 24;
/// Stands in an object's text until the mock gives it a resource version.
const NO_VERSION: &str = "@version@";

pub struct Cluster {
    store: Store,
    services: Vec<Service>,
    replacements: AtomicU16,
}

enum Store {
    Real(Api, Handle),
    /// What every new lab's mock is given.
    Mock(Vec<MockObject>),
}

/// A request that may be under way.
pub struct Pending(Option<JoinHandle<Result<()>>>);

impl Pending {
    pub fn wait(self) -> Result<()> {
        self.0.map_or(Ok(()), |request| futures::executor::block_on(request)?)
    }
}

/// A replaced endpoint on its way to the node.
#[derive(Clone, Copy)]
pub struct Replacement {
    pub service: Service,
    pub endpoint: IpAddr,
    pub sent: Instant,
}

impl Cluster {
    /// Talks to the API server from `host`. `services` are those that it holds already.
    pub fn connect(host: &Host, server: SocketAddr, services: Vec<Service>) -> Result<Cluster> {
        let runtime = host.enter(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let handle = runtime.handle().clone();
            thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
            Ok(handle)
        })?;
        let _context = runtime.enter();
        let store = Store::Real(Api(ApiServer::admin_client(server)?), runtime.clone());
        Ok(Cluster { store, services, replacements: 0.into() })
    }

    pub fn mock() -> Cluster {
        Cluster { store: Store::Mock(Vec::new()), services: Vec::new(), replacements: 0.into() }
    }

    pub fn services(&self) -> &[Service] {
        &self.services
    }

    pub fn create_namespaces(&self) -> Result<()> {
        let Store::Real(api, runtime) = &self.store else { return Ok(()) };
        let api = api.clone();
        let create = async move {
            for number in 0..workload::NAMESPACES {
                let namespace = json!({ "metadata": { "name": workload::namespace(number) } });
                api.send(Method::POST, "/api/v1/namespaces", &namespace).await?;
            }
            Ok(())
        };
        Pending(Some(runtime.spawn(create))).wait()
    }

    /// Writes the difference between the Services that are there and `services`.
    pub fn hold(&mut self, services: Vec<Service>) -> Result<()> {
        let old = std::mem::replace(&mut self.services, services.clone());
        let (api, runtime) = match &mut self.store {
            Store::Real(api, runtime) => (api.clone(), runtime),
            Store::Mock(objects) => {
                *objects = services.iter().flat_map(Service::objects).map_into().collect();
                return Ok(());
            }
        };
        let pairs = old.into_iter().zip_longest(services).map(EitherOrBoth::left_and_right);
        let changes = pairs.filter(|(old, new)| old != new).map(Ok).collect_vec();
        let all = stream::iter(changes)
            .try_for_each_concurrent(REQUESTS_AT_ONCE, move |(old, new)| {
                api.clone().turn(old, new)
            });
        Pending(Some(runtime.spawn(all))).wait().context("cannot write the workload")
    }

    /// Gives a new lab the workload. The real server outlasts the labs, and has it already.
    pub fn furnish(&self, lab: &Lab) -> Result<()> {
        if let Store::Mock(objects) = &self.store {
            let mock = lab.mock()?;
            objects.iter().for_each(|object| object.put(mock));
        }
        Ok(())
    }

    /// Moves one endpoint of `service` to an address that it did not have just before.
    pub fn replace_endpoint(
        &self,
        lab: &Lab,
        service: Service,
        slice: usize,
    ) -> Result<(Replacement, Pending)> {
        let endpoint = workload::replacement(self.replacements.fetch_add(1, Ordering::Relaxed));
        let slice = service.slice_with(slice, endpoint);
        let (sent, request) = match &self.store {
            Store::Real(api, runtime) => {
                let api = api.clone();
                let write = async move { api.send(Method::PUT, &path(&slice), &slice).await };
                (Instant::now(), Some(runtime.spawn(write)))
            }
            Store::Mock(_) => {
                let (slice, sent) = (MockObject::from(slice), Instant::now());
                slice.put(lab.mock()?);
                (sent, None)
            }
        };
        Ok((Replacement { service, endpoint, sent }, Pending(request)))
    }

    /// Sets a block of replacement addresses aside for another client, which passes it to `resume`.
    pub fn reserve_replacements(&self) -> u16 {
        self.replacements.fetch_add(4096, Ordering::Relaxed)
    }

    pub fn resume(&self, first_replacement: u16) {
        self.replacements.store(first_replacement, Ordering::Relaxed);
    }
}

struct MockObject {
    kind: String,
    name: String,
    text: String,
}

impl From<Value> for MockObject {
    fn from(mut object: Value) -> MockObject {
        object["metadata"]["resourceVersion"] = json!(NO_VERSION);
        let word = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let (kind, name) = (word(&object["kind"]), word(&object["metadata"]["name"]));
        MockObject { kind, name, text: object.to_string() }
    }
}

impl MockObject {
    fn put(&self, mock: &MockApi) {
        let text = |version: usize| self.text.replacen(NO_VERSION, &version.to_string(), 1);
        mock.put_text(&self.kind, &self.name, text);
    }
}

#[derive(Clone)]
struct Api(kube::Client);

impl Api {
    /// Turns one Service, with its slices, into another of the same name.
    async fn turn(self, old: Option<Service>, new: Option<Service>) -> Result<()> {
        let objects = |service: Option<Service>| service.map(|it| it.objects()).unwrap_or_default();
        let (mut old, new) = (objects(old), objects(new));
        for object in &new {
            let at = path(object);
            match old.iter().position(|known| path(known) == at).map(|n| old.swap_remove(n)) {
                Some(known) if known == *object => continue,
                Some(_) => self.send(Method::PUT, &at, object).await?,
                None => self.send(Method::POST, &collection(object), object).await?,
            }
            if !object["status"].is_null() {
                self.send(Method::PUT, &format!("{at}/status"), object).await?;
            }
        }
        for object in &old {
            self.send(Method::DELETE, &path(object), &json!({})).await?;
        }
        Ok(())
    }

    async fn send(&self, method: Method, path: &str, body: &Value) -> Result<()> {
        // The server adds managedFields under this name, as it does for any client.
        let request = Request::builder()
            .method(&method)
            .uri(format!("{path}?fieldManager=kube-controller-manager"))
            .header("content-type", "application/json")
            .body(serde_json::to_vec(body)?)?;
        self.0.request_text(request).await.map(drop).with_context(|| format!("{method} {path}"))
    }
}

fn collection(object: &Value) -> String {
    let namespace = object["metadata"]["namespace"].as_str().unwrap_or_default();
    match object["kind"] == "Service" {
        true => format!("/api/v1/namespaces/{namespace}/services"),
        false => format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"),
    }
}

fn path(object: &Value) -> String {
    format!("{}/{}", collection(object), object["metadata"]["name"].as_str().unwrap_or_default())
}
