//! What is different for a governed run: its facts, its two decisions, and what it refuses.

use super::{Command, Effect, Event, Refusal, Turn};
use crate::governed::{ATTEMPTS_MAX, Condition, Fact, Signoff, Stage, Waiver};
use crate::lifecycle::Trigger;
use crate::name_of;
use crate::run::{Decision, Reason};

/// The least of a digest that a person may type.
pub const DIGEST_CHARS_MIN: usize = 12;

impl Turn<'_> {
    pub(super) fn learn(&mut self, fact: Fact) {
        let Some(governance) = &mut self.run.governance else { return };
        let before = governance.clone();
        governance.learn(fact.clone(), self.run.attempts);
        self.step.events.extend((*governance != before).then_some(Event::Governed(fact)));
    }

    /// Refuses what would get round the plan or the count of attempts.
    pub(super) fn guard_governed(&self, command: &Command) -> Result<(), Refusal> {
        let Some(governance) = &self.run.governance else {
            return match command {
                Command::Authorise { .. }
                | Command::Accept { .. }
                | Command::Waive(_)
                | Command::Resume { checkpoint: Some(_), .. }
                | Command::Resume { step: Some(_), .. } => Err(self.refusal("is not governed", "show")),
                _ => Ok(()),
            };
        };
        let (problem, next) = match command {
            Command::Steer { .. } => ("follows its plan, and cannot be steered", "show"),
            Command::ApproveEdited { .. } => {
                ("has tests that were reviewed with its plan, so they cannot be edited", "reject -m NOTE")
            }
            Command::Approve if self.run.decision() == Some(Decision::Plan) => {
                ("is authorised by the digest of its plan, which must be named", "plan")
            }
            Command::Ship => ("is shipped only by computing its acceptance", "show"),
            Command::Resume { caps, .. }
                if self.run.out_of_attempts()
                    || caps.attempts.is_some_and(|attempts| governance.earlier_attempts + attempts > ATTEMPTS_MAX) =>
            {
                ("is governed, so no attempt can be added", "show")
            }
            Command::Resume { checkpoint: Some(named), .. } if Some(named) != self.run.checkpoint().as_ref() => {
                ("is not at that checkpoint, which may have been used", "show")
            }
            Command::Resume { step: Some(stage), .. } if Some(*stage) != self.run.next_stage() => {
                let next =
                    self.run.next_stage().map(|next| format!(", which is `{}`", name_of(next))).unwrap_or_default();
                (&*format!("does not have `{}` as its next stage{next}", name_of(stage)), "show")
            }
            _ => return Ok(()),
        };
        Err(self.refusal(problem, next))
    }

    /// `resume` at a step lets the run go on by itself.
    pub(super) fn allow(&mut self, step: Option<Stage>) {
        let is_at_a_step = self.run.reason == Some(Reason::Step);
        if let Some(governance) = self.run.governance.as_mut().filter(|_| is_at_a_step || step.is_some()) {
            (governance.is_stepped, governance.allowed) = (step.is_some(), step);
        }
    }

    pub(super) fn authorise(&mut self, by: String, named: &str) -> Result<(), Refusal> {
        let governance = self.run.governance.clone().unwrap_or_default();
        let digest = governance.digest().filter(|digest| named.len() >= DIGEST_CHARS_MIN && digest.starts_with(named));
        let digest = digest.ok_or_else(|| self.refusal("has a plan and review with another digest", "plan"))?;
        governance
            .plan_providers()
            .map_err(|why| self.refusal(&format!("has no independent review of its plan: {why}"), "waive -m REASON"))?;
        let signoff = Signoff { by, at: self.now, digest };
        self.run.governance.iter_mut().for_each(|governance| governance.authorisation = Some(signoff.clone()));
        self.answer_gate(true, None, Vec::new());
        Ok(())
    }

    pub(super) fn waive(&mut self, waiver: Waiver) -> Result<(), Refusal> {
        if self.run.governance.as_ref().is_some_and(|it| it.waiver.is_some() || it.acceptance.is_some()) {
            return Err(self.refusal("has nothing left to waive", "show"));
        }
        self.run.governance.iter_mut().for_each(|governance| governance.waiver = Some(waiver.clone()));
        if self.run.reason == Some(Reason::NotAccepted) && self.apply(Trigger::ExceptionApproved) {
            self.step.effects.push(Effect::Verify);
        }
        Ok(())
    }

    pub(super) fn offer_for_acceptance(&mut self) {
        match Condition::failures(&self.run.conditions(None)) {
            Some(failures) => self.end(Reason::NotAccepted, failures),
            None => self.end(Reason::AwaitingShip, "all but the record is in order, and a person may ship it"),
        }
    }

    pub(super) fn accept(&mut self, by: String, record_faults: &[String]) -> Result<(), Refusal> {
        if let Some(failures) = Condition::failures(&self.run.conditions(Some(record_faults))) {
            let id = &self.run.order.id;
            let problem = format!("run {id} cannot be accepted\n{failures}");
            return Err(Refusal { problem, remedy: format!("ostler verify {id}") });
        }
        if let Some(governance) = &mut self.run.governance {
            governance.acceptance = Some(Signoff { by, at: self.now, digest: governance.acceptance_digest() });
        }
        self.ship();
        Ok(())
    }
}
