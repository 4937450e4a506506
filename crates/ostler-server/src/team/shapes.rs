//! The server's records as GitHub's REST API and webhooks spell them.

use ostler_core::Millis;
use ostler_core::hosting::{Hook, Org, Person, Remark, Report, Role, Thread};
use ostler_engine::hosting::{Commit, Grant};
use serde_json::{Value, json};

use super::api::PREFIX;

pub(super) fn time(at: Millis) -> String {
    jiff::Timestamp::from_second((at / 1000) as i64).unwrap_or_default().to_string()
}

/// Clients expect a number.
pub(super) fn id_of(name: &str) -> u64 {
    u64::from_str_radix(&ostler_core::sha256(name)[..12], 16).unwrap_or_default()
}

pub(super) fn user(person: &Person) -> Value {
    let Person { user, agent, model } = person;
    json!({"login": user, "id": id_of(user), "node_id": format!("U:{user}"), "type": "User", "agent": agent, "model": model})
}

pub(super) fn named(name: &str) -> Value {
    user(&Person { user: name.into(), ..Person::default() })
}

pub(super) fn owner(org: &Org) -> Value {
    with(named(&org.name), json!({"type": if org.is_user { "User" } else { "Organization" }}))
}

pub(super) fn with(mut object: Value, more: Value) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more) {
        object.extend(more);
    }
    object
}

pub(super) fn status(report: &Report) -> Value {
    let (id, at) = (id_of(&format!("{} {}", report.commit, report.name)), time(report.at));
    json!({"id": id, "sha": report.commit, "context": report.name, "state": report.state, "description": report.description, "target_url": report.url, "creator": user(&report.by), "created_at": at, "updated_at": at})
}

pub(super) fn commit(commit: &Commit) -> Value {
    let (author, parents) =
        (commit.author(), Vec::from_iter(commit.parents.iter().map(|parent| json!({"sha": parent}))));
    let author =
        json!({"name": author.name, "email": author.email, "date": time(commit.committed_at().saturating_mul(1000))});
    json!({"sha": commit.id, "commit": {"message": commit.message.trim_end(), "author": author, "tree": {"sha": commit.tree}}, "parents": parents})
}

/// Its secret is never shown.
pub(super) fn hook(hook: &Hook) -> Value {
    let last_response =
        json!({"status": if hook.trouble.is_some() { "failed" } else { "active" }, "message": hook.trouble});
    json!({"id": hook.id, "name": "web", "active": true, "events": hook.events, "config": {"url": hook.url, "content_type": "json"}, "last_response": last_response})
}

/// For one repository, as one visitor reaches it.
#[derive(Clone, Copy)]
pub(super) struct Shapes<'a> {
    pub site: &'a str,
    pub grant: &'a Grant,
}

impl Shapes<'_> {
    pub fn page(self) -> String {
        format!("{}/{}", self.site, self.grant.repo.full_name())
    }

    pub fn page_of(self, thread: &Thread) -> String {
        format!("{}/{}/{}", self.page(), if thread.offer.is_some() { "pull" } else { "issues" }, thread.number)
    }

    fn api(self) -> String {
        format!("{}{PREFIX}/repos/{}", self.site, self.grant.repo.full_name())
    }

    pub fn repo(self) -> Value {
        let (repo, role) = (&self.grant.repo, self.grant.role);
        json!({
            "id": id_of(&repo.id), "node_id": format!("R:{}", repo.full_name()), "name": repo.name, "full_name": repo.full_name(),
            "owner": owner(&self.grant.org), "private": true, "visibility": "private", "fork": false, "archived": false, "has_issues": true,
            "description": repo.description, "default_branch": repo.default_branch, "created_at": time(repo.created_at), "size": repo.bytes >> 10,
            "url": self.api(), "html_url": self.page(), "clone_url": self.page() + ".git",
            "permissions": {"admin": role >= Role::Admin, "push": role >= Role::Writer, "pull": true},
            "mirror_url": repo.upstream.as_ref().map(|it| &it.url), "mirror_trouble": repo.upstream.as_ref().map(|it| &it.trouble),
            "protected": repo.protected, "check": repo.check,
        })
    }

    fn thread(self, thread: &Thread) -> Value {
        json!({
            "id": id_of(&format!("{}#{}", thread.repo, thread.number)), "node_id": format!("T:{}:{}", self.grant.repo.full_name(), thread.number),
            "number": thread.number, "title": thread.title, "body": thread.body, "user": user(&thread.author),
            "state": if thread.closed.is_some() { "closed" } else { "open" }, "labels": [], "assignees": [], "locked": false,
            "created_at": time(thread.created_at), "updated_at": time(thread.updated_at), "closed_at": thread.closed.as_ref().map(|closed| time(closed.at)),
            "html_url": self.page_of(thread),
        })
    }

    pub fn issue(self, thread: &Thread) -> Value {
        let reason = thread.closed.as_ref().map(|closed| if closed.is_completed { "completed" } else { "not_planned" });
        let issue = with(
            self.thread(thread),
            json!({"url": format!("{}/issues/{}", self.api(), thread.number), "state_reason": reason}),
        );
        let pull = thread.offer.as_ref().map(|_| json!({"pull_request": {"url": format!("{}/pulls/{}", self.api(), thread.number), "html_url": self.page_of(thread)}}));
        with(issue, pull.unwrap_or_default())
    }

    pub fn pull(self, thread: &Thread) -> Value {
        let offer = thread.offer.clone().unwrap_or_default();
        let side = |branch: &str, commit: &str| json!({"label": format!("{}:{branch}", self.grant.repo.org), "ref": branch, "sha": commit, "user": owner(&self.grant.org), "repo": self.repo()});
        let merged = offer.merged.as_ref();
        let own = json!({
            "url": format!("{}/pulls/{}", self.api(), thread.number), "head": side(&offer.branch, &offer.head), "base": side(&offer.base_branch, &offer.base),
            "draft": offer.is_draft,  "merged": merged.is_some(), "merge_commit_sha": merged.map(|it| &it.commit),
            "merged_by": merged.map(|it| user(&it.by)), "merged_at": merged.and(thread.closed.as_ref()).map(|closed| time(closed.at)),
        });
        with(self.thread(thread), own)
    }

    pub fn remark(self, remark: &Remark) -> Value {
        let (id, at) = (remark.thread * 10_000 + remark.index, time(remark.at));
        let link = format!("{}/issues/{}#remark-{}", self.page(), remark.thread, remark.index);
        let own = match remark.review {
            Some(review) => json!({"state": review, "commit_id": remark.commit, "submitted_at": at}),
            None => json!({"created_at": at, "updated_at": at}),
        };
        with(
            json!({"id": id, "node_id": format!("C:{}:{id}", self.grant.repo.full_name()), "user": user(&remark.author), "body": remark.body, "html_url": link}),
            own,
        )
    }
}
