//! How the running proxy answers a command.

use anyhow::Result;

use super::sync_thread::SyncHandle;
use crate::dataplane::ebpf::flow_paths;
use crate::inspect::{Query, Reply};
use crate::plan::explain::why_unproxied;
use crate::source::Api;
use crate::traffic;

/// The sync thread answers from the plan and the kernel. Questions about traffic and calls to the
/// API server are handled here, so that they cannot delay a sync.
pub(super) async fn answer(
    query: Query,
    sync_handle: &SyncHandle,
    api: Option<&Api>,
) -> Result<Reply> {
    let mut reply = match &query {
        Query::Traffic(service) => Reply::Traffic(traffic::snapshot(service.as_ref())),
        Query::FlowPaths(flows) => Reply::FlowPaths(flow_paths(flows)?),
        _ => sync_handle.ask(query.clone()).await?,
    };
    match (&query, &mut reply, api) {
        (_, Reply::Status(status), Some(api)) => status.access = Some(api.access().await),
        (Query::Explain(question), Reply::Explained(explanation, _), Some(api))
            if explanation.answers.is_empty() =>
        {
            match api.unwatched_services().await {
                Ok(services) => {
                    let services =
                        services.objects.iter().filter_map(|(key, it)| Some((key, it.as_deref()?)));
                    explanation.notes.extend(why_unproxied(&question.target, services));
                }
                Err(error) => explanation
                    .notes
                    .push(format!("other proxies' Services are unknown: {error:#}")),
            }
        }
        _ => {}
    }
    Ok(reply)
}
