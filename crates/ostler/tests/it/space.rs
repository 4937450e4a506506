//! Freeing disk space, and running out of it.

use crate::*;

#[test]
fn gc_frees_ignored_output_and_keeps_diffs_and_records() {
    let world = checked_by("true");
    world.commit(&[(".gitignore", "*.out\n")]);
    let script = |run| format!("head -c 50M /dev/zero >large.out; echo run {run} | tee file{run}; sleep 2");
    let ids: Vec<String> = (0..5).map(|run| world.start(&script(run), &["--land"])).collect();
    ids.iter().for_each(|id| drop(world.ostler(&["wait", id]).exits(0)));
    let report = world.ostler(&["gc", "--json"]).exits(0).json();
    assert!(report["used_bytes"].as_u64().unwrap() < 25 << 20, "{report}");
    for (run, id) in ids.iter().enumerate() {
        world.ostler(&["diff", id]).says(&format!("+run {run}"));
        world.ostler(&["logs", id]).says(&format!("run {run}"));
    }
}

#[test]
fn an_edit_an_untracked_file_and_a_detached_commit_survive_every_clean_up() {
    let world = shop();
    let first = "git checkout -q --detach; echo a >detached; git add detached; git commit -qm Detached; echo b >>notes.txt; echo c >untracked";
    let id =
        world.start(&format!("if test -e untracked; then {FIX}; else {first}; echo ready; sleep 600; fi"), &["--land"]);
    world.await_line(&id, "ready");
    world.ostler(&["halt"]).exits(0);
    world.ostler(&["gc"]).exits(0);
    world.sh("git gc -q --prune=now; for objects in $(find ../state/repos -maxdepth 3 -name objects); do git -C $objects/.. gc -q --prune=now; done");
    world.ostler(&["resume"]).exits(0);
    assert_eq!(world.sh("cat detached notes.txt untracked"), "a\none\nb\nc");
}

#[test]
fn a_full_disk_pauses_the_run_and_corrupts_nothing() {
    let world = checked_by("true");
    let story = r#"set -x; trap '"$OSTLER" daemon stop' EXIT
        "$OSTLER" run Edit --quick --land --detach --agent-cmd 'test -e work && exit; echo kept >work; echo ready; sleep 600'
        until "$OSTLER" show --json | grep -q '"ready"'; do sleep 0.05; done
        cat /dev/zero >"$OSTLER_HOME/filler"
        "$OSTLER" wait --json | grep '"cause": "disk_full"' || exit 1
        "$OSTLER" resume && exit 1
        rm "$OSTLER_HOME/filler"
        "$OSTLER" resume"#;
    let small_disk = [
        "--unshare-user",
        "--dev-bind",
        "/",
        "/",
        "--size",
        "104857600",
        "--perms",
        "0700",
        "--tmpfs",
        &world.environment["OSTLER_HOME"],
    ];
    ostler_testkit::Ran::of(world.command("bwrap").args(small_disk).args(["sh", "-c", story])).exits(0);
    assert_eq!(world.read("work"), "kept\n");
}
