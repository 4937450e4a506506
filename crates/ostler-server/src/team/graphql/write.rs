//! GraphQL's mutations.

use ostler_core::hosting::Scope;
use ostler_engine::Result;
use ostler_engine::hosting::{MergeRequest, NewRepo, RepoChanges, ThreadChanges};
use serde_json::{Value, json};

use super::super::github_routes::ReviewEvent;
use super::read::text;
use super::{COST_MAX, Query};

pub(super) async fn mutate(query: &Query, name: &str, input: &Value) -> Result<Value> {
    query.spend(COST_MAX / 25)?;
    let given = |name: &str| input[name].as_str().map(String::from);
    if name == "createRepository" {
        let owner = input["ownerId"].as_str().map_or(&*query.visitor.who.person.user, |id| id.trim_start_matches("U:"));
        let new = NewRepo {
            name: text(input, "name").into(),
            settings: RepoChanges { description: given("description"), ..Default::default() },
            upstream: None,
        };
        return Ok(
            json!({"repository": query.repository(&query.member(owner, Scope::RepoWrite)?.create_repo(new).await?)}),
        );
    }
    let id =
        ["repositoryId", "issueId", "pullRequestId", "subjectId", "id"].into_iter().find_map(given).unwrap_or_default();
    let ((grant, number), body) = (query.enter(&id, Scope::RepoWrite)?, given("body").unwrap_or_default());
    let edit = |changes| grant.edit(number, changes);
    let thread = match name {
        "addComment" => {
            return Ok(json!({"commentEdge": {"node": query.remark(&grant, &grant.comment(number, body)?)}}));
        }
        "addPullRequestReview" => {
            let event: ReviewEvent = serde_json::from_value(input["event"].clone())?;
            return Ok(
                json!({"pullRequestReview": query.remark(&grant, &grant.review(number, body, event.into(), input["commitOID"].as_str()).await?)}),
            );
        }
        "createIssue" => grant.open_issue(text(input, "title"), body)?,
        "createPullRequest" => {
            grant
                .open_pull(
                    text(input, "title"),
                    body,
                    (text(input, "headRefName"), text(input, "baseRefName")),
                    input["draft"] == true,
                )
                .await?
        }
        "mergePullRequest" => {
            let method = serde_json::from_value(given("mergeMethod").map(|method| method.to_lowercase()).into())?;
            grant
                .merge(
                    number,
                    MergeRequest {
                        head: given("expectedHeadOid"),
                        method,
                        title: given("commitHeadline"),
                        body: given("commitBody"),
                    },
                )
                .await?
        }
        "closeIssue" | "closePullRequest" => {
            let is_not_planned = given("stateReason").is_some_and(|reason| reason != "COMPLETED");
            edit(ThreadChanges { is_open: Some(false), is_not_planned, ..Default::default() }).await?
        }
        "reopenIssue" | "reopenPullRequest" => {
            edit(ThreadChanges { is_open: Some(true), ..Default::default() }).await?
        }
        "markPullRequestReadyForReview" => edit(ThreadChanges { is_draft: Some(false), ..Default::default() }).await?,
        "convertPullRequestToDraft" => edit(ThreadChanges { is_draft: Some(true), ..Default::default() }).await?,
        _ => {
            edit(ThreadChanges {
                title: given("title"),
                body: given("body"),
                base_branch: given("baseRefName"),
                ..Default::default()
            })
            .await?
        }
    };
    query.extend_deadline();
    let field = if thread.offer.is_some() { "pullRequest" } else { "issue" };
    Ok(json!({field: query.thread(&grant, thread)?}))
}
