//! How the running proxy answers a command.

use anyhow::Result;

use super::sync_thread::SyncHandle;
use crate::inspect::{Query, Reply};
use crate::plan::explain::why_unproxied;
use crate::source::Api;

/// The sync thread answers from the plan and the kernel. Calls to the API server and to the
/// tracker are made here, so that they cannot delay a sync.
pub(super) async fn answer(
    query: Query,
    sync_handle: &SyncHandle,
    api: Option<&Api>,
) -> Result<Reply> {
    if let Query::Traffic(service) = &query {
        return Ok(Reply::Traffic(crate::traffic::snapshot(service.as_ref())));
    }
    let mut reply = sync_handle.ask(query.clone()).await?;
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
