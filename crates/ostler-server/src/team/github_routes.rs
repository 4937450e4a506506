//! The part of GitHub's REST API that is served.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use ostler_core::hosting::{ReportState, Review, Role, Scope, VERDICT_NAME};
use ostler_core::policy::Method;
use ostler_engine::hosting::{Grant, Member, MergeRequest, NewRepo, RepoChanges, Select, ThreadChanges};
use ostler_engine::{Problem, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::{Answer, Call, table};
use super::shapes::{self, Shapes, with};

/// gh chooses its queries by this.
const GITHUB_VERSION: &str = "3.14.0";
/// As on GitHub.
pub(super) const COMMITS_MAX: usize = 250;

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum State {
    #[default]
    Open,
    Closed,
    All,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub(super) enum ReviewEvent {
    Approve,
    RequestChanges,
    Comment,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct HookConfig {
    url: String,
    #[serde(default)]
    secret: String,
    content_type: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Mirrored {
    url: String,
    /// github or gitea
    kind: String,
    /// It reads the repository, and writes statuses
    token: String,
}

impl From<ReviewEvent> for Review {
    fn from(event: ReviewEvent) -> Self {
        match event {
            ReviewEvent::Approve => Self::Approved,
            ReviewEvent::RequestChanges => Self::ChangesRequested,
            ReviewEvent::Comment => Self::Commented,
        }
    }
}

impl State {
    fn select(self, kinds: &[&str], call: &Call) -> Select {
        let states = match self {
            Self::Open => &["open"][..],
            Self::Closed => &["closed", "merged"],
            Self::All => &["open", "closed", "merged"],
        };
        let tags = kinds.iter().flat_map(|kind| states.iter().map(move |state| format!("{kind} {state}"))).collect();
        Select { tags, newest_first: true, ..call.page.clone() }
    }
}

fn require_empty(auto_init: Option<bool>) -> Result<()> {
    let refusal =
        || Problem::usage("a repository starts empty").hint("Leave out --add-readme, and push a first commit.");
    (auto_init != Some(true)).then_some(()).ok_or_else(refusal)
}

impl Call {
    pub(super) fn shapes<'a>(&'a self, grant: &'a Grant) -> Shapes<'a> {
        Shapes { site: &self.visitor.site, grant }
    }

    async fn create_repo(
        &self,
        member: &Member,
        name: String,
        settings: RepoChanges,
        mirror: Option<Mirrored>,
    ) -> Result<Value> {
        let upstream = mirror.map(|it| [it.url, it.kind, it.token]);
        let grant = member.create_repo(NewRepo { name, settings, upstream }).await?;
        Ok(with(
            self.shapes(&grant).repo(),
            json!({"webhook_secret": grant.repo.upstream.as_ref().map(|it| &it.secret)}),
        ))
    }

    fn remarks(&self, repo: &Grant, number: u64, tag: &str) -> Result<Vec<Value>> {
        Ok(repo
            .remarks(number, self.page.clone().tagged(tag))?
            .iter()
            .map(|remark| self.shapes(repo).remark(remark))
            .collect())
    }
}

table! { TOP: |call, visitor| = top, "";
    /// Check that the token is valid.
    Get "": show_root() { json!({"current_user_url": format!("{}/api/v3/user", visitor.site)}) }
    /// Give the server's version, and the public keys that it has signed with.
    Get "/meta": show_server() {
        json!({"installed_version": GITHUB_VERSION, "ostler_version": env!("CARGO_PKG_VERSION"), "public_keys": visitor.engine.public_key()?.all})
    }
    /// Show the token's user, agent and scopes.
    Get "/user": show_me() { with(shapes::user(&visitor.who.person), json!({"token": visitor.who.token().map(super::own_routes::token)})) }
    /// Show a user or an organisation that you are a member of.
    Get "/users/{owner}" RepoRead: show_owner() { shapes::owner(&visitor.engine.member(&visitor.who, call.name("owner"), Scope::RepoRead)?.org) }
    /// List the organisations and the users' namespaces that you are a member of.
    List "/user/orgs" RepoRead: list_orgs() {
        Vec::from_iter(call.page_of(visitor.engine.memberships(&visitor.who)?).map(|member| with(shapes::owner(&member.org), json!({"role": member.role}))))
    }
    /// List the repositories that you can see.
    List "/user/repos" RepoRead: list_repos() {
        let each = visitor.engine.memberships(&visitor.who)?.iter().map(Member::repos).collect::<Result<Vec<_>>>()?;
        Vec::from_iter(call.page_of(each.iter().flatten()).map(|grant| call.shapes(grant).repo()))
    }
    /// Create a repository of your own. It is private, whatever is asked.
    Create "/user/repos" RepoWrite: create_own_repo(name: String, description: Option<String>, private: Option<bool>, has_issues: Option<bool>, has_wiki: Option<bool>, auto_init: Option<bool>) {
        require_empty(auto_init)?;
        let (member, _) = (visitor.engine.member(&visitor.who, &visitor.who.person.user, Scope::RepoWrite)?, (private, has_issues, has_wiki));
        call.create_repo(&member, name, RepoChanges { description, ..Default::default() }, None).await?
    }
}

table! { OF_ORG: |call, org| = org, "/orgs/{org}";
    /// List an organisation's repositories.
    List "/repos" RepoRead: list_org_repos() { Vec::from_iter(call.page_of(org.repos()?).map(|grant| call.shapes(&grant).repo())) }
    /// Create a repository, or a mirror. It is private, whatever is asked.
    Create "/repos" RepoWrite: create_repo(name: String, description: Option<String>, private: Option<bool>, has_issues: Option<bool>, has_wiki: Option<bool>, auto_init: Option<bool>, check: Option<String>, mirror: Option<Mirrored>) {
        let _ = (private, has_issues, has_wiki, require_empty(auto_init)?);
        call.create_repo(org, name, RepoChanges { description, check, ..Default::default() }, mirror).await?
    }
}

table! { OF_REPO: |call, repo| = repo, "/repos/{owner}/{repo}";
    /// Show a repository.
    Get "" RepoRead: show_repo() { call.shapes(repo).repo() }
    /// Change a repository's settings.
    Patch "" RepoAdmin: edit_repo(
        description: Option<String>,
        default_branch: Option<String>,
        /// More branches that only a merge may move. A * at the end matches anything
        protected: Option<Vec<String>>,
        /// A test command, beside those of ostler.toml. Empty for none
        check: Option<String>,
    ) {
        repo.configure(RepoChanges { description, default_branch, protected, check }).await?;
        call.shapes(repo).repo()
    }
    /// Read its README.
    Get "/readme" RepoRead: read_readme(r#ref: Option<String>) {
        let (name, bytes) = repo.readme(r#ref.as_deref()).await?;
        json!({"type": "file", "name": name, "path": name, "encoding": "base64", "content": BASE64_STANDARD.encode(bytes), "html_url": call.shapes(repo).page()})
    }
    /// List its branches.
    List "/branches" RepoRead: list_branches() {
        Vec::from_iter(call.page_of(repo.branches().await?).map(|(name, commit)| json!({"protected": repo.repo.protects(&name), "name": name, "commit": {"sha": commit}})))
    }
    /// Delete a branch that is not protected.
    Delete "/git/refs/{*ref}" RepoWrite: delete_branch() {
        repo.delete_branch(call.name("ref").strip_prefix("heads/").ok_or_else(|| Problem::not_found("that branch"))?).await?
    }
    /// List those who can write to it.
    List "/assignees" RepoRead: list_writers() {
        Vec::from_iter(call.page_of(repo.seats()?.iter().filter(|seat| seat.role >= Role::Writer)).map(|seat| shapes::named(&seat.user)))
    }
    /// List issues and pull requests, newest first.
    List "/issues" RepoRead: list_issues(#[serde(default)] state: State) {
        Vec::from_iter(repo.threads(&state.select(&["issue", "pull"], &call)).await?.iter().map(|thread| call.shapes(repo).issue(thread)))
    }
    /// Open an issue.
    Create "/issues" RepoWrite: open_issue(title: String, body: Option<String>) { call.shapes(repo).issue(&repo.open_issue(&title, body.unwrap_or_default())?) }
    /// Show an issue.
    Get "/issues/{number}" RepoRead: show_issue() { call.shapes(repo).issue(&repo.thread(call.number()?).await?) }
    /// Edit, close or reopen an issue.
    Patch "/issues/{number}" RepoWrite: edit_issue(title: Option<String>, body: Option<String>, state: Option<State>, state_reason: Option<String>) {
        let (is_open, is_not_planned) = (state.map(|state| state != State::Closed), state_reason.as_deref() == Some("not_planned"));
        call.shapes(repo).issue(&repo.edit(call.number()?, ThreadChanges { title, body, is_open, is_not_planned, ..Default::default() }).await?)
    }
    /// List the comments on an issue or a pull request.
    List "/issues/{number}/comments" RepoRead: list_comments() { call.remarks(repo, repo.thread(call.number()?).await?.number, "comment")? }
    /// Comment on an issue or a pull request.
    Create "/issues/{number}/comments" RepoWrite: comment(body: String) { call.shapes(repo).remark(&repo.comment(call.number()?, body)?) }
    /// List pull requests, newest first.
    List "/pulls" RepoRead: list_pulls(#[serde(default)] state: State, head: Option<String>, base: Option<String>) {
        let head = head.map(|head| ("offer.branch", head.rsplit(':').next().unwrap_or_default().into()));
        let fields = head.into_iter().chain(base.map(|base| ("offer.base_branch", base))).collect();
        Vec::from_iter(repo.threads(&Select { fields, ..state.select(&["pull"], &call) }).await?.iter().map(|thread| call.shapes(repo).pull(thread)))
    }
    /// Open a pull request for a branch that has been pushed. The server verifies it.
    Create "/pulls" RepoWrite: open_pull(title: String, head: String, base: String, body: Option<String>, #[serde(default)] draft: bool) {
        call.shapes(repo).pull(&repo.open_pull(&title, body.unwrap_or_default(), (&head, &base), draft).await?)
    }
    /// Show a pull request.
    Get "/pulls/{number}" RepoRead: show_pull() {
        let (thread, offer) = repo.pull(call.number()?).await?;
        match call.accept.contains(".diff") {
            _ if call.accept.contains(".patch") => return Err(Problem::usage("a series of patches is not served").hint("Fetch the branch, and use `git format-patch`.")),
            true => Answer::Text(repo.diff(&offer.base, &offer.head).await?),
            false => with(call.shapes(repo).pull(&thread), json!({"mergeable": repo.is_mergeable(&offer).await?})).into(),
        }
    }
    /// Edit, close or reopen a pull request, or say whether it is a draft.
    Patch "/pulls/{number}" RepoWrite: edit_pull(title: Option<String>, body: Option<String>, state: Option<State>, draft: Option<bool>, base: Option<String>) {
        let changes = ThreadChanges { title, body, is_open: state.map(|state| state != State::Closed), is_draft: draft, base_branch: base, ..Default::default() };
        call.shapes(repo).pull(&repo.edit(repo.pull(call.number()?).await?.0.number, changes).await?)
    }
    /// List the files that a pull request changes.
    List "/pulls/{number}/files" RepoRead: list_pull_files() {
        let offer = repo.pull(call.number()?).await?.1;
        let file = |(name, added, removed)| json!({"filename": name, "additions": added, "deletions": removed});
        Vec::from_iter(call.page_of(repo.changed_files(&offer.base, &offer.head).await?).map(file))
    }
    /// List a pull request's latest 250 commits.
    List "/pulls/{number}/commits" RepoRead: list_pull_commits() {
        let offer = repo.pull(call.number()?).await?.1;
        Vec::from_iter(call.page_of(&repo.commits(Some(&offer.base), &offer.head, COMMITS_MAX).await?).map(shapes::commit))
    }
    /// List a pull request's reviews.
    List "/pulls/{number}/reviews" RepoRead: list_reviews() { call.remarks(repo, repo.pull(call.number()?).await?.0.number, "review")? }
    /// Review a pull request. An agent cannot approve.
    Post "/pulls/{number}/reviews" RepoWrite: review_pull(event: ReviewEvent, body: Option<String>, /** The head that you looked at */ commit_id: Option<String>) {
        call.shapes(repo).remark(&repo.review(call.number()?, body.unwrap_or_default(), event.into(), commit_id.as_deref()).await?)
    }
    /// There are no comments on lines, so this list is empty.
    List "/pulls/{number}/comments" RepoRead: list_line_comments() { repo.pull(call.number()?).await.map(|_| json!([]))? }
    /// Merge a pull request by the policy. A refusal lists each unmet requirement.
    Put "/pulls/{number}/merge" RepoWrite: merge_pull(sha: Option<String>, merge_method: Option<Method>, commit_title: Option<String>, commit_message: Option<String>) {
        let thread = repo.merge(call.number()?, MergeRequest { head: sha, method: merge_method, title: commit_title, body: commit_message }).await?;
        json!({"merged": true, "sha": thread.offer.and_then(|offer| offer.merged).map(|merged| merged.commit), "message": "It has been merged"})
    }
    /// Show a commit.
    Get "/commits/{ref}" RepoRead: show_commit() { shapes::commit(&repo.commit(call.name("ref")).await?) }
    /// Show the server's verdict on a commit, and what others have reported.
    Get "/commits/{ref}/status" RepoRead: show_status() {
        let commit = repo.commit(call.name("ref")).await?.id;
        let reports = repo.reports(&commit)?;
        let unverified = reports.iter().all(|report| report.name != VERDICT_NAME).then_some(ReportState::Pending);
        let worst = reports.iter().map(|report| report.state).chain(unverified).max().unwrap_or(ReportState::Pending);
        let state = if worst == ReportState::Error { ReportState::Failure } else { worst };
        json!({"sha": commit, "state": state, "total_count": reports.len(), "statuses": Vec::from_iter(reports.iter().map(shapes::status))})
    }
    /// Every result is a status, so this list is empty.
    Get "/commits/{ref}/check-runs" RepoRead: list_check_runs() { repo.commit(call.name("ref")).await.map(|_| json!({"total_count": 0, "check_runs": []}))? }
    /// Report an outside system's result for a commit. It can block a merge, and never clear one.
    Create "/statuses/{ref}" ChecksWrite: report_status(state: ReportState, context: Option<String>, description: Option<String>, target_url: Option<String>) {
        shapes::status(&repo.report(call.name("ref"), context.as_deref().unwrap_or("default"), state, &description.unwrap_or_default(), target_url).await?)
    }
    /// List its webhooks.
    List "/hooks" RepoAdmin: list_hooks() { Vec::from_iter(call.page_of(&repo.hooks()?).map(shapes::hook)) }
    /// Add a webhook.
    Create "/hooks" RepoAdmin: add_hook(config: HookConfig, events: Option<Vec<String>>, name: Option<String>, active: Option<bool>) {
        if active == Some(false) || name.is_some_and(|name| name != "web") || config.content_type.is_some_and(|kind| kind != "json") {
            return Err(Problem::usage("a webhook is active, is named web, and sends json"));
        }
        shapes::hook(&repo.add_hook(&config.url, config.secret, events.unwrap_or(vec!["push".into()])).await?)
    }
    /// Remove a webhook.
    Delete "/hooks/{number}" RepoAdmin: remove_hook() { repo.remove_hook(call.number()?)? }
}
