//! The governed tier: what a run keeps so that its acceptance can be computed.

mod acceptance;
mod plan;

use std::collections::BTreeSet;

pub use acceptance::Condition;
use ostler_protocol::{ReviewFinding, Severity};
pub(crate) use plan::repeated;
pub use plan::{Casting, Criterion, Plan, PlannedCommand, Role};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::run::{Attempt, Run};
use crate::verdict::Verdict;
use crate::{Millis, digest_of};

/// The first build and two corrections, over all the runs of a proposal.
pub const ATTEMPTS_MAX: u32 = 3;

/// What can be stepped by hand. A person's two decisions lie between these.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    Plan,
    PlanReview,
    Author,
    Seal,
    Validate,
    Review,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Governance {
    /// A person wrote the plan, so no agent rewrites it.
    pub is_given: bool,
    pub plan: Option<Plan>,
    /// The commit that holds the plan's tests. Set once the plan is complete.
    pub tests_commit: Option<String>,
    pub plan_review: Option<Opinion>,
    /// Why the last plan went back to its planner.
    pub objections: Vec<String>,
    pub authorisation: Option<Signoff>,
    pub waiver: Option<Waiver>,
    pub seats: Vec<Seat>,
    pub sealed: Option<Sealed>,
    /// Those of every attempt.
    pub blockers: Vec<Blocker>,
    /// Those of the proposal's earlier runs.
    pub earlier_attempts: u32,
    pub is_stepped: bool,
    /// The stage that a person has let a stepped run go on with.
    pub allowed: Option<Stage>,
    pub pauses: u32,
    pub acceptance: Option<Signoff>,
    pub export: Option<Export>,
}

/// One agent process in one role.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Seat {
    pub role: Role,
    pub session: String,
    pub agent: String,
    /// Those that answered it, as the gateway saw.
    pub providers: BTreeSet<String>,
    pub models: BTreeSet<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Opinion {
    pub session: String,
    /// The plan's digest, or the commit, that it was given.
    pub of: String,
    pub findings: Vec<ReviewFinding>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Validation {
    pub session: String,
    /// The commit that it was given.
    pub of: String,
    pub results: Vec<Assessment>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Assessment {
    pub criterion: String,
    pub passed: bool,
    #[serde(default)]
    pub evidence: Vec<String>,
    #[serde(default)]
    pub note: String,
}

/// One attempt's work, and all that was found about it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Sealed {
    pub attempt: u32,
    pub commit: String,
    pub tree: String,
    pub verdict: Option<Verdict>,
    pub validation: Option<Validation>,
    pub review: Option<Opinion>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Blocker {
    pub id: String,
    pub attempt: u32,
    /// The tree that it was found in. It cannot be closed on that one.
    pub tree: String,
    /// Set where the validator failed a criterion. Any other is the reviewer's.
    pub criterion: Option<String>,
    pub title: String,
    /// The attempt whose validator or reviewer found it put right.
    pub closed_in: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Signoff {
    pub by: String,
    pub at: Millis,
    /// Of what was authorised or accepted.
    pub digest: String,
}

/// A person lets reviewers share a provider with the work that they judge.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Waiver {
    pub by: String,
    pub reason: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Export {
    pub folder: String,
    /// False from before the first byte is written until the folder is in place.
    pub is_complete: bool,
}

/// What the harness and the gateway establish.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "fact", rename_all = "snake_case")]
pub enum Fact {
    Seated {
        role: Role,
        session: String,
        agent: String,
    },
    Answered {
        session: String,
        provider: String,
        model: String,
    },
    Planned {
        plan: Box<Plan>,
        tests_commit: String,
    },
    PlanReviewed(Opinion),
    /// The plan goes back to its planner.
    Returned {
        objections: Vec<String>,
    },
    Sealed {
        commit: String,
        tree: String,
    },
    Validated(Validation),
    Reviewed {
        opinion: Opinion,
        resolved: Vec<String>,
    },
    Exporting(Export),
}

impl Opinion {
    pub fn blockers(&self) -> impl Iterator<Item = String> {
        let describe = |found: &ReviewFinding| match &found.file {
            Some(file) => format!("{} ({file})", found.title),
            None => found.title.clone(),
        };
        self.findings.iter().filter(|found| found.severity == Severity::Blocker).map(describe)
    }
}

impl Governance {
    /// Of the plan and its tests.
    pub fn plan_digest(&self) -> Option<String> {
        Some(digest_of(&(self.plan.as_ref()?, self.tests_commit.as_ref()?)))
    }

    /// What a person authorises: the plan, its tests and its review.
    pub fn digest(&self) -> Option<String> {
        Some(digest_of(&(self.plan_digest()?, self.plan_review.as_ref()?)))
    }

    /// Of all that acceptance rests on.
    pub fn acceptance_digest(&self) -> String {
        digest_of(&(&self.authorisation, &self.waiver, &self.seats, &self.sealed, &self.blockers))
    }

    pub fn open_blockers(&self) -> impl Iterator<Item = &Blocker> {
        self.blockers.iter().filter(|blocker| blocker.closed_in.is_none())
    }

    pub fn last_session(&self, role: Role) -> Option<&str> {
        self.seats.iter().rfind(|seat| seat.role == role).map(|seat| &*seat.session)
    }

    /// For a linked run, which keeps the plan, the findings and the count of attempts.
    pub(crate) fn handed_on(&self, attempts: u32) -> Self {
        let earlier_attempts = self.earlier_attempts + attempts;
        Self { earlier_attempts, sealed: None, acceptance: None, export: None, allowed: None, ..self.clone() }
    }

    pub(crate) fn learn(&mut self, fact: Fact, attempts: u32) {
        let attempt = self.earlier_attempts + attempts;
        match fact {
            Fact::Seated { role, session, agent } => {
                self.seats.push(Seat { role, session, agent, providers: BTreeSet::new(), models: BTreeSet::new() })
            }
            Fact::Answered { session, provider, model } => {
                if let Some(seat) = self.seats.iter_mut().rfind(|seat| seat.session == session) {
                    seat.providers.insert(provider);
                    // An agent names its models, so their number is bounded.
                    seat.models.extend(Some(model).filter(|_| seat.models.len() < 10));
                }
            }
            Fact::Planned { plan, tests_commit } => {
                (self.plan, self.tests_commit, self.plan_review) = (Some(*plan), Some(tests_commit), None)
            }
            Fact::PlanReviewed(opinion) => self.plan_review = Some(opinion),
            Fact::Returned { objections } => {
                (self.objections, self.tests_commit, self.plan_review) = (objections, None, None)
            }
            Fact::Sealed { commit, tree } => {
                self.sealed = Some(Sealed { attempt, commit, tree, verdict: None, validation: None, review: None })
            }
            Fact::Validated(validation) => {
                for Assessment { criterion, passed, note, .. } in &validation.results {
                    let is_about = |blocker: &Blocker| blocker.criterion.as_ref() == Some(criterion);
                    if *passed {
                        self.close(attempt, is_about);
                    } else if !self.open_blockers().any(is_about) {
                        self.raise(attempt, Some(criterion.clone()), format!("criterion {criterion} fails: {note}"));
                    }
                }
                self.sealed.iter_mut().for_each(|sealed| sealed.validation = Some(validation.clone()));
            }
            Fact::Reviewed { opinion, resolved } => {
                self.close(attempt, |blocker| blocker.criterion.is_none() && resolved.contains(&blocker.id));
                opinion.blockers().for_each(|title| self.raise(attempt, None, title));
                self.sealed.iter_mut().for_each(|sealed| sealed.review = Some(opinion.clone()));
            }
            Fact::Exporting(export) => self.export = Some(export),
        }
    }

    fn sealed_tree(&self) -> String {
        self.sealed.as_ref().map(|sealed| sealed.tree.clone()).unwrap_or_default()
    }

    fn raise(&mut self, attempt: u32, criterion: Option<String>, title: String) {
        let id = format!("B{}", self.blockers.len() + 1);
        self.blockers.push(Blocker { id, attempt, tree: self.sealed_tree(), criterion, title, closed_in: None });
    }

    fn close(&mut self, attempt: u32, is_meant: impl Fn(&Blocker) -> bool) {
        let tree = self.sealed_tree();
        let open = self
            .blockers
            .iter_mut()
            .filter(|blocker| blocker.closed_in.is_none() && blocker.tree != tree && is_meant(blocker));
        open.for_each(|blocker| blocker.closed_in = Some(attempt));
    }
}

impl Run {
    /// The seal of the present attempt, once it has one.
    pub fn sealed(&self) -> Option<&Sealed> {
        let governance = self.governance.as_ref()?;
        let attempt = governance.earlier_attempts + self.attempts;
        governance.sealed.as_ref().filter(|sealed| sealed.attempt == attempt && sealed.commit == self.work.head)
    }

    pub fn next_stage(&self) -> Option<Stage> {
        let governance = self.governance.as_ref().filter(|_| !self.phase.is_terminal() && !self.out_of_attempts())?;
        let has_failed = |validation: &Validation| validation.results.iter().any(|result| !result.passed);
        match self.sealed() {
            _ if governance.tests_commit.is_none() => Some(Stage::Plan),
            _ if governance.plan_review.is_none() => Some(Stage::PlanReview),
            _ if governance.authorisation.is_none() => None,
            _ if self.attempt != Attempt::Built => Some(Stage::Author),
            None => Some(Stage::Seal),
            Some(Sealed { validation: None, .. }) => Some(Stage::Validate),
            Some(Sealed { validation: Some(validation), review: None, .. }) if !has_failed(validation) => {
                Some(Stage::Review)
            }
            Some(_) => governance.open_blockers().next().map(|_| Stage::Author),
        }
    }

    /// Names this one pause of a governed run, and no other.
    pub fn checkpoint(&self) -> Option<String> {
        let governance = self.governance.as_ref().filter(|_| self.phase.is_paused() && self.decision().is_none())?;
        let standing = (&self.order.id, governance.pauses, governance.digest(), &self.work.head, self.attempts);
        Some(digest_of(&standing)[..16].into()).filter(|_| !self.out_of_attempts())
    }

    /// All that the next author must put right.
    pub fn all_corrections(&self) -> Vec<String> {
        let open = self.governance.iter().flat_map(|governance| governance.open_blockers());
        let open = open.map(|blocker| format!("Blocker {}: {}", blocker.id, blocker.title));
        self.corrections.iter().cloned().chain(open).collect()
    }
}
