mod rows;

use ostler_protocol::*;

use super::*;
use crate::money::MicroUsd;
use crate::run::{CapChanges, Caps, Decision, Order, Tier};
use crate::verdict::{Finding, FindingKind};

struct Story {
    run: Run,
    now: Millis,
    effects: Vec<Effect>,
}

impl Story {
    fn queued(tier: Tier) -> Self {
        let order = Order { id: "r1".into(), start: "head".into(), tier, review_rounds: 1, ..Order::default() };
        Self { run: Run::new(order, Caps::default()), now: 0, effects: Vec::new() }
    }

    /// A run whose harness has reached the spec phase.
    fn new(tier: Tier) -> Self {
        let mut story = Self::queued(tier);
        story.input(Input::Admitted).greet();
        story
    }

    fn building() -> Self {
        let mut story = Self::new(Tier::Auto);
        story.freeze();
        story
    }

    fn at_gate(tier: Tier) -> Self {
        let mut story = Self::new(tier);
        let gate = GateRequest { gate: Gate::Oracle, test_files: vec![], hash: "h".into(), summary: "s".into() };
        story.freeze().ask(Request::Gate(gate));
        story
    }

    fn input(&mut self, input: Input) -> &mut Self {
        self.effects = self.run.handle(self.now, input).unwrap().effects;
        self
    }

    fn command(&mut self, command: Command) -> &mut Self {
        self.input(command.into())
    }

    fn refused(&mut self, command: Command) -> Refusal {
        let before = self.run.clone();
        let refusal = self.run.handle(self.now, command.into()).unwrap_err();
        assert_eq!(self.run, before);
        refusal
    }

    fn greet(&mut self) -> &mut Self {
        self.hello(|_| {}).input(Input::Message(Inbound::StartAck)).observe(Observation::Provisioned)
    }

    fn hello(&mut self, declare: fn(&mut Capabilities)) -> &mut Self {
        assert!(self.effects.contains(&Effect::Spawn));
        let mut capabilities = Capabilities {
            isolation: Isolation::Container,
            metering: Metering::None,
            gates: vec![Gate::Oracle],
            delivery: DeliveryKind::Bundle,
            resume: true,
            halt: true,
        };
        declare(&mut capabilities);
        let harness = HarnessInfo { name: "story".into(), version: "1".into() };
        let hello = Hello { protocol_version: VERSION.into(), harness, capabilities, extensions: vec![] };
        self.input(Input::Launched).input(Input::Message(Inbound::Hello(hello)))
    }

    fn observe(&mut self, observation: Observation) -> &mut Self {
        self.input(Input::Message(Inbound::Event(UnitEvent::Observed { observation })))
    }

    fn ask(&mut self, request: Request) -> &mut Self {
        self.input(Input::Message(Inbound::Request { id: 7, request }))
    }

    fn freeze(&mut self) -> &mut Self {
        self.observe(Observation::OracleFrozen { test_files: vec![], needs_approval: false })
    }

    fn judge(&mut self, outcome: Outcome, finding: Option<FindingKind>) -> &mut Self {
        let mut verdict = Verdict::new(outcome, &self.run.order.base, "head", true);
        (verdict.patch, verdict.tree) = (Some("patch".into()), Some("tree".into()));
        verdict.findings.extend(finding.map(|kind| Finding::new(kind, "a test", "is wrong")));
        self.input(Input::Verdict(Box::new(verdict)))
    }

    fn check(&mut self, outcome: Outcome, finding: Option<FindingKind>) -> &mut Self {
        self.observe(Observation::BuildFinished).ask(Request::Check).judge(outcome, finding)
    }

    fn review(&mut self, round: u32, unresolved_blockers: u32) -> &mut Self {
        self.check(Outcome::Verified, None).observe(Observation::ChecksPassed);
        self.observe(Observation::ReviewFinished { round, unresolved_blockers, checks_green: true })
    }

    fn deliver(&mut self) -> &mut Self {
        let test = TestClaim { command: "true".into(), exit_code: 0 };
        let (branch, head_sha) = (self.run.branch(), "head".into());
        let evidence = Evidence { branch, head_sha, delivery: Delivery::Saved, test, oracle_hash: None };
        let result = UnitResult { outcome: UnitOutcome::PrOpen, evidence: Some(evidence), failure: None };
        self.input(Input::Message(Inbound::Result(result))).input(Input::Exited)
    }

    fn wait(&mut self, millis: Millis) -> &mut Self {
        self.now += millis;
        self.input(Input::Tick)
    }

    #[track_caller]
    fn is(&mut self, phase: Phase, reason: Option<Reason>) -> &mut Self {
        assert_eq!((self.run.phase, self.run.reason), (phase, reason));
        self
    }
}

fn resume() -> Command {
    Command::resume(CapChanges::default())
}

#[test]
fn a_run_is_done_only_after_ostlers_own_verdict() {
    let mut story = Story::building();
    story.review(1, 0).deliver().is(Phase::MergeCheck, None);
    assert_eq!(story.effects, [Effect::Verify]);
    story.input(Input::Published(Ok(()))).is(Phase::MergeCheck, None);
    story.judge(Outcome::Verified, None).input(Input::Published(Ok(()))).is(Phase::Done, None);
}

#[test]
fn three_attempts_are_made_and_a_person_can_grant_more() {
    let mut story = Story::building();
    for attempt in 1..=3 {
        assert_eq!(story.run.attempts, attempt);
        story.check(Outcome::Rejected, Some(FindingKind::TestFailed)).observe(Observation::ChecksFailed);
    }
    story.input(Input::Exited).is(Phase::NeedsHuman, Some(Reason::AttemptsExhausted));
    assert_eq!(story.refused(resume()).remedy, "ostler resume r1 --attempts 4");
    story.refused(Command::Approve);
    story.command(Command::resume(CapChanges { attempts: Some(4), ..CapChanges::default() })).greet();
    assert_eq!((story.run.attempts, &story.run.corrections[..]), (4, &["a test: is wrong".to_owned()][..]));
}

#[test]
fn a_blocker_costs_an_attempt_and_the_round_floor_does_not() {
    let mut story = Story::building();
    story.run.order.review_rounds = 3;
    story.review(1, 1).is(Phase::Building, None).review(2, 0).is(Phase::Building, None);
    story.review(3, 0).is(Phase::MergeCheck, None);
    assert_eq!(story.run.attempts, 2);
}

#[test]
fn a_rejection_on_the_merged_tree_goes_back_to_the_agent() {
    let mut story = Story::building();
    story.review(1, 0).deliver().judge(Outcome::Rejected, Some(FindingKind::TestFailed));
    story.is(Phase::Provisioning, None).greet().is(Phase::Building, None);
    assert_eq!(story.run.attempts, 2);
}

#[test]
fn tampering_waits_for_a_person_whose_approval_names_the_patch() {
    let mut story = Story::building();
    story.check(Outcome::Tampered, Some(FindingKind::TestChanged)).input(Input::Exited);
    story.is(Phase::NeedsHuman, Some(Reason::Tampering)).refused(Command::Ship);
    story.command(Command::Approve).greet().refused(Command::Approve);
    story.review(1, 0).is(Phase::MergeCheck, None);
    assert_eq!(story.run.attempts, 1);
    assert_eq!(story.run.exception.unwrap().patch, "patch");
}

#[test]
fn the_gate_stops_both_clocks() {
    let mut story = Story::at_gate(Tier::Tests);
    assert_eq!((story.run.decision(), story.run.deadline()), (Some(Decision::Tests), None));
    story.wait(86_400_000).command(Command::Approve).wait(1).is(Phase::Building, None);
    assert_eq!((story.run.elapsed_ms, story.run.is_stopping()), (1, false));
}

#[test]
fn a_harness_cannot_skip_the_gate() {
    let mut story = Story::new(Tier::Tests);
    story.freeze().observe(Observation::BuildFinished).input(Input::Exited);
    story.is(Phase::Failed, Some(Reason::ProtocolViolation));
}

#[test]
fn unapproved_tests_are_proposed_again_after_a_halt() {
    let mut story = Story::at_gate(Tier::Tests);
    story.command(Command::Halt).refused(Command::Approve);
    story.input(Input::Exited).command(resume()).greet().is(Phase::Spec, None);
}

#[test]
fn the_ship_tier_waits_across_a_restart() {
    let mut story = Story::at_gate(Tier::Ship);
    story.input(Input::Restarted { needs_key: false }).command(Command::Approve).greet();
    story.review(1, 0).deliver().judge(Outcome::Verified, None).input(Input::Restarted { needs_key: false });
    story.is(Phase::NeedsHuman, Some(Reason::AwaitingShip)).refused(Command::Land);
    story.command(Command::Ship).input(Input::Published(Ok(()))).is(Phase::Done, None);
    assert_eq!(story.run.attempts, 1);
}

#[test]
fn draining_keeps_saves_and_the_first_cause() {
    let mut story = Story::building();
    story.input(Input::Interrupt(Reason::UsdCap, "spent".into())).observe(Observation::BuildFinished).wait(3_600_000);
    let save = Save { head: "head".into(), draft: Some("draft".into()), aside: vec![] };
    story.input(Input::Saved(save.clone())).is(Phase::Building, None);
    story.input(Input::Exited).is(Phase::NeedsHuman, Some(Reason::UsdCap));
    assert_eq!(story.run.work, save);
}

#[test]
fn abandon_replaces_a_halt_in_progress() {
    let mut story = Story::building();
    story.command(Command::Halt).command(Command::Abandon).input(Input::Exited);
    story.is(Phase::Failed, Some(Reason::Abandoned)).refused(resume());
}

#[test]
fn silence_stalls_and_resuming_continues_the_attempt() {
    let mut story = Story::building();
    assert_eq!(story.run.deadline(), Some(600_000));
    story.wait(600_000).input(Input::Exited).is(Phase::NeedsHuman, Some(Reason::Stalled));
    story.command(resume()).greet().wait(1_200_000).input(Input::Exited).is(Phase::NeedsHuman, Some(Reason::TimeCap));
    assert!(story.refused(resume()).remedy.contains("--max-time"));
    assert_eq!(story.run.attempts, 1);
}

#[test]
fn a_restart_charges_requests_in_flight_and_not_the_downtime() {
    let mut story = Story::building();
    story.input(Input::Reserved(Spend { cost: MicroUsd(900), ..Spend::default() }));
    story.now += 86_400_000;
    story.input(Input::Restarted { needs_key: false }).greet().is(Phase::Building, None);
    let run = story.run;
    assert_eq!((run.spend.cost, run.estimated, run.elapsed_ms, run.attempts), (MicroUsd(900), true, 0, 1));
}

#[test]
fn no_change_is_believed_only_once_verified() {
    for (outcome, phase) in [(Outcome::NoChange, Phase::NoChange), (Outcome::Verified, Phase::Failed)] {
        let mut story = Story::building();
        let result = UnitResult { outcome: UnitOutcome::NoChange, evidence: None, failure: None };
        story.observe(Observation::BuildFinished).observe(Observation::EmptyDiff);
        story.input(Input::Message(Inbound::Result(result))).input(Input::Exited).is(Phase::Checking, None);
        assert_eq!(story.judge(outcome, None).run.phase, phase);
    }
}

#[test]
fn a_late_message_reopens_the_attempt() {
    let mut story = Story::building();
    story.command(Command::Steer { message: "also this".into() }).is(Phase::Building, None);
    story.observe(Observation::BuildFinished).input(Input::Exited).greet().is(Phase::Building, None);
    story.input(Input::Steered(1)).review(1, 0).deliver().command(Command::Steer { message: "and this".into() });
    story.greet().is(Phase::Building, None);
    assert_eq!(story.run.attempts, 1);
}

#[test]
fn a_lost_harness_pauses_the_run() {
    Story::building().input(Input::Exited).is(Phase::NeedsHuman, Some(Reason::HarnessLost));
}

#[test]
fn a_restart_after_the_last_verdict_grants_no_further_attempt() {
    let mut story = Story::building();
    story.run.caps.attempts = 1;
    story.check(Outcome::Rejected, Some(FindingKind::TestFailed)).input(Input::Restarted { needs_key: false }).greet();
    story.input(Input::Exited).is(Phase::NeedsHuman, Some(Reason::AttemptsExhausted));
}
