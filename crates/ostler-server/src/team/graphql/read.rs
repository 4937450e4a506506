//! GraphQL's objects, and the fields that have to be fetched.

use ostler_core::hosting::{Offer, Org, Person, Remark, ReportState, Review, Role, Scope, Thread};
use ostler_core::name_of;
use ostler_engine::hosting::{Commit, Grant, Member, Select};
use ostler_engine::{Problem, Result};
use serde_json::{Value, json};

use super::super::github_routes::COMMITS_MAX;
use super::super::shapes::{Shapes, id_of, time, with};
use super::{GIT_COST, Query};

pub(super) fn text<'a>(object: &'a Value, name: &str) -> &'a str {
    object[name].as_str().unwrap_or_default()
}

pub(super) fn connection(nodes: Vec<Value>, offset: u32, total: u64) -> Value {
    let end = u64::from(offset) + nodes.len() as u64;
    json!({"nodes": nodes, "totalCount": total, "issueCount": total, "pageInfo": {"hasNextPage": end < total, "endCursor": end.to_string()}})
}

/// A cursor is an offset.
pub(super) fn page(arguments: &Value, total: u64) -> Result<Select> {
    let (first, last) = (arguments["first"].as_i64(), arguments["last"].as_i64());
    let limit = u32::try_from(first.or(last).unwrap_or(100))
        .ok()
        .filter(|limit| *limit <= 100)
        .ok_or_else(|| Problem::usage("a page holds 100 items at most"))?;
    let offset = if last.is_some() {
        (total as u32).saturating_sub(limit)
    } else {
        text(arguments, "after").parse().unwrap_or(0)
    };
    Ok(Select { offset, limit: Some(limit), ..Select::default() })
}

pub(super) fn page_of<T>(all: Vec<T>, arguments: &Value, node: impl FnMut(T) -> Value) -> Result<Value> {
    let (total, Select { offset, limit, .. }) = (all.len() as u64, page(arguments, all.len() as u64)?);
    Ok(connection(
        all.into_iter().skip(offset as usize).take(limit.unwrap_or_default() as usize).map(node).collect(),
        offset,
        total,
    ))
}

/// Where an agent acted, that shows as the name.
fn user(person: &Person) -> Value {
    json!({"__typename": "User", "id": format!("U:{}", person.user), "databaseId": id_of(&person.user), "login": person.user, "name": person.agent.as_ref().map(|_| person.to_string())})
}

fn owner(org: &Org) -> Value {
    json!({"__typename": if org.is_user { "User" } else { "Organization" }, "id": format!("U:{}", org.name), "login": org.name})
}

fn commit(commit: &Commit) -> Value {
    let (author, at) = (commit.author(), time(commit.committed_at().saturating_mul(1000)));
    let (body, authors) = (
        commit.message.split_once('\n').map_or("", |(_, body)| body.trim()),
        json!({"nodes": [{"name": author.name, "email": author.email}]}),
    );
    json!({"oid": commit.id, "messageHeadline": commit.subject(), "messageBody": body, "committedDate": at, "authoredDate": at, "authors": authors})
}

impl Query {
    fn shapes<'a>(&'a self, grant: &'a Grant) -> Shapes<'a> {
        Shapes { site: &self.visitor.site, grant }
    }

    pub(super) fn member(&self, name: &str, scope: Scope) -> Result<Member> {
        self.visitor.engine.member(&self.visitor.who, name, scope)
    }

    /// An id is a name, and lets no one in by itself. That of an issue or a pull request ends in its number.
    pub(super) fn enter(&self, id: &str, scope: Scope) -> Result<(Grant, u64)> {
        let mut parts = id.split([':', '/']).skip(1);
        let [owner, name, number] = [(); 3].map(|()| parts.next().unwrap_or_default());
        Ok((self.visitor.engine.grant(&self.visitor.who, owner, name, scope)?, number.parse().unwrap_or(0)))
    }

    pub(super) fn repository(&self, grant: &Grant) -> Value {
        let (repo, url) = (&grant.repo, self.shapes(grant).page());
        let permission = match grant.role {
            Role::Admin => "ADMIN",
            Role::Writer => "WRITE",
            Role::Reader => "READ",
        };
        json!({
            "__typename": "Repository", "id": format!("R:{}", repo.full_name()), "databaseId": id_of(&repo.id), "name": repo.name, "nameWithOwner": repo.full_name(),
            "description": repo.description, "url": url, "owner": owner(&grant.org), "defaultBranchRef": {"name": repo.default_branch},
            "createdAt": time(repo.created_at), "updatedAt": time(repo.created_at), "diskUsage": repo.bytes >> 10, "isInOrganization": !grant.org.is_user,
            "visibility": "PRIVATE", "isPrivate": true, "viewerPermission": permission, "viewerCanAdminister": grant.role == Role::Admin,
            "isMirror": repo.upstream.is_some(), "mirrorUrl": repo.upstream.as_ref().map(|it| &it.url),
            "hasIssuesEnabled": true, "mergeCommitAllowed": true, "rebaseMergeAllowed": true, "squashMergeAllowed": true,
        })
    }

    /// It keeps its record, so that all its fields are of one head.
    pub(super) fn thread(&self, grant: &Grant, thread: Thread) -> Result<Value> {
        self.spend(5 + thread.body.len() as i64 / 256)?;
        let (id, closed_at) = (
            format!("T:{}:{}", grant.repo.full_name(), thread.number),
            thread.closed.as_ref().map(|closed| time(closed.at)),
        );
        let shared = json!({
            "id": id, "number": thread.number, "title": thread.title, "body": thread.body, "url": self.shapes(grant).page_of(&thread), "author": user(&thread.author),
            "state": thread.state().to_uppercase(), "closed": thread.closed.is_some(), "createdAt": time(thread.created_at), "updatedAt": time(thread.updated_at), "closedAt": closed_at,
            "@record": Thread { body: String::new(), ..thread.clone() }, "@closes": thread.closes(),
        });
        let own = match &thread.offer {
            None => {
                json!({"__typename": "Issue", "stateReason": thread.closed.map(|closed| if closed.is_completed { "COMPLETED" } else { "NOT_PLANNED" })})
            }
            Some(Offer { branch, base_branch, head, base, is_draft, merged, .. }) => json!({
                "__typename": "PullRequest", "fullDatabaseId": id_of(&id).to_string(), "isDraft": is_draft, "headRefName": branch, "headRefOid": head,
                "baseRefName": base_branch, "baseRefOid": base, "baseRef": {"name": base_branch}, "headRepositoryOwner": owner(&grant.org), "isCrossRepository": false,
                "merged": merged.is_some(), "mergedAt": merged.as_ref().and(closed_at), "mergedBy": merged.as_ref().map(|it| user(&it.by)),
                "mergeCommit": merged.as_ref().map(|it| json!({"oid": it.commit})),
            }),
        };
        Ok(with(shared, own))
    }

    pub(super) fn remark(&self, grant: &Grant, remark: &Remark) -> Value {
        let rest = self.shapes(grant).remark(remark);
        let _ = self.spend(1 + remark.body.len() as i64 / 256);
        json!({
            "id": rest["node_id"], "url": rest["html_url"], "author": user(&remark.author), "authorAssociation": "MEMBER", "body": remark.body,
            "viewerDidAuthor": remark.author.user == self.visitor.who.person.user, "createdAt": time(remark.at), "submittedAt": time(remark.at),
            "state": remark.review, "commit": {"oid": remark.commit},
        })
    }
}

pub(super) async fn fetch(query: &Query, kind: &str, name: &str, object: &Value, arguments: &Value) -> Result<Value> {
    let enter = |id: &str| query.enter(id, Scope::RepoRead);
    Ok(match (kind, name) {
        ("Query", "viewer") => user(&query.visitor.who.person),
        ("Query", "repository") => query.repository(&query.visitor.engine.grant(
            &query.visitor.who,
            text(arguments, "owner"),
            text(arguments, "name"),
            Scope::RepoRead,
        )?),
        ("Query", "repositoryOwner" | "organization") => {
            owner(&query.member(text(arguments, "login"), Scope::RepoRead)?.org)
        }
        ("Query", "search") => super::search::search(query, arguments).await?,
        ("Query", "node") => match enter(text(arguments, "id"))? {
            (grant, 0) => query.repository(&grant),
            (grant, number) => query.thread(&grant, grant.thread(number).await?)?,
        },
        ("User" | "Organization", "repositories") => {
            let mut repos = query.member(text(object, "login"), Scope::RepoRead)?.repos()?;
            query.spend(repos.len() as i64)?;
            repos.retain(|_| arguments["privacy"] != "PUBLIC" && arguments["isFork"] != true);
            if arguments["orderBy"]["field"] == "NAME" {
                repos.sort_by_key(|grant| grant.repo.name.to_lowercase());
            }
            if arguments["orderBy"]["direction"] == "DESC" {
                repos.reverse();
            }
            page_of(repos, arguments, |grant| query.repository(&grant))?
        }
        ("Repository", _) => of_repository(query, &enter(text(object, "id"))?.0, name, arguments).await?,
        ("Issue" | "PullRequest", "closingIssuesReferences") => {
            let (grant, mut issues) = (enter(text(object, "id"))?.0, Vec::new());
            for number in object["@closes"].as_array().into_iter().flatten().filter_map(Value::as_u64) {
                issues.extend(
                    grant
                        .thread(number)
                        .await
                        .ok()
                        .filter(|it| it.offer.is_none())
                        .map(|issue| query.thread(&grant, issue))
                        .transpose()?,
                );
            }
            page_of(issues, arguments, |issue| issue)?
        }
        ("Issue" | "PullRequest", _) => {
            of_thread(
                query,
                &enter(text(object, "id"))?.0,
                &serde_json::from_value(object["@record"].clone())?,
                name,
                arguments,
            )
            .await?
        }
        _ => Value::Null,
    })
}

async fn of_repository(query: &Query, grant: &Grant, name: &str, arguments: &Value) -> Result<Value> {
    let number = arguments["number"].as_u64().unwrap_or_default();
    Ok(match name {
        "pullRequest" => query.thread(grant, grant.pull(number).await?.0)?,
        "issueOrPullRequest" => query.thread(grant, grant.thread(number).await?)?,
        "issue" => query.thread(
            grant,
            Some(grant.thread(number).await?)
                .filter(|it| it.offer.is_none())
                .ok_or_else(|| Problem::not_found("that issue"))?,
        )?,
        "isEmpty" => query.spend(GIT_COST).and(grant.branches().await)?.is_empty().into(),
        "ref" => {
            let branch = text(arguments, "qualifiedName").trim_start_matches("refs/heads/");
            query.spend(GIT_COST)?;
            grant.tip(branch).await.ok().map(|tip| json!({"name": branch, "target": {"oid": tip}})).into()
        }
        "issues" | "pullRequests" => {
            let (kind, filter) = (if name == "issues" { "issue" } else { "pull" }, &arguments["filterBy"]);
            if arguments["orderBy"]["field"].as_str().is_some_and(|field| field != "CREATED_AT") {
                return Err(Problem::usage("issues and pull requests are ordered by CREATED_AT alone"));
            }
            // A list of one may come as the one.
            let states = arguments["states"].to_string().to_lowercase();
            let is_wanted = |state: &&str| states.contains(state) || !states.contains('"');
            let tags = ["open", "closed", "merged"]
                .into_iter()
                .filter(is_wanted)
                .map(|state| format!("{kind} {state}"))
                .collect();
            // No one is assigned or mentioned, so those filters match nothing.
            let fields = [
                ("offer.branch", &arguments["headRefName"]),
                ("offer.base_branch", &arguments["baseRefName"]),
                ("author.user", &filter["createdBy"]),
                ("assignee", &filter["assignee"]),
                ("mentioned", &filter["mentioned"]),
            ];
            let fields =
                fields.into_iter().filter_map(|(path, value)| Some((path, value.as_str()?.to_owned()))).collect();
            let select = Select {
                tags,
                fields,
                newest_first: arguments["orderBy"]["direction"] == "DESC",
                ..page(arguments, 0)?
            };
            let total = query.spend(GIT_COST).and_then(|()| grant.count_threads(&select))?;
            connection(
                grant
                    .threads(&select)
                    .await?
                    .into_iter()
                    .map(|thread| query.thread(grant, thread))
                    .collect::<Result<_>>()?,
                select.offset,
                total,
            )
        }
        _ => Value::Null,
    })
}

async fn of_thread(query: &Query, grant: &Grant, thread: &Thread, name: &str, arguments: &Value) -> Result<Value> {
    let (number, offer) = (thread.number, thread.offer.clone().unwrap_or_default());
    Ok(match name {
        "repository" | "headRepository" => query.repository(grant),
        "comments" | "reviews" => {
            let tag = name.trim_end_matches('s');
            let total = grant.count_remarks(number, tag)?;
            let select = page(arguments, total)?.tagged(tag);
            connection(
                grant.remarks(number, select.clone())?.iter().map(|remark| query.remark(grant, remark)).collect(),
                select.offset,
                total,
            )
        }
        "latestReviews" => {
            let (mut reviews, mut seen) = (
                grant.remarks(number, Select { newest_first: true, ..Select::default().tagged("review") })?,
                Vec::new(),
            );
            query.spend(reviews.len() as i64)?;
            reviews.retain(|review| {
                review.review != Some(Review::Commented) && !seen.contains(&review.author.user) && {
                    seen.push(review.author.user.clone());
                    true
                }
            });
            page_of(reviews, arguments, |review| query.remark(grant, &review))?
        }
        "reviewDecision" => match query.spend(10).and_then(|()| grant.decisions(thread))? {
            (_, objectors) if !objectors.is_empty() => "CHANGES_REQUESTED".into(),
            _ if thread.closed.is_none()
                && query
                    .spend(3 * GIT_COST)
                    .and(grant.unmet(thread).await)?
                    .iter()
                    .any(|unmet| ["approvals", "reviewed"].contains(&&*unmet.requirement)) =>
            {
                "REVIEW_REQUIRED".into()
            }
            (approvers, _) => (!approvers.is_empty()).then_some("APPROVED").into(),
        },
        "mergeable" => query
            .spend(GIT_COST)
            .and(grant.is_mergeable(&offer).await)?
            .map_or("UNKNOWN", |is_clean| if is_clean { "MERGEABLE" } else { "CONFLICTING" })
            .into(),
        // For BLOCKED, gh would refuse in its own words, and never hear the remedies.
        "mergeStateStatus" => {
            query.spend(3 * GIT_COST)?;
            let is_green = grant.results(&offer)?.iter().all(|result| result.state == ReportState::Success);
            if is_green && grant.unmet(thread).await?.is_empty() { "CLEAN" } else { "UNSTABLE" }.into()
        }
        "files" | "additions" | "deletions" | "changedFiles" => {
            query.spend(GIT_COST)?;
            let files = grant.changed_files(&offer.base, &offer.head).await?;
            match name {
                "additions" => files.iter().map(|file| file.1).sum::<u64>().into(),
                "deletions" => files.iter().map(|file| file.2).sum::<u64>().into(),
                "changedFiles" => files.len().into(),
                _ => page_of(
                    files,
                    arguments,
                    |(path, added, removed)| json!({"path": path, "additions": added, "deletions": removed}),
                )?,
            }
        }
        "commits" => {
            query.spend(GIT_COST)?;
            let (results, link) = (grant.results(&offer)?, query.shapes(grant).page_of(thread));
            let state = |state| name_of(state).to_uppercase();
            let contexts = Vec::from_iter(results.iter().map(|it| {
                json!({"__typename": "StatusContext", "context": it.name, "state": state(it.state), "description": it.description, "targetUrl": it.url.as_ref().unwrap_or(&link), "createdAt": time(it.at), "isRequired": true})
            }));
            let rollup = json!({"state": results.iter().map(|it| it.state).max().map(state), "contexts": connection(contexts, 0, results.len() as u64)});
            let base = Some(&*offer.base).filter(|base| *base != offer.head);
            let commits = grant.commits(base, &offer.head, if base.is_some() { COMMITS_MAX } else { 1 }).await?;
            page_of(
                commits,
                arguments,
                |it| json!({"commit": with(commit(&it), json!({"statusCheckRollup": (it.id == offer.head).then_some(&rollup)}))}),
            )?
        }
        _ => Value::Null,
    })
}
