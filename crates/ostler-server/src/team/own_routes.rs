//! The REST routes that GitHub has no match for.

use ostler_core::hosting::{Role, Scope, Thread, Token};
use ostler_engine::Result;
use ostler_engine::hosting::{Delivery, Grant, Member, NewToken, OrgChanges, SentEvent};
use serde_json::{Value, json};

use super::api::table;
use super::shapes::{self, time, with};

pub(super) fn token(token: &Token) -> Value {
    let holder = &token.holder;
    json!({"id": token.id(), "user": holder.user, "agent": holder.agent, "model": holder.model, "scopes": token.scopes, "created_at": time(token.created_at), "expires_at": time(token.expires_at)})
}

fn settings(member: &Member) -> Result<Value> {
    let (org, [git_bytes, bytes_today]) = (&member.org, member.usage()?);
    let usage = json!({"repos": member.repos()?.len(), "git_bytes": git_bytes, "bytes_today": bytes_today});
    let members = Vec::from_iter(member.seats()?.iter().map(|seat| json!({"login": seat.user, "role": seat.role})));
    Ok(with(
        shapes::owner(org),
        json!({"members": members, "policy": org.policy, "keep_days": org.keep_days, "stopped": org.stopped, "quota": org.quota, "usage": usage}),
    ))
}

async fn standing(repo: &Grant, thread: Thread) -> Result<Value> {
    let offer = thread.offer.clone().unwrap_or_default();
    Ok(json!({
        "number": thread.number, "title": thread.title, "state": thread.state(), "head": offer.head, "run": repo.view_of(&offer)?,
        "results": Vec::from_iter(repo.results(&offer)?.iter().map(shapes::status)), "unmet": repo.unmet(&thread).await?,
    }))
}

table! { TOP: |call, visitor| = top, "";
    /// Give this description.
    Get "/openapi.json": describe() { super::team_openapi() }
    /// List this token and those that it made. The operator sees all.
    List "/tokens": list_tokens() { Vec::from_iter(call.page_of(&visitor.engine.tokens(&visitor.who)?).map(token)) }
    /// Make a token that is no wider than this one, and ends with it. The operator can make any.
    Create "/tokens": create_token(scopes: Vec<Scope>, user: Option<String>, agent: Option<String>, model: Option<String>, lifetime_ms: Option<u64>) {
        let (made, secret) = visitor.engine.create_token(&visitor.who, NewToken { user, scopes, agent, model, lifetime: lifetime_ms })?;
        with(json!({"token": secret}), token(&made))
    }
    /// Revoke a token, and those that it made.
    Delete "/tokens/{id}": revoke_token() { visitor.engine.revoke_token(&visitor.who, call.name("id"))? }
    /// Create an organisation. Only the operator can.
    Create "/admin/organizations" OrgAdmin: create_org(login: String, admin: String) { settings(&visitor.engine.create_org(&visitor.who, &login, &admin)?)? }
}

table! { OF_ORG: |call, org| = org, "/orgs/{org}";
    /// Show an organisation's members, settings, quotas and use.
    Get "" RepoRead: show_org() { settings(org)? }
    /// Change an organisation's settings. Only the operator can change its quotas.
    Patch "" OrgAdmin: edit_org(
        /// TOML with a [land] table, which no repository can go below. Empty for none
        policy: Option<String>,
        /// How long payloads are kept. Zero is for ever
        keep_days: Option<f64>,
        max_repos: Option<u64>,
        max_git_mib: Option<u64>,
        max_daily_mib: Option<u64>,
    ) {
        org.configure(OrgChanges { policy, keep_days, stopped: None, quota: [max_repos, max_git_mib, max_daily_mib] })?;
        settings(org)?
    }
    /// Stop all pushes, checks, merges and comments.
    Put "/stop" OrgAdmin: stop_org(reason: String) {
        org.configure(OrgChanges { stopped: Some(Some(reason)), ..Default::default() })?;
        settings(org)?
    }
    /// Lift a stop.
    Delete "/stop" OrgAdmin: resume_org() { org.configure(OrgChanges { stopped: Some(None), ..Default::default() })? }
    /// Add a member, or change their role.
    Put "/memberships/{user}" OrgAdmin: set_member(role: Role) { org.seat(call.name("user"), Some(role)).and_then(|()| settings(org))? }
    /// Remove a member.
    Delete "/memberships/{user}" OrgAdmin: remove_member() { org.seat(call.name("user"), None)? }
    /// Read up to 500 entries of the audit log, oldest first.
    Get "/audit-log" OrgAdmin: read_audit_log(/** The `seq` of the last one that you have */ after: Option<u64>) { json!(org.audit(after.unwrap_or(0))?) }
}

table! { OF_REPO: |call, repo| = repo, "/repos/{owner}/{repo}";
    /// Show a pull request's verdict, and what stands against merging it.
    Get "/pulls/{number}/verdict" RepoRead: show_verdict() { standing(repo, repo.pull(call.number()?).await?.0).await? }
    /// Verify a pull request again.
    Post "/pulls/{number}/verify" RepoWrite: verify_pull() { standing(repo, repo.verify_again(call.number()?).await?).await? }
    /// Accept the findings on a pull request, for this patch only.
    Post "/pulls/{number}/accept" RepoAdmin: accept_findings(/** The head that you looked at */ sha: String) {
        standing(repo, repo.accept(call.number()?, &sha).await?).await?
    }
    /// List the signed records of commits, newest first.
    List "/changes" RepoRead: list_changes(/** Such as #12 */ intent: Option<String>) {
        json!(repo.changes(ostler_engine::hosting::Select { tags: Vec::from_iter(intent), newest_first: true, ..call.page.clone() })?)
    }
    /// Show what a commit was for, who brought it, and what checked it.
    Get "/commits/{ref}/evidence" RepoRead: show_evidence() { json!(repo.evidence(call.name("ref")).await?) }
    /// Bind a commit to an issue, once.
    Put "/commits/{ref}/intent" RepoWrite: bind_commit(issue: u64) { json!(repo.bind(call.name("ref"), issue).await?) }
    /// List the sessions that were sent, newest first.
    List "/sessions" RepoRead: list_sessions() { json!(repo.sessions(call.page.offset, call.page.limit.unwrap_or_default())?) }
    /// Show a session.
    Get "/sessions/{session}" RepoRead: show_session() { json!(repo.session(call.name("session"))?) }
    /// Read some of a session's events.
    Get "/sessions/{session}/events" RepoRead: list_events(/** The number of the last one that you have */ after: Option<u64>) {
        Vec::from_iter(repo.events(call.name("session"), after.unwrap_or(0))?.into_iter().map(|(number, event)| with(json!({"event": number}), json!(event))))
    }
    /// Add events to a session of your own. Its full name is USER.SESSION.
    Post "/sessions/{session}/events" RepoWrite: append_events(
        events: Vec<SentEvent>,
        /// How many events come before these. It makes the request safe to send again
        after: Option<u64>,
        agent: Option<String>,
        intent: Option<String>,
        /// It ends the session: completed, failed, interrupted or lost
        outcome: Option<String>,
    ) {
        let (session, length) = repo.receive(call.name("session"), Delivery { agent, intent, after, events, outcome })?;
        json!({"session": session, "events": length})
    }
    /// Check that nothing in a session was edited or is missing.
    Get "/sessions/{session}/verify" RepoRead: verify_session() { json!(repo.verify_session(call.name("session")).await?) }
    /// Have a mirror look at its forge now.
    Post "/mirror/sync" RepoWrite: sync_mirror() { repo.sync().await.map(|()| call.shapes(repo).repo())? }
    /// Give a mirror a new token for its forge.
    Put "/mirror/token" RepoAdmin: renew_mirror(token: String) { json!({"webhook_secret": repo.renew_upstream(token).await?}) }
}
