//! Lands verified changes, by one policy, and undoes them. What lands is the very tree that passed.

mod forge;
mod linked;
mod plan;
mod propose;
mod pull_text;
mod queue;
mod undo;

use std::sync::Arc;

pub(crate) use forge::Connection;
pub use linked::ReviseRequest;
use ostler_core::lifecycle::Phase;
use ostler_core::run::{Run, Unmet};
use ostler_core::text;
use ostler_core::verdict::Verdict;
use ostler_git::Blocked;
pub use propose::ProposeRequest;
pub(crate) use queue::Queues;
use serde::{Deserialize, Serialize};
pub use undo::{UndoPath, UndoRequest, Undone};

use crate::context::Context;
use crate::driver::Driver;
use crate::{Caller, Engine, Result};

/// A run on its way to its branch.
#[derive(Clone)]
struct Change {
    driver: Arc<Driver>,
    context: Arc<Context>,
    run: Run,
}

/// Where a change stands before any check.
enum Standing {
    Landed(String),
    Refused(Unmet),
    Due,
}

#[derive(Debug, Clone, Serialize, Deserialize, schemars::JsonSchema)]
pub struct DryRun {
    pub id: String,
    /// Set only if it has landed already.
    pub landed: Option<String>,
    pub would_land: bool,
    pub unmet: Vec<Unmet>,
}

impl Change {
    async fn of(driver: &Arc<Driver>) -> Result<Self> {
        Ok(Self { driver: driver.clone(), context: driver.context().await?, run: driver.run() })
    }

    fn again(&self) -> Option<String> {
        Some(format!("ostler land {}", self.run.order.id))
    }

    /// A change that the branch already holds counts as landed, which makes landing safe to repeat.
    async fn standing(&self, tip: &str) -> Result<Standing> {
        let (run, verifier) = (&self.run, &self.context.verifier);
        let (mirror, head, branch) = (&verifier.mirror, &run.work.head, run.branch());
        if let Some(placed) = &run.placed
            && mirror.descends_from(tip, &placed.commit).await?
        {
            return Ok(Standing::Landed(placed.commit.clone()));
        }
        if let Some(obstacle) = &run.heard.obstacle {
            return Ok(Standing::Refused(obstacle.clone()));
        }
        if let Some(later) = self.driver.engine.successor(run)? {
            let problem = format!("it was sent back to the agent, as run {later}");
            return Ok(Standing::Refused(Unmet::new(
                "latest",
                problem,
                "Wait for that run.",
                Some(format!("ostler wait {later}")),
            )));
        }
        if run.governance.is_some()
            && let Some(problem) = self.driver.engine.later_blockers(run)?
        {
            let command = Some(format!("ostler revise {} -m \"Resolve the blockers\"", run.order.id));
            return Ok(Standing::Refused(Unmet::new("blockers", problem, "Have them resolved.", command)));
        }
        let is_in = async { Ok(tip != run.order.base && mirror.descends_from(tip, head).await?) };
        Ok(match tokio::try_join!(verifier.repo.branch_tip(&branch), is_in)? {
            (Some(moved), _) if moved != *head => {
                let (problem, command) =
                    (format!("{branch} has commits that were not verified"), format!("ostler propose {branch}"));
                Standing::Refused(Unmet::new(
                    "verified_branch",
                    problem,
                    "Propose the branch as it is now.",
                    Some(command),
                ))
            }
            (_, true) => Standing::Landed(mirror.commit_that_brought(head, tip).await?),
            _ => Standing::Due,
        })
    }

    fn blocked(&self, blocked: Blocked) -> Unmet {
        let branch = &self.run.order.base_branch;
        match blocked {
            Blocked::Moved => Unmet::new("branch_idle", format!("{branch} has moved"), "Try again.", self.again()),
            Blocked::Overlap(paths) => {
                let paths: Vec<_> = paths.iter().map(|path| text::plain(&path.to_string_lossy())).collect();
                let problem = format!("it would overwrite your uncommitted work in {}", text::some_of(&paths, 10));
                Unmet::new("no_overlap", problem, "Commit, stash or move that work, and try again.", self.again())
            }
            Blocked::Busy(_) => {
                let problem = format!("a merge or a rebase is under way on {branch}");
                Unmet::new("branch_idle", problem, "Finish or abort it, and try again.", self.again())
            }
        }
    }

    /// The user's uncommitted work that the run began with.
    async fn absorbed(&self) -> Result<Vec<ostler_git::Change>> {
        Ok(self.context.verifier.mirror.changes(&self.run.order.base, &self.run.order.start).await?)
    }

    /// All that landing it now would find wrong.
    async fn would_refuse(mut self) -> Result<Vec<Unmet>> {
        if self.run.pull.is_some() {
            let connection = self.driver.forge(&self.context).await?;
            return Ok(self.plan_on_forge(&connection).await?.1);
        }
        let (verifier, branch) = (&self.context.verifier, &self.run.order.base_branch);
        let tip = self.context.base_tip(branch).await?;
        match self.standing(&tip).await? {
            Standing::Landed(_) => return Ok(Vec::new()),
            Standing::Refused(unmet) => return Ok(vec![unmet]),
            Standing::Due => {}
        }
        let Some(planned) = plan::make(std::slice::from_ref(&self), &tip).await?.entries.pop() else {
            return Ok(Vec::new());
        };
        let Some(placed) = planned.placed.filter(|_| planned.unmet.is_empty()) else { return Ok(planned.unmet) };
        let obstacle =
            verifier.repo.obstacle(&verifier.mirror, branch, (&tip, &placed.commit), &self.absorbed().await?).await?;
        Ok(obstacle.map(|blocked| self.blocked(blocked)).into_iter().collect())
    }
}

impl Driver {
    /// What the policy says to the verdict that `run` has now. It runs no check.
    pub(crate) async fn judge_as_it_stands(self: &Arc<Self>, run: Run, verdict: &Verdict) -> Result<Vec<Unmet>> {
        let change = Change { run, ..Change::of(self).await? };
        let tip = change.context.base_tip(&change.run.order.base_branch).await?;
        match plan::Rules::of(&change, &tip).await {
            Ok(rules) => change.unmet(&rules, verdict, &[]),
            Err(problem) if problem.kind == crate::ProblemKind::Usage => {
                Ok(vec![Unmet::new("checks_green", problem.message, "", None)])
            }
            Err(problem) => Err(problem),
        }
    }
}

impl Engine {
    /// The answer that `land` would give. It may run checks, and changes neither the run nor the repository.
    pub async fn dry_run(self: &Arc<Self>, id: &str, caller: Caller) -> Result<DryRun> {
        let driver = self.driver(&self.current(id)?)?;
        let view = driver.view()?;
        let unmet = match (view.phase, &view.landed) {
            (Phase::Done, Some(_)) => Vec::new(),
            (Phase::Done, None) if let Err(problem) = self.require_winner(&driver.run()) => {
                vec![Unmet::new("winner", problem.message, &problem.hint.unwrap_or_default(), None)]
            }
            (Phase::Done, None) => {
                driver.meet_to_land(caller)?;
                Change::of(&driver).await?.would_refuse().await?
            }
            (phase, _) => {
                let command = view.next.into_iter().find(|command| !command.contains(" diff "));
                let problem = format!("run {} is not done (its phase is {phase})", view.id);
                vec![Unmet::new("verified", problem, "Only a run that is done can land.", command)]
            }
        };
        Ok(DryRun { id: view.id, landed: view.landed, would_land: unmet.is_empty(), unmet })
    }
}
