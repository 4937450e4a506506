//! The built-in harness: spec, build, check and review, each stage in a sandbox of its own.
//!
//! It speaks the harness protocol like any other, over a channel in memory. The supervisor bounds its loop.

mod asking;
mod governed_prompts;
mod judging;
mod launch;
mod office;
mod peer;
mod planning;
mod prompts;
mod reading;
mod review;
mod stage;
mod watch;

use std::sync::Arc;

use ostler_core::group::SPLITTING;
use ostler_core::run::Tier;
use ostler_core::text;
use ostler_protocol::{
    Brief, Checked, Delivery, Empty, Evidence, Failure, Gate, GateReply, GateRequest, Observation, Scope, Severity,
    TestClaim, UnitEvent, UnitOutcome, UnitResult, WorkOrder, method,
};

pub(crate) use self::office::Office;
use self::peer::Peer;
use self::stage::Stage;
use crate::context::Context;
use crate::driver::{Notice, Query, Wire};
use crate::{Problem, Result};

/// Why the harness stops before its result.
enum Stop {
    /// The supervisor has ended the conversation, or knows why it is about to.
    Told,
    AgentFailed(String),
    Broke(Problem),
}

impl<E: Into<Problem>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Broke(error.into())
    }
}

type Flow<T> = std::result::Result<T, Stop>;

struct Harness<'a> {
    office: &'a Office,
    context: &'a Arc<Context>,
    peer: &'a Peer,
    order: WorkOrder,
}

pub(crate) async fn run(office: &Office, context: &Arc<Context>, wire: Wire) -> Result<()> {
    let Some((peer, order)) = Peer::greet(wire, context.verifier.sandbox.is_isolated()).await else { return Ok(()) };
    let result = match (Harness { office, context, peer: &peer, order }).work().await {
        Ok(result) => result,
        Err(Stop::AgentFailed(detail)) => UnitResult {
            outcome: UnitOutcome::Failed,
            evidence: None,
            failure: Some(Failure { scope: Scope::Agent, detail }),
        },
        Err(Stop::Told) => return Ok(()),
        Err(Stop::Broke(problem)) => return Err(problem),
    };
    peer.notify(method::RESULT, result).await;
    Ok(())
}

impl Harness<'_> {
    async fn work(&self) -> Flow<UnitResult> {
        self.peer.observe(Observation::Provisioned).await;
        let Empty {} = self.peer.ask(method::PREPARE, Empty {}).await?;
        let is_governed = self.office.run().governance.is_some();
        if !self.order.resume.is_some_and(|resume| resume.oracle_frozen) {
            while !(if is_governed { self.plan().await? } else { self.specify().await? }) {}
        }
        let mut round = 0;
        loop {
            self.build().await?;
            if is_governed {
                self.seal().await?;
            }
            let Checked { mut observation } = self.peer.ask(method::CHECK, Empty {}).await?;
            if is_governed && observation == Observation::ChecksPassed && !self.validate().await? {
                observation = Observation::ChecksFailed;
            }
            self.peer.observe(observation.clone()).await;
            match observation {
                Observation::ChecksPassed => round += 1,
                Observation::EmptyDiff => {
                    return Ok(UnitResult { outcome: UnitOutcome::NoChange, evidence: None, failure: None });
                }
                _ => continue,
            }
            let (findings, open) = match self.office.run().order.quick {
                true => (Vec::new(), 0),
                false if is_governed => self.review_sealed(round).await?,
                false => (self.review(Stage::Review, round, &[]).await?.0, 0),
            };
            let unresolved_blockers =
                findings.iter().filter(|finding| finding.severity == Severity::Blocker).count().max(open) as u32;
            for finding in findings {
                self.peer.notify(method::EVENT, UnitEvent::Finding(finding)).await;
            }
            self.peer.observe(Observation::ReviewFinished { round, unresolved_blockers, checks_green: true }).await;
            if unresolved_blockers == 0 && round >= self.order.caps.min_review_rounds {
                return Ok(self.delivery());
            }
        }
    }

    /// Has tests written and frozen. False if a person turned them down.
    async fn specify(&self) -> Flow<bool> {
        let order = self.office.run().order;
        if order.quick {
            self.peer.observe(Observation::OracleFrozen { test_files: Vec::new(), needs_approval: false }).await;
            return Ok(true);
        }
        let brief: Brief = self.peer.ask(method::BRIEF, Empty {}).await?;
        let (_, summary) = self.run_stage(Stage::Spec, &brief).await?;
        let (head, project) = (self.office.run().work.head, self.context.base_project(&order.base_branch).await?);
        self.office.tell(Notice::Step(Some("trying the new tests".into())));
        let spec = self.while_alive(self.context.verifier.review_spec(&project, &order.start, &head)).await??;
        let needs_approval = !spec.changed_expectations.is_empty();
        self.peer.observe(Observation::OracleFrozen { test_files: spec.files.clone(), needs_approval }).await;
        if order.tier == Tier::Auto && !needs_approval {
            return Ok(true);
        }
        let summary = match () {
            () if needs_approval => format!(
                "{summary}\nThis changes what existing tests expect: {}",
                text::some_of(&spec.changed_expectations, 10)
            ),
            () if spec.files.is_empty() => {
                "The agent wrote no tests, so the base's tests alone would judge the task.".into()
            }
            () => summary,
        };
        let gate = GateRequest { gate: Gate::Oracle, test_files: spec.files, hash: head, summary };
        Ok(self.peer.ask::<GateReply>(method::GATE, gate).await?.approved)
    }

    async fn build(&self) -> Flow<()> {
        let brief: Brief = self.peer.ask(method::BRIEF, Empty {}).await?;
        let run = self.office.run();
        if run.is_member(SPLITTING) {
            if !self.office.ask::<bool>(Query::HasLanes).await? {
                self.product::<(), _>(Stage::Split, &[], |text| async move {
                    Ok(self.office.ask(Query::Lanes(text)).await?)
                })
                .await?;
            }
        } else if brief.work_due {
            if run.governance.is_some() {
                self.enter(ostler_core::governed::Stage::Author).await?;
            }
            self.run_stage(Stage::Build, &brief).await?;
        }
        self.peer.observe(Observation::BuildFinished).await;
        Ok(())
    }

    fn delivery(&self) -> UnitResult {
        let evidence = Evidence {
            branch: self.order.branch.clone(),
            head_sha: self.office.run().work.head,
            delivery: Delivery::Saved,
            test: TestClaim { command: self.order.test_cmd.clone(), exit_code: 0 },
            oracle_hash: None,
        };
        UnitResult { outcome: UnitOutcome::PrOpen, evidence: Some(evidence), failure: None }
    }

    /// Waits for work of Ostler's own, which is no stall, unless the run is stopped first.
    async fn while_alive<T>(&self, work: impl Future<Output = T>) -> Flow<T> {
        let beat = async {
            loop {
                tokio::time::sleep(self.pulse()).await;
                self.peer.beat().await;
            }
        };
        tokio::select! {
            done = work => Ok(done),
            () = self.peer.closed() => Err(Stop::Told),
            () = beat => Err(Stop::Told),
        }
    }

    /// How often the supervisor is told that things are moving.
    fn pulse(&self) -> std::time::Duration {
        std::time::Duration::from_millis((self.office.run().caps.stall_ms / 4).clamp(10, 10_000))
    }
}
