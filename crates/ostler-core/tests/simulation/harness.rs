//! A harness that mostly follows the protocol.

use fastrand::Rng;
use ostler_core::lifecycle::Phase;
use ostler_core::run::{Attempt, Run, Save, Tier};
use ostler_core::supervisor::Input;
use ostler_protocol::*;

#[derive(Default)]
pub struct Harness {
    /// What it has decided to say, last first.
    script: Vec<Input>,
    pub has_order: bool,
    /// The request that it waits on.
    pub waiting: Option<u64>,
    /// What Ostler's check told it to report.
    pub told: Option<Observation>,
    pub is_stopping: bool,
    /// It checks its own work, as a third party's does.
    claims: bool,
    requests: u64,
    rounds: u32,
}

fn observed(observation: Observation) -> Input {
    Input::Message(Inbound::Event(UnitEvent::Observed { observation }))
}

fn gate() -> Request {
    Request::Gate(GateRequest { gate: Gate::Oracle, test_files: vec![], hash: String::new(), summary: String::new() })
}

fn save(random: &mut Rng) -> Input {
    Input::Saved(Save { head: format!("commit {}", random.u32(..)), ..Save::default() })
}

fn result(run: &Run, outcome: UnitOutcome) -> Input {
    let (test, head_sha) = (TestClaim { command: "true".into(), exit_code: 0 }, run.work.head.clone());
    let evidence = Evidence { branch: run.branch(), head_sha, delivery: Delivery::Saved, test, oracle_hash: None };
    let failure = Some(Failure { scope: Scope::Agent, detail: "it gave up".into() });
    Input::Message(Inbound::Result(UnitResult { outcome, evidence: Some(evidence), failure }))
}

impl Harness {
    pub fn new(random: &mut Rng) -> Self {
        let (isolation, metering, delivery) = (Isolation::Host, Metering::None, DeliveryKind::Bundle);
        let (resume, halt) = (random.u8(..8) > 0, random.bool());
        let capabilities = Capabilities { isolation, metering, gates: vec![Gate::Oracle], delivery, resume, halt };
        let harness = HarnessInfo { name: "simulated".into(), version: "1".into() };
        let hello = Hello { protocol_version: VERSION.into(), harness, capabilities, extensions: vec![] };
        let script = vec![Input::Message(Inbound::Hello(hello)), Input::Launched];
        Self { script, claims: random.bool(), ..Self::default() }
    }

    pub fn take_order(&mut self) {
        (self.has_order, self.script) = (true, vec![Input::Message(Inbound::StartAck)]);
    }

    pub fn next(&mut self, run: &Run, random: &mut Rng) -> Option<Input> {
        if self.is_stopping && random.bool() {
            return Some(Input::Exited);
        }
        if self.script.is_empty() && self.has_order && self.waiting.is_none() {
            self.script = self.plan(run, random);
            self.script.reverse();
        }
        let input = self.script.pop()?;
        if let Input::Message(Inbound::Request { id, .. }) = input {
            self.waiting = Some(id);
        }
        Some(input)
    }

    fn ask(&mut self, request: Request) -> Input {
        self.requests += 1;
        Input::Message(Inbound::Request { id: self.requests, request })
    }

    fn plan(&mut self, run: &Run, random: &mut Rng) -> Vec<Input> {
        match run.phase {
            Phase::Provisioning => vec![observed(Observation::Provisioned)],
            Phase::Spec | Phase::Building if random.u8(..6) == 0 => vec![self.ask(Request::Prepare)],
            Phase::Spec => {
                let needs_approval = random.u8(..8) == 0;
                let frozen = observed(Observation::OracleFrozen { test_files: vec![], needs_approval });
                let is_gated = needs_approval || run.order.tier != Tier::Auto && !run.order.quick;
                [save(random), frozen].into_iter().chain(is_gated.then(|| self.ask(gate()))).collect()
            }
            Phase::Building if run.attempt == Attempt::Built => vec![observed(Observation::BuildFinished)],
            Phase::Building => {
                vec![Input::Steered(run.steering.len()), save(random), observed(Observation::BuildFinished)]
            }
            Phase::Checking => match self.told.take() {
                Some(Observation::EmptyDiff) => {
                    vec![observed(Observation::EmptyDiff), result(run, UnitOutcome::NoChange)]
                }
                Some(observation) => vec![observed(observation)],
                None if self.claims => vec![observed(Observation::ChecksPassed)],
                None => vec![self.ask(Request::Check)],
            },
            Phase::Reviewing => {
                self.rounds += 1;
                let unresolved_blockers = (random.u8(..6) == 0).into();
                vec![observed(Observation::ReviewFinished {
                    round: self.rounds,
                    unresolved_blockers,
                    checks_green: true,
                })]
            }
            Phase::MergeCheck => vec![result(run, UnitOutcome::PrOpen)],
            _ => vec![],
        }
    }

    /// Something that it should not do just now, most likely.
    pub fn misbehave(&mut self, run: &Run, random: &mut Rng) -> Input {
        match random.u8(..12) {
            0 => Input::Violation("nonsense".into()),
            1 => result(run, random.choice([UnitOutcome::PrOpen, UnitOutcome::NoChange, UnitOutcome::Failed]).unwrap()),
            2 => observed(Observation::ChecksPassed),
            3 => observed(Observation::BuildFinished),
            4 => observed(Observation::ReviewFinished { round: 1, unresolved_blockers: 0, checks_green: true }),
            5..=7 => save(random),
            _ => Input::Exited,
        }
    }
}
