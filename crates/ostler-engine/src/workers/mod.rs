//! Work that a server hands to other machines: a stretch of a run, or a verification.
//!
//! A queue, behind [`Dispatch`], is told a job's id and nothing else. It finds a worker, notices its death, and tries
//! again. The worker calls the server, and all that the job needs passes between those two.

mod errand;
mod line;
mod postings;
mod stretch;
mod uplink;
mod worker;

use futures_util::future::BoxFuture;
pub use line::PROTOCOL;
pub(crate) use postings::{Posting, Postings};
pub use tokio_util::sync::CancellationToken;
pub(crate) use uplink::Uplink;
pub use worker::Worker;

use crate::agent::AgentKind;
use crate::context::Context;
use crate::driver::Driver;
use crate::{Engine, Problem, Result};

/// That of a repository or a worker that names none.
pub const DEFAULT_LABEL: &str = "default";

pub trait Dispatch: Send + Sync {
    /// Has workers attempt the job, each attempt with a higher number, until it is `withdrawn`. Says why, where it
    /// stops before that.
    fn dispatch(&self, job: String, queue: String, withdrawn: CancellationToken) -> BoxFuture<'static, String>;
}

/// The queues of stretches and of verifications. They are apart, since a stretch waits for verifications.
pub fn queues_of(label: &str) -> Result<[String; 2]> {
    let unfit = || {
        Problem::usage(format!(
            "`{}` cannot be a worker's label, which is one word",
            ostler_core::text::head(label, 100)
        ))
    };
    ostler_core::text::is_name(label)
        .then(|| ["runs", "checks"].map(|kind| format!("ostler-{label}-{kind}")))
        .ok_or_else(unfit)
}

fn label_of(context: &Context) -> &str {
    context.launch.site.venue.worker.as_deref().unwrap_or(DEFAULT_LABEL)
}

fn untaken(context: &Context) -> String {
    format!("no worker with the label `{}` has taken it yet", label_of(context))
}

/// Why a worker could not check it as this machine would.
async fn ties_to_this_machine(context: &Context, base: &str) -> Result<Option<&'static str>> {
    let (site, verifier) = (&context.launch.site, &context.verifier);
    let Ok(project) = verifier.project(base).await else { return Ok(Some("its base has no checks that can run")) };
    Ok(Some(match () {
        () if !site.sandboxed => "it has no sandbox",
        () if site.holdout.is_some() => "it has holdout tests",
        () if !verifier.mirror.can_travel() => "the repository is shallow, or uses SHA-256",
        () if site.repo.is_hosted => return Ok(None),
        () if project.reaches_into_checkout() || site.repo.git_dir.join("lfs/objects").is_dir() => {
            "it needs submodules, large files or included files from the checkout"
        }
        () if site.repo.setting("core.hooksPath").await?.is_some() => "the checkout sets core.hooksPath",
        () => return Ok(None),
    }))
}

impl Engine {
    pub(crate) async fn sends_out(&self, context: &Context, base: &str) -> Result<bool> {
        Ok(self.postings.is_some() && ties_to_this_machine(context, base).await?.is_none())
    }
}

impl Driver {
    /// Where the server has workers and keeps the run all the same, a note says why.
    pub(crate) async fn goes_to_a_worker(self: &std::sync::Arc<Self>, context: &Context) -> Result<bool> {
        if self.engine.postings.is_none() {
            return Ok(false);
        }
        let (launch, base) = (&context.launch, context.base_tip(&self.run().order.base_branch).await?);
        let mut agents = [&launch.agent].into_iter().chain(&launch.fallback).chain(launch.cast.values());
        let is_local = agents.any(|agent| {
            agent.kind == AgentKind::Subscribed || agent.script_file(&launch.site.repo.worktree).is_some()
        });
        let tie =
            ties_to_this_machine(context, &base).await?.or(is_local.then_some("its agent's login or script is here"));
        tie.iter().for_each(|why| {
            self.tell(ostler_core::supervisor::Input::Note(format!("It runs on the server itself, since {why}.")))
        });
        Ok(tie.is_none())
    }
}
