//! Lists one kind of object, watches it from there, and starts again whatever goes wrong.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use backon::{BackoffBuilder, ExponentialBuilder};
use futures::{StreamExt, TryStreamExt};
use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_TYPE, RETRY_AFTER};
use http_body_util::BodyExt;
use kube::core::Request;
use kube::core::params::{ListParams, VersionMatch, WatchParams};
use tokio::time::{Instant, sleep, timeout};

use super::Api;
use super::body::{
    Body, Decode, EndlessObject, Event, IdleTimeout, JSON, PROTOBUF, UndecodableBody,
};
use super::refusal::Refusal;
use crate::input::shorten;
use crate::source::convert::Object;
use crate::state::ObjectUpdates;

/// With its jitter, a pause is up to twice as long.
const MAX_BACKOFF: Duration = Duration::from_secs(15);
/// A watch that lasted this long was healthy, so back-off starts afresh after it.
const HEALTHY_WATCH: Duration = Duration::from_secs(3);

/// How often a cache that lags is asked before etcd is. The server waits 3 s each time.
const CACHE_TRIES: u32 = 2;
/// From Kubernetes 1.31, the server brings its cache up to date to answer for the latest list.
const LATEST_FROM_CACHE_SINCE: u32 = 31;

#[derive(Debug, thiserror::Error)]
#[error("the list is older than what shunt has seen")]
struct StaleList;

pub(super) struct Collection<'a> {
    pub api: &'a Api,
    pub path: &'static str,
    pub labels: Option<String>,
    pub fields: Option<String>,
    /// How long the server may send nothing before the request fails.
    pub idle_timeout: Duration,
}

/// Where the next request starts.
enum ResumePoint {
    /// Nothing is listed yet.
    Start,
    /// The watch cannot resume. Any list that is not older than `version` will do, so the server
    /// answers from its cache. It has had none to give `misses` times.
    Lost { version: String, misses: u32 },
    /// Watch from this resource version.
    At(String),
}

impl<'a> Collection<'a> {
    pub(super) fn at(api: &'a Api, path: &'static str, idle_timeout: Duration) -> Self {
        Collection { api, path, labels: None, fields: None, idle_timeout }
    }

    fn kind(&self) -> &'static str {
        self.path.rsplit('/').next().unwrap_or(self.path)
    }

    pub(super) async fn snapshot<T: Object + Decode>(&self) -> Result<ObjectUpdates<T::Slim>> {
        let listed = self.list::<T>(None).await.map_err(|error| anyhow!(shorten(error)));
        Ok(listed.with_context(|| format!("cannot list {}", self.kind()))?.0)
    }

    pub(super) async fn follow<T: Object + Decode>(
        &self,
        post: impl Fn(ObjectUpdates<T::Slim>),
        refused: impl Fn(),
    ) -> Infallible {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(200))
            .with_max_delay(MAX_BACKOFF)
            .without_max_times()
            .with_jitter();
        let mut pauses = backoff.build();
        let mut position = ResumePoint::Start;
        loop {
            let started = Instant::now();
            let ended = self.follow_once::<T>(&mut position, &post).await;
            if started.elapsed() > HEALTHY_WATCH {
                pauses = backoff.build();
            }
            let mut pause = pauses.next().unwrap_or(MAX_BACKOFF);
            match ended {
                Ok(()) if started.elapsed() > HEALTHY_WATCH => continue,
                Ok(()) => {}
                Err(error)
                    if error.is::<IdleTimeout>() && matches!(position, ResumePoint::At(_)) =>
                {
                    tracing::info!("{error:#}; connecting again");
                    continue;
                }
                Err(error) => {
                    let refusal = error.downcast_ref::<Refusal>();
                    let asked_for = refusal.map_or(Duration::ZERO, |it| it.retry_after);
                    pause = pause.max(asked_for.min(2 * MAX_BACKOFF));
                    let next = format!("the rules stay, and the next try is in {pause:.1?}");
                    match refusal.and_then(Refusal::remedy) {
                        Some(remedy) => {
                            tracing::error!("{}; {remedy}; {next}", shorten(&error));
                            refused();
                        }
                        None => tracing::warn!("{}; {next}", shorten(&error)),
                    }
                }
            }
            sleep(pause).await;
        }
    }

    async fn follow_once<T: Object + Decode>(
        &self,
        position: &mut ResumePoint,
        post: &impl Fn(ObjectUpdates<T::Slim>),
    ) -> Result<()> {
        if !matches!(position, ResumePoint::At(_)) {
            let listed = self.list_from::<T>(position).await;
            let (objects, version) =
                listed.with_context(|| format!("cannot list {}", self.kind()))?;
            tracing::info!("listed {} {}", objects.objects.len(), self.kind());
            post(objects);
            *position = ResumePoint::At(version);
        }
        let ResumePoint::At(version) = position else { return Ok(()) };
        let ended = self.watch::<T>(version, post).await;
        if ended.as_ref().is_err_and(needs_relist) {
            *position = ResumePoint::Lost { version: std::mem::take(version), misses: 0 };
        }
        ended.with_context(|| format!("cannot watch {}", self.kind()))
    }

    /// A list that does not take the rules back in time, and costs etcd as little as it can.
    async fn list_from<T: Object + Decode>(
        &self,
        position: &mut ResumePoint,
    ) -> Result<(ObjectUpdates<T::Slim>, String)> {
        match position {
            // The rules of an earlier run may be newer than a cache. But all nodes can start at
            // once, and an old server would read etcd for each.
            ResumePoint::Start if self.reads_latest_from_etcd().await? => {
                self.list::<T>(Some("0")).await
            }
            ResumePoint::Lost { version, misses } if *misses < CACHE_TRIES => {
                let listed =
                    self.list::<T>(Some(version.as_str()).filter(|it| !it.is_empty())).await;
                *misses += u32::from(listed.as_ref().is_err_and(is_cache_miss));
                listed
            }
            // This may be older than what was seen only if etcd was restored, and is then the truth.
            _ => self.list::<T>(None).await,
        }
    }

    async fn reads_latest_from_etcd(&self) -> Result<bool> {
        let is_hidden = |refusal: &Refusal| matches!(refusal.code, 403 | 404);
        let version = match self.get(http::Request::get("/version").body(Vec::new())?).await {
            Err(error) if error.downcast_ref().is_some_and(is_hidden) => return Ok(false),
            body => body?.version().await?,
        };
        let minor = version.minor.trim_end_matches('+').parse::<u32>();
        Ok(minor.is_ok_and(|minor| minor < LATEST_FROM_CACHE_SINCE))
    }

    /// The latest list, or any that is `not_older_than` a resource version.
    async fn list<T: Object + Decode>(
        &self,
        not_older_than: Option<&str>,
    ) -> Result<(ObjectUpdates<T::Slim>, String)> {
        let params = ListParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            resource_version: not_older_than.map(String::from),
            version_match: not_older_than.map(|_| VersionMatch::NotOlderThan),
            ..ListParams::default()
        };
        let mut objects = Vec::new();
        let keep = |object: T| {
            objects.extend(
                object.slim(&self.api.node_name).map(|slim| (object.key(), Arc::new(slim))),
            );
        };
        let version = self.get(Request::new(self.path).list(&params)?).await?.list(keep).await?;
        // A caching gateway in front of the server may ignore what was asked for.
        let number = |version: &str| version.parse::<u64>().ok();
        let versions = number(&version).zip(not_older_than.and_then(number));
        ensure!(versions.is_none_or(|(got, least)| got >= least), StaleList);
        Ok((ObjectUpdates::list(objects), version))
    }

    async fn watch<T: Object + Decode>(
        &self,
        version: &mut String,
        post: &impl Fn(ObjectUpdates<T::Slim>),
    ) -> Result<()> {
        let params = WatchParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            // Spread out, so that the nodes of a cluster do not all come back at once.
            timeout: Some(fastrand::u32(200..290)),
            ..WatchParams::default()
        };
        let mut request = Request::new(self.path).watch(&params, version)?;
        // A gateway that compresses may hold an event back until it has a block's worth.
        request.headers_mut().insert(ACCEPT_ENCODING, "identity".try_into()?);
        let mut body = self.get(request).await?;
        while let Some(event) = body.event::<T>().await? {
            let (object, slim) = match event {
                Event::Stored(object) => {
                    let slim = object.slim(&self.api.node_name);
                    (object, Some(slim))
                }
                Event::Deleted(object) => (object, Some(None)),
                Event::Bookmark(object) => (object, None),
                Event::Error(status) => {
                    let (code, message) = (status.code, status.message);
                    return Err(Refusal { code, message, retry_after: Duration::ZERO }.into());
                }
            };
            if !object.meta().resource_version.is_empty() {
                version.clone_from(&object.meta().resource_version);
            }
            if let Some(slim) = slim {
                post(ObjectUpdates::one(object.key(), slim));
            }
        }
        Ok(())
    }

    async fn get(&self, mut request: http::Request<Vec<u8>>) -> Result<Body> {
        let accept = if self.api.json_only { JSON.into() } else { format!("{PROTOBUF}, {JSON}") };
        request.headers_mut().insert(ACCEPT, accept.try_into()?);
        let (connection, sent) = (&self.api.connection, Instant::now());
        let response = timeout(self.idle_timeout, connection.send(request.map(Into::into))).await;
        let status = response.iter().flatten().map(http::Response::status).next();
        crate::metrics::record_get(&connection.host(), status, sent.elapsed());
        let (head, body) = response.map_err(|_| IdleTimeout(self.idle_timeout))??.into_parts();
        let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
        let is_protobuf = header(CONTENT_TYPE).is_some_and(|it| it.starts_with(PROTOBUF));
        let body =
            Body::new(body.into_data_stream().err_into().boxed(), is_protobuf, self.idle_timeout);
        if head.status.is_success() {
            return Ok(body);
        }
        let seconds = header(RETRY_AFTER).and_then(|it| it.parse().ok());
        let refusal = Refusal {
            code: head.status.as_u16().into(),
            message: body.status().await.map_or_else(|_| head.status.to_string(), |it| it.message),
            retry_after: Duration::from_secs(seconds.unwrap_or(0)),
        };
        Err(refusal.into())
    }
}

/// Whether the watch cannot go on from its resource version, or past the event that follows it.
fn needs_relist(error: &anyhow::Error) -> bool {
    is_cache_miss(error) || error.is::<UndecodableBody>() || error.is::<EndlessObject>()
}

fn is_cache_miss(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(Refusal::is_about_the_version) || error.is::<StaleList>()
}
