//! Webhooks in GitHub's shape: those that go out, and a mirror's that come in.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::routing::post;
use ostler_core::hosting::{Happening, Hook, Person};
use ostler_core::supervisor::Event;
use ostler_engine::Result;
use ostler_engine::hosting::{Commit, Grant, Select, Update};
use serde_json::{Value, json};

use super::api::{Denied, read_body};
use super::shapes::{self, Shapes, with};
use super::{Team, text_of};

const REST: Duration = Duration::from_millis(100);
const COMMITS_MAX: usize = 20;
/// It is read before its sender is known. Polling makes up for a longer one.
const INCOMING_BYTES_MAX: usize = 1 << 20;

pub(super) fn routes() -> Router<Arc<Team>> {
    Router::new().route("/api/v3/repos/{owner}/{repo}/mirror/events", post(hear))
}

async fn hear(
    State(team): State<Arc<Team>>,
    Path((owner, name)): Path<(String, String)>,
    request: Request,
) -> std::result::Result<StatusCode, Denied> {
    let signature = text_of(request.headers(), "x-hub-signature-256").unwrap_or_default().to_owned();
    team.engine.hear_from_upstream(
        &owner,
        &name,
        &read_body(request.into_body(), INCOMING_BYTES_MAX).await?,
        &signature,
    )?;
    Ok(StatusCode::ACCEPTED)
}

/// Each hook has a sender of its own, so a receiver that is down holds up no other.
pub(super) async fn send_all(team: Arc<Team>) {
    let (mut changes, mut senders) = (team.engine.changes(), HashMap::<u64, tokio::task::JoinHandle<()>>::new());
    loop {
        senders.retain(|_, sender| !sender.is_finished());
        let is_busy = !senders.is_empty();
        for (grant, hook) in team.engine.all_hooks().unwrap_or_default() {
            if !senders.contains_key(&hook.id) && grant.happenings(hook.told).is_ok_and(|news| !news.is_empty()) {
                let site = team.url.clone();
                let (id, sender) = (hook.id, async move {
                    catch_up(Shapes { site: &site, grant: &grant }, &hook)
                        .await
                        .unwrap_or_else(|problem| eprintln!("a webhook failed: {problem}"))
                });
                senders.insert(id, tokio::spawn(sender));
            }
        }
        tokio::time::sleep(REST).await;
        if !is_busy && senders.is_empty() {
            let _ = changes.changed().await;
        }
    }
}

async fn catch_up(shapes: Shapes<'_>, hook: &Hook) -> Result<()> {
    let (grant, mut seen) = (shapes.grant, hook.told);
    for operation in grant.happenings(hook.told)? {
        seen = operation.seq;
        let Event::Hosted(happening) = operation.event else { continue };
        let event = happening.what.split('.').next().unwrap_or_default();
        let is_wanted = hook.events.iter().any(|wanted| wanted == "*" || wanted == event);
        let Some(body) = (if is_wanted { body_of(shapes, &happening).await? } else { None }) else { continue };
        let (user, agent) = operation
            .actor
            .split_once('/')
            .map_or((&*operation.actor, None), |(user, agent)| (user, Some(agent.into())));
        let body = with(
            body,
            json!({"repository": shapes.repo(), "sender": shapes::user(&Person { user: user.into(), agent, model: None })}),
        );
        if !grant.deliver(hook, seen, event, &body.to_string()).await? {
            break;
        }
    }
    grant.pass(hook, seen).map(drop)
}

/// An issue or a pull request is shown as it is now, with the head that it had then.
async fn body_of(shapes: Shapes<'_>, Happening { what, detail, .. }: &Happening) -> Result<Option<Value>> {
    let (grant, (event, action)) = (shapes.grant, what.split_once('.').unwrap_or((what, "")));
    let number = detail["number"].as_u64().unwrap_or_default();
    let remark = || {
        let offset = detail["remark"].as_u64().unwrap_or(1) as u32 - 1;
        Result::Ok(
            grant
                .remarks(number, Select { offset, limit: Some(1), ..Select::default() })?
                .first()
                .map(|remark| shapes.remark(remark)),
        )
    };
    Ok(Some(match event {
        "issues" => json!({"action": action, "issue": shapes.issue(&grant.thread(number).await?)}),
        "issue_comment" => {
            json!({"action": action, "issue": shapes.issue(&grant.thread(number).await?), "comment": remark()?})
        }
        "pull_request" => {
            let mut thread = grant.thread(number).await?;
            for offer in thread.offer.iter_mut() {
                (offer.head, offer.merged) = serde_json::from_value(json!([detail["head"], detail["merged"]]))?;
            }
            json!({"action": action, "number": number, "pull_request": shapes.pull(&thread)})
        }
        "pull_request_review" => {
            let review = remark()?
                .map(|review| with(review, json!({"state": detail["review"].as_str().map(str::to_lowercase)})));
            json!({"action": action, "review": review, "pull_request": shapes.pull(&grant.thread(number).await?)})
        }
        "status" => detail.clone(),
        "push" => push(grant, serde_json::from_value(detail.clone())?).await,
        _ => return Ok(None),
    }))
}

async fn push(grant: &Grant, Update { reference, before, after }: Update) -> Value {
    let listed = |commit: Commit| {
        let shape = shapes::commit(&commit);
        json!({"id": commit.id, "tree_id": commit.tree, "message": shape["commit"]["message"], "timestamp": shape["commit"]["author"]["date"], "author": shape["commit"]["author"]})
    };
    // They may have been forced away, and collected, since.
    let mut commits = Vec::new();
    if let Some(after) = &after {
        let since = before.clone().or(grant.tip(&grant.repo.default_branch).await.ok().filter(|tip| tip != after));
        commits.extend(
            grant.commits(since.as_deref(), after, COMMITS_MAX).await.unwrap_or_default().into_iter().map(listed),
        );
    }
    let side = |commit: &Option<String>| commit.clone().unwrap_or("0".repeat(40));
    json!({"ref": reference, "before": side(&before), "after": side(&after), "created": before.is_none(), "deleted": after.is_none(), "head_commit": commits.last(), "commits": commits})
}
