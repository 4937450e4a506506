//! Works out what landing some changes on a tip would mean: their commits, the verdict, and what the policy says.
//!
//! It changes neither a run nor the user's repository.

use std::collections::BTreeMap;

use ostler_core::policy::{Facts, Flakes, Method, Policy, Requirement};
use ostler_core::proposal::Placed;
use ostler_core::run::Unmet;
use ostler_core::text;
use ostler_core::verdict::{CheckStatus, Outcome, Verdict};
use ostler_git::{Commit, CommitSettings, History, Merge};
use ostler_verify::Request;

use super::Change;
use crate::config::Config;
use crate::context::Context;
use crate::{Problem, ProblemKind, Result};

/// How many of a check's passes its flake rate is taken over.
const PASSES_COUNTED: u32 = 50;

pub(super) struct Plan {
    /// One for each change, or none where a batch does not pass.
    pub entries: Vec<Planned>,
    /// The verdict, if checks were run for it.
    pub checked: Option<Verdict>,
    pub method: Method,
}

pub(super) struct Planned {
    pub verdict: Option<Verdict>,
    pub placed: Option<Placed>,
    /// Newest first, each with the message that the hooks left it.
    commits: Vec<(Commit, String)>,
    pub unmet: Vec<Unmet>,
}

pub(super) struct Rules {
    pub policy: Policy,
    settings: CommitSettings,
}

impl Rules {
    /// The files are read afresh each time.
    pub async fn at(context: &Context, tip: &str) -> Result<Self> {
        let (verifier, file) = (&context.verifier, &context.launch.site.config_file);
        let (project, settings) = tokio::join!(verifier.project(tip), verifier.repo.commit_settings());
        Ok(Self { policy: Config::load(file)?.policy(file)?.union(project?.land), settings: settings? })
    }

    /// With the floor of its organisation, for a pull request of a server's.
    pub async fn of(change: &Change, tip: &str) -> Result<Self> {
        let rules = Self::at(&change.context, tip).await?;
        Ok(Self { policy: rules.policy.union(change.driver.engine.floor_for(&change.run)?), ..rules })
    }

    pub fn signs(&self) -> bool {
        self.settings.signs || self.settings.has_key && self.policy.requires(Requirement::SignedCommits)
    }

    fn method(&self) -> Method {
        self.policy.method.unwrap_or_default()
    }

    /// Writes the commits with their final messages, signed if they are to be. Gives their new ids, or why signing failed.
    pub async fn write(
        &self,
        context: &Context,
        commits: Vec<(Commit, String)>,
    ) -> Result<std::result::Result<BTreeMap<String, String>, String>> {
        let (verifier, (commits, messages)): (_, (Vec<_>, _)) = (&context.verifier, commits.into_iter().unzip());
        match verifier
            .mirror
            .rewrite(&commits, messages, self.signs().then_some((&verifier.repo, &verifier.identity)))
            .await
        {
            Err(ostler_git::Error::Failed { stderr, .. }) if self.signs() => {
                // Git's words name a temporary file.
                Ok(Err(format!("the commits could not be signed: {}", stderr.lines().next().unwrap_or_default())))
            }
            ids => Ok(Ok(ids?)),
        }
    }

    /// The words of the hook that refuses the change from one commit to another, if one does.
    async fn hook_refusal(
        &self,
        context: &Context,
        tip: &str,
        change: (&str, &str),
        messages: &mut [&mut String],
    ) -> Result<Option<String>> {
        let verifier = &context.verifier;
        match self.policy.hooks {
            Some(false) => Ok(None),
            _ => {
                Ok(Box::pin(verifier.run_hooks(&verifier.project(tip).await?, &self.settings.hooks, change, messages))
                    .await?)
            }
        }
    }

    /// The commits from `onto` to `commit` with their messages, or the words of the hook that refuses them.
    pub async fn through_hooks(
        &self,
        context: &Context,
        tip: &str,
        placed: &Placed,
    ) -> Result<std::result::Result<Vec<(Commit, String)>, String>> {
        let (verifier, Placed { onto, commit }) = (&context.verifier, placed);
        let commits = History::Copy(&verifier.mirror).commits(&[commit, &format!("^{onto}")]).await?;
        let mut messages: Vec<String> = commits.iter().map(|commit| commit.message.clone()).collect();
        // A merge's message is not its author's own.
        let written = commits.iter().zip(&mut messages).filter(|(commit, _)| commit.parents.len() < 2);
        let refusal = self
            .hook_refusal(context, tip, (onto, commit), &mut Vec::from_iter(written.map(|(_, message)| message)))
            .await?;
        Ok(refusal.map_or_else(|| Ok(commits.into_iter().zip(messages).collect()), Err))
    }
}

/// One change is verified in full. Several are verified together, as the tree that they make.
pub(super) async fn make(changes: &[Change], tip: &str) -> Result<Plan> {
    let refused = |unmet| Planned { verdict: None, placed: None, commits: Vec::new(), unmet: vec![unmet] };
    let rules = match Rules::of(&changes[0], tip).await {
        Err(Problem { kind: ProblemKind::Usage, message, .. }) => {
            let unmet = |change: &Change| {
                Unmet::new("policy", &*message, "Nothing lands until that is put right.", change.again())
            };
            return Ok(Plan {
                entries: changes.iter().map(unmet).map(refused).collect(),
                checked: None,
                method: Method::Merge,
            });
        }
        rules => rules?,
    };
    let (verdicts, places, checked) = match changes {
        [change] => {
            let verdict = change.driver.verify_on(&change.context, &change.run, tip).await?;
            let merged = verdict.merged.as_ref().filter(|_| verdict.outcome == Outcome::Verified);
            let placed = futures_util::future::OptionFuture::from(
                merged.map(|merged| change.shape(&rules, change.method(&rules), tip, (tip, merged))),
            )
            .await;
            let checked = Some(verdict.clone()).filter(|verdict| change.run.verdict.as_ref() != Some(verdict));
            (vec![verdict], vec![placed.transpose()?], checked)
        }
        _ => {
            let Some(places) = stack(changes, &rules, tip).await? else {
                return Ok(Plan { entries: Vec::new(), checked: None, method: Method::Merge });
            };
            let together = verify_together(&changes[0], tip, &places[places.len() - 1].commit).await?;
            if together.outcome != Outcome::Verified {
                return Ok(Plan { entries: Vec::new(), checked: Some(together), method: Method::Merge });
            }
            let verdicts = changes.iter().map(|change| change.share_of(&together, changes)).collect();
            (verdicts, places.into_iter().map(Some).collect(), Some(together))
        }
    };
    let judged = changes
        .iter()
        .zip(verdicts)
        .zip(places)
        .map(|((change, verdict), placed)| change.judge(&rules, tip, verdict, placed));
    let mut entries = futures_util::future::try_join_all(judged).await?;
    if entries.iter().all(|planned| planned.unmet.is_empty()) {
        let commits = entries.iter_mut().rev().flat_map(|planned| std::mem::take(&mut planned.commits)).collect();
        let ids = rules.write(&changes[0].context, commits).await?;
        for (change, planned) in changes.iter().zip(&mut entries) {
            match (&ids, &mut planned.placed) {
                (Ok(ids), Some(Placed { onto, commit })) => {
                    [onto, commit].into_iter().for_each(|id| *id = ids.get(id).unwrap_or(id).clone())
                }
                (Err(words), _) => planned.unmet.push(Unmet::new(
                    "signed_commits",
                    words,
                    "See to your signing key, and land again.",
                    change.again(),
                )),
                _ => {}
            }
        }
    }
    Ok(Plan { entries, checked, method: rules.method() })
}

/// Each change on top of the one before. `None` if one conflicts.
async fn stack(changes: &[Change], rules: &Rules, tip: &str) -> Result<Option<Vec<Placed>>> {
    let mut places: Vec<Placed> = Vec::new();
    for change in changes {
        let (onto, run) = (places.last().map_or(tip, |placed| &placed.commit), &change.run);
        let merge =
            change.context.verifier.bring_onto(onto, &run.order.base, &run.work.head, &run.merge_message()).await?;
        let Merge::Clean { commit } = merge else { return Ok(None) };
        places.push(change.shape(rules, change.method(rules), tip, (onto, &commit)).await?);
    }
    Ok(Some(places))
}

async fn verify_together(lead: &Change, tip: &str, head: &str) -> Result<Verdict> {
    let known_failures = &lead.driver.engine.store.known_failures(&lead.run.order.repo)?;
    let request = Request {
        base: tip,
        origin: tip,
        start: tip,
        head,
        merge_message: "",
        oracle: None,
        holdout: None,
        scope: &[],
        exception: None,
        plan: None,
        known_failures,
    };
    lead.driver.engine.judge(&lead.context, &lead.run.order.id, &request).await
}

impl Change {
    /// Whether a batch's verdict would stand for its own: nothing but the base's checks and tests judge it.
    pub(super) fn fits_a_batch(&self) -> bool {
        let run = &self.run;
        run.verdict.as_ref().is_some_and(|verdict| verdict.outcome == Outcome::Verified)
            && run.exception.is_none()
            && run.order.start == run.order.base
            && run.oracle.as_ref().is_none_or(|oracle| !oracle.approved_by_person)
            && self.context.launch.site.holdout.is_none()
    }

    fn method(&self, rules: &Rules) -> Method {
        self.run.heard.merging.method.unwrap_or(rules.method())
    }

    fn share_of(&self, together: &Verdict, batch: &[Change]) -> Verdict {
        let own = self.run.verdict.as_ref().unwrap_or(together);
        Verdict {
            head: self.run.work.head.clone(),
            patch: own.patch.clone(),
            batch: batch.iter().map(|other| other.run.order.id.clone()).filter(|id| *id != self.run.order.id).collect(),
            red_green: own.red_green.iter().filter(|test| together.red_green.contains(test)).cloned().collect(),
            notes: own.notes.clone(),
            ..together.clone()
        }
    }

    /// The commits that `method` makes of `merged`. The last has its very tree.
    pub(super) async fn shape(
        &self,
        rules: &Rules,
        mut method: Method,
        tip: &str,
        (onto, merged): (&str, &str),
    ) -> Result<Placed> {
        let (run, verifier) = (&self.run, &self.context.verifier);
        let (mirror, placed) = (&verifier.mirror, |commit: String| Ok(Placed { onto: onto.into(), commit }));
        let mut own = History::Copy(mirror).commits(&[merged, &format!("^{onto}")]).await?;
        let Some(Commit { tree, .. }) = own.first().cloned() else { return placed(merged.into()) };
        let is_linear = own.extract_if(.., |commit| commit.parents.len() != 1).count() == 0;
        // What the hook refuses must not reach the history, even where a later commit has put it right.
        for commit in own.iter().filter(|_| own.len() > 1 && run.order.proposed_by.is_none()) {
            if method != Method::Squash
                && rules.hook_refusal(&self.context, tip, (&commit.parents[0], &commit.id), &mut []).await?.is_some()
            {
                method = Method::Squash;
            }
        }
        let asked = run.heard.merging.message.as_ref().map(|message| run.stamp(message));
        if let Some(message) = asked.as_ref().filter(|_| method == Method::Merge && merged != run.work.head) {
            return placed(mirror.commit(&tree, &[onto, &run.work.head], message, &verifier.identity).await?);
        }
        if method == Method::Merge || is_linear && (method == Method::Rebase || own.len() == 1 && asked.is_none()) {
            return placed(merged.into());
        }
        // Commits that do not apply one by one are squashed.
        if method == Method::Rebase
            && let Some(commit) = mirror.rebase(&own, onto, &verifier.identity).await?
            && mirror.tree_of(&commit).await? == tree
        {
            return placed(commit);
        }
        let subjects: String = own.iter().rev().map(|commit| format!("\n- {}", commit.subject())).collect();
        let message = match &own[..] {
            [only] => only.message.clone(),
            _ => run.stamp(&format!("{}\n{subjects}", text::subject(&run.order.title).unwrap_or_default())),
        };
        // On a server, the squash is still its author's.
        let author = own
            .last()
            .filter(|_| run.order.hosted.is_some())
            .map(Commit::author)
            .filter(|author| !author.name.is_empty());
        placed(
            mirror
                .commit(&tree, &[onto], &asked.unwrap_or(message), author.as_ref().unwrap_or(&verifier.identity))
                .await?,
        )
    }

    /// What the policy says to this verdict.
    pub(super) fn unmet(&self, rules: &Rules, verdict: &Verdict, denied: &[String]) -> Result<Vec<Unmet>> {
        let run = &self.run;
        let mut flakes = Vec::new();
        for check in
            verdict.checks.iter().filter(|check| matches!(check.status, CheckStatus::Passed | CheckStatus::Flaky))
        {
            let tree = verdict.tree.as_deref().unwrap_or_default();
            let (flaky, of) =
                self.driver.engine.store.flakes(&run.order.repo, &check.name, tree, PASSES_COUNTED - 1)?;
            flakes.push(Flakes {
                check: check.name.clone(),
                flaky: flaky + u32::from(check.status == CheckStatus::Flaky),
                of: of + 1,
            });
        }
        Ok(rules.policy.unmet(&Facts {
            run,
            verdict,
            flakes: &flakes,
            can_sign: run.pull.as_ref().map_or(rules.signs(), |pull| pull.is_signed),
            denied,
        }))
    }

    async fn judge(&self, rules: &Rules, tip: &str, verdict: Verdict, placed: Option<Placed>) -> Result<Planned> {
        let (run, verifier) = (&self.run, &self.context.verifier);
        let (mut denied, mut hooked) = (Vec::new(), Ok(Vec::new()));
        if let Some(placed) = &placed {
            denied = verifier
                .denied_dependencies(&verifier.project(tip).await?, &rules.policy, (&placed.onto, &placed.commit))
                .await?;
            // A pull request's commits went through the hooks when they were pushed.
            if run.pull.is_none() {
                hooked = rules.through_hooks(&self.context, tip, placed).await?;
            }
        }
        let mut unmet = self.unmet(rules, &verdict, &denied)?;
        let commits = hooked.unwrap_or_else(|words| {
            let remedy = match run.order.reverts {
                Some(_) => "`undo -m` sets the revert's subject. If the hook cannot work in a sandbox, set `hooks = false` under [land].",
                None => "Have that put right. If the hook cannot work in a sandbox, set `hooks = false` under [land].",
            };
            unmet.push(Unmet::new(
                "hooks",
                words,
                remedy,
                Some(format!("ostler revise {}", run.order.id)).filter(|_| run.has_attempt_left()),
            ));
            Vec::new()
        });
        Ok(Planned { verdict: Some(verdict), placed, commits, unmet })
    }
}
