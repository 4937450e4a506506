//! Telling an agent something, and handing its work to another.

use ostler_testkit::{Model, Step};
use serde_json::json;

use crate::*;

const OBEY: &str = "if grep -q 'the person has added'; then test -e begun && touch obeyed; else touch begun; echo waiting; sleep 600; fi";

#[test]
fn a_message_reaches_a_running_agent() {
    let world = checked_by("true");
    let id = world.start(OBEY, &[]);
    world.await_line(&id, "waiting");
    world.ostler(&["steer", &id, "hurry"]).exits(0);
    world.ostler(&["wait", "--json"]).exits(0).has("/attempts", 1);
    world.ostler(&["steer", "too late"]).exits(1);
}

#[test]
fn a_message_reaches_a_paused_agent_when_it_resumes() {
    let world = checked_by("true");
    world.await_line(&world.start(OBEY, &[]), "waiting");
    world.ostler(&["halt"]).exits(0);
    world.ostler(&["steer", "hurry", "--json"]).exits(0).has("/phase", "halted");
    world.ostler(&["resume"]).exits(0);
}

#[test]
fn a_message_during_the_review_sends_the_work_back() {
    let world = checked_by("true");
    let script = staged(
        "",
        "touch a; ! grep -q hurry || touch obeyed",
        &format!("test -e obeyed && {APPROVE} || {{ echo waiting; sleep 600; }}"),
    );
    let id = world.run(&script, &["--detach"]).exits(0).id();
    world.await_line(&id, "waiting");
    world.ostler(&["steer", "hurry"]).exits(0);
    world.ostler(&["wait", "--json"]).exits(0).has("/attempts", 1);
}

#[test]
fn another_agent_resumes_with_the_task_the_diff_and_the_findings() {
    let world = shop();
    world.configure(&format!("[agents.second]\ncommand = {}\n", json!(format!("cat >told; {FIX}"))));
    world.quick("echo half-done >notes.txt", &["--attempts", "1", "--land"]).exits(3);
    world.ostler(&["resume", "--agent", "second"]).exits(1).says("--attempts 2");
    world.ostler(&["resume", "--agent", "nobody", "--attempts", "2"]).exits(2);
    world.ostler(&["resume", "--agent", "second", "--attempts", "2", "--json"]).exits(0).has("/agent", "second");
    let told = world.read("told");
    assert!(
        ["Fix the discount", "+half-done", "not ok 2 - ten percent off"].iter().all(|part| told.contains(part)),
        "{told}"
    );
}

#[test]
fn a_fallback_takes_over_from_an_agent_that_fails_or_is_out_of_quota() {
    let (mut world, model) = (shop(), Model::following([Step::fail(429, "insufficient_quota")]));
    world.connect("ANTHROPIC", &model);
    world.configure(&format!("[agents.second]\ncommand = {}\n", json!(format!("test -e begun && {FIX}"))));
    for ending in ["exit 1".into(), ask("ANTHROPIC", json!({"model": "m"})) + "; sleep 600"] {
        world
            .quick(&format!("touch begun; {ending}"), &["--fallback", "second"])
            .exits(0)
            .has("/agent", "second")
            .has("/attempts", 1);
    }
}
