//! What must hold after every step, judged from the world's own books.

use std::collections::HashSet;

use ostler_core::lifecycle::Phase;
use ostler_core::money::MicroUsd;
use ostler_core::run::{Run, Tier};
use ostler_core::supervisor::{Command, Effect, Event, Step};
use ostler_core::verdict::Outcome;

#[derive(Default)]
pub struct Books {
    /// What the provider will bill.
    pub billed: u64,
    /// The latest outcome that the verifier really gave, and for which commit.
    pub judged: Option<(Outcome, String)>,
    ledger: u64,
    obeyed: HashSet<String>,
    shipped: bool,
    landings: u32,
}

pub fn require(holds: bool, otherwise: &str) -> Result<(), String> {
    holds.then_some(()).ok_or_else(|| otherwise.into())
}

impl Books {
    pub fn audit(&mut self, before: &Run, run: &Run, step: &Step, command_id: Option<String>) -> Result<(), String> {
        self.ledger += step.charges.iter().map(|charge| charge.spend.cost.0).sum::<u64>();
        require(self.ledger == run.spend.cost.0, "the ledger and the run disagree")?;
        require(MicroUsd(self.billed) <= run.spend.plus(run.reserved).cost, "spend is unaccounted for")?;
        require(MicroUsd(self.billed) <= run.caps.usd, "the spending cap is passed")?;
        require(run.elapsed_ms <= run.caps.time_ms, "the time cap is passed")?;
        require(run.attempts <= run.caps.attempts, "the cap on attempts is passed")?;
        require(
            run.attempts >= before.attempts && run.elapsed_ms >= before.elapsed_ms,
            "an attempt or time is refunded",
        )?;
        require(!before.phase.is_terminal() || run.phase == before.phase, "an ended run moved")?;
        let is_repeat = command_id.is_some_and(|id| !self.obeyed.insert(id));
        require(!is_repeat || *step == Step::default(), "a command is obeyed twice")?;

        for event in &step.events {
            match event {
                Event::Command { command: command @ (Command::Approve | Command::Reject { .. } | Command::Ship) } => {
                    require(before.decision().is_some(), "a decision that is not open is answered")?;
                    require(run.decision().is_none(), "a decision stays open after its answer")?;
                    self.shipped |= *command == Command::Ship;
                }
                Event::Attempt { number } => require(*number == before.attempts + 1, "an attempt is refunded")?,
                Event::Landed { .. } => self.landings += 1,
                _ => {}
            }
        }
        require(self.landings <= 1, "the change lands twice")?;

        let is_judged =
            |outcome| self.judged.as_ref().is_some_and(|judged| *judged == (outcome, run.work.head.clone()));
        let goes_out = step.effects.iter().any(|effect| matches!(effect, Effect::Publish | Effect::Land));
        require(
            !(goes_out || run.phase == Phase::Done) || is_judged(Outcome::Verified),
            "a change goes out without a verdict",
        )?;
        require(
            run.phase != Phase::NoChange || is_judged(Outcome::NoChange),
            "no change is believed without a verdict",
        )?;
        require(!goes_out || run.order.tier != Tier::Ship || self.shipped, "a change goes out that nobody shipped")?;
        let needs_approval = run.order.tier != Tier::Auto && !run.order.quick;
        let is_approved = run.oracle.as_ref().is_some_and(|oracle| oracle.approved_by_person);
        require(
            run.phase != Phase::Building || !needs_approval || is_approved,
            "it builds on tests that nobody approved",
        )
    }
}
