//! Kubernetes Events about this node, and about Services.

use std::time::Duration;

use itertools::Itertools;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1 as events;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use kube::api::{Api, PostParams};
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use sha2::{Digest, Sha256};
use smol_str::SmolStr;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::config::Mode;
use crate::input::shorten;
use crate::state::ObjectKey;

/// The API server refuses a longer note.
const NOTE_BYTES: usize = 1024;
const ALREADY_EXISTS: u16 = 409;
const ATTEMPTS: u32 = 12;
const TIMEOUT: Duration = Duration::from_secs(10);

/// Without a client, as under `--manifests`, it sends nothing.
#[derive(Clone)]
pub(crate) struct EventRecorder {
    client: Option<kube::Client>,
    recorder: Option<Recorder>,
    reporter: Reporter,
    node_name: SmolStr,
}

impl EventRecorder {
    pub(crate) fn new(client: Option<kube::Client>, node_name: &str) -> EventRecorder {
        // The API server takes an instance name of at most 128 bytes.
        let instance = node_name[..node_name.floor_char_boundary(128)].into();
        let reporter = Reporter { controller: "shunt".into(), instance: Some(instance) };
        let recorder = client.clone().map(|client| Recorder::new(client, reporter.clone()));
        EventRecorder { client, recorder, reporter, node_name: node_name.into() }
    }

    pub(crate) fn started(&self) {
        let note = format!("shunt {} is starting", env!("CARGO_PKG_VERSION"));
        self.send(self.node(), EventType::Normal, "Starting", "StartKubeProxy", note);
    }

    pub(crate) fn config_applied(&self, mode: Mode) {
        let note = format!("shunt took new settings, and runs in {mode} mode");
        self.send(self.node(), EventType::Normal, "ConfigApplied", "Reload", note);
    }

    pub(crate) fn config_refused(&self, mut note: String) {
        note.truncate(note.floor_char_boundary(NOTE_BYTES));
        self.send(self.node(), EventType::Warning, "ConfigRefused", "Reload", note);
    }

    /// The handle tells when the Event has arrived, for a caller that is about to exit.
    pub(crate) fn server_failed(&self, reason: &str, note: String) -> JoinHandle<()> {
        self.send(self.node(), EventType::Warning, reason, "StartKubeProxy", note)
    }

    pub(crate) fn health_check_failed(&self, namespace: &str, name: &str, note: String) {
        let service = service(namespace, name);
        let note = format!("on node {}: {note}", self.node_name);
        self.send(service, EventType::Warning, "FailedToStartServiceHealthcheck", "Listen", note);
    }

    pub(super) fn warn_of_node(&self, reason: &str, note: String) {
        self.send(self.node(), EventType::Warning, reason, "Plan", note);
    }

    /// Returns whether this node was the first to send it.
    pub(super) async fn warn_of_service_once(
        &self,
        key: &ObjectKey,
        uid: &str,
        reason: &str,
        mut note: String,
    ) -> bool {
        let Some(client) = &self.client else { return true };
        note.truncate(note.floor_char_boundary(NOTE_BYTES));
        let digest = Sha256::digest([uid, reason, &note].join("\n"));
        let name = format!("{}.{:02x}", key.name, digest.iter().take(8).format(""));
        let event = events::Event {
            metadata: ObjectMeta { name: Some(name), ..ObjectMeta::default() },
            regarding: Some(ObjectReference {
                uid: Some(uid.into()),
                ..service(&key.namespace, &key.name)
            }),
            type_: Some("Warning".into()),
            reason: Some(reason.into()),
            action: Some("Plan".into()),
            note: Some(note),
            event_time: Some(MicroTime(jiff::Timestamp::now())),
            reporting_controller: Some(self.reporter.controller.clone()),
            reporting_instance: self.reporter.instance.clone(),
            ..events::Event::default()
        };
        let (api, params) =
            (Api::namespaced(client.clone(), &key.namespace), PostParams::default());
        deliver(reason, || api.create(&params, &event)).await
    }

    /// `kubectl describe node` finds the Events whose UID is the node's name.
    fn node(&self) -> ObjectReference {
        ObjectReference {
            kind: Some("Node".into()),
            name: Some(self.node_name.to_string()),
            uid: Some(self.node_name.to_string()),
            ..ObjectReference::default()
        }
    }

    fn send(
        &self,
        about: ObjectReference,
        type_: EventType,
        reason: &str,
        action: &str,
        note: String,
    ) -> JoinHandle<()> {
        let (reason, action, note) = (reason.into(), action.into(), Some(note));
        let event = Event { type_, reason, action, note, secondary: None };
        let recorder = self.recorder.clone();
        tokio::spawn(async move {
            if let Some(recorder) = recorder {
                deliver(&event.reason, || recorder.publish(&event, &about)).await;
            }
        })
    }
}

fn service(namespace: &str, name: &str) -> ObjectReference {
    ObjectReference {
        kind: Some("Service".into()),
        namespace: Some(namespace.into()),
        name: Some(name.into()),
        ..ObjectReference::default()
    }
}

/// Returns whether the API server took the Event.
async fn deliver<T, F>(reason: &str, request: impl Fn() -> F) -> bool
where
    F: Future<Output = kube::Result<T>>,
{
    for _ in 0..ATTEMPTS {
        match timeout(TIMEOUT, request()).await {
            Ok(Ok(_)) => return true,
            Ok(Err(kube::Error::Api(refusal))) if refusal.code == ALREADY_EXISTS => return false,
            Ok(Err(kube::Error::Api(refusal))) if refusal.code < 429 => {
                tracing::warn!(event.reason = reason, "an Event was refused: {}", shorten(refusal));
                return false;
            }
            Ok(Err(error)) => tracing::debug!("cannot send an Event: {}", shorten(error)),
            Err(_) => tracing::debug!("cannot send an Event: no answer in {TIMEOUT:?}"),
        }
        sleep(TIMEOUT).await;
    }
    tracing::warn!(event.reason = reason, "gave up sending an Event");
    false
}
