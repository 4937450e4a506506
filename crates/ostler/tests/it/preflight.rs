//! What is wrong before a run is said once and clearly, and costs nothing.

use ostler_testkit::{Model, Ran, Step, tools};

use crate::*;

#[track_caller]
fn refused(world: &World, ran: Ran, code: i32, words: &str) {
    let ran = ran.exits(code).says(words);
    assert_eq!(ran.stderr.matches("error:").count(), 1, "{ran}");
    assert_eq!(world.ostler(&["list", "--all", "--json"]).stdout.trim(), "[]");
}

/// Leaves only the named programs on PATH.
fn keep_only(world: &mut World, programs: &str) {
    world.sh(&format!("mkdir ../only; for program in {programs}; do ln -s \"$(command -v $program)\" ../only; done"));
    world.set("PATH", &world.root.join("only").display().to_string());
}

#[test]
fn no_repository() {
    let world = shop();
    world.sh("rm -rf .git");
    refused(&world, world.quick(FIX, &[]), 2, "not inside a git repository");
}

#[test]
fn no_commit() {
    let world = World::new(OSTLER, &[]);
    refused(&world, world.quick(FIX, &[]), 2, "has no commit yet");
}

#[test]
fn no_branch() {
    let world = shop();
    refused(&world, world.quick(FIX, &["--base", "nowhere"]), 2, "no local branch called `nowhere`");
    world.sh("git checkout -q --detach");
    refused(&world, world.quick(FIX, &[]), 2, "HEAD is detached");
}

#[test]
fn no_agent() {
    let mut world = shop();
    keep_only(&mut world, "git bwrap");
    refused(&world, world.ostler(&["run", "fix"]), 2, "no coding agent was found");
    refused(&world, world.ostler(&["run", "fix", "--agent", "codex"]), 2, "npm install -g @openai/codex");
    refused(&world, world.ostler(&["run", "fix", "--agent", "clod"]), 2, "no agent called `clod`");
}

#[test]
fn no_key() {
    let mut world = shop();
    world.put_on_path(&tools().join("node/node_modules/.bin"));
    refused(&world, world.ostler(&["run", "fix", "--agent", "claude"]), 2, "ANTHROPIC_API_KEY is not set");
}

#[test]
fn no_check() {
    let world = World::new(OSTLER, &[("notes.txt", "")]);
    refused(&world, world.quick(FIX, &[]), 2, "no check was found");
    refused(&world, world.quick(FIX, &["--check", " "]), 2, "--check is empty");
}

#[test]
fn a_bad_config() {
    let world = shop();
    world.configure("max_used = 3");
    refused(
        &world,
        world.quick(FIX, &[]),
        2,
        "config.toml, line 1: unknown key `max_used`; the nearest known one is `max_usd`",
    );
    world.configure("");
    world.write("ostler.toml", "[checs]\n");
    refused(&world, world.quick(FIX, &[]), 2, "ostler.toml has uncommitted changes");
    world.sh("git commit -qam typo");
    refused(&world, world.quick(FIX, &[]), 2, "the nearest known one is `checks`");
}

#[test]
fn no_task() {
    let world = shop();
    refused(&world, world.ostler(&["run", " \n", "--agent-cmd", FIX]), 2, "the task is empty");
    refused(&world, world.ostler(&["run", "--task-file", "/dev/zero", "--agent-cmd", FIX]), 2, "longer than 8 MiB");
}

#[test]
fn no_sandbox_is_refused_unless_it_is_asked_for() {
    let mut world = shop();
    world.write("../blocked/bwrap", "#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1");
    world.put_on_path(&world.root.join("blocked"));
    refused(&world, world.quick(FIX, &[]).says("user namespaces"), 1, "setting up uid map: Permission denied");
    world.ostler(&["doctor"]).exits(1).says("FAIL  sandbox");
    world.quick(FIX, &["--no-sandbox"]).exits(0).has("/verdict/sandboxed", false);
    world.ostler(&["show"]).says("No sandbox was used");
}

#[test]
fn a_missing_bubblewrap_is_named() {
    let mut world = shop();
    keep_only(&mut world, "git");
    refused(&world, world.quick(FIX, &[]), 1, "apt-get install bubblewrap");
}

#[test]
fn a_suite_that_cannot_start_stops_the_run_before_the_agent() {
    let (mut world, model) = (checked_by("runner-of-mine --all"), Model::following([Step::say("hello")]));
    world.connect("ANTHROPIC", &model);
    let script =
        "curl -s $ANTHROPIC_BASE_URL/v1/messages -H \"x-api-key: $ANTHROPIC_API_KEY\" -d '{\"model\": \"m\"}' >reply";
    world
        .quick(script, &[])
        .exits(3)
        .has("/verdict/outcome", "unrunnable")
        .has("/attempts", 0)
        .says("runner-of-mine: not found");
    world.ostler(&["resume"]).exits(3);
    assert!(model.received().is_empty());
    world.write("../new/bin/runner-of-mine", "#!/bin/sh\ntest -s reply");
    world.put_on_path(&world.root.join("new/bin"));
    world.ostler(&["resume"]).exits(0);
}

#[test]
fn a_person_can_start_anyway_when_the_missing_piece_is_the_task() {
    let world = checked_by("python3 -c 'import greeting'");
    world.quick("touch greeting.py", &[]).exits(3).has("/decision/kind", "start");
    world.ostler(&["approve"]).exits(0);
}

#[test]
fn checks_are_detected() {
    let projects: [(&[(&str, &str)], &str); 7] = [
        (&[("Cargo.toml", "[workspace]"), ("Cargo.lock", "")], "[checks]\ntest = \"cargo test --workspace\"\n"),
        (
            &[
                ("package.json", r#"{"scripts": {"test": "jest"}, "devDependencies": {"jest": "1"}}"#),
                ("package-lock.json", "{}"),
            ],
            "setup = \"npm ci\"\n\n[checks]\ntest = \"npm test\"\n",
        ),
        (&[("tests/test_a.py", "")], "[checks]\ntest = \"python3 -m pytest\"\n"),
        (
            &[("requirements.txt", "six"), ("a_test.py", "")],
            "setup = \"python3 -m venv .venv && .venv/bin/pip install -r requirements.txt pytest\"\n\n[checks]\ntest = \"python3 -m pytest\"\n",
        ),
        (
            &[("go.mod", "module a"), ("Makefile", "test:\n")],
            "setup = \"(go test -run '^$' testing/iotest || true)\"\n\n[checks]\ntest = \"go test ./...\"\n",
        ),
        (&[("Makefile", "all:\ncheck: all\n")], "[checks]\ntest = \"make check\"\n"),
        (
            &[("my api/go.mod", ""), ("web/Makefile", "test:\n")],
            "setup = \"(cd 'my api' && (go test -run '^$' testing/iotest || true))\"\n\n[checks]\n\"my api/go\" = \"(cd 'my api' && go test ./...)\"\n\"web/make\" = \"(cd web && make test)\"\n",
        ),
    ];
    for (files, expected) in projects {
        let world = World::new(OSTLER, files);
        world.ostler(&["init"]).exits(0);
        assert_eq!((&*world.read("ostler.toml"), &*world.sh("git status --porcelain")), (expected, "?? ostler.toml"));
        world.ostler(&["init"]).exits(1).says("already exists");
    }
}
