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
use super::{Team, Visitor, text_of};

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
    let (engine, who) = (visitor.engine, visitor.who);
    let resumed = text_of(&headers, "last-event-id").and_then(|id| id.parse().ok());
    let (changes, after) = (engine.changes(), resumed.or(start.after).map_or_else(|| engine.last_operation(), Ok)?);
    // The token and the seat are checked for each batch, so that a stream does not outlive them.
    let enter = move || engine.grant(&engine.renew(who.clone())?, &owner, &name, Scope::RepoRead);
    enter()?;
    let batches = stream::unfold((enter, changes, after), async |(enter, mut changes, after)| {
        loop {
            let grant = enter().ok()?;
            let mut operations = grant.happenings(after).ok()?;
            if let Some(last) = operations.last().map(|operation| operation.seq) {
                operations.retain(|operation| grant.require(Scope::RepoAdmin).is_ok() || !is_for_admins(operation));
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

fn is_for_admins(operation: &ostler_engine::Operation) -> bool {
    let ostler_core::supervisor::Event::Hosted(happening) = &operation.event else { return true };
    ["hook.", "mirror.", "secrets_allowed", "push_refused"].iter().any(|start| happening.what.starts_with(start))
}
