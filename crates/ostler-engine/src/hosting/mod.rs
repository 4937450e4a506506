//! A team server's operations.
//!
//! Invariant: all that is an organisation's is reached through a [`Member`] or a [`Grant`], and only a check of the
//! token and the role makes one of those.

mod backup;
mod changes;
mod database;
mod hooks;
mod merge;
mod mirror;
mod orgs;
mod outbound;
mod pulls;
mod push;
mod reports;
mod repos;
mod sessions;
mod threads;
mod tokens;

use std::sync::Arc;

pub use backup::{Backup, back_up, finish_restore, is_restore_due, stage_restore};
pub(crate) use changes::audit_changes;
pub use changes::{ChangeRecord, CommitEvidence, Pushed};
pub use database::{choose_store, move_store};
pub use merge::MergeRequest;
pub use orgs::{Member, OrgChanges};
use ostler_core::hosting::{Repo, Thread};
use ostler_core::run::Run;
pub use ostler_git::{Arrival, Commit, Update};
pub use ostler_store::Select;
pub(crate) use push::Pushes;
pub use push::{GitRequest, Transfer};
pub use repos::{Grant, NewRepo, RepoChanges};
pub use sessions::{Delivery, SentEvent};
pub use threads::ThreadChanges;
pub use tokens::{NewToken, Principal};

use crate::config::Config;
use crate::{Engine, Problem, Result};

impl Engine {
    /// Readies the state for serving, and from then on follows mirrors and catches up with pull requests.
    pub async fn host(self: &Arc<Self>) -> Result<()> {
        Config::load(&self.config_file)?;
        self.install_gate()?;
        let engine = self.clone();
        tokio::spawn(async move {
            loop {
                for repo in engine.store.records::<Repo>(&Select::default()).unwrap_or_default() {
                    engine.nudge_repo(&repo.id);
                }
                tokio::time::sleep(Config::load(&engine.config_file).unwrap_or_default().server.poll()).await;
            }
        });
        Ok(())
    }

    /// Refuses while the server could not take a push, or verify one.
    pub async fn readiness(&self) -> Result<()> {
        self.ensure_space()?;
        self.store.last_operation()?;
        self.try_a_sandbox().await
    }

    pub fn last_operation(&self) -> Result<u64> {
        Ok(self.store.last_operation()?)
    }

    /// How many repositories, open pull requests and runs under way there are.
    pub fn census(&self) -> Result<[u64; 3]> {
        let pulls = self.store.count::<Thread>(&Select::default().tagged("pull open"))?;
        Ok([self.store.count::<Repo>(&Select::default())?, pulls, self.store.runs_under_way()?.len() as u64])
    }
}

/// A pull request's run is moved through its pull request alone, so that no command goes around its reviews.
pub(crate) fn require_own(run: &Run) -> Result<()> {
    let refusal =
        |number| Problem::refused(format!("run {} verifies pull request #{number} of the server", run.order.id));
    run.order.hosted.as_ref().map_or(Ok(()), |place| Err(refusal(place.number).hint("Use `gh pr` or `ostler pr`.")))
}

pub fn random_secret() -> Result<String> {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes).map_err(Problem::internal)?;
    Ok(hex::encode(bytes))
}

fn within(what: &str, text: &str, bytes_max: usize) -> Result<()> {
    (text.len() <= bytes_max)
        .then_some(())
        .ok_or_else(|| Problem::usage(format!("{what} is longer than {bytes_max} bytes")))
}
