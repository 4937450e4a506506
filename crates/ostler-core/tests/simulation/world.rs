//! Everything around the supervisor: the driver and its store, the gateway, the verifier, a clock and a person.

use fastrand::Rng;
use ostler_core::Millis;
use ostler_core::lifecycle::Phase;
use ostler_core::money::{MicroUsd, Spend};
use ostler_core::run::{CapChanges, Caps, Decision, Order, Reason, Run, Tier};
use ostler_core::supervisor::{Charge, Command, Effect, Input};
use ostler_core::verdict::{Finding, FindingKind, Outcome, Verdict};
use ostler_protocol::Checked;

use crate::Supervisor;
use crate::harness::Harness;
use crate::promises::{Books, require};

const CALM_STEPS_MAX: usize = 2000;

type Held = Result<(), String>;

struct World {
    supervisor: Supervisor,
    random: Rng,
    now: Millis,
    /// As the store holds it.
    run: Run,
    books: Books,
    harness: Option<Harness>,
    /// Effects in flight, each with the commit that it began on.
    jobs: Vec<(Effect, String)>,
    /// Model requests in flight: the worst case, and the real cost.
    requests: Vec<(u64, u64)>,
    sent: Vec<(String, Command)>,
    store_fails_next: bool,
}

fn usd(micro: u64) -> Spend {
    Spend { cost: MicroUsd(micro), ..Spend::default() }
}

pub fn simulate(seed: u64, supervisor: Supervisor) -> Result<Run, String> {
    let mut random = Rng::with_seed(seed);
    let tier = random.choice([Tier::Auto, Tier::Tests, Tier::Ship]).unwrap();
    let (quick, land, review_rounds) = (random.bool(), random.bool(), random.u32(1..3));
    let order = Order {
        id: "r".into(),
        base: "base".into(),
        start: "base".into(),
        tier,
        quick,
        land,
        review_rounds,
        ..Order::default()
    };
    let run = Run::new(order, Caps { usd: MicroUsd(1000), attempts: random.u32(1..5), ..Caps::default() });
    let (books, jobs, requests, sent) = Default::default();
    let mut world =
        World { supervisor, random, now: 0, run, books, harness: None, jobs, requests, sent, store_fails_next: false };
    world.play().map_err(|broken| format!("seed {seed}: {broken}\n{:?}", world.run))?;
    Ok(world.run)
}

impl World {
    fn play(&mut self) -> Held {
        self.feed(Input::Created)?;
        let calm = self.random.u32(8..120);
        for _ in 0..self.random.usize(..250) {
            match self.random.u32(..calm) {
                0 => self.restart()?,
                1 => self.store_fails_next = true,
                2 => self.command()?,
                3 => self.pass_time()?,
                4 => self.misbehave()?,
                5 | 6 => self.request()?,
                _ if self.run.is_settled() => self.carry_on()?,
                _ => self.progress()?,
            }
        }
        self.store_fails_next = false;
        for _ in 0..CALM_STEPS_MAX {
            let is_quiet = self.harness.is_none() && self.jobs.is_empty();
            if self.run.is_at_rest() && is_quiet || self.run.decision() == Some(Decision::Tests) {
                return Ok(());
            }
            self.progress()?;
        }
        Err("the run never settles".into())
    }

    /// Commits a step and performs its effects. A failed commit stops everything, as a crash would.
    fn feed(&mut self, input: Input) -> Held {
        let command_id = if let Input::Command { id, .. } = &input { id.clone() } else { None };
        let mut next = self.run.clone();
        let Ok(step) = (self.supervisor)(&mut next, self.now, input) else {
            return require(next == self.run, "a refused command changed the run");
        };
        if std::mem::take(&mut self.store_fails_next) {
            return if command_id.is_some() { Ok(()) } else { self.restart() };
        }
        let before = std::mem::replace(&mut self.run, next);
        self.books.audit(&before, &self.run, &step, command_id)?;
        step.effects.into_iter().try_for_each(|effect| self.perform(effect))
    }

    fn perform(&mut self, effect: Effect) -> Held {
        match (effect, &mut self.harness) {
            (Effect::Spawn, Some(_)) => return Err("two harnesses run at once".into()),
            (Effect::Spawn, None) => self.harness = Some(Harness::new(&mut self.random)),
            (Effect::SendOrder, Some(harness)) => harness.take_order(),
            (Effect::Stop(_), Some(harness)) => harness.is_stopping = true,
            (Effect::Reply(frame), Some(harness)) => {
                require(harness.waiting.take() == frame.id, "a request is answered twice")?;
                let checked = frame.result.and_then(|result| serde_json::from_value::<Checked>(result).ok());
                harness.told = checked.map(|checked| checked.observation);
            }
            (Effect::SendOrder | Effect::Stop(_) | Effect::Reply(_), None) => {
                return Err("no harness is listening".into());
            }
            (Effect::Cancel, _) => self.jobs.retain(|(job, _)| matches!(job, Effect::Publish | Effect::Land)),
            (job, _) => self.jobs.push((job, self.run.work.head.clone())),
        }
        Ok(())
    }

    fn restart(&mut self) -> Held {
        (self.harness, self.jobs, self.requests) = Default::default();
        self.now += self.random.u64(..86_400_000);
        let needs_key = self.random.u8(..4) == 0;
        self.feed(Input::Restarted { needs_key })
    }

    fn progress(&mut self) -> Held {
        if let Some((worst, cost)) = self.requests.pop_if(|_| self.random.bool()) {
            let charge = Charge { agent: "a".into(), model: "m".into(), spend: usd(cost), estimated: false };
            return self.feed(Input::Charged { reserved: usd(worst), charge });
        }
        if !self.jobs.is_empty() && self.random.bool() {
            let (job, head) = self.jobs.swap_remove(self.random.usize(..self.jobs.len()));
            let input = self.finish(&job, &head);
            return self.feed(input);
        }
        let said = self.harness.as_mut().and_then(|harness| harness.next(&self.run, &mut self.random));
        said.map_or(Ok(()), |input| self.hear(input))
    }

    fn misbehave(&mut self) -> Held {
        let working = self.harness.as_mut().filter(|harness| harness.waiting.is_none());
        working.map(|harness| harness.misbehave(&self.run, &mut self.random)).map_or(Ok(()), |input| self.hear(input))
    }

    fn hear(&mut self, input: Input) -> Held {
        self.harness.take_if(|_| matches!(input, Input::Exited));
        self.feed(input)
    }

    fn finish(&mut self, job: &Effect, head: &str) -> Input {
        let luck = self.random.u8(..16);
        match job {
            Effect::Admit => Input::Admitted,
            Effect::Prepare => {
                Input::Prepared((luck == 0).then(|| Verdict::new(Outcome::Unrunnable, "base", "base", true).into()))
            }
            Effect::Publish => Input::Published(if luck == 0 { Err("it is locked".into()) } else { Ok(()) }),
            Effect::Land => {
                Input::Landed { verdict: None, result: if luck < 4 { Err(vec![]) } else { Ok(head.into()) } }
            }
            _ => {
                let bad = [
                    Outcome::Rejected,
                    Outcome::Rejected,
                    Outcome::Tampered,
                    Outcome::Unrunnable,
                    Outcome::MergeConflict,
                    Outcome::NoChange,
                ];
                let outcome = bad.get(usize::from(luck)).copied().unwrap_or(Outcome::Verified);
                let mut verdict = Verdict { patch: Some(head.into()), ..Verdict::new(outcome, "base", head, true) };
                verdict
                    .findings
                    .extend((outcome == Outcome::Tampered).then(|| Finding::new(FindingKind::TestChanged, "t", "")));
                self.books.judged = Some((outcome, head.into()));
                Input::Verdict(verdict.into())
            }
        }
    }

    /// The gateway forwards a request only if its worst case fits, and is in the store.
    fn request(&mut self) -> Held {
        if self.harness.is_none() {
            return Ok(());
        }
        let (worst, is_recorded) = (self.random.u64(1..400), !self.store_fails_next);
        if self.run.spend.plus(self.run.reserved).plus(usd(worst)).cost > self.run.caps.usd {
            return self.feed(Input::Interrupt(Reason::UsdCap, "spent".into()));
        }
        self.feed(Input::Reserved(usd(worst)))?;
        if is_recorded {
            let cost = self.random.u64(..=worst);
            self.books.billed += cost;
            self.requests.push((worst, cost));
        }
        Ok(())
    }

    fn pass_time(&mut self) -> Held {
        let later = self.now + self.random.u64(..1_200_000);
        self.now = self.run.deadline().map_or(later, |deadline| deadline.clamp(self.now, later));
        self.feed(Input::Tick)
    }

    fn more(&self) -> Command {
        let caps = self.run.caps;
        let (usd, time_ms) = (Some(MicroUsd(caps.usd.0 + 500)), Some(caps.time_ms + 600_000));
        Command::resume(CapChanges { usd, time_ms, attempts: Some(caps.attempts + 1), tokens: None })
    }

    /// A person who wants the run to finish.
    fn carry_on(&mut self) -> Held {
        self.send(match self.run.decision() {
            Some(Decision::Ship) => Command::Ship,
            Some(_) => Command::Approve,
            None if self.run.phase == Phase::Done => Command::Land,
            None => self.more(),
        })
    }

    fn command(&mut self) -> Held {
        let command = match self.random.u8(..20) {
            0 => Command::Abandon,
            1..=3 => Command::Halt,
            4 | 5 => Command::Approve,
            6 => Command::ApproveEdited { commit: "edited".into(), files: vec!["t".into()] },
            7 | 8 => Command::Reject { note: self.random.bool().then(|| "no".into()) },
            9 => Command::Ship,
            10 => Command::Land,
            11 | 12 => Command::Steer { message: "and this".into() },
            13 => Command::resume(CapChanges::default()),
            14 => self.more(),
            _ => {
                let again = self.random.choice(self.sent.iter().rev().take(8)).cloned();
                return again.map_or(Ok(()), |(id, command)| self.feed(Input::Command { id: Some(id), command }));
            }
        };
        self.send(command)
    }

    fn send(&mut self, command: Command) -> Held {
        let id = self.sent.len().to_string();
        self.sent.push((id.clone(), command.clone()));
        self.feed(Input::Command { id: Some(id), command })
    }
}
