//! The operation log as server-sent events. Each client reads from the store at its own pace, so none misses any.

use axum::Extension;
use axum::extract::Query;
use axum::http::HeaderMap;
use axum::response::IntoResponse;
use axum::response::sse::{Event, KeepAlive, Sse};
use futures_util::{StreamExt, stream};

use serde::Deserialize;

use super::Visitor;
use crate::Refused;

#[derive(Deserialize)]
pub(super) struct Start {
    after: Option<u64>,
}

pub(super) async fn events(
    Extension(visitor): Extension<Visitor>,
    headers: HeaderMap,
    Query(start): Query<Start>,
) -> Result<impl IntoResponse, Refused> {
    let resumed = headers.get("last-event-id").and_then(|id| id.to_str().ok()?.parse().ok());
    let after = resumed.or(start.after).map_or_else(|| visitor.engine.last_operation(), Ok)?.min(i64::MAX as u64);
    let batches = stream::unfold(
        (visitor.engine.changes(), visitor.engine, after, false),
        async |(mut changes, engine, after, waits)| {
            if waits {
                changes.changed().await.ok()?;
            }
            let operations = engine.operations_after(after).ok()?;
            let mut events: Vec<_> = operations
                .iter()
                .map(|operation| Event::default().id(operation.seq.to_string()).json_data(operation))
                .collect();
            // A step or a cost changes with no operation.
            events.extend((waits && events.is_empty()).then(|| Ok(Event::default().event("progress").data("{}"))));
            let after = operations.last().map_or(after, |operation| operation.seq);
            Some((stream::iter(events), (changes, engine, after, operations.is_empty())))
        },
    );
    Ok(Sse::new(batches.flatten()).keep_alive(KeepAlive::default()))
}
