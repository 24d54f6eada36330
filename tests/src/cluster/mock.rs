//! A stand-in for the API server that fails on demand, runs in the guest and takes changes far
//! faster than etcd. It lists and watches in JSON, and checks nothing.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Instant;
use std::{future, thread};

use anyhow::{Context, Result};
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt};
use http::{Method, Request, Response};
use http_body_util::StreamBody;
use hyper::body::{Frame, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use itertools::Itertools;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::{oneshot, watch};

use crate::{Family, Host, Protocol};

const PORT: u16 = 6443;
/// A watch that falls further behind than this many events expires.
const EVENTS_KEPT: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outage {
    /// Every request gets this status. With 429 comes `Retry-After: 1`.
    Status(u16),
    /// Connections stay open, and nothing more is ever sent on them.
    Silence,
    /// Every watch has expired, and each list ends half-way, as a complete HTTP response.
    ShortLists,
    /// Requests for Services, and Events, get this.
    Endless(EndlessReply),
}

/// A body that goes on for longer than any limit of the proxy's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EndlessReply {
    pub status: u16,
    pub start: &'static str,
    pub repeated: &'static str,
    pub only_to_watches: bool,
}

/// What a cache does when it is asked for a newer list than it has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StaleCache {
    /// As an API server does.
    Refuses,
    /// As a caching gateway may.
    AnswersAnyway,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListRequest {
    /// Costs a real server a read from etcd.
    Latest,
    NotOlderThan(usize),
}

/// By kind and name.
type ObjectTexts = BTreeMap<(String, String), String>;

/// Stops when dropped.
pub struct MockApi {
    address: SocketAddr,
    state: Arc<watch::Sender<MockState>>,
    _running: oneshot::Sender<()>,
}

#[derive(Default)]
struct MockState {
    objects: ObjectTexts,
    /// The objects and the version at which the cache stopped following.
    frozen_cache: Option<(ObjectTexts, usize, StaleCache)>,
    /// The last event has the resource version `version`.
    events: VecDeque<WatchEvent>,
    version: usize,
    outage: Option<Outage>,
    /// Counts the outages, so that a watch cannot miss a short one.
    outages: usize,
    /// When each request for Services came, since the outage began.
    requests: Vec<Instant>,
    slice_lists: Vec<ListRequest>,
    /// When a watch last handed events to its connection.
    last_sent: Mutex<Option<Instant>>,
}

struct WatchEvent {
    key: (String, String),
    line: Bytes,
}

/// What a request asks for.
struct Selection {
    kind: &'static str,
    name: Option<String>,
}

type Chunks = BoxStream<'static, Bytes>;

impl MockApi {
    pub(crate) fn start(host: &Host, family: Family) -> Result<MockApi> {
        let address = SocketAddr::new(host.ip(family), PORT);
        let socket = host.socket(family, Protocol::Tcp)?;
        socket.bind(&address.into())?;
        socket.listen(128)?;
        socket.set_tcp_nodelay(true)?;
        socket.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = runtime.block_on(async { TcpListener::from_std(socket.into()) })?;
        let state = Arc::new(watch::Sender::new(MockState::default()));
        runtime.spawn(accept(listener, state.clone()));
        let (running, stopped) = oneshot::channel();
        thread::spawn(move || runtime.block_on(stopped));
        Ok(MockApi { address, state, _running: running })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Ends the open watches, or silences them, and answers as `outage` says from now on.
    pub fn fail(&self, outage: Outage) {
        self.state.send_modify(|state| {
            (state.outage, state.requests) = (Some(outage), Vec::new());
            state.outages += 1;
        });
    }

    /// Ends the outage and forgets past events, so a watch that missed a change expires.
    pub fn recover(&self) {
        self.state.send_modify(|state| (state.outage, state.events) = (None, VecDeque::new()));
    }

    /// When each request for Services came, since the last outage began.
    pub fn requests(&self) -> Vec<Instant> {
        self.state.borrow().requests.clone()
    }

    /// When the last event was about to be written to a watch's socket.
    pub fn last_sent(&self) -> Option<Instant> {
        *self.state.borrow().last_sent.lock().unwrap()
    }

    /// Answers every watch with a 410. Returns the resource version of the last slice.
    pub fn expire_watches(&self) -> usize {
        let state = self.state.borrow();
        let mut events = state.events.iter().rev();
        let last = state.version - events.position(|it| it.key.0 == "EndpointSlice").unwrap_or(0);
        drop(state);
        self.state.send_modify(|state| {
            state.version += 1;
            state.events.clear();
        });
        last
    }

    /// From now on, only the latest list and the watches show changes.
    pub fn freeze_cache(&self, behaviour: StaleCache) {
        self.state.send_modify(|state| {
            state.frozen_cache = Some((state.objects.clone(), state.version, behaviour));
        });
    }

    /// The lists of slices that were asked for since the last call.
    pub fn take_lists(&self) -> Vec<ListRequest> {
        let mut lists = Vec::new();
        self.state.send_modify(|state| lists = std::mem::take(&mut state.slice_lists));
        lists
    }

    /// Stores the JSON that `text` makes of a resource version. Use it for bulk changes, where
    /// the builders are too slow. The lab does not track such an object.
    pub fn put_text(&self, kind: &str, name: &str, text: impl FnOnce(usize) -> String) {
        self.record(kind, name, true, text);
    }

    pub(super) fn write(&self, object: &Value, exists: bool) -> Result<()> {
        let names = object["kind"].as_str().zip(object["metadata"]["name"].as_str());
        let (kind, name) = names.with_context(|| format!("no kind or name in {object}"))?;
        self.record(kind, name, exists, |version| {
            let mut object = object.clone();
            object["metadata"]["resourceVersion"] = version.to_string().into();
            object.to_string()
        });
        Ok(())
    }

    fn record(&self, kind: &str, name: &str, exists: bool, text: impl FnOnce(usize) -> String) {
        self.state.send_modify(|state| {
            state.version += 1;
            let (key, text) = ((kind.to_owned(), name.to_owned()), text(state.version));
            let line = event_line(if exists { "MODIFIED" } else { "DELETED" }, &text);
            match exists {
                true => state.objects.insert(key.clone(), text),
                false => state.objects.remove(&key),
            };
            if state.events.len() == EVENTS_KEPT {
                state.events.pop_front();
            }
            state.events.push_back(WatchEvent { key, line });
        });
    }
}

impl Selection {
    fn holds(&self, (kind, name): &(String, String)) -> bool {
        self.kind == kind && self.name.as_ref().is_none_or(|only| only == name)
    }
}

async fn accept(listener: TcpListener, state: Arc<watch::Sender<MockState>>) {
    while let Ok((stream, _)) = listener.accept().await {
        let state = state.clone();
        let service = service_fn(move |request| {
            let response = answer(&request, &state);
            async {
                let Some(response) = response else { return future::pending().await };
                let frame = |chunk| Ok::<_, Infallible>(Frame::data(chunk));
                response.map(|it| it.map(|chunks| StreamBody::new(chunks.map(frame))))
            }
        });
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

/// `None` for no answer at all.
fn answer(
    request: &Request<Incoming>,
    shared: &watch::Sender<MockState>,
) -> Option<http::Result<Response<Chunks>>> {
    let query = request.uri().query().unwrap_or_default();
    let after = |start| query.split('&').find_map(|pair| pair.strip_prefix(start));
    let version = after("resourceVersion=").and_then(|it| it.parse().ok());
    let is_watch = after("watch=").is_some();
    let resource = request.uri().path().rsplit('/').next().unwrap_or_default();
    shared.send_if_modified(|state| {
        match resource {
            "services" => state.requests.push(Instant::now()),
            "endpointslices" if !is_watch => {
                let list = version.map_or(ListRequest::Latest, ListRequest::NotOlderThan);
                state.slice_lists.push(list);
            }
            _ => {}
        }
        false
    });

    let state = shared.borrow();
    let kind = match (resource, state.outage) {
        ("services" | "events", Some(Outage::Endless(reply)))
            if is_watch || !reply.only_to_watches =>
        {
            return Some(head().status(reply.status).body(reply.chunks()));
        }
        _ if request.method() != Method::GET => return Some(head().body(whole("{}".into()))),
        ("version", _) => return Some(head().body(whole(json!({ "minor": "34" }).to_string()))),
        ("services", _) => "Service",
        ("endpointslices", _) => "EndpointSlice",
        ("nodes", _) => "Node",
        _ => return Some(head().status(404).body(whole(status(404)))),
    };
    let name = after("fieldSelector=metadata.name%3D").map(String::from);
    let selection = Selection { kind, name };
    Some(match state.outage {
        Some(Outage::Silence) => return None,
        Some(Outage::Status(429)) => {
            head().status(429).header("retry-after", "1").body(whole(status(429)))
        }
        Some(Outage::Status(code)) => head().status(code).body(whole(status(code))),
        Some(Outage::ShortLists) if is_watch => head().body(stream::iter([expired()]).boxed()),
        _ if is_watch => {
            head().body(events(shared.subscribe(), selection, version.unwrap_or(0), state.outages))
        }
        _ => list(&state, &selection, version),
    })
}

fn list(
    state: &MockState,
    selection: &Selection,
    not_older_than: Option<usize>,
) -> http::Result<Response<Chunks>> {
    let (objects, version) = match (&state.frozen_cache, not_older_than) {
        (Some((_, version, StaleCache::Refuses)), Some(least)) if *version < least => {
            let message =
                format!("Timeout: Too large resource version: {least}, current: {version}");
            return head().status(504).body(whole(json!({ "message": message }).to_string()));
        }
        (Some((objects, version, _)), Some(_)) => (objects, version),
        _ => (&state.objects, &state.version),
    };
    let selected = objects.iter().filter(|(key, _)| selection.holds(key));
    let items = selected.map(|(_, text)| text).collect_vec();
    let is_short = state.outage == Some(Outage::ShortLists);
    let (count, end) = if is_short { (items.len() / 2, "") } else { (items.len(), "]}") };
    let metadata = json!({ "resourceVersion": version.to_string() });
    let items = items[..count].iter().format(",");
    head().body(whole(format!(r#"{{"metadata":{metadata},"items":[{items}{end}"#)))
}

fn head() -> http::response::Builder {
    Response::builder().header("content-type", "application/json")
}

fn whole(text: String) -> Chunks {
    stream::iter([Bytes::from(text)]).boxed()
}

impl EndlessReply {
    fn chunks(self) -> Chunks {
        const CHUNK: usize = 1 << 16;
        let chunk = Bytes::from(self.repeated.repeat(CHUNK / self.repeated.len()));
        whole(self.start.into()).chain(stream::repeat(chunk).take((2 << 30) / CHUNK)).boxed()
    }
}

/// The events after `version`, until an outage.
fn events(
    state: watch::Receiver<MockState>,
    selection: Selection,
    version: usize,
    outages: usize,
) -> Chunks {
    let next = move |watch: Option<(watch::Receiver<MockState>, Selection, usize)>| async move {
        let (mut receiver, selection, sent) = watch?;
        let has_news = |state: &MockState| state.version > sent || state.outages != outages;
        let news = {
            let state = receiver.wait_for(has_news).await.ok()?;
            let first = state.events.len().checked_sub(state.version - sent);
            match (state.outage, first) {
                (Some(Outage::Silence), _) => None,
                _ if state.outages != outages => return None,
                (_, None) => return Some((expired(), None)),
                (_, Some(first)) => {
                    let news = state.events.range(first..).filter(|it| selection.holds(&it.key));
                    let lines = news.map(|event| &event.line[..]).collect_vec().concat();
                    if !lines.is_empty() {
                        *state.last_sent.lock().unwrap() = Some(Instant::now());
                    }
                    Some((lines, state.version))
                }
            }
        };
        let Some((lines, sent)) = news else { return future::pending().await };
        Some((lines.into(), Some((receiver, selection, sent))))
    };
    stream::unfold(Some((state, selection, version)), next).boxed()
}

fn event_line(kind: &str, object: &str) -> Bytes {
    format!("{{\"type\":\"{kind}\",\"object\":{object}}}\n").into()
}

fn expired() -> Bytes {
    event_line("ERROR", &status(410))
}

fn status(code: u16) -> String {
    json!({ "kind": "Status", "code": code, "message": "as the scenario asked" }).to_string()
}
