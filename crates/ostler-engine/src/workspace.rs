//! A folder in which an agent that Ostler did not start can work apart from the user's files.

use std::path::PathBuf;

use ostler_git::UserRepo;
use serde::Serialize;

use crate::{Caller, Engine, Problem, Result};

#[derive(Debug, Clone, Serialize, schemars::JsonSchema)]
pub struct OwnWorkspace {
    pub path: PathBuf,
    pub branch: String,
    pub base: String,
}

impl Engine {
    /// An ordinary worktree of the user's repository, on a new branch. It is no sandbox.
    pub async fn open_workspace(&self, base: Option<String>, caller: &Caller) -> Result<OwnWorkspace> {
        let (repo, name) = (UserRepo::discover(&caller.directory, &caller.environment).await?, crate::random_name(6));
        let base =
            base.or(repo.current_branch().await?).ok_or_else(|| Problem::usage("HEAD is detached, so name a base"))?;
        let tip =
            repo.branch_tip(&base).await?.ok_or_else(|| Problem::usage(format!("there is no branch `{base}`")))?;
        let (path, branch) = (repo.git_dir.join("ostler/workspaces").join(&name), format!("work/{name}"));
        repo.add_worktree(&path, &branch, &tip).await?;
        Ok(OwnWorkspace { path, branch, base })
    }
}
