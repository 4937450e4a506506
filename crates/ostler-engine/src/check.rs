//! The verifier on its own, for a branch that no run made; and `init`.

use std::path::PathBuf;

use ostler_core::verdict::{Finding, FindingKind, Outcome, Verdict};
use ostler_git::UserRepo;
use ostler_verify::{Request, compile_globs};
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::context::Site;
use crate::submit::check_command;
use crate::{Caller, Engine, Problem, Result};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CheckRequest {
    pub caller: Caller,
    pub revision: Option<String>,
    pub base: Option<String>,
    pub check: Option<String>,
    pub holdout: Option<PathBuf>,
    pub scope: Vec<String>,
    pub no_sandbox: bool,
}

impl Engine {
    pub async fn check(&self, request: CheckRequest) -> Result<Verdict> {
        let caller = &request.caller;
        compile_globs(&request.scope)?;
        let mut site =
            Site { check: check_command(request.check.as_deref())?, ..Site::of(caller, !request.no_sandbox).await? };
        let (repo, revision) = (&site.repo.clone(), request.revision.as_deref().unwrap_or("HEAD"));
        let head = resolve(repo, revision).await?;
        let base_name = match request.base {
            Some(name) => name,
            None => usual_base(repo, &head).await?,
        };
        let base = resolve(repo, &base_name).await?;
        self.place(&mut site, &base).await?;
        let verifier = self.verifier(&site, &Config::load(&caller.config_file)?, caller).await?;
        verifier.mirror.import_candidate(repo, &head).await?;
        verifier.submodules(&verifier.project(&base).await?).await?;
        let Some(origin) = verifier.mirror.merge_base(&base, &head).await? else {
            let detail =
                format!("it shares no history with {base_name}; in a shallow clone, run `git fetch --unshallow`");
            let findings = vec![Finding::new(FindingKind::Ancestry, revision, detail)];
            return Ok(Verdict { findings, ..Verdict::new(Outcome::Rejected, &base, &head, site.sandboxed) });
        };
        let holdout = match &request.holdout {
            Some(folder) => Some(self.take_holdout(&caller.directory.join(folder), &verifier, &head).await?),
            None => None,
        };
        let judged = Request {
            base: &base,
            origin: &origin,
            start: &origin,
            head: &head,
            merge_message: "Merge for a check",
            oracle: None,
            holdout: holdout.as_deref(),
            scope: &request.scope,
            exception: None,
            plan: None,
            known_failures: &self.store.known_failures(&repo.git_dir.display().to_string())?,
        };
        let mut verdict = verifier.verify(&judged).await?;
        if origin == head {
            verdict
                .notes
                .push(format!("{base_name} already holds {revision}. `--base {revision}~1` checks its last commit."));
        }
        if request.revision.is_none() && !repo.uncommitted().await?.is_empty() {
            verdict.notes.push("Uncommitted changes were not checked.".into());
        }
        Ok(verdict)
    }

    /// Writes an `ostler.toml` that states what is detected, and gives its path and text.
    pub async fn init(&self, caller: &Caller, check: Option<&str>) -> Result<(PathBuf, String)> {
        let site = Site { check: check_command(check)?, ..Site::of(caller, false).await? };
        let file = site.repo.worktree.join("ostler.toml");
        if file.symlink_metadata().is_ok() {
            return Err(Problem::refused(format!("{} already exists", file.display()))
                .hint("Edit it, or remove it and run `ostler init` again."));
        }
        let (verifier, head) = (
            self.verifier(&site, &Config::load(&caller.config_file)?, caller).await?,
            resolve(&site.repo, "HEAD").await?,
        );
        verifier.mirror.import_base(&site.repo, &head).await?;
        let text = verifier.project(&head).await?.to_toml();
        std::fs::write(&file, &text)?;
        Ok((file, text))
    }
}

pub(crate) async fn resolve(repo: &UserRepo, revision: &str) -> Result<String> {
    repo.resolve(revision)
        .await?
        .ok_or_else(|| Problem::usage(format!("`{revision}` is not a commit in this repository")))
}

/// The current branch, when the revision is another; otherwise the repository's default branch.
pub(crate) async fn usual_base(repo: &UserRepo, head: &str) -> Result<String> {
    let is_current = repo.resolve("HEAD").await?.as_deref() == Some(head);
    let current = repo.current_branch().await?.filter(|_| !is_current);
    let unknown = || Problem::usage("the base branch is not clear").hint("Name it with `--base BRANCH`.");
    current.or(repo.default_branch().await?).ok_or_else(unknown)
}
