//! Lands a verified change on its base branch. What lands is the very tree that passed.

use ostler_core::name_of;
use ostler_core::run::{Run, Unmet};
use ostler_core::text;
use ostler_core::verdict::{Outcome, Verdict};
use ostler_git::Blocked;
use ostler_verify::Requirement;

use crate::context::Context;
use crate::driver::Driver;
use crate::{Problem, Result};

/// A branch that moves this often between a check and its landing will not hold still.
const TRIES_MAX: usize = 5;

pub(crate) type Landed = std::result::Result<String, Vec<Unmet>>;

impl Driver {
    /// Safe to repeat: a change that the branch already holds counts as landed.
    pub(crate) async fn land(&self, context: &Context) -> Result<(Option<Verdict>, Landed)> {
        let (run, verifier) = (self.run(), &context.verifier);
        let (order, mirror) = (&run.order, &verifier.mirror);
        let _turn = verifier.shared.turn_at(mirror.root().join("land").join(&order.base_branch)).await;
        if verifier.repo.branch_tip(&run.branch()).await?.is_some_and(|tip| tip != run.work.head) {
            let problem = format!("{} has commits that were not verified", run.branch());
            let command = Some(format!("ostler check {}", run.branch()));
            return Ok((
                None,
                Err(vec![unmet("verified_branch", problem, "Check the branch, and merge it yourself.", command)]),
            ));
        }
        let absorbed = mirror.changes(&order.base, &order.start).await?;
        for _ in 0..TRIES_MAX {
            let tip = context.base_tip(&order.base_branch).await?;
            if tip != order.base && mirror.descends_from(&tip, &run.work.head).await? {
                return Ok((None, Ok(mirror.commit_that_brought(&run.work.head, &tip).await?)));
            }
            if let Some(merged) = run.verdict.as_ref().and_then(|verdict| verdict.merged.clone())
                && tip != order.base
                && mirror.descends_from(&tip, &merged).await?
            {
                return Ok((None, Ok(merged)));
            }
            let verdict = self.verify_on(context, &run, &tip).await?;
            let requirements = verifier.project(&tip).await.map(|project| project.land_requires).unwrap_or_default();
            let refusals = refusals(&run, &verdict, &requirements);
            let Some(merged) = verdict.merged.clone().filter(|_| refusals.is_empty()) else {
                return Ok((Some(verdict), Err(refusals)));
            };
            if merged != run.work.head {
                self.attest(context, &run, &verdict, &merged).await?;
            }
            let again = Some(format!("ostler land {}", order.id));
            let refusal = match verifier.repo.advance(mirror, &order.base_branch, (&tip, &merged), &absorbed).await? {
                Ok(()) => return Ok((Some(verdict), Ok(merged))),
                Err(Blocked::Moved) => continue,
                Err(Blocked::Overlap(paths)) => {
                    let paths: Vec<_> = paths.iter().map(|path| text::plain(&path.to_string_lossy())).collect();
                    let problem =
                        format!("landing would overwrite your uncommitted work in {}", text::some_of(&paths, 10));
                    unmet("no_overlap", problem, "Commit, stash or move that work, and land again.", again)
                }
                Err(Blocked::Busy(_)) => {
                    let problem = format!("a merge or a rebase is under way on {}", order.base_branch);
                    unmet("branch_idle", problem, "Finish or abort it, and land again.", again)
                }
            };
            return Ok((Some(verdict), Err(vec![refusal])));
        }
        Err(Problem::refused(format!("{} kept moving while the change was verified", order.base_branch)))
    }
}

pub(crate) fn unmet(requirement: &str, problem: String, remedy: &str, command: Option<String>) -> Unmet {
    Unmet { requirement: requirement.into(), problem, remedy: remedy.into(), command }
}

fn refusals(run: &Run, verdict: &Verdict, requirements: &[Requirement]) -> Vec<Unmet> {
    let (branch, again) = (&run.order.base_branch, "Start a new run from the current base.");
    let mut refusals = match verdict.outcome {
        Outcome::Verified => Vec::new(),
        Outcome::NoChange => {
            vec![unmet("has_change", format!("{branch} already has the same change"), "Nothing is left to do.", None)]
        }
        outcome => {
            let problem =
                format!("on the current {branch}, the verdict is {}\n{}", name_of(outcome), verdict.summary());
            vec![unmet(
                if outcome == Outcome::MergeConflict { "mergeable" } else { "checks_green" },
                problem,
                again,
                None,
            )]
        }
    };
    if requirements.contains(&Requirement::RedGreen) && verdict.red_green.is_empty() {
        refusals.push(unmet(
            "red_green",
            "no test fails without the change and passes with it".into(),
            "Run the task again, and ask for such a test.",
            None,
        ));
    }
    if requirements.contains(&Requirement::Reviewed) && run.reviewed.as_ref() != Some(&run.work.head) {
        refusals.push(unmet(
            "reviewed",
            "no reviewer has passed the change".into(),
            "Run the task again without --quick.",
            None,
        ));
    }
    refusals
}
