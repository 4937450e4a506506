//! Many changes on their way to one branch.

use serde_json::{Value, json};

use crate::*;

/// Lands the runs at once: the first holds the queue, in a hook, until all the others wait.
fn land_together(world: &World, ids: &[String]) -> Vec<Value> {
    world
        .write(".git/hooks/pre-commit", "#!/bin/sh\ngit diff --cached --name-only | grep -qx first && sleep 2; true\n");
    let first = world.start("touch first", &["--land"]);
    world.await_line(&first, "checking the merged tree");
    world.sh(&format!("for id in {}; do \"$OSTLER\" land $id >/dev/null 2>&1 & done; wait", ids.join(" ")));
    ids.iter().map(|id| world.show(id)).collect()
}

#[test]
fn sixteen_runs_started_together_all_land_in_at_most_sixteen_checks() {
    let world = checked_by("true");
    world.sh("for n in $(seq 16); do \"$OSTLER\" run Add --quick --land --agent-cmd \"echo $n >file$n\" >/dev/null 2>&1 & done; wait");
    assert_eq!(world.sh("git ls-files 'file*' | wc -l; git status --porcelain"), "16");
    let checks = operations(&world, "queue_checked");
    assert!((1..=16).contains(&checks.len()) && operations(&world, "landed").len() == 16, "{checks:?}");
    assert_eq!(checks[0]["tree"], world.sh("git rev-parse 'main^{tree}'"));
    world.ostler(&["verify", "--all"]).exits(0);
}

#[test]
fn a_batch_that_fails_is_bisected_to_the_change_at_fault() {
    let world = checked_by("test ! -e left || test ! -e right");
    let ids: Vec<_> = ["a", "b", "c", "left", "d", "e", "right", "f"]
        .map(|name| world.quick(&format!("touch {name}"), &["--attempts", "1"]).exits(0).id())
        .into();
    let runs = land_together(&world, &ids);
    let refused: Vec<_> = runs.iter().filter(|run| run["landed"].is_null()).collect();
    assert_eq!((refused.len(), &refused[0]["unmet"][0]["requirement"]), (1, &json!("checks_green")));
    assert_eq!(world.sh("ls a b c d e f | wc -l; ls left right 2>/dev/null | wc -l"), "6\n1");
    let checks = operations(&world, "queue_checked");
    assert!(checks.len() < 8 && checks.iter().any(|check| check["runs"].as_array().unwrap().len() == 8), "{checks:?}");
    let passed = |tree: &str| checks.iter().any(|check| check["tree"] == tree && check["outcome"] == "verified");
    let visited = world.sh("git reflog --format=%T main | head -n -2");
    assert!(visited.lines().all(passed), "{visited}\n{checks:?}");
    let batched = runs.iter().find(|run| !run["landed"].is_null() && run["verdict"]["batch"] != json!([])).unwrap();
    world
        .ostler(&["verify", batched["landed"].as_str().unwrap(), "--json"])
        .exits(0)
        .has("/statement/run", batched["id"].clone());
    world.sh("git rm -q first; git commit -qnm Again");
    land_together(&world, &["h", "i"].map(|name| world.quick(&format!("touch {name}"), &[]).exits(0).id()));
    world.ostler(&["undo", "HEAD", "--json"]).exits(0).has("/path", "revert").says("in a batch");
}

#[test]
fn a_failure_on_the_merged_tree_and_a_conflict_go_back_to_the_agent_within_the_caps() {
    for (other, requirement) in [
        ("sed -i s/old/new/ lib.sh; git commit -qam Rename", "checks_green"),
        ("echo : >call.sh; git add .; git commit -qm Call", "mergeable"),
    ] {
        let world = checked_by(". ./lib.sh; test ! -e call.sh || . ./call.sh");
        world.commit(&[("lib.sh", "old() { :; }\n")]);
        let id = world
            .quick("grep -q 'git merge main' && git merge -q main; cut -c1-3 lib.sh >call.sh", &["--max-usd", "2"])
            .exits(0)
            .id();
        world.sh(other);
        let refusal = world
            .ostler(&["land", "--json"])
            .exits(1)
            .has("/unmet/0/requirement", requirement)
            .has("/unmet/0/command", format!("ostler land {id}"));
        world.ostler(&["land", &id]).exits(0);
        let linked = world
            .ostler(&["wait", &id, "--json"])
            .exits(0)
            .has("/follows", &*id)
            .has("/caps/attempts", 2)
            .has("/caps/usd", 2_000_000);
        assert_ne!(linked.has("/landed", world.sh("git rev-parse main")).id(), refusal.id());
        assert_eq!(world.read("call.sh").trim_end(), &world.read("lib.sh")[..3]);
        world
            .ostler(&["verify", "HEAD", "--json"])
            .exits(0)
            .has("/statement/intent/id", &*id)
            .has("/covered/1/state", "closed");
    }
}

#[test]
fn a_base_that_is_red_by_itself_costs_no_attempt() {
    let world = checked_by("test ! -e broken");
    let id = world.quick("touch new", &[]).exits(0).id();
    world.commit(&[("broken", "")]);
    world.ostler(&["land", "--json"]).exits(1).has("/unmet/0/command", format!("ostler revise {id}"));
    assert_eq!(world.show(&id)["followed_by"], json!(null));
    world.sh("git rm -q broken; git commit -qm Mend");
    world.ostler(&["land"]).exits(0);
}

#[test]
fn each_method_lands_the_tree_that_passed() {
    for (method, history) in
        [("merge", "2 Merge\n1 Other"), ("squash", "1 Fix\n1 Other"), ("rebase", "1 Two\n1 One\n1 Other")]
    {
        let world = shop();
        world.configure(&format!("[land]\nmethod = \"{method}\"\n"));
        world.quick(&format!("{FIX}; git commit -qam One; touch new; git add new; git commit -qm Two"), &[]).exits(0);
        world.sh("git tag start; echo two >notes.txt; git commit -qam Other");
        world.ostler(&["land"]).exits(0);
        assert_eq!(world.sh("git log --first-parent --format='%P|%s' start.. | awk -F'|' '{split($2, s, \" \"); print split($1, p, \" \"), s[1]}'"), history);
        world
            .ostler(&["verify", "HEAD", "--json"])
            .exits(0)
            .has("/fit", "commit")
            .has("/statement/tree", world.sh("git rev-parse 'HEAD^{tree}'"));
        world.ostler(&["undo", "HEAD"]).exits(0);
        assert_eq!(world.sh("git log -1 --format=%s"), "Other");
    }
}

#[test]
fn the_ref_and_the_log_agree_after_a_crash_on_either_side_of_the_move() {
    for (undoes, when) in [
        (false, "kill -KILL $pid; exit 1"),
        (false, "$git \"$@\"; kill -KILL $pid"),
        (true, "kill -KILL $pid; exit 1"),
        (true, "$git \"$@\"; kill -KILL $pid"),
    ] {
        let mut world = shop();
        let (git, trap) = (world.sh("command -v git"), world.root.join("trap").display().to_string());
        let script = format!(
            "#!/bin/sh\ngit={git}\ncase $* in *update-ref*refs/heads/main*) if pid=$(cat {trap} && rm {trap}); then {when}; exit; fi;; esac 2>/dev/null\nexec $git \"$@\"\n"
        );
        world.write("../bin/git", &script);
        world.put_on_path(&world.root.join("bin"));
        world.configure("[land]\nmethod = \"squash\"\n");
        let id = world
            .quick(&format!("{FIX}; git commit -qam One; touch new"), if undoes { &["--land"] } else { &[] })
            .exits(0)
            .id();
        world.write("../trap", &world.daemon_pid().to_string());
        world.ostler(&[if undoes { "undo" } else { "land" }, &id]);
        let run = world.ostler(&["wait", "--json"]).exits(0).has("/rolled_back", undoes);
        let (landed, moves) = (operations(&world, "landed"), world.sh("git reflog main | wc -l"));
        assert_eq!(
            (landed.len(), operations(&world, "rolled_back").len(), &*moves),
            (1, undoes.into(), if undoes { "3" } else { "2" }),
            "{when}"
        );
        run.has("/landed", (!undoes).then(|| world.sh("git rev-parse main")));
        assert_eq!(world.sh("test ! -e ../trap && git status --porcelain"), "");
    }
}
