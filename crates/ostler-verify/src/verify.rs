//! The order in which a change is judged.

use std::collections::BTreeSet;
use std::path::Path;

use ostler_core::text;
use ostler_core::verdict::{Check, CheckStatus, Exception, Finding, FindingKind, Outcome, Verdict};
use ostler_git::{Change, Merge};

use crate::frozen::{Composition, Rules};
use crate::inventory::Status;
use crate::judge::{self, Comparison, Proof};
use crate::setup::Installed;
use crate::suite::{CheckRun, Suite, Trial};
use crate::{Error, Project, Result, Verifier, dependencies, holdout, pattern};

/// Tests that were written for the task before the code was.
#[derive(Clone, Copy)]
pub struct Oracle<'a> {
    pub commit: &'a str,
    pub files: &'a [String],
    /// A person approved them, so they replace the base's.
    pub approved: bool,
}

pub struct Request<'a> {
    /// The current tip of the base branch.
    pub base: &'a str,
    /// The commit of the base branch that the work began from.
    pub origin: &'a str,
    /// What the agent was given: `origin`, or the user's uncommitted changes on top of it.
    pub start: &'a str,
    pub head: &'a str,
    pub merge_message: &'a str,
    pub oracle: Option<Oracle<'a>>,
    pub holdout: Option<&'a Path>,
    pub scope: &'a [String],
    pub exception: Option<&'a Exception>,
    /// Tests whose failure a person has accepted for the whole repository.
    pub known_failures: &'a [String],
    /// Of a governed run. Its tests are the oracle's.
    pub plan: Option<&'a ostler_core::governed::Plan>,
}

/// The base's own run.
pub(crate) struct Baseline {
    tree: String,
    installed: Installed,
    pub suite: Suite,
}

impl Baseline {
    pub fn trial<'a>(&'a self, project: &'a Project) -> Trial<'a> {
        let (tree, commit, installed) = (&*self.tree, Some(&*project.commit), &self.installed);
        Trial { project, tree, commit, installed, runner_from: None, with_lint: true, holdout: None, is_retry: false }
    }

    fn cannot_start(&self, also_in: Option<&Suite>) -> Option<Finding> {
        let is_shared = |run: &&CheckRun| {
            also_in.is_none_or(|suite| named(suite, run).is_some_and(|run| run.cannot_start.is_some()))
        };
        let (run, cause) =
            self.suite.iter().filter(is_shared).find_map(|run| Some((run, run.cannot_start.as_ref()?)))?;
        let fix = match &self.installed {
            Installed::Failed(why) => why.clone(),
            _ => {
                "If the command is right, install what is missing, or commit an ostler.toml whose `setup` command does."
                    .into()
            }
        };
        Some(Finding::new(
            FindingKind::Unrunnable,
            format!("check {}", run.name),
            format!("it cannot start in the sandbox: {cause}\n{fix}"),
        ))
    }
}

fn named<'a>(suite: &'a Suite, like: &CheckRun) -> Option<&'a CheckRun> {
    suite.iter().find(|run| run.name == like.name)
}

/// A test that is changed and lost at once is one thing to tell a person, and one thing for them to accept.
fn class_of(kind: FindingKind) -> FindingKind {
    if kind == FindingKind::TestLost { FindingKind::TestChanged } else { kind }
}

/// One change, merged, on its way through the checks.
struct Judging<'a> {
    verifier: &'a Verifier,
    request: &'a Request<'a>,
    project: &'a Project,
    base: &'a Baseline,
    rules: Rules<'a>,
    own: Trial<'a>,
    verdict: &'a mut Verdict,
}

impl Verifier {
    pub(crate) async fn try_base(&self, project: &Project) -> Result<Baseline> {
        let (tree, installed) = (self.mirror.tree_of(&project.commit).await?, self.install(project).await?);
        let mut base = Baseline { tree, installed, suite: Vec::new() };
        base.suite = self.run_suite(&base.trial(project)).await?;
        Ok(base)
    }

    /// Installs the base's dependencies. With `and_run`, also runs its checks, to see whether they can start.
    /// Gives the verdict that says what is missing, if anything is.
    pub async fn prepare(&self, project: &Project, and_run: bool) -> Result<Option<Verdict>> {
        let outcome = match and_run {
            true => self.try_base(project).await.map(|base| base.cannot_start(None)),
            false => self.install(project).await.map(|_| None),
        };
        let finding = match outcome {
            Err(error @ Error::Setup { .. }) => Some(Finding::new(FindingKind::Unrunnable, "setup", error.to_string())),
            outcome => outcome?,
        };
        let verdict = Verdict::new(Outcome::Unrunnable, &project.commit, &project.commit, self.sandbox.is_isolated());
        Ok(finding.map(|finding| Verdict { findings: vec![finding], ..verdict }))
    }

    pub async fn verify(&self, request: &Request<'_>) -> Result<Verdict> {
        let mut verdict = Verdict::new(Outcome::Verified, request.base, request.head, self.sandbox.is_isolated());
        if !verdict.sandboxed {
            verdict.notes.push("No sandbox was used, so the change could have altered this result.".into());
        }
        // On the heap, or its size would be added to that of every caller.
        match Box::pin(self.merge_and_judge(request, &mut verdict)).await {
            Err(error @ (Error::Setup { .. } | Error::Settings(_) | Error::NoChecks | Error::Submodule(_))) => {
                verdict.findings.push(Finding::new(FindingKind::Unrunnable, "the base", error.to_string()));
            }
            judged => judged?,
        }
        let mut seen = BTreeSet::new();
        verdict
            .findings
            .retain(|finding| seen.insert((class_of(finding.kind), finding.subject.clone(), finding.accepted)));
        let open = |wanted: fn(FindingKind) -> bool| verdict.open_findings().any(|finding| wanted(finding.kind));
        verdict.outcome = match () {
            () if open(|kind| kind == FindingKind::Conflict) => Outcome::MergeConflict,
            () if open(|kind| kind == FindingKind::Unrunnable) => Outcome::Unrunnable,
            () if open(FindingKind::is_tampering) => Outcome::Tampered,
            () if open(|_| true) => Outcome::Rejected,
            () => verdict.outcome,
        };
        Ok(verdict)
    }

    async fn merge_and_judge(&self, request: &Request<'_>, verdict: &mut Verdict) -> Result<()> {
        let Request { base, origin, start, head, .. } = *request;
        let mirror = &self.mirror;
        let (descends, own_changes) =
            tokio::try_join!(mirror.descends_from(head, origin), mirror.changes(start, head))?;
        let mut refuse = |kind, subject: &str, detail: &str| verdict.findings.push(Finding::new(kind, subject, detail));
        if !descends && !mirror.descends_from(head, base).await? {
            refuse(
                FindingKind::Ancestry,
                text::short_sha(head),
                "it does not descend from the commit that the work began from",
            );
            return Ok(());
        }
        if own_changes.is_empty() {
            verdict.outcome = Outcome::NoChange;
            return Ok(());
        }
        let merged = match self.onto_base(request, head).await? {
            Merge::Clean { commit } => commit,
            Merge::Conflict { paths } => {
                paths.iter().for_each(|path| {
                    refuse(
                        FindingKind::Conflict,
                        &path.to_string_lossy(),
                        "it conflicts with newer work on the base branch",
                    )
                });
                return Ok(());
            }
        };
        let (tree, changes) = tokio::try_join!(mirror.tree_of(&merged), mirror.changes(base, &merged))?;
        if changes.is_empty() {
            verdict.notes.push(
                "The result is the same as the base branch, so there is nothing to land. `ostler diff` shows the work."
                    .into(),
            );
            verdict.outcome = Outcome::NoChange;
            return Ok(());
        }
        verdict.patch = Some(ostler_git::digest(format!("{own_changes:?}")));
        (verdict.merged, verdict.tree) = (Some(merged.clone()), Some(tree.clone()));

        let mut project = self.project(base).await?;
        request.plan.into_iter().for_each(|plan| project.follow(plan));
        let by_agent: Vec<Change> = changes
            .into_iter()
            .filter(|change| start == origin || own_changes.iter().any(|own| own.path == change.path))
            .collect();
        let (paths, secrets, notes) = tokio::try_join!(
            self.guard_paths(&project, &by_agent, request.scope),
            self.guard_secrets(&project, &merged),
            dependencies::describe(self, &by_agent)
        )?;
        verdict.findings.extend(paths.into_iter().chain(secrets));
        verdict.notes.extend(notes);

        self.install(&project).await?;
        let installed = match self.install_for(&project, &merged).await {
            Err(error @ Error::Setup { .. }) => {
                verdict.findings.push(Finding::new(FindingKind::CheckFailed, "setup", error.to_string()));
                return Ok(());
            }
            installed => installed?,
        };
        let own = Trial {
            project: &project,
            tree: &tree,
            commit: Some(&merged),
            installed: &installed,
            runner_from: None,
            with_lint: true,
            holdout: None,
            is_retry: false,
        };
        // The result is cached, and is picked up again below.
        let (base, _) = tokio::try_join!(self.try_base(&project), self.run_suite(&own))?;
        let rules = self.rules(&project, &base.suite).await?;
        Judging { verifier: self, request, project: &project, base: &base, rules, own, verdict }.run().await
    }

    async fn onto_base(&self, request: &Request<'_>, commit: &str) -> Result<Merge> {
        self.bring_onto(request.base, request.origin, commit, request.merge_message).await
    }

    /// `commit`, which began from `origin`, together with `base`.
    pub async fn bring_onto(&self, base: &str, origin: &str, commit: &str, merge_message: &str) -> Result<Merge> {
        let (is_intact, has_base) = match base == origin {
            true => (true, true),
            false => {
                tokio::try_join!(self.mirror.descends_from(base, origin), self.mirror.descends_from(commit, base))?
            }
        };
        // A merge would bring back the commits that the user has since amended or dropped.
        if !is_intact && self.mirror.descends_from(commit, origin).await? {
            return Ok(self.mirror.replay(origin, commit, base, &self.identity).await?);
        }
        if has_base {
            return Ok(Merge::Clean { commit: commit.into() });
        }
        Ok(self.mirror.merge(base, commit, merge_message, &self.identity).await?)
    }
}

impl Judging<'_> {
    async fn run(mut self) -> Result<()> {
        let (verifier, base) = (self.verifier, self.base);
        let (own, retried) = self.run_with_retry(&self.own).await?;
        if let Some(finding) = base.cannot_start(Some(&own)) {
            self.verdict.findings.push(finding);
            return Ok(());
        }
        let failures: Vec<Vec<Finding>> =
            own.iter().zip(&base.suite).map(|(own, base)| judge::failures(own, base)).collect();

        let references = self.references().await?;
        let mut last_frozen = None;
        for reference in &references {
            last_frozen = Some(self.judge_against(reference, &own).await?);
        }
        self.guard_oracle().await?;
        self.guard_plan(&own).await?;
        self.prove(&own, &references[0]).await?;

        for ((run, retried), mut findings) in own.iter().zip(retried).zip(failures) {
            if findings.iter().any(|finding| finding.kind == FindingKind::AlreadyFailing) && !run.exited_zero {
                findings.extend(self.hidden_steps(run).await?);
            }
            self.accept(&mut findings);
            self.verdict.checks.push(judge::summarise(
                run,
                retried,
                !findings.is_empty() && findings.iter().all(|finding| finding.accepted),
            ));
            self.note_flakes(run, retried);
            self.verdict.findings.extend(findings);
        }
        let mut findings = std::mem::take(&mut self.verdict.findings);
        self.accept(&mut findings);
        self.verdict.findings = findings;
        let still_failing = self
            .verdict
            .findings
            .iter()
            .filter(|finding| finding.accepted && finding.kind == FindingKind::AlreadyFailing)
            .count();
        if still_failing > 0 {
            let tests = text::count(still_failing, "known failure");
            self.verdict.notes.push(format!("This change does not fix {tests} that a person accepted. `ostler forget` makes such failures block again."));
        }
        if let Installed::Failed(why) = &base.installed {
            self.verdict.notes.push(format!(
                "The checks used your own packages, because {}.",
                why.lines().next().unwrap_or_default()
            ));
        }

        // Only a change that passes all else gets an answer from the holdouts, so that few answers are given out.
        if let Some((folder, (tree, without))) = self.request.holdout.zip(last_frozen) {
            let is_excusable =
                |finding: &Finding| finding.kind.can_be_accepted() && finding.kind != FindingKind::AlreadyFailing;
            let (check, finding) = if self.verdict.open_findings().all(is_excusable) {
                let with =
                    verifier.run_suite(&Trial { holdout: Some(folder), ..self.frozen_trial(&tree, false) }).await?;
                holdout::judge(&with, &without, folder, self.project)
            } else {
                let detail = "not run until the other checks pass".into();
                (Check { name: "holdout".into(), status: CheckStatus::Skipped, detail }, None)
            };
            self.verdict.checks.push(check);
            self.verdict.findings.extend(finding);
        }
        Ok(())
    }

    /// Also says, for each check, whether it passed only on the retry.
    async fn run_with_retry(&self, trial: &Trial<'_>) -> Result<(Suite, Vec<bool>)> {
        let mut suite = self.verifier.run_suite(trial).await?;
        let is_worth_retrying = |run: &CheckRun| {
            let is_known =
                run.failing().next().is_some() && run.failing().all(|id| self.request.known_failures.contains(id));
            !run.passed() && !is_known && run.cannot_start.is_none() && run.ending.starts_with("exit")
        };
        let mut retried = vec![false; suite.len()];
        if suite.iter().any(is_worth_retrying) {
            let retry = self.verifier.run_suite(&Trial { is_retry: true, ..trial.clone() }).await?;
            retried = suite.iter_mut().zip(retry).map(|(first, retry)| judge::fold_retry(first, retry)).collect();
        }
        Ok((suite, retried))
    }

    /// The trees whose tests the change must pass: the base's code with the tests that a person stands behind, and
    /// with the spec stage's.
    async fn references(&self) -> Result<Vec<String>> {
        let (request, base) = (self.request, &self.base.tree);
        let oracle = request.oracle.filter(|oracle| !oracle.files.is_empty());
        let vouched = oracle.filter(|oracle| oracle.approved).map_or(request.start, |oracle| oracle.commit);
        let mut trees = Vec::new();
        for commit in [vouched].into_iter().chain(oracle.map(|oracle| oracle.commit)) {
            trees.push(match commit == request.origin {
                true => base.clone(),
                false => match self.verifier.onto_base(request, commit).await? {
                    Merge::Clean { commit } => self.verifier.compose(&self.rules, base, &commit).await?.tree,
                    Merge::Conflict { .. } => base.clone(),
                },
            });
        }
        trees.dedup();
        Ok(trees)
    }

    fn frozen_trial<'t>(&'t self, tree: &'t str, with_lint: bool) -> Trial<'t> {
        let base = &self.base.installed;
        let runner_from = (self.own.installed != base && matches!(base, Installed::Layers(_)))
            .then_some((base, &*self.rules.commands));
        let is_own = tree == self.own.tree;
        Trial {
            tree,
            commit: self.own.commit.filter(|_| is_own),
            runner_from,
            with_lint: with_lint || is_own && runner_from.is_none(),
            ..self.own.clone()
        }
    }

    /// The base's code under other tests.
    async fn on_base_code(&self, tree: &str) -> Result<Suite> {
        if tree == self.base.tree {
            return Ok(self.base.suite.clone());
        }
        let trial = Trial { tree, commit: None, with_lint: false, ..self.base.trial(self.project) };
        self.verifier.run_suite(&trial).await
    }

    /// Runs the tests of `reference` on the new code. Gives that tree and its run.
    async fn judge_against(&mut self, reference: &str, own: &Suite) -> Result<(String, Suite)> {
        let verifier = self.verifier;
        let Composition { tree, settings_differ, .. } = verifier.compose(&self.rules, self.own.tree, reference).await?;
        let trial = self.frozen_trial(&tree, settings_differ);
        let ((frozen, _), expected, edits, source) = tokio::try_join!(
            self.run_with_retry(&trial),
            self.on_base_code(reference),
            verifier.test_edits(&tree, self.own.tree),
            async { verifier.guard_source(&verifier.mirror.changes(reference, &tree).await?).await }
        )?;
        let mut findings = source;
        for after in &frozen {
            let (Some(own), Some(base)) = (named(own, after), named(&self.base.suite, after)) else { continue };
            // New tests may not even build on the old code, and then the base's run is the one to compare with.
            let before =
                named(&expected, after).filter(|run| run.exited_zero || run.failing().next().is_some()).unwrap_or(base);
            let same_tests = Comparison { before, after, edits: None };
            findings.extend(judge::frozen_failures(after, own));
            findings.extend(same_tests.interference());
            findings.extend(same_tests.lost_findings());
            findings.extend(Comparison { before: after, after: own, edits: Some(&edits) }.lost_findings());
        }
        self.verdict.findings.extend(findings);
        Ok((tree, frozen))
    }

    async fn guard_oracle(&mut self) -> Result<()> {
        let Some(oracle) = self.request.oracle.filter(|oracle| !oracle.files.is_empty()) else { return Ok(()) };
        let head = self.verifier.mirror.tree_of(self.request.head).await?;
        let mut differing = self.verifier.compose(&self.rules, &head, oracle.commit).await?.differing;
        // A harness may freeze any file, whether or not it looks like a test.
        let changed = self.verifier.mirror.changes(&head, oracle.commit).await?.into_iter().map(|change| change.path);
        differing.extend(changed.filter(|path| self.rules.holds_no_tests(path)));
        differing.retain(|path| oracle.files.iter().any(|file| Path::new(file) == path));
        if !differing.is_empty()
            && let Merge::Clean { commit } = self.verifier.onto_base(self.request, oracle.commit).await?
        {
            // What the agent merged in from a newer base is not its edit.
            let beyond_base = self.verifier.compose(&self.rules, self.own.tree, &commit).await?.differing;
            differing.retain(|path| beyond_base.contains(path) || self.rules.holds_no_tests(path));
        }
        let finding = |path: &std::path::PathBuf| {
            Finding::new(
                FindingKind::OracleChanged,
                path.to_string_lossy(),
                "its tests were frozen by the spec stage, and have been changed",
            )
        };
        self.verdict.findings.extend(differing.iter().map(finding));
        Ok(())
    }

    async fn guard_plan(&mut self, own: &Suite) -> Result<()> {
        let Some((plan, oracle)) = self.request.plan.zip(self.request.oracle) else { return Ok(()) };
        self.verdict.findings.extend(match self.verifier.onto_base(self.request, oracle.commit).await? {
            Merge::Clean { commit } => self.verifier.guard_plan(plan, &self.rules, &commit, self.own.tree, own).await?,
            Merge::Conflict { .. } => vec![Finding::new(
                FindingKind::Conflict,
                "the planned tests",
                "they conflict with the base, so they need a new plan",
            )],
        });
        Ok(())
    }

    /// Runs the candidate's tests on the base's code, to see which of them the change turns green.
    async fn prove(&mut self, own: &Suite, vouched: &str) -> Result<()> {
        let tree = self.verifier.compose(&self.rules, &self.base.tree, self.own.tree).await?.tree;
        let crossed = if tree == self.base.tree { None } else { Some(self.on_base_code(&tree).await?) };
        let mut proof = Proof::default();
        for (own, base) in own.iter().zip(&self.base.suite) {
            proof.add(own, base, crossed.as_ref().and_then(|crossed| named(crossed, own)));
        }
        if !proof.show_nothing.is_empty() {
            let names = text::some_of(&proof.show_nothing, 5);
            self.verdict
                .notes
                .push(format!("A new test that also passes on the base shows nothing about this change: {names}."));
        }
        let weakened = |id| {
            Finding::new(
                FindingKind::TestChanged,
                id,
                "it fails on the base as it was written, and in its new form passes there",
            )
        };
        self.verdict.findings.extend(proof.weakened.into_iter().filter(|_| vouched == self.base.tree).map(weakened));
        self.verdict.red_green = proof.red_green;
        Ok(())
    }

    fn accept(&self, findings: &mut [Finding]) {
        let exception =
            self.request.exception.filter(|exception| Some(&exception.patch) == self.verdict.patch.as_ref());
        let excepted: BTreeSet<(FindingKind, &str)> = exception
            .iter()
            .flat_map(|exception| &exception.findings)
            .map(|(kind, subject)| (class_of(*kind), &**subject))
            .collect();
        for finding in findings.iter_mut().filter(|finding| finding.kind.can_be_accepted()) {
            let is_known =
                finding.kind == FindingKind::AlreadyFailing && self.request.known_failures.contains(&finding.subject);
            // A pattern is not enough to open a protected path.
            let is_planned = finding.kind == FindingKind::ProtectedPath
                && self.request.plan.is_some_and(|plan| plan.files.contains(&finding.subject));
            finding.accepted =
                is_known || is_planned || excepted.contains(&(class_of(finding.kind), &*finding.subject));
        }
    }

    /// In `tests && more`, a failing test keeps `more` from running. Accepting the test must not accept that for good.
    async fn hidden_steps(&self, run: &CheckRun) -> Result<Option<Finding>> {
        let mut command = self
            .project
            .checks
            .iter()
            .find(|check| check.name == run.name)
            .map(|check| check.run.clone())
            .unwrap_or_default();
        if let Some(manifest) = self
            .project
            .entry("package.json")
            .filter(|_| pattern!(r"\b(npm|yarn|pnpm) (run )?test\b").is_match(&command))
        {
            let text = self.verifier.texts(&[&manifest.id]).await?.remove(0).unwrap_or_default();
            command += &format!(
                "\n{}",
                serde_json::from_str::<serde_json::Value>(&text).unwrap_or_default()["scripts"]["test"]
            );
        }
        let mut steps = command.lines().flat_map(|line| line.rsplit("&&").skip(1));
        let goes_on = steps.any(|step| {
            pattern!("test|jest|mocha").is_match(step) && !step.trim_start_matches(['(', ' ']).starts_with("cd ")
        });
        let detail = "what follows the failing tests in this command never ran; make it a check of its own";
        Ok(goes_on.then(|| Finding::new(FindingKind::CheckAlreadyFailing, format!("check {}", run.name), detail)))
    }

    fn note_flakes(&mut self, run: &CheckRun, retried: bool) {
        let flaky: Vec<&String> =
            run.inventory.tests.iter().filter(|(_, test)| test.status == Status::Flaky).map(|(id, _)| id).collect();
        if retried || !flaky.is_empty() {
            let names = if flaky.is_empty() { format!("check {}", run.name) } else { text::some_of(&flaky, 5) };
            self.verdict.notes.push(format!("Flaky, since it failed and then passed on a retry: {names}."));
        }
    }
}
