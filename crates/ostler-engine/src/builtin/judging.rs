//! A governed run after its author: seal, validate, review. Each result is kept, so no restart asks for a second opinion.

use std::path::Path;

use ostler_core::governed::{Assessment, Fact, Governance, Opinion, Role, Sealed, Stage as Step, Validation};
use ostler_core::name_of;
use ostler_core::run::Reason;
use ostler_core::verdict::CheckStatus;
use ostler_protocol::{Brief, Empty, ReviewFinding, method};

use super::review::Reading;
use super::stage::Stage;
use super::{Flow, Harness};
use crate::driver::Notice;

const CITATIONS_MAX: usize = 20;

impl Harness<'_> {
    pub(super) fn governance(&self) -> Governance {
        *self.office.run().governance.unwrap_or_default()
    }

    pub(super) async fn learn(&self, fact: Fact) -> Flow<()> {
        Ok(self.office.report(Notice::Governed(fact)).await?)
    }

    pub(super) fn last_session(&self, role: Role) -> String {
        self.governance().last_session(role).unwrap_or_default().into()
    }

    /// Stops a stepped run, unless this is the stage that it was let go on with.
    pub(super) async fn enter(&self, step: Step) -> Flow<()> {
        // The reply shows that all that was said before has been taken in.
        let _: Brief = self.peer.ask(method::BRIEF, Empty {}).await?;
        let Governance { is_stepped, allowed, plan, .. } = self.governance();
        if is_stepped && allowed != Some(step) {
            return Err(self.stop(Reason::Step, format!("the next stage is {}", name_of(step))));
        }
        match plan.filter(|_| matches!(step, Step::Author | Step::Validate)) {
            Some(plan) if Some(self.toolchain(&plan).await?) != plan.toolchain => Err(self.stop(
                Reason::ToolchainChanged,
                "the programs that the plan's commands name are not those that were authorised; restore them and resume, \
                 or start again from `ostler plan` without its `toolchain`"
                    .into(),
            )),
            _ => Ok(()),
        }
    }

    pub(super) async fn seal(&self) -> Flow<()> {
        if self.office.run().sealed().is_none() {
            self.enter(Step::Seal).await?;
            let commit = self.office.run().work.head;
            self.learn(Fact::Sealed { tree: self.context.verifier.mirror.tree_of(&commit).await?, commit }).await?;
        }
        if self.sealed()?.validation.is_none() { self.enter(Step::Validate).await } else { Ok(()) }
    }

    fn sealed(&self) -> Flow<Sealed> {
        Ok(self
            .office
            .run()
            .sealed()
            .cloned()
            .ok_or_else(|| crate::Problem::internal("the work changed after it was sealed"))?)
    }

    /// Whether every criterion passed.
    pub(super) async fn validate(&self) -> Flow<bool> {
        let sealed = &self.sealed()?;
        if sealed.validation.is_none() {
            let results = self.product(Stage::Validate, &[], |text| self.read_assessments(text, sealed)).await?;
            self.learn(Fact::Validated(Validation {
                session: self.last_session(Role::Validator),
                of: sealed.commit.clone(),
                results,
            }))
            .await?;
        }
        Ok(self.sealed()?.validation.is_some_and(|validation| validation.results.iter().all(|result| result.passed)))
    }

    /// The criteria that an answer fails stand, whatever else is wrong with it. Asking again would be a second opinion.
    async fn read_assessments(&self, text: String, sealed: &Sealed) -> Reading<Vec<Assessment>> {
        let fault = match self.read_every_result(&text, sealed).await? {
            Err(fault) => fault,
            results => return Ok(results),
        };
        let entries = serde_json::from_str::<Vec<serde_json::Value>>(&text).unwrap_or_default();
        let failure = |id: String| {
            let entry = entries.iter().find(|entry| entry["criterion"] == id && entry["passed"] == false)?;
            let note = self.one_line(entry["note"].as_str().unwrap_or_default());
            Some(Assessment { criterion: id, passed: false, evidence: Vec::new(), note })
        };
        let criteria = self.governance().plan.unwrap_or_default().criteria;
        let failures = Vec::from_iter(criteria.into_iter().filter_map(|criterion| failure(criterion.id)));
        Ok(if failures.is_empty() { Err(fault) } else { Ok(failures) })
    }

    async fn read_every_result(&self, text: &str, sealed: &Sealed) -> Reading<Vec<Assessment>> {
        let written = match serde_json::from_str::<Vec<Assessment>>(text) {
            Ok(written) => written,
            Err(error) => {
                return Ok(Err(format!(
                    "its results are not a JSON array of {{criterion, passed, evidence}}: {error}"
                )));
            }
        };
        let mut results = Vec::new();
        for criterion in self.governance().plan.unwrap_or_default().criteria {
            let [result] = Vec::from_iter(written.iter().filter(|result| result.criterion == criterion.id))[..] else {
                return Ok(Err(format!("it does not give exactly one result for criterion `{}`", criterion.id)));
            };
            let evidence =
                Vec::from_iter(result.evidence.iter().take(CITATIONS_MAX).map(|citation| self.one_line(citation)));
            if result.passed && evidence.is_empty() {
                return Ok(Err(format!("it passes criterion `{}` and cites no evidence", criterion.id)));
            }
            for citation in evidence.iter().filter(|_| result.passed) {
                if !self.is_evidence(citation, sealed).await? {
                    return Ok(Err(format!(
                        "it cites `{citation}`, which is no command that passed, no listed test and no line of the sealed tree"
                    )));
                }
            }
            results.push(Assessment { evidence, note: self.one_line(&result.note), ..result.clone() });
        }
        Ok(Ok(results))
    }

    async fn is_evidence(&self, citation: &str, sealed: &Sealed) -> Flow<bool> {
        let (Some(verdict), mirror) = (&sealed.verdict, &self.context.verifier.mirror) else { return Ok(false) };
        Ok(match citation.split_once(':') {
            Some(("command", name)) => verdict
                .checks
                .iter()
                .any(|check| check.name == name && !matches!(check.status, CheckStatus::Failed | CheckStatus::Skipped)),
            Some(("test", id)) => verdict.red_green.iter().any(|test| test == id),
            Some(("file", place)) => {
                let numbered = place.rsplit_once(':').and_then(|(path, line)| Some((path, line.parse().ok()?)));
                let ((path, line), files) = (numbered.unwrap_or((place, 1)), mirror.files(&sealed.commit).await?);
                let blobs = mirror.read(&Vec::from_iter(files.get(Path::new(path)).map(|entry| &entry.id))).await?;
                blobs
                    .iter()
                    .flatten()
                    .any(|blob| (1..=blob.split_inclusive(|byte| *byte == b'\n').count().max(1)).contains(&line))
            }
            _ => false,
        })
    }

    /// The review's findings, and how many blockers of any attempt are open after it.
    pub(super) async fn review_sealed(&self, round: u32) -> Flow<(Vec<ReviewFinding>, usize)> {
        if self.sealed()?.review.is_none() {
            self.enter(Step::Review).await?;
            let open = Vec::from_iter(self.governance().open_blockers().cloned());
            let (findings, resolved) = self.review(Stage::Review, round, &open).await?;
            let opinion = Opinion { session: self.last_session(Role::Reviewer), of: self.sealed()?.commit, findings };
            self.learn(Fact::Reviewed { opinion, resolved }).await?;
        }
        Ok((
            self.sealed()?.review.map(|review| review.findings).unwrap_or_default(),
            self.governance().open_blockers().count(),
        ))
    }
}
