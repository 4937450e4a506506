//! The protocol's tables, row by row.

use Phase::*;

use super::*;
use crate::run::Reason::*;

/// A run brought to `phase` in the ordinary way.
fn at(phase: Phase) -> Story {
    let mut story = match phase {
        Queued | Provisioning => Story::queued(Tier::Auto),
        Spec => Story::new(Tier::Auto),
        AwaitingOracleApproval => Story::at_gate(Tier::Tests),
        _ => Story::building(),
    };
    match phase {
        Provisioning => story.input(Input::Admitted).hello(|_| {}).input(Input::Message(Inbound::StartAck)),
        Checking => story.observe(Observation::BuildFinished),
        Reviewing => story.observe(Observation::BuildFinished).observe(Observation::ChecksPassed),
        MergeCheck => story.review(1, 0),
        PrOpen => story.review(1, 0).deliver().judge(Outcome::Verified, None),
        Done => story.review(1, 0).deliver().judge(Outcome::Verified, None).input(Input::Published(Ok(()))),
        NeedsHuman => story.input(Input::Exited),
        Phase::Halted => story.command(Command::Halt).input(Input::Exited),
        Failed => story.command(Command::Abandon).input(Input::Exited),
        _ => &mut story,
    };
    assert_eq!(story.run.phase, phase);
    story
}

const WITH_A_HARNESS: [Phase; 7] =
    [Provisioning, Spec, AwaitingOracleApproval, Building, Checking, Reviewing, MergeCheck];

impl Story {
    fn event(&mut self, event: UnitEvent) -> &mut Self {
        self.input(Input::Message(Inbound::Event(event)))
    }

    fn claim(&mut self, cost_usd: f64) -> &mut Self {
        self.event(UnitEvent::Metric(Metric { cost_usd, tokens_in: 10, ..Metric::default() }))
    }

    fn result(&mut self, outcome: UnitOutcome, failure: Option<Failure>) -> &mut Self {
        self.input(Input::Message(Inbound::Result(UnitResult { outcome, evidence: None, failure })))
    }

    #[track_caller]
    fn ends(&mut self, phase: Phase, reason: Reason) -> &mut Self {
        assert!(self.run.is_stopping());
        self.input(Input::Exited).is(phase, Some(reason))
    }
}

#[test]
fn each_observation_is_legal_in_one_phase() {
    let review =
        |unresolved_blockers, checks_green| Observation::ReviewFinished { round: 1, unresolved_blockers, checks_green };
    let rows = [
        (Observation::Provisioned, Provisioning, Spec),
        (Observation::OracleFrozen { test_files: vec![], needs_approval: false }, Spec, Building),
        (Observation::BuildFinished, Building, Checking),
        (Observation::ChecksPassed, Checking, Reviewing),
        (Observation::ChecksFailed, Checking, Building),
        (Observation::EmptyDiff, Checking, Checking),
        (review(0, true), Reviewing, MergeCheck),
        (review(1, true), Reviewing, Building),
        (review(0, false), Reviewing, Building),
    ];
    for (observation, from, to) in rows {
        assert!(!at(from).observe(observation.clone()).is(to, None).run.is_stopping());
        for elsewhere in WITH_A_HARNESS.into_iter().filter(|phase| *phase != from) {
            at(elsewhere).observe(observation.clone()).ends(Failed, ProtocolViolation);
        }
    }
}

#[test]
fn a_round_out_of_sequence_and_work_after_an_empty_diff_are_violations() {
    let second = Observation::ReviewFinished { round: 2, unresolved_blockers: 0, checks_green: true };
    at(Reviewing).observe(second).ends(Failed, ProtocolViolation);
    at(Checking).observe(Observation::EmptyDiff).observe(Observation::ChecksPassed).ends(Failed, ProtocolViolation);
}

#[test]
fn logs_findings_artifacts_and_errors_are_kept_and_move_nothing() {
    let finding =
        ReviewFinding { round: 1, severity: Severity::Blocker, title: "t".into(), file: None, resolved: false };
    for event in [
        UnitEvent::Log { stream: Stream::Agent, line: "a line".into() },
        UnitEvent::Finding(finding),
        UnitEvent::Artifact { kind: ArtifactKind::Diff, reference: "d".into() },
        UnitEvent::Error { scope: Scope::Harness, retryable: false, detail: "oops".into() },
    ] {
        let mut run = at(Building).run;
        let step = run.handle(0, Input::Message(Inbound::Event(event))).unwrap();
        assert_eq!((step.events.len(), step.effects.len(), run.phase), (1, 0, Building));
    }
}

#[test]
fn claimed_spend_counts_while_draining_and_never_on_top_of_the_gateways() {
    let mut story = at(Building);
    story.claim(4.0).claim(-3.0).is(Building, None).claim(2.0).claim(1.0).ends(NeedsHuman, UsdCap);
    assert_eq!((story.run.spend.cost, story.run.soft_caps), (MicroUsd(7_000_000), true));
    assert_eq!(at(Building).input(Input::Reserved(Spend::default())).claim(9.0).run.spend, Spend::default());
    let mut story = at(Building);
    story.run.caps.tokens = Some(15);
    story.claim(0.0).claim(0.0).ends(NeedsHuman, TokenCap);
}

#[test]
fn eligibility_follows_from_capabilities() {
    let greet = |tier, declare| Story::queued(tier).input(Input::Admitted).hello(declare).effects.clone();
    assert_eq!(greet(Tier::Auto, |can| can.gates.clear()), [Effect::SendOrder]);
    assert!(!greet(Tier::Tests, |can| can.gates.clear()).contains(&Effect::SendOrder));
    assert!(!greet(Tier::Auto, |can| can.delivery = DeliveryKind::Push).contains(&Effect::SendOrder));
}

#[test]
fn a_slow_or_disorderly_start_fails() {
    Story::queued(Tier::Auto).input(Input::Admitted).input(Input::Launched).wait(30_000).ends(Failed, HarnessFailed);
    Story::queued(Tier::Auto).input(Input::Admitted).hello(|_| {}).wait(30_000).ends(Failed, HarnessFailed);
    Story::queued(Tier::Auto).input(Input::Admitted).hello(|_| {}).input(Input::Exited).is(Failed, Some(HarnessFailed));
    Story::queued(Tier::Auto)
        .input(Input::Admitted)
        .hello(|_| {})
        .observe(Observation::Provisioned)
        .ends(Failed, ProtocolViolation);
    at(Provisioning).wait(600_000).ends(Failed, HarnessFailed);
}

#[test]
fn a_gate_that_is_not_due_is_a_violation() {
    let gate =
        Request::Gate(GateRequest { gate: Gate::Oracle, test_files: vec![], hash: "h".into(), summary: "s".into() });
    for phase in WITH_A_HARNESS {
        at(phase).ask(gate.clone()).ends(Failed, ProtocolViolation);
    }
}

#[test]
fn the_gates_answer_reaches_the_harness_once() {
    let reply = |approved, edited_test_files| {
        [Effect::Reply(Frame::reply(7, GateReply { approved, edited_test_files }).into())]
    };
    let mut story = at(AwaitingOracleApproval);
    assert_eq!(story.command(Command::Reject { note: None }).is(Spec, None).effects, reply(false, vec![]));
    story.refused(Command::Approve);

    let (mut story, files) = (at(AwaitingOracleApproval), vec!["t.py".to_owned()]);
    story.command(Command::ApproveEdited { commit: "edited".into(), files: files.clone() }).is(Building, None);
    assert_eq!(story.effects, reply(true, files.clone()));
    assert_eq!(story.run.oracle.map(|oracle| (oracle.commit, oracle.files)), Some(("edited".into(), files)));
}

#[test]
fn the_command_matrix() {
    let commands = [
        Command::Abandon,
        Command::Halt,
        resume(),
        Command::Approve,
        Command::Reject { note: None },
        Command::Ship,
        Command::Land,
    ];
    let rows = [Queued, Provisioning, Spec, Building, Checking, Reviewing, MergeCheck].map(|phase| (phase, "yy-----"));
    let more = [
        (AwaitingOracleApproval, "yy-yy--"),
        (PrOpen, "y------"),
        (NeedsHuman, "yyy----"),
        (Phase::Halted, "yyy----"),
        (Done, "------y"),
        (Failed, "-------"),
    ];
    for (phase, expected) in rows.into_iter().chain(more) {
        let answer =
            |command: &Command| if at(phase).run.handle(0, command.clone().into()).is_ok() { 'y' } else { '-' };
        assert_eq!(commands.iter().map(answer).collect::<String>(), expected, "in {phase}");
    }
    for phase in WITH_A_HARNESS.into_iter().chain([Queued, NeedsHuman]) {
        at(phase).command(Command::Halt).input(Input::Exited).is(Phase::Halted, Some(Reason::Halted));
        at(phase).command(Command::Abandon).input(Input::Exited).is(Failed, Some(Abandoned));
    }
}

#[test]
fn a_harness_that_cannot_halt_or_resume_is_stopped_and_starts_over() {
    let mut story = Story::queued(Tier::Auto);
    let start = |story: &mut Story| {
        story.hello(|can| (can.halt, can.resume) = (false, false)).input(Input::Message(Inbound::StartAck));
        story.observe(Observation::Provisioned).is(Spec, None).freeze();
    };
    start(story.input(Input::Admitted));
    assert_eq!(story.command(Command::Halt).effects, [Effect::Cancel, Effect::Stop(None)]);
    start(story.input(Input::Exited).command(resume()));
    assert_eq!(story.run.attempts, 1);
}

#[test]
fn abandon_drops_a_verification_in_flight() {
    let mut story = at(MergeCheck);
    assert_eq!(story.deliver().command(Command::Abandon).effects, [Effect::Cancel]);
    story.judge(Outcome::Verified, None).is(Failed, Some(Abandoned));
}

#[test]
fn a_repeated_command_does_nothing() {
    let halt = Input::Command { id: Some("c1".into()), command: Command::Halt };
    let mut story = at(Building);
    story.input(halt.clone()).input(Input::Exited).command(resume()).greet();
    assert!(!story.input(halt).run.is_stopping());
}

#[test]
fn a_result_must_fit_the_phase_and_a_failure_fits_any() {
    for phase in WITH_A_HARNESS {
        at(phase).result(UnitOutcome::NoChange, None).ends(Failed, ProtocolViolation);
        at(phase).result(UnitOutcome::PrOpen, None).ends(Failed, ProtocolViolation);
        for (scope, reason) in
            [(Scope::Agent, AgentFailed), (Scope::Harness, HarnessFailed), (Scope::System, SystemError)]
        {
            let mut story = at(phase);
            story.result(UnitOutcome::Failed, Some(Failure { scope, detail: "its words".into() })).ends(Failed, reason);
            assert_eq!(story.run.detail.as_deref(), Some("its words"));
        }
    }
    at(Reviewing).deliver().is(Failed, Some(ProtocolViolation));
}

#[test]
fn each_verdict_on_a_delivery() {
    for (outcome, phase, reason) in [
        (Outcome::Verified, PrOpen, None),
        (Outcome::Rejected, Provisioning, None),
        (Outcome::NoChange, Failed, Some(HarnessFailed)),
        (Outcome::Tampered, NeedsHuman, Some(Tampering)),
        (Outcome::MergeConflict, NeedsHuman, Some(MergeConflict)),
        (Outcome::Unrunnable, NeedsHuman, Some(ChecksUnrunnable)),
    ] {
        at(MergeCheck).deliver().judge(outcome, None).is(phase, reason);
    }
    at(PrOpen).input(Input::Published(Err("locked".into()))).is(NeedsHuman, Some(PublishFailed));
}
