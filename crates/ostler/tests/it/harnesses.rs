//! Third-party harnesses: the kit, the registry and real runs.

use ostler_testkit::Ran;
use serde_json::json;

use crate::*;

const PAGE: &str = include_str!("../../../../docs/harnesses.md");

fn example() -> &'static str {
    PAGE.split("```python\n").nth(1).unwrap().split("```").next().unwrap()
}

fn with_harness(world: World, command: &[&str]) -> World {
    world.configure(&format!("[harnesses.mine]\ncommand = {}\n", json!(command)));
    world
}

fn with_fake(mode: &str) -> World {
    with_harness(checked_by("true"), &[OSTLER, "harness", "fake", "--mode", mode])
}

fn with_script(world: World, script: &str) -> World {
    world.write("../harness.py", script);
    let file = world.root.join("harness.py");
    with_harness(world, &["python3", file.to_str().unwrap()])
}

fn run(world: &World, flags: &[&str]) -> Ran {
    world.ostler(&[&["run", "Do the task", "--json", "--harness", "mine"], flags].concat())
}

#[test]
fn the_documented_harness_passes_the_kit_and_lands_a_run() {
    let world = with_script(checked_by("true"), example());
    world.ostler(&["harness", "check", "--", "python3", "../harness.py"]).exits(0).says("skipped");
    run(&world, &["--land"]).exits(0).has("/verdict/outcome", "verified");
    assert_eq!(world.read("TASKS.md"), "Do the task\n");
    assert!(run(&world, &["--tier", "tests"]).says("oracle gate").code != 0);
}

#[test]
fn the_published_schema_is_the_programs() {
    let published: serde_json::Value =
        serde_json::from_str(include_str!("../../../../docs/harness-schema.json")).unwrap();
    assert_eq!(
        checked_by("true").ostler(&["harness", "schema"]).json(),
        published,
        "write it again with `ostler harness schema`"
    );
}

#[test]
fn the_kit_passes_a_conformant_harness_and_names_each_violation() {
    let world = checked_by("true");
    let check = |mode, patience| {
        world.ostler(&["harness", "check", "--patience", patience, "--", OSTLER, "harness", "fake", "--mode", mode])
    };
    for mode in ["conformant", "blockers"] {
        assert_eq!(check(mode, "60s").exits(0).stdout.matches("passed").count(), 7);
    }
    for (mode, words) in [
        ("crash", "exited without a result"),
        ("malformed-line", "this is not JSON"),
        ("overlong-line", "longer than"),
        ("message-after-result", "after"),
        ("silent-metering", "meter"),
        ("unknown-method", "unit/surprise"),
        ("any-version", "-32001"),
        ("gate-skipped", "out of order"),
        ("rejection-ignored", "out of order"),
    ] {
        let failed = check(mode, "60s").exits(1).stdout;
        assert!(
            failed.lines().any(|line| line.starts_with("failed") && line.split_once(": ").unwrap().1.contains(words)),
            "{failed}"
        );
    }
    for (mode, case) in [("hang", "t1"), ("halt-ignored", "halt"), ("linger", "halt")] {
        check(mode, "2s").exits(1).says(&format!("failed   {case}"));
    }
}

#[test]
fn the_list_shows_health_and_a_sick_harness_gets_no_run() {
    with_fake("conformant")
        .ostler(&["harness", "list", "--json"])
        .has("/0/state", "healthy")
        .has("/0/capabilities/halt", true);
    let world = with_harness(checked_by("true"), &["sh", "-c", "echo no licence >&2"]);
    world.ostler(&["harness", "list"]).exits(0).says("unhealthy").says("no licence");
    assert!(run(&world, &[]).says("no licence").code != 0);
    world.ostler(&["list", "--json"]).has("", json!([]));
}

#[test]
fn a_harness_waits_at_the_gate_across_a_halt_and_gets_a_persons_edits() {
    let world = with_fake("blockers");
    run(&world, &["--tier", "tests", "--land"]).exits(3).has("/decision/kind", "tests");
    world.ostler(&["halt"]).exits(0);
    world.ostler(&["resume", "--json"]).exits(3).has("/decision/kind", "tests");
    world.write("../edits/tests/mine.sh", "true\n");
    world.ostler(&["approve", "--edited", "../edits"]).exits(0);
    world.ostler(&["wait", "--json"]).exits(0).has("/attempts", 2);
    assert_eq!((world.read("FAKE_HARNESS.md").lines().count(), world.read("tests/mine.sh")), (2, "true\n".into()));
}

#[test]
fn a_harness_that_breaks_a_rule_ends_with_the_cause() {
    run(&with_fake("crash"), &[])
        .exits(3)
        .has("/failure/cause", "harness_lost")
        .has("/failure/exit_status", 70)
        .says("is starting");
    for mode in ["malformed-line", "overlong-line", "silent-metering", "message-after-result", "gate-skipped"] {
        let tier = if mode == "gate-skipped" { "tests" } else { "auto" };
        run(&with_fake(mode), &["--tier", tier])
            .exits(1)
            .has("/failure/cause", "protocol_violation")
            .has("/failure/retryable", false);
    }
}

#[test]
fn a_harnesss_claim_of_green_is_not_believed() {
    let world = with_script(shop(), example());
    run(&world, &["--land"])
        .exits(3)
        .has("/reason", "attempts_exhausted")
        .has("/attempts", 3)
        .has("/verdict/outcome", "rejected");
}

#[test]
fn the_work_in_a_clone_survives_a_crash_and_a_false_bundle() {
    for (line, instead, code, reason) in [
        ("git(\"add\", \"-A\")", "sys.exit(9)", 3, "harness_lost"),
        ("\"bundle_path\": \"work.bundle\"", "\"bundle_path\": \"absent.bundle\"", 1, "harness_failed"),
    ] {
        let world = with_script(checked_by("true"), &example().replace(line, instead));
        run(&world, &[]).exits(code).has("/reason", reason);
        world.ostler(&["diff"]).says("+Do the task");
    }
}

/// The documented harness, which runs `script` in its own folder where it would commit, and exits if that fails.
fn doing(script: &str) -> World {
    let step = format!("subprocess.run({}, shell=True, check=True); git(\"add\", \"-A\")", json!(script));
    with_script(checked_by("true"), &example().replace("git(\"add\", \"-A\")", &step))
}

#[test]
fn work_is_found_wherever_it_is_and_a_strangers_repository_is_not_taken_for_it() {
    let stranger = "git init -q a; git -C a commit -q --allow-empty -m Fixture";
    for place in [
        "rm -rf clone; cd /workspace",
        "mkdir -p ~/.deep/er; mv clone ~/.deep/er; cd ~/.deep/er/clone",
        "rm -rf clone; git -C /workspace worktree add -q /tmp/side; cd /tmp/side",
    ] {
        let world = doing(&format!("{stranger}; {place}; echo found >work; exit 1"));
        run(&world, &[]).exits(3);
        assert!(!world.ostler(&["diff"]).says("+found").stdout.contains("deleted"));
    }
}

#[test]
fn a_harness_that_clones_gets_the_saved_work_back() {
    let world = doing("cd clone; test -e first || { echo kept >first; exit 1; }");
    run(&world, &["--land"]).exits(3);
    world.ostler(&["resume"]).exits(0);
    assert_eq!(world.read("first"), "kept\n");
}

#[test]
fn a_quiet_harnesss_time_outlives_the_daemon() {
    let world = doing("sleep 600");
    let id = run(&world, &["--detach"]).id();
    let elapsed = || world.show(&id)["elapsed_ms"].as_u64().unwrap();
    ostler_testkit::eventually("a second is counted", || (elapsed() > 1000).then_some(()));
    world.kill_daemon();
    assert!(elapsed() > 1000);
}

#[test]
fn edited_tests_reach_a_harness_that_starts_after_a_restart() {
    let world = with_fake("conformant");
    run(&world, &["--tier", "tests", "--land"]).exits(3);
    world.kill_daemon();
    world.write("../edits/tests/mine.sh", "true\n");
    world.ostler(&["approve", "--edited", "../edits"]).exits(0);
    world.ostler(&["wait"]).exits(0);
    assert_eq!(world.read("tests/mine.sh"), "true\n");
}
