//! Git's transfers, and the gate that every push goes through.
//!
//! Git's back end runs Ostler as its pre-receive hook, and that asks the daemon. With no answer, the push fails.

use std::collections::HashMap;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Mutex;

use ostler_core::hosting::{Repo, Scope};
use ostler_core::text;
use ostler_git::{Arrival, History, SERVER_NOTES_REF, Update};
use ostler_verify::{Leak, LeakScan};
use serde_json::json;

use super::Grant;
use crate::{Engine, Problem, Result, lock};

const HOOK: &str = "#!/bin/sh\nexec \"$OSTLER_PROGRAM\" pre-receive\n";
/// As on GitHub. A longer history goes in several pushes.
const PUSH_BYTES_MAX: u64 = 2 << 30;
const REFS_MAX: usize = 10_000;
const ALLOW_SECRETS: &str = "allow-secrets";

/// The pushes under way, by their tickets, each with what has been let in.
#[derive(Default)]
pub(crate) struct Pushes(Mutex<HashMap<String, (Grant, Option<Admitted>)>>);

/// The moves that have been let in, and the lock that keeps a backup waiting for them.
type Admitted = (Vec<Update>, std::fs::File);

pub struct GitRequest {
    pub is_push: bool,
    /// It only asks for the refs.
    pub is_greeting: bool,
    pub protocol: String,
    pub encoding: String,
}

/// Git's back end at work. It reads the request's body, and writes a CGI response.
pub struct Transfer {
    pub child: tokio::process::Child,
    grant: Grant,
    ticket: String,
}

impl Engine {
    fn hooks_folder(&self) -> PathBuf {
        self.home.join(Repo::FOLDER).join("hooks")
    }

    pub(super) fn install_gate(&self) -> Result<()> {
        let staged = self.hooks_folder().join("staged");
        std::fs::create_dir_all(self.hooks_folder())?;
        std::fs::write(&staged, HOOK)?;
        std::fs::set_permissions(&staged, std::fs::Permissions::from_mode(0o700))?;
        std::fs::rename(staged, self.hooks_folder().join("pre-receive"))?;
        self.require_gate()
    }

    /// Git passes over a hook that it cannot run.
    fn require_gate(&self) -> Result<()> {
        rustix::fs::access(self.hooks_folder().join("pre-receive"), rustix::fs::Access::EXEC_OK).map_err(|error| {
            Problem::internal(format!("the hook that guards pushes cannot be run: {error}"))
                .hint("Is the state folder mounted noexec?")
        })
    }

    pub async fn admit_push(&self, ticket: &str, arrival: Arrival) -> Result<()> {
        let grant = lock(&self.pushes.0)
            .get(ticket)
            .map(|(grant, _)| grant.clone())
            .ok_or_else(|| Problem::refused("the push is not known"))?;
        // A stop, a new protection or a revocation may have come while the objects did.
        let grant = grant.engine.grant(
            &self.renew(grant.member.who.clone())?,
            &grant.repo.org,
            &grant.repo.name,
            Scope::RepoWrite,
        )?;
        let moving = grant.admit(&arrival).await.inspect_err(|problem| {
            let _ = grant
                .write(0, |db| grant.log(db, "push_refused", json!({"reason": text::head(&problem.message, 1000)})));
        })?;
        lock(&self.pushes.0)
            .entry(ticket.into())
            .and_modify(|(_, admitted)| *admitted = Some((arrival.updates, moving)));
        Ok(())
    }
}

impl Grant {
    pub fn transfer(&self, request: GitRequest) -> Result<Transfer> {
        let (engine, ticket, mut room) = (&self.engine, super::random_secret()?, 0);
        if request.is_push {
            self.require(Scope::RepoWrite)
                .and(self.require_native())
                .and(self.require_going())
                .and(engine.require_gate())
                .and(engine.ensure_space())?;
            room = self.room()?.min(PUSH_BYTES_MAX);
        }
        let service = if request.is_push { "git-receive-pack" } else { "git-upload-pack" };
        let variables = [
            ("REQUEST_METHOD", if request.is_greeting { "GET" } else { "POST" }.into()),
            ("PATH_INFO", format!("/{}", if request.is_greeting { "info/refs" } else { service })),
            ("QUERY_STRING", format!("service={service}")),
            ("CONTENT_TYPE", format!("application/x-{service}-request")),
            ("HTTP_CONTENT_ENCODING", request.encoding),
            ("GIT_PROTOCOL", request.protocol),
            ("REMOTE_USER", self.who.person.user.clone()),
            // This very binary, even once an upgrade has replaced its file.
            ("OSTLER_PROGRAM", format!("/proc/{}/exe", std::process::id())),
            ("OSTLER_HOME", engine.home.display().to_string()),
            ("OSTLER_PUSH", ticket.clone()),
        ];
        let child = self.git().back_end(&variables, &engine.hooks_folder(), room)?;
        lock(&engine.pushes.0).insert(ticket.clone(), (self.clone(), None));
        Ok(Transfer { child, grant: self.clone(), ticket })
    }

    async fn admit(&self, arrival: &Arrival) -> Result<std::fs::File> {
        self.require_going()?;
        if arrival.updates.len() > REFS_MAX {
            return Err(Problem::refused(format!("a push can move {REFS_MAX} refs")).hint("Push them in parts."));
        }
        let (git, mut scan) = (self.git(), LeakScan::default());
        let default_tip = git.branch(&self.repo.default_branch).await?;
        let is_empty = default_tip.is_none() && git.branches().await?.is_empty();
        for update in &arrival.updates {
            self.allow(update, default_tip.as_deref(), is_empty).await?;
        }
        let (commits, ()) = tokio::try_join!(
            git.new_commits(arrival),
            git.new_patches(arrival, |line, goes_on| scan.read(line, goes_on, |_, _| None))
        )
        .map_err(|error| {
            Problem::refused(format!("what was pushed cannot be read as commits: {error}"))
                .hint("From a shallow clone, run `git fetch --unshallow` first.")
        })?;
        self.allow_leaks(&scan.found, arrival)?;
        let branches = Vec::from_iter(arrival.updates.iter().filter_map(Update::branch));
        let usual = [&*self.repo.default_branch, "main", "master"].into_iter().find(|name| branches.contains(name));
        if let Some(first) =
            usual.or(branches.first().copied()).filter(|first| is_empty && *first != self.repo.default_branch)
        {
            git.set_default_branch(first).await?;
            self.update(|_, repo| {
                repo.default_branch = first.into();
                Ok(())
            })?;
        }
        self.record_changes(commits).await?;
        self.engine.let_refs_move().await
    }

    async fn allow(&self, update: &Update, default_tip: Option<&str>, is_empty: bool) -> Result<()> {
        let name = &update.reference;
        if !["refs/heads/", "refs/tags/", "refs/notes/"].iter().any(|start| name.starts_with(start))
            || name.starts_with(SERVER_NOTES_REF)
        {
            return Err(Problem::refused(format!("{name} is not a branch, a tag or notes of your own")));
        }
        let Some(branch) = update.branch().filter(|branch| self.repo.protects(branch) && !is_empty) else {
            return Ok(());
        };
        // A protected branch may start from what has landed.
        if let (None, Some(commit), Some(tip)) = (&update.before, &update.after, default_tip)
            && History::User(&self.git().0).is_ancestor(commit, tip).await?
        {
            return Ok(());
        }
        let hint = "Push to another branch, and use `gh pr create` and `gh pr merge`.";
        Err(Problem::refused(format!("{branch} is protected, and only a merge by the policy can move it")).hint(hint))
    }

    fn allow_leaks(&self, leaks: &[Leak], arrival: &Arrival) -> Result<()> {
        let place = |Leak { commit, file, line, kind }: &Leak| match file {
            Some(file) => format!("{}:{line} holds {kind}, in commit {commit}", text::visible(file)),
            None => format!("the message of commit {commit} holds {kind}"),
        };
        let places = Vec::from_iter(leaks.iter().take(20).map(place));
        match arrival.options.iter().any(|option| option == ALLOW_SECRETS) {
            _ if leaks.is_empty() => Ok(()),
            true => self.require(Scope::RepoAdmin).and_then(|()| self.amend(|db| self.log(db, "secrets_allowed", json!({"places": places})))),
            false => Err(Problem::refused(format!("the push adds a secret\n{}", places.join("\n"))).hint(format!(
                "Take it out of that commit, and push again. If it is no secret, an admin can use `git push -o {ALLOW_SECRETS}`."
            ))),
        }
    }

    pub async fn delete_branch(&self, branch: &str) -> Result<()> {
        self.require_native().and(self.require_going())?;
        let (reference, tip) = (format!("refs/heads/{branch}"), self.tip(branch).await?);
        let update = Update { reference, before: Some(tip.clone()), after: None };
        self.allow(&update, None, false).await?;
        self.git().delete_ref(&update.reference, &tip).await?;
        self.note_moves(vec![update]).await
    }

    /// Logs those that have come about.
    async fn note_moves(&self, updates: Vec<Update>) -> Result<()> {
        let (git, mut moved) = (self.git(), Vec::new());
        for update in updates {
            if git.0.tip(&update.reference).await? != update.before {
                moved.push(update);
            }
        }
        self.amend(|db| moved.iter().try_for_each(|update| self.log(db, "push", json!(update))))?;
        self.engine.nudge_repo(&self.repo.id);
        self.measure().await
    }
}

impl Transfer {
    pub async fn finish(mut self) -> Result<()> {
        let ended = self.child.wait().await;
        let admitted = lock(&self.grant.engine.pushes.0).remove(&self.ticket).and_then(|(_, admitted)| admitted);
        match admitted {
            Some((updates, _moving)) => self.grant.note_moves(updates).await,
            None => Ok(ended.map(drop)?),
        }
    }
}
