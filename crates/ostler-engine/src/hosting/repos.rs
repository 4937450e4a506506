//! Repositories: making them, their settings, and reading their git.

use std::path::Path;
use std::sync::Arc;

use ostler_core::hosting::{Repo, Scope};
use ostler_core::text;
use ostler_git::{Commit, History, Hosted, UserRepo};

use ostler_store::{Amendment, Operation, Select};
use serde_json::{Value, json};

use super::{Member, Principal, within};
use crate::context::Site;
use crate::submit::check_command;
use crate::{Engine, Problem, ProblemKind, Result, now};

/// More than anyone reviews.
const DIFF_BYTES_MAX: u64 = 20 << 20;
const README_BYTES_MAX: u64 = 1 << 20;

/// Someone who has been let into a repository.
#[derive(Clone)]
pub struct Grant {
    pub member: Member,
    pub repo: Repo,
}

#[derive(Default)]
pub struct NewRepo {
    pub name: String,
    pub settings: RepoChanges,
    /// For a mirror: its address, `github` or `gitea`, and a token.
    pub upstream: Option<[String; 3]>,
}

/// What is left out stays as it is.
#[derive(Default, serde::Serialize)]
pub struct RepoChanges {
    pub description: Option<String>,
    pub default_branch: Option<String>,
    pub protected: Option<Vec<String>>,
    /// Empty for none.
    pub check: Option<String>,
}

impl std::ops::Deref for Grant {
    type Target = Member;

    fn deref(&self) -> &Member {
        &self.member
    }
}

impl RepoChanges {
    fn apply(&self, repo: &mut Repo) -> Result<()> {
        within("the settings", &json!(self).to_string(), 16 << 10)?;
        self.description.iter().for_each(|text| repo.description = text::first_line(text, 350).unwrap_or_default());
        self.protected.iter().for_each(|branches| repo.protected = branches.clone());
        let former =
            self.default_branch.as_ref().map(|branch| std::mem::replace(&mut repo.default_branch, branch.clone()));
        let unguarded = former.filter(|former| !repo.protects(former));
        repo.protected.extend(unguarded);
        if let Some(check) = &self.check {
            repo.check = check_command(Some(&**check).filter(|check| !check.is_empty()))?;
        }
        Ok(())
    }
}

impl Engine {
    pub fn grant(self: &Arc<Self>, who: &Principal, owner: &str, name: &str, scope: Scope) -> Result<Grant> {
        let absent = || Problem::not_found("that repository");
        let member = self
            .member(who, owner, scope)
            .map_err(|problem| if problem.kind == ProblemKind::NotFound { absent() } else { problem })?;
        Ok(Grant { repo: self.store.record(&member.org.name, name)?.ok_or_else(absent)?, member })
    }

    /// For what the server does by itself.
    pub(super) fn own_grant(self: &Arc<Self>, id: &str) -> Result<Grant> {
        let repo: Repo = self
            .store
            .records(&Select::default().tagged(id))?
            .pop()
            .ok_or_else(|| Problem::not_found("that repository"))?;
        Ok(Grant { member: self.member(&Principal::named("ostler"), &repo.org, Scope::RepoRead)?, repo })
    }

    /// `name` is that of its git directory.
    pub(crate) fn hosted_site(&self, name: &Path, check: Option<String>) -> Site {
        Site { check, ..self.bare_site(self.home.join(Repo::FOLDER).join(name)) }
    }

    pub(crate) async fn tidy_hosted(self: &Arc<Self>) -> Result<()> {
        for repo in self.store.records::<Repo>(&Select::default())? {
            let grant = self.own_grant(&repo.id)?;
            async { grant.git().tidy().await.map_err(Problem::from).and(grant.measure().await) }
                .await
                .unwrap_or_else(|problem| eprintln!("{} could not be tidied: {problem}", repo.full_name()));
        }
        Ok(())
    }
}

impl Member {
    pub fn repos(&self) -> Result<Vec<Grant>> {
        let repos = self.engine.store.records(&Select::under(&self.org.name))?;
        Ok(repos.into_iter().map(|repo| Grant { member: self.clone(), repo }).collect())
    }

    pub async fn create_repo(&self, NewRepo { name, settings, upstream }: NewRepo) -> Result<Grant> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        if !is_plain || !(1..=100).contains(&name.len()) || name.trim_matches('.').is_empty() || name.ends_with(".git")
        {
            return Err(Problem::usage(
                "a repository's name is up to 100 letters, digits, dots, - and _, and does not end in .git",
            ));
        }
        let (id, org) = (crate::random_name(12), self.org.name.clone());
        let mut repo = Repo { id, org, name, created_at: now(), default_branch: "main".into(), ..Repo::default() };
        settings.apply(&mut repo)?;
        if let Some(upstream) = upstream {
            self.write(0, |_| Ok(()))?;
            repo.upstream = Some(self.engine.try_upstream(upstream).await?);
        }
        let grant = Grant { member: self.clone(), repo };
        let (repo, git) = (&grant.repo, grant.git());
        git.create(&repo.default_branch).await?;
        let stored = self.write(0, |db| {
            if db.get::<Repo>(&repo.org, &repo.name)?.is_some() {
                return Err(Problem::refused(format!("{} already exists", repo.full_name())));
            }
            if db.count::<Repo>(&Select::under(&repo.org))? >= self.org.quota.repos {
                return Err(self.over_quota(&format!("{} repositories", self.org.quota.repos), "repos"));
            }
            db.put(repo)?;
            grant.log(
                db,
                "repository.created",
                json!({"mirror_of": repo.upstream.as_ref().map(|it| &it.url), "check": repo.check}),
            )
        });
        stored.inspect_err(|_| drop(std::fs::remove_dir_all(&git.0.git_dir)))?;
        self.engine.nudge_repo(&repo.id);
        Ok(grant)
    }
}

impl Grant {
    pub(super) fn git(&self) -> Hosted {
        Hosted(UserRepo::hosted(self.engine.home.join(self.repo.git_dir())))
    }

    pub(super) fn log(&self, db: &Amendment<'_>, what: &str, detail: Value) -> Result<()> {
        self.log_for(db, Some(&self.repo), what, detail)
    }

    /// Held while one thing of this repository changes.
    pub(super) async fn turn(&self, at: impl std::fmt::Display) -> tokio::sync::OwnedMutexGuard<()> {
        self.engine.shared.turn_at(format!("{}/{at}", self.repo.git_dir()).into()).await
    }

    /// Changes the record as it is now, which may be newer than this grant's.
    pub(super) fn update(&self, change: impl FnOnce(&Amendment<'_>, &mut Repo) -> Result<()>) -> Result<Repo> {
        self.engine.store.amend(|db| {
            let mut repo = db.get(&self.repo.org, &self.repo.name)?.unwrap_or(self.repo.clone());
            change(db, &mut repo)?;
            Ok(db.put(&repo).map(|()| repo)?)
        })
    }

    pub(super) async fn measure(&self) -> Result<()> {
        let bytes = crate::space::bytes_in(&self.git().0.git_dir).await?;
        self.update(|_, repo| {
            repo.bytes = bytes;
            Ok(())
        })
        .map(drop)
    }

    /// How many more bytes of git the organisation may hold.
    pub(super) fn room(&self) -> Result<u64> {
        let (quota, used) = (self.org.quota.git_mib, self.usage()?[0]);
        Some(quota.saturating_mul(1 << 20).saturating_sub(used))
            .filter(|room| *room > 0)
            .ok_or_else(|| self.over_quota(&format!("{quota} MiB of git"), "git-mib"))
    }

    pub(super) fn require_native(&self) -> Result<()> {
        let refusal =
            |url| Problem::refused(format!("{} is a mirror, so that is done at {url}", self.repo.full_name()));
        self.repo.upstream.as_ref().map_or(Ok(()), |upstream| Err(refusal(&upstream.url)))
    }

    pub async fn configure(&mut self, changes: RepoChanges) -> Result<()> {
        if let Some(branch) = &changes.default_branch {
            self.require_native().and(self.tip(branch).await)?;
            self.git().set_default_branch(branch).await?;
        }
        self.repo = self
            .update(|db, repo| changes.apply(repo).and_then(|()| self.log(db, "repository.edited", json!(changes))))?;
        self.engine.nudge_repo(&self.repo.id);
        Ok(())
    }

    /// One page of what has happened here, oldest first.
    pub fn happenings(&self, after: u64) -> Result<Vec<Operation>> {
        Ok(self.engine.store.happenings(&self.org.name, Some(&self.repo.name), after)?)
    }

    /// Their names and commits.
    pub async fn branches(&self) -> Result<Vec<(String, String)>> {
        Ok(self.git().branches().await?)
    }

    pub async fn tip(&self, branch: &str) -> Result<String> {
        let absent = || {
            Problem::of(
                ProblemKind::NotFound,
                format!("{} has no branch `{}`", self.repo.full_name(), text::head(branch, 200)),
            )
            .hint("Push it first.")
        };
        self.git().branch(branch).await?.ok_or_else(absent)
    }

    /// By its id, a branch or a tag.
    pub async fn commit(&self, revision: &str) -> Result<Commit> {
        let absent = || {
            Problem::of(ProblemKind::NotFound, format!("{} has no such commit", self.repo.full_name()))
                .hint("Push it first.")
        };
        let git = self.git();
        let id = if ostler_git::is_plain_name(revision) { git.0.resolve(revision).await? } else { None };
        Ok(History::User(&git.0).commit(&id.ok_or_else(absent)?).await?)
    }

    /// Oldest first: the latest `limit` that lead to `head`, and not to `base`.
    pub async fn commits(&self, base: Option<&str>, head: &str, limit: usize) -> Result<Vec<Commit>> {
        let (count, base) = (format!("-{limit}"), base.map(|base| format!("^{base}")));
        let selection = Vec::from_iter([&*count, head].into_iter().chain(base.as_deref()));
        Ok(History::User(&self.git().0).commits(&selection).await?.into_iter().rev().collect())
    }

    pub async fn diff(&self, from: &str, to: &str) -> Result<Vec<u8>> {
        self.git().diff(from, to, DIFF_BYTES_MAX).await?.ok_or_else(|| {
            Problem::refused("the diff is larger than 20 MiB").hint("Fetch the branch, and use `git diff`.")
        })
    }

    /// Each path, with the lines added and removed.
    pub async fn changed_files(&self, from: &str, to: &str) -> Result<Vec<(String, u64, u64)>> {
        Ok(self.git().changed_files(from, to).await?)
    }

    /// Its name and its bytes.
    pub async fn readme(&self, revision: Option<&str>) -> Result<(String, Vec<u8>)> {
        let commit = self.commit(revision.unwrap_or(&self.repo.default_branch)).await?;
        self.git()
            .readme(&commit.id, README_BYTES_MAX)
            .await?
            .ok_or_else(|| Problem::of(ProblemKind::NotFound, "there is no README of up to 1 MiB"))
    }
}
