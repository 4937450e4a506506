//! Keeps each pull request in step with its branch and its run.
//!
//! Every step compares what is stored with what is so, and is safe to repeat.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use ostler_core::hosting::{Closing, Merged, Offer, PullPlace, Thread};
use ostler_core::lifecycle::Phase;
use ostler_core::run::{Landing, Order, Reason, Run};
use ostler_core::supervisor::Command;
use ostler_core::verdict::Outcome;
use ostler_git::Update;
use ostler_store::{Intent, Select};
use serde_json::json;

use super::{Grant, Member, Principal};
use crate::{Caller, Engine, Result, RunView, lock, now};

/// Whoever pushed an older commit of a longer pull request can still approve it.
const COMMITS_MAX: usize = 10_000;

impl Engine {
    /// Runs `work` soon. Many calls under one name, while it waits its turn, come to one.
    fn soon<F: Future<Output = Result<()>> + Send>(
        self: &Arc<Self>,
        name: String,
        work: impl FnOnce(Arc<Self>) -> F + Send + 'static,
    ) {
        if lock(&self.nudged).insert(name.clone()) {
            let engine = self.clone();
            tokio::spawn(async move {
                let _turn = engine.shared.turn_at(name.clone().into()).await;
                lock(&engine.nudged).remove(&name);
                work(engine).await.unwrap_or_else(|problem| eprintln!("{name}: {problem}"));
            });
        }
    }

    pub(crate) fn nudge_pull(self: &Arc<Self>, place: &PullPlace) {
        let PullPlace { repo, number } = place.clone();
        self.soon(format!("repository {repo}, #{number}"), async move |engine| {
            engine.own_grant(&repo)?.tend(number).await.map(drop)
        });
    }

    pub(super) fn nudge_repo(self: &Arc<Self>, id: &str) {
        let id = id.to_owned();
        self.soon(format!("repository {id}"), async move |engine| {
            let followed = engine.own_grant(&id)?.follow_upstream().await;
            engine.own_grant(&id)?.tend_all().await.and(followed)
        });
    }
}

impl Grant {
    pub(super) fn place(&self, number: u64) -> PullPlace {
        PullPlace { repo: self.repo.id.clone(), number }
    }

    pub(super) fn run_of(&self, offer: &Offer) -> Result<Option<Run>> {
        let run = offer.run.as_ref().map(|id| self.engine.stored_run(id)).transpose()?;
        Ok(run.filter(|run| run.reason != Some(Reason::Abandoned)))
    }

    pub fn view_of(&self, offer: &Offer) -> Result<Option<RunView>> {
        self.run_of(offer)?
            .map(|run| {
                Ok(RunView { repository: self.repo.full_name(), next: Vec::new(), ..self.engine.view(run, None)? })
            })
            .transpose()
    }

    /// `offer`, with `head` as its commit. Its `base` is `head` itself where there is nothing to merge.
    pub(super) async fn offer_at(&self, offer: Offer, head: String) -> Result<Offer> {
        let base = self.git().merge_base(&self.tip(&offer.base_branch).await?, &head).await?.unwrap_or(head.clone());
        let mut pushers = BTreeSet::new();
        for commit in self.commits(Some(&base), &head, COMMITS_MAX).await? {
            pushers.extend(self.change(&commit.id)?.map(|change| change.by.user));
        }
        Ok(Offer { head, base, pushers: pushers.into_iter().collect(), ..offer })
    }

    /// Its commits outlive its branch.
    pub(super) async fn keep_head(&self, thread: &Thread) -> Result<()> {
        let (git, reference) = (self.git(), format!("refs/pull/{}/head", thread.number));
        match &thread.offer {
            Some(offer) if git.0.tip(&reference).await?.as_ref() != Some(&offer.head) => {
                Ok(git.set_ref(&reference, &offer.head).await?)
            }
            _ => Ok(()),
        }
    }

    /// No one is shown the verdict on an earlier head.
    pub(super) async fn fresh(&self, thread: Thread) -> Result<Thread> {
        if self.repo.upstream.is_some() || thread.offer.as_ref().is_none_or(|offer| offer.merged.is_some()) {
            return Ok(thread);
        }
        let _turn = self.turn(thread.number).await;
        self.engine.own_grant(&self.repo.id)?.refresh(thread.number).await
    }

    /// For whoever has its turn.
    pub(super) async fn refresh(&self, number: u64) -> Result<Thread> {
        let thread = self.stored_thread(number)?;
        let Some(offer) = thread.offer.as_ref().filter(|offer| offer.merged.is_none() && self.repo.upstream.is_none())
        else {
            return Ok(thread);
        };
        match self.run_of(offer)? {
            Some(run) if run.landed().is_some() => return self.note_merge(number, run),
            Some(run) if run.landing == Landing::Pending => return Ok(thread),
            _ if thread.closed.is_some() => return Ok(thread),
            _ => {}
        }
        let git = self.git();
        match (git.branch(&offer.branch).await?, git.branch(&offer.base_branch).await?) {
            (Some(head), Some(_)) if head == offer.head => self.keep_head(&thread).await.map(|()| thread),
            (Some(head), Some(_)) => {
                let moved = self.move_head(number, self.offer_at(offer.clone(), head).await?)?;
                self.keep_head(&moved).await.map(|()| moved)
            }
            (Some(_), None) if let Some(heir) = self.merged_into(&offer.base_branch).await? => {
                self.retarget(&thread, heir).await
            }
            _ => self.close(number, None),
        }
    }

    /// The branch that `branch` was last merged into, if that is still there.
    async fn merged_into(&self, branch: &str) -> Result<Option<String>> {
        let select = Select {
            fields: vec![("offer.branch", branch.into())],
            newest_first: true,
            limit: Some(1),
            ..Select::under(&self.repo.id).tagged("pull merged")
        };
        let Some(offer) = self.engine.store.records::<Thread>(&select)?.pop().and_then(|merged| merged.offer) else {
            return Ok(None);
        };
        Ok(self.git().branch(&offer.base_branch).await?.map(|_| offer.base_branch))
    }

    /// For whoever has its turn.
    pub(super) async fn retarget(&self, thread: &Thread, base_branch: String) -> Result<Thread> {
        let (number, offer) = (thread.number, thread.offer.clone().unwrap_or_default());
        let moved =
            self.offer_at(Offer { base_branch, run: None, ..offer.clone() }, self.tip(&offer.branch).await?).await?;
        self.drop_run(number)?;
        let thread = self.update_thread(number, |_, thread| {
            thread.offer = thread.offer.take().map(|offer| Offer {
                is_draft: offer.is_draft,
                retargeted_after: thread.remarks,
                ..moved
            });
            Ok(vec!["edited"])
        })?;
        self.engine.nudge_pull(&self.place(number));
        self.keep_head(&thread).await.map(|()| thread)
    }

    pub(super) fn move_head(&self, number: u64, moved: Offer) -> Result<Thread> {
        self.drop_run(number)?;
        let thread = self.update_thread(number, |_, thread| {
            thread.offer = thread.offer.take().map(|offer| Offer { is_draft: offer.is_draft, run: None, ..moved });
            Ok(vec!["synchronize"])
        });
        self.engine.nudge_pull(&self.place(number));
        thread
    }

    pub(super) fn close(&self, number: u64, merged: Option<Merged>) -> Result<Thread> {
        self.update_thread(number, |_, thread| {
            thread.closed = Some(Closing { at: now(), is_completed: merged.is_some() });
            thread.offer.iter_mut().for_each(|offer| offer.merged = merged.clone());
            Ok(vec!["closed"])
        })
    }

    fn note_merge(&self, number: u64, run: Run) -> Result<Thread> {
        let merged = Merged { commit: run.landed().unwrap_or_default().into(), by: run.heard.merging.by };
        self.engine.nudge_repo(&self.repo.id);
        let merger = Grant {
            member: Member { who: Principal { person: merged.by.clone(), token: None }, ..self.member.clone() },
            ..self.clone()
        };
        merger.update_thread(number, |db, thread| {
            if let Some(placed) = run.placed {
                let reference = format!("refs/heads/{}", run.order.base_branch);
                merger.log(
                    db,
                    "push",
                    json!(Update { reference, before: Some(placed.onto), after: Some(placed.commit) }),
                )?;
            }
            thread.closed = Some(Closing { at: now(), is_completed: true });
            thread.offer.iter_mut().for_each(|offer| offer.merged = Some(merged.clone()));
            for issue in thread.closes().into_iter().filter(|_| run.order.base_branch == self.repo.default_branch) {
                if let Some(issue) = db
                    .get::<Thread>(&self.repo.id, &issue.to_string())?
                    .filter(|it| it.offer.is_none() && it.closed.is_none())
                {
                    merger.put_thread(db, &mut Thread { closed: thread.closed.clone(), ..issue }, &["closed"])?;
                }
            }
            Ok(vec!["closed"])
        })
    }

    /// Ends its run, unless that has ended.
    fn drop_run(&self, number: u64) -> Result<()> {
        let run = self.stored_thread(number)?.offer.map(|offer| self.run_of(&offer)).transpose()?.flatten();
        let unfinished =
            run.filter(|run| !run.phase.is_terminal()).map(|run| self.engine.driver(&run.order.id)).transpose()?;
        // It may end by itself first.
        unfinished.into_iter().for_each(|driver| drop(driver.feed_as("ostler", Command::Abandon.into())));
        Ok(())
    }

    /// Sees that it has a run if it should, and makes that run's verdict known.
    pub(super) async fn tend(&self, number: u64) -> Result<Thread> {
        let thread = self.thread(number).await?;
        let Some(offer) = &thread.offer else { return Ok(thread) };
        let run = self.run_of(offer)?;
        if thread.closed.is_some() || self.org.stopped.is_some() {
            run.iter().filter(|run| !run.is_settled()).try_for_each(|_| self.drop_run(number))?;
            return Ok(thread);
        }
        // A restore leaves a run without the commits that it had copied.
        let mirror = self.engine.mirror(&self.git().0)?;
        let is_sound = run.is_some() && offer.basis == self.basis_of(&thread) && mirror.has_candidate(&offer.head);
        let thread = if is_sound { thread } else { self.start_run(&thread).await? };
        self.publish_verdict(&thread).await.map(|()| thread)
    }

    fn intent_of(&self, thread: &Thread) -> String {
        format!(
            "#{}",
            thread.closes().into_iter().find(|issue| self.stored_thread(*issue).is_ok()).unwrap_or(thread.number)
        )
    }

    fn basis_of(&self, thread: &Thread) -> String {
        ostler_core::digest_of(&(&thread.title, self.intent_of(thread), &self.repo.check))
    }

    /// Starts a new run, unless the pull request has changed since `seen`.
    pub(super) async fn start_run(&self, seen: &Thread) -> Result<Thread> {
        let (engine, number, Some(offer)) = (&self.engine, seen.number, &seen.offer) else { return Ok(seen.clone()) };
        let site = engine.hosted_site(Path::new(&format!("{}.git", self.repo.id)), self.repo.check.clone());
        let context = engine
            .persons_context(
                site,
                &offer.base_branch,
                &Caller { config_file: engine.config_file.clone(), ..Caller::default() },
            )
            .await?;
        let (tip, verifier) = (context.base_tip(&offer.base_branch).await?, &context.verifier);
        verifier.mirror.import_candidate(&verifier.repo, &offer.head).await?;
        let base = verifier.mirror.merge_base(&tip, &offer.head).await?.unwrap_or(tip.clone());
        let _turn = self.turn(number).await;
        let (thread, earlier) = (self.refresh(number).await?, self.run_of(offer)?);
        let is_same = thread.offer.as_ref().is_some_and(|now| (&now.head, now.runs) == (&offer.head, offer.runs));
        if !is_same || thread.closed.is_some() || earlier.as_ref().is_some_and(|run| run.landing == Landing::Pending) {
            return Ok(thread);
        }
        self.drop_run(number)?;
        let basis = self.basis_of(&thread);
        let order = Order {
            title: thread.title.clone(),
            base_branch: offer.base_branch.clone(),
            base: base.clone(),
            intent: Some(self.intent_of(&thread)),
            hosted: Some(self.place(number)),
            ..Order::default()
        };
        let mut run = context.proposal(order, offer.head.clone());
        (run.order.repo, run.order.proposed_by) = (self.repo.git_dir(), Some(thread.author.to_string()));
        thread.author.agent.iter().for_each(|agent| run.order.agent = agent.clone());
        // An acceptance names its patch, and so holds for no other.
        (run.exception, run.heard.accepted_by) =
            earlier.map(|run| (run.exception, run.heard.accepted_by)).unwrap_or_default();
        let request = Some(format!("pull {} {number} {} {}", self.repo.id, offer.runs, offer.head));
        let intent = Intent {
            request,
            task: format!("{}\n\n{}", thread.title, thread.body),
            launch: serde_json::to_string(&context.launch)?,
        };
        let id = engine.start_run(run, &intent, None, |driver| drop(driver.set_context(context)))?.run().order.id;
        let started = self.update_thread(number, |_, thread| {
            thread.offer.iter_mut().for_each(|offer| {
                (offer.run, offer.runs, offer.basis) = (Some(id.clone()), offer.runs + 1, basis.clone());
                (offer.base, offer.tried_on) = (base.clone(), tip.clone());
            });
            Ok(Vec::new())
        });
        engine.nudge_pull(&self.place(number));
        started
    }

    /// Whether the base has moved since a verdict that no merge here would renew.
    pub(super) async fn is_stale(&self, thread: &Thread, run: &Run) -> Result<bool> {
        let Some(verdict) = run.verdict.as_ref().filter(|_| run.is_settled()) else { return Ok(false) };
        let is_renewed_by_a_merge =
            self.repo.upstream.is_none() && run.phase == Phase::Done && verdict.outcome == Outcome::Verified;
        let tip = self.git().branch(&run.order.base_branch).await?;
        Ok(!is_renewed_by_a_merge
            && tip.is_some_and(|tip| verdict.base != tip && thread.offer.iter().all(|offer| offer.tried_on != tip)))
    }

    /// Stale verdicts are renewed one at a time, while nothing newer is being verified.
    async fn tend_all(&self) -> Result<()> {
        let (mut is_busy, mut stale) = (self.org.stopped.is_some(), None::<(u64, Thread)>);
        for thread in self.engine.store.records::<Thread>(&Select::under(&self.repo.id).tagged("pull open"))? {
            let Ok(thread) = self
                .tend(thread.number)
                .await
                .inspect_err(|problem| eprintln!("{}#{}: {problem}", self.repo.full_name(), thread.number))
            else {
                continue;
            };
            let Some(run) = thread
                .offer
                .as_ref()
                .filter(|_| thread.closed.is_none())
                .map(|offer| self.run_of(offer))
                .transpose()?
                .flatten()
            else {
                continue;
            };
            is_busy |= !run.is_settled();
            if stale.as_ref().is_none_or(|(oldest, _)| run.order.created_at < *oldest)
                && self.is_stale(&thread, &run).await?
            {
                stale = Some((run.order.created_at, thread));
            }
        }
        match stale {
            Some((_, thread)) if !is_busy => self.start_run(&thread).await.map(drop),
            _ => Ok(()),
        }
    }
}
