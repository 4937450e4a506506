//! What a harness's messages do to a run.

use ostler_protocol::{
    Brief, Capabilities, Delivery, DeliveryKind, Frame, Gate, GateRequest, Hello, Inbound, Metric, Observation,
    Request, Scope, Severity, UnitEvent, UnitOutcome, UnitResult,
};

use super::{Charge, Effect, Event, Link, Turn};
use crate::lifecycle::{Phase, Trigger};
use crate::money::{MicroUsd, Spend};
use crate::run::{Attempt, Oracle, Reason};
use crate::text;

/// They are part of the run's state, which is written at every step.
const FINDINGS_MAX: usize = 100;

/// Why a harness cannot take a run. What it declares about isolation and metering does not matter, because the sandbox
/// and the gateway enforce those.
pub fn ineligible(capabilities: &Capabilities, person_approves_tests: bool) -> Option<&'static str> {
    if capabilities.delivery == DeliveryKind::Push {
        return Some("the harness delivers by push, and no agent may hold a forge credential");
    }
    (person_approves_tests && !capabilities.gates.contains(&Gate::Oracle))
        .then_some("this tier needs the oracle gate, which the harness lacks")
}

impl Turn<'_> {
    pub(super) fn message(&mut self, message: Inbound) {
        if let Inbound::Event(UnitEvent::Metric(metric)) = &message {
            self.claimed(metric);
        }
        let now = self.now;
        let Some(live) = self.live() else { return };
        live.last_heard = now;
        match message {
            Inbound::Hello(hello) => self.greeted(hello),
            Inbound::StartAck => live.started = true,
            Inbound::InterruptAck | Inbound::InterruptRefused => {}
            _ if !live.started => self.violation("a message came before unit/start was acknowledged"),
            Inbound::Event(event) => self.event(event),
            Inbound::Request { .. } if live.waiting.is_some() => self.violation("two requests at once"),
            Inbound::Request { id, request } => self.request(id, request),
            Inbound::Result(result) => self.result(result),
        }
    }

    /// A harness's own figures count only where the gateway has none, and then as an estimate. They count while draining too.
    fn claimed(&mut self, metric: &Metric) {
        let cost = MicroUsd::from_usd(metric.cost_usd.clamp(0.0, 1e9)).unwrap_or_default();
        let spend = Spend { cost, tokens_in: metric.tokens_in, tokens_out: metric.tokens_out, unpriced_tokens: 0 };
        if self.run.metered || self.run.link == Link::Idle || spend == Spend::default() {
            return;
        }
        self.charge(
            Spend::default(),
            Charge { agent: self.run.order.agent.clone(), model: "unknown".into(), spend, estimated: true },
        );
        let (spent, caps) = (self.run.spend, self.run.caps);
        self.run.soft_caps = true;
        if spent.cost > caps.usd {
            self.end(Reason::UsdCap, format!("the harness reports {} spent, past the cap of {}", spent.cost, caps.usd));
        } else if caps.tokens.is_some_and(|cap| spent.tokens() > cap) {
            self.end(Reason::TokenCap, format!("the harness reports {} tokens used", spent.tokens()));
        }
    }

    pub(super) fn violation(&mut self, detail: impl Into<String>) {
        if self.run.link != Link::Idle {
            self.end(Reason::ProtocolViolation, detail);
        }
    }

    fn greeted(&mut self, hello: Hello) {
        if let Some(why) = ineligible(&hello.capabilities, self.person_approves_tests()) {
            self.end(Reason::HarnessFailed, why);
        } else if let Some(live) = self.live() {
            let can_resume = hello.capabilities.resume;
            live.hello = Some(hello);
            // One that cannot resume starts over, from the saved work.
            self.run.oracle_frozen &= can_resume;
            self.step.effects.push(Effect::SendOrder);
        }
    }

    fn person_approves_tests(&self) -> bool {
        self.run.order.tier.person_approves_tests(self.run.order.quick)
    }

    fn event(&mut self, event: UnitEvent) {
        match event {
            UnitEvent::Observed { observation } => {
                let (phase, seen) = (self.run.phase, format!("{observation:?}"));
                if self.observed(observation).is_none() {
                    self.violation(format!("{seen} is out of order in phase {phase}"));
                }
            }
            UnitEvent::Finding(finding) => {
                self.run.review.truncate(FINDINGS_MAX - 1);
                self.run.review.push(finding.clone());
                self.step.events.push(Event::Finding(finding));
            }
            UnitEvent::Log { line: text, .. } | UnitEvent::Artifact { reference: text, .. } => {
                self.step.events.push(Event::Note { text });
            }
            UnitEvent::Error { detail, .. } => {
                self.step.events.push(Event::Note { text: detail.clone() });
                if let Some(live) = self.live() {
                    live.last_error = Some(detail);
                }
            }
            UnitEvent::Metric(_) => {}
        }
    }

    /// `None` means that the observation is illegal here.
    fn observed(&mut self, observation: Observation) -> Option<()> {
        let phase = self.run.phase;
        let live = self.live().filter(|live| !live.empty_diff && !live.gate_due && live.waiting.is_none())?;
        match (observation, phase) {
            (Observation::Provisioned, Phase::Provisioning) => {
                self.apply(Trigger::Provisioned);
                if self.run.oracle_frozen {
                    self.start_building(Trigger::OracleFrozen { gated: false });
                }
            }
            (Observation::OracleFrozen { test_files, needs_approval }, Phase::Spec) => {
                let commit = self.run.work.head.clone();
                self.run.oracle = Some(Oracle {
                    commit,
                    files: test_files,
                    effort: (self.run.spend, self.run.elapsed_ms),
                    ..Oracle::default()
                });
                if needs_approval || self.person_approves_tests() {
                    self.live()?.gate_due = true;
                } else {
                    self.run.oracle_frozen = true;
                    self.run.corrections.clear();
                    self.start_building(Trigger::OracleFrozen { gated: false });
                }
            }
            (Observation::BuildFinished, Phase::Building) => {
                self.run.attempt = Attempt::Built;
                self.run.corrections.clear();
                self.run.taken_over_from = None;
                self.apply(Trigger::BuildFinished);
                self.reopen_for_steering();
            }
            (Observation::ChecksPassed, Phase::Checking) => {
                self.run.review.clear();
                self.apply(Trigger::ChecksPassed);
            }
            (Observation::ChecksFailed, Phase::Checking) => self.correct(Trigger::ChecksFailed),
            (Observation::EmptyDiff, Phase::Checking) => live.empty_diff = true,
            (Observation::ReviewFinished { round, unresolved_blockers, checks_green }, Phase::Reviewing)
                if round == live.rounds + 1 =>
            {
                live.rounds = round;
                self.reviewed(round, unresolved_blockers == 0 && checks_green);
            }
            _ => return None,
        }
        Some(())
    }

    fn reviewed(&mut self, round: u32, clean: bool) {
        if !clean {
            let blockers =
                self.run.review.iter().filter(|found| found.severity == Severity::Blocker && !found.resolved);
            let describe = |found: &ostler_protocol::ReviewFinding| match &found.file {
                Some(file) => format!("The reviewer blocked the change: {} ({file})", found.title),
                None => format!("The reviewer blocked the change: {}", found.title),
            };
            // A governed run keeps its own list of them.
            self.run.corrections = blockers.filter(|_| self.run.governance.is_none()).map(describe).collect();
            self.correct(Trigger::ReviewFinished { gate_met: false });
        } else if self.run.order.quick {
            self.apply(Trigger::ReviewFinished { gate_met: true });
        } else {
            let gate_met = round >= self.run.order.review_rounds;
            self.run.reviewed = gate_met.then(|| self.run.work.head.clone());
            self.apply(Trigger::ReviewFinished { gate_met });
        }
    }

    /// Sends the work back for another attempt, if one is left.
    pub(super) fn correct(&mut self, trigger: Trigger) {
        self.run.attempt = Attempt::Due;
        if self.run.out_of_attempts() {
            self.give_up();
        } else if trigger == Trigger::Rejected {
            self.apply(trigger);
            self.spawn();
        } else {
            self.start_building(trigger);
        }
    }

    fn give_up(&mut self) {
        let used = text::count(self.run.attempts as usize, "attempt");
        let what =
            if self.run.attempts == 0 { "it does not pass".into() } else { format!("still not right after {used}") };
        let corrections = self.run.all_corrections();
        let open = corrections.iter().take(5).filter_map(|correction| correction.lines().next());
        let open: Vec<&str> = open.collect();
        self.end(Reason::AttemptsExhausted, format!("{what}\n{}", open.join("\n")));
    }

    pub(super) fn start_building(&mut self, trigger: Trigger) {
        self.apply(trigger);
        // A restart can come between the last attempt's verdict and the harness's report of it.
        if self.run.out_of_attempts() {
            self.give_up();
        } else if self.run.attempt == Attempt::Due {
            self.run.attempt = Attempt::Open;
            self.run.attempts += 1;
            self.step.events.push(Event::Attempt { number: self.run.attempts });
        }
    }

    fn request(&mut self, id: u64, request: Request) {
        let phase = self.run.phase;
        let Some(live) = self.live() else { return };
        match (request, phase) {
            (Request::Brief, Phase::Spec | Phase::Building | Phase::Checking | Phase::Reviewing) => {
                let brief = Brief {
                    work_due: self.run.attempt != Attempt::Built,
                    corrections: self.run.all_corrections(),
                    frozen_files: self.run.oracle.iter().flat_map(|oracle| oracle.files.clone()).collect(),
                };
                self.step.effects.push(Effect::Reply(Frame::reply(id, brief).into()));
            }
            (Request::Prepare, Phase::Spec | Phase::Building) => {
                live.waiting = Some(id);
                self.step.effects.push(Effect::Prepare);
            }
            (Request::Check, Phase::Checking) if !live.empty_diff => {
                live.waiting = Some(id);
                self.step.effects.push(Effect::Verify);
            }
            (Request::Gate(GateRequest { test_files, summary, .. }), Phase::Spec) if live.gate_due => {
                (live.waiting, live.gate_due) = (Some(id), false);
                if let Some(oracle) = &mut self.run.oracle {
                    oracle.commit = self.run.work.draft.clone().unwrap_or_else(|| self.run.work.head.clone());
                    (oracle.files, oracle.summary) = (test_files, summary);
                }
                self.apply(Trigger::OracleFrozen { gated: true });
            }
            (request, _) => self.violation(format!("{request:?} is out of order in phase {phase}")),
        }
    }

    /// Restarts the clocks, and gives the id of the request to answer.
    pub(super) fn stop_waiting(&mut self) -> Option<u64> {
        let now = self.now;
        let live = self.live()?;
        live.last_heard = now;
        live.waiting.take()
    }

    fn result(&mut self, result: UnitResult) {
        let phase = self.run.phase;
        let empty_diff = self.live().is_some_and(|live| live.empty_diff);
        let delivered = result.evidence.is_some_and(|evidence| {
            let is_reachable = match evidence.delivery {
                Delivery::Bundle { .. } => true,
                Delivery::Saved => evidence.head_sha == self.run.work.head,
                Delivery::Push => false,
            };
            is_reachable && evidence.branch == self.run.branch()
        });
        match (result.outcome, result.failure) {
            (UnitOutcome::Failed, Some(failure)) => {
                let reason = match failure.scope {
                    Scope::Agent => Reason::AgentFailed,
                    Scope::Harness => Reason::HarnessFailed,
                    Scope::Docker | Scope::Github | Scope::System => Reason::SystemError,
                };
                return self.end(reason, failure.detail);
            }
            (UnitOutcome::PrOpen, _) if phase == Phase::MergeCheck && delivered => {}
            (UnitOutcome::PrOpen, _) if phase == Phase::MergeCheck => {
                return self.violation(format!(
                    "the evidence must name the branch {}, and deliver a bundle",
                    self.run.branch()
                ));
            }
            (UnitOutcome::NoChange, _) if empty_diff => {}
            (outcome, _) => return self.violation(format!("result {outcome:?} does not fit the run in phase {phase}")),
        }
        self.run.link = Link::Delivered;
        self.step.effects.push(Effect::Stop(None));
    }
}
