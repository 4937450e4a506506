//! What happens in a repository, as server-sent events.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, Query};
use axum::http::HeaderMap;
use axum::response::IntoResponse;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::routing::get;
use futures_util::{StreamExt, stream};
use ostler_core::hosting::Scope;
use serde::Deserialize;

use super::api::Denied;
use super::{Team, Visitor, text_of, token_in};

#[derive(Deserialize)]
struct Start {
    after: Option<u64>,
}

pub(super) fn routes() -> Router<Arc<Team>> {
    Router::new().route("/api/v3/repos/{owner}/{repo}/events", get(events))
}

async fn events(
    visitor: Visitor,
    Path((owner, name)): Path<(String, String)>,
    Query(start): Query<Start>,
    headers: HeaderMap,
) -> Result<impl IntoResponse, Denied> {
    let (engine, token) = (visitor.engine, token_in(&headers));
    let resumed = text_of(&headers, "last-event-id").and_then(|id| id.parse().ok());
    let (changes, after) = (engine.changes(), resumed.or(start.after).map_or_else(|| engine.last_operation(), Ok)?);
    // The token and the seat are checked for each batch, so that a stream does not outlive them.
    let enter = move || engine.grant(&engine.authenticate(token.as_deref())?, &owner, &name, Scope::RepoRead);
    enter()?;
    let batches = stream::unfold((enter, changes, after), async |(enter, mut changes, after)| {
        loop {
            let operations = enter().and_then(|grant| grant.happenings(after)).ok()?;
            if let Some(last) = operations.last().map(|operation| operation.seq) {
                let events = operations
                    .into_iter()
                    .map(|operation| Event::default().id(operation.seq.to_string()).json_data(operation));
                return Some((stream::iter(events), (enter, changes, last)));
            }
            changes.changed().await.ok()?;
        }
    });
    Ok(Sse::new(batches.flatten().take_until(visitor.team.stopping.clone().cancelled_owned()))
        .keep_alive(KeepAlive::default()))
}
