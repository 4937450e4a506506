//! The merge queue. Whoever has a branch's turn lands all that waits: together where it can, and by halves where
//! that fails.
//!
//! A run's own state says that it waits, so the queue is rebuilt after a crash.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use futures_util::future::try_join_all;
use ostler_core::policy::goes_back;
use ostler_core::run::{Landing, Unmet};
use ostler_core::supervisor::{Event, Input};
use ostler_core::verdict::Verdict;
use ostler_git::Blocked;

use super::plan::{self, Plan, Planned};
use super::{Change, Standing};
use crate::driver::Driver;
use crate::{Problem, Result, lock, now};

/// A branch that moves this often between a check and its landing will not hold still.
const TRIES_MAX: usize = 5;
/// One bad change in a larger batch would cost too many checks.
const BATCH_MAX: usize = 32;

#[derive(Default)]
pub(crate) struct Queues(Mutex<HashMap<PathBuf, Vec<Change>>>);

enum Fate {
    /// Each change has had its answer.
    Settled,
    /// Some change in the batch is at fault.
    Split,
    Moved,
}

impl Driver {
    /// Returns once the run has its answer.
    pub(crate) async fn land(self: &Arc<Self>) {
        let change = match Change::of(self).await {
            Ok(change) => change,
            Err(problem) => return self.not_landed(&problem),
        };
        let (queue, queues) = (change.queue(), &self.engine.queues.0);
        lock(queues).entry(queue.clone()).or_default().push(change);
        self.set_step(Some("waiting in the land queue".into()));
        let _turn = self.engine.shared.turn_at(queue.clone()).await;
        let mut waiting = lock(queues).remove(&queue).unwrap_or_default();
        while !waiting.is_empty() {
            let mut groups = vec![next_batch(&mut waiting).await];
            while let Some(mut group) = groups.pop() {
                match land_group(&mut group).await {
                    Ok(Fate::Settled) => {}
                    _ if group.len() > 1 => groups.extend([group.split_off(group.len() / 2), group]),
                    outcome => {
                        let problem = outcome.err().unwrap_or_else(|| {
                            Problem::refused("the branch kept moving while the change was verified")
                        });
                        group.iter().for_each(|change| change.driver.not_landed(&problem));
                    }
                }
            }
        }
    }

    fn not_landed(self: &Arc<Self>, problem: &Problem) {
        let again = Some(format!("ostler land {}", self.run().order.id));
        let unmet = Unmet::new("landing", &*problem.message, problem.hint.as_deref().unwrap_or("Land again."), again);
        self.tell(Input::Landed { verdict: None, result: Err(vec![unmet]) });
    }
}

/// The first change, and with it those that are checked alike and touch no file of each other's.
async fn next_batch(waiting: &mut Vec<Change>) -> Vec<Change> {
    let lead = waiting[0].clone();
    let manner = |change: &Change| {
        let (site, sandbox) = (&change.context.launch.site, &change.context.verifier.sandbox);
        format!(
            "{:?}",
            (
                &site.check,
                &site.config_file,
                &site.repo.worktree,
                &site.identity,
                sandbox.is_isolated(),
                sandbox.fingerprint()
            )
        )
    };
    let joins = |change: &Change| manner(change) == manner(&lead) && change.fits_a_batch() && change.run.pull.is_none();
    if waiting.len() == 1 || !joins(&lead) {
        return vec![waiting.remove(0)];
    }
    let paths_of = async |change: &Change| {
        let changes =
            change.context.verifier.mirror.changes(&change.run.order.start, &change.run.work.head).await.ok()?;
        Some(changes.into_iter().map(|change| change.path).collect::<BTreeSet<_>>())
    };
    let mut paths = futures_util::future::join_all(waiting.iter().map(paths_of)).await.into_iter();
    let (mut touched, mut count) = (BTreeSet::new(), 0);
    let takes = |change: &mut Change| {
        let own = paths.next().flatten().filter(|own| own.is_disjoint(&touched) && count < BATCH_MAX && joins(change));
        let is_taken = own.is_some() || count == 0;
        touched.extend(own.into_iter().flatten());
        count += usize::from(is_taken);
        is_taken
    };
    waiting.extract_if(.., takes).collect()
}

/// Leaves in `group` those that have had no answer.
async fn land_group(group: &mut Vec<Change>) -> Result<Fate> {
    for _ in 0..TRIES_MAX {
        try_join_all(group.iter().map(|change| change.driver.hear())).await?;
        group.iter_mut().for_each(|change| change.run = change.driver.run());
        group.retain(|change| change.run.landing == Landing::Pending);
        let Some(lead) = group.first_mut() else { return Ok(Fate::Settled) };
        if lead.run.pull.is_some() {
            return Box::pin(lead.land_on_forge()).await.map(|()| Fate::Settled);
        }
        let tip = lead.context.base_tip(&lead.run.order.base_branch).await?;
        let standings = try_join_all(group.iter().map(|change| change.standing(&tip))).await?;
        for (change, standing) in std::mem::take(group).into_iter().zip(standings) {
            match standing {
                Standing::Landed(commit) => finish(&[change], &[commit]).await,
                Standing::Refused(unmet) => change.refuse(None, vec![unmet]),
                Standing::Due => group.push(change),
            }
        }
        match if group.is_empty() { Fate::Settled } else { land_on(group, &tip).await? } {
            Fate::Moved => {}
            fate => return Ok(fate),
        }
    }
    Ok(Fate::Moved)
}

async fn land_on(group: &[Change], tip: &str) -> Result<Fate> {
    group.iter().for_each(|change| change.driver.set_step(Some("checking the merged tree".into())));
    let obstructed = futures_util::future::select_all(group.iter().map(|change| Box::pin(change.driver.obstructed())));
    let Plan { entries, checked, .. } = tokio::select! {
        plan = Box::pin(plan::make(group, tip)) => plan?,
        _ = obstructed => return Ok(Fate::Moved),
    };
    checked.map_or(Ok(()), |verdict| note_check(group, &verdict))?;
    if entries.is_empty() || entries.iter().any(|planned| !planned.unmet.is_empty()) {
        let ([change], Some(planned)) = (group, entries.into_iter().next()) else { return Ok(Fate::Split) };
        change.refuse(planned.verdict, planned.unmet);
        return Ok(Fate::Settled);
    }
    let (lead, verifier, mut landing) = (&group[0], &group[0].context.verifier, Vec::new());
    for (change, Planned { verdict, placed, .. }) in group.iter().zip(entries) {
        let (verdict, placed) =
            verdict.zip(placed).ok_or_else(|| Problem::internal("a change that passed has no commit"))?;
        landing.push(placed.commit.clone());
        change.driver.record_merge(&change.context, &placed).await?;
        change.driver.feed(Input::Placing { verdict: verdict.into(), placed })?;
    }
    let moving = match lead.run.order.hosted {
        Some(_) => Some(lead.driver.engine.let_refs_move().await?),
        None => None,
    };
    // An objection, or a stop, may have come while the checks ran.
    for change in group {
        if change.driver.hear().await? != change.run.heard {
            return Ok(Fate::Moved);
        }
    }
    let (branch, to) = (&lead.run.order.base_branch, &landing[landing.len() - 1]);
    let advanced = verifier.repo.advance(&verifier.mirror, branch, (tip, to), &lead.absorbed().await?).await?;
    drop(moving);
    match advanced {
        Ok(()) => finish(group, &landing).await,
        Err(Blocked::Moved) => return Ok(Fate::Moved),
        Err(_) if group.len() > 1 => return Ok(Fate::Split),
        Err(blocked) => lead.refuse(None, vec![lead.blocked(blocked)]),
    }
    Ok(Fate::Settled)
}

pub(super) fn note_check(group: &[Change], verdict: &Verdict) -> Result<()> {
    let runs = group.iter().map(|change| change.run.order.id.clone()).collect();
    let event = Event::QueueChecked { runs, outcome: verdict.outcome, tree: verdict.tree.clone() };
    group[0].driver.engine.store.log(None, "ostler", now(), event)?;
    group.iter().try_for_each(|change| change.driver.record_checks(&change.run, verdict))
}

/// The branch has moved, so nothing that fails from here on can make it otherwise.
pub(super) async fn finish(group: &[Change], commits: &[String]) {
    let sign_for = async |(change, commit): (&Change, &String)| {
        let run = change.driver.run();
        let (Some(verdict), Some(placed)) =
            (&run.verdict, run.placed.as_ref().filter(|placed| placed.commit == *commit))
        else {
            return Ok(None);
        };
        change.driver.statement(&change.context, &run, verdict, commit, Some(placed)).await.map(Some)
    };
    let filed = async {
        let statements: Vec<_> =
            try_join_all(group.iter().zip(commits).map(sign_for)).await?.into_iter().flatten().collect();
        group[0].driver.file(&group[0].context, &statements).await?;
        match (&statements[..], &group[0].run.pull) {
            ([statement], Some(_)) => {
                group[0].driver.forge(&group[0].context).await?.push_note(&group[0].context, statement).await
            }
            _ => Result::Ok(()),
        }
    };
    let failure = filed.await.err();
    for (change, commit) in group.iter().zip(commits) {
        failure.iter().for_each(|problem| {
            change.driver.tell(Input::Note(format!("The landing's statement could not be filed: {problem}")))
        });
        change.driver.tell(Input::Landed { verdict: None, result: Ok(commit.clone()) });
    }
}

impl Change {
    pub(super) fn queue(&self) -> PathBuf {
        self.context.verifier.mirror.root().join("land").join(&self.run.order.base_branch)
    }

    /// What a newer base has broken goes back to the agent.
    pub(super) fn refuse(&self, verdict: Option<Verdict>, mut unmet: Vec<Unmet>) {
        if let Some(verdict) = verdict.as_ref().filter(|verdict| goes_back(&self.run, verdict)) {
            let corrections = self.run.corrections_for(verdict);
            if let Err(problem) = self.driver.send_back(corrections, Default::default(), Vec::new()) {
                let command = Some(format!("ostler revise {}", self.run.order.id));
                unmet.push(Unmet::new(
                    "landing",
                    format!("it could not be sent back: {problem}"),
                    "Send it back yourself.",
                    command,
                ));
            }
        }
        self.driver.tell(Input::Landed { verdict: verdict.map(Box::new), result: Err(unmet) });
    }
}
