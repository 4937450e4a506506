//! The real supervisor, in a seeded world of harnesses, people, clocks, store faults and restarts.

mod harness;
mod promises;
mod world;

use ostler_core::Millis;
use ostler_core::money::Spend;
use ostler_core::run::{Attempt, Run};
use ostler_core::supervisor::{Effect, Input, Refusal, Step};

type Supervisor = fn(&mut Run, Millis, Input) -> Result<Step, Refusal>;

fn first_broken_promise(supervisor: Supervisor) -> Option<String> {
    (0..10_000).find_map(|seed| world::simulate(seed, supervisor).err())
}

#[test]
fn every_promise_holds() {
    let seeds = std::env::var("SEEDS").map_or(10_000, |seeds| seeds.parse().unwrap());
    let mut endings = std::collections::BTreeMap::new();
    for seed in 0..seeds {
        let run = world::simulate(seed, Run::handle).unwrap_or_else(|broken| panic!("{broken}"));
        *endings.entry(format!("{} {:?}", run.phase, run.reason)).or_insert(0) += 1;
    }
    println!("{endings:#?}");
    assert!(endings["done None"] > seeds / 10 && endings.len() > 10, "the world has grown too tame or too harsh");
}

#[test]
fn planted_bugs_are_found() {
    let planted: [(&str, Supervisor); 5] = [
        ("refunded", |run, now, input| {
            if matches!(input, Input::Restarted { .. }) && run.attempt == Attempt::Open {
                (run.attempt, run.attempts) = (Attempt::Due, run.attempts - 1);
            }
            run.handle(now, input)
        }),
        ("unaccounted", |run, now, input| {
            if matches!(input, Input::Restarted { .. }) {
                run.reserved = Spend::default();
            }
            run.handle(now, input)
        }),
        ("never settles", |run, now, input| {
            let is_restart = matches!(input, Input::Restarted { .. });
            let mut step = run.handle(now, input)?;
            step.effects.retain(|effect| !is_restart || *effect != Effect::Publish);
            Ok(step)
        }),
        ("obeyed twice", |run, now, input| match input {
            Input::Command { command, .. } => run.handle(now, command.into()),
            other => run.handle(now, other),
        }),
        ("without a verdict", |run, now, mut input| {
            if let Input::Verdict(verdict) = &mut input {
                verdict.head = run.work.head.clone();
                verdict.outcome = ostler_core::verdict::Outcome::Verified;
            }
            run.handle(now, input)
        }),
    ];
    for (symptom, supervisor) in planted {
        let broken = first_broken_promise(supervisor).unwrap_or_default();
        assert!(broken.contains(symptom), "expected {symptom:?}, and found {broken:?}");
    }
}
