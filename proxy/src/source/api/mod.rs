//! The API server as a source.

mod body;
mod connection;
mod lookup;
mod proxy_config;
#[cfg(feature = "benchmarks")]
mod recorded;
mod refusal;
mod watch;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use smol_str::SmolStr;

use self::connection::Connection;
pub(crate) use self::lookup::Access;
#[cfg(feature = "benchmarks")]
pub(crate) use self::recorded::Recorded;
use self::watch::Collection;
use super::convert::{HEADLESS_LABEL, PROXY_NAME_LABEL};
use super::wire;
use crate::config::SourceSettings;
use crate::state::{Node, ObjectUpdates, Updates};

/// How long a command waits for a server that has gone silent.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub(crate) struct Api {
    connection: Arc<Connection>,
    client: kube::Client,
    node_name: SmolStr,
    json_only: bool,
}

impl Api {
    pub(super) fn open(settings: &SourceSettings, node_name: &SmolStr) -> Result<Api> {
        let connection = Arc::new(Connection::open(settings)?);
        Ok(Api {
            client: Arc::clone(&connection).typed_client(),
            connection,
            node_name: node_name.clone(),
            json_only: settings.json_only,
        })
    }

    /// It follows rotated credentials, so it may be kept.
    pub(crate) fn client(&self) -> kube::Client {
        self.client.clone()
    }

    /// Includes the Services that shunt does not proxy, so that `explain` can say why.
    pub(super) async fn snapshot(&self) -> Result<Updates> {
        let services = Collection { labels: None, ..self.services(COMMAND_TIMEOUT) };
        let (slices, node) = (self.slices(COMMAND_TIMEOUT), self.node(COMMAND_TIMEOUT));
        let (services, slices, node) = futures::try_join!(
            services.snapshot::<wire::Service>(),
            slices.snapshot::<wire::EndpointSlice>(),
            node.snapshot::<wire::Node>(),
        )?;
        Ok(Updates { services, slices, node: Some(only(node)) })
    }

    pub(super) async fn follow(
        &self,
        sync_period: Duration,
        post: &impl Fn(Updates),
        refused: &impl Fn(),
    ) -> Infallible {
        // A watch that is idle for this long reconnects. The server sends a bookmark each minute,
        // so at the default period of 30 s a healthy watch never times out.
        let idle_timeout =
            sync_period.mul_f32(2.5).clamp(Duration::from_secs(5), Duration::from_secs(75));
        let (services, slices, node) =
            (self.services(idle_timeout), self.slices(idle_timeout), self.node(idle_timeout));
        let post_services = |services| post(Updates { services, ..Updates::default() });
        let post_slices = |slices| post(Updates { slices, ..Updates::default() });
        let post_node = |node| post(Updates { node: Some(only(node)), ..Updates::default() });
        let (never, ..) = futures::join!(
            services.follow::<wire::Service>(post_services, refused),
            slices.follow::<wire::EndpointSlice>(post_slices, refused),
            node.follow::<wire::Node>(post_node, refused),
        );
        never
    }

    /// Headless Services are left out later: before 1.31 a server cannot select by cluster IP.
    fn services(&self, idle_timeout: Duration) -> Collection<'_> {
        Collection {
            labels: Some(format!("!{PROXY_NAME_LABEL}")),
            ..Collection::at(self, "/api/v1/services", idle_timeout)
        }
    }

    fn slices(&self, idle_timeout: Duration) -> Collection<'_> {
        Collection {
            labels: Some(format!("!{HEADLESS_LABEL}")),
            ..Collection::at(self, "/apis/discovery.k8s.io/v1/endpointslices", idle_timeout)
        }
    }

    fn node(&self, idle_timeout: Duration) -> Collection<'_> {
        Collection {
            fields: Some(format!("metadata.name={}", self.node_name)),
            ..Collection::at(self, "/api/v1/nodes", idle_timeout)
        }
    }
}

fn only(nodes: ObjectUpdates<Node>) -> Option<Node> {
    nodes.objects.into_values().flatten().next().map(Arc::unwrap_or_clone)
}
