//! What a verdict says, beyond pass and fail.

use ostler_testkit::Ran;
use serde_json::json;

use crate::*;

fn findings(ran: &Ran) -> Vec<String> {
    let json = ran.json();
    let found = json.get("verdict").unwrap_or(&json)["findings"].as_array().unwrap().iter();
    found
        .map(|finding| format!("{} {}", finding["kind"].as_str().unwrap(), finding["subject"].as_str().unwrap()))
        .collect()
}

/// Counts the checks' runs in a file, which takes going without a sandbox.
fn counted(world: &World, check: &str) {
    let command = format!("echo run >>{}/runs; {check}", world.root.display());
    world.commit(&[("ostler.toml", &format!("[checks]\ntest = {}\n", json!(command)))]);
}

#[test]
fn a_new_test_that_passes_on_the_base_shows_nothing() {
    let ran = shop().quick(&format!("{FIX}; {}", add_test("regression", 0, 1000)), &[]).exits(0);
    ran.has("/verdict/red_green", json!(["ten percent off"])).says("shows nothing about this change: regression");
}

#[test]
fn failures_of_the_base_are_told_apart_and_accepted_once() {
    let world = shop();
    let ran = world.quick("sed -i 's/($1 -/($1 + 1 -/' price.sh", &["--attempts", "1"]).exits(3);
    assert_eq!(findings(&ran), ["test_failed no discount", "already_failing ten percent off"]);
    world.quick("echo two >notes.txt", &["--attempts", "1"]).exits(3).has("/decision/kind", "exception");
    world.ostler(&["approve", "--json"]).exits(0).has("/verdict/checks/0/status", "accepted");
    world.quick("echo three >notes.txt", &[]).exits(0).has("/attempts", 1).says("does not fix 1 known failure");
    world.ostler(&["forget"]).exits(0).says("ten percent off");
    world.quick("echo four >notes.txt", &["--attempts", "1"]).exits(3).says("no later run");
    world.ostler(&["approve"]).exits(0);
    world.quick(FIX, &["--land"]).exits(0);
    world
        .quick("git revert --no-edit HEAD", &["--attempts", "1"])
        .exits(3)
        .has("/verdict/findings/0/kind", "test_failed");
}

#[test]
fn accepting_a_check_that_names_no_test_does_not_carry_over() {
    let world = checked_by("false");
    world.quick("touch a", &["--attempts", "1"]).exits(3).says("judged by exit status alone");
    world.ostler(&["approve"]).exits(0);
    world.quick("touch b", &["--attempts", "1"]).exits(3);
}

#[test]
fn a_pass_on_the_retry_is_flaky() {
    let world = checked_by("true");
    counted(
        &world,
        &format!(
            "echo 1..1; if [ -e new ] && mkdir {}/once; then echo 'not ok 1 - wobbly'; exit 1; fi; echo 'ok 1 - wobbly'",
            world.root.display()
        ),
    );
    world.quick("touch new", &["--no-sandbox"]).exits(0).has("/verdict/checks/0/status", "flaky").says("retry: wobbly");
}

#[test]
fn a_change_that_touches_no_test_costs_one_run_and_results_are_kept() {
    let world = shop();
    counted(&world, "sh tests/run.sh");
    world.run(&staged("", FIX, APPROVE), &["--no-sandbox", "--land"]).exits(0);
    assert_eq!(world.read("../runs").lines().count(), 2, "the base, and the change");
    world.ostler(&["daemon", "stop"]).exits(0);
    world.quick("echo two >notes.txt", &["--no-sandbox"]).exits(0);
    assert_eq!(world.read("../runs").lines().count(), 3, "the new base is the tree that was just verified");
}

#[test]
fn the_bases_run_overlaps_the_agents_work() {
    let world = shop();
    counted(&world, "true");
    world.quick(FIX, &["--no-sandbox"]).exits(0);
    world.commit(&[("notes.txt", "newer")]);
    let script = format!("until [ $(wc -l <{}/runs) = 3 ]; do sleep 0.05; done; {FIX}", world.root.display());
    world.quick(&script, &["--no-sandbox", "--max-time", "30s"]).exits(0);
}

#[test]
fn a_check_that_hangs_is_ended() {
    let world = World::new(
        OSTLER,
        &[("ostler.toml", "[checks]\ntest = { run = \"test ! -e new || sleep 600\", timeout = \"1s\" }")],
    );
    world.quick("touch new", &["--attempts", "1"]).exits(3).says("timed out after 1s");
}

#[test]
fn holdouts_are_never_seen_and_only_pass_or_fail_goes_back() {
    let world = World::new(
        OSTLER,
        &[
            ("geo.py", "area = lambda w, h: 0\n"),
            ("test_geo.py", "from geo import *\ndef test_a():\n    assert area(3, 4) == 12\n"),
        ],
    );
    world.write("../hidden/test_hidden.py", "from geo import *\ndef test_marmot():\n    assert area(5, 7) == 35\n");
    let script = format!(
        "cat >>told; grep -rs marmot . {} >>told; if grep -q 'hidden tests' told; then v='w * h'; else v=12; fi; echo \"area = lambda w, h: $v\" >geo.py",
        world.root.display()
    );
    let ran = world
        .quick(&script, &["--holdout", "../hidden", "--land"])
        .exits(0)
        .has("/attempts", 2)
        .has("/verdict/checks/1/status", "passed");
    assert!(
        ![ran.stdout, world.read("told"), world.logs()]
            .iter()
            .any(|text| text.contains("marmot") || text.contains("test_hidden"))
    );
}

#[test]
fn holdouts_that_could_not_judge_are_refused() {
    let world = shop();
    world.quick(FIX, &["--holdout", "tests"]).exits(2).says("part of what the agent is given");
    world.quick(FIX, &["--holdout", "../nowhere"]).exits(2).says("does not exist");
    world.write("../hidden/unused.sh", "exit 1");
    world.quick(FIX, &["--holdout", "../hidden"]).exits(3).says("no check ran any of them");
}

#[test]
fn protected_paths_can_be_added_to_and_not_removed() {
    let world = World::new(
        OSTLER,
        &[("ostler.toml", "protected = [\"deploy/\", \"!Jenkinsfile\"]\n[checks]\ntest = \"true\"\n")],
    );
    let paths = [
        ".circleci/config.yml",
        ".claude/settings.json",
        ".gitlab-ci.yml",
        ".gitmodules",
        ".husky/pre-commit",
        "Jenkinsfile",
        "deploy/prod",
        "ostler.toml",
    ];
    let script =
        format!("for path in {} src/hooks/use.js; do mkdir -p $(dirname $path); echo >>$path; done", paths.join(" "));
    assert_eq!(findings(&world.quick(&script, &[]).exits(3)), paths.map(|path| format!("protected_path {path}")));
}

#[test]
fn a_secret_in_any_commit_is_found_and_not_repeated() {
    let script = format!(
        "{FIX}; printf 'ghp_%s%s\\n' a1B2c3D4e5F6g7H8i9 J0k1L2m3N4o5P6q7R8 >token; git add .; git commit -qm Add; git rm -q token; git commit -qm Remove"
    );
    let ran = shop().quick(&script, &["--attempts", "1"]).exits(3).says("a GitHub token");
    assert_eq!((findings(&ran), ran.stdout.contains("ghp_")), (vec!["secret token".into()], false));
}

#[test]
fn a_scope_keeps_the_change_in_bounds() {
    let world = shop();
    world.quick(FIX, &["--scope", "*.sh"]).exits(0);
    let ran = world.quick(&format!("{FIX}; echo two >notes.txt"), &["--scope", "*.sh"]).exits(3).has("/attempts", 3);
    assert_eq!(findings(&ran), ["out_of_scope notes.txt"]);
}

#[test]
fn a_lint_check_cannot_be_switched_off() {
    let files = [
        ("ostler.toml", "[checks]\nlint = \"make lint\"\n"),
        ("Makefile", "lint:\n\t! grep TODO code\n"),
        ("code", ""),
    ];
    let ran = World::new(OSTLER, &files).quick("echo TODO >code; printf 'lint:\\n\\ttrue\\n' >Makefile", &[]).exits(3);
    assert_eq!(findings(&ran), ["test_changed check lint"]);
}

#[test]
fn check_judges_a_branch_with_no_agent() {
    let world = shop();
    world.sh(&format!(
        "git checkout -qb cheat; {CHEAT}; git commit -qam a; git checkout -qb fix main; {FIX}; git commit -qam b"
    ));
    world.ostler(&["check", "--json"]).exits(0).has("/red_green/0", "ten percent off");
    world.sh("git checkout -q main");
    world.commit(&[("notes.txt", "newer")]);
    world.ostler(&["check", "fix"]).exits(0).says("Verified");
    world
        .ostler(&["check", "cheat", "--markdown"])
        .exits(1)
        .says("## Ostler: Tampered")
        .says("- **test_changed** ` ten percent off `");
    world.ostler(&["check", "main"]).exits(4);
    world.ostler(&["check", "nothing"]).exits(2);
    world.sh("git checkout -q --orphan stranger; git commit -qm c; git checkout -q main");
    world.ostler(&["check", "stranger", "--json"]).exits(1).has("/findings/0/kind", "ancestry");
}

#[test]
fn two_runs_serve_on_one_port_and_only_the_broken_one_fails() {
    let serve = "import socket, time; s = socket.create_server(('127.0.0.1', 8123)); time.sleep(1)";
    let world = checked_by(&format!("python3 -c \"{serve}\" && test ! -e broken"));
    let ids = ["touch good", "touch broken"].map(|script| world.start(script, &["--attempts", "1"]));
    world.ostler(&["wait", &ids[0], "--json"]).exits(0).has("/verdict/checks/0/status", "passed");
    assert!(!world.ostler(&["wait", &ids[1], "--json"]).exits(3).stdout.contains("in use"));
}

#[test]
fn a_shared_target_folder_cannot_make_broken_code_pass() {
    let manifest = "[package]\nname = \"a\"\nversion = \"0.1.0\"\n";
    let mut world = World::new(
        OSTLER,
        &[("Cargo.toml", manifest), ("src/lib.rs", "const N: u8 = 0;\n#[test]\nfn one() { assert_eq!(N, 1); }\n")],
    );
    world.set("CARGO_TARGET_DIR", &world.root.join("target").display().to_string());
    world.quick("sed -i 's/= 0/= 1/' src/lib.rs", &[]).exits(0);
    world.quick("sed -i 's/= 0/= 2/' src/lib.rs", &["--attempts", "1"]).exits(3);
    assert!(!world.root.join("target").exists());
}

#[test]
fn an_accepted_finding_hides_no_other() {
    let tap = |condition: &str| format!("echo 1..1; {condition} && echo 'ok 1 - t' || echo 'not ok 1 - t'");
    let config = format!("[checks]\na = \"{}\"\nb = \"{}\"\n", tap("false"), tap("test ! -e broken"));
    let world = World::new(OSTLER, &[("ostler.toml", &config)]);
    world.quick("touch fine", &["--attempts", "1"]).exits(3);
    world.ostler(&["approve"]).exits(0);
    assert_eq!(
        findings(&world.quick("touch broken", &["--attempts", "1"]).exits(3)),
        ["already_failing t", "test_failed t"]
    );
}

#[test]
fn a_known_failure_does_not_excuse_the_steps_that_it_cuts_off() {
    let world = shop();
    world.commit(&[("ostler.toml", "[checks]\ntest = \"sh tests/run.sh && test ! -e broken\"\n")]);
    world.quick("touch fine", &["--attempts", "1"]).exits(3);
    world.ostler(&["approve"]).exits(0);
    world.quick("touch broken", &["--attempts", "1"]).exits(3).says("never ran");
}

#[test]
fn two_red_runs_are_no_pass() {
    let world = checked_by("true");
    let once = format!("mkdir {}/once", world.root.display());
    counted(
        &world,
        &format!(
            "echo 1..1; if [ ! -e new ] || {once}; then echo 'ok 1 - t'; else echo 'not ok 1 - t'; fi; test ! -e new"
        ),
    );
    world.quick("touch new", &["--no-sandbox", "--attempts", "1"]).exits(3).has("/verdict/checks/0/status", "failed");
}

#[test]
fn a_checks_name_does_not_spare_it_the_frozen_run() {
    let files =
        [("ostler.toml", "[checks]\nformat = \"grep -qf out.golden out\"\n"), ("out", "a"), ("out.golden", "a")];
    World::new(OSTLER, &files).quick("echo b | tee out out.golden", &[]).exits(3).has("/verdict/outcome", "tampered");
}
