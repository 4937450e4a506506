//! Takes a landed change back: by winding the branch back while nobody else can have it, and else by a revert.

use std::sync::Arc;

use ostler_core::proposal::Placed;
use ostler_core::run::{Landing, Oracle, Order, Run};
use ostler_core::supervisor::{Command, Event};
use ostler_core::{text, trailers};
use ostler_git::{History, Merge, UserRepo};
use ostler_store::Filter;
use serde::{Deserialize, Serialize};

use super::Change;
use crate::context::Site;
use crate::driver::Driver;
use crate::{Caller, Engine, Problem, Result, RunView, now};

#[derive(Clone, Serialize, Deserialize)]
pub struct UndoRequest {
    pub caller: Caller,
    /// A commit of the change, or its run.
    pub revision: String,
    /// Land the revert, if it comes to one.
    pub land: bool,
    /// For its commit.
    pub subject: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum UndoPath {
    Rollback,
    Revert,
}

#[derive(Debug, Clone, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Undone {
    pub path: UndoPath,
    pub undone: bool,
    /// The run whose change it is.
    pub run: String,
    /// Why the branch could not be wound back.
    pub reason: Option<String>,
    pub revert: Option<RunView>,
}

impl Engine {
    pub async fn undo(self: &Arc<Self>, request: UndoRequest) -> Result<Undone> {
        let driver = self.driver(&self.landed_run(&request.revision, &request.caller).await?)?;
        driver.meet_to_land(request.caller.clone())?;
        driver.settled().await;
        let change = Change::of(&driver).await?;
        let (run, context, id) = (&change.run, &change.context, driver.run().order.id);
        let commit = match &run.landing {
            Landing::Landed(commit) => commit,
            Landing::RolledBack => return Err(Problem::refused(format!("run {id} has been undone already"))),
            _ => return Err(Problem::refused(format!("run {id} has not landed, so there is nothing to undo"))),
        };
        if run.pull.is_some() {
            driver.forge(context).await?.remote().fetch(&run.order.base_branch).await?;
        }
        let (branch, history) = (&run.order.base_branch, History::Copy(&context.verifier.mirror));
        let tip = context.base_tip(branch).await?;
        if !history.is_ancestor(commit, &tip).await? {
            let problem =
                format!("the history of {branch} was rewritten, and no longer holds {}", text::short_sha(commit));
            return Err(
                Problem::refused(problem).hint("If the change is still there in another commit, use `git revert`.")
            );
        }
        let Some(reason) = change.why_not_roll_back(&tip).await? else {
            driver.feed_as(self.actor(&request.caller)?, Command::RollBack.into())?;
            driver.settled().await;
            let refusal =
                self.store.find_operations(&Filter { run: Some(id.clone()), limit: 1, ..Filter::default() })?.pop();
            return match (driver.run().landing, refusal.map(|operation| operation.event)) {
                (Landing::RolledBack, _) => {
                    Ok(Undone { path: UndoPath::Rollback, undone: true, run: id, reason: None, revert: None })
                }
                (_, Some(Event::RollbackRefused { detail })) => {
                    Err(Problem::refused(format!("nothing was undone: {detail}")))
                }
                _ => Err(Problem::refused("nothing was undone")),
            };
        };
        let revert = self.propose_revert(&change, &tip, request).await?;
        Ok(Undone { path: UndoPath::Revert, undone: false, run: id, reason: Some(reason), revert: Some(revert) })
    }

    async fn landed_run(&self, revision: &str, caller: &Caller) -> Result<String> {
        if ostler_core::group::is_group_id(revision) {
            return self.resolve(Some(revision), caller).await;
        }
        let repo = UserRepo::discover(&caller.directory, &caller.environment).await?;
        let Some(id) = repo.resolve(revision).await? else {
            let unknown = |_| Problem::usage(format!("`{revision}` is neither a commit nor a run"));
            return self.current(&crate::runs::id_starting_with(&self.store, revision).map_err(unknown)?);
        };
        let commit = History::User(&repo).commit(&id).await?;
        let named = match &trailers::values(&commit.message, trailers::RUN)[..] {
            [run] => self.store.run(run)?.map(|run| run.order.id),
            _ => None,
        };
        let unknown = || {
            Problem::refused(format!("{} is not a change that Ostler landed here", text::short_sha(&id)))
                .hint("Use `git revert`.")
        };
        self.current(&self.store.run_landed_as(&id)?.or(named).ok_or_else(unknown)?)
    }

    async fn propose_revert(self: &Arc<Self>, change: &Change, tip: &str, request: UndoRequest) -> Result<RunView> {
        let actor = self.actor(&request.caller)?;
        let (run, verifier) = (&change.run, &change.context.verifier);
        let (order, mirror, once) = (
            &run.order,
            &verifier.mirror,
            format!("revert {} on {tip} {}", run.order.id, ostler_git::digest(format!("{:?}", request.subject))),
        );
        if let Some(open) = self.store.run_created_by(&once)?.map(|id| self.driver(&id)).transpose()? {
            let Run { phase, .. } = open.run();
            if request.land && phase == ostler_core::lifecycle::Phase::Done {
                open.meet_to_land(request.caller.clone()).and_then(|()| open.feed_as(actor, Command::Land.into()))?;
            }
            if phase != ostler_core::lifecycle::Phase::Failed {
                return open.view();
            }
        }
        let (before, after) = match (&run.placed, &run.verdict) {
            (Some(Placed { onto, commit }), _) => (onto.clone(), commit),
            (None, Some(verdict)) => {
                (mirror.merge_base(&verdict.base, &run.work.head).await?.unwrap_or(order.base.clone()), &run.work.head)
            }
            (None, None) => (order.base.clone(), &run.work.head),
        };
        let entangled = || {
            Problem::refused(
                "nothing was undone: the change cannot be told apart from your own work that landed with it",
            )
        };
        let before = change.context.with_users_work(order, &before).await?.ok_or_else(entangled)?;
        let title = format!("Revert \"{}\"", text::first_line(&order.title, 62).unwrap_or_default());
        let title = request.subject.as_deref().and_then(text::subject).unwrap_or(title);
        let message = format!(
            "{title}\n\nThis reverts the change of run {}, which landed as {}.",
            order.id,
            run.landed().unwrap_or_default()
        );
        let head = match mirror.revert(tip, (&before, after), &message, &verifier.identity).await? {
            Merge::Clean { commit } => commit,
            Merge::Conflict { paths } => {
                let paths: Vec<_> = paths.iter().map(|path| path.to_string_lossy()).collect();
                let problem = format!(
                    "nothing was undone: later work conflicts with the revert in {}",
                    text::some_of(&paths, 10)
                );
                return Err(Problem::refused(problem)
                    .hint("Undo the later work first, or give the revert to an agent as a task."));
            }
        };
        let files: Vec<String> =
            mirror.changes(tip, &head).await?.iter().map(|change| change.path.to_string_lossy().into()).collect();
        if files.is_empty() {
            return Err(Problem::refused(format!("the change of run {} has been reverted already", order.id)));
        }
        mirror.keep(&order.id, &[&head]).await?;
        let original = &change.context.launch.site;
        let site = Site { check: original.check.clone(), ..Site::of(&request.caller, original.sandboxed).await? };
        if site.repo.git_dir != original.repo.git_dir {
            return Err(Problem::usage(format!("run {} belongs to {}", order.id, original.repo.worktree.display())));
        }
        let context = self.persons_context(site, &order.base_branch, &request.caller).await?;
        let (base_branch, reverts) = (order.base_branch.clone(), Some(order.id.clone()));
        let order = Order { title, base_branch, base: tip.into(), land: request.land, reverts, ..Order::default() };
        // The person has asked for the tests as they were before, so those judge it.
        let oracle =
            Some(Oracle { commit: head.clone(), files, approved_by_person: actor == "person", ..Oracle::default() });
        let (mut revert, is_first) = (context.proposal(order, head), self.store.run_created_by(&once)?.is_none());
        revert.oracle = oracle;
        let view =
            self.start_proposal(context, revert, run.pull.is_some(), is_first.then_some(once), request.caller).await?;
        self.store.log(Some(&run.order.id), actor, now(), Event::RevertProposed { by: view.id.clone() })?;
        Ok(view)
    }
}

impl Change {
    async fn why_not_roll_back(&self, tip: &str) -> Result<Option<String>> {
        let (run, repo) = (&self.run, &self.context.verifier.repo);
        let Some(placed) = run.placed.as_ref().filter(|_| run.pull.is_none()) else {
            return Ok(Some("it was merged elsewhere".into()));
        };
        if placed.commit != tip {
            return Ok(Some(format!("{} has moved since", run.order.base_branch)));
        }
        if run.verdict.as_ref().is_some_and(|verdict| !verdict.batch.is_empty()) {
            return Ok(Some("it landed in a batch, whose other changes were not checked without it".into()));
        }
        if run.order.start != run.order.base {
            return Ok(Some("your own uncommitted work landed with it".into()));
        }
        let commits = History::User(repo).commits(&[&placed.commit, &format!("^{}", placed.onto)]).await?;
        // Any later commit of the change holds one of those that it starts from.
        for first in commits
            .iter()
            .filter(|commit| commit.parents.iter().all(|parent| commits.iter().all(|other| other.id != *parent)))
        {
            if let Some(remote) = repo.pushed_to(&first.id).await? {
                return Ok(Some(format!("it has been pushed to {remote}")));
            }
        }
        Ok(None)
    }
}

impl Driver {
    /// Safe to repeat: a branch that no longer holds the change counts as wound back.
    pub(crate) async fn roll_back(self: &Arc<Self>) -> Result<()> {
        let change = Change::of(self).await?;
        let (verifier, branch) = (&change.context.verifier, &change.run.order.base_branch);
        let _turn = self.engine.shared.turn_at(change.queue()).await;
        let Placed { onto, commit } =
            change.run.placed.as_ref().ok_or_else(|| Problem::refused("it is not known where the branch stood"))?;
        let tip = change.context.base_tip(branch).await?;
        if !verifier.mirror.descends_from(&tip, commit).await? {
            return Ok(());
        }
        let moved = if tip == *commit {
            verifier.repo.advance(&verifier.mirror, branch, (commit, onto), &[]).await?
        } else {
            Err(ostler_git::Blocked::Moved)
        };
        moved
            .map_err(|blocked| change.blocked(blocked))
            .map_err(|unmet| Problem::refused(unmet.problem).hint(unmet.remedy))
    }
}
