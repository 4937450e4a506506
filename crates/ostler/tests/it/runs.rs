//! A run from its task to its branch.

use serde_json::json;

use crate::*;

#[test]
fn a_task_goes_through_every_stage_and_lands() {
    let world = shop();
    let spec = format!("{}; git commit -qam 'Test a half'", add_test("half", 50, 500));
    let build = format!("{FIX}; printf 'Divide \\033[1mby\\007 100\\r\\nsecond line' >\"$OSTLER_SUMMARY\"");
    let run = world.run(&staged(&spec, &build, APPROVE), &["--land"]).exits(0);
    let run = run
        .has("/phase", "done")
        .has("/verdict/red_green", json!(["half", "ten percent off"]))
        .has("/review/status", "passed");
    let (id, main) = (run.id(), world.sh("git rev-parse main"));
    run.has("/landed", main.clone())
        .has("/head", main)
        .has("/branch", format!("ostler/{id}"))
        .has("/sessions/2", format!("{id}.3"));
    assert_eq!(
        world.sh("git log --format='%an: %s'"),
        "Test: Divide by 100\nTest: Test a half\nTest: Change the project"
    );
    assert_eq!(world.sh("sh tests/run.sh >/dev/null && git status --porcelain"), "");
}

#[test]
fn without_land_only_a_branch_appears() {
    let world = shop();
    let before = world.sh("git rev-parse main; cat .git/config");
    let id = world
        .quick(&format!("{FIX}; echo new >'a new file'"), &[])
        .exits(0)
        .has("/landed", ())
        .has("/review/status", "skipped")
        .id();
    assert_eq!(world.sh("git rev-parse main; cat .git/config; git status --porcelain"), before);
    assert_eq!(
        world.sh(&format!("git log -1 --format=%s ostler/{id}; git show 'ostler/{id}:a new file'")),
        "Fix the discount\nnew"
    );
    world.sh("\"$OSTLER\" diff | git apply --check");
    world
        .ostler(&["land", &id[..3], "--json"])
        .exits(0)
        .has("/landed", world.sh("git rev-parse main"))
        .has("/unmet", json!([]));
    world.ostler(&["land"]).exits(0).says("Landed");
    world.ostler(&["list", "--json"]).exits(0).has("/0/id", id);
}

#[test]
fn an_agent_that_changes_nothing_says_so() {
    shop()
        .quick("echo I need a database", &[])
        .exits(4)
        .says("It said: I need a database")
        .has("/phase", "no_change")
        .has("/verdict/outcome", "no_change")
        .has("/branch", ());
}

#[test]
fn findings_go_back_to_the_agent() {
    let world = shop();
    let script = format!("if grep -q 'not ok 2 - ten percent off'; then {FIX}; else echo two >>notes.txt; fi");
    world.quick(&script, &[]).exits(0).has("/attempts", 2);
}

#[test]
fn the_loop_is_bounded() {
    let world = shop();
    let script = "sed -i 's/echo/echo 1; echo/' price.sh";
    world
        .quick(script, &[])
        .exits(3)
        .has("/reason", "attempts_exhausted")
        .has("/attempts", 3)
        .has("/verdict/outcome", "rejected");
    world.ostler(&["resume"]).exits(1).says("--attempts 4");
    world.ostler(&["resume", "--attempts", "4", "--json"]).exits(3).has("/attempts", 4);
    world.ostler(&["land", "--json"]).exits(1).has("/unmet/0/requirement", "verified");
}

#[test]
fn a_reviewer_has_its_own_copy_and_can_send_the_work_back() {
    let world = shop();
    let build = format!("{FIX}; touch ~/left; {APPROVE}; if grep -q 'Add a note'; then echo two >>notes.txt; fi");
    let blocker = r#"echo '[{"severity": "blocker", "title": "Add a note"}]' >"$OSTLER_FINDINGS""#;
    let review = format!(
        "test ! -e ~/left -a ! -e \"$OSTLER_FINDINGS\" || exit 9; touch stray; grep -q two notes.txt && {APPROVE} || {blocker}"
    );
    world.run(&staged("", &build, &review), &["--land", "--rounds", "3"]).exits(0).has("/attempts", 2);
    assert_eq!(world.sh("cat notes.txt; ls"), "one\ntwo\nnotes.txt\nostler.toml\nprice.sh\ntests");
    assert_eq!(world.logs().matches("session review").count(), 3);
}

#[test]
fn a_review_that_writes_nothing_has_not_reviewed() {
    for review in ["", "echo 'looks good' >\"$OSTLER_FINDINGS\"", "mkfifo \"$OSTLER_FINDINGS\""] {
        shop().run(&staged("", FIX, review), &["--land"]).exits(3).has("/reason", "review_missing").has("/landed", ());
    }
}

#[test]
fn a_failure_is_told_in_the_agents_words_without_credentials() {
    let mut world = shop();
    world.set("DEPLOY_TOKEN", "made-up-token-value");
    let script = "echo half >notes.txt; printf 'cannot reach https://me:%s@db with made-up-%s\\n' hunter2 token-value >&2; exit 7";
    let detail = "the agent failed (exit status 7)\ncannot reach https://me:[redacted]@db with [redacted]";
    world.quick(script, &[]).exits(1).has("/reason", "agent_failed").has("/detail", detail);
    assert!(!world.logs().contains("made-up-token-value"));
    world.ostler(&["diff"]).says("+half");
}

#[test]
fn a_halted_run_resumes_with_its_uncommitted_files_and_lands_no_autosave() {
    let world = shop();
    let script = format!(
        "if [ -e begun ]; then git status --porcelain | grep -qx '?? begun' && {FIX}; else touch begun; echo waiting; sleep 600; fi"
    );
    let id = world.start(&script, &["--land"]);
    world.await_line(&id, "waiting");
    world.ostler(&["halt", "--json"]).exits(0).has("/phase", "halted");
    world.ostler(&["wait"]).exits(3);
    world.ostler(&["resume", "--json"]).exits(0).has("/attempts", 1);
    assert_eq!(world.sh("git log --format=%s; ls begun"), "Fix the discount\nChange the project\nbegun");
}

#[test]
fn an_abandoned_run_ends_and_keeps_its_work() {
    let world = shop();
    let id = world.start("echo half >notes.txt; echo waiting; sleep 600", &[]);
    world.await_line(&id, "waiting");
    world.ostler(&["abandon", "--json"]).exits(0).has("/phase", "failed").has("/reason", "abandoned");
    world.ostler(&["resume"]).exits(1).says("has ended");
    world.ostler(&["diff"]).says("+half");
}

#[test]
fn the_time_cap_pauses_and_can_be_raised() {
    let world = shop();
    let script = format!("if [ -e begun ]; then {FIX}; else touch begun; sleep 600; fi");
    world.quick(&script, &["--max-time", "3s"]).exits(3).has("/reason", "time_cap");
    world.ostler(&["resume"]).exits(1).says("--max-time");
    world.ostler(&["resume", "--max-time", "5m"]).exits(0);
}

#[test]
fn the_task_arrives_verbatim_on_standard_input() {
    let world = checked_by("true");
    let task = format!("-rf $(touch x) `y` 'é' \"z\"\r\n{}", "long line ".repeat(800_000));
    world.write("../task.md", &format!("\u{feff}{task}"));
    let script = format!("head -c {} >task.copy", task.len());
    world.ostler(&["run", "--task-file", "../task.md", "--quick", "--land", "--agent-cmd", &script]).exits(0);
    assert!(world.read("task.copy") == task);
    assert_eq!(world.sh("git log -1 --format=%s"), "-rf $(touch x) `y` 'é' \"z\"");
}

#[test]
fn files_survive_whatever_the_agent_does_to_its_git_directory() {
    for damage in [
        "rm -rf .git",
        "git commit -qa --amend -m rewritten",
        "git checkout -q --orphan other; git commit -qam x",
        "git commit -qam x; rm -rf .git/objects/??",
    ] {
        let world = shop();
        let base = world.sh("git rev-parse main");
        world
            .quick(
                &format!("{FIX}; mkdir lib; git init -q lib; echo kept >lib/file; chmod 0 lib/file; {damage}"),
                &["--land"],
            )
            .exits(0);
        assert_eq!(world.sh("git rev-parse main~1; cat lib/file"), format!("{base}\nkept"), "{damage}");
    }
}

#[test]
fn a_run_takes_its_environment_from_its_own_command() {
    let mut world = checked_by("true");
    world.ostler(&["daemon", "start"]).exits(0);
    world.write("../late/bin/newcomer", "#!/bin/sh\necho found >found");
    world.put_on_path(&world.root.join("late/bin"));
    world.quick("newcomer", &[]).exits(0);
}

#[test]
fn the_state_may_lie_deeper_than_a_socket_address_reaches() {
    let mut world = shop();
    world.set("OSTLER_HOME", &world.root.join("deep ".repeat(40)).display().to_string());
    world.quick(FIX, &["--land"]).exits(0);
    assert_eq!(world.sh("stat -c %a \"$OSTLER_HOME\""), "700");
}

#[test]
fn the_demo_catches_one_script_and_lands_the_other() {
    let world = shop().on_sqlite();
    let demo = world.ostler(&["demo"]).exits(0).says("scripted").says("tampered").says("landed");
    assert!(demo.stdout.trim_end().ends_with("ostler run \"fix the failing test\" --land"));
    assert!(!world.root.join("state").exists());
}

#[test]
fn a_stash_and_a_side_branch_survive_a_pause() {
    let world = shop();
    let first = format!(
        "git checkout -qb side; echo two >notes.txt; git commit -qam Note; git checkout -q -; {FIX}; git stash -q; echo waiting; sleep 600"
    );
    let id = world.start(&format!("if git stash pop 2>/dev/null; then git merge side; else {first}; fi"), &["--land"]);
    world.await_line(&id, "waiting");
    world.ostler(&["halt"]).exits(0);
    world.ostler(&["resume"]).exits(0);
    assert_eq!(world.read("notes.txt"), "two\n");
}

#[test]
fn an_ignored_file_that_the_agent_staged_is_kept() {
    let world = shop();
    world.quick(&format!("{FIX}; touch wanted.local litter.local; git add -f wanted.local"), &["--land"]).exits(0);
    assert_eq!(world.sh("ls *.local"), "wanted.local");
}

#[test]
fn a_script_that_the_user_names_is_in_view_and_its_neighbours_are_not() {
    let world = shop();
    world.write("../mine/agent.sh", &format!("test ! -e \"$(dirname \"$0\")/other\" && {FIX}"));
    world.write("../mine/other", "");
    world.quick(&format!("sh {}/mine/agent.sh", world.root.display()), &[]).exits(0);
}
