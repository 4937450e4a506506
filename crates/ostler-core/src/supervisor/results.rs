//! What the results of Ostler's own work do to a run: verdicts, publishing and landing.

use ostler_protocol::{Checked, Empty, Frame, Observation};

use super::{Effect, Event, Link, Turn};
use crate::lifecycle::{Phase, Trigger};
use crate::proposal::{Placed, Pull};
use crate::run::{Attempt, Landing, Reason, Tier, Unmet};
use crate::verdict::{Outcome, Verdict};

impl Turn<'_> {
    pub(super) fn prepared(&mut self, unrunnable: Option<Box<Verdict>>) {
        if !matches!(self.run.phase, Phase::Provisioning | Phase::Spec | Phase::Building) || self.live().is_none() {
            return;
        }
        match (unrunnable, self.stop_waiting()) {
            (None, asked_by) => {
                self.step.effects.extend(asked_by.map(|id| Effect::Reply(Frame::reply(id, Empty {}).into())))
            }
            (Some(verdict), _) => {
                self.end(Reason::ChecksUnrunnable, verdict.summary());
                self.record(*verdict);
            }
        }
    }

    pub(super) fn verdict(&mut self, verdict: Verdict) {
        let phase = self.run.phase;
        if !matches!(phase, Phase::Checking | Phase::MergeCheck) || verdict.head != self.run.work.head {
            return;
        }
        let asked_by = self.stop_waiting();
        if asked_by.is_none() && self.run.link != Link::Idle {
            return;
        }
        let (outcome, summary) = (verdict.outcome, verdict.summary());
        if matches!(outcome, Outcome::Rejected | Outcome::Tampered | Outcome::MergeConflict) {
            self.run.attempt = Attempt::Due;
            self.run.corrections = self.run.corrections_for(&verdict);
        }
        let sealed = self.run.governance.as_mut().and_then(|governance| governance.sealed.as_mut());
        sealed
            .into_iter()
            .filter(|sealed| sealed.commit == verdict.head)
            .for_each(|sealed| sealed.verdict = Some(verdict.clone()));
        self.record(verdict);
        match (outcome, asked_by, phase) {
            (Outcome::Tampered, ..) => self.end(Reason::Tampering, summary),
            (Outcome::Unrunnable, ..) => self.end(Reason::ChecksUnrunnable, summary),
            (Outcome::MergeConflict, ..) => self.end(Reason::MergeConflict, summary),
            (Outcome::Verified, Some(id), _) => self.tell(id, Observation::ChecksPassed),
            (Outcome::Rejected, Some(id), _) => self.tell(id, Observation::ChecksFailed),
            (Outcome::NoChange, Some(id), _) => self.tell(id, Observation::EmptyDiff),
            (Outcome::NoChange, None, Phase::Checking) => {
                self.apply(Trigger::EmptyDiff);
            }
            (_, None, Phase::Checking) => self.end(Reason::HarnessFailed, "no change was claimed, and there is one"),
            (Outcome::NoChange, None, _) => {
                self.end(Reason::HarnessFailed, "a change was claimed, and against the base there is none")
            }
            (Outcome::Rejected, None, _) => self.correct(Trigger::Rejected),
            (Outcome::Verified, None, _) if self.run.governance.is_some() => self.offer_for_acceptance(),
            (Outcome::Verified, None, _) if self.run.order.tier == Tier::Ship => {
                self.end(Reason::AwaitingShip, "the change is verified, and waits for a person to ship it");
            }
            (Outcome::Verified, None, _) => {
                self.apply(Trigger::Verified { awaits_ship: false });
                self.step.effects.push(Effect::Publish);
            }
        }
    }

    fn tell(&mut self, id: u64, observation: Observation) {
        self.step.effects.push(Effect::Reply(Frame::reply(id, Checked { observation }).into()));
    }

    fn record(&mut self, verdict: Verdict) {
        if self.run.verdict.as_ref() != Some(&verdict) {
            let (outcome, tree) = (verdict.outcome, verdict.tree.clone());
            self.step.events.push(Event::Verdict { outcome, tree, summary: verdict.summary() });
            self.run.verdict = Some(verdict);
        }
    }

    pub(super) fn published(&mut self, result: Result<(), String>) {
        match result {
            _ if self.run.phase != Phase::PrOpen => {}
            Err(detail) => self.end(Reason::PublishFailed, detail),
            Ok(()) => {
                self.run.published = true;
                self.apply(Trigger::Mergeable);
                if self.run.order.land {
                    self.land();
                }
            }
        }
    }

    pub(super) fn landed(&mut self, verdict: Option<Box<Verdict>>, result: Result<String, Vec<Unmet>>) {
        if self.run.landing != Landing::Pending {
            return;
        }
        if let Some(verdict) = verdict {
            self.record(*verdict);
        }
        let (event, landing) = match result {
            Ok(commit) => (Event::Landed { commit: commit.clone() }, Landing::Landed(commit)),
            Err(unmet) => (Event::LandRefused { unmet: unmet.clone() }, Landing::Refused(unmet)),
        };
        self.step.events.push(event);
        self.run.landing = landing;
        let landed = self.run.landed().map(str::to_owned);
        self.run.placed.take_if(|placed| landed.is_some_and(|commit| commit != placed.commit));
    }

    pub(super) fn placing(&mut self, verdict: Verdict, placed: Placed) {
        self.record(verdict);
        self.step.events.push(Event::Landing(placed.clone()));
        self.run.placed = Some(placed);
    }

    pub(super) fn rolled_back(&mut self, result: Result<(), String>) {
        let Landing::Unwinding(commit) = self.run.landing.clone() else { return };
        let (event, landing) = match result {
            Ok(()) => {
                let to = self.run.placed.take().map(|placed| placed.onto).unwrap_or_default();
                (Event::RolledBack { commit, to }, Landing::RolledBack)
            }
            Err(detail) => (Event::RollbackRefused { detail }, Landing::Landed(commit)),
        };
        self.step.events.push(event);
        self.run.landing = landing;
    }

    pub(super) fn pull(&mut self, pull: Pull) {
        let is_news =
            self.run.pull.as_ref().is_none_or(|known| (known.state, known.mergeable) != (pull.state, pull.mergeable));
        let event = |url| Event::PullRequest { url, state: pull.state, mergeable: pull.mergeable };
        self.step.events.extend(pull.url.clone().filter(|_| is_news).map(event));
        // Someone has merged it there.
        if let (Some(commit), Phase::Done, Landing::NotAsked | Landing::Refused(_)) =
            (&pull.merged_as, self.run.phase, &self.run.landing)
        {
            self.step.events.push(Event::Landed { commit: commit.clone() });
            (self.run.landing, self.run.placed) = (Landing::Landed(commit.clone()), None);
        }
        self.run.pull = Some(pull);
    }
}
