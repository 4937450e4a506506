//! The real Claude Code and Codex on one job, with the daemon killed in the middle of each stage.

use std::collections::HashSet;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use ostler_testkit::{Model, Step, tools, with_loopback_only};
use serde_json::json;

use crate::governed::{PASS, PLAN, digest, write_plan};
use crate::swarms::lanes;
use crate::*;

struct Theatre {
    world: World,
    model: Model,
    held: Receiver<&'static str>,
}

impl Theatre {
    /// An agent whose prompt has a part's words runs its command. The first reply for each part hangs.
    fn new(parts: Vec<(&'static str, String)>) -> Self {
        let ((hold, held), mut seen) = (channel(), HashSet::new());
        let model = Model::acting(move |request| {
            let text = request.body.to_string();
            let (words, command) =
                parts.iter().find(|(words, _)| text.contains(words)).expect("a part for each prompt");
            match () {
                () if seen.insert(*words) => hold.send(*words).map(|()| Step::Slow(Duration::from_secs(600))).unwrap(),
                () if text.contains("part-played") => Step::say("Finished."),
                () => Step::shell(&format!("{command}; echo part-$(echo played)")),
            }
        });
        let mut world = shop();
        world.put_on_path(&tools().join("node/node_modules/.bin"));
        ["ANTHROPIC", "OPENAI"].into_iter().for_each(|provider| world.connect(provider, &model));
        Self { world, model, held }
    }

    fn kill_during(&self, parts: &[&str]) {
        for part in parts {
            assert_eq!(self.held.recv_timeout(Duration::from_secs(120)), Ok(*part), "{}", self.world.ostler(&["show"]));
            self.world.kill_daemon();
            self.world.ostler(&["list"]).exits(0);
        }
    }

    fn agents_of(&self, words: &str) -> HashSet<&str> {
        let asked = self.model.received().into_iter().filter(|request| request.body.to_string().contains(words));
        asked.map(|request| if request.path.contains("messages") { "claude" } else { "codex" }).collect()
    }
}

const AUTHOR: &str = "Do the task above, in this repository";
const REVIEWER: &str = "You are its independent reviewer";
/// Room for the worst case that each kill is charged.
const CAP: &str = "--max-usd=60";

#[test]
fn a_governed_run() {
    with_loopback_only(|| {
        let [planner, plan_reviewer, validator] =
            ["the plan and its tests", "reviewer of its plan", "independent validator"];
        let theatre = Theatre::new(vec![
            (plan_reviewer, APPROVE.into()),
            (planner, format!("{}; {}", add_test("half", 50, 500), write_plan(PLAN))),
            (validator, PASS.into()),
            (REVIEWER, APPROVE.into()),
            (AUTHOR, FIX.into()),
        ]);
        let world = &theatre.world;
        world.configure("[agents.codex]\neffort = \"low\"\n");
        let id = world
            .ostler(&["run", "fix", "--tier=governed", "--effort=low", "--land", "--detach", "--json", CAP])
            .exits(0)
            .id();
        theatre.kill_during(&[planner, plan_reviewer]);
        world.ostler(&["wait"]).exits(3);
        world.kill_daemon();
        world.ostler(&["approve", "--plan", &digest(world), "--detach"]).exits(0);
        theatre.kill_during(&[AUTHOR, validator, REVIEWER]);
        world.ostler(&["wait", "--json"]).exits(3).has("/reason", "awaiting_ship");
        world.kill_daemon();
        let run = world
            .ostler(&["ship", "--json"])
            .exits(0)
            .has("/landed", world.sh("git rev-parse main"))
            .has("/attempts", 1);
        run.has("/governed/waiver", ()).has("/governed/conditions/5/detail", "OpenAI judged Anthropic");
        assert_eq!((theatre.agents_of(AUTHOR), theatre.agents_of(REVIEWER)), (["claude"].into(), ["codex"].into()));
        assert_eq!(theatre.agents_of("\"effort\":\"low\"").len(), 2);
        world.sh(&format!("\"$OSTLER\" export {id} ../out && \"$OSTLER\" verify ../out"));
    });
}

#[test]
fn a_bake_off() {
    with_loopback_only(|| {
        let writer = "Your part is the tests alone";
        let theatre =
            Theatre::new(vec![(writer, add_test("half", 50, 500)), (REVIEWER, APPROVE.into()), (AUTHOR, FIX.into())]);
        let world = &theatre.world;
        world.ostler(&["bakeoff", "fix", "--agent", "claude", "--agent", "codex", "--land", "--detach", CAP]).exits(0);
        theatre.kill_during(&[writer, AUTHOR, REVIEWER]);
        let ran = world.ostler(&["wait", "--json"]).exits(0).has("/landed", world.sh("git rev-parse main"));
        ran.has("/runs/0/verdict/outcome", "verified")
            .has("/runs/1/verdict/outcome", "verified")
            .has("/runs/1/agent", "codex");
        assert_eq!((theatre.agents_of(writer).len(), theatre.agents_of(AUTHOR).len()), (1, 2));
    });
}

#[test]
fn a_swarm() {
    with_loopback_only(|| {
        let [splitter, first, second] = ["Split it into tasks", "Mend the price", "Copy the price"];
        let list = lanes(&[("mend", first, &[]), ("copy", second, &["mend"])]);
        let theatre = Theatre::new(vec![
            (splitter, write_plan(&list)),
            (first, FIX.into()),
            (second, "cp price.sh copy.sh".into()),
        ]);
        let world = &theatre.world;
        world.write("../wishes.md", "Two things");
        world.ostler(&["swarm", "../wishes.md", "--agent", "codex", "--detach", "--lane-usd=20", CAP]).exits(0);
        theatre.kill_during(&[splitter]);
        world.ostler(&["wait", "--json"]).exits(3).has("/lanes/1/after", json!(["mend"]));
        world.write("../edited.toml", &format!("{}agent = \"codex\"\n", world.ostler(&["plan"]).stdout));
        world
            .ostler(&[
                "swarm",
                "../edited.toml",
                "--agent",
                "claude",
                "--quick",
                "--land",
                "--detach",
                "--lane-usd=20",
                CAP,
            ])
            .exits(0);
        theatre.kill_during(&[first, second]);
        world.ostler(&["wait", "--json"]).exits(0).has("/runs/0/agent", "claude").has("/runs/1/agent", "codex");
        assert!(world.read("copy.sh").contains("/ 100"));
    });
}
