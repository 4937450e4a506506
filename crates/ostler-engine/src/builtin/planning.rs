//! A governed run's `spec` phase: the plan with its tests, its review, and the question for a person.

use ostler_core::governed::{Fact, Governance, Opinion, Plan, PlannedCommand, Role, Stage as Step};
use ostler_core::run::Reason;
use ostler_core::text::some_of;
use ostler_protocol::{Brief, Empty, Gate, GateReply, GateRequest, Observation, method};
use ostler_verify::compile_globs;

use super::review::Reading;
use super::stage::Stage;
use super::{Flow, Harness, Stop};
use crate::driver::Notice;
use crate::governed::parse_plan;

/// How often a plan is written before a person is asked whether to go on.
const ROUNDS_MAX: usize = 3;

impl Harness<'_> {
    /// False if a person turned the plan down.
    pub(super) async fn plan(&self) -> Flow<bool> {
        for _ in 0..ROUNDS_MAX {
            let brief: Brief = self.peer.ask(method::BRIEF, Empty {}).await?;
            if self.governance().tests_commit.is_none() {
                self.enter(Step::Plan).await?;
                let plan = self.write_plan(brief).await?;
                self.learn(Fact::Planned { plan: plan.into(), tests_commit: self.office.run().work.head }).await?;
            }
            if self.governance().plan_review.is_none() {
                self.enter(Step::PlanReview).await?;
                let (findings, _) = self.review(Stage::PlanReview, 1, &[]).await?;
                let (session, of) =
                    (self.last_session(Role::PlanReviewer), self.governance().plan_digest().unwrap_or_default());
                self.learn(Fact::PlanReviewed(Opinion { session, of, findings })).await?;
            }
            let Governance { plan_review, is_given, .. } = self.governance();
            match Vec::from_iter(plan_review.iter().flat_map(Opinion::blockers)) {
                objections if objections.is_empty() => return self.ask_for_authorisation().await,
                objections if is_given => {
                    return Err(self.stop(
                        Reason::PlanRefused,
                        format!("the plan's reviewer blocks it\n{}", objections.join("\n")),
                    ));
                }
                objections => self.learn(Fact::Returned { objections }).await?,
            }
        }
        let objections = self.governance().objections.join("\n");
        Err(self.stop(Reason::PlanBlocked, format!("the reviewer has blocked {ROUNDS_MAX} plans\n{objections}")))
    }

    async fn write_plan(&self, brief: Brief) -> Flow<Plan> {
        let Governance { plan, is_given, objections, .. } = self.governance();
        let Some(given) = plan.filter(|_| is_given) else {
            let objections = objections.iter().map(|objection| format!("The plan's reviewer blocked it: {objection}"));
            let read = |text: String| async move {
                match parse_plan("the plan", &self.context.redact(&text)) {
                    Ok(plan) => self.complete(Plan { toolchain: None, ..plan }).await,
                    Err(problem) => Ok(Err(problem.message)),
                }
            };
            return self
                .product(Stage::Plan, &Vec::from_iter(brief.corrections.into_iter().chain(objections)), read)
                .await;
        };
        if self.absent_tests(&given).await?.is_some() || self.office.run().work.draft.is_some() {
            self.run_stage(Stage::Spec, &brief).await?;
        }
        self.complete(given).await?.map_err(|fault| self.stop(Reason::PlanRefused, fault))
    }

    async fn absent_tests<'p>(&self, plan: &'p Plan) -> Flow<Option<&'p String>> {
        let files = self.context.verifier.mirror.files(&self.office.run().work.head).await?;
        let is_absent =
            |pattern: &&String| !compile_globs(&[pattern]).is_ok_and(|set| files.keys().any(|path| set.is_match(path)));
        Ok(plan.tests.iter().find(is_absent))
    }

    /// Adds what is Ostler's to say: the base's checks, the roles and the toolchain.
    async fn complete(&self, mut plan: Plan) -> Reading<Plan> {
        let (run, verifier) = (self.office.run(), &self.context.verifier);
        if let Some(pattern) = self.absent_tests(&plan).await? {
            return Ok(Err(format!("no file matches `{pattern}`, which the plan lists under `tests`")));
        }
        let (tests, changes) =
            (compile_globs(&plan.tests)?, verifier.mirror.changes(&run.order.start, &run.work.head).await?);
        let strays = Vec::from_iter(
            changes.iter().filter(|change| !tests.is_match(&change.path)).map(|change| change.path.to_string_lossy()),
        );
        if !strays.is_empty() {
            return Ok(Err(format!(
                "only the plan's `tests` may change before it is authorised, and these did: {}",
                some_of(&strays, 10)
            )));
        }
        for check in verifier.project(&run.order.base).await?.checks {
            if plan.commands.iter().all(|command| command.run != check.run) {
                let is_taken = plan.commands.iter().any(|command| command.name == check.name);
                let name = if is_taken { format!("{} (base)", check.name) } else { check.name };
                plan.commands.push(PlannedCommand { name, run: check.run, tests: None });
            }
        }
        plan.roles = self.context.launch.cast.iter().map(|(role, agent)| (*role, agent.casting())).collect();
        let toolchain = self.toolchain(&plan).await?;
        Ok(match plan.toolchain.replace(toolchain.clone()).filter(|given| *given != toolchain) {
            Some(given) => Err(format!("the plan names the toolchain {given}, and this machine's is {toolchain}")),
            None => plan.fault().map_or(Ok(plan), Err),
        })
    }

    pub(super) async fn toolchain(&self, plan: &Plan) -> Flow<String> {
        let verifier = &self.context.verifier;
        let project = verifier.project(&self.office.run().order.base).await?;
        Ok(self.while_alive(verifier.toolchain(&project, plan)).await??)
    }

    async fn ask_for_authorisation(&self) -> Flow<bool> {
        let (run, verifier) = (self.office.run(), &self.context.verifier);
        let project = verifier.project(&run.order.base).await?;
        let spec = self.while_alive(verifier.review_spec(&project, &run.order.start, &run.work.head)).await??;
        let mut summary = self.governance().plan.map(|plan| self.one_line(&plan.summary)).unwrap_or_default();
        if !spec.changed_expectations.is_empty() {
            summary +=
                &format!("\nThis changes what existing tests expect: {}", some_of(&spec.changed_expectations, 10));
        }
        self.peer.observe(Observation::OracleFrozen { test_files: spec.files.clone(), needs_approval: true }).await;
        let gate = GateRequest { gate: Gate::Oracle, test_files: spec.files, hash: run.work.head, summary };
        Ok(self.peer.ask::<GateReply>(method::GATE, gate).await?.approved)
    }

    pub(super) fn stop(&self, reason: Reason, detail: String) -> Stop {
        self.office.tell(Notice::Interrupt { reason, detail });
        Stop::Told
    }
}
